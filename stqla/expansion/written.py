"""Prints a cell as it was written, after the functions and cells that it calls, with no `use`."""

from collections.abc import Iterable
from itertools import groupby, takewhile

from stqla.diagnostics import Span
from stqla.expansion.library import Library
from stqla.ir import nodes, printer
from stqla.ir.calls import OPERATORS
from stqla.ir.nodes import ATOM, FACTOR, Printed, bracketed, spell
from stqla.ir.sizes import defaults_of
from stqla.ir.typed import TypedCell
from stqla.syntax.tree import PORTS, WEIGHTS, Annotation, CellTree, Expression, Statement, terms


def source(library: Library, tree: CellTree, cell: TypedCell, made: list[str]) -> str:
    """The source of a tree, with the shapes that its parameters have in the typed `cell`.

    Those shapes may be in the spaces that inference has `made` for joins and splits.
    """
    trees = _TreePrinter(library, library.unique_names(tree))
    needed = [each for each in library.needed(tree)[:-1] if each.span not in library.inner]
    # Cells are equal if they print alike, so the order in which calls are met must not show.
    needed.sort(key=lambda each: trees.names[each.span])
    functions = [trees.statement(each) for each in needed if isinstance(each, Statement)]
    blocks = ["\n".join(functions)] if functions else []
    blocks += [trees.cell(each, {}, []) for each in needed if isinstance(each, CellTree)]
    sizes, unnamed = _made_spaces(cell, tree, made)
    shapes = {n: printer.shape(p) for n, p in cell.params.items() if unnamed.isdisjoint(p.spaces)}
    return "\n\n".join([*blocks, trees.cell(tree, shapes, sizes)]) + "\n"


def _made_spaces(cell: TypedCell, tree: CellTree, made: list[str]) -> tuple[list[str], set[str]]:
    """A `size` statement for each made space that can have one, and the names of the others.

    Only the first few can, or the order of the spaces would change.
    """
    own = {each.name for each in tree.of_kind(*WEIGHTS)}
    shown = {space for name in own & set(cell.params) for space in cell.params[name].spaces}
    left, defaults = dict.fromkeys(made), defaults_of(cell)

    def is_named(space: str) -> bool:
        parts = {node.name for node in nodes.postorder(defaults["size", space])}
        return space in shown and "." not in space and left.keys().isdisjoint(parts)

    sizes = []
    for space in takewhile(is_named, made):
        del left[space]
        sizes.append(f"size {space} = {defaults['size', space]}")
    return sizes, set(left)


class _TreePrinter:
    def __init__(self, library: Library, names: dict[Span, str]) -> None:
        self.library, self.names = library, names

    def cell(self, tree: CellTree, shapes: dict[str, str], sizes: list[str]) -> str:
        """The statements keep their order, which is that of the parameters and of the spaces."""
        inputs, outputs = (
            ", ".join(f"{port.name}: {_shape(port.port_shape)}" for port in tree.of_kind(kind))
            for kind in PORTS
        )
        body = [each for each in tree.statements if each.kind not in PORTS]
        # The made spaces come after all others, which include those of the instances.
        spaced = (at for at, each in enumerate(body, 1) if self._adds_spaces(each))
        cut = max(spaced, default=0)
        lines = [*self._lines(body[:cut], shapes), *sizes, *self._lines(body[cut:], shapes)]
        return "\n  ".join([f"cell {self.names[tree.span]}({inputs}) -> {outputs}", *lines])

    def _lines(self, body: list[Statement], shapes: dict[str, str]) -> list[str]:
        def declaration(statement: Statement) -> tuple[str, str]:
            if statement.kind not in WEIGHTS:
                return statement.kind, ""
            shape = shapes.get(statement.name) or _shape(statement.shape)
            value = f" = {self.expression(statement.value)}" if statement.value else ""
            return statement.kind, f": {shape}" * bool(shape) + value

        lines: list[str] = []
        for (kind, rest), run in groupby(body, declaration):
            if kind not in WEIGHTS:
                lines += map(self.statement, run)
            elif rest.startswith(" ="):  # Several names with one value need a shape.
                lines += [f"{kind} {each.name}{rest}" for each in run]
            else:
                lines.append(f"{kind} {', '.join(each.name for each in run)}{rest}")
        return lines

    def _adds_spaces(self, statement: Statement) -> bool:
        meaning = statement.value and self.library.meanings.get(statement.value.span)
        return statement.kind == "size" or isinstance(meaning, CellTree)

    def statement(self, statement: Statement) -> str:
        kind, name = statement[:2]
        value = self.expression(statement.value) if statement.value else ""
        if kind == "assume":
            return f"assume {value}"
        if kind == "def":
            formals = ", ".join(each.name for each in statement.parts)
            return f"def {self.names[statement.span]}({formals}) = {value}"
        if kind == "equation":
            targets = (t.name + f": {_shape(t.shape)}" * bool(t.shape) for t in statement.targets)
            return f"{', '.join(targets)} = {value}"
        return f"{kind} {name} = {value}" if value else f"{kind} {name}"

    def expression(self, root: Expression) -> str:
        stack: list[Printed] = []
        for term in reversed(list(terms(root))):
            first = len(stack) - len(term.args)
            stack[first:] = [self._term(term, stack[first:])]
        return stack[0][0]

    def _term(self, term: Expression, args: list[Printed]) -> Printed:
        texts = [text for text, _ in args]
        callee = self.library.meanings.get(term.span)
        name = self.names[callee.span] if callee and callee.span else term.text
        match term.form:
            case "number":
                return str(nodes.literal(term.number)), ATOM
            case "operator" if name == "@":
                return f"{bracketed(ATOM, args[0])} @ {bracketed(FACTOR, args[1])}", FACTOR
            case "operator":
                return nodes.infix(OPERATORS[name, len(args)], args)
            case "timed" if args:
                return f"{name}[t-{bracketed(nodes.PRODUCT, args[0])}]", ATOM
            case "transposed":
                return f"{bracketed(ATOM, args[0])}.T", ATOM
            case "call" | "tuple":
                return f"{name}({', '.join(texts)})", ATOM
            case "join":
                return f"[{', '.join(texts)}]", ATOM
            case "arrow":
                return " -> ".join(texts), ATOM
            case "keyword":
                return f"{name}={texts[0]}", ATOM
        return name, ATOM


def _shape(shape: Annotation | None) -> str:
    if shape is None:
        return ""
    text = _axes(shape.axes)
    if shape.source:
        text = f"{_axes(shape.source)} -> {text}" + f" per {_axes(shape.per)}" * bool(shape.per)
    return "complex " * shape.complex + text + " static" * shape.static


def _axes(axes: Iterable[Expression]) -> str:
    return spell(tuple(axis.text for axis in axes))
