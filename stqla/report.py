"""`check` and its report: what the analysis finds, with the ways to show it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from stqla.analysis.findings import Findings
from stqla.catalog import CellLike, load
from stqla.display import as_json, explanation, latex, verdict


def check(cell: CellLike, name: str | None = None) -> "Report":
    """Judges a cell, a catalog name or a file. If the file has several cells, `name` picks one."""
    return Report(load(cell, name))


class Report(Findings):
    """What is known about a cell. It has the fields of `check --json`, and prints as the proof."""

    def to_json(self) -> dict[str, Any]:
        """This cell's object in `check --json`."""
        return as_json.report(self)

    def explain(
        self, sizes: Mapping[str, int] | None = None, schedules: Mapping[str, str] | None = None
    ) -> str:
        """The text of `stqla explain`. With `sizes`, the parameter count is a number.

        `schedules` says how the compiler runs each state that may be chunked.
        """
        return explanation.text(self, sizes or {}, schedules or {})

    def latex(self, schedules: Mapping[str, str] | None = None) -> str:
        """A LaTeX document with the equations, the derivation and the algebra."""
        return latex.document(self, schedules or {})

    def draw(self, path: str | PathLike[str]) -> None:
        """Saves the dataflow diagram, in the format that the suffix names: svg, png or pdf."""
        from stqla.display import diagram  # Matplotlib is slow to import.

        diagram.save(self, path)

    def __str__(self) -> str:
        return verdict.text(self)

    def __repr__(self) -> str:
        return f"<{verdict.headline(self)}>"

    def _repr_html_(self) -> str:
        from stqla.display import diagram

        return diagram.html(self)
