"""Shares a sweep's coordinates among tasks that need not talk to each other."""

from dataclasses import replace

from stqla.schedule.memory import Memory
from stqla.schedule.partition import lane_of
from stqla.schedule.plan import Hardware, Sweep, block_axis
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import Axis, Value, stand_in
from stqla.step.walks import covered, walked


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
    lane = sweep.lane
    if lane is None:
        return {}
    used = {arg for value in sweep.values for arg in value.args}
    used.update(state.next for state in sweep.states.values())
    used.update(value for value, _ in sweep.totals)
    carried = [*sweep.states, *sweep.lines]
    recurs = bool(carried or sweep.replays)
    whole = {axis for value in sweep.values for axis in walked(value)}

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
        tasks = -(-vectors // (hardware.matrix_vectors if nested else hardware.vectors))
        blocks[lane] = -(-vectors // tasks) * hardware.lanes
    return blocks
