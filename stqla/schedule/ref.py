"""Where a value lives: a buffer, and an offset and strides within each of its rows."""

from dataclasses import dataclass, replace
from functools import cached_property

from stqla.schedule.signature import BYTES, Role
from stqla.step.value import Axis, DType, Shape, count, strides_of


@dataclass(frozen=True)
class Ref:
    """By default a value fills its buffer's rows, in row-major order. Sizes are in elements."""

    role: Role
    axes: Shape
    dtype: DType
    # For a tensor of the caller's, its position among the signature's ports. For any other buffer,
    # the bytes that one row of each earlier buffer of its role takes up.
    slot: int
    pitch: int = 0  # from one row to the next, where the caller does not say
    offset: int = 0  # into the row
    strides: tuple[int, ...] = ()  # for each axis
    span: int = 0  # of all that the buffer holds for one step of one row
    ahead: bool = False  # whether it is the place of a ring's or a delay line's next value
    length: int = 1  # the steps that a delay line holds
    initial: "Ref | None" = None  # what a delay line holds before the call

    def __post_init__(self) -> None:
        object.__setattr__(self, "strides", self.strides or strides_of(self.axes))
        object.__setattr__(self, "span", self.span or count(self.axes))

    @property
    def row_bytes(self) -> int:
        return self.span * BYTES[self.dtype]

    @property
    def start(self) -> int:
        """The bytes before its first entry, where all buffers of its role share their rows."""
        return self.slot + self.offset * BYTES[self.dtype]

    @cached_property
    def buffer(self) -> "Ref":
        """A key that is equal for all the values that lie in the same buffer."""
        return replace(self, axes=(), strides=(), offset=0, ahead=False)

    @property
    def is_fixed(self) -> bool:
        """Whether all steps and rows find the same value there."""
        return self.role in (Role.WEIGHT, Role.ONCE)

    @property
    def is_contiguous(self) -> bool:
        """Whether its entries lie in row-major order, with no gaps."""
        return self._runs() in ([], [(count(self.axes), 1)])

    @property
    def is_compact(self) -> bool:
        """Whether its entries lie in some order with no gaps."""
        return self.reordered(tuple(axis for axis, _ in self.layout)).is_contiguous

    @property
    def layout(self) -> list[tuple[Axis, int]]:
        """Each axis and its stride, outermost first."""
        return sorted(zip(self.axes, self.strides, strict=True), key=lambda pair: -pair[1])

    def stride(self, axis: Axis | None) -> int:
        """0 for an axis that it lacks."""
        return self.strides[self.axes.index(axis)] if axis in self.axes else 0

    def reordered(self, axes: Shape) -> "Ref":
        """The same place, with its axes listed in another order."""
        return replace(self, axes=axes, strides=tuple(map(self.stride, axes)))

    def sliced(self, axis: Axis, start: int, axes: Shape) -> "Ref":
        """The place of a slice, which has these axes."""
        at, stride = self.axes.index(axis), self.stride(axis)
        new = axes[at : at + 1 + len(axes) - len(self.axes)]
        strides = self.strides[:at] + strides_of(new, stride) + self.strides[at + 1 :]
        return replace(self, axes=axes, strides=strides, offset=self.offset + start * stride)

    def viewed(self, axes: Shape) -> "Ref | None":
        """The same entries in row-major order under other axes, if strides can describe that."""
        runs, strides = self._runs(), []
        left = stride = 1
        for axis in reversed(axes):
            if left == 1 and axis.size > 1:
                left, stride = runs.pop()
            if left % axis.size:
                return None
            strides.append(stride)
            left, stride = left // axis.size, stride * axis.size
        return replace(self, axes=axes, strides=tuple(reversed(strides)))

    def _runs(self) -> list[tuple[int, int]]:
        """The size and the stride of each run of axes that could be a single one."""
        runs: list[tuple[int, int]] = []
        for axis, stride in zip(self.axes, self.strides, strict=True):
            if axis.size > 1:
                goes_on = runs and runs[-1][1] == axis.size * stride
                runs.append((axis.size * (runs.pop()[0] if goes_on else 1), stride))
        return runs
