"""How threads share a call.

The rows of the batch are cut into groups that never wait for each other. Each has its own part
of every buffer, and its own copy of the matrices' gradients. When there is one group, workers
share each pass instead, and meet at its end. A group with large states takes its rows in turns,
a few at a time through the whole call, so that those states stay in cache.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stqla.codegen.frame import BATCH, REVERSE, STEPS, Field, Frame, Window, port_fields
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.plan import Plan
from stqla.schedule.ref import Ref
from stqla.schedule.signature import (
    BYTES,
    DESCRIBED_BY,
    KEPT_PARTS,
    WORKING,
    Footprint,
    Role,
    Signature,
)

# The fields of a call's `Schedule`. A chunk here is the steps in a window of time.
CHUNK, GROUPS, WORKERS, LOOP_WORKERS = map(Field, ("chunk", "groups", "workers", "loop_workers"))
TURN_ROWS, STEPWISE = map(Field, ("turn_rows", "stepwise"))
WORK_AT = Field("work")  # the address of the working memory
# The bytes into it at which the values of `Role.ONCE`, the packed matrices, the gradients' copies,
# the stages of linear memories and the heap begin.
ONCE, PACKED, COPIES, STAGES, HEAP = map(Field, ("once", "packed", "copies", "stages", "heap"))
# 1 if `ONCE` and `PACKED` are filled already. The steps only read them, so streams share them.
PREPARED = Field("prepared")
STAGE_BYTES = Field("stage_bytes")  # for each row of a turn
HEAP_BYTES = Field("heap_bytes")  # for each thread
HEADER = (
    *(STEPS, BATCH, REVERSE),
    *(CHUNK, GROUPS, WORKERS, LOOP_WORKERS, TURN_ROWS, STEPWISE),
    *(PREPARED, ONCE, PACKED, COPIES, STAGES, STAGE_BYTES, HEAP, HEAP_BYTES),
)


class Context(NamedTuple):
    """What a function is told of its part of a call. It lies in memory as an array of integers."""

    fields: Reg  # the address of the call's
    group: Operand = 0
    turn: Operand = 0
    first_row: Operand = 0
    rows: Operand = 1
    start: Operand = 0  # These three are a `Window`.
    stop: Operand = 0
    origin: Operand = 0
    workers: Operand = 1

    def during(self, window: Window, workers: Operand) -> "Context":
        return self._replace(**window._asdict(), workers=workers)


def field_order(signature: Signature) -> list[Field]:
    """A call is described by an array of these. The addresses, which change most, come first."""
    return [WORK_AT, *port_fields(signature), *HEADER]


def bytes_of(
    footprint: Footprint, roles: Iterable[Role], steps: Any, batch: Any, chunk: Any, under_way: Any
) -> Any:
    """As `Footprint.extent`, where only the rows that are under way need scratch memory."""
    rows = {Role.SCRATCH: under_way}
    return sum(footprint.extent([role], steps, rows.get(role, batch), chunk) for role in roles)


def part_of(
    k: Kernel, count: Operand, first: Reg, last: Reg, workers: Reg, unit: int
) -> tuple[Reg, Reg]:
    """The part of range(count) for workers `first` to `last`, cut at multiples of `unit`."""
    units = (count + (unit - 1)) // unit
    start, stop = (k.min(units * end // workers * unit, count) for end in (first, last))
    return start, stop


class Share(Frame):
    """The frame of a function that does some workers' part of one group's window of steps.

    It takes a range of workers and the address of a `Context`, as PyTorch's threads call it.
    """

    def __init__(self, k: Kernel, plan: Plan, slots: dict[Field, int]) -> None:
        super().__init__(k, plan)
        self._slots = slots
        self._first_rows: dict[tuple[Role, int], Reg] = {}
        self.first_worker, self.last_worker, context = k.declare("first", "last", "context")
        with k.inside(k.prologue):
            told = [k.load(context, i, "i64") for i in range(len(Context._fields))]
            self.context = Context(*told)
            _, self.group, self.turn, self.first_row, self.rows, *window, self.workers = told
            self.window = Window(*window)
            # A call has several groups or several workers, never both.
            k.heap = self.working(HEAP) + (self.group + self.first_worker) * self[HEAP_BYTES]

    def fetch(self, field: Field) -> Reg:
        return self.k.load(self.context.fields, self._slots[field], "i64")

    def working(self, part: Field) -> Reg:
        """The address of a part of the working memory."""
        return self[WORK_AT] + self[part]

    def part(self, count: Operand, unit: int = 1) -> tuple[Reg, Reg]:
        """These workers' part of range(count)."""
        return part_of(self.k, count, self.first_worker, self.last_worker, self.workers, unit)

    def opens(self, window: Window) -> Reg:
        """Whether the window is the first that the call runs."""
        k = self.k
        return k.eq(window.stop, self[STEPS]) if self.plan.backwards else k.eq(window.start, 0)

    def stage(self, row: Reg) -> Reg:
        """The address of the memory in which a row's chunks of a linear memory are worked out."""
        return self.working(STAGES) + (self.group * self[TURN_ROWS] + row) * self[STAGE_BYTES]

    def index(self, ref: Ref, step: Reg) -> Reg:
        """The steps after the last whole chunk of a linear memory get the next checkpoint."""
        spacing = self.plan.signature.footprint.spacing(ref.role) or 1
        return super().index(ref, step + (spacing - 1))

    def strides(self, ref: Ref) -> tuple[Reg, Reg]:
        """The elements from one step to the next, and from one row to the next."""
        if ref.role in DESCRIBED_BY:
            return self.given_strides(ref)
        zero, pitch = self.k.integer(0), self.k.integer(ref.pitch)
        if ref.role in (Role.ONCE, Role.TOTAL, Role.LINE):
            return zero, zero if ref.role is Role.ONCE else pitch
        return self.rows * pitch, pitch

    def base(self, ref: Ref) -> Reg:
        """The address of a place in the group's first row."""
        with self.k.inside(self.k.prologue):
            return self._first_row(ref) + ref.offset * BYTES[ref.dtype]

    def row(self, ref: Ref, window: Window, step: Reg, row: Operand) -> Reg:
        """The offset is added last, so that all places in a buffer share the rest of the sum."""
        step = step - window.origin if ref.role is Role.SCRATCH else self.index(ref, step)
        (step_stride, row_stride), size = self.strides(ref), BYTES[ref.dtype]
        start = self._first_row(ref) + (step * step_stride + row * row_stride) * size
        return start + ref.offset * size

    def _first_row(self, ref: Ref) -> Reg:
        """The address of the group's first row in a place's buffer."""
        key = ref.role, ref.slot
        if key not in self._first_rows:
            with self.k.inside(self.k.prologue):
                if ref.role in DESCRIBED_BY:
                    start, rows = self[Field("at", ref.slot)], self.first_row
                else:
                    is_reused = ref.role is Role.SCRATCH  # by each of the group's turns
                    first = self.group * self[TURN_ROWS] if is_reused else self.first_row
                    start, rows = self._buffer(ref), self._rows(ref.role, first)
                self._first_rows[key] = start + rows * self.strides(ref)[1] * BYTES[ref.dtype]
        return self._first_rows[key]

    def _buffer(self, ref: Ref) -> Reg:
        """Buffers lie one after another, role by role, in the kept or the working memory."""
        if ref.role is Role.ONCE:
            return self.working(ONCE) + ref.slot
        roles: tuple[Role, ...] = WORKING
        signature, start = self.plan.signature, WORK_AT
        if ref.role in KEPT_PARTS:
            roles, start = KEPT_PARTS, Field("at", signature.kept_slot)
        under_way = self[GROUPS] * self[TURN_ROWS]
        extents = self[STEPS], self[BATCH], self[CHUNK], under_way
        earlier = bytes_of(signature.footprint, roles[: roles.index(ref.role)], *extents)
        rows = self._rows(ref.role, under_way if ref.role is Role.SCRATCH else self[BATCH])
        return self[start] + earlier + ref.slot * rows

    def _rows(self, role: Role, batch: Reg) -> Reg:
        return self.plan.signature.footprint.rows(role, self[STEPS], batch, self[CHUNK])
