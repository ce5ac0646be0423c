"""A strided array in memory, loops over its axes, and the copies and sums between two arrays."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES
from stqla.step.value import Axis
from stqla.targets.cpu.microkernel import transposed

Position = Mapping[Axis, Operand]
COPIED_VECTORS = 8  # in each turn of a loop


class BlockKernel(Kernel):
    """Each of its nests is a piece, so that equal ones are compiled once."""

    def __init__(self, name: str, real: str, lanes: int, registers: int) -> None:
        super().__init__(name, real, lanes, MATHS)
        self.in_pieces, self.registers = True, registers

    @contextmanager
    def piece(self) -> Iterator[None]:
        """The arrays of a piece are its registers, so they must not be moved to the heap."""
        earlier = len(self.arrays)
        with super().piece():
            yield
        del self.arrays[earlier:]


@dataclass(frozen=True)
class Strided:
    """It is constant along axes that it lacks. Strides and the offset count elements."""

    base: Reg
    strides: Mapping[Axis, Operand]
    dtype: str
    offset: int = 0
    ahead: Reg | None = None  # the bytes from it to a like block that will be needed next

    @classmethod
    def of(cls, base: Reg, like: Ref, offset: int = 0) -> "Strided":
        """One with the strides and the dtype of a place, but its own start."""
        return cls(base, dict(zip(like.axes, like.strides, strict=True)), like.dtype, offset)

    @property
    def unit(self) -> Axis | None:
        """The axis along which its entries lie side by side."""
        return next((a for a, stride in self.strides.items() if stride == 1 and a.size > 1), None)

    def at(self, position: Position) -> "Strided":
        """The block that starts there."""
        base, offset = self.base, self.offset
        for axis, index in position.items():
            shift = index * self.strides.get(axis, 0)
            shift = shift.known if isinstance(shift, Reg) and shift.known is not None else shift
            if isinstance(shift, Reg):
                base += shift * BYTES[self.dtype]
            else:
                offset += int(shift)
        return replace(self, base=base, offset=offset)

    def without(self, axes: Container[Axis]) -> "Strided":
        """Its first part along those axes."""
        return replace(self, strides={a: s for a, s in self.strides.items() if a not in axes})

    def repeated(self, axis: Axis, stride: Operand, ahead: Reg | None = None) -> "Strided":
        """It and the like blocks that follow it, along a new outermost axis."""
        return replace(self, strides={axis: stride, **self.strides}, ahead=ahead)

    def rebased(self) -> "Strided":
        """With no offset, so that code for it also serves other blocks of its shape."""
        return replace(self, base=self.base + self.offset * BYTES[self.dtype], offset=0)

    def renamed(self, old: Axis, new: Axis) -> "Strided":
        return replace(self, strides={new if a == old else a: s for a, s in self.strides.items()})

    def mirrored(self, *axes: Axis) -> "Strided":
        """With those axes from last to first."""
        strides = {a: -stride if a in axes else stride for a, stride in self.strides.items()}
        return replace(self.at({axis: axis.size - 1 for axis in axes}), strides=strides)

    def load(self, lane: Axis | None = None, count: int | None = None) -> Reg:
        """Its first entry, or a vector of them if it has the lane axis."""
        return self.base.m.load(self.base, *self._access(lane, count))

    def store(self, value: Operand, lane: Axis | None = None, count: int | None = None) -> None:
        self.base.m.store(value, self.base, *self._access(lane, count))

    def _access(self, lane: Axis | None, count: int | None) -> tuple[int, str, int, int | None]:
        vector = lane in self.strides
        return self.offset, self.dtype, int(vector), count if vector else None


def every(k: Kernel, axes: Iterable[Axis]) -> Iterator[Position]:
    """Drives a Python loop whose body becomes that of loops over the axes."""
    if not (axes := list(axes)):
        yield {}
        return
    with k.loop(0, axes[0].size) as index:
        yield from ({axes[0]: index, **inner} for inner in every(k, axes[1:]))


def stretches(k: Kernel, size: int, most: int) -> Iterator[tuple[Reg, int]]:
    """As `every`, for the start and the length of each stretch of a range. The last is shorter."""
    whole = size - size % most
    if whole:
        with k.loop(0, whole, most) as start:
            yield start, most
    if whole < size:
        yield k.integer(whole), size - whole


def copy(k: Kernel, source: Strided, destination: Strided) -> None:
    """Touches nothing outside either, and converts between their dtypes."""
    source, destination = source.rebased(), destination.rebased()
    read, written = source.unit, destination.unit
    with k.piece():
        if written and (read == written or written not in source.strides):
            _copy_rows(k, source, destination, written)
        elif read and written and 2 * min(read.size, written.size) >= k.lanes:
            _copy_squares(k, source, destination, read, written)
        else:
            for at in every(k, sorted(destination.strides, key=lambda axis: axis.size)):
                destination.at(at).store(source.at(at).load())


def _copy_rows(k: Kernel, source: Strided, destination: Strided, lane: Axis) -> None:
    for at in every(k, (axis for axis in destination.strides if axis != lane)):
        for start, length in stretches(k, lane.size, COPIED_VECTORS * k.lanes):
            rows = [block.at({**at, lane: start}) for block in (source, destination)]
            for i in range(0, length, k.lanes):
                old, new = (row.at({lane: i}) for row in rows)
                new.store(old.load(lane, length - i), lane, length - i)


def _copy_squares(
    k: Kernel, source: Strided, destination: Strided, read: Axis, written: Axis
) -> None:
    """Transposes squares of as many vectors as each has lanes."""
    for at in every(k, (axis for axis in destination.strides if axis not in (read, written))):
        for top, height in stretches(k, written.size, k.lanes):
            for left, width in stretches(k, read.size, k.lanes):
                old, new = (b.at({**at, written: top, read: left}) for b in (source, destination))
                rows = [old.at({written: i}).load(read, width) for i in range(height)]
                square = transposed(k, rows + rows[-1:] * (k.lanes - height))
                for i, vector in enumerate(square[:width]):
                    new.at({read: i}).store(vector, written, height)


def add_up(k: Kernel, parts: Strided, total: Strided) -> None:
    """Sums over the axes that the total lacks, in a fixed order."""
    lane = total.unit if total.unit == parts.unit else None
    along = lane or Axis("", 1)  # Without a common lane axis, each entry is a stretch of its own.
    with k.piece():
        for at in every(k, (axis for axis in total.strides if axis != lane)):
            for start, length in stretches(k, along.size, COPIED_VECTORS * k.lanes):
                corner, shifts = {**at, along: start}, range(0, length, k.lanes)
                sums = k.array(len(shifts), vector=bool(lane))
                for n in range(sums.size):
                    sums[n] = 0.0
                for which in every(k, (a for a in parts.strides if a not in total.strides)):
                    for n, i in enumerate(shifts):
                        sums[n] += parts.at(corner).at(which).at({along: i}).load(lane, length - i)
                for n, i in enumerate(shifts):
                    total.at(corner).at({along: i}).store(sums[n], lane, length - i)
