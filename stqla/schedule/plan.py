"""A plan: the passes that run a program, and the memory between them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role, Signature
from stqla.step.chunk import Chunked
from stqla.step.ports import Chunker
from stqla.step.value import Axis, DType, Value

T = TypeVar("T")


class Hardware(NamedTuple):
    """What a plan needs to know of the processor that will run it."""

    real: DType  # of arithmetic
    lanes: int  # coordinates in a vector
    vectors: int  # in a task, at most, where there is a choice
    matrix_vectors: int  # the same, for a task that also loops over other axes
    interval: int  # steps between checkpoints
    half: bool = False  # whether the outputs are rounded to half precision
    # Up to this many operations of a step are better done as scalars than by a pass through memory.
    scalar_work: int = 0
    spacing: int = (
        1  # the largest stride between columns at which a product reads a matrix in place
    )
    gathers: bool = False  # whether it costs little to load lanes that are not side by side
    chunker: Chunker | None = None
    chunk_checkpoints: Role = Role.CHECKPOINT  # where the loops that it chunks keep theirs
    retile: "Callable[[Sweep], Sweep] | None" = None  # may change each sweep's blocks
    paired: bool = False  # whether products round their factors to bfloat16, two to an element
    half_matrices: DType | None = None  # a dtype that products widen as they read a matrix
    exact_division: bool = False  # whether a GPU must round divisions and square roots correctly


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
    lane: Axis | None  # the axis that lies along the lanes of a vector
    states: dict[Value, Carried] = field(default_factory=dict)
    replays: dict[Value, Carried] = field(default_factory=dict)
    totals: list[tuple[Value, Ref]] = field(default_factory=list)
    blocks: dict[Axis, int] = field(default_factory=dict)
    # If this is not 0, the sweep copies a delay line to the final state, and has a step for each
    # of the steps that the line holds.
    drains: int = 0
    spread: Axis | None = None  # an axis of which each group of lanes takes a part

    @property
    def lines(self) -> list[Value]:
        """The delay lines that it reads."""
        return [value for value, ref in self.loads.items() if ref.role is Role.LINE]

    @property
    def has_partial_sums(self) -> bool:
        """Whether each of its tasks stores only its own part of some sum."""
        parts = {block_axis(axis, block) for axis, block in self.blocks.items()}
        return any(parts.intersection(ref.axes) for _, ref in self.stores)


@dataclass(frozen=True)
class Product:
    """result (+)= matrix @ operand, for each row, each repeat and each of the matrix's blocks.

    The matrix has the axes (blocks, rows, columns), and the other two (repeats, entries).
    """

    result: Ref
    matrix: Ref
    operand: Ref
    repeats: int
    blocks: int
    height: int  # of a block's result
    width: int  # of a block's operand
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
class Loop(Generic[T]):
    """A dense loop: all its passes run for one step before any runs for the next."""

    enter: list[T]  # run at the first step of the call, before the body
    body: list[T]  # products, and sweeps that hold no states
    leave: list[T]  # run at the last step of the call, after the body


@dataclass(frozen=True)
class Chunks:
    """The loop of a linear memory, and two ways to do its work: in chunks, or by the `twin`.

    Its places go by position in `chunked`, and have a row for each step. Either way overwrites
    the same ones, so a target may choose for each window, or redo one, if it still has the state.
    A fixed matrix is read where it lies, and its gradient goes to the rows of a total.
    """

    chunked: Chunked  # the forward program, in both directions
    inputs: list[Ref]
    outputs: list[Ref | None]  # Forward writes them. Backward finds at least the looped ones.
    seeds: list[Ref | None]  # the gradients of the outputs, which backward reads
    gradients: list[Ref | None]  # those of the inputs, which backward writes
    initial: Ref | None  # of the state, or backward of its gradient if that is carried
    final: Ref | None
    checkpoint: Ref | None  # of the forward state
    twin: list[Sweep]  # the same work step by step


Pass = Sweep | Products | Gradients | Loop | Chunks


@dataclass(frozen=True)
class Plan:
    """Time is cut into windows of whole intervals. All `passes` run on a window before the next one
    starts, so that what they hand on stays in cache. The rest runs once, in the order below."""

    hardware: Hardware
    signature: Signature
    before: list[Sweep]  # one step of one row: what comes from the parameters alone
    passes: list[Pass]
    drains: list[Sweep]
    sums: dict[Ref, Ref]  # each total's rows, and where their sum goes, perhaps with others
    after: list[Sweep]  # one step of one row: the parameters' gradients, from the totals
    saved: dict[Value, Ref]  # all that the forward run saves, whether or not this plan reads it

    @property
    def backwards(self) -> bool:
        return self.signature.backwards


def unlooped(passes: Iterable[Any]) -> Iterator[Any]:
    """The passes, with each loop replaced by those within it."""
    for each in passes:
        yield from (*each.enter, *each.body, *each.leave) if isinstance(each, Loop) else (each,)


def in_steps(passes: Iterable[Pass]) -> list[Pass]:
    """The passes, with each `Chunks` replaced by its twin."""
    return [p for each in passes for p in (each.twin if isinstance(each, Chunks) else [each])]


def block_axis(axis: Axis, block: int) -> Axis:
    """The axis that counts the blocks of another. Sums that span tasks are stored along it."""
    return Axis(f"{axis.name}#{block}", -(-axis.size // block))
