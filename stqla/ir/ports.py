"""Matches the ports of each instance with the axes that its caller gives and takes.

An instance keeps its own spaces. So an argument is reshaped to them on its way in, and a result is
reshaped back to the caller's on its way out.
"""

from collections import defaultdict
from collections.abc import Iterator

from stqla.ir.code import Code, Op
from stqla.ir.nodes import Axes
from stqla.ir.scope import Scope


def argument_of(port: str) -> str:
    """The name under which the argument for an instance's input is inferred."""
    return f"{port} argument"  # No name in a cell has a blank in it.


class Ports:
    """`axes` is the table that inference is filling in. It also holds those of the `arguments`."""

    def __init__(self, scope: Scope, axes: dict[str, Axes], values: dict[str, Code]) -> None:
        self.scope, self.axes = scope, axes
        self.arguments: dict[str, Code] = {}
        self._inputs: dict[str, dict[str, Op]] = defaultdict(dict)  # of each instance
        self._outputs: dict[Op, str] = {}  # the output that each outward crossing reads
        for name, (*operand, last) in values.items():
            if last.crosses and last.detail.inwards:
                self.arguments[argument_of(name)] = operand
                self._inputs[last.detail.instance][name] = last
            elif last.crosses:
                self._outputs[last] = operand[0].name

    def read_by(self, code: Code) -> set[str]:
        """The names whose axes decide those of some code."""
        if code[-1] in self._outputs:
            return {*map(argument_of, self._inputs[code[-1].detail.instance]), code[0].name}
        return {op.name for op in code}

    def _given(self, instance: str) -> dict[Axes, Axes]:
        """The axes of each input, and those of the first argument that is given for them."""
        found: dict[Axes, Axes] = {}
        for port in self._inputs[instance]:
            found.setdefault(self.axes[port], self.axes[argument_of(port)])
        return found

    def matched(self, instance: str) -> dict[Axes, Axes]:
        """The caller's axes that stand for the instance's: one for one, if they are as many."""
        found: dict[Axes, Axes] = {}
        for port, argument in self._given(instance).items():
            if len(port) == len(argument):
                for own, callers in zip(port, argument, strict=True):
                    found.setdefault((own,), (callers,))
            elif port:
                found.setdefault(port, argument)
        return found

    def alike(self) -> Iterator[tuple[Axes, Axes, Op]]:
        """For each argument: the axes of the first one in its port's space, and then its own."""
        for instance, inputs in self._inputs.items():
            given = self._given(instance)
            for port, op in inputs.items():
                yield given[self.axes[port]], self.axes[argument_of(port)], op

    def source(self, op: Op, operand: Axes) -> Axes:
        """The axes that a crossing takes. Arguments for one space are flattened in one order."""
        instance, port, inwards = op.detail
        first = self._given(instance)[self.axes[port]] if inwards else operand
        return first if set(first) == set(operand) else operand

    def target(self, op: Op) -> Axes:
        """The axes that a crossing gives."""
        instance, equation, inwards = op.detail
        if inwards:
            return self.axes[equation]
        restored = self._restored(instance, self.axes[self._outputs[op]])
        stated = self.scope.stated.get(equation, restored)
        return restored if set(stated) == set(restored) else stated

    def _restored(self, instance: str, axes: Axes) -> Axes:
        """The caller's axes in place of the instance's, unless an axis would then come twice."""
        aliases = self.scope.instances[instance].aliases
        outside = self.matched(instance)
        for own_space, callers_space in aliases.items():
            outside.setdefault((own_space,), (callers_space,))
        found: Axes = ()
        while axes:
            own = next((own for own in outside if axes[: len(own)] == own), axes[:1])
            callers = outside.get(own, own)
            found += own if set(callers) & set(found) else callers
            axes = axes[len(own) :]
        return found
