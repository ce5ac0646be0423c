"""Scores under a gate on each channel, as matrix products.

Halve the chunk, then each half, and so on. Any two steps are parted at exactly one level, by a
midpoint that lies between them. The decay from the earlier to the later is its decay up to that
midpoint, times the decay from there on. So a level is one product of decayed queries with decayed
keys, no value has two step axes and the key axis, and nothing is divided.
"""

from functools import reduce

from stqla.step.chunk import Steps
from stqla.step.value import Axis, Value, m

LEVEL = "#level"


def halving_scores(steps: Steps, axis: Axis, gate: Value, query: Value, key: Value) -> Value:
    levels = Axis(LEVEL, max((steps.now.size - 1).bit_length(), 1))
    level, now, then = (m.index(each, gate.dtype) for each in (levels, *steps))
    # At level n a part has 2ⁿ steps, so step * 2⁻ⁿ counts parts. A device's `pow` may not be exact.
    scale = reduce(m.add, [m.where(m.eq(level, n), 0.5**n, 0) for n in range(levels.size)])

    def is_whole(value: Value) -> Value:
        return m.eq(m.floor(value), value)

    queries = query * steps.decay(gate, is_whole(now * scale))
    keys = key * steps.decay(gate, is_whole((now + 1) * scale), "decay_back")
    part = m.floor(then * scale)
    sibling = m.where(is_whole(part * 0.5), part + 1, -1)  # Only a first half has a later one.
    products = m.sum(queries * steps.earlier(keys), over=(axis,))
    return m.sum(m.where(m.eq(m.floor(now * scale), sibling), products, 0), over=(levels,))
