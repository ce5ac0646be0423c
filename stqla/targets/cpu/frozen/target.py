"""The CPU as the compiler sees it for a stream."""

from typing import NamedTuple

from stqla.schedule.plan import Hardware, Plan
from stqla.step.program import Program
from stqla.targets.cpu import target as cpu
from stqla.targets.cpu.frozen.lines import in_pieces
from stqla.targets.cpu.frozen.products import FrozenProducts, PackedMatrix
from stqla.targets.cpu.fused import NEAR_BYTES
from stqla.targets.cpu.jit import compile_objects
from stqla.targets.rounding import Format

PIECES = "pieces"


class StreamCode(NamedTuple):
    objects: cpu.ObjectCode
    entry: str
    matrices: list[PackedMatrix]
    matrix_bytes: int


class FrozenTarget(NamedTuple):
    format: Format
    lines: dict[str, int]  # as `Opened` has them

    def identity(self) -> str:
        return f"{cpu.identity()} {self}"

    def prepare(self, program: Program) -> Program:
        return cpu.prepare(program)

    def hardware(self, program: Program) -> Hardware:
        return cpu.hardware(program)

    def generate(self, plan: Plan) -> StreamCode:
        products = FrozenProducts(plan, cpu.tiles_for(plan), self.format)
        objects = cpu.generate(plan, products, NEAR_BYTES)
        kernels = [*products.kernels.values()]
        if self.lines:
            kernels.append(in_pieces(PIECES, cpu.ENTRY, plan.signature, self.lines))
        objects.files.extend(compile_objects(kernels) if kernels else [])
        entry = PIECES if self.lines else cpu.ENTRY
        return StreamCode(objects, entry, [*products.matrices.values()], products.matrix_bytes)
