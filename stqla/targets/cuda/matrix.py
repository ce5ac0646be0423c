"""The sweep of a matrix state, whose steps are too long to unroll.

The warp makes all of an interval's loads together, into shared memory, so it waits for them once.
Its sums across the lanes pass through shared memory too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stqla.codegen.frame import Window
from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.nests import Write, write_step
from stqla.codegen.sweep import updates
from stqla.codegen.tiles import Global, Local, Place, Point, Tile, copy_all
from stqla.graphs import postorder
from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES
from stqla.step.value import Value, count, stand_in
from stqla.targets.cuda.frame import TIMED, WARP, WarpFrame, WarpKernel
from stqla.targets.cuda.lane_groups import columns
from stqla.targets.cuda.passes import cone, roots_of
from stqla.targets.cuda.sums import SumTable
from stqla.targets.cuda.warp import WarpSweep

IN_FLIGHT = 64  # loads of one thread
# These take fewer instructions to compute again than to keep on a tape.
CHEAP = ("add", "sub", "mul", "fma", "neg", "where", "spread", "cast", "number", "past", "index")


@dataclass(frozen=True)
class Staged(Local):
    """A value that the warp has loaded into shared memory, for all the steps of an interval."""

    def _index(self, at: Point) -> Operand:
        tile, k, index = self.tile, self.tile.k, self.copy
        assert isinstance(k, WarpKernel)
        for axis in tile.local(self.axes):
            if axis == tile.lane:
                index = index * k.lanes + k.thread() % k.lanes
            else:
                index = index * axis.size + tile.coordinate(axis, at)
        return index


def writer_for(
    frame: WarpFrame, sweep: Sweep, window: Window, row: Reg, task: Reg, depth: int
) -> WarpSweep:
    return (MatrixSweep if columns(sweep) else WarpSweep)(frame, sweep, window, row, task, depth)


class MatrixSweep(WarpSweep):
    def __init__(
        self, frame: WarpFrame, sweep: Sweep, window: Window, row: Reg, task: Reg, depth: int
    ) -> None:
        super().__init__(frame, sweep, window, row, task, depth)
        self.whole = Tile(frame.k, sweep, task)  # the same tile with no axis spread over groups
        self.k.threads_differ, self.unrolls = True, False
        self.table = SumTable(self.tile, self.whole)
        for value in self._stored_sums():
            self.table.add(value)
        self.early = dict(self._choose_staged())
        self.costly_tapes = {
            value: self.tile.array(value.axes, self.interval) for value in self._costly()
        }
        # The last step's result is on the tapes too, so that backward need not compute any.
        self.tapes = {past: self.tile.array(past.axes, self.interval + 1) for past in self.tapes}

    def _stored_sums(self) -> list[Value]:
        """The sums across the lanes that nothing in the step reads."""
        sweep = self.sweep
        read = {arg for value in sweep.values for arg in value.args}
        read.update(sweep.loads, roots_of(replace(sweep, stores=[])))
        stored = dict.fromkeys(value for value, _ in sweep.stores if value not in read)
        return [v for v in stored if v.op in ("sum", "dot") and sweep.lane in v.over]

    def _choose_staged(self) -> Iterator[tuple[Value, Staged]]:
        """The loads that go through shared memory, as far as it has room. Those that lack the lane
        axis come first, since they save the most accesses."""
        tile, k = self.tile, self.k
        for value in sorted(self.streams, key=lambda value: tile.lane in value.axes):
            axes = tile.local(value.axes)
            size = self.interval * (k.lanes if tile.lane in axes else count(axes))
            narrow = tile.lane not in axes or len(axes) == 1
            if narrow and self.sweep.loads[value].role in PER_STEP and k.has_room(size):
                yield value, Staged(tile, k.shared_array(size, tile.lane in axes), value.axes)

    def _costly(self) -> list[Value]:
        """The costly values of the replay that the backward step needs too, and so get a tape."""
        sweep = self.sweep
        nexts = [state.next for state in sweep.replays.values()]
        costly = {v for v in cone(sweep, nexts) if v.op not in CHEAP and v not in sweep.loads}
        ends = {*costly, *nexts, *sweep.loads}
        needed = postorder(roots_of(sweep), lambda value: () if value in ends else value.args)
        return [value for value in needed if value in costly and value not in nexts]

    def take_steps(self) -> None:
        with self.intervals() as (start, stop):
            stop = start + self.k.short(stop - start)
            self.checkpoint(start)
            self.restore(start)
            self.stage(start, stop)
            self.replay(start, stop)
            self.steps(start, stop)

    def stage(self, start: Reg, stop: Reg) -> None:
        """Copies an interval's loads to shared memory, as many steps at once as registers hold."""
        k, steps = self.k, self.interval
        while steps > 1 and sum(len([*self._shares(v, steps)]) for v in self.early) > IN_FLIGHT:
            steps //= 2
        k.fence()
        with k.loop(0, stop - start, steps) as first:
            loads = [
                (replace(staged, tile=self.whole, copy=first + i), at, value, i)
                for value, staged in self.early.items()
                for i, at in self._shares(value, steps)
            ]
            # Past the interval's end, its last step is loaded again.
            last = k.short(stop - start - 1 - first)
            entries = [
                self._load(self.sweep.loads[value], start + first, k.min(k.short(i), last), at)
                for _, at, value, i in loads
            ]
            for (staged, at, *_), entry in zip(loads, entries, strict=True):
                staged.store(at, entry)
        k.fence()

    def _load(self, ref: Ref, step: Reg, later: Reg, at: Point) -> Reg:
        """A thread's entry of a place, `later` steps after `step`."""
        first, second = (self.place(ref, step + i) for i in range(2))
        ahead = later * (second.address - first.address)
        return self._sharing_address(replace(first, tile=self.whole), at, ahead).load(at)

    def _sharing_address(self, place: Global, at: Point, ahead: Operand = 0) -> Global:
        """The place `ahead` bytes further on. Its address is spelled as a constant plus a part that
        all the buffers of a table share, so that the compiler keeps one register for them all."""
        k, (index, dtype, stride, _) = self.k, place.access(at)
        own = (index + k.thread() % k.lanes * stride) * BYTES[dtype]
        column = place.ref.start if place.ref.role in TIMED else 0
        address = k.opaque(place.address - column + own + ahead)
        return replace(place, address=address + column - own)

    def _shares(self, value: Value, steps: int) -> Iterator[tuple[Reg, Point]]:
        """The step and the point that a thread takes, in each of the warp's accesses to a value.
        A thread that has none left repeats another's."""
        k, lane, axes = self.k, self.tile.lane, self.tile.local(value.axes)
        size = k.lanes if lane in axes else count(axes)
        together = max(WARP // size, 1)  # steps
        for first in range(0, steps, together):
            i = k.thread() // size + first if together > 1 else k.integer(first)
            if first + (WARP - 1) // size >= steps:
                i = k.min(i, steps - 1)
            for offset in range(0, size, WARP):
                position = k.thread() % size if together > 1 else k.thread() + offset
                if together == 1 and offset + WARP > size:
                    position = k.min(position, size - 1)
                yield i, {lane: k.integer(0)} if lane in axes else self.whole.point(axes, position)

    def restored(self) -> dict[Value, Local]:
        """The first states on the tapes, in registers."""
        states = {past: self.tile.array(past.axes) for past in self.tapes}
        copy_all((self.tapes[past], state) for past, state in states.items())
        return states

    def replay(self, start: Reg, stop: Reg) -> None:
        if not self.tapes:
            return
        replays, states = self.sweep.replays, self.restored()
        with self.k.loop(0, stop - start) as i:
            writes = [Write(s.next, self.tapes[past].nth(i + 1)) for past, s in replays.items()]
            writes += (Write(value, tape.nth(i)) for value, tape in self.costly_tapes.items())
            write_step(
                self.tile, self.readable(start + i, i) | states, writes + updates(replays, states)
            )

    def step(self, step: Reg, taped: Reg) -> None:
        places, writes, sums = self.readable(step, taped), [*self.table.writes()], []
        places |= {value: tape.nth(taped) for value, tape in self.costly_tapes.items()}
        for past, state in self.sweep.replays.items():
            if set(state.next.axes) == set(past.axes):
                places.setdefault(state.next, self.tapes[past].nth(taped + 1))
        lane, zero = self.tile.lane, self.k.integer(0)
        assert lane
        for write in self.writes(step):
            if write.value in self.table.sums and isinstance(write.place, Global):
                sums.append((write.value, write.place))
            elif write.adds and write.value.op == "mul" and write.value not in places:
                writes.append(self._fused(write, places))
            elif isinstance(write.place, Global) and self.tile.local(write.value.axes) == (lane,):
                writes.append(
                    replace(write, place=self._sharing_address(write.place, {lane: zero}))
                )
            else:
                writes.append(write)
        write_step(self.tile, places, writes)
        if sums:
            self.table.finish(sums)

    def _fused(self, write: Write, places: dict[Value, Place]) -> Write:
        """Adds a product to a total in one instruction."""
        so_far = stand_in("input", f"total {len(places)}", write.value)
        places[so_far] = write.place
        total = replace(write.value, op="fma", args=(*write.value.args, so_far))
        return Write(total, write.place, replaces=so_far)
