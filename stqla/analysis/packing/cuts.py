"""The blocks that a cell's values are cut into: where each lies, and its axes and its name."""

from bisect import bisect
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from stqla.analysis.packing.blocks import block_name
from stqla.analysis.packing.tracks import Part, Track, Unifier, axes_of, operation_of, tracks
from stqla.analysis.sizes import Sizes, defaults
from stqla.graphs import components
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

# The blocks that a cell may be cut into: so many, and so many more for each operation. Past that,
# the tracks with more blocks than each of `_COARSER` in turn are left whole.
_BLOCKS, _BLOCKS_PER_NODE = 20_000, 16
_COARSER = (1024, 64, 8, 2, 1, 0)
_ENDLESS = 2**64  # the blocks of a track that is a part of itself

Place = Mapping[str, int]
"""For each axis of a value, the number of a block. An axis that is left out is taken whole."""


class TrackBlock(NamedTuple):
    """What a cut leaves of a track."""

    axes: Axes
    label: str
    entry: int | None = None  # its index along the track, if it is one known coordinate


def find_cuts(cell: TypedCell) -> "Cuts":
    """The finest cuts that leave the cell about as long as it was."""
    sizes, whole = Sizes(cell), set[Track]()
    cuts = Cuts(cell, sizes, whole)
    for most in _COARSER:
        if cuts.operations() <= _BLOCKS + _BLOCKS_PER_NODE * len(cell.reads):
            break
        whole |= {track for track in [*cuts.unifier.parent] if cuts.count(track) > most}
        cuts = Cuts(cell, sizes, whole)
    return cuts


class Cuts:
    """The cuts that joins and splits make, and those round each entry that an `at` reads."""

    def __init__(self, cell: TypedCell, sizes: Sizes, whole: Collection[Track]) -> None:
        self.cell, self.defaults = cell, defaults(cell)
        self.spaces = dict(cell.sizes)  # with the primed ones that blocks need
        self.unifier = unifier = Unifier(cell, sizes, whole)
        self._root, self._layouts = unifier.root, unifier.layouts
        self._indexed: dict[
            Track, tuple[str, set[int]]
        ] = {}  # the axis and entries that `at` reads
        self._entries: dict[Track, list[int | None]] = {}  # of the parts that `at` has made
        self._cut_entries()
        self._counts = self._count_blocks()
        # On both sides of each operation, the number of the first block of each part.
        self._starts = {
            operation: [[0, *accumulate(self.count(*part) for part in side)] for side in sides]
            for operation, sides in unifier.sides.items()
        }

    def _index(self, at: Typed) -> int | None:
        """The index of an `at`, at the defaults of sizes and constants."""
        with suppress(LookupError, ArithmeticError, ValueError):
            return int(self.defaults.number(at.index))
        return None

    def _cut_entries(self) -> None:
        """Cuts each entry that `at` reads from its track, unless something else has cut that."""
        for node in self.cell.reads:
            if node.op == "at" and (index := self._index(node)) is not None:
                root = self._root(Track(node.operands[0], node.name))
                self._indexed.setdefault(root, (node.name, set()))[1].add(index)
        for root, (axis, indices) in self._indexed.items():
            if root not in self._layouts and root not in self.unifier.whole:
                all_are_read = self.defaults.sizes.get(axis) == len(indices)
                rest = [] if all_are_read else [tracks((root, "rest"), (axis,))]
                self._layouts[root] = [()] * len(indices) + rest
                self._entries[root] = [*sorted(indices), *[None] * len(rest)]

    def _count_blocks(self) -> dict[Track, int]:
        """The blocks of each root, after those of its parts."""

        def inner(root: Track) -> list[Track]:
            return [self._root(track) for part in self._layouts.get(root, ()) for track in part]

        counts: dict[Track, int] = {}
        for group in components(map(self._root, self._layouts), inner):
            for root in group:
                parts = self._layouts.get(root, [()])
                factors = ([counts.get(self._root(t), _ENDLESS) for t in part] for part in parts)
                counts[root] = min(sum(map(prod, factors)), _ENDLESS)
        return counts

    def count(self, *part: Track) -> int:
        """The blocks that some tracks are cut into together."""
        return prod(self._counts.get(self._root(track), 1) for track in part)

    def operations(self) -> int:
        """About the number of operations in the cell, once it is cut."""
        total = sum(self._counts.values())
        for node in self.cell.reads:
            terms = tracks(node.operands[0], node.operands[0].axes) if node.op == "matmul" else ()
            total += self.count(*tracks(node, node.axes), *terms)
        return total

    # Blocks are listed only once `operations` has shown that they are few enough.

    @cached_property
    def _blocks(self) -> dict[Track, list[TrackBlock]]:
        """Those of each root, in row-major order."""
        found: dict[Track, list[TrackBlock]] = {}
        for root in self._counts:
            layout, blocks = self._layouts.get(root, ()), found.setdefault(root, [])
            if root in self._entries:
                for part, entry in zip(layout, self._entries[root], strict=True):
                    blocks.append(TrackBlock(axes_of(part), "rest" if part else str(entry), entry))
                continue
            sizes = self.defaults.sizes if root in self._indexed else {}  # Only `at` fixes a size.
            start: int | None = 0  # of the part, for as long as that is known
            for part in layout:
                for inner in product(*(self._blocks_of(track, found) for track in part)):
                    axes = tuple(axis for block in inner for axis in block.axes)
                    blocks.append(TrackBlock(axes, str(len(blocks)), None if part else start))
                length = prod(sizes.get(track.axis, 0) for track in part)
                start = start + length if start is not None and length else None
        return found

    def _blocks_of(self, track: Track, known: dict[Track, list[TrackBlock]]) -> list[TrackBlock]:
        """A track that is one block keeps its own axis, and needs no label."""
        found = known.get(self._root(track), [])
        entry = found[0].entry if found else None
        return found if len(found) > 1 else [TrackBlock((track.axis,), "", entry)]

    @cached_property
    def _entry_numbers(self) -> dict[tuple[Track, int | None], int]:
        """The number of each block that is one known entry, by its root and that entry."""
        return {
            (root, block.entry): number
            for root, blocks in self._blocks.items()
            for number, block in enumerate(blocks)
            if block.entry is not None
        }

    def block(self, track: Track, place: Place) -> TrackBlock:
        return self._blocks_of(track, self._blocks)[place[track.axis]]

    def places(self, node: Typed, fixed: Place) -> list[dict[str, int]]:
        """The blocks of a value that lie at the given ones of some of its axes."""
        free = [axis for axis in node.axes if axis not in fixed]
        numbers = product(*(range(self.count(Track(node, axis))) for axis in free))
        return [{**fixed, **dict(zip(free, each, strict=True))} for each in numbers]

    def number(self, part: Part, place: Place) -> int:
        """Where a block lies among those of some tracks, in row-major order."""
        return reduce(lambda n, track: n * self.count(track) + place[track.axis], part, 0)

    def _place(self, part: Part, number: int) -> dict[str, int]:
        """The inverse of `number`."""
        place = {}
        for track in reversed(part):
            number, place[track.axis] = divmod(number, self.count(track))
        return place

    def remains(self, node: Typed, place: Place) -> dict[str, Axes]:
        """What a block has in place of each of its value's axes. An axis that would come twice in
        the block gets a prime."""
        cut = sorted(a for a in node.axes if a in place and self.count(Track(node, a)) > 1)
        found: dict[str, Axes] = {axis: () if axis in cut else (axis,) for axis in node.axes}
        for axis in cut:
            for name in self.block(Track(node, axis), place).axes:
                while any(name in taken for taken in found.values()):
                    name += "'"
                    self.spaces.setdefault(name, None)
                found[axis] += (name,)
        return found

    def axes(self, node: Typed, place: Place, among: Iterable[str] | None = None) -> Axes:
        """The axes of a block, or only those that remain of some of its value's."""
        remains = self.remains(node, place)
        return tuple(new for old in (remains if among is None else among) for new in remains[old])

    def labels(self, part: Part, place: Place) -> list[str]:
        return [label for track in part if (label := self.block(track, place).label)]

    def name(self, name: str, node: Typed, place: Place) -> str:
        return block_name(name, self.labels(tracks(node, node.axes), place))

    def source(self, node: Typed, place: Place) -> tuple[Typed, Axes, dict[str, int]] | None:
        """Where a block of a join, a piece, an `at` or a reshape comes from, if a cut passes it.

        That is an operand, the axes of it that are rearranged, and a place on those.
        """
        operand, operation = node.operands[0], operation_of(node)
        if node.op == "at":
            found = self._entry_numbers.get(
                (self._root(Track(operand, node.name)), self._index(node))
            )
            return None if found is None else (operand, (node.name,), {node.name: found})
        taken, made = self.unifier.sides[operation]
        # A reshape of axes that nothing cuts stays as it is, whatever their sizes.
        is_uncut = node.op == "reshape" and self.count(*taken[0], *made[0]) == 1
        if not (self.unifier.aligned[operation] or is_uncut):
            return None
        taken_starts, made_starts = self._starts[operation]
        result = node.place if node.op == "piece" else 0
        number = made_starts[result] + self.number(made[result], place)
        at = bisect(taken_starts, number) - 1
        inner = self._place(taken[at], number - taken_starts[at])
        return node.operands[at], axes_of(taken[at]), inner
