"""Finds the place of each value that a task reads or writes, for its row of the batch."""

from collections.abc import Callable
from dataclasses import replace

from stqla.codegen.frame import REVERSE, STEPS, Frame, Window
from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.tiles import Global, Place, Tile
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role


class Places:
    """The places of one task. A target may change its `window` between uses."""

    tile_type: Callable[..., Tile] = Tile

    def __init__(self, frame: Frame, sweep: Sweep, window: Window, row: Reg, task: Reg) -> None:
        self.frame, self.sweep, self.window, self.row = frame, sweep, window, row
        self.k, self.tile = frame.k, self.tile_type(frame.k, sweep, task)
        refs = [*sweep.loads.values(), *(ref for _, ref in sweep.stores)]
        if any(ref.role in (Role.LENGTHS, Role.LINE) for ref in refs):
            self.first, self.last = self._live_steps()

    def source(self, ref: Ref, step: Reg) -> Place:
        """As `place`, for a load. Whether a step is live follows from its row's length."""
        if ref.role is not Role.LENGTHS:
            return self.place(ref, step)
        live = self.tile.array(())
        live.store({}, self.k.where(self.k.lt(step, self.first), 0.0, self.k.lt(step, self.last)))
        return live

    def place(self, ref: Ref | None, step: Reg) -> Global:
        assert ref
        address = self.frame.row(ref, self.window, step, self.row)
        place = Global(self.tile, ref, address, self.frame.given(ref))
        if ref.role is Role.LINE:
            return self._in_line(place, step)
        if ref.role is not Role.STATE or ref.length == 1:
            return place
        # `step` counts the steps that a delay line holds, in the order in which it gives them up.
        return _nth(place, ref.length - 1 - step if self.frame.plan.backwards else step)

    def _in_line(self, ring: Global, step: Reg) -> Global:
        """Where a step reads or writes a delay line.

        A line first gives up what its initial state holds, and then what the call put in. Only
        live steps advance it. Padded ones write to the spare place, or to one that is rewritten.
        """
        ref, live = ring.ref, self.last - self.first
        if self.sweep.drains:
            taken = live + step
        else:
            taken = self.last - 1 - step if self.frame.plan.backwards else step - self.first
            taken = self._clamp(taken, 0, live)
        if ref.ahead:
            return _nth(ring, taken % (ref.length + 1))
        initial = self.place(ref.initial, taken)
        return initial.otherwise(
            self.k.lt(taken, ref.length), _nth(ring, (taken + 1) % (ref.length + 1))
        )

    def _live_steps(self) -> tuple[Reg, Reg]:
        """The range of the row's steps that are not padding."""
        frame, k = self.frame, self.k
        begin, end = map(k.integer, frame.covered())
        for slot, port in enumerate(frame.plan.signature.reads):
            if port.role is Role.LENGTHS:
                address = frame.row(
                    Ref(port.role, (), port.dtype, slot), self.window, begin, self.row
                )
                # No length, however wrong, may lead outside the memory.
                length = self._clamp(k.load(address, 0, port.dtype), 0, frame[STEPS])
                first = frame[REVERSE] * (frame[STEPS] - length)
                return self._clamp(first, begin, end), self._clamp(first + length, begin, end)
        return begin, end

    def _clamp(self, value: Reg, low: Operand, high: Operand) -> Reg:
        return self.k.min(self.k.max(value, low), high)


def _nth(place: Global, position: Reg) -> Global:
    return replace(place, address=place.address + position * place.ref.row_bytes)
