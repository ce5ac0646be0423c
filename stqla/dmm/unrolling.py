"""From a compiled cell to a machine that computes the same sequence.

Sums and multiples become weights, and every other operation becomes a neuron. A neuron takes a
tick, so a step of the cell takes `period` ticks: a neuron at `time` emits its value for step s at
tick `time + s * period`. Chains of identity neurons hold each value until it is read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from stqla.dmm.links import GrowthError, Limits
from stqla.dmm.machine import Machine
from stqla.dmm.neurons import NEURONS, OUT, PORTS, Constant, Coordinatewise, Linear, Neuron, Regroup
from stqla.dmm.values import Leaf, V
from stqla.nn import Recurrent
from stqla.nn.layer import Layer
from stqla.runtime.reference import evaluate
from stqla.runtime.routine import Mode
from stqla.step.lower import Precision
from stqla.step.value import Term, Value, count, m

Sum = dict[tuple[str, int], float]
"""A weighted sum of neurons' outputs, each from a number of steps ago."""

ONE, CLOCK = "one", "identity:#clock"  # No name in a cell starts with "#", so none can clash.


@dataclass(frozen=True)
class Unrolled:
    """A cell as a machine. Calling it on the module's input gives the module's output.

    Step s enters the neurons `inputs` at tick `s * period`, and leaves `outputs` `latency` later.
    """

    machine: Machine
    period: int
    latency: int
    inputs: tuple[str, ...]
    outputs: dict[str, int]  # each neuron, and the size of its vectors
    batch_first: bool

    def __call__(self, x: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        xs = [x] if isinstance(x, Tensor) else x
        if len(xs) != len(self.inputs) or len({each.shape[:-1] for each in xs}) > 1:
            raise ValueError(f"expected a (time, batch, features) tensor for each of {self.inputs}")
        time = int(self.batch_first and xs[0].ndim == 3)
        xs = [each.movedim(time, 0) for each in xs]
        steps, *batch, _ = xs[0].shape
        ticks = range((steps - 1) * self.period + self.latency + 1 if steps else 0)
        feed: dict[str, list[Leaf]] = {
            name: [0 if t % self.period else each[min(t // self.period, steps - 1)] for t in ticks]
            for name, each in zip(self.inputs, xs, strict=True)
        }
        states = self.machine.run(len(ticks), feed)[self.latency :: self.period]
        ys = []
        for name, size in self.outputs.items():
            zeros = self.machine.weights.new_zeros(1, *batch, size)
            y = torch.cat([zeros[:0], *(zeros + s.output(name).leaf for s in states)])
            ys.append(y.movedim(0, time))
        return ys[0] if len(ys) == 1 else tuple(ys)


def from_cell(module: Recurrent) -> Unrolled:
    """The machine for a compiled module, as in `eval()` mode, with a copy of its weights."""
    if not isinstance(module, Recurrent):
        raise TypeError(f"expected a module from stqla.compile, not {type(module).__name__}")
    if module.bidirectional:
        raise ValueError("a machine runs forward in time, so the module cannot be bidirectional")
    for layer in module._layers():
        _check_delays(layer)
    net = _Network()
    names = tuple(net.add(f"input:{name}") for name in module.cell.inputs)
    inputs: list[Sum] = [{(name, 0): 1} for name in names]
    with torch.no_grad():
        starts = Recurrent.initial_state(module)  # a dict, also for a module from `from_torch`
        for layer in module._layers():
            outputs = _LayerBuilder(net, layer, module._sample().dtype).build(inputs, starts)
            inputs[0] = outputs[0][0]
    latency = max(net.ready(total) for total, _ in outputs)
    sizes = {
        net.add(f"identity:{name}", total, time=latency): size
        for name, (total, size) in zip(module.cell.outputs, outputs, strict=True)
    }
    period = 1 + max((net.times[name] for name in net.starts), default=0)
    machine = net.machine(period, module._sample().dtype)
    return Unrolled(machine, period, latency, names, sizes, module.batch_first)


def _check_delays(layer: Layer) -> None:
    """Each step of a delay takes at least one neuron, so refuse before building any of them."""
    for delay in (node for node in layer._cell.reads if node.op == "delay"):
        steps = layer._binding.lag(delay.steps)
        if steps > Limits.neurons:
            raise GrowthError(
                f"the delay of {steps:,} steps in `{delay}` needs more than the "
                f"{Limits.neurons:,} neurons that a machine made from a cell may have"
            )


class _Network:
    """Neurons and their timing, before the delays are padded."""

    def __init__(self) -> None:
        self.kinds: dict[str, Neuron] = {ONE: Constant(1)}
        self.inputs: dict[str, tuple[Sum, ...]] = {}
        self.times = {ONE: 0}
        self.starts: dict[str, Leaf] = {}  # for each state, its value before the first step

    def ready(self, *totals: Sum) -> int:
        """The first time at which a neuron can read these."""
        return max((self.times[n] + 1 for t in totals for n, lag in t if not lag), default=0)

    def add(self, name: str, *inputs: Sum, kind: Neuron | None = None, time: int = 0) -> str:
        self.inputs[name], self.times[name] = inputs, max(time, self.ready(*inputs))
        if kind:
            self.kinds[name] = kind
        return name

    def apply(self, label: str, *inputs: Sum, kind: Neuron | None = None) -> Sum:
        return {(self.add(f"{label}:{len(self.inputs)}", *inputs, kind=kind), 0): 1}

    def gated(self, total: Sum) -> Sum:
        """Replaces the value by 1 on ticks between steps, where a NaN would spoil the gradient."""
        self.add(CLOCK, {(CLOCK, 1): 1})
        self.starts[CLOCK] = 1
        return self.apply("where", {(CLOCK, 0): 1}, total, {(ONE, 0): 1})

    def machine(self, period: int, dtype: torch.dtype) -> Machine:
        links, lengths = [], dict.fromkeys(self.times, 0)
        for target, totals in self.inputs.items():
            for port, total in zip(PORTS, totals, strict=False):
                for (source, lag), weight in total.items():
                    wait = self.times[target] - 1 - self.times[source] + lag * period
                    wait = 0 if isinstance(self.kinds.get(source), Constant) else wait
                    lengths[source] = max(lengths[source], wait)
                    links.append(((target, port, _delayed(source, wait), OUT), weight))
        Limits().check(neurons=sum(lengths.values()))
        for name, length in lengths.items():
            for wait in range(length):
                links.append(((_delayed(name, wait + 1), "x", _delayed(name, wait), OUT), 1))
        # The chains start out holding each state's values for the steps before the first.
        initial = {
            (_delayed(name, wait), OUT): start
            for name, start in self.starts.items()
            for wait in range(period - 1 - self.times[name], lengths[name] + 1, period)
        }
        return Machine(V.from_leaves(links), self.kinds, initial=initial, dtype=dtype)


def _delayed(name: str, ticks: int) -> str:
    return f"identity:{name.removeprefix('identity:')}+{ticks}" if ticks else name


def _weighted(*terms: tuple[float, Sum]) -> Sum:
    result: Sum = defaultdict(float)
    for factor, total in terms:
        for source, weight in total.items():
            result[source] += factor * weight
    return result


class _LayerBuilder:
    """Adds a layer's step program to a network. A value's axes are flattened into one."""

    def __init__(self, net: _Network, layer: Layer, dtype: torch.dtype) -> None:
        self.net, self.layer, self.dtype = net, layer, dtype
        mode, precision = Mode(), Precision("f64", "f64", "f64")
        self.program = program = layer._routine.variant(mode, precision).program
        tensors = layer._tensors()
        parameters = dict(zip(program.parameters, tensors, strict=True))
        weights = evaluate(program.weights, parameters, tensors[0].device if tensors else None)
        self.weights = dict(zip(program.weights, weights, strict=True))
        self.sums: dict[Value, Sum] = {}

    def build(self, inputs: list[Sum], starts: dict[str, Tensor]) -> list[tuple[Sum, int]]:
        """Each output, and its size."""
        program = self.program
        self.sums.update(zip(program.inputs, inputs, strict=True))
        for value in program.values:
            if value.varies:
                self._sum(value)
        for name, (*_, newest) in program.entries.items():
            state = self.net.add(self._state(name), self._sum(program.states[newest]))
            start = starts[f"{self.layer._name}.{name}"]
            self.net.starts[state] = start.flatten()[: count(newest.axes)]
        return [(self._sum(value), count(value.axes)) for value in program.outputs.values()]

    def _sum(self, value: Value) -> Sum:
        if value not in self.sums:
            self.sums[value] = self._convert(value)
        return self.sums[value]

    def _weight(self, value: Value) -> Tensor:
        return self.weights[value].to(self.dtype, copy=True)

    def _state(self, name: str) -> str:
        return f"identity:{self.layer._name}/{name}"

    def _convert(self, value: Value) -> Sum:
        net = self.net
        match value.op:
            case "number":
                return {(ONE, 0): value.number}
            case "past":
                return {(self._state(value.label.name), value.label.lag): 1}
            case _ if not value.varies:
                constant = Constant(self._weight(value).flatten())
                return net.apply(value.label.name or "weight", kind=constant)
            case "matmul":
                return _weighted(*((1, self._product(term)) for term in value.terms))
            case "dot":
                return self._regrouped(m.mul(*value.args), value)
        args = [self._regrouped(arg, value) for arg in value.args]
        known = [a.number if a.op == "number" and isfinite(a.number) else None for a in value.args]
        match value.op, known:
            case "spread" | "sum" | "amax", _:
                return args[0]
            case "add" | "sub", _:
                return _weighted((1, args[0]), (1 if value.op == "add" else -1, args[1]))
            case "neg", _:
                return _weighted((-1, args[0]))
            case ("mul", [float(factor), _]) | ("mul", [_, float(factor)]):
                return _weighted((factor, args[known[0] is not None]))
            case "mul", _:
                return net.apply("product", *args)
        if _is_partial(NEURONS[value.op]):
            args = [net.gated(a) if k is None else a for a, k in zip(args, known, strict=True)]
        return net.apply(value.op, *args)

    def _regrouped(self, arg: Value, user: Value) -> Sum:
        """An argument on the axes of the value that reads it. A scalar broadcasts as it is."""
        if arg.axes in ((), user.axes):
            return self._sum(arg)
        source, target = (tuple(axis.name for axis in each.axes) for each in (arg, user))
        sizes = tuple((name, size) for name, size in dict.fromkeys(arg.axes + user.axes))
        kind = Regroup(source, target, sizes, "amax" if user.op == "amax" else "sum")
        return self.net.apply(user.op if user.over else "spread", self._sum(arg), kind=kind)

    def _product(self, term: Term) -> Sum:
        weight = self._weight(term.matrix)
        weight = torch.block_diag(*weight) if weight.dim() == 3 else weight
        kind = Linear(weight.T if term.transposed else weight)
        label = term.matrix.label.name or "matrix"
        return self.net.apply(label, self._sum(term.operand), kind=kind)


def _is_partial(kind: Neuron) -> bool:
    """Whether a function is infinite or undefined for some small arguments."""
    assert isinstance(kind, Coordinatewise)
    grid = torch.meshgrid([torch.tensor([-1.0, 0.0])] * len(kind.ports), indexing="ij")
    return not kind.function(*grid).isfinite().all()
