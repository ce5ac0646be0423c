"""A machine: a network matrix, the neurons that it names, and their first outputs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stqla.dmm import files, packing
from stqla.dmm.engine import RunContext, Wiring
from stqla.dmm.links import Limits, Link, as_matrix, check_output, checked_link, neurons_of
from stqla.dmm.neurons import OUT, PORTS, SELF, Constant, Linear, Neuron, resolve
from stqla.dmm.packing import SHIFT, LeafBlock, Packer, array, coalesce, drop_zeros, packer_for
from stqla.dmm.state import Run, State
from stqla.dmm.values import Leaf, Tree, V

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HOLD = Link(SELF, PORTS[0], SELF, OUT)
"""The link by which `Self` keeps the matrix from one tick to the next."""


class Machine:
    """A dataflow matrix machine.

    Args:
        matrix: the weights, by (neuron, input, neuron, output). `wire` writes one. If it names
            `Self` but does not link it to itself, that link is added with weight 1.
        neurons: by name, a function from inputs to outputs or the name of a built-in. A neuron
            "kind:label" that is not listed here runs the function of "kind".
        initial: the outputs before the first tick, by neuron and port. The default is empty.
        limits: the size past which a run raises `GrowthError`.
        dtype: of every leaf. The default is that of the tensors given, or else float64.

    `weights[i]` is the weight of `links[i]`. It is a plain tensor: train it, or replace it.
    A link whose weight is 0 is still a link.
    """

    def __init__(
        self,
        matrix: Tree,
        neurons: Mapping[str, Neuron | str] | None = None,
        *,
        initial: Tree = 0,
        limits: Limits | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.kinds = {name: _function(name, kind) for name, kind in (neurons or {}).items()}
        self.initial, self.limits = V(initial), limits or Limits()
        weights = {checked_link(path, self.kinds): w for path, w in V(matrix).leaves.items()}
        if SELF in neurons_of(weights) and not any(link[::2] == (SELF, SELF) for link in weights):
            weights[HOLD] = 1.0
        for link, weight in weights.items():
            if isinstance(weight, Tensor) and weight.ndim:
                raise ValueError(f"the weight of {link[:]} has shape {tuple(weight.shape)}, not ()")
        for path in self.initial.leaves:
            if len(path) < 2 or not isinstance(path[0], str) or path[0] == SELF:
                raise ValueError(
                    f"`initial` gives outputs by neuron and port, as in {{'h': {{{OUT!r}: 1}}}}, "
                    f"and {SELF} starts as the matrix; it cannot have a leaf at {list(path)}"
                )
            check_output(path[0], path[1], self.kinds)
        self.links = tuple(weights)
        self.limits.check(weights=len(self.links), neurons=len(neurons_of(self.links)))
        leaves = [*weights.values(), *self.initial.leaves.values(), *_leaves_in(self.kinds)]
        self.weights = packer_for(leaves, dtype).stack(list(weights.values()))

    def _with(self, links: Iterable[Link], weights: Tensor, initial: V) -> "Machine":
        """A machine with these neurons and limits, and exactly the links that are given."""
        other = copy(self)
        other.links, other.weights, other.initial = tuple(links), weights, initial
        return other

    @property
    def matrix(self) -> V:
        """The network matrix before the first tick."""
        return as_matrix(self.links, self.weights)

    @property
    def neurons(self) -> dict[str, Neuron]:
        """The neurons that have a link, with their functions."""
        return {name: resolve(name, self.kinds) for name in neurons_of(self.links)}

    def _weights_by_link(self) -> dict[Link, float]:
        return dict(zip(self.links, self.weights.tolist(), strict=True))

    def start(self) -> State["Machine"]:
        """The state before the first tick."""
        if self.weights.shape != (len(self.links),):
            shape = tuple(self.weights.shape)
            raise ValueError(f"`weights` has shape {shape}, but there are {len(self.links)} links")
        packer = Packer(self.weights.dtype, self.weights.device)
        # The links are numbered in order, so these keys ascend.
        paths = array(packer.paths[tuple(link)] for link in self.links)
        wiring = Wiring(RunContext(packer, self.kinds, self.limits), paths)
        weights = self.weights.clone()  # An optimiser's step must not change a run that has begun.
        outputs = packer.pack({(): self.initial})
        if SELF in wiring.neurons:
            matrix = LeafBlock(packer.outputs[SELF, OUT] << SHIFT | paths, weights)
            outputs = coalesce([*outputs, matrix])
        return State(-1, self._with, wiring, weights, drop_zeros(outputs), [], wiring.layer)

    def stream(
        self, feed: Mapping[str, Iterable[Tree]] | None = None
    ) -> Iterator[State["Machine"]]:
        """The state after each tick, without end.

        Each `input` neuron named in `feed` emits its values one a tick, and then nothing.
        """
        sources = {name: iter(values) for name, values in (feed or {}).items()}
        state = self.start()
        while True:
            state = state.step({name: next(values, 0) for name, values in sources.items()})
            yield state

    def run(self, ticks: int, feed: Mapping[str, Iterable[Tree]] | None = None) -> Run["Machine"]:
        """The first `ticks` states of `stream(feed)`."""
        if ticks < 0:
            raise ValueError(f"a run has 0 or more ticks, not {ticks}")
        return Run(islice(self.stream(feed), ticks))

    def prune(self, threshold: float) -> "Machine":
        """The machine without the weights whose magnitude is `threshold` or less."""
        kept = ~(self.weights.abs() <= threshold)  # This keeps a NaN, which `>` would hide.
        links = (link for link, keep in zip(self.links, kept.tolist(), strict=True) if keep)
        return self._with(links, self.weights.detach()[kept], self.initial)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the machine as JSON, for `load`. Your own functions are saved by name alone."""
        saved = files.Saved(self.kinds, self.links, self.weights, self.initial, self.limits)
        files.save(saved, path)

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A picture of the wiring. It is also saved if `path` is given, as its suffix says."""
        from stqla.dmm.drawing import draw  # Matplotlib is slow to import.

        return draw(self.neurons, self._weights_by_link(), path)

    def __str__(self) -> str:
        terms: dict[str, list[str]] = {}
        for link, weight in self._weights_by_link().items():
            source = link.source if link.output == OUT else f"{link.source}.{link.output}"
            term = source if weight == 1 else f"{weight:.4g} {source}"
            terms.setdefault(f"{link.target}.{link.input}", []).append(term)
        return "\n".join(f"{target} <- {', '.join(some)}" for target, some in terms.items())

    def __repr__(self) -> str:
        return f"<Machine: {len(self.neurons)} neurons, {len(self.links)} weights>"


def load(path: str | os.PathLike[str], neurons: Mapping[str, Neuron] | None = None) -> Machine:
    """Reads what `Machine.save` wrote. `neurons` supplies the machine's own functions again."""
    content = Path(path).read_bytes()
    try:
        kinds, links, weights, initial, limits = files.read(content, neurons or {})
        machine = Machine(V(), kinds, initial=initial, limits=limits, dtype=weights.dtype)
    except (ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"cannot load a machine from {path}: {error}") from error
    return machine._with(links, weights, initial)


def _function(name: str, kind: Neuron | str) -> Neuron:
    if name == SELF:
        raise ValueError(f"{SELF} is built in, and cannot be declared")
    if not isinstance(kind, str) and not callable(kind):
        raise TypeError(f"the neuron {name!r} must be a function, a Constant or a built-in's name")
    return resolve(kind, {}) if isinstance(kind, str) else kind


def _leaves_in(kinds: Mapping[str, Neuron]) -> Iterator[Leaf]:
    for kind in kinds.values():
        if isinstance(kind, Constant):
            yield from kind.value.leaves.values()
        elif isinstance(kind, Linear):
            yield kind.matrix


def blend(a: Machine, b: Machine, amount: Leaf) -> Machine:
    """The machine that is `a` at amount 0 and `b` at 1, and moves in a straight line between them.

    Neurons of one name must be of one kind. Constants, matrices and first outputs blend too.
    """

    def mix(x: Any, y: Any) -> Any:
        return x * (1 - amount) + y * amount

    ours, theirs = (m.kinds | m.neurons for m in (a, b))
    kinds = {name: kind for name, kind in (ours | theirs).items() if name != SELF}
    for name, kind in kinds.items():
        match ours.get(name, kind), kind:
            case x, y if x == y:
                pass
            case Constant(value=x), Constant(value=y):
                kinds[name] = Constant(mix(x, y))
            case Linear(matrix=x), Linear(matrix=y) if x.shape == y.shape:
                kinds[name] = Linear(mix(x, y))
            case _:
                raise ValueError(f"cannot blend machines whose neurons {name!r} differ in kind")
    dtype = torch.promote_types(a.weights.dtype, b.weights.dtype)
    links, terms = packing.Numbering(), []
    for machine, share in ((a, 1 - amount), (b, amount)):
        own, weights = machine.links, machine.weights.to(dtype)
        if SELF in ours | theirs and SELF not in neurons_of(own):
            # A machine with no Self is like one whose Self only holds the matrix. Without that
            # link here, the blend's matrix would decay.
            own, weights = (*own, HOLD), torch.cat([weights, weights.new_ones(1)])
        if V(share).leaves:  # A plain 0 makes no links, as in `wire`.
            terms.append(LeafBlock(array(links[link] for link in own), weights * share))
    summed = coalesce(terms)
    matrix = as_matrix(links.by_number, summed[0].data) if summed else V()
    limits = Limits(*map(max, vars(a.limits).values(), vars(b.limits).values()))
    return Machine(matrix, kinds, initial=mix(a.initial, b.initial), limits=limits, dtype=dtype)
