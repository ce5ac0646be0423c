"""Faults in a cell, as values that know where they are in the source."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import inf
from os.path import dirname, join
from typing import NamedTuple

UNNAMED = "<cell>"  # stands for the file when the source is a string
MOST_SHOWN = 20  # faults in one message
MOST_OF_A_CYCLE = 10  # links of a cycle that a message shows
WIDEST_LINE = 160  # characters of a source line in a message

# A name gets a suggestion if it is this many slips from a known one: one for every four letters.
MOST_SLIPS, LETTERS_PER_SLIP = 2, 4
LONGEST_NAME = 100  # A longer name gets no suggestion.
MOST_SUGGESTIONS = 50  # Each one compares every name, and only the first faults are shown anyway.

# In a cell's text, each file that it uses follows a heading with the paths that it is known by.
HEADING = re.compile(r'===((?: "[^"\n]*")+)')
IN_CATALOG = "<catalog>/"  # starts the path of a catalog entry

_DIGIT = re.compile(r"\d")
# Whoever writes one of these means it, though it is a letter away from a function that we have.
_OTHER_FUNCTIONS = frozenset(
    """acos asin atanh cbrt celu cond conv cosh crelu erfc erfcx fmax fmin glu iscomplex isin long
    prelu rrelu selu sinc sinh slogdet softmin sort vdot""".split()  # noqa: SIM905
)


class Span(NamedTuple):
    """A stretch of source. Lines and columns count from 1, and the end column is exclusive.

    Each call writes out a new copy of a function or a cell. `copy` numbers those from 1, so that
    one place in the source has a different span in each.
    """

    line: int
    column: int
    end_line: int
    end_column: int
    copy: int = 0
    call: "Span | None" = None  # the outermost of the calls that led to the copy

    def to(self, last: "Span") -> "Span":
        return Span(self.line, self.column, last.end_line, last.end_column, self.copy, self.call)

    @property
    def place(self) -> "Span":
        """Where it was written, whichever copy it is in."""
        return Span(*self[:4])


Label = tuple[Span, str]


class Diagnostic(NamedTuple):
    """One fault: its cause, where it is, other places that bear on it, and what to do."""

    message: str
    span: Span | None = None
    help: str = ""
    labels: tuple[Label, ...] = ()

    def render(self, text: str, file: str, severity: str = "error") -> str:
        if self.span is None:
            parts = [self.message if file == UNNAMED else f"{file}: {severity}: {self.message}"]
        else:
            labelled = any(span == self.span for span, _ in self.labels)
            labels = self.labels if labelled else ((self.span, ""), *self.labels)
            if self.span.call and all(span != self.span.call for span, _ in labels):
                labels += ((self.span.call, "in this call"),)
            home, line = file_and_line(text, file, self.span)
            place = f"{home}:{line}:{self.span.column}"
            parts = [f"{place}: {severity}: {self.message}", annotate(text, labels, file, home)]
        if self.help:
            parts.append(f"  help: {self.help}")
        return "\n".join(parts)


class CellError(ValueError):
    """One or more faults in a cell. `file`, `line`, `column` and `message` are the first one's."""

    def __init__(self, *faults: Diagnostic | str, text: str = "", file: str = UNNAMED) -> None:
        super().__init__(*faults)
        found = (Diagnostic(fault) if isinstance(fault, str) else fault for fault in faults)
        self.faults = distinct(found)
        self.text, self.main_file = text, file
        self.message, span = self.faults[0].message, self.faults[0].span
        self.line: int | None
        self.file, self.line = file_and_line(text, file, span) if span else (file, None)
        self.column = span.column if span else None

    def __str__(self) -> str:
        parts = [fault.render(self.text, self.main_file) for fault in self.faults[:MOST_SHOWN]]
        if len(self.faults) > MOST_SHOWN:
            parts.append(f"... and {len(self.faults) - MOST_SHOWN} more errors")
        return "\n\n".join(parts)


class CellWarning(UserWarning):
    """Something in a cell that is valid but probably not meant."""


def fault(message: str, span: Span | None = None, help: str = "", *labels: Label) -> CellError:
    """An error without its source text. The caller that has the text raises it again with that."""
    return CellError(Diagnostic(message, span, help, labels))


def distinct(faults: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """The faults in source order, with those in a function or a cell shown for one call only."""
    first_copy: dict[Span, Span] = {}
    return tuple(
        found
        for found in sorted(dict.fromkeys(faults), key=lambda found: found.span or ())
        if not found.span or first_copy.setdefault(found.span.place, found.span) == found.span
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def spell_cycle(names: Sequence[str]) -> str:
    """`a -> b -> a`, from those three names. The middle of a long cycle is left out."""
    if len(names) > MOST_OF_A_CYCLE + 1:
        names = [*names[:MOST_OF_A_CYCLE], "...", names[-1]]
    return " -> ".join(names)


def suggest(name: str, known: Iterable[str]) -> str:
    """Advice if the name looks like a slip for exactly one known name. Otherwise it is empty."""
    typed = name.casefold()
    if len(name) > LONGEST_NAME or typed in _OTHER_FUNCTIONS:
        known = [other for other in known if other.casefold() == typed]
    slips = {other: _slips(typed, other.casefold()) for other in known if other != name}
    fewest = min(slips.values(), default=inf)
    best = [other for other in slips if slips[other] == fewest < inf]
    # Swapped letters are the likeliest slip.
    best = [other for other in best if sorted(other.casefold()) == sorted(typed)] or best
    return f"did you mean `{best[0]}`?" if len(best) == 1 else ""


def _slips(typed: str, meant: str) -> float:
    """The edits from one name to the other, or infinity if they cannot be an accident."""
    # Names that differ in a digit, or are as short as `Wq` and `Wk`, differ on purpose.
    letters = max(len(word.rpartition(".")[2]) for word in (typed, meant))
    allowed = min(letters // LETTERS_PER_SLIP, MOST_SLIPS)
    if abs(len(typed) - len(meant)) > allowed or _DIGIT.findall(typed) != _DIGIT.findall(meant):
        return inf
    if not allowed and sorted(typed) == sorted(meant):  # Even a short name may have a swap.
        allowed = 1
    return _edits(typed, meant, allowed)


def _edits(a: str, b: str, most: int) -> float:
    """How many letters are added, lost, changed or swapped. Past `most` it gives infinity."""
    if a == b or not most:
        return 0 if a == b else inf
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return 1 + min(_edits(*rest, most - 1) for rest in rests)


def file_and_line(text: str, file: str, span: Span) -> tuple[str, int]:
    """The file that a span is in, and its line there. `text` is a cell's, and `file` its own."""
    headings = _headings(text)
    if not (before := bisect_left(headings, (span.line,))):
        return file, span.line
    line, path = headings[before - 1]
    if path.startswith(IN_CATALOG):
        return path.removeprefix(IN_CATALOG), span.line - line
    return join(dirname(file), path), span.line - line


@lru_cache(maxsize=8)
def _headings(text: str) -> list[tuple[int, str]]:
    """The line and the first path of each heading."""
    found = map(HEADING.fullmatch, text.split("\n"))
    return [(line, each[1].split('"')[1]) for line, each in enumerate(found, 1) if each]


def annotate(text: str, labels: Iterable[Label], file: str = UNNAMED, shown_in: str = "") -> str:
    """The numbered source lines that the labels are on, with each span underlined and captioned.

    The lines of the file `shown_in`, by default the main one, come first. Those of any other file
    follow its name.
    """
    lines, current = text.split("\n"), shown_in or file
    rows: dict[int, list[Label]] = {}
    for span, caption in dict.fromkeys((span.place, caption) for span, caption in labels):
        rows.setdefault(span.line, []).append((span, caption))
    places = {number: file_and_line(text, file, row[0][0]) for number, row in rows.items()}
    margin = len(str(max((line for _, line in places.values()), default=0))) + 2
    shown = []
    for number in sorted(rows, key=lambda number: (places[number][0] != current, number)):
        row, (home, own_number) = rows[number], places[number]
        if home != current:
            shown.append(f"  in {(current := home)}:")
        line = lines[number - 1].rstrip() if number <= len(lines) else ""
        start = max(0, row[0][0].column - WIDEST_LINE // 2) if len(line) > WIDEST_LINE else 0
        window = "".join(c if c.isprintable() else " " for c in line[start : start + WIDEST_LINE])
        shown.append(f"{own_number:>{margin}} | {window}")
        for span, caption in row:
            first = max(0, span.column - 1 - start)
            last = max(0, span.end_column - 1 - start) if span.end_line == number else len(window)
            marks = " " * _width(window[:first]) + "^" * max(1, _width(window[first:last]))
            shown.append(f"{'':>{margin}} | {marks} {caption}".rstrip())
    return "\n".join(shown)


def _width(text: str) -> int:
    """The columns that a terminal gives to the text: none to an accent, two to a wide letter."""
    spacing = [c for c in text if not unicodedata.combining(c)]
    return len(spacing) + sum(unicodedata.east_asian_width(c) in "WF" for c in spacing)
