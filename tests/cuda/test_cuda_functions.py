"""The functions against PyTorch's. Each test runs on the host, and on any GPU."""

import pytest
import torch

import stqla
from stqla.targets.cuda import target
from tests.cuda import cases
from tests.kernels import functions
from tests.kernels.harness import Subject

F32, F64 = torch.float32, torch.float64


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", [F32, slow(F64)], ids=str)
@pytest.mark.parametrize("check", functions.CHECKS)
def test_values_and_gradients_are_pytorchs(device, check, dtype):
    check(dtype, device)


@pytest.mark.parametrize(
    ("size", "matrices", "sides", "dtype"),
    [(5, True, True, F32), *(slow(*each) for each in functions.SYSTEMS)],
    ids=str,
)
def test_solve_and_logdet_are_pytorchs(device, size, matrices, sides, dtype):
    functions.check_systems(size, matrices, sides, dtype, device)


@pytest.mark.parametrize(("size", "dtype"), [(2, F32), slow(5, F64)], ids=str)
def test_a_bad_system_spoils_only_itself(device, size, dtype):
    functions.check_bad_systems(size, dtype, device)


def test_a_whole_quotient_or_root_is_exact_where_a_jump_follows(device):
    cell = stqla.parse("""cell C(n: H, g: H) -> y
        y = g * (floor(3 * n / n) + floor(sqrt(n * n)) - n + (n / (2 * n) >= 0.5))""")
    n = torch.arange(1.0, 257, device=device).view(1, 1, -1)
    g = torch.ones_like(n, requires_grad=True)
    y, _ = stqla.compile(cell, 256, 256)((n, g))
    assert (y == 4).all() and (torch.autograd.grad(y.sum(), g)[0] == 4).all()


@pytest.mark.parametrize(
    ("equation", "is_exact"),
    [
        ("h = where(h[t-1] - 1, x, x / 3)", True),
        ("h = x / 3 + floor(x)", False),
        ("h = floor(W @ (x / 3))", False),
        ("h = normalize(x + h[t-1])", False),
        ("h = surrogate(x + h[t-1] > 1, x / 3)", False),
    ],
)
def test_division_stays_quick_where_no_jump_follows(equation, is_exact):
    cell = stqla.parse(f"cell C(x: H) -> y\n param W\n {equation}\n y = h + W @ x")
    assert target.hardware(Subject(cell, 4, 4).variant().program).exact_division == is_exact


@pytest.mark.slow
def test_ordered_operations_on_a_loop(device):
    subject = Subject(stqla.parse(functions.LOOP), 4, 33, lengths=True, reset=True)
    cases.check(subject, F32, device, steps=37)
