"""Writes one step of a program as C, stage by stage."""

from collections.abc import Iterator
from typing import NamedTuple

from stqla.codegen.ordered import WALKS
from stqla.step.value import Value, count
from stqla.step.walks import FEW_LANES
from stqla.targets.c.memory import CPlace, LocalArray
from stqla.targets.c.model import TrainedModel
from stqla.targets.c.nests import NestWriter
from stqla.targets.c.passes import groups_of
from stqla.targets.c.placement import CPlacement
from stqla.targets.c.printer import CKernel, CPrinter
from stqla.targets.c.products import PackedMatrices, pack
from stqla.targets.c.tasks import Products, group, is_nested
from stqla.targets.c.text import WIDEST, block
from stqla.targets.c.tiles import CTile, TilePlace

LARGEST_LANEWISE_SYSTEM = 256  # entries in a matrix that each lane may eliminate for itself


class WrittenStage(NamedTuple):
    is_loop: bool  # whether its lines are one step, and not the whole window
    arrays: list[LocalArray]  # that only it uses
    lines: list[str]
    floats: int  # in the other arrays that its lines declare


class StepWriter:
    def __init__(self, model: TrainedModel, placement: CPlacement) -> None:
        self.model, self.placement, self.memory = model, placement, placement.memory
        self.packed: dict[tuple[str, ...], PackedMatrices] = {}

    def write(self) -> Iterator[WrittenStage]:
        placement = self.placement
        for stage, tasks in enumerate(placement.tasks):
            placement.enter(stage)
            self.k, known = CKernel(), len(self.memory.arrays)
            for first, *rest in group(tasks, placement.operands):
                if isinstance(first, tuple):
                    self._products(first)
                elif is_nested(first):
                    NestWriter(self.k, placement, [first, *rest]).write()
                elif isinstance(first, Value):
                    (self._draw if first.op == "input" else self._walk)(first)
            for past in placement.program.states:
                if past.is_line and placement.stages[past] == stage:
                    at = f"state->{self.memory.fields[past].position}"
                    self.k.write(f"if (++{at} == {past.label.length}) {at} = 0;")
            own = [array for array in self.memory.arrays[known:] if array.last_stage is None]
            floats = sum(array.size * (WIDEST if array.vector else 1) for array in self.k.arrays)
            if tasks:
                yield WrittenStage(stage % 2 == 0, own, CPrinter(self.k).lines(), floats)

    def _products(self, values: Products) -> None:
        matrix, operand = values[0].args
        names = tuple(dict.fromkeys(value.args[0].label.name for value in values))
        if names not in self.packed:
            self.packed[names] = pack(self.memory, self.model.matrices, names)
        packed, groups, rows = self.packed[names], groups_of(values[0]), matrix.axes[-2].size
        source = self.placement.place(operand)
        if groups > 1:
            self._grouped_product(values[0], packed, source)
            return
        title = f"{names[0]} {'etc' if names[1:] else 'product'}"
        out = self.placement.array(title, packed.length, packed.floats, values)
        for value in values:
            start = packed.starts[value.args[0].label.name]
            is_padded = packed.panels == 1 or rows % WIDEST == 0
            place = CPlace.of(out.row, value.axes, is_padded, start, out.length)
            self.placement.places[value] = place
        if (stage := self.placement.stage) % 2:
            first = source.address.replace("[t]", "[0]").replace("(done + t)", "done")
            ends = f"{out.name}[0], {out.length}", f"{first}, {source.step}"
            codes = f"(float *){self._codes(packed, 1, range(stage, stage + 1))}"
            self.k.write(*packed.multiply(*ends, "count", codes))
        else:
            ends = f"{out.row}, 0", f"{source.address}, 0"
            self.k.write(*packed.multiply(*ends, "1", self._codes(packed, 1)))

    def _codes(self, packed: PackedMatrices, operands: int, stages: range | None = None) -> str:
        floats = operands * packed.code_floats
        return self.memory.local("codes", str(floats), floats, stages).name if floats else ""

    def _grouped_product(self, value: Value, packed: PackedMatrices, source: CPlace) -> None:
        """For a matrix with blocks, or one that is shared over further axes."""
        *blocks, rows, columns = value.args[0].axes
        groups, length = groups_of(value), packed.length
        out = result = self.placement.place(value).address
        if length != str(rows.size):
            out = self.memory.local("padded", f"{groups} * {length}", groups * packed.floats).name
        many = count(blocks)
        shared = str(groups // many), self._codes(packed, groups // many)
        if blocks:
            into = f"{out} + block * {length}, {many} * {length}"
            operand = f"{source.address} + block * {columns.size}, {many * columns.size}"
            call = packed.multiply(into, operand, *shared, "[block]")
            self.k.write(*block(f"for (int block = 0; block < {many}; block++)", call))
        else:
            operand = f"{source.address}, {columns.size}"
            self.k.write(*packed.multiply(f"{out}, {length}", operand, *shared))
        if out != result:
            size = f"{rows.size} * sizeof(float)"
            copy = f"memcpy({result} + row * {rows.size}, {out} + row * {length}, {size});"
            self.k.write(*block(f"for (int row = 0; row < {groups}; row++)", [copy]))

    def _draw(self, noise: Value) -> None:
        kind, generator = self.model.noise[noise.label.name], self.memory.generator(noise)
        out = self.placement.place(noise).address
        self.k.write(f"draw_{kind}({out}, {count(noise.axes)}, &state->{generator});")

    def _walk(self, value: Value) -> None:
        first = value.args[0]
        free = [axis for axis in value.axes if axis not in value.along and axis.size >= FEW_LANES]
        if value.along[1:] and count(value.along) > LARGEST_LANEWISE_SYSTEM:
            free = [axis for axis in free if axis not in first.axes]
        tile = CTile(self.k, free[-1] if free else None)
        *args, result = (
            TilePlace(tile, self.placement.place(each, tile.order(each.axes)))
            for each in (*value.args, value)
        )
        WALKS[value.op](tile, value, args, result)  # type: ignore[arg-type]
