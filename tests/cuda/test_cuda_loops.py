"""Dense loops in Triton, against the loop in float64. Each test runs on the host and any GPU.

On the host, Triton's interpreter takes the loop, and NVRTC's PTX the rest of the layer.
"""

from collections import Counter
from contextlib import nullcontext
from itertools import cycle
from unittest.mock import patch

import pytest
import torch
from hypothesis import assume, given, settings

import stqla
from stqla.runtime.cuda import forcing
from stqla.targets.cuda import library
from stqla.targets.cuda.dense import groups, printer
from stqla.targets.triton import jit
from stqla.testing import cells
from tests.cuda.cases import DTYPES
from tests.cuda.interpreter import interpreting, kernels_run
from tests.cuda.loops import OWN, codes, loop
from tests.kernels.harness import Subject, backpropagate, compare, leaves

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
WAYS = ["whole", "steps"]
LOOPS = [
    *("lstm", "gru", "slstm", "lnlstm", "mut1", "cfc", "mclstm", "deeptransition", "scrn"),
    *("delay lines", "shared matrix", "linear loop", "products in sequence", "blocks"),
    *(
        "packed gates",
        "shared matrices",
        "norm in a dense loop",
        "rsynaptic",
        "overlapping slices",
        *OWN,
    ),
]
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:stqla runs")


@pytest.fixture
def launched(device, request):
    yield from kernels_run(device, request, ordered=True)


def agree(subject, ways, device, dtype=F32, steps=4, batch=2, window=None, **options):
    for way in ways:
        with forcing(loops=way, window=window):
            compare(subject, steps, batch, dtype, device=device, **options)


def test_a_gru_each_way(device, launched):
    agree(loop("gru", 20, **MASKED), WAYS, device, steps=3, reverse=True)
    assert not launched or {"whole", "step0"} <= {launch.name for launch in launched}


@slow
@pytest.mark.parametrize("name", LOOPS)
def test_odd_sizes_with_lengths_and_resets_in_reverse(device, launched, name):
    steps = 9 if name == "delay lines" else 4
    agree(loop(name, 21, **MASKED), WAYS, device, steps=steps, reverse=True)
    assert launched is None or launched


@slow
@pytest.mark.parametrize(
    ("name", "width", "dtype", "batch"),
    [("lstm", 80, BF16, 9), ("gru", 72, F16, 1), ("slstm", 96, BF16, 2), ("rnn", 40, F32, 67)],
    ids=str,
)
def test_several_blocks_in_each_dtype(device, launched, name, width, dtype, batch):
    agree(loop(name, width), WAYS, device, dtype, steps=3, batch=batch)


@slow
def test_the_kernels_that_stand_in_for_those_that_spill(driver):
    driver.has_triton = driver.hurried = True
    spills = cycle([8, 0])  # Each kernel's first form spills, and its second does not.
    with interpreting(ordered=True), patch.object(jit, "spilled_bytes", lambda _: next(spills)):
        agree(loop("gru", 20, **MASKED), WAYS, "cpu", steps=3, batch=9)


@slow
@pytest.mark.parametrize("name", ["gru", "delay lines"])
def test_a_window_at_a_time(device, launched, name):
    agree(loop(name, 12, lengths=True), WAYS, device, steps=17, window=16)


@slow
@pytest.mark.parametrize("wanted", [[0], [5], [-1]], ids=["input", "matrix", "state"])
def test_one_gradient_alone(device, launched, wanted):
    subject = loop("gru", 12)
    count = len(subject.arguments(1, 1, F32))
    agree(subject, WAYS, device, wanted=[n % count for n in wanted])


@slow
@settings(max_examples=6)
@given(cell=cells(max_stages=2))
def test_random_cells(device, launched, cell):
    subject = Subject(cell, 5, 18, lengths=True)
    assume(any(codes(subject)))
    agree(subject, ["steps", None], device, steps=3)


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_module_with_no_state_and_its_batch_first(device, launched, way):
    torch_lstm = torch.nn.LSTM(5, 16, bidirectional=True, batch_first=True)
    rnn, x = stqla.from_torch(torch_lstm).to(device), torch.randn(3, 4, 5)
    x[1, 2, 0] = torch.nan  # It must stay in its own row, and spread only onwards.
    with forcing(loops=way), torch.no_grad():
        torch.testing.assert_close(rnn(x.to(device))[0].cpu(), torch_lstm(x)[0], equal_nan=True)


@slow
def test_a_misaligned_tensor_gets_kernels_of_its_own(device, launched):
    subject = loop("rnn", 16)
    arguments = [each.to(device) for each in subject.arguments(3, 2, F32)]
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in arguments]
    for given_tensors in arguments, shifted:
        agree(subject, ["whole"], device, arguments=given_tensors)


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_whole_quotient_is_exact_where_a_jump_follows(device, launched, way):
    cell = stqla.parse("""cell C(n: H) -> h
        param U = identity
        z = n + 0 * U @ h[t-1]
        h = floor(z / n) + floor(sqrt(z * z)) - n""")
    n = torch.arange(1.0, 129, device=device).view(2, 4, 16)
    with forcing(loops=way), torch.no_grad():
        h, _ = stqla.compile(cell, 16, 16, device=device)(n)
    assert (h == 1).all() and (launched is None or launched)


@pytest.mark.parametrize("fault", ["wrong", "raises", pytest.param(None, marks=slow)])
def test_kernels_are_trusted_only_after_they_agree(driver, fault):
    driver.has_triton = driver.hurried = True
    subject, real = loop("gru", 20, **MASKED), jit.functions.__wrapped__
    arguments = subject.arguments(3, 2, F32)

    def broken(text):
        if fault == "raises":
            raise OSError("no assembler")
        return real(text.replace("libdevice.tanh", "libdevice.atan") if fault else text)

    warning = {"wrong": "other results", "raises": "no assembler"}.get(fault)
    with interpreting() as launched, patch.object(jit.functions, "__wrapped__", broken):
        with pytest.warns(UserWarning, match=warning) if fault else nullcontext():
            first = subject(arguments)
        at_first = len(launched)
        second = subject(arguments)
    assert (at_first, len(launched)) == {"wrong": (1, 1), "raises": (0, 0), None: (2, 3)}[fault]
    for results in first, second:
        torch.testing.assert_close(results, [each.float() for each in subject.exact(arguments)])


@slow
@pytest.mark.parametrize("name", ["slstm", "lnlstm", "delay lines", "rsynaptic"])
def test_right_kernels_pass_in_bfloat16(device, launched, name):
    subject = loop(name, 18, **MASKED)
    tensors = leaves([each.to(device) for each in subject.arguments(2, 1, BF16)])
    results = subject(tensors)
    backpropagate(results, tensors, results)
    assert launched is None or len(launched) == 4


@slow
@pytest.mark.parametrize(
    ("cell", "owner", "name", "stand_in", "way", "fault"),
    [
        ("heads that meet", printer.LoopPrinter, "barrier", lambda _: None, "whole", "no barrier"),
        ("gru, reset first", groups.Group, "is_safe", True, "steps", "blocks race"),
    ],
)
def test_the_interpreter_sees_a_race(
    driver, monkeypatch, tmp_path, cell, owner, name, stand_in, way, fault
):
    monkeypatch.setenv("STQLA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(owner, name, stand_in)
    driver.has_triton = driver.hurried = True
    subject = loop(cell, 21)
    with interpreting(ordered=True), forcing(loops=way), pytest.raises(RuntimeError):
        subject(subject.arguments(3, 2, F32))
    assert fault in driver.faults.pop()


def launches(driver, subject, steps, dtype, batch=4):
    """How often each of Triton's kernels is launched in training, and how many of the library's
    products there are. Nothing runs, so the kernels are trusted unseen."""
    driver.executes, driver.has_triton, driver.processors = False, True, 132
    tensors, counts = leaves(subject.arguments(steps, batch, dtype)), Counter()
    products = dict.fromkeys((2, 3), lambda *_, beta: counts.update(["product"]))
    with (
        interpreting(),
        patch("stqla.targets.triton.trust.agrees", lambda *_: True),
        patch.dict(library.MULTIPLIERS, products),
    ):
        results = subject(tensors)
        backpropagate(results, tensors, [result.detach() for result in results])
    counts.update(each.name.rstrip("0123456789") for each in driver.launches)
    driver.launches.clear()
    return counts


@pytest.mark.parametrize(
    ("name", "width", "dtype", "each_step"),
    [
        ("lstm", 128, BF16, 0),
        ("lstm", 128, F32, 2),
        ("slstm", 384, BF16, 0),
        pytest.param("lnlstm", 64, F32, 0, marks=slow),
        pytest.param("gru", 256, F16, 2, marks=slow),
        pytest.param("packed gates", 256, BF16, 2, marks=slow),
        pytest.param("gru, reset first", 256, BF16, 4, marks=slow),
        pytest.param("lnlstm", 256, BF16, 4, marks=slow),
    ],
    ids=str,
)
def test_launches_for_each_step_of_training(driver, name, width, dtype, each_step):
    subject = loop(name, width)
    short, long = (launches(driver, subject, steps, dtype) for steps in (5, 6))
    assert long - short == Counter({"step": each_step})
    assert short["whole"] == (0 if each_step else 2)


def test_a_single_step_and_float64_take_the_plain_loop(driver):
    for steps, dtype in (1, F32), (3, F64):
        counts = launches(driver, loop("rnn", 16), steps, dtype)
        assert counts["forward_step"] and not counts["whole"] + counts["step"]


def test_a_way_that_cannot_run_is_refused(driver):
    subject, driver.executes = loop("rnn", 512), False
    with forcing(loops="whole"):
        with pytest.raises(RuntimeError, match="cannot run here"):
            subject(subject.arguments(3, 1, F32))
        with pytest.raises(RuntimeError, match="do not fit"):
            launches(driver, subject, 2, F32)
    with pytest.raises(ValueError, match="`loops`"), forcing(loops="fast"):
        pass


@pytest.mark.parametrize(
    "equation", ["z * logdet(outer(k, reshape(k, N -> M)), N, M)", "z - amax(z)"]
)
def test_loops_that_tiles_do_not_suit_stay_plain(equation):
    cell = stqla.parse(f"""cell C(x) -> h
        size N = 2
        size M = N
        param W, U
        param V: H -> N
        k = V @ h[t-1]
        z = W @ x + U @ h[t-1] + sum(k)
        h = tanh({equation})""")
    assert codes(Subject(cell, 3, 16))[0] is None


def test_no_word_of_the_cell_reaches_the_source():
    cell = stqla.parse("""cell Secret(secret_x: Secret) -> secret: Secret
        size Secret = 16
        param secret_U
        secret = tanh(secret_x + secret_U @ secret[t-1])""")
    texts = [k.text for code in codes(Subject(cell, None, None)) for k in code.kernels]
    assert texts and "secret" not in "".join(texts).lower()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width"), [("lstm", 128), ("lstm", 512), ("slstm", 192)])
def test_real_sizes_in_a_graph(name, width):
    subject = loop(name, width)
    arguments = subject.arguments(50, 40, BF16)
    agree(subject, [None], "cuda", BF16, arguments=arguments)
    tensors, graph = [x.cuda() for x in arguments], torch.cuda.CUDAGraph()
    subject(tensors)
    with torch.cuda.graph(graph):
        y, *_ = subject(tensors)
    tensors[0].neg_()
    graph.replay()
    assert torch.equal(y, subject(tensors)[0])
