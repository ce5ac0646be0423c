"""Shows that no loop mixes coordinates, or finds the way round one that does."""

from stqla.analysis.classify import Feedback, mixes
from stqla.analysis.proofs import Circuit
from stqla.graphs import components, shortest_path
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed


def heights(cell: Cell) -> dict[Typed, int]:
    """For each value of a separated cell, the most mixing operations on any route to it."""
    height = dict.fromkeys(cell.reads, 0)
    for part in components(cell.reads, cell.reads.__getitem__):
        below = max((height[read] for node in part for read in cell.reads[node]), default=0)
        height.update((node, below + mixes(node)) for node in part)
    return height


def circuit(cell: Cell, loop: Feedback[Typed]) -> Circuit:
    """The shortest way round a dense loop through the first mixing operation written."""
    mixers = sorted(filter(mixes, loop.nodes), key=lambda node: node.span)
    route = shortest_path(
        mixers[0].operands[0], mixers[0], cell.reads_among(loop.nodes).__getitem__
    )
    return Circuit(tuple(reversed(route)), tuple(mixers))
