"""Infers the axes of every value, and the shape of every parameter that does not state one.

Axes flow forwards: a value has those of its widest operand, `outer` joins them and a reduction
removes them. A parameter with no stated shape has one unknown axis (a matrix has one at each end),
which takes the name of whatever it must equal. What stays unknown is H.

This module only solves. Elaboration then checks each operation, with every axis known.
"""

from collections import deque

from stqla.ir import nodes
from stqla.ir.nodes import Axes
from stqla.ir.resolve import Code, Op, Resolver, run
from stqla.ir.scope import WEIGHTS, MatrixShape
from stqla.primitives import PRIMITIVES


def _is_unknown(axis: str) -> bool:
    return axis[0] == "?"  # No name in a cell starts with "?".


class Spaces:
    """Gives `axes` for each value and each vector or scalar parameter, and `signatures`."""

    def __init__(self, resolved: Resolver) -> None:
        self.scope = scope = resolved.scope
        self.axes, self.signatures = dict(scope.stated), dict(scope.signatures)
        self._rank = {space: rank for rank, space in enumerate(scope.spaces)}
        self._equals: dict[str, str] = {}  # a union-find forest; a known axis is always a root
        self._learning = False  # whether `flow` also equates the axes that meet
        self._several = False  # whether any value that met another has several axes
        self._ambiguous: dict[str, Op] = {}  # unknown axes that met a partner with several
        for name in scope.of_kind(*WEIGHTS):
            if name not in scope.matrices:
                self.axes.setdefault(name, (f"?{name}",))
            elif name not in self.signatures:
                source = f"?{name}" if name in scope.symmetric else f"?{name}.T"
                self.signatures[name] = MatrixShape((source,), (f"?{name}",), ())

        # Each piece of code, beside the name whose axes must hold its result.
        self._uses = [(name, resolved.values[name]) for name in resolved.order]
        self._uses += resolved.inits.items()
        self._inferred = [name for name in scope.of_kind("equation") if name not in scope.stated]
        self._solve()

    def ordered(self, axes: Axes) -> Axes:
        """Inferred axes go X, H, then as declared."""
        return axes if len(axes) < 2 else tuple(sorted(axes, key=self._rank.__getitem__))

    def ends(self, product: Op) -> tuple[Axes, Axes]:
        """The axes of a product's operand and of its result."""
        source, target, per = self.signatures[product.name]
        return (per + target, per + source) if product.detail else (per + source, per + target)

    def _solve(self) -> None:
        while True:
            known = len(self._equals)
            self._propagate()
            self._learn()
            # Equating axes can change how many a value has only if some value has several.
            if len(self._equals) == known or not self._several:
                break
        self._report_ambiguous()
        self.axes = {name: self._settle(axes) for name, axes in self.axes.items()}
        for name, signature in self.signatures.items():
            self.signatures[name] = MatrixShape(*map(self._settle, signature))
        if self._several:
            self._propagate()
        for name in self._inferred:
            self.axes[name] = self.ordered(self._settle(self.axes[name]))

    def _propagate(self) -> None:
        """Every equation starts as a scalar, and widens as vectors reach it."""
        self.axes.update(dict.fromkeys(self._inferred, ()))
        inferred = set(self._inferred)
        uses = [use for use in self._uses if use[0] in inferred]
        readers: dict[str, list[int]] = {name: [] for name in inferred}
        for at, (_, code) in enumerate(uses):
            for name in inferred.intersection([op.name for op in code]):
                readers[name].append(at)
        pending, waiting = deque(range(len(uses))), set(range(len(uses)))
        while pending:
            waiting.remove(at := pending.popleft())
            name, code = uses[at]
            axes = run(code, self.flow)
            if len(axes) > len(self.axes[name]):
                self.axes[name] = axes
                woken = [reader for reader in readers[name] if reader not in waiting]
                pending.extend(woken)
                waiting.update(woken)

    def _learn(self) -> None:
        """Equates the axes that must be equal. Each value must have all its axes by now."""
        self._learning, self._several = True, False
        for name, code in self._uses:
            axes = run(code, self.flow)
            if name in self.axes:
                self._include(axes, self._current(self.axes[name]), code[-1])
            elif name in self.signatures:
                self._learn_matrix(self.signatures[name], code)
        self._learning = False

    def _learn_matrix(self, signature: MatrixShape, code: Code) -> None:
        """A matrix has the shape of each matrix that its initial value reads."""
        for op in code:
            if op.kind is nodes.Weights:
                for ours, theirs in zip(signature, self.signatures[op.name], strict=True):
                    self._include(self._current(ours), self._current(theirs), op)

    def flow(self, op: Op, operands: list[Axes]) -> Axes:
        """The axes of an operation's result, given those of its operands."""
        if op.kind is nodes.MatMul:
            source, target = self.ends(op)
            if self._learning:
                self._include(self._current(source), self._current(operands[0]), op)
            return self._current(target)
        if not operands:
            if op.kind in (nodes.Input, nodes.Variable, nodes.Parameter, nodes.Delay):
                return self._current(self.axes[op.name])
            return (op.name,) if op.kind is nodes.Index else ()
        if op.name == "outer":
            return self._current(operands[0] + operands[1])
        widest = max(operands, key=len)
        if self._learning:
            for axes in (*operands, op.detail or ()):
                self._include(axes, widest, op)
        if op.kind is nodes.Apply and PRIMITIVES[op.name].mixes == "reduces":
            return self._reduce(self._current(widest), op)
        return widest

    def _reduce(self, axes: Axes, op: Op) -> Axes:
        if not op.detail:
            return ()
        kept = [axis for axis in axes if axis not in op.detail]
        if len(axes) - len(kept) == len(op.detail):
            return tuple(kept)
        # Some unknown axes are the ones reduced. Those that remain are not known to be any of them.
        unknown = [axis for axis in kept if _is_unknown(axis)]
        remaining = range(len(unknown) - sum(axis not in axes for axis in op.detail))
        fresh = [f"?{op.span}{at}" for at in remaining]
        return self._current((*(axis for axis in kept if axis not in unknown), *fresh))

    def _include(self, part: Axes, whole: Axes, op: Op) -> None:
        """Learns what follows for certain from `part` being among `whole`."""
        self._several |= len(whole) > 1 or len(part) > 1
        if part == whole or not part:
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
        if len(axes) == 1:
            return (self._find(axes[0]),)
        return tuple(dict.fromkeys(map(self._find, axes)))

    def _settle(self, axes: Axes) -> Axes:
        return tuple(dict.fromkeys("H" if _is_unknown(a) else a for a in self._current(axes)))

    def _report_ambiguous(self) -> None:
        """An unknown axis defaults to H, but not that of a vector which meets several axes."""
        ends = {self._find(a) for ends in self.signatures.values() for end in ends for a in end}
        met = {self._find(axis): op for axis, op in self._ambiguous.items()}
        for name, weight in self.scope.of_kind(*WEIGHTS).items():
            axis = self._find(f"?{name}")
            if _is_unknown(axis) and axis in met and axis not in ends:
                self.scope.report(
                    f"`{name}` must state its axes, because its partner has several",
                    weight.span,
                    f"write, for example, `{weight.kind} {name}: H`",
                    (met[axis].span, "they meet here"),
                )
