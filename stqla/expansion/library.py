"""Finds the function or cell that each call means, and the faults that need no call written out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from stqla.diagnostics import (
    MOST_OF_A_CYCLE,
    MOST_SUGGESTIONS,
    CellError,
    Diagnostic,
    Span,
    counted,
    spell_cycle,
    suggest,
)
from stqla.graphs import components, cycle_in, postorder, reachable
from stqla.ir.calls import BUILT_INS, GIVEN, OTHER_NAMES
from stqla.syntax.files import File, Files, entries
from stqla.syntax.tree import CellTree, Expression, Statement, terms

Callee = Statement | CellTree
"""A `def` or a cell. Its `span` identifies it."""

CALLABLE = frozenset([*BUILT_INS, "iterate"])
_ALWAYS = GIVEN | {"X", "H", "scalar"}  # the names that any function can read


class _Surroundings(NamedTuple):
    """What the body of a function or a cell can see, besides its arguments."""

    file: File
    cell: CellTree | None
    functions: dict[str, Statement]  # those inside the cell
    declared: Collection[str]  # the cell's names


class Library:
    """The functions and cells of some files. `stored` is as `catalog.read` has it."""

    def __init__(self, files: Files, stored: bool = False) -> None:
        self.files, self.stored = files, stored
        self.cells = files.main.tree.cells
        # What each call means, by its span, or the fault that keeps it from meaning anything.
        # A name that passes a function on counts as a call. Built-ins have no entry.
        self.meanings: dict[Span, Callee | Diagnostic] = {}
        self.inner: set[Span] = set()  # the functions that are defined inside a cell
        # These three go by the span of a function or a cell.
        self._definitions: dict[Span, Callee] = {}
        self._mentions: dict[Span, list[Span]] = defaultdict(list)  # its keys in `meanings`
        self._built_ins: dict[Span, set[str]] = defaultdict(set)  # those that it calls
        self._named: dict[str, list[tuple[File, Callee]]] = defaultdict(list)
        self._visible_in: dict[tuple[File, str], list[Callee]] = {}
        self._called: set[Span] = set()  # the cells that another one calls
        self._suggestions = count(1)
        for file in files.ordered:
            self._check_clashes(file)
            for each in _defined(file):
                self._named[each.name].append((file, each))
        for file in files.ordered:
            for function in file.tree.functions:
                self._read(function, _Surroundings(file, None, {}, ()))
            for cell in file.tree.cells.values():
                self._read_cell(cell, file)
        for group in components(self._definitions, self._callees):
            self._check_recursion(group)

    def callee(self, term: Expression) -> Callee | None:
        """What a term calls or names, if that is no built-in. Raises if it has a fault."""
        meaning = self.meanings.get(term.span)
        if isinstance(meaning, Diagnostic):
            raise CellError(meaning)
        return meaning

    def uncalled(self) -> list[CellTree]:
        """The main file's cells that no other calls."""
        return [cell for cell in self.cells.values() if cell.span not in self._called]

    def needed(self, *roots: Callee) -> list[Callee]:
        """These and all that they call, each after its callees."""
        spans = postorder([root.span for root in roots], self._callees)
        return [self._definitions[span] for span in spans]

    def faults(self, *roots: Callee) -> list[Diagnostic]:
        """The faults of these, of the main file's functions, and of all that any of them calls."""
        needed = self.needed(*self.files.main.tree.functions, *roots)
        meanings = (self.meanings[span] for each in needed for span in self._mentions[each.span])
        faults = [meaning for meaning in meanings if isinstance(meaning, Diagnostic)]
        return faults + [f for each in needed if isinstance(each, CellTree) for f in each.faults]

    def unique_names(self, cell: CellTree) -> dict[Span, str]:
        """Names for all that a cell needs, by their spans, under which one file could hold them.

        A second `f`, from another file, becomes `f_2`. So does a function that would hide a
        built-in which another file calls.
        """
        needed = self.needed(cell)
        taken = {cell.name}.union(*(self._built_ins[each.span] for each in needed))
        written = {name for each in needed for name in _names_in(each)}
        names, numbers = {}, defaultdict[str, Iterator[int]](lambda: count(2))
        for each in needed:
            name = each.name
            if each is not cell and each.span not in self.inner:
                while name in taken or (name != each.name and name in written):
                    name = f"{each.name}_{next(numbers[each.name])}"
                taken.add(name)
            names[each.span] = name
        return names

    def _calls(self, span: Span) -> dict[Span, Span]:
        """Each sound call in a function or a cell, and what it calls."""
        meanings = ((call, self.meanings[call]) for call in self._mentions[span])
        return {call: each.span for call, each in meanings if not isinstance(each, Diagnostic)}

    def _callees(self, span: Span) -> Iterable[Span]:
        return self._calls(span).values()

    def _check_clashes(self, file: File) -> None:
        """Two catalog entries may share a name that is not called: the user cannot change them."""
        first: dict[tuple[str, type], tuple[File, Callee]] = {}
        for home in (*file.used, file):
            for each in _defined(home):
                other, earlier = first.setdefault((each.name, type(each)), (home, each))
                if earlier is not each and not (home.in_catalog and other.in_catalog):
                    uses = [file.used[f].span for f in (other, home) if f is not file]
                    labels = ((earlier.span, "the first"), *((use, "used here") for use in uses))
                    kind = "cells" if isinstance(each, CellTree) else "functions"
                    message = f"two {kind} are named `{each.name}`"
                    raise self.files.error(Diagnostic(message, each.span, "rename one", labels))

    def _visible(self, file: File, name: str) -> list[Callee]:
        """What a name means in a file. Functions come before built-ins, and those before cells.

        What the file defines or uses hides what those files use in turn.
        """
        if (file, name) not in self._visible_in:
            found = self._named.get(name, [])
            if name in CALLABLE:
                found = [(home, each) for home, each in found if isinstance(each, Statement)]
            near = [each for home, each in found if home is file or home in file.used]
            if found and not near:
                far = reachable([file], lambda other: other.used)
                near = [each for home, each in found if home in far]
            functions: list[Callee] = [each for each in near if isinstance(each, Statement)]
            self._visible_in[file, name] = functions or near
        return self._visible_in[file, name]

    def _read_cell(self, cell: CellTree, file: File) -> None:
        around = _Surroundings(file, cell, {}, {*cell.spaces(), *cell.names()})
        # A cell needs the functions inside it, whether or not it calls them.
        for function in cell.of_kind("def"):
            self.inner.add(function.span)
            self._mentions[cell.span].append(function.span)
            self.meanings[function.span] = function
            if (first := around.functions.setdefault(function.name, function)) is not function:
                message, labels = f"two functions are named `{first.name}`", ((first.span, ""),)
                self.meanings[function.span] = Diagnostic(message, function.span, "", labels)
        self._read(cell, around)
        for function in around.functions.values():
            self._read(function, around)

    def _read(self, owner: Callee, around: _Surroundings) -> None:
        """Finds the meaning of each call in a function or a cell."""
        self._definitions[owner.span] = owner
        if isinstance(owner, CellTree):
            body, formals = [each for each in owner.statements if each.kind != "def"], set()
        else:
            body, formals = [owner], {each.name for each in owner.parts}
        cell, in_function = around.cell, owner is not around.cell
        iterated: set[Span] = set()  # the first argument of each `iterate`
        for statement, term in ((each, term) for each in body for term in terms(each.value)):
            name, meaning = term.text, None
            is_free = term.form in ("name", "timed") and name not in formals
            is_value = name in _ALWAYS or name.partition(".")[0] in around.declared
            is_value |= name in around.declared
            # A name that no value has may be that of a function, which is being passed on.
            if not (term.form == "call" or (is_free and (term.span in iterated or not is_value))):
                continue
            inner = around.functions.get(name)
            if found := [inner] if inner else self._visible(around.file, name):
                meaning = self._checked(term, found, statement, owner)
            elif name in CALLABLE:
                self._built_ins[owner.span].add(name)
                iterated.update(arg.span for arg in term.args[:1] if name == "iterate")
            elif term.form == "call":
                meaning = self._unknown(term, around, formals, in_function)
            elif in_function and not is_value:
                meaning = self._undeclared(term, around, formals)
            is_faulty = isinstance(meaning, Diagnostic) or (not meaning and term.span in iterated)
            if is_faulty and cell and name in cell.unclear:
                meaning = cell.faults[0]  # The statement with bad syntax may have defined it.
            if meaning:
                self.meanings[term.span] = meaning
                self._mentions[owner.span].append(term.span)

    def _checked(
        self, term: Expression, found: Sequence[Callee], statement: Statement, owner: Callee
    ) -> Callee | Diagnostic:
        """The one callee that has been found, or else what is wrong with calling it here."""
        callee, name = found[0], term.text
        labels = tuple((each.span, "defined here") for each in found)
        if len(found) > 1:
            message = f"`{name}` is defined in several of the files that are used"
            return Diagnostic(message, term.span, f"define `{name}` in this file", labels)
        given = [arg for arg in term.args if arg.form != "keyword"]
        if isinstance(callee, Statement):
            takes = [each.name for each in callee.parts]
            if len(given) < len(term.args):
                message = f"the function `{name}` takes its arguments by position"
                return Diagnostic(message, term.args[-1].span, "", labels)
        else:
            takes = [each.name for each in callee.of_kind("input")]
            if callee is not owner and term.form == "call":
                self._called.add(callee.span)
            if statement.kind != "equation" or term is not statement.value or term.form != "call":
                message = f"`{name}` is a cell, so its call is the whole right side of an equation"
                advice = f"write `u = {name}(...)` in a cell, and use `u` here"
                return Diagnostic(message, term.span, advice, labels)
        if term.form == "call" and len(given) != len(takes):
            message = f"`{name}` takes {counted(len(takes), 'argument')}, not {len(given)}"
            return Diagnostic(message, term.span, f"write `{name}({', '.join(takes)})`", labels)
        return callee

    def _unknown(
        self, call: Expression, around: _Surroundings, formals: Collection[str], in_function: bool
    ) -> Diagnostic | None:
        """The fault of a call that means nothing.

        In a cell's own statements it is left to `Lookup`, unless there is better advice here.
        That goes on to check the rest of the statement, but never sees a function left uncalled.
        """
        name, file, advice = call.text, around.file, ""
        if name in formals:
            advice = f"`iterate({name}, v, 1)` applies a function that is an argument"
        elif name not in around.declared and next(self._suggestions) <= MOST_SUGGESTIONS:
            known = [each.name for home in (file, *file.used) for each in _defined(home)]
            known += [*around.functions, *(CALLABLE if in_function else ())]
            advice = (in_function and OTHER_NAMES.get(name)) or suggest(name, known)
            unused = set(entries()) - {use.name for use in file.tree.uses}
            entry = {each.replace("_", ""): each for each in unused}.get(name.lower())
            if entry and name[0].isupper() and not advice:
                advice = f"`use {entry}` brings it in from the catalog"
        found = Diagnostic(f"there is no function or cell `{name}`", call.span, advice)
        return found if advice or in_function else None

    def _undeclared(
        self, term: Expression, around: _Surroundings, formals: Collection[str]
    ) -> Diagnostic:
        """The fault of a name in a function that is neither an argument nor its cell's."""
        name, advice = term.text, ""
        if next(self._suggestions) <= MOST_SUGGESTIONS:
            # Whoever writes `x` or `h` means a value, and has not mistyped a space.
            advice = suggest(name, {*formals, *around.declared, *_ALWAYS} - {"X", "H"})
        if not (advice or around.cell):
            advice = "a function outside a cell reads only its arguments: pass it as one"
        return Diagnostic(f"`{name}` is not declared", term.span, advice)

    def _check_recursion(self, group: list[Span]) -> None:
        """If a group calls itself, each call within it gets the fault of one of its cycles."""
        if not (cycle := cycle_in(group, self._callees)):
            return
        calls = {span: self._calls(span) for span in group}
        *steps, closing = (
            next(call for call, callee in calls[a].items() if callee == b)
            for a, b in pairwise(cycle)
        )
        names = [self._definitions[span].name for span in cycle]
        found = Diagnostic(
            f"`{names[0]}` is recursive, in the cycle {spell_cycle(names)}",
            closing,
            "`iterate(f, start, n)` repeats a function, and `v[t-1]` reads the last step",
            ((cycle[0], "defined here"), *((step, "") for step in steps[:MOST_OF_A_CYCLE])),
        )
        for each in calls.values():
            self.meanings |= {call: found for call, callee in each.items() if callee in calls}


def _defined(file: File) -> list[Callee]:
    return [*file.tree.functions, *file.tree.cells.values()]


def _names_in(callee: Callee) -> list[str]:
    """Its own name, and those of its arguments or of what its statements define."""
    statements = callee.statements if isinstance(callee, CellTree) else [callee]
    return [callee.name, *(each.name for s in statements for each in (s, *s.parts))]
