"""From a syntax tree to a `Cell`: resolve names, infer spaces, build the IR, drop the unused."""

from stqla.diagnostics import CellError, Diagnostic, Span
from stqla.graphs import reachable
from stqla.ir import nodes
from stqla.ir.binding import check_defaults
from stqla.ir.cell import Cell, Definition, Param
from stqla.ir.nodes import Axes, spell
from stqla.ir.recovery import sound_part, without_echoes
from stqla.ir.resolve import LEAVES, Code, Op, Resolver, run
from stqla.ir.scope import WEIGHTS, Scope
from stqla.ir.spaces import Spaces
from stqla.primitives import PRIMITIVES
from stqla.syntax.tree import CellTree, Statement

_NAMED = (nodes.Input, nodes.Variable, nodes.Parameter)
_READERS = (*_NAMED, nodes.Delay, nodes.MatMul, nodes.Weights)


def elaborate(tree: CellTree, text: str, file: str, stored: bool) -> Cell:
    """Text that was `stored` keeps its meaning, even where the language now refuses a spelling."""
    scope = Scope(tree)
    resolved = Resolver(scope)
    if tree.faults or scope.faults:
        faults = [*tree.faults, *without_echoes(tree, scope.faults)]
        raise CellError(*faults, *_space_faults(sound_part(tree, scope.faults)))
    typer = _Typer(resolved, stored)
    if scope.faults:
        raise CellError(*scope.faults)
    spaces, values, inits = typer.spaces, typer.values, typer.inits

    live, states = _find_live(resolved)
    inputs = {name: spaces.axes[name] for name in scope.of_kind("input")}
    equations = {name: values[name] for name in scope.of_kind("equation") if name in live}
    inits = {name: init for name, init in inits.items() if name in states}
    numbers = scope.of_kind("const", "size")
    cell = Cell(
        name=tree.name,
        text=text,
        inputs=inputs,
        outputs={name: spaces.axes[name] for name in scope.outputs},
        params={
            name: _param(weight, spaces, values.get(name))
            for name, weight in scope.of_kind(*WEIGHTS).items()
            if name in live
        },
        values={name: typer.named[name] for name in (*inputs, *equations)},
        equations=equations,
        order=tuple(name for name in resolved.order if name in equations),
        inits=inits,
        consts={name: values[name] for name in scope.of_kind("const")},
        sizes={
            name: values.get(name) if name in numbers and numbers[name].kind == "size" else None
            for name in scope.spaces
        },
        spans={**scope.spaces, **{name: found.span for name, found in scope.declared.items()}},
        span=tree.span,
        file=file,
        warnings=tuple(
            sorted([*typer.warnings, *_unused(scope, live, states)], key=lambda w: w[1] or ())
        ),
    )
    check_defaults(cell)
    return cell


def _space_faults(tree: CellTree) -> list[Diagnostic]:
    """The faults of axes in a tree whose names are sound."""
    resolved = Resolver(Scope(tree))
    if resolved.scope.faults:
        return []
    return _Typer(resolved, stored=False).scope.faults


def _param(weight: Statement, spaces: Spaces, initial: Definition | None) -> Param:
    name = weight.name
    source, axes, per = spaces.signatures.get(name) or (None, spaces.axes[name], ())
    symmetric, learned = name in spaces.scope.symmetric, weight.kind == "param"
    expr = initial.expr if initial else None
    return Param(name, axes, weight.span, source, per, symmetric, learned, expr)


def _find_live(resolved: Resolver) -> tuple[set[str], set[str]]:
    """The names that reach an output, and those of them that are read with a delay."""
    states = set()

    def reads(name: str) -> list[str]:
        code = resolved.values.get(name, [])
        delayed = [op.name for op in code if op.kind is nodes.Delay]
        states.update(delayed)
        starts = [op for state in delayed for op in resolved.inits.get(state, [])]
        return [op.name for op in code + starts if op.kind in _READERS]

    return reachable(resolved.scope.outputs, reads), states


def _unused(scope: Scope, live: set[str], states: set[str]) -> list[Diagnostic]:
    dead = [
        found for name, found in scope.of_kind("equation", *WEIGHTS).items() if name not in live
    ]
    idle = [init for name, init in scope.inits.items() if name in live and name not in states]
    return [
        *(Diagnostic(f"`{s.name}` reaches no output, so it is dropped", s.span) for s in dead),
        *(
            Diagnostic(f"`{s.name}` is never read with a delay, so its `init` is dropped", s.span)
            for s in idle
        ),
    ]


Operand = tuple[nodes.Typed, Axes, Span]
"""A node, its axes, and where it is used. The span of a name's node is that of its declaration."""


class _Typer:
    """Builds the IR of each statement, and checks that the axes of its operations fit."""

    def __init__(self, resolved: Resolver, stored: bool) -> None:
        self.scope = scope = resolved.scope
        self.stored = stored
        self.spaces = Spaces(resolved)
        self.warnings: list[Diagnostic] = []
        if scope.faults:  # Some axes are guesses, so further faults would mislead.
            return
        self.named: dict[str, nodes.Typed] = {}  # the one node of each input, equation and vector
        for name, axes in self.spaces.axes.items():
            kind, _, span = scope.declared[name][:3]
            owner = name if kind == "equation" else ""
            self.named[name] = LEAVES[kind](name, axes, span=span, owner=owner)
        self.values = {n: self._define(scope.declared[n], c) for n, c in resolved.values.items()}
        self.inits = {n: self._define(scope.inits[n], c) for n, c in resolved.inits.items()}

    def _define(self, statement: Statement, code: Code) -> Definition:
        name, spaces = statement.name, self.spaces
        self.owner, faults = name, len(self.scope.faults)
        expr, found, span = run(code, self._build)
        if name in spaces.signatures:
            axes = tuple(dict.fromkeys(axis for side in spaces.signatures[name] for axis in side))
        else:
            axes = spaces.axes.get(name, ())
        if not set(found) <= set(axes) and len(self.scope.faults) == faults:
            what = {"init": "`init`", "equation": "value"}.get(statement.kind, "initial value")
            home = self.scope.outputs.get(name) or self.scope.declared[name]
            self.scope.report(
                f"`{name}` is {spell(axes)}, but its {what} is {spell(found)}",
                span,
                _advice(found, axes),
                (span, spell(found)),
                (home.span, spell(axes)),
            )
        # An equation may owe its axes to an `init` that is dropped, so they count as stated.
        stated = statement.shape is not None or (name in self.scope.inits and found != axes)
        return Definition(expr, axes, stated)

    def _build(self, op: Op, operands: list[Operand]) -> Operand:
        if op.kind in _NAMED:
            return self.named[op.name], self.named[op.name].axes, op.span
        spaces, detail = self.spaces, op.detail
        axes = spaces.flow(op, [axes for _, axes, _ in operands])
        detail = False if op.kind is nodes.Weights else detail
        if op.kind is nodes.Weights and spaces.signatures[op.name] != spaces.signatures[self.owner]:
            self.scope.report(f"`{op.name}` and `{self.owner}` differ in shape", op.span)
        elif op.kind is nodes.MatMul:
            self._check_product(op, operands[0])
            detail = nodes.Weights(op.name, detail=op.detail)
        elif operands:
            axes = spaces.ordered(axes)
            if op.kind is nodes.Apply and PRIMITIVES[op.name].mixes:
                detail = self._mixed_axes(op, operands[0])
            elif op.name == "outer":
                self._check_outer(op, operands[0][1], operands[1][1])
            else:
                self._check_broadcast(op, operands)
            if op.name in ("max", "min") and not self.stored:
                self._refuse_axis(op, operands)
        inner = tuple([operand[0] for operand in operands])
        return op.kind(op.name, axes, inner, detail, op.span, self.owner), axes, op.span

    def _check_broadcast(self, op: Op, operands: list[Operand]) -> None:
        _, widest, there = max(operands, key=lambda operand: len(operand[1]))
        for _, axes, here in operands:
            if axes != widest and not set(axes) <= set(widest):
                labels = sorted([(there, spell(widest)), (here, spell(axes))])
                symbol = PRIMITIVES[op.name].symbol if op.kind is nodes.Apply else ""
                message = f"`{symbol or op.name}` cannot combine {labels[0][1]} with {labels[1][1]}"
                advice = "`@` takes a vector to another space, and only `outer` joins axes"
                self.scope.report(message, labels[1][0], advice, *labels)

    def _refuse_axis(self, op: Op, operands: list[Operand]) -> None:
        """`max(x, X)` reads as a reduction, like `mean(x, X)`, but would compare with a size."""
        for (size, _, span), (_, axes, _) in (operands, operands[::-1]):
            if isinstance(size, nodes.Size) and size.name in axes:
                message = f"`{op.name}` compares two values, and does not reduce over {size.name}"
                advice = f"to compare with the size of {size.name}, write `1 * {size.name}`"
                self.scope.report(message, span, advice)

    def _check_outer(self, op: Op, left: Axes, right: Axes) -> None:
        if left and set(left) == set(right):
            message = f"both operands of `outer` are {spell(left)}, so it is their product `*`"
            advice = f"for a matrix, put one in a space of its own: `size K = {left[0]}`"
            self.warnings.append(Diagnostic(message, op.span, advice))

    def _mixed_axes(self, op: Op, operand: Operand) -> Axes:
        _, axes, span = operand
        axes, over = self.spaces.ordered(axes), op.detail or axes
        if not op.detail and len(axes) > 1:
            message = f"`{op.name}` needs an axis, because its operand is {spell(axes)}"
            self.scope.report(message, op.span, f"write, for example, `{op.name}(..., {axes[-1]})`")
        elif not set(over) <= set(axes):
            message = f"`{op.name}` is along {spell(over)}, but its operand is {spell(axes)}"
            self.scope.report(message, span)
        return self.spaces.ordered(over)

    def _check_product(self, op: Op, operand: Operand) -> None:
        _, axes, span = operand
        source, _ = self.spaces.ends(op)
        if set(axes) != set(source):
            name, labels = op.name + ".T" * op.detail, [(span, spell(axes))]
            message, advice = f"`{name}` takes {spell(source)}, but is applied to {spell(axes)}", ""
            if op.name in self.scope.signatures:
                labels.append((self.scope.declared[op.name].span, "its shape is stated here"))
            elif len(axes) > 1:
                message = f"`{op.name}` must state its shape, because its operand is {spell(axes)}"
                advice = f"write, for example, `param {op.name}: {spell(axes)} -> H`"
            elif not axes:
                message = f"`{name}` is applied to a scalar"
                advice = f"multiply with `*`, or state `param {op.name}: scalar -> H`"
            else:
                advice = "a matrix has one shape wherever it is used"
            self.scope.report(message, span, advice, *labels)


def _advice(found: Axes, wanted: Axes) -> str:
    if set(wanted) < set(found):
        return "`sum` and `mean` remove an axis, and so does a matrix stated as `H -> scalar`"
    return "spaces with different names never mix, even at equal sizes; `@` maps one to another"
