"""The sweep, as a warp takes it: a few steps at a time, with all their loads issued first."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import prod

from stqla.codegen.frame import Window
from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.sweep import SweepWriter
from stqla.codegen.tiles import Local, Place, copy, fill
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import Shape, Value
from stqla.step.walks import covered, passes_over
from stqla.targets.cuda.frame import AHEAD, WARP, WarpFrame, WarpKernel
from stqla.targets.cuda.fusing import fuse_updates
from stqla.targets.cuda.lane_groups import GroupTile

SECTOR = 32  # bytes that the cache fetches together
MAX_DEPTH = 16  # steps whose loads are in flight together
LOAD_REGISTERS, TAPE_REGISTERS = 48, 32  # of a thread's 255
UNROLLED_WORK = 2400  # values that a thread computes in one pass of an unrolled loop


class WarpSweep(SweepWriter):
    """A kernel calls `load_states`, `walk`, `store_states` and `store_totals` as it needs them."""

    frame: WarpFrame
    k: WarpKernel
    tile: GroupTile
    tile_type = GroupTile

    def __init__(
        self, frame: WarpFrame, sweep: Sweep, window: Window, row: Reg, task: Reg, depth: int
    ) -> None:
        super().__init__(frame, fuse_updates(sweep), window, row, task)
        self.early: dict[Value, Local] = {}  # loads that are already made, for each of a few steps
        self.skipped: Operand = 0  # the position on the tapes of the first of those steps
        self.streams = sorted(  # the loads that differ from step to step, smallest first
            (value for value, ref in sweep.loads.items() if not ref.is_fixed),
            key=lambda value: self.registers(value.axes),
        )
        self.choose_depth(depth)

    def choose_depth(self, most: int) -> None:
        """Decides how many steps are unrolled together, by what a thread's registers can hold."""
        sweep, interval = self.sweep, self.interval
        # A batch of steps loads before it stores, so it must be no longer than a delay line.
        while any(most > past.label.length for past in sweep.lines):
            most //= 2
        work = sum(self.registers(covered(value)) * passes_over(value) for value in sweep.values)
        loads = sum(self.registers(value.axes) for value in self.streams)
        tape = sum(self.registers(past.axes) for past in sweep.replays)
        # A tape stays in registers only if a whole interval is unrolled.
        self.unrolls = (
            most >= interval
            and 0 < tape * interval <= TAPE_REGISTERS
            and loads * interval <= 2 * LOAD_REGISTERS
            and work * interval <= UNROLLED_WORK
        )
        if self.has_checkpoints:
            most = min(most, interval)
        if not (sweep.states or sweep.lines):
            # Such a sweep is split until it fills the device, so each warp needs fewer loads.
            most = min(most, MAX_DEPTH // 2)
        while most > 1 and (most * loads > LOAD_REGISTERS or most * work > UNROLLED_WORK):
            most //= 2
        self.depth = most

    def registers(self, axes: Shape) -> int:
        """How many registers a thread needs for a value with these axes."""
        tile, k = self.tile, self.k
        each = BYTES[k.real] // 4 * (k.width if tile.lane in axes else 1)
        return each * prod(tile.extent(axis) for axis in tile.local(axes))

    def load_states(self, starts: dict[Value, Place | float]) -> None:
        """Each state comes from `starts`, or else from its initial value."""
        for past, state in self.sweep.states.items():
            start = starts[past] if past in starts else self.place(state.initial, self.window.start)
            if isinstance(start, int | float):
                fill(self.states[past], start)
            else:
                copy(start, self.states[past])

    def store_states(self) -> None:
        for past, state in self.sweep.states.items():
            if state.final:
                copy(self.states[past], self.place(state.final, self.window.start))

    def store_totals(self) -> None:
        """Each segment stores its part in rows of its own."""
        for total, (_, ref) in zip(self.totals, self.sweep.totals, strict=True):
            copy(total, self.place(ref, self.window.start))

    def walk(self) -> None:
        """Takes the window's steps."""
        for total in self.totals:
            fill(total, 0.0)
        weights = [value for value in self.sweep.loads if value not in self.streams]
        for value in self.affordable(weights, 1):
            self.weights[value] = self.tile.array(value.axes)
            copy(self.place(self.sweep.loads[value], self.window.start), self.weights[value])
        self.take_steps()

    def take_steps(self) -> None:
        k, window = self.k, self.window
        if not (self.tapes or self.has_checkpoints):
            self.batches(window.start, window.stop)
            return
        with self.intervals() as (start, stop):
            self.checkpoint(start)
            if not self.tapes:
                self.batches(start, stop)
                return
            whole = k.eq(stop - start, self.interval) if self.unrolls else k.integer(0)
            if self.unrolls:
                with k.when(whole), self.own_tapes():
                    self.restore(start)
                    with self.loaded(start, self.interval):
                        self.replay(start, start + self.interval)
                        self.steps(start, start + self.interval)
            with k.when(k.eq(k.cast(whole, "int"), 0)):
                self.restore(start)
                self.replay(start, stop)
                self.batches(start, stop, 1 if self.unrolls else self.depth)

    def batches(self, start: Reg, stop: Reg, depth: int | None = None) -> None:
        """Takes `depth` steps at a time, and then the rest one by one."""
        k, depth, length = self.k, depth or self.depth, stop - start
        done = length // depth * depth
        rest = [(1, done, length)] if depth > 1 else []
        for size, first, last in [(depth, 0, done), *rest]:
            with k.loop(first, last, size) as i:
                if self.frame.plan.backwards:
                    i = length - i - size
                with self.loaded(begin := start + i, size, i):
                    self.steps(begin, begin + size)

    @contextmanager
    def loaded(self, start: Reg, count: int, skipped: Operand = 0) -> Iterator[None]:
        """Loads what some steps will read. A compiler moves no load ahead of a store by itself."""
        self.fence_lines()
        for value in self.affordable(self.streams, count):
            self.early[value] = self.tile.array(value.axes, count)
        with self.k.loop(0, count) as i:
            for value, early in self.early.items():
                copy(self.source(self.sweep.loads[value], start + i), early.nth(i))
        if count > 1 and (self.sweep.states or self.sweep.lines):
            self.prefetch(start, count)
        self.skipped = skipped
        with self.k.after_loads(start) if count > 1 else nullcontext():
            yield
        self.early, self.skipped = {}, 0

    def step(self, step: Reg, taped: Reg) -> None:
        self.fence_lines()
        super().step(step, taped)

    def fence_lines(self) -> None:
        """On a delay line, every thread may load a scalar that only the first one stored."""
        if self.sweep.lines:
            self.k.fence()

    def prefetch(self, start: Reg, count: int) -> None:
        """Asks for a later batch, so that the memory is not idle while a few warps compute."""
        # A tape takes so many registers that the warps on a multiprocessor are always few.
        ahead, sweep = self.k.integer(MAX_DEPTH) if self.unrolls else self.frame[AHEAD], self.sweep
        with self.k.when(ahead):
            start = start - ahead if self.frame.plan.backwards else start + ahead
            for value in self.streams:
                self.touch(sweep.loads[value], start, count)
            for state in sweep.replays.values() if self.unrolls else ():
                self.touch(state.checkpoint, start, 1)

    def touch(self, ref: Ref | None, start: Reg, count: int) -> None:
        """Prefetches `count` steps of a place. Each thread takes one sector of one step, so an
        instruction covers several steps."""
        assert ref
        k, tile, size = self.k, self.tile, BYTES[ref.dtype]
        axes = tuple(axis for axis, _ in ref.layout)
        plain = tile.local(axes) == axes[-1:] and (not axes or ref.stride(tile.lane) == 1)
        if not plain or self.sweep.spread or ref.role in (Role.LENGTHS, Role.LINE):
            return
        thread = k.emit("thread", [], "int", False)
        sectors = k.lanes * size // SECTOR if ref.axes else 1
        for first in range(0, count, WARP // sectors):
            step = start + k.min(thread // sectors + first, count - 1)
            place = self.place(ref, k.max(k.min(step, self.window.stop - 1), self.window.start))
            for at in tile.every(ref.axes):
                index = k.integer(0)
                for axis, stride in ref.layout:
                    within = thread % sectors * (SECTOR // size) if axis == tile.lane else 0
                    index += k.min(tile.coordinate(axis, at) + within, axis.size - 1) * stride
                k.do("prefetch", [place.address + index * size])

    @contextmanager
    def own_tapes(self) -> Iterator[None]:
        """Gives an unrolled interval its own tapes. A rolled loop indexes the usual ones, so those
        cannot be kept in registers."""
        shared = self.tapes
        self.tapes = {past: self.tile.array(past.axes, self.interval) for past in shared}
        yield
        self.tapes = shared

    def affordable(self, values: list[Value], copies: int) -> Iterator[Value]:
        """Those of the values for which the registers can hold so many copies."""
        left = LOAD_REGISTERS * (2 if self.unrolls else 1)
        for value in values:
            if (cost := self.registers(value.axes) * copies) <= left:
                left -= cost
                yield value

    def readable(self, step: Reg, taped: Reg) -> dict[Value, Place]:
        early = {value: place.nth(taped) for value, place in self.early.items()}
        return {**super().readable(step, taped + self.skipped), **early}
