"""Rows of the batch across the lanes of a vector, on the CPU."""

from dataclasses import replace

import pytest
import torch

import stqla
from stqla import compiler
from stqla.runtime import routine
from stqla.targets.cpu import processor, target
from stqla.targets.cpu.across import choice
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, backpropagate, compare, leaves

CELLS = AWKWARD | REARRANGED
LEAKY = "cell C(x: H) -> h: H\n param a\n h = a * h[t-1] + tanh(x)"
COMBS = """cell C(x: H) -> y: H
    param a
    u = x + a * u[t-5]
    y = tanh(u) - 0.5 * y[t-21] + 0.1 * y[t-2]"""
DENSE_COMB = "cell C(x) -> h\n param W, V\n h = tanh(W @ x + V @ h[t-6])"


@pytest.fixture
def forced(monkeypatch):
    """Any two rows of a thread go across the lanes, in every pass that can take them."""
    monkeypatch.setattr(routine, "_routines", {})
    for real in "f32", "f64":
        monkeypatch.setitem(choice.MARGINS, real, 0)


def goes_across(subject, dtype=torch.float32):
    plan = compiler.plan(subject.variant(dtype).program, target, compiler.Task())
    return "_across" in target.source({"forward": plan})


@pytest.mark.parametrize("text", [LEAKY, DENSE_COMB])
def test_only_narrow_cells_are_compiled_both_ways(text, monkeypatch):
    monkeypatch.setitem(choice.MARGINS, "f32", 1.05)
    cell = stqla.parse(text)
    assert [goes_across(Subject(cell, n, n)) for n in (1, 2, 128)] == [True, True, False]


def test_a_pass_with_little_of_the_work_is_compiled_once(monkeypatch):
    monkeypatch.setitem(choice.MARGINS, "f32", 1.05)
    cell = stqla.parse("""cell C(x: X, u: scalar) -> h, n: scalar
        param W
        h = tanh(W @ x) + 0.5 * h[t-1]
        n = tanh(u) + 0.5 * n[t-1]""")
    assert [goes_across(Subject(cell, n, n)) for n in (8, 256)] == [True, False]


def test_whole_and_partial_vectors_of_rows(forced, three_threads):
    subject = Subject(stqla.parse(LEAKY), 1, 1)
    for steps, batch in [(3, 9), (6, 6), (16, 24), (33, 28), (17, 52), (40, 101)]:
        compare(subject, steps, batch, torch.float32, reverse=steps == 33)


@pytest.mark.parametrize("text", [COMBS, pytest.param(DENSE_COMB, marks=pytest.mark.slow)])
def test_each_row_moves_its_delay_lines_by_its_own_length(text, forced):
    subject = Subject(stqla.parse(text), 2, 2, lengths=True)
    assert goes_across(subject, torch.float64)
    for reverse in False, True:
        compare(subject, 45, 11, reverse=reverse)


@pytest.mark.parametrize("layout", ["batch first", "gaps", "one row"])
def test_any_strides(layout, forced):
    subject = Subject(stqla.parse(LEAKY), 1, 1)
    x, *others = subject.arguments(20, 19, torch.float32)
    x = {
        "batch first": x.transpose(0, 1).contiguous().transpose(0, 1),
        "gaps": x.repeat_interleave(3, 1)[:, ::3],
        "one row": x[:, :1].expand_as(x),
    }[layout]
    compare(subject, 20, 19, torch.float32, arguments=[x, *others])


def test_a_nan_stays_in_its_row(forced):
    subject = Subject(stqla.load("rnn"), 3, 3)
    clean = subject.arguments(20, 22, torch.float32)
    spoilt = [clean[0].clone(), *clean[1:]]
    spoilt[0][5, [2, 21]] = torch.nan
    found = []
    for tensors in map(leaves, (clean, spoilt)):
        y, final = subject(tensors)
        found.append((y, backpropagate([y], tensors, [torch.ones_like(y)])[0], final[None]))
    others = [row for row in range(22) if row not in (2, 21)]
    for right, got in zip(*found, strict=True):
        assert torch.equal(got[:, others], right[:, others])
        assert got[-1, [2, 21]].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_awkward_cells(name, forced):
    subject = Subject(stqla.parse(CELLS[name]), 5, 5, lengths=True, reset=True)
    compare(subject, 37, 13, reverse=len(name) % 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, forced):
    compare(Subject(stqla.load("gru"), 9, 9), 20, 21, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_processors_vectors(vector_bytes, forced, monkeypatch):
    host = processor.host()
    monkeypatch.setattr(processor.Processor, "vector_bytes", vector_bytes)
    # The disk cache tells processors apart by their features.
    features = (*host.features, *host.features[:vector_bytes])
    monkeypatch.setattr(processor, "_detect", lambda: replace(host, features=features))
    for name in "lstm", "mingru":
        compare(Subject(stqla.load(name), 19, 5, reset=True), 20, 70, torch.float32)
