"""Loops with one axis along the lanes of a vector, and their loads and stores."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.tiles import Point
from stqla.step.value import Axis, Shape
from stqla.targets.c.places import CPlace
from stqla.targets.c.printer import CKernel
from stqla.targets.c.text import WIDEST, CNames, round_up

WIDTHS = 4, 8, WIDEST  # the lanes that a build with vectors may have
UNROLLED_AXIS = 64  # A loop over the vectors of so short an axis is spelled out.


class CTile:
    """As `codegen.tiles.Tile`, for which it stands in, but with any number of lanes. So a position
    on the lane axis counts entries, and not vectors."""

    def __init__(self, k: CKernel, lane: Axis | None) -> None:
        self.k, self.lane = k, lane
        self._strip: tuple[Reg, Reg] | None = None  # the part of the lane axis that loops cover
        self._indices: dict[Axis, str] = {}
        self._identifiers = CNames()

    def every(self, axes: Iterable[Axis], at: Point | None = None) -> Iterator[Point]:
        """Drives a Python loop whose body becomes that of loops over the axes."""
        k, at = self.k, at or {}
        if not (ordered := self.order(axes)):
            yield at
            return
        axis, *inner = ordered
        bounds: tuple[Operand, ...] = 0, axis.size, 1
        if axis == self.lane:
            bounds = *(self._strip or (0, axis.size)), k.symbol("LANES")
            if self._strip or axis.size <= UNROLLED_AXIS:
                k.write("UNROLL")
        with k.loop(*bounds) as index:  # type: ignore[arg-type]
            if index.known is None:
                if axis not in self._indices:
                    self._indices[axis] = self._identifiers.new(f"i {axis.name}")
                index.name = self._indices[axis]
            yield from self.every(inner, at | {axis: index})

    @contextmanager
    def strips(self) -> Iterator[None]:
        """A loop over a few vectors of the lane axis at a time, if any build can so divide it."""
        if not self.lane or self.lane.size % (2 * WIDEST):
            yield
            return
        width = self.k.symbol(f"STRIP({self.lane.size})")
        with self.k.loop(0, self.lane.size, width) as start:
            start.name, self._strip = "strip", (start, self.k.symbol(f"strip + {width.name}"))
            yield
        self._strip = None

    def is_vector(self, axes: Shape) -> bool:
        return self.lane in axes

    def order(self, axes: Iterable[Axis]) -> Shape:
        """The axes from the outermost loop to the innermost, which is that of the lanes."""
        return tuple(sorted(axes, key=lambda axis: axis == self.lane))

    def lanes_left(self, at: Point) -> str:
        """An expression for how many lanes lie within the axis."""
        assert self.lane
        size = self.lane.size
        return f"LEFT({at[self.lane].name}, {size})" if size % WIDEST else "LANES"


@dataclass(frozen=True)
class TilePlace:
    """A place as the loops of one tile see it."""

    tile: CTile
    place: CPlace

    @property
    def vector(self) -> bool:
        return self.tile.lane in self.place.strides

    @property
    def array(self) -> "TilePlace":
        """`codegen.ordered` asks a place's array whether it holds vectors."""
        return self

    def load(self, at: Point) -> Reg:
        k, element, index = self.tile.k, f"{self.place.array}[{{}}]", self._index(at)
        if not self.vector:
            return k.expression(element, index)
        if self._reads_whole():
            return k.expression(f"load(&{element})", index, vector=True)
        return k.expression(f"gather(&{element}, {self._lanes(at)})", index, vector=True)

    def store(self, at: Point, value: Operand) -> None:
        k, element, index = self.tile.k, f"{self.place.array}[{{}}]", self._index(at)
        if not self.vector:
            k.statement(f"{element} = {{}};", index, k.cast(value, "real"))
        elif self._writes_whole():
            k.statement(f"store(&{element}, {{}});", index, k.splat(value))
        else:
            k.statement(f"scatter(&{element}, {self._lanes(at)}, {{}});", index, k.splat(value))

    def _index(self, at: Point) -> Reg:
        k, place = self.tile.k, self.place
        start = k.symbol(place.origin) if place.origin else k.integer(0)
        strides = sorted(place.strides.items(), key=lambda pair: -pair[1])
        return sum((at[axis] * stride for axis, stride in strides), start) + place.offset

    def _along_lanes(self) -> tuple[int, int]:
        """The size and the stride."""
        assert self.tile.lane
        return self.tile.lane.size, self.place.strides[self.tile.lane]

    def _lanes(self, at: Point) -> str:
        """The stride and the count that `gather` and `scatter` take."""
        return f"{self._along_lanes()[1]}, {self.tile.lanes_left(at)}"

    def _reads_whole(self) -> bool:
        """Whether whole vectors stay within the region, in any build. Their spare lanes may read
        whatever lies there."""
        place, (size, stride) = self.place, self._along_lanes()
        end = place.offset + sum((axis.size - 1) * step for axis, step in place.strides.items()) + 1
        return stride == 1 and all(
            end + -size % lanes <= round_up(place.size, lanes if place.is_padded else 1)
            for lanes in WIDTHS
        )

    def _writes_whole(self) -> bool:
        """Whether spare lanes, if there are any, would write only to padding."""
        size, stride = self._along_lanes()
        owns_padding = self.place.is_padded and size == self.place.size
        return stride == 1 and (owns_padding or size % WIDEST == 0)
