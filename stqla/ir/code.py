"""Expressions whose names have been looked up, but whose axes are not known yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from stqla.diagnostics import Span
from stqla.ir import nodes
from stqla.ir.scope import WEIGHTS
from stqla.syntax.tree import Expression

T = TypeVar("T")

LEAVES = {
    "input": nodes.Input,
    "equation": nodes.Variable,
    "param": nodes.Parameter,
    "buffer": nodes.Parameter,
    "const": nodes.Const,
    "size": nodes.Size,
}
NAMED = (nodes.Input, nodes.Variable, nodes.Parameter, nodes.Delay, nodes.Weights)
"""The operations that read a declared value."""


@dataclass(eq=False)
class Op:
    """A node to be. The Reshape at a port of an instance is named "enter" or "leave"."""

    kind: type[nodes.Typed]
    name: str
    span: Span
    arity: int = 0
    detail: Any = None  # as in `nodes.Typed`, as far as it is known
    attached: "Code | None" = None  # its matrix, or its index

    @property
    def is_random(self) -> bool:
        dropout = self.kind is nodes.Apply and self.name in ("dropout", "locked_dropout")
        return dropout or self.kind is nodes.Noise


Code = list[Op]
"""An expression, with each operation after its operands."""


def run(code: Code, visit: Callable[[Op, list[T]], T]) -> T:
    """`visit(op, its operands' results)` for the last operation."""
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
    """Somewhere that an expression can stand, and the kinds of name that it can read there."""

    rule: str
    reads: tuple[str, ...]


_NUMBERS = ("const", "size")
STEP = Place("", tuple(LEAVES))
START = Place("an `init` is made of numbers, constants, parameters and static inputs", STEP.reads)
INITIAL = Place("an initial value is made of numbers, constants and parameters", WEIGHTS + _NUMBERS)
MATRIX = Place("what stands left of `@` is made of parameters and constants", INITIAL.reads)


def numeric(what: str) -> Place:
    return Place(f"{what} is made of numbers, constants and sizes", _NUMBERS)


Pending = tuple[Expression, Place] | Op
Resolved = tuple[Op, list[Pending]]
"""An operation and its operands, which are yet to be looked up."""
