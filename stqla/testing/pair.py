"""One cell in two spellings, and how the parameters of one give those of the other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stqla.ir.cell import Cell

PACKED, WRITTEN = range(2)
_OPEN, _OR, _CLOSE = "⟦‖⟧"  # No cell holds these.


def either(packed: str, written: str = "") -> str:
    """Text that differs between the two spellings. Each side may hold more of it."""
    return f"{_OPEN}{packed}{_OR}{written}{_CLOSE}"


def spelled(text: str, side: int) -> str:
    """The text as PACKED or as WRITTEN."""
    while (start := text.rfind(_OPEN)) >= 0:
        end = text.index(_CLOSE, start)
        text = text[:start] + text[start + 1 : end].split(_OR)[side] + text[end + 1 :]
    return text


class Segment(NamedTuple):
    """Of spaces that lie end to end along a dimension, the one at `place`."""

    spaces: tuple[str, ...]
    place: int

    def within(self, sizes: Mapping[str, int]) -> slice:
        counts = [sizes[spelled(s, WRITTEN)] if s != "scalar" else 1 for s in self.spaces]
        return slice(sum(counts[: self.place]), sum(counts[: self.place + 1]))


class Excerpt(NamedTuple):
    """The entries of a packed parameter that a written-out one holds."""

    name: str  # without the instances that it lies in
    entries: tuple[Any, ...] = ()  # as a tensor's index, with a Segment in place of a slice


class Pair(NamedTuple):
    """Two cells that compute the same, and must get the same verdict.

    `packed` has functions, instances, joins, splits and the like where `written` has their
    meaning, written out. Their states may have other names and shapes.
    """

    packed: Cell
    written: Cell
    excerpts: dict[str, Excerpt]  # for each parameter of `written` that `packed` has in another

    def unpack(
        self, weights: Mapping[str, Any], input_size: int, hidden_size: int
    ) -> dict[str, Any]:
        """A layer's parameters in `written`, or their gradients, from those in `packed`."""
        sizes = self.written.bind(input_size, hidden_size).sizes
        found = {}
        for name in self.written.params:
            whole, entries = self.excerpts.get(name, Excerpt(name))
            index = tuple(e.within(sizes) if isinstance(e, Segment) else e for e in entries)
            # No name is declared twice in a pair, so its ending finds it in any instance.
            for key in weights:
                if f".{key}".endswith(f".{whole}"):
                    found[name] = weights[key][index]
        return found
