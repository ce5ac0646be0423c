"""Which types lie upstream of which, once some gates are chosen.

A *class* is a set of values that have one type whatever the gates are. Matrices and products link
classes, and choosing a product's gate gives its class the type of its other operand's.
"""

from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from stqla.analysis.proofs import Gates
from stqla.graphs import leaders, postorder
from stqla.ir.nodes import Typed

_CLASSES_PER_WORK = 8  # to update this many costs about as much as to follow one link


class ClassLink(NamedTuple):
    """An operation between classes: a matrix with one source, or a product with two."""

    position: int  # of the node in its cell, which orders links and breaks ties in the search
    node: Typed
    target: int
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Subproblem:
    """Classes that no choice of gates can put on a cycle with any other, numbered from 0."""

    size: int
    links: list[ClassLink]  # where possible, each after those that lead to its sources
    products: dict[Typed, ClassLink]
    two_way: list[ClassLink]

    def joined(self, product: Typed, gate: int) -> tuple[int, int]:
        """The two classes that a choice of gate gives one type."""
        link = self.products[product]
        return link.target, link.sources[1 - gate]

    def leaders(self, gates: Gates) -> list[int]:
        """For each class, the first one of its type."""
        return leaders(self.size, (self.joined(*choice) for choice in gates.items()))


class Move(NamedTuple):
    """A step between classes along a link. `backward` leads from a product to its operand."""

    link: ClassLink
    chosen: bool  # whether it rests on the product's gate
    backward: bool = False


class Order:
    """What follows from some gates. A set of classes is held as the bits of an integer, and the
    sets of a type are held at its `leader`."""

    def __init__(self, part: Subproblem, gates: Gates) -> None:
        self.part = part
        self.work = part.size  # done so far, in links followed; the search has a budget of it
        self.leader = leader = part.leaders(gates)
        self.members = [0] * part.size  # the classes that have the type
        self.apart = [0] * part.size  # those across a two-way matrix, whose type must differ
        self.above = [0] * part.size  # those strictly upstream of it
        for c in range(part.size):
            self.members[leader[c]] |= 1 << c
        for _, _, target, (source,) in part.two_way:
            self.apart[leader[target]] |= 1 << source
            self.apart[leader[source]] |= 1 << target
        self._close()

    def _close(self) -> None:
        """Follows the links, putting a product below whatever both of its operands are below."""
        leader, above = self.leader, self.above
        at_or_above = self.members.copy()
        changed = True
        while changed and not self.circular():
            changed = False
            self.work += len(self.part.links)
            for _, _, target, sources in self.part.links:
                c, a, b = leader[target], leader[sources[0]], leader[sources[-1]]
                loose = at_or_above[a] & at_or_above[b]
                strict = loose if len(sources) == 1 else above[a] & above[b]
                if strict & ~above[c] or loose & ~at_or_above[c]:
                    above[c] |= strict
                    at_or_above[c] |= loose
                    changed = True

    def circular(self) -> list[int]:
        """The classes that are downstream of themselves."""
        pairs = zip(self.members, self.above, self.apart, strict=True)
        return [c for c, (members, above, apart) in enumerate(pairs) if members & (above | apart)]

    def allowed(self, product: Typed) -> list[int] | None:
        """The gates that close no cycle, or None if the product has an operand's type already."""
        link = self.part.products[product]
        c, left, right = (self.leader[each] for each in (link.target, *link.sources))
        if c in (left, right):
            return None
        barred, members = self.above[c] | self.apart[c], self.members
        return [
            gate
            for gate, kept in enumerate((right, left))
            if not (barred & members[kept] or self.above[kept] & members[c])
        ]

    def choose(self, product: Typed, gate: int) -> None:
        """Merges the two types that the gate joins. It must be `allowed`."""
        a, b = (self.leader[c] for c in self.part.joined(product, gate))
        both = self.members[a] = self.members[a] | self.members[b]
        self.apart[a] |= self.apart[b]
        self.above[a] |= self.above[b]
        gained = both | self.above[a]
        self.above = [above | gained if above & both else above for above in self.above]
        self.leader = [a if c == b else c for c in self.leader]
        self.work += self.part.size // _CLASSES_PER_WORK


def cycle(part: Subproblem, gates: Gates, root: int) -> list[Move]:
    """The moves that show a class to be downstream of itself. `root` must be circular."""
    leader = part.leaders(gates)
    for link in part.two_way:
        if leader[link.target] == leader[link.sources[0]] == leader[root]:
            moves = _descend(part, gates, link.target, (link.sources[0], False), matrices=False)
            return [Move(link, False), *moves]
    return _descend(part, gates, root, (root, True), matrices=True)


Descendant = tuple[int, bool]
"""A class, and whether it is known to lie strictly below the root rather than at or below it."""


def _descend(
    part: Subproblem, gates: Gates, root: int, goal: Descendant, matrices: bool
) -> list[Move]:
    """The shortest way down that rests on the earliest gates, so that the search jumps far back.

    This is Dijkstra's algorithm, except that a product is reached only once both operands are.
    """
    exits: list[list[Move]] = [[] for _ in range(part.size)]
    for link in part.links if matrices else []:
        for source in set(link.sources):
            exits[source].append(Move(link, False))
    when = {product: time for time, product in enumerate(gates, 1)}
    for product, gate in gates.items():
        link = part.products[product]
        exits[link.sources[1 - gate]].append(Move(link, True))
        exits[link.target].append(Move(link, True, backward=True))

    reached: dict[
        Descendant, tuple[Move | None, tuple[Descendant, ...]]
    ] = {}  # by which move, and from where
    queue: list[tuple[int, int, Descendant, Move | None, tuple[Descendant, ...]]]
    queue = [(0, 0, (root, False), None, ())]
    while goal not in reached:
        latest, length, here, move, premises = heappop(queue)
        if here in reached:
            continue
        reached[here] = move, premises
        for move in exits[here[0]]:
            _, node, target, sources = move.link
            if move.chosen:
                there = sources[1 - gates[node]] if move.backward else target, here[1]
                heappush(queue, (max(latest, when[node]), length + 1, there, move, (here,)))
                continue
            premises = tuple((c, (c, True) in reached) for c in sources)
            if all(premise in reached for premise in premises):
                there = target, len(sources) == 1 or all(strict for _, strict in premises)
                heappush(queue, (latest, length + 1, there, move, premises))
    needed = postorder([goal], lambda each: reached[each][1])
    return [move for each in needed if (move := reached[each][0])]
