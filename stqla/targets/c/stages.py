"""Cuts a step program at the products that are better done for a window of steps at once.

Stages with even numbers are loops through the window, and those between them are such products.
Where the weights stay in the nearest cache anyway, there is only stage 0: its steps are bound by
latency, and so do the other products for nothing.
"""

from collections import defaultdict

from stqla.graphs import components
from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.step.walks import FEW_LANES
from stqla.targets.c.passes import groups_of, root

FEW_WEIGHTS = 6144  # 24 KB of float32


def assign_stages(program: Program) -> dict[Value, int]:
    """The stage of each state, and of each value that is computed. Outputs belong to the last."""

    def sources(value: Value) -> list[Value]:
        return [each for each in map(root, program.sources(value)) if is_staged(each)]

    parts = components(filter(is_staged, program.values), sources)
    matrices = {value.args[0] for value in program.values if value.op == "matmul"}
    is_large = sum(count(matrix.axes) for matrix in matrices) > FEW_WEIGHTS
    batched = {part[0] for part in parts if is_large and len(part) == 1 and _gains(part[0])}
    stages: dict[Value, int] = {}

    def earliest(part: list[Value]) -> int:
        outside = {source for value in part for source in sources(value)}.difference(part)
        stage = max((stages[source] for source in outside), default=0)
        return stage + stage % 2 + (part[0] in batched)

    for part in parts:
        stages |= dict.fromkeys(part, earliest(part))

    # Work waits until it is needed, since an outer product would be costly to keep.
    last, needed = last_stage(stages), defaultdict[Value, list[int]](list)
    for part in reversed(parts):
        if part[0] not in batched:
            stage = min((reader for value in part for reader in needed[value]), default=last)
            stages |= dict.fromkeys(part, stage - stage % 2)
        for value in part:
            for source in sources(value):
                needed[source].append(stages[value])
    # But it follows an operand at once if it is no larger, as the read of a matrix state is.
    for value, *others in parts:
        if not others and any(count(s.axes) >= count(value.axes) for s in sources(value)):
            stages[value] = earliest([value])
    return stages


def last_stage(stages: dict[Value, int]) -> int:
    last = max(stages.values(), default=0)
    return last + last % 2


def is_staged(value: Value) -> bool:
    """Whether it is neither an alias, nor in memory before the call begins."""
    is_given = value.op == "input" and value.label.role == "named"
    return not is_given and value.op not in ("param", "number") and root(value) is value


def _gains(value: Value) -> bool:
    if value.op != "matmul" or groups_of(value) > 1:
        return False
    return value.args[1].varies and count(value.args[1].axes) >= FEW_LANES
