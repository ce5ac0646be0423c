"""Turns a program's regions into the passes of a plan."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from math import prod

from stqla.graphs import postorder
from stqla.schedule.memory import Memory, alias
from stqla.schedule.partition import ALIASES, PRODUCTS, Region, lane_of, partition, rank_axes, swept
from stqla.schedule.plan import (
    Carried,
    Gradients,
    Hardware,
    Loop,
    Pass,
    Plan,
    Product,
    Products,
    Sweep,
)
from stqla.schedule.products import as_matrix, as_rows, extents, outer_terms
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Footprint, Port, Role, Signature, signature_of
from stqla.schedule.tiling import tile
from stqla.schedule.totals import Totals, in_memory
from stqla.step.adjoint import Adjoint, differentiate
from stqla.step.program import Program
from stqla.step.value import TOTALS, Axis, Term, Value, m
from stqla.step.walks import FEW_LANES

_KEPT_PORT = Port(Role.KEPT, "the saved bytes", (), "u8")


def plan_forward(program: Program, hardware: Hardware, save: bool) -> Plan:
    signature = signature_of(program)
    signature = signature._replace(writes=signature.writes + (_KEPT_PORT,) * save)
    planner = _Planner(program, program, signature, hardware)
    return planner.plan([planner.memory.write(*pair) for pair in planner.saved.items()])


def plan_backward(forward: Program, adjoint: Adjoint, hardware: Hardware) -> Plan:
    reads, writes, *_ = signature_of(adjoint.program)
    signature = Signature((*reads, _KEPT_PORT), writes, backwards=True)
    planner = _Planner(adjoint.program, forward, signature, hardware)
    for value, stand_in in adjoint.saved.items():
        planner.memory.places[stand_in] = planner.saved[value]
    return planner.plan([])


class _Planner:
    def __init__(
        self, program: Program, forward: Program, signature: Signature, hardware: Hardware
    ) -> None:
        self.program, self.signature, self.hardware = program, signature, hardware
        # An adjoint may have axes of its own, for the gaps between slices.
        own = dict.fromkeys(axis for value in program.values for axis in value.axes)
        ranking = rank_axes(forward)
        self.ranking = ranking + tuple(a for a in own if a not in ranking and a.size >= FEW_LANES)
        self.memory = memory = Memory(program, self.ranking, swept(program, hardware.scalar_work))
        self.readers = Counter(s for value in program.values for s in program.sources(value))
        self.totals = Totals(program.values, memory)
        self.planned: list[Pass] = []  # so far, of the passes that run together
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
                shape, offset, strides = past.part
                offset += (pasts[0].label.lag - past.label.lag) * prod(shape)
                within = {"offset": offset, "strides": strides, "span": prod(shape)}
                refs[past] = replace(self.argument(slot, past), **within, length=past.label.length)
        return refs

    def line(self, past: Value) -> Ref:
        """It has a spare step, so that no step writes where it reads."""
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
        passes = self.passes([*stepped, *terms], ready)
        drains = [
            replace(self.copies([(past, line, self.final[past])])[0], drains=line.length)
            for past, line in self.lines.items()
        ]
        after = self.passes(gradients, ready | {v: memory.places[v] for v in totals}, parts)

        footprint = Footprint(memory.row_bytes, self.hardware.interval)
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
        ready = dict(memory.places)
        self.planned = self.passes(weights, ready, kept=weights)
        memory.places |= {value: self.locate(value, ready) for value in weights}
        matrices = {term.matrix for value in program.values for term in value.terms}
        moves = []
        for value in weights:
            ref = memory.places[value]
            if value in matrices:
                if not as_matrix(ref):
                    moves.append((value, ref, memory.working(value)))
            elif ref.stride(lane_of(value.axes, self.ranking)) > 1 and value.op in ALIASES:
                if not self.hardware.gathers:  # Such as one tap of a convolution.
                    moves.append((value, ref, memory.private(Role.ONCE, value)))
        memory.places |= {value: place for value, _, place in moves}
        self.planned += self.copies(moves)
        return self.planned

    def deliver(self, value: Value, ref: Ref, ready: Collection[Value]) -> Value:
        """Has a value written to a tensor of the caller's. That is the home of a product only if
        nothing else reads it."""
        if value.op in PRODUCTS + TOTALS and self.readers[value]:
            value = self.memory.copy(value)
        return self.memory.write(value, ref, ready)

    def passes(
        self,
        roots: list[Value],
        ready: dict[Value, Ref],
        parts: dict[Value, list[Value]] | None = None,
        kept: Collection[Value] = (),
    ) -> list:
        """The passes that compute the roots. Those that are `kept` can be read afterwards."""
        memory, outer, known = self.memory, self.planned, dict(ready)
        self.planned = []
        parts = memory.assemble(roots, ready, kept) if parts is None else parts
        regions = partition(self.program, roots, ready.keys(), parts, self.ranking, self.hardware)
        loaded = {value for region in regions for value in region.loads}.union(kept)
        loaded = {memory.aliased(value, ready)[-1] for value in loaded}
        for region in regions:
            loads = {value: self.locate(value, known) for value in region.loads}
            if region.kind == "dense":
                self.dense(region, loads, loaded)
                continue
            for value in region.results:
                if value in loaded and value not in ready:
                    memory.settle(value)
            if region.kind == "sweep":
                self.planned += self.sweeps(region, loads)
            elif region.kind == "matmul":
                self.products(region.values, loads)
            else:
                self.gradients(region.values, loads)
        passes, self.planned = self.planned, outer
        return passes

    def locate(self, value: Value, known: dict[Value, Ref]) -> Ref:
        """Where a value can be read. An alias is copied only if strides cannot express it."""
        *aliases, base = self.memory.aliased(value, known)
        ref = known.get(base) or self.memory.places[base]
        for each in reversed(aliases):
            if not alias(each, ref):
                ref = known[each.args[0]] = self.compacted(each.args[0], ref)
            found = alias(each, ref)
            assert found
            ref = known[each] = found
        return ref

    def compacted(self, value: Value, ref: Ref) -> Ref:
        """Plans a copy of a value in row-major order."""
        place = self.memory.working(value)
        self.planned += self.copies([(value, ref, place)])
        return place

    def sweeps(self, region: Region, loads: dict[Value, Ref]) -> list[Sweep]:
        memory, nexts = self.memory, self.program.states
        values = [value for value in region.values if value.op != "total"]
        stores = [(value, ref) for value in region.results for ref in memory.pending.pop(value, [])]
        totals = self.totals.added_by(value for value in region.values if value.op == "total")
        values = postorder(
            [*values, *(value for value, _ in totals)], lambda v: () if v in loads else v.args
        )
        values = [value for value in values if value not in loads and value.op != "past"]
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

    def products(self, values: list[Value], loads: dict[Value, Ref]) -> None:
        """Plans those terms of the values whose operands are at hand, if they are not yet."""
        product, passes = partial(self.product, loads), [Products([])]
        for value in values:
            begun = self.begun.setdefault(value, set())
            # Threads share a result by its shape, so its terms of each shape get their own pass.
            shapes: dict[tuple[int, ...], int] = {}
            for i, term in enumerate(value.terms):
                if term.operand in loads and i not in begun:
                    turn = shapes.setdefault(extents(term)[:2], len(shapes))
                    passes += [Products([])] * (turn == len(passes))
                    ends = value, self.memory.settle(value), loads[term.matrix]
                    passes[turn].each.append(product(term, *ends, adds=bool(begun)))
                    begun.add(i)
        self.planned += [each for each in passes if each.each]

    def gradients(self, matrices: list[Value], loads: dict[Value, Ref]) -> None:
        each = [
            self.product(loads, term, left, loads[left], self.memory.settle(matrix), adds=i > 0)
            for matrix in matrices
            for i, (left, term) in enumerate(outer_terms(matrix))
        ]
        self.planned.append(Gradients(each))

    def product(
        self, loads: dict[Value, Ref], term: Term, result: Value, at: Ref, matrix: Ref, adds: bool
    ) -> Product:
        repeats, *sizes = extents(term)

        def rows(value: Value, ref: Ref) -> Ref | None:
            if not as_rows(ref, repeats):
                ref = loads[value] = self.compacted(value, ref)
            return as_rows(ref, repeats)

        left, blocks = rows(result, at), as_matrix(matrix)
        right = rows(term.operand, loads[term.operand])
        assert left and blocks and right
        return Product(left, blocks, right, repeats, *sizes, term.transposed, adds)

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
        self.products([value for value in region.values if value.op == "matmul"], loads)
        ready = loads | rings
        for value, ring in rings.items():
            new = m.cast(nexts[pasts[value]], value.dtype)
            roots.append(memory.write(new, replace(ring, ahead=True), ready))
        roots = [value for value in roots if value not in rings or memory.pending[value]]

        self.totals.shared = rows = {}
        body = [in_memory(p) if isinstance(p, Sweep) else p for p in self.passes(roots, ready)]
        self.totals.shared = None
        held = {value: ring for value, ring in rings.items() if not value.is_line}
        starts = [(v, self.initial[pasts[v]], ring) for v, ring in held.items()]
        zeros = [(m.spread(m.number(0, r.dtype), r.axes), None, r) for r in rows.values()]
        ends = [
            (v, replace(r, ahead=True), self.final[v]) for v, r in held.items() if v.op == "past"
        ]
        self.planned.append(Loop(self.copies([*starts, *zeros]), body, self.copies(ends)))

    def copies(self, moves: list[tuple[Value, Ref | None, Ref]]) -> list[Sweep]:
        """Sweeps that take each value from one place to another, or compute it if it has none."""
        sweeps: dict[Axis | None, Sweep] = {}
        for value, source, destination in moves:
            lane = lane_of(value.axes, self.ranking)
            sweep = sweeps.setdefault(lane, Sweep([], {}, [], lane))
            sweep.loads.update({value: source} if source else {})
            sweep.stores.append((value, destination))
        return [tile(sweep, self.hardware, self.memory)[0] for sweep in sweeps.values()]
