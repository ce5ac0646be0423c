"""Writes the body of the function that runs the steps."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Literal, NamedTuple

from stqla.step.program import Program
from stqla.step.value import Axis, Value, count
from stqla.targets.c.memory import CMemory, padded_length
from stqla.targets.c.naming import find_equations
from stqla.targets.c.passes import Rewriter
from stqla.targets.c.placement import CPlacement, Ports
from stqla.targets.c.places import STEP, STEP_OF_CALL, CPlace
from stqla.targets.c.printer import CKernel, CPrinter
from stqla.targets.c.stages import assign_stages, is_staged, last_stage
from stqla.targets.c.steps import StepWriter, WrittenStage
from stqla.targets.c.tasks import TaskList
from stqla.targets.c.text import block, comment, times
from stqla.targets.c.tiles import CTile, TilePlace
from stqla.targets.snapshot import Snapshot


class CPort(NamedTuple):
    name: str  # in the cell
    argument: str  # in C
    shape: tuple[int, ...]  # of one step
    role: Literal["input", "static", "output"]

    @property
    def width(self) -> int:
        return prod(self.shape)


class RunWriter:
    """Gives the body's `lines`, and the `allotment` of the memory that they need."""

    def __init__(self, shot: Snapshot, memory: CMemory, ports: list[CPort]) -> None:
        self.shot, self.memory, self.ports = shot, memory, ports
        self.rewriter = Rewriter(memory.weights, find_equations(shot))
        held, prelude = self._once(shot.prelude)
        steps = self._steps(held)
        starts, start = self._once(shot.start)
        stages = [*prelude, *steps, *start]
        self.allotment = memory.allot(sum(stage.floats for stage in stages))

        private = {array for stage in stages for array in stage.arrays}
        self.lines = []
        if self.allotment.work:
            self.lines += ["float *work = state->work + to_boundary(state->work);"]
        self.lines += [array.declaration() for array in memory.arrays if array not in private]
        self.lines += ["if (steps == 0) return;", *self._move_shared_inputs()]
        if start:
            first = [*start[0].body(), *self._fill_states(starts), "state->started = 1;"]
            self.lines += block("if (!state->started)", first)
        if prelude:
            self.lines += [
                *comment("This reads only static inputs."),
                *block("", prelude[0].body()),
            ]
        self.lines += self._with_aligned_states(_loops(steps))

    def _once(self, program: Program | None) -> tuple[Ports, list[WrittenStage]]:
        """The places of the results, and the only stage, of a program of the static inputs."""
        if program is None:
            return {}, []
        program, results = self.rewriter.prepare(program), {}
        statics = {
            p.name: CPlace(p.argument, p.width, {}) for p in self.ports if p.role == "static"
        }
        for name, value in program.outputs.items():
            size = count(value.axes)
            array = self.memory.local(f"{name} given", str(size), size)
            results[name] = CPlace(array.name, size, {}, step_stride="0")
        stages = dict.fromkeys(filter(is_staged, program.values), 0)
        return results, self._write(program, stages, statics, results)

    def _steps(self, held: Ports) -> list[WrittenStage]:
        """The stages of the main program, which also reads what the prelude has `held`."""
        program = self.rewriter.prepare(self.shot.program)
        stages = assign_stages(program)
        step = STEP_OF_CALL if last_stage(stages) else STEP
        inputs, outputs = dict(held), dict[str, CPlace]()
        for port in self.ports:
            origin, stride = step + times(port.width), str(port.width)
            place = CPlace(port.argument, port.width, {}, origin=origin, step_stride=stride)
            (outputs if port.role == "output" else inputs)[port.name] = place
        return self._write(program, stages, inputs, outputs)

    def _write(
        self, program: Program, stages: dict[Value, int], inputs: Ports, outputs: Ports
    ) -> list[WrittenStage]:
        tasks = TaskList(program, stages)
        placement = CPlacement(self.memory, self.rewriter.names, tasks, inputs, outputs)
        return [*StepWriter(self.shot, placement).stages()]

    def _with_aligned_states(self, loops: list[str]) -> list[str]:
        """The caller's struct need not be aligned. So a small state gets a local copy, which may
        also stay in registers, and a large one is moved within its member."""
        before, after = [], []
        for member in self.memory.states.values():
            name = member.name
            if member.is_copied:
                before += [f"ALIGNED float {name}[{padded_length(member.order)}] = {{0}};"]
                before += [f"memcpy({name}, state->{name}, sizeof state->{name});"]
                after += [f"memcpy(state->{name}, {name}, sizeof state->{name});"]
            elif member.shift:
                arguments = f"state->{name}, &state->{member.shift}, {count(member.order)}"
                before += [f"float *{name} = realigned({arguments});"]
        return [*before, *loops, *after]

    def _move_shared_inputs(self) -> Iterator[str]:
        """An input that shares its buffer with a wider output moves to the end of that buffer, so
        that no step is overwritten before it is read."""
        for x, y in product(self.ports, repeat=2):
            if (x.role, y.role) == ("input", "output") and y.width > x.width:
                end = f"{y.argument} + steps{times(y.width - x.width)}"
                size = f"steps{times(x.width)} * sizeof(float)"
                yield f"if ({x.argument} == {y.argument})"
                yield f"  {x.argument} = (const float *)memmove({end}, {x.argument}, {size});"

    def _fill_states(self, starts: Ports) -> list[str]:
        """Repeats the start of each name over all the steps that its states hold."""
        tile = CTile(CKernel(), None)
        for past, member in self.memory.states.items():
            if start := starts.get(past.label.name):
                order = (Axis("#steps", past.label.length), *member.order)
                state = TilePlace(tile, CPlace.of(f"state->{member.name}", order))
                for at in tile.every(order):
                    state.store(at, TilePlace(tile, start.start_of(past)).load(at))
        return CPrinter(tile.k).lines()


def _loops(stages: list[WrittenStage]) -> list[str]:
    if all(stage.is_loop for stage in stages):
        return block("for (size_t t = 0; t < steps; t++)", stages[0].body())
    lines = ["const int count = steps - done < WINDOW ? (int)(steps - done) : WINDOW;"]
    for stage in stages:
        body = stage.body()
        lines += block("for (int t = 0; t < count; t++)", body) if stage.is_loop else body
    return block("for (size_t done = 0; done < steps; done += WINDOW)", lines)
