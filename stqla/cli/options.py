"""Arguments that several commands take, and the checks that go with them."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stqla.catalog import locate
from stqla.ir.cell import Cell
from stqla.syntax.files import Files

CELL_HELP = "a catalog name or a path"


def add_cell(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help=CELL_HELP)
    parser.add_argument("--name", help="which cell, if the file has several")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1 to 2**31 - 1, but got {text!r}")
    return int(text)


def add_pairs(group: Any, flag: str, read: Callable[[str], Any], form: str, **shown: str) -> None:
    """A repeatable option: a name, `=`, and a value for `read`. An error shows `form`."""

    def parse(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        with suppress(ValueError):
            if equals:
                return name, read(value)
        raise ArgumentTypeError(f"expected {form}, but got {text!r}")

    group.add_argument(flag, type=parse, action="append", default=[], **shown)


def files_of(cell: Cell, where: str) -> list[Path]:
    """The file that a cell was loaded from, and those that it uses."""
    main, used = locate(where), Files(cell.text, cell.file).ordered[:-1]
    paths = ((file, Path(file.paths[0])) for file in used)
    return [main, *(locate(p.stem) if file.in_catalog else main.parent / p for file, p in paths)]


def refuse_overwriting(path: Path, read: Iterable[Path]) -> None:
    if path.exists() and any(each.exists() and each.samefile(path) for each in read):
        raise ValueError(f"cannot write {path}, which this command reads; choose another -o")
