"""What a compiled program takes and gives. It is plain data, so it can leave the process."""

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from stqla.step.program import Program
from stqla.step.value import DType, Value, count

BYTES = {"bool": 1, "u8": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8, "i64": 8}


class Role(IntEnum):
    """A kind of memory."""

    # The caller's tensors.
    SEQUENCE = auto()  # a row for each step and batch entry
    STATIC = auto()  # a row for each batch entry, which all steps read. Plans never see this.
    STATE = auto()  # a row for each batch entry
    LENGTHS = auto()  # a whole number for each batch entry
    WEIGHT = auto()  # a parameter, or its gradient
    KEPT = auto()  # bytes that the forward run keeps for the backward one
    # The parts of those bytes.
    SAVED = auto()  # a row for each step and batch entry
    CHECKPOINT = auto()  # a row for each interval of steps and batch entry
    BOUNDARY = auto()  # the same for each chunk of a linear memory, if a target wants these apart
    # Working memory, which is dead once the call returns.
    SCRATCH = auto()  # a row for each step of one window and batch entry
    RING = auto()  # the state of a dense loop at even steps, then at odd ones
    LINE = auto()  # the ring buffer of a delay line, for each batch entry
    TOTAL = auto()  # each batch entry's part of a sum over all steps
    ONCE = auto()  # a single row, for a value that is computed before or after the steps
    SEGMENT = auto()  # a row for each segment of a sweep that is split in time, and batch entry


KEPT_PARTS = (Role.SAVED, Role.CHECKPOINT, Role.BOUNDARY)
WORKING = (Role.SCRATCH, Role.RING, Role.LINE, Role.TOTAL, Role.ONCE)
# What a kernel is told of each of the caller's tensors, besides its address: strides in elements,
# and whether a state is given. One that is not reads as zeros.
DESCRIBED_BY = {
    Role.SEQUENCE: ("step", "row"),
    Role.STATE: ("row", "given"),
    Role.LENGTHS: ("row",),
    Role.WEIGHT: (),
    Role.KEPT: (),
}
NOTE_BYTES = 8  # at the end of the kept bytes, for a target's note of how it laid the rows out


class Footprint(NamedTuple):
    """The memory that a call needs. Its methods also take a kernel's integers, and symbolic ones.
    `chunk` is the number of steps in a window."""

    row_bytes: dict[Role, int]  # of all buffers of a role together
    interval: int  # steps between checkpoints
    boundary: int = 1  # steps between the rows of `Role.BOUNDARY`

    def spacing(self, role: Role) -> int | None:
        """The steps from one row of checkpoints to the next. None for any other role."""
        return {Role.CHECKPOINT: self.interval, Role.BOUNDARY: self.boundary}.get(role)

    def rows(self, role: Role, steps: Any, batch: Any, chunk: Any) -> Any:
        if spacing := self.spacing(role):
            # Rounding up exactly would tie an exported program to one length.
            return (steps // spacing + 2) * batch
        each = {Role.SAVED: steps, Role.SCRATCH: chunk, Role.RING: 2}.get(role, 1)
        return 1 if role is Role.ONCE else each * batch

    def extent(self, roles: Iterable[Role], steps: Any, batch: Any, chunk: Any = 0) -> Any:
        """The bytes that the buffers of these roles take up."""
        return sum(self.row_bytes[role] * self.rows(role, steps, batch, chunk) for role in roles)

    def kept_bytes(self, steps: Any, batch: Any) -> Any:
        return self.extent(KEPT_PARTS, steps, batch) + NOTE_BYTES


class Port(NamedTuple):
    """One of the caller's tensors."""

    role: Role
    name: str  # the cell's own, or else a word for what it is
    shape: tuple[int, ...]  # without time and batch
    dtype: DType


class Signature(NamedTuple):
    """A program reads its inputs, parameters and initial states, and writes its outputs, final
    states and gradients, each in that order. Kept bytes come last on their side."""

    reads: tuple[Port, ...]
    writes: tuple[Port, ...]
    backwards: bool = False
    footprint: Footprint = Footprint({}, 1)

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.reads + self.writes

    @property
    def trains(self) -> bool:
        """Whether it is a backward run, or a forward one that saves for that."""
        return any(port.role is Role.KEPT for port in self.ports)

    @property
    def kept_slot(self) -> int:
        """The position among the ports of the kept bytes, if there are any."""
        return len(self.reads if self.backwards else self.ports) - 1

    def final_slot(self, state: Port) -> int:
        """The position among the ports at which a state is written."""
        return self.ports.index(state, len(self.reads))


def signature_of(program: Program) -> Signature:
    """The signature with no kept bytes. An input that stands for a saved value has no port."""
    inputs = [_input(value) for value in program.inputs if value.label.role != "stand-in"]
    parameters = [_weight(value.label.name, value) for value in program.parameters]
    states = [_entry(name, pasts[0]) for name, pasts in program.entries.items()]
    outputs = [_sequence(name, value) for name, value in program.outputs.items()]
    gradients = [_weight(name, value) for name, value in program.gradients.items()]
    return Signature((*inputs, *parameters, *states), (*outputs, *states, *gradients))


def _input(value: Value) -> Port:
    role, name, *_ = value.label
    if role == "live":
        return Port(Role.LENGTHS, "lengths", (), "i64")
    if role in ("reset", "age"):
        return Port(Role.SEQUENCE, role, (), value.dtype)
    return _sequence(name if role == "named" else f"a {role} of {name}", value)


def _entry(name: str, oldest: Value) -> Port:
    lag, shape = oldest.label.lag, oldest.part.shape
    return Port(Role.STATE, name, (lag, *shape) if lag > 1 else shape, oldest.dtype)


def _sequence(name: str, value: Value) -> Port:
    return Port(Role.SEQUENCE, name, (count(value.axes),), value.dtype)


def _weight(name: str, value: Value) -> Port:
    return Port(Role.WEIGHT, name, tuple(axis.size for axis in value.axes), value.dtype)
