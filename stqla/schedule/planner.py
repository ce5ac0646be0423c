"""Turns a program's stages into the passes of a plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stqla.schedule.memory import Memory
from stqla.schedule.partition import Stage, lane_of, partition, rank_axes
from stqla.schedule.plan import (
    Carried,
    Gradients,
    Loop,
    Pass,
    Plan,
    Product,
    Products,
    Ref,
    Role,
    Sweep,
    Target,
)
from stqla.schedule.tiling import tile
from stqla.step.adjoint import differentiate
from stqla.step.program import Program, Term, Value


def plan_forward(program: Program, target: Target, save: bool) -> Plan:
    layout = _Layout(program, program, target, save)
    for value, ref in layout.saved.items():
        layout.memory.pending[value].append(ref)
    return layout.plan(program.outputs)


def plan_backward(forward: Program, target: Target, wanted: Sequence[Value]) -> Plan:
    """Its outputs are the wanted inputs' gradients. The gradient of a state p is the state
    whose data is ("gradient", p)."""
    adjoint = differentiate(forward, wanted)
    layout = _Layout(adjoint.program, forward, target, save=True)
    for value, stand_in in adjoint.saved.items():
        layout.memory.places[stand_in] = layout.saved[value]
    return layout.plan(adjoint.input_gradients)


class _Layout:
    def __init__(self, program: Program, forward: Program, target: Target, save: bool) -> None:
        self.program, self.target, self.m = program, target, program.m
        self.backwards, self.weights = program is not forward, forward.weights
        self.ranking = rank_axes(forward)
        self.memory = memory = Memory(program, target, self.ranking)
        self.readers = Counter(s for value in program.values for s in program.sources(value))
        self.totals: list[tuple[Value, Ref]] = []
        self.matrices: dict[Value, Ref] = {}
        self.begun: set[tuple[Value, int]] = set()  # the terms of products that have been planned

        memory.places |= {v: memory.argument(Role.SEQUENCE, v) for v in program.inputs}
        memory.places |= {v: memory.argument(Role.WEIGHT, v) for v in forward.weights}
        own = [past for past in program.states if past not in program.replayed]
        self.initial = {past: memory.argument(Role.STATE, past) for past in own}
        self.final = {past: memory.argument(Role.STATE, past) for past in own}

        # Both directions lay out the kept memory alike, whichever gradients are wanted.
        self.saved: dict[Value, Ref] = {}
        self.checkpoints: dict[Value, Ref] = {}
        if save:
            full = differentiate(forward, [*forward.inputs, *forward.weights, *forward.states])
            for value in full.saved:
                self.saved[value] = memory.buffer(Role.SAVED, value.axes, value.op == "linear")
            for past in sorted(full.program.replayed):
                self.checkpoints[past] = memory.private(Role.CHECKPOINT, past)

    def plan(self, outputs: Sequence[Value]) -> Plan:
        memory = self.memory
        for value in outputs:
            self.deliver(value, memory.argument(Role.SEQUENCE, value), not self.readers[value])
        sums = [value for value in self.program.outputs if value.op in ("total", "gradient")]
        passes = self.passes([*memory.pending, *self.initial, *sums], dict(memory.places))
        return Plan(
            self.target,
            self.m.sizes,
            self.backwards,
            passes,
            memory.arguments,
            memory.row_bytes,
            list(self.initial),
            outputs,
            self.totals,
            {matrix: self.weights.index(matrix) for matrix in self.matrices},
            self.saved,
        )

    def deliver(self, value: Value, ref: Ref, alone: bool) -> Value:
        """Has a value written to `ref`. A product has one home, so it is copied unless `alone`."""
        if value.op == "linear" and (not alone or value in self.memory.pending):
            value = self.m.copy(value)
        self.memory.pending[value].append(ref)
        return value

    def passes(self, roots: list[Value], ready: dict[Value, Ref]) -> list[Pass]:
        stages = partition(self.program, roots, ready.keys(), self.ranking, self.target)
        loaded = {value for stage in stages for value in stage.loads}.difference(ready)
        passes: list[Pass] = []
        for stage in stages:
            loads = {v: ready.get(v) or self.memory.places[v] for v in stage.loads}
            if stage.kind == "dense":
                passes += self.dense(stage, loads, loaded)
                continue
            for value in sorted(loaded.intersection(stage.results)):
                self.memory.settle(value)
            if stage.kind == "sweep":
                passes += self.sweeps(stage, loads)
            elif stage.kind == "linear":
                passes.append(self.products(stage.values, loads))
            else:
                passes.append(Gradients([self.gradient(value, loads) for value in stage.values]))
        return passes

    def sweeps(self, stage: Stage, loads: dict[Value, Ref]) -> list[Sweep]:
        states, replays, totals = {}, {}, []
        for value in stage.values:
            if value.op == "past":
                carried = Carried(self.program.states[value], self.checkpoints.get(value))
                if value in self.program.replayed:
                    replays[value] = carried
                else:
                    initial, final = self.initial[value], self.final[value]
                    states[value] = replace(carried, initial=initial, final=final)
            elif value.op == "total":
                ref = self.memory.private(Role.TOTAL, value)
                totals.append((value.args[0], ref))
                self.totals.append((value.data[0], ref))
        values = [value for value in stage.values if value.op not in ("past", "total")]
        stores = [(v, ref) for v in stage.results for ref in self.memory.pending.pop(v, [])]
        return tile(Sweep(values, loads, stores, stage.lane, states, replays, totals), self.memory)

    def products(self, values: list[Value], loads: dict[Value, Ref]) -> Products:
        """Those terms of the values whose operands are at hand, and which are not yet planned."""
        each = []
        for value in values:
            for i, term in enumerate(value.terms):
                if term[1] in loads and (value, i) not in self.begun:
                    adds = any((value, j) in self.begun for j in range(len(value.terms)))
                    result = self.memory.settle(value)
                    each.append(self.product(result, term, loads[term[0]], loads[term[1]], adds))
                    self.begun.add((value, i))
        return Products(each)

    def gradient(self, value: Value, loads: dict[Value, Ref]) -> Product:
        matrix, (result, operand) = value.data[0], value.args
        adds = matrix in self.matrices
        if not adds:
            self.matrices[matrix] = self.memory.argument(Role.WEIGHT, matrix)
        term = matrix, operand, False
        return self.product(loads[result], term, self.matrices[matrix], loads[operand], adds)

    def product(self, result: Ref, term: Term, matrix: Ref, operand: Ref, adds: bool) -> Product:
        per = self.m.count(term[0].data.per)
        width, height = (self.m.count(axes) // per for axes in term[0].data.ends(term[2]))
        return Product(result, matrix, operand, per, height, width, term[2], adds)

    def dense(self, stage: Stage, loads: dict[Value, Ref], loaded: set[Value]) -> list[Pass]:
        """Cut at its states, a loop is a program with no loops, and is staged like any other."""
        memory = self.memory
        pasts = [value for value in stage.values if value.op == "past"]
        rings = {past: memory.buffer(Role.RING, past.axes) for past in pasts}
        roots = list(stage.results)
        for past, ring in rings.items():
            new = self.program.states[past]
            alone = self.readers[new] == 1 and self.target.dtype == ring.dtype
            alone = alone and loads.keys().isdisjoint(new.args[1::2])
            roots.append(self.deliver(new, replace(ring, ahead=True), alone))
        for value in sorted(loaded.intersection(stage.results)):
            memory.settle(value)
        roots = [value for value in roots if value not in rings or memory.pending[value]]

        hoisted = self.products([value for value in stage.values if value.op == "linear"], loads)
        body = self.passes(roots, loads | rings)
        enter = self.copies([(past, self.initial[past], rings[past]) for past in pasts])
        leave = self.copies([(p, replace(rings[p], ahead=True), self.final[p]) for p in pasts])
        return [hoisted] * bool(hoisted.each) + [Loop(enter, body, leave)]

    def copies(self, moves: list[tuple[Value, Ref, Ref]]) -> list[Sweep]:
        """Sweeps that take each value from one place to another."""
        sweeps: dict[str | None, Sweep] = {}
        for value, source, destination in moves:
            lane = lane_of(value.axes, self.ranking)
            sweep = sweeps.setdefault(lane, Sweep([], {}, [], lane))
            sweep.loads[value] = source
            sweep.stores.append((value, destination))
        return [tile(sweep, self.memory)[0] for sweep in sweeps.values()]
