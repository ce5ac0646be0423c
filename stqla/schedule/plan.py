"""A plan: the passes that run a program, and the memory between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from stqla.ir.nodes import Axes
from stqla.step.program import Value

BYTES = {"bool": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8, "i64": 8}


@dataclass(frozen=True)
class Target:
    """What a plan needs to know of the machine that will run it."""

    dtype: str  # of sequences, matrices and products
    lanes: int  # coordinates in a vector
    tiles: int  # vectors in a task, at most, where there is a choice
    matrix_tiles: int  # the same, for a task that also loops over other axes
    interval: int  # steps between checkpoints

    @property
    def real(self) -> str:
        """The dtype of arithmetic, states and all other weights."""
        return "f64" if self.dtype == "f64" else "f32"


class Role(IntEnum):
    # The caller's tensors.
    SEQUENCE = auto()  # a row for each step and batch entry
    STATE = auto()  # a row for each batch entry
    WEIGHT = auto()  # a weight, or a matrix's gradient
    # Kept from the forward run for the backward one.
    SAVED = auto()  # a row for each step and batch entry
    CHECKPOINT = auto()  # the same, for each interval
    # Dead once the call returns.
    SCRATCH = auto()  # the same, for each step of one chunk
    RING = auto()  # the state of a dense loop at even steps, then at odd ones
    TOTAL = auto()  # a row for each batch entry
    SEGMENT = auto()  # the same, for each segment of a sweep that is split in time


KEPT = (Role.SAVED, Role.CHECKPOINT)
WORKING = (Role.SCRATCH, Role.RING, Role.TOTAL)


@dataclass(frozen=True)
class Ref:
    """Where a value lives."""

    role: Role
    axes: Axes  # their order within a row
    dtype: str
    # For the caller's, a position in `Plan.arguments`. For the others, the bytes that each row of
    # the role's earlier buffers takes up.
    slot: int
    pitch: int = 0  # elements from one row to the next, where the caller does not say
    ahead: bool = False  # a ring, at the next step


@dataclass(frozen=True)
class Carried:
    """A state that a sweep holds. One that it replays has only a checkpoint."""

    next: Value
    checkpoint: Ref | None
    initial: Ref | None = None
    final: Ref | None = None


@dataclass(frozen=True)
class Sweep:
    """Coordinatewise work and sums, over a stretch of steps. A task takes one row of the batch,
    and one block of each axis in `blocks`. It covers the other axes whole."""

    values: list[Value]
    loads: dict[Value, Ref]
    stores: list[tuple[Value, Ref]]
    lane: str | None
    states: dict[Value, Carried] = field(default_factory=dict)
    replays: dict[Value, Carried] = field(default_factory=dict)
    totals: list[tuple[Value, Ref]] = field(default_factory=list)
    blocks: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Product:
    """result (+)= matrix @ operand, for each row. With `per`, there are that many side by side."""

    result: Ref
    matrix: Ref
    operand: Ref
    per: int
    height: int  # of the result
    width: int  # of the operand
    transposed: bool
    adds: bool


@dataclass(frozen=True)
class Products:
    """Products that read none of each other's results."""

    each: list[Product]


@dataclass(frozen=True)
class Gradients:
    """Products run the other way: matrix (+)= the sum over rows of result ⊗ operand."""

    each: list[Product]


@dataclass(frozen=True)
class Loop:
    """A dense loop: all its passes run for one step before any runs for the next."""

    enter: list[Sweep]  # run at the first step of the call, before the body
    body: list["Pass"]  # only sweeps with no states, and products
    leave: list[Sweep]  # run at the last step of the call, after the body


Pass = Sweep | Products | Gradients | Loop


@dataclass(frozen=True)
class Plan:
    """Time is cut into chunks of whole intervals. Every pass runs on a chunk before the next chunk
    starts, so that what they hand on stays in cache. One chunk may cover it all."""

    target: Target
    sizes: dict[str, int]
    backwards: bool
    passes: list[Pass]
    # The caller's tensors: inputs, weights, the initial and then the final `states`, outputs, and
    # the gradients of `matrices`.
    arguments: list[Ref]
    row_bytes: dict[Role, int]
    states: list[Value]
    outputs: Sequence[Value]
    totals: list[tuple[Value, Ref]]  # a weight, and a part of its gradient for each row
    matrices: dict[Value, int]  # those that get a gradient, and their positions among the weights
    saved: dict[Value, Ref]  # all that the forward run saves, whether or not this plan reads it

    def rows(self, role: Role, steps: Any, batch: Any, chunk: Any) -> Any:
        """The rows in each buffer of a role. Any kind of integer will do, here and below."""
        if role is Role.CHECKPOINT:
            # Rounding up exactly would tie an exported program to one length.
            return (steps // self.target.interval + 2) * batch
        if role is Role.SAVED:
            return steps * batch
        return {Role.SCRATCH: chunk, Role.RING: 2, Role.TOTAL: 1}[role] * batch

    def extent(self, roles: tuple[Role, ...], steps: Any, batch: Any, chunk: Any = 0) -> Any:
        """The bytes that the buffers of these roles take up."""
        return sum(self.row_bytes[role] * self.rows(role, steps, batch, chunk) for role in roles)

    def kept_bytes(self, steps: Any, batch: Any) -> Any:
        """With room at the end for a runner's note of how it laid the rows out."""
        return self.extent(KEPT, steps, batch) + 8

    def offset(self, ref: Ref, steps: Any, batch: Any, chunk: Any) -> Any:
        """The byte at which a buffer starts, within the kept memory or the working memory."""
        roles = KEPT if ref.role in KEPT else WORKING
        earlier = self.extent(roles[: roles.index(ref.role)], steps, batch, chunk)
        return earlier + ref.slot * self.rows(ref.role, steps, batch, chunk)


def block_axis(axis: str, block: int) -> str:
    """The axis that counts the blocks of another. Sums that span tasks are stored along it."""
    return f"{axis}#{block}"
