"""Tells a loop's transition: diagonal, low-rank, linear or nonlinear.

An affine step is a sum of terms, each a product of coefficients and one delayed state. All that
matters of a term is its wiring: which indices are equal, and which meet in one coefficient. That
is the same however products are grouped or distributed.

The *key* is the digits of the states along which some term mixes coordinates. A term is diagonal
if it ties every digit to its own, and of low rank if nothing leads from the key to the key.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from stqla.analysis.classify import Feedback, is_linear, mixes
from stqla.analysis.digits import Digit, Digits, is_identity
from stqla.analysis.memory import is_zero
from stqla.analysis.proofs import Transition
from stqla.graphs import leaders, postorder
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell

_PRODUCTS = ("mul", "outer", "dot", "div")
_COPIES = ("equation", "spread", "neg", "sum", "mean", "reshape", "at")
_SPELLED_OUT = ("add", "sub", "where", *_PRODUCTS, *_COPIES)  # in a coefficient
_PAST, _INNER = "<", ">"  # before an axis: a digit of the delayed state, and one that is summed

Pairs = frozenset[frozenset[Digit]]
StateDigit = tuple[str, Digit]


class Strand(NamedTuple):
    """The wiring of a term."""

    state: str = ""  # none in a coefficient
    ties: Pairs = frozenset()  # digits that are equal
    links: Pairs = frozenset()  # digits as long as a key's, on which one coefficient depends


Strands = dict[Strand, Typed | None]
"""The terms of a value, each with the operation that first mixed or moved its coordinates."""


def transition(cell: TypedCell, loop: Feedback[Typed]) -> Transition:
    delay = next(node for node in loop.nodes if node.op == "delay")
    moving = set(loop.nodes)
    for node in loop.nodes:
        if not is_linear(node, [read in moving for read in cell.reads[node]]):
            return Transition(delay, "nonlinear", blamed=node)
    if loop.kind != "dense":
        return Transition(delay, "diagonal")
    digits = Digits(cell, loop.nodes)
    for node in loop.nodes:
        if _is_any_map(cell, node) or (node.op == "reshape" and digits.renamed(node) is None):
            return Transition(delay, "linear", blamed=node)

    key, twisted = _Follower(cell, loop.nodes, digits, ()).key()
    follower = _Follower(cell, loop.nodes, digits, {digits.length(digit) for _, digit in key})
    blamed = [
        node
        for name, strand, node in follower.terms()
        if node and (twisted or follower.is_full(name, strand, key))
    ]
    if blamed:
        last = max(blamed, key=lambda node: (mixes(node), cell.position[node]))
        return Transition(delay, "linear", blamed=last)
    return Transition(delay, "low-rank" if key else "diagonal", frozenset(key))


def _is_any_map(cell: TypedCell, node: Typed) -> bool:
    if node.op == "matmul":
        return bool(cell.params[node.name].source and cell.params[node.name].axes)
    return node.op == "recut"


class _Follower:
    """Follows the terms of a loop. Only digits of the `long` lengths are too many to sum over."""

    def __init__(
        self, cell: TypedCell, loop: list[Typed], digits: Digits, long: Collection
    ) -> None:
        self.cell, self.digits, self.long, self.moving = cell, digits, long, set(loop)
        self.states = list(dict.fromkeys(node.name for node in loop if node.op == "delay"))
        self.strands: dict[Typed, Strands] = {}
        for node in postorder(loop, self._operands):
            self.strands[node] = self._strands(node)

    def _operands(self, node: Typed) -> tuple[Typed, ...]:
        reads = self.cell.reads[node]
        if node in self.moving:
            return () if node.op == "delay" else reads
        opaque = node.op == "reshape" and self.digits.renamed(node) is None
        wide = len(self.digits.of(node.axes)) > 1
        return reads if wide and node.op in _SPELLED_OUT and not opaque else ()

    def _strands(self, node: Typed) -> Strands:
        op, args, own = node.op, self._operands(node), self.digits.of(node.axes)
        if not args:
            if node in self.moving:
                return {Strand(node.name, _pairs((_marked(_PAST, d), d) for d in own)): None}
            if is_identity(node) and len(own) == 2:
                return {Strand(ties=_pairs([own])): None}
            return self._free(own)
        before = list(dict.fromkeys(d for arg in args for d in self.digits.of(arg.axes)))
        gone = [digit for digit in before if digit not in own]
        if op == "reshape":
            names = self.digits.renamed(node) or {}
            return {_renamed(s, names): by or node for s, by in self.strands[args[0]].items()}
        if op == "div":
            found = _times(self.strands[args[0]], self._free(self.digits.of(args[1].axes)))
        elif op in _PRODUCTS:
            found = _times(*map(self.strands.__getitem__, args))
        else:
            terms = args[1:] if op == "where" else args[:1] if op == "portion" else args
            if node in self.moving:
                terms = tuple(filter(self.moving.__contains__, terms))
            found = {s: by for term in terms for s, by in self.strands[term].items()}
            if op in ("cumsum", "cumsum_back"):
                names = {digit: _marked(_INNER, digit) for digit in self.digits.of(node.over)}
                found = {_renamed(strand, names): by for strand, by in found.items()}
                gone = [*names.values()]
            found = _times(found, self._coefficient(node, before, gone))
            if op == "where" and args[2] in terms and not is_zero(args[2]):
                found |= self.strands[args[2]]
        for digit in gone:
            found = {self._summed(strand, digit): by for strand, by in found.items()}
        return {s: by if not gone or (by and mixes(by)) else node for s, by in found.items()}

    def _coefficient(self, node: Typed, before: list[Digit], gone: list[Digit]) -> Strands:
        """What an operation other than a product multiplies its operands by."""
        own = self.digits.of(node.axes)
        if node.op == "where":
            test = node.operands[0]
            return (
                self.strands[test] if is_identity(test) else self._free(self.digits.of(test.axes))
            )
        if node.op in ("dropout", "locked_dropout", "noise", "solve", "matmul"):
            return self._free([*own, *gone])
        if node.op in ("cumsum", "cumsum_back"):
            return self._free([*self.digits.of(node.over), *gone])
        if node.op in ("gather", "portion"):
            return self._free([*(digit for digit in own if digit not in before), *gone])
        return {Strand(): None}

    def _is_long(self, digit: Digit) -> bool:
        return self.digits.length((digit[0].lstrip(_PAST + _INNER), digit[1])) in self.long

    def _free(self, digits: Iterable[Digit]) -> Strands:
        """A coefficient that may be anything along these digits."""
        return {Strand(links=_pairs(combinations(filter(self._is_long, digits), 2))): None}

    def _summed(self, strand: Strand, digit: Digit) -> Strand:
        if equal := sorted(_partners(strand.ties, digit)):
            return _renamed(strand, {digit: equal[0]})
        joined = _pairs(combinations(_partners(strand.links, digit), 2))
        return strand._replace(links=joined | {pair for pair in strand.links if digit not in pair})

    def terms(self) -> Iterator[tuple[str, Strand, Typed | None]]:
        for name in self.states:
            for strand, blamed in self.strands[self.cell.values[name]].items():
                yield name, strand, blamed

    def _digits(self, state: str) -> list[StateDigit]:
        return [(state, digit) for digit in self.digits.of(self.cell.values[state].axes)]

    def _across(self, name: str, strand: Strand, pairs: Pairs) -> list[tuple[StateDigit, ...]]:
        """The pairs that join a digit of the delayed state to one of the new."""
        ends = product(self._digits(strand.state), self._digits(name))
        return [(a, b) for a, b in ends if frozenset((_marked(_PAST, a[1]), b[1])) in pairs]

    def _loose(self, name: str, strand: Strand) -> set[StateDigit]:
        tied = self._across(name, strand, strand.ties)
        loose = set(self._digits(strand.state)) - {old for old, _ in tied}
        return loose | set(self._digits(name)) - {new for _, new in tied}

    def key(self) -> tuple[set[StateDigit], bool]:
        """The key, and whether some ties bring a digit back as another."""
        every = [digit for state in self.states for digit in self._digits(state)]
        number = {digit: place for place, digit in enumerate(every)}
        terms = [(name, strand) for name, strand, _ in self.terms()]
        tied = [pair for name, s in terms for pair in self._across(name, s, s.ties)]
        leader = dict(zip(every, leaders(len(every), ((number[a], number[b]) for a, b in tied)),
                          strict=True))  # fmt: skip
        loose = {leader[digit] for term in terms for digit in self._loose(*term)}
        twisted = len({(digit[0], leader[digit]) for digit in every}) < len(every)
        return {digit for digit in every if leader[digit] in loose}, twisted

    def is_full(self, name: str, strand: Strand, key: set[StateDigit]) -> bool:
        """Whether a term is not diagonal, and its rank grows with the key."""
        joined = self._across(name, strand, strand.ties | strand.links)
        return bool(self._loose(name, strand)) and any(a in key and b in key for a, b in joined)


def _marked(mark: str, digit: Digit) -> Digit:
    return mark + digit[0], digit[1]


def _pairs(pairs: Iterable[Iterable[Digit]]) -> Pairs:
    return frozenset(pair for pair in map(frozenset, pairs) if len(pair) == 2)


def _partners(pairs: Pairs, digit: Digit) -> list[Digit]:
    return [other for pair in pairs if digit in pair for other in pair - {digit}]


def _renamed(strand: Strand, names: dict[Digit, Digit]) -> Strand:
    ties, links = (_pairs((names.get(d, d) for d in pair) for pair in ps) for ps in strand[1:])
    return Strand(strand.state, ties, links)


def _times(left: Strands, right: Strands) -> Strands:
    return {
        Strand(a.state or b.state, a.ties | b.ties, a.links | b.links): (
            left[a] if a.state else right[b]
        )
        for a, b in product(left, right)
    }
