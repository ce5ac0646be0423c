"""The simulated GPU itself: it runs the prelude's inline PTX, and it notices what is wrong."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import stqla
from stqla.targets.cuda import nvrtc
from stqla.targets.cuda.device import Device
from stqla.targets.cuda.printer import PRELUDE
from stqla.targets.cuda.script import Launch, Script
from tests.cuda.driver import HOPPER, TURING, library
from tests.cuda.host import has_real_driver

KERNEL = """
template <class T> INLINE T& at(const Fields<8>& fields, int tensor, int i = threadIdx.x) {
  return global<T>(fields.at[tensor])[i];
}
#define AT(T, ...) at<T>(fields, __VA_ARGS__)
extern "C" __global__ void kernel(const Fields<8> fields) { %s }
"""


def launch(body, *tensors, blocks=1):
    """Runs blocks of one warp. `AT(T, n)` is the thread's element of the nth tensor."""
    device = Device(torch.device("cuda", 0))
    function = device.functions(PRELUDE + KERNEL % body, ["kernel"])["kernel"]
    addresses = [tensor.data_ptr() for tensor in tensors]
    Script(device, [Launch(function._replace(parameters=8), (blocks, 1), addresses)])()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("capability", [TURING, HOPPER])
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_rounds_as_pytorch_does(driver, capability, name, dtype):
    driver.capability, eps = capability, torch.finfo(dtype).eps
    edges = [
        torch.nan,
        torch.inf,
        -torch.inf,
        3.4e38,
        65_520,
        1e-7,
        1e-39,
        1 + eps / 2,
        1 + 1.5 * eps,
    ]
    x = torch.cat([torch.tensor(edges), torch.randn(64 - len(edges))]).view(32, 2)
    pairs, ones, back = torch.empty(32, 2, dtype=dtype), torch.empty(32, dtype=dtype), x * 0
    body = f"""typedef Format<{name}> F;
        Pair<f32> x = AT(Pair<f32>, 0);
        F::Two two = AT(F::Two, 1) = F::narrow(x.low, x.high);
        AT(F::One, 2) = F::narrow(x.low);
        AT(Pair<f32>, 3) = {{F::low(two), F::high(two)}};"""
    launch(body, x, pairs, ones, back)
    assert (f"cvt.rn.{name}x2.f32" in driver.modules[0][1]) == (capability == HOPPER)
    assert_same(pairs, x.to(dtype))
    assert_same(ones, x[:, 0].to(dtype))
    assert_same(back, x.to(dtype).float())


def test_swapped_operands_in_the_prelude_give_a_module_wrong_results(driver):
    def swapped(source, capability, compile_for=nvrtc.compile_for):
        return compile_for(source.replace('"f"(high), "f"(low)', '"f"(low), "f"(high)'), capability)

    module = stqla.compile(stqla.parse("cell C(x: H) -> h\n h = h[t-1] + x"), 4, 4)
    with torch.no_grad(), patch.object(nvrtc, "compile_for", swapped):
        y, _ = module(torch.tensor([[[1, 2, 3, 4]]], dtype=torch.bfloat16))
    assert y.tolist() == [[[2, 1, 4, 3]]]


def test_integers_bytes_and_conversions(driver):
    a, b = torch.randint(-(2**62), 2**62, (32,)), torch.randint(-(2**40), 2**40, (32,))
    a[:8], b[:4], b[8:12] = torch.arange(8) * 1000, 7, -3  # Small ones take a path of their own.
    flags, x = torch.randint(256, (32,), dtype=torch.uint8), torch.randn(32) * 1e10
    flags[::3] = 0
    expected = {
        "a / b": a.div(b, rounding_mode="trunc"),
        "a % b": a.fmod(b),
        "a / 7 + a % 10": a.div(7, rounding_mode="trunc") + a.fmod(10),
        "a < b ? a : b": a.minimum(b),
        "a > b ? a : b": a.maximum(b),
        "flag ? a : b": a.where(flags != 0, b),
        "flag": flags.long(),
        "(signed char)flag": flags.view(torch.int8).long(),
        "(Int)x": x.long(),
        "(Int)(f32)a": a.float().long(),
        "(Int)(f64)a": a.double().long(),
        "(Int)((f32)flag * 2.5f)": (flags * 2.5).long(),
    }
    body = (
        "Int a = AT(Int, 0), b = AT(Int, 1); auto flag = AT(unsigned char, 2); f32 x = AT(f32, 3);"
    )
    body += "".join(f"AT(Int, 4, {32 * i} + threadIdx.x) = {e};" for i, e in enumerate(expected))
    got = torch.empty(len(expected), 32, dtype=torch.int64)
    launch(body, a, b, flags, x, got)
    assert_same(dict(zip(expected, got, strict=True)), expected)


def test_a_warp_shuffles_within_a_loop_whose_length_is_data(driver):
    x = torch.arange(32.0)
    body = "for (Int i = 0; i < AT(Int, 1, 0); i++) AT(f32, 0) = warp_add(AT(f32, 0));"
    launch(body, x, torch.tensor([2]))
    assert x.tolist() == [32 * sum(range(32))] * 32


@pytest.mark.parametrize(("descending", "last"), [(False, 31), (True, 0)])
def test_a_race_shows_in_the_order_of_threads(driver, descending, last):
    driver.descending, x = descending, torch.empty(1)
    launch("AT(f32, 0, 0) = threadIdx.x;", x)
    assert x.item() == last


@pytest.mark.parametrize(
    "body",
    [
        "AT(f32, 0) = blockIdx.x;",
        "if (blockIdx.x) AT(f32, 0) = 1; else AT(f32, 1) = AT(f32, 0);",
        "if (blockIdx.x) AT(f32, 1) = AT(f32, 0); else AT(f32, 0) = 1;",
    ],
)
def test_a_race_between_warps_stops_the_launch(driver, body):
    launch("AT(f32, 0) = AT(f32, 1);", torch.zeros(32), torch.ones(32), blocks=2)  # This is none.
    with pytest.raises(RuntimeError, match="a launch failed"):
        launch(body, torch.zeros(32), torch.zeros(32), blocks=2)
    assert "race between warps" in driver.faults.pop()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("AT(f32, 0, threadIdx.x + 1) = 0;", "out of bounds"),
        ("AT(f32, 0) = AT(f32, 0, (int)threadIdx.x - 1);", "out of bounds"),
        ("prefetch(fields.at[0] + 128);", "out of bounds"),
        ("f32 own[4] = {}; own[threadIdx.x] = 1; AT(f32, 0) = own[AT(int, 0)];", "out of bounds"),
        ("*global<Pair<f32>>(fields.at[0] + 4) = {1, 2};", "misaligned"),
        ("if (threadIdx.x) AT(f32, 0) = warp_add(AT(f32, 0));", "diverged"),
        ("atomicAdd(&AT(f32, 0), 1);", "unknown PTX instruction atom"),
        ("AT(f32, 0) = threadIdx.z;", "unknown PTX operand %tid.z"),
    ],
)
def test_faults_stop_the_launch(driver, body, fault):
    with pytest.raises(RuntimeError, match="a launch failed"):
        launch(body, torch.zeros(32))
    assert fault in driver.faults.pop()


def test_beside_a_real_driver_the_simulated_tests_pass_in_another_process():
    if not has_real_driver():
        pytest.skip("they run in this one")
    assert "STQLA_STAND_IN" not in os.environ, "the stand-in did not take the driver's place"
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", folder]
    command += ["--ignore", folder / "test_cuda_nvrtc.py"]  # It needs no driver.
    settings = {"LD_PRELOAD": library(), "CUDA_VISIBLE_DEVICES": "", "STQLA_STAND_IN": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
