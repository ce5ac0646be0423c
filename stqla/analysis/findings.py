"""All that the analysis finds in a cell: the verdict at once, the rest when it is first read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from stqla.analysis import depth, separation
from stqla.analysis.algebra import closed_form, stability
from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.bases.infer import infer
from stqla.analysis.bases.rules import constrain
from stqla.analysis.classify import Feedback, separate
from stqla.analysis.memory import NotAMemory
from stqla.analysis.memory_finder import MemoryFinder
from stqla.analysis.memory_loop import MemoryLoop
from stqla.analysis.packing.blocks import states, written_name
from stqla.analysis.packing.unpack import unpack
from stqla.analysis.proofs import Chunking, Derivation, Refutation, Transition, Typing
from stqla.analysis.repair import Repair, Rewiring, candidates
from stqla.analysis.reshapes import Coordinates
from stqla.analysis.sizes import defaults
from stqla.analysis.transition import transition
from stqla.diagnostics import CellError
from stqla.ir.binding import Binding
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed


class _JsonObject(Mapping[str, Any]):
    """An object of `check --json`. The attributes that `__iter__` names can also be read by key."""

    _title: ClassVar[str]

    def __getitem__(self, key: str) -> Any:
        if key not in iter(self):
            raise KeyError(key)
        return getattr(self, key)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"{self._title}({', '.join(f'{k}={v!r}' for k, v in self.items())})"


@dataclass(frozen=True, eq=False, repr=False)
class Depth(_JsonObject):
    """Matrices per step of delay round the loops, and on the longest route with no delay."""

    _title = "Depth"
    state_min: float
    state_max: float
    input_output: float

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))


class LoopFacts(_JsonObject):
    """A feedback loop: affine, pointwise or dense."""

    _title = "Loop"

    def __init__(self, findings: "Findings", feedback: Feedback[Typed]) -> None:
        self._findings, cell = findings, findings.unpacked
        nodes = sorted(feedback.nodes, key=cell.position.__getitem__)
        self.mixers = separation.mixers(cell, nodes, findings.coordinates)
        self.kind = "dense" if self.mixers else feedback.kind
        self.feedback = Feedback(nodes, self.kind)
        self.blocks = states(cell, nodes)  # as `s[0]`, where s is packed
        self.states = list(dict.fromkeys(map(written_name, self.blocks)))

    def __iter__(self) -> Iterator[str]:
        yield from ("kind", "states", "stable", "transition", "parallel")
        if self.assumes:
            yield "assumes"

    @property
    def stable(self) -> bool:
        """Whether the gradient through time is proved not to grow."""
        return self.gradient.stable

    @property
    def assumes(self) -> list[str]:
        """The cell's assumptions that `stable` rests on. If it has none, no proof is sought."""
        return [*map(str, self.gradient.assumed)] if self._findings.cell.assumptions else []

    @cached_property
    def gradient(self) -> stability.Gradient:
        """The step Jacobian, the ranges of its entries, and what they prove."""
        if self.transition == "low-rank" and self.memory:
            return stability.bound_memory(self._findings.core_algebra, self.memory)
        return stability.bound(self._findings.algebra, self.feedback)

    @cached_property
    def recurrence(self) -> closed_form.Recurrence | None:
        """An affine loop as s[t] = A s[t-1] + b, with its closed form."""
        if self.kind != "affine":
            return None
        return closed_form.recurrence(self._findings.algebra, self.feedback, self._findings.lags)

    @property
    def transition(self) -> str:
        """How the step depends on its states: diagonal, low-rank, linear or nonlinear."""
        return self.claim.name

    @property
    def parallel(self) -> str:
        """The algorithm that can take many steps at once: scan, chunks or none."""
        if self.transition == "diagonal":
            return "scan" if self.obstacle else "chunks"
        return "chunks" if self.transition == "low-rank" else "none"

    @cached_property
    def claim(self) -> Transition:
        """The transition, as the checker takes it."""
        return transition(self._findings.unpacked, self.feedback)

    @property
    def claims(self) -> list[Transition | Chunking]:
        """All that `transition` and `parallel` rest on."""
        if self.transition == "diagonal" and isinstance(self._chunkable, MemoryLoop):
            return [self.claim, Chunking(self._chunkable.state, self._chunkable.key)]
        return [self.claim]

    @cached_property
    def _chunkable(self) -> MemoryLoop | NotAMemory:
        try:
            return self._findings.memory_finder.find(self.states[0], with_readers=True)
        except NotAMemory as fault:
            return fault.with_traceback(None)

    @property
    def obstacle(self) -> NotAMemory | None:
        """Why the chunked equations of a single matrix do not apply."""
        return self._chunkable if isinstance(self._chunkable, NotAMemory) else None

    @cached_property
    def memory(self) -> MemoryLoop | None:
        """The step as a gate and terms of rank one, if it is that, however its state is used."""
        if isinstance(self._chunkable, MemoryLoop):
            return self._chunkable
        with suppress(NotAMemory):
            return self._findings.memory_finder.find(self.states[0], with_readers=False)
        return None


class CellStage(NamedTuple):
    """The nodes of one stage. Its learnware can run for all steps at once, before its firmware."""

    learnware: list[Typed]
    firmware: list[Typed]


class Findings:
    """A cell's verdict, proofs, loops, stages and depth. All are about the nodes of `unpacked`."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.name = cell, cell.name
        self.unpacked = unpacked = unpack(cell)
        self.coordinates = Coordinates(unpacked)
        loops, self.levels = separate(unpacked.reads, unpacked.reads.__getitem__)
        self.loops = [LoopFacts(self, loop) for loop in loops]
        self.constraints = constrain(unpacked, {node for loop in loops for node in loop.nodes})
        found = infer(unpacked, self.constraints)
        self.typing = found if isinstance(found, Typing) else None
        self._cases = () if isinstance(found, Typing) else found
        self.consistent = self.typing is not None
        self.separated = all(loop.kind != "dense" for loop in self.loops)
        self.strong = self.consistent and self.separated

    @cached_property
    def proof(self) -> Derivation | None:
        """Why the cell is strong, if it is."""
        if self.typing is None or not self.separated:
            return None
        return Derivation(self.typing, separation.heights(self.unpacked))

    @cached_property
    def refutation(self) -> Refutation | None:
        """Why the cell is weak, if it is."""
        dense = (loop for loop in self.loops if loop.mixers)
        circuits = (separation.circuit(self.unpacked, x.feedback.nodes, x.mixers) for x in dense)
        return None if self.strong else Refutation(self._cases, tuple(circuits))

    @cached_property
    def lags(self) -> dict[Typed, int]:
        """The steps of each delay, at the defaults. A constant or size with none counts as 1."""
        given = defaults(self.cell)
        known = Binding(defaultdict(lambda: 1, given.sizes), defaultdict(lambda: 1, given.consts))
        return {node: known.lag(node.steps) for node in self.unpacked.reads if node.op == "delay"}

    @cached_property
    def routes(self) -> dict[str, depth.Route]:
        """A route that attains each depth."""
        return depth.routes(self.unpacked, [loop.feedback.nodes for loop in self.loops], self.lags)

    @cached_property
    def depth(self) -> Depth:
        ratios = {name: route.depth for name, route in self.routes.items()}
        return Depth(**{k: int(v) if v.denominator == 1 else float(v) for k, v in ratios.items()})

    @cached_property
    def stages(self) -> list[CellStage]:
        """The learnware and firmware, in the order in which they run."""
        stages = [CellStage([], []) for _ in range(max(self.levels.values()) // 2 + 1)]
        for node in self.unpacked.reads:
            stage, is_firmware = divmod(self.levels[node], 2)
            stages[stage][is_firmware].append(node)
        return stages

    @cached_property
    def algebra(self) -> Algebra:
        return Algebra(self.unpacked)

    # A memory is found in `cell.core`, where its matrix is whole even if its keys are joins.

    @cached_property
    def core_algebra(self) -> Algebra:
        return self.algebra if self.unpacked is self.cell.core else Algebra(self.cell.core)

    @cached_property
    def memory_finder(self) -> MemoryFinder:
        return MemoryFinder(self.cell.core)

    @cached_property
    def _repair(self) -> Repair | None:
        blamed = {node.span for loop in self.loops for node in loop.mixers if node.op == "matmul"}
        for candidate in candidates(self.cell, blamed) if blamed else ():
            with suppress(CellError):  # Its own search may run out of budget.
                if candidate.changes and Findings(candidate.cell).strong:
                    return candidate
        return None

    @property
    def repair(self) -> Cell | None:
        """A different model that is strong: matrices on the loops read the input instead."""
        return self._repair.cell if self._repair else None

    @property
    def rewired(self) -> list[Rewiring]:
        """The products that the repair changes."""
        return self._repair.changes if self._repair else []

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would recurse through the nodes of a long sum.
        return type(self), (self.cell,)
