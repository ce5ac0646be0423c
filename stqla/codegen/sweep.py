"""Writes a sweep: one task's walk through time, on any target."""

from contextlib import AbstractContextManager

from stqla.codegen.frame import Frame, Window
from stqla.codegen.kernel import Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.nests import Write, write_step
from stqla.codegen.places import Places
from stqla.codegen.tiles import Local, Place, copy_all
from stqla.schedule.plan import Carried, Sweep
from stqla.step.value import Value, m

ELEMENTARY = 4  # the operations that a function such as `tanh` counts for


class SweepWriter(Places):
    """Writes the parts of one task, which a target puts together. Forwards, they come to

        state = initial
        for t in window:
            if t % interval == 0: checkpoint[t // interval] = state
            stores[t], state = step(loads[t], state)
        final = state

    Backwards a task takes the intervals last to first. For each, it replays the forward states
    from their checkpoint onto a tape, and then takes the steps last to first.
    """

    def __init__(self, frame: Frame, sweep: Sweep, window: Window, row: Reg, task: Reg) -> None:
        super().__init__(frame, sweep, window, row, task)
        tile, self.interval = self.tile, frame.plan.hardware.interval
        self.states = {past: tile.array(past.axes) for past in sweep.states}
        self.tapes = {past: tile.array(past.axes, self.interval) for past in sweep.replays}
        self.totals = [tile.array(value.axes) for value, _ in sweep.totals]
        self.weights: dict[Value, Local] = {}  # those that the task has copied before its steps
        self.has_checkpoints = any(state.checkpoint for state in sweep.states.values())

    def intervals(self) -> AbstractContextManager[tuple[Reg, Reg]]:
        return self.frame.in_blocks(self.window.start, self.window.stop, self.interval)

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
        with self.frame.in_time_order(self.k.integer(0), stop - start) as i:
            self.step(start + i, i)

    def step(self, step: Reg, taped: Reg) -> None:
        """`taped` is the step's position on the tapes."""
        writes = self.writes(step)
        write_step(self.tile, self.readable(step, taped), writes)

    def writes(self, step: Reg) -> list[Write]:
        sweep = self.sweep
        writes = [Write(value, self.place(ref, step)) for value, ref in sweep.stores]
        for (value, _), total in zip(sweep.totals, self.totals, strict=True):
            writes.append(Write(value, total, adds=True))
        return writes + updates(sweep.states, self.states)

    def readable(self, step: Reg, taped: Reg) -> dict[Value, Place]:
        """The place of each value that a step need not compute."""
        loads = {value: self.source(ref, step) for value, ref in self.sweep.loads.items()}
        tapes = {past: tape.nth(taped) for past, tape in self.tapes.items()}
        return {**loads, **self.weights, **self.states, **tapes}


def updates(states: dict[Value, Carried], places: dict[Value, Local]) -> list[Write]:
    """The writes that replace each state by its next value."""
    writes = []
    for past, state in states.items():
        # A state that becomes another is read before either is written, so they can swap.
        new = m.copy(state.next) if state.next in states else state.next
        writes.append(Write(new, places[past], replaces=past))
    return writes


def operations(sweep: Sweep) -> int:
    """Roughly, the length of the code for one vector of each of its values."""
    return sum(ELEMENTARY if value.op in MATHS else 1 for value in sweep.values) + len(sweep.stores)
