"""What Triton's compiler makes of the kernels. It needs no GPU."""

import re
import subprocess
import sys

import pytest
import torch

import stqla
from stqla import compiler
from stqla.compiler import Task
from stqla.schedule.plan import unlooped
from stqla.targets.cuda import device, target
from stqla.targets.cuda.dense.builds import Build, LoopKernels
from stqla.targets.cuda.jobs import MemoryJob
from stqla.targets.triton import jit
from stqla.targets.triton.jit import DeviceLimits
from stqla.targets.triton.launcher import ChunkBuild, ChunkKernels
from tests.cuda import loops
from tests.cuda.driver import SCRATCH_PARAMETERS
from tests.cuda.interpreter import require_triton
from tests.cuda.memories import STRUCTURES, memory
from tests.kernels.harness import Subject

A100, H100, SMALLEST = (
    DeviceLimits(80, 163 << 10),
    DeviceLimits(90, 227 << 10),
    DeviceLimits(86, 99 << 10),
)
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def codes(subject, dtype=torch.float32):
    """Those of forward and of backward."""
    program = subject.variant(dtype).program
    tasks = Task(save=True), Task(False, *program.differentiable)
    jobs = (job for task in tasks for job in compiler.build(program, target, task).code.jobs)
    return [job.chunks for job in jobs if isinstance(job, MemoryJob)]


def compiled(subject, dtype, limits):
    """The source of each kernel, and what it became. Triton fails if it does not fit."""
    require_triton()
    found = codes(subject, dtype)
    assert len(found) == 2
    for work, source, half in found:
        kernels = ChunkKernels(work, source, limits, half)
        build = ChunkBuild("tf32" if half else "tf32x3", kernels.has_vectors)
        for cuts in source.kernels:
            fitted = kernels.fitted(cuts, build)
            yield fitted.kernel.text, fitted.compiled


def inspected(kernel, option, folder):
    import triton

    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("limits", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", STRUCTURES)
def test_kernels_fit_use_tensor_cores_and_do_not_spill(name, size, dtype, limits, tmp_path):
    spilling = []
    for text, kernel in compiled(memory(name, size, size, heads=4), DTYPES[dtype], limits):
        assert kernel.metadata.shared <= limits.shared_bytes
        if " STACK:0 " not in inspected(kernel, "-res-usage", tmp_path):
            spilling.append(kernel.name)
        if "tl.dot" in text or "unit_inverse" in text:
            assert re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"]), kernel.name
    assert not spilling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "columns", "dtype", "limits"),
    [
        ("gated_deltanet", 256, 256, "bf16", A100),
        ("rwkv7", 256, 256, "f32", H100),
        ("kda", 128, 128, "bf16", SMALLEST),
        ("gla", 16, 16, "bf16", H100),
        ("deltaproduct", 20, 18, "f32", A100),
        ("three terms", 96, 200, "bf16", H100),
        ("shared keys", 17, 33, "bf16", H100),
    ],
)
def test_other_sizes_fit(name, keys, columns, dtype, limits):
    subject = memory(name, keys, columns, lengths=True, reset=True)
    sizes = [kernel.metadata.shared for _, kernel in compiled(subject, DTYPES[dtype], limits)]
    assert 0 < max(sizes) <= limits.shared_bytes


def test_a_compiled_kernel_takes_what_the_launcher_gives(driver):
    """Its own parameters come first, used or not, and then only addresses that may be null."""
    require_triton()
    text = """@triton.jit
def put(place, unused, number, PRECISION: tl.constexpr):
    tl.store(place, number)"""
    formals = [jit.Formal("*i64", 16), jit.Formal("i64"), jit.Formal("i32")]
    kernel = jit.compile_for(text, "put", formals, "tf32", jit.Setting(8, 1), 90)
    widths = re.findall(r"\.param \.[ub](\d+)", kernel.asm["ptx"].partition(".entry put(")[2])
    kernel.asm["cubin"] = b"put("  # The stand-in cannot read machine code.
    function = device.Device(torch.device("cuda", 0)).load_triton(kernel)
    assert widths[: function.parameters] == ["64", "64", "32", *["64"] * SCRATCH_PARAMETERS]
    assert re.search(rf"\.reqntid {function.threads}\b", kernel.asm["ptx"])
    assert kernel.metadata.num_ctas == 1 and driver.allowed == {function.handle: 0}


@pytest.mark.slow
@pytest.mark.parametrize("limits", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("name", "width", "dtype", "batch", "is_whole"),
    [
        ("lstm", 128, "bf16", 64, True),
        ("gru", 32, "f32", 64, True),
        ("slstm", 192, "bf16", 16, True),
        ("lnlstm", 64, "f32", 64, True),
        ("gru, reset first", 100, "f16", 64, True),
        ("every function on a loop", 32, "f32", 8, True),
        ("ordered neurons", 512, "bf16", 16, False),
        ("delay lines", 300, "f32", 16, False),
        ("lnlstm", 512, "bf16", 16, False),
        ("gru", 1024, "f32", 64, False),
        ("lstm", 1024, "bf16", 256, False),
    ],
)
def test_dense_loops_fit_use_tensor_cores_and_do_not_spill(
    name, width, dtype, batch, is_whole, limits, tmp_path
):
    require_triton()
    subject, precision = (
        loops.loop(name, width, lengths=True),
        "tf32x3" if dtype == "f32" else "tf32",
    )
    for code in loops.codes(subject, (DTYPES | {"f16": torch.float16})[dtype]):
        kernels = LoopKernels(code, limits, 132)
        tile, *_ = kernels.tiles(batch, precision, None)
        assert (tile is None) == is_whole
        for fitted in unlooped([kernels.built(Build(tile, precision, True))]):
            source, kernel = fitted.kernel, fitted.compiled
            assert kernel.metadata.shared <= limits.shared_bytes
            (stack,) = re.findall(r" STACK:(\d+)", inspected(kernel, "-res-usage", tmp_path))
            # A sine may keep an array there, for large angles.
            assert int(stack) <= 32 * ("libdevice.sin" in source.text), kernel.name
            has_cores = re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"])
            assert bool(has_cores) == ("tl.dot" in source.text), kernel.name


def test_no_word_of_the_cell_reaches_the_source():
    cell = stqla.parse("""cell Secret(secret_k: SecretK, secret_v: SecretV) -> secret_y: SecretV
        size SecretK = 16
        size SecretV = 16
        secret = 0.9 * secret[t-1] + outer(secret_k, secret_v)
        secret_y = dot(secret, secret_k, SecretK)""")
    texts = [repr(code.source) for code in codes(Subject(cell, None, None))]
    assert len(texts) == 2 and "secret" not in "".join(texts).lower()
    assert Subject(cell, None, None).source(target, torch.float32).count("def state") == 2


@pytest.mark.parametrize(("keys", "columns"), [(8, 64), (64, 8), (272, 16)])
def test_a_state_that_does_not_suit_the_tiles_stays_in_steps(keys, columns):
    program = memory("gla", keys, columns).variant().program
    assert not any(target.hardware(program).chunker(program, past) for past in program.states)


@pytest.mark.slow
def test_stqla_imports_without_triton():
    program = """import sys; sys.modules["triton"] = None
import stqla.runtime.routine, stqla.targets.triton.jit as jit
assert not jit.is_installed()"""
    subprocess.run([sys.executable, "-c", program], check=True)
