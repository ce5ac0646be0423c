"""Tells a loop's transition: diagonal, low-rank, linear or nonlinear.

An affine step is a sum of terms, each a product of coefficients and one delayed state. All that
matters of a term is its wiring: which indices are equal, and which meet in one coefficient. That
is the same however products are grouped or distributed. With i' an index of the delayed state:

    g[i] * S[i]                i' equals i                          diagonal
    k[i] * Σ q[i'] * S[i']     nothing joins i' to i                of rank one
    Σ A[i, i'] * S[i']         i' and i meet in one coefficient     of full rank

Indices are the digits of `reshapes.py`. The *key* is those along which some term mixes coordinates.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from stqla.analysis.classify import Feedback, is_linear, mixes
from stqla.analysis.memory import is_zero
from stqla.analysis.packing.blocks import is_identity
from stqla.analysis.proofs import Transition
from stqla.analysis.reshapes import Digit, Digits
from stqla.graphs import postorder, representatives
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell

_PRODUCTS = ("mul", "outer", "dot", "div")
_COPIES = ("equation", "spread", "neg", "sum", "mean", "reshape", "at")
_CUMSUMS = ("cumsum", "cumsum_back")
_SPELLED_OUT = ("add", "sub", "where", *_PRODUCTS, *_COPIES)  # in a coefficient
_PAST, _INNER = "<", ">"  # before an axis: a digit of the delayed state, and one that is summed

Pairs = frozenset[frozenset[Digit]]
StateDigit = tuple[str, Digit]


class TermWiring(NamedTuple):
    state: str = ""  # none in a coefficient
    ties: Pairs = frozenset()  # digits that are equal
    links: Pairs = frozenset()  # digits as long as a key's, on which one coefficient depends


Terms = dict[TermWiring, Typed | None]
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
        if _is_any_map(cell, node) or digits.cuts_across(node):
            return Transition(delay, "linear", blamed=node)

    # The first pass finds the key. The second follows the links between digits as long as that.
    key, permutes = _Tracer(cell, loop.nodes, digits, ()).key()
    tracer = _Tracer(cell, loop.nodes, digits, {digits.length(digit) for _, digit in key})
    blamed = [
        mixer
        for name, wiring, mixer in tracer.steps()
        if mixer and (permutes or tracer.is_full(name, wiring, key))
    ]
    if blamed:
        last = max(blamed, key=lambda node: (mixes(node), cell.position[node]))
        return Transition(delay, "linear", blamed=last)
    return Transition(delay, "low-rank" if key else "diagonal", frozenset(key))


def _is_any_map(cell: TypedCell, node: Typed) -> bool:
    if node.op == "matmul":
        return bool(cell.params[node.name].source and cell.params[node.name].axes)
    return node.op == "recut"


class _Tracer:
    """Finds the terms of each value on a loop. A sum along a digit of a `long` length can give full
    rank, and any other gives only a few more terms."""

    def __init__(
        self, cell: TypedCell, loop: list[Typed], digits: Digits, long: Collection[object]
    ) -> None:
        self.cell, self.digits, self.long, self.moving = cell, digits, long, set(loop)
        self.states = list(dict.fromkeys(node.name for node in loop if node.op == "delay"))
        self.terms: dict[Typed, Terms] = {}
        for node in postorder(loop, self._operands):
            self.terms[node] = self._terms_of(node)

    def _operands(self, node: Typed) -> tuple[Typed, ...]:
        """None for a state, or for a coefficient that is taken as a whole."""
        reads = self.cell.reads[node]
        if node in self.moving:
            return () if node.op == "delay" else reads
        is_matrix = len(self.digits.of(node.axes)) > 1
        spelled_out = node.op in _SPELLED_OUT and not self.digits.cuts_across(node)
        return reads if is_matrix and spelled_out else ()

    def _terms_of(self, node: Typed) -> Terms:
        op, args, own = node.op, self._operands(node), self.digits.of(node.axes)
        if not args:
            if node in self.moving:
                return {TermWiring(node.name, _pairs((_marked(_PAST, d), d) for d in own)): None}
            if is_identity(node) and len(own) == 2:
                return {TermWiring(ties=_pairs([own])): None}
            return self._free(own)
        before = list(dict.fromkeys(d for arg in args for d in self.digits.of(arg.axes)))
        gone = [digit for digit in before if digit not in own]
        if op == "reshape":
            names = self.digits.renamed(node)
            return {_renamed(w, names): by or node for w, by in self.terms[args[0]].items()}
        if op == "div":
            found = _times(self.terms[args[0]], self._free(self.digits.of(args[1].axes)))
        elif op in _PRODUCTS:
            found = _times(*map(self.terms.__getitem__, args))
        else:
            if op in _CUMSUMS:
                gone = [_marked(_INNER, digit) for digit in self.digits.of(node.over)]
            found = self._scaled_operands(node, before, gone)
        for digit in gone:
            found = {self._summed(wiring, digit): by for wiring, by in found.items()}
        # A sum is to blame for all that has not been mixed before it.
        return {w: by if not gone or (by and mixes(by)) else node for w, by in found.items()}

    def _scaled_operands(self, node: Typed, before: list[Digit], gone: list[Digit]) -> Terms:
        """The terms of an operation other than a product, before it sums along `gone`."""
        op, args = node.op, self._operands(node)
        added = args[1:] if op == "where" else args[:1] if op == "portion" else args
        if node in self.moving:  # An offset is no part of the transition.
            added = tuple(filter(self.moving.__contains__, added))
        found = {wiring: by for arg in added for wiring, by in self.terms[arg].items()}
        if op in _CUMSUMS:
            names = dict(zip(self.digits.of(node.over), gone, strict=True))
            found = {_renamed(wiring, names): by for wiring, by in found.items()}
        found = _times(found, self._coefficient(node, before, gone))
        if op == "where" and args[2] in added and not is_zero(args[2]):
            found |= self.terms[args[2]]  # Where the test fails, this branch is taken as it is.
        return found

    def _coefficient(self, node: Typed, before: list[Digit], gone: list[Digit]) -> Terms:
        """What such an operation multiplies its operands by."""
        own = self.digits.of(node.axes)
        if node.op == "where":
            if is_identity(test := node.operands[0]):
                return self.terms[test]
            return self._free(self.digits.of(test.axes))
        if node.op in ("dropout", "locked_dropout", "noise", "solve", "matmul"):
            return self._free([*own, *gone])
        if node.op in _CUMSUMS:
            return self._free([*self.digits.of(node.over), *gone])
        if node.op in ("gather", "portion"):
            return self._free([*(digit for digit in own if digit not in before), *gone])
        return {TermWiring(): None}

    def _is_long(self, digit: Digit) -> bool:
        return self.digits.length((digit[0].lstrip(_PAST + _INNER), digit[1])) in self.long

    def _free(self, digits: Iterable[Digit]) -> Terms:
        """A coefficient that may be anything along these digits."""
        return {TermWiring(links=_pairs(combinations(filter(self._is_long, digits), 2))): None}

    def _summed(self, wiring: TermWiring, digit: Digit) -> TermWiring:
        """A sum picks out a digit that this one equals, or else joins all that it is linked to."""
        if equal := sorted(_partners(wiring.ties, digit)):
            return _renamed(wiring, {digit: equal[0]})
        joined = _pairs(combinations(_partners(wiring.links, digit), 2))
        return wiring._replace(links=joined | {pair for pair in wiring.links if digit not in pair})

    def steps(self) -> Iterator[tuple[str, TermWiring, Typed | None]]:
        """Each state with each term of its next value, and what first mixed that."""
        for name in self.states:
            for wiring, blamed in self.terms[self.cell.values[name]].items():
                yield name, wiring, blamed

    def _digits(self, state: str) -> list[StateDigit]:
        return [(state, digit) for digit in self.digits.of(self.cell.values[state].axes)]

    def _across(
        self, name: str, wiring: TermWiring, pairs: Pairs
    ) -> list[tuple[StateDigit, StateDigit]]:
        """The pairs that join a digit of the delayed state to one of the new."""
        ends = product(self._digits(wiring.state), self._digits(name))
        return [(a, b) for a, b in ends if frozenset((_marked(_PAST, a[1]), b[1])) in pairs]

    def _loose(self, name: str, wiring: TermWiring) -> set[StateDigit]:
        """The digits, of the delayed state or the new, that equal none of the other's."""
        tied = self._across(name, wiring, wiring.ties)
        loose = set(self._digits(wiring.state)) - {old for old, _ in tied}
        return loose | set(self._digits(name)) - {new for _, new in tied}

    def key(self) -> tuple[set[StateDigit], bool]:
        """The key, and whether some ties bring a digit back as another."""
        every = [digit for state in self.states for digit in self._digits(state)]
        terms = [(name, wiring) for name, wiring, _ in self.steps()]
        tied = [pair for name, w in terms for pair in self._across(name, w, w.ties)]
        leader = representatives(every, tied)
        loose = {leader[digit] for term in terms for digit in self._loose(*term)}
        permutes = len({(digit[0], leader[digit]) for digit in every}) < len(every)
        return {digit for digit in every if leader[digit] in loose}, permutes

    def is_full(self, name: str, wiring: TermWiring, key: set[StateDigit]) -> bool:
        """Whether a term is not diagonal, and its rank grows with the key."""
        joined = self._across(name, wiring, wiring.ties | wiring.links)
        return bool(self._loose(name, wiring)) and any(a in key and b in key for a, b in joined)


def _marked(mark: str, digit: Digit) -> Digit:
    return mark + digit[0], digit[1]


def _pairs(pairs: Iterable[Iterable[Digit]]) -> Pairs:
    return frozenset(pair for pair in map(frozenset, pairs) if len(pair) == 2)


def _partners(pairs: Pairs, digit: Digit) -> list[Digit]:
    return [other for pair in pairs if digit in pair for other in pair - {digit}]


def _renamed(wiring: TermWiring, names: dict[Digit, Digit]) -> TermWiring:
    ties, links = (_pairs((names.get(d, d) for d in pair) for pair in ps) for ps in wiring[1:])
    return TermWiring(wiring.state, ties, links)


def _times(left: Terms, right: Terms) -> Terms:
    """Each pair of terms. At most one of the two has a state, and its mixer is kept."""
    return {
        TermWiring(a.state or b.state, a.ties | b.ties, a.links | b.links): (
            left[a] if a.state else right[b]
        )
        for a, b in product(left, right)
    }
