"""Turns a program's regions into the passes of a plan."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from math import prod

from stqla.graphs import postorder
from stqla.schedule.chunks import ChunkPlanner, States
from stqla.schedule.memory import Memory, row_major
from stqla.schedule.moves import Mover
from stqla.schedule.partition import HOMED, Region, partition, rank_axes, swept
from stqla.schedule.plan import Carried, Hardware, Loop, Plan, Sweep
from stqla.schedule.products import ProductPlanner
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Footprint, Port, Role, Signature, signature_of
from stqla.schedule.tiling import tile
from stqla.schedule.totals import Totals, in_memory
from stqla.step.adjoint import Adjoint, differentiate
from stqla.step.ports import Enclosed
from stqla.step.program import Program
from stqla.step.value import TOTALS, Value, m
from stqla.step.walks import FEW_LANES

_KEPT_PORT = Port(Role.KEPT, "the saved bytes", (), "u8")


def plan_forward(program: Program, loops: list[Enclosed], hardware: Hardware, save: bool) -> Plan:
    signature = signature_of(program)
    signature = signature._replace(writes=signature.writes + (_KEPT_PORT,) * save)
    planner = _Planner(program, program, loops, signature, hardware)
    return planner.plan([planner.memory.write(*pair) for pair in planner.saved.items()])


def plan_backward(
    forward: Program, loops: list[Enclosed], adjoint: Adjoint, hardware: Hardware
) -> Plan:
    reads, writes, *_ = signature_of(adjoint.program)
    signature = Signature((*reads, _KEPT_PORT), writes, backwards=True)
    planner = _Planner(adjoint.program, forward, loops, signature, hardware)
    for value, stand_in in adjoint.saved.items():
        planner.memory.places[stand_in] = planner.saved[value]
    return planner.plan([])


class _Planner:
    def __init__(
        self,
        program: Program,
        forward: Program,
        loops: list[Enclosed],
        signature: Signature,
        hardware: Hardware,
    ) -> None:
        self.program, self.signature, self.hardware = program, signature, hardware
        # An adjoint may have axes of its own, for the gaps between slices.
        own = dict.fromkeys(axis for value in program.values for axis in value.axes)
        ranking = rank_axes(forward)
        self.ranking = ranking + tuple(a for a in own if a not in ranking and a.size >= FEW_LANES)
        self.memory = memory = Memory(program, self.ranking, swept(program, hardware.scalar_work))
        self.readers = Counter(s for value in program.values for s in program.sources(value))
        self.totals = Totals(program.values, memory)
        self.mover = Mover(memory, hardware)
        self.multiplier = ProductPlanner(self.mover)

        given = [value for value in program.inputs if value.label.role != "stand-in"]
        for slot, value in enumerate([*given, *program.parameters]):
            memory.places[value] = self.argument(slot, value)
        self.initial = self.entries(enumerate(signature.reads))
        self.final = self.entries(enumerate(signature.writes, len(signature.reads)))
        self.lines = {past: self.line(past) for past in self.initial if past.is_line}

        # Both directions lay out the kept memory alike, whichever gradients are wanted.
        self.saved: dict[Value, Ref] = {}
        self.checkpoints: dict[Value, Ref] = {}
        if _KEPT_PORT in signature.ports:
            full = differentiate(forward, *forward.differentiable)
            plain = row_major(forward)
            for value in full.saved:
                self.saved[value] = memory.holding(Role.SAVED, value, value in plain)
            roles = {loop.chunked.state: hardware.chunk_checkpoints for loop in loops}
            for past in filter(full.program.replayed.__contains__, forward.states):
                self.checkpoints[past] = memory.holding(roles.get(past, Role.CHECKPOINT), past)
        states = States(self.initial, self.final, self.checkpoints)
        self.chunks = ChunkPlanner(loops, self.mover, self.saved, states, self.totals)
        self.least_chunk = min((loop.chunked.steps.now.size for loop in loops), default=1)

    def argument(self, slot: int, value: Value) -> Ref:
        """The place of a value that fills a tensor of the caller's."""
        port = self.signature.ports[slot]
        return Ref(port.role, value.axes, port.dtype, slot)

    def entries(self, ports: Iterable[tuple[int, Port]]) -> dict[Value, Ref]:
        """Where each state lies within its name's tensor, which holds the oldest step first."""
        refs = {}
        for slot, port in ports:
            pasts = self.program.entries[port.name] if port.role is Role.STATE else []
            for past in pasts:
                shape, offset, strides = past.part
                offset += (pasts[0].label.lag - past.label.lag) * prod(shape)
                whole = replace(self.argument(slot, past), span=prod(shape))
                refs[past] = replace(
                    whole, offset=offset, strides=strides, length=past.label.length
                )
        return refs

    def line(self, past: Value) -> Ref:
        """A delay line's ring buffer. With a spare step, no step writes where it reads."""
        ring = self.memory.buffer(Role.LINE, past.axes, past.dtype, past.label.length + 1)
        return replace(ring, length=past.label.length, initial=self.initial[past])

    def plan(self, saved: list[Value]) -> Plan:
        program, memory = self.program, self.memory
        before = self.weights()
        ready = dict(memory.places)

        stepped = [*saved, *self.initial]
        for slot, value in enumerate(program.outputs.values(), len(self.signature.reads)):
            stepped.append(self.deliver(value, self.argument(slot, value), ready))
        first = len(self.signature.ports) - len(program.gradients)
        gradients = [
            self.deliver(value, self.argument(slot, value), ready)
            for slot, value in enumerate(program.gradients.values(), first)
        ]
        gradients = [value for value in gradients if value.op not in TOTALS]
        totals = [value for value in program.values if value.op in TOTALS]
        terms = [*self.totals.wholes, *(value for value in totals if value.op != "total")]
        # The steps write their totals straight into the joins that the gradients are made of.
        parts = memory.assemble(gradients, ready, ends=set(totals))
        inlets = self.chunks.inlets
        roots = [*stepped, *terms, *inlets]
        parts_of_steps = memory.assemble(roots, ready, inlets) | self.chunks.sources
        passes = self.passes(roots, ready, parts_of_steps)
        drains = [
            replace(self.mover.copies([(past, line, self.final[past])])[0], drains=line.length)
            for past, line in self.lines.items()
        ]
        after = self.passes(gradients, ready | {v: memory.places[v] for v in totals}, parts)

        footprint = Footprint(memory.row_bytes, self.hardware.interval, self.least_chunk)
        signature = self.signature._replace(footprint=footprint)
        sums = self.totals.sums
        return Plan(self.hardware, signature, before, passes, drains, sums, after, self.saved)

    def weights(self) -> list:
        """The passes that compute what the steps read of the parameters."""
        program, memory = self.program, self.memory
        # A number that fills a part of a join is cheaper to write than to copy.
        parts = (part for value in program.values if value.op == "join" for part in value.args)
        fillers = {part for part in parts if part.op == "spread" and part.args[0].op == "number"}
        weights = [value for value in program.weights if value.args and value not in fillers]
        matrices = {term.matrix for value in program.values for term in value.terms}

        def stored(value: Value) -> Value:
            """The form in which a weight lies in memory. Products may widen it as they read."""
            is_cast = value.op == "cast" and value in matrices
            stays = is_cast and value.args[0].dtype == self.hardware.half_matrices
            return value.args[0] if stays else value

        ready = dict(memory.places)
        needed = [value for value in dict.fromkeys(map(stored, weights)) if value.args]
        self.mover.planned = self.passes(needed, ready, kept=needed)
        memory.places |= {value: self.mover.locate(stored(value), ready) for value in weights}
        return self.mover.planned + self.mover.gather(weights, matrices)

    def deliver(self, value: Value, ref: Ref, ready: Collection[Value]) -> Value:
        """Has a value written to a tensor of the caller's, and returns what must be computed for
        that. A product is written straight there only if nothing else reads it."""
        if value.op in HOMED and self.readers[value]:
            value = self.memory.copy(value)
        elif value.op == "cast" and value.args[0].op == "outlet":  # A store rounds it.
            is_only_use = self.readers[value] + self.readers[value.args[0]] == 1
            value = value.args[0] if is_only_use else value
        return self.memory.write(value, ref, ready)

    def passes(
        self,
        roots: list[Value],
        ready: dict[Value, Ref],
        parts: dict[Value, list[Value]] | None = None,
        kept: Collection[Value] = (),
    ) -> list:
        """The passes that compute the roots. Those that are `kept` can be read afterwards."""
        memory, outer, known = self.memory, self.mover.planned, dict(ready)
        self.mover.planned = []
        parts = memory.assemble(roots, ready, kept) if parts is None else parts
        regions = partition(self.program, roots, ready.keys(), parts, self.ranking, self.hardware)
        loaded = {value for region in regions for value in region.loads}.union(kept)
        loaded = {memory.aliased(value, ready)[-1] for value in loaded}
        for region in regions:
            loads = {value: self.mover.locate(value, known) for value in region.loads}
            if region.kind == "dense":
                self.dense(region, loads, loaded)
                continue
            for value in region.results:
                if value in loaded and value not in ready:
                    memory.settle(value)
            if region.kind == "sweep":
                self.mover.planned += self.sweeps(region, loads)
            elif region.kind == "chunks":
                self.chunks.plan(region.values, loads, ready, self.passes)
            elif region.kind == "matmul":
                self.multiplier.products(region.values, loads)
            else:
                self.multiplier.gradients(region.values, loads)
        passes, self.mover.planned = self.mover.planned, outer
        return passes

    def sweeps(self, region: Region, loads: dict[Value, Ref]) -> list[Sweep]:
        memory, nexts = self.memory, self.program.states
        stores = [(value, ref) for value in region.results for ref in memory.pending.pop(value, [])]
        totals = self.totals.added_by(value for value in region.values if value.op == "total")
        roots = [*region.values, *(value for value, _ in totals)]
        cone = postorder(roots, lambda value: () if value in loads else value.args)
        values = [v for v in cone if v not in loads and v.op not in ("past", "total")]
        sweep = Sweep(values, loads, stores, region.lane, totals=totals)
        for value in region.values:
            if value in self.lines:
                sweep.loads[value] = self.lines[value]
                sweep.stores.append((nexts[value], replace(self.lines[value], ahead=True)))
            elif value in self.program.replayed:
                sweep.replays[value] = Carried(nexts[value], self.checkpoints[value])
            elif value.op == "past":
                ends = self.initial[value], self.final[value]
                sweep.states[value] = Carried(nexts[value], self.checkpoints.get(value), *ends)
        return tile(sweep, self.hardware, memory)

    def dense(self, region: Region, loads: dict[Value, Ref], loaded: set[Value]) -> None:
        """Cut at its states, a loop is a program with no loops, and is planned like any other."""
        memory, nexts = self.memory, self.program.states
        pasts = {value: value for value in region.values if value.op == "past"}
        # A state that a product reads in a narrower dtype is also carried in that dtype.
        casts = (v for v in region.values if v.op == "cast" and not v.args[0].is_line)
        pasts |= {value: value.args[0] for value in casts if value.args[0] in pasts}
        rings = {v: self.lines.get(v) or memory.buffer(Role.RING, v.axes, v.dtype) for v in pasts}
        # What later passes read of an alias, they find in its argument's memory.
        roots = list(dict.fromkeys(memory.aliased(value, loads)[-1] for value in region.results))
        for value in roots:
            if value in loaded:
                memory.settle(value)
        self.multiplier.products([value for value in region.values if value.op == "matmul"], loads)
        ready = loads | rings
        for value, ring in rings.items():
            new = m.cast(nexts[pasts[value]], value.dtype)
            roots.append(memory.write(new, replace(ring, ahead=True), ready))
        roots = [value for value in roots if value not in rings or memory.pending[value]]

        with self.totals.sharing() as rows:
            body = self.passes(roots, ready)
        body = [in_memory(each) if isinstance(each, Sweep) else each for each in body]
        held = {value: ring for value, ring in rings.items() if not value.is_line}
        starts = [(v, self.initial[pasts[v]], ring) for v, ring in held.items()]
        zeros = [(m.spread(m.number(0, r.dtype), r.axes), None, r) for r in rows]
        ends = [
            (v, replace(r, ahead=True), self.final[v]) for v, r in held.items() if v.op == "past"
        ]
        enter, leave = self.mover.copies([*starts, *zeros]), self.mover.copies(ends)
        self.mover.planned.append(Loop(enter, body, leave))
