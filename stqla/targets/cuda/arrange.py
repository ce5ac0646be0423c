"""Lays a plan's buffers out so that its matrix products can be few and large.

All buffers of a role become columns of one table: `Ref.slot` is then a byte within its rows, and
`Ref.pitch` the length of a row. Buffers that one product could read or write together are put
side by side.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from stqla.schedule.memory import CACHE_LINE, aligned
from stqla.schedule.plan import Gradients, Loop, Pass, Plan, Product, Products
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.targets.cuda.passes import moved, places_in

MOVABLE = (Role.SCRATCH, Role.RING, Role.TOTAL)


def arrange(plan: Plan) -> Plan:
    # Both directions must lay out the saved values alike, so no pass has a say in that.
    saved = [[ref.buffer] for ref in plan.saved.values()]
    runs = _runs([*_saved_neighbours(plan), *_neighbours(plan.passes), *saved])
    placed = {ref for run in runs for ref in run}
    movable = (ref.buffer for ref in places_in(plan.passes) if ref.role in MOVABLE)
    runs += ([ref] for ref in dict.fromkeys(movable) if ref not in placed)
    footprint = plan.signature.footprint
    row_bytes = footprint.row_bytes | dict.fromkeys((Role.SAVED, *MOVABLE), 0)
    slots = {}
    # Runs of odd widths go last, where they cannot push the others off their cache lines.
    for run in sorted(runs, key=lambda run: sum(r.row_bytes for r in run) % (2 * CACHE_LINE) > 0):
        role = run[0].role
        for ref in run:
            slots[ref] = row_bytes[role]
            row_bytes[role] += ref.row_bytes
        row_bytes[role] = aligned(row_bytes[role])
    assert row_bytes[Role.SAVED] <= footprint.row_bytes[Role.SAVED]  # which the caller allocates

    def move(ref: Ref) -> Ref:
        if ref.role not in row_bytes:
            return ref
        pitch = row_bytes[ref.role] // BYTES[ref.dtype]
        return replace(ref, slot=slots.get(ref.buffer, ref.slot), pitch=pitch)

    return replace(
        plan,
        signature=plan.signature._replace(footprint=footprint._replace(row_bytes=row_bytes)),
        passes=moved(plan.passes, move),
        drains=moved(plan.drains, move),
        sums={move(rows): total for rows, total in plan.sums.items()},
    )


def siblings(products: list[Product]) -> list[list[list[Product]]]:
    """Sorts products into tables that could each be a single product. The products in a row of a
    table share their result, and every row reads the same operands."""
    rows: dict[tuple, list[Product]] = defaultdict(list)
    earlier: dict[tuple, Iterator[int]] = defaultdict(count)
    for p in products:
        rows[p.result, p.transposed, p.blocks, next(earlier[p.result, p.operand])].append(p)
    tables = defaultdict(list)
    for (_, *kind), row in rows.items():
        tables[frozenset(p.operand for p in row), *kind].append(row)
    return list(tables.values())


def _saved_neighbours(plan: Plan) -> list[list[Ref]]:
    """The saved results of each operand's products."""
    results = defaultdict(list)
    # Those with most terms come last, where the results of another operand can join them.
    for value in sorted(plan.saved, key=lambda value: len(value.args)):
        for operand in dict.fromkeys(term.operand for term in value.terms):
            results[operand].append(plan.saved[value].buffer)
    return list(results.values())


def _neighbours(passes: list[Pass]) -> Iterator[list[Ref]]:
    """Lists of buffers that would be better side by side. Those of loops matter most."""
    looped = [inner for each in passes if isinstance(each, Loop) for inner in each.body]
    for each in looped + passes:
        if isinstance(each, Products | Gradients):
            for table in siblings(each.each):
                results = [row[0].result for row in sorted(table, key=lambda row: row[0].adds)]
                for refs in (results, [p.operand for p in table[0]]):
                    yield from ([r.buffer for r in refs if r.role is role] for role in MOVABLE)


def _runs(neighbours: list[list[Ref]]) -> list[list[Ref]]:
    """Runs of buffers that keep each list together, as far as the earlier lists allow."""
    runs: list[list[Ref]] = []
    run_of: dict[Ref, list[Ref]] = {}
    for refs in neighbours:
        new = [ref for ref in dict.fromkeys(refs) if ref not in run_of]
        ends = (run_of[r] for r in refs if r in run_of and r in (run_of[r][0], run_of[r][-1]))
        if not (run := next(ends, [])) and new:
            runs.append(run)
        position = len(run) if run and run[-1] in refs else 0
        run[position:position] = new
        run_of |= dict.fromkeys(new, run)
    return runs
