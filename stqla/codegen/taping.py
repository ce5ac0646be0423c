"""Keeps the costly results of a backward sweep's replay, so that its steps need not redo them."""

from math import prod

from stqla.codegen.frame import Frame, Window
from stqla.codegen.kernel import Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.nests import Write, write_step
from stqla.codegen.sweep import SweepWriter
from stqla.codegen.tiles import Place
from stqla.graphs import postorder
from stqla.schedule.plan import Sweep
from stqla.schedule.signature import BYTES
from stqla.step.value import Value

MOST_BYTES = 1 << 18  # of a task's taped results, which should stay in a core's cache


class TapingSweep(SweepWriter):
    """It suits a processor whose cache has room for more tapes than those of the states."""

    def __init__(self, frame: Frame, sweep: Sweep, window: Window, row: Reg, task: Reg) -> None:
        super().__init__(frame, sweep, window, row, task)
        tile, shared = self.tile, _shared_functions(sweep)
        vectors = sum(prod(map(tile.extent, tile.local(value.axes))) for value in shared)
        fits = vectors * self.interval * self.k.lanes * BYTES[self.k.real] <= MOST_BYTES
        self.results = {value: tile.array(value.axes, self.interval) for value in shared if fits}
        if self.results:  # The replay must take the last step too, and so makes one more state.
            self.tapes = {v: tile.array(v.axes, self.interval + 1) for v in sweep.replays}

    def replay(self, start: Reg, stop: Reg) -> None:
        if not self.results:
            super().replay(start, stop)
            return
        replays = self.sweep.replays.items()
        with self.k.loop(0, stop - start) as i:
            writes = [Write(state.next, self.tapes[past].nth(i + 1)) for past, state in replays]
            writes += [Write(value, tape.nth(i)) for value, tape in self.results.items()]
            write_step(self.tile, super().readable(start + i, i), writes)

    def readable(self, step: Reg, taped: Reg) -> dict[Value, Place]:
        places = super().readable(step, taped)
        places |= {value: tape.nth(taped) for value, tape in self.results.items()}
        # Each step's new state is then on the tapes too, as the next step's old one.
        for past, state in self.sweep.replays.items() if self.results else ():
            if state.next.args and state.next.axes == past.axes:
                places.setdefault(state.next, self.tapes[past].nth(taped + 1))
        return places


def _shared_functions(sweep: Sweep) -> list[Value]:
    """The elementary functions that both the replay and the steps would compute."""
    at_hand = {*sweep.loads, *sweep.states, *sweep.replays}

    def computed(roots: list[Value], ends: set[Value]) -> list[Value]:
        return postorder(roots, lambda value: () if value in ends else value.args)

    replayed = computed([state.next for state in sweep.replays.values()], at_hand)
    functions = {value for value in replayed if value.op in MATHS} - at_hand
    written = [value for value, _ in (*sweep.stores, *sweep.totals)]
    written += [state.next for state in sweep.states.values()]
    return [value for value in computed(written, at_hand | functions) if value in functions]
