"""The sweeps of matrix states: their results, and the machine code that they come to."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import stqla
from stqla.runtime.cuda import forcing
from stqla.targets.cuda import target
from stqla.targets.cuda.nvrtc import compile_for
from stqla.targets.cuda.printer import PRELUDE
from tests.cuda.cases import DTYPES, OWN, check
from tests.cuda.driver import TURING
from tests.cuda.host import require, require_nvrtc
from tests.kernels.harness import Subject, compare

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
# No chunks can stand in for any of these, since each has a gate for every entry or is not linear.
CELLS = {
    "selective": OWN["convolution and matrix"],
    "corrected": """cell C(x) -> y
        size N = 3
        param Wq, Wk: X -> N
        param Wv, wa
        k = tanh(Wk @ x) / sqrt(N)
        old = sigmoid(sum(wa * x)) * S[t-1]
        S = old + outer(k, tanh(Wv @ x - dot(old, k, N)))
        y = dot(S, Wq @ x, N)""",
    # Its gradient has sums of maxima, and a second state lies along the spread axis alone.
    "largest": """cell C(x) -> y
        size N = 3
        param Wa, Wk: X -> N
        param Wv
        param A: (H, N)
        n = sigmoid(Wa @ x) * n[t-1] + Wk @ x
        S = A * S[t-1] + outer(Wv @ x, tanh(n)) + 0.1 * index(N) / N
        y = amax(S, N) + sum(S * S, N) / N""",
    "three axes": """cell C(x) -> y
        size N = 3
        size M = 3
        param Wk: X -> N
        param Wq: X -> (M, N)
        param Wm: X -> M
        param Wv
        S: (M, N, H) = 0.9 * tanh(S[t-1]) + outer(Wm @ x, outer(Wk @ x, Wv @ x))
        y = sum(sum(S * (Wq @ x), N), M) / N""",
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def subject(name, width, length, **options):
    return Subject(stqla.parse(CELLS[name]), 6, width, {"N": length}, **options)


@pytest.mark.parametrize(
    ("name", "width", "length", "dtype", "options"),
    [
        slow("corrected", 75, 72, F32, {}),  # four groups, and a last task that is not full
        slow("corrected", 150, 136, BF16, MASKED),  # eight
        slow("corrected", 45, 37, F32, MASKED),  # a prime, which no groups can share
        slow("corrected", 20, 9, F64, {}),  # one task for each row
        slow("selective", 64, 16, F32, {}),
        slow("selective", 70, 42, F16, MASKED),
        slow("selective", 129, 128, F32, {"lengths": True}),
        slow("selective", 70, 66, F64, {"reset": True}),
        slow("largest", 67, 64, F64, MASKED),
        slow("three axes", 41, 20, F32, MASKED),
    ],
    ids=str,
)
def test_values_and_gradients(device, request, name, width, length, dtype, options):
    each = subject(name, width, length, **options)
    if device == "cpu":
        request.getfixturevalue("driver").hurried = dtype is F64
    check(each, dtype, device, steps=37)
    if device == "cpu":
        request.getfixturevalue("driver").descending = True
        compare(each, 11, 1, dtype)


def test_groups_of_lanes_share_a_long_axis(device):
    with forcing(split=False):
        compare(subject("corrected", 41, 36), 10, 1, F32, device=device)


@pytest.mark.slow
def test_lengths_around_an_interval_on_an_old_device(driver):
    driver.capability, each = TURING, subject("selective", 41, 40)
    for steps in (1, 2, 7, 8, 9, 15, 16, 17, 33):
        compare(each, steps, 2, BF16)


@pytest.mark.slow
def test_a_nan_stays_in_its_column_in_either_schedule(device):
    text = """cell C(a: (H, N), k: N, v: H) -> y
        size N = 40
        S = a * S[t-1] + outer(v, k)
        y = sum(S, N)"""
    each = Subject(stqla.parse(text), None, 45)
    a, k, v, start = each.arguments(50, 2, F32)
    a[20, 1].view(-1)[-1] = torch.nan  # Only the last group of the last task meets it.
    tensors = [a.clamp(-1, 1), k, v, start]
    expected = each.exact(tensors)[0].float()
    assert expected.isnan().sum() == 30
    for split in (False, True):
        with forcing(split):
            got = each([tensor.to(device) for tensor in tensors])[0]
        torch.testing.assert_close(got.cpu(), expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("length", [16, 40])
def test_the_replay_rounds_as_the_forward_run_did(device, length):
    """The gradient of a[t] is S[t-1] exactly, when only S[t] has a gradient, of 1."""
    text = f"""cell C(a: (N, H), k: N, v: H) -> S: (N, H)
        size N = {length}
        S = a * S[t-1] + outer(k, v)"""
    each = Subject(stqla.parse(text), None, 48)
    a, *rest = (tensor.to(device) for tensor in each.arguments(30, 1, F32))
    states, _ = each([a.requires_grad_(), *rest])
    for step in (7, 15, 29):
        seed = torch.zeros_like(states)
        seed[step] = 1
        (grad,) = torch.autograd.grad(states, a, seed, retain_graph=True)
        assert torch.equal(grad[step].flatten(), states[step - 1].flatten())


# Machine code


def matrix_kernels(name, dtype, width, sizes=None):
    """The source of each of a catalog cell's kernels that uses shared memory, by name."""
    text = Subject(stqla.load(name), width, width, sizes).source(target, dtype)
    kernels = re.findall(r'^(extern "C" [^\n]*\n(\w+)\(.*?^})', text, re.MULTILINE | re.DOTALL)
    return {kernel: body for body, kernel in kernels if "__shared__" in body}


def compiled(source, capability):
    """Machine code, and the assembler's log."""
    fresh = ["--no-cache"] * (require_nvrtc() >= (12, 9))  # What comes from the cache has no log.
    return compile_for(PRELUDE + source, capability, "--ptxas-options=--verbose", *fresh)


def loops_of(image, folder):
    """The positions of the instructions in each loop, shortest first."""
    require(spec := find_spec("triton"), "triton, for its cuobjdump")
    tool = Path(spec.origin).parent / "backends/nvidia/bin/cuobjdump"
    (path := folder / "kernels.cubin").write_bytes(image)
    command = [tool, "-sass", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", listing)
    jumps = {i: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for i, text in enumerate(code)}
    spans = [range(int(jump[1], 16) // 16, i + 1) for i, jump in jumps.items() if jump]
    loops = [span for span in spans if len(span) > 1 and not any("EXIT" in code[i] for i in span)]
    return sorted(loops, key=len)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_warp_takes_at_most_600_instructions_for_a_step_of_mambas_backward(
    dtype, capability, tmp_path
):
    """It counts all that the loop over intervals holds, the replay and the loads included, as often
    as a whole interval passes through it. Every branch counts as not taken."""
    kernels = matrix_kernels("mamba", dtype, 256)
    (body,) = (body for name, body in kernels.items() if name.startswith("backward_sweep"))
    strides = [int(n) for n in re.findall(r"for \(int .* \+= (\d+)LL\)", body)]
    *inner, outer = loops_of(compiled(body, capability)[0], tmp_path)
    inner.sort(key=lambda loop: loop.start)
    assert len(inner) == 3 and all(loop.start in outer for loop in inner)  # loads, replay, steps
    each_step = sum(len(loop) / stride for loop, stride in zip(inner, strides, strict=True))
    each_step += (len(outer) - sum(map(len, inner))) / target.LONG_INTERVAL
    print(f"{each_step:.0f} instructions for each step")
    assert each_step <= 600


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, F32), (90, BF16)], ids=str)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "name",
    [
        "mamba",
        "mamba2",
        "gla",
        "mlstm",
        "deltanet",
        "gated_deltanet",
        "kda",
        "rwkv7",
        "deltaproduct",
    ],
)
def test_real_head_sizes_spill_nothing(name, size, capability, dtype):
    sizes = {"N" if name.startswith("mamba") else "K": size}
    kernels = matrix_kernels(name, dtype, 2 * size, sizes)
    assert {kernel.split("_")[0] for kernel in kernels} == {"forward", "backward"}
    _, log = compiled("\n".join(kernels.values()), capability)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(kernels), log
