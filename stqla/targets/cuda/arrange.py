"""Lays a plan's buffers out for a library of matrix products, which likes few and large ones.

All buffers of a role become columns of one table: `Ref.slot` is then a byte within its rows, and
`Ref.pitch` the length of a row. Buffers that one product could read or write together are put
side by side, and whatever a product reads gets the dtype of the matrices.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from math import prod

from stqla.ir.nodes import Axes
from stqla.schedule.memory import LINE
from stqla.schedule.plan import (
    BYTES,
    WORKING,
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
)
from stqla.step.program import Builder, Value


def arrange(plan: Plan) -> Plan:
    passes = _Mirrors(plan).apply(plan.passes)
    # Both directions must lay out the saved values alike, so no pass has a say in that.
    chains = _chains([*_saved_wishes(plan), *_wishes(passes), *([r] for r in plan.saved.values())])
    seen: list[Ref] = []
    _map_passes(passes, lambda ref: seen.append(_buffer(ref)) or ref)  # type: ignore[func-returns-value]
    placed = {ref for chain in chains for ref in chain}
    chains += [[ref] for ref in dict.fromkeys(seen) if ref.role in WORKING and ref not in placed]

    row_bytes = plan.row_bytes | dict.fromkeys((Role.SAVED, *WORKING), 0)
    slots = {}
    # The narrow ones go last, where they cannot push the others off their cache lines.
    for chain in sorted(chains, key=lambda c: sum(size_of(r, plan) for r in c) % (2 * LINE) > 0):
        role = chain[0].role
        for ref in chain:
            slots[ref] = row_bytes[role]
            row_bytes[role] += size_of(ref, plan)
        row_bytes[role] += -row_bytes[role] % LINE
    assert row_bytes[Role.SAVED] <= plan.row_bytes[Role.SAVED]

    def move(ref: Ref) -> Ref:
        if ref.role not in row_bytes:
            return ref
        pitch = row_bytes[ref.role] // BYTES[ref.dtype]
        return replace(ref, slot=slots.get(_buffer(ref), ref.slot), pitch=pitch)

    totals = [(weight, move(ref)) for weight, ref in plan.totals]
    return replace(plan, passes=_map_passes(passes, move), row_bytes=row_bytes, totals=totals)


def size_of(ref: Ref, plan: Plan) -> int:
    """The bytes in one row of a buffer."""
    return prod(plan.sizes[axis] for axis in ref.axes) * BYTES[ref.dtype]


def siblings(products: list[Product]) -> list[list[list[Product]]]:
    """Tables of products, each with one result for each row and one operand for each column."""
    rows: dict[tuple, list[Product]] = defaultdict(list)
    repeats: dict[tuple, Iterator[int]] = defaultdict(count)
    for p in products:
        rows[p.result, p.transposed, p.per, next(repeats[p.result, p.operand])].append(p)
    tables = defaultdict(list)
    for (_, *kind), row in rows.items():
        tables[frozenset(p.operand for p in row), *kind].append(row)
    return list(tables.values())


def filling(value: Value, loads: dict[Value, Ref], ref: Ref, plan: Plan) -> Sweep:
    """A sweep that writes a value to a buffer, and does nothing else."""
    lane = ref.axes[-1] if ref.axes else None
    blocks = dict.fromkeys(ref.axes, 1) | ({lane: plan.target.lanes} if lane else {})
    return Sweep([], loads, [(value, ref)], lane, blocks=blocks)


def _buffer(ref: Ref) -> Ref:
    return replace(ref, ahead=False)


class _Mirrors:
    """Gives a product a second copy of what it reads, where the first will not do."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.m = plan, Builder(plan.sizes)
        self.mirrors: dict[Ref, Ref] = {}
        self.sweeps: list[Sweep] = []  # so far; each has a list of stores of its own

    def apply(self, passes: list[Pass]) -> list[Pass]:
        done: list[Pass] = []
        for each in _map_passes(passes, lambda ref: ref):
            if isinstance(each, Loop):
                # A ring is written by the end of the body, for the products at its start.
                self.sweeps += each.enter + [p for p in each.body if isinstance(p, Sweep)]
                body: list[Pass] = []
                for inner in each.body:
                    body.append(inner if isinstance(inner, Sweep) else self.products(inner, body))
                each = replace(each, body=body)
            elif isinstance(each, Sweep):
                self.sweeps.append(each)
            else:
                each = self.products(each, done)
            done.append(each)
        return done

    def products(self, each: Pass, before: list[Pass]) -> Pass:
        assert isinstance(each, Products | Gradients)
        for first, *_ in siblings(each.each):
            # The caller's tensor can join the other operands, if a sweep is reading it anyway.
            if first[0].per == 1 and any(p.operand.role is Role.SCRATCH for p in first):
                for p in first:
                    if p.operand.role is Role.SEQUENCE and p.operand not in self.mirrors:
                        self.hitch(p.operand, before)
        new = [replace(p, operand=self.read(p.operand, before)) for p in each.each]
        if isinstance(each, Gradients):
            new = [replace(p, result=self.read(p.result, before, False)) for p in new]
        return type(each)(new)

    def read(self, ref: Ref, before: list[Pass], optional: bool = True) -> Ref:
        if ref.dtype == self.plan.target.dtype:
            return self.mirrors.get(ref, ref) if optional else ref
        if ref not in self.mirrors:
            writes = [(s, v, r) for s in self.sweeps for v, r in s.stores if _buffer(r) == ref]
            for sweep, value, written in writes:
                sweep.stores.append((value, replace(self.mirror(ref), ahead=written.ahead)))
            if not writes and not self.hitch(ref, before):
                value = self.stand_in(ref.axes)
                before.append(filling(value, {value: ref}, self.mirror(ref), self.plan))
        return self.mirrors[ref]

    def hitch(self, ref: Ref, before: list[Pass]) -> bool:
        """Has an earlier sweep that loads a buffer, along its lanes, write the mirror."""
        for sweep in before:
            if isinstance(sweep, Sweep) and ref.axes[-1:] == (sweep.lane,):
                for value, loaded in sweep.loads.items():
                    if loaded == ref:
                        sweep.stores.append((value, self.mirror(ref)))
                        return True
        return False

    def mirror(self, ref: Ref) -> Ref:
        if ref not in self.mirrors:
            role = Role.RING if ref.role is Role.RING else Role.SCRATCH
            unused = -1 - len(self.mirrors)
            self.mirrors[ref] = Ref(role, ref.axes, self.plan.target.dtype, unused)
        return self.mirrors[ref]

    def stand_in(self, axes: Axes) -> Value:
        return self.m.make("input", (), axes)


def _saved_wishes(plan: Plan) -> list[list[Ref]]:
    results = defaultdict(list)
    # Those with most terms come last, where the results of another operand can join them.
    for value in sorted(plan.saved, key=lambda value: len(value.args)):
        if value.op == "linear":
            for operand in dict.fromkeys(value.args[1::2]):
                results[operand].append(plan.saved[value])
    return list(results.values())


def _wishes(passes: list[Pass]) -> Iterator[list[Ref]]:
    """Lists of buffers that would be better side by side. Those of loops matter most."""
    looped = [inner for each in passes if isinstance(each, Loop) for inner in each.body]
    for each in looped + passes:
        if isinstance(each, Products | Gradients):
            for table in siblings(each.each):
                results = [row[0].result for row in sorted(table, key=lambda row: row[0].adds)]
                for refs in (results, [p.operand for p in table[0]]):
                    yield from ([_buffer(r) for r in refs if r.role is role] for role in WORKING)


def _chains(wishes: list[list[Ref]]) -> list[list[Ref]]:
    """Orders of buffers that grant each wish, as far as the earlier ones allow."""
    chains: list[list[Ref]] = []
    for wish in wishes:
        new = [ref for ref in dict.fromkeys(wish) if not any(ref in chain for chain in chains)]
        for chain in chains:
            if chain[-1] in wish:
                chain += new
                break
            if chain[0] in wish:
                chain[:0] = new
                break
        else:
            chains += [new] if new else []
    return chains


def _map_passes(passes: list, move: Callable[[Ref], Ref]) -> list:
    """Copies of the passes, with each place in memory moved."""

    def carried(states: dict[Value, Carried]) -> dict[Value, Carried]:
        return {
            past: replace(state, checkpoint=state.checkpoint and move(state.checkpoint))
            for past, state in states.items()
        }

    def one(each: Pass) -> Pass:
        if isinstance(each, Loop):
            return Loop(*(_map_passes(part, move) for part in (each.enter, each.body, each.leave)))
        if isinstance(each, Sweep):
            return replace(
                each,
                loads={value: move(ref) for value, ref in each.loads.items()},
                stores=[(value, move(ref)) for value, ref in each.stores],
                totals=[(value, move(ref)) for value, ref in each.totals],
                states=carried(each.states),
                replays=carried(each.replays),
            )
        moved = [replace(p, result=move(p.result), operand=move(p.operand)) for p in each.each]
        return type(each)(moved)

    return [one(each) for each in passes]
