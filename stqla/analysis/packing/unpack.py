"""Writes a packed cell out, so that it is judged as if each block had been named by hand.

`W @ [h, x]` becomes `W[:,0] @ h + W[:,1] @ x`, and the first piece of `tanh(W @ x + b)` becomes
`tanh(W[0] @ x + b[0])`. Every node keeps the span of the one that it is a block of.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from fractions import Fraction
from functools import reduce
from typing import Any

from stqla.analysis.classify import mixes
from stqla.analysis.packing.blocks import (
    Gathered,
    Portion,
    Recut,
    block_name,
    labels_of,
    written_name,
)
from stqla.analysis.packing.cuts import Place, find_cuts
from stqla.analysis.packing.tracks import Track, matrix_ends, own_axes, tracks
from stqla.analysis.sizes import pinned
from stqla.graphs import reachable
from stqla.ir.cell import Cell
from stqla.ir.nodes import Apply, Axes, Delay, MatMul, Reshape, Spread, Typed, fold
from stqla.ir.numbers import Real, calculate
from stqla.ir.typed import Definition, Param, TypedCell
from stqla.primitives import PRIMITIVES
from stqla.tasks import Task, finish

_FOLDED = ("add", "sub", "mul", "div", "neg", "remainder", "lt", "le", "eq", "gt", "ge", "ne")

Maker = Callable[["_Unpacker", Typed, Place], Task[Typed]]


def unpack(cell: Cell) -> TypedCell:
    """The cell that the analysis reads: each `grad` written out, and packed values in blocks."""
    core = cell.core
    # It is kept on the cell itself. A table would confuse cells that differ only in their layout.
    if "_unpacked" not in vars(core):
        packed = any(node.op in ("join", "piece", "at") for node in core.reads)
        vars(core)["_unpacked"] = _Unpacker(core).unpacked() if packed else None
    return vars(core)["_unpacked"] or core


def _needed(cell: TypedCell, names: Iterable[str]) -> set[Typed]:
    """All that the named values are computed from, with the `init` of each state."""

    def reads(node: Typed) -> Iterable[Typed]:
        if node.op == "delay":
            init = cell.inits.get(node.name)
            return [cell.values[node.name], *([init.expr] if init else [])]
        return [cell.equations[node.name].expr] if node.op == "equation" else node.operands

    return reachable(map(cell.values.__getitem__, names), reads)


def _pruned(cell: TypedCell, kept: Iterable[str]) -> TypedCell:
    """Without what neither its outputs nor the `kept` equations need."""
    needed = _needed(cell, [*cell.inputs, *cell.outputs, *kept])
    states = {node.name for node in needed if node.op == "delay"}
    values = {name: node for name, node in cell.values.items() if node in needed}
    return replace(
        cell,
        values=values,
        equations={name: cell.equations[name] for name in values if name in cell.equations},
        order=tuple(name for name in cell.order if name in values),
        inits={name: init for name, init in cell.inits.items() if name in states},
    )


def _across(node: Typed, place: Place) -> dict[str, int]:
    """A place, without the axes that the operation works on."""
    own = own_axes(node)
    return {axis: number for axis, number in place.items() if axis not in own}


def _once(make: Maker) -> Maker:
    """Makes each block once, for the first statement that reads it."""

    def made(self: "_Unpacker", node: Typed, place: Place) -> Task[Typed]:
        place = {axis: place[axis] for axis in node.axes if axis in place}
        if (key := (make, node, *place.items())) not in self.made:
            self.made[key] = yield make(self, node, place)
        return self.made[key]

    return made


class _Unpacker:
    """Its methods make the block of a node at a place. They call one another by `yield`."""

    def __init__(self, cell: TypedCell) -> None:
        self.cell, self.cuts, self.pinned = cell, find_cuts(cell), pinned(cell)
        self.owner = ""  # the block whose statement is being written
        self.made: dict[Hashable, Typed] = {}
        self.params: dict[str, Param] = {}
        self.numbers: dict[Typed, Real] = {}  # the blocks whose values are known
        self.named = {
            name: [(self._named(value, place), place) for place in self.cuts.places(value, {})]
            for name, value in cell.values.items()
        }

    def unpacked(self) -> TypedCell:
        cell = self.cell

        def blocks(names: Iterable[str]) -> dict[str, Typed]:
            return {block.name: block for name in names for block, _ in self.named[name]}

        equations = self._define({name: cell.equations[name] for name in cell.order})
        inits = self._define(cell.inits)
        rank = {name: place for place, name in enumerate(cell.params)}
        whole = replace(
            TypedCell(*(getattr(cell, field.name) for field in fields(cell))),
            inputs={name: block.axes for name, block in blocks(cell.inputs).items()},
            outputs={name: block.axes for name, block in blocks(cell.outputs).items()},
            statics=tuple(blocks(cell.statics)),
            params=dict(sorted(self.params.items(), key=lambda item: rank[written_name(item[0])])),
            values=blocks(cell.values),
            equations=equations,
            order=tuple(equations),
            inits=inits,
            sizes=self.cuts.spaces,
        )
        # A block that reaches no output is dropped, as it would be if it had a name. But the loss
        # of a `grad` may reach none, and is kept.
        used = _needed(cell, cell.outputs)
        return _pruned(whole, blocks(name for name in cell.order if cell.values[name] not in used))

    def _define(self, statements: Mapping[str, Definition]) -> dict[str, Definition]:
        found = {}
        for name, statement in statements.items():
            for block, place in self.named[name]:
                self.owner = block.name
                expr = finish(self._operand(self.cell.values[name], statement.expr, place))
                found[block.name] = statement._replace(expr=expr, axes=block.axes)
        return found

    def _like(self, node: Typed, place: Place, *operands: Typed, **changes: Any) -> Typed:
        """A block of a node: the same operation, on these operands."""
        own = {"axes": self.cuts.axes(node, place), "operands": operands, "owner": self.owner}
        return node.but(**own | changes)

    def _new(
        self,
        kind: type[Typed],
        name: str,
        node: Typed,
        place: Place,
        *operands: Typed,
        detail: Any = None,
    ) -> Typed:
        """A block of a node, as another operation."""
        axes = self.cuts.axes(node, place)
        return kind(name, axes, operands, detail, node.span, self.owner, node.complex)

    def _named(self, node: Typed, place: Place) -> Typed:
        """A block of an input, an equation, a delay or a vector parameter."""
        if node.op == "delay":
            name = self.cuts.name(node.name, self.cell.values[node.name], place)
            return self._like(node, place, name=name)
        name = self.cuts.name(node.name, node, place)
        block = self._like(node, place, name=name, owner=name if node.op == "equation" else "")
        if node.op == "param":
            self.params[name] = replace(self.cell.params[node.name], name=name, axes=block.axes)
        return block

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
            return (
                yield self._portion(node, place, (yield self._mixed(node, _across(node, place))))
            )
        operands = []
        for operand in node.operands:
            operands.append((yield self._operand(node, operand, place)))
        if node.op == "spread" and node.like is not None:
            return self._like(node, place, *operands, detail=(yield self._block(node.like, place)))
        name = node.name if operands else self.cuts.name(node.name, node, place)
        return self._folded(self._like(node, place, *operands, name=name), node, place)

    def _blocks(self, node: Typed, fixed: Place) -> Task[list[Typed]]:
        blocks = []
        for place in self.cuts.places(node, fixed):
            blocks.append((yield self._block(node, place)))
        return blocks

    def _operand(self, node: Typed, operand: Typed, place: Place) -> Task[Typed]:
        """The block of a coordinatewise operand. It may need other primes than its reader."""
        block = yield self._block(operand, place)
        ours, theirs = self.cuts.remains(node, place), self.cuts.remains(operand, place)
        primed = [axis for axis in operand.axes if ours[axis] != theirs[axis]]
        source, target = (self.cuts.axes(each, place, primed) for each in (operand, node))
        return self._renamed(block, source, target, node)

    def _renamed(self, block: Typed, source: Axes, target: Axes, reader: Typed) -> Typed:
        """A block under the axes that its reader knows it by."""
        if source == target:
            return block
        axes = (*(axis for axis in block.axes if axis not in source), *target)
        return Reshape("", axes, (block,), (source, target), reader.span, self.owner, block.complex)

    def _folded(self, block: Typed, node: Typed, place: Place) -> Typed:
        """One entry of an `index` is a number, so a `where` that it decides reads one branch."""
        numbers = self.numbers
        if node.op == "index":
            if (entry := self.cuts.block(Track(node, node.name), place).entry) is not None:
                numbers[block] = Fraction(entry)
        elif node.op == "number" or (node.op, node.name) in self.pinned:
            with suppress(LookupError):
                numbers[block] = self.cuts.defaults.number(block)
        elif node.op in _FOLDED and numbers.keys() >= set(block.operands):
            with suppress(ArithmeticError, ValueError):
                numbers[block] = calculate(node.op, *map(numbers.__getitem__, block.operands))
        elif node.op == "where" and node.operands[0].axes and block.operands[0] in numbers:
            chosen = block.operands[1 if numbers[block.operands[0]] else 2]
            is_full = len(chosen.axes) == len(block.axes)
            return chosen if is_full else self._new(Spread, "", node, place, chosen)
        return block

    def _rearranged(self, node: Typed, place: Place) -> Task[Typed]:
        """A block of a join, a piece, an `at` or a reshape is just a block of an operand."""
        across, source = _across(node, place), self.cuts.source(node, place)
        if source is None:
            return (yield self._portion(node, place, (yield self._recut(node, across))))
        operand, taken, inner = source
        inner = across | inner
        block = yield self._block(operand, inner)
        if node.op == "reshape":
            made = node.target
        elif node.op == "piece":
            made = node.parts[node.place]
        else:
            made = [axis for axis in node.axes if axis not in across]
        ours, theirs = self.cuts.remains(node, place), self.cuts.remains(operand, inner)
        primed = [axis for axis in across if ours[axis] != theirs[axis]]
        before = self.cuts.axes(operand, inner, [*primed, *taken])
        return self._renamed(block, before, self.cuts.axes(node, place, [*primed, *made]), node)

    @_once
    def _recut(self, node: Typed, place: Place) -> Task[Typed]:
        """The whole result of a rearrangement that no cut passes."""
        operands: list[Typed] = []
        for operand in node.operands:
            operands += yield self._blocks(operand, place)
        return self._new(Recut, "split" if node.op == "piece" else node.op, node, place, *operands)

    @_once
    def _mixed(self, node: Typed, place: Place) -> Task[Typed]:
        """The whole result of a function that mixes coordinates."""
        operands = []
        for operand in node.operands:
            first, *rest = yield self._blocks(operand, place)
            operands.append(
                self._new(Gathered, "", operand, place, first, *rest) if rest else first
            )
        return self._like(node, place, *operands)

    def _portion(self, node: Typed, place: Place, whole: Typed) -> Task[Typed]:
        """A block of a value that can only be made `whole` along the axes that it works on."""
        own = tracks(node, tuple(axis for axis in node.axes if axis in own_axes(node)))
        if self.cuts.count(*own) == 1:
            return whole
        type_givers = []
        if whole.op == "recut":
            type_givers = [whole]
        elif PRIMITIVES[node.op].mixes == "keeps":
            type_givers = [(yield self._block(node.operands[0], place))]
        name = block_name("", self.cuts.labels(own, place))
        return self._new(Portion, name, node, place, whole, *type_givers)

    def _window(self, node: Typed, place: Place) -> Task[Typed]:
        """One entry of a window is a delay."""
        block, across = self.cuts.block(Track(node, node.axis), place), _across(node, place)
        newest = yield self._block(node.operands[0], across)
        older = yield self._block(node.operands[1], across)
        name = self.cuts.name(node.name, node, place)
        if block.axes:
            return self._like(node, place, newest, older, name=name)
        known, lag = self.cuts.defaults, older.steps.steps  # that of the newest entry
        lag = known.consts.get(lag) if isinstance(lag, str) else lag
        if block.entry is None or lag is None or node.axis not in known.sizes:
            return self._new(Recut, "window" + labels_of(name), node, place, newest, older)
        if back := known.sizes[node.axis] - 1 - block.entry:
            return self._new(Delay, older.name, node, place, detail=int(lag) + back)
        return newest

    def _product(self, node: Typed, place: Place) -> Task[Typed]:
        """A row of blocks of the matrix, each applied to its block of the operand."""
        [operand], param = node.operands, self.cell.params[node.matrices[0].name]
        made = (param.source or ()) if node.transposed else param.axes
        shared = {axis: number for axis, number in place.items() if axis not in made}
        terms = []
        for inner in self.cuts.places(operand, shared):
            block = yield self._block(operand, inner)
            name, weights = self._weights(node, place, inner)
            terms.append(self._new(MatMul, name, node, place, block, detail=weights))
        return reduce(lambda a, b: self._new(Apply, "add", node, place, a, b, detail=()), terms)

    def _weights(self, product: Typed, place: Place, inner: Place) -> tuple[str, Typed]:
        """The name and the matrix expression of one block of a product."""
        blocks = {each: self._matrix(each, product, place, inner) for each in product.matrices}
        weights = fold(product.weights, lambda node, args: blocks.get(node, node).func(*args))
        return blocks[product.matrices[0]].name, weights

    def _matrix(self, matrix: Typed, product: Typed, place: Place, inner: Place) -> Typed:
        """A block of one matrix, named by its `per`, row and column, with `:` for all of them."""
        cuts, param, transposed = self.cuts, self.cell.params[matrix.name], matrix.transposed
        given, taken = (product, place), (product.operands[0], inner)  # each a value and a place
        rows, columns = (taken, given) if transposed else (given, taken)
        takes, gives = matrix_ends(param)
        row_tracks, column_tracks = tracks(gives, param.axes), tracks(takes, param.source or ())
        row, column = cuts.number(row_tracks, rows[1]), cuts.number(column_tracks, columns[1])
        if param.symmetric and row > column:  # That block is the transpose of its mirror image.
            rows, columns, transposed = columns, rows, not transposed
        dimensions = [(tracks(param.name, param.per), place)] if param.per else []
        dimensions += [(row_tracks, rows[1]), (column_tracks, columns[1])]
        labels = [" ".join(cuts.labels(*dimension)) or ":" for dimension in dimensions]
        while labels and labels[-1] == ":":
            labels.pop()
        name = block_name(param.name, labels)
        self.params[name] = replace(
            param,
            name=name,
            axes=cuts.axes(*rows, param.axes),
            source=cuts.axes(*columns, param.source or ()),
            per=cuts.axes(product, place, param.per),
            symmetric=param.symmetric and row == column,
        )
        return matrix.but(name=name, detail=transposed)
