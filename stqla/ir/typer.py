"""Builds the IR of each statement, and checks that the axes of its operations fit."""

from functools import partial
from typing import Any, NamedTuple

from stqla.diagnostics import Diagnostic, Span
from stqla.graphs import inverted
from stqla.ir import nodes
from stqla.ir.code import LEAVES, NAMED, Code, Op, run
from stqla.ir.nodes import Axes, spell
from stqla.ir.resolve import Resolved
from stqla.ir.spaces import Spaces
from stqla.ir.typed import Definition
from stqla.primitives import PRIMITIVES
from stqla.syntax.tree import WEIGHTS, Statement

_TAKE_A_PART = "take a part of it with `real`, `imag` or `abs`"


class Operand(NamedTuple):
    node: nodes.Typed
    axes: Axes  # in the order in which it is flattened: that of its first widest part
    span: Span  # of its use. The span of a name's node is that of its declaration.


class Typer:
    """Makes nodes of all that is resolved. It adds any faults to the scope's."""

    def __init__(self, resolved: Resolved, spaces: Spaces, stored: bool) -> None:
        self.scope = scope = resolved.scope
        self.spaces, self.stored, self.report = spaces, stored, scope.report
        self.warnings: list[Diagnostic] = []
        self.complex = _complex_names(resolved)
        self.named: dict[str, nodes.Typed] = {}  # the one node of each input, equation and vector
        for name, (kind, _, span, *_) in scope.declared.items():
            if name in spaces.axes:
                owner = name if kind == "equation" else ""
                self.named[name] = LEAVES[kind](
                    name, spaces.axes[name], span=span, owner=owner, complex=name in self.complex
                )
        self.owner = self.kind = ""  # of the statement at hand
        self.values = {n: self._define(scope.declared[n], c) for n, c in resolved.values.items()}
        self.inits = {n: self._define(scope.inits[n], c) for n, c in resolved.inits.items()}
        self.kind = "const"  # The rest is made of numbers.
        self.sizes = {n: run(c, self._build).node for n, c in resolved.sizes.items()}
        self.bounds = [run(code, self._build).node for code in resolved.bounds]

    def _define(self, statement: Statement, code: Code) -> Definition:
        name, spaces, scope = statement.name, self.spaces, self.scope
        self.owner, self.kind, faults = name, statement.kind, len(scope.faults)
        expr, found, span = run(code, self._build)
        if name in spaces.signatures:
            axes = tuple(dict.fromkeys(axis for side in spaces.signatures[name] for axis in side))
            for op in code:
                if (
                    op.kind is nodes.Weights
                    and spaces.signatures[op.name] != spaces.signatures[name]
                ):
                    self.report(f"`{op.name}` and `{name}` differ in shape", op.span)
        else:
            axes = spaces.axes.get(name, ())
        what = {"init": "`init`", "equation": "value"}.get(statement.kind, "initial value")
        home = scope.outputs.get(name) or scope.declared[name]
        if not set(found) <= set(axes) and len(scope.faults) == faults:
            message = f"`{name}` is {spell(axes)}, but its {what} is {spell(found)}"
            labels = (span, spell(found)), (home.span, spell(axes))
            self.report(message, span, _advice(found, axes), *labels)
        if expr.complex and (name in scope.outputs or name not in self.complex):
            role = "an output" if name in scope.outputs else f"`{name}`"
            self.report(f"{role} is real, but this {what} is complex", span, _TAKE_A_PART)
        # An equation may owe its axes to an `init` that is dropped, so they count as stated.
        stated = name in scope.stated if statement.shape else name in scope.inits and found != axes
        return Definition(expr, axes, stated)

    def _build(self, op: Op, operands: list[Operand]) -> Operand:
        if op.kind in (nodes.Input, nodes.Variable, nodes.Parameter):
            return Operand(self.named[op.name], self.named[op.name].axes, op.span)
        axes = self.spaces.flow(op, [operand.axes for operand in operands])
        if operands and self.kind in WEIGHTS:  # An initial value's parts may have any axes.
            axes = tuple(dict.fromkeys(axis for operand in operands for axis in operand.axes))
        detail = self._detail(op, operands)
        inner = tuple([operand.node for operand in operands])
        complex = _is_complex(self.complex, op, [node.complex for node in inner])
        shown = self.spaces.ordered(axes) if op.kind in (nodes.Apply, nodes.Draw) else axes
        node = op.kind(op.name, shown, inner, detail, op.span, self.owner, complex)
        return Operand(node, axes, op.span)

    def _detail(self, op: Op, operands: list[Operand]) -> Any:
        """Checks an operation, and returns the detail of its node."""
        match op.kind:
            case nodes.Apply:
                return self._apply(op, operands)
            case nodes.Join:
                return tuple(operand.axes for operand in operands)
            case nodes.Piece:
                return operands[0].axes, *op.detail
            case nodes.Reshape if op.crosses:
                return self.spaces.ports.source(op, operands[0].axes), self.spaces.ports.target(op)
            case nodes.Reshape:
                source, target = op.detail
                if self._check_has(op, operands[0], source):
                    self._check_new(op, operands[0], target, without=source)
            case nodes.At:
                self._check_has(op, operands[0], (op.name,))
            case nodes.SlidingWindow:
                self._check_new(op, operands[0], (op.detail,))
            case nodes.MatMul:
                self._check_product(op, operands[0])
            case nodes.Identity:
                self._check_identity(op)
            case nodes.Grad:
                self._check_real(op, operands)
            case nodes.Noise | nodes.Draw if operands:
                self._check_real(op, operands)
                self._check_broadcast(op, operands)
        return run(op.attached, self._build).node if op.attached else op.detail

    def _apply(self, op: Op, operands: list[Operand]) -> Axes:
        """Checks a primitive, and returns the axes that it mixes."""
        record = PRIMITIVES[op.name]
        if record.complex not in ("complex", "real"):
            self._check_real(op, operands)
        elif op.name == "where":
            self._check_real(op, operands[:1])
        if op.name == "pow" and operands[0].node.complex and not _is_number(operands[1].node):
            self.report("the power of a complex value is a whole number", operands[1].span)
        if op.name == "solve":
            self._check_has(op, operands[0], op.detail)
            self._check_has(op, operands[1], op.detail[:1])
            self._check_new(op, operands[1], op.detail[1:])
            return op.detail
        if op.name == "outer":
            self._check_outer(op, operands[0].axes, operands[1].axes)
        elif not (op.name == "dot" and op.detail):
            self._check_broadcast(op, operands)
        if op.name in ("max", "min") and not self.stored:
            self._refuse_axis(op, operands)
        return self._mixed_axes(op, operands) if record.mixes else ()

    def _check_identity(self, op: Op) -> None:
        if len(axes := self.spaces.filled[op]) < 2:
            advice = f"state them, as in `{self.owner}: (N, M)`, with `size M = N`"
            if self.kind == "equation":  # The equation's own axes may be rightly others.
                advice = "give it an equation, as in `I: (N, M) = identity`, with `size M = N`"
            self.report(f"`identity` needs two axes, but here it is {spell(axes)}", op.span, advice)

    def _check_product(self, op: Op, operand: Operand) -> None:
        (source, target), axes, first = self.spaces.ends(op), operand.axes, op.matrices[0]
        for other in op.matrices:
            if self.spaces.ends_of(other) != (source, target):
                shapes = [" -> ".join(map(spell, self.spaces.ends_of(m))) for m in (first, other)]
                labels = zip((first.span, other.span), shapes, strict=True)
                self.report("the matrices left of `@` differ in shape", other.span, "", *labels)
        if (op.name in self.spaces.shapeless and len(axes) > 1) or not set(source) <= set(axes):
            self._refuse_operand(first, operand)
        else:
            self._check_new(op, operand, target, without=source)

    def _refuse_operand(self, matrix: Op, operand: Operand) -> None:
        _, axes, span = operand
        source, _ = self.spaces.ends_of(matrix)
        name, labels = matrix.name + ".T" * matrix.detail, [(span, spell(axes))]
        message, advice = f"`{name}` takes {spell(source)}, but is applied to {spell(axes)}", ""
        if matrix.name in self.scope.signatures:
            labels.append((self.scope.declared[matrix.name].span, "its shape is stated here"))
        elif len(axes) > 1:
            message = f"`{matrix.name}` must state its shape, because its operand is {spell(axes)}"
            advice = f"write, for example, `param {matrix.name}: {spell(axes)} -> H`"
        elif not axes:
            message = f"`{name}` is applied to a scalar"
            advice = f"multiply with `*`, or state `param {matrix.name}: scalar -> H`"
            if span.call:  # as when `iterate` starts from 0
                advice += "; to pass a vector of zeros, give it an equation: `zero: H = 0`"
        else:
            advice = "a matrix has one shape wherever it is used"
        self.report(message, span, advice, *labels)

    def _check_real(self, op: Op, operands: list[Operand]) -> None:
        for node, _, span in operands:
            if node.complex:
                message = f"`{_spelling(op)}` needs a real value, but this is complex"
                self.report(message, span, _TAKE_A_PART)

    def _check_has(self, op: Op, operand: Operand, axes: Axes) -> bool:
        if not (has := set(axes) <= set(operand.axes)):
            message = f"`{_spelling(op)}` is along {spell(axes)}"
            self.report(f"{message}, but its operand is {spell(operand.axes)}", operand.span)
        return has

    def _check_new(self, op: Op, operand: Operand, added: Axes, without: Axes = ()) -> None:
        """The axes that an operation adds must not be among those that it keeps."""
        for axis in (axis for axis in added if axis in operand.axes and axis not in without):
            advice = f"axes go by name, so declare a second space: `size M = {axis}`"
            message = f"the result of `{_spelling(op)}` would have the axis {axis} twice"
            self.report(message, op.span, advice)

    def _check_broadcast(self, op: Op, operands: list[Operand]) -> None:
        _, widest, there = max(operands, key=lambda operand: len(operand.axes))
        for _, axes, here in operands:
            if not (set(axes) <= set(widest) or self.kind in WEIGHTS):
                labels = sorted([(there, spell(widest)), (here, spell(axes))])
                message = f"`{_spelling(op)}` cannot combine {labels[0][1]} with {labels[1][1]}"
                advice = "`@` or `reshape` takes a vector to another space, and `outer` joins axes"
                self.report(message, labels[1][0], advice, *labels)

    def _refuse_axis(self, op: Op, operands: list[Operand]) -> None:
        """`max(x, X)` reads as a reduction, like `mean(x, X)`, but would compare with a size."""
        for (size, _, span), (_, axes, _) in (operands, operands[::-1]):
            if isinstance(size, nodes.Size) and (axis := size.name) in axes:
                self.report(
                    f"`{op.name}` compares two values, and does not reduce over {axis}",
                    span,
                    f"write `a{op.name}(..., {axis})`, or `1 * {axis}` to compare with its size",
                )

    def _check_outer(self, op: Op, left: Axes, right: Axes) -> None:
        if left and set(left) == set(right):
            message = f"both operands of `outer` are {spell(left)}, so it is their product `*`"
            advice = f"for a matrix, declare `size K = {left[0]}` and `reshape` one to K"
            self.warnings.append(Diagnostic(message, op.span, advice))

    def _mixed_axes(self, op: Op, operands: list[Operand]) -> Axes:
        axes = self.spaces.ordered(tuple(dict.fromkeys(a for each in operands for a in each.axes)))
        if not op.detail and len(axes) > 1:
            message = f"`{op.name}` needs an axis, because its operand is {spell(axes)}"
            self.report(message, op.span, f"write, for example, `{op.name}(..., {axes[-1]})`")
        else:
            self._check_has(op, operands[0]._replace(axes=axes), op.detail)
        return self.spaces.ordered(op.detail or axes)


def _spelling(op: Op) -> str:
    if op.kind is nodes.Apply:
        return PRIMITIVES[op.name].symbol or op.name
    return {nodes.MatMul: "@", nodes.Noise: op.name, nodes.Draw: op.name}.get(op.kind, op.kind.op)


def _is_number(expr: nodes.Typed) -> bool:
    leaves = (node for node in nodes.postorder(expr) if not isinstance(node, nodes.Apply))
    return not expr.complex and all(node.op in ("number", "const", "size") for node in leaves)


def _is_complex(names: set[str], op: Op, operands: list[bool]) -> bool:
    if op.kind in NAMED:
        return op.name in names
    if op.kind is nodes.Apply:
        return nodes.gives_complex(op.name, any(operands))
    if op.kind is nodes.MatMul:
        operands = [*operands, run(op.attached or [], partial(_is_complex, names))]
    return any(operands) and op.kind not in (nodes.Grad, nodes.Noise, nodes.Draw)


def _complex_names(resolved: Resolved) -> set[str]:
    """Those that are stated to be, and the equations that a complex value reaches."""
    scope, found = resolved.scope, set(resolved.scope.complex)
    codes = [*resolved.values.items(), *resolved.inits.items()]
    pending = [at for at, (name, _) in enumerate(codes) if scope.kind(name) == "equation"]
    readers = inverted(pending, lambda at: {op.name for op in codes[at][1]})
    while pending:
        name, code = codes[pending.pop()]
        if name not in found and run(code, partial(_is_complex, found)):
            found.add(name)
            pending += readers[name]
    return found


def _advice(found: Axes, wanted: Axes) -> str:
    if set(wanted) < set(found):
        return "`sum` and `mean` remove an axis, and so does a matrix stated as `H -> scalar`"
    return "spaces with different names never mix, even at equal sizes; use `@` or `reshape`"
