"""The CPU as the compiler sees it for a stream."""

from typing import NamedTuple

from stqla.schedule.plan import Hardware, Plan, Products, in_steps, unlooped
from stqla.step.program import Program
from stqla.targets.cpu import target as cpu
from stqla.targets.cpu.frozen.lines import in_pieces
from stqla.targets.cpu.frozen.products import FrozenProducts, PackedMatrix
from stqla.targets.cpu.fused import NEAR_BYTES
from stqla.targets.cpu.jit import compile_objects
from stqla.targets.rounding import Format

PIECES = "pieces"
# A single row gains from a fused loop with this many bytes of weights, beyond the nearest cache.
FAR_BYTES = 1 << 17


class StreamCode(NamedTuple):
    objects: cpu.ObjectCode
    entry: str  # the name of the function to call
    matrices: dict[int, PackedMatrix]  # by the slots of their weights
    matrix_bytes: int
    replaced: list[int]  # the slots of the weights that are read only as those matrices


class FrozenTarget(NamedTuple):
    format: Format
    lines: dict[str, int]  # as `OpenedProgram` has them
    one_row: bool  # whether the batch is 1

    def identity(self) -> str:
        return f"{cpu.identity()} {self}"

    def prepare(self, program: Program) -> Program:
        return cpu.prepare(program)

    def hardware(self, program: Program) -> Hardware:
        return cpu.hardware(program)

    def generate(self, plan: Plan) -> StreamCode:
        products = FrozenProducts(plan, cpu.tiles_for(plan), self.format)
        # A fused loop reads its weights again for each row, and only in float32. So a batch or a
        # narrow format gains from one only while they stay in the nearest cache.
        fused_bytes = FAR_BYTES if self.one_row and self.format == "float32" else NEAR_BYTES
        objects = cpu.generate(plan, products, fused_bytes, self.one_row)
        kernels = [*products.routines.kernels.values()]
        if self.lines:
            kernels.append(in_pieces(PIECES, cpu.ENTRY, plan.signature, self.lines))
        if kernels:
            objects.files.extend(compile_objects(kernels))
        entry = PIECES if self.lines else cpu.ENTRY
        passes = (each for each in unlooped(in_steps(plan.passes)) if isinstance(each, Products))
        fused = {p.matrix.slot for own in passes for p in own.each if p not in products.written}
        replaced = [slot for slot in products.matrices if slot not in fused]
        return StreamCode(objects, entry, products.matrices, products.matrix_bytes, replaced)
