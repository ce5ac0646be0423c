"""Hand-written kernels, from the kernel IR to an object file and into the process."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch

from stqla.codegen.kernel import Kernel
from stqla.codegen.maths import MATHS
from stqla.targets.cpu.jit import MachineCode, compile_objects, host_key
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.symbols import outside_symbols

HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


def start(name="run", real="f32"):
    k = Kernel(name, real, host().vector_bytes // (4 if real == "f32" else 8), MATHS)
    return k, *k.declare("source", "result", "count")


def scaling(factor, name="run"):
    k, source, result, _ = start(name)
    k.store(k.load(source, 0, "f32") * factor, result, 0, "f32")
    return k


def load(kernel, linked=None):
    return MachineCode(compile_objects([kernel]), [kernel.name], outside_symbols(), linked)


def call(code, source, result, count=0):
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.addresses["run"])
    function(source.data_ptr(), result.data_ptr(), count)
    return result


def copying(source_dtype, result_dtype, stride, real="f32"):
    """Copies `count` elements that lie `stride` apart, or with no stride, one at a time."""
    k, source, result, count = start(real=real)
    with k.loop(0, count, k.lanes if stride else 1) as i:
        index, left = i * max(stride, 1), count - i if stride else None
        value = k.load(source, index, source_dtype, stride, left)
        k.store(value, result, index, result_dtype, stride, left)
    return load(k)


def assert_same_bits(got, expected):
    assert torch.equal(got.isnan(), expected.isnan())
    got, expected = (x.masked_fill(x.isnan(), 0).view(torch.uint8) for x in (got, expected))
    assert torch.equal(got, expected)


def check_half_precision(name, stride):
    dtype, step = HALVES[name], max(stride, 1)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    # Each number, the ties between neighbours, and the float32 on either side of each tie.
    ties = (every[:-1].float() / 2 + every[1:].float() / 2).view(torch.int32)
    edges = torch.tensor([65519.996, 65520, 1e5, 3.4e38, -3.4e38, 1e-45, inf, nan])
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    wide = torch.cat([every.float(), *((ties + i).view(torch.float32) for i in (-1, 0, 1))])
    for source, names, target in (
        (every[1:], (name, "f32"), torch.float32),
        (torch.cat([wide, edges, nans, edges[:1]]), ("f32", name), dtype),
    ):
        spaced = source.repeat_interleave(step)
        expected = torch.full((len(spaced) + 64,), 7, dtype=target)
        result = call(copying(*names, stride), spaced, expected.clone(), len(source))
        expected[: len(spaced) : step] = source.to(target)
        assert_same_bits(result, expected)


@pytest.mark.parametrize("stride", [0, 1, 3])
@pytest.mark.parametrize("name", HALVES)
def test_half_precision_rounds_as_pytorch_does(name, stride):
    check_half_precision(name, stride)


@pytest.mark.parametrize("name", HALVES)
def test_half_precision_on_older_processors(name, older_processor):
    check_half_precision(name, 0)
    check_half_precision(name, 1)


def test_flushing_denormals_leaves_arrays_in_registers(older_processor, monkeypatch):
    k, source, result, count = start()
    k.flushes_denormals, total = True, k.array(1, vector=True)
    total[0] = 0.0
    with k.loop(0, count, k.lanes) as i:
        total[0] += k.load(source, i, "f32", 1)
    k.store(total[0], result, 0, "f32", 1)
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    (text,) = compile_objects([k])
    assert "ldmxcsr" in text
    assert len(re.findall(r"mov[au]ps\s+%[xy]mm\d+, \S*\(", text)) == 1  # the result's store


def test_bytes_load_as_zero_or_one():
    flags = torch.tensor([0, 1, 2, 255, 0], dtype=torch.uint8)
    assert call(copying("bool", "f32", 0), flags, torch.empty(5), 5).tolist() == [0, 1, 1, 1, 0]


def test_float64_kernels_take_narrower_dtypes():
    x = torch.randn(11)
    result = call(copying("f32", "bf16", 1, "f64"), x, torch.empty(11, dtype=torch.bfloat16), 11)
    assert torch.equal(result, x.bfloat16())


def test_a_misspelt_operation_is_an_error_when_it_is_written():
    k, x, *_ = start()
    with pytest.raises(AttributeError, match="tahn"):
        k.tahn(x)
    for write, name in (
        (lambda: k.apply("softmax", x), "softmax"),
        (lambda: k.emit("warp", [], "int", False), "warp"),
        (lambda: k.do("prefech", [x]), "prefech"),
        (lambda: k.reduce("mul", x), "reduce_mul"),
    ):
        with pytest.raises(ValueError, match=name):
            write()
    assert not k.body


def test_a_call_reaches_the_linked_code_and_a_missing_one_is_an_error():
    k, *parameters = start()
    k.call("triple", *parameters)
    assert call(load(k, load(scaling(3, "triple"))), torch.ones(1), torch.empty(1)).item() == 3
    with pytest.raises(RuntimeError):
        load(k)
    with pytest.raises(RuntimeError, match="walk"):
        MachineCode(compile_objects([scaling(2)]), ["walk"], {})


def test_the_key_tells_processors_apart(older_processor, monkeypatch):
    older = host_key()
    monkeypatch.undo()
    assert older != host_key()


SINE = """
from stqla.codegen.kernel import Kernel
from stqla.codegen.maths import MATHS
from stqla.targets.cpu.jit import compile_objects, host_key
k = Kernel("run", "f32", 4, MATHS)
(x,) = k.declare("x")
k.store(k.sin(k.load(x, 0, "f16", 1)), x, 0, "bf16", 1)
result = f"{host_key()} {compile_objects([k])}"
"""


def test_a_process_without_pytorch_compiles_the_same_bytes():
    exec(SINE, here := {})
    program = f"import sys; sys.modules['torch'] = None\n{SINE}print(result)"
    there = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert there.stdout.strip() == here["result"], there.stderr


def test_threads_compile_the_same_bytes_with_no_lock():
    def run(factor):
        code = load(scaling(factor))
        return compile_objects([scaling(5)]), call(code, torch.ones(1), torch.empty(1)).item()

    with ThreadPoolExecutor(4) as pool:
        objects, results = zip(*pool.map(run, range(16)), strict=True)
    assert len(set(map(tuple, objects))) == 1
    assert results == tuple(range(16))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_code_keeps_no_memory():
    def cycle(times):
        for factor in range(times):
            load(scaling(factor))
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = cycle(10)
    assert cycle(60) - before < 1 << 20  # A linker that stayed would take 160 KB each time.
