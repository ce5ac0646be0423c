"""Follows each `use`, and gathers the files that it names into one text.

That text is all that a pickle, a checkpoint or an exported program keeps. It is the main file, and
then each other one under a heading such as `=== "lib/blocks.cell"`. The heading lists the paths,
from the main file's folder, by which the file has been named.
"""

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePosixPath, PureWindowsPath

from stqla.diagnostics import (
    HEADING,
    IN_CATALOG,
    MOST_OF_A_CYCLE,
    CellError,
    Diagnostic,
    Span,
    fault,
    suggest,
)
from stqla.graphs import components, cycle_in
from stqla.storage import data_folder
from stqla.syntax.limits import MAX_CHARACTERS
from stqla.syntax.parser import clean, parse_file
from stqla.syntax.tree import FileTree, Statement

_SECTION = re.compile(rf"\n{HEADING.pattern}\n")


def entries() -> list[str]:
    """The cells in the catalog."""
    return sorted(path.stem for path in data_folder("cells").glob("*.cell"))


def read_text(path: Path) -> str:
    """A file's clean text, or enough of it to show that it is too long."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return clean(stream.read(MAX_CHARACTERS + 1))


def encoding_fault(text: str, lines_before: int = 0) -> Diagnostic | None:
    """Other encodings leave replaced bytes or NULs, which are harmless only in a comment."""
    if not (found := re.search("^[^#\n]*?[\0\ufffd]", text, re.MULTILINE)):
        return None
    line, column = lines_before + text.count("\n", 0, found.start()) + 1, len(found[0])
    span = Span(line, column, line, column + 1)
    return Diagnostic("the file must be UTF-8", span, "save it again with that encoding")


@dataclass(eq=False)
class File:
    paths: list[str]  # from the main file's folder; the main file's own is ""
    text: str
    lines_before: int  # in the gathered text, whose lines all spans count
    tree: FileTree = field(init=False)
    used: dict["File", Statement] = field(default_factory=dict)  # each with the `use` that names it

    @property
    def in_catalog(self) -> bool:
        return self.paths[0].startswith(IN_CATALOG)


class Files:
    """The `main` file and those that it uses. In `ordered`, each follows those that it uses.

    `name` is what messages call the main file, and `path` is where it lies, if anywhere. Other
    files are found from `folder`. With no folder, the text must hold them all.
    """

    def __init__(
        self, text: str, name: str, folder: Path | None = None, path: Path | None = None
    ) -> None:
        self.name, self._folder = name, folder
        self._all: list[File] = []
        self._by_path: dict[str, File] = {}
        self._lines = self._characters = 0
        try:
            self.main = self._add("", text)
            self._check_length(len(text), Span(1, 1, 1, 1))
            self._on_disk = {os.path.realpath(path): self.main} if path else {}
            groups = components([self.main], self._follow)
            for group in groups:
                self._check_cycle(group)
            self.ordered = [file for [file] in groups]
            self._check_length(len(self.text), Span(1, 1, 1, 1))
        except CellError as error:
            raise self.error(*error.faults) from None

    def error(self, *faults: Diagnostic) -> CellError:
        """An error that can show the lines that the faults are on."""
        return CellError(*faults, text=self.text, file=self.name)

    @property
    def text(self) -> str:
        parts = [self._all[0].text]
        for file in self._all[1:]:
            parts += [" ".join(["===", *(f'"{path}"' for path in file.paths)]), file.text]
        return "\n".join(parts)

    def _add(self, path: str, text: str) -> File:
        """Adds a file, and any others that its text already holds under headings."""
        own, *rest = _SECTION.split(text)
        sections = [([path], own)]
        for heading, section in zip(rest[::2], rest[1::2], strict=True):
            sections.append(([_beside(path, each) for each in heading.split('"')[1::2]], section))
        for paths, section in sections:
            self._all.append(file := File(paths, section, self._lines))
            self._lines += section.count("\n") + 2
            self._characters += len(section)
            for each in paths:
                self._by_path.setdefault(each, file)
        return self._all[-len(sections)]

    def _follow(self, file: File) -> list[File]:
        file.tree = parse_file(file.text, file.lines_before)
        for use in file.tree.uses:
            is_path = use.name.startswith('"')
            named = use.name[1:-1] if is_path else f"{IN_CATALOG}{use.name}.cell"
            path = _beside(file.paths[0], named)
            file.used.setdefault(self._by_path.get(path) or self._load(path, use), use)
        return list(file.used)

    def _load(self, path: str, use: Statement) -> File:
        if self._folder is None:
            raise fault(f"the stored text does not hold `{use.name}`", use.span)
        where = self._folder / path
        if path.startswith(IN_CATALOG):
            where = data_folder("cells") / path.removeprefix(IN_CATALOG)
        try:
            if not where.is_file():
                raise self._missing(where, use)
            if file := self._on_disk.get(real := os.path.realpath(where)):
                file.paths.append(path)
                return self._by_path.setdefault(path, file)
            text = read_text(where)
        except OSError as error:
            raise fault(f"cannot read `{where}`: {error.strerror}", use.span) from None
        file = self._on_disk[real] = self._add(path, text)
        self._check_length(self._characters, use.span)
        if found := encoding_fault(text, file.lines_before):
            raise CellError(found._replace(labels=((use.span, "used here"),)))
        return file

    def _missing(self, where: Path, use: Statement) -> CellError:
        name, is_entry = use.name.strip('"'), not use.name.startswith('"')
        if is_entry:
            advice = f'`stqla cells` lists it, and `use "{name}.cell"` names a file'
            advice = suggest(name, entries()) or advice
            return fault(f"the catalog has no entry `{name}`", use.span, advice)
        if where.exists():
            what = "a folder, not a file" if where.is_dir() else "not a plain file"
            return fault(f"`{where}` is {what}", use.span)
        advice = f"for the catalog, write `use {where.stem}`" if where.stem in entries() else ""
        if os.path.isfile(f"{where}.cell"):
            advice = f'write `use "{name}.cell"`'
        return fault(f"there is no file `{where}`", use.span, advice)

    def _check_length(self, characters: int, span: Span) -> None:
        if characters > MAX_CHARACTERS:
            what = "a file and those that it uses" if self._all[1:] else "a file"
            raise fault(f"{what} may have at most {MAX_CHARACTERS:,} characters", span)

    def _check_cycle(self, group: list[File]) -> None:
        if cycle := cycle_in(group, lambda file: file.used):
            *uses, closing = (file.used[used] for file, used in pairwise(cycle))
            labels = [(use.span, "") for use in (*uses[:MOST_OF_A_CYCLE], closing)]
            message = f"this `use` is circular: {closing.name} leads back to it"
            advice = "move what the files share into one that uses none of them"
            raise fault(message, closing.span, advice, *labels)


def _beside(file: str, path: str) -> str:
    """A path that `file` names, as seen from the main file's folder and spelled with `/`."""
    path = path.replace("\\", "/")
    if path.startswith(IN_CATALOG) or PureWindowsPath(path).is_absolute():
        return path
    return str(PurePosixPath(file).parent / path)
