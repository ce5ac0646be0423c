"""Kernels and their process: forks, small stacks, and the floating-point mode."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stqla
from stqla.targets.cpu.processor import host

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


@pytest.mark.slow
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


ON_INTEL = pytest.mark.parametrize("older_processor", ["avx2"], indirect=True)
TINY = torch.finfo(torch.float32).tiny
DECAY = "cell Decay(x: H) -> h\n param W = 0.25 * identity\n h = 0.5 * h[t-1] + W @ h[t-1] + x"


def is_denormal(tensor):
    return (tensor != 0) & (tensor.abs() < TINY)


def check_decay(flushes):
    rnn, powers = stqla.compile(stqla.parse(DECAY), 256), 0.75 ** torch.arange(400).double()
    for batch in (1, 12):  # workers that share each pass, and groups of rows
        x = torch.zeros(400, batch, 256)
        x[0] = 1
        y, _ = rnn(x.requires_grad_())
        (gradient,) = torch.autograd.grad(y[-1].sum(), x)
        for found in y.detach(), gradient.flip(0):
            exact = powers[:, None, None].expand_as(found)
            torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=8 * TINY)
            assert is_denormal(found).any() != flushes
        # Each of PyTorch's threads takes a part of this, and so shows its mode.
        assert is_denormal(torch.full((1 << 18,), TINY) / 2).all()


@ON_INTEL
def test_decaying_states_and_gradients_skip_slow_denormal_numbers(older_processor, three_threads):
    check_decay(flushes=True)


def test_denormal_numbers_stay_where_they_are_fast():
    check_decay(flushes=host().has_slow_denormals)


@ON_INTEL
def test_threads_that_a_call_starts_do_not_inherit_its_mode(older_processor, three_threads):
    rnn, x = stqla.compile(stqla.parse(DECAY), 256), torch.ones(64, 12, 256)

    def run():  # A new thread has no team of its own yet.
        rnn(x)
        return torch.full((1 << 18,), TINY) / 2

    with ThreadPoolExecutor(1) as pool:
        assert is_denormal(pool.submit(run).result()).all()


@ON_INTEL
def test_a_callers_own_flushing_outlasts_a_call(older_processor):
    rnn = stqla.compile(stqla.parse(DECAY), 256)
    torch.set_flush_denormal(True)
    try:
        rnn(torch.ones(2, 1, 256))
        assert torch.tensor(TINY) / 2 == 0
    finally:
        torch.set_flush_denormal(False)


@ON_INTEL
def test_flushing_keeps_tiny_inputs_and_spares_cells_with_no_state(older_processor):
    x = torch.full((1, 1, 3), 1e-42)
    logs = stqla.compile(stqla.parse("cell F(x: H) -> h\n h = h[t-1] + sign(x) * log(x)"), 3)
    torch.testing.assert_close(logs(x)[0], x.log())
    assert torch.equal(stqla.compile(stqla.parse("cell F(x: H) -> y\n y = x / 2"), 3)(x)[0], x / 2)
