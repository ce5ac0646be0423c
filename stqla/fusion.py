"""Merges the nodes of an acyclic graph into groups that can still run one after another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from stqla.graphs import postorder

T = TypeVar("T", bound=Hashable)
S = TypeVar("S")
# Each group is offered to this many earlier ones of its kind. All pairs would take quadratic time.
NEIGHBOURS = 8


class Bits(dict[T, int]):
    """Turns sets into integers, whose unions and intersections are quick however large they are."""

    def of(self, items: Iterable[T]) -> int:
        return sum({1 << self.setdefault(item, len(self)) for item in items})


def fuse(
    needs: Mapping[T, Sequence[T]],
    pairs: Iterable[tuple[T, T]],
    traits: Mapping[T, S],
    join: Callable[[S, S], S | None],
    kind: Callable[[S], Hashable],
) -> list[tuple[list[T], S]]:
    """The groups with their traits, each after those that it needs.

    Each node starts as a group of its own. Two groups merge if `join` of their traits is not None,
    and no third group has to run between them. The given `pairs` are tried first, in order, and
    then other groups whose traits are of one `kind`.
    """
    nodes = postorder(needs, needs.__getitem__)
    index = {node: position for position, node in enumerate(nodes)}
    groups = _Groups(
        [{index[n] for n in needs[node]} for node in nodes], [traits[n] for n in nodes]
    )
    for a, b in pairs:
        groups.merge(index[a], index[b], join)
    earlier: dict[Hashable, list[int]] = defaultdict(list)
    for group in groups.in_order():
        alike = earlier[kind(groups.traits[group])]
        if not any(groups.merge(other, group, join) for other in alike[-NEIGHBOURS:]):
            alike.append(group)
    return [
        ([nodes[n] for n in sorted(groups.members[g])], groups.traits[g]) for g in groups.in_order()
    ]


class _Groups(Generic[S]):
    """Keeps the groups in an order that can run, so that a search stays between two of them.

    This is Pearce and Kelly's dynamic topological sort. A group goes by the number of one of its
    nodes, which is their `leader`.
    """

    def __init__(self, needs: list[set[int]], traits: list[S]) -> None:
        self.needs, self.traits = needs, traits
        self.users: list[set[int]] = [set() for _ in needs]
        for node, needed in enumerate(needs):
            for other in needed:
                self.users[other].add(node)
        self.leader, self.position = list(range(len(needs))), list(range(len(needs)))
        self.members = {node: [node] for node in self.leader}

    def in_order(self) -> list[int]:
        return sorted(self.members, key=self.position.__getitem__)

    def merge(self, a: int, b: int, join: Callable[[S, S], S | None]) -> bool:
        a, b, position = self.leader[a], self.leader[b], self.position
        if a == b or (traits := join(self.traits[a], self.traits[b])) is None:
            return False
        early, late = (a, b) if position[a] < position[b] else (b, a)
        if (before := self._between(late, early, self.needs)) is None:
            return False
        # What the later group needs moves ahead of both, and what uses the earlier one behind.
        after = (self._between(early, late, self.users) or []) if before else []
        free = sorted(position[group] for group in (*before, early, late, *after))
        del free[len(before) + 1]
        kept, gone = (a, b) if len(self.members[a]) >= len(self.members[b]) else (b, a)
        for group, place in zip((*before, kept, *after), free, strict=True):
            position[group] = place

        for edges, opposite in ((self.needs, self.users), (self.users, self.needs)):
            for other in edges[gone]:
                opposite[other].discard(gone)
                if other != kept:
                    opposite[other].add(kept)
                    edges[kept].add(other)
        for node in self.members[gone]:
            self.leader[node] = kept
        self.members[kept] += self.members.pop(gone)
        self.traits[kept] = traits
        return True

    def _between(self, start: int, end: int, edges: list[set[int]]) -> list[int] | None:
        """The groups that lie between `start` and `end`, and that the edges lead to from `start`.

        It gives None if one of them leads on to `end`, since that one must run between the two.
        """
        position = self.position
        low, high = sorted((position[start], position[end]))
        found, pending = set(), [start]
        while pending:
            for group in edges[pending.pop()]:
                if low < position[group] < high and group not in found:
                    if end in edges[group]:
                        return None
                    found.add(group)
                    pending.append(group)
        return sorted(found, key=position.__getitem__)
