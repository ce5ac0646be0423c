"""`stqla explain` as text: shapes, stages, each loop's algebra, and depth."""

from collections.abc import Iterable, Mapping
from textwrap import indent

from sympy import Add, Expr, Mul, S, Symbol

from stqla.analysis.findings import Findings, LoopFacts
from stqla.analysis.packing.blocks import labels_of, written_name
from stqla.diagnostics import annotate
from stqla.display import loops
from stqla.display.notation import PLAIN
from stqla.display.verdict import headline, remedy, signatures
from stqla.display.words import mixer, named, table, written
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed, spell
from stqla.ir.printer import shape

MOST_STOPS = 14  # that are shown of a route
LONGEST_TEXT = 120  # characters that are quoted of a statement
MEANINGS = {
    "state_min": "fewest per step round a loop",
    "state_max": "most per step round a loop",
    "input_output": "most from input to output",
}


def text(report: Findings, sizes: Mapping[str, int], schedules: Mapping[str, str]) -> str:
    sections = [[headline(report) + "."], _parameters(report, sizes), *_statements(report)]
    sections += [_loop(report, loop, schedules) for loop in report.loops]
    depths = [
        (name, str(route.depth), MEANINGS[name], route_text(report, route.values))
        for name, route in report.routes.items()
    ]
    sections.append(["Depth, in matrices", *table(depths)])
    if report.repair:
        heading = f"Repair, a different model: {remedy(report)}"
        sections.append([heading, indent(str(report.repair).rstrip(), "  ")])
    return "\n\n".join("\n".join(lines) for lines in sections)


def parameter_count(cell: Cell) -> Expr:
    """The learned numbers that one layer stores, in terms of its sizes."""
    learned = (param for param in cell.params.values() if param.learned)
    return Add(*(Mul(1 + param.complex, *map(Symbol, param.spaces)) for param in learned))


def _parameters(report: Findings, sizes: Mapping[str, int]) -> list[str]:
    types = signatures(report, report.typing) if report.typing else {}
    types |= {written_name(name): "by blocks" for name in types if labels_of(name)}
    alike: dict[tuple[str, ...], list[str]] = {}  # the names that share a row
    for name, param in report.cell.params.items():
        facts = shape(param), types.get(name, ""), "" if param.learned else "not learned"
        alike.setdefault(facts, []).append(name)
    count = parameter_count(report.cell)
    number = count.xreplace({Symbol(space): S(size) for space, size in sizes.items()})
    total = PLAIN.show(count)
    if number.is_Integer and number != count:
        total += f" = {int(number):,}"
    rows = [(", ".join(names), *facts) for facts, names in alike.items()]
    return [f"Parameters: {total} in a layer", *table(rows)]


def stages(report: Findings) -> list[tuple[str, list[Typed]]]:
    """Each stage's learnware and firmware: a title, and the values that a reader would name.

    Those are the equations, and work such as `W @ x + b` that is written inside an equation which
    runs later.
    """
    parts, level = [part for stage in report.stages for part in stage], report.levels
    shown = {node for node in report.unpacked.reads if node.op == "equation"}
    notable: set[Typed] = set()  # products, firmware, and the operations that contain either
    for node, reads in report.unpacked.reads.items():
        inner = [read for read in reads if read in notable]
        shown.update(read for read in inner if level[read] < level[node])
        is_firmware, contains_one = level[node] % 2, not shown.issuperset(inner)
        if node.op not in ("equation", "delay") and (
            node.op == "matmul" or is_firmware or contains_one
        ):
            notable.add(node)
    found = []
    for at, part in enumerate(parts):
        title = "Firmware" if at % 2 else "Learnware"
        if values := [n for n in part if n in shown]:
            found.append((f"{title}, stage {at // 2 + 1}" if len(parts) > 2 else title, values))
    return found


def shown_type(report: Findings, n: Typed) -> str:
    return report.typing.name(n) if report.typing and n.axes else ""


def _statements(report: Findings) -> list[list[str]]:
    def rows(values: Iterable[Typed]) -> list[str]:
        return table(
            (spell(report.unpacked.stored_axes(n)), shown_type(report, n), _statement(report, n))
            for n in values
        )

    sections = [["Inputs", *rows(report.unpacked.values[name] for name in report.unpacked.inputs)]]
    for title, values in stages(report):
        when = "step by step" if title.startswith("Firmware") else "for all steps at once"
        sections.append([f"{title} ({when})", *rows(values)])
    return sections


def _statement(report: Findings, n: Typed) -> str:
    if n.op == "input":
        return f"{n.name}   (static)" if n.name in report.unpacked.statics else n.name
    text = written(report, n, LONGEST_TEXT)
    return text if n.stored else f"{text}   (part of {n.owner})"


def _loop(report: Findings, loop: LoopFacts, schedules: Mapping[str, str]) -> list[str]:
    rows = loops.rows(report, loop, schedules, PLAIN)
    lines = [loops.heading(loop), *table(rows), f"  {loops.conclusion(loop)}"]
    if blame := loops.blame(loop):
        lines.append(f"  {blame.missed}: `{named(report, blame.term)}` {blame.reason}.")
        if blame.term.span.line:
            lines.append(annotate(report.cell.text, [(blame.term.span, "")], report.cell.file))
    return lines


def route_text(report: Findings, values: Iterable[Typed]) -> str:
    """The names and matrices along a route."""
    stops = [
        mixer(n) if n.op == "matmul" else named(report, n)
        for n in values
        if n.op in ("input", "delay", "matmul", "equation")
    ]
    if len(stops) > MOST_STOPS:
        stops[MOST_STOPS // 2 : 1 - MOST_STOPS // 2] = ["..."]
    return " -> ".join(stops) or "no such route"
