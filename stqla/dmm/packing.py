"""Many V-values packed into a few tensors, so that a tick takes few operations at any size.

This is a sparse array in coordinate format. Each leaf has an integer key, with the number of its
port in the high half and the number of its path in the low half. Keys live in NumPy and leaves in
PyTorch, so autograd sees only the arithmetic.

The number 0 means that a leaf is absent. But a 0 whose gradient is tracked stays stored, so that
the gradient can reach it. An operation that would turn it into anything but another number 0, as a
product with a vector does, must drop it first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stqla.dmm.values import Leaf, Path, V

SHIFT = 32
PATH = (1 << SHIFT) - 1  # the mask for the low half of a key
PORT = ~PATH  # the mask for the high half, which alone is the key of the port's root

Keys = NDArray[np.int64]
Mask = NDArray[np.bool_]


class LeafBlock(NamedTuple):
    """Leaves of one shape: `data[i]` is the leaf with key `keys[i]`."""

    keys: Keys
    data: Tensor

    def take(self, rows: Keys) -> Tensor:
        return self.data.index_select(0, torch.from_numpy(rows).to(self.data.device))

    def where(self, kept: Mask) -> "LeafBlock":
        (rows,) = kept.nonzero()
        return self if len(rows) == len(kept) else LeafBlock(self.keys[rows], self.take(rows))

    def present(self) -> Mask:
        """Which rows hold a non-zero number or any vector.

        A vector's entries play no part, or one row of a batch would decide for the others.
        """
        if self.data.ndim > 1:
            return np.ones(len(self.keys), np.bool_)
        return self.data.bool().cpu().numpy()


Packed = list[LeafBlock]
"""One block for each shape. Keys ascend within a block, and none occurs twice in the list."""


class Numbering(dict[Path, int]):
    """Gives each path the next number when it is first looked up."""

    def __init__(self) -> None:
        self.by_number: list[Path] = []

    def __missing__(self, path: Path) -> int:
        self[path] = len(self)
        self.by_number.append(path)
        return self[path]


class Packer:
    """Packs V-values into blocks of one dtype and device, and unpacks them."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.outputs, self.paths = Numbering(), Numbering()  # An output is a (neuron, port).
        self.paths[()]  # The empty path must be number 0.

    def pack(self, values: Mapping[Path, V]) -> Packed:
        """Packs each value under its prefix. A leaf's whole path starts with a neuron and port."""
        groups: dict[torch.Size | None, dict[int, Leaf]] = defaultdict(dict)
        for prefix, value in values.items():
            for rest, leaf in value.leaves.items():
                path, shape = prefix + rest, leaf.shape if isinstance(leaf, Tensor) else None
                groups[shape][self.outputs[path[:2]] << SHIFT | self.paths[path[2:]]] = leaf
        return coalesce(LeafBlock(array(g), self.stack([*g.values()])) for g in groups.values())

    def stack(self, leaves: Sequence[Leaf]) -> Tensor:
        """The leaves along a new first axis, broadcast to one shape."""
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return torch.tensor(leaves, dtype=self.dtype, device=self.device)
        tensors = [torch.as_tensor(leaf, dtype=self.dtype, device=self.device) for leaf in leaves]
        return torch.stack(torch.broadcast_tensors(*tensors))

    def unpack(self, packed: Packed) -> Iterator[tuple[int, Path, Leaf]]:
        """The number of each leaf's port, its path, and the leaf."""
        for keys, data in packed:
            plain = data.ndim == 1 and not data.requires_grad
            for key, leaf in zip(keys.tolist(), data.tolist() if plain else data, strict=True):
                yield key >> SHIFT, self.paths.by_number[key & PATH], leaf

    def value(self, packed: Packed, port: int | None) -> V:
        """The value at the port with this number. A port that has no number is empty."""
        leaves = [] if port is None else self.unpack(at_port(packed, port))
        return V.from_leaves((path, leaf) for _, path, leaf in leaves)

    def parents(self, keys: Keys) -> Keys:
        """The keys one level nearer the root."""
        numbers, inverse = np.unique(keys & PATH, return_inverse=True)
        above = array(self.paths[self.paths.by_number[number][:-1]] for number in numbers.tolist())
        return keys & PORT | above[inverse]


def packer_for(leaves: Iterable[Leaf], dtype: torch.dtype | None = None) -> Packer:
    """A packer that suits the tensors among these leaves. Python's numbers alone are float64."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()} or {torch.float64}
    if (dtype and not dtype.is_floating_point) or any(tensor.is_complex() for tensor in tensors):
        raise TypeError("a machine computes with real floating-point numbers")
    device = tensors[0].device if tensors else torch.device("cpu")
    return Packer(dtype or reduce(torch.promote_types, floats), device)


def array(numbers: Iterable[int]) -> Keys:
    return np.fromiter(numbers, np.int64)


def find(keys: Keys, wanted: Keys) -> tuple[Keys, Mask]:
    """Where each wanted key would be among the sorted `keys`, and whether it is there."""
    rows = keys[:-1].searchsorted(wanted)  # Leaving out the last key keeps every row in range.
    return rows, keys[rows] == wanted


def at_port(packed: Packed, port: int) -> Packed:
    """The leaves of the port with this number."""
    bounds = array([port << SHIFT, (port + 1) << SHIFT])
    parts = ((block, *block.keys.searchsorted(bounds)) for block in packed)
    return [LeafBlock(b.keys[low:high], b.data[low:high]) for b, low, high in parts if low < high]


def drop_zeros(packed: Packed, *, keep_tracked: bool = True) -> Packed:
    """Drops the numbers that are 0, by default except those whose gradient is tracked."""
    blocks = (b if keep_tracked and b.data.requires_grad else b.where(b.present()) for b in packed)
    return [block for block in blocks if len(block.keys)]


def finite_numbers(data: Tensor) -> bool:
    """Whether these leaves are numbers that give 0 when they are multiplied by 0."""
    return data.ndim == 1 and isfinite(data.detach().sum())


def coalesce(blocks: Iterable[LeafBlock], *, largest: bool = False) -> Packed:
    """Packs any blocks. Leaves that share a key are summed, or else give the largest of them."""
    shapes: dict[torch.Size, list[LeafBlock]] = defaultdict(list)
    for block in blocks:
        if len(block.keys):
            shapes[block.data.shape[1:]].append(block)
    packed = [_merge(alike, largest) for alike in shapes.values()]
    if len(packed) < 2:
        return packed
    keys = union(block.keys for block in packed)
    if len(keys) == sum(len(block.keys) for block in packed):
        return packed
    # Some key has leaves of several shapes, which broadcast.
    join = torch.maximum if largest else torch.add
    return coalesce(
        LeafBlock(some, reduce(join, [part for part in parts if part is not None]))
        for some, parts in align([[block] for block in packed], keys)
    )


def _merge(blocks: list[LeafBlock], largest: bool) -> LeafBlock:
    keys, data = blocks[0]
    if len(blocks) > 1:
        keys, data = np.concatenate([b.keys for b in blocks]), torch.cat([b.data for b in blocks])
    if (keys[1:] > keys[:-1]).all():
        return LeafBlock(keys, data)
    distinct = union([keys])
    rows = torch.from_numpy(distinct.searchsorted(keys)).to(data.device)
    start = data.new_zeros((len(distinct), *data.shape[1:]))
    if not largest:
        return LeafBlock(distinct, start.index_add_(0, rows, data))
    rows = _with_rank(rows, data.ndim).expand_as(data)
    return LeafBlock(distinct, start.scatter_reduce(0, rows, data, "amax", include_self=False))


def union(groups: Iterable[Keys]) -> Keys:
    """The distinct keys, in order. On arrays this small, `np.unique` is several times slower."""
    keys = np.concatenate([*groups] or [array([])])
    keys.sort()
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def align(operands: Sequence[Packed], keys: Keys) -> Iterator[tuple[Keys, list[Tensor | None]]]:
    """Splits `keys` into groups in which each operand has leaves of one shape, or has none.

    It gives each group's keys, and each operand's leaves at those keys or else None.
    """
    groups: list[tuple[Keys, list[LeafBlock | None]]] = [(keys, [])]
    for operand in operands:
        split: list[tuple[Keys, list[LeafBlock | None]]] = []
        for rest, blocks in groups:
            for block in operand:
                found = find(block.keys, rest)[1]
                split.append((rest[found], [*blocks, block]))
                rest = rest[~found]
            split.append((rest, [*blocks, None]))
        groups = [group for group in split if len(group[0])]
    for some, blocks in groups:
        parts = (
            b.data if len(b.keys) == len(some) else b.take(b.keys.searchsorted(some))
            for b in filter(None, blocks)
        )
        ranked = iter(same_rank(*parts))
        yield some, [next(ranked) if block else None for block in blocks]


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
