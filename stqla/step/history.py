"""Lays out the states that hold a name's earlier values, for its delays and windows."""

from collections.abc import Iterable
from math import prod
from operator import attrgetter

from stqla.step.value import Axis, Label, Part, Value, m, stretch

# Up to this many steps between two delays of a name are a state each, held in registers. More than
# that are one delay line, held in memory.
CHAIN = 4
# A window of up to this many earlier steps has a state for each. A longer one has a block: a single
# state with an axis for them, which shifts at each step.
TAPS = 64


class History:
    """The states of a real name, or of one part of a complex name. Each feeds the next older one.

    `like` is a past with the name's label and axes. `reads` are the lags of its delays and windows.
    """

    def __init__(self, like: Value, reads: Iterable[range], chain: int) -> None:
        self._like = like
        self._steps: dict[int, Value] = {}  # by their lags
        self._blocks: dict[range, Value] = {}
        reached = 0
        for lags in _layout(reads):
            # The gap up to here is filled with a state for each step, or with one delay line.
            last = lags.start if len(lags) == 1 else lags.start - 1
            length = 1 if last - reached <= chain else last - reached
            for lag in range(reached + length, last + 1):
                self._steps[lag] = self._past(like.label._replace(lag=lag, length=length))
            if len(lags) > 1:
                self._blocks[lags] = self._block(lags)
            reached = lags[-1]

    def _past(self, label: Label, *steps: Axis) -> Value:
        return Value("past", (), steps + self._like.axes, self._like.dtype, label=label)

    def _block(self, lags: range) -> Value:
        shape, offset, strides = self._like.part
        part = Part(shape, offset, (prod(shape), *strides))
        label = self._like.label._replace(lag=lags[-1], part=part)
        return self._past(label, *stretch(len(lags), self._like.axes))

    def _within_block(self, lags: range) -> Value | None:
        for held, block in self._blocks.items():
            if lags[0] in held and lags[-1] in held:
                axes = stretch(len(lags), self._like.axes)
                return m.slice(block, block.axes[0], held[-1] - lags[-1], axes)
        return None

    def at(self, lag: int) -> Value:
        return self._within_block(range(lag, lag + 1)) or self._steps[lag]

    def window(self, newest: Value, lag: int, axis: Axis) -> Value:
        """The values along `axis`, up to `newest`, which is that many steps old."""
        lags = range(max(lag, 1), lag + axis.size)
        block = self._within_block(lags) if lags else None
        parts = [block] if block else [self.at(each) for each in reversed(lags)]
        parts += [] if lag else [m.spread(newest, self._like.axes)]
        return m.join(parts, (axis, *self._like.axes), axis)

    def states(self, now: Value) -> dict[Value, Value]:
        """Each state and its next value, oldest first."""
        states = {}
        blocks = {block: lags for lags, block in self._blocks.items()}
        for past in sorted([*self._steps.values(), *blocks], key=attrgetter("label.lag")):
            if lags := blocks.get(past):
                axis, kept = past.axes[0], stretch(len(lags) - 1, self._like.axes)
                states[past] = m.join([m.slice(past, axis, 1, kept), now], past.axes, axis)
            else:
                states[past] = now
            now = self.at(past.label.lag)
        return dict(reversed(states.items()))


def _layout(reads: Iterable[range]) -> list[range]:
    """The blocks, and the single lags that lie in none, newest first."""
    wanted = []
    for lags in reads:
        lags = range(max(lags.start, 1), max(lags.stop, 2))
        wanted += [lags] if len(lags) > TAPS else [range(lag, lag + 1) for lag in lags]
    found: list[range] = []
    for lags in sorted(wanted, key=attrgetter("start")):
        if found and lags.start < found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, lags.stop))
        else:
            found.append(lags)
    return found
