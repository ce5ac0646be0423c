"""Where the states of a name lie in its entry, the one tensor that the caller holds for it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from stqla.step.value import Value


def places(pasts: Sequence[Value], arange: Callable[[int], Any]) -> list[Any]:
    """For each state, where its elements lie in one flattened row of the entry.

    Each is an array of indices with the shape (length, *axes), from the library of `arange`.
    """
    found = []
    for past in pasts:
        shape, offset, strides = past.part
        at = (arange(past.label.length) + (pasts[0].label.lag - past.label.lag)) * prod(shape)
        for axis, stride in zip(past.axes, strides, strict=True):
            at = at[..., None] + arange(axis.size) * stride
        found.append(at + offset)
    return found
