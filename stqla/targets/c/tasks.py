"""Groups the work of one stage into nests of loops."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stqla.codegen.tiles import NEST_OPERATIONS
from stqla.fusion import Bits, fuse
from stqla.step.value import Axis, Shape, Value, count
from stqla.step.walks import covered
from stqla.targets.c.memory import CPlace
from stqla.targets.c.passes import root


@dataclass(frozen=True, eq=False)
class Assignment:
    """Stores a value in a state, an output, or its part of a join."""

    value: Value
    place: Callable[[Shape], CPlace]  # given the order of axes that would suit the loop
    fills: Value | None = None  # the join
    replaces: tuple[Value, ...] = ()  # what may live there, and has to be read first


Products = tuple[Value, ...]  # with one operand, and matrices of one shape
Task = Value | Assignment | Products


class _TaskTraits(NamedTuple):
    axes: frozenset[Axis] | None  # None for a task that has loops of its own
    tasks: int  # as bits
    awaits: int  # the tasks whose nests must have ended
    size: int = 1


def is_nested(task: Task) -> bool:
    if isinstance(task, Value):
        return not task.along and task.op != "input"
    return isinstance(task, Assignment)


def spanned(task: Task) -> Shape:
    assert not isinstance(task, tuple)
    axes = covered(task) if isinstance(task, Value) else task.value.axes
    return tuple(axis for axis in axes if axis.size > 1)


def group(tasks: Sequence[Task], operands: Callable[[Task], Sequence[Value]]) -> list[list[Task]]:
    """Nests, and single tasks of other kinds, in an order that can run."""
    makers: dict[Value | None, list[Task]] = defaultdict(list)
    readers: dict[Value, list[tuple[Task, Value]]] = defaultdict(list)
    for task in tasks:
        made = [task.fills] if isinstance(task, Assignment) else task
        for value in [made] if isinstance(made, Value) else made:
            makers[value].append(task)
        for operand in operands(task):
            readers[root(operand)].append((task, operand))

    bits, needs, traits = Bits[Task](), {}, {}
    for task in tasks:
        # Each task that comes first, and whether both take the same entry at the same time.
        earlier = [
            (maker, maker == operand and not operand.over)
            for operand in operands(task)
            for maker in makers[root(operand)]
        ]
        for old in task.replaces if isinstance(task, Assignment) else ():
            earlier += [(r, read == old and old.op == "past") for r, read in readers[old]]
        needs[task] = [other for other, _ in earlier]
        awaits = bits.of(other for other, in_step in earlier if not in_step)
        axes = frozenset(spanned(task)) if is_nested(task) else None
        traits[task] = _TaskTraits(axes, bits.of([task]), awaits)

    # The widest work is fused first, since it would cost the most to keep between nests.
    pairs = [(need, task) for task in tasks for need in needs[task]]
    pairs.sort(key=lambda pair: -count(traits[pair[0]].axes or ()))
    return [nest for nest, _ in fuse(needs, pairs, traits, _join, lambda each: each.axes)]


def _join(a: _TaskTraits, b: _TaskTraits) -> _TaskTraits | None:
    if a.axes is None or a.axes != b.axes or a.size + b.size > NEST_OPERATIONS:
        return None
    if a.tasks & b.awaits or b.tasks & a.awaits:
        return None
    return _TaskTraits(a.axes, a.tasks | b.tasks, a.awaits | b.awaits, a.size + b.size)
