"""A cell's loop that is a linear memory, and the factors of its transition matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stqla.analysis.memory import Forms, Matrix, NotAMemory
from stqla.ir.nodes import Axes, Typed, literal

ONE = literal(1)
DEEPEST = 40  # operations of a coefficient that are looked into


class RankOne(NamedTuple):
    """The matrix `scale` * `written` ⊗ `read`, summed over some further axes."""

    scale: Any
    written: Any
    read: Any
    over: Axes


class Factor(NamedTuple):
    """The matrix diag(`gate`), plus terms of rank one."""

    gate: Typed
    terms: list[RankOne]


@dataclass(frozen=True)
class MemoryLoop:
    """A loop with one state, which it keeps, reads along `key` and writes to."""

    state: Typed  # its delay
    key: Axes
    loop: list[Typed]  # as `memory_finder.py` respells it, from the delay to the next state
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

    def factor(self, start: int, end: int) -> Factor | None:
        """The transition between two cuts. None unless every read there is of the first."""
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
                terms.append(RankOne(scale, write.key, matrix.gate.keyed, write.over))
        return Factor(step.gate.keyed * step.gate.plain if step.gate else literal(0), terms)
