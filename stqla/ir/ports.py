"""Matches the ports of each instance with the axes that its caller gives and takes.

An instance keeps its own spaces. So an argument is reshaped to them on its way in, and a result is
reshaped back to the caller's on its way out.
"""

from collections import defaultdict
from collections.abc import Iterator

from stqla.ir import nodes
from stqla.ir.code import Code, Op
from stqla.ir.nodes import Axes
from stqla.ir.scope import Scope


def argument_of(port: str) -> str:
    return f"{port} argument"  # No name in a cell has a space.


class Ports:
    """`axes` is the table that inference is filling in. It also holds those of the `arguments`."""

    def __init__(self, scope: Scope, axes: dict[str, Axes], values: dict[str, Code]) -> None:
        self.scope, self.axes = scope, axes
        self.arguments: dict[str, Code] = {}
        self.entries: dict[str, list[Op]] = defaultdict(list)  # of each instance, in order
        self._outputs: dict[Op, str] = {}
        for name, code in values.items():
            if code and code[-1].kind is nodes.Reshape and code[-1].name == "enter":
                self.arguments[argument_of(name)] = code[:-1]
                self.entries[code[-1].detail[0]].append(code[-1])
            elif code and code[-1].kind is nodes.Reshape and code[-1].name == "leave":
                self._outputs[code[-1]] = code[0].name

    def read_by(self, op: Op) -> list[str]:
        """The names whose axes decide those of an operation."""
        if op not in self._outputs:
            return [op.name]
        return [argument_of(entry.detail[1]) for entry in self.entries[op.detail[0]]]

    def given(self, instance: str) -> dict[Axes, Axes]:
        """The axes of each input, and those of the first argument that is given for them."""
        found: dict[Axes, Axes] = {}
        for entry in self.entries[instance]:
            found.setdefault(self.axes[entry.detail[1]], self.axes[argument_of(entry.detail[1])])
        return found

    def matched(self, instance: str) -> dict[Axes, Axes]:
        """The caller's axes that stand for the instance's: one for one, if they are as many."""
        found: dict[Axes, Axes] = {}
        for port, argument in self.given(instance).items():
            if len(port) == len(argument):
                for own, callers in zip(port, argument, strict=True):
                    found.setdefault((own,), (callers,))
            elif port:
                found.setdefault(port, argument)
        return found

    def alike(self) -> Iterator[tuple[Axes, Axes, Op]]:
        """Pairs of arguments for inputs in one space."""
        for instance, entries in self.entries.items():
            given = self.given(instance)
            for entry in entries:
                port = entry.detail[1]
                yield given[self.axes[port]], self.axes[argument_of(port)], entry

    def source(self, op: Op, operand: Axes) -> Axes:
        """Arguments for inputs in one space are flattened in one order."""
        if op.name == "leave":
            return operand
        first = self.given(op.detail[0])[self.axes[op.detail[1]]]
        return first if set(first) == set(operand) else operand

    def target(self, op: Op) -> Axes:
        instance, name = op.detail
        if op.name == "enter":
            return self.axes[name]
        restored = self._restored(instance, self.axes[self._outputs[op]])
        stated = self.scope.stated.get(name, restored)
        return restored if set(stated) == set(restored) else stated

    def _restored(self, instance: str, axes: Axes) -> Axes:
        """The caller's axes in place of the instance's, where no axis then comes twice."""
        aliases = self.scope.instances[instance].aliases
        outside = self.matched(instance)
        outside |= {(own,): (callers,) for own, callers in aliases.items() if (own,) not in outside}
        found: Axes = ()
        while axes:
            own = next((own for own in outside if axes[: len(own)] == own), axes[:1])
            new = outside.get(own, own)
            found += own if set(new) & set(found) else new
            axes = axes[len(own) :]
        return found
