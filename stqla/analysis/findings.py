"""All that the analysis finds in a cell: the verdict at once, the rest when it is first read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from stqla.analysis import affine, depth, repair, separation, stability
from stqla.analysis.algebra import Algebra
from stqla.analysis.bases import infer
from stqla.analysis.classify import Feedback, separate
from stqla.analysis.proofs import Derivation, Refutation, Typing
from stqla.analysis.rules import constrain
from stqla.analysis.search import OutOfBudget
from stqla.ir.binding import default_consts
from stqla.ir.cell import Cell
from stqla.ir.nodes import Delay, Typed


class _Fields(Mapping[str, Any]):
    """An object of `check --json`, whose fields can be read as attributes or by key."""

    _title: ClassVar[str]
    _keys: ClassVar[tuple[str, ...]]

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

    _title, _keys = "Depth", ("state_min", "state_max", "input_output")
    state_min: float
    state_max: float
    input_output: float


class LoopFacts(_Fields):
    """A feedback loop: affine, pointwise or dense."""

    _title, _keys = "Loop", ("kind", "states", "stable")

    def __init__(self, findings: "Findings", feedback: Feedback[Typed]) -> None:
        self._findings = findings
        self.feedback = feedback
        self.kind = feedback.kind
        self.states = findings.cell.states(feedback.nodes)

    @property
    def stable(self) -> bool:
        """Whether the gradient through time is proved not to grow."""
        return self.gradient.stable

    @cached_property
    def gradient(self) -> stability.Gradient:
        """The step Jacobian, the ranges of its entries, and what they prove."""
        return stability.bound(self._findings.algebra, self.feedback)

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
        self._feedback, self.levels = separate(cell.reads, cell.reads.__getitem__)
        for loop in self._feedback:
            loop.nodes.sort(key=cell.position.__getitem__)
        self.loops = [LoopFacts(self, feedback) for feedback in self._feedback]
        self.constraints = constrain(cell, self._feedback)
        try:
            found = infer(cell, self.constraints)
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
        return Derivation(self.typing, separation.heights(self.cell))

    @cached_property
    def refutation(self) -> Refutation | None:
        """Why the cell is weak, if it is."""
        dense = [loop for loop in self._feedback if loop.kind == "dense"]
        circuits = tuple(separation.circuit(self.cell, loop) for loop in dense)
        return None if self.strong else Refutation(self._cases, circuits)

    @cached_property
    def lags(self) -> dict[Typed, int]:
        """The steps of each delay, at the constants' defaults. One with no default counts as 1."""
        consts = default_consts(self.cell)
        return {
            node: int(consts.get(node.steps, 1)) if isinstance(node.steps, str) else node.steps
            for node in self.cell.reads
            if isinstance(node, Delay)
        }

    @cached_property
    def routes(self) -> dict[str, depth.Route]:
        """A route that attains each depth."""
        return depth.routes(self.cell, self._feedback, self.lags)

    @cached_property
    def depth(self) -> Depth:
        ratios = {name: route.depth for name, route in self.routes.items()}
        return Depth(**{k: int(v) if v.denominator == 1 else float(v) for k, v in ratios.items()})

    @cached_property
    def stages(self) -> list[CellStage]:
        """The learnware and firmware, in the order in which they run."""
        stages = [CellStage([], []) for _ in range(max(self.levels.values()) // 2 + 1)]
        for node in self.cell.reads:
            stage, is_firmware = divmod(self.levels[node], 2)
            stages[stage][is_firmware].append(node)
        return stages

    @cached_property
    def algebra(self) -> Algebra:
        return Algebra(self.cell)

    @cached_property
    def repair(self) -> Cell | None:
        """A different model that is strong: the matrices on the loops read the input instead."""
        candidates = repair.candidates(self.cell, self._feedback)
        return next((cell for cell in candidates if Findings(cell).strong), None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would recurse through the nodes of a long sum.
        return type(self), (self.cell,)
