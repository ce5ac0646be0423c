"""Lists the work of each stage, and groups it into nests of loops."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from stqla.codegen.grouping import NestItem, group_into_nests
from stqla.codegen.tiles import NEST_OPERATIONS
from stqla.step.program import Program
from stqla.step.value import Shape, Value, count
from stqla.step.walks import covered
from stqla.targets.c.passes import root, vectors_in
from stqla.targets.c.stages import last_stage

RECOMPUTED_ENTRIES = 1024  # Multiplying so many again costs less than keeping the result.


@dataclass(frozen=True, eq=False)
class Assignment:
    """Stores a value in an output, a state or a join. With none of these to go to, the value is a
    state, and is recorded at each step of the window for the stages that follow."""

    value: Value
    output: str = ""
    into: Value | None = None  # the state or the join
    part: int = 0  # of the join


@dataclass(frozen=True, eq=False)
class JointProduct:
    """Products that are done as one, since they have one operand and matrices of one shape."""

    values: list[Value]


Task = Value | Assignment | JointProduct


def nest_axes(task: Task) -> Shape | None:
    """The axes that its nest loops over, or None if it is not written in a nest."""
    if isinstance(task, Assignment):
        axes = task.value.axes
    elif isinstance(task, JointProduct) or task.along or task.op == "input":
        return None
    else:
        axes = covered(task)
    return tuple(axis for axis in axes if axis.size > 1)


class TaskList:
    """The tasks of a program, `by_stage`. Each nest that reads one of the `recomputed` values
    computes it for itself, so those have no task."""

    def __init__(self, program: Program, stages: dict[Value, int]) -> None:
        self.program, self.stages = program, stages
        self.given = [value for value in program.inputs if value.label.role == "named"]
        self.recomputed = _worth_recomputing(program, stages)
        self.by_stage: list[list[Task]] = [[] for _ in range(last_stage(stages) + 1)]
        self.readers: dict[Value, dict[Task, int]] = defaultdict(dict)  # each with its stage
        for task, stage in self._tasks():
            self.by_stage[stage].append(task)
            for operand in self.operands(task):
                self.readers[root(operand)][task] = stage
        for past in program.states:
            if self.last_read([past]) > stages[past]:
                self.by_stage[stages[past]].append(Assignment(past))

    def _tasks(self) -> Iterator[tuple[Task, int]]:
        program, stages = self.program, self.stages
        products: dict[Hashable, list[Value]] = defaultdict(list)
        for value in program.values:
            if value not in stages or value in self.recomputed or value.op == "past":
                continue
            if value.op == "matmul":
                alike = stages[value], value.args[0].axes, value.args[1]
                products[value if vectors_in(value) > 1 else alike].append(value)
            elif value.op == "join":
                for i, part in enumerate(value.args):
                    yield Assignment(part, into=value, part=i), stages[value]
            else:
                yield value, stages[value]
        for values in products.values():
            yield JointProduct(values), stages[values[0]]
        for past, new in program.states.items():
            yield Assignment(new, into=past), stages[past]
        for name, value in program.outputs.items():
            yield Assignment(value, output=name), last_stage(stages)

    def operands(self, task: Task) -> list[Value]:
        if isinstance(task, JointProduct):
            return [task.values[0].args[1]]
        if isinstance(task, Assignment):
            return [task.value]
        return [v for arg in task.args for v in (arg.args if arg in self.recomputed else [arg])]

    def last_read(self, values: Iterable[Value]) -> int:
        """The last stage that reads any of them."""
        return max((stage for v in values for stage in self.readers[v].values()), default=0)

    def grouped(self, stage: int) -> list[list[Task]]:
        """A stage's nests, and its other tasks one by one, in an order that can run."""
        tasks = self.by_stage[stage]
        makers: dict[Value, list[Task]] = defaultdict(list)
        readers: dict[Value, list[tuple[Task, Value]]] = defaultdict(list)
        for task in tasks:
            for value in _made_by(task):
                makers[value].append(task)
            for operand in self.operands(task):
                readers[root(operand)].append((task, operand))

        def item(task: Task) -> NestItem[Task]:
            # Each task that comes first, and whether one turn of a loop is at one entry for both.
            earlier = [
                (maker, maker == operand and not operand.over)
                for operand in self.operands(task)
                for maker in makers[root(operand)]
            ]
            for old in self._overwritten(task):
                earlier += [(r, read == old and old.op == "past") for r, read in readers[old]]
            awaits = [other for other, is_in_step in earlier if not is_in_step]
            axes = nest_axes(task)
            loops = None if axes is None else frozenset(axes)
            return NestItem([other for other, _ in earlier], awaits, loops, count(axes or ()))

        return group_into_nests({task: item(task) for task in tasks}, NEST_OPERATIONS)

    def _overwritten(self, task: Task) -> list[Value]:
        """What has to be read before the task runs. An output may share any input's buffer."""
        if not isinstance(task, Assignment):
            return []
        if task.output:
            return self.given
        return [task.into] if task.into and task.into.op == "past" else []


def _made_by(task: Task) -> list[Value]:
    if isinstance(task, Assignment):
        return [task.into] if task.into and task.into.op == "join" else []
    return task.values if isinstance(task, JointProduct) else [task]


def _worth_recomputing(program: Program, stages: dict[Value, int]) -> set[Value]:
    """Large products of what is in memory anyway, such as a gate times a matrix state."""
    readers = program.readers
    return {
        value
        for value in program.values
        if value.op == "mul" and count(value.axes) >= RECOMPUTED_ENTRIES
        if all(a.op in ("past", "param") or count(a.axes) < RECOMPUTED_ENTRIES for a in value.args)
        if readers[value] and value not in program.outputs.values()
        if all(r.op in ("add", "dot", "sum") and stages[r] == stages[value] for r in readers[value])
    }
