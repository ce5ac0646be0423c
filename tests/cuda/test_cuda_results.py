"""Values and gradients against float64. Each test runs on the host, and on any GPU."""

import pytest
import torch

import stqla
from stqla.runtime import reference
from stqla.runtime.cuda import forcing
from tests.cuda.cases import DTYPES, OWN, check, engine
from tests.cuda.driver import HOPPER, TURING
from tests.kernels.awkward import AWKWARD
from tests.kernels.harness import assert_close, compare, engine_for, random_arguments

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
CASES = [
    ("mingru", 130, BF16, {}),
    ("qrnn", 37, F16, MASKED),
    ("sru", 70, F32, {"reset": True}),
    ("lstm", 34, F16, {}),
    ("gru", 33, F64, MASKED),
    ("coupled", 33, F64, MASKED),
    ("long delay", 5, F64, {}),
    ("stacked", 34, F64, {}),
    ("scalars", 40, F64, {}),
    ("norm after a loop", 70, BF16, {}),
    ("no loop", 3, F32, {}),
    ("shared matrix", 9, BF16, {}),
    ("products in sequence", 9, F32, {}),
    ("delta rule", 33, F32, {}),
    ("blocks", 5, F16, {}),
    ("every function", 9, F64, {}),
    ("convolution and matrix", 33, F64, MASKED),
    ("large matrix", 33, F32, {}),
    ("norm in a dense loop", 70, F32, {}),
]
ON_TURING = ["lstm", "shared matrix"]  # which converts pairs of halves in another way
ECHO = "cell C(a: H, u: H) -> h\n h = a * h[t-1] + u"


@pytest.mark.parametrize(("name", "width", "dtype", "options"), CASES, ids=str)
def test_cells_with_threads_in_either_order(driver, name, width, dtype, options):
    driver.capability = TURING if name in ON_TURING else HOPPER
    driver.hurried = dtype is F64  # whose inlined functions take seconds to optimise
    each = engine(name, width, **options)
    check(each, dtype, "cpu")
    driver.descending = True
    with forcing(split=True):
        compare(each, 19, 2, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width", "dtype", "options"), CASES, ids=str)
def test_cells(name, width, dtype, options):
    check(engine(name, width, **options), dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*AWKWARD, *OWN])
def test_every_awkward_cell_on_a_full_grid(name):
    # In any other dtype, some of so many values would round to the wrong side of a kink.
    check(engine(name, 96), F64, "cuda", steps=70, batch=67)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["mingru", "tlstm", "gru"])
def test_every_dtype_on_a_full_grid(name, dtype):
    check(engine(name, 330), dtype, "cuda", steps=70, batch=200)


def test_lengths_around_an_interval(device):
    each = engine("tlstm", 33)
    for steps in (1, 2, 7, 8, 9, 16, 17, 63, 64, 65, 300):
        for split in (None, True):
            with forcing(split):
                compare(each, steps, 1, F32, device=device)


def test_only_some_gradients(device):
    each = engine("qrnn", 8)
    count = len(each.program.inputs) + len(each.program.weights) + len(each.program.states)
    compare(each, 20, 3, F64, wanted=tuple(i % 3 == 1 for i in range(count)), device=device)


def test_more_fields_than_an_argument_holds(device):
    cell = stqla.parse("cell C(x: scalar) -> h: scalar\n h = 0.5 * h[t-130] + x")
    with forcing(chunk=144):
        compare(engine_for(cell, 1, 1), 150, 2, F64, device=device)


def views(x):
    """The same values, laid out in the ways that kernels and products find hardest."""
    steps, batch, width = x.shape
    yield x.transpose(0, 1).contiguous().transpose(0, 1)
    yield x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    yield x.new_empty(steps, batch, width + 1)[..., :width].copy_(x)
    yield x.new_empty(steps, batch, 2 * width)[..., ::2].copy_(x)


@pytest.mark.parametrize("reverse", [False, True])
def test_views_give_the_same_bits(device, reverse):
    each = engine("sru", 34)  # whose input is both multiplied and read by the sweep
    arguments = random_arguments(each.program, 21, 3, BF16)
    (x,), weights, states = ([t.to(device) for t in tensors] for tensors in arguments)
    wanted = (True,) * (1 + len(weights) + len(states))

    def run(x, seed, weights, states):
        outputs, finals, saved = each.forward([x], weights, states, reverse, True)
        return (
            outputs + finals + each.backward([x], weights, saved, [seed], [None], reverse, wanted)
        )

    def shifted(tensors):
        return [t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t) for t in tensors]

    seed = torch.randn(1, 1, 34).to(x).expand(x.shape)
    expected = run(x, seed.contiguous(), weights, states)
    for view, seed_view in zip(views(x), [seed, *views(seed)], strict=False):
        got = run(view, seed_view, shifted(weights), shifted(states))
        # A library may multiply misaligned matrices in another order.
        for a, b in zip(got, expected, strict=True):
            assert torch.equal(a, b) or device == "cuda"
            assert_close(a, b.double().cpu(), BF16, "a result")


def test_offsets_beyond_32_bits(device):
    each = engine_for(stqla.parse(ECHO), 2, 2)
    memory = torch.ones((), dtype=F16, device=device).new_empty(2**31 + 64)  # mostly untouched
    a = memory.as_strided((2, 2, 2), (2**31, 2, 1)).copy_(torch.rand(2, 2, 2))
    u = memory.as_strided((2, 2, 2), (2, 2**31, 1), 8).copy_(torch.rand(2, 2, 2))
    for reverse in (False, True):
        (got,), _, _ = each.forward([a, u], [], [None], reverse, False)
        exact = [a.double().cpu(), u.double().cpu()]
        assert_close(got, reference.run(each.program, exact, [], [None], reverse)[0][0], F16, "h")


def test_the_split_keeps_infinities_and_nans_where_the_steps_put_them(device):
    each = engine_for(stqla.parse(ECHO), 33, 33, reset=True)
    a, u = torch.rand(100, 6, 33) + 0.25, torch.randn(100, 6, 33)
    start, reset = torch.randn(6, 33), torch.zeros(100, 6, 1)
    start[0, 32], reset[50, 0] = -torch.inf, 1  # lasts until a reset
    u[20, 1, 3], reset[70, 1] = torch.nan, 1  # likewise
    a[:, 2, 5], u[:, 2, 5], start[2, 5] = 1e10, 0, 0  # The product overflows, and the state is 0.
    a[:16, 3, 7], u[:16, 3, 7], start[3, 7] = 4, -3, 1  # The state stays 1; J s + b cancels.
    a[:, 4, 9], start[4, 9] = 1e-10, torch.inf  # The product underflows, and the state stays.
    (expected,), _ = reference.run(each.program, [a, u, reset], [], [start], False)
    with forcing(split=True):
        inputs = [t.to(device) for t in (a, u, reset)]
        (got,), _, _ = each.forward(inputs, [], [start.to(device)], False, False)
    assert expected[-1, :4].isfinite().all() and not expected[49].isfinite().all()
    torch.testing.assert_close(got.cpu(), expected, equal_nan=True)


def test_the_replay_rounds_as_the_forward_run_did(device):
    """The gradient of a[t] is h[t-1] exactly, when only h[t] has a gradient, of 1."""
    each = engine_for(stqla.parse(ECHO), 40, 40)
    a, u = torch.rand(50, 2, 40, device=device), torch.randn(50, 2, 40, device=device)
    for split in (False, True):
        with forcing(split):
            (h,), _, saved = each.forward([a, u], [], [None], False, True)
            for step in (15, 29, 49):
                seed = torch.zeros_like(h)
                seed[step] = 1
                wanted = (True, False, False)
                grad, *_ = each.backward([a, u], [], saved, [seed], [None], False, wanted)
                assert torch.equal(grad[step], h[step - 1])


def test_the_state_keeps_what_half_precision_would_lose(device):
    each = engine_for(stqla.parse(ECHO), 2, 2)
    ones = torch.ones(3000, 1, 2, dtype=BF16, device=device)
    _, (final,), _ = each.forward([ones, ones], [], [None], False, False)
    assert final.dtype is F32 and final.tolist() == [[3000, 3000]]
