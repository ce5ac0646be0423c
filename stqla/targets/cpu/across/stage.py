"""A task's own copy of the memory that it uses, in which each entry is a vector of rows.

Everything else keeps its usual layout, so any pass can take any rows either way. A task fills its
stage for a block of steps, computes on that alone, and then writes back what it has changed.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, product

from stqla.codegen.kernel import Kernel, Reg
from stqla.codegen.places import Places
from stqla.codegen.tiles import Global, Point, Tile
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import Shape, m
from stqla.targets.cpu.across.transposes import Transposes
from stqla.targets.cpu.share import Share

PER_WINDOW = (Role.STATE, Role.RING, Role.TOTAL)
PER_BLOCK = (Role.SEQUENCE, Role.SAVED, Role.SCRATCH, Role.LENGTHS, Role.CHECKPOINT)
# What a step reads of these depends on its row's length, so they are copied one row at a time.
BY_ROW = (Role.LINE, Role.LENGTHS)


@dataclass
class Usage:
    """The entries of a buffer's row that a task uses."""

    ref: Ref
    is_private: bool  # whether what a step writes there is of no use after that step
    spanned: set[int] = field(default_factory=set)  # with the gaps that strides leave
    filled: set[int] = field(default_factory=set)  # from memory, before the task's steps
    written: set[int] = field(default_factory=set)

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each entry's place among the vectors of one step."""
        return {entry: i for i, entry in enumerate(sorted(self.spanned))}

    @property
    def flushed(self) -> set[int]:
        """The entries that are written back to memory."""
        return set() if self.is_private else self.written

    @property
    def has_steps(self) -> bool:
        """Whether the stage holds it for each step of a block."""
        return self.ref.role not in (*PER_WINDOW, Role.CHECKPOINT) and not self.is_private

    def count_runs(self, lanes: int) -> int:
        """The calls that transpose it, in and out. Entries with gaps between them take one each."""
        moved = () if self.ref.role in BY_ROW else (self.filled, self.flushed)
        return sum(1 for entries in moved for _ in _runs(entries, lanes))


def usages(
    accesses: Iterable[tuple[Ref, bool]], is_private: Callable[[Ref], bool] = lambda _: False
) -> dict[object, Usage]:
    """That of each buffer. The accesses are a step's in order, and each says whether it writes."""
    found: dict[object, Usage] = {}
    for ref, writes in accesses:
        if ref.is_fixed:
            continue
        usage = found.setdefault(_key(ref), Usage(ref, is_private(ref)))
        offsets = product(*(range(0, axis.size * n, n) for axis, n in ref.layout))
        entries = {ref.offset + sum(each) for each in offsets}
        usage.spanned.update(range(min(entries), max(entries) + 1))
        # A ring has two rows, of which a short window may write only one.
        if ref.role is Role.RING or not writes:
            usage.filled |= entries - usage.written
        if writes:
            usage.written |= entries
    return found


def _key(ref: Ref) -> object:
    return ref if ref.role in BY_ROW else (ref.role, ref.slot)


class RowsTile(Tile):
    """It loops over all of a sweep's axes, and each of its values is a vector of rows."""

    def __init__(self, k: Kernel, sweep: Sweep, task: Reg) -> None:
        super().__init__(k, replace(sweep, lane=None, blocks={}), task)
        self.is_small &= sweep.lane is None  # The code is then no longer than for one row.

    def is_vector(self, axes: Shape) -> bool:
        return True


class _Staged(Global):
    def access(self, at: Point) -> tuple[Reg, str, int, None]:
        k = self.tile.k
        return super().access(at)[0] * k.lanes, k.real, 1, None


class RowStage:
    """For `rows` rows from `row` on, and up to `depth` steps at a time."""

    def __init__(
        self,
        share: Share,
        transposes: Transposes,
        used: dict[object, Usage],
        depth: int,
        row: Reg,
        rows: Reg,
    ) -> None:
        self.share, self.transposes, self.used = share, transposes, used
        self.k, self.depth, self.row, self.rows = share.k, depth, row, rows
        self.vector_bytes = self.k.lanes * BYTES[self.k.real]
        self.origin = share.window.start  # the first step of the block that is staged
        self.offsets, size = {}, 0  # in vectors
        for key, usage in used.items():
            copies = depth if usage.has_steps else 2 if usage.ref.role is Role.RING else 1
            self.offsets[key], size = size, size + copies * len(usage.spanned)
        self.start = self.k.array(size, vector=True).address()

    def address(self, ref: Ref, step: Reg) -> Reg:
        """That of the vector for a place's first entry."""
        usage = self.used[_key(ref)]
        copy = self.share.index(ref, step) if ref.role is Role.RING else 0
        copy = step - self.origin if usage.has_steps else copy
        first = self.offsets[_key(ref)] + usage.positions[ref.offset]
        pitch = len(usage.spanned) * self.vector_bytes
        return self.start + copy * pitch + first * self.vector_bytes

    def place(self, tile: Tile, ref: Ref, step: Reg) -> Global:
        return _Staged(tile, ref, self.address(ref, step), self.share.given(ref))

    # Each of these stages what it says while its body runs, and then writes that back.

    def window(self) -> AbstractContextManager[None]:
        """The states and the totals."""
        return self._holding(PER_WINDOW, self.share.window.start, self.share.window.stop)

    @contextmanager
    def blocks(self) -> Iterator[tuple[Reg, Reg]]:
        """Loops over the window's blocks of steps, with all but their delay lines."""
        window = self.share.window
        with self.share.in_blocks(window.start, window.stop, self.depth) as block:
            self.origin = block[0]
            with self._holding(PER_BLOCK, *block):
                yield block

    @contextmanager
    def steps(self, start: Reg, stop: Reg) -> Iterator[Reg]:
        """Loops over a block's steps, with their delay lines. It stages no more steps at a time
        than the shortest line holds, so that none of them needs what another puts in."""
        share, refs = self.share, [usage.ref for usage in self.used.values()]
        most = min((ref.length for ref in refs if ref.role is Role.LINE), default=self.depth)
        parts = (
            share.in_blocks(start, stop, most) if most < self.depth else nullcontext((start, stop))
        )
        with parts as part, self._holding([Role.LINE], *part), share.in_time_order(*part) as step:
            yield step

    @contextmanager
    def _holding(self, roles: Container[Role], start: Reg, stop: Reg) -> Iterator[None]:
        held = [usage for usage in self.used.values() if usage.ref.role in roles]

        def move(stores: bool) -> None:
            for usage in held:
                if entries := usage.flushed if stores else usage.filled:
                    if usage.ref.role in BY_ROW:
                        self._copy_rows(usage.ref, start, stop, stores)
                    else:
                        self._transpose(usage, entries, start, stop, stores)

        move(stores=False)
        yield
        move(stores=True)

    def _transpose(
        self, usage: Usage, entries: set[int], start: Reg, stop: Reg, stores: bool
    ) -> None:
        k, share, steps = self.k, self.share, stop - start if usage.has_steps else 1
        if usage.ref.role is Role.RING:
            start, steps = k.integer(0), 2
        step, row = share.strides(usage.ref)
        lead = -self.depth if share.plan.backwards else self.depth
        soon = step * (lead * BYTES[usage.ref.dtype]) if usage.has_steps else 0
        for run in _runs(entries, k.lanes):
            ref = replace(usage.ref, axes=(), strides=(), offset=run.start, ahead=False)
            k.call(
                self.transposes.routine(ref.dtype, min(len(run), k.lanes), stores),
                *(self.address(ref, start), len(usage.spanned)),
                *(share.row(ref, share.window, start, self.row), step, row),
                *(self.rows, steps, len(run), soon),
            )

    def _copy_rows(self, ref: Ref, start: Reg, stop: Reg, stores: bool) -> None:
        k, share = self.k, self.share
        # `Places` finds a row's places for a sweep, so this is one that only loads the place.
        scalar_copy = Sweep([], {m.number(0, ref.dtype): ref}, [], None)
        with k.loop(0, self.rows if stores else k.lanes) as lane:
            row = self.row + k.min(lane, self.rows - 1)
            places = Places(share, scalar_copy, share.window, row, k.integer(0))
            with share.in_time_order(start, stop) as step:
                own, staged = places.source(ref, step), self.place(places.tile, ref, step)
                for at in places.tile.every(ref.axes):
                    where = staged.address, staged.access(at)[0] + lane, k.real
                    if stores:
                        own.store(at, k.load(*where))
                    else:
                        k.store(own.load(at), *where)


def _runs(entries: set[int], lanes: int) -> Iterator[range]:
    """Consecutive entries, in runs of whole vectors or of less than one."""
    for _, pairs in groupby(enumerate(sorted(entries)), lambda pair: pair[1] - pair[0]):
        run = [entry for _, entry in pairs]
        cut = run[0] + len(run) // lanes * lanes
        yield from filter(None, [range(run[0], cut), range(cut, run[-1] + 1)])
