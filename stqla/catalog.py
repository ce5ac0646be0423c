"""Gets cells from text, from files, and from the catalog that comes with the package."""

import copyreg
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from stqla.diagnostics import UNNAMED, CellError, CellWarning, Diagnostic, Span, suggest
from stqla.ir.cell import Cell
from stqla.ir.elaborate import elaborate
from stqla.ir.expand import expand
from stqla.storage import data_folder
from stqla.syntax.limits import MAX_CHARACTERS
from stqla.syntax.parser import clean, parse_file
from stqla.syntax.tree import CellTree

CellLike = Cell | str | os.PathLike[str]


def names() -> list[str]:
    """The cells in the catalog."""
    return sorted(path.stem for path in data_folder("cells").glob("*.cell"))


def parse(text: str, name: str | None = None) -> Cell:
    """The cell that the text defines. If it defines several, `name` picks one."""
    return _warn(read(text, name, stored=False))


def load(cell: CellLike, name: str | None = None) -> Cell:
    """The cell with a catalog name, or in a file. If the file has several, `name` picks one."""
    if isinstance(cell, Cell):
        return cell if name in (None, cell.name) else _warn(read(cell.text, name, cell.file))
    text, file = _open(cell)
    return _warn(read(text, name, file, stored=False))


def load_all(cell: CellLike, stored: bool = False) -> list[Cell]:
    """Every cell of a file, taken as `read` takes it if `stored`. One error has all the faults."""
    if isinstance(cell, Cell):
        return [cell]
    text, file = _open(cell)
    return list(map(_warn, _elaborate(parse_file(text, file).cells.values(), text, file, stored)))


def read(text: str, name: str | None = None, file: str = UNNAMED, stored: bool = True) -> Cell:
    """A cell, with no warnings. Text is `stored` if some release has already accepted it."""
    if not isinstance(text, str):
        raise TypeError(f"expected the text of a cell, not {type(text).__name__}")
    text = clean(text)
    trees = parse_file(text, file).cells
    if name is None and len(trees) == 1:
        [name] = trees
    # Bad syntax anywhere in the file is an error.
    wanted = (tree for tree in trees.values() if tree.name == name or tree.faults)
    cells = _elaborate(wanted, text, file, stored)
    if not cells:
        listed, first = ", ".join(trees), next(iter(trees.values()))
        if name is None:
            message, advice = f"there are several cells here: {listed}", "pick one with name="
        else:
            message, advice = f"there is no cell `{name}` here, only {listed}", ""
        raise CellError(Diagnostic(message, first.span, advice), text=text, file=file)
    return cells[0]


# A cell is pickled as its text, which outlives any change to the IR.
copyreg.pickle(Cell, lambda cell: (read, (cell.text, cell.name, cell.file)))


def _elaborate(trees: Iterable[CellTree], text: str, file: str, stored: bool) -> list[Cell]:
    cells, faults = [], list[Diagnostic]()
    for tree in trees:
        try:
            cells.append(elaborate(expand(tree), text, file, stored))
        except CellError as error:
            faults += error.faults
    if faults:
        raise CellError(*faults, text=text, file=file)
    return cells


def locate(where: str | os.PathLike[str]) -> Path:
    """The file that `load` reads. A catalog name wins in every folder; `./lstm` is a file."""
    return data_folder("cells") / f"{where}.cell" if where in names() else Path(where)


def _open(where: str | os.PathLike[str]) -> tuple[str, str]:
    """The text of a catalog cell or a file, and the name that messages give it."""
    if isinstance(where, str) and "\n" in where:
        raise CellError("expected a catalog name or a path; `stqla.parse` takes a cell's text")
    path = locate(where)
    file = path.name if where in names() else os.fspath(where)
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            text = clean(stream.read(MAX_CHARACTERS + 1))
    except FileNotFoundError:
        advice = suggest(path.stem, names()) or "`stqla cells` lists the catalog"
        message = f"`{file}` is neither a file nor a cell in the catalog"
        raise CellError(Diagnostic(message, help=advice)) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CellError(f"cannot read this file: {reason}", file=file) from None
    # Other encodings leave replaced bytes or NULs, which are harmless only in a comment.
    if found := re.search("^[^#\n]*?[\0\ufffd]", text, re.MULTILINE):
        line, column = text.count("\n", 0, found.start()) + 1, len(found[0])
        span = Span(line, column, line, column + 1)
        fault = Diagnostic("the file must be UTF-8", span, "save it again with that encoding")
        raise CellError(fault, text=text.replace("\0", "\ufffd"), file=file)
    return text, file


def _warn(cell: Cell) -> Cell:
    for warning in cell.warnings:
        warnings.warn(warning.render(cell.text, cell.file, "warning"), CellWarning, stacklevel=3)
    return cell
