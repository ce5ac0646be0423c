"""All that the analysis finds in a cell: the verdict at once, the rest when it is first read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from stqla.analysis import affine, depth, separation, stability
from stqla.analysis.algebra import Algebra
from stqla.analysis.bases import infer
from stqla.analysis.blocks import states, written_name
from stqla.analysis.classify import Feedback, separate
from stqla.analysis.coordinates import Coordinates
from stqla.analysis.matrices import MatrixLoop
from stqla.analysis.memory import NotAMemory
from stqla.analysis.proofs import Chunking, Derivation, Refutation, Transition, Typing
from stqla.analysis.repair import Repair, Rewiring, candidates
from stqla.analysis.respelling import Memories
from stqla.analysis.rules import constrain
from stqla.analysis.search import OutOfBudget
from stqla.analysis.sizes import defaults
from stqla.analysis.transition import transition
from stqla.analysis.unpack import unpack
from stqla.diagnostics import CellError
from stqla.graphs import components
from stqla.ir.binding import Binding
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed


class _Fields(Mapping[str, Any]):
    """An object of `check --json`, whose fields can be read as attributes or by key."""

    _title: ClassVar[str]

    @property
    def _keys(self) -> tuple[str, ...]:
        raise NotImplementedError

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"{self._title}({', '.join(f'{k}={v!r}' for k, v in self.items())})"


@dataclass(frozen=True, eq=False, repr=False)
class Depth(_Fields):
    """Matrices per step of delay round the loops, and on the longest route with no delay."""

    _title = "Depth"
    state_min: float
    state_max: float
    input_output: float

    @property
    def _keys(self) -> tuple[str, ...]:
        return "state_min", "state_max", "input_output"


class LoopFacts(_Fields):
    """A feedback loop: affine, pointwise or dense."""

    _title = "Loop"

    def __init__(self, findings: "Findings", feedback: Feedback[Typed]) -> None:
        self._findings = findings
        self.feedback = feedback
        self.kind = feedback.kind
        self.blocks = states(findings.unpacked, feedback.nodes)  # as `s[0]`, where s is packed
        self.states = list(dict.fromkeys(map(written_name, self.blocks)))

    @property
    def _keys(self) -> tuple[str, ...]:
        return ("kind", "states", "stable", "transition", "parallel") + ("assumes",) * bool(
            self.assumes
        )

    @property
    def assumes(self) -> list[str]:
        """The cell's assumptions that `stable` rests on."""
        if not self._findings.cell.assumptions:
            return []
        return [str(each) for each in self.gradient.assumed]

    @property
    def stable(self) -> bool:
        """Whether the gradient through time is proved not to grow."""
        return self.gradient.stable

    @cached_property
    def gradient(self) -> stability.Gradient:
        """The step Jacobian, the ranges of its entries, and what they prove."""
        if self.kind == "dense" and self.transition == "low-rank" and self.memory:
            return stability.bound_memory(self._findings.core_algebra, self.memory)
        return stability.bound(self._findings.algebra, self.feedback)

    @cached_property
    def claim(self) -> Transition:
        """The transition, as the checker takes it."""
        return transition(self._findings.unpacked, self.feedback)

    @property
    def claims(self) -> list[Transition | Chunking]:
        """All that `transition` and `parallel` rest on."""
        if self.transition == "diagonal" and isinstance(self._chunkable, MatrixLoop):
            return [self.claim, Chunking(self._chunkable.state, self._chunkable.key)]
        return [self.claim]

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
    def _chunkable(self) -> MatrixLoop | NotAMemory:
        try:
            return self._findings.memories.chunkable(self._whole)
        except NotAMemory as fault:
            return fault.with_traceback(None)

    @property
    def obstacle(self) -> NotAMemory | None:
        """Why the chunked equations of a single matrix do not apply."""
        return self._chunkable if isinstance(self._chunkable, NotAMemory) else None

    @cached_property
    def memory(self) -> MatrixLoop | None:
        """The step as a gate and terms of rank one, if the loop has one state."""
        if isinstance(self._chunkable, MatrixLoop):
            return self._chunkable
        with suppress(NotAMemory):
            return self._findings.memories.of(self._whole)
        return None

    @property
    def _whole(self) -> list[Typed]:
        """The loop before its values were cut into blocks."""
        findings = self._findings
        if findings.unpacked is findings.cell.core:
            return self.feedback.nodes
        return findings.core_loops[findings.cell.core.values[self.states[0]]]

    @cached_property
    def recurrence(self) -> affine.Recurrence | None:
        """An affine loop as s = A s' + b, with its closed form."""
        if self.kind != "affine":
            return None
        return affine.recurrence(self._findings.algebra, self.feedback, self._findings.lags)


class CellStage(NamedTuple):
    """The nodes of one stage. Its learnware can run for all steps at once, before its firmware."""

    learnware: list[Typed]
    firmware: list[Typed]


class Findings:
    """A cell's verdict, proofs, loops, stages and depth."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.name = cell.name
        self.unpacked = unpacked = unpack(cell)  # whose nodes all the findings are about
        loops, self.levels = separate(unpacked.reads, unpacked.reads.__getitem__)
        coordinates = Coordinates(unpacked)
        self._feedback: list[Feedback[Typed]] = []
        self._mixers: list[list[Typed]] = []  # of each loop
        for loop in loops:
            loop.nodes.sort(key=unpacked.position.__getitem__)
            self._mixers.append(separation.mixers(unpacked, loop.nodes, coordinates))
            self._feedback.append(loop._replace(kind="dense") if self._mixers[-1] else loop)
        self.loops = [LoopFacts(self, feedback) for feedback in self._feedback]
        self.constraints = constrain(unpacked, self._feedback)
        try:
            found = infer(unpacked, self.constraints)
        except OutOfBudget as stop:
            raise cell.error(
                f"the search for the gates of {cell.name} ran out of its budget, with no verdict",
                stop.args[0].span,
                "too many products constrain one another; the cell still compiles",
            ) from None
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
        dense = (pair for pair in zip(self._feedback, self._mixers, strict=True) if pair[1])
        circuits = tuple(separation.circuit(self.unpacked, *pair) for pair in dense)
        return None if self.strong else Refutation(self._cases, circuits)

    @cached_property
    def lags(self) -> dict[Typed, int]:
        """The steps of each delay, at the defaults. A constant or size with none counts as 1."""
        sizes, consts = astuple(defaults(self.cell))
        known = Binding(defaultdict(lambda: 1, sizes), defaultdict(lambda: 1, consts))
        return {node: known.lag(node.steps) for node in self.unpacked.reads if node.op == "delay"}

    @cached_property
    def routes(self) -> dict[str, depth.Route]:
        """A route that attains each depth."""
        return depth.routes(self.unpacked, self._feedback, self.lags)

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

    @cached_property
    def core_algebra(self) -> Algebra:
        """That of `cell.core`, in which a memory is whole even if its keys are joins."""
        return self.algebra if self.unpacked is self.cell.core else Algebra(self.cell.core)

    @cached_property
    def core_loops(self) -> dict[Typed, list[Typed]]:
        core = self.cell.core
        parts = components(core.reads, core.reads.__getitem__)
        ordered = (sorted(part, key=core.position.__getitem__) for part in parts)
        return {node: part for part in ordered for node in part}

    @cached_property
    def memories(self) -> Memories:
        return Memories(self.cell.core)

    @cached_property
    def _repair(self) -> Repair | None:
        blamed = {node.span for mixers in self._mixers for node in mixers if node.op == "matmul"}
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
