"""Cuts a sweep's steps into segments that can run side by side.

A segment needs the states that it starts from, and there are two ways to get them early.

A delay that no loop feeds forgets everything after a few steps. So each segment takes those few
steps before its own, and stores nothing meanwhile.

Over a segment, affine states go from s to J s + b. One sweep finds J and b for every segment, and
a second takes one step for each segment to find the starts. A loop whose coefficients read another
loop waits for the next round of these two.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

from stqla.analysis.classify import kind_of
from stqla.graphs import components, postorder
from stqla.primitives import PRIMITIVES
from stqla.schedule.plan import Carried, Sweep
from stqla.schedule.ref import Ref
from stqla.step.value import Shape, Value, m, stand_in
from stqla.step.walks import walked
from stqla.targets.cuda.passes import cone

# With more rounds, or more entries of J in a round, the extra work would outweigh the gain.
MAX_ROUNDS, MAX_ENTRIES = 3, 40
# Where an entry of J is larger, J s + b may cancel to noise that the steps themselves would avoid.
MAX_GAIN = 4096.0


@dataclass(frozen=True)
class Round:
    summary: Sweep  # runs on each segment, and leaves J and b
    begins: dict[Value, float]  # the states of the summary that start from a number
    scan: Sweep  # has a step for each segment, and stores the starts
    # Added up over the scan, these are 0 unless something was too large or not a number.
    alarms: list[Value]
    walk: Sweep  # finds the same starts step by step, after an alarm
    starts: dict[Value, Ref]


@dataclass(frozen=True)
class Split:
    lead: int  # the steps that the delays take before a segment's own
    delays: Sweep
    rounds: list[Round]

    @property
    def starts(self) -> dict[Value, Ref]:
        return {past: ref for each in self.rounds for past, ref in each.starts.items()}


def split(sweep: Sweep, buffer: Callable[[Shape], Ref]) -> Split | None:
    """None if the sweep has a loop that is not affine, or moves a delay line. `buffer` makes a
    place that has a row for each segment."""
    if sweep.lines and not sweep.drains:
        return None
    reads = {past: _states_in(sweep, [state.next]) for past, state in sweep.states.items()}
    lags: dict[Value, int] = {}  # for each state on no loop, the steps that it remembers
    waiting = []  # the loops, and the states that they feed
    for group in components(sweep.states, reads.__getitem__):
        if lags.keys() >= set(reads[group[0]]):
            lags[group[0]] = 1 + max((lags[past] for past in reads[group[0]]), default=0)
        else:
            waiting.append(group)

    # Each round takes all the waiting states that are affine together, given the known ones.
    known = list(lags)
    levels: list[tuple[list[Value], dict[Value, list[Value]]]] = []
    while waiting:
        level: list[Value] = []
        for group in list(waiting):
            ready = {*known, *level, *group}.issuperset(r for past in group for r in reads[past])
            if ready and _is_affine(sweep, level + group):
                level += group
                waiting.remove(group)
        # Each state, and the states whose next values depend on it sooner or later.
        inside = {past: [r for r in level if past in reads[r]] for past in level}
        columns = {past: postorder([past], inside.__getitem__) for past in level}
        if not 0 < sum(map(len, columns.values())) <= MAX_ENTRIES or len(levels) == MAX_ROUNDS:
            return None
        levels.append((known, columns))
        known = known + level
    rounds = [_round(sweep, known, columns, buffer) for known, columns in levels]
    return Split(max(lags.values(), default=0), _only(sweep, _carry(sweep, lags)), rounds)


def _round(
    sweep: Sweep,
    known: list[Value],
    columns: dict[Value, list[Value]],
    buffer: Callable[[Shape], Ref],
) -> Round:
    states = _carry(sweep, known)
    begins: dict[Value, float] = {}
    loads: dict[Value, Ref] = {}

    def summarise(past: Value, new: Value, begin: float) -> Value:
        """Adds a state to the summary. Returns its last value, as the scan reads it."""
        result = stand_in("input", "summary", past)
        loads[result], begins[past] = buffer(past.axes), begin
        states[past] = Carried(m.spread(new, past.axes), None, final=loads[result])
        return result

    # b is where the states get to from zero. A column of J is their derivative along one start.
    terms = {past: [summarise(past, sweep.states[past].next, 0)] for past in columns}
    gains: dict[Value, list[Value]] = {past: [] for past in columns}
    for start, moved in columns.items():
        column = {past: stand_in("past", "slope", past, start) for past in moved}
        slopes = _tangents(sweep, column)
        for past, entry in column.items():
            new = slopes.get(sweep.states[past].next) or m.number(0, past.dtype)
            gain = summarise(entry, new, float(past == start))
            terms[past].append(gain * start)
            gains[past].append(m.gt(m.abs(gain), MAX_GAIN))

    ends = {past: m.spread(reduce(m.add, terms[past]), past.axes) for past in columns}
    # `end - end` is a NaN unless the end is finite.
    alarms = [reduce(m.add, gains[past], end - end) for past, end in ends.items()]
    carried = {past: Carried(end, None, sweep.states[past].initial) for past, end in ends.items()}
    starts = {past: buffer(past.axes) for past in columns}
    scan = _only(replace(sweep, loads=loads), carried)
    scan = replace(scan, stores=list(starts.items()))
    walk = _only(sweep, _carry(sweep, [*known, *columns]))
    return Round(_only(sweep, states), begins, scan, alarms, walk, starts)


def _is_affine(sweep: Sweep, states: list[Value]) -> bool:
    """Whether each coordinate of their next values is affine in that coordinate of them, with the
    other states taken as inputs."""
    moving = dict.fromkeys(states)
    for value in cone(sweep, [sweep.states[past].next for past in states]):
        if value not in sweep.loads and any(arg in moving for arg in value.args):
            moving[value] = None
    return kind_of(moving, lambda value: value.args) == "affine" and not any(map(walked, moving))


def _tangents(sweep: Sweep, seeds: dict[Value, Value]) -> dict[Value, Value]:
    """How the affine states' next values move when they move by their seeds.

    A coordinatewise function has a diagonal Jacobian, so its rule for gradients serves here too.
    """
    found = dict(seeds)
    for value in cone(sweep, [sweep.states[past].next for past in seeds]):
        moving = [(i, found[arg]) for i, arg in enumerate(value.args) if arg in found]
        if moving and value not in sweep.loads:
            rule = PRIMITIVES[value.op].grads if value.op in PRIMITIVES else None
            parts = [rule(m, g, value, *value.args)[i] if rule else g for i, g in moving]
            found[value] = reduce(m.add, parts)
    return found


def _states_in(sweep: Sweep, roots: Iterable[Value]) -> list[Value]:
    return [value for value in cone(sweep, roots) if value in sweep.states]


def _carry(sweep: Sweep, pasts: Iterable[Value]) -> dict[Value, Carried]:
    return {past: replace(sweep.states[past], checkpoint=None, final=None) for past in pasts}


def _only(sweep: Sweep, states: dict[Value, Carried]) -> Sweep:
    """A sweep with the same tasks, which carries these states and does nothing else."""

    def sources(value: Value) -> tuple[Value, ...]:
        if value in sweep.replays:
            return (sweep.replays[value].next,)
        return () if value in sweep.loads else value.args

    needed = dict.fromkeys(postorder([state.next for state in states.values()], sources))
    values = [value for value in needed if value not in sweep.loads and value.op != "past"]
    loads = {value: ref for value, ref in sweep.loads.items() if value in needed}
    replays = {past: state for past, state in sweep.replays.items() if past in needed}
    only = Sweep(values, loads, [], sweep.lane, states, replays)
    return replace(only, blocks=sweep.blocks, spread=sweep.spread)
