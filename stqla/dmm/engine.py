"""The two halves of a tick, planned once for each set of links.

The links carry outputs to inputs (the down stroke), and the neurons are applied (the up stroke).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from stqla.dmm import packing
from stqla.dmm.links import Limits, Link, checked_link
from stqla.dmm.neurons import OUT, Builtin, Constant, Neuron, resolve
from stqla.dmm.packing import PATH, SHIFT, Keys, LeafBlock, Numbering, Packed, Packer, array
from stqla.dmm.values import Leaf, Path, V

MOST_NAMED = 5  # neurons that the note on an error names


@dataclass(frozen=True)
class RunContext:
    """What the ticks of one run share."""

    packer: Packer
    declared: Mapping[str, Neuron]
    limits: Limits
    inputs: Numbering = field(default_factory=Numbering)  # each (neuron, port) that a link enters


class NeuronLayer:
    """Applies a set of neurons, with one call for all those of a built-in kind.

    Their inputs are numbered kind by kind, then port by port, so the inputs of one call lie side
    by side. The inputs of the user's functions come last.
    """

    def __init__(self, context: RunContext, names: Iterable[str]) -> None:
        self.packer = context.packer
        self.custom: dict[str, Neuron] = {}
        constants: dict[Path, V] = {}
        members = defaultdict(list)
        for name in names:
            kind = resolve(name, context.declared)
            if isinstance(kind, Constant):
                constants[name, OUT] = kind.value
            elif isinstance(kind, Builtin):
                members[kind].append((self.packer.outputs[name, OUT] << SHIFT, name))
            else:
                self.custom[name] = kind
        self.constants = self.packer.pack(constants)

        self.inputs = Numbering()
        self.kinds: list[tuple[Builtin, tuple[str, ...], Keys]] = []
        starts: list[int] = []
        output_of: list[int] = []  # for each input of a built-in, the key of that neuron's output
        for kind, group in members.items():
            roots, ordered = zip(*sorted(group), strict=True)
            self.kinds.append((kind, ordered, array(roots)))
            for port in kind.ports:
                numbers = [self.inputs[name, port] for name in ordered]
                starts.append(numbers[0])
                output_of += roots
        self.starts, self.output_of = array([*starts, len(output_of)]) << SHIFT, array(output_of)

    def __call__(self, inputs: Packed) -> list[LeafBlock]:
        *ports, custom = self._split(inputs)
        outputs = [*self.constants, *self._apply_custom(custom)]
        for kind, names, roots in self.kinds:
            given, ports = ports[: len(kind.ports)], ports[len(kind.ports) :]
            with _noting_neurons(names):
                outputs += kind.apply(self.packer, roots, *given)
        return outputs

    def _split(self, inputs: Packed) -> list[Packed]:
        """The inputs at each port of each kind, keyed by their neurons' outputs, then the rest."""
        parts: list[Packed] = [[] for _ in self.starts]
        for keys, data in inputs:
            cuts = [*keys.searchsorted(self.starts).tolist(), len(keys)]
            head, tail = keys[: cuts[-2]], keys[cuts[-2] :]
            keys = np.concatenate([self.output_of[head >> SHIFT] | head & PATH, tail])
            sizes = [end - start for start, end in pairwise(cuts)]
            for i, piece in enumerate(data.split_with_sizes(sizes)):
                if sizes[i]:
                    parts[i].append(LeafBlock(keys[cuts[i] : cuts[i + 1]], piece))
        return parts

    def _apply_custom(self, inputs: Packed) -> Packed:
        leaves = defaultdict(list)
        for number, path, leaf in self.packer.unpack(inputs):
            name, port = self.inputs.by_number[number]
            leaves[name].append(((port, *path), leaf))
        results: dict[Path, V] = {}
        for name, function in self.custom.items():
            with _noting_neurons((name,)):
                results[(name,)] = _call(function, leaves[name])
        return self.packer.pack(results)


def _call(function: Neuron, leaves: list[tuple[Path, Leaf]]) -> V:
    """Applies a user's function.

    A 0 that is stored for its gradient is absent, so it must not change the result. If there are
    any, the function runs without and with them, and the second result counts only if it is equal.
    """
    present = [(path, leaf) for path, leaf in leaves if _shape(leaf) or leaf]
    result = V(function(V.from_leaves(present)))
    if () in result.leaves:
        raise ValueError(f"a neuron must name its outputs, as in {{{OUT!r}: value}}")
    if len(present) == len(leaves):
        return result
    tracked = V(function(V.from_leaves(leaves)))
    paths = {*result.leaves, *tracked.leaves}
    alike = all(_shape(result.leaves.get(p)) == _shape(tracked.leaves.get(p)) for p in paths)
    return tracked if alike and tracked == result else result


def _shape(leaf: Leaf | None) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


@contextmanager
def _noting_neurons(names: tuple[str, ...]) -> Iterator[None]:
    """Notes on any error that it arose in one of these neurons."""
    try:
        yield
    except Exception as error:
        error.add_note("in the neuron " + " or ".join(map(repr, names[:MOST_NAMED])))
        raise


class Wiring:
    """A set of links and the neurons that they join. The weights may change from tick to tick."""

    def __init__(self, context: RunContext, paths: Keys, old: "Wiring | None" = None) -> None:
        context.limits.check(weights=len(paths))
        self.context, self.paths, packer = context, paths, context.packer
        # `paths` has the number of each link's path, and `_ends` those of its input and its output.
        # Only the links that `old` lacks are looked up.
        self._ends: Keys = np.full((len(paths), 2), -1)
        if old and len(old.paths):
            rows, found = packing.find(old.paths, paths)
            self._ends[found] = old._ends[rows[found]]
        for row in np.flatnonzero(self._ends[:, 0] < 0).tolist():
            link = checked_link(packer.paths.by_number[paths[row]], context.declared)
            self._ends[row] = context.inputs[link[:2]], packer.outputs[link[2:]]

        inputs, self.sources = self._ends.T
        read, written = packing.union([inputs]), packing.union([self.sources])
        ports = [context.inputs.by_number[number] for number in read.tolist()]
        outputs = [packer.outputs.by_number[number] for number in written.tolist()]
        self.neurons = dict.fromkeys(str(name) for name, _ in ports + outputs)
        context.limits.check(neurons=len(self.neurons))

        self.layer = NeuronLayer(context, self.neurons)
        # This also numbers the inputs of the user's functions, which are whatever is linked.
        self.targets = array(self.layer.inputs[port] for port in ports)[read.searchsorted(inputs)]
        self._products: dict[torch.Size, SparseProduct] = {}

    @property
    def links(self) -> list[Link]:
        return [Link._make(self.context.packer.paths.by_number[p]) for p in self.paths.tolist()]

    def propagate(self, weights: Tensor, outputs: Packed) -> Packed:
        """Each input as the weighted sum of outputs, keyed by its number in `layer.inputs`."""
        if any(b.data.requires_grad for b in outputs) and not packing.finite_numbers(weights):
            outputs = packing.drop_zeros(outputs, keep_tracked=False)
        blocks = []
        for keys, data in outputs:
            product = self._products.get(data.shape[1:])
            if product is None or not np.array_equal(product.output_keys, keys):
                product = self._products[data.shape[1:]] = SparseProduct(self, keys)
            if len(product.input_keys):
                blocks.append(LeafBlock(product.input_keys, product(weights, data)))
        return packing.coalesce(blocks)


class SparseProduct:
    """The product of the network matrix and a block of outputs, planned for the block's keys.

    It has a term for each link and each leaf of that link's source. Term i adds
    `weights[links[i]] * data[rows[i]]` to row `bins[i]` of the result.
    """

    def __init__(self, wiring: Wiring, output_keys: Keys) -> None:
        packer = wiring.context.packer
        sizes = np.bincount(output_keys >> SHIFT, minlength=len(packer.outputs))
        # For each link, how many leaves its source has and in which row they start.
        counts, firsts = sizes[wiring.sources], (sizes.cumsum() - sizes)[wiring.sources]
        wiring.context.limits.check(leaves=int(counts.sum()))
        links = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(links)) + (firsts - counts.cumsum() + counts)[links]
        keys = wiring.targets[links] << SHIFT | output_keys[rows] & PATH
        order = keys.argsort(kind="stable")
        keys = keys[order]
        starts_bin = keys != np.concatenate([[-1], keys[:-1]])
        self.output_keys, self.input_keys = output_keys, keys[starts_bin]
        parts = links[order], rows[order], starts_bin.cumsum() - 1, np.flatnonzero(starts_bin)
        tensors = (torch.from_numpy(part).to(packer.device) for part in parts)
        self.links, self.rows, self.bins, self.starts = tensors

    def __call__(self, weights: Tensor, data: Tensor) -> Tensor:
        weights = weights.index_select(0, self.links)
        if data.ndim == 1 or not data.numel():  # `embedding_bag` can fail on an empty batch.
            terms = torch.mul(*packing.same_rank(weights, data.index_select(0, self.rows)))
            return data.new_zeros(len(self.starts), *data.shape[1:]).index_add_(0, self.bins, terms)
        # This is the same sum, without a copy of a whole tensor for every link.
        table = data.flatten(1)
        sums = embedding_bag(self.rows, table, self.starts, mode="sum", per_sample_weights=weights)
        return sums.unflatten(1, data.shape[1:])
