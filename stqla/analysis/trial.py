"""The checker's test of an affine step: its Jacobian, in a prime field at small sizes.

Each coefficient is a free variable, and each term of a sum has a weight of its own, so nothing
cancels. They are drawn at random, from a fixed seed, which misses a term with a chance near 2⁻⁶¹.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import permutations, product
from math import prod
from random import Random
from typing import NamedTuple

from stqla.analysis.digits import Digit, Digits, is_identity
from stqla.graphs import leaders, postorder
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell

PRIME = 2**61 - 1
MOST_WORK = 400_000  # multiplications, for one loop
_POLYNOMIAL = "add sub neg mul div outer dot sum mean where equation spread reshape at".split()  # noqa: SIM905

Coordinate = tuple[str, tuple[int, ...]]
Form = dict[Coordinate | None, int]
"""An entry's derivative in each coordinate of the states. A coefficient has its value at None."""

Key = Collection[tuple[str, Digit]]


class TooMuchWork(Exception):
    """The loop is too large to try at these sizes."""


class Table(NamedTuple):
    digits: tuple[Digit, ...]
    entries: dict[tuple[int, ...], Form]  # those that are not 0


class FieldTrial:
    def __init__(self, cell: TypedCell, loop: Collection[Typed], digits: Digits) -> None:
        self.cell, self.loop, self.digits = cell, loop, digits
        self.order = postorder(sorted(loop, key=cell.position.__getitem__), self._needs)
        self.states = {
            n.name: digits.of(cell.values[n.name].axes) for n in self.order
            if n.op == "delay" and n in loop
        }  # fmt: skip
        self.random, self.work = Random(0), 0
        self.lengths: dict[object, int] = {}  # of the digits that are longer than 2

    def key(self) -> set[tuple[str, Digit]]:
        """The digits in which two coordinates of a state can differ, and still be connected."""
        rows = self._jacobian(None)
        edges = [(new, old) for new, form in rows.items() for old in form if old]
        number = {each: at for at, each in enumerate({end: 0 for edge in edges for end in edge})}
        leader = leaders(len(number), ((number[a], number[b]) for a, b in edges))
        first: dict[tuple[int, str], tuple[int, ...]] = {}
        found: set[tuple[str, Digit]] = set()
        for (state, index), at in number.items():
            other = first.setdefault((leader[at], state), index)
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
        places = {
            s: [at for at, d in enumerate(ds) if (s, d) in key] for s, ds in self.states.items()
        }
        blocks: dict[tuple[str, str], dict[Coordinate, Form]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for new, form in rows.items():
            for old, entry in form.items():
                blocks[new[0], old[0] if old else ""][new][old] = entry
        pairings = product(*map(permutations, places.values()))
        return min(
            sum(sum(map(self._rank, _parts(block, paired[new], paired[old])))
                for (new, old), block in blocks.items())
            for paired in (dict(zip(places, each, strict=True)) for each in pairings)
        )  # fmt: skip

    def _rank(self, rows: list[Form]) -> int:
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
        if n not in self.loop:
            cuts_across = n.op == "reshape" and self.digits.renamed(n) is None
            if n.op not in _POLYNOMIAL or cuts_across or len(self.digits.of(n.axes)) < 2:
                return []
        if n.op in ("mul", "outer", "dot"):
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
            names = self.digits.renamed(n) or {}
            return args[0]._replace(digits=tuple(names.get(d, d) for d in args[0].digits))
        if n.op in ("mul", "outer", "dot"):
            args = [self._product(*(args[::-1] if needs[1] in self.loop else args))]
        elif n.op == "div":
            args = [self._product(args[0], self._free(self.digits.of(reads[1].axes)))]
        elif n.op == "where":
            test = (
                args.pop() if is_identity(reads[0]) else self._free(self.digits.of(reads[0].axes))
            )
            args = [self._product(arg, test) for arg in args]
            if reads[2] in needs and (reads[2].op, reads[2].detail) != ("number", 0):
                args.append(tables[reads[2]])
        elif n.op in ("cumsum", "cumsum_back"):
            along = self.digits.of(n.over)
            old = args[0]._replace(
                digits=tuple((d[0], ~d[1]) if d in along else d for d in args[0].digits)
            )
            args = [self._product(old, self._free([*along, *((a, ~place) for a, place in along)]))]
        elif n.op in ("gather", "portion"):
            changed = [d for d in own + others if (d in own) != (d in others)]
            args = [self._product(arg, self._free(changed)) for arg in args]
        elif n.op in ("dropout", "locked_dropout", "noise", "solve", "matmul"):
            args = [self._product(arg, self._free(own + others)) for arg in args]
        return self._summed(args, own)

    def _draw(self) -> int:
        return self.random.randrange(1, PRIME)

    def _span(self, digit: Digit) -> range:
        """A negative place is that of a digit's copy."""
        length = self.digits.length((digit[0], max(digit[1], ~digit[1])))
        return range(self.lengths.get(length, 2))

    def _indices(self, digits: Iterable[Digit]) -> list[tuple[int, ...]]:
        self._spend(prod(map(len, spans := [*map(self._span, digits)])))
        return [*product(*spans)]

    def _free(self, digits: Iterable[Digit]) -> Table:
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
    for at, entry in form.items():
        total[at] = (total.get(at, 0) + weight * entry) % PRIME
    return total


def _parts(
    block: dict[Coordinate, Form], ours: tuple[int, ...], theirs: tuple[int, ...]
) -> Iterator[list[Form]]:
    """The parts of a block that hold no diagonal, given the places of the key on either side."""
    if len(ours) != len(theirs):
        yield [*block.values()]
        return
    for row, column in zip(ours, theirs, strict=True):
        even = (form for (_, index), form in block.items() if index[row] % 2 == 0)
        yield [{at: e for at, e in form.items() if at and at[1][column] % 2} for form in even]
