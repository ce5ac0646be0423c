"""The products of frozen matrices, in each format and for each kind of processor."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

import stqla
from stqla.codegen.kernel import Kernel
from stqla.targets.cpu import processor
from stqla.targets.cpu.frozen import instructions
from stqla.targets.cpu.frozen.matrices import Int8Matrix
from stqla.targets.cpu.printer import print_modules
from stqla.targets.rounding import FORMATS, rounded
from tests.kernels.conftest import older_processor  # noqa: F401

# Two matrices with one operand, a sum of two products, and blocks. No size fills its vectors.
PRODUCTS = """
cell C(x: X, u: (G, K)) -> y: H, z: H, v: (G, K)
  size G = 2
  size K = 67
  param A, B, C: X -> H
  param R: K -> K per G
  y = A @ x + C @ x[t-1]
  z = B @ x
  v = R @ u
"""
ROWS = 109  # more than a block of them, with some left for each height of tile


def stored(matrix, format):
    """What the manual says that a format holds."""
    if format == "int8":
        scale = matrix.abs().amax(-1, keepdim=True) / 127
        return (matrix / scale).round() * scale
    return matrix.to(getattr(torch, format)).float()


@torch.no_grad()
def check_products(format):
    rnn = stqla.compile(stqla.parse(PRODUCTS), 150, 75, backend="reference")
    stream = stqla.freeze(rnn, weights=format)
    xs = torch.randn(ROWS, 150), torch.randn(ROWS, 134)
    xs[0][3], xs[0][4], xs[0][5] = 0, 1e-20 * xs[0][4], 1e20  # Such sums would saturate.
    for weight in rnn.parameters():
        weight.copy_(stored(weight, format))
    whole = stream(xs)
    for found, exact in zip(whole, rnn(xs)[0], strict=True):
        # Only int8 rounds the operands too, each to about a 127th of the largest near it.
        error = (found - exact).abs().amax(1)
        assert (error <= (0.03 if format == "int8" else 1e-5) * exact.abs().amax(1)).all()

    stream.reset()
    parts = [
        stream(pair) for pair in zip(*(x.split([1, 2, 7, ROWS - 10]) for x in xs), strict=True)
    ]
    assert all(map(torch.equal, map(torch.cat, zip(*parts, strict=True)), whole))

    for poison in torch.nan, torch.inf:
        xs[0][1, -1] = poison
        assert stream((xs[0][:3], xs[1][:3]))[1].isfinite().sum(1).tolist() == [75, 0, 75]


@pytest.mark.parametrize("format", FORMATS)
def test_products_are_right_and_do_not_depend_on_the_blocks(format):
    check_products(format)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_products_on_older_processors(format, older_processor):  # noqa: F811
    check_products(format)


def plain_vnni(a, total, unsigned, signed):
    """What `vpdpbusd` does, a byte at a time."""
    wide, total = f"<{4 * a.lanes} x i32>", instructions._as(a, total, "i32")
    x, y = (
        a.put(wide, f"{op} {instructions._as(a, each, 'i8')} to {wide}")
        for op, each in (("zext", unsigned), ("sext", signed))
    )
    products = a.binary("mul", x, y)
    for byte in range(4):
        order = ", ".join(f"i32 {4 * lane + byte}" for lane in range(a.lanes))
        picked = f"shufflevector {products}, {products}, <{a.lanes} x i32> <{order}>"
        total = a.binary("add", total, a.put(f"<{a.lanes} x i32>", picked))
    return instructions._as(a, total, "float")


@pytest.mark.parametrize(
    "dot",
    [
        instructions.ByteDot(instructions._portable, 4),
        pytest.param(instructions.ByteDot(plain_vnni, 16, offset=128), marks=pytest.mark.slow),
    ],
    ids=["portable", "as with VNNI"],
)
def test_int8_with_the_instructions_of_other_processors(dot, monkeypatch):
    monkeypatch.setenv("STQLA_CACHE_DIR", "off")
    monkeypatch.setattr(Int8Matrix, "dot", dot)
    monkeypatch.setattr(Int8Matrix, "vectors", 4)
    check_products("int8")


@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [
        ("znver5", ("+avx", "+avx2", "+avx512f", "+avx512vnni"), "vpdpbusd"),
        ("alderlake", ("+avx", "+avx2", "+avxvnni"), "vpdpbusd"),
        ("skylake-avx512", ("+avx", "+avx2", "+avx512f"), "vpmaddubsw"),
        ("neoverse-n1", (), "sdot"),
    ],
)
def test_each_processor_gets_its_instruction(name, features, instruction):
    other = replace(processor.host(), name=name, features=features)
    if other.is_arm != (instruction == "sdot"):
        pytest.skip("LLVM is set up only for this machine's architecture")
    layout = Int8Matrix(64, 64, other)
    k = Kernel("tile", "f32", layout.lanes)
    operand, panels = k.declare("operand", "panels")
    sums = k.array(1, vector=True)
    sums[0] = 0.0
    layout.multiply(k, [operand], panels, sums)
    k.store(sums[0], operand, 0, "f32", 1)
    machine = llvm.Target.from_triple(other.triple).create_target_machine(cpu=name)
    (text,) = print_modules([k], other, apart=False)
    assert instruction in machine.emit_assembly(llvm.parse_assembly(text))


def test_int8_takes_rows_of_zeros_and_of_tiny_numbers():
    matrix = np.array([[0, 0, 0], [1e-44, 0, -3e-44], [1, -0.5, 0.004]], np.float32)
    found = rounded(matrix, "int8")
    assert np.abs(found[:2]).max() <= 3e-44
    np.testing.assert_allclose(found[2], [1, -64 / 127, 1 / 127], rtol=1e-6)
