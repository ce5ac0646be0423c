"""A cell's equations as a flat list of operations, one for each that was written."""

from dataclasses import dataclass
from fractions import Fraction

from stqla.diagnostics import Span
from stqla.ir.nodes import Axes


@dataclass(frozen=True, slots=True)
class Node:
    """One operation. `args` are positions in `Graph.nodes`, and all but a delay's come earlier.

    op        meaning
    input     the input `name`; one node for each input
    param     the vector or scalar parameter or buffer `name`; one node for each
    const     the constant `name` (`layer` and `layers` included), as a number
    size      the size of the space `name`, as a number
    number    the literal `number`
    equation  the value `name`: its one argument, broadcast and ordered to `axes`
    delay     the input or equation `name`, which is its one argument, `steps` steps back
    matmul    the matrix `name`, or its transpose, applied to its one argument
    else      the primitive of that name; one that mixes coordinates does so along `over`
    """

    op: str
    args: tuple[int, ...]
    axes: Axes
    span: Span
    owner: str = ""  # the name whose equation or `init` holds this operation
    name: str = ""
    number: Fraction | float = 0  # a float only when infinite
    steps: int | str = 0  # a whole number, or the name of a constant
    transposed: bool = False
    over: Axes = ()


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    values: dict[str, int]  # the node of each input and equation
    inits: dict[str, int]  # the node of each stated `init`; its axes are among its state's
