"""Writes each `grad` out as equations, by the primitives' own rules for gradients.

As in a step program's adjoint, a gradient is constant along the axes that it lacks. That of a
complex value is held conjugated, so that the rules for real values serve for it too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from itertools import count
from operator import add
from typing import Any, Generic, TypeVar

from stqla.graphs import postorder
from stqla.ir import nodes
from stqla.ir.nodes import UNWRITTEN, Axes, Typed, literal
from stqla.ir.numbers import calculate
from stqla.ir.typed import Definition, TypedCell
from stqla.primitives import PRIMITIVES

C = TypeVar("C", bound=TypedCell)
m = Typed.m

MAX_DERIVED = 25_000  # operations that the gradients of a cell may pass through, in all

_COMPLEX_RULES: dict[str, Callable[..., tuple[Typed, ...]]] = {
    "real": lambda g, y, z: (g,),
    "imag": lambda g, y, z: (m.complex(0, -g),),
    "conj": lambda g, y, z: (m.conj(g),),
    "complex": lambda g, y, a, b: (g, -m.imag(g)),
    "abs": lambda g, y, z: (g * m.conj(z) / m.where(m.eq(y, 0), 1, y),),
}


def write_out(cell: C) -> C | None:
    """The cell with each `grad` written out, or None if it has none."""
    return _Writer(cell).result() if any(node.op == "grad" for node in cell.reads) else None


def _spread(value: Typed, axes: Axes) -> Typed:
    if set(value.axes) == set(axes):
        return value
    return nodes.Spread("", axes, (value,), complex=value.complex)


class _Writer(Generic[C]):
    """Replaces each Grad with an expression for it.

    At first the derived nodes share their parts with one another and with the written ones. Then
    `result` makes each shared part an equation with a hidden name, so that all are trees again.
    """

    def __init__(self, cell: C) -> None:
        self.cell, self.budget = cell, MAX_DERIVED
        self.rank = {name: place for place, name in enumerate(cell.order)}
        self.right: dict[str, Typed] = {}  # the right side of each equation so far
        # The operands of each `grad` stay as equations, so that no state or draw is lost.
        self.kept: dict[Typed, tuple[Typed, ...]] = {}
        for name in cell.order:
            self.right[name] = nodes.fold(cell.equations[name].expr, self._rewrite)

    def _rewrite(self, node: Typed, operands: Sequence[Typed]) -> Typed:
        """Derives a `grad`, and writes a draw as arithmetic on a standard one.

        A gradient can then read the same mask or noise that its loss did.
        """
        node, axes = node.func(*operands), node.axes
        if node.op == "grad":
            derived = _Backpropagation(self, *operands).gradient()
            new = self._stamp(nodes.Spread("", axes, (derived,), operands[1]), node)
            self.kept[new] = tuple(operands)
        elif node.op in ("dropout", "locked_dropout"):
            ones = nodes.Spread("", axes, (literal(1),), operands[0] if axes else None)
            mask = node.but(operands=(self._stamp(ones, node), operands[1]), complex=False)
            new = operands[0] * mask
        elif node.op == "noise" and node.name != "bernoulli":
            low, scale = operands
            unit = node.func(*(self._stamp(literal(end), node) for end in (0, 1)))
            new = low + (scale if node.name == "normal" else scale - low) * unit
        else:
            return node
        return self._stamp(new, node)

    def _stamp(self, root: Typed, written: Typed) -> Typed:
        """Simplifies the derived nodes, and gives them the place of a written one."""
        done: dict[Typed, Typed] = {}
        for node in postorder([root], lambda n: n.operands if n.span == UNWRITTEN else ()):
            done[node] = node
            if node.span == UNWRITTEN:
                new = _simplified(node.func(*map(done.__getitem__, node.operands)))
                if new.span == UNWRITTEN:
                    new = new.but(span=written.span, owner=written.owner)
                if isinstance(new, nodes.Apply) and new.span == written.span:
                    new = new.but(axes=tuple(axis for axis in self.cell.sizes if axis in new.axes))
                done[node] = new
        return done[root]

    def result(self) -> C:
        cell = self.cell
        roots = [self.right[name] for name in cell.order]
        everything = postorder(roots, lambda node: self.kept.get(node, ()) + _parts(node))
        uses = Counter([*roots, *(part for node in everything for part in _parts(node))])
        # Numbers stay as they are, since a power, a rate or an option must be made of them.
        numeric: set[Typed] = set()
        for node in everything:
            leaf = isinstance(node, nodes.Number | nodes.Const | nodes.Size)
            if leaf or (isinstance(node, nodes.Apply) and numeric.issuperset(node.operands)):
                numeric.add(node)
        shared = {node for node, times in uses.items() if times > 1 and node.operands} - numeric
        shared.update(node for each in self.kept.values() for node in each if not node.stored)
        equations, values, spans = dict(cell.equations), dict(cell.values), dict(cell.spans)
        order, new = list[str](), dict[Typed, Typed]()
        numbers = defaultdict[str, Iterator[int]](lambda: count(1))
        waiting = iter(cell.order)
        name: str | None = next(waiting)
        for node in everything:
            new[node] = node.func(*map(new.__getitem__, node.operands))
            if isinstance(node, nodes.Spread) and node.like is not None:
                new[node] = new[node].but(detail=new[node.like])
            if node in shared:
                names = (f"{node.owner}._d{number}" for number in numbers[node.owner])
                hidden = next(each for each in names if each not in spans)
                equations[hidden], spans[hidden] = Definition(new[node], node.axes, True), node.span
                new[node] = values[hidden] = nodes.Variable(
                    hidden, node.axes, span=node.span, owner=hidden, complex=node.complex
                )
                order.append(hidden)
            while name and self.right[name] in new:
                equations[name] = equations[name]._replace(expr=new[self.right[name]])
                order.append(name)
                name = next(waiting, None)
        return replace(cell, equations=equations, values=values, order=tuple(order), spans=spans)


def _parts(node: Typed) -> tuple[Typed, ...]:
    """Its operands, and the value whose type it has, which must be one node with its other uses."""
    like = node.like if isinstance(node, nodes.Spread) else None
    return node.operands if like is None else (*node.operands, like)


class _Backpropagation:
    """Gathers each node's gradient from its readers, from the loss back to the variable."""

    def __init__(self, writer: _Writer, loss: Typed, variable: Typed) -> None:
        self.writer, self.loss, self.variable = writer, loss, variable
        self.definitions: dict[Typed, Typed] = {}
        self.parts: dict[Typed, list[Typed]] = defaultdict(list)
        # The gradients of a value's pieces, by the way it is cut. They become one join.
        self.pieces: dict[Typed, dict[tuple, list[list[Typed]]]] = defaultdict(dict)

    def gradient(self) -> Typed:
        cone, found = postorder([self.loss], self._reads), []
        self.writer.budget -= len(cone)
        if self.writer.budget < 0:
            message = f"gradients may pass through at most {MAX_DERIVED:,} operations in a cell"
            raise self.writer.cell.error(message, self.writer.cell.spans[self.variable.name])
        self.active: set[Typed] = set()
        for node in cone:
            if self._holds_variable(node) or not self.active.isdisjoint(self._reads(node)):
                self.active.add(node)
        self.parts[self.loss].append(literal(1))
        for node in filter(self.active.__contains__, reversed(cone)):
            if parts := [*self.parts[node], *self._joins(node)]:
                if self._holds_variable(node):
                    found += parts
                else:
                    self._pull_back(node, reduce(add, parts))
        return reduce(add, found or [literal(0)])

    def _holds_variable(self, node: Typed) -> bool:
        """Whether a node is the variable, or the older entries of a window that may include it."""
        v = self.variable
        if node.op == v.op == "delay" and node.name == v.name:
            return node.steps == v.steps or isinstance(node.steps, nodes.Reach)
        return node is v

    def _reads(self, node: Typed) -> tuple[Typed, ...]:
        """The nodes that a gradient passes on to. It stops at equations before the variable."""
        v, rank = self.variable, self.writer.rank
        if isinstance(node, nodes.Variable):
            first = rank[v.name] + 1 if isinstance(v, nodes.Variable) else 0
            return (self.writer.right[node.name],) if rank[node.name] >= first else ()
        if isinstance(node, nodes.Apply) and node.op != "outer":
            if (define := PRIMITIVES[node.op].define) and node not in self.definitions:
                self.definitions[node] = define(m, *node.operands, **_over(node))
            if define:
                return (self.definitions[node],)
        return node.operands

    def _joins(self, node: Typed) -> Iterator[Typed]:
        for (source, parts), gradients in self.pieces[node].items():
            sums = (reduce(add, each or [literal(0)]) for each in gradients)
            operands = tuple(map(_spread, sums, parts))
            yield nodes.Join("", source, operands, parts, complex=any(g.complex for g in operands))

    def _send(self, g: Typed | None, to: Typed, covered: Axes = ()) -> None:
        """Adds to an operand's gradient, summing over the `covered` axes that the operand lacks."""
        if g is None or to not in self.active:
            return
        extra = [axis for axis in dict.fromkeys(covered + g.axes) if axis not in to.axes]
        if constant := tuple(axis for axis in extra if axis not in g.axes):
            g = g * m.count(constant)
        if summed := tuple(axis for axis in extra if axis in g.axes):
            g = m.sum(g, over=summed)
        self.parts[to].append(m.real(g) if g.complex and not to.complex else g)

    def _pull_back(self, node: Typed, g: Typed) -> None:
        reads, whole = self._reads(node), _spread(g, node.axes)
        moved = partial(node.but, operands=(whole,), span=UNWRITTEN, complex=whole.complex)
        match node:
            case nodes.MatMul():
                weights = nodes.fold(node.weights, _transposed)
                complex = whole.complex or weights.complex
                self._send(moved(axes=reads[0].axes, detail=weights, complex=complex), reads[0])
            case nodes.Reshape():
                self._send(moved(axes=reads[0].axes, detail=node.detail[::-1]), reads[0])
            case nodes.Join():
                for place, (part, axes) in enumerate(zip(reads, node.parts, strict=True)):
                    cut = node.axes, node.parts, place
                    self._send(nodes.Piece("", axes, (whole,), cut, complex=g.complex), part)
            case nodes.Piece():
                cuts = self.pieces[reads[0]]
                cuts.setdefault(node.detail[:2], [[] for _ in node.parts])[node.place].append(g)
            case nodes.At():
                self._send(m.where(m.eq(_index(node.name), node.index), g, 0), reads[0])
            case nodes.SlidingWindow():
                self._from_window(node, whole)
            case nodes.Apply() if node not in self.definitions:
                ordered = PRIMITIVES[node.op].ordered
                grads = self._rule(node, whole if ordered else g)
                for operand, grad in zip(reads, grads, strict=True):
                    self._send(grad, operand, () if ordered else node.axes + node.over)
            case nodes.Variable() | nodes.Spread() | nodes.Apply():
                self._send(g, reads[0], node.axes)

    def _from_window(self, window: Typed, g: Typed) -> None:
        (newest, older), axis = window.operands, window.axis
        last = nodes.Size(axis) - 1
        self._send(nodes.At(axis, newest.axes, (g,), last, complex=g.complex), newest)
        if older in self.active:
            place = last + _steps(older.steps.steps) - _steps(self.variable.steps)
            chosen = m.eq(_index(axis), place) * m.lt(place, last)
            self._send(m.where(chosen, g, 0), older)

    def _rule(self, node: Typed, g: Typed) -> Sequence[Typed | None]:
        op, args = node.op, node.operands
        if op in _COMPLEX_RULES and (op != "abs" or args[0].complex):
            return _COMPLEX_RULES[op](g, node, *args)
        if op == "pow" and args[1].complex:
            return g * node * args[1] / args[0], g * node * m.log(args[0])
        if not (rule := PRIMITIVES["mul" if op == "outer" else op].grads):
            message = "`grad` can pass through `logdet` only once"
            raise self.writer.cell.error(message, node.span)
        return rule(m, g, node, *args, **_over(node))


def _over(node: Typed) -> dict[str, Axes]:
    return {"over": node.over} if PRIMITIVES[node.op].mixes else {}


def _index(axis: str) -> Typed:
    return nodes.Index(axis, (axis,))


def _steps(steps: int | str) -> Typed:
    return nodes.Const(steps) if isinstance(steps, str) else literal(steps)


def _transposed(node: Typed, operands: Sequence[Typed]) -> Typed:
    return node.but(detail=not node.transposed) if node.op == "weights" else node.func(*operands)


def _simplified(node: Typed) -> Typed:
    """Folds the numbers that a general rule leaves, as the rule for `a ** b` does in `x ** 2`."""
    if not isinstance(node, nodes.Apply) or node.complex or PRIMITIVES[node.op].mixes:
        return node
    op, args = node.op, node.operands
    known: list[Any] = [arg.value if isinstance(arg, nodes.Number) else None for arg in args]
    if None not in known:
        with suppress(ArithmeticError, ValueError, AttributeError):
            if isinstance(number := calculate(op, *known), Fraction):
                return literal(number)
    if op in ("mul", "div", "pow") and known[1] == 1:
        return args[0]
    if (op, known[0]) in (("mul", 1), ("add", 0)):
        return args[1]
    if op == "where" and known[0] is not None:
        return _spread(args[1] if known[0] else args[2], node.axes)
    if op == "mul" and all(len(arg.axes) < len(node.axes) for arg in args):
        return node.but(name="outer")
    return node
