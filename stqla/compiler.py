"""The whole way from a cell to compiled code. It needs no PyTorch, and keeps nothing in memory.

text ─ catalog.parse → Cell ─ step_program → Program ─ plan → Plan ─ build → Executable
"""

import pickle
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from stqla.cache import cached
from stqla.schedule.plan import Hardware, Plan
from stqla.schedule.planner import plan_backward, plan_forward
from stqla.schedule.signature import Signature
from stqla.step.adjoint import differentiate
from stqla.step.lower import Lowering
from stqla.step.optimise import optimise
from stqla.step.passes import mask_padding, restart
from stqla.step.ports import choose, enclose
from stqla.step.program import Program
from stqla.step.static import add_up_held, cut
from stqla.step.value import m
from stqla.step.verify import verify


class CodeGenerator(Protocol):
    """What it takes to build a program."""

    def identity(self) -> str:
        """All that shapes its code, apart from the program and stqla's own source."""

    def prepare(self, program: Program) -> Program:
        """Runs its own passes."""

    def hardware(self, program: Program) -> Hardware: ...

    def generate(self, plan: Plan) -> Any:
        """Code for its launcher, as plain data."""


class Target(CodeGenerator, Protocol):
    """What a target's folder provides."""

    def source(self, plans: dict[str, Plan]) -> str:
        """The same code as one readable file."""


class Task(NamedTuple):
    """A forward run, or if any gradient is wanted, a backward one."""

    save: bool = False  # whether a forward run keeps what a backward one needs
    wanted: tuple[str, ...] = ()  # the inputs and parameters that need a gradient
    wanted_states: tuple[str, ...] = ()
    one_step: bool = False  # whether a backward run is sure to have only one step


class Executable(NamedTuple):
    signature: Signature
    code: Any


class LoopSchedule(NamedTuple):
    """How a state's loop runs."""

    chunk: int | None  # the steps in a chunk, or None if it takes one step at a time
    reason: str = ""  # why it takes single steps, as the end of a sentence that starts "The state"


def step_program(lowering: Lowering) -> Program:
    """The whole step, in which a static input is like any other."""
    return _padded(_unpadded(lowering), lowering)


def staged_programs(lowering: Lowering) -> tuple[Program, Program]:
    """The prelude and the main program of a cell that has static inputs."""
    prelude, main = cut(_unpadded(lowering), lowering.cell.statics)
    return _padded(verify(prelude), lowering), _padded(verify(main), lowering)


def _unpadded(lowering: Lowering) -> Program:
    program = verify(lowering.program)
    if lowering.options.reset:
        program = verify(restart(program, lowering.starts))
    return optimise(program)


def _padded(program: Program, lowering: Lowering) -> Program:
    return verify(mask_padding(program)) if lowering.options.lengths else program


def plan(program: Program, target: CodeGenerator, task: Task) -> Plan:
    program = verify(target.prepare(program))
    hardware = target.hardware(program)
    program, loops = enclose(program, hardware.chunker)
    if not (task.wanted or task.wanted_states):
        return plan_forward(program, loops, hardware, task.save)
    adjoint = differentiate(program, task.wanted, task.wanted_states)
    backward = adjoint.program
    if task.one_step and not loops:
        backward = _without_unwanted_states(backward, task.wanted_states)
    adjoint = adjoint._replace(program=verify(add_up_held(backward)))
    return plan_backward(program, loops, adjoint, hardware)


def _without_unwanted_states(adjoint: Program, wanted: tuple[str, ...]) -> Program:
    """A state's gradient is needed only by an earlier step or by the caller. It may cost as much
    as all the weights' gradients do."""
    zero = m.number(0, adjoint.real)
    carried = (past for past in adjoint.states if past not in adjoint.replayed)
    zeros = {past: m.conform(zero, past) for past in carried if past.label.name not in wanted}
    return replace(adjoint, states={**adjoint.states, **zeros})


def schedules(program: Program, target: Target) -> dict[str, LoopSchedule]:
    """How the loop of each state runs. Even one with chunks takes single steps in short calls."""
    program = target.prepare(program)
    program, choices = choose(program, target.hardware(program).chunker)
    found: dict[str, LoopSchedule] = {}
    for state in (value for loop in program.separation.loops for value in loop.nodes):
        if isinstance(choice := choices.get(state), str):
            found.setdefault(state.label.name, LoopSchedule(None, choice))
        elif choice:
            found[state.label.name] = LoopSchedule(choice.steps.now.size)
    return found


def build(program: Program, target: CodeGenerator, task: Task) -> Executable:
    """Equal arguments give the same bytes in any process, so they are kept on disk."""

    def generate() -> bytes:
        planned = plan(program, target, task)
        return pickle.dumps(Executable(planned.signature, target.generate(planned)))

    return pickle.loads(cached(f"{target.identity()} {task} {program.identity}", generate))


def source(program: Program, target: Target, prelude: Program | None = None) -> str:
    """The code for training, with every gradient."""
    programs = {"prelude_": prelude, "": program} if prelude and prelude.outputs else {"": program}
    plans = {}
    for prefix, each in programs.items():
        plans[f"{prefix}forward"] = plan(each, target, Task(save=True))
        plans[f"{prefix}backward"] = plan(each, target, Task(False, *each.differentiable))
    return target.source(plans)
