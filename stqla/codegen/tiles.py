"""The coordinates that one task covers, and the places where it keeps values for them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.plan import Sweep, block_axis
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES
from stqla.step.value import Axis, Shape, Value, count
from stqla.step.walks import FEW_LANES, covered

T = TypeVar("T")
NEST_OPERATIONS = 160  # in the body of a loop, at most, since a longer one is slow to compile
UNROLLED_WORK = 4096  # scalar operations in a step, up to which its short loops are spelled out
LONG_LOOP = 2  # turns, from which a processor gains by overlapping them
UNMASKED_VECTORS = 12  # From so many, whole vectors repay a loop of their own that has no masks.
Point = dict[Axis, Reg]
"""A position on each axis that a task loops over. Along the lane axis it counts vectors."""


def count_tasks(sweep: Sweep) -> int:
    """The tasks for each row of the batch."""
    return count(block_axis(axis, block) for axis, block in sweep.blocks.items())


class Tile:
    """The part of a sweep that falls to one of a row's tasks."""

    def __init__(self, k: Kernel, sweep: Sweep, task: Reg) -> None:
        self.k, self.lane, self.blocks = k, sweep.lane, sweep.blocks
        # Scalar work on short axes is spelled out, so that its arrays can be registers.
        work = sum(count(covered(value)) for value in sweep.values)
        self.is_small = sweep.lane is None and 0 < work <= UNROLLED_WORK
        self._whole: set[Reg] = set()  # positions whose vectors lie wholly within the lane axis
        self.block: Point = {}  # which block of each divided axis
        for axis in sorted(self.blocks, key=lambda axis: axis != self.lane):
            blocks = block_axis(axis, self.blocks[axis]).size
            self.block[axis], task = task % blocks, task // blocks

    def local(self, axes: Iterable[Axis]) -> Shape:
        """Those of the axes that the task loops over, outermost first."""
        looped = (axis for axis in axes if axis == self.lane or axis not in self.blocks)
        return tuple(sorted(looped, key=lambda axis: (axis == self.lane, axis)))

    def is_vector(self, axes: Shape) -> bool:
        """Whether a value with these axes differs from lane to lane."""
        return self.lane in axes

    def extent(self, axis: Axis) -> int:
        """The turns of the task's loop over an axis."""
        size = self.blocks.get(axis, axis.size)
        return -(-size // self.k.lanes) if axis == self.lane else size

    def is_long(self, axes: Shape) -> bool:
        """Whether a processor gains by overlapping the turns of the loops over these axes."""
        return self.k.maths is MATHS and prod(map(self.extent, self.local(axes))) >= LONG_LOOP

    def coordinate(self, axis: Axis, at: Point) -> Reg:
        start = self.block[axis] * self.blocks[axis] if axis in self.blocks else self.k.integer(0)
        if axis == self.lane:
            return start + at[axis] * self.k.lanes
        return start + at.get(axis, 0)

    def remaining(self, at: Point) -> Reg | None:
        """How many lanes lie within the axis, or None if all always do."""
        assert self.lane
        size = self.lane.size
        if size % (self.extent(self.lane) * self.k.lanes) == 0 or at[self.lane] in self._whole:
            return None
        return size - self.coordinate(self.lane, at)

    def along(self, axis: Axis, at: Point, unroll: bool = False) -> Iterator[Point]:
        """Drives a Python loop whose body becomes that of a loop over the axis."""
        if unroll or (self.is_small and axis.size < FEW_LANES):
            yield from (at | {axis: self.k.integer(i)} for i in range(self.extent(axis)))
            return
        whole = self._whole_vectors() if axis == self.lane else 0
        if whole:
            with self.k.loop(0, whole) as index:
                self._whole.add(index)
                yield at | {axis: index}
        with self.k.loop(whole, self.extent(axis)) as index:
            yield at | {axis: index}

    def _whole_vectors(self) -> int:
        """The vectors before the first that some task must mask, or 0 if they are too few."""
        assert self.lane
        whole = self.lane.size % (self.extent(self.lane) * self.k.lanes) // self.k.lanes
        repays = whole >= UNMASKED_VECTORS and self.is_long((self.lane,))
        return whole if repays and not self.k.in_pieces else 0  # A long cell compiles too slowly.

    def every(self, axes: Iterable[Axis], at: Point | None = None) -> Iterator[Point]:
        """As `along`, for all the axes that the task loops over among these."""
        if not (looped := self.local(axes)):
            yield at or {}
            return
        for outer in self.along(looped[0], at or {}):
            yield from self.every(looped[1:], outer)

    def point(self, axes: Shape, position: Reg) -> Point:
        """The point at a position in the order in which loops over these axes visit them."""
        at = {}
        for axis in reversed(axes[1:]):
            at[axis], position = position % self.extent(axis), position // self.extent(axis)
        return at | dict.fromkeys(axes[:1], position)

    def complete(self, value: Value, op: str, total: "Local") -> None:
        """A hook that finishes a reduction whose terms the task's loops do not all cover."""

    def array(self, axes: Shape, copies: int = 1, vector: bool = False) -> "Local":
        size = prod(self.extent(axis) for axis in self.local(axes)) * copies
        return Local(self, self.k.array(size, vector=vector or self.is_vector(axes)), axes)


@dataclass(frozen=True)
class Local:
    """A value in the task's own memory. There may be several copies, one after another."""

    tile: Tile
    array: Array
    axes: Shape
    copy: Operand = 0

    def nth(self, copy: Operand) -> "Local":
        return replace(self, copy=copy)

    def load(self, at: Point) -> Reg:
        return self.array[self._index(at)]

    def store(self, at: Point, value: Operand) -> None:
        self.array[self._index(at)] = value

    def _index(self, at: Point) -> Operand:
        index = self.copy
        for axis in self.tile.local(self.axes):
            index = index * self.tile.extent(axis) + at[axis]
        return index


@dataclass(frozen=True)
class Global:
    """A value in a row of memory that all tasks share. `address` is that of its first entry."""

    tile: Tile
    ref: Ref
    address: Reg
    given: Reg | None = None  # If this is 0, the row reads as zeros whatever it holds.
    soon: Reg | None = None  # a row to prefetch, coordinate by coordinate as this one is used
    unless: "tuple[Reg, Global] | None" = None  # If this condition is false, that place is read.

    @property
    def axes(self) -> Shape:
        return tuple(axis for axis in self.ref.axes if axis not in self._block_axes())

    def load(self, at: Point) -> Reg:
        k = self.tile.k
        if self.unless:
            condition, other = self.unless
            chosen = self.tile.array((), vector=self.tile.is_vector(self.axes))
            for side, place in enumerate([other, replace(self, unless=None)]):
                with k.when(k.eq(k.cast(condition, "int"), side)):
                    chosen.store({}, place.load(at))
            return chosen.load({})
        value = k.load(self.address, *self.access(at))
        return k.where(self.given, value, 0.0) if self.given else value

    def otherwise(self, condition: Reg, other: "Global") -> "Global":
        """A place to read: this one if the condition holds, and else another."""
        k = self.tile.k
        if self.ref.strides != other.ref.strides:
            return replace(self, unless=(condition, other))
        address = k.where(condition, self.address, other.address)
        return replace(
            self, address=address, given=k.where(condition, self.given or 1, other.given or 1)
        )

    def store(self, at: Point, value: Operand) -> None:
        tile, k = self.tile, self.tile.k
        # Every block of an axis that the value lacks has computed it. The first one writes.
        told_apart = {*self.axes, *(self._block_axes().get(axis) for axis in self.ref.axes)}
        others = [block for axis, block in tile.block.items() if axis not in told_apart]
        with k.when(*(k.eq(block, 0) for block in others if block.known is None)):
            k.store(value, self.address, *self.access(at))

    def _block_axes(self) -> dict[Axis, Axis]:
        """The axis that counts each divided axis's blocks, and that divided axis."""
        return {block_axis(axis, block): axis for axis, block in self.tile.blocks.items()}

    def access(self, at: Point) -> tuple[Reg, str, int, Reg | None]:
        """The arguments of a load or a store, after the address."""
        tile, blocks = self.tile, self._block_axes()
        index, lane_stride = tile.k.integer(0), self.ref.stride(tile.lane)
        for axis, stride in reversed(self.ref.layout):
            where = tile.block[blocks[axis]] if axis in blocks else tile.coordinate(axis, at)
            index += where * stride
        # Among scalars, only the first in each cache line prefetches it.
        starts_line = not (tile.lane or self.ref.offset * BYTES[self.ref.dtype] % CACHE_LINE)
        if self.soon and (lane_stride == 1 or starts_line):
            tile.k.do("prefetch", [self.soon + index * BYTES[self.ref.dtype], 2])
        return index, self.ref.dtype, lane_stride, tile.remaining(at) if lane_stride else None


Place = Local | Global


def side_by_side(pairs: Iterable[tuple[Place, T]]) -> Iterator[tuple[Place, T, Point]]:
    """Drives a Python loop over the pairs and each place's points. Alike places share loops."""
    alike = defaultdict(list)
    for pair in pairs:
        alike[pair[0].tile, pair[0].tile.local(pair[0].axes)].append(pair)
    for (tile, axes), group in alike.items():
        for first in range(0, len(group), NEST_OPERATIONS):
            with tile.k.piece():
                for at in tile.every(axes):
                    yield from ((*pair, at) for pair in group[first : first + NEST_OPERATIONS])


def copy_all(pairs: Iterable[tuple[Place, Place]]) -> None:
    for source, destination, at in side_by_side(pairs):
        destination.store(at, source.load(at))


def copy(source: Place, destination: Place) -> None:
    copy_all([(source, destination)])


def fill(place: Local, value: float) -> None:
    for at in place.tile.every(place.axes):
        place.store(at, value)
