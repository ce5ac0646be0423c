"""A machine between two ticks, and a run of them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from stqla.dmm.bundles import PATH, Bundle, LeafBlock, drop_zeros, owned, total
from stqla.dmm.links import Link, check_input, check_output, ends
from stqla.dmm.neurons import NEURONS, OUT, PORTS, SELF, resolve
from stqla.dmm.strokes import Context, UpStroke, Wiring
from stqla.dmm.values import Path, Tree, V

M = TypeVar("M")
Remake = Callable[[list[Link], Tensor, V], M]
"""Gives the machine that is running, with other links, weights and first outputs."""


@dataclass(frozen=True, eq=False, repr=False)
class State(Generic[M]):
    """A machine just after a tick. It never changes, so a run can branch from any state."""

    tick: int  # counted from 0, and -1 before the first
    _remake: Remake[M]
    _wiring: Wiring
    _weights: Tensor
    _outputs: Bundle
    _inputs: Bundle
    _up: UpStroke  # the stroke that read `_inputs`

    @classmethod
    def _first(cls, remake: Remake[M], initial: V, context: Context, matrix: Bundle) -> "State[M]":
        wiring, weights = _rewired(context, None, matrix)
        outputs = context.pack_outputs(_branches(initial))
        if SELF in wiring.neurons:
            outputs = total([*outputs, LeafBlock(context.owner(SELF) | wiring.paths, weights)])
        return cls(-1, remake, wiring, weights, outputs, [], wiring.up)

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
        fed = context.packer.pack((context.owner(name), V(feed[name])) for name in feed)

        inputs = drop_zeros(old.down(self._weights, self._outputs))
        outputs = drop_zeros(total([*old.up(inputs), *fed]))

        new, weights = old, self._weights
        if old.has_self(weights):
            new, weights = _rewired(context, old, owned(outputs, context.outputs((SELF, OUT))))
        if new is not old:
            # A new neuron joins this stroke, as if it had always been running on empty inputs.
            known = set(old.neurons)
            born = UpStroke(context, [name for name in new.neurons if name not in known])
            outputs = drop_zeros(total([*outputs, *born([])]))
        context.limits.check(leaves=sum(len(block.keys) for block in outputs))
        return State(self.tick + 1, self._remake, new, weights, outputs, inputs, old.up)

    def input(self, neuron: str, port: str = PORTS[0]) -> V:
        """What the down stroke gave to this input."""
        check_input(neuron, port, self._wiring.context.declared)
        return self._read(self._inputs, self._up.inputs.numbers.get((neuron, port)))

    def output(self, neuron: str, port: str = OUT) -> V:
        """What the up stroke emitted at this output."""
        context = self._wiring.context
        check_output(neuron, port, context.declared)
        return self._read(self._outputs, context.outputs.numbers.get((neuron, port)))

    def _read(self, bundle: Bundle, owner: int | None) -> V:
        return V() if owner is None else self._wiring.context.packer.value(owned(bundle, owner))

    @property
    def outputs(self) -> V:
        """Every output, under its neuron and port."""
        context = self._wiring.context
        ports, leaves = context.outputs.things, context.packer.unpack(self._outputs)
        return V.from_leaves((ports[owner] + path, leaf) for owner, path, leaf in leaves)

    @property
    def matrix(self) -> V:
        """The network matrix that the next tick will use."""
        return self._wiring.context.packer.value([LeafBlock(self._wiring.paths, self._weights)])

    @property
    def neurons(self) -> list[str]:
        """The neurons that have a non-zero weight."""
        pairs = zip(self._wiring.links, self._weights.tolist(), strict=True)
        return ends(link for link, weight in pairs if weight)

    def machine(self) -> M:
        """A machine that starts from here: one to save, draw or run on."""
        leaves = self.outputs.leaves.items()
        initial = V.from_leaves((path, leaf) for path, leaf in leaves if path[0] != SELF)
        return self._remake(self._wiring.links, self._weights, initial)

    def __repr__(self) -> str:
        return f"<State after tick {self.tick}: {len(self.neurons)} neurons>"


def _branches(value: V) -> list[tuple[str, V]]:
    """Each first-level key with its subtree, in one pass over the leaves."""
    groups: dict[str, dict[Path, Tree]] = {}
    for path, leaf in value.leaves.items():
        groups.setdefault(str(path[0]), {})[path[1:]] = leaf
    return [(name, V(group)) for name, group in groups.items()]


def _rewired(context: Context, old: Wiring | None, matrix: Bundle) -> tuple[Wiring, Tensor]:
    """The wiring and the weights of a matrix. The wiring is `old` while the links are the same."""
    for keys, data in matrix:
        if data.shape[1:].numel() != 1:
            link = context.packer.paths.things[keys[0] & PATH]
            raise ValueError(f"the weight of {link} has shape {tuple(data.shape[1:])}, not ()")
    flat = drop_zeros(total(LeafBlock(keys & PATH, data.flatten()) for keys, data in matrix))
    paths, weights = flat[0] if flat else (np.zeros(0, np.int64), context.packer.stack([]))
    return old if old and np.array_equal(old.paths, paths) else Wiring(context, paths, old), weights


class Run(list[State[M]]):
    """The state after each tick."""

    def input(self, neuron: str, port: str = PORTS[0], *path: Hashable) -> Tensor:
        """The leaf at `path` in this input, tick by tick along the first axis."""
        return self._stack([state.input(neuron, port)[path] for state in self])

    def output(self, neuron: str, port: str = OUT, *path: Hashable) -> Tensor:
        """The leaf at `path` in this output, tick by tick along the first axis."""
        return self._stack([state.output(neuron, port)[path] for state in self])

    def _stack(self, values: list[V]) -> Tensor:
        if not self:
            return torch.zeros(0)
        return self[0]._wiring.context.packer.stack([value.leaf for value in values])
