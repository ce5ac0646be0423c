"""Shares a sweep's coordinates among tasks that need not talk to each other."""

from collections import defaultdict
from dataclasses import replace

from stqla.schedule.memory import Memory
from stqla.schedule.partition import lane_of
from stqla.schedule.plan import Role, Sweep, block_axis


def tile(sweep: Sweep, memory: Memory) -> list[Sweep]:
    """The sweep with its blocks chosen, then any sweeps that finish sums which span its tasks."""
    m, blocks = memory.m, _blocks(sweep, memory)
    stores, parts = [], {}
    for value, ref in sweep.stores:
        counts = {
            block_axis(axis, block): -(-m.sizes[axis] // block)
            for axis, block in blocks.items()
            if axis in value.over and value in sweep.values and block < m.sizes[axis]
        }
        if not counts:
            stores.append((value, ref))
            continue
        if value not in parts:
            m.sizes.update(counts)
            part = m.make("input", (), (*counts, *value.axes), ("part", value.id))
            parts[value] = part, memory.buffer(Role.SCRATCH, part.axes)
            stores.append((value, parts[value][1]))

    finishing: dict[str | None, Sweep] = defaultdict(lambda: Sweep([], {}, [], None))
    for value, (part, place) in parts.items():
        whole = m.make(value.op, [part], value.axes)
        finish = finishing[lane_of(value.axes, memory.ranking)]
        finish.values.append(whole)
        finish.loads[part] = place
        finish.stores.extend((whole, ref) for stored, ref in sweep.stores if stored is value)
    finished = [tile(replace(each, lane=lane), memory)[0] for lane, each in finishing.items()]
    return [replace(sweep, blocks=blocks, stores=stores), *finished]


def _blocks(sweep: Sweep, memory: Memory) -> dict[str, int]:
    lane, target, sizes = sweep.lane, memory.target, memory.m.sizes
    if lane is None:
        return {}
    used = {arg for value in sweep.values for arg in value.args}
    used.update(state.next for state in sweep.states.values())
    used.update(value for value, _ in sweep.totals)
    recurs = bool(sweep.states or sweep.replays)

    def divides(axis: str) -> bool:
        # A sum that spans tasks costs another pass, which only a recurrence's length repays.
        sums = [value for value in sweep.values if axis in value.over]
        late = all(recurs and lane in value.over and value not in used for value in sums)
        return late and all(axis in past.axes for past in sweep.states)

    everything = [*sweep.values, *sweep.states, *sweep.replays, *(v for v, _ in sweep.stores)]
    shapes = [value.axes + value.over for value in everything]
    wide = [axes for axes in shapes if lane in axes] or [(lane,)]
    shared = [axis for axis in wide[0] if all(axis in axes for axes in wide)]
    blocks = {axis: 1 for axis in shared if axis != lane and divides(axis)}
    if divides(lane):
        looped = any(set(axes) - {lane, *blocks} for axes in wide)
        vectors = -(-sizes[lane] // target.lanes)
        tasks = -(-vectors // (target.matrix_tiles if looped else target.tiles))
        blocks[lane] = -(-vectors // tasks) * target.lanes
    return blocks
