"""Many V-values in a few tensors, so that a stroke is a few operations however many links it has.

Each leaf has an integer key: the port that owns it in the high half, and the number of its path
in the low half. Keys live in NumPy and leaves in PyTorch, so autograd sees only the arithmetic.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stqla.dmm.values import Leaf, Path, V

SHIFT = 32
PATH = (1 << SHIFT) - 1
OWNER = ~PATH  # These two are masks for the halves of a key.

Keys = NDArray[np.int64]
T = TypeVar("T", bound=Hashable)


class LeafBlock(NamedTuple):
    """Leaves of one shape: `data[i]` is the leaf with key `keys[i]`."""

    keys: Keys
    data: Tensor

    def take(self, rows: Keys) -> "LeafBlock":
        """The leaves at these rows, which must ascend."""
        if len(rows) == len(self.keys):
            return self
        return LeafBlock(self.keys[rows], pick(self.data, rows))

    def present(self) -> Keys:
        """The rows that hold a non-zero number or any vector.

        A vector's entries play no part, or one row of a batch would decide for the others.
        """
        if self.data.ndim > 1:
            return np.arange(len(self.keys))
        return np.flatnonzero((self.data != 0).cpu().numpy())


Bundle = list[LeafBlock]
"""One block for each shape. Keys ascend within a block, and none occurs twice in the bundle."""


class Numbering(Generic[T]):
    """Numbers things from 0, as they are first seen."""

    def __init__(self, *first: T) -> None:
        self.things = list(first)
        self.numbers = {thing: number for number, thing in enumerate(first)}

    def __call__(self, thing: T) -> int:
        if thing not in self.numbers:
            self.numbers[thing] = len(self.things)
            self.things.append(thing)
        return self.numbers[thing]


class Packer:
    """Turns V-values into bundles of one dtype and device, and back."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        # The empty path is number 0, so an owner's key is also that of its root.
        self.paths: Numbering[Path] = Numbering(())

    def pack(self, values: Iterable[tuple[int, V]]) -> Bundle:
        """Bundles each value under its owner's key."""
        groups: dict[torch.Size | None, dict[int, Leaf]] = defaultdict(dict)
        for owner, value in values:
            for path, leaf in value.leaves.items():
                shape = leaf.shape if isinstance(leaf, Tensor) else None
                groups[shape][owner | self.paths(path)] = leaf
        blocks = (
            LeafBlock(array(group), self.stack([*group.values()])) for group in groups.values()
        )
        return total(blocks)

    def stack(self, leaves: Sequence[Leaf]) -> Tensor:
        """The leaves along a new first axis, broadcast to one shape."""
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return torch.tensor(leaves, dtype=self.dtype, device=self.device)
        tensors = [torch.as_tensor(leaf, dtype=self.dtype, device=self.device) for leaf in leaves]
        return torch.stack(torch.broadcast_tensors(*tensors))

    def unpack(self, bundle: Bundle) -> Iterator[tuple[int, Path, Leaf]]:
        """Each leaf, after its owner's number and its path."""
        for keys, data in bundle:
            plain = data.ndim == 1 and not data.requires_grad
            for key, leaf in zip(keys.tolist(), data.tolist() if plain else data, strict=True):
                yield key >> SHIFT, self.paths.things[key & PATH], leaf

    def value(self, bundle: Bundle) -> V:
        """The value in a bundle that has one owner."""
        return V.from_leaves((path, leaf) for _, path, leaf in self.unpack(bundle))

    def parents(self, keys: Keys) -> Keys:
        """The keys one level nearer the root."""
        numbers, inverse = np.unique(keys & PATH, return_inverse=True)
        above = array(self.paths(self.paths.things[number][:-1]) for number in numbers.tolist())
        return keys & OWNER | above[inverse]


def packer_for(leaves: Iterable[Leaf], dtype: torch.dtype | None = None) -> Packer:
    """A packer that suits the tensors among these leaves. Python's numbers alone are float64."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()} or {torch.float64}
    device = tensors[0].device if tensors else torch.device("cpu")
    return Packer(dtype or reduce(torch.promote_types, floats), device)


def array(numbers: Iterable[int]) -> Keys:
    return np.fromiter(numbers, np.int64)


def indices(rows: Keys, like: Tensor) -> Tensor:
    return torch.from_numpy(rows).to(like.device)


def pick(data: Tensor, rows: Keys) -> Tensor:
    return data.index_select(0, indices(rows, data))


def find(keys: Keys, wanted: Keys) -> tuple[Keys, NDArray[np.bool_]]:
    """Where each wanted key would be among the sorted `keys`, and whether it is there."""
    rows = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return rows, keys[rows] == wanted


def owned(bundle: Bundle, owner: int) -> Bundle:
    """The leaves of the port with this number."""
    bounds = array([owner << SHIFT, (owner + 1) << SHIFT])
    parts = ((block, *block.keys.searchsorted(bounds)) for block in bundle)
    return [LeafBlock(b.keys[low:high], b.data[low:high]) for b, low, high in parts if low < high]


def drop_zeros(bundle: Bundle) -> Bundle:
    """Drops the numbers that are 0 and carry no gradient."""
    blocks = (b if b.data.requires_grad else b.take(b.present()) for b in bundle)
    return [block for block in blocks if len(block.keys)]


def total(blocks: Iterable[LeafBlock], *, largest: bool = False) -> Bundle:
    """Bundles any blocks. Leaves that share a key are summed, or else give the largest of them."""
    shapes: dict[torch.Size, list[LeafBlock]] = defaultdict(list)
    for block in blocks:
        if len(block.keys):
            shapes[block.data.shape[1:]].append(block)
    bundle = [_merge(alike, largest) for alike in shapes.values()]
    if len(bundle) < 2:
        return bundle
    keys = union(block.keys for block in bundle)
    if len(keys) == sum(len(block.keys) for block in bundle):
        return bundle
    # Some key has leaves of several shapes, which broadcast.
    groups = align([[block] for block in bundle], keys)
    join = torch.maximum if largest else torch.add
    return total(
        LeafBlock(some, reduce(join, [part for part in parts if part is not None]))
        for some, parts in groups
    )


def _merge(blocks: list[LeafBlock], largest: bool) -> LeafBlock:
    keys, data = blocks[0]
    if len(blocks) > 1:
        keys, data = np.concatenate([b.keys for b in blocks]), torch.cat([b.data for b in blocks])
    if (keys[1:] > keys[:-1]).all():
        return LeafBlock(keys, data)
    distinct = union([keys])
    rows = indices(distinct.searchsorted(keys), data)
    start = data.new_zeros((len(distinct), *data.shape[1:]))
    if not largest:
        return LeafBlock(distinct, start.index_add_(0, rows, data))
    rows = _with_rank(rows, data.ndim).expand_as(data)
    return LeafBlock(distinct, start.scatter_reduce(0, rows, data, "amax", include_self=False))


def union(groups: Iterable[Keys]) -> Keys:
    """The distinct keys, in order. On arrays this small, `np.unique` is several times slower."""
    keys = np.sort(np.concatenate([array([]), *groups]))
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def align(bundles: Sequence[Bundle], keys: Keys) -> Iterator[tuple[Keys, list[Tensor | None]]]:
    """Splits `keys` into groups, and gives each bundle's leaves for a group, or None for zeros."""
    groups: list[tuple[Keys, list[LeafBlock | None]]] = [(keys, [])]
    for bundle in bundles:
        split: list[tuple[Keys, list[LeafBlock | None]]] = []
        for rest, homes in groups:
            for block in bundle:
                found = find(block.keys, rest)[1]
                split.append((rest[found], [*homes, block]))
                rest = rest[~found]
            split.append((rest, [*homes, None]))
        groups = [group for group in split if len(group[0])]
    for some, homes in groups:
        parts = (home.take(home.keys.searchsorted(some)).data for home in homes if home)
        ranked = iter(same_rank(*parts))
        yield some, [next(ranked) if home else None for home in homes]


def same_rank(*parts: Tensor) -> list[Tensor]:
    """Pads the leaves' shapes on the left, so that the parts broadcast leaf by leaf."""
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) < 2:
        return list(parts)
    try:
        rank = 1 + len(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(tuple(shape)) for shape in sorted(shapes) if shape)
        raise ValueError(f"leaves of shapes {listed} meet, and do not broadcast") from None
    return [_with_rank(part, rank) for part in parts]


def _with_rank(data: Tensor, rank: int) -> Tensor:
    return data.reshape(len(data), *[1] * (rank - data.ndim), *data.shape[1:])
