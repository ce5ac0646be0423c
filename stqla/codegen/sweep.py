"""The one sweep that every kernel is made of: a task's walk through time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from stqla.codegen.frame import Frame, Window
from stqla.codegen.kernel import Reg
from stqla.codegen.nests import Write, write_step
from stqla.codegen.tiles import Global, Local, Place, Tile, copy_all, side_by_side
from stqla.schedule.plan import Ref, Role, Sweep
from stqla.step.program import Value


class SweepWriter:
    """Writes the code for one task. Forwards, it equals

        state = initial
        for t in window:
            if t % interval == 0: checkpoint[t // interval] = state
            stores[t], state = step(loads[t], state)
        final = state

    Backwards it takes the intervals last to first. For each, it replays the forward states from
    their checkpoint onto a tape, and then takes the steps last to first.
    """

    def __init__(self, frame: Frame, sweep: Sweep, window: Window, row: Reg, task: Reg) -> None:
        self.frame, self.sweep, self.window, self.row = frame, sweep, window, row
        self.k, self.interval = frame.k, frame.plan.target.interval
        self.tile = tile = Tile(frame.k, sweep, frame.plan.sizes, task)
        self.states = {past: tile.array(past.axes) for past in sweep.states}
        self.tapes = {past: tile.array(past.axes, self.interval) for past in sweep.replays}
        self.totals = [tile.array(value.axes) for value, _ in sweep.totals]
        self.weights: dict[Value, Local] = {}

    def write(self) -> None:
        self.begin()
        if self.sweep.replays or any(state.checkpoint for state in self.sweep.states.values()):
            with self.intervals() as (start, stop):
                self.checkpoint(start)
                self.restore(start)
                self.replay(start, stop)
                self.steps(start, stop)
        else:
            self.steps(self.window.start, self.window.stop)
        self.end()

    def place(self, ref: Ref | None, step: Reg) -> Global:
        assert ref
        return Global(self.tile, ref, self.frame.row(ref, self.window, step, self.row))

    def begin(self) -> None:
        sweep, start = self.sweep, self.window.start
        moves: list[tuple[Place, Place]] = []
        for past, state in sweep.states.items():
            # A later chunk goes on from where the one before left off.
            initial, final = self.place(state.initial, start), self.place(state.final, start)
            address = self.k.where(self.frame.opens(self.window), initial.address, final.address)
            moves.append((replace(initial, address=address), self.states[past]))
        for value, ref in sweep.loads.items():
            if ref.role is Role.WEIGHT and (sweep.states or sweep.replays):
                self.weights[value] = self.tile.array(value.axes)
                moves.append((self.place(ref, start), self.weights[value]))
        copy_all(moves)
        for total, zero, at in side_by_side((total, 0.0) for total in self.totals):
            total.store(at, zero)

    def end(self) -> None:
        start, states = self.window.start, self.sweep.states.items()
        copy_all([(self.states[past], self.place(state.final, start)) for past, state in states])
        opens = self.frame.opens(self.window)
        places = [self.place(ref, start) for _, ref in self.sweep.totals]
        for total, place, at in side_by_side(zip(self.totals, places, strict=True)):
            place.store(at, self.k.where(opens, 0.0, place.load(at)) + total.load(at))

    @contextmanager
    def intervals(self) -> Iterator[tuple[Reg, Reg]]:
        window = self.window
        count = (window.stop - window.start + (self.interval - 1)) // self.interval
        with self.k.loop(0, count) as i:
            start = (
                window.start + (count - 1 - i if self.frame.plan.backwards else i) * self.interval
            )
            yield start, self.k.min(start + self.interval, window.stop)

    def checkpoint(self, step: Reg) -> None:
        refs = {past: state.checkpoint for past, state in self.sweep.states.items()}
        copy_all([(self.states[past], self.place(ref, step)) for past, ref in refs.items() if ref])

    def restore(self, step: Reg) -> None:
        replays = self.sweep.replays.items()
        copy_all([(self.place(s.checkpoint, step), self.tapes[past]) for past, s in replays])

    def replay(self, start: Reg, stop: Reg) -> None:
        if not self.tapes:
            return
        replays = self.sweep.replays.items()
        with self.k.loop(0, stop - start - 1) as i:
            writes = [Write(state.next, self.tapes[past].nth(i + 1)) for past, state in replays]
            write_step(self.tile, self.readable(start + i, i), writes)

    def steps(self, start: Reg, stop: Reg) -> None:
        with self.k.loop(0, stop - start) as i:
            if self.frame.plan.backwards:
                i = stop - start - 1 - i
            self.step(start + i, i)

    def step(self, step: Reg, taped: Reg) -> None:
        sweep = self.sweep
        writes = [Write(value, self.place(ref, step)) for value, ref in sweep.stores]
        for (value, _), total in zip(sweep.totals, self.totals, strict=True):
            writes.append(Write(value, total, adds=True))
        for past, state in sweep.states.items():
            # A state that becomes another is read before either is written, so they can swap.
            new = past.m.copy(state.next) if state.next in sweep.states else state.next
            writes.append(Write(new, self.states[past], replaces=past))
        write_step(self.tile, self.readable(step, taped), writes)

    def readable(self, step: Reg, taped: Reg) -> dict[Value, Place]:
        loads = {value: self.place(ref, step) for value, ref in self.sweep.loads.items()}
        tapes = {past: tape.nth(taped) for past, tape in self.tapes.items()}
        return {**loads, **self.weights, **self.states, **tapes}
