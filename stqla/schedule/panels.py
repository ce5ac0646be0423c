"""Lays out small products for code that knows their sizes.

A *strip* is the entries of a result that fill one vector. Strips that read the same operands, as
a cell's gates do, form a *panel*, so that each entry of an operand is loaded once for several.
A panel is taken a *tile* of strips at a time, and its weights are packed in the order in which they
are read: by tile, then by column, then by strip.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

from stqla.schedule.plan import Product, Products
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES

SHORTEST_DOT = 4  # terms of a single sum, from which it pays to lay them along the lanes
SPARE_REGISTERS = 4  # that a tile leaves for its factors
# If the nearest cache cannot hold a panel, a tile takes at most this share of it, so that some
# tiles stay there. But it may always have this many strips.
CACHE_SHARE, NARROWEST = 2 / 3, 4


class Core(NamedTuple):
    """What a fused loop needs to know of the processor."""

    lanes: int
    registers: int  # of vectors
    near_bytes: int  # of weights that its nearest cache keeps from one step to the next
    far_bytes: int  # of weights, beyond which a loop is not fused


class Entries(NamedTuple):
    """Consecutive entries of a row of memory, from `ref.offset` on."""

    ref: Ref  # which has no axes
    size: int


class Rows(NamedTuple):
    """Some rows of a matrix, or of its transpose, from `ref.offset` on."""

    ref: Ref  # which has no axes
    height: int
    width: int
    pitch: int  # from one row to the next
    spacing: int  # from one column to the next


Weights = tuple[tuple[Rows, ...], ...]  # for each strip of a panel, and each of its terms


class Strip(NamedTuple):
    """result (+)= Σ weights[i] @ operands[i]"""

    result: Entries
    adds: bool
    weights: tuple[Rows, ...]
    operands: tuple[Entries, ...]

    @property
    def is_dot(self) -> bool:
        """Whether it is one long sum, whose weights are read where they lie."""
        is_long = sum(rows.width for rows in self.weights) >= SHORTEST_DOT
        return is_long and all(rows.height == rows.spacing == 1 for rows in self.weights)


class Panel(NamedTuple):
    strips: list[Strip]
    span: int  # the strips in each tile. The last tile is filled up with zeros.

    @property
    def tiles(self) -> int:
        return -(-len(self.strips) // self.span)

    @property
    def depth(self) -> int:
        return sum(operand.size for operand in self.strips[0].operands)

    @property
    def vectors(self) -> int:
        """Of its packed weights."""
        return self.tiles * self.depth * self.span

    @property
    def weights(self) -> Weights:
        """Panels for which these are equal share their packed weights."""
        return tuple(strip.weights for strip in self.strips)

    def packing(self) -> Iterator[tuple[Rows, int]]:
        """Column j of each of these goes to the packed vector `position + j * span`."""
        blank = tuple(rows._replace(height=0) for rows in self.weights[0])
        for i, terms in enumerate(self.weights + (blank,) * (-len(self.strips) % self.span)):
            position = i // self.span * self.depth * self.span + i % self.span
            for rows in terms:
                yield rows, position
                position += rows.width * self.span


class Panels(NamedTuple):
    """A pass of products."""

    each: list[Panel]
    dots: list[Strip]


def lay_out(products: Products, starts: Mapping[Ref, Sequence[int]], core: Core) -> Panels:
    """`starts` are the places in each buffer at which its readers begin a vector."""
    strips: dict[Entries, Strip] = {}
    for p in products.each:
        for new in _strips(p, starts.get(p.result.buffer, ()), core.lanes):
            old = strips.get(new.result, Strip(new.result, new.adds, (), ()))
            terms = old.weights + new.weights, old.operands + new.operands
            strips[new.result] = Strip(old.result, old.adds, *terms)
    alike = defaultdict(list)
    for strip in strips.values():
        if not strip.is_dot:
            alike[strip.operands].append(strip)
    panels = [_tiled(Panel(group, 1), core) for group in alike.values()]
    return Panels(panels, [strip for strip in strips.values() if strip.is_dot])


def _strips(p: Product, starts: Sequence[int], lanes: int) -> Iterator[Strip]:
    stride, *steps = p.matrix.strides
    pitch, spacing = reversed(steps) if p.transposed else steps
    for repeat, block in product(range(p.repeats), range(p.blocks)):
        operand = Entries(
            _from(p.operand, repeat * p.operand.strides[0] + block * p.width), p.width
        )
        result = _from(p.result, repeat * p.result.strides[0] + block * p.height)
        cuts = [at - result.offset for at in starts if 0 < at - result.offset < p.height]
        for first, last in pairwise([0, *cuts, p.height]):
            for row in range(first, last, lanes):
                height = min(last - row, lanes)
                rows = Rows(
                    _from(p.matrix, block * stride + row * pitch), height, p.width, pitch, spacing
                )
                yield Strip(Entries(_from(result, row), height), p.adds, (rows,), (operand,))


def _from(ref: Ref, offset: int) -> Ref:
    return replace(ref, axes=(), strides=(), offset=ref.offset + offset)


def _tiled(panel: Panel, core: Core) -> Panel:
    """The panel with the span that takes the fewest loads. For each column, a tile loads a vector
    for each strip, and the operand's entry."""
    strip_bytes = panel.depth * core.lanes * BYTES[panel.strips[0].result.ref.dtype]
    widest = core.registers - SPARE_REGISTERS
    if len(panel.strips) * strip_bytes > core.near_bytes:
        widest = min(widest, max(int(core.near_bytes * CACHE_SHARE) // strip_bytes, NARROWEST))
    choices = (panel._replace(span=span) for span in range(1, widest + 1))
    return min(choices, key=lambda each: each.tiles * (each.span + 1))
