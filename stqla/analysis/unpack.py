"""Writes a packed cell out, so that it is judged as if each block had been named by hand.

`W @ [h, x]` becomes `W[:,0] @ h + W[:,1] @ x`, and the first piece of `tanh(W @ x + b)` becomes
`tanh(W[0] @ x + b[0])`. Every node keeps the span of the one that it is a block of.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from fractions import Fraction
from typing import Any

from stqla.analysis.blocks import (
    Gathered,
    Portion,
    Recut,
    Unpacked,
    block_name,
    labels_of,
    written_name,
)
from stqla.analysis.classify import mixes
from stqla.analysis.cuts import Track, matrix_ends, own_axes, tracks
from stqla.analysis.places import Blocking, Place
from stqla.analysis.sizes import pinned
from stqla.graphs import reachable
from stqla.ir.cell import Cell
from stqla.ir.nodes import Apply, Axes, Delay, MatMul, Reshape, Spread, Typed, fold
from stqla.ir.numbers import Real, calculate
from stqla.ir.typed import Definition, Param, TypedCell
from stqla.primitives import PRIMITIVES
from stqla.tasks import Task, finish

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "remainder", "lt", "le", "eq", "gt", "ge", "ne")

Maker = Callable[["_Unpacker", Typed, Place], Task[Typed]]


def unpack(cell: TypedCell) -> TypedCell:
    """The cell that the analysis reads: each `grad` written out, and packed values in blocks."""
    core = cell.core if isinstance(cell, Cell) else cell
    if "_unpacked" not in vars(core):  # It is kept with the cell, as a cached property is.
        packed = any(node.op in ("join", "piece", "at") for node in core.reads)
        vars(core)["_unpacked"] = _Unpacker(core).unpacked() if packed else None
    return vars(core)["_unpacked"] or core


def _live(
    roots: Iterable[str],
    values: Mapping[str, Typed],
    equations: Mapping[str, Definition],
    inits: Mapping[str, Definition],
) -> set[Typed]:
    def reads(node: Typed) -> list[Typed]:
        if node.op == "delay":
            return [values[node.name], *([inits[node.name].expr] if node.name in inits else [])]
        return [equations[node.name].expr] if node.op == "equation" else [*node.operands]

    return reachable(map(values.__getitem__, roots), reads)


def _once(make: Maker) -> Maker:
    """Makes each block once, for the first statement that reads it."""

    def made(self: "_Unpacker", node: Typed, place: Place) -> Task[Typed]:
        place = {axis: place[axis] for axis in node.axes if axis in place}
        if (key := (make, node, *place.items())) not in self.made:
            self.made[key] = yield make(self, node, place)
        return self.made[key]

    return made


class _Unpacker:
    def __init__(self, cell: TypedCell) -> None:
        self.cell, self.blocking = cell, Blocking(cell)
        self.cuts = self.blocking.cuts
        self.pinned = pinned(cell)
        self.owner = ""  # the block whose statement is being written
        self.made: dict[Hashable, Typed] = {}
        self.params: dict[str, Param] = {}
        self.known: dict[Typed, Real] = {}  # the blocks that are numbers, at the defaults

    def unpacked(self) -> Unpacked:
        cell = self.cell
        blocks: dict[str, list[tuple[Typed, Place]]] = {
            name: [(self._named(value, place), place) for place in self.blocking.places(value, {})]
            for name, value in cell.values.items()
        }
        equations = self._define({name: cell.equations[name] for name in cell.order}, blocks)
        inits = self._define(cell.inits, blocks)
        values = {node.name: node for found in blocks.values() for node, _ in found}
        inputs = {node.name: node.axes for name in cell.inputs for node, _ in blocks[name]}
        outputs = {node.name: node.axes for name in cell.outputs for node, _ in blocks[name]}

        # A block that reaches no output is dropped, as it would be if it had a name. The loss of a
        # `grad` may reach none, and is kept.
        used = _live(cell.outputs, cell.values, cell.equations, cell.inits)
        kept = [name for name in equations if cell.values[written_name(name)] not in used]
        live = _live([*inputs, *outputs, *kept], values, equations, inits)
        states = {node.name for node in live if node.op == "delay"}
        values = {name: node for name, node in values.items() if node in live}
        rank = {name: place for place, name in enumerate(cell.params)}
        params = sorted(self.params, key=lambda name: rank[written_name(name)])
        changes: dict[str, Any] = {
            "inputs": inputs,
            "outputs": outputs,
            "params": {name: self.params[name] for name in params},
            "values": values,
            "equations": {name: equations[name] for name in values if name in equations},
            "order": tuple(name for name in equations if name in values),
            "inits": {name: init for name, init in inits.items() if name in states},
            "sizes": self.blocking.sizes,
            "statics": tuple(name for name in inputs if written_name(name) in cell.statics),
        }
        same = {field.name: getattr(cell, field.name) for field in fields(cell)}
        return Unpacked(**same | changes)

    def _define(
        self, statements: Mapping[str, Definition], blocks: dict[str, list[tuple[Typed, Place]]]
    ) -> dict[str, Definition]:
        found = {}
        for name, (expr, _, stated) in statements.items():
            for block, place in blocks[name]:
                self.owner = block.name
                made = finish(self._operand(self.cell.values[name], expr, place))
                found[block.name] = Definition(made, block.axes, stated)
        return found

    def _like(self, node: Typed, place: Place, *operands: Typed, **changes: Any) -> Typed:
        """A block of a node, made of these operands."""
        kind, name = changes.get("kind", type(node)), changes.get("name", node.name)
        detail, owner = changes.get("detail", node.detail), changes.get("owner", self.owner)
        axes = self.blocking.axes(node, place)
        return kind(name, axes, operands, detail, node.span, owner, node.complex)

    def _named(self, node: Typed, place: Place) -> Typed:
        """A block of an input, an equation, a delay or a vector parameter."""
        if node.op == "delay":
            name = self.blocking.name(node.name, self.cell.values[node.name], place)
            return self._like(node, place, name=name)
        name = self.blocking.name(node.name, node, place)
        block = self._like(node, place, name=name, owner=name if node.op == "equation" else "")
        if node.op == "param":
            self.params[name] = replace(self.cell.params[node.name], name=name, axes=block.axes)
        return block

    def _renamed(self, block: Typed, source: Axes, target: Axes, node: Typed) -> Typed:
        """A block under the axes that its reader knows it by."""
        if source == target:
            return block
        axes = (*(axis for axis in block.axes if axis not in source), *target)
        detail = source, target
        return Reshape("", axes, (block,), detail, node.span, self.owner, block.complex)

    def _operand(self, node: Typed, operand: Typed, place: Place) -> Task[Typed]:
        block = yield self._block(operand, place)
        ours, theirs = self.blocking.spaces(node, place), self.blocking.spaces(operand, place)
        primed = [axis for axis in operand.axes if ours[axis] != theirs[axis]]
        source, target = (self.blocking.axes(each, place, primed) for each in (operand, node))
        return self._renamed(block, source, target, node)

    @_once
    def _block(self, node: Typed, place: Place) -> Task[Typed]:
        if node.op in ("input", "equation", "delay", "param"):
            return self._named(node, place)
        if node.op == "matmul":
            return (yield self._product(node, place))
        if node.op in ("join", "piece", "at", "reshape"):
            return (yield self._rearranged(node, place))
        if node.op == "window":
            return (yield self._window(node, place))
        if mixes(node):
            keeps = PRIMITIVES[node.op].mixes == "keeps"
            return (yield self._portion(self._mixed, node, place, node.operands[:keeps]))
        operands = []
        for operand in node.operands:
            operands.append((yield self._operand(node, operand, place)))
        if node.op == "spread" and node.like is not None:
            like = yield self._block(node.like, place)
            return self._like(node, place, *operands, detail=like)
        name = node.name if operands else self.blocking.name(node.name, node, place)
        return self._folded(self._like(node, place, *operands, name=name), node, place)

    def _folded(self, block: Typed, node: Typed, place: Place) -> Typed:
        """One entry of an `index` is a number, so a `where` that it decides reads one branch."""
        known = self.known
        if node.op == "index":
            entry = self.cuts.blocks(Track(node, node.name))[place[node.name]].entry
            known.update({} if entry is None else {block: Fraction(entry)})
        elif node.op == "where" and node.operands[0].axes and block.operands[0] in known:
            chosen = block.operands[1 if known[block.operands[0]] else 2]
            if len(chosen.axes) == len(block.axes):
                return chosen
            return self._like(node, place, chosen, kind=Spread, name="", detail=None)
        elif node.op == "number" or (node.op, node.name) in self.pinned:
            with suppress(LookupError):
                known[block] = self.cuts.defaults.number(block)
        elif node.op in _ARITHMETIC and known.keys() >= set(block.operands):
            with suppress(ArithmeticError, ValueError):
                known[block] = calculate(node.op, *map(known.__getitem__, block.operands))
        return block

    def _portion(
        self, method: Callable[..., Any], node: Typed, place: Place, kept: Iterable[Typed]
    ) -> Task[Typed]:
        """A block of a value that can only be made whole along the axes that it works on."""
        whole = yield method(node, self.blocking.across(node, place))
        own = tracks(node, tuple(axis for axis in node.axes if axis in own_axes(node)))
        if self.cuts.count(own) == 1:
            return whole
        operands = [whole] * (1 + (whole.op == "recut"))
        for operand in kept:
            operands.append((yield self._block(operand, place)))
        name = block_name("", self.blocking.labels(own, place))
        return self._like(node, place, *operands, kind=Portion, name=name, detail=None)

    def _blocks(self, node: Typed, fixed: Place) -> Task[list[Typed]]:
        blocks = []
        for place in self.blocking.places(node, fixed):
            blocks.append((yield self._block(node, place)))
        return blocks

    @_once
    def _mixed(self, node: Typed, place: Place) -> Task[Typed]:
        operands = []
        for operand in node.operands:
            blocks = yield self._blocks(operand, place)
            if len(blocks) > 1:
                axes, span = self.blocking.axes(operand, place), operand.span
                blocks = [
                    Gathered("", axes, tuple(blocks), None, span, self.owner, operand.complex)
                ]
            operands += blocks
        return self._like(node, place, *operands)

    @_once
    def _recut(self, node: Typed, place: Place) -> Task[Typed]:
        operands: list[Typed] = []
        for operand in node.operands:
            operands += yield self._blocks(operand, place)
        name = "split" if node.op == "piece" else node.op
        return self._like(node, place, *operands, kind=Recut, name=name, detail=None)

    def _rearranged(self, node: Typed, place: Place) -> Task[Typed]:
        """The block of an operand that a block of a join, a piece, an `at` or a reshape is."""
        source = self.blocking.source(node, place)
        if source is None:
            return (yield self._portion(self._recut, node, place, ()))
        operand, taken, number = source
        across = self.blocking.across(node, place)
        inner = across | self.blocking.place(taken, number)
        block = yield self._block(operand, inner)
        ours, theirs = self.blocking.spaces(node, place), self.blocking.spaces(operand, inner)
        primed = [axis for axis in across if ours[axis] != theirs[axis]]
        made = node.target if node.op == "reshape" else [a for a in node.axes if a not in across]
        made = node.parts[node.place] if node.op == "piece" else made
        before = self.blocking.axes(operand, inner, [*primed, *(track.axis for track in taken)])
        return self._renamed(block, before, self.blocking.axes(node, place, [*primed, *made]), node)

    def _window(self, node: Typed, place: Place) -> Task[Typed]:
        """One entry of a window is a delay."""
        block = self.cuts.blocks(Track(node, node.axis))[place[node.axis]]
        across = self.blocking.across(node, place)
        newest = yield self._block(node.operands[0], across)
        older = yield self._block(node.operands[1], across)
        name = self.blocking.name(node.name, node, place)
        if block.axes:
            return self._like(node, place, newest, older, name=name)
        known, steps = self.cuts.defaults, older.steps.steps
        steps = known.consts.get(steps) if isinstance(steps, str) else steps
        if block.entry is None or steps is None or node.axis not in known.sizes:
            name = "window" + labels_of(name)
            return self._like(node, place, newest, older, kind=Recut, name=name, detail=None)
        if back := known.sizes[node.axis] - 1 - block.entry:
            return self._like(node, place, kind=Delay, name=older.name, detail=int(steps) + back)
        return newest

    def _product(self, node: Typed, place: Place) -> Task[Typed]:
        """A row of blocks of the matrix, each applied to its block of the operand."""
        [operand], first = node.operands, node.matrices[0]
        param = self.cell.params[first.name]
        made = param.source if first.transposed else param.axes
        shared = {axis: number for axis, number in place.items() if axis not in (made or ())}
        terms = []
        for inner in self.blocking.places(operand, shared):
            block = yield self._block(operand, inner)
            weights = self._weights(node, place, inner)
            terms.append(self._like(node, place, block, kind=MatMul, **weights))
        total = terms[0]
        for term in terms[1:]:
            total = self._like(node, place, total, term, kind=Apply, name="add", detail=())
        return total

    def _weights(self, product: Typed, place: Place, inner: Place) -> dict[str, Any]:
        """The name and the matrix expression of one block of a product."""
        blocks = {each: self._matrix(each, product, place, inner) for each in product.matrices}
        weights = fold(product.weights, lambda node, args: blocks.get(node, node).func(*args))
        return {"name": blocks[product.matrices[0]].name, "detail": weights}

    def _matrix(self, matrix: Typed, product: Typed, place: Place, inner: Place) -> Typed:
        """A block of one matrix, named by its `per`, row and column, with `:` for all of them."""
        param, transposed = self.cell.params[matrix.name], matrix.transposed
        given, taken = (product, place), (product.operands[0], inner)
        rows, columns = (taken, given) if transposed else (given, taken)
        takes, gives = matrix_ends(param.name, param.symmetric)
        row, column = tracks(gives, param.axes), tracks(takes, param.source or ())
        below = self.blocking.number(row, rows[1]) - self.blocking.number(column, columns[1])
        if param.symmetric and below > 0:  # That block is the transpose of its mirror image.
            rows, columns, transposed = columns, rows, not transposed
        dimensions = [(tracks(param.name, param.per), place)] * bool(param.per)
        dimensions += [(row, rows[1]), (column, columns[1])]
        labels = [" ".join(self.blocking.labels(*dimension)) or ":" for dimension in dimensions]
        while labels and labels[-1] == ":":
            labels.pop()
        name = block_name(param.name, labels)
        self.params[name] = replace(
            param,
            name=name,
            axes=self.blocking.axes(*rows, param.axes),
            source=self.blocking.axes(*columns, param.source or ()),
            per=self.blocking.axes(product, place, param.per),
            symmetric=param.symmetric and not below,
        )
        return matrix.but(name=name, detail=transposed)
