"""From a fixed machine over vectors to a cell: a neuron is an equation, and a link a delay."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stqla.catalog import parse
from stqla.dmm import neurons
from stqla.dmm.links import Link
from stqla.dmm.machine import Machine
from stqla.dmm.neurons import (
    NEURONS,
    OUT,
    SELF,
    Builtin,
    Constant,
    Linear,
    Regroup,
    Standard,
    VectorMap,
)
from stqla.dmm.values import Leaf, V
from stqla.graphs import reachable
from stqla.ir.cell import Cell
from stqla.nn import Recurrent
from stqla.primitives import PRIMITIVES

_SPELLINGS = {
    "identity": "{0}",
    "accumulator": "{0} + {1}",
    "product": "{0} * {1}",
    "dot": "{0} * {1}",  # of numbers; vectors need a sum too
    "compare": "relu({0} - {1})",
    "neg": "-{0}",
    "unit_elu": "elu({0})",
    "erfc": "1 - erf({0})",
}


@dataclass(frozen=True)
class MachineCell:
    """A machine as a cell, with the sizes and the parameters that make the two equal."""

    cell: Cell
    sizes: dict[str, int]
    parameters: dict[str, Tensor]
    dtype: torch.dtype

    def compile(self, **options: Any) -> Recurrent:
        """The one-layer module, holding the machine's numbers. Options are `stqla.compile`'s."""
        module = Recurrent(self.cell, sizes=self.sizes, **{"dtype": self.dtype, **options})
        module.load_state_dict({f"l0.{name}": self.parameters[name] for name in self.cell.params})
        return module


def to_cell(machine: Machine, inputs: Mapping[str, int], outputs: Sequence[str]) -> MachineCell:
    """The cell whose step t is the machine's tick t.

    `inputs` gives the size of the vectors fed to each input neuron, where 1 means numbers.
    `outputs` names the neurons to read.
    """
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not inputs or not outputs:
        raise ValueError("a cell needs at least one input and one output")
    if SELF in machine.neurons:
        raise ValueError(f"only a fixed machine can be a cell, and this one has {SELF}")
    return _CellWriter(machine, inputs, outputs).cell(outputs)


class _CellWriter:
    """Writes the cell's text. The user's names reach it only as letters and digits."""

    def __init__(self, machine: Machine, inputs: Mapping[str, int], outputs: Sequence[str]) -> None:
        self.machine, self.inputs = machine, inputs
        self.incoming: dict[str, dict[Link, float]] = defaultdict(dict)
        for link, weight in machine._weights_by_link().items():
            self.incoming[link.target][link] = weight
        known = machine.neurons
        if absent := [name for name in outputs if name not in known]:
            raise ValueError(f"the output {absent[0]!r} is not a neuron of this machine")
        used = reachable([*inputs, *outputs], self._sources)
        self.kinds = {name: self._kind(name) for name in [*inputs, *known] if name in used}
        self.names = {
            name: f"{'_'.join(re.findall('[A-Za-z][A-Za-z0-9]*', name)) or 'n'}_{number}"
            for number, name in enumerate(self.kinds)
        }
        self.starts = {name: _dense(machine.initial[name, OUT], name) for name in self.kinds}
        self.sizes = self._infer_sizes()
        self.numbers = self._find_numbers()
        self.spaces: dict[int, str] = {}  # one for each size
        for space, names in (("H", outputs), ("X", inputs)):
            if (size := self.sizes[next(iter(names))]) > 1:
                self.spaces.setdefault(size, space)
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self.parameters: dict[str, Tensor] = {}

    def _kind(self, name: str) -> Builtin:
        kind = neurons.resolve(name, self.machine.kinds)
        if not isinstance(kind, Builtin):
            raise ValueError(f"{name!r} is a Python function, which a cell cannot hold")
        if (kind is NEURONS["input"]) != (name in self.inputs):
            raise ValueError(f"`inputs` must list exactly the input neurons; see {name!r}")
        return kind

    def _sources(self, name: str, port: str | None = None) -> list[str]:
        return [link.source for link in self.incoming[name] if port in (None, link.input)]

    def _given(self, name: str, sizes: dict[str, int]) -> int:
        """The size of the vectors that reach a neuron."""
        return _common(name, *(sizes[source] for source in self._sources(name)))

    def _infer_sizes(self) -> dict[str, int]:
        """The size of each neuron's output. It starts as 1, and widens as vectors reach it."""
        sizes = {name: _size(start) for name, start in self.starts.items()}
        while True:
            before = dict(sizes)
            for name, kind in self.kinds.items():
                given = self._given(name, sizes)
                match kind:
                    case Constant():
                        size = _size(_dense(kind.value, name))
                    case VectorMap():
                        _common(name, given, kind.width)
                        size = _size(kind.map(torch.zeros(kind.width)))
                    case _:
                        reduces = kind in (NEURONS["dot"], NEURONS["max_norm"])
                        size = self.inputs.get(name, 1 if reduces else given)
                sizes[name] = _common(name, sizes[name], size)
            if sizes == before:
                return sizes

    def _find_numbers(self) -> set[str]:
        """The neurons that may emit one non-zero number, rather than a vector."""
        found = {name for name, start in self.starts.items() if V(start) and _size(start) == 1}
        found |= {name for name, size in self.sizes.items() if size == 1}
        found |= {n for n, k in self.kinds.items() if not getattr(k, "keeps_zero", True)}
        while True:
            before = len(found)
            for name, kind in self.kinds.items():
                ports = [bool(found.intersection(self._sources(name, p))) for p in kind.ports]
                passes = all(ports) if kind is NEURONS["product"] else any(ports)
                if passes and isinstance(kind, Standard):
                    found.add(name)
            if len(found) == before:
                return found

    def cell(self, outputs: Sequence[str]) -> MachineCell:
        for name, kind in self.kinds.items():
            label = self.names[name]
            if name not in self.inputs:
                self._equation(label, self.sizes[name], self._expression(name, kind))
            if V(self.starts[name]) and any(name in self._sources(n) for n in self.kinds):
                start = self._tensor("buffer", f"{label}_start", self.starts[name])
                self.declarations.append(f"init {label} = {start}")
        ins = [f"{self.names[name]}: {self._space(self.sizes[name])}" for name in self.inputs]
        outs = [f"out{i}: {self._space(self.sizes[name])}" for i, name in enumerate(outputs)]
        self.lines += [f"out{i} = {self.names[name]}" for i, name in enumerate(outputs)]
        sizes = [f"size {s} = {size}" for size, s in self.spaces.items() if s not in ("H", "X")]
        header = f"cell Machine({', '.join(ins)}) -> {', '.join(outs)}"
        text = "\n  ".join([header, *sizes, *self.declarations, *self.lines]) + "\n"
        spaces = {space: size for size, space in self.spaces.items()}
        return MachineCell(parse(text), spaces, self.parameters, self.machine.weights.dtype)

    def _expression(self, name: str, kind: Builtin) -> str:
        label, args = self.names[name], [self._sum(name, port) for port in kind.ports]
        given = self._given(name, self.sizes)
        match kind:
            case Constant():
                return self._tensor("param", f"{label}_value", kind.value.leaf)
            case Regroup(reduction="amax", target=()):
                return self._largest(label, kind.width, args[0])
            case Regroup(reduction="amax"):
                raise ValueError(f"{name!r} takes a maximum over one of several axes")
            case Linear():
                return self._apply("param", label, kind.matrix, args[0])
            case VectorMap():
                return self._apply("buffer", label, kind.map(torch.eye(kind.width)).T, args[0])
            case Standard(name="max_norm"):
                return self._largest(label, given, f"abs({args[0]})")
            case Standard(name="dot") if given > 1:
                if all(self.numbers.intersection(self._sources(name, p)) for p in kind.ports):
                    raise ValueError(
                        f"both inputs of {name!r} may be numbers on some ticks and vectors on "
                        "others, which a cell cannot tell apart; pass one through a Linear"
                    )
                return f"sum({args[0]} * {args[1]})"
            case Standard() if kind.name in _SPELLINGS:
                return _SPELLINGS[kind.name].format(*args)
        assert isinstance(kind, Standard)
        symbol = PRIMITIVES[kind.name].symbol
        return f" {symbol} ".join(args) if symbol else f"{kind.name}({', '.join(args)})"

    def _sum(self, name: str, port: str) -> str:
        """The weighted sum that the links give to an input."""
        terms = [
            ("" if weight == 1 else f"{weight!r} * ") + f"{self.names[link.source]}[t-1]"
            for link, weight in self.incoming[name].items()
            if link.input == port
        ]
        text = " + ".join(terms) or "0"
        return f"({text})" if " " in text else text

    def _apply(self, role: str, label: str, matrix: Tensor, operand: str) -> str:
        rows, columns = matrix.shape
        if columns == 1:
            return f"{self._tensor(role, f'{label}_W', matrix[:, 0])} * {operand}"
        operand = self._equation(f"{label}_in", columns, operand)
        if rows == 1:
            return f"sum({self._tensor(role, f'{label}_W', matrix[0])} * {operand})"
        return f"{self._tensor(role, f'{label}_W', matrix)} @ {operand}"

    def _largest(self, label: str, size: int, vector: str) -> str:
        return f"amax({self._equation(f'{label}_in', size, vector)})" if size > 1 else vector

    def _equation(self, label: str, size: int, expression: str) -> str:
        self.lines.append(f"{label}: {self._space(size)} = {expression}")
        return label

    def _tensor(self, role: str, label: str, leaf: Leaf) -> str:
        tensor = torch.as_tensor(leaf, dtype=self.machine.weights.dtype).detach().clone().squeeze()
        shape = " -> ".join(map(self._space, reversed(tensor.shape))) or "scalar"
        self.declarations.append(f"{role} {label}: {shape}")
        self.parameters[label] = tensor
        return label

    def _space(self, size: int) -> str:
        return "scalar" if size == 1 else self.spaces.setdefault(size, f"N{size:d}")


def _dense(value: V, name: str) -> Leaf:
    if any(value.leaves) or torch.as_tensor(value.leaf).ndim > 1:
        raise ValueError(f"{name!r} holds a tree or a matrix, and a cell carries only vectors")
    return value.leaf


def _size(leaf: Leaf) -> int:
    return torch.as_tensor(leaf).numel()


def _common(name: str, *sizes: int) -> int:
    """The size that these broadcast to."""
    if len(wide := sorted(set(sizes) - {1})) > 1:
        raise ValueError(f"vectors of sizes {wide[0]} and {wide[1]} meet in {name!r}")
    return wide[0] if wide else 1
