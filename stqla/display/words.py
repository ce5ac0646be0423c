"""How a cell's values are named to a reader."""

from collections.abc import Iterable
from itertools import accumulate

from stqla.analysis.findings import Findings
from stqla.analysis.packing.blocks import written_name
from stqla.diagnostics import file_and_line
from stqla.ir.cell import Cell
from stqla.ir.nodes import Const, Join, Typed

MOST_LISTED = 12  # words in a list, before the rest are only counted
SHORTEST_TEXT = 8  # characters to which the source of a value may be cut
LETTERS_PER_OPERATION = 3  # at the least, in source


def named(report: Findings, node: Typed, width: int = 40) -> str:
    """A value's name if it has one, and otherwise its source."""
    return node.name if node.op in ("input", "param", "equation") else written(report, node, width)


def written(report: Findings, node: Typed, width: int) -> str:
    """The source of a value on one line, and for an equation the whole statement."""
    if node.op == "equation":
        left = f"{node.name} = "
        return left + named(report, report.unpacked.reads[node][0], width - len(left))
    # The text of a function's body, or of a packed value, would not say which value is meant.
    quoted = node in report.cell.reads and not node.span.copy
    text = _quote(report.cell, node, width) if quoted else _sketch(node, width)
    return text if len(text) <= width else text[: max(width, SHORTEST_TEXT) - 3] + "..."


def _sketch(root: Typed, width: int) -> str:
    """A value that was written out by the compiler, down to as many operations as could fit."""
    found, inner = [root], []  # breadth first, and where the operands of each one are
    for node in found:
        shown = node.operands[: 1 if node.op == "portion" else width]
        first = len(found)
        found += shown if first < width // LETTERS_PER_OPERATION or node is root else ()
        inner.append(slice(first, len(found)))
    for at, node in reversed(list(enumerate(found))):
        operands = tuple(found[inner[at]])
        if node.operands and not operands:
            found[at] = Const("...", node.axes)
        elif node.op == "portion":
            found[at] = Const(f"{operands[0]}{node.name}", node.axes)
        elif node.op == "gather":
            found[at] = Join("", node.axes, operands)
        else:
            found[at] = node.func(*operands)
    return str(found[0])


def _quote(cell: Cell, node: Typed, width: int) -> str:
    """The text at a node's span, without comments, line breaks or outer brackets."""
    line, column, end_line, end_column = node.span[:4]
    rows = cell.lines[line - 1 : min(end_line, line + width)]
    if len(rows) == end_line - line + 1:
        rows[-1] = rows[-1][: end_column - 1]
    rows[0] = rows[0][column - 1 :]
    # Only the start of a long row is read, so that quoting every value of it is not quadratic.
    text = " ".join(word for row in rows for word in row[: 4 * width].split("#")[0].split())
    if text[0] + text[-1] == "()" and _balanced(text[1:-1]):
        return text[1:-1]
    return text


def _balanced(text: str) -> bool:
    return min(accumulate(((c == "(") - (c == ")") for c in text), initial=0)) == 0


def location(report: Findings, node: Typed) -> tuple[str, int]:
    """The file and the line of a value. The file is empty unless it is one that the cell uses."""
    file, line = file_and_line(report.cell.text, report.cell.file, node.span)
    return "" if file == report.cell.file else file, line


def mixer(node: Typed) -> str:
    """The matrix, function or delay by which a node mixes coordinates, or moves them."""
    if node.op == "recut":
        return written_name(node.name)
    return node.matrix if node.op == "matmul" else str(node) if node.op == "delay" else node.op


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
