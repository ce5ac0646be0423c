"""Machines from cells that move entries, solve, and have static inputs."""

import pytest
import torch
from torch.testing import assert_close

import stqla
from stqla import dmm
from tests.compiler.constructs import CASES

OPTIONS = {"backend": "reference", "dtype": torch.float64}
QUICK = ("state_in_parts", "linear_algebra", "complex_parts")


def agree(rnn, xs):
    found, expected = dmm.from_cell(rnn)(xs), rnn(xs)[0]
    assert_close(found, expected)
    leaves = [*xs.values()]
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (found, expected)))


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_constructs(name):
    agree(stqla.compile(stqla.parse(CASES[name].text), 4, 6, **OPTIONS), {"x": random(9, 2, 4)})


def test_static_inputs_and_kept_axes():
    cell = stqla.parse("""
        cell C(x: (G, K), s: K static) -> h: (G, K)
          size G = 2
          size K = 3
          init h = s
          h = elu(s * h[t-1]) + surrogate(x > 0, tanh(x)) + cumsum(h[t-6], K) / 4
    """)
    rnn = stqla.compile(cell, flatten=False, batch_first=True, **OPTIONS)
    agree(rnn, {"s": random(2, 3), "x": random(2, 8, 2, 3)})


def test_moved_entries_survive_a_file_and_a_cell(tmp_path):
    cell = stqla.parse("cell C(x: X) -> y: H\n size Z = X + H\n y = at([y[t-1], x], Z, 3) + y[t-1]")
    unrolled, x = dmm.from_cell(stqla.compile(cell, 3, 2, **OPTIONS)), random(12, 2, 3)
    unrolled.machine.save(tmp_path / "machine.json")
    [name], machines = unrolled.outputs, (unrolled.machine, dmm.load(tmp_path / "machine.json"))
    before, after = (each.run(12, {"input:x": x}).output(name) for each in machines)
    assert before.any()
    assert_close(after, before)
    rnn = dmm.to_cell(unrolled.machine, {"input:x": 3}, [name]).compile(backend="reference")
    assert_close(rnn(x)[0], before.expand_as(rnn(x)[0]))


def test_noise_is_refused():
    with pytest.raises(ValueError, match=r"no random numbers, so it cannot hold `normal\(x, 1\)`"):
        dmm.from_cell(stqla.compile(stqla.parse("cell C(x: H) -> h\n h = normal(x, 1)"), 3))
