"""Takes a step program through time.

Its learnware is computed for all steps at once, and each feedback loop becomes a `Loop`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stqla.graphs import components
from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.targets.onnx.graph import Wire
from stqla.targets.onnx.operations import ProgramSpeller
from stqla.targets.onnx.speller import sizes_of

# A value is too wide to be kept for every step if it has more than this many times the entries of
# the widest input, output or product, as a matrix state does.
WIDE = 2
# A loop's delay lines share one size of block if they are within this factor of the longest. Any
# shorter ones get a loop of smaller blocks inside that one.
LINE_RATIO = 16


def stages(program: Program, values: Sequence[Value]) -> list[tuple[list[Value], bool]]:
    """The values in groups, each after those that it reads, and whether each needs a loop.

    A wide value joins its readers, so a loop takes in the writes and the reads of a matrix state.
    """
    products = (value for value in program.values if value.op == "matmul")
    widest = max(count(v.axes) for v in (*program.inputs, *program.outputs.values(), *products))
    order = {value: place for place, value in enumerate(values)}
    reads = {value: [s for s in program.sources(value) if s in order] for value in values}
    readers = defaultdict(list)
    for value in values:
        for source in reads[value]:
            if source.varies and count(source.axes) > WIDE * widest:
                readers[source].append(value)

    parts = components(values, reads.__getitem__)
    cycles = {part[0] for part in parts if len(part) > 1 or part[0] in reads[part[0]]}
    rank = {value: place for place, part in enumerate(parts) for value in part}
    found = []
    for group in components(values, lambda value: reads[value] + readers[value]):
        looped = not cycles.isdisjoint(group)
        found.append((sorted(group, key=(order if looped else rank).__getitem__), looped))
    return found


class Wires(dict[Value, Wire]):
    """The wires of a loop's body. For a sequence from outside, `take` picks the body's steps."""

    def __init__(self, outer: dict[Value, Wire], take: Callable[[Wire], Wire]) -> None:
        self.outer, self.take = outer, take

    def __missing__(self, value: Value) -> Wire:
        wire = self.outer[value]
        return self.take(wire) if wire.lead == 2 else wire


@dataclass
class StepRange:
    """Some consecutive steps: a whole call, or a block of one.

    `held` has each state as (length, batch, *axes), oldest step first, and is brought up to date.
    Past its length, a row's states stand still, and its other values are of no use.
    """

    m: ProgramSpeller
    time: Wire
    batch: Wire
    lengths: Wire | None
    known: dict[Value, Wire]
    held: dict[Value, Wire]

    def run(self, values: Sequence[Value]) -> None:
        for group, looped in stages(self.m.program, [v for v in values if v not in self.known]):
            if not looped:
                self._all_at_once(group)
            elif any(value.is_line for value in group):
                self._loop_over_blocks(group)
            else:
                self._loop_over_steps(group)

    def _all_at_once(self, group: list[Value]) -> None:
        for value in group:
            if value.op == "past":
                self.known[value] = self.shift(value)
            else:
                self.known[value] = self.m.compute(value, self.known, (self.time, self.batch))

    def run_one_step(self) -> None:
        """Computes all the values for a call that always has one step, and so needs no loop."""
        m = self.m
        values = [value for value in m.program.values if value not in self.known]
        now = Wires(self.known, lambda wire: m.op("Gather", wire, 0, lead=1))
        self._step(values, now, {past: now.take(wire) for past, wire in self.held.items()})
        for value in values:
            varies = now[value].lead
            self.known[value] = m.op("Unsqueeze", now[value], [0], lead=2) if varies else now[value]
        for past in self.held:
            self.shift(past)

    def sequence(self, value: Value) -> Wire:
        """The value as numbers, for every step and row."""
        wire = self.m.cast(self.known[value], self.m.real)
        return self.m.widened(wire, sizes_of(value.axes), (self.time, self.batch))

    def shift(self, past: Value) -> Wire:
        """Passes all the steps through a state, and returns what comes out."""
        m, length = self.m, past.label.length
        whole = m.op("Concat", self.held[past], self.sequence(m.program.states[past]), axis=0)
        if self.lengths is None:
            self.held[past] = m.op("Slice", whole, self.time, self.time + length, [0])
        else:
            steps = self.lengths + m.op("Unsqueeze", m.op("Range", 0, length, 1), [1], lead=2)
            steps = m.op("Expand", m.aligned(steps, (), past.axes), sizes_of(past.axes) or [1])
            self.held[past] = m.op("GatherElements", whole, steps, axis=0)
        return m.op("Slice", whole, [0], self.time, [0])

    def _step(self, values: Sequence[Value], now: Wires, pasts: dict[Value, Wire]) -> None:
        now.update(pasts)
        for value in values:
            if value not in pasts:
                now[value] = self.m.compute(value, now, [self.batch])

    def _loop_over_steps(self, group: list[Value]) -> None:
        m, pasts = self.m, [value for value in group if value.op == "past"]

        def iteration(t: Wire, carried: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            now, nexts = Wires(self.known, lambda wire: m.op("Gather", wire, t, lead=1)), []
            self._step(group, now, dict(zip(pasts, carried, strict=True)))
            for past in pasts:
                new = m.cast(now[m.program.states[past]], m.real)
                new = m.widened(new, sizes_of(past.axes), [self.batch])
                if self.lengths is not None:
                    new = m.where(m.aligned(m.lt(t, self.lengths), (), past.axes), new, now[past])
                nexts.append(new)
            return nexts, [now[value] for value in group]

        starts = [m.op("Gather", self.held[past], 0, lead=1) for past in pasts]
        finals, stacked = m.loop(self.time, starts, iteration)
        for past, wire in zip(pasts, finals, strict=True):
            self.held[past] = m.op("Unsqueeze", wire, [0], lead=2)
        for value, wire in zip(group, stacked, strict=True):
            self.known[value] = self._with_known_shape(wire, self.time, value)

    def _loop_over_blocks(self, group: list[Value]) -> None:
        """Shifting a delay line at each step would cost as much as its length. So this takes blocks
        of steps, each so short that what comes out of the longest lines is known at its start."""
        m, pasts = self.m, [value for value in group if value.op == "past"]
        longest = max(past.label.length for past in pasts)
        lines = [
            past for past in pasts if past.is_line and past.label.length * LINE_RATIO > longest
        ]
        size = min(line.label.length for line in lines)

        def iteration(block: Wire, carried: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            start = block * m.constant([size])
            time = m.min(self.time - start, size)
            lengths = m.clamp(self.lengths - start, 0, time) if self.lengths else None
            known = Wires(self.known, lambda wire: m.op("Slice", wire, start, start + time, [0]))
            held = dict(zip(pasts, carried, strict=True))
            known.update({line: m.op("Slice", held[line], [0], time, [0]) for line in lines})
            steps = StepRange(m, time, self.batch, lengths, known, held)
            steps.run(group)
            for line in lines:
                steps.shift(line)
            # Every iteration must collect the same shape, so the last one repeats its last step.
            padded = m.min(m.op("Range", 0, size, 1), time - 1)
            return [*held.values()], [m.op("Gather", steps.sequence(v), padded) for v in group]

        blocks = (self.time + (size - 1)) / size
        finals, stacked = m.loop(blocks, [self.held[past] for past in pasts], iteration)
        self.held.update(zip(pasts, finals, strict=True))
        for value, wire in zip(group, stacked, strict=True):
            whole = self._with_known_shape(wire, blocks * size, value)
            self.known[value] = m.op("Slice", whole, [0], self.time, [0])

    def _with_known_shape(self, collected: Wire, time: Wire, value: Value) -> Wire:
        """States the shape of what a loop collects, which is lost if it runs no iteration."""
        shape = self.m.shape(time, self.batch, *sizes_of(value.axes))
        # Without this attribute, a 0 in the shape means "as in the input".
        literal = {"allowzero": 1} if self.m.opset >= 14 else {}
        return self.m.op("Reshape", collected, shape, **literal)
