"""Finds feedback loops, tells their kinds, and splits learnware from firmware.

These are decided here alone. A cell's equations, its step program and that program's adjoint are
all graphs of operations, so the proofs and the scheduler get the same answers.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from stqla.graphs import components
from stqla.primitives import PRIMITIVES


class Operation(Hashable, Protocol):
    @property
    def op(self) -> str:
        """A primitive's name, "matmul" for a product with a matrix, or a kind of copy or leaf."""


T = TypeVar("T", bound=Operation)
Operands = Callable[[T], Sequence[T]]
"""What an operation reads. A delay reads the value that it delays."""

Kind = Literal["affine", "pointwise", "dense"]


class Feedback(NamedTuple, Generic[T]):
    """A strongly connected set of operations."""

    nodes: list[T]
    kind: Kind


class Separation(NamedTuple, Generic[T]):
    """Operations run in stages. A stage's learnware reads none of that stage's loops, so it can run
    for all steps at once. Its firmware is the loops, and the coordinatewise work after them."""

    loops: list[Feedback[T]]  # each after those that it reads
    levels: dict[T, int]  # 2k for stage k's learnware, and 2k + 1 for its firmware


def separate(roots: Iterable[T], operands: Operands[T]) -> Separation[T]:
    """Classifies all that the roots read."""
    loops: list[Feedback[T]] = []
    levels: dict[T, int] = {}
    for part in components(roots, operands):
        level = max((levels.get(read, 0) for node in part for read in operands(node)), default=0)
        if len(part) > 1 or part[0] in operands(part[0]):
            loops.append(Feedback(part, kind_of(set(part), operands)))
            level |= 1  # the firmware of this stage
        elif part[0].op == "matmul":
            level += level % 2  # After firmware, it starts the next stage.
        levels.update(dict.fromkeys(part, level))
    return Separation(loops, levels)


def kind_of(moving: Collection[T], operands: Operands[T]) -> Kind:
    """How some states' next values depend on them, given the operations that move with them."""
    if any(map(mixes, moving)):
        return "dense"
    linear = (is_linear(node, [read in moving for read in operands(node)]) for node in moving)
    return "affine" if all(linear) else "pointwise"


def mixes(node: Operation) -> bool:
    """Whether one coordinate of the result can read another of an operand."""
    if node.op in PRIMITIVES:
        return bool(PRIMITIVES[node.op].mixes)
    return node.op in ("matmul", "recut")


def is_linear(node: Operation, moves: list[bool]) -> bool:
    """Whether an operation is affine in those of its operands that move."""
    if node.op == "noise":  # Normal and uniform draws are affine in their arguments.
        return getattr(node, "name", "") != "bernoulli"
    places = {place for place, moving in enumerate(moves) if moving}
    return node.op not in PRIMITIVES or any(
        places.issubset(group) for group in PRIMITIVES[node.op].linear
    )
