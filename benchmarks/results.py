"""Targets, and a suite's results as plain data that prints as Markdown and saves as JSON."""

from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean

from stqla.measure import Shape

MET, MISSED, UNKNOWN = "yes", "**no**", "not measured"


class Goal:
    """A bound on a column: on its value in `each` row, on its geometric `mean`, or on both.

    `where` chooses the rows, by a value or a range of widths. `by` judges each of a key's values
    apart.
    """

    def __init__(self, sign, column, each=None, mean=None, by=None, **where):
        self.sign, self.column, self.by, self.where = sign, column, by, where
        self.each, self.mean = each, mean

    def judge(self, rows):
        """A line for each bound, with what was measured."""
        groups = {}
        for row in filter(self._covers, rows):
            groups.setdefault(row.get(self.by), []).append(row)
        for group, members in groups.items():
            chosen = [f"{key.replace('_', ' ')} {show(each)}" for key, each in self.where.items()]
            label = ", ".join([self.column, *chosen, *([show(group)] if group else [])])
            if self.mean is not None:
                yield self._line(f"{label}: mean", self.mean, mean_of(members, self.column))
            if self.each is not None:
                of_many = f": worst of {len(members)}" * (len(members) > 1)
                yield self._line(label + of_many, self.each, self._worst(members))

    def _covers(self, row):
        """A row that lacks a key has failed, and might have been among the chosen."""
        return all(
            row["shape"].width in wanted if key == "width" else row.get(key, wanted) == wanted
            for key, wanted in self.where.items()
        )

    def _worst(self, rows):
        """One row can show that a target is missed, but it takes all of them to meet it.

        A row that lacks the column may still give a limit on it, which can show only a miss.
        """
        found = [row.get(self.column, row.get(f"{self.column} at best")) for row in rows]
        worst = (min if self.sign == "≥" else max)(filter(_known, found), default=None)
        complete = all(self.column in row for row in rows)
        return worst if complete or self._verdict(self.each, worst) == MISSED else None

    def _verdict(self, bound, found):
        if found is None:
            return UNKNOWN
        return MET if (found >= bound if self.sign == "≥" else found <= bound) else MISSED

    def _line(self, label, bound, found):
        line = {"measure": label, "target": f"{self.sign} {bound:g}", "measured": found}
        return line | {"met": self._verdict(bound, found)}


at_least, at_most = partial(Goal, "≥"), partial(Goal, "≤")


def _known(value):
    return value is not None


def mean_of(rows, column="speed-up"):
    """A row that lacks the column leaves the mean unknown, as it might have been the worst."""
    found = [row.get(column) for row in rows]
    return geometric_mean(found) if found and None not in found else None


@dataclass
class Results:
    about: str
    rows: list[dict] = field(default_factory=list)
    targets: list[dict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: int = 0  # the cases that failed or were left out

    def __post_init__(self):
        for row in self.rows:
            if "shape" in row:  # JSON makes a list of it.
                row["shape"] = Shape(*row["shape"])

    def __str__(self):
        notes = "\n".join(f"- {note}" for note in dict.fromkeys(self.notes))
        parts = self.about, markdown(self.rows), markdown(self.targets), notes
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
    if isinstance(value, range):
        return f"{value[0]} to {value[-1]}"
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
    return "" if value is None else str(value)
