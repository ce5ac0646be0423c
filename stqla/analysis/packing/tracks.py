"""Finds where a cell's joins, splits and reshapes divide the axes of its values.

A *track* is one axis of one value. Tracks that meet in an operation must be divided alike, so they
are united. A track is whole, or it has a *layout*: some parts end to end, each of which is other
tracks in row-major order. In `z = [h, x]`, the track of z is the track of h and then that of x.

To equate two layouts is unification. It fails where their cuts do not line up, and then no cut
passes that operation.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from stqla.analysis.sizes import Sizes
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import Param, TypedCell
from stqla.primitives import PRIMITIVES

# Limits on one comparison of layouts: its depth, its steps, and more steps for each part.
_DEEPEST = 40
_STEPS, _STEPS_PER_PART = 1000, 8


class Track(NamedTuple):
    """One axis of a value, of a matrix's end or of a split's piece."""

    holder: Hashable
    axis: str


Part = tuple[Track, ...]
TrackLayout = Sequence[Part]


def tracks(holder: Hashable, axes: Axes) -> Part:
    return tuple(Track(holder, axis) for axis in axes)


def axes_of(part: Part) -> Axes:
    return tuple(track.axis for track in part)


def matrix_ends(matrix: Param) -> tuple[Hashable, Hashable]:
    """The holders of the tracks that a matrix takes and gives. Its name holds those of `per`."""
    return (matrix.name, "takes"), (matrix.name, "takes" if matrix.symmetric else "gives")


def operation_of(node: Typed) -> Hashable:
    """The join, split or reshape that gives a value. The pieces of one split have the same."""
    return (node.operands[0], node.source, node.parts) if node.op == "piece" else node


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
    return node.over if node.op in PRIMITIVES else ()


def _sides(node: Typed) -> tuple[TrackLayout, TrackLayout]:
    """The layout that a join, a split or a reshape takes, and the one that it makes of that."""
    if node.op == "join":
        return [*map(tracks, node.operands, node.parts)], [tracks(node, node.axes)]
    taken = [tracks(node.operands[0], node.source)]
    if node.op == "reshape":
        return taken, [tracks(node, node.target)]
    return taken, [tracks((operation_of(node), at), axes) for at, axes in enumerate(node.parts)]


class Unifier:
    """The tracks of a cell, united and laid out. Those given as `whole` get no layout."""

    def __init__(self, cell: TypedCell, sizes: Sizes, whole: Collection[Track]) -> None:
        self._cell, self._sizes = cell, sizes
        self.parent: dict[Track, Track] = {}  # a union-find forest
        self.layouts: dict[Track, TrackLayout] = {}  # of its roots
        for node in cell.reads:
            self._meet(node)
        for name, init in cell.inits.items():
            self._share(cell.values[name], init.expr, init.expr.axes)
        self.whole = set(map(self.root, whole))

        # For each `operation_of`: its two layouts, and whether their cuts line up.
        self.sides: dict[Hashable, tuple[TrackLayout, TrackLayout]] = {}
        self.aligned: dict[Hashable, bool] = {}
        rearranging = (node for node in cell.reads if node.op in ("join", "piece", "reshape"))
        for node in sorted(rearranging, key=lambda node: node.op == "reshape"):
            if (operation := operation_of(node)) not in self.sides:
                taken, made = self.sides[operation] = _sides(node)
                self._steps_left = _STEPS + _STEPS_PER_PART * (len(taken) + len(made))
                self.aligned[operation] = self._match(taken, made, 0)

    def root(self, track: Track) -> Track:
        """The track that stands for all that are united with this one."""
        parent = self.parent
        while parent.setdefault(track, track) != track:
            parent[track] = track = parent[parent[track]]
        return track

    def _share(self, a: Hashable, b: Hashable, axes: Iterable[str]) -> None:
        for axis in axes:
            self.parent[self.root(Track(b, axis))] = self.root(Track(a, axis))

    def _meet(self, node: Typed) -> None:
        """Unites the tracks that the rules of typing compare, so that no cut hides a tie."""
        own = own_axes(node)
        if node.op == "input":
            self._share(frozenset(node.axes), node, node.axes)
        elif node.op == "piece":
            self._share((operation_of(node), node.place), node, node.axes)
        elif node.op == "spread" and node.like is not None:
            self._share(node.like, node, node.axes)
        elif node.op in PRIMITIVES and PRIMITIVES[node.op].mixes == "keeps":
            own = ()
        elif node.op == "matmul":
            for matrix in node.matrices:
                param = self._cell.params[matrix.name]
                values = (node, *node.operands) if matrix.transposed else (*node.operands, node)
                spaces = param.source or (), param.axes
                for end, value, axes in zip(matrix_ends(param), values, spaces, strict=True):
                    self._share(end, value, axes)
                    own += axes
                self._share(matrix.name, node, param.per)
        for read in self._cell.reads[node]:
            self._share(read, node, (a for a in read.axes if a in node.axes and a not in own))

    def _match(self, left: TrackLayout, right: TrackLayout, depth: int) -> bool:
        """Makes two layouts of one size cut alike, if it can."""
        self._steps_left -= 1
        if self._steps_left < 0 or depth > _DEEPEST:
            return False
        few, many = sorted((left, right), key=len)
        if len(many) == 1:
            return self._match_parts(few[0], many[0], depth)
        if len(few) == 1:
            return bool(few[0]) and self._match_leading_axis(few[0], many, depth)
        runs = self._sizes.align_parts([*map(axes_of, few)], [*map(axes_of, many)])
        return len(runs) > 1 and all(self._match(few[a], many[b], depth + 1) for a, b in runs)

    def _match_leading_axis(self, whole: Part, parts: TrackLayout, depth: int) -> bool:
        """(G, H) is some parts end to end if each of them ends in H. The rest of them cut G."""
        first, rest = whole[0], whole[1:]
        heads = [part[: max(len(part) - len(rest), 0)] for part in parts]
        tails = [part[len(head) :] for part, head in zip(parts, heads, strict=True)]
        size = self._sizes.of(*axes_of(rest))
        return (
            all(self._sizes.of(*axes_of(tail)) == size for tail in tails)
            and all(self._match([tail], [rest], depth + 1) for tail in tails)
            and self._lay_out(first, heads, depth)
        )

    def _match_parts(self, left: Part, right: Part, depth: int) -> bool:
        if len(left) == len(right) == 1:
            return self._unite(left[0], right[0], depth)
        if len(left) == 1 or len(right) == 1:
            lone, others = (left, right) if len(left) == 1 else (right, left)
            return self._lay_out(lone[0], [others], depth)
        if not (left and right):
            return left == right
        runs = self._sizes.align_axes(axes_of(left), axes_of(right))
        return len(runs) > 1 and all(self._match([left[a]], [right[b]], depth + 1) for a, b in runs)

    def _lay_out(self, track: Track, layout: TrackLayout, depth: int) -> bool:
        root = self.root(track)
        if root in self.layouts:
            return self._match(self.layouts[root], layout, depth + 1)
        if root not in self.whole:
            self.layouts[root] = layout
        return root in self.layouts

    def _unite(self, a: Track, b: Track, depth: int) -> bool:
        a, b = self.root(a), self.root(b)
        if a != b and b in self.layouts and not self._lay_out(a, self.layouts[b], depth):
            return False
        a, b = self.root(a), self.root(b)  # Matching may have united them with others.
        if b in self.whole:
            if a in self.layouts:
                return False
            self.whole.add(a)
        self.parent[b] = a
        return True
