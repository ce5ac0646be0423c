"""Depth: the number of matrices on the routes round the loops, and from input to output."""

from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import NamedTuple

from stqla.graphs import components, postorder
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell


class Route(NamedTuple):
    """Values that each read the one before. Round a loop, the first reads the last."""

    values: tuple[Typed, ...] = ()
    matrices: int = 0
    steps: int = 1

    @property
    def depth(self) -> Fraction:
        return Fraction(self.matrices, self.steps)


def routes(
    cell: TypedCell, loops: Collection[list[Typed]], lags: Mapping[Typed, int]
) -> dict[str, Route]:
    """A route that attains each of the three depths. It is empty where there is none."""
    shallowest = [_extreme_cycle(cell, loop, lags, -1) for loop in loops]
    deepest = [_extreme_cycle(cell, loop, lags, +1) for loop in loops]
    return {
        "state_min": min(shallowest, key=lambda route: route.depth, default=Route()),
        "state_max": max(deepest, key=lambda route: route.depth, default=Route()),
        "input_output": _longest_path(cell),
    }


def _longest_path(cell: TypedCell) -> Route:
    """The route with the most matrices from an input to an output, with no delay."""
    depth: dict[Typed, int] = {}
    previous: dict[Typed, Typed] = {}
    for node, reads in cell.reads.items():
        if node.op == "input":
            depth[node] = 0
        elif node.op != "delay" and (fed := [arg for arg in reads if arg in depth]):
            previous[node] = max(fed, key=depth.__getitem__)
            depth[node] = depth[previous[node]] + (node.op == "matmul")
    outputs = [n for name in cell.outputs if (n := cell.values[name]) in depth]
    if not outputs:
        return Route()
    path = [max(outputs, key=depth.__getitem__)]
    while path[-1] in previous:
        path.append(previous[path[-1]])
    return Route(tuple(reversed(path)), depth[path[0]])


def _extreme_cycle(
    cell: TypedCell, loop: list[Typed], lags: Mapping[Typed, int], sign: int
) -> Route:
    """The cycle with the most matrices per step of delay, or with `sign` -1 the fewest.

    Weighing each value by how far it beats the best ratio so far turns any better cycle into one
    of positive weight, which Bellman and Ford's relaxation finds.
    """
    reads = cell.reads_among(loop)
    order = postorder(loop[:1], reads.__getitem__)
    cycle = _cycle_among({n: reads[n][0] for n in order})
    while True:
        matrices = sum(n.op == "matmul" for n in cycle)
        steps = sum(lags.get(n, 0) for n in cycle)
        weight = {n: sign * (steps * (n.op == "matmul") - matrices * lags.get(n, 0)) for n in order}
        if not (better := _positive_cycle(weight, reads)):
            first = min((n for n in cycle if n in lags), key=lambda n: n.span)
            turn = cycle.index(first)
            return Route(tuple(cycle[turn:] + cycle[:turn]), matrices, steps)
        cycle = better


def _positive_cycle(weight: dict[Typed, int], reads: dict[Typed, list[Typed]]) -> list[Typed]:
    """A cycle whose weights sum to more than 0, or nothing if there is none."""
    best = dict.fromkeys(weight, 0)
    previous: dict[Typed, Typed] = {}
    changed, passes = max(weight.values()) > 0, 0
    while changed:
        changed, passes = False, passes + 1
        for n, gain in weight.items():
            for arg in reads[n]:
                if best[arg] + gain > best[n]:
                    best[n], previous[n], changed = best[arg] + gain, arg, True
        # To look for a cycle costs more than a pass, so it is done at passes 1, 2, 4 and so on.
        if changed and passes.bit_count() == 1 and (cycle := _cycle_among(previous)):
            return cycle
    return []


def _cycle_among(previous: dict[Typed, Typed]) -> list[Typed]:
    """Any cycle, in the order of the data's flow, where each value reads at most one other."""
    parts = components(previous, lambda n: (previous[n],) if n in previous else ())
    return next((part[::-1] for part in parts if len(part) > 1), [])
