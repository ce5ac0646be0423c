"""A machine between two ticks, and a run of them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from stqla.dmm.engine import NeuronLayer, Wiring
from stqla.dmm.links import Link, as_matrix, check_input, check_output, neurons_of
from stqla.dmm.neurons import NEURONS, OUT, PORTS, SELF, resolve
from stqla.dmm.packing import PATH, LeafBlock, Packed, at_port, coalesce, drop_zeros
from stqla.dmm.values import Leaf, Tree, V

M = TypeVar("M")  # This is always `Machine`, whose module imports this one.


@dataclass(frozen=True, eq=False, repr=False)
class State(Generic[M]):
    """A machine just after a tick. It never changes, so a run can branch from any state."""

    tick: int  # counted from 0, and -1 before the first
    _machine_with: Callable[[list[Link], Tensor, V], M]  # from links, weights and first outputs
    _wiring: Wiring
    _weights: Tensor
    _outputs: Packed
    _inputs: Packed
    _layer: NeuronLayer  # which numbered the ports of `_inputs`

    def step(self, feed: Mapping[str, Tree] | None = None) -> "State[M]":
        """The state after one more tick, in which the `input` neurons emit `feed`."""
        try:
            return self._step(feed or {})
        except Exception as error:
            error.add_note(f"at tick {self.tick + 1}")
            raise

    def _step(self, feed: Mapping[str, Tree]) -> "State[M]":
        old, context = self._wiring, self._wiring.context
        for name in feed:
            if resolve(name, context.declared) is not NEURONS["input"]:
                raise ValueError(f"{name!r} cannot be fed, because it is not an input neuron")
        fed = context.packer.pack({(name, OUT): V(value) for name, value in feed.items()})

        inputs = drop_zeros(old.propagate(self._weights, self._outputs))
        outputs = drop_zeros(coalesce([*old.layer(inputs), *fed]))

        new, weights = old, self._weights
        if SELF in old.neurons:  # Once Self has erased its own links, the matrix stays as it is.
            paths, weights = self._next_matrix(at_port(outputs, context.packer.outputs[SELF, OUT]))
            if not np.array_equal(old.paths, paths):
                new = Wiring(context, paths, old)
                # A new neuron joins this tick, as if it had always been running on empty inputs.
                added = NeuronLayer(context, (n for n in new.neurons if n not in old.neurons))
                outputs = drop_zeros(coalesce([*outputs, *added([])]))
        context.limits.check(leaves=sum(len(block.keys) for block in outputs))
        return State(self.tick + 1, self._machine_with, new, weights, outputs, inputs, old.layer)

    def _next_matrix(self, output: Packed) -> LeafBlock:
        """The weights by the numbers of their links, given the output of `Self`."""
        for keys, data in output:
            if data.shape[1:].numel() != 1:
                link = self._layer.packer.paths.by_number[keys[0] & PATH]
                raise ValueError(f"the weight of {link} has shape {tuple(data.shape[1:])}, not ()")
        # Self removes a link by changing its weight to 0, so a link that was already at 0 stays.
        old = LeafBlock(self._wiring.paths, self._weights.detach())
        zeros = old.where(~old.present())
        blocks = [LeafBlock(keys & PATH, data.flatten()) for keys, data in output]
        (matrix,) = coalesce([*blocks, zeros]) or [zeros]
        kept = matrix.present()
        kept[matrix.keys.searchsorted(zeros.keys)] = True
        return matrix.where(kept)

    def input(self, neuron: str, port: str = PORTS[0]) -> V:
        """What the links gave to this input."""
        check_input(neuron, port, self._wiring.context.declared)
        return self._layer.packer.value(self._inputs, self._layer.inputs.get((neuron, port)))

    def output(self, neuron: str, port: str = OUT) -> V:
        """What the neuron emitted at this output."""
        check_output(neuron, port, self._wiring.context.declared)
        packer = self._layer.packer
        return packer.value(self._outputs, packer.outputs.get((neuron, port)))

    @property
    def outputs(self) -> V:
        """Every output, under its neuron and port."""
        packer = self._layer.packer
        ports, leaves = packer.outputs.by_number, packer.unpack(self._outputs)
        return V.from_leaves((ports[number] + path, leaf) for number, path, leaf in leaves)

    @property
    def matrix(self) -> V:
        """The network matrix that the next tick will use."""
        return as_matrix(self._wiring.links, self._weights)

    @property
    def neurons(self) -> list[str]:
        """The neurons that have a link."""
        return neurons_of(self._wiring.links)

    def machine(self) -> M:
        """A machine that starts from here: one to save, draw or run on."""
        leaves = self.outputs.leaves.items()
        initial = V.from_leaves((path, leaf) for path, leaf in leaves if path[0] != SELF)
        return self._machine_with(self._wiring.links, self._weights, initial)

    def __repr__(self) -> str:
        return f"<State after tick {self.tick}: {len(self.neurons)} neurons>"


class Run(list[State[M]]):
    """The state after each tick."""

    def input(self, neuron: str, port: str = PORTS[0], *path: Hashable) -> Tensor:
        """The leaf at `path` in this input, tick by tick along the first axis."""
        return self._stack([state.input(neuron, port)[path].leaf for state in self])

    def output(self, neuron: str, port: str = OUT, *path: Hashable) -> Tensor:
        """The leaf at `path` in this output, tick by tick along the first axis."""
        return self._stack([state.output(neuron, port)[path].leaf for state in self])

    def _stack(self, leaves: list[Leaf]) -> Tensor:
        return self[0]._layer.packer.stack(leaves) if self else torch.zeros(0)
