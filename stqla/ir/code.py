"""Expressions whose names have been looked up, but whose axes are not known yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from stqla.diagnostics import Span
from stqla.ir import nodes
from stqla.syntax.tree import WEIGHTS

T = TypeVar("T")

DROPOUTS = ("dropout", "locked_dropout")
LEAVES = {  # the node that reads each kind of name
    "input": nodes.Input,
    "equation": nodes.Variable,
    "param": nodes.Parameter,
    "buffer": nodes.Parameter,
    "const": nodes.Const,
    "size": nodes.Size,
}
NAMED = (nodes.Input, nodes.Variable, nodes.Parameter, nodes.Delay, nodes.Weights)
"""The operations that read a declared value."""


class Crossing(NamedTuple):
    """The detail of a Reshape that takes a value into an instance, or out of it."""

    instance: str
    equation: str  # that the Reshape defines
    inwards: bool


@dataclass(eq=False)
class Op:
    """An operation, which the typer will make into a node of its `kind`."""

    kind: type[nodes.Typed]
    name: str
    span: Span
    detail: Any = None  # as that kind of node has it, without what depends on axes
    attached: "Code | None" = None  # the matrix of a MatMul, or the index of an At
    arity: int = 0

    @property
    def is_random(self) -> bool:
        return self.kind is nodes.Noise or (self.kind is nodes.Apply and self.name in DROPOUTS)

    @property
    def crosses(self) -> bool:
        return isinstance(self.detail, Crossing)

    @property
    def matrices(self) -> list["Op"]:
        return [op for op in self.attached or () if op.kind is nodes.Weights]


Code = list[Op]
"""An expression, with each operation after its operands."""


def run(code: Code, visit: Callable[[Op, list[T]], T]) -> T:
    """Calls `visit(op, its operands' results)` for each operation, and gives the last result."""
    stack: list[T] = []
    for op in code:
        first = len(stack) - op.arity
        stack[first:] = [visit(op, stack[first:])]
    return stack[0]


def every_op(code: Code) -> Iterator[Op]:
    for op in code:
        yield from op.attached or ()
        yield op


class Place(NamedTuple):
    """Somewhere that an expression can stand."""

    name: str
    reads: tuple[str, ...]  # the kinds of name that it can read there
    rule: str = ""  # the same in words, for a message


STEP = Place("step", tuple(LEAVES))
START = Place(
    "start", STEP.reads, "an `init` is made of numbers, constants, parameters and static inputs"
)
INITIAL = Place(
    "initial",
    (*WEIGHTS, "const", "size"),
    "an initial value is made of numbers, constants and parameters",
)
MATRIX = Place(
    "matrix", INITIAL.reads, "what stands left of `@` is made of parameters and constants"
)


def numeric(what: str) -> Place:
    return Place("number", ("const", "size"), f"{what} is made of numbers, constants and sizes")
