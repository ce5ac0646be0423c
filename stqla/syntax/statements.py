"""Splits a file into statements, so that a fault in one leaves the others readable."""

import re
from collections.abc import Iterator

KEYWORDS = ("cell", "param", "buffer", "const", "size", "init", "assume", "def", "use")
CONTINUES = tuple("+-−*⊙∘/%@<>≤≥≠=→,:")  # A line that ends with one of these is not finished.

# In `size per G`, the word `size` is no keyword: it is a space, on the second line of a shape.
_KEYWORD = re.compile(rf'\s*(({"|".join(KEYWORDS)})\s+(?!per\s+[\w(])\w|use\s*")')
_PATH = re.compile(r'\s*use\s*"[^"]*"')
# A `name =` that may be a keyword argument, any other lone `=`, or a bracket.
_MARKS = re.compile(r"(?P<keyword>(?<=[(,])\s*[^\s()\[\],=<>!]+\s*=(?!=))|(?<![<>=!])=(?!=)|[][()]")


def statements(text: str) -> Iterator[tuple[int, str]]:
    """Each statement's first line number, and its text."""
    lines = list(map(without_comment, text.split("\n")))
    # What is inside a path opens no bracket and assigns nothing.
    code = ["use _" if _PATH.match(line) else line for line in lines]
    assignments = _assignments(code)
    start, depth, assigned = None, 0, False
    for number, line in enumerate(code):
        if not line:
            continue
        assigns = number in assignments
        # A statement left unfinished must not swallow the sound ones after it.
        if start is not None and ((assigned and assigns) or _KEYWORD.match(line)):
            yield start + 1, "\n".join(lines[start:number])
            start = None
        if start is None:
            start, depth, assigned = number, 0, False
        assigned |= assigns
        depth += line.count("(") + line.count("[") - line.count(")") - line.count("]")
        if depth <= 0 and not line.endswith(CONTINUES):
            yield start + 1, "\n".join(lines[start : number + 1])
            start = None
    if start is not None:
        yield start + 1, "\n".join(lines[start:])


def without_comment(line: str) -> str:
    path = _PATH.match(line)
    comment = line.find("#", path.end() if path else 0)
    return (line if comment < 0 else line[:comment]).rstrip()


def _assignments(lines: list[str]) -> set[int]:
    """The lines that assign something. `eps=` is an argument only if its bracket is ever closed."""
    text = "\n".join(lines)
    found: set[int] = set()
    brackets: list[list[int]] = []  # for each that is open, the lines of its keywords
    number = end = 0
    for mark in _MARKS.finditer(text):
        number += text.count("\n", end, mark.end())
        end = mark.end()
        if mark["keyword"] and brackets:
            brackets[-1].append(number)
        elif mark[0].endswith("="):
            found.add(number)
        elif mark[0] in "([":
            brackets.append([])
        elif brackets:
            brackets.pop()
    return found.union(*brackets)
