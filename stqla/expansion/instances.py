"""Copies the statements of each cell that is called into its caller, under names such as `u.W`."""

from typing import NamedTuple

from stqla.diagnostics import CellError, Diagnostic, Label, Span, counted, fault, suggest
from stqla.expansion.library import Library
from stqla.ir.scope import GIVEN_CONSTS
from stqla.syntax.limits import MAX_CELL_NESTING, MAX_STATEMENTS
from stqla.syntax.tree import PORTS, SHAPES, Annotation, CellTree, Expression, Instance, Statement

TOO_MANY = f"written out, the cell has more than {MAX_STATEMENTS:,} equations and declarations"
_DECLARE_NOTHING = ("init", "assume", "output")  # These are about a name that is defined elsewhere.


class TooLargeError(CellError):
    """An expansion has passed a limit, so nothing more is tried."""


class Site(NamedTuple):
    """One copy of a cell or of a function. The default is the outermost cell itself."""

    prefix: str = ""  # such as `u.`, for the names of the instance that it is or is in
    copy: int = 0
    call: Span | None = None  # the outermost of the calls that led here
    callee: Label | None = None  # where the function or cell of that call is defined

    def stamp(self, span: Span) -> Span:
        """A span of the source, as it is in this copy."""
        return Span(*span[:4], self.copy, self.call) if self.copy else span

    def too_large(self, message: str, advice: str = "") -> TooLargeError:
        labels = (self.callee,) if self.callee else ()
        return TooLargeError(Diagnostic(message, self.call, advice, labels))


class Placed(NamedTuple):
    """A statement under its full name, and the site whose names its value reads."""

    statement: Statement
    site: Site


class Placement:
    """Every statement of a cell and of its instances. Their values are still as written."""

    def __init__(self, library: Library, cell: CellTree) -> None:
        self.library = library
        self.placed: list[Placed] = []
        self.instances: dict[str, Instance] = {}
        self.spaces = set(cell.spaces())
        self.from_arguments: set[str] = set()  # the spaces whose sizes come from arguments
        self.faults: list[Diagnostic] = []
        self.unclear: set[str] = set()
        self.copies = 0
        self._copied_statements = 0
        self._maybe_aliases: list[tuple[Instance, str, str]] = []
        self._place(cell, Site(), {})
        # What each name means in an expression. A space gives way to a value of its name.
        self.kinds = dict.fromkeys(self.spaces, "size")
        for statement, _ in self.placed:
            if statement.kind not in (*_DECLARE_NOTHING, "space"):
                self.kinds |= {each.name: statement.kind for each in statement.kept}
        # After `u = Other(x, N=K)`, `u.N` stands for K, provided that K has turned out a space.
        for instance, own, callers in self._maybe_aliases:
            if self.kinds.get(callers) == "size":
                instance.aliases[own] = callers

    def new_site(self, caller: Site, call: Span, definition: Span | None) -> Site:
        """One more copy of a function or a cell. A built-in has no `definition`."""
        self.copies += 1
        label = caller.callee or (definition and (definition, "defined here"))
        return Site(caller.prefix, self.copies, caller.call or call, label)

    def _place(self, cell: CellTree, site: Site, keywords: dict[str, Placed]) -> None:
        """Places a cell's statements. An instance's ports and spaces are placed by `_call`."""
        self.unclear |= {site.prefix + name for name in cell.unclear}
        by_call = [*cell.of_kind(*PORTS), *cell.spaces().values()] if site.prefix else []
        skipped = {each.span for each in (*by_call, *cell.of_kind("def"))}
        outputs = {each.name: each for each in cell.of_kind("output")}
        called: dict[str, Span] = {}
        for written in (each for each in cell.statements if each.span not in skipped):
            statement, value = self._moved(written, site, outputs), written.value
            try:
                callee = self.library.callee(value) if value and value.form == "call" else None
                if isinstance(callee, CellTree):
                    self._call(callee, statement, site)
                    called[written.name] = statement.span
                elif written.kind == "const" and written.name in keywords:
                    self.placed.append(_overridden(statement, keywords[written.name]))
                else:
                    self.placed.append(Placed(statement, site))
            except TooLargeError:
                raise
            except CellError as error:
                self.faults += error.faults
                self.unclear.update(each.name for each in statement.kept)
        for written in (each for s in cell.statements if called for each in s.targets):
            holder, dot, _ = written.name.partition(".")
            if dot and holder in called and written.kind not in _DECLARE_NOTHING:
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
            name = site.prefix + axis.text
            if axis.text in (*SHAPES, "complex") and name not in self.spaces:
                name = axis.text
            found.append(Expression("name", site.stamp(axis.span), name))
        return tuple(found)

    def _agreed(self, equation: Statement, port: Statement, site: Site) -> Annotation:
        """An output's equation has the axes that the header gives it."""
        header = port.port_shape
        own = [axis.text for axis in equation.shape.axes] if equation.shape else None
        if own and own != [axis.text for axis in header.axes] and not equation.parts:
            message, label = f"`{port.name}` has other axes in the header", (port.span, "")
            self.faults.append(Diagnostic(message, site.stamp(equation.span), "", (label,)))
        return header

    def _call(self, callee: CellTree, statement: Statement, caller: Site) -> None:
        """Places an instance: its spaces, an equation for each input, its body and its results."""
        call, name = statement.value, statement.name
        assert call
        span = caller.stamp(call.span)
        site = self.new_site(caller, span, callee.span)._replace(prefix=f"{name}.")
        self._check_call(callee, statement, site, span)
        keywords = self._keywords(callee, call, caller)
        chosen = frozenset(site.prefix + space for space in callee.spaces() if space in keywords)
        self.instances[name] = instance = Instance(span, callee.span, chosen, {})
        self._place_spaces(callee, instance, keywords, site, caller)
        for port, argument in zip(callee.of_kind("input"), call.args, strict=False):
            value = Expression("enter", argument.span, name, (argument,))
            equation = Statement("equation", port.name, port.span, port.port_shape, value)
            self.placed.append(Placed(self._moved(equation, site, {}), caller))
        self._place(callee, site, keywords)
        for target, port in zip(statement.targets, callee.of_kind("output"), strict=True):
            if target.name != "_" or not statement.parts:
                inside = (site.prefix + port.name).removeprefix(caller.prefix)
                output = Expression("name", port.span, inside)
                value = Expression("leave", call.span, name, (output,))
                self.placed.append(Placed(target._replace(value=value), caller))
        if len(self.placed) > MAX_STATEMENTS:
            raise site.too_large(TOO_MANY)

    def _check_call(self, callee: CellTree, statement: Statement, site: Site, span: Span) -> None:
        self._copied_statements += len(callee.statements)
        if self._copied_statements > MAX_STATEMENTS:
            raise site.too_large(TOO_MANY)
        if site.prefix.count(".") > MAX_CELL_NESTING:
            raise site.too_large(f"instances may nest at most {MAX_CELL_NESTING} deep")
        outputs, label = callee.of_kind("output"), (callee.span, "defined here")
        if len(statement.targets) != len(outputs):
            message = f"`{callee.name}` has {counted(len(outputs), 'output')}"
            advice = f"write `{', '.join(each.name for each in outputs)} = {callee.name}(...)`"
            advice += ", with `_` for one that is not needed" if len(outputs) > 1 else ""
            raise fault(f"{message}, not {len(statement.targets)}", span, advice, label)
        if statement.name in self.instances:
            first = (self.instances[statement.name].call, "first here")
            raise fault(f"`{statement.name}` is defined twice", statement.span, "", first)
        equations = {each.name for s in callee.of_kind("equation") for each in s.kept}
        for port in (each for each in outputs if each.name not in equations):
            if port.name in callee.unclear:
                raise CellError(*callee.faults)
            raise fault(f"the output `{port.name}` has no equation", site.stamp(port.span))

    def _keywords(self, callee: CellTree, call: Expression, caller: Site) -> dict[str, Placed]:
        """The sizes and constants that a call sets. Their values are read at the caller's site."""
        known = [*callee.spaces(), *(each.name for each in callee.of_kind("const"))]
        found = {}
        for keyword in (arg for arg in call.args if arg.form == "keyword"):
            name, span = keyword.text, caller.stamp(keyword.span)
            if name not in known:
                advice = suggest(name, known) or f"its keywords are {', '.join(known)}"
                advice = "the stack sets it" if name in GIVEN_CONSTS else advice
                message = f"`{callee.name}` has no size or constant `{name}`"
                raise fault(message, span, advice, (callee.span, "defined here"))
            found[name] = Placed(Statement("const", name, span, None, keyword.args[0]), caller)
        return found

    def _place_spaces(
        self,
        callee: CellTree,
        instance: Instance,
        keywords: dict[str, Placed],
        site: Site,
        caller: Site,
    ) -> None:
        """A space is sized by a keyword, else by an argument, else by its default."""
        values = callee.names() - {each.name for each in callee.of_kind("size")}
        of_inputs = {axis.text for port in callee.of_kind("input") for axis in port.port_shape.axes}
        for name, size in callee.spaces().items():
            size = self._moved(size._replace(kind="space" if name in values else "size"), site, {})
            self.spaces.add(size.name)
            placed = Placed(size, site)
            if name in keywords:
                placed = _overridden(size, keywords[name])
                if (value := placed.statement.value) and value.form == "name":
                    self._maybe_aliases.append((instance, size.name, caller.prefix + value.text))
            elif name in of_inputs:
                self.from_arguments.add(size.name)
            elif name == "H" and not size.value:
                outer = instance.aliases[size.name] = f"{caller.prefix}H"
                placed = Placed(size._replace(value=Expression("given", callee.span, outer)), site)
            self.placed.append(placed)


def _overridden(statement: Statement, keyword: Placed) -> Placed:
    return Placed(statement._replace(value=keyword.statement.value), keyword.site)
