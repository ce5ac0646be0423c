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
# A single row gains from a fused loop whose weights are up to this size.
FUSED_BYTES = 1 << 17


class StreamCode(NamedTuple):
    objects: cpu.ObjectCode
    entry: str
    matrices: dict[int, PackedMatrix]
    matrix_bytes: int
    replaced: list[int]  # the slots of the weights that are read only as those matrices


class FrozenTarget(NamedTuple):
    format: Format
    lines: dict[str, int]  # as `Opened` has them
    fused_bytes: int  # of the weights in a fused loop, at most

    @classmethod
    def suiting(cls, batch: int, format: Format, lines: dict[str, int]) -> "FrozenTarget":
        """A fused loop takes one row at a time, and reads only float32."""
        is_far = batch == 1 and format == "float32"
        return cls(format, lines, FUSED_BYTES if is_far else NEAR_BYTES)

    def identity(self) -> str:
        return f"{cpu.identity()} {self}"

    def prepare(self, program: Program) -> Program:
        return cpu.prepare(program)

    def hardware(self, program: Program) -> Hardware:
        return cpu.hardware(program)

    def generate(self, plan: Plan) -> StreamCode:
        products = FrozenProducts(plan, cpu.tiles_for(plan), self.format)
        objects = cpu.generate(plan, products, self.fused_bytes)
        kernels = [*products.routines.kernels.values()]
        if self.lines:
            kernels.append(in_pieces(PIECES, cpu.ENTRY, plan.signature, self.lines))
        objects.files.extend(compile_objects(kernels) if kernels else [])
        entry = PIECES if self.lines else cpu.ENTRY
        passes = (each for each in unlooped(in_steps(plan.passes)) if isinstance(each, Products))
        fused = {p.matrix.slot for each in passes for p in each.each if p not in products.taken}
        replaced = [slot for slot in products.matrices if slot not in fused]
        return StreamCode(objects, entry, products.matrices, products.matrix_bytes, replaced)
