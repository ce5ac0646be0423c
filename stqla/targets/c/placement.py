"""Gives each value its place when a task first asks for it.

So a value, a weight or a state has its axes in the order that suits the first loop to use it.
"""

from collections.abc import Mapping, Sequence

from stqla.step.value import Axis, Shape, Value, count
from stqla.targets.c.memory import CMemory, LocalArray
from stqla.targets.c.passes import root
from stqla.targets.c.places import CPlace
from stqla.targets.c.tasks import Assignment, TaskList
from stqla.targets.c.text import padded, round_up

Ports = Mapping[str, CPlace]  # the place of each input or output by its name, in whatever axes


class CPlacement:
    def __init__(
        self,
        memory: CMemory,
        names: Mapping[Value, str],
        tasks: TaskList,
        inputs: Ports,
        outputs: Ports,
    ) -> None:
        self.memory, self.names, self.tasks, self.outputs = memory, names, tasks, outputs
        self.places = {value: inputs[value.label.name].viewed(value.axes) for value in tasks.given}
        self.stage = 0  # that is being written
        whole = (value for value in tasks.program.values if value.op in ("view", "matmul"))
        self._row_major = {root(value.args[-1]) for value in whole}
        self._records: dict[Value, CPlace] = {}  # where later stages find a state's steps

    def enter(self, stage: int) -> None:
        self.stage = stage
        self.places |= self._records

    def is_settled(self, value: Value) -> bool:
        """Whether the order of its axes in memory is no longer free."""
        return value in self.places or value in self._row_major or root(value) is not value

    def place(self, value: Value, loops: Shape = (), lane: Axis | None = None) -> CPlace:
        """A new place suits loops in this order, which fill it with vectors along `lane`."""
        if value.op == "view":
            return self.place(value.args[0]).viewed(value.axes)
        if value.op == "slice":
            return self.place(value.args[0], loops).sliced(value.along[0], *value.spans[0])
        if value not in self.places:
            order = self._order(value, loops)
            if value.op == "param":
                self.places[value] = self.memory.constant(value, order)
            elif value.op == "past":
                self.places[value] = self.memory.state(value, order)
            else:
                self.places[value] = self._local(value, order, lane)
        return self.places[value]

    def destination(self, assignment: Assignment, loops: Shape) -> CPlace:
        value, into = assignment.value, assignment.into
        if assignment.output:
            return self.outputs[assignment.output].viewed(value.axes)
        if into is None:
            self._records[value] = self._local(value, self._order(value, loops))
            return self._records[value]
        if into.op == "join":
            return self.place(into).sliced(into.along[0], *into.spans[assignment.part])
        return self.place(into, loops)

    def array(self, name: str, length: str, floats: int, values: Sequence[Value]) -> LocalArray:
        """Memory for the values. It holds a whole window if a later stage reads one of them."""
        last = self.tasks.last_read(values)
        stages = range(self.stage, last + 1) if last > self.stage else None
        return self.memory.local(name, length, floats, stages)

    def _order(self, value: Value, loops: Shape) -> Shape:
        if value in self._row_major:
            return value.axes
        return tuple(sorted(value.axes, key=lambda a: loops.index(a) if a in loops else -1))

    def _local(self, value: Value, order: Shape, lane: Axis | None = None) -> CPlace:
        size = count(order)
        is_padded = lane is not None and lane in order and lane.size == size
        length, floats = (padded(size), round_up(size)) if is_padded else (str(size), size)
        name = f"{self.names[value]} values" if value in self.names else "temporary"
        array = self.array(name, length, floats, [value])
        return CPlace.of(array.row, order, is_padded, step_stride=length)
