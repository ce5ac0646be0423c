"""How a cell's values are named to a reader."""

from collections.abc import Iterable
from itertools import accumulate

from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed

MOST_LISTED = 12  # words in a list, before the rest are only counted
SHORTEST_TEXT = 8  # characters to which the source of a value may be cut


def named(cell: Cell, node: Typed, width: int = 40) -> str:
    """A value's name if it has one, and otherwise its source."""
    return node.name if node.op in ("input", "param", "equation") else written(cell, node, width)


def written(cell: Cell, node: Typed, width: int) -> str:
    """The source of a value on one line, and for an equation the whole statement."""
    if node.op == "equation":
        left = f"{node.name} = "
        return left + named(cell, cell.equations[node.name].expr, width - len(left))
    line, column, end_line, end_column = node.span[:4]
    rows = cell.lines[line - 1 : min(end_line, line + width)]
    if len(rows) == end_line - line + 1:
        rows[-1] = rows[-1][: end_column - 1]
    rows[0] = rows[0][column - 1 :]
    # Only the start of a long row is read, so that quoting every value of it is not quadratic.
    text = " ".join(word for row in rows for word in row[: 4 * width].split("#")[0].split())
    if text[0] + text[-1] == "()" and _balanced(text[1:-1]):
        text = text[1:-1]
    return text if len(text) <= width else text[: max(width, SHORTEST_TEXT) - 3] + "..."


def _balanced(text: str) -> bool:
    return min(accumulate(((c == "(") - (c == ")") for c in text), initial=0)) == 0


def mixer(node: Typed) -> str:
    """The matrix or function by which a node mixes coordinates."""
    return node.matrix if node.op == "matmul" else node.op


def listed(words: Iterable[str], most: int = MOST_LISTED, count: int = 0) -> str:
    """The distinct words, as "a, b and c". If they are only the first ones, `count` counts all."""
    found = list(dict.fromkeys(words))
    if (count := count or len(found)) > most:
        found[most - 1 :] = [f"{count - most + 1} more"]
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def table(rows: Iterable[Iterable[str]], indent: int = 2) -> list[str]:
    """Lines with the columns aligned."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(" " * indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]
