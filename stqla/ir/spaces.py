"""Infers the axes of every value, and the shape of every parameter that does not state one.

Axes flow forwards: a value has those of its widest operand, `outer` joins them and a reduction
removes them. A parameter with no stated shape has one unknown axis (a matrix has one at each end),
which takes the name of whatever it must equal. So has a join. What stays unknown is H, unless it is
joined or split: then it becomes a new space of the total size.

Solving alternates two passes. `_propagate` finds how many axes each value has, and `_learn` then
equates the axes that meet. Nothing is checked here: the typer does that, with every axis known.
"""

from collections import deque

from stqla.diagnostics import Span
from stqla.graphs import inverted
from stqla.ir import nodes
from stqla.ir.code import Code, Op, run
from stqla.ir.nodes import Axes
from stqla.ir.ports import Ports, argument_of
from stqla.ir.resolve import Resolved
from stqla.ir.scope import MatrixShape
from stqla.primitives import PRIMITIVES
from stqla.syntax.tree import FreshNames

# On a loop, an instance's argument may depend on another's result. Each round settles one more.
_PORT_ROUNDS = 8


def _is_unknown(axis: str) -> bool:
    return axis[0] == "?"  # No name in a cell starts with "?".


class Spaces:
    """Gives `axes` for each value and each vector or scalar parameter, and `signatures`."""

    def __init__(self, resolved: Resolved) -> None:
        self.scope = scope = resolved.scope
        self.axes, self.signatures = dict(scope.stated), dict(scope.signatures)
        self.made: dict[str, Span] = {}  # the new spaces of joins and splits, and where those are
        self.filled: dict[Op, Axes] = {}  # the axes that draws and identities get from context
        self.shapeless: set[str] = set()  # the matrices that could act along any of several axes

        self._rank = {space: rank for rank, space in enumerate(scope.spaces)}
        self._equals: dict[str, str] = {}  # a union-find forest; a known axis is always a root
        self._learning = False  # whether `flow` also equates the axes that meet
        self._several = False  # whether any value that met another has several axes
        self._ambiguous: dict[str, Op] = {}  # the unknown axes that met a partner with several
        self._own: dict[tuple[Op, int], str] = {}  # the unknown axes that operations bring in
        self._homes: dict[str, str] = {}  # the name whose statement brought each of those in
        self._totals: dict[str, Span] = {}  # the unknown axes that are joined or split, and where
        for name in scope.weights:
            if name not in scope.matrices:
                self.axes.setdefault(name, (f"?{name}",))
            elif name not in self.signatures:
                source = f"?{name}" if name in scope.symmetric else f"?{name}.T"
                self.signatures[name] = MatrixShape((source,), (f"?{name}",), ())

        # Each piece of code, beside the name whose axes must hold its result. The argument at each
        # input of an instance is inferred as if it were an equation.
        self.ports = Ports(scope, self.axes, resolved.values)
        codes = resolved.values | self.ports.arguments
        names = (each for name in resolved.order for each in (argument_of(name), name))
        self._uses = [(name, codes[name]) for name in names if name in codes]
        self._uses += resolved.inits.items()
        self._inferred = [name for name in scope.of_kind("equation") if name not in scope.stated]
        self.axes.update(dict.fromkeys(self.ports.arguments, ()))
        self._solve()

    def ordered(self, axes: Axes) -> Axes:
        """Inferred axes go X, H, then as declared."""
        return axes if len(axes) < 2 else tuple(sorted(axes, key=self._rank.__getitem__))

    def ends(self, product: Op) -> tuple[Axes, Axes]:
        """The axes of a product's operand and of its result."""
        return self.ends_of(product.matrices[0])

    def ends_of(self, matrix: Op) -> tuple[Axes, Axes]:
        source, target, per = self.signatures[matrix.name]
        return (per + target, per + source) if matrix.detail else (per + source, per + target)

    def _solve(self) -> None:
        while True:
            known = len(self._equals)
            self._propagate()
            self._learn()
            # Equating axes can change how many a value has only if some value has several.
            if len(self._equals) == known or not self._several:
                break
        self._report_ambiguous()
        self._name_totals()
        # Whatever is still unknown becomes H.
        for axis in self._own.values():
            self._settle((axis,))
        self.axes.update({name: self._settle(axes) for name, axes in self.axes.items()})
        for name, signature in self.signatures.items():
            self.signatures[name] = MatrixShape(*map(self._settle, signature))
        if self._several:
            self._propagate()
        for name in self._inferred:
            self.axes[name] = self.ordered(self._settle(self.axes[name]))
        self.find_arguments()

    def find_arguments(self) -> None:
        """Finds the axes of each instance's arguments, in the order in which they are flattened."""
        for name, code in self.ports.arguments.items():
            self.axes[name] = self._settle(run(code, self.flow))

    def _propagate(self) -> None:
        """Widens the equations, and does so again if that has changed an instance's arguments."""
        for _ in range(_PORT_ROUNDS):
            arguments = [self.axes[name] for name in self.ports.arguments]
            self._widen()
            if arguments == [self.axes[name] for name in self.ports.arguments]:
                break

    def _widen(self) -> None:
        """Every equation starts as a scalar, and widens as vectors reach it."""
        self.axes.update(dict.fromkeys(self._inferred, ()))
        inferred = dict.fromkeys([*self._inferred, *self.ports.arguments])
        uses = [use for use in self._uses if use[0] in inferred]
        readers = inverted(range(len(uses)), lambda at: self.ports.read_by(uses[at][1]))
        pending, waiting = deque(range(len(uses))), set(range(len(uses)))
        while pending:
            waiting.remove(at := pending.popleft())
            name, code = uses[at]
            axes = self._run(name, code)
            if name in self.ports.arguments and len(axes) == len(self.axes[name]):
                self.axes[name] = axes
            elif len(axes) > len(self.axes[name]):
                self.axes[name] = axes
                woken = [reader for reader in readers[name] if reader not in waiting]
                pending.extend(woken)
                waiting.update(woken)

    def _learn(self) -> None:
        """Equates the axes that must be equal. Each value must have all its axes by now."""
        self._learning, self._several = True, False
        for name, code in self._uses:
            axes = self._run(name, code)
            if name in self.axes:
                self._include(axes, self._current(self.axes[name]), code[-1])
            elif name in self.signatures:
                self._learn_matrix(self.signatures[name], code)
        for first, other, op in self.ports.alike():
            self._include(self._current(other), self._current(first), op)
        self._learning = False

    def _run(self, owner: str, code: Code) -> Axes:
        self._owner = owner
        return run(code, self.flow)

    def _learn_matrix(self, signature: MatrixShape, code: Code) -> None:
        """A matrix has the shape of each matrix that its initial value reads."""
        for op in code:
            if op.kind is nodes.Weights:
                for ours, theirs in zip(signature, self.signatures[op.name], strict=True):
                    self._include(self._current(ours), self._current(theirs), op)

    def flow(self, op: Op, operands: list[Axes]) -> Axes:
        """The axes of an operation's result, given those of its operands."""
        match op.kind:
            case nodes.Input | nodes.Variable | nodes.Parameter | nodes.Delay:
                return self._current(self.axes[op.name])
            case nodes.Index:
                return (op.name,)
            case nodes.MatMul:
                return self._product(op, operands[0])
            case nodes.Reshape if op.crosses:
                return self._current(self.ports.target(op))
            case nodes.Reshape:
                source, target = op.detail
                return self._current(self._without(operands[0], source, op) + target)
            case nodes.At:
                return self._without(operands[0], (op.name,), op)
            case nodes.SlidingWindow:
                return self._current((*operands[0], op.detail))
            case nodes.Join:
                self._totals.setdefault(self._unknown(op), op.span)
                return self._current((self._unknown(op),))
            case nodes.Piece:
                if self._learning and len(operands[0]) == 1:
                    self._totals.setdefault(operands[0][0], op.span)
                parts, place = op.detail
                return parts[place]
            case nodes.Grad:
                return operands[1]
        return self.filled.get(op) or (self._function(op, operands) if operands else ())

    def _function(self, op: Op, operands: list[Axes]) -> Axes:
        over = op.detail or ()
        if op.name == "outer":
            return self._current(operands[0] + operands[1])
        if op.name == "solve":
            matrix, right = operands
            rest = self._without(matrix, over, op) + self._without(right, over[:1], op)
            return self._current(rest + over[1:])
        if op.name == "dot" and over:
            return self._current(sum((self._without(axes, over, op) for axes in operands), ()))
        widest = max(operands, key=len)
        if self._learning:
            for axes in (*operands, over):
                self._include(axes, widest, op)
        if op.kind is nodes.Apply and PRIMITIVES[op.name].mixes == "reduces":
            return self._without(widest, over, op) if over else ()
        return widest

    def _product(self, op: Op, operand: Axes) -> Axes:
        source, target = map(self._current, self.ends(op))
        for other in op.matrices[1:] if self._learning else ():
            for ours, theirs in zip((source, target), self.ends_of(other), strict=True):
                self._include(self._current(theirs), ours, op)
        further = self._without(operand, source, op)
        return self._current(further + target) if len(operand) > len(source) else target

    def _without(self, axes: Axes, removed: Axes, op: Op) -> Axes:
        """What is left of some axes, which must include those removed."""
        if self._learning:
            self._include(self._current(removed), self._current(axes), op)
        axes, removed = self._current(axes), self._current(removed)
        kept, missing = [a for a in axes if a not in removed], [a for a in removed if a not in axes]
        if not missing:
            return tuple(kept)
        if any(map(_is_unknown, missing)):
            return ()
        # The removed axes are among the unknown ones. As we cannot say which, the rest are new.
        unknown = [axis for axis in kept if _is_unknown(axis)]
        fresh = [self._unknown(op, at) for at in range(len(unknown) - len(missing))]
        return self._current((*(axis for axis in kept if axis not in unknown), *fresh))

    def _unknown(self, op: Op, at: int = 0) -> str:
        """An operation's own unknown axis, which is the same in every pass."""
        axis = self._own.setdefault((op, at), f"?{len(self._own)}")
        self._homes.setdefault(axis, self._owner)
        return axis

    def _include(self, part: Axes, whole: Axes, op: Op) -> None:
        """Learns what follows for certain from `part` being among `whole`."""
        self._several |= len(whole) > 1 or len(part) > 1
        if part == whole or not 0 < len(part) <= len(whole):
            return
        part, whole = self._current(part), self._current(whole)
        for axis in part:
            if axis not in whole:
                free = [a for a in whole if a not in part and (_is_unknown(a) or _is_unknown(axis))]
                if len(free) == 1:
                    self._equate(axis, free[0])
                elif len(whole) > 1 and _is_unknown(axis):
                    self._ambiguous[axis] = op

    def _equate(self, a: str, b: str) -> None:
        a, b = self._find(a), self._find(b)
        if a != b and (_is_unknown(a) or _is_unknown(b)):
            unknown, other = (a, b) if _is_unknown(a) else (b, a)
            self._equals[unknown] = other

    def _find(self, axis: str) -> str:
        equals = self._equals
        while axis in equals:
            parent = equals[axis]
            equals[axis] = axis = equals.get(parent, parent)
        return axis

    def _current(self, axes: Axes) -> Axes:
        """The axes as far as they are known by now, each once."""
        if len(axes) == 1:
            return (self._find(axes[0]),)
        return tuple(dict.fromkeys(map(self._find, axes)))

    def _settle(self, axes: Axes) -> Axes:
        """Makes any unknown axis H. Within an instance, that is the instance's own."""
        for axis in filter(_is_unknown, self._current(axes)):
            self._equals[axis] = self._prefix(axis) + "H"
        return self._current(axes)

    def _prefix(self, unknown: str) -> str:
        return self.scope.instance_of(self._homes.get(unknown, unknown[1:]))

    def _name_totals(self) -> None:
        """Gives a new space to each unknown axis that is joined or split."""
        fresh = FreshNames([*self.scope.declared, *self.scope.spaces])
        for axis, span in self._totals.items():
            if _is_unknown(axis := self._find(axis)):
                name = self._equals[axis] = fresh(self._prefix(axis) + "Z")
                self.made[name], self._rank[name] = span, len(self._rank)

    def _report_ambiguous(self) -> None:
        """An unknown axis defaults to H, but not that of a vector which meets several axes."""
        ends = {self._find(a) for ends in self.signatures.values() for end in ends for a in end}
        met = {self._find(axis): op for axis, op in self._ambiguous.items()}
        for name, signature in self.signatures.items():
            if any(_is_unknown(a) and a in met for end in signature for a in self._current(end)):
                self.shapeless.add(name)
        for name, weight in self.scope.weights.items():
            axis = self._find(f"?{name}")
            if _is_unknown(axis) and axis in met and axis not in ends:
                self.scope.report(
                    f"`{name}` must state its axes, because its partner has several",
                    weight.span,
                    f"write, for example, `{weight.kind} {name}: H`",
                    (met[axis].span, "they meet here"),
                )
