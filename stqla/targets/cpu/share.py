"""How threads share a call.

The rows of the batch are cut into groups that never wait for each other. Each has its own part
of every buffer, and its own copy of the matrices' gradients. When there is one group, workers
share each pass instead, and meet at its end.
"""

from stqla.codegen.frame import (
    BATCH,
    CHUNK,
    DESCRIBED_BY,
    KEPT_AT,
    STEPS,
    WORK_AT,
    Field,
    Frame,
    Window,
    argument_fields,
)
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.plan import BYTES, Plan, Ref

GROUPS, WORKERS, LOOP_WORKERS = Field("groups"), Field("workers"), Field("loop_workers")
PACKED_AT, COPIES_AT = Field("packed"), Field("copies")
HEAP_AT, HEAP_BYTES = Field("heap"), Field("heap_bytes")  # Each thread has that many.
HEADER = (
    STEPS,
    BATCH,
    CHUNK,
    GROUPS,
    WORKERS,
    LOOP_WORKERS,
    KEPT_AT,
    WORK_AT,
    PACKED_AT,
    COPIES_AT,
    HEAP_AT,
    HEAP_BYTES,
)
CONTEXT = ("fields", "group", "first_row", "rows", "start", "stop", "origin", "workers")


def field_order(plan: Plan) -> list[Field]:
    """A call is described by an array of these."""
    return [*HEADER, *argument_fields(plan)]


def part_of(k: Kernel, count: Operand, worker: Reg, workers: Reg, unit: int = 1) -> tuple[Reg, Reg]:
    """A worker's part of range(count), cut at multiples of `unit`."""
    units = (count + (unit - 1)) // unit
    start, stop = (units * (worker + i) // workers * unit for i in (0, 1))
    return k.min(start, count), k.min(stop, count)


class Share(Frame):
    """A function that does one worker's part, for one group, of a window of steps."""

    def __init__(self, k: Kernel, plan: Plan, slots: dict[Field, int]) -> None:
        *self.context, self.worker = k.declare(*CONTEXT, "worker")
        fields, self.group, self.first_row, self.rows, *window, self.workers = self.context
        self.window = Window(*window)
        super().__init__(k, plan, lambda field: k.load(fields, slots[field], "i64"))
        with k.inside(k.prologue):  # A call has several groups or several workers, never both.
            k.heap = self[HEAP_AT] + (self.group + self.worker) * self[HEAP_BYTES]

    def part(self, count: Operand, unit: int = 1) -> tuple[Reg, Reg]:
        return part_of(self.k, count, self.worker, self.workers, unit)

    def context_for(self, window: Window, workers: Operand) -> list[Operand]:
        return [*self.context[:4], window.start, window.stop, window.origin, workers]

    def batch(self) -> Reg:
        return self.rows

    def base(self, ref: Ref) -> Reg:
        start = super().base(ref)
        with self.k.inside(self.k.prologue):
            rows = self.first_row
            if ref.role not in DESCRIBED_BY:
                rows = self.plan.rows(ref.role, self[STEPS], rows, self[CHUNK])
            return start + rows * (self.strides(ref)[1] * BYTES[ref.dtype])
