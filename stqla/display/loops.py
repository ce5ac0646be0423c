"""What `explain` says of a loop, in either notation."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from sympy import Add, Expr, Symbol

from stqla.analysis.algebra.closed_form import Recurrence
from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.classify import mixes
from stqla.analysis.findings import Findings, LoopFacts
from stqla.display.chunks import ChunkedEquations, Equation
from stqla.display.notation import PLAIN, Notation
from stqla.display.words import MOST_LISTED, listed
from stqla.graphs import postorder
from stqla.ir.nodes import Typed

MOST_SLOTS = 6  # of a state whose matrix is written out
MOST_READS = 8  # of a memory whose equations are written out
MEANINGS = {
    "scan": "a scan can take many steps at once",
    "chunks": "matrix products can take a chunk of steps at once",
    "none": "each step waits for the last",
}

Sections = list[tuple[str, list[str]]]
"""Titles, each with its lines."""


class Blame(NamedTuple):
    missed: str  # the form that a loop does not have
    term: Typed
    reason: str  # which goes on from the term


def heading(loop: LoopFacts) -> str:
    return f"Loop of {listed(loop.blocks)}: {loop.kind}"


def rows(
    report: Findings, loop: LoopFacts, schedules: Mapping[str, str], notation: Notation
) -> list[tuple[str, str]]:
    """The loop's algebra as a table of two columns, with a title beside the first of its lines."""

    def equations(sides: Iterable[Equation]) -> list[str]:
        return [notation.equation(left, right) for left, right in sides]

    chunk = chunked(report, loop)
    matrix = chunk.transition(notation) if chunk else ""
    summary = notation.prose(_summary(loop))
    sections = [("Transition", [notation.math(matrix), summary] if matrix else [summary])]
    sections += _recurrence(loop.recurrence, notation) if loop.recurrence else []
    ranges, is_complex = loop.gradient.ranges, report.algebra.complex.is_complex
    derivatives = [
        notation.derivative(name, state, entry, ranges[entry], is_complex(entry))
        for name, row in loop.gradient.jacobian.items()
        for state, entry in row.items()
    ]
    offsets = loop.recurrence.offsets.values() if loop.recurrence else ()
    where = _abbreviations(report.algebra, [*ranges, *offsets])
    sections += [("Jacobian", derivatives), ("where", equations(where))]
    if chunk:
        where = _abbreviations(chunk.algebra, [*chunk.names, *(right for _, right in chunk.step)])
        where += [(name, expr) for expr, name in chunk.names.items()]
        notes = map(notation.prose, _notes(chunk))
        sections.append(("As a memory", equations(chunk.step + where)))
        sections.append(("In a chunk", [*equations(chunk.chunk), *notes]))
    sections.append(("Schedule", [notation.prose(_schedule(loop, schedules))]))
    return [
        ("" if at else title, line) for title, lines in sections for at, line in enumerate(lines)
    ]


def chunked(report: Findings, loop: LoopFacts) -> ChunkedEquations | None:
    memory = loop.memory if loop.parallel == "chunks" else None
    if memory is None or len(memory.forms.reads) > MOST_READS:
        return None
    return ChunkedEquations(report.core_algebra, memory)


def _summary(loop: LoopFacts) -> str:
    key = listed(sorted(axis for _, (axis, _) in loop.claim.key))
    return f"{loop.transition}{f' along {key}' if key else ''}, so {MEANINGS[loop.parallel]}"


def _recurrence(recurrence: Recurrence, notation: Notation) -> Sections:
    steps = []
    for name, row in recurrence.rows.items():
        terms = [entry * state for state, entry in row.items()]
        if recurrence.offsets[name] != 0 or not terms:
            terms.append(recurrence.offsets[name])
        steps.append(notation.equation(Symbol(name), Add(*terms, evaluate=False)))
    if recurrence.width == 1:
        A, b = (notation.math(notation.show(each[0])) for each in (recurrence.A, recurrence.b))
        closed_form = notation.equation(*recurrence.closed_form.args)
        return [("Step", steps), ("A", [A]), ("b", [b]), ("Closed form", [closed_form])]

    # A long delay has too many slots to make a list of them all.
    slots = (
        f"{name}[t-{back}]" if back else name
        for name, longest in recurrence.longest.items()
        for back in range(longest)
    )
    held = listed(islice(slots, MOST_LISTED), count=recurrence.width)
    vector = notation.prose(f"v[t] = A[t] v[t-1] + b[t], where v holds {held}")
    sections = [("Step", steps), ("As a vector", [vector])]
    if recurrence.width <= MOST_SLOTS:
        b = notation.math(f"({', '.join(map(notation.show, recurrence.b))})")
        sections += [("A", notation.matrix(recurrence.A)), ("b", [b])]
    return [*sections, ("Closed form", [notation.math(notation.product_of_matrices)])]


def _abbreviations(algebra: Algebra, shown: list[Expr]) -> list[Equation]:
    """The made-up names in some expressions, each with its definition and after those it reads."""
    definitions = algebra.definitions

    def made_up(expr: Expr) -> list[Symbol]:
        defined = (s for s in expr.free_symbols if s in definitions)
        return sorted((s for s in defined if s.name not in algebra.cell.equations), key=str)

    first = [symbol for expr in shown for symbol in made_up(expr)]
    return [(s, definitions[s]) for s in postorder(first, lambda s: made_up(definitions[s]))]


def _notes(chunk: ChunkedEquations) -> list[str]:
    found = ["The steps of a chunk count from 1, and the state is formed only at the last."]
    if chunk.gate != 1:
        found.append(f"Γ(s, t) is the product of {PLAIN.show(chunk.gate)} over the steps s+1 to t.")
    if looped := [chunk.reads[read].name for read in chunk.memory.looped]:
        found.append(f"One triangular system gives {listed(looped)} at all its steps.")
    return found


def _schedule(loop: LoopFacts, schedules: Mapping[str, str]) -> str:
    """How the loop will run. Only the compiler can tell whether chunks pay at some sizes."""
    if loop.parallel == "chunks":
        return schedules.get(loop.states[0], "in chunks if the compiler finds them faster")
    is_matrix = len(loop.claim.delay.axes) > 1
    return schedules.get(loop.states[0], "step by step") if is_matrix else "step by step"


def conclusion(loop: LoopFacts) -> str:
    if not loop.stable:
        return f"A bound on the gradient through time is not proved: {loop.gradient.reason}."
    given = f", given {listed(loop.assumes, most=len(loop.assumes))}" if loop.assumes else ""
    return f"The gradient through time cannot grow{given}: {loop.gradient.reason}."


def blame(loop: LoopFacts) -> Blame | None:
    """Why a loop misses the next better transition, or misses chunks."""
    if (node := loop.claim.blamed) is not None:
        if loop.transition == "nonlinear":
            return Blame("Not affine", node, "is not linear in the state")
        reason = "mixes coordinates at full rank" if mixes(node) else "moves coordinates"
        return Blame("Not a diagonal plus terms of rank one", node, reason)
    fault = loop.obstacle
    if fault is None or (loop.parallel == "scan" and len(loop.claim.delay.axes) < 2):
        return None
    return Blame("Not a single matrix of gates and outer products", fault.node, fault.reason)
