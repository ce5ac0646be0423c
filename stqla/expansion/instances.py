"""Copies the statements of each cell that is called into its caller, under names such as `u.W`."""

from itertools import count
from typing import NamedTuple

from stqla.diagnostics import CellError, Diagnostic, Label, Span, fault, suggest
from stqla.expansion.library import Library, counted
from stqla.ir.scope import GIVEN_CONSTS
from stqla.syntax.limits import MAX_CELL_NESTING, MAX_STATEMENTS
from stqla.syntax.tree import Annotation, CellTree, Expression, Instance, Statement

_SHAPES = ("scalar", "symmetric", "complex")  # words of an annotation that need not be spaces
_ABOUT_OTHERS = ("init", "assume", "output")  # kinds of statement that declare nothing


class TooLargeError(CellError):
    """An expansion has passed a limit, so nothing more is tried."""


class Site(NamedTuple):
    """One copy of a cell or of a function."""

    prefix: str = ""  # of the names of the cell that it is, or that it is in
    copy: int = 0
    call: Span | None = None
    callee: Label | None = None  # what the outermost call calls

    def stamp(self, span: Span) -> Span:
        return Span(*span[:4], self.copy, self.call) if self.copy else span

    def enter(self, prefix: str, copy: int, call: Span, definition: Span | None) -> "Site":
        label = self.callee or (definition and (definition, "defined here"))
        return Site(prefix, copy, self.call or call, label)

    def too_large(self, message: str, advice: str = "") -> TooLargeError:
        labels = (self.callee,) if self.callee else ()
        return TooLargeError(Diagnostic(message, self.call, advice, labels))


class Placed(NamedTuple):
    """A statement under its full name, and the site whose names its value reads."""

    statement: Statement
    site: Site


TOO_MANY = f"written out, the cell has more than {MAX_STATEMENTS:,} equations and declarations"


class Placement:
    """Every statement of a cell and of its instances. Their values are still as written."""

    def __init__(self, library: Library, cell: CellTree) -> None:
        self.library = library
        self.placed: list[Placed] = []
        self.instances: dict[str, Instance] = {}
        self.spaces = set(_spaces(cell))
        self.from_arguments: set[str] = set()  # the spaces that arguments size
        self.faults: list[Diagnostic] = []
        self.unclear: set[str] = set()
        self.copies = count(1)
        self._keywords: list[Placed] = []
        self._copied = 0
        self._place(cell, Site(), {})
        # What each name means in an expression. A space gives way to a value of its name.
        self.kinds = dict.fromkeys(self.spaces, "size")
        for statement, _ in self.placed:
            if statement.kind not in (*_ABOUT_OTHERS, "space"):
                self.kinds |= {each.name: statement.kind for each in statement.kept}
        for statement, site in self._keywords:
            assert statement.value
            if statement.value.form == "name" and site.prefix + statement.value.text in self.spaces:
                aliases = self.instances[statement.name.rpartition(".")[0]].aliases
                if self.kinds[space := site.prefix + statement.value.text] == "size":
                    aliases[statement.name] = space

    def _place(self, cell: CellTree, site: Site, given: dict[str, Placed]) -> None:
        """An instance's ports and spaces are placed by its call, which has `given` some values."""
        self.unclear |= {site.prefix + name for name in cell.unclear}
        ports = ("input", "output") if site.prefix else ()
        sizes = {size.span for size in _spaces(cell).values() if site.prefix}
        outputs = {each.name: each for each in cell.statements if each.kind == "output"}
        called: dict[str, Span] = {}
        for written in cell.statements:
            if written.kind in ("def", *ports) or written.span in sizes:
                continue
            statement = self._moved(written, site, outputs)
            try:
                is_call = written.value and written.value.form == "call"
                callee = self.library.callee(written.value) if written.value and is_call else None
                if isinstance(callee, CellTree):
                    self._call(callee, statement, site)
                    called[written.name] = statement.span
                elif written.kind == "const" and written.name in given:
                    value, home = given[written.name]
                    self.placed.append(Placed(statement._replace(value=value.value), home))
                else:
                    self.placed.append(Placed(statement, site))
            except TooLargeError:
                raise
            except CellError as error:
                self.faults += error.faults
                self.unclear.update(each.name for each in statement.kept)
        for written in (each for s in cell.statements if called for each in s.targets):
            holder, dot, _ = written.name.partition(".")
            if dot and holder in called and written.kind not in _ABOUT_OTHERS:
                message = f"the names that start with `{holder}.` are those of the instance"
                labels = ((called[holder], "made here"),)
                self.faults.append(Diagnostic(message, site.stamp(written.span), "", labels))

    def _moved(self, statement: Statement, site: Site, outputs: dict[str, Statement]) -> Statement:
        """The statement with its names and spans as they are at a site."""
        if not site.prefix:
            return statement
        shape = statement.shape
        if statement.kind == "equation" and (port := outputs.get(statement.name)):
            shape = self._agreed(statement, port, site)
        parts = [p if p.name == "_" else self._moved(p, site, outputs) for p in statement.parts]
        if shape:
            axes, source, per = (self._axes(axes or (), site) for axes in shape[:3])
            shape = Annotation(axes, source or None, per, shape.complex)
        name, span = site.prefix + statement.name, site.stamp(statement.span)
        return Statement(statement.kind, name, span, shape, statement.value, tuple(parts))

    def _axes(self, axes: tuple[Expression, ...], site: Site) -> tuple[Expression, ...]:
        found = []
        for axis in axes:
            is_shape = axis.text in _SHAPES and site.prefix + axis.text not in self.spaces
            name = axis.text if is_shape else site.prefix + axis.text
            found.append(Expression("name", site.stamp(axis.span), name))
        return tuple(found)

    def _agreed(self, equation: Statement, port: Statement, site: Site) -> Annotation:
        """An output's equation has the axes that the header gives it."""
        header = _port_shape(port)
        own = [axis.text for axis in equation.shape.axes] if equation.shape else None
        if own and own != [axis.text for axis in header.axes] and not equation.parts:
            message, label = f"`{port.name}` has other axes in the header", (port.span, "")
            self.faults.append(Diagnostic(message, site.stamp(equation.span), "", (label,)))
        return header

    def _call(self, callee: CellTree, statement: Statement, caller: Site) -> None:
        call, name = statement.value, statement.name
        assert call
        span = caller.stamp(call.span)
        site = caller.enter(f"{name}.", next(self.copies), span, callee.span)
        inputs = [each for each in callee.statements if each.kind == "input"]
        outputs = [each for each in callee.statements if each.kind == "output"]
        self._check_call(callee, statement, site, span, outputs)
        spaces = _spaces(callee)
        given = self._given(callee, call, spaces, caller)
        self.spaces.update(site.prefix + space for space in spaces)
        chosen = frozenset(site.prefix + space for space in spaces if space in given)
        self.instances[name] = Instance(callee.name, span, callee.span, chosen, {})
        self._place_spaces(callee, spaces, given, site, caller)

        for port, argument in zip(inputs, call.args, strict=False):
            value = Expression("enter", argument.span, name, (argument,))
            equation = Statement("equation", port.name, port.span, _port_shape(port), value)
            self.placed.append(Placed(self._moved(equation, site, {}), caller))
        self._place(callee, site, given)
        for target, port in zip(statement.targets, outputs, strict=True):
            if target.name != "_" or not statement.parts:
                inside = (site.prefix + port.name).removeprefix(caller.prefix)
                output = Expression("name", port.span, inside)
                value = Expression("leave", call.span, name, (output,))
                self.placed.append(Placed(target._replace(value=value), caller))
        if len(self.placed) > MAX_STATEMENTS:
            raise site.too_large(TOO_MANY)

    def _check_call(
        self,
        callee: CellTree,
        statement: Statement,
        site: Site,
        span: Span,
        outputs: list[Statement],
    ) -> None:
        self._copied += len(callee.statements)
        if self._copied > MAX_STATEMENTS:
            raise site.too_large(TOO_MANY)
        if site.prefix.count(".") > MAX_CELL_NESTING:
            raise site.too_large(f"instances may nest at most {MAX_CELL_NESTING} deep")
        label = (callee.span, "defined here")
        if len(statement.targets) != len(outputs):
            message = f"`{callee.name}` has {counted(len(outputs), 'output')}"
            advice = f"write `{', '.join(each.name for each in outputs)} = {callee.name}(...)`"
            advice += ", with `_` for one that is not needed" * (len(outputs) > 1)
            raise fault(f"{message}, not {len(statement.targets)}", span, advice, label)
        if statement.name in self.instances:
            first = (self.instances[statement.name].call, "first here")
            raise fault(f"`{statement.name}` is defined twice", statement.span, "", first)
        equations = {t.name for s in callee.statements if s.kind == "equation" for t in s.kept}
        for port in (each for each in outputs if each.name not in equations):
            message = f"the output `{port.name}` has no equation"
            unclear = callee.faults if port.name in callee.unclear else []
            raise CellError(*unclear or [Diagnostic(message, site.stamp(port.span))])

    def _given(
        self, callee: CellTree, call: Expression, spaces: dict[str, Statement], caller: Site
    ) -> dict[str, Placed]:
        """The sizes and constants that a call's keywords set."""
        known = [*spaces, *(each.name for each in callee.statements if each.kind == "const")]
        given = {}
        for keyword in (arg for arg in call.args if arg.form == "keyword"):
            name, span = keyword.text, caller.stamp(keyword.span)
            if name not in known:
                advice = suggest(name, known) or f"its keywords are {', '.join(known)}"
                advice = "the stack sets it" if name in GIVEN_CONSTS else advice
                message = f"`{callee.name}` has no size or constant `{name}`"
                raise fault(message, span, advice, (callee.span, "defined here"))
            given[name] = Placed(Statement("const", name, span, None, keyword.args[0]), caller)
        return given

    def _place_spaces(
        self,
        callee: CellTree,
        spaces: dict[str, Statement],
        given: dict[str, Placed],
        site: Site,
        caller: Site,
    ) -> None:
        values = {t.name for s in callee.statements if s.kind != "def" for t in s.kept}
        values -= {each.name for each in callee.statements if each.kind == "size"}
        inputs = (each for each in callee.statements if each.kind == "input")
        fixed = {axis.text for port in inputs for axis in _port_shape(port).axes}
        for name, size in spaces.items():
            size = self._moved(size._replace(kind="space" if name in values else "size"), site, {})
            placed = Placed(size, site)
            if name in given:
                placed = Placed(size._replace(value=given[name].statement.value), caller)
                self._keywords.append(placed)
            elif name in fixed:
                self.from_arguments.add(size.name)
            elif name == "H" and not size.value:
                outer = self.instances[site.prefix[:-1]].aliases[size.name] = f"{caller.prefix}H"
                placed = Placed(size._replace(value=Expression("given", callee.span, outer)), site)
            self.placed.append(placed)


def _port_shape(port: Statement) -> Annotation:
    default = Expression("name", port.span, "X" if port.kind == "input" else "H")
    return port.shape or Annotation((default,))


def _spaces(cell: CellTree) -> dict[str, Statement]:
    """A `size` for each of a cell's spaces, in the order that inferred axes take."""
    stated = {each.name: each for each in reversed(cell.statements) if each.kind == "size"}
    found = {name: Statement("size", name, cell.span) for name in ("X", "H")}
    for port in (each for each in cell.statements if each.kind in ("input", "output")):
        for axis in _port_shape(port).axes:
            if axis.text not in stated and axis.text not in ("scalar", "symmetric"):
                found.setdefault(axis.text, Statement("size", axis.text, axis.span))
    return found | dict(sorted(stated.items(), key=lambda item: item[1].span))
