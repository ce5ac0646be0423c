"""Gets cells from text, from files, and from the catalog that comes with the package."""

import copyreg
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stqla.diagnostics import UNNAMED, CellError, CellWarning, Diagnostic, Span, distinct, suggest
from stqla.expansion.library import Library
from stqla.expansion.origin import Written
from stqla.ir.cell import Cell
from stqla.storage import data_folder
from stqla.syntax.files import Files, encoding_fault, read_text
from stqla.syntax.files import entries as names
from stqla.syntax.parser import HEADER_ADVICE, clean
from stqla.syntax.tree import CellTree

CellLike = Cell | str | os.PathLike[str]
_PICK_ADVICE = "pick one with name= in Python, or with --name on the command line"


def parse(text: str, name: str | None = None) -> Cell:
    """The cell that the text defines. Of several, it is `name`, or the one that no other calls."""
    return _warn([_pick(Library(_from_text(text, UNNAMED, Path())), name)])[0]


def load(cell: CellLike, name: str | None = None) -> Cell:
    """The cell with a catalog name, or in a file. Of several, it picks one as `parse` does."""
    if not isinstance(cell, Cell):
        return _warn([_pick(Library(_open(cell)), name)])[0]
    return cell if name in (None, cell.name) else _warn([read(cell.text, name, cell.file)])[0]


def load_all(cell: CellLike, stored: bool = False, called: bool = True) -> list[Cell]:
    """All of a file's own cells, or one error with all their faults. `stored` is as in `read`.

    A file of functions gives no cells. If `called` is false, the cells that others call are left
    out, and it is an error to have no cell.
    """
    if isinstance(cell, Cell):
        return [cell]
    library = Library(_open(cell), stored)
    trees = library.cells.values()
    if not trees and not (called and library.files.main.tree.functions):
        raise _no_cell(library, None)
    return _warn(_build(library, trees if called else library.uncalled() or trees))


def read(text: str, name: str | None = None, file: str = UNNAMED, stored: bool = True) -> Cell:
    """The cell in a text that holds every file that it uses. It gives no warnings.

    `stored` text is what some release once accepted. It may have spellings that are now refused.
    """
    return _pick(Library(_from_text(text, file, None), stored), name)


def _pickled(cell: Cell) -> tuple[Any, ...]:
    """A cell is pickled as its text, which outlives any change to the IR."""
    if cell.origin and cell.unrolled_for:
        return Cell.unrolled, (cell.origin.cell, cell.unrolled_for)
    return read, (cell.text, cell.name, cell.file)


copyreg.pickle(Cell, _pickled)


def _pick(library: Library, name: str | None) -> Cell:
    trees, uncalled = library.cells.values(), library.uncalled()
    if name is None and len(uncalled) == 1:
        name = uncalled[0].name
    # The cells with bad syntax are built too, to report it. If no cell is uncalled, some are
    # recursive, and building them all reports that.
    wanted = [tree for tree in trees if tree.name == name or tree.faults or not (name or uncalled)]
    cells = _build(library, wanted)
    if len(cells) != 1:
        raise _no_cell(library, name)
    return cells[0]


def _build(library: Library, trees: Iterable[CellTree]) -> list[Cell]:
    """The cells, or one error with their faults and with any bad syntax in the files used."""
    cells, faults = [], library.faults()
    for used in library.files.ordered[:-1]:
        faults += [found for tree in used.tree.cells.values() for found in tree.faults]
    for tree in trees:
        try:
            cells.append(Written(library, tree).cell)
        except CellError as error:
            faults += error.faults
    if faults:
        raise library.files.error(*faults)
    return cells


def _no_cell(library: Library, name: str | None) -> CellError:
    trees, files = library.cells, library.files
    span = next((tree.span for tree in trees.values()), Span(1, 1, 1, 1))
    if not trees:
        only = ", only functions" if files.main.tree.functions else ""
        message, advice = f"there is no cell here{only}", HEADER_ADVICE
    elif name is None:
        listed = ", ".join(tree.name for tree in library.uncalled())
        message, advice = f"there are several cells here: {listed}", _PICK_ADVICE
    else:
        message, advice = f"there is no cell `{name}` here, only {', '.join(trees)}", ""
    return files.error(Diagnostic(message, span, advice))


def locate(where: str | os.PathLike[str]) -> Path:
    """The file that `load` reads. A catalog name wins in every folder; `./lstm` is a file."""
    return data_folder("cells") / f"{where}.cell" if where in names() else Path(where)


def _from_text(text: str, file: str, folder: Path | None) -> Files:
    if not isinstance(text, str):
        raise TypeError(f"expected the text of a cell, not {type(text).__name__}")
    return Files(clean(text), file, folder)


def _open(where: str | os.PathLike[str]) -> Files:
    """A catalog cell or a file, with those that it uses."""
    if isinstance(where, str) and "\n" in where:
        raise CellError("expected a catalog name or a path; `stqla.parse` takes a cell's text")
    path = locate(where)
    file = path.name if where in names() else os.fspath(where)
    try:
        text = read_text(path)
    except FileNotFoundError:
        advice = suggest(path.stem, names()) or "`stqla cells` lists the catalog"
        message = f"`{file}` is neither a file nor a cell in the catalog"
        raise CellError(Diagnostic(message, help=advice)) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CellError(f"cannot read this file: {reason}", file=file) from None
    if fault := encoding_fault(text):
        raise CellError(fault, text=text.replace("\0", "\ufffd"), file=file)
    return Files(text, file, path.parent, path)


def _warn(cells: list[Cell]) -> list[Cell]:
    """Issues the warnings of some cells from one file, each once, and returns the cells."""
    for warning in distinct(warning for cell in cells for warning in cell.warnings):
        shown = warning.render(cells[0].text, cells[0].file, "warning")
        warnings.warn(shown, CellWarning, stacklevel=3)
    return cells
