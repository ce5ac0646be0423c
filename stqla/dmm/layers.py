"""Adds a layer's step program to a network.

Sums and multiples become weights, and every other operation becomes a neuron. A value's axes are
flattened into one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite

import torch
from torch import Tensor

from stqla.dmm.network import ONE, Network, Sum, weighted
from stqla.dmm.neurons import (
    NEURONS,
    OUT,
    PORTS,
    Constant,
    Coordinatewise,
    Gather,
    Linear,
    Neuron,
    Regroup,
)
from stqla.dmm.values import V
from stqla.nn.layer import Layer
from stqla.runtime.reference import align, evaluate, shape_of
from stqla.step.lower import Options, Precision
from stqla.step.value import Term, Value, count, m, stand_in


class LayerBuilder:
    def __init__(self, net: Network, layer: Layer, dtype: torch.dtype) -> None:
        self.net, self.layer, self.dtype = net, layer, dtype
        # A machine's initial values are fixed, so a state that starts from an input is reset once.
        options = Options(reset=any(layer._routine.started.values()))
        _, program = layer._routine.lower(options, Precision("f64", "f64", "f64"))
        self.program = program
        tensors = layer._tensors()
        parameters = dict(zip(program.parameters, tensors, strict=True))
        weights = evaluate(program.weights, parameters, tensors[0].device if tensors else None)
        self.weights = dict(zip(program.weights, weights, strict=True))
        self.sums: dict[Value, Sum] = {}

    def build(self, inputs: list[Sum], starts: dict[str, Tensor]) -> list[tuple[Sum, int]]:
        """Adds the layer's neurons, and returns each output with its size."""
        net, program = self.net, self.program
        self.sums.update(zip(program.inputs, inputs, strict=False))
        for flag in program.inputs[len(inputs) :]:  # The step's number, or whether it is the first.
            is_age = flag.label.role == "age"
            self.sums[flag] = net.age() if is_age else net.apply("eq", net.age(), {})
        # A chain of states is one neuron, which is read further and further back.
        heads: dict[str, Value] = {}
        for past in sorted(program.states, key=lambda past: past.label.lag):
            newer = program.states[past]
            _, name, lag, length, part = past.label
            follows = (newer.label.name, newer.label.lag + length, newer.label.part)
            if newer.op == "past" and follows == (name, lag, part):
                [(neuron, lag)] = self.sums[newer]
            else:
                neuron, lag = f"identity:{self.layer._name}/{name}", 0
                neuron += f":{len(heads)}" * (neuron in heads)
                heads[neuron] = past
            self.sums[past] = {(neuron, lag + length): 1}
        for value in program.values:
            if value.varies:
                self._sum(value)
        for neuron, past in heads.items():
            net.add(neuron, self._sum(program.states[past]))
            entry = starts.get(f"{self.layer._name}.{past.label.name}")
            net.starts[neuron] = 0 if entry is None else _part_of(entry, past)
        return [(self._sum(value), count(value.axes)) for value in program.outputs.values()]

    def _sum(self, value: Value) -> Sum:
        if value not in self.sums:
            self.sums[value] = self._convert(value)
        return self.sums[value]

    def _weight(self, value: Value) -> Tensor:
        return self.weights[value].to(self.dtype, copy=True)

    def _convert(self, value: Value) -> Sum:
        net = self.net
        match value.op:
            case "number":
                return {(ONE, 0): value.number}
            case _ if not value.varies:
                constant = Constant(self._weight(value).flatten())
                return net.apply(value.label.name or "weight", kind=constant)
            case "matmul":
                return weighted(*((1, self._product(term)) for term in value.terms))
            case "dot":
                return self._regrouped(m.mul(*value.args), value)
            case "view" | "cast":
                return self._sum(value.args[0])
            case "slice" | "join":
                moved = (
                    net.apply(value.op, self._sum(arg), kind=_gather(value, position))
                    for position, arg in enumerate(value.args)
                )
                return weighted(*((1, total) for total in moved))
            case "cumsum" | "cumsum_back":
                return self._cumulative(value)
            case "solve" | "logdet":
                return self._pivoting(value)
        args = [self._regrouped(arg, value) for arg in value.args]
        known = [a.number if a.op == "number" and isfinite(a.number) else None for a in value.args]
        match value.op, known:
            case "spread" | "sum" | "amax", _:
                return args[0]
            case "add" | "sub", _:
                return weighted((1, args[0]), (1 if value.op == "add" else -1, args[1]))
            case "neg", _:
                return weighted((-1, args[0]))
            case ("mul", [float(factor), _]) | ("mul", [_, float(factor)]):
                return weighted((factor, args[known[0] is not None]))
            case "mul", _:
                return net.apply("product", *args)
        if _is_partial(NEURONS[value.op]):
            pairs = zip(args, known, strict=True)
            args = [net.gated(a, {(ONE, 0): 1}) if k is None else a for a, k in pairs]
        return net.apply(value.op, *args)

    def _regrouped(self, arg: Value, user: Value) -> Sum:
        """An argument on the axes of the value that reads it. A scalar broadcasts as it is."""
        if arg.axes in ((), user.axes):
            return self._sum(arg)
        source, target = (tuple(axis.name for axis in each.axes) for each in (arg, user))
        sizes = tuple((name, size) for name, size in dict.fromkeys(arg.axes + user.axes))
        kind = Regroup(source, target, sizes, "amax" if user.op == "amax" else "sum")
        return self.net.apply(user.op if user.over else "spread", self._sum(arg), kind=kind)

    def _cumulative(self, value: Value) -> Sum:
        """A cumulative sum, by adding the entries that lie 1, 2, 4, ... places away."""
        [axis], total = value.along, self._regrouped(value.args[0], value)
        size, dim = count(value.axes), value.axes.index(axis)
        places, back = torch.arange(size).view(shape_of(value)), value.op == "cumsum_back"
        for shift in (2**level for level in range((axis.size - 1).bit_length())):
            sources = places.roll(-shift if back else shift, dim)
            sources.narrow(dim, -shift if back else 0, shift).fill_(-1)
            kind = Gather(size, tuple(sources.flatten().tolist()))
            total = weighted((1, total), (1, self.net.apply(value.op, total, kind=kind)))
        return total

    def _pivoting(self, value: Value) -> Sum:
        (matrix, *rest), net = value.args, self.net
        eye = align(torch.eye(value.along[0].size, dtype=self.dtype), value.along, matrix.axes)
        idle = net.apply("eye", kind=Constant(eye.expand(shape_of(matrix)).flatten()))
        args = net.gated(self._sum(matrix), idle), *map(self._sum, rest)
        return net.apply(value.op, *args, kind=_Pivoting(value, self.dtype))

    def _product(self, term: Term) -> Sum:
        weight = self._weight(term.matrix)
        weight = torch.block_diag(*weight) if weight.dim() == 3 else weight
        weight = weight.T if term.transposed else weight
        if (shared := count(term.operand.axes) // weight.shape[1]) > 1:
            weight = torch.block_diag(*[weight] * shared)
        kind = Linear(weight)
        label = term.matrix.label.name or "matrix"
        return self.net.apply(label, self._sum(term.operand), kind=kind)


def _is_partial(kind: Neuron) -> bool:
    """Whether a function is infinite or undefined for some small arguments."""
    assert isinstance(kind, Coordinatewise)
    grid = torch.meshgrid([torch.tensor([-1.0, 0.0])] * len(kind.ports), indexing="ij")
    return not kind.function(*grid).isfinite().all()


def _part_of(entry: Tensor, past: Value) -> Tensor:
    """A state's first value, from its entry in the module's state, whose steps are all alike."""
    _, offset, strides = past.part
    return entry.contiguous().as_strided(shape_of(past), strides, offset).flatten()


def _computed(value: Value, args: Sequence[Tensor]) -> Tensor:
    """An operation's result for these tensors as its arguments."""
    leaves = tuple(stand_in("input", str(i), arg) for i, arg in enumerate(value.args))
    known = dict(zip(leaves, args, strict=True))
    return evaluate([replace(value, args=leaves)], known, args[0].device)[0]


def _gather(value: Value, position: int) -> Gather:
    """Moves one argument of a slice or a join to its place in the result."""
    args = [torch.full(shape_of(arg), -1) for arg in value.args]
    size = args[position].numel()
    args[position] = torch.arange(size).view_as(args[position])
    return Gather(size, tuple(_computed(value, args).flatten().tolist()))


@dataclass(frozen=True)
class _Pivoting:
    """A neuron for `solve` or `logdet`. Which rows they swap depends on the data."""

    value: Value
    dtype: torch.dtype

    def __call__(self, inputs: V) -> V:
        leaves = [torch.as_tensor(inputs[port].leaf, dtype=self.dtype) for port in PORTS[:2]]
        rows = torch.broadcast_shapes(*(leaf.shape[:-1] for leaf in leaves))
        args = [
            leaf.expand(*rows, count(arg.axes)).reshape((*rows, *shape_of(arg)))
            for leaf, arg in zip(leaves, self.value.args, strict=False)
        ]
        return V({OUT: _computed(self.value, args).reshape(*rows, -1).to(self.dtype)})
