"""Says where a value lies, in the terms of a C array."""

from dataclasses import dataclass, replace

from stqla.step.value import Axis, Shape, Value, count, strides_of

# The current step, counted from the start of the window and from that of the call.
STEP, STEP_OF_CALL = "t", "(done + t)"


@dataclass(frozen=True)
class CPlace:
    """A value within a region of `size` floats, which starts at `array[origin]`."""

    array: str
    size: int
    strides: dict[Axis, int]  # of the axes that have more than one entry
    is_padded: bool = False  # whether the region goes on to the end of its last vector
    origin: str = ""
    offset: int = 0  # of the value, within the region
    step_stride: str = ""  # from one step's region to the next, where there is one for each

    @staticmethod
    def of(
        array: str, order: Shape, is_padded: bool = False, origin: str = "", step_stride: str = ""
    ) -> "CPlace":
        """A value that fills its region, in row-major order."""
        return CPlace(array, count(order), _row_major(order), is_padded, origin, 0, step_stride)

    def viewed(self, axes: Shape) -> "CPlace":
        return replace(self, strides=_row_major(axes))

    def sliced(self, axis: Axis, offset: int, own: Shape) -> "CPlace":
        """The entries from `offset` on, under their `own` axes in the place of `axis`."""
        stride = self.strides.get(axis, 0)
        others = {other: step for other, step in self.strides.items() if other != axis}
        strides = others | _row_major(own, stride)
        return replace(self, strides=strides, offset=self.offset + offset * stride)

    def start_of(self, past: Value) -> "CPlace":
        """Where a state finds its first value, if this holds one step of the state's name.

        All steps start alike, so an axis that strides over them stands still.
        """
        _, offset, strides = past.part
        pairs = zip(past.axes, strides, strict=True)
        moving = {axis: stride for axis, stride in pairs if axis.size > 1 and stride < self.size}
        return replace(self, strides=moving, offset=offset % self.size)

    @property
    def address(self) -> str:
        index = " + ".join(str(part) for part in (self.origin, self.offset) if part)
        return f"&{self.array}[{index}]" if index else self.array

    @property
    def window_address(self) -> str:
        """The address at the first step of the window."""
        return self.address.replace(f"[{STEP}]", "[0]").replace(STEP_OF_CALL, "done")


def _row_major(axes: Shape, last: int = 1) -> dict[Axis, int]:
    pairs = zip(axes, strides_of(axes, last), strict=True)
    return {axis: stride for axis, stride in pairs if axis.size > 1}
