"""Losing PyTorch's private names costs only speed."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch
from operator import attrgetter

paths = [name.rpartition(".") for name in sys.argv[1:]]
lost = [(attrgetter(owner)(torch), name) for owner, _, name in paths]
kept = [getattr(*each) for each in lost]
for each in lost:
    delattr(*each)
import stqla.nn
for each, value in zip(lost, kept):  # PyTorch would have followed its own renaming.
    setattr(*each, value)

rnn, plain = (stqla.compile("trnn", 3, 5, backend=each) for each in ("auto", "reference"))
plain.load_state_dict(rnn.state_dict())
x, results = torch.randn(4, 2, 3, requires_grad=True), []
for module in (rnn, plain):
    y, state = module(x, lengths=[4, 2])
    steps = [module.step(x[0], state)[0] for _ in range(2)]
    slope = torch.func.grad(lambda x: module(x)[0].sum())(x)
    results.append((y, steps, slope, torch.autograd.grad(sum(steps).sum(), x)))
torch.testing.assert_close(*results)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["_C._dynamo.guards.TensorGuards", "_C._dynamo.guards._empty_strided_cpu"],
        [
            "_C._len_torch_dispatch_stack",
            "_C._are_functorch_transforms_active",
            "_C._dispatch_tls_is_dispatch_key_included",
        ],
    ],
    ids=["guards", "modes"],
)
def test_results_stay_right_without(names):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
