"""What the launcher asks of the driver. No kernel runs here."""

import sys
import threading
from collections import Counter

import pytest
import torch

import stqla
from stqla.targets.cuda import library, nvrtc
from stqla.targets.cuda.device import Device
from stqla.targets.cuda.grid import Forced, choose_grid, choose_window
from stqla.targets.cuda.jobs import SweepJob
from stqla.targets.cuda.script import Launch, Script
from tests.cuda.cases import subject
from tests.cuda.driver import ILLEGAL_ADDRESS
from tests.kernels.harness import Subject, backpropagate, leaves


@pytest.fixture
def driver(driver):
    driver.executes, driver.processors = False, 132
    return driver


def train(each, steps, batch, dtype=torch.float32):
    tensors = leaves(each.arguments(steps, batch, dtype))
    results = each(tensors)
    backpropagate(results, tensors, [result.detach() for result in results])


def kinds(driver):
    counts = Counter(launch.name.rstrip("0123456789") for launch in driver.launches)
    driver.launches.clear()
    return counts


@pytest.fixture
def products(monkeypatch):
    """Counts the calls of the library's products."""
    seen = Counter()

    def count(*args, **options):
        seen["products"] += 1

    monkeypatch.setitem(library.MULTIPLIERS, 2, count)
    return seen


def test_a_warm_call_only_launches_and_a_new_shape_compiles_nothing(driver):
    each = subject("mingru", 8)
    train(each, 5, 2)
    driver.calls.clear()
    train(each, 70, 9)
    assert set(driver.calls) == {"cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"}
    assert driver.calls.count("cuLaunchKernel") == 7


def test_each_call_uses_the_stream_that_is_current(driver):
    each = subject("gru", 8)
    for driver.stream, expected in [(0, 1), (0x7F00DEAD0000, 0x7F00DEAD0000), (0, 1)]:
        driver.launches.clear()
        train(each, 3, 2)
        assert {launch.stream for launch in driver.launches} == {expected}


def test_any_thread_gets_the_context_and_is_left_as_it_was(driver):
    each, left = subject("mingru", 8), []

    def work(contexts):
        driver.contexts.extend(contexts)
        train(each, 3, 2)  # The driver refuses a launch in any other context.
        left.append(driver.contexts)

    for contexts in ([], [7]):
        thread = threading.Thread(target=work, args=[contexts])
        thread.start()
        thread.join()
    assert left == [[], [7]]


def test_each_device_loads_a_module_once(driver):
    source = "kernel(const Fields<1> fields)"
    for index in (0, 3):
        device = Device(torch.device("cuda", index))
        device.functions(source, ["kernel"])
        device.functions(source, ["kernel"])
    assert driver.modules == [(1, source), (4, source)]


def test_every_return_code_is_checked(driver):
    train(subject("rnn", 4), 2, 1)
    for name in set(driver.calls):
        driver.failures = {name: ILLEGAL_ADDRESS}
        driver.contexts.clear()
        said = "a launch" if name == "cuLaunchKernel" else name
        with pytest.raises(RuntimeError, match=f"{said} failed on .* CUDA_ERROR_ILLEGAL_ADDRESS"):
            device = Device(torch.device("cuda", 0))
            function = device.functions("k(const Fields<1> fields)", ["k"])["k"]
            Script(device, [Launch(function, (1, 1), [0])])()
        assert driver.contexts == [] or name == "cuCtxPopCurrent"


def test_missing_bindings_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(RuntimeError, match="install `cuda-bindings`"):
        nvrtc.compile_for("", 90)


def test_few_channels_are_split_in_time_and_many_are_not(driver):
    each = subject("mingru", 32)
    for steps, batch, scans in [(1000, 1, 1), (100, 1, 0), (300, 400, 0)]:
        train(each, steps, batch)
        counts = kinds(driver)
        assert counts["forward_scan"] == counts["backward_scan"] == scans


@pytest.mark.parametrize(
    ("equation", "forward", "backward"),
    [
        ("h = tanh(a * h[t-1] + W @ x)", 0, 1),
        ("h = a * stopgrad(h[t-1]) + 0.5 * h[t-1] + W @ x", 0, 1),
        ("h = a * (h[t-1] > 0) + 0.5 * h[t-1] + W @ x", 0, 1),
        ("h = a * h[t-1] * h[t-1] + W @ x", 0, 1),
        ("h = a * mean(h[t-1]) + W @ x", 0, 0),
        ("h = where(W @ x > 0, h[t-1] / a, -h[t-2])", 1, 1),
        ("u = W @ x\n h = tanh(a * u[t-3] + u)", 0, 0),
    ],
)
def test_a_scan_is_used_only_where_it_is_sound_and_needed(driver, equation, forward, backward):
    cell = stqla.parse(f"cell C(x) -> h\n param W, a\n {equation}")
    train(Subject(cell, 4, 32), 1000, 1)
    counts = kinds(driver)
    assert (counts["forward_scan"], counts["backward_scan"]) == (forward, backward)


def test_a_delay_spreads_over_time_in_one_launch(driver):
    train(subject("qrnn", 8), 1000, 1)
    assert driver.launches[1].name.startswith("forward_sweep") and driver.launches[1].y > 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["qrnn", "mingru", "sru"])
def test_a_layer_takes_one_product_forward_and_two_backward(driver, products, name, dtype):
    each = subject(name, 10)
    train(each, 5, 2, dtype)
    assert products["products"] == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_a_dense_step_is_one_product_and_one_launch_forward(driver, products, name, dtype):
    each, counts = subject(name, 10), []
    for steps in (3, 4):
        train(each, steps, 2, dtype)
        counts.append(kinds(driver) + products)
        products.clear()
    step = counts[1] - counts[0]
    assert (step["products"], step["forward_step"]) == (2, 1) and step["backward_step"] <= 2


@pytest.mark.parametrize("split", [None, False, True])
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (2**33, 1), (17, 2**30), (65_537, 70_000)])
def test_grids_cover_any_shape_within_the_limits(steps, batch, split):
    for kernels in (SweepJob(None, 1), SweepJob(None, 3, 2), SweepJob(None, 3, 0, ((None, None),))):
        blocks, segments, threads, span, _ = choose_grid(kernels, steps, batch, 132, Forced(split))
        assert blocks < 2**31 and segments < 2**16 and span % 16 == 0
        assert (blocks - 1) * threads < kernels.tasks * batch * 32 <= blocks * threads
        assert (segments - 1) * span < steps <= segments * span


def test_one_window_unless_scratch_memory_would_be_excessive():
    assert choose_window(512, 256, 8000, 80 << 30, Forced()) == 512
    window = choose_window(65_536, 256, 8000, 80 << 30, Forced())
    assert window % 16 == 0 and 4 << 30 < window * 256 * 8000 < 6 << 30
