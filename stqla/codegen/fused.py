"""Writes one step of a fused loop, for one row: its products and its sweeps as one body."""

from collections.abc import Iterator
from dataclasses import dataclass

from stqla.codegen.forwarding import Forwarder
from stqla.codegen.frame import Frame, Window
from stqla.codegen.interleave import interleave
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.codegen.panels import unrolled, write_dot, write_panel
from stqla.codegen.sweep import SweepWriter, operations
from stqla.codegen.tiles import Global, Point, Tile
from stqla.schedule.fused import Fused
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import Axis

UNROLLED_OPERATIONS = 300  # on vectors, at most, that a sweep spells out so that they overlap
LOOPED_VECTORS = 2  # in each turn of the loop that a longer sweep gets
CHAIN_REGISTERS = 3  # that a chain of arithmetic holds


def write_fused(
    frame: Frame, fused: Fused, packed: Reg, window: Window, step: Reg, row: Operand
) -> None:
    """The frame's kernel must have `fused.lanes`. The weights lie at the address `packed`."""
    k = frame.k

    def address(ref: Ref) -> Reg:
        # Every step reuses the first step's part of a private buffer, which so stays in cache.
        return frame.row(ref, window, window.origin if fused.is_private(ref) else step, row)

    memory = Forwarder(k, address)
    for each in fused.steps:
        if isinstance(each, Sweep):
            start = len(k.block)
            _OneStep(memory, frame, each, window, k.integer(row)).step(step, k.integer(0))
            k.block[start:] = interleave(k.block[start:], fused.core.registers // CHAIN_REGISTERS)
            continue
        for panel in each.each:
            offset = fused.offsets[panel.weights] * fused.lanes * fused.size
            write_panel(memory, panel, packed + offset, None if fused.is_near else step)
        for strip in each.dots:
            write_dot(memory, strip)
    memory.finish(fused.is_private)


class _UnrolledTile(Tile):
    """Spells out several vectors at a time, and always the partial one at the end."""

    def __init__(self, k: Kernel, sweep: Sweep, task: Reg) -> None:
        super().__init__(k, sweep, task)
        self.most = max(unrolled(k, UNROLLED_OPERATIONS) // max(operations(sweep), 1), 1)

    def along(self, axis: Axis, at: Point, unroll: bool = False) -> Iterator[Point]:
        if axis != self.lane or unroll or self.extent(axis) <= self.most:
            yield from super().along(axis, at, unroll or axis == self.lane)
            return
        k, whole = self.k, axis.size // self.k.lanes
        group = max(n for n in range(1, min(self.most, LOOPED_VECTORS) + 1) if whole % n == 0)
        with k.loop(0, whole, group) as start:
            yield from (at | {axis: start + i} for i in range(group))
        yield from (at | {axis: k.integer(i)} for i in range(whole, self.extent(axis)))

    def remaining(self, at: Point) -> Reg | None:
        assert self.lane
        if (vector := at[self.lane].known) is None:
            return None
        left = self.lane.size - vector * self.k.lanes
        return self.k.integer(left) if left < self.k.lanes else None


@dataclass(frozen=True, kw_only=True)
class _Forwarded(Global):
    """A place whose loads and stores go through the forwarder."""

    memory: Forwarder

    def load(self, at: Point) -> Reg:
        index, _, stride, count = self.access(at)
        return self.memory.load(self.ref, index, stride, count)

    def store(self, at: Point, value: Operand) -> None:
        index, _, stride, count = self.access(at)
        self.memory.store(value, self.ref, index, stride, count)


class _OneStep(SweepWriter):
    """Writes one of a fused loop's sweeps."""

    tile_type = _UnrolledTile

    def __init__(
        self, memory: Forwarder, frame: Frame, sweep: Sweep, window: Window, row: Reg
    ) -> None:
        super().__init__(frame, sweep, window, row, frame.k.integer(0))
        self.memory = memory

    def place(self, ref: Ref | None, step: Reg) -> Global:
        assert ref
        if ref.role in (Role.LINE, Role.STATE):
            return super().place(ref, step)
        return _Forwarded(self.tile, ref, self.memory.address(ref), memory=self.memory)
