"""From a compiled cell to a machine that computes the same sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stqla.dmm.layers import LayerBuilder
from stqla.dmm.links import GrowthError, Limits
from stqla.dmm.machine import Machine
from stqla.dmm.network import Network, Sum
from stqla.dmm.values import Leaf
from stqla.ir.cell import Cell
from stqla.nn import Recurrent
from stqla.nn.layer import Layer
from stqla.nn.ports import Shapes, flattened, layout_of, listed, unflattened
from stqla.runtime.stages import repeated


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
    cell: Cell
    shapes: tuple[Shapes, Shapes] | None  # of the inputs and the equations, unless flattened

    def __call__(
        self, x: Tensor | Sequence[Tensor] | Mapping[str, Tensor]
    ) -> Tensor | tuple[Tensor, ...]:
        cell = self.cell
        xs = [x] if isinstance(x, Tensor) else listed(x, cell) if isinstance(x, Mapping) else [*x]
        wrong = ValueError(f"expected a (time, batch, features) tensor for each of {self.inputs}")
        if len(xs) != len(self.inputs):
            raise wrong
        axes = next(iter(cell.inputs.values())) if self.shapes else ("features",)
        layout = layout_of(xs[0], False, self.batch_first, axes)
        xs = flattened(xs, self.shapes[0], cell, layout) if self.shapes else xs
        for i, name in enumerate(cell.inputs):
            if name in cell.statics:
                [xs[i]] = repeated([xs[i]], xs[0], layout)
        if len({each.shape[:-1] for each in xs}) > 1:
            raise wrong
        time = layout.time or 0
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
        if self.shapes:
            ys = [*map(unflattened, ys, map(self.shapes[1].__getitem__, cell.outputs))]
        return ys[0] if len(ys) == 1 else tuple(ys)


def from_cell(module: Recurrent) -> Unrolled:
    """The machine for a compiled module, as in `eval()` mode, with a copy of its weights."""
    if not isinstance(module, Recurrent):
        raise TypeError(f"expected a module from stqla.compile, not {type(module).__name__}")
    if module.bidirectional:
        raise ValueError("a machine runs forward in time, so the module cannot be bidirectional")
    for layer in module._layers():
        _check_layer(layer)
    net = Network()
    names = tuple(net.add(f"input:{name}") for name in module.cell.inputs)
    inputs: list[Sum] = [{(name, 0): 1} for name in names]
    with torch.no_grad():
        starts = Recurrent.initial_state(module)  # a dict, also for a module from `from_torch`
        for layer in module._layers():
            outputs = LayerBuilder(net, layer, module._sample().dtype).build(inputs, starts)
            inputs[0] = outputs[0][0]
    latency = max(net.ready(total) for total, _ in outputs)
    sizes = {
        net.add(f"identity:{name}", total, time=latency): size
        for name, (total, size) in zip(module.cell.outputs, outputs, strict=True)
    }
    period = 1 + max((net.times[name] for name in net.starts), default=0)
    machine = net.machine(period, module._sample().dtype)
    shapes = None if module.flatten else (module._given, module._traced[module._stack[-1][0]])
    return Unrolled(machine, period, latency, names, sizes, module.batch_first, module.cell, shapes)


def _check_layer(layer: Layer) -> None:
    reads = layer._cell.unrolled(layer._binding).reads
    for noise in (node for node in reads if node.op == "noise"):
        raise ValueError(f"a machine draws no random numbers, so it cannot hold `{noise}`")
    # Each step of a delay takes at least one neuron, so refuse before building any of them.
    for delay in (node for node in reads if node.op == "delay"):
        steps = layer._binding.lag(delay.steps)
        if steps > Limits.neurons:
            raise GrowthError(
                f"the delay of {steps:,} steps in `{delay}` needs more than the "
                f"{Limits.neurons:,} neurons that a machine made from a cell may have"
            )
