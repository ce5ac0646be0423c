"""What a dataflow diagram shows: a box for each named value, and how each reads the others."""

from dataclasses import dataclass
from typing import NamedTuple

from stqla.analysis.bases.infer import name_types
from stqla.analysis.findings import Findings
from stqla.analysis.proofs import Chain
from stqla.display.explanation import shown_type, stages
from stqla.display.words import written
from stqla.ir.nodes import Typed, spell

LONGEST_TEXT = 100  # characters in a box


class Style(NamedTuple):
    """How a value is read."""

    matrix: bool = False
    delayed: bool = False
    gate: bool = False
    blamed: bool = False  # it is part of the refutation


@dataclass(frozen=True)
class Box:
    text: str
    caption: str
    kind: int | None  # equal for boxes of one type
    output: bool


@dataclass(frozen=True)
class Dataflow:
    bands: list[tuple[str, list[Typed]]]  # a title, and the values under it
    boxes: dict[Typed, Box]
    edges: dict[Typed, list[tuple[Typed, Style]]]  # what each box reads


def dataflow(report: Findings) -> Dataflow:
    cell = report.unpacked
    bands = [("", [cell.values[name] for name in cell.inputs]), *stages(report)]
    # With no typing, colours show what has one type whatever the gates are.
    typing = report.typing or name_types(cell, report.constraints, {})
    gates = report.typing.gates if report.typing else {}
    blamed = _blamed(report)
    boxes = {}
    for n in (n for _, values in bands for n in values):
        output = n.op == "equation" and n.name in cell.outputs
        roles = {
            "output": output,
            f"part of {n.owner}": not n.stored,
            "static": n.op == "input" and n.name in cell.statics,
        }
        notes = [shown_type(report, n) or spell(cell.stored_axes(n)), *filter(roles.get, roles)]
        text = n.name if n.op == "input" else written(report, n, LONGEST_TEXT)
        boxes[n] = Box(text, ", ".join(notes), typing.types.get(n), output)

    def reads(box: Typed) -> list[tuple[Typed, Style]]:
        """The boxes that a box reads, each with what lies on the way from it."""
        found: dict[tuple[Typed, Style], None] = {}
        pending, seen = [(box, Style(blamed=True))], set()
        while pending:
            n, style = pending.pop()
            for place, arg in enumerate(cell.reads[n]):
                inner = Style(
                    style.matrix or n.op == "matmul",
                    n.op == "delay",
                    style.gate or gates.get(n) == place or (n.op, place) == ("where", 0),
                    style.blamed and (arg, n) in blamed,
                )
                if arg in boxes:
                    found[arg, inner] = None
                elif (arg, inner) not in seen:  # Blocks share their operands.
                    seen.add((arg, inner))
                    pending.append((arg, inner))
        return list(found)

    return Dataflow(bands, boxes, {n: reads(n) for n in boxes})


def _blamed(report: Findings) -> set[tuple[Typed, Typed]]:
    """The (operand, operation) pairs that the refutation runs along."""
    if not report.refutation:
        return set()
    pairs = set()
    for case in report.refutation.cases:
        for step in case.steps if isinstance(case, Chain) else ():
            for source in step.sources:
                pairs |= {(source, step.value), (step.value, source)}
            # A chain may start inside an equation, on the way from one box to the next.
            if step.relation == "downstream" and step.sources[0].op == "delay":
                pairs.add((report.unpacked.values[step.sources[0].name], step.sources[0]))
    # An edge ends at the box that holds an operation, so the operations in between count too.
    reader = {arg: n for n, reads in report.unpacked.reads.items() for arg in reads}
    for n in {n for _, n in pairs}:
        while n.owner and n.op != "equation" and n in reader:
            pairs.add((n, reader[n]))
            n = reader[n]
    for circuit in report.refutation.circuits if report.consistent else ():
        pairs |= {(circuit.route[i - 1], n) for i, n in enumerate(circuit.route)}
    return pairs
