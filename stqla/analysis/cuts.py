"""Finds where a cell's joins, splits and `at`s cut the axes of its values.

Axes that meet in an operation are one *track*, and are cut alike. A track is whole, or it is some
parts end to end, each of which is other tracks in row-major order. To equate two such layouts is
unification. It fails where their cuts do not line up, and then no cut passes that operation.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from sympy import Add, Mul

from stqla.analysis.classify import mixes
from stqla.analysis.sizes import Sizes, defaults
from stqla.graphs import components
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES

# The blocks that a cell may be cut into: so many, and so many more for each operation. Past that,
# the tracks with more blocks than each of `_COARSER` in turn are left whole.
_BLOCKS, _BLOCKS_PER_NODE = 20_000, 16
_COARSER = (1024, 64, 8, 2, 1)
_ENDLESS = 2**64  # the blocks of a track that is a part of itself
_DEEPEST = 40  # layouts within layouts, in one comparison
_STEPS, _STEPS_PER_PART = 1000, 8  # of one comparison


class Track(NamedTuple):
    """One axis of a value, of a matrix's end or of a split's piece."""

    holder: Hashable
    axis: str


Part = tuple[Track, ...]


class TrackBlock(NamedTuple):
    """What a cut leaves of a track."""

    axes: Axes
    label: str
    entry: int | None = None  # its place along the track, if it is one known coordinate


def tracks(holder: Hashable, axes: Axes) -> Part:
    return tuple(Track(holder, axis) for axis in axes)


def _axes(part: Part) -> Axes:
    return tuple(track.axis for track in part)


def _sides(node: Typed) -> tuple[list[Part], list[Part]]:
    """What a join, a split or a reshape lays end to end, and the parts that it makes of that."""
    if node.op == "join":
        return [*map(tracks, node.operands, node.parts)], [tracks(node, node.axes)]
    [operand] = node.operands
    if node.op == "reshape":
        return [tracks(operand, node.source)], [tracks(node, node.target)]
    pieces = [tracks((split_of(node), place), axes) for place, axes in enumerate(node.parts)]
    return [tracks(operand, node.source)], pieces


def split_of(piece: Typed) -> Hashable:
    """What the pieces of one split have in common."""
    return piece.operands[0], piece.source, piece.parts


def own_axes(node: Typed) -> Axes:
    """The axes that an operation takes or makes. It treats every other coordinate alike."""
    match node.op:
        case "join" | "piece":
            return (*node.axes, *(axis for operand in node.operands for axis in operand.axes))
        case "reshape":
            return node.source + node.target
        case "at":
            return (node.name,)
        case "window":
            return (node.axis,)
    return node.over if node.op in PRIMITIVES and mixes(node) else ()


def find_cuts(cell: TypedCell) -> "Cuts":
    """The finest cuts that leave the cell about as long as it was."""
    sizes, whole = Sizes(cell), set[Track]()
    cuts = Cuts(cell, sizes, whole)
    for most in (*_COARSER, 0):
        if cuts.total() <= _BLOCKS + _BLOCKS_PER_NODE * len(cell.reads):
            break
        whole |= {track for track in cuts.known if cuts.count([track]) > most}
        cuts = Cuts(cell, sizes, whole)
    return cuts


class Cuts:
    def __init__(self, cell: TypedCell, sizes: Sizes, whole: Collection[Track]) -> None:
        self.cell, self._sizes, self.defaults = cell, sizes, defaults(cell)
        self._parent: dict[Track, Track] = {}  # a union-find forest
        self._parts: dict[Track, Sequence[Part]] = {}  # of the roots that are not whole
        self._entries: dict[Track, Sequence[int | None]] = {}  # of the parts that `at` made
        self._indexed: dict[
            Track, tuple[str, set[int]]
        ] = {}  # the axis and entries that `at` reads
        self._blocks: dict[Track, list[TrackBlock]] = {}
        for node in cell.reads:
            self._meet(node)
        for name, init in cell.inits.items():
            self._share(cell.values[name], init.expr, init.expr.axes)
        self._whole = set(map(self._root, whole))
        self.sides: dict[Hashable, tuple[list[Part], list[Part]]] = {}
        self.aligned: dict[Hashable, bool] = {}  # both for each join, split and reshape
        self._starts: dict[Hashable, list[int]] = {}
        self._numbers: dict[Track, dict[int | None, int]] = {}
        for ops in (("join", "piece"), ("reshape",)):
            for node in (node for node in cell.reads if node.op in ops):
                key = split_of(node) if node.op == "piece" else node
                if key not in self.aligned:
                    left, right = self.sides[key] = _sides(node)
                    self._steps = _STEPS + _STEPS_PER_PART * (len(left) + len(right))
                    self.aligned[key] = self._match(left, right, 0)
        self._cut_entries()
        self._counts = self._count_all()

    @property
    def known(self) -> list[Track]:
        return list(self._parent)

    def _root(self, track: Track) -> Track:
        parent = self._parent
        while parent.setdefault(track, track) != track:
            parent[track] = track = parent[parent[track]]
        return track

    def _share(self, a: Hashable, b: Hashable, axes: Iterable[str]) -> None:
        for axis in axes:
            self._parent[self._root(Track(b, axis))] = self._root(Track(a, axis))

    def _meet(self, node: Typed) -> None:
        """Joins the tracks that the rules of typing compare, so that no cut hides a tie."""
        own = own_axes(node)
        if node.op == "input":
            self._share(frozenset(node.axes), node, node.axes)
        elif node.op == "piece":
            self._share((split_of(node), node.place), node, node.axes)
        elif node.op == "spread" and node.like is not None:
            self._share(node.like, node, node.axes)
        elif node.op in PRIMITIVES and PRIMITIVES[node.op].mixes == "keeps":
            own = ()
        elif node.op == "matmul":
            for matrix in node.matrices:
                param = self.cell.params[matrix.name]
                ends = matrix_ends(matrix.name, param.symmetric)
                values = (node, *node.operands) if matrix.transposed else (*node.operands, node)
                for end, value, axes in zip(ends, values, (param.source, param.axes), strict=True):
                    self._share(end, value, axes or ())
                    own += axes or ()
                self._share(matrix.name, node, param.per)
        for read in self.cell.reads[node]:
            self._share(read, node, (a for a in read.axes if a in node.axes and a not in own))

    def _match(self, left: Sequence[Part], right: Sequence[Part], depth: int) -> bool:
        """Makes two layouts of one size cut alike, if it can."""
        self._steps -= 1
        if self._steps < 0 or depth > _DEEPEST:
            return False
        if len(left) > len(right):
            left, right = right, left
        if len(right) == 1:
            return self._match_factors(left[0], right[0], depth)
        if len(left) > 1:
            runs = self._sizes.align([*map(_axes, left)], [*map(_axes, right)], Add)
            return len(runs) > 1 and all(self._match(left[a], right[b], depth + 1) for a, b in runs)
        if not left[0]:
            return False
        # (G, H) is some parts end to end if each of them ends in H. The rest of them then cut G.
        first, rest = left[0][0], left[0][1:]
        size, kept = self._sizes.of(_axes(rest)), [max(len(p) - len(rest), 0) for p in right]
        tails = [part[at:] for part, at in zip(right, kept, strict=True)]
        return (
            all(self._sizes.of(_axes(tail)) == size for tail in tails)
            and all(self._match([tail], [rest], depth + 1) for tail in tails)
            and self._divide(first, [p[:at] for p, at in zip(right, kept, strict=True)], depth)
        )

    def _match_factors(self, left: Part, right: Part, depth: int) -> bool:
        if len(left) == len(right) == 1:
            return self._unite(left[0], right[0], depth)
        if len(left) == 1 or len(right) == 1:
            lone, others = (left, right) if len(left) == 1 else (right, left)
            return self._divide(lone[0], [others], depth)
        if not (left and right):
            return left == right
        runs = self._sizes.align([(t.axis,) for t in left], [(t.axis,) for t in right], Mul)
        return len(runs) > 1 and all(self._match([left[a]], [right[b]], depth + 1) for a, b in runs)

    def _divide(self, track: Track, parts: Sequence[Part], depth: int) -> bool:
        root = self._root(track)
        if root in self._parts:
            return self._match(self._parts[root], parts, depth + 1)
        if root not in self._whole:
            self._parts[root] = parts
        return root in self._parts

    def _unite(self, a: Track, b: Track, depth: int) -> bool:
        a, b = self._root(a), self._root(b)
        if a != b and b in self._parts and not self._divide(a, self._parts[b], depth):
            return False
        a, b = self._root(a), self._root(b)
        if b in self._whole:
            if a in self._parts:
                return False
            self._whole.add(a)
        self._parent[b] = a
        return True

    def index(self, at: Typed) -> int | None:
        """The index of an `at`, at the defaults of sizes and constants."""
        with suppress(LookupError, ArithmeticError, ValueError):
            return int(self.defaults.number(at.index))
        return None

    def _cut_entries(self) -> None:
        """Cuts each entry that `at` reads from its track, unless something else has cut that."""
        read = self._indexed
        for node in self.cell.reads:
            if node.op == "at" and (index := self.index(node)) is not None:
                root = self._root(Track(node.operands[0], node.name))
                read.setdefault(root, (node.name, set()))[1].add(index)
        for root, (axis, indices) in read.items():
            if root not in self._parts and root not in self._whole:
                rest = [(Track((root, "rest"), axis),)]
                rest *= self.defaults.sizes.get(axis) != len(indices)
                self._parts[root] = [()] * len(indices) + rest
                self._entries[root] = [*sorted(indices), *[None] * len(rest)]

    def _inner(self, root: Track) -> list[Track]:
        return [self._root(track) for part in self._parts.get(root, ()) for track in part]

    def _count_all(self) -> dict[Track, int]:
        """The blocks of each root, after those of its parts."""
        counts: dict[Track, int] = {}
        for group in components(map(self._root, self._parts), self._inner):
            for root in group:
                parts = self._parts.get(root, [()])
                inner = ([counts.get(self._root(t), _ENDLESS) for t in part] for part in parts)
                counts[root] = min(sum(map(prod, inner)), _ENDLESS)
        return counts

    def count(self, part: Iterable[Track]) -> int:
        """The blocks that some tracks are cut into together."""
        return prod(self._counts.get(self._root(track), 1) for track in part)

    def starts(self, node: Typed) -> list[int]:
        """The number of the first block of each part that a join takes, or a split makes."""
        key = split_of(node) if node.op == "piece" else node
        if key not in self._starts:
            parts = self.sides[key][node.op == "piece"]
            self._starts[key] = [0, *accumulate(map(self.count, parts))]
        return self._starts[key]

    def entry(self, track: Track, index: int | None) -> int | None:
        """The number of the block that is this one entry of a track, if there is one."""
        if (root := self._root(track)) not in self._numbers:
            self._numbers[root] = {block.entry: n for n, block in enumerate(self.blocks(track))}
        return None if index is None else self._numbers[root].get(index)

    def total(self) -> int:
        """About the number of operations in the cell, once it is cut."""
        total = sum(self._counts.values())
        for node in self.cell.reads:
            terms = tracks(node.operands[0], node.operands[0].axes) if node.op == "matmul" else ()
            total += self.count(tracks(node, node.axes) + terms)
        return total

    def blocks(self, track: Track) -> list[TrackBlock]:
        """A track's blocks, in row-major order."""
        if not self._blocks:
            for root in self._counts:
                self._blocks[root] = self._list_blocks(root)
        return self._listed(track)

    def _listed(self, track: Track) -> list[TrackBlock]:
        found = self._blocks.get(self._root(track), [])
        entry = found[0].entry if found else None
        return found if len(found) > 1 else [TrackBlock((track.axis,), "", entry)]

    def _list_blocks(self, root: Track) -> list[TrackBlock]:
        if root in self._entries:
            entries = zip(self._parts[root], self._entries[root], strict=True)
            return [
                TrackBlock(_axes(p), "rest" if p else str(entry), entry) for p, entry in entries
            ]
        found: list[TrackBlock] = []
        start: int | None = 0
        sizes = self.defaults.sizes if root in self._indexed else {}  # Only `at` fixes a size.
        for part in self._parts.get(root, ()):
            for inner in product(*map(self._listed, part)):
                axes = tuple(axis for block in inner for axis in block.axes)
                found.append(TrackBlock(axes, str(len(found)), None if part else start))
            lengths = [sizes.get(track.axis, 0) for track in part]
            start = start + prod(lengths) if start is not None and all(lengths) else None
        return found


def matrix_ends(name: str, symmetric: bool) -> tuple[Hashable, Hashable]:
    """The holders of the tracks that a matrix takes and gives. Its name holds those of `per`."""
    return (name, "takes"), (name, "takes" if symmetric else "gives")
