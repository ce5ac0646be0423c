"""Lists each stage's tasks, and gives a value its place when a task first asks for it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from stqla.step.program import Program
from stqla.step.value import Axis, Shape, Value, count
from stqla.targets.c.memory import CMemory, CPlace, LocalArray
from stqla.targets.c.passes import groups_of, root
from stqla.targets.c.stages import last_stage
from stqla.targets.c.tasks import Assignment, Task
from stqla.targets.c.text import padded, round_up

LARGE = 1024  # A product of this many entries is computed again in each nest, and not kept.


class CPlacement:
    """`inputs` and `outputs` have the place of each by its name, in whatever axes."""

    def __init__(
        self,
        memory: CMemory,
        names: Mapping[Value, str],
        program: Program,
        stages: dict[Value, int],
        inputs: Mapping[str, CPlace],
        outputs: Mapping[str, CPlace],
    ) -> None:
        self.memory, self.names, self.program, self.stages = memory, names, program, stages
        given = tuple(value for value in program.inputs if value.label.role == "named")
        self.places = {value: inputs[value.label.name].viewed(value.axes) for value in given}
        self.repeated = _worth_repeating(program, stages)
        self.stage = 0  # that is being written
        # These lie in the order of their own axes.
        self._flat = {root(v.args[-1]) for v in program.values if v.op in ("view", "matmul")}
        self._windows: dict[Value, CPlace] = {}  # where later stages find a state's steps

        self.tasks = self._tasks()
        for name, value in program.outputs.items():
            place = partial(lambda place, _: place, outputs[name].viewed(value.axes))
            self.tasks[-1].append(Assignment(value, place, replaces=given))
        self._readers: dict[Value, dict[Task, int]] = defaultdict(dict)
        for stage, tasks in enumerate(self.tasks):
            for task in tasks:
                for operand in self.operands(task):
                    self._readers[root(operand)][task] = stage
        for past in program.states:
            if self._last_reader([past]) > stages[past]:
                self.tasks[stages[past]].append(Assignment(past, partial(self._window, past)))

    def _tasks(self) -> list[list[Task]]:
        tasks: list[list[Task]] = [[] for _ in range(last_stage(self.stages) + 1)]
        products: dict[Hashable, list[Value]] = defaultdict(list)
        for value in self.program.values:
            if (stage := self.stages.get(value)) is None or value in self.repeated:
                continue
            if value.op == "matmul":
                alike = stage, value.args[0].axes, value.args[1]
                products[value if groups_of(value) > 1 else alike].append(value)
            elif value.op == "join":
                for i, part in enumerate(value.args):
                    tasks[stage].append(Assignment(part, partial(self._part, value, i), value))
            elif value.op != "past":
                tasks[stage].append(value)
        for values in products.values():
            tasks[self.stages[values[0]]].append(tuple(values))
        for past, new in self.program.states.items():
            update = Assignment(new, partial(self.place, past), replaces=(past,))
            tasks[self.stages[past]].append(update)
        return tasks

    def operands(self, task: Task) -> list[Value]:
        if isinstance(task, tuple):
            return [task[0].args[1]]
        args = [task.value] if isinstance(task, Assignment) else task.args
        return [read for arg in args for read in (arg.args if arg in self.repeated else [arg])]

    def readers(self, value: Value) -> list[Task]:
        return [*self._readers[value]]

    def enter(self, stage: int) -> None:
        self.stage = stage
        self.places |= self._windows

    def is_settled(self, value: Value) -> bool:
        """Whether the order of its axes in memory is no longer free."""
        return value in self.places or value in self._flat or root(value) is not value

    def place(self, value: Value, order: Shape = (), lane: Axis | None = None) -> CPlace:
        """A new place suits loops in this order, which fill it with vectors along `lane`."""
        if value.op == "view":
            return self.place(value.args[0]).viewed(value.axes)
        if value.op == "slice":
            return self.place(value.args[0], order).sliced(value.along[0], *value.spans[0])
        if value not in self.places:
            new = {"param": self.memory.constant, "past": self.memory.state}.get(value.op)
            order = self._order(value, order)
            self.places[value] = new(value, order) if new else self._local(value, order, lane)
        return self.places[value]

    def array(self, name: str, length: str, floats: int, values: Sequence[Value]) -> LocalArray:
        """It holds a whole window if a later stage reads one of the values."""
        last = self._last_reader(values)
        stages = range(self.stage, last + 1) if last > self.stage else None
        return self.memory.local(name, length, floats, stages)

    def _last_reader(self, values: Sequence[Value]) -> int:
        return max((stage for v in values for stage in self._readers[v].values()), default=0)

    def _order(self, value: Value, order: Shape) -> Shape:
        if value in self._flat:
            return value.axes
        return tuple(sorted(value.axes, key=lambda a: order.index(a) if a in order else -1))

    def _local(self, value: Value, order: Shape, lane: Axis | None = None) -> CPlace:
        size = count(order)
        is_padded = lane is not None and lane in order and lane.size == size
        length, floats = (padded(size), round_up(size)) if is_padded else (str(size), size)
        name = f"{self.names[value]} values" if value in self.names else "temporary"
        array = self.array(name, length, floats, [value])
        return CPlace.of(array.row, order, is_padded, step=length)

    def _part(self, join: Value, position: int, _: Shape) -> CPlace:
        return self.place(join).sliced(join.along[0], *join.spans[position])

    def _window(self, past: Value, order: Shape) -> CPlace:
        self._windows[past] = self._local(past, self._order(past, order))
        return self._windows[past]


def _worth_repeating(program: Program, stages: dict[Value, int]) -> set[Value]:
    """Large products of what is in memory anyway, such as a gate times a matrix state."""
    readers: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        for source in program.sources(value):
            readers[source].append(value)
    return {
        value
        for value in program.values
        if value.op == "mul" and count(value.axes) >= LARGE
        if all(arg.op in ("past", "param") or count(arg.axes) < LARGE for arg in value.args)
        if readers[value] and value not in program.outputs.values()
        if all(r.op in ("add", "dot", "sum") and stages[r] == stages[value] for r in readers[value])
    }
