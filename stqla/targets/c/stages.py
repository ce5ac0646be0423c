"""Cuts a step program at the products that are better done for a window of steps at once.

Those products make the stages with odd numbers. Each stage with an even number is a loop through
the window, and does all the work between them. Only learnware can be done for many steps at once,
so the products are chosen among those that the analysis finds on no feedback loop.
"""

from collections import defaultdict
from itertools import groupby

from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.step.walks import FEW_LANES
from stqla.targets.c.passes import loop_numbers, root, vectors_in

# So few stay in the nearest cache. The steps are then bound by latency, and have time to spare for
# every product, so there is only stage 0.
FEW_WEIGHTS = 6144


def assign_stages(program: Program) -> dict[Value, int]:
    """The stage of each state, and of each value that is computed."""
    loop_of = loop_numbers(program)
    batched = {value for value in _worth_batching(program) if value not in loop_of}
    # A part is a feedback loop or a single value, and comes after the parts that it reads.
    in_order = filter(is_staged, program.separation.levels)
    parts = [[*part] for _, part in groupby(in_order, lambda value: loop_of.get(value, value))]
    stages: dict[Value, int] = {}

    def sources(part: list[Value]) -> set[Value]:
        read = (root(source) for value in part for source in program.sources(value))
        return set(filter(is_staged, read)).difference(part)

    def earliest(part: list[Value]) -> int:
        ready = max((stages[source] for source in sources(part)), default=0)
        return loop_from(ready) + (part[0] in batched)

    for part in parts:
        stages |= dict.fromkeys(part, earliest(part))

    # Other work waits for the last loop that is in time for its readers, since a window of such
    # values as outer products would be costly to keep.
    last, needed_in = last_stage(stages), defaultdict[Value, list[int]](list)
    for part in reversed(parts):
        if part[0] not in batched:
            needed = min((stage for value in part for stage in needed_in[value]), default=last)
            stages |= dict.fromkeys(part, needed if is_loop(needed) else needed - 1)
        for source in sources(part):
            needed_in[source].append(stages[part[0]])
    # But it follows an operand at once if it is no larger, as the read of a matrix state is.
    for part in parts:
        if len(part) == 1 and any(count(s.axes) >= count(part[0].axes) for s in sources(part)):
            stages[part[0]] = earliest(part)
    return stages


def is_loop(stage: int) -> bool:
    return stage % 2 == 0


def loop_from(stage: int) -> int:
    """The stage itself if it is a loop, or else the next."""
    return stage + stage % 2


def last_stage(stages: dict[Value, int]) -> int:
    """The loop that writes the outputs."""
    return loop_from(max(stages.values(), default=0))


def is_staged(value: Value) -> bool:
    """Whether it is neither an alias, nor in memory before the call begins."""
    is_given = value.op == "input" and value.label.role == "named"
    return not is_given and value.op not in ("param", "number") and root(value) is value


def _worth_batching(program: Program) -> list[Value]:
    products = [value for value in program.values if value.op == "matmul"]
    if sum(count(matrix.axes) for matrix in {p.args[0] for p in products}) <= FEW_WEIGHTS:
        return []
    single = (p for p in products if vectors_in(p) == 1)
    return [p for p in single if p.args[1].varies and count(p.args[1].axes) >= FEW_LANES]
