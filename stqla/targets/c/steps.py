"""Writes one step of a program as C, stage by stage."""

from collections.abc import Iterator
from typing import NamedTuple

from stqla.codegen.ordered import WALKS
from stqla.step.value import Value, count
from stqla.step.walks import FEW_LANES
from stqla.targets.c.matrices import PackedMatrices, pack
from stqla.targets.c.memory import LocalArray
from stqla.targets.c.nests import NestWriter
from stqla.targets.c.passes import vectors_in
from stqla.targets.c.placement import CPlacement
from stqla.targets.c.places import CPlace
from stqla.targets.c.printer import CKernel, CPrinter
from stqla.targets.c.stages import is_loop
from stqla.targets.c.tasks import JointProduct, Task, nest_axes
from stqla.targets.c.text import WIDEST, block
from stqla.targets.c.tiles import CTile, TilePlace
from stqla.targets.snapshot import Snapshot

LARGEST_LANEWISE_SYSTEM = 256  # entries in a matrix that each lane may eliminate for itself


class WrittenStage(NamedTuple):
    is_loop: bool  # whether its lines take one step, and not the whole window
    arrays: list[LocalArray]  # that only it uses
    lines: list[str]
    floats: int  # in the other arrays that its lines declare

    def body(self) -> list[str]:
        """This has to wait until the memory is allotted."""
        return [*(array.declaration() for array in self.arrays), *self.lines]


class StepWriter:
    def __init__(self, shot: Snapshot, placement: CPlacement) -> None:
        self.shot, self.placement, self.memory = shot, placement, placement.memory
        self.packed: dict[tuple[str, ...], PackedMatrices] = {}  # by the names of the matrices

    def stages(self) -> Iterator[WrittenStage]:
        tasks = self.placement.tasks
        for stage in (stage for stage, listed in enumerate(tasks.by_stage) if listed):
            self.placement.enter(stage)
            self.k, earlier = CKernel(), len(self.memory.arrays)
            for group in tasks.grouped(stage):
                self._write(group)
            for past in tasks.program.states:
                if past.is_line and tasks.stages[past] == stage:
                    position = f"state->{self.memory.states[past].position}"
                    self.k.write(f"if (++{position} == {past.label.length}) {position} = 0;")
            own = [array for array in self.memory.arrays[earlier:] if array.last_stage is None]
            floats = sum(array.size * (WIDEST if array.vector else 1) for array in self.k.arrays)
            yield WrittenStage(is_loop(stage), own, CPrinter(self.k).lines(), floats)

    def _write(self, group: list[Task]) -> None:
        match group[0]:
            case JointProduct([product]) if vectors_in(product) > 1:
                self._repeated_product(product)
            case JointProduct(products):
                self._products(products)
            case Value(op="input") as noise:
                self._draw(noise)
            case Value() as value if nest_axes(value) is None:
                self._walk(value)
            case _:
                NestWriter(self.k, self.placement, group).write()

    def _products(self, products: list[Value]) -> None:
        matrix, operand = products[0].args
        packed, source = self._packed(products), self.placement.place(operand)
        title = f"{matrix.label.name} {'etc' if len(packed.starts) > 1 else 'product'}"
        out = self.placement.array(title, packed.length, packed.floats, products)
        is_padded = packed.panels == 1 or matrix.axes[-2].size % WIDEST == 0
        for value in products:
            start = packed.starts[value.args[0].label.name]
            place = CPlace.of(out.row, value.axes, is_padded, start, out.length)
            self.placement.places[value] = place
        if is_loop(stage := self.placement.stage):
            ends = f"{out.row}, 0", f"{source.address}, 0"
            self.k.write(*packed.multiply(*ends, "1", self._codes(packed, 1)))
        else:
            ends = f"{out.name}[0], {out.length}", f"{source.window_address}, {source.step_stride}"
            codes = f"(float *){self._codes(packed, 1, range(stage, stage + 1))}"
            self.k.write(*packed.multiply(*ends, "count", codes))

    def _repeated_product(self, product: Value) -> None:
        """For a matrix with blocks, or one that is shared over further axes."""
        (*blocks, rows, columns), vectors = product.args[0].axes, vectors_in(product)
        packed, source = self._packed([product]), self.placement.place(product.args[1]).address
        out = result = self.placement.place(product).address
        if (length := packed.length) != str(rows.size):  # The rows are padded, unlike the result's.
            out = self.memory.local("padded", f"{vectors} * {length}", vectors * packed.floats).name
        many = count(blocks)
        shared = str(vectors // many), self._codes(packed, vectors // many)
        if blocks:
            into = f"{out} + block * {length}, {many} * {length}"
            operand = f"{source} + block * {columns.size}, {many * columns.size}"
            call = packed.multiply(into, operand, *shared, "[block]")
            self.k.write(*block(f"for (int block = 0; block < {many}; block++)", call))
        else:
            self.k.write(*packed.multiply(f"{out}, {length}", f"{source}, {columns.size}", *shared))
        if out != result:
            size = f"{rows.size} * sizeof(float)"
            copy = f"memcpy({result} + row * {rows.size}, {out} + row * {length}, {size});"
            self.k.write(*block(f"for (int row = 0; row < {vectors}; row++)", [copy]))

    def _packed(self, products: list[Value]) -> PackedMatrices:
        names = tuple(dict.fromkeys(value.args[0].label.name for value in products))
        if names not in self.packed:
            self.packed[names] = pack(self.memory, names, self.shot.format)
        return self.packed[names]

    def _codes(self, packed: PackedMatrices, operands: int, stages: range | None = None) -> str:
        """An array for the rounded operands, if the product rounds them."""
        floats = operands * packed.code_floats
        return self.memory.local("codes", str(floats), floats, stages).name if floats else ""

    def _draw(self, noise: Value) -> None:
        kind, generator = self.shot.noise[noise.label.name].kind, self.memory.generator(noise)
        out = self.placement.place(noise).address
        self.k.write(f"draw_{kind}({out}, {count(noise.axes)}, &state->{generator});")

    def _walk(self, value: Value) -> None:
        """For a running sum or an elimination, in which each lane works for itself."""
        free = [axis for axis in value.axes if axis not in value.along and axis.size >= FEW_LANES]
        if len(value.along) > 1 and count(value.along) > LARGEST_LANEWISE_SYSTEM:
            free = [axis for axis in free if axis not in value.args[0].axes]
        tile = CTile(self.k, free[-1] if free else None)
        *args, result = (
            TilePlace(tile, self.placement.place(each, tile.order(each.axes)))
            for each in (*value.args, value)
        )
        WALKS[value.op](tile, value, args, result)  # type: ignore[arg-type]
