"""Where each value lies: in a constant, the state, a local array or the caller's memory."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stqla.step.value import Axis, Shape, Value, count, strides_of
from stqla.targets.c.text import CNames, comment, padded, round_up, table

# A call works on its own copies of small states, up to a total.
SMALL_STATE, MOST_COPIED = 256, 4096
MOST_ENTRIES = 2**31 - 1  # in an array, whose indices are ints


@dataclass(frozen=True)
class CPlace:
    """A value within a region of `size` floats, which starts at `array[origin]`.

    A region that `is_padded` goes on to the end of its last vector.
    """

    array: str
    size: int
    strides: dict[Axis, int]
    is_padded: bool = False
    origin: str = ""
    offset: int = 0
    step: str = ""  # how far the next step's entries are, if it has them

    @staticmethod
    def of(
        array: str, order: Shape, is_padded: bool = False, origin: str = "", step: str = ""
    ) -> "CPlace":
        return CPlace(array, count(order), _row_major(order), is_padded, origin, step=step)

    def viewed(self, axes: Shape) -> "CPlace":
        return replace(self, strides=_row_major(axes))

    def sliced(self, axis: Axis, offset: int, own: Shape) -> "CPlace":
        stride = self.strides.get(axis, 0)
        others = {other: step for other, step in self.strides.items() if other != axis}
        strides = others | _row_major(own, stride)
        return replace(self, strides=strides, offset=self.offset + offset * stride)

    @property
    def address(self) -> str:
        index = " + ".join(str(part) for part in (self.origin, self.offset) if part)
        return f"&{self.array}[{index}]" if index else self.array


def _row_major(axes: Shape, last: int = 1) -> dict[Axis, int]:
    pairs = zip(axes, strides_of(axes, last), strict=True)
    return {axis: stride for axis, stride in pairs if axis.size > 1}


@dataclass(eq=False)
class LocalArray:
    """Working memory for one step, or with a `last_stage`, for each step of a window."""

    name: str
    length: str
    floats: int  # for each step, in the widest build
    last_stage: int | None = None
    shares: "LocalArray | None" = None  # one that is no longer needed, whose memory it takes

    @property
    def row(self) -> str:
        return self.name if self.last_stage is None else f"{self.name}[t]"


class StateField(NamedTuple):
    """A member of the caller's struct. A delay line has `order` for each of its steps."""

    name: str
    order: Shape
    is_copied: bool = False  # whether a local array of its name stands in for it during a call
    position: str = ""  # the member that says where a delay line is read and then written


@dataclass
class CMemory:
    """A weight or a state gets its order of axes from the first loop that uses it."""

    identifiers: CNames
    weights: dict[str, np.ndarray]
    constants: list[str] = field(default_factory=list)
    fields: dict[Value, StateField] = field(default_factory=dict)
    arrays: list[LocalArray] = field(default_factory=list)
    generators: list[str] = field(default_factory=list)
    turns: list[str] = field(default_factory=list)  # members that say which way a matrix is read
    copied: int = 0  # floats in the local copies of states

    def generator(self, noise: Value) -> str:
        """Each draw has its own, so that its numbers do not depend on how calls cut the steps."""
        self.generators.append(self.identifiers.new(f"{noise.label.name} generator"))
        return self.generators[-1]

    def constant(self, parameter: Value, order: Shape) -> CPlace:
        title = parameter.label.name.partition("\n")[0]
        name = self.identifiers.new(title)
        array = self.weights[parameter.label.name].reshape([axis.size for axis in parameter.axes])
        entries = array.transpose([*map(parameter.axes.index, order)]).ravel()
        length = padded(entries.size) if entries.size > 1 else 1
        self.constants += ["", *comment(f"From {described(title, order)}")]
        self.constants += table(f"ALIGNED float {name}[{length}]", entries)
        return CPlace.of(name, order, entries.size > 1)

    def state(self, past: Value, order: Shape) -> CPlace:
        new, lag, size = self.identifiers.new, past.label.lag, count(order)
        name = new(past.label.name + (f" lag{lag}" if lag > 1 else " past"))
        if past.label.length * size > MOST_ENTRIES:
            raise ValueError(
                f"cannot write {past.label.name} as C: its state has 2**31 floats or more"
            )
        if past.is_line:
            self.fields[past] = StateField(name, order, position=(at := new(f"{name} at")))
            return CPlace.of(f"state->{name}", order, origin=f"state->{at}" + times(size))
        if size > SMALL_STATE or self.copied + round_up(size) > MOST_COPIED:
            self.fields[past] = StateField(name, order)
            return CPlace.of(f"state->{name}", order)
        self.fields[past] = StateField(name, order, is_copied=True)
        self.copied += round_up(size)
        return CPlace.of(name, order, size > 1)

    def local(self, name: str, length: str, floats: int, stages: range | None = None) -> LocalArray:
        """With `stages`, it holds a whole window while those run."""
        array = LocalArray(
            self.identifiers.new(name), length, floats, stages[-1] if stages else None
        )
        for other in self.arrays if stages else ():
            is_free = stages and other.last_stage is not None and other.last_stage < stages.start
            if is_free and not other.shares and other.length == length:
                array.shares, other.last_stage = other, array.last_stage
                break
        self.arrays.append(array)
        return array


def times(size: int) -> str:
    return f" * {size}" * (size > 1)


def described(name: str, axes: Shape) -> str:
    sizes = ", ".join(f"{a.name} = {a.size}" if a.name[:1] != "#" else str(a.size) for a in axes)
    return f"{name}: {sizes}" if axes else name
