"""Shares a sweep's coordinates among tasks that need not talk to each other."""

from collections.abc import Iterable
from dataclasses import replace

from stqla.schedule.memory import CACHE_LINE, Memory
from stqla.schedule.partition import lane_of
from stqla.schedule.plan import Hardware, Sweep, block_axis
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import Axis, Value, count, stand_in
from stqla.step.walks import covered, walked

HELD_BYTES = 3 << 16  # of a task's states over an interval, which a core's cache should hold
TRANSPOSED_BYTES = 1 << 14  # of a value, from which its transpose is taken in strips


def tile(sweep: Sweep, hardware: Hardware, memory: Memory) -> list[Sweep]:
    """The sweep with its blocks chosen, then any sweeps that finish sums which span its tasks."""
    sweep = replace(sweep, blocks=_blocks(sweep, hardware))
    sweep = hardware.retile(sweep) if hardware.retile else sweep
    blocks, computed = sweep.blocks, set(sweep.values)
    stores, wholes = [], dict[Value, Value]()
    finishing: dict[Axis | None, Sweep] = {}
    for value, ref in sweep.stores:
        spanned = [axis for axis in value.over if blocks.get(axis, axis.size) < axis.size]
        if not (spanned and value in computed):
            stores.append((value, ref))
            continue
        lane = lane_of(value.axes, memory.ranking)
        finish = finishing.setdefault(lane, Sweep([], {}, [], lane))
        if value not in wholes:
            axes = (*(block_axis(axis, blocks[axis]) for axis in spanned), *value.axes)
            parts = replace(stand_in("input", "parts", value), axes=axes)
            place: Ref = memory.buffer(Role.SCRATCH, axes, value.dtype)
            stores.append((value, place))
            op = "sum" if value.op == "dot" else value.op
            wholes[value] = Value(op, (parts,), value.axes, value.dtype)
            finish.values.append(wholes[value])
            finish.loads[parts] = place
        finish.stores.append((wholes[value], ref))
    finished = [tile(each, hardware, memory)[0] for each in finishing.values()]
    return [replace(sweep, stores=stores), *finished]


def _blocks(sweep: Sweep, hardware: Hardware) -> dict[Axis, int]:
    """The axes that are divided among tasks, and how much of each a task takes."""
    lane = sweep.lane
    if lane is None:
        return {}
    used = {arg for value in sweep.values for arg in value.args}
    used.update(state.next for state in sweep.states.values())
    used.update(value for value, _ in sweep.totals)
    carried = [*sweep.states, *sweep.lines]
    recurs = bool(carried or sweep.replays)
    transposed = set() if recurs or hardware.gathers else _transposed_axes(sweep)
    whole = {axis for value in sweep.values for axis in walked(value)} | transposed

    def divides(axis: Axis) -> bool:
        # A sum that spans tasks costs another pass, which only a recurrence's length repays.
        sums = [value for value in sweep.values if axis in value.over]
        deferrable = all(recurs and lane in value.over and value not in used for value in sums)
        return deferrable and axis not in whole and all(axis in past.axes for past in carried)

    everything = [*sweep.values, *carried, *sweep.replays, *(v for v, _ in sweep.stores)]
    shapes = list(map(covered, everything))
    wide = [axes for axes in shapes if lane in axes] or [(lane,)]
    shared = [axis for axis in wide[0] if all(axis in axes for axes in wide)]
    blocks = {axis: 1 for axis in shared if axis != lane and divides(axis)}
    if divides(lane):
        nested = any(set(axes) - {lane, *blocks} for axes in wide)
        vectors = -(-lane.size // hardware.lanes)
        most = hardware.matrix_vectors if nested else hardware.vectors
        if transposed:
            most = max(CACHE_LINE // (hardware.lanes * BYTES[hardware.real]), 1)
        # Tasks are narrowed until their states fit in the cache, unless each would then have to
        # finish a sum along the lanes. A matrix state that is not replayed stays wide, since it
        # gains more from having several vectors' sums in flight.
        if not any(lane in value.over for value in sweep.values):
            states = sweep.replays or ({} if nested else sweep.states)
            held = _held_bytes(states, {lane, *blocks}, hardware)
            while most > 1 and min(most, vectors) * held > HELD_BYTES:
                most //= 2
        tasks = -(-vectors // most)
        if not (nested or transposed or hardware.gathers):
            # Tasks of equal size need no masks, which on a CPU is worth up to twice as many tasks.
            even = (n for n in range(tasks, 2 * tasks) if lane.size % (n * hardware.lanes) == 0)
            tasks = next(even, tasks)
        blocks[lane] = -(-vectors // tasks) * hardware.lanes
    return blocks


def _transposed_axes(sweep: Sweep) -> set[Axis]:
    """The innermost axes of large values in which each lane has a cache line to itself. A task
    takes a narrow strip along the whole of them, so that it uses up each line that it fetches."""
    return {
        ref.layout[-1][0]
        for ref in (*sweep.loads.values(), *(ref for _, ref in sweep.stores))
        if ref.stride(sweep.lane) * BYTES[ref.dtype] >= CACHE_LINE
        and count(ref.axes) * BYTES[ref.dtype] >= TRANSPOSED_BYTES
        and ref.layout[-1][0] != sweep.lane
    }


def _held_bytes(states: Iterable[Value], divided: set[Axis], hardware: Hardware) -> int:
    """For each vector of a task, the size of some states at all the steps of an interval."""
    held = sum(count(axis for axis in past.axes if axis not in divided) for past in states)
    return held * hardware.interval * hardware.lanes * BYTES[hardware.real]
