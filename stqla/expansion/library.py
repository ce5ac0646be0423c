"""Finds the function or cell that each call means, and the faults that need no call written out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, pairwise

from stqla.diagnostics import CellError, Diagnostic, Span, fault, suggest
from stqla.graphs import components, postorder, reachable, shortest_path
from stqla.ir.calls import BUILT_INS, FILLS
from stqla.ir.resolve import NUMBERS
from stqla.ir.scope import GIVEN_CONSTS
from stqla.syntax.files import File, Files, entries
from stqla.syntax.tree import CellTree, Expression, Statement, terms

Callee = Statement | CellTree
"""A `def` or a cell. Its `span` identifies it."""

CALLABLE = frozenset([*BUILT_INS, "iterate"])
GIVEN = frozenset([*NUMBERS, *FILLS, *GIVEN_CONSTS])  # values that need no declaration
_ALWAYS = GIVEN | {"X", "H", "scalar"}
_MOST_SHOWN = 10  # calls of a cycle
_MOST_SUGGESTIONS = 50  # Each one compares every name, and only the first faults are shown.


class Library:
    """The functions and cells of some files.

    `meanings` goes by the span of a call, or of a name that passes a function on. It has a fault
    for one that cannot be followed, and nothing for a built-in.
    """

    def __init__(self, files: Files) -> None:
        self.files = files
        self.cells = files.main.tree.cells
        self.meanings: dict[Span, Callee | Diagnostic] = {}
        self.inner: set[Span] = set()  # the functions that are defined inside a cell
        self._definitions: dict[Span, Callee] = {}
        self._mentions: dict[Span, list[Span]] = defaultdict(list)  # keys of `meanings`
        self._built_ins: dict[Span, set[str]] = defaultdict(set)
        self._named: dict[str, list[tuple[File, Callee]]] = defaultdict(list)
        self._seen: dict[tuple[File, str], list[Callee]] = {}
        self._called: set[Span] = set()  # the cells that another one calls
        self._suggestions = 0
        for file in files.ordered:
            for each in _defined(file):
                self._named[each.name].append((file, each))
        self._check_clashes()
        for file in files.ordered:
            for function in file.tree.functions:
                self._read(function, file, None, {})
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
        """Those of these, of the main file's functions, and of all that any of them calls."""
        needed = self.needed(*self.files.main.tree.functions, *roots)
        meanings = (self.meanings[span] for each in needed for span in self._mentions[each.span])
        faults = [meaning for meaning in meanings if isinstance(meaning, Diagnostic)]
        return faults + [f for each in needed if isinstance(each, CellTree) for f in each.faults]

    def labels(self, cell: CellTree) -> dict[Span, str]:
        """A name for all that a cell needs. It is their own, unless one file could not hold it."""
        needed = self.needed(cell)
        taken = {cell.name}.union(*(self._built_ins[each.span] for each in needed))
        cells = (each for each in needed if isinstance(each, CellTree))
        written = {t.name for each in cells for s in each.statements for t in (s, *s.parts)}
        written |= {name for each in needed for name in _with_formals(each)}
        labels, numbers = {}, defaultdict[str, Iterator[int]](lambda: count(2))
        for each in needed:
            name = each.name
            if each is not cell and each.span not in self.inner:
                while name in taken or (name != each.name and name in written):
                    name = f"{each.name}_{next(numbers[each.name])}"
                taken.add(name)
            labels[each.span] = name
        return labels

    def _calls(self, span: Span) -> dict[Span, Span]:
        """Each sound call in a function or a cell, and what it calls."""
        meanings = ((call, self.meanings[call]) for call in self._mentions[span])
        return {call: each.span for call, each in meanings if not isinstance(each, Diagnostic)}

    def _callees(self, span: Span) -> Iterable[Span]:
        return self._calls(span).values()

    def _check_clashes(self) -> None:
        """Two catalog entries may share a name that is not called: the user cannot change them."""
        for file in self.files.ordered:
            first: dict[tuple[str, type], tuple[File, Callee]] = {}
            for home in (*file.used, file):
                for each in _defined(home):
                    other, earlier = first.setdefault((each.name, type(each)), (home, each))
                    if earlier is not each and not (home.in_catalog and other.in_catalog):
                        uses = [file.used[f].span for f in (other, home) if f is not file]
                        labels = [(earlier.span, "the first"), *((u, "used here") for u in uses)]
                        kind = "cells" if isinstance(each, CellTree) else "functions"
                        message = f"two {kind} are named `{each.name}`"
                        raise fault(message, each.span, "rename one", *labels)

    def _visible(self, file: File, name: str) -> list[Callee]:
        """What a file has under a name: itself, else by its `use`s, else by theirs."""
        if (file, name) not in self._seen:
            found = self._named.get(name, [])
            if name in CALLABLE:
                found = [(home, each) for home, each in found if isinstance(each, Statement)]
            near = [each for home, each in found if home is file or home in file.used]
            if found and not near:
                far = reachable([file], lambda other: other.used)
                near = [each for home, each in found if home in far]
            self._seen[file, name] = [each for each in near if isinstance(each, Statement)] or near
        return self._seen[file, name]

    def _read_cell(self, cell: CellTree, file: File) -> None:
        inner: dict[str, Statement] = {}
        declared = dict.fromkeys(each.name for each in _declarations(cell))
        for function in (each for each in cell.statements if each.kind == "def"):
            first = inner.setdefault(function.name, function)
            self.inner.add(function.span)
            self._mentions[cell.span].append(function.span)
            self.meanings[function.span] = function
            if first is not function:
                message, labels = f"two functions are named `{first.name}`", ((first.span, ""),)
                self.meanings[function.span] = Diagnostic(message, function.span, "", labels)
        self._read(cell, file, cell, inner, declared)
        for function in inner.values():
            self._read(function, file, cell, inner, declared)

    def _read(
        self,
        owner: Callee,
        file: File,
        cell: CellTree | None,
        inner: dict[str, Statement],
        declared: Collection[str] = (),
    ) -> None:
        """Finds the meaning of each call in a function or a cell."""
        self._definitions[owner.span] = owner
        is_cell = isinstance(owner, CellTree)
        statements = owner.statements if isinstance(owner, CellTree) else [owner]
        formals = {each.name for each in owner.parts} if isinstance(owner, Statement) else set()
        for statement in (each for each in statements if each.kind != "def" or not is_cell):
            iterated: set[Span] = set()
            for term in terms(statement.value):
                name, meaning = term.text, None
                is_free = term.form in ("name", "timed") and name not in formals
                is_known = name in _ALWAYS or name in declared or name.partition(".")[0] in declared
                # A name that is no value's may be that of a function, which is passed on.
                if term.form != "call" and not (
                    is_free and (term.span in iterated or not is_known)
                ):
                    continue
                if found := [inner[name]] if name in inner else self._visible(file, name):
                    meaning = self._meaning(term, found, statement, owner)
                elif name in CALLABLE:
                    self._built_ins[owner.span].add(name)
                    iterated.update(arg.span for arg in term.args[:1] if name == "iterate")
                elif term.form == "call":
                    meaning = self._unknown(term, file, inner, declared, sure=not is_cell)
                elif not (is_cell or is_known):
                    meaning = self._undeclared(term, formals, declared)
                if cell and name in cell.unclear and isinstance(meaning, Diagnostic):
                    meaning = cell.faults[0]  # It may be an echo of bad syntax.
                if meaning:
                    self.meanings[term.span] = meaning
                    self._mentions[owner.span].append(term.span)

    def _meaning(
        self, term: Expression, found: Sequence[Callee], statement: Statement, owner: Callee
    ) -> Callee | Diagnostic | None:
        if not found:
            return None
        callee, name = found[0], term.text
        labels = tuple((each.span, "defined here") for each in found)
        if found[1:]:
            message = f"`{name}` is defined in several of the files that are used"
            return Diagnostic(message, term.span, f"define `{name}` in this file", labels)
        given = [arg for arg in term.args if arg.form != "keyword"]
        if isinstance(callee, Statement):
            takes = [each.name for each in callee.parts]
            if len(given) < len(term.args):
                message = f"the function `{name}` takes its arguments by position"
                return Diagnostic(message, term.args[-1].span, "", labels)
        else:
            takes = [each.name for each in callee.statements if each.kind == "input"]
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
        self,
        call: Expression,
        file: File,
        inner: Collection[str],
        declared: Collection[str],
        sure: bool,
    ) -> Diagnostic | None:
        """Unless it must be `sure`, it leaves the fault to the resolver if it has no advice."""
        name, advice = call.text, ""
        if name not in declared and self._may_suggest():
            defined = [each.name for home in (file, *file.used) for each in _defined(home)]
            advice = suggest(name, [*inner, *defined, *(CALLABLE if sure else ())])
            entry = {each.replace("_", ""): each for each in entries()}.get(name.lower())
            if entry and name[0].isupper() and not advice:
                advice = f"`use {entry}` brings in the catalog's"
        found = Diagnostic(f"there is no function or cell `{name}`", call.span, advice)
        return found if advice or sure else None

    def _undeclared(
        self, term: Expression, formals: Collection[str], declared: Collection[str]
    ) -> Diagnostic:
        """The fault of a name in a function that is neither an argument nor its cell's."""
        name = term.text
        # `x` and `h` are values that it lacks, and no slips for the spaces.
        known = {*formals, *declared, *_ALWAYS} - {"X", "H"}
        advice = suggest(name, known) if self._may_suggest() else ""
        if not (advice or declared):
            advice = "a function outside a cell reads only its arguments: pass it as one"
        return Diagnostic(f"`{name}` is not declared", term.span, advice)

    def _may_suggest(self) -> bool:
        self._suggestions += 1
        return self._suggestions <= _MOST_SUGGESTIONS

    def _check_recursion(self, group: list[Span]) -> None:
        """Every call within a group that calls itself gets the fault of one of its cycles."""
        first, members = group[0], set(group)
        calls = {span: self._calls(span) for span in group}
        last = next((span for span in group if first in calls[span].values()), None)
        if last is None:
            return
        cycle = shortest_path(first, last, self._callees)
        *steps, closing = (
            next(call for call, callee in calls[a].items() if callee == b)
            for a, b in pairwise([*cycle, first])
        )
        names = [self._definitions[span].name for span in cycle[:_MOST_SHOWN]]
        chain = " -> ".join([*names, *["..."] * (len(cycle) > _MOST_SHOWN), names[0]])
        advice = "`iterate(f, start, n)` repeats a function, and `v[t-1]` reads the last step"
        labels = ((first, "defined here"), *((step, "") for step in steps[:_MOST_SHOWN]))
        message = f"`{names[0]}` is recursive, in the cycle {chain}"
        found = Diagnostic(message, closing, advice, labels)
        for each in calls.values():
            self.meanings |= {call: found for call, callee in each.items() if callee in members}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _declarations(cell: CellTree) -> Iterator[Statement]:
    """One for each name that a cell has, which includes the spaces in its header."""
    for statement in cell.statements:
        if statement.kind in ("input", "output") and statement.shape:
            yield from (Statement("size", axis.text, axis.span) for axis in statement.shape.axes)
        if statement.kind != "def":
            yield from statement.kept


def _defined(file: File) -> list[Callee]:
    return [*file.tree.functions, *file.tree.cells.values()]


def _with_formals(callee: Callee) -> list[str]:
    return [each.name for each in (callee, *getattr(callee, "parts", ()))]
