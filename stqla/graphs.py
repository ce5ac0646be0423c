"""Graph algorithms. None recurses, because a long cell would overflow Python's stack."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(roots: Iterable[T], edges: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, and all that the edges lead to from them."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for node in edges(pending.pop()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def postorder(roots: Iterable[T], edges: Callable[[T], Iterable[T]]) -> list[T]:
    """All that the roots reach, each after its successors except where those close a cycle."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        path = [] if root in seen else [(root, iter(edges(root)))]
        seen.add(root)
        while path:
            for other in path[-1][1]:
                if other not in seen:
                    seen.add(other)
                    path.append((other, iter(edges(other))))
                    break
            else:
                order.append(path.pop()[0])
    return order


def shortest_path(start: T, end: T, edges: Callable[[T], Iterable[T]]) -> list[T]:
    """The nodes from `start` to `end`, both included. There must be such a path."""
    previous = {start: start}
    queue = [start]
    for node in queue:
        if end in previous:
            break
        for other in edges(node):
            if other not in previous:
                previous[other] = node
                queue.append(other)
    path = [end]
    while path[-1] != start:
        path.append(previous[path[-1]])
    return path[::-1]


def leaders(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each number below `count`, the least one that the pairs connect it with."""
    leader = list(range(count))
    for a, b in pairs:
        while leader[a] != a:
            leader[a] = a = leader[leader[a]]
        while leader[b] != b:
            leader[b] = b = leader[leader[b]]
        leader[max(a, b)] = min(a, b)
    for number in range(count):
        leader[number] = leader[leader[number]]
    return leader


def components(roots: Iterable[T], edges: Callable[[T], Iterable[T]]) -> list[list[T]]:
    """The strongly connected components that the roots reach, each after those that it reaches.

    This is Tarjan's algorithm with its own stack.
    """
    found: list[list[T]] = []
    low: dict[T, float] = {}
    unplaced: list[T] = []
    path: list[tuple[T, int, Iterator[T]]] = []

    def enter(node: T) -> None:
        low[node] = len(unplaced)
        path.append((node, len(unplaced), iter(edges(node))))
        unplaced.append(node)

    for root in roots:
        if root not in low:
            enter(root)
        while path:
            node, position, rest = path[-1]
            for other in rest:
                if other not in low:
                    enter(other)
                    break
                low[node] = min(low[node], low[other])
            else:
                path.pop()
                if low[node] == position:
                    found.append(unplaced[position:])
                    del unplaced[position:]
                    low.update(dict.fromkeys(found[-1], float("inf")))
                else:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
    return found
