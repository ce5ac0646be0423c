"""A cell after elaboration: every name resolved, and every space and shape known."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from stqla import graphs
from stqla.diagnostics import CellError, Diagnostic, Label, Span
from stqla.ir.nodes import Axes, Delay, Steps, Typed, Variable, postorder
from stqla.primitives import PRIMITIVES
from stqla.syntax.tree import FreshNames, is_hidden


class Definition(NamedTuple):
    """The right side of a statement."""

    expr: Typed
    axes: Axes  # of the name that it defines; `expr` is broadcast to them
    stated: bool  # whether the axes were annotated


class Assumption(NamedTuple):
    """That `name relation bound` holds for every entry, as in `g <= 0`."""

    name: str  # an input, a parameter or a constant; an instance's input is an equation
    relation: str  # lt, le, gt or ge
    bound: Typed  # of numbers, constants and sizes
    span: Span

    def __str__(self) -> str:
        return f"{self.name} {PRIMITIVES[self.relation].symbol} {self.bound}"


@dataclass(frozen=True)
class Param:
    """A parameter or buffer. A matrix maps (*per, *source) to (*per, *axes)."""

    name: str
    axes: Axes
    span: Span
    source: Axes | None = None  # None for a vector or a scalar
    per: Axes = ()
    symmetric: bool = False
    learned: bool = True
    initial: Typed | None = None  # stqla.ir.nodes lists what it can be made of
    complex: bool = False

    @property
    def spaces(self) -> Axes:
        """Those that index its entries, in storage order. A matrix may have one twice."""
        return self.per + self.axes + (self.source or ())

    @property
    def grid(self) -> Axes:
        """The `spaces` as distinct axes: a matrix from H to H has H as its output, and then H'."""
        return tuple(name + "'" * (name in self.spaces[:at]) for at, name in enumerate(self.spaces))

    @property
    def dimensions(self) -> tuple[Axes, ...]:
        """The spaces in each stored dimension. A matrix is (out, in) or (blocks, out, in)."""
        if self.source is None:
            return tuple((axis,) for axis in self.axes)
        return (self.per, self.axes, self.source) if self.per else (self.axes, self.source)

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        """A complex one has a last dimension of 2."""
        lengths = tuple(prod(sizes[axis] for axis in spaces) for spaces in self.dimensions)
        return lengths + (2,) * self.complex

    def ends(self, transposed: bool) -> tuple[Axes, Axes]:
        """The axes that a matrix takes, and those that it gives."""
        source, target = self.per + (self.source or ()), self.per + self.axes
        return (target, source) if transposed else (source, target)


@dataclass(frozen=True, eq=False, repr=False)
class TypedCell:
    """A cell's declarations, and its equations as typed nodes."""

    name: str
    text: str  # `parse(text, name=name)` gives this cell again
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    params: dict[str, Param]  # in the order declared, without those that reach no output
    values: dict[str, Typed]  # the node of each input and equation, in the order written
    equations: dict[str, Definition]  # in the order written, without those that reach no output
    order: tuple[str, ...]  # the equations, each after those that it reads with no delay
    inits: dict[str, Definition]
    consts: dict[str, Definition]  # each declared constant's default
    sizes: dict[str, Definition | None]  # each space's default, in the order of inferred axes
    spans: dict[str, Span]  # where each name is declared
    span: Span  # of the cell's name
    file: str
    warnings: tuple[Diagnostic, ...]
    statics: tuple[str, ...] = ()  # the inputs that have no time axis
    assumptions: tuple[Assumption, ...] = ()

    @cached_property
    def reads(self) -> dict[Typed, tuple[Typed, ...]]:
        """Every node of the equations and `init`s, and what it reads, looking through names.

        An equation reads its right side, and a delay the name that it delays. Each node other than
        a delay comes after all that it reads.
        """

        def reads(node: Typed) -> tuple[Typed, ...]:
            if isinstance(node, Variable):
                return (self.equations[node.name].expr,)
            return (self.values[node.name],) if isinstance(node, Delay) else node.operands

        roots = [self.values[name] for name in (*self.inputs, *self.order)]
        roots += [init.expr for init in self.inits.values()]
        found = graphs.postorder(roots, lambda node: () if isinstance(node, Delay) else reads(node))
        return {node: reads(node) for node in found}

    @cached_property
    def nodes(self) -> list[Typed]:
        """Every node: first those inside matrices and indices, and then those of `reads`."""
        attached = (each for node in self.reads for each in node.attached)
        return [*(node for each in attached for node in postorder(each)), *self.reads]

    @cached_property
    def traced(self) -> tuple[str, ...]:
        """The equations that the user has named."""
        return tuple(name for name in self.equations if not is_hidden(name))

    @cached_property
    def locked(self) -> dict[Typed, str]:
        """Each `locked_dropout`, and the name under which the state holds its mask."""
        fresh = FreshNames(self.values)
        nodes = (node for each in self.equations.values() for node in postorder(each.expr))
        masks = dict.fromkeys(node for node in nodes if node.op == "locked_dropout")
        return {node: fresh(f"{node.owner}._mask") for node in masks}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def position(self) -> dict[Typed, int]:
        """Each node's place in `reads`. It is the same in every process, unlike a hash."""
        return {node: place for place, node in enumerate(self.reads)}

    @cached_property
    def delays(self) -> dict[str, list[Steps]]:
        """Each name with state, in the order of the state's entries, and its distinct delays."""
        found: dict[str, list[Steps]] = {name: [] for name in (*self.inputs, *self.order)}
        for equation in self.equations.values():
            for node in postorder(equation.expr):
                if isinstance(node, Delay) and node.steps not in found[node.name]:
                    found[node.name].append(node.steps)
        return {name: steps for name, steps in found.items() if steps}

    def reads_among(self, nodes: Iterable[Typed]) -> dict[Typed, list[Typed]]:
        """The part of `reads` that joins these nodes to one another."""
        among = dict.fromkeys(nodes)
        return {node: [read for read in self.reads[node] if read in among] for node in among}

    def stored_axes(self, node: Typed) -> Axes:
        """A node's axes in its owner's order if they are the same, or else in inferred order."""
        owner = node if node.stored else self.values.get(node.owner)
        if owner is not None and set(owner.axes) == set(node.axes):
            return owner.axes
        return tuple(axis for axis in self.sizes if axis in node.axes)

    def error(
        self, message: str, span: Span | None = None, help: str = "", *labels: Label
    ) -> CellError:
        """A fault in this cell, shown at its name unless there is a better place."""
        fault = Diagnostic(message, span or self.span, help, labels)
        return CellError(fault, text=self.text, file=self.file)
