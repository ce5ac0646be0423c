"""Gathers the jobs of a step into launches, in which no block touches what another one writes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Loop
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import Axis, count
from stqla.targets.cuda.dense.jobs import BATCH_AXIS, TileJob

MOST_TURNS = 32  # of a job's loops, over the axes that neither the tiles nor the grid take


class Access(NamedTuple):
    """A place, at the kernel's own step or `later` steps after it."""

    ref: Ref
    later: int = 0

    @property
    def buffer(self) -> tuple[Role, int, int]:
        """Which buffer, and which step of it. Two accesses can meet only if these are equal."""
        ref = self.ref
        ticks = (self.later + ref.ahead) % 2 if ref.role is Role.RING else 0
        return ref.role, ref.slot, self.later if ref.role in PER_STEP else ticks

    def meets(self, others: Iterable["Access"]) -> bool:
        return any(self.buffer == a.buffer and overlap(self.ref, a.ref) for a in others)


def overlap(a: Ref, b: Ref) -> bool:
    """Whether two places have an entry in common, if their steps are ignored."""
    if (a.role, a.slot) != (b.role, b.slot):
        return False
    return a.offset == b.offset or bool(np.isin(_entries(a), _entries(b)).any())


@lru_cache(256)
def _entries(ref: Ref) -> np.ndarray:
    """The offset of each entry of a place, in an array of the place's shape."""
    positions = np.indices([axis.size for axis in ref.axes], sparse=True)
    return np.asarray(ref.offset + sum(map(np.multiply, positions, ref.strides)))


class Group(NamedTuple):
    """The jobs of one launch. Its grid divides the batch, the heads, and perhaps the lanes."""

    jobs: list[TileJob]
    heads: list[Axis | None]  # for each job, the axis of which a block takes one coordinate
    divides_lanes: bool

    @property
    def multiplies(self) -> bool:
        return any(job.matrices for job in self.jobs)

    @property
    def has_short_loops(self) -> bool:
        for job, head in zip(self.jobs, self.heads, strict=True):
            tiled = {head, job.lane, BATCH_AXIS, *(matrix.axes[-1] for matrix in job.matrices)}
            if any(count(set(value.axes) - tiled) > MOST_TURNS for value in job.values):
                return False
        return True

    @property
    def is_safe(self) -> bool:
        """Whether each entry that one block writes is touched by no other block."""
        uses = []
        for job, head in zip(self.jobs, self.heads, strict=True):
            divided = [head] * bool(head) + [job.lane] * self.divides_lanes
            loads = (job.loads[value] for value in job.values if value in job.loads)
            uses += [(Access(ref, job.later), divided, False) for ref in loads]
            uses += [(Access(ref, job.later), divided, True) for _, ref in job.stores]
        return all(
            _have_one_owner(a.ref, along, b.ref, across)
            for (a, along, writes), (b, across, also) in combinations(uses, 2)
            if (writes or also) and a.meets([b])
        )


def _have_one_owner(a: Ref, along: Sequence, b: Ref, across: Sequence) -> bool:
    """Whether the entries that they share lie at the same coordinates of their divided axes."""
    _, *shared = np.intersect1d(_entries(a), _entries(b), return_indices=True)

    def coordinates(ref: Ref, axis: Axis, positions: np.ndarray) -> np.ndarray:
        return np.unravel_index(positions, _entries(ref).shape)[ref.axes.index(axis)]

    return all(
        x in a.axes
        and y in b.axes
        and np.array_equal(coordinates(a, x, shared[0]), coordinates(b, y, shared[1]))
        for x, y in zip(along, across, strict=True)
    )


def group_of(jobs: list[TileJob], lanes: Sequence[bool]) -> Group | None:
    """The finest safe way to launch them together. `lanes` lists whether to try dividing those."""
    heads = [{a.size: a for a in job.divisible[::-1] if a != job.lane} for job in jobs]
    sizes = [size for size in heads[0] if size > 1 and all(size in each for each in heads)]
    alike = len({job.lane and job.lane.size for job in jobs}) == 1
    can_divide = alike and all(job.lane in job.divisible for job in jobs)
    for divides, size in product(lanes, [*sorted(sizes, reverse=True), 0]):
        group = Group(jobs, [each.get(size) for each in heads], divides)
        if (can_divide or not divides) and group.has_short_loops and group.is_safe:
            return group
    return None


def whole(loop: Loop[TileJob]) -> Group | None:
    """All the jobs, for blocks that each take their rows and their head through every step."""
    return group_of([*loop.enter, *loop.body, *loop.leave], [False])


def stepwise(loop: Loop[TileJob]) -> Loop[Group] | None:
    """A product needs all of its operand, so it starts a launch. The work before a step's first
    product joins the last launch of the step before, if it can."""
    first = next(n for n, job in enumerate(loop.body) if job.matrices)
    early, rest = loop.body[:first], loop.body[first:]
    found = _launches(loop.enter, loop.body, loop.leave)
    rotated = _launches(loop.enter + early, rest + [j._replace(later=1) for j in early], loop.leave)
    return rotated if found and rotated and len(rotated.body) < len(found.body) else found


def _launches(*parts: list[TileJob]) -> Loop[Group] | None:
    found = [list(_gathered(part)) for part in parts]
    return Loop(*found) if all(map(all, found)) else None  # type: ignore[arg-type]


def _gathered(jobs: list[TileJob]) -> Iterator[Group | None]:
    """A launch with a product must divide its lanes, so that the whole device reads the weights."""

    def together(some: list[TileJob]) -> Group | None:
        return group_of(some, [True] if any(job.matrices for job in some) else [True, False])

    while jobs:
        group, taken = together(jobs[:1]), 1
        while jobs[taken:] and (longer := together(jobs[: taken + 1])):
            group, taken = longer, taken + 1
        yield group
        jobs = jobs[taken:]
