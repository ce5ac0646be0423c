"""Infers a basis for every vector, or shows that no choice of gates gives one."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from stqla.analysis.bases.order import ClassLink, Subproblem
from stqla.analysis.bases.rules import Constraints
from stqla.analysis.bases.search import DeadEnd, OutOfBudget, Search
from stqla.analysis.proofs import Case, CaseSplit, Chain, Gates, Step, Typing, type_name
from stqla.graphs import components, postorder, reachable, representatives, shortest_path
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

Classes = dict[Typed, int]
"""For each value, a number that it shares with just those that are tied to it."""


def infer(cell: TypedCell, constraints: Constraints) -> Typing | tuple[Case, ...]:
    """A typing if the cell is consistent, and otherwise the cases that refute every typing."""
    leader = _classes(cell, constraints, {})
    search = Search(constraints.products)
    chosen: Gates = {}
    for part in _parts(cell, constraints, leader):
        try:
            gates = search.solve(part)
        except OutOfBudget as stop:
            raise cell.error(
                f"the search for the gates of {cell.name} ran out of its budget, with no verdict",
                stop.args[0].span,
                "too many products constrain one another; the cell still compiles",
            ) from None
        if gates is None:
            return _refute(constraints, leader, search.cases)
        chosen |= gates
    return name_types(cell, constraints, chosen)


def _classes(cell: TypedCell, constraints: Constraints, gates: Gates) -> Classes:
    pairs = [tie[:2] for tie in constraints.ties]
    pairs += [(product, product.operands[1 - gate]) for product, gate in gates.items()]
    return {n: cell.position[first] for n, first in representatives(cell.reads, pairs).items()}


def _parts(cell: TypedCell, constraints: Constraints, leader: Classes) -> list[Subproblem]:
    """The independent problems, smallest first, because that one has the shortest refutation."""

    def links(operations: list[Typed] | Gates) -> Iterator[ClassLink]:
        for node in operations:
            sources = tuple(leader[operand] for operand in node.operands)
            yield ClassLink(cell.position[node], node, leader[node], sources)

    # A product that is tied to an operand anyway takes that operand's type at no cost.
    products = [link for link in links(constraints.products) if link.target not in link.sources]
    into, two_way = defaultdict(list), defaultdict(list)  # the links, by their targets
    gated = defaultdict(list)  # the classes of the products that read each class
    for link in [*links(constraints.one_way), *products]:
        into[link.target].append(link)
    for link in products:
        for source in link.sources:
            gated[source].append(link.target)
    for link in links(constraints.two_way):
        two_way[link.target].append(link)

    def sources(c: int) -> list[int]:
        return [source for link in into.get(c, ()) for source in link.sources]

    # A gate joins a product and its operand, so a cycle can cross that link in either direction.
    groups = components([*into, *two_way], lambda c: sources(c) + gated.get(c, []))
    rank = {c: place for place, c in enumerate(postorder(into, sources))}
    parts = []
    for group in groups:
        number = {c: i for i, c in enumerate(sorted(group, key=lambda c: rank.get(c, 0)))}
        inner, apart = _within(number, into), _within(number, two_way)
        if inner or apart:
            choices = {link.node: link for link in sorted(inner) if len(link.sources) == 2}
            parts.append(Subproblem(len(group), inner, choices, apart))
    return sorted(parts, key=lambda part: part.size)


def _within(number: dict[int, int], into: dict[int, list[ClassLink]]) -> list[ClassLink]:
    """The links between the numbered classes, renumbered."""
    return [
        link._replace(target=number[c], sources=tuple(number[s] for s in link.sources))
        for c in number
        for link in into.get(c, ())
        if link.sources[0] in number
    ]


def name_types(cell: TypedCell, constraints: Constraints, chosen: Gates) -> Typing:
    """The types that the ties and the chosen gates give, named after their spaces."""
    leader = _classes(cell, constraints, chosen)
    gates = constraints.fixed | {
        product: gate if leader[product] == leader[product.operands[1 - gate]] else 1 - gate
        for product, gate in constraints.products.items()
    }
    upstream = defaultdict(list)
    for product in constraints.one_way:
        upstream[leader[product]].append(leader[product.operands[0]])
    # Types are numbered as a reader meets them: by the inputs and equations that have them.
    vectors = [node for node in cell.reads if node.axes]
    vectors.sort(key=lambda node: (not node.stored, node.stored and "." in node.name, node.span))
    order = postorder((leader[node] for node in vectors), upstream.__getitem__)
    # A type shows its axes as its first input or equation stores them. If it has neither, it
    # follows the first that has the same axes.
    first: dict[int, Typed] = {}
    stored: dict[frozenset[str], Axes] = {}
    for node in vectors:
        first.setdefault(leader[node], node)
        stored.setdefault(frozenset(node.axes), cell.stored_axes(node))
    seen: Counter[frozenset[str]] = Counter()
    names = []
    for node in map(first.__getitem__, order):
        seen[space := frozenset(node.axes)] += 1
        names.append(type_name(node.axes if node.stored else stored[space], seen[space]))
    place = {c: index for index, c in enumerate(order)}
    reshaped = {n: cell.stored_axes(n) for n in vectors if {*n.axes} != {*first[leader[n]].axes}}
    return Typing(tuple(names), {node: place[leader[node]] for node in vectors}, gates, reshaped)


def _refute(
    constraints: Constraints, leader: Classes, cases: list[DeadEnd | CaseSplit]
) -> tuple[Case, ...]:
    """The cases that the last one rests on, retold in values instead of classes."""
    ties: dict[Typed, dict[Typed, str]] = defaultdict(dict)
    for a, b, rule in constraints.ties:
        ties[a][b] = ties[b][a] = rule
    needed = sorted(reachable([len(cases) - 1], lambda i: getattr(cases[i], "cases", ())))
    number = {old: new for new, old in enumerate(needed)}
    return tuple(
        replace(case, cases=(number[case.cases[0]], number[case.cases[1]]))
        if isinstance(case, CaseSplit)
        else _chain(ties, leader, case)
        for case in (cases[old] for old in needed)
    )


def _chain(ties: dict[Typed, dict[Typed, str]], leader: Classes, end: DeadEnd) -> Chain:
    """A step for each move between classes, and for each tie on the way from one to the next."""
    moves = []
    for (_, node, _, _), chosen, backward in end.moves:
        if chosen:
            kept = node.operands[1 - end.gates[node]]
            value, source = (kept, node) if backward else (node, kept)
            moves.append(Step(value, "same", (source,), "T4"))
        elif node.op == "matmul":
            moves.append(Step(node, "downstream", node.operands, "T3"))
        else:
            moves.append(Step(node, "either", node.operands, "T4"))
    start = moves[0].sources[0]
    entered = {leader[start]: start}  # the value at which the chain last entered each class
    steps: list[Step] = []

    def walk_to(value: Typed) -> None:
        path = shortest_path(entered[leader[value]], value, ties.__getitem__)
        steps.extend(Step(b, "same", (a,), ties[a][b]) for a, b in pairwise(path))

    for move in moves:
        for source in move.sources:
            walk_to(source)
        steps.append(move)
        entered[leader[move.value]] = move.value
    walk_to(start)
    return Chain(end.gates, start, tuple(steps))
