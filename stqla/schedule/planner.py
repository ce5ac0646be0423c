"""Turns a program's regions into the passes of a plan."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from stqla.schedule.memory import Memory
from stqla.schedule.partition import WHOLE, Region, lane_of, partition, rank_axes
from stqla.schedule.plan import (
    Carried,
    Gradients,
    Hardware,
    Loop,
    Pass,
    Plan,
    Product,
    Products,
    Ref,
    Sweep,
)
from stqla.schedule.signature import Footprint, Port, Role, Signature, signature_of
from stqla.schedule.tiling import tile
from stqla.step.adjoint import Adjoint, differentiate
from stqla.step.program import Program
from stqla.step.value import TOTALS, Axis, Term, Value, count, m

_KEPT_PORT = Port(Role.KEPT, "the saved bytes", (), "u8")


def plan_forward(program: Program, hardware: Hardware, save: bool) -> Plan:
    signature = signature_of(program)
    signature = signature._replace(writes=signature.writes + (_KEPT_PORT,) * save)
    planner = _Planner(program, program, signature, hardware)
    for value, ref in planner.saved.items():
        planner.memory.pending[value].append(ref)
    return planner.plan()


def plan_backward(forward: Program, adjoint: Adjoint, hardware: Hardware) -> Plan:
    reads, writes, *_ = signature_of(adjoint.program)
    signature = Signature((*reads, _KEPT_PORT), writes, backwards=True)
    planner = _Planner(adjoint.program, forward, signature, hardware)
    for value, stand_in in adjoint.saved.items():
        planner.memory.places[stand_in] = planner.saved[value]
    return planner.plan()


class _Planner:
    def __init__(
        self, program: Program, forward: Program, signature: Signature, hardware: Hardware
    ) -> None:
        self.program, self.signature, self.hardware = program, signature, hardware
        self.ranking = rank_axes(forward)
        self.memory = memory = Memory(program, self.ranking)
        self.readers = Counter(s for value in program.values for s in program.sources(value))
        self.sums: dict[Ref, Ref] = {}
        self.begun: dict[Value, set[int]] = {}  # the terms of each product that have been planned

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
            self.saved = {v: memory.buffer(Role.SAVED, v.axes, v.dtype) for v in full.saved}
            replayed = filter(full.program.replayed.__contains__, forward.states)
            self.checkpoints = {past: memory.private(Role.CHECKPOINT, past) for past in replayed}

    def argument(self, slot: int, value: Value) -> Ref:
        port = self.signature.ports[slot]
        return Ref(port.role, value.axes, port.dtype, slot)

    def entries(self, ports: Iterable[tuple[int, Port]]) -> dict[Value, Ref]:
        """Where each state lies within its name's tensor, which holds the oldest step first."""
        refs = {}
        for slot, port in ports:
            pasts = self.program.entries[port.name] if port.role is Role.STATE else []
            for past in pasts:
                offset = (pasts[0].label.lag - past.label.lag) * count(past.axes)
                whole = self.argument(slot, past)
                refs[past] = replace(whole, offset=offset, length=past.label.length)
        return refs

    def line(self, past: Value) -> Ref:
        """It has a spare step, so that no step writes where it reads."""
        ring = self.memory.buffer(Role.LINE, past.axes, past.dtype, past.label.length + 1)
        return replace(ring, length=past.label.length, initial=self.initial[past])

    def plan(self) -> Plan:
        program, memory = self.program, self.memory
        stepped = [*memory.pending, *self.initial]
        weights = [value for value in program.weights if value.args]
        before = self.passes(weights, dict(memory.places), kept=weights)

        for slot, value in enumerate(program.outputs.values(), len(self.signature.reads)):
            stepped.append(self.deliver(value, self.argument(slot, value)))
        first = len(self.signature.ports) - len(program.gradients)
        gradients = [
            self.deliver(value, self.argument(slot, value))
            for slot, value in enumerate(program.gradients.values(), first)
        ]
        totals = [value for value in program.values if value.op in TOTALS]
        passes = self.passes(stepped + totals, dict(memory.places))
        drains = [
            replace(self.copies([(past, line, self.final[past])])[0], drains=line.length)
            for past, line in self.lines.items()
        ]
        after = self.passes([v for v in gradients if v.op not in TOTALS], dict(memory.places))

        footprint = Footprint(memory.row_bytes, self.hardware.interval)
        signature = self.signature._replace(footprint=footprint)
        return Plan(self.hardware, signature, before, passes, drains, self.sums, after, self.saved)

    def deliver(self, value: Value, ref: Ref) -> Value:
        """Has a value written to `ref`, in its own home if nothing else reads it there."""
        return self.write(value, ref, in_place=not self.readers[value])

    def write(self, value: Value, ref: Ref, in_place: bool) -> Value:
        """What no sweep computes has one home. Unless that can be `ref`, a sweep copies it."""
        if value.op in WHOLE:
            placed = value in self.memory.pending or value in self.memory.places
            if placed or value.op == "view" or not in_place:
                value = m.copy(value)
        self.memory.pending[value].append(ref)
        return value

    def passes(
        self, roots: list[Value], ready: dict[Value, Ref], kept: Collection[Value] = ()
    ) -> list:
        """The passes that compute the roots. Those that are `kept` can be read afterwards."""
        memory = self.memory
        regions = partition(self.program, roots, ready.keys(), self.ranking, self.hardware)
        loaded = {value for region in regions for value in region.loads}.union(kept)
        passes: list[Pass] = []
        for region in regions:
            loads = {value: ready.get(value) or memory.places[value] for value in region.loads}
            if region.kind == "view":  # It is its argument's memory.
                memory.places |= {v: replace(loads[v.args[0]], axes=v.axes) for v in region.values}
                continue
            if region.kind == "dense":
                passes += self.dense(region, loads, loaded)
                continue
            for value in region.results:
                if value in loaded and value not in ready:
                    memory.settle(value)
            if region.kind == "sweep":
                passes += self.sweeps(region, loads)
            elif region.kind == "matmul":
                passes.append(self.products(region.values, loads))
            else:
                passes.append(Gradients([p for v in region.values for p in self.outer(v, loads)]))
        return passes

    def sweeps(self, region: Region, loads: dict[Value, Ref]) -> list[Sweep]:
        memory, nexts = self.memory, self.program.states
        values = [value for value in region.values if value.op not in ("past", "total")]
        results = [v for v in region.results if v.op != "total" or v in loads]
        stores = [(value, ref) for value in results for ref in memory.pending.pop(value, [])]
        sweep = Sweep(values, loads, stores, region.lane)
        for value in region.values:
            if value.op == "total":
                rows = memory.buffer(Role.TOTAL, value.axes, value.dtype)
                sweep.totals.append((value.args[0], rows))
                self.sums[rows] = memory.settle(value)
            elif value in self.lines:
                sweep.loads[value] = self.lines[value]
                sweep.stores.append((nexts[value], replace(self.lines[value], ahead=True)))
            elif value in self.program.replayed:
                sweep.replays[value] = Carried(nexts[value], self.checkpoints[value])
            elif value.op == "past":
                ends = self.initial[value], self.final[value]
                sweep.states[value] = Carried(nexts[value], self.checkpoints.get(value), *ends)
        return tile(sweep, self.hardware, memory)

    def products(self, values: list[Value], loads: dict[Value, Ref]) -> Products:
        """Those terms of the values whose operands are at hand, and which are not yet planned."""
        each = []
        for value in values:
            begun = self.begun.setdefault(value, set())
            for i, term in enumerate(value.terms):
                if term.operand in loads and i not in begun:
                    refs = self.memory.settle(value), loads[term.matrix], loads[term.operand]
                    each.append(_product(term, *refs, adds=bool(begun)))
                    begun.add(i)
        return Products(each)

    def outer(self, matrix: Value, loads: dict[Value, Ref]) -> Iterable[Product]:
        for i, (left, right) in enumerate(zip(matrix.args[::2], matrix.args[1::2], strict=True)):
            refs = loads[left], self.memory.settle(matrix), loads[right]
            yield _product(Term(matrix, right, False), *refs, adds=i > 0)

    def dense(self, region: Region, loads: dict[Value, Ref], loaded: set[Value]) -> list[Pass]:
        """Cut at its states, a loop is a program with no loops, and is planned like any other."""
        memory, nexts = self.memory, self.program.states
        pasts = {value: value for value in region.values if value.op == "past"}
        # A state that a product reads in a narrower dtype is also carried in that dtype.
        casts = (v for v in region.values if v.op == "cast" and not v.args[0].is_line)
        pasts |= {value: value.args[0] for value in casts if value.args[0] in pasts}
        rings = {v: self.lines.get(v) or memory.buffer(Role.RING, v.axes, v.dtype) for v in pasts}
        roots = list(region.results)
        for value, ring in rings.items():
            new = m.cast(nexts[pasts[value]], value.dtype)
            # A product that only the state reads can write the ring, unless terms are hoisted.
            plain = value.op == "past" and not value.is_line
            in_place = plain and self.readers[new] == 1 and loads.keys().isdisjoint(new.args[1::2])
            roots.append(self.write(new, replace(ring, ahead=True), in_place))
        for value in region.results:
            if value in loaded:
                memory.settle(value)
        roots = [value for value in roots if value not in rings or memory.pending[value]]

        hoisted = self.products([value for value in region.values if value.op == "matmul"], loads)
        body = self.passes(roots, loads | rings)
        held = {value: ring for value, ring in rings.items() if not value.is_line}
        enter = self.copies([(v, self.initial[pasts[v]], ring) for v, ring in held.items()])
        ends = [
            (v, replace(r, ahead=True), self.final[v]) for v, r in held.items() if v.op == "past"
        ]
        return [hoisted] * bool(hoisted.each) + [Loop(enter, body, self.copies(ends))]

    def copies(self, moves: list[tuple[Value, Ref, Ref]]) -> list[Sweep]:
        """Sweeps that take each value from one place to another."""
        sweeps: dict[Axis | None, Sweep] = {}
        for value, source, destination in moves:
            lane = lane_of(value.axes, self.ranking)
            sweep = sweeps.setdefault(lane, Sweep([], {}, [], lane))
            sweep.loads[value] = source
            sweep.stores.append((value, destination))
        return [tile(sweep, self.hardware, self.memory)[0] for sweep in sweeps.values()]


def _product(term: Term, result: Ref, matrix: Ref, operand: Ref, adds: bool) -> Product:
    *blocks, rows, columns = term.matrix.axes
    height, width = (columns, rows) if term.transposed else (rows, columns)
    return Product(
        result, matrix, operand, count(blocks), height.size, width.size, term.transposed, adds
    )
