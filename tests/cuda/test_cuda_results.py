"""Values and gradients against float64. Each test runs on the host, and on any GPU."""

import pytest
import torch

import stqla
from stqla.runtime.cuda import forcing
from tests.cuda.cases import DTYPES, OWN, check, subject
from tests.cuda.driver import HOPPER, TURING
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, assert_close, backpropagate, compare, leaves

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
CASES = [
    ("mingru", 130, BF16, {}),
    ("sru", 70, F32, {"reset": True}),
    ("lstm", 34, F16, {}),
    ("coupled", 33, F64, MASKED),
    ("delay lines", 5, F32, MASKED),
    ("weights from parameters", 6, BF16, {}),
    ("scalars", 40, F64, {}),
    ("no loop", 3, F32, {}),
    ("shared matrix", 9, BF16, {}),
    ("delta rule", 33, F32, {}),
    ("blocks", 5, F16, {}),
    ("every function", 9, F64, {}),
    ("norm in a dense loop", 70, F32, {}),
    ("complex states", 4, F16, {}),
]
SLOW_CASES = [
    ("qrnn", 37, F16, MASKED),
    ("gru", 33, F64, MASKED),
    ("long delay", 5, F64, {}),
    ("stacked", 34, F64, {}),
    ("norm after a loop", 70, BF16, {}),
    ("products in sequence", 9, F32, {}),
    ("convolution and matrix", 33, F64, MASKED),
    ("large matrix", 33, F32, {}),
    ("packed gates", 5, BF16, {}),
    ("shared matrices", 5, F32, {}),
    *((name, 10, F32, MASKED) for name in REARRANGED),
]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES]
ON_TURING = ["lstm", "shared matrix"]  # which converts pairs of halves in another way
ECHO = "cell C(a: H, u: H) -> h\n h = a * h[t-1] + u"


@pytest.mark.parametrize(("name", "width", "dtype", "options"), CASES, ids=str)
def test_cells_with_threads_in_either_order(driver, name, width, dtype, options):
    driver.capability = TURING if name in ON_TURING else HOPPER
    driver.hurried = dtype is F64  # whose inlined functions take seconds to optimise
    each = subject(name, width, **options)
    check(each, dtype, "cpu")
    driver.descending = True
    with forcing(split=True):
        compare(each, 19, 2, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width", "dtype", "options"), CASES, ids=str)
def test_cells(name, width, dtype, options):
    check(subject(name, width, **options), dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*AWKWARD, *REARRANGED, *OWN])
def test_every_awkward_cell_on_a_full_grid(name):
    # In any other dtype, some of so many values would round to the wrong side of a kink.
    check(subject(name, 96), F64, "cuda", steps=70, batch=67)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["mingru", "tlstm", "gru"])
def test_every_dtype_on_a_full_grid(name, dtype):
    check(subject(name, 330), dtype, "cuda", steps=70, batch=200)


def test_lengths_around_an_interval(device):
    each = subject("tlstm", 33)
    for steps in (1, 2, 7, 8, 9, 16, 17, 63, 64, 65, 300):
        for split in (None, True):
            with forcing(split):
                compare(each, steps, 1, F32, device=device)


def test_only_some_gradients(device):
    each = subject("qrnn", 8)
    compare(each, 20, 3, F64, wanted=range(1, 20, 3), device=device)


def test_more_fields_than_an_argument_holds(device):
    names = [f"x{i}" for i in range(90)]
    ports = ", ".join(f"{name}: scalar" for name in names)
    cell = stqla.parse(f"cell C({ports}) -> h: scalar\n h = 0.5 * h[t-1] + {' - '.join(names)}")
    with forcing(window=16):
        compare(Subject(cell, 1, 1), 20, 2, F32, device=device)


def views(x):
    """The same values, laid out in the ways that kernels and products find hardest."""
    steps, batch, width = x.shape
    yield x.transpose(0, 1).contiguous().transpose(0, 1)
    yield x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    yield x.new_empty(steps, batch, width + 1)[..., :width].copy_(x)
    yield x.new_empty(steps, batch, 2 * width)[..., ::2].copy_(x)


@pytest.mark.parametrize("reverse", [False, True])
def test_views_give_the_same_bits(device, reverse):
    each = subject("sru", 34)  # whose input is both multiplied and read by the sweep
    x, *rest = (t.to(device) for t in each.arguments(21, 3, BF16))

    def run(x, seed, rest):
        tensors = leaves([x, *rest])
        results = each(tensors, reverse)
        return results + list(backpropagate(results[:1], tensors, [seed]))

    def shifted(tensors):
        return [t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t) for t in tensors]

    seed = torch.randn(1, 1, 34).to(x).expand(x.shape)
    expected = run(x, seed.contiguous(), rest)
    for view, seed_view in zip(views(x), [seed, *views(seed)], strict=False):
        got = run(view, seed_view, shifted(rest))
        # A library may multiply misaligned matrices in another order.
        for a, b in zip(got, expected, strict=True):
            assert torch.equal(a, b) or device == "cuda"
            assert_close(a, b.double().cpu(), BF16, "a result")


def test_offsets_beyond_32_bits(device):
    each = Subject(stqla.parse(ECHO), 2, 2)
    memory = torch.ones((), dtype=F16, device=device).new_empty(2**31 + 64)  # mostly untouched
    a = memory.as_strided((2, 2, 2), (2**31, 2, 1)).copy_(torch.rand(2, 2, 2))
    u = memory.as_strided((2, 2, 2), (2, 2**31, 1), 8).copy_(torch.rand(2, 2, 2))
    for reverse in (False, True):
        expected, _ = each.exact([a.cpu(), u.cpu(), None], reverse)
        assert_close(each([a, u, None], reverse)[0], expected, F16, "h")


def test_the_split_keeps_infinities_and_nans_where_the_steps_put_them(device):
    each = Subject(stqla.parse(ECHO), 33, 33, reset=True)
    a, u = torch.rand(100, 6, 33) + 0.25, torch.randn(100, 6, 33)
    start, reset = torch.randn(6, 33), torch.zeros(100, 6, dtype=torch.bool)
    start[0, 32], reset[50, 0] = -torch.inf, 1  # lasts until a reset
    u[20, 1, 3], reset[70, 1] = torch.nan, 1  # likewise
    a[:, 2, 5], u[:, 2, 5], start[2, 5] = 1e10, 0, 0  # The product overflows, and the state is 0.
    a[:16, 3, 7], u[:16, 3, 7], start[3, 7] = 4, -3, 1  # The state stays 1; J s + b cancels.
    a[:, 4, 9], start[4, 9] = 1e-10, torch.inf  # The product underflows, and the state stays.
    expected, _ = each.routine.reference([a, u, reset, start], each.mode)
    with forcing(split=True):
        got, _ = each([t.to(device) for t in (a, u, reset, start)])
    assert expected[-1, :4].isfinite().all() and not expected[49].isfinite().all()
    torch.testing.assert_close(got.cpu(), expected, equal_nan=True)


def test_the_replay_rounds_as_the_forward_run_did(device):
    """The gradient of a[t] is h[t-1] exactly, when only h[t] has a gradient, of 1."""
    each = Subject(stqla.parse(ECHO), 40, 40)
    a, u = torch.rand(50, 2, 40, device=device), torch.randn(50, 2, 40, device=device)
    for split in (False, True):
        with forcing(split):
            h, _ = each([a.requires_grad_(), u, None])
            for step in (15, 29, 49):
                seed = torch.zeros_like(h)
                seed[step] = 1
                (grad,) = torch.autograd.grad(h, a, seed, retain_graph=True)
                assert torch.equal(grad[step], h[step - 1])


def test_the_state_keeps_what_half_precision_would_lose(device):
    each = Subject(stqla.parse(ECHO), 2, 2)
    ones = torch.ones(3000, 1, 2, dtype=BF16, device=device)
    _, final = each([ones, ones, None])
    assert final.dtype is F32 and final.tolist() == [[3000, 3000]]
