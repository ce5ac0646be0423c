"""Graph algorithms. None recurses, because a long cell would overflow Python's stack."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
U = TypeVar("U", bound=Hashable)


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


def cycle_in(component: list[T], edges: Callable[[T], Iterable[T]]) -> list[T]:
    """A cycle of a strongly connected component, from its first node round to that node again.

    It is empty if the component is one node with no edge to itself.
    """
    first, members = component[0], set(component)
    for last in component:
        if first in edges(last):
            path = shortest_path(
                first, last, lambda node: filter(members.__contains__, edges(node))
            )
            return [*path, first]
    return []


def leaders(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each number below `count`, the least one that the pairs connect it with (union-find)."""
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


def representatives(items: Iterable[T], pairs: Iterable[tuple[T, T]]) -> dict[T, T]:
    """For each item, the first one that the pairs connect it with."""
    number = {item: at for at, item in enumerate(dict.fromkeys(items))}
    listed, first = list(number), leaders(len(number), ((number[a], number[b]) for a, b in pairs))
    return {item: listed[first[at]] for item, at in number.items()}


def inverted(nodes: Iterable[T], edges: Callable[[T], Iterable[U]]) -> dict[U, list[T]]:
    """For any node, those of `nodes` that have an edge to it, in their order."""
    found: dict[U, list[T]] = defaultdict(list)
    for node in nodes:
        for other in edges(node):
            found[other].append(node)
    return found


def substituted(items: Iterable[T], parts: Mapping[T, Sequence[T]]) -> list[T]:
    """The items, with each one that has `parts` replaced by those, again and again."""
    found, pending = [], list(items)[::-1]
    while pending:
        if (item := pending.pop()) in parts:
            pending += reversed(parts[item])
        else:
            found.append(item)
    return found
