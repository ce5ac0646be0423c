"""Spreads a long axis of a matrix state over groups of a warp's lanes.

A thread has too few registers for a long column. So a task takes fewer columns than a warp has
lanes, and each group of that many lanes takes its own run of the rows. A value that lacks the
spread axis is the same in every group.
"""

from dataclasses import replace

from stqla.codegen.kernel import Reg
from stqla.codegen.tiles import Local, Point, Tile
from stqla.schedule.plan import Sweep
from stqla.step.value import Axis, Shape, Value, count
from stqla.step.walks import walked
from stqla.targets.cuda.frame import WARP, WarpKernel

# Where there is a choice, a thread holds at most this many entries of one matrix state, and of all
# the matrices that last from step to step. The rest of its registers are for a step's work.
HELD, ALL_HELD = 32, 64
MAX_GROUPS = 8  # With more, a group would use too little of each sector that it loads.


def columns(sweep: Sweep) -> list[Shape]:
    """For each matrix state, the axes of the column that one thread holds. The list is empty if a
    task is wider than one vector or moves a delay line, since `MatrixSweep` handles neither."""
    lane = sweep.lane
    if not lane or sweep.lines or sweep.blocks.get(lane, lane.size) > WARP:
        return []
    pasts = [past for past in (*sweep.states, *sweep.replays) if lane in past.axes]
    held = (tuple(a for a in past.axes if a != lane and a not in sweep.blocks) for past in pasts)
    return [axes for axes in held if count(axes) > 1]


def spread(sweep: Sweep) -> Sweep:
    """The sweep with narrower tasks, if its columns are long and can be cut evenly."""
    held, whole = columns(sweep), {axis for value in sweep.values for axis in walked(value)}
    free = [axis for axes in held for axis in axes if axis not in whole]
    if not free or not sweep.lane or sweep.lane not in sweep.blocks:
        return sweep
    axis, groups = max(free, key=lambda axis: axis.size), 1
    longest = max(count(axes) for axes in held if axis in axes)
    lasting = [*sweep.states, *(value for value, _ in sweep.totals)]
    lasting += (value for value, ref in sweep.loads.items() if ref.is_fixed)
    matrices = [value.axes for value in lasting if {axis, sweep.lane} <= set(value.axes)]
    entries = sum(count(a for a in axes if a not in sweep.blocks) for axes in matrices)
    wanted = min(max(longest / HELD, entries / ALL_HELD), MAX_GROUPS)
    while groups < wanted and axis.size % (2 * groups) == 0:
        groups *= 2
    if groups == 1:
        return sweep
    return replace(sweep, blocks=sweep.blocks | {sweep.lane: WARP // groups}, spread=axis)


class GroupTile(Tile):
    """Along the spread axis, a point counts within the thread's own run."""

    k: WarpKernel

    def __init__(self, k: WarpKernel, sweep: Sweep, task: Reg) -> None:
        super().__init__(k, sweep, task)
        self.spread = sweep.spread

    def extent(self, axis: Axis) -> int:
        return axis.size // self.k.groups if axis == self.spread else super().extent(axis)

    def coordinate(self, axis: Axis, at: Point) -> Reg:
        if axis == self.spread:
            return self.k.thread() // self.k.lanes * self.extent(axis) + at[axis]
        return super().coordinate(axis, at)

    def complete(self, value: Value, op: str, total: Local) -> None:
        if self.spread in value.over:
            for at in self.every(value.axes):
                total.store(at, self.k.across_groups(op, total.load(at)))
