"""Kernels in awkward places: a forked child, and a thread with a small stack."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import stqla

FORKS = """
import os, signal, stqla, torch

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0

def gradient():
    torch.manual_seed(0)
    x = torch.randn(64, 32, 64, requires_grad=True)
    return torch.autograd.grad(rnn(x)[0].sum(), x)[0]

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
in_a_child(lambda: torch.ones(1 << 20).sum() == 1 << 20 and torch.get_num_threads() == 2)
rnn = stqla.compile("trnn", 64, 64)
expected = gradient()
in_a_child(lambda: torch.equal(gradient(), expected))
assert torch.equal(gradient(), expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_on_threads():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_large_arrays_stay_off_the_stack():
    source = "cell F(x: H) -> h\nh = layernorm(tanh(h[t-1]) + x)"
    rnn = stqla.compile(stqla.parse(source), 50_000, 50_000)
    x = torch.randn(3, 2, 50_000, requires_grad=True)
    results = []

    def run():
        results.append(torch.autograd.grad(rnn(x)[0][..., 0].sum(), x))

    run()
    usual = threading.stack_size(1 << 17)  # less than one row of the state
    try:
        thread = threading.Thread(target=run)
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    h = torch.zeros(2, 50_000)
    rows = [h := torch.nn.functional.layer_norm(h.tanh() + row, [50_000]) for row in x]
    expected = torch.autograd.grad(torch.stack(rows)[..., 0].sum(), x)
    torch.testing.assert_close(results, [expected] * 2)
