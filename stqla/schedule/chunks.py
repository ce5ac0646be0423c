"""Plans the loop of each linear memory, between its inlets and outlets, as a `Chunks` pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from stqla.schedule.moves import Mover
from stqla.schedule.plan import Chunks, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.schedule.totals import Totals
from stqla.step.adjoint import carried_gradient
from stqla.step.ports import Enclosed
from stqla.step.program import Program
from stqla.step.value import PORTS, Value

PER_STEP = (Role.SEQUENCE, Role.SAVED, Role.SCRATCH)


class States(NamedTuple):
    """The places of a plan's states."""

    initial: Mapping[Value, Ref]
    final: Mapping[Value, Ref]
    checkpoints: Mapping[Value, Ref]


class ChunkPlanner:
    """To the passes around it, a loop is one operation from its inlets to its outlets and state."""

    def __init__(
        self,
        loops: Iterable[Enclosed],
        mover: Mover,
        saved: Mapping[Value, Ref],
        states: States,
        totals: Totals,
    ) -> None:
        program: Program = mover.memory.program
        self.mover, self.memory, self.states = mover, mover.memory, states
        self.saved = {value.offset: ref for value, ref in saved.items() if value.op == "outlet"}
        self.ports = {(v.op, v.offset): v for v in program.values if v.op in PORTS}
        self.totals = totals
        terms = {term.args[0]: term for term in totals.wholes}
        self.loops: dict[Value, Enclosed] = {}  # the loop that each result comes from
        self.sources: dict[Value, list[Value]] = {}  # as `partition` takes them, in its `parts`
        self.inlets: list[Value] = []
        for loop in loops:
            serials, state = loop.inlets + loop.outlets, loop.chunked.state
            results = [port for port in self._find("outlet", serials) if port]
            # A fixed matrix's gradient is too large to store for each step, so the loop adds it up.
            results = [terms[port] if port.offset in _fixed(loop) else port for port in results]
            results += filter(states.initial.__contains__, (state, carried_gradient(state)))
            inlets = [port for port in self._find("inlet", serials) if port and results]
            self.inlets += inlets
            self.loops |= dict.fromkeys(results, loop)
            self.sources |= dict.fromkeys(results, inlets + results)

    def _find(self, op: str, serials: list[int]) -> list[Value | None]:
        """The inlets or outlets with these numbers. In an adjoint the two have changed places."""
        return [self.ports.get((op, serial)) for serial in serials]

    def plan(
        self,
        results: list[Value],
        loads: dict[Value, Ref],
        ready: dict[Value, Ref],
        passes: Callable[[list[Value], dict[Value, Ref]], list[Sweep]],
    ) -> None:
        """`passes` plans the twin: the sweeps that compute some values from others' places."""
        memory, loop, states, totals = self.memory, self.loops[results[0]], self.states, self.totals
        # A chunk reads a row for each step, so an input that has none is copied to such rows.
        moves = [
            (inlet, ref, memory.working(inlet, plain=False))
            for inlet, ref in loads.items()
            if ref.role not in PER_STEP and inlet.offset not in _fixed(loop)
        ]
        self.mover.planned += self.mover.copies(moves)
        places = loads | {inlet: place for inlet, _, place in moves}
        ready = ready | places
        stores = {value: ref for value in results for ref in memory.pending.pop(value, [])}
        carried = [value for value in results if value.op == "past"]
        roots = [memory.write(value.args[0], ref, ready) for value, ref in stores.items()]
        terms = [value for value in results if value.op == "total"]
        roots += [totals.instead(term, term.args[0].args[0]) for term in terms]
        twin = passes([*carried, *roots], ready)
        rows = {totals.sums[ref]: ref for sweep in twin for _, ref in sweep.totals}
        stores |= {term.args[0]: rows[memory.places[totals.wholes[term]]] for term in terms}

        def refs(op: str, serials: list[int]) -> list:
            found = stores if op == "outlet" else places
            return [port and found.get(port) for port in self._find(op, serials)]

        outputs = zip(refs("outlet", loop.outlets), loop.outlets, strict=True)
        self.mover.planned.append(
            Chunks(
                loop.chunked,
                refs("inlet", loop.inlets),
                [ref or self.saved.get(serial) for ref, serial in outputs],
                refs("inlet", loop.outlets),
                refs("outlet", loop.inlets),
                states.initial[carried[0]] if carried else None,
                states.final[carried[0]] if carried else None,
                states.checkpoints.get(loop.chunked.state),
                twin,
            )
        )


def _fixed(loop: Enclosed) -> list[int]:
    """The serial numbers of the ports on its fixed matrices."""
    return [serial for at, serial in enumerate(loop.inlets) if loop.chunked.is_fixed(at)]
