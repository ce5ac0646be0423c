"""Groups operations into nests of loops, within which their results stay in registers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from stqla.fusion import Bits, fuse

T = TypeVar("T", bound=Hashable)


class NestItem(NamedTuple, Generic[T]):
    """What decides the nest that an operation goes in."""

    needs: Sequence[T]  # the operations that come before it
    awaits: Iterable[T]  # those of them whose nests must have ended, as that of a sum must
    loops: Hashable | None  # equal for those that may share a nest; None if it has its own loops
    width: int  # ranks its result by the cost of keeping it between nests


class _NestSummary(NamedTuple):
    loops: Hashable | None
    members: int  # a set of operations, as bits
    awaits: int


def group_into_nests(items: Mapping[T, NestItem[T]], longest: float) -> list[list[T]]:
    """Nests of at most `longest` operations, in an order that can run."""
    bits, needs = Bits[T](), {each: item.needs for each, item in items.items()}
    summaries = {
        each: _NestSummary(item.loops, bits.of([each]), bits.of(item.awaits))
        for each, item in items.items()
    }
    pairs = [(need, each) for each in needs for need in needs[each]]
    pairs.sort(key=lambda pair: -items[pair[0]].width)
    nests = fuse(needs, pairs, summaries, partial(_joined, longest), lambda nest: nest.loops)
    return [nest for nest, _ in nests]


def _joined(longest: float, a: _NestSummary, b: _NestSummary) -> _NestSummary | None:
    members = a.members | b.members
    if a.loops is None or a.loops != b.loops or a.members & b.awaits or b.members & a.awaits:
        return None
    nest = _NestSummary(a.loops, members, a.awaits | b.awaits)
    return nest if members.bit_count() <= longest else None
