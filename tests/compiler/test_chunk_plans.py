"""The `Chunks` pass: its boundary, its twin, and the layers in which it stands."""

import sys
from types import SimpleNamespace

import pytest
import torch

import stqla
from stqla import compiler
from stqla.compiler import LoopSchedule, Task
from stqla.runtime import routine
from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Chunks, Sweep
from stqla.schedule.signature import KEPT_PARTS, Role
from stqla.step.chunk import chunk
from stqla.step.ports import chunked_loops
from stqla.step.value import count
from stqla.targets.cpu import target as cpu
from stqla.targets.cuda import target as cuda
from tests.compiler.memories import LAYERS, MEMORIES, all_slow_but, cell_of, layer_of, program_of
from tests.kernels.harness import Subject, compare

FLAGS = {"reset": True, "lengths": True}
SIZE = 16


def in_chunks(program, state):
    return chunk(program, state, SIZE)


def eager(target, chunker=in_chunks):
    """The target, if it wanted every linear memory in chunks."""
    return SimpleNamespace(
        prepare=target.prepare, hardware=lambda p: target.hardware(p)._replace(chunker=chunker)
    )


def chunks(program, task, target=cpu):
    plan = compiler.plan(program, eager(target), task)
    return plan, [each for each in plan.passes if isinstance(each, Chunks)]


def check_training_plans(program, target, loops):
    tasks = Task(save=True), Task(False, *program.differentiable)
    (forward, ahead), (backward, back) = (chunks(program, task, target) for task in tasks)
    assert len(ahead) == len(back) == loops
    for role in KEPT_PARTS:
        assert len({each.signature.footprint.row_bytes[role] for each in (forward, backward)}) == 1
    for each in ahead:
        (other,) = (other for other in back if other.chunked.state == each.chunked.state)
        assert each.checkpoint and each.checkpoint == other.checkpoint
        for read, written, found in zip(
            each.chunked.outputs, each.outputs, other.outputs, strict=True
        ):
            assert found == written or not (found or read in each.chunked.looped)
        check_twin(each, each.outputs)
        check_twin(other, other.gradients)


def check_twin(loop, results):
    fixed = [ref for at, ref in enumerate(loop.inputs) if loop.chunked.is_fixed(at)]
    totals = {ref for each in loop.twin for _, ref in each.totals}
    refs = {*loop.inputs, *filter(None, [*loop.outputs, *loop.seeds, *loop.gradients])}
    assert all(ref.is_fixed for ref in fixed) and totals <= set(loop.gradients)
    assert {ref.role for ref in refs.difference(fixed, totals)} <= set(PER_STEP)
    assert all(isinstance(each, Sweep) for each in loop.twin)
    stored = {ref for each in loop.twin for _, ref in each.stores} | totals
    assert stored >= set(filter(None, results)) and stored.isdisjoint(loop.inputs)
    finals = [state.final for each in loop.twin for state in each.states.values()]
    assert finals == [loop.final] * bool(loop.final)


@pytest.mark.parametrize("name", all_slow_but(LAYERS, "one after another", "weights on the loop"))
def test_both_directions_agree_on_what_is_kept(name):
    body, loops = LAYERS[name]
    check_training_plans(program_of(layer_of(body), 5, 10, lengths=True), cpu, loops)


@pytest.mark.slow
@pytest.mark.parametrize("target", [cpu, cuda], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", MEMORIES)
def test_every_spelling_plans(name, target):
    for options in ({}, FLAGS):
        check_training_plans(program_of(cell_of(MEMORIES[name]), **options), target, 1)


def test_only_the_wanted_gradients_are_computed():
    program = program_of(cell_of(MEMORIES["scalar gate"]))
    _, (loop,) = chunks(program, Task(wanted=("q",)))
    wanted = [
        v.label.name for v, ref in zip(loop.chunked.inputs, loop.gradients, strict=True) if ref
    ]
    assert wanted == ["q"] and not loop.initial


def test_no_matrix_is_saved_for_each_step():
    program = program_of(cell_of(MEMORIES["mini-batch"], {"G": 2, "K": 32, "V": 32, "N": 2}))
    plan, (loop,) = chunks(program, Task(save=True))
    assert plan.signature.footprint.row_bytes[Role.SAVED] < count(loop.chunked.state.axes) * 8 / 4


def test_a_bare_loop_in_half_precision_uses_the_callers_tensors():
    cell = cell_of(MEMORIES["scalar gate"])
    program = Subject(cell, None, None).variant(torch.bfloat16).program
    for task in (Task(save=True), Task(False, *program.differentiable)):
        plan, (loop,) = chunks(program, task, cuda)
        assert plan.passes == [loop]


def test_a_schedule_says_why_a_loop_takes_steps():
    program = program_of(stqla.load("mlstm"), 8, 8)
    vector = LoopSchedule(None, "is not a matrix")
    assert compiler.schedules(program, eager(cpu)) == {"m": vector, "n": vector, "C": (SIZE, "")}
    assert "these sizes" in compiler.schedules(program, eager(cpu, lambda *_: None))["C"].reason


@pytest.mark.slow
@pytest.mark.parametrize("read", ["dot(S{0}, q, K)", "S{0}"], ids=["apart", "together"])
def test_recognition_is_linear_in_the_program(read):
    def calls(states):
        lines = [f"S{i} = g * S{i}[t-1] + outer(k, v / {i + 2})" for i in range(states)]
        lines += [f"s{i} = {read.format(i)}" + f" + s{i - 1}" * bool(i) for i in range(states)]
        last = f"s{states - 1}"
        lines.append(f"y = {last}" if "dot" in read else f"y = dot({last}, q, K)")
        program, made = program_of(cell_of("\n".join(lines))), []
        sys.setprofile(lambda *_: made.append(None))
        try:
            assert len(chunked_loops(program, in_chunks)) == (states if "dot" in read else 0)
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(24) < 4.5 * calls(6)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(routine, "_routines", {})
    monkeypatch.setattr(cpu, "FEWEST_KEYS", 2)
    monkeypatch.setattr(cpu, "FEWEST_COLUMNS", 2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, FLAGS], ids=["plain", "flags"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_equal_the_reference(small_chunks, name, options):
    """The twin takes all of the short call, and the last steps of the long one."""
    torch.manual_seed(0)
    subject = Subject(layer_of(LAYERS[name][0]), 5, 10, **options)
    compare(subject, 3, 2)
    compare(subject, 70, 2)
