"""Writes the body of the function that runs the steps, and decides where its working memory is."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from stqla.step.program import Program
from stqla.step.value import Axis, Value, count
from stqla.targets.c.memory import CMemory, CPlace, LocalArray, times
from stqla.targets.c.model import TrainedModel
from stqla.targets.c.passes import Rewriter
from stqla.targets.c.placement import CPlacement
from stqla.targets.c.printer import CKernel, CPrinter
from stqla.targets.c.stages import assign_stages, is_staged, last_stage
from stqla.targets.c.steps import StepWriter, WrittenStage
from stqla.targets.c.text import block, comment, padded, round_up
from stqla.targets.c.tiles import CTile, TilePlace

STACK_FLOATS = 32768  # 128 KB. Arrays beyond this go into the caller's struct.
# The longest whose arrays fit on the stack is taken. A shorter one would wait for the weights.
WINDOWS = 48, 36, 24


class CPort(NamedTuple):
    name: str  # in the cell
    argument: str
    shape: tuple[int, ...]
    role: str  # "input", "static" or "output"

    @property
    def width(self) -> int:
        return prod(self.shape)


class RunWriter:
    """Gives the `lines`, the `window`, and the floats that arrays take on the `stack` and in the
    struct's member `work`."""

    def __init__(self, model: TrainedModel, memory: CMemory, ports: list[CPort]) -> None:
        self.model, self.memory, self.ports = model, memory, ports
        self.rewriter = Rewriter(memory.weights, dict(model.names))
        statics = {p.name: CPlace(p.argument, p.width, {}) for p in ports if p.role == "static"}
        held, prelude = self._once(model.prelude, statics)
        stages = self._steps(self.rewriter.prepare(model.program), held)
        starts, start = self._once(model.start, statics)
        everything = [*prelude, *stages, *start]

        self.stack = memory.copied + sum(stage.floats for stage in everything)
        self._allot()
        local = {array for stage in everything for array in stage.arrays}
        self.lines = self._declare(array for array in memory.arrays if array not in local)
        self.lines += ["if (steps == 0) return;", *self._make_room()]
        if start:
            first = [*self._body(start[0]), *self._fill(starts), "state->started = 1;"]
            self.lines += block("if (!state->started)", first)
        if prelude:
            self.lines += comment("This reads only static inputs.")
            self.lines += block("", self._body(prelude[0]))
        self.lines += self._with_copies(self._loops(stages))

    def _once(
        self, program: Program | None, statics: dict[str, CPlace]
    ) -> tuple[dict[str, CPlace], list[WrittenStage]]:
        """The places of the results of a program that runs once a call, and its only stage."""
        if program is None:
            return {}, []
        program, places = self.rewriter.prepare(program), {}
        for name, value in program.outputs.items():
            size = count(value.axes)
            array = self.memory.local(f"{name} given", str(size), size)
            places[name] = CPlace(array.name, size, {}, step="0")
        stages = dict.fromkeys(filter(is_staged, program.values), 0)
        return places, self._write(program, stages, statics, places)

    def _steps(self, program: Program, held: dict[str, CPlace]) -> list[WrittenStage]:
        stages = assign_stages(program)
        step = "(done + t)" if last_stage(stages) else "t"
        inputs, outputs = held, dict[str, CPlace]()
        for name, argument, shape, role in self.ports:
            width = prod(shape)
            place = CPlace(argument, width, {}, origin=step + times(width), step=str(width))
            (outputs if role == "output" else inputs)[name] = place
        return self._write(program, stages, inputs, outputs)

    def _write(
        self, program: Program, stages: dict[Value, int], *ports: dict[str, CPlace]
    ) -> list[WrittenStage]:
        placement = CPlacement(self.memory, self.rewriter.names, program, stages, *ports)
        return [*StepWriter(self.model, placement).write()]

    def _allot(self) -> None:
        owners = [array for array in self.memory.arrays if not array.shares]

        def floats(array: LocalArray, window: int) -> int:
            return round_up(array.floats * (1 if array.last_stage is None else window))

        def fits(window: int) -> bool:
            return self.stack + sum(floats(array, window) for array in owners) <= STACK_FLOATS

        self.window = next(filter(fits, WINDOWS), WINDOWS[-1])
        self.work, self.offsets = 0, {}
        for array in sorted(owners, key=lambda array: floats(array, self.window)):
            size = floats(array, self.window)
            if self.stack + size <= STACK_FLOATS:
                self.stack += size
            else:
                self.offsets[array], self.work = self.work, self.work + size

    def _declare(self, arrays: Iterable[LocalArray]) -> list[str]:
        lines = []
        for array in arrays:
            name, row = array.name, f"[{array.length}]"
            work = f"&state->work[{self.offsets.get(array)}]"
            if array.shares:
                lines.append(f"float (*{name}){row} = {array.shares.name};")
            elif array not in self.offsets:
                steps = "" if array.last_stage is None else "[WINDOW]"
                lines.append(f"{'ALIGNED ' * (array.floats > 1)}float {name}{steps}{row};")
            elif array.last_stage is None:
                lines.append(f"float *{name} = {work};")
            else:
                lines.append(f"float (*{name}){row} = (float (*){row}){work};")
        return lines

    def _body(self, stage: WrittenStage) -> list[str]:
        return [*self._declare(stage.arrays), *stage.lines]

    def _loops(self, stages: list[WrittenStage]) -> list[str]:
        if all(stage.is_loop for stage in stages):
            return block("for (size_t t = 0; t < steps; t++)", self._body(stages[0]))
        lines = ["const int count = steps - done < WINDOW ? (int)(steps - done) : WINDOW;"]
        for stage in stages:
            if stage.is_loop:
                lines += block("for (int t = 0; t < count; t++)", self._body(stage))
            else:
                lines += stage.lines
        return block("for (size_t done = 0; done < steps; done += WINDOW)", lines)

    def _with_copies(self, loops: list[str]) -> list[str]:
        """A local copy of a state is aligned and padded, and may stay in registers."""
        before, after = [], []
        for name, order, *_ in (each for each in self.memory.fields.values() if each.is_copied):
            length = padded(count(order)) if count(order) > 1 else 1
            before += [f"ALIGNED float {name}[{length}] = {{0}};"]
            before += [f"memcpy({name}, state->{name}, sizeof state->{name});"]
            after += [f"memcpy(state->{name}, {name}, sizeof state->{name});"]
        return [*before, *loops, *after]

    def _make_room(self) -> Iterator[str]:
        """An input that shares its buffer with a wider output moves to the end of it."""
        for x in (port for port in self.ports if port.role == "input"):
            for y in (port for port in self.ports if port.role == "output"):
                if y.width > x.width:
                    end = f"{y.argument} + steps{times(y.width - x.width)}"
                    size = f"steps{times(x.width)} * sizeof(float)"
                    yield f"if ({x.argument} == {y.argument})"
                    yield f"  {x.argument} = (const float *)memmove({end}, {x.argument}, {size});"

    def _fill(self, starts: dict[str, CPlace]) -> list[str]:
        """Repeats one step of each name over all its states."""
        tile = CTile(CKernel(), None)
        for past, field in self.memory.fields.items():
            if start := starts.get(past.label.name):
                order = (Axis("#steps", past.label.length), *field.order)
                state = TilePlace(tile, CPlace.of(f"state->{field.name}", order))
                for at in tile.every(order):
                    state.store(at, TilePlace(tile, within_step(past, start)).load(at))
        return CPrinter(tile.k).lines()


def within_step(past: Value, step: CPlace) -> CPlace:
    """Where a state finds its entries in one step of its name. An axis of steps does not move."""
    _, offset, strides = past.part
    pairs = zip(past.axes, strides, strict=True)
    moving = {axis: stride for axis, stride in pairs if axis.size > 1 and stride < step.size}
    return replace(step, strides=moving, offset=offset % step.size)
