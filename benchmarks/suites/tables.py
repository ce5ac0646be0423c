"""A suite's results, as plain data that prints as Markdown and saves as JSON."""

import operator
from dataclasses import dataclass, field


@dataclass
class Table:
    title: str
    method: str
    rows: list[dict] = field(default_factory=list)
    targets: list[dict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    summary: list[dict] = field(default_factory=list)  # what the manual shows, if not the rows

    def at_least(self, measure, target, found):
        self._target(measure, "≥", target, found, operator.ge)

    def at_most(self, measure, target, found):
        self._target(measure, "≤", target, found, operator.le)

    def _target(self, measure, sign, target, found, meets):
        verdict = "not measured" if found is None else "yes" if meets(found, target) else "**no**"
        row = {"measure": measure, "target": f"{sign} {target:g}", "measured": found}
        self.targets.append(row | {"met": verdict})

    def note(self, text):
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self):
        notes = "\n".join(f"- {note}" for note in self.notes)
        parts = [
            f"## {self.title}",
            self.method,
            markdown(self.targets),
            markdown(self.summary),
            markdown(self.rows),
            notes,
        ]
        return "\n\n".join(filter(None, parts)) + "\n"


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if not columns:
        return ""
    lines = [columns, *([show(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def show(value):
    if isinstance(value, dict):
        return "; ".join(f"{name} {show(each)}" for name, each in value.items())
    if isinstance(value, list):  # a shape, back from JSON
        return str(tuple(value))
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
