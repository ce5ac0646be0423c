"""The sweep, as a thread takes it: one window of time, with its states in local arrays."""

from dataclasses import replace
from math import prod

from stqla.codegen.kernel import Reg
from stqla.codegen.taping import TapingSweep
from stqla.codegen.tiles import Global, Local, side_by_side
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.targets.cpu.share import Share
from stqla.targets.cpu.squares import load_all, store_all

# The steps by which prefetches lead the accesses. A step on scalars is over far sooner.
PREFETCH_STEPS, SCALAR_PREFETCH_STEPS = 4, 24


class ThreadSweep(TapingSweep):
    frame: Share

    def write(self) -> None:
        self.begin()
        if self.tapes or self.has_checkpoints:
            with self.intervals() as (start, stop):
                self.checkpoint(start)
                self.restore(start)
                self.replay(start, stop)
                self.steps(start, stop)
        else:
            self.steps(self.window.start, self.window.stop)
        self.end()

    def begin(self) -> None:
        """Loads the states and the weights, and clears the totals."""
        sweep, start = self.sweep, self.window.start
        moves: list[tuple[Global, Local]] = []
        for past, state in sweep.states.items():
            # A later window goes on from where the one before left off.
            initial, final = self.place(state.initial, start), self.place(state.final, start)
            moves.append(
                (initial.otherwise(self.frame.opens(self.window), final), self.states[past])
            )
        for value, ref in sweep.loads.items():
            if ref.is_fixed and (sweep.states or sweep.replays):
                self.weights[value] = self.tile.array(value.axes)
                moves.append((self.place(ref, start), self.weights[value]))
        load_all(moves)
        for total, zero, at in side_by_side((total, 0.0) for total in self.totals):
            total.store(at, zero)

    def end(self) -> None:
        """Stores the states, and adds the totals to those of earlier windows."""
        start, states = self.window.start, self.sweep.states.items()
        store_all((self.place(state.final, start), self.states[past]) for past, state in states)
        opens = self.frame.opens(self.window)
        places = [self.place(ref, start) for _, ref in self.sweep.totals]
        for total, place, at in side_by_side(zip(self.totals, places, strict=True)):
            place.store(at, self.k.where(opens, 0.0, place.load(at)) + total.load(at))

    def place(self, ref: Ref | None, step: Reg) -> Global:
        """With a prefetch, since a task's steps lie too far apart for the processor to foresee."""
        place = super().place(ref, step)
        if place.ref.role not in (Role.SEQUENCE, Role.SAVED):
            return place
        if not self.sweep.lane and not self._has_own_lines(place.ref):
            return place  # To fetch a line that another thread writes would only slow both.
        lead = PREFETCH_STEPS if self.sweep.lane else SCALAR_PREFETCH_STEPS
        ahead = -lead if self.frame.plan.backwards else lead
        return replace(place, soon=super().place(ref, step + ahead).address)

    def _has_own_lines(self, ref: Ref) -> bool:
        """Whether it lies in a tensor of the caller's whose rows fill whole lines of the cache."""
        if ref.role is not Role.SEQUENCE:
            return False
        port = self.frame.plan.signature.ports[ref.slot]
        return prod(port.shape) * BYTES[port.dtype] >= CACHE_LINE
