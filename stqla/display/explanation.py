"""`stqla explain` as text: shapes, stages, each loop's algebra, and depth."""

from collections.abc import Iterable, Mapping
from itertools import islice
from textwrap import indent

from sympy import Add, Expr, Mul, S, Symbol

from stqla.analysis.affine import Recurrence
from stqla.analysis.algebra import Algebra
from stqla.analysis.blocks import labels_of, written_name
from stqla.analysis.findings import Findings, LoopFacts
from stqla.diagnostics import annotate
from stqla.display import transitions
from stqla.display.chunks import ChunkedEquations
from stqla.display.formulas import plain
from stqla.display.verdict import headline, remedy, signatures
from stqla.display.words import MOST_LISTED, listed, mixer, named, table, written
from stqla.graphs import postorder
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed, spell
from stqla.ir.printer import shape

MOST_SLOTS = 6  # of a state whose matrix is written out
MOST_STOPS = 14  # that are shown of a route
LONGEST_TEXT = 120  # characters that are quoted of a statement
MEANINGS = {
    "state_min": "fewest per step round a loop",
    "state_max": "most per step round a loop",
    "input_output": "most from input to output",
}


def text(report: Findings, sizes: Mapping[str, int], schedules: Mapping[str, str]) -> str:
    sections = [[headline(report) + "."], _parameters(report, sizes), *_stages(report)]
    sections += [_loop(report, loop, schedules) for loop in report.loops]
    depths = [(name, str(route.depth), MEANINGS[name], route_text(report, route.values))
              for name, route in report.routes.items()]  # fmt: skip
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
    alike: dict[tuple[str, ...], list[str]] = {}
    types |= {written_name(name): "by blocks" for name in types if labels_of(name)}
    for name, param in report.cell.params.items():
        facts = shape(param), types.get(name, ""), "" if param.learned else "not learned"
        alike.setdefault(facts, []).append(name)
    count = parameter_count(report.cell)
    number = count.xreplace({Symbol(space): S(size) for space, size in sizes.items()})
    total = plain(count) + (f" = {int(number):,}" if number.is_Integer and number != count else "")
    rows = [(", ".join(names), *facts) for facts, names in alike.items()]
    return [f"Parameters: {total} in a layer", *table(rows)]


def pieces(report: Findings) -> list[tuple[str, list[Typed]]]:
    """Each stage's learnware and firmware: a title, and the values that a reader would name.

    Those are the equations, and the work that is written inside an equation of a later part.
    """
    parts, level = [part for stage in report.stages for part in stage], report.levels
    shown = {node for node in report.unpacked.reads if node.op == "equation"}
    notable: set[Typed] = set()  # products, firmware, and the operations that contain either
    for node, reads in report.unpacked.reads.items():
        inner = [read for read in reads if read in notable]
        shown.update(read for read in inner if level[read] < level[node])
        holds = node.op == "matmul" or level[node] % 2 or not shown.issuperset(inner)
        if holds and node.op not in ("equation", "delay"):
            notable.add(node)
    found = []
    for at, part in enumerate(parts):
        stage = f", stage {at // 2 + 1}" * (len(parts) > 2)
        if values := [n for n in part if n in shown]:
            found.append((("Firmware" if at % 2 else "Learnware") + stage, values))
    return found


def shown_type(report: Findings, n: Typed) -> str:
    return report.typing.name(n) if report.typing and n.axes else ""


def _stages(report: Findings) -> list[list[str]]:
    def rows(values: Iterable[Typed]) -> list[str]:
        return table(
            (spell(report.unpacked.stored_axes(n)), shown_type(report, n), _statement(report, n))
            for n in values
        )

    sections = [["Inputs", *rows(report.unpacked.values[name] for name in report.unpacked.inputs)]]
    for title, values in pieces(report):
        when = "step by step" if title.startswith("Firmware") else "for all steps at once"
        sections.append([f"{title} ({when})", *rows(values)])
    return sections


def _statement(report: Findings, n: Typed) -> str:
    if n.op == "input":
        return n.name + "   (static)" * (n.name in report.unpacked.statics)
    return written(report, n, LONGEST_TEXT) + f"   (part of {n.owner})" * (not n.stored)


def update(recurrence: Recurrence, name: str) -> Expr:
    """One state's step, with the offset last."""
    terms = [entry * state for state, entry in recurrence.rows[name].items()]
    offset = recurrence.offsets[name]
    return Add(*terms, *[offset] * (offset != 0 or not terms), evaluate=False)


def abbreviations(report: Findings, loop: LoopFacts) -> list[tuple[Symbol, Expr]]:
    """The names that stand for long expressions in a loop's algebra, each after those it reads."""
    offsets = loop.recurrence.offsets.values() if loop.recurrence else ()
    return _abbreviated(report.algebra, [*loop.gradient.ranges, *offsets])


def definitions(equations: ChunkedEquations) -> list[tuple[Symbol, Expr]]:
    """The names that a memory's equations make up."""
    shown = [*equations.names, *(right for _, right in equations.step)]
    own = [(name, expr) for expr, name in equations.names.items()]
    return _abbreviated(equations.algebra, shown) + own


def _abbreviated(algebra: Algebra, shown: list[Expr]) -> list[tuple[Symbol, Expr]]:
    definitions = algebra.definitions

    def short(expr: Expr) -> list[Symbol]:
        defined = (s for s in expr.free_symbols if s in definitions)
        return sorted((s for s in defined if s.name not in algebra.cell.equations), key=str)

    used = postorder([s for expr in shown for s in short(expr)], lambda s: short(definitions[s]))
    return [(symbol, definitions[symbol]) for symbol in used]


def conclusion(loop: LoopFacts) -> str:
    if loop.stable:
        given = f", given {listed(loop.assumes, len(loop.assumes))}" * bool(loop.assumes)
        return f"The gradient through time cannot grow{given}: {loop.gradient.reason}."
    return f"A bound on the gradient through time is not proved: {loop.gradient.reason}."


def schedule(loop: LoopFacts, schedules: Mapping[str, str]) -> str:
    """How the loop will run. Only the compiler can tell whether chunks pay at some sizes."""
    if loop.parallel == "chunks":
        return schedules.get(loop.states[0], "in chunks if the compiler finds them faster")
    is_matrix = len(loop.claim.delay.axes) > 1
    return (is_matrix and schedules.get(loop.states[0])) or "step by step"


def _loop(report: Findings, loop: LoopFacts, schedules: Mapping[str, str]) -> list[str]:
    equations = transitions.chunked(report, loop)
    matrix = equations.transition(plain, "ᵀ", "diag") if equations else ""
    rows = _titled("Transition", [matrix] * bool(matrix) + [transitions.summary(loop)])
    rows += _recurrence(loop.recurrence) if loop.recurrence else []
    gradient, is_complex = loop.gradient, report.algebra.moduli.is_complex
    entries = [
        f"∂{name}/∂{state} = {plain(entry)}   "
        f"{'of modulus ' * is_complex(entry)}in {gradient.ranges[entry]}"
        for name, row in gradient.jacobian.items()
        for state, entry in row.items()
    ]
    rows += _titled("Jacobian", entries)
    rows += _titled("where", [f"{s} = {plain(e)}" for s, e in abbreviations(report, loop)])
    if equations:
        rows += _titled("As a memory", _equations([*equations.step, *definitions(equations)]))
        rows += _titled("In a chunk", _equations(equations.chunk) + transitions.notes(equations))
    rows.append(("Schedule", schedule(loop, schedules)))
    lines = [f"Loop of {listed(loop.blocks)}: {loop.kind}", *table(rows), f"  {conclusion(loop)}"]
    if blamed := transitions.blame(loop):
        missed, node, does = blamed
        lines.append(f"  {missed}: `{named(report, node)}` {does}.")
        if node.span.line:
            lines.append(annotate(report.cell.text, [(node.span, "")], report.cell.file))
    return lines


def _equations(sides: Iterable[tuple[Expr, Expr]]) -> list[str]:
    return [f"{plain(left)} = {plain(right)}" for left, right in sides]


def _titled(title: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if place else title, line) for place, line in enumerate(lines)]


def _recurrence(recurrence: Recurrence) -> list[tuple[str, str]]:
    rows = _titled("Step", [f"{n} = {plain(update(recurrence, n))}" for n in recurrence.rows])
    if recurrence.width == 1:
        form = recurrence.closed_form
        rows += [("A", plain(recurrence.A[0])), ("b", plain(recurrence.b[0]))]
        return [*rows, ("Closed form", f"{plain(form.lhs)} = {plain(form.rhs)}")]
    longest = recurrence.longest
    slots = (name + f"[t-{back}]" * (back > 0) for name in longest for back in range(longest[name]))
    held = listed(islice(slots, MOST_LISTED), count=recurrence.width)
    rows.append(("As a vector", f"v[t] = A[t] v[t-1] + b[t], where v holds {held}"))
    if recurrence.width <= MOST_SLOTS:
        matrix = table(([plain(entry) for entry in row] for row in recurrence.A.tolist()), indent=0)
        rows += _titled("A", [f"[{row:{max(map(len, matrix))}}]" for row in matrix])
        rows.append(("b", f"({', '.join(map(plain, recurrence.b))})"))
    return [*rows, ("Closed form", "v[t] = Σ[s=1..t](A[t] ··· A[s+1] b[s]) + A[t] ··· A[1] v[0]")]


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
