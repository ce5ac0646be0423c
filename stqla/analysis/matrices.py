"""A loop that is a linear memory, and the stages that its transition is a product of."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stqla.analysis.memory import Forms, Matrix, NotAMemory
from stqla.ir.nodes import Axes, Typed, literal

ONE = literal(1)
DEEPEST = 40  # operations of a coefficient that are looked into


class LoopStage(NamedTuple):
    """A diagonal, plus terms scale * written ⊗ read, each summed over some further axes."""

    gate: Typed
    terms: list[tuple[Typed, Typed, Typed, Axes]]


@dataclass(frozen=True)
class MatrixLoop:
    """A loop with one state, which it keeps, reads along `key` and writes to."""

    state: Typed  # its delay
    key: Axes
    loop: list[Typed]  # as respelled, from the delay to the next state
    forms: Forms[Typed]
    names: dict[Typed, str]  # of the reads that the cell has named

    @cached_property
    def step(self) -> Matrix:
        return self.forms.matrix(self.loop[-1])

    @cached_property
    def looped(self) -> list[Typed]:
        """The reads that what is written depends on."""
        return [node for node in self.loop if node in self.forms.reads]

    @cached_property
    def cuts(self) -> list[int]:
        """The places in `loop` of the matrices that every path passes through."""
        last_use = {arg: at for at, node in enumerate(self.loop) for arg in node.operands}
        found, reach = [], 0
        for at, node in enumerate(self.loop):
            if reach <= at and set(node.axes) == set(self.state.axes):
                found.append(at)
            reach = max(reach, last_use.get(node, 0))
        return found

    def stage(self, start: int, end: int) -> LoopStage | None:
        """The transition between two cuts. None unless its reads are all of the first."""
        nodes = self.loop[start : end + 1]
        try:
            forms = Forms(nodes[0], self.key, nodes, self.forms.operands, self.forms.leaf, ONE)
        except NotAMemory:
            return None
        step, terms = forms.matrix(nodes[-1]), []
        for write, column in step.writes.items():
            for read in (read for read in column if read is not None):
                matrix = forms.reads[read]
                nested = any(r is not None for each in matrix.writes.values() for r in each)
                if nested or write.outside is not None or not matrix.gate:
                    return None
                scale = column[read] * matrix.gate.plain
                terms.append((scale, write.key, matrix.gate.keyed, write.over))
        return LoopStage(step.gate.keyed * step.gate.plain if step.gate else literal(0), terms)
