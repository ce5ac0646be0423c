"""A report as a LaTeX document. It needs only amsmath and longtable."""

import re
from collections.abc import Iterable, Mapping

from stqla.analysis.findings import Findings, LoopFacts
from stqla.analysis.proofs import Chain
from stqla.display import explanation, transitions, verdict
from stqla.display.formulas import tex, tex_block
from stqla.display.words import listed, location, named
from stqla.ir.latex import aligned, equations, tex_name
from stqla.ir.nodes import Typed

MOST_NAMED = 40  # values in the row of one stage


def _prose(text: str) -> str:
    """Text that may quote a cell. None of it can become a command."""

    def escape(match: re.Match[str]) -> str:
        c = match[0]
        known = {"->": r"\to", "⊙": r"\odot", "∘": r"\circ", "−": "-", "\\": r"\backslash"}
        if c in known or c in "<>":
            return f"${known.get(c, c)}$"
        return rf"\{c}{{}}" if c.isascii() else f"${tex_name(c)}$"

    return re.sub(r"->|[\\{}$&#%_^~<>]|[^\x00-\x7f]", escape, text.replace("`", ""))


def _table(columns: str, rows: Iterable[Iterable[str]]) -> str:
    body = "".join("{}" + " & ".join(map(_prose, row)) + " \\\\\n" for row in rows)
    return f"\\begin{{longtable}}[l]{{{columns}}}\n{body}\\end{{longtable}}"


def latex(report: Findings, schedules: Mapping[str, str]) -> str:
    stages = [
        (title, listed((named(report, n) for n in values), most=MOST_NAMED))
        for title, values in explanation.pieces(report)
    ]
    depths = [
        (name, str(route.depth), explanation.route_text(report, route.values))
        for name, route in report.routes.items()
    ]
    parts = [
        "\\documentclass{article}\n\\usepackage{amsmath,longtable}\n\\allowdisplaybreaks\n"
        "\\setlength{\\parindent}{0pt}\n\\begin{document}",
        rf"\section*{{{_prose(verdict.headline(report))}}}",
        aligned(equations(report.cell)),
        f"A layer has ${tex(explanation.parameter_count(report.cell))}$ parameters.",
        _table(r"lp{.7\textwidth}", stages),
        *_argument(report),
        *(part for loop in report.loops for part in _loop(report, loop, schedules)),
        r"\subsection*{Depth, in matrices}",
        _table(r"llp{.65\textwidth}", depths),
        r"\end{document}",
    ]
    return "\n\n".join(parts)


def _argument(report: Findings) -> list[str]:
    parts = []
    if report.typing:
        rows = verdict.derivation(report, report.typing)
        rows += [
            (name, kind, "") for name, kind in verdict.signatures(report, report.typing).items()
        ]
        parts += [r"\subsection*{Derivation}", _table(r"llp{.65\textwidth}", rows)]
        parts.append(_prose(f"Types, upstream first: {', '.join(report.typing.names)}."))
    if report.refutation:
        parts.append(r"\subsection*{Refutation}")
        for number, case in enumerate(report.refutation.cases[: verdict.MOST_CASES], 1):
            parts.append(_prose(f"({number}) {verdict.case_heading(report, case)}."))
            if isinstance(case, Chain):
                labels = verdict.chain_labels(report, case)
                places = [(_line(report, n), named(report, n), c) for n, c in labels]
                parts.append(_table(r"llp{.55\textwidth}", places))
        parts += map(_prose, verdict.dense_headings(report, report.refutation.circuits))
        parts += [_prose(f"A repair: {verdict.remedy(report)}.")] if report.repair else []
    return parts


def _line(report: Findings, node: Typed) -> str:
    file, line = location(report, node)
    return f"{file}:{line}" if file else f"line {line}"


def _transition(report: Findings, loop: LoopFacts, schedules: Mapping[str, str]) -> list[str]:
    parts = [_prose(f"The transition is {transitions.summary(loop)}.")]
    if equations := transitions.chunked(report, loop):
        if matrix := equations.transition(tex, r"{}^{\top}", r"\operatorname{diag}"):
            parts.append(rf"\[{matrix}\]")
        step = [*equations.step, *explanation.definitions(equations)]
        for title, sides in (("As a memory:", step), ("In a chunk:", equations.chunk)):
            parts += [title, aligned(f"{tex(left)} &= {tex(right)}" for left, right in sides)]
        parts.append(_prose(" ".join(transitions.notes(equations))))
    if blamed := transitions.blame(loop):
        missed, node, does = blamed
        parts.append(_prose(f"{missed}: {named(report, node)} ({_line(report, node)}) {does}."))
    return [*parts, _prose(f"Schedule: {explanation.schedule(loop, schedules)}.")]


def _loop(report: Findings, loop: LoopFacts, schedules: Mapping[str, str]) -> list[str]:
    rows = []
    if recurrence := loop.recurrence:
        for name in recurrence.rows:
            rows.append(f"{tex_block(name)} &= {tex(explanation.update(recurrence, name))}")
        if recurrence.width == 1:
            rows.append(f"{tex(recurrence.closed_form.lhs)} &= {tex(recurrence.closed_form.rhs)}")
        else:
            if recurrence.width <= explanation.MOST_SLOTS:
                rows += [f"A &= {tex(recurrence.A)}", f"b &= {tex(recurrence.b)}"]
            rows.append(r"v_t &= \sum_{s=1}^{t} A_t \cdots A_{s+1} b_s + A_t \cdots A_1 v_0")
    for name, row in loop.gradient.jacobian.items():
        for state, entry in row.items():
            within = str(loop.gradient.ranges[entry]).replace("inf", r"\infty")
            derivative = rf"\frac{{\partial {tex_block(name)}}}{{\partial {tex(state)}}}"
            note = r"\text{, of modulus}" * report.algebra.moduli.is_complex(entry)
            rows.append(rf"{derivative} &= {tex(entry)}{note} \in {within}")
    rows += [f"{tex(s)} &= {tex(e)}" for s, e in explanation.abbreviations(report, loop)]
    heading = rf"\subsection*{{{_prose(f'Loop of {listed(loop.blocks)}: {loop.kind}')}}}"
    bound = _prose(explanation.conclusion(loop))
    return [heading, *[aligned(rows)] * bool(rows), bound, *_transition(report, loop, schedules)]
