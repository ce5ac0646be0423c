"""Adds up many sums across the lanes at once, by transposing their terms in shared memory.

A butterfly takes ten instructions for each sum. Here each thread writes its terms to a row of a
table, with a column for each sum, and then adds up a patch of eight rows and four columns. Both
move four entries in an access, so a sum costs about two instructions, its products included.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.nests import Write
from stqla.codegen.tiles import Global, Local, Point, Tile
from stqla.schedule.signature import BYTES
from stqla.step.value import Value, m
from stqla.targets.cuda.frame import QUAD, WARP, WarpKernel
from stqla.targets.cuda.lane_groups import GroupTile

PATCH = WARP // QUAD  # rows that a thread adds up


@dataclass(frozen=True)
class _Terms(Local):
    """A thread's row of the table, which begins at `start`. Lanes beyond the axis store 0."""

    start: Operand = 0

    def store(self, at: Point, value: Operand) -> None:
        k, left = self.tile.k, self.tile.remaining(at)
        super().store(at, k.where(k.valid(left), value, 0.0) if left else value)

    def _index(self, at: Point) -> Operand:
        return self.start + super()._index(at)


@dataclass(frozen=True)
class _Sum:
    terms: Value
    factor: Value  # It has one entry for each lane, which multiplies all of that lane's terms.
    columns: range
    number: int  # among the table's sums


class _Patch(NamedTuple):
    """The part of the table that one thread adds up."""

    terms: Reg  # where it starts in the table
    factors: Reg  # where the factors of its rows start
    column: Reg  # the first of the columns whose finished sums the thread stores


class SumTable:
    def __init__(self, tile: GroupTile, whole: Tile) -> None:
        """`whole` is the same tile with no axis spread."""
        self.k: WarpKernel = tile.k
        self.tile, self.whole = tile, whole
        self.sums: dict[Value, _Sum] = {}
        self.width = 0  # in columns
        self.table, self.factors = self.k.shared_array(0), self.k.shared_array(0)

    @property
    def pitch(self) -> int:
        """An odd number of quads, so that adjacent rows lie in different banks."""
        return (self.width // QUAD | 1) * QUAD

    def add(self, value: Value) -> None:
        """Takes a sum across the lanes, if there is room."""
        terms, factor = self._factorise(value)
        size = prod(map(self.tile.extent, self.tile.local(terms.axes)))
        if self.k.has_room((size + 2 * QUAD + 1) * WARP):
            columns = range(self.width, self.width + size)
            self.sums[value] = _Sum(terms, factor, columns, len(self.sums))
            self.width += size + -size % QUAD
            self.table.size, self.factors.size = self.pitch * WARP, len(self.sums) * WARP

    def _factorise(self, value: Value) -> tuple[Value, Value]:
        """The terms of a sum, and a factor that can wait until the rows are added up."""
        tile, one = self.tile, m.number(1, value.dtype)
        assert tile.lane
        if tile.local(value.over) != (tile.lane,):  # A thread first adds up its own terms.
            return replace(value, axes=(*value.axes, tile.lane)), one
        if value.op == "sum":
            return value.args[0], one
        for terms, factor in (value.args, value.args[::-1]):
            if tile.local(factor.axes) == (tile.lane,) and tile.lane in terms.axes:
                return terms, factor
        return m.mul(*value.args), one

    def writes(self) -> Iterator[Write]:
        """What a step must do before `finish`."""
        tile, thread = self.tile, self.k.thread()
        assert tile.lane
        for each in self.sums.values():
            start = thread * self.pitch + each.columns.start
            yield Write(each.terms, _Terms(tile, self.table, each.terms.axes, start=start))
            place = _Terms(tile, self.factors, (tile.lane,), start=thread + each.number * WARP)
            yield Write(m.spread(each.factor, each.factor.axes or (tile.lane,)), place)

    def finish(self, stores: list[tuple[Value, Global]]) -> None:
        """Adds up the columns, 32 at a time, and stores each sum in its place."""
        k = self.k
        k.fence()
        for first in range(0, self.width, WARP):
            here = [(self.sums[value], place) for value, place in stores]
            here = [pair for pair in here if _overlap(pair[0].columns, first)]
            patch = self._patch(first)
            for top in range(0, PATCH, k.lanes):
                rows = range(top, min(top + k.lanes, PATCH))
                totals = self._join_patches(self._add_up(patch, rows))
                group = (k.thread() // PATCH * PATCH + top) // k.lanes
                for j, total in enumerate(totals):
                    self._store(total, patch.column + j, group, here, first)
        k.fence()

    def _patch(self, first: int) -> _Patch:
        """The thread's patch among the 32 columns from `first`."""
        k, thread = self.k, self.k.thread()
        with k.inside(k.prologue):
            top, column = thread // PATCH * PATCH, thread % PATCH * QUAD + first
            number = sum(k.where(k.ge(column, s.columns.stop), 1, 0) for s in self.sums.values())
            starts = [
                top * self.pitch + k.min(column, self.width - QUAD),
                top + k.min(number, len(self.sums) - 1) * WARP,
            ]
            for level, distance in enumerate(self._distances(), 1):
                column += thread // distance % 2 * (QUAD >> level)
            terms, factors = (k.pinned(start // QUAD) for start in starts)
            return _Patch(terms * QUAD, factors * QUAD, k.pinned(column))

    def _distances(self) -> list[int]:
        """How far away the threads of the same group are whose patches have the same columns."""
        return [distance for distance in (PATCH, 2 * PATCH) if distance < self.k.lanes]

    def _add_up(self, patch: _Patch, rows: range) -> list[Reg]:
        k, totals = self.k, [self.k.cast(-0.0, "real")] * QUAD
        factors = [self.factors[patch.factors + row] for row in rows]
        for row, factor in zip(rows, factors, strict=True):
            terms = [self.table[patch.terms + (row * self.pitch + j)] for j in range(QUAD)]
            totals = [k.fma(term, factor, total) for term, total in zip(terms, totals, strict=True)]
        return totals

    def _join_patches(self, totals: list[Reg]) -> list[Reg]:
        """Two threads each take half of their columns, and hand the other half over."""
        k = self.k
        for distance in self._distances():
            half, upper = len(totals) // 2, k.ge(k.thread() % (2 * distance), distance)
            pairs = zip(totals[:half], totals[half:], strict=True)
            totals = [
                k.where(upper, b, a) + k.exchange(k.where(upper, a, b), distance) for a, b in pairs
            ]
        return totals

    def _store(
        self, total: Reg, column: Reg, group: Reg, here: list[tuple[_Sum, Global]], first: int
    ) -> None:
        """Threads finish different sums. Those of one dtype share a store instruction, for which
        each thread picks the address by its column."""
        k, tile = self.k, self.tile
        together: list[tuple[str, dict[_Sum, Reg]]] = []
        for each, place in here:
            axes = tile.local(each.terms.axes)[:-1]
            at = tile.point(axes, column - each.columns.start)
            if tile.spread and tile.spread in axes:
                at[tile.spread] += group * tile.extent(tile.spread)
            index, dtype, *_ = replace(place, tile=self.whole).access(at)
            found = next((a for d, a in together if d == dtype and each not in a), None)
            if found is None:
                together.append((dtype, found := {}))
            found[each] = place.address + index * BYTES[dtype]
        for dtype, addresses in together:
            taken = {c for each in addresses for c in each.columns}
            gaps = not taken.issuperset(range(first, first + WARP))
            address, wanted = next(iter(addresses.values())), k.integer(int(not gaps))
            for each in sorted(addresses, key=lambda each: each.columns.start):
                reached = k.ge(column, each.columns.start)
                address = k.where(reached, addresses[each], address)
                if gaps:
                    inside = k.where(k.lt(column, each.columns.stop), 1, 0)
                    wanted = k.where(reached, inside, wanted)
            with k.when(*[wanted] * gaps):
                k.store(total, address, 0, dtype)


def _overlap(columns: range, first: int) -> bool:
    return columns.start < first + WARP and columns.stop > first
