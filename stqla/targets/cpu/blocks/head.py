"""The part of a chunk program that falls to one task.

Heads never meet within a linear memory, and neither do its columns. So a task's program is the
chunk program without the heads' axes, and with a block of the columns. The gradient of an input
that several tasks share is the sum of what each of them finds.
"""

from dataclasses import replace
from math import prod

from stqla.schedule.signature import BYTES
from stqla.step.chunk import Chunked
from stqla.step.program import Program
from stqla.step.value import Axis, Value, count, replaced

# A task's share of the state, at most. Backward keeps several such in the outer caches.
STATE_BYTES = 1 << 18
FEWEST_TASKS = 2  # for a row, so that one wide head has work for more than one thread
NARROWEST_BLOCK = 64  # Each block repeats the work on the keys, which fewer would not repay.


class Head:
    """The state has the axes `heads`, `key` and `columns`, and a task's has `key` and `column`."""

    def __init__(self, chunked: Chunked) -> None:
        self.chunked, self.key, self.steps = chunked, chunked.key, chunked.steps
        whole, others = chunked.program, [a for a in chunked.state.axes if a != chunked.key]
        keyed = {a for v in whole.inputs if {self.key, self.steps.now} <= {*v.axes} for a in v.axes}
        gated = {a for v in whole.values if v.op == "decay" for a in v.args[0].axes}
        # Products pay best along an axis whose entries share their keys and their gates.
        self.columns = max(others, key=lambda a: (a not in keyed, a not in gated, a.size))
        self.has_gated_columns = self.columns in gated
        self.heads = [axis for axis in others if axis != self.columns]
        self.column = Axis(self.columns.name, self._width(BYTES[whole.real]))
        # The number of tasks along each axis that they divide.
        self.tasks = {axis: axis.size for axis in self.heads}
        self.tasks[self.columns] = self.columns.size // self.column.size

        self.program, self.resumed = map(self._narrowed_program, (whole, chunked.resumed))
        (self.state,) = self.program.states

    @property
    def count(self) -> int:
        """Of the tasks for each row of the batch."""
        return prod(self.tasks.values())

    def sharing(self, value: Value) -> dict[Axis, int]:
        """The axes along which several tasks read the same entries of an input."""
        return {a: n for a, n in self.tasks.items() if n > 1 and a not in value.axes}

    def _width(self, element_bytes: int) -> int:
        """The widest block of columns that divides them, fits in cache and leaves enough tasks."""
        size = self.columns.size
        widths = [w for w in range(size, NARROWEST_BLOCK - 1, -1) if size % w == 0] or [size]
        fitting = STATE_BYTES // (self.key.size * element_bytes)
        most = min(fitting, size * count(self.heads) // FEWEST_TASKS)
        return next((width for width in widths if width <= most), widths[-1])

    def _narrowed_program(self, whole: Program) -> Program:
        new = whole.mapped(self._narrowed)
        inputs = tuple(self._narrowed(value, ()) for value in whole.inputs)
        outputs = {name: new[value] for name, value in whole.outputs.items()}
        states = {new[past]: new[value] for past, value in whole.states.items()}
        return Program(whole.real, inputs, (), outputs, states)

    def _narrowed(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "cast":
            return args[0]
        own = tuple(axis for axis in value.axes if axis not in self.heads)
        axes = replaced(own, self.columns, (self.column,))
        return replace(value, args=args, axes=axes, dtype=self.chunked.program.real)
