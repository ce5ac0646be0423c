"""Shows that no loop mixes or moves coordinates, or finds the way round one that does."""

from collections import Counter

from stqla.analysis.classify import mixes
from stqla.analysis.packing.blocks import holder_of, written_name
from stqla.analysis.proofs import Circuit
from stqla.analysis.reshapes import Coordinates
from stqla.graphs import components, inverted, shortest_path
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell


def heights(cell: TypedCell) -> dict[Typed, int]:
    """For each value of a separated cell, the most mixing operations on any route to it."""
    height = dict.fromkeys(cell.reads, 0)
    for part in components(cell.reads, cell.reads.__getitem__):
        below = max((height[read] for node in part for read in cell.reads[node]), default=0)
        height.update((node, below + mixes(node)) for node in part)
    return height


def mixers(cell: TypedCell, loop: list[Typed], coordinates: Coordinates) -> list[Typed]:
    """What keeps a loop from being separated, in the order written."""
    found = [*filter(mixes, loop)] or _exchanged(cell, loop) or _permuting(cell, loop, coordinates)
    return sorted(found, key=lambda node: node.span)


def _exchanged(cell: TypedCell, loop: list[Typed]) -> list[Typed]:
    """The delays by which a loop passes from one block of a vector to another."""
    holders = {node: holder_of(cell, node.name) for node in loop if node.op == "delay"}
    blocks = Counter(map(written_name, set(holders.values())))
    return [node for node, holder in holders.items() if blocks[written_name(holder)] > 1]


def _permuting(cell: TypedCell, loop: list[Typed], coordinates: Coordinates) -> list[Typed]:
    """The reshapes of a loop, if they bring an entry back to another place than it left."""
    reshapes = [node for node in loop if node.op == "reshape"]
    if not reshapes:
        return []
    readers = inverted(loop, cell.reads.__getitem__)
    frames, reached = {loop[0]: coordinates.start(loop[0])}, [loop[0]]
    for value in reached:
        for node in readers[value]:
            frame = coordinates.after(node, frames[value])
            if node not in frames:
                reached.append(node)
            if frames.setdefault(node, frame) != frame:
                return reshapes
    return []


def circuit(cell: TypedCell, loop: list[Typed], blamed: list[Typed]) -> Circuit:
    """The shortest way round a dense loop through the first of the operations that make it so."""
    reads = cell.reads_among(loop)
    route = shortest_path(reads[blamed[0]][0], blamed[0], reads.__getitem__)
    return Circuit(tuple(reversed(route)), tuple(blamed))
