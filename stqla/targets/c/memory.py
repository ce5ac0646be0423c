"""Collects what the C declares: constants, members of the state's struct, and local arrays."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stqla.step.value import Shape, Value, count
from stqla.targets.c.places import STEP, CPlace
from stqla.targets.c.text import CNames, comment, described, padded, round_up, table, times

# A call works on local copies of small states, up to a total. Both count floats.
SMALL_STATE, MOST_COPIED = 256, 4096
# A call aligns a large state within its member, which has as many spare floats as `to_boundary`
# in helpers.template may skip.
LARGE_STATE, SPARE = 1024, 15
MOST_ENTRIES = 2**31 - 1  # in an array, whose indices are ints
STACK_FLOATS = 32768  # 128 KB. Arrays beyond this go into the caller's struct.
# The longest window whose arrays fit on the stack is taken. With fewer steps than the last, the
# products would wait for their weights.
WINDOWS = 48, 36, 24


@dataclass(eq=False)
class LocalArray:
    """Working memory for one step, or with a `last_stage`, for each step of a window."""

    name: str
    length: str  # for each step
    floats: int  # the same, in the build with the widest vectors
    last_stage: int | None = None  # that reads it
    reuses: "LocalArray | None" = None  # one that is no longer needed, whose memory it takes
    offset: int | None = None  # in the struct's member `work`, if the stack has no room for it

    @property
    def row(self) -> str:
        """Its part for the current step."""
        return self.name if self.last_stage is None else f"{self.name}[{STEP}]"

    def room(self, window: int) -> int:
        return round_up(self.floats * (1 if self.last_stage is None else window))

    def declaration(self) -> str:
        name, row, work = self.name, f"[{self.length}]", f"&work[{self.offset}]"
        if self.reuses:
            return f"float (*{name}){row} = {self.reuses.name};"
        if self.offset is None:
            steps = "" if self.last_stage is None else "[WINDOW]"
            return f"{'ALIGNED ' * (self.floats > 1)}float {name}{steps}{row};"
        if self.last_stage is None:
            return f"float *{name} = {work};"
        return f"float (*{name}){row} = (float (*){row}){work};"


class Allotment(NamedTuple):
    window: int  # its steps
    stack: int  # floats
    work: int  # floats in the struct's member of that name


class StateMember(NamedTuple):
    """A member of the caller's struct."""

    name: str
    order: Shape  # of the axes, within each of the steps that it holds
    is_copied: bool = False  # whether a local array of its name stands in for it during a call
    position: str = ""  # for a delay line, the member that says where it is read and then written
    shift: str = ""  # for a large state, the member that says where it starts


@dataclass
class CMemory:
    identifiers: CNames
    weights: dict[str, np.ndarray]
    constants: list[str] = field(default_factory=list)  # lines of C
    states: dict[Value, StateMember] = field(default_factory=dict)
    generators: list[str] = field(default_factory=list)  # members that make noise
    turns: list[str] = field(default_factory=list)  # members that say which way a matrix is read
    arrays: list[LocalArray] = field(default_factory=list)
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
        self.constants += ["", *comment(f"From {described(title, order)}")]
        self.constants += table(f"ALIGNED float {name}[{padded_length(order)}]", entries)
        return CPlace.of(name, order, is_padded=entries.size > 1)

    def state(self, past: Value, order: Shape) -> CPlace:
        label, size = past.label, count(order)
        if label.length * size > MOST_ENTRIES:
            raise ValueError(f"cannot write {label.name} as C: its state has 2**31 floats or more")
        name = self.identifiers.new(label.name + (f" lag{label.lag}" if label.lag > 1 else " past"))
        if past.is_line:
            position = self.identifiers.new(f"{name} at")
            self.states[past] = StateMember(name, order, position=position)
            return CPlace.of(f"state->{name}", order, origin=f"state->{position}{times(size)}")
        if size >= LARGE_STATE:
            shift = self.identifiers.new(f"{name} shift")
            self.states[past] = StateMember(name, order, shift=shift)
            return CPlace.of(name, order)
        if size > SMALL_STATE or self.copied + round_up(size) > MOST_COPIED:
            self.states[past] = StateMember(name, order)
            return CPlace.of(f"state->{name}", order)
        self.states[past] = StateMember(name, order, is_copied=True)
        self.copied += round_up(size)
        return CPlace.of(name, order, is_padded=size > 1)

    def local(self, name: str, length: str, floats: int, stages: range | None = None) -> LocalArray:
        """With `stages`, it holds a whole window while those run."""
        array = LocalArray(self.identifiers.new(name), length, floats)
        if stages:
            array.last_stage = stages[-1]
            for other in self.arrays:
                is_free = other.last_stage is not None and other.last_stage < stages.start
                if is_free and not other.reuses and other.length == length:
                    array.reuses, other.last_stage = other, array.last_stage
                    break
        self.arrays.append(array)
        return array

    def allot(self, taken: int) -> Allotment:
        """Chooses the window, and moves the largest arrays off the stack until the rest fit.
        Other things have `taken` some floats of it."""
        owners = [array for array in self.arrays if not array.reuses]
        stack, work = self.copied + taken, 0
        fitting = (w for w in WINDOWS if stack + sum(a.room(w) for a in owners) <= STACK_FLOATS)
        window = next(fitting, WINDOWS[-1])
        for array in sorted(owners, key=lambda array: array.room(window)):
            if stack + array.room(window) <= STACK_FLOATS:
                stack += array.room(window)
            else:
                array.offset, work = work, work + array.room(window)
        return Allotment(window, stack, work)


def padded_length(order: Shape) -> str:
    """That of an array which is read by whole vectors, unless it is a scalar."""
    return padded(count(order)) if count(order) > 1 else "1"
