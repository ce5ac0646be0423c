"""V-values: finite prefix trees with numbers or tensors at their leaves."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import Tensor

Leaf: TypeAlias = float | Tensor
Path: TypeAlias = tuple[Hashable, ...]
Tree: TypeAlias = "V | Mapping[Any, Any] | Leaf"
"""Anything that `V` accepts."""


class V:
    """An immutable V-value, made from a leaf or from nested mappings.

    A tuple key is a whole path, so `V({(): 1, "a": 2})` has a number at its root and a branch too.
    A plain 0 is dropped. A tensor is always kept, since it may have a width or a gradient.
    """

    __slots__ = ("_leaves",)
    _leaves: dict[Path, Leaf]

    def __init__(self, tree: Tree = 0) -> None:
        self._leaves = tree._leaves if isinstance(tree, V) else _added({}, _walk(tree))

    @classmethod
    def from_leaves(cls, leaves: Iterable[tuple[Path, Leaf]]) -> "V":
        """The sum of these (path, leaf) pairs."""
        result = object.__new__(cls)
        result._leaves = _added({}, leaves)
        return result

    @property
    def leaves(self) -> Mapping[Path, Leaf]:
        """Each leaf, by its path."""
        return MappingProxyType(self._leaves)

    @property
    def leaf(self) -> Leaf:
        """The number or tensor at the root, which is 0 if there is none."""
        return self._leaves.get((), 0.0)

    def __getitem__(self, key: Hashable) -> "V":
        """The subtree under a key or a path. It is empty if there is none."""
        prefix = key if isinstance(key, tuple) else (key,)
        depth = len(prefix)
        pairs = self._leaves.items()
        return V.from_leaves((path[depth:], leaf) for path, leaf in pairs if path[:depth] == prefix)

    def __iter__(self) -> Iterator[Hashable]:
        """The first-level keys."""
        return iter(dict.fromkeys(path[0] for path in self._leaves if path))

    def __bool__(self) -> bool:
        return not all(map(_is_zero, self._leaves.values()))

    def __float__(self) -> float:
        leaf = self.leaf
        return float(leaf.item() if isinstance(leaf, Tensor) else leaf)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, V | Mapping | Real | Tensor):
            return NotImplemented
        ours, theirs = self._leaves, V(other)._leaves  # type: ignore[arg-type]
        return all(_equal(ours.get(path, 0.0), theirs.get(path, 0.0)) for path in {*ours, *theirs})

    def __add__(self, other: Tree) -> "V":
        result = object.__new__(V)
        result._leaves = _added(dict(self._leaves), V(other)._leaves.items())
        return result

    def __mul__(self, factor: Leaf) -> "V":
        if not isinstance(factor, Real | Tensor):
            return NotImplemented
        return V.from_leaves((path, leaf * factor) for path, leaf in self._leaves.items())

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: Leaf) -> "V":
        return V.from_leaves((path, leaf / divisor) for path, leaf in self._leaves.items())

    def __neg__(self) -> "V":
        return self * -1

    def __sub__(self, other: Tree) -> "V":
        return self + -V(other)

    def __rsub__(self, other: Tree) -> "V":
        return -self + other

    def mask(self, mask: Tree) -> "V":
        """Keeps the subtree under each leaf of the mask, in place, multiplied by that leaf."""
        return V.from_leaves((path, leaf) for path, _, leaf in self._under(V(mask)))

    def combine(self, weights: Tree) -> "V":
        """The sum of the subtrees under the leaves of `weights`, each multiplied by its leaf."""
        return V.from_leaves((path[depth:], leaf) for path, depth, leaf in self._under(V(weights)))

    def _under(self, weights: "V") -> Iterator[tuple[Path, int, Leaf]]:
        for path, leaf in self._leaves.items():
            for depth in range(len(path) + 1):
                if path[:depth] in weights._leaves:
                    yield path, depth, weights._leaves[path[:depth]] * leaf

    def to_dict(self) -> dict[Hashable, Any]:
        """Nested dicts. A leaf that has branches beside it, or is at the root, has the key `()`."""
        root: dict[Hashable, Any] = {}
        branches = {path[:depth] for path in self._leaves for depth in range(len(path))} | {()}
        for path, leaf in self._leaves.items():
            *way, last = (*path, ()) if path in branches else path
            node = root
            for key in way:
                node = node.setdefault(key, {})
            node[last] = leaf
        return root

    def __repr__(self) -> str:
        return f"V({self.leaf if set(self._leaves) == {()} else self.to_dict()!r})"


def _walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, V):
        yield from ((path + rest, leaf) for rest, leaf in tree.leaves.items())
    elif isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from _walk(branch, path + (key if isinstance(key, tuple) else (key,)))
    elif isinstance(tree, Real):
        yield path, float(tree)
    else:
        place = f" at {list(path)}" if path else ""
        raise TypeError(f"a leaf must be a number or a tensor, not {type(tree).__name__}{place}")


def _added(leaves: dict[Path, Leaf], more: Iterable[tuple[Path, Leaf]]) -> dict[Path, Leaf]:
    for path, leaf in more:
        leaf = leaves[path] + leaf if path in leaves else leaf
        if isinstance(leaf, Tensor) or leaf != 0:
            leaves[path] = leaf
        else:
            leaves.pop(path, None)
    return leaves


def _is_zero(leaf: Leaf) -> bool:
    return not leaf.any() if isinstance(leaf, Tensor) else leaf == 0


def _equal(a: Leaf, b: Leaf) -> bool:
    try:
        return bool(torch.as_tensor(a == b).all())
    except RuntimeError:  # the shapes do not broadcast
        return False
