"""Spells names, comments and numbers in C. All that comes from a user passes through here."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from stqla.step.value import Shape

COLUMNS = 100
LONGEST_NAME = 48  # C99 tells names apart by their first 63 characters.
WIDEST = 16  # the most lanes that a build may have
COMMENT_MARKS = len("/*  */")
TABLE_MARGIN = 6  # columns, for the indentation and the braces


def _ascii(text: str) -> str:
    """Greek letters are spelled out, accents are dropped, and other characters become numbers."""

    def spelled(match: re.Match[str]) -> str:
        name = unicodedata.name(match[0], "")
        if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name):
            return greek[2].lower() if greek[1] == "SMALL" else greek[2].title()
        return "" if unicodedata.combining(match[0]) else f"u{ord(match[0]):04x}"

    return re.sub(r"[^ -~\n]", spelled, unicodedata.normalize("NFKD", text))


class CNames:
    """Gives out each name once, in letters, digits and single underscores.

    What a user chose could be a keyword or a macro, so callers put a word of their own beside it.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def new(self, wanted: str) -> str:
        words = re.findall("[A-Za-z0-9]+", _ascii(wanted))
        name = stem = "_".join(words)[:LONGEST_NAME].rstrip("_")
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 1
        return name


def comment(text: str) -> list[str]:
    lines = _harmless(text).split("\n")
    width = COLUMNS - COMMENT_MARKS
    first, *rest = (part for line in lines for part in textwrap.wrap(line, width) or [""])
    if not rest:
        return [remark(first)]
    return [f"/* {first}", *(f" * {line}".rstrip() for line in rest), " */"]


def remark(text: str) -> str:
    """A comment of one line."""
    return f"/* {' '.join(_harmless(text).split())} */"


def described(name: str, axes: Shape) -> str:
    """A name and its axes, for a comment."""
    sizes = ", ".join(str(a.size) if a.name[:1] == "#" else f"{a.name} = {a.size}" for a in axes)
    return f"{name}: {sizes}" if axes else name


def _harmless(text: str) -> str:
    """Nothing in it can end a comment, start another, form a trigraph, or join two lines."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", _ascii(text).replace("\\", "|"))


def wrapped(line: str) -> list[str]:
    """Breaks a long line of code after commas and operators, within the fewest brackets."""
    lines, margin = [], " " * (len(line) - len(line.lstrip()) + 4)
    while len(line) > COLUMNS:
        ends = [m.end() for m in re.finditer(r"[,+*/?:=-] ", line[: COLUMNS + 1])]
        if not (ends := [end for end in ends if end > max(len(margin), COLUMNS / 3)]):
            break
        end = min(reversed(ends), key=lambda end: (_depth(line[:end]), line[end - 2] in "*/"))
        lines.append(line[:end].rstrip())
        line = margin + line[end:]
    return [*lines, line]


def _depth(code: str) -> int:
    return sum(map(code.count, "([")) - sum(map(code.count, ")]"))


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def times(size: int) -> str:
    """What follows an expression to multiply it by the size."""
    return f" * {size}" if size > 1 else ""


def padded(size: int) -> str:
    """An expression for the size, rounded up to whole vectors of the build."""
    return f"PAD({size})" if size % WIDEST else str(size)


def round_up(size: int, unit: int = WIDEST) -> int:
    return -(-size // unit) * unit


def literal(number: float) -> str:
    with np.errstate(over="ignore"):
        return _literals(np.array([number], np.float32))[0]


def _literals(array: np.ndarray) -> list[str]:
    """Each float has the fewest digits that give its exact value."""
    if array.dtype.kind != "f":
        return [*map(hex if array.dtype == np.uint16 else str, array.tolist())]
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    with np.printoptions(legacy=False):
        return [special.get(text) or f"{text}f" for text in array.astype(str).tolist()]


def table(declaration: str, array: np.ndarray) -> list[str]:
    """A constant array. Where its last dimension is declared longer, C fills it with zeros."""
    if array.size == 1:
        return [f"static const {declaration} = {{{_literals(array)[0]}}};"]
    return [f"static const {declaration} = {{", *indented(_entries(array)), "};"]


def _entries(array: np.ndarray) -> Iterator[str]:
    """The lines of an initialiser, with braces round each part of an outer dimension."""
    if array.ndim == 1:
        words = _literals(array)
        step = (COLUMNS - TABLE_MARGIN) // (max(map(len, words)) + len(", "))
        yield from (", ".join(words[at : at + step]) + "," for at in range(0, len(words), step))
        return
    for part in array:
        first, *rest = _entries(part)
        lines = [f"{{{first}", *(f" {line}" for line in rest)]
        yield from (*lines[:-1], f"{lines[-1].rstrip(',')}}},")
