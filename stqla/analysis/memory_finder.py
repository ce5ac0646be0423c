"""Reads a cell's loop as a linear memory, in the forms that the compiler chunks.

`memory.py` knows only products and sums. So the equations are first respelled as a step program
would have them: with no names or reshapes on the loop, and with masks, means and explicit
transition matrices written as products and sums. Each choice of key is tried in turn.
"""

from collections.abc import Iterable
from functools import reduce

from stqla.analysis.memory import Forms, NotAMemory
from stqla.analysis.memory_loop import DEEPEST, ONE, MemoryLoop
from stqla.analysis.packing.blocks import is_identity
from stqla.analysis.sizes import Sizes
from stqla.graphs import components, inverted, postorder, reachable
from stqla.ir.nodes import Axes, Reshape, Spread, Typed, literal
from stqla.ir.typed import TypedCell

m = Typed.m
_MOST_PARTS = 400  # into which the coefficients of one memory are taken apart
_SUMS = ("sum", "mean", "dot")
_FACTORED = ("equation", "spread", "mul", "outer", "div", "neg")

Names = dict[str, str]
"""What the memory calls each axis of a value."""


class MemoryFinder:
    """Finds the memories of a cell that has no `grad`."""

    def __init__(self, cell: TypedCell) -> None:
        self.cell, self.sizes = cell, Sizes(cell)
        self.outputs = {cell.values[name] for name in cell.outputs}
        # A loss that is only differentiated reaches no output, so it does not use the state.
        needed = reachable(self.outputs, cell.reads.__getitem__)
        self.readers = inverted(filter(needed.__contains__, cell.reads), cell.reads.__getitem__)
        parts = components(cell.reads, cell.reads.__getitem__)
        self._loops = {node.name: part for part in parts for node in part if node.op == "equation"}

    def find(self, name: str, with_readers: bool) -> MemoryLoop:
        """The loop of a state as a memory. Raises `NotAMemory`, with a node of the cell.

        `with_readers` adds the reads that follow the loop, and lets nothing else use the state.
        """
        loop = sorted(self._loops[name], key=self.cell.position.__getitem__)
        delays = [node for node in loop if node.op == "delay"]
        state = delays[0]
        for delay in delays:
            if (delay.name, delay.steps) != (state.name, 1):
                raise NotAMemory(delay, "is not the last value of the loop's only state")
        if len(state.axes) < (2 if with_readers else 1):
            raise NotAMemory(state, "is not a matrix")
        if state.complex:
            raise NotAMemory(state, "is complex")
        faults = []
        for key in _possible_keys(state.axes, loop):
            speller = _Respeller(self, set(loop), state, key)
            try:
                return speller.memory(with_readers)
            except NotAMemory as fault:
                fault.node = speller.written.get(fault.node, fault.node)
                faults.append((speller.progress, fault))
        raise max(faults, key=lambda fault: fault[0])[1]


def _possible_keys(axes: Axes, loop: list[Typed]) -> list[Axes]:
    """One axis, all but one, those of a sum on the loop, or all."""
    keys: list[Axes] = [(axis,) for axis in axes]
    keys += [axes[:at] + axes[at + 1 :] for at in range(len(axes))]
    keys += [tuple(a for a in axes if a in node.over) for node in loop if node.op in _SUMS]
    return [key for key in dict.fromkeys([*keys, axes]) if key]


class _Respeller:
    """Respells what moves with a state, for one choice of its key."""

    def __init__(self, finder: MemoryFinder, loop: set[Typed], state: Typed, key: Axes) -> None:
        self.finder, self.cell, self.size = finder, finder.cell, finder.sizes.of
        self.loop, self.state, self.key = loop, state, key
        self.respelled: dict[Typed, Typed] = {}  # the new spelling of each node that moves
        self.names: dict[Typed, Names] = {}
        self.written: dict[Typed, Typed] = {}  # the node of the cell that each new one is from
        self.room = _MOST_PARTS
        self.progress = 0  # The fault of the key that got furthest is the one to report.

    def memory(self, with_readers: bool) -> MemoryLoop:
        cell, state, new = self.cell, self.state, self.cell.values[self.state.name]
        nodes = reachable(self.loop, self._readers_of_matrix) if with_readers else self.loop
        for node in sorted(nodes, key=lambda node: (node.op != "delay", cell.position[node])):
            if node.op == "delay":
                if (node.name, node.steps) == (state.name, 1):
                    self.respelled[node], self.names[node] = state, {a: a for a in node.axes}
            elif node in self.loop or any(map(self._is_keyed, cell.reads[node])):
                self.respelled[node] = self._respell(node)
                self.written.setdefault(self.respelled[node], node)
        if any(self.names[new][axis] != axis for axis in new.axes):
            raise NotAMemory(new, "has its axes in another order")

        loop, moving = self._moving([self.respelled[new]]), self._moving(self.respelled.values())
        looped, keyed = set(loop), set(filter(self._has_key, moving))
        moving = [node for node in moving if node in looped or keyed.intersection(node.operands)]
        forms = Forms(state, self.key, moving, self._operands, lambda node: node, ONE)
        named = (node for node in self.respelled if node.op == "equation")
        found = MemoryLoop(state, self.key, loop, forms, {self.respelled[n]: n.name for n in named})
        self.progress = 2 if forms.reads else 1
        if with_readers:
            self._check_uses(found)
        return found

    def _readers_of_matrix(self, node: Typed) -> list[Typed]:
        """After the loop, the state is followed for as long as values have as many axes."""
        holds = node in self.loop or len(node.axes) >= len(self.state.axes)
        return self.finder.readers[node] if holds else []

    def _is_keyed(self, node: Typed) -> bool:
        return node in self.respelled and self._has_key(self.respelled[node])

    def _has_key(self, node: Typed) -> bool:
        return any(axis in self.key for axis in node.axes)

    def _operands(self, node: Typed) -> tuple[Typed, ...]:
        return self.cell.reads.get(node, ()) if node.op == "equation" else node.operands

    def _moving(self, roots: Iterable[Typed]) -> list[Typed]:
        """The new nodes between the state and the roots, each after its operands."""
        found = {self.state: None}
        for node in postorder(roots, lambda node: () if node in self.cell.reads else node.operands):
            if any(operand in found for operand in node.operands):
                found[node] = None
        return [*found]

    def _check_uses(self, found: MemoryLoop) -> None:
        """The matrix may only be read by sums, and some axis must hold columns that share keys."""
        state, reads = self.state, found.forms.reads
        for node in filter(self._is_keyed, self.respelled):
            if node in self.finder.outputs:
                raise NotAMemory(node, "is an output, so the matrix is used whole")
            for reader in self.finder.readers[node]:
                if reader not in self.respelled:
                    raise NotAMemory(reader, "keeps the whole matrix for a later step")
        if not (reads and found.step.gate):
            raise NotAMemory(state, "is not both kept and read by a sum along one of its axes")
        shared = set(state.axes) - set(self.key)
        for matrix in (found.step, *reads.values()):
            gates = [(matrix.gate.keyed, False)] if matrix.gate else []
            for root, is_term in gates + [(write.key, True) for write in matrix.writes]:
                for factor in self._keyed_factors(root, is_term):
                    if not (shared := shared - set(factor.axes)):
                        what = "a term" if is_term else "a gate or query"
                        fault = f"is {what} that differs from column to column"
                        raise NotAMemory(self._widest_written(factor), fault)

    def _keyed_factors(self, root: Typed, is_term: bool) -> list[Typed]:
        """Those that vary along the key. What is written may also be a sum of products."""

        def parts(item: tuple[Typed, bool]) -> list[tuple[Typed, bool]]:
            node, adds = item
            if node.op not in _FACTORED and not (adds and node.op in ("add", "sub")):
                return []
            operands = enumerate(self._operands(node))
            return [(each, adds and (node.op, at) != ("div", 1)) for at, each in operands]

        ends = (item[0] for item in postorder([(root, is_term)], parts) if not parts(item))
        return [*filter(self._has_key, ends)]

    def _widest_written(self, root: Typed) -> Typed:
        """The part of a coefficient to blame, among those that the cell has written."""
        written = self.cell.reads
        parts = postorder([root], lambda node: () if node in written else node.operands)
        known = (node for node in parts if node in written)
        return max(known, default=self.state, key=lambda node: len(node.axes))

    def _respell(self, node: Typed) -> Typed:
        """An operation whose moving operands are already respelled."""
        op, reads = node.op, self.cell.reads[node]
        names: Names = {}
        for read in reads:
            for axis, name in self.names.get(read, {}).items():
                if names.setdefault(axis, name) != name:
                    raise NotAMemory(node, "combines the state with a transpose of it")
        if op == "reshape":
            return self._renaming(node, names)
        summed = node.over if op in _SUMS else ()
        if (explicit := self._explicit(node, summed, names)) is not None:
            return explicit
        for axis in (axis for read in (node, *reads) for axis in read.axes if axis not in names):
            names[axis] = self._free_name(axis, names)
        self.names[node] = {axis: names[axis] for axis in node.axes}
        args = [
            self.respelled[r] if r in self.respelled else self._renamed(r, names) for r in reads
        ]
        axes, over = (tuple(names[axis] for axis in each) for each in (node.axes, summed))
        if op in ("equation", "spread"):
            return _spread(args[0], axes)
        if op in ("dropout", "locked_dropout"):
            mask = node.func(Spread("", node.axes, (ONE,)), reads[1])
            return args[0] * self._renamed(mask, names)
        if op == "noise" and node.name == "normal" and reads[1] not in self.respelled:
            return args[0] + self._renamed(node.func(literal(0), reads[1]), names)
        if op in ("mul", "outer", "dot") and not self.respelled.keys() >= set(reads):
            main, factor = args if reads[0] in self.respelled else args[::-1]
            args = [reduce(m.mul, self._factors(factor), main)]
        elif op in ("add", "sub", "neg", "div", "where"):
            return m.apply(op, *args)
        elif op not in ("sum", "mean"):
            raise NotAMemory(node, "neither scales the state nor sums it along one axis")
        # The sum along the key, which is a read, is kept apart from that along other axes.
        keyed = tuple(axis for axis in over if axis in self.key)
        for part in (keyed, tuple(axis for axis in over if axis not in keyed)):
            args = [m.sum(args[0], over=part)] if part else args
        return args[0] / m.count(summed) if op == "mean" else args[0]

    def _free_name(self, axis: str, names: Names) -> str:
        """An axis that a value gains is the state's, if it has lost one of that name or size."""
        lost = [each for each in self.key if each not in names.values()]
        if axis not in self.state.axes:
            lost = [each for each in lost if self.size(each) == self.size(axis)]
            axis = lost[0] if lost else axis
        while axis in names.values():
            axis += "'"
        return axis

    def _renaming(self, node: Typed, names: Names) -> Typed:
        """A reshape that only renames axes is left out."""
        if [*map(self.size, node.source)] != [*map(self.size, node.target)]:
            raise NotAMemory(node, "flattens the state")
        old = dict(zip(node.target, node.source, strict=True))
        self.names[node] = {axis: names[old.get(axis, axis)] for axis in node.axes}
        return self.respelled[node.operands[0]]

    def _inner(self, node: Typed) -> Typed:
        """The operation behind a name, unless the name broadcasts it."""
        while node.op == "equation" and len(self.cell.reads[node][0].axes) == len(node.axes):
            node = self.cell.reads[node][0]
        return node

    def _renamed(self, node: Typed, names: Names, depth: int = DEEPEST) -> Typed:
        """A value that does not move, under the memory's axes. Its terms stay in sight."""
        source = tuple(axis for axis in node.axes if names[axis] != axis)
        if not source:
            return node
        inner, self.room = self._inner(node), self.room - 1
        if depth and self.room > 0:
            if inner.op == "reshape" and len(inner.source) == len(inner.target) == 1:
                back = names | {inner.source[0]: names[inner.target[0]]}
                return self._renamed(inner.operands[0], back, depth - 1)
            if inner.op in ("add", "sub", "neg", "mul", "outer", "div") and node.axes[1:]:
                operands = (self._renamed(each, names, depth - 1) for each in inner.operands)
                return m.apply(inner.op, *operands)
        axes, target = (tuple(names[axis] for axis in each) for each in (node.axes, source))
        return Reshape("", axes, (node,), (source, target))

    def _factors(self, node: Typed) -> list[Typed]:
        """A product of a gate for the keys and one for the columns is applied as those two."""
        found, pending = [], [node]
        while pending:
            inner = self._inner(node := pending.pop())
            wide = self._has_key(node) and set(node.axes) >= set(self.state.axes) != set(self.key)
            self.room -= wide
            if wide and self.room > 0 and inner.op in ("mul", "outer"):
                pending += inner.operands[::-1]
            elif wide and self.room > 0 and inner.op in ("div", "neg"):
                found.append(ONE / inner.operands[1] if inner.op == "div" else literal(-1))
                pending.append(inner.operands[0])
            else:
                found.append(node)
        return found

    def _explicit(self, node: Typed, summed: Axes, names: Names) -> Typed | None:
        """A product with a matrix that the cell has built, from the key to an axis of its size, as
        in `dot(identity - b * outer(k, k2), S[t-1], K)`. None for any other operation."""
        if len(summed) != 1 or (names.get(summed[0]),) != self.key or node.op == "mean":
            return None
        product = node if node.op == "dot" else self._inner(node.operands[0])
        factors = sorted(product.operands, key=self.respelled.__contains__)
        if not (product is node or product.op in ("mul", "outer")) or factors[0] in self.respelled:
            return None
        matrix, main = factors
        names = dict(self.names[main])
        new = [axis for axis in matrix.axes if axis not in main.axes]
        is_square = (
            len(new) == 1 and summed[0] in main.axes and self.size(*new) == self.size(*summed)
        )
        if product not in self.loop or not is_square:
            return None
        names[new[0]] = self.key[0]
        self.names[node] = {axis: names[axis] for axis in node.axes}
        found = self._applied(matrix, self.respelled[main], summed[0], new[0], names, DEEPEST)
        return _spread(found, tuple(self.names[node].values()))

    def _applied(
        self, matrix: Typed, main: Typed, old: str, new: str, names: Names, depth: int
    ) -> Typed:
        """The sum of matrix * main along `old`, term by term."""
        if new not in matrix.axes:
            return m.sum(main * self._renamed(matrix, names), over=self.key)
        if old not in matrix.axes:
            return m.sum(main, over=self.key) * self._renamed(matrix, names)

        def applied(part: Typed, main: Typed = main) -> Typed:
            return self._applied(part, main, old, new, names, depth - 1)

        op, args, self.room = matrix.op, self._operands(matrix), self.room - 1
        narrow = [arg for arg in args if not {old, new} <= set(arg.axes)]
        if is_identity(matrix):
            return main
        if depth and self.room > 0:
            if op in ("equation", "spread"):
                return applied(args[0])
            if op in ("add", "sub", "neg"):
                return m.apply(op, *map(applied, args))
            if narrow and (op in ("mul", "outer") or (op == "div" and args[1] is narrow[-1])):
                by, rest = args[::-1] if args[1] is narrow[-1] else args
                op, factor = "div" if op == "div" else "mul", self._renamed(by, names)
                if old in by.axes:
                    return applied(rest, m.apply(op, main, factor))
                return m.apply(op, applied(rest), factor)
        raise NotAMemory(matrix, "is not a sum of diagonals and outer products")


def _spread(node: Typed, axes: Axes) -> Typed:
    return node if len(node.axes) == len(axes) else Spread("", axes, (node,))
