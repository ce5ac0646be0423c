"""Tests on a random sample, as `sampled_step.py` does, that chunks can carry a diagonal loop.

Take one head of the state as a matrix, with a row for each key. Its gate must be a column times a
row. What is written to its columns, and what reads them, must lie in a few directions.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from stqla.analysis.checker.sampled_step import PRIME, Coordinate, Form, SampledStep, Table
from stqla.analysis.reshapes import Digits
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

# The lengths of the key and the columns, which are tried until a rank stays below them.
LENGTHS = (4, 16)


class SampledMemory(SampledStep):
    """`moving` is the loop, and the values after it as far as the sums that are its `reads`."""

    def __init__(
        self, cell: TypedCell, moving: Collection[Typed], reads: Collection[Typed], key: Axes
    ) -> None:
        super().__init__(cell, moving, Digits(cell, moving))
        [(self.name, self.own)] = self.states.items()
        self.reads, self.keys = reads, self.digits.of(key)

    def has_columns(self, axis: str) -> bool:
        """Whether the form holds with these columns, whichever side each `where` takes."""
        for side in (0, -1) if any(n.op == "where" for n in self.loop) else (0,):
            self.side = side
            for length in LENGTHS:
                if (directions := self._directions(axis, length)) is None:
                    return False
                if directions < length:
                    break
            else:
                return False
        return True

    def _directions(self, axis: str, length: int) -> int | None:
        """The highest rank of the writes or of a read's queries. None if the form is broken."""
        along = [*self.keys, *self.digits.of((axis,))]
        self.lengths = {self.digits.length(digit): length for digit in along}
        self.heads = [at for at, digit in enumerate(self.own) if digit not in along]
        tables = self._tables(None)
        new = self._summed([tables[self.cell.values[self.name]]], self.own).entries
        if any(old and old[1] != at for at, form in new.items() for old in form):
            return None
        gates = self._columns((at, form.get((self.name, at), 0)) for at, form in new.items())
        writes = self._columns((at, form.get(None, 0)) for at, form in new.items())
        queries = [self._queries(tables[read]) for read in self.reads]
        whole = all(len(query) == length ** len(self.keys) for each in queries for query in each)
        return max(map(self._rank, (writes, *queries))) if whole and self._rank(gates) < 2 else None

    def _queries(self, read: Table) -> list[Form]:
        """What each entry of a read multiplies each column by."""
        weights = (((old[1], x) for old, x in f.items() if old) for f in read.entries.values())
        return [column for each in weights for column in self._columns(each)]

    def _columns(self, entries: Iterable[tuple[tuple[int, ...], int]]) -> list[Form]:
        """The first head's columns, from the entries of something shaped like the state."""
        places = [self.own.index(digit) for digit in self.keys]
        columns: dict[tuple[int, ...], Form] = defaultdict(dict)
        for at, entry in entries:
            if not any(at[place] for place in self.heads):
                row: Coordinate = self.name, tuple(at[place] for place in places)
                columns[tuple(i for p, i in enumerate(at) if p not in places)][row] = entry
        return [*columns.values()]

    def _counts(self, term: Typed, of: Typed) -> bool:
        """Here what is added to the loop matters too."""
        return True

    def _needs(self, n: Typed) -> list[Typed]:
        needs = super()._needs(n)
        return [*self.cell.reads[n]] if needs and n.op == "div" else needs

    def _evaluated(self, n: Typed, tables: dict[Typed, Table]) -> Table:
        reads, own = self.cell.reads[n], self.digits.of(n.axes)
        if n.op == "div" and self._needs(n):  # A divisor may be an outer product too.
            digits, entries = tables[reads[1]]
            inverse: dict = {at: {None: pow(x[None], -1, PRIME)} for at, x in entries.items()}
            return self._summed([self._product(tables[reads[0]], Table(digits, inverse))], own)
        if n.op == "where" and n in self.loop:  # A mixture of two gates has the rank of both.
            test = self._free(self.digits.of(reads[0].axes))
            chosen = [branch for branch in reads[1:] if branch in self.loop][self.side]
            taken = [branch for branch in reads[1:] if branch is chosen or branch not in self.loop]
            return self._summed([self._product(tables[branch], test) for branch in taken], own)
        return super()._evaluated(n, tables)
