"""The part of a chunk program that falls to one task, and that part's adjoint.

Heads never meet within a linear memory, and neither do its columns. So a task's program is the
chunk program without the heads' axes, and with a block of the columns. The gradient of an input
that several tasks share is the sum of what each of them finds.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod

from stqla.schedule.signature import BYTES
from stqla.step.adjoint import differentiate
from stqla.step.chunk import Chunked
from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Shape, Value, count, m, replaced, stand_in

# A task's share of the state, at most. Backward keeps several such in a core's cache.
STATE_BYTES = 1 << 16
FEWEST_COLUMNS = 64  # Each block repeats the work on the keys, which fewer would not repay.


class Head:
    def __init__(self, chunked: Chunked) -> None:
        self.chunked, self.key, self.steps = chunked, chunked.key, chunked.steps
        whole, others = chunked.program, [a for a in chunked.state.axes if a != chunked.key]
        keyed = {a for v in whole.inputs if self.key in v.axes for a in v.axes}
        gated = {a for v in whole.values if v.op == "decay" for a in v.args[0].axes}
        # Products pay best along an axis whose entries share their keys and their gates.
        self.columns = max(others, key=lambda a: (a not in keyed, a not in gated, a.size))
        self.heads = [axis for axis in others if axis != self.columns]
        self.column = Axis(self.columns.name, self._width(BYTES[whole.real]))
        # The number of tasks along each axis that they divide.
        self.tasks = {axis: axis.size for axis in self.heads}
        self.tasks[self.columns] = self.columns.size // self.column.size

        new = whole.mapped(self._narrowed)
        self.state = new[chunked.state]
        self.program = Program(
            whole.real,
            tuple(self._narrowed(value, ()) for value in whole.inputs),
            (),
            {name: new[value] for name, value in whole.outputs.items()},
            {self.state: new[whole.states[chunked.state]]},
        )

    @property
    def count(self) -> int:
        """Of the tasks for each row of the batch."""
        return prod(self.tasks.values())

    def sharing(self, value: Value) -> dict[Axis, int]:
        """The axes along which several tasks read the same entries of an input."""
        return {a: n for a, n in self.tasks.items() if n > 1 and a not in value.axes}

    def _width(self, element_bytes: int) -> int:
        size = self.columns.size
        widths = [w for w in range(size, FEWEST_COLUMNS - 1, -1) if size % w == 0] or [size]
        fitting = (w for w in widths if w * self.key.size * element_bytes <= STATE_BYTES)
        return next(fitting, widths[-1])

    def _axes(self, axes: Shape) -> Shape:
        own = tuple(axis for axis in axes if axis not in self.heads)
        return replaced(own, self.columns, (self.column,))

    def _narrowed(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "cast":
            return args[0]
        dtype = self.chunked.program.real
        return replace(value, args=args, axes=self._axes(value.axes), dtype=dtype)

    @cached_property
    def outputs(self) -> list[Value]:
        return [*self.program.outputs.values()]


class HeadAdjoint:
    """It computes again all that it needs, from the inputs, the state and the saved outputs."""

    def __init__(
        self, head: Head, saved: Collection[int], seeded: Collection[int], wanted: Collection[int]
    ) -> None:
        forward, outputs = head.program, head.outputs
        self.saved = {i: stand_in("input", "output", outputs[i]) for i in saved}
        known = _recovered({outputs[i]: value for i, value in self.saved.items()})
        again = forward.mapped(lambda value, args: known.get(value) or rebuild(value, args))
        self.replayed = again[forward.states[head.state]]

        seen = replace(forward, outputs={str(i): outputs[i] for i in seeded})
        adjoint = differentiate(seen, [str(i) for i in wanted], [head.state.label.name])
        program, recomputed = adjoint.program, {s: again[v] for v, s in adjoint.saved.items()}
        new = program.mapped(lambda value, args: recomputed.get(value) or rebuild(value, args))
        self.seeds = dict(zip(seeded, program.inputs[len(forward.inputs) :], strict=False))
        self.gradients = {int(name): new[value] for name, value in program.outputs.items()}
        self.carried = next(past for past in program.states if past not in program.replayed)
        self.next = new[program.states[self.carried]]


def _recovered(given: Mapping[Value, Value]) -> dict[Value, Value]:
    """Adds the values of which the given ones are only another arrangement, or all the slices."""
    known, pending = dict(given), list(given)
    slices: dict[Value, dict[int, Value]] = {}
    for value in pending:
        if value.op not in ("spread", "view", "slice") or (whole := value.args[0]) in known:
            continue
        if value.op == "slice":
            parts, (axis,) = slices.setdefault(whole, {}), value.along
            parts[value.offset] = known[value]
            if count(value.axes) * axis.size == count(whole.axes) and len(parts) == axis.size:
                known[whole] = m.join([parts[at] for at in sorted(parts)], whole.axes, axis)
        elif count(value.axes) == count(whole.axes):
            known[whole] = (m.view if value.op == "view" else m.spread)(known[value], whole.axes)
        pending += [whole] if whole in known else []
    return known
