"""Small dense loops, which the CPU runs as one loop body."""

from dataclasses import replace

import pytest
import torch

import stqla
from stqla import compiler
from stqla.runtime import routine
from stqla.schedule.fused import Fused, fuse_loops, fuse_products
from stqla.schedule.panels import Core
from stqla.schedule.plan import Gradients, Loop, Products, Sweep
from stqla.targets.cpu import fused, processor, target
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, compare

EFFECT = """cell C(x) -> y: scalar
    param Wz, Wn, Vz, Vn, b
    param O: H -> scalar
    param c: scalar
    z = sigmoid(Wz @ x + Vz @ h[t-1])
    h = z * h[t-1] + (1 - z) * tanh(Wn @ x + Vn @ (z * h[t-1]) + b)
    y = O @ h + c"""
PACKED = REARRANGED["packed gates"]
CORE = Core(lanes=8, registers=16, near_bytes=20 << 10, far_bytes=1 << 20)


def passes_of(text, inputs, width, backwards=False, core=CORE):
    program = Subject(stqla.parse(text), inputs, width).variant().program
    task = compiler.Task(False, *program.differentiable) if backwards else compiler.Task()
    return fuse_loops(compiler.plan(program, target, task).passes, core, "f32")


def kinds(passes):
    return [type(each) for each in passes]


def test_a_loop_takes_in_the_learnware_that_its_cache_has_room_for():
    assert kinds(passes_of(EFFECT, 1, 20)) == [Fused]
    assert kinds(passes_of(EFFECT, 1, 100)) == [Fused]
    assert kinds(passes_of(EFFECT, 300, 20)) == [Products, Fused]
    assert kinds(passes_of(EFFECT, 1, 400)) == [Products, Loop, Products, Sweep]
    # The sweep that is left adds up the gradient of `c`.
    assert kinds(passes_of(EFFECT, 1, 20, backwards=True)) == [Fused, Sweep, Gradients]


@pytest.mark.parametrize(
    "width, depth, kind", [(8, 2, Fused), (40, 2, Products), (8, 12, Products)]
)
def test_a_few_tiny_products_get_bodies_of_their_own(width, depth, kind):
    layers = [f"param W{i}: H -> H\n h{i + 1} = tanh(W{i} @ h{i})" for i in range(depth)]
    text = "\n".join([f"cell C(h0: H) -> h{depth}", *layers])
    passes = fuse_products(passes_of(text, width, width), CORE, "f32")
    assert kinds(passes) == [kind, Sweep] * depth


def test_backward_finds_the_operand_of_a_read_out_along_with_the_gradients():
    text = "cell C(x) -> y\n param W, V, O\n h = tanh(W @ x + V @ h[t-1])\n y = O @ h"
    loop = passes_of(text, 8, 8, backwards=True)[0]
    assert (kinds(loop.body).count(Sweep), kinds(loop.steps).count(Sweep)) == (2, 1)


def test_each_gate_of_a_packed_matrix_begins_a_vector():
    (loop,) = passes_of(PACKED, 1, 12)
    for panel in loop.panels:
        assert [strip.result.size for strip in panel.strips] == [8, 4] * 4


def test_short_axes_get_short_vectors():
    wide = CORE._replace(lanes=16, registers=32)
    assert [passes_of(EFFECT, 1, n, core=wide)[0].lanes for n in (3, 8, 9, 40)] == [4, 8, 16, 16]


def test_a_small_loop_calls_no_library():
    program = Subject(stqla.parse(EFFECT), 1, 20).variant().program
    code = target.generate(compiler.plan(program, target, compiler.Task()))
    assert not any(b"stqla_product" in file for file in code.files)


@pytest.mark.parametrize(
    "text, inputs, width", [(EFFECT, 1, 13), (EFFECT, 3, 75), (PACKED, 300, 20)]
)
def test_every_way_through_a_small_loop(text, inputs, width, three_threads):
    """One step reads packed gates in bands, and a wide loop is fused only in long, thin calls."""
    subject = Subject(stqla.parse(text), inputs, width)
    for steps, batch in [(1, 1), (9, 1), (12, 2), (20, 4), (7, 70)]:
        compare(subject, steps, batch, torch.float32, reverse=batch == 2)


def test_what_lies_beyond_an_axis_reaches_no_result():
    """In the spare lanes this divides 0 by 0."""
    text = """cell C(x) -> y: scalar
        param W, V
        param O: H -> scalar
        u = W @ x + V @ h[t-1]
        h = tanh(u) / u
        y = O @ h + mean(h)"""
    compare(Subject(stqla.parse(text), 2, 11), 9, 2)


@pytest.mark.slow
@pytest.mark.parametrize("near", [0, 1 << 20], ids=["far", "near"])
@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("name", ["lnlstm", "slstm", "cfc", "ltc", "mclstm", "blocks", "effect"])
def test_other_processors_schedules(name, vector_bytes, near, monkeypatch):
    """LLVM spells out vectors of any width with the instructions that this one has."""
    host = processor.host()
    monkeypatch.setattr(routine, "_routines", {})
    monkeypatch.setattr(processor.Processor, "vector_bytes", vector_bytes)
    monkeypatch.setattr(processor.Processor, "vector_registers", 32)
    monkeypatch.setattr(fused, "NEAR_BYTES", near)
    monkeypatch.setattr(fused, "LARGE_NEAR_BYTES", near)
    # The disk cache tells processors apart by their features.
    features = (*host.features, *host.features[: vector_bytes + bool(near)])
    monkeypatch.setattr(processor, "_detect", lambda: replace(host, features=features))
    text = (AWKWARD | {"effect": EFFECT}).get(name)
    subject = Subject(
        stqla.parse(text) if text else stqla.load(name), 5, 21, lengths=True, reset=True
    )
    arguments = subject.arguments(12, 2, torch.float32)
    if name == "ltc":  # A negative `dt` would bring its denominator near 0.
        arguments[1].abs_()
    compare(subject, 12, 2, torch.float32, arguments=arguments)
