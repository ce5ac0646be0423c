"""Matrix products, above all those that round their factors to bfloat16."""

import re
from dataclasses import astuple, replace
from math import inf, nan

import llvmlite.binding as llvm
import pytest
import torch

import stqla
from stqla import compiler
from stqla.runtime import routine
from stqla.targets.cpu import jit, launcher, processor, target
from stqla.targets.cpu.microkernel import HEIGHT, UNROLLED, MatmulTiles
from stqla.targets.cpu.processor import Processor, host
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, compare

SUM = stqla.parse("cell Sum(x: X) -> h: H\n param W\n h = h[t-1] + W @ x")
# Tiles of each height, odd numbers of rows, and several blocks of them.
SHAPES = [(7, 1), (1, 8), (3, 3), (1, 97), (1, 98), (5, 221)]


class Pairing(Processor):
    """Schedules as Zen 5 does, but prints only what the processor at hand can run."""

    vector_bytes, vector_registers, multiplies_bf16 = 64, 32, True


@pytest.fixture
def pairing(monkeypatch):
    found = host() if host().multiplies_bf16 else Pairing(*astuple(host()))
    monkeypatch.setattr(routine, "_routines", {})
    monkeypatch.setattr(processor, "_detect", lambda: found)


def surrounded(tensor, junk):
    """A view with the same entries, whose rows have junk on both sides."""
    return torch.nn.functional.pad(tensor, (3, 40), value=junk)[..., 3:-40]


def check_sum(width, height, rounded, given=torch.float32):
    """The oracle rounds the factors itself, so only float32's own errors remain."""
    rnn = stqla.compile(SUM, width, height)
    (weight,) = rnn.parameters()
    weight.data = weight.data.to(given).float()
    for steps, batch in SHAPES:
        x = surrounded(torch.randn(steps, batch, width).to(given).float(), nan).requires_grad_()
        seed = torch.randint(-1, 2, (steps, batch, height)).bfloat16()  # Its sums are exact.
        launcher._working_memory(1 << 24)[0].fill_(255)  # NaNs, in any dtype
        with torch.autocast("cpu"):
            y, state = rnn(x)
        found = state["l0.h"], *torch.autograd.grad(y, (x, weight), seed)
        a, w = (each.detach().to(rounded).double() for each in (x, weight))
        g = seed.double().flip(0).cumsum(0).flip(0)
        expected = (a @ w.T).sum(0), g @ w, g.flatten(0, 1).T @ a.flatten(0, 1)
        for got, exact in zip(found, expected, strict=True):
            assert (got - exact).abs().max() < 1e-5 * exact.abs().max(), (steps, batch)


def test_paired_products_round_only_their_factors(pairing, three_threads):
    check_sum(97, 131, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1), (2, 17), (63, 65), (64, 128), (65, 48), (1601, 1603)])
def test_paired_products_of_other_sizes(pairing, sizes):
    """Small products round nothing, so these factors need no rounding."""
    check_sum(*sizes, torch.bfloat16, given=torch.bfloat16)


def test_other_processors_round_nothing(older_processor):
    check_sum(1031, 61, torch.float32)


def test_padding_does_not_reach_paired_products(pairing):
    rnn, lengths = stqla.compile("gru", 67, 131), torch.tensor([9, 4, 0, 1, 7])
    x, is_padding = torch.randn(9, 5, 67), (torch.arange(9)[:, None] >= lengths)[..., None]

    def run(junk):
        given = x.masked_fill(is_padding, junk).requires_grad_()
        with torch.autocast("cpu"):
            y, _ = rnn(given, lengths=lengths)
        seed = torch.ones_like(y).masked_fill(is_padding, junk)
        return y, *torch.autograd.grad(y, (given, *rnn.parameters()), seed)

    for junk in (nan, inf):
        torch.testing.assert_close(run(junk), run(0), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [*AWKWARD.values(), *REARRANGED.values()], ids=[*AWKWARD, *REARRANGED]
)
def test_awkward_cells_with_paired_products(pairing, text):
    compare(Subject(stqla.parse(text), 70, 80, lengths=True, reset=True), 9, 5, torch.bfloat16)


@pytest.mark.skipif(host().is_arm, reason="needs LLVM's back end for x86")
def test_the_inner_loop_on_zen_5_keeps_its_sums_in_registers(monkeypatch):
    zen = Processor(host().triple, "znver5", ("+avx", "+avx512f", "+avx512bw", "+avx512bf16"))
    monkeypatch.setattr(processor, "_detect", lambda: zen)
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    tiles = MatmulTiles("f32", 16, 4, paired=True)
    (text,) = jit.compile_objects(k for k in tiles.kernels() if f"tile{HEIGHT}x4by1_" in k.name)
    blocks = (block for block in re.split(r"\n\S+:\n", text) if "vdpbf16ps" in block)
    loops = [re.split(r"\n\s+j\w+\s", block)[0] for block in blocks]
    for loop, terms in zip(sorted(loops, key=len), (1, UNROLLED), strict=True):
        assert loop.count("vdpbf16ps") == terms * HEIGHT * 4
        assert len(re.findall(r"broadcast\w+\s+\S*\(", loop)) == terms * HEIGHT
        # The only other vector instructions are the panel's four loads.
        assert loop.count("zmm") == terms * (HEIGHT * 4 * 3 + HEIGHT + 4)


def test_intel_keeps_its_products_in_float32():
    """Its dot product is the slower way."""
    intel = Processor("x86_64-unknown-linux-gnu", "sapphirerapids", ("+avx512f", "+avx512bf16"))
    assert not intel.multiplies_bf16
    assert replace(intel, name="znver5", features=(*intel.features, "+sse4a")).multiplies_bf16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matrices_are_read_where_they_lie(dtype):
    """Widening is exact, and the state is not rounded. So only float32's own errors remain."""
    rnn = stqla.compile(SUM, 203, 181, dtype=dtype)
    (weight,) = rnn.parameters()
    program = Subject(SUM, 203, 181).variant(dtype).program
    assert not compiler.plan(program, target, compiler.Task()).before
    for steps, batch in SHAPES[:4]:
        x = torch.randn(steps, batch, 203).to(dtype)
        with torch.no_grad():
            expected = (x.double() @ weight.double().T).sum(0)
            assert (rnn(x)[1]["l0.h"] - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("width", [11, 80])
@pytest.mark.parametrize(
    "text", [*AWKWARD.values(), *REARRANGED.values()], ids=[*AWKWARD, *REARRANGED]
)
def test_awkward_cells_with_half_precision_matrices(text, width):
    subject = Subject(stqla.parse(text), width, width)
    for steps, batch in (1, 1), (9, 5):
        compare(subject, steps, batch, torch.float16)


def test_parts_of_a_matrix_with_very_different_widths():
    cell = "cell Joined(x: X) -> h: H\n size Z = H + X\n param W: Z -> H\n h = W @ [h[t-1], x]"
    subject = Subject(stqla.parse(cell), 1100, 101)
    for batch in (6, 7, 20):  # Neither part is packed, and then the narrow one is.
        compare(subject, 1, batch, torch.float32)


def test_loops_that_walk_their_matrices_back_and_forth(three_threads):
    subject = Subject(stqla.load("lstm"), 5, 300)
    compare(subject, 7, 5, torch.float32)


def test_every_number_of_rows_that_the_tiles_divide_differently():
    """The sizes leave a partial panel each way, and terms after the last unrolled turn."""
    subject = Subject(SUM, 211, 203)
    for rows in range(7, 4 * HEIGHT):
        compare(subject, rows, 1, torch.float32)
