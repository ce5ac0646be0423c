"""The built-in neurons. Each applies to all the neurons of its kind at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import prod
from types import MappingProxyType
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from stqla.diagnostics import suggest
from stqla.dmm import packing
from stqla.dmm.packing import PATH, PORT, Keys, LeafBlock, Packed, Packer, coalesce, same_rank
from stqla.dmm.values import Tree, V
from stqla.ir.nodes import Axes
from stqla.primitives import PRIMITIVES, Namespace
from stqla.runtime.reference import coordinatewise

Neuron: TypeAlias = Callable[[V], Tree]
"""From a value whose first-level keys name inputs, to one whose first-level keys name outputs."""

PORTS, OUT, SELF = ("x", "y", "z"), "out", "Self"


class Builtin:
    """A neuron with the one output "out", which can be applied in bulk."""

    ports: tuple[str, ...] = ("x",)

    def apply(self, packer: Packer, roots: Keys, *inputs: Packed) -> Packed:
        """The outputs of many neurons of this kind, from their inputs at each port.

        `roots` has the key of each neuron's output. A neuron's inputs come under that key too.
        """
        raise NotImplementedError

    def __call__(self, inputs: Tree) -> V:
        inputs = V(inputs)
        packer = packing.packer_for(inputs.leaves.values())
        # Every input is keyed by the one output, which is therefore number 0.
        packed = [packer.pack({("neuron", OUT): inputs[port]}) for port in self.ports]
        return V({OUT: packer.value(self.apply(packer, packing.array([0]), *packed), 0)})


class Constant(Builtin):
    """A neuron that always emits `value`."""

    ports = ()

    def __init__(self, value: Tree) -> None:
        self.value = V(value)

    def __call__(self, inputs: Tree) -> V:
        return V({OUT: self.value})


class VectorMap(Builtin):
    """A neuron that maps the last axis of each leaf. A number counts as a vector full of it."""

    @property
    def width(self) -> int:
        """The size of the vectors that it takes."""
        raise NotImplementedError

    def map(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def apply(self, packer: Packer, roots: Keys, *inputs: Packed) -> Packed:
        blocks = []
        for keys, data in packing.drop_zeros(inputs[0], keep_tracked=False):
            data = data if data.ndim > 1 else data[:, None]
            if (size := data.shape[-1]) not in (1, self.width):
                raise ValueError(f"it takes vectors of size {self.width}, and got size {size}")
            blocks.append(LeafBlock(keys, self.map(data.expand(*data.shape[:-1], self.width))))
        return coalesce(blocks)


class Linear(VectorMap):
    """A neuron that applies an (out, in) matrix to the last axis of each leaf."""

    def __init__(self, matrix: Tensor) -> None:
        if not isinstance(matrix, Tensor):
            raise TypeError(f"a Linear needs a tensor, not {type(matrix).__name__}")
        if matrix.ndim != 2:
            raise ValueError(f"a Linear needs an (out, in) matrix, not {tuple(matrix.shape)}")
        self.matrix = matrix

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def map(self, vectors: Tensor) -> Tensor:
        return vectors @ self.matrix.to(vectors).T


@dataclass(frozen=True)
class Regroup(VectorMap):
    """Reads a leaf's last axis as the axes `source`, and reduces or repeats it to give `target`."""

    source: Axes
    target: Axes
    sizes: tuple[tuple[str, int], ...]
    reduction: Literal["sum", "amax"] = "sum"

    def __post_init__(self) -> None:
        sized = {axis for axis, size in self.sizes if isinstance(size, int) and size > 0}
        if self.reduction not in ("sum", "amax") or not sized >= {*self.source, *self.target}:
            raise ValueError(f"{self} needs a size for each axis, and the reduction sum or amax")

    def shape(self, axes: Axes) -> list[int]:
        return [dict(self.sizes)[axis] for axis in axes]

    @property
    def width(self) -> int:
        return prod(self.shape(self.source))

    def map(self, vectors: Tensor) -> Tensor:
        kept = tuple(axis for axis in self.target if axis in self.source)
        gone = tuple(axis for axis in self.source if axis not in kept)
        rows, count = vectors.reshape(-1, *self.shape(self.source)), prod(self.shape(gone))
        rows = rows.permute(0, *(1 + self.source.index(axis) for axis in kept + gone))
        rows = getattr(rows.reshape(len(rows), *self.shape(kept), count), self.reduction)(-1)
        gaps = (dict(self.sizes)[axis] if axis in kept else 1 for axis in self.target)
        rows = rows.reshape(len(rows), *gaps).expand(len(rows), *self.shape(self.target))
        return rows.reshape(*vectors.shape[:-1], prod(self.shape(self.target)))


@dataclass(frozen=True)
class Gather(VectorMap):
    """Picks entries from a leaf's last axis, which has `size` of them. Index -1 gives 0."""

    size: int
    indices: tuple[int, ...]

    def __post_init__(self) -> None:
        fits = (type(index) is int and -1 <= index < self.size for index in self.indices)
        if not (self.size > 0 and self.indices and all(fits)):
            raise ValueError(f"a Gather needs indices from -1 to below its size, {self.size}")

    @property
    def width(self) -> int:
        return self.size

    def map(self, vectors: Tensor) -> Tensor:
        return torch.nn.functional.pad(vectors, (0, 1))[..., [*self.indices]]


class Standard(Builtin):
    """A neuron that has no settings, and so is known by its name alone."""

    def __init__(self, name: str, arity: int, rule: Callable[..., Packed]) -> None:
        self.name, self.ports, self.rule = name, PORTS[:arity], rule

    def apply(self, packer: Packer, roots: Keys, *inputs: Packed) -> Packed:
        return self.rule(packer, roots, *inputs)

    def __reduce__(self) -> tuple[Callable[..., Neuron], tuple[object, ...]]:
        return resolve, (self.name, {})  # A copy of a machine shares these singletons.


def _scaled(block: LeafBlock, factors: Packed, at: Keys) -> Iterator[LeafBlock]:
    """Each leaf of the block, times the factor whose key `at` gives for it."""
    for some in factors:
        rows, found = packing.find(some.keys, at)
        if found.any():
            keys, data = block.where(found)
            product = LeafBlock(keys, torch.mul(*same_rank(some.take(rows[found]), data)))
            if not packing.finite_numbers(product.data):  # A 0 that is stored is absent even so.
                product = product.where((some.present()[rows] & block.present())[found])
            yield product


def _pairs(x: Packed, y: Packed) -> list[LeafBlock]:
    """The products of the leaves that have the same key."""
    return [product for block in y for product in _scaled(block, x, block.keys)]


def _product(packer: Packer, roots: Keys, x: Packed, y: Packed) -> Packed:
    """Each side's leaves scale the other side's subtrees at the same paths."""
    blocks = _pairs(x, y)
    for above, below in ((x, y), (y, x)):
        for block in below if above else []:
            ancestors = block.keys
            while (has_parent := (ancestors & PATH) != 0).any():
                block, ancestors = block.where(has_parent), packer.parents(ancestors[has_parent])
                blocks += _scaled(block, above, ancestors)
    return coalesce(blocks)


def _to_root(block: LeafBlock, reduction: Callable[..., Tensor]) -> LeafBlock:
    """Reduces the last axis of each leaf, and moves the result to the root of its port."""
    keys, data = block
    return LeafBlock(keys & PORT, reduction(data, -1, keepdim=True) if data.ndim > 1 else data)


def _dot(packer: Packer, roots: Keys, x: Packed, y: Packed) -> Packed:
    return coalesce(_to_root(block, torch.sum) for block in _pairs(x, y))


def _max_norm(packer: Packer, roots: Keys, x: Packed) -> Packed:
    blocks = (_to_root(LeafBlock(keys, data.abs()), torch.amax) for keys, data in x)
    return coalesce(blocks, largest=True)


class Coordinatewise(Standard):
    """Applies a function of tensors at each path where some input has a leaf."""

    def __init__(self, name: str, arity: int, function: Callable[..., Tensor]) -> None:
        self.name, self.ports, self.function = name, PORTS[:arity], function
        self.keeps_zero = bool(function(*torch.zeros(arity, device="cpu")) == 0)

    def apply(self, packer: Packer, roots: Keys, *inputs: Packed) -> Packed:
        blocks = chain(*inputs)
        if self.keeps_zero:
            keys = packing.union(block.keys for block in blocks)
        else:
            # There are endless absent paths, so only the root of an empty input is given f(0).
            keys = packing.union(block.keys[block.present()] for block in blocks)
            keys = packing.union([keys, roots[~np.isin(roots, keys & PORT)]])
        results = []
        for some, parts in packing.align(inputs, keys):
            zeros = partial(torch.zeros, len(some), dtype=packer.dtype, device=packer.device)
            args = same_rank(*(zeros() if part is None else part for part in parts))
            results.append(LeafBlock(some, self.function(*args)))
        return coalesce(results)


class _TensorMaths(Namespace):
    """The namespace `m` of the primitives' rules, for tensors."""

    def apply(self, op: str, *args: Tensor) -> Tensor:
        if define := PRIMITIVES[op].define:
            return define(self, *args)
        dtype, device = args[0].dtype, args[0].device
        return coordinatewise(
            op, [torch.as_tensor(a, dtype=dtype, device=device) for a in args], dtype
        )


def _accumulate(packer: Packer, roots: Keys, *inputs: Packed) -> Packed:
    return coalesce(chain(*inputs))


_STANDARD = [
    Standard("input", 0, _accumulate),  # The caller supplies its output.
    Standard("identity", 1, _accumulate),
    Standard("accumulator", 2, _accumulate),
    Standard(SELF, 2, _accumulate),
    Standard("product", 2, _product),
    Standard("dot", 2, _dot),
    Standard("max_norm", 1, _max_norm),
    Coordinatewise("compare", 2, lambda x, y: torch.relu(x - y)),
    *(
        Coordinatewise(p.name, p.arity, partial(_TensorMaths().apply, p.name))
        for p in PRIMITIVES.values()
        if (p.grads or p.define) and not p.mixes and p.name != "outer"
    ),
]
NEURONS: Mapping[str, Standard] = MappingProxyType({kind.name: kind for kind in _STANDARD})
"""The neurons that need no declaration."""


def resolve(name: str, declared: Mapping[str, Neuron]) -> Neuron:
    """The function of the neuron `name`, which may be "kind" or "kind:label"."""
    kind = name.partition(":")[0]
    for table, key in ((declared, name), (declared, kind), (NEURONS, kind)):
        if key in table:
            return table[key]
    hint = suggest(kind, [*declared, *NEURONS]).replace("`", "'") or "declare it in `neurons`"
    raise ValueError(f"unknown neuron {name!r}; {hint}")
