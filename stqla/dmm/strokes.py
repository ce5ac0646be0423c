"""The two strokes of a tick, planned once for each set of links."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from stqla.dmm.bundles import (
    PATH,
    SHIFT,
    Bundle,
    Keys,
    LeafBlock,
    Numbering,
    Packer,
    array,
    find,
    indices,
    pick,
    total,
    union,
)
from stqla.dmm.links import Limits, Link, checked
from stqla.dmm.neurons import OUT, SELF, Builtin, Constant, Neuron, resolve
from stqla.dmm.values import V

Port = tuple[str, Hashable]
MOST_BLAMED = 5  # neurons that the note on an error names


class Context:
    """What the ticks of one run share."""

    def __init__(self, packer: Packer, declared: Mapping[str, Neuron], limits: Limits) -> None:
        self.packer, self.declared, self.limits = packer, declared, limits
        self.outputs: Numbering[Port] = Numbering()
        self.inputs: Numbering[Port] = Numbering()

    def owner(self, neuron: str, port: Hashable = OUT) -> int:
        """The key of an output port."""
        return self.outputs((neuron, port)) << SHIFT

    def pack_outputs(self, values: Iterable[tuple[str, V]]) -> Bundle:
        """Bundles whole neurons' outputs, whose first-level keys name their ports."""
        pairs = ((self.owner(name, port), value[port]) for name, value in values for port in value)
        return self.packer.pack(pairs)


class UpStroke:
    """Applies a set of neurons.

    Their inputs are numbered kind by kind, then port by port. So all the inputs that one bulk
    operation needs lie side by side in what the down stroke gives.
    """

    def __init__(self, context: Context, names: list[str], linked: Iterable[Port] = ()) -> None:
        self.context = context
        self.custom: dict[str, Neuron] = {}
        constants, members = [], defaultdict(list)
        for name in names:
            kind = resolve(name, context.declared)
            if isinstance(kind, Constant):
                constants.append((context.owner(name), kind.value))
            elif isinstance(kind, Builtin):
                members[kind].append(name)
            else:
                self.custom[name] = kind
        self.constants = context.packer.pack(constants)

        self.inputs: Numbering[Port] = Numbering()
        self.kinds: list[tuple[Builtin, list[str], Keys]] = []
        starts: list[int] = []
        owners: list[int] = []
        for kind, group in members.items():
            group.sort(key=context.owner)
            self.kinds.append((kind, group, array(map(context.owner, group))))
            for port in kind.ports:
                starts.append(len(owners) << SHIFT)
                owners += map(context.owner, group)
                for name in group:
                    self.inputs((name, port))
        self.starts, self.owners = array([*starts, len(owners) << SHIFT]), array(owners)
        for name, key in linked:  # a user's function has whatever inputs are linked to it
            self.inputs((name, key))

    def __call__(self, inputs: Bundle) -> list[LeafBlock]:
        *ports, custom = self._split(inputs)
        outputs = [*self.constants, *self._apply_custom(custom)]
        for kind, names, owners in self.kinds:
            given, ports = ports[: len(kind.ports)], ports[len(kind.ports) :]
            with blame(names):
                outputs += kind.apply(self.context.packer, owners, given)
        return outputs

    def _split(self, inputs: Bundle) -> list[Bundle]:
        """A bundle for each port of each kind, keyed by its neurons' outputs; then the rest."""
        parts: list[Bundle] = [[] for _ in self.starts]
        for keys, data in inputs:
            cuts = [*keys.searchsorted(self.starts).tolist(), len(keys)]
            head, tail = keys[: cuts[-2]], keys[cuts[-2] :]
            keys = np.concatenate([self.owners[head >> SHIFT] | head & PATH, tail])
            for i, piece in enumerate(data.split_with_sizes(np.diff(cuts).tolist())):
                if cuts[i] < cuts[i + 1]:
                    parts[i].append(LeafBlock(keys[cuts[i] : cuts[i + 1]], piece))
        return parts

    def _apply_custom(self, inputs: Bundle) -> Bundle:
        leaves = defaultdict(list)
        for owner, path, leaf in self.context.packer.unpack(inputs):
            name, port = self.inputs.things[owner]
            leaves[name].append(((port, *path), leaf))
        results = []
        for name, function in self.custom.items():
            with blame([name]):
                result = V(function(V.from_leaves(leaves[name])))
                if () in result.leaves:
                    raise ValueError(f"a neuron must name its outputs, as in {{{OUT!r}: value}}")
            results.append((name, result))
        return self.context.pack_outputs(results)


@contextmanager
def blame(names: list[str]) -> Iterator[None]:
    """Notes on any error that it arose in one of these neurons."""
    try:
        yield
    except Exception as error:
        error.add_note("in the neuron " + " or ".join(map(repr, names[:MOST_BLAMED])))
        raise


class Routing(NamedTuple):
    """Where a block's leaves go: entry i adds `weights[links[i]] * data[rows[i]]` to `bins[i]`."""

    given: Keys  # the keys of the block that it was planned for
    links: Tensor
    rows: Tensor
    bins: Tensor  # ascending
    starts: Tensor  # each bin's first entry
    keys: Keys  # of the bins


class Wiring:
    """A set of links, with the strokes that run them. The weights may change from tick to tick."""

    def __init__(self, context: Context, paths: Keys, old: "Wiring | None") -> None:
        context.limits.check(weights=len(paths))
        self.context, self.paths = context, paths
        # Each link's two ends, as numbered ports. Only the links that `old` lacks are looked up.
        self._ends: Keys = np.full((len(paths), 2), -1)
        if old and len(old.paths):
            rows, found = find(old.paths, paths)
            self._ends[found] = old._ends[rows[found]]
        for row in np.flatnonzero(self._ends[:, 0] < 0).tolist():
            link = checked(context.packer.paths.things[paths[row]], context.declared)
            self._ends[row] = context.inputs(link[:2]), context.outputs(link[2:])

        inputs, self.sources = self._ends.T
        read, written = union([inputs]), union([self.sources])
        ports = [context.inputs.things[number] for number in read.tolist()]
        readers = [name for name, _ in ports]
        writers = [context.outputs.things[number][0] for number in written.tolist()]
        self.neurons = list(dict.fromkeys(readers + writers))
        context.limits.check(neurons=len(self.neurons))

        self.up = UpStroke(context, self.neurons, ports)
        self.targets = array(map(self.up.inputs, ports))[read.searchsorted(inputs)]
        into_self = np.isin(inputs, read[[name == SELF for name in readers]])
        from_self = np.isin(self.sources, written[[name == SELF for name in writers]])
        self._of_self = np.flatnonzero(into_self | from_self)
        self._routes: dict[torch.Size, Routing] = {}

    @property
    def links(self) -> list[Link]:
        return [Link._make(self.context.packer.paths.things[path]) for path in self.paths.tolist()]

    def has_self(self, weights: Tensor) -> bool:
        """Whether `Self` exists. If it has erased its own links, the matrix stays as it left it."""
        return len(self._of_self) > 0 and bool(pick(weights.detach(), self._of_self).any())

    def down(self, weights: Tensor, outputs: Bundle) -> Bundle:
        """Each input as the weighted sum of outputs, keyed by its number in `up.inputs`."""
        blocks = []
        for block in outputs:
            shape = block.data.shape[1:]
            route = self._routes.get(shape)
            if route is None or not np.array_equal(route.given, block.keys):
                route = self._routes[shape] = self._route(block)
            if len(route.keys):
                blocks.append(LeafBlock(route.keys, _carry(route, weights, block.data)))
        return total(blocks)

    def _route(self, block: LeafBlock) -> Routing:
        """Pairs each link with each leaf of its source: a product of two sparse matrices."""
        sizes = np.bincount(block.keys >> SHIFT, minlength=len(self.context.outputs.things))
        counts, firsts = sizes[self.sources], (sizes.cumsum() - sizes)[self.sources]
        self.context.limits.check(leaves=int(counts.sum()))
        links = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(links)) + (firsts - counts.cumsum() + counts)[links]
        keys = self.targets[links] << SHIFT | block.keys[rows] & PATH
        order = keys.argsort(kind="stable")
        keys = keys[order]
        new = np.diff(keys, prepend=-1) != 0
        parts = links[order], rows[order], new.cumsum() - 1, np.flatnonzero(new)
        return Routing._make(
            [block.keys, *(indices(part, block.data) for part in parts), keys[new]]
        )


def _carry(route: Routing, weights: Tensor, data: Tensor) -> Tensor:
    weights = weights.index_select(0, route.links)
    if data.ndim == 1:
        terms = weights * data.index_select(0, route.rows)
        return data.new_zeros(len(route.keys)).index_add_(0, route.bins, terms)
    # This is the same sum, without a copy of a whole tensor for every link.
    table = data.flatten(1)
    sums = embedding_bag(route.rows, table, route.starts, mode="sum", per_sample_weights=weights)
    return sums.unflatten(1, data.shape[1:])
