"""Tests an affine step on a random sample of its Jacobian, in a prime field at small sizes.

Each coefficient is a free variable, and each term of a sum has a weight of its own, so nothing
cancels. They are drawn at random, from a fixed seed, which misses a term with a chance near 2⁻⁶¹.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import permutations, product
from math import prod
from random import Random
from typing import NamedTuple

from stqla.analysis.packing.blocks import is_identity
from stqla.analysis.reshapes import Digit, Digits
from stqla.graphs import postorder, representatives
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell

PRIME = 2**61 - 1
MOST_WORK = 400_000  # multiplications, for one loop
_PRODUCTS = ("mul", "outer", "dot")
# The operations that are computed in a coefficient. The result of any other is a free variable.
_POLYNOMIAL = {*_PRODUCTS, "add", "sub", "neg", "div", "sum", "mean", "where"}
_POLYNOMIAL |= {"equation", "spread", "reshape", "at"}

Coordinate = tuple[str, tuple[int, ...]]
"""A state, and an index along each of its digits."""

Form = dict[Coordinate | None, int]
"""An entry's derivative in each coordinate of the states. A coefficient has its value at None."""

Key = Collection[tuple[str, Digit]]


class TooMuchWork(Exception):
    """The loop is too large to try at these sizes."""


class Table(NamedTuple):
    """A sampled value."""

    digits: tuple[Digit, ...]
    entries: dict[tuple[int, ...], Form]  # those that are not 0

    def renamed(self, names: dict[Digit, Digit]) -> "Table":
        return Table(tuple(names.get(digit, digit) for digit in self.digits), self.entries)


class SampledStep:
    def __init__(self, cell: TypedCell, loop: Collection[Typed], digits: Digits) -> None:
        self.cell, self.loop, self.digits = cell, loop, digits
        self.order = postorder(sorted(loop, key=cell.position.__getitem__), self._needs)
        delays = (n for n in self.order if n.op == "delay" and n in loop)
        self.states = {n.name: digits.of(cell.values[n.name].axes) for n in delays}
        self.random, self.work = Random(0), 0
        self.lengths: dict[object, int] = {}  # of the digits that are longer than 2

    def key(self) -> set[tuple[str, Digit]]:
        """The digits in which two coordinates of a state can differ, and still be connected."""
        rows = self._jacobian(None)
        edges = [(new, old) for new, form in rows.items() for old in form if old]
        connected = representatives((end for edge in edges for end in edge), edges)
        first: dict[tuple[Coordinate, str], tuple[int, ...]] = {}
        found: set[tuple[str, Digit]] = set()
        for (state, index), group in connected.items():
            other = first.setdefault((group, state), index)
            differing = zip(self.states[state], index, other, strict=True)
            found.update((state, digit) for digit, a, b in differing if a != b)
        return found

    def has_low_rank(self, key: Key) -> bool:
        """Whether the rank stops growing as the key does, before it passes what the sums allow."""
        own = {digit for digits in self.states.values() for digit in digits}
        most = len(key) * sum(
            2 ** len(set(self.digits.of(n.axes)) - own)
            for n in self.order
            if n.op in ("sum", "mean", "dot", "matmul", "solve", "outer", "add", "sub", "spread")
        )
        length, ranks = 2, [-1]
        while ranks[-1] <= most:
            ranks.append(self._rank_at(key, length))
            if ranks[-1] == ranks[-2]:
                return True
            length *= 2
        return False

    def _rank_at(self, key: Key, length: int) -> int:
        """In one column, the rank from odd coordinates of the key to even ones, which no diagonal
        has. The states' digits are paired in whichever way gives the least."""
        self.lengths = {self.digits.length(digit): length for _, digit in key}
        rows = self._jacobian(key)
        blocks: dict[tuple[str, str], dict[Coordinate, Form]] = defaultdict(dict)  # by two states
        for new, form in rows.items():
            for old, entry in form.items():
                blocks[new[0], old[0] if old else ""].setdefault(new, {})[old] = entry
        places = [
            [at for at, digit in enumerate(digits) if (state, digit) in key]
            for state, digits in self.states.items()
        ]

        def rank(pairing: tuple[tuple[int, ...], ...]) -> int:
            paired = dict(zip(self.states, pairing, strict=True))
            parts = (_off_diagonal(b, paired[new], paired[old]) for (new, old), b in blocks.items())
            return sum(self._rank(part) for each in parts for part in each)

        return min(map(rank, product(*map(permutations, places))))

    def _rank(self, rows: list[Form]) -> int:
        """By Gaussian elimination."""
        pivots: dict[Coordinate | None, Form] = {}
        self._spend(1)
        for row in rows:
            for at, pivot in pivots.items():
                if factor := row.get(at):
                    self._spend(len(pivot))
                    row = _added(dict(row), pivot, -factor)
            if at := next((at for at in row if row[at]), None):
                pivots[at] = _added({}, row, pow(row[at], -1, PRIME))
        return len(pivots)

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > MOST_WORK:
            raise TooMuchWork

    def _needs(self, n: Typed) -> list[Typed]:
        """What an entry of a value is computed from, unless it is a free variable or a state."""
        reads = self.cell.reads[n]
        is_computed = n.op in _POLYNOMIAL and not self.digits.cuts_across(n)
        if n not in self.loop and not (is_computed and len(self.digits.of(n.axes)) > 1):
            return []
        if n.op in _PRODUCTS:
            return [*reads]
        taken = {"delay": (), "div": reads[:1], "portion": reads[:1], "where": reads[1:]}
        terms = [each for each in taken.get(n.op, reads) if self._counts(each, n)]
        return terms + [reads[0]] * (n.op == "where" and is_identity(reads[0]))

    def _counts(self, term: Typed, of: Typed) -> bool:
        """What is only added to the loop is no part of its Jacobian."""
        return term in self.loop or of not in self.loop

    def _jacobian(self, key: Key | None) -> dict[Coordinate, Form]:
        tables = self._tables(key)
        return {
            (state, at): form
            for state, own in self.states.items()
            for at, form in self._summed([tables[self.cell.values[state]]], own).entries.items()
        }

    def _tables(self, key: Key | None) -> dict[Typed, Table]:
        """The entries of each value. With a key, they depend on only the states' first column."""
        tables: dict[Typed, Table] = {}
        for n in self.order:
            if n.op == "delay" and n in self.loop:
                own = self.states[n.name]
                spans = [self._span(d) if key is None or (n.name, d) in key else [0] for d in own]
                self._spend(prod(map(len, spans)))
                weight = self._draw()
                tables[n] = Table((*own,), {at: {(n.name, at): weight} for at in product(*spans)})
            else:
                tables[n] = self._evaluated(n, tables)
        return tables

    def _evaluated(self, n: Typed, tables: dict[Typed, Table]) -> Table:
        own, needs = self.digits.of(n.axes), self._needs(n)
        if is_identity(n) and len(own) == 2:
            diagonal = min(map(self._span, own), key=len)
            return Table((*own,), {(at, at): {None: 1} for at in diagonal})
        if not needs:
            return self._free(own)
        args, reads = [tables[each] for each in needs], self.cell.reads[n]
        others = list(dict.fromkeys(d for each in reads for d in self.digits.of(each.axes)))
        if n.op == "reshape":
            return args[0].renamed(self.digits.renamed(n))
        if n.op in _PRODUCTS:  # The second factor is the coefficient.
            args = [self._product(*(args[::-1] if needs[1] in self.loop else args))]
        elif n.op == "div":
            args = [self._product(args[0], self._free(self.digits.of(reads[1].axes)))]
        elif n.op == "where":
            is_diagonal = is_identity(reads[0])
            test = args.pop() if is_diagonal else self._free(self.digits.of(reads[0].axes))
            args = [self._product(arg, test) for arg in args]
            if reads[2] in needs and (reads[2].op, reads[2].detail) != ("number", 0):
                args.append(tables[reads[2]])
        elif n.op in ("cumsum", "cumsum_back"):
            copies = {(axis, place): (axis, ~place) for axis, place in self.digits.of(n.over)}
            args = [self._product(args[0].renamed(copies), self._free([*copies, *copies.values()]))]
        elif n.op in ("gather", "portion"):
            changed = [d for d in own + others if (d in own) != (d in others)]
            args = [self._product(arg, self._free(changed)) for arg in args]
        elif n.op in ("dropout", "locked_dropout", "noise", "solve", "matmul"):
            args = [self._product(arg, self._free(own + others)) for arg in args]
        return self._summed(args, own)

    def _draw(self) -> int:
        return self.random.randrange(1, PRIME)

    def _span(self, digit: Digit) -> range:
        """The indices along a digit. The copy that `cumsum` sums over has the place `~place`."""
        length = self.digits.length((digit[0], max(digit[1], ~digit[1])))
        return range(self.lengths.get(length, 2))

    def _indices(self, digits: Iterable[Digit]) -> list[tuple[int, ...]]:
        self._spend(prod(map(len, spans := [*map(self._span, digits)])))
        return [*product(*spans)]

    def _free(self, digits: Iterable[Digit]) -> Table:
        """A coefficient with a new random number at each entry."""
        own = tuple(dict.fromkeys(digits))
        return Table(own, {at: {None: self._draw()} for at in self._indices(own)})

    def _spread(self, table: Table, more: Iterable[Digit]) -> Table:
        new = [digit for digit in more if digit not in table.digits]
        indices = self._indices(new)
        self._spend(len(indices) * len(table.entries))
        entries = {at + rest: form for at, form in table.entries.items() for rest in indices}
        return Table((*table.digits, *new), entries)

    def _product(self, table: Table, factor: Table) -> Table:
        table, entries = self._spread(table, factor.digits), {}
        places = [*map(table.digits.index, factor.digits)]
        for at, form in table.entries.items():
            if by := factor.entries.get(tuple(at[place] for place in places)):
                self._spend(len(form))
                entries[at] = _added({}, form, by[None])
        return Table(table.digits, entries)

    def _summed(self, terms: list[Table], own: list[Digit]) -> Table:
        """The weighted sum of the terms, also over the digits that are not its own."""
        entries: dict[tuple[int, ...], Form] = defaultdict(dict)
        for term in terms:
            term, weight = self._spread(term, own), self._draw()
            places = [*map(term.digits.index, own)]
            for at, form in term.entries.items():
                self._spend(len(form))
                _added(entries[tuple(at[place] for place in places)], form, weight)
        return Table((*own,), dict(entries))


def _added(total: Form, form: Form, weight: int) -> Form:
    """Adds weight * form to the total, in place."""
    for at, entry in form.items():
        total[at] = (total.get(at, 0) + weight * entry) % PRIME
    return total


def _off_diagonal(
    block: dict[Coordinate, Form], ours: tuple[int, ...], theirs: tuple[int, ...]
) -> Iterator[list[Form]]:
    """The parts of a block that hold no diagonal, given the places of the key on either side."""
    if len(ours) != len(theirs):
        yield [*block.values()]
        return
    for row, column in zip(ours, theirs, strict=True):
        even = (form for (_, index), form in block.items() if index[row] % 2 == 0)
        yield [{at: e for at, e in form.items() if at and at[1][column] % 2} for form in even]
