"""`stqla explain` as a LaTeX document. It needs only amsmath and longtable."""

from collections.abc import Iterable, Mapping

from stqla.analysis.findings import Findings, LoopFacts
from stqla.analysis.proofs import Chain
from stqla.display import explanation, loops, verdict
from stqla.display.notation import LATEX
from stqla.display.words import listed, location, named
from stqla.ir.latex import equations
from stqla.ir.nodes import Typed

MOST_NAMED = 40  # values in the row of one stage
_PREAMBLE = r"""\documentclass{article}
\usepackage{amsmath,longtable}
\setlength{\parindent}{0pt}
\addtolength{\textwidth}{4cm}
\addtolength{\oddsidemargin}{-2cm}
\renewcommand{\arraystretch}{1.3}
\begin{document}"""

_prose, _math = LATEX.prose, LATEX.math


def document(report: Findings, schedules: Mapping[str, str]) -> str:
    sides = (row.split("&", 1) for row in equations(report.cell))
    stages = [
        (title, listed((named(report, n) for n in values), most=MOST_NAMED))
        for title, values in explanation.stages(report)
    ]
    depths = [
        (name, str(route.depth), explanation.route_text(report, route.values))
        for name, route in report.routes.items()
    ]
    parts = [
        _PREAMBLE,
        rf"\section*{{{_prose(verdict.headline(report))}}}",
        _table(r"r@{\ }p{.8\textwidth}", (map(_math, pair) for pair in sides)),
        f"A layer has {_math(LATEX.show(explanation.parameter_count(report.cell)))} parameters.",
        _prose_table(r"lp{.7\textwidth}", stages),
        *_argument(report),
        *(part for loop in report.loops for part in _loop(report, loop, schedules)),
        r"\subsection*{Depth, in matrices}",
        _prose_table(r"llp{.65\textwidth}", depths),
        r"\end{document}",
    ]
    return "\n\n".join(parts)


def _table(columns: str, rows: Iterable[Iterable[str]]) -> str:
    """The last column is a paragraph, so that its lines break."""
    lines = [rf"\begin{{longtable}}[l]{{{columns}}}"]
    for *first, last in rows:
        # The braces keep a row that starts with `[` or `*` from joining the end of the one before.
        lines.append(rf"{{}}{' & '.join(first)} & \raggedright {last} \tabularnewline")
    return "\n".join([*lines, r"\end{longtable}"])


def _prose_table(columns: str, rows: Iterable[Iterable[str]]) -> str:
    return _table(columns, (map(_prose, row) for row in rows))


def _argument(report: Findings) -> list[str]:
    parts = []
    if typing := report.typing:
        rows = verdict.derivation(report, typing)
        rows += [(name, kind, "") for name, kind in verdict.signatures(report, typing).items()]
        parts += [r"\subsection*{Derivation}", _prose_table(r"llp{.55\textwidth}", rows)]
        parts.append(_prose(f"Types, upstream first: {', '.join(typing.names)}."))
    if report.refutation:
        parts.append(r"\subsection*{Refutation}")
        for number, case in enumerate(report.refutation.cases[: verdict.MOST_CASES], 1):
            parts.append(_prose(f"({number}) {verdict.case_heading(report, case)}."))
            if isinstance(case, Chain):
                labels = verdict.chain_labels(report, case)
                places = [(_line(report, n), named(report, n), caption) for n, caption in labels]
                parts.append(_prose_table(r"llp{.45\textwidth}", places))
        parts += map(_prose, verdict.dense_headings(report))
        if report.repair:
            parts.append(_prose(f"A repair: {verdict.remedy(report)}."))
    return parts


def _loop(report: Findings, loop: LoopFacts, schedules: Mapping[str, str]) -> list[str]:
    parts = [
        rf"\subsection*{{{_prose(loops.heading(loop))}}}",
        _table(r"lp{.78\textwidth}", loops.rows(report, loop, schedules, LATEX)),
        _prose(loops.conclusion(loop)),
    ]
    if blame := loops.blame(loop):
        term = f"{named(report, blame.term)} ({_line(report, blame.term)})"
        parts.append(_prose(f"{blame.missed}: {term} {blame.reason}."))
    return parts


def _line(report: Findings, node: Typed) -> str:
    file, line = location(report, node)
    return f"{file}:{line}" if file else f"line {line}"
