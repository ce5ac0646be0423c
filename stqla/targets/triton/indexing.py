"""Which entries of its arguments a tile of a value needs.

A tile is a matrix. The steps, the key and the columns lie along its two sides, and it has one
coordinate on any other axis. A value is wanted *at* an index for each of its axes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from stqla.step.value import REDUCTIONS, Axis, Shape, Value, count
from stqla.targets.triton.work import INVERSE, Work, walked_axes

LEAST_BLOCK = 16  # Tensor cores take nothing smaller.
SCANS = ("decay", "decay_back")
COSTLY = (*REDUCTIONS, *SCANS, INVERSE)


class Subscript(NamedTuple):
    """The coordinates that a tile has on one axis."""

    code: str  # an expression for an integer, or for a vector of them
    limit: int  # They are less than this, which may exceed the size of the axis.
    side: int | None = None  # of the tile, along which a vector lies
    length: int = 1
    follows: frozenset[str] = frozenset()  # the counters of loops or of the grid that it depends on

    @classmethod
    def fixed(cls, position: int) -> "Subscript":
        return cls(str(position), position + 1)

    @property
    def laid(self) -> str:
        """Its code, in a shape that broadcasts against the tile."""
        return f"({self.code})" + {None: "", 0: "[:, None]", 1: "[None, :]"}[self.side]

    def changed(self, code: str, limit: int) -> "Subscript":
        """Another subscript, whose `code` has a pair of braces in place of this one's."""
        return self._replace(code=code.format(f"({self.code})"), limit=limit)

    def digit(self, stride: int, size: int) -> "Subscript":
        if self.code.isdigit():
            return Subscript.fixed(int(self.code) // stride % size)
        return self.changed(f"{{}} // {stride} % {size}", size)


At = Mapping[Axis, Subscript]


class Wanted(NamedTuple):
    """A tile of a value."""

    value: Value
    indices: tuple[Subscript, ...]

    @classmethod
    def of(cls, value: Value, at: At) -> "Wanted":
        return cls(value, tuple(at[axis] for axis in value.axes))

    @property
    def at(self) -> dict[Axis, Subscript]:
        return dict(zip(self.value.axes, self.indices, strict=True))

    @property
    def shape(self) -> tuple[int, int]:
        lengths = {index.side: index.length for index in self.indices}
        return lengths.get(0, 1), lengths.get(1, 1)

    @property
    def transposed(self) -> "Wanted":
        flipped = (i if i.side is None else i._replace(side=1 - i.side) for i in self.indices)
        return Wanted(self.value, tuple(flipped))


class Cut(NamedTuple):
    """How much a block of threads holds at once."""

    keys: int
    columns: int
    sums: int  # that may share a loop
    apart: bool = False  # whether each block computes only one of the kernel's values
    lean: bool = False  # whether its loops work out their addresses at each turn, and keep none


class Tiling:
    """Cuts some axes into `blocks` of given sizes, and names the variables that count those. A tile
    always holds the axes in `steps` whole. Up to `sums` sums may share a loop."""

    key: Axis | None = None  # of a linear memory
    column: Axis | None = None

    def __init__(
        self, values: Iterable[Value], blocks: dict[Axis, int], steps: Shape, sums: int
    ) -> None:
        self.blocks, self.steps, self.sums = blocks, steps, sums
        axes = dict.fromkeys(axis for value in values for axis in value.axes)
        self.numbers = {axis: number for number, axis in enumerate(axes)}

    def turns(self, axis: Axis) -> int:
        return -(-axis.size // self.blocks.get(axis, 1))

    def spanned(self, axes: Iterable[Axis]) -> Shape:
        """The axes that a tile may not hold whole, and that a loop or the grid then has to cover.
        The key and the columns come last."""
        found = (axis for axis in axes if axis not in self.steps)
        return tuple(
            sorted(found, key=lambda a: (a == self.column, a == self.key, self.numbers[a]))
        )

    def tiled(self, axes: Shape) -> Shape:
        return tuple(axis for axis in self.blocks if axis in axes)

    def counter(self, axis: Axis, depth: int = 0) -> str:
        """A sum within a loop or a grid over the same axis is told apart by its depth."""
        return f"i{self.numbers[axis]}_{depth}"

    def counters(self, axes: Iterable[Axis], depth: int = 0) -> tuple[str, ...]:
        return tuple(self.counter(axis, depth) for axis in self.spanned(axes) if axis.size > 1)

    def index(self, axis: Axis, side: int | None, turn: int | None, depth: int = 0) -> Subscript:
        """The subscript of block number `turn`, or else of the one at the axis's counter."""
        turns, block, counter = self.turns(axis), self.blocks.get(axis), self.counter(axis, depth)
        follows = frozenset(self.counters([axis], depth if turn is None else 0))
        if block is None:
            return Subscript(counter if turns > 1 else "0", turns, follows=follows)
        code = f"tl.arange(0, {block})"
        if turns > 1:
            code += f" + {counter if turn is None else turn} * {block}"
        return Subscript(code, (turns if turn is None else turn + 1) * block, side, block, follows)

    def whole(self, value: Value, key_turn: int | None = None) -> Wanted:
        """The tile in which a value is stored."""
        tiled = self.tiled(value.axes)
        sides = {axis: side for side, axis in enumerate(tiled)}
        if len(tiled) == 1 and not tiled[0].name.startswith("#now"):
            sides[tiled[0]] = 1
        turns = {self.key: key_turn}
        return Wanted(value, tuple(self.index(a, sides.get(a), turns.get(a)) for a in value.axes))

    def is_product(self, value: Value) -> bool:
        """Whether it is a product of two matrices, for tensor cores."""
        return (
            value.op == "dot" and len(self.tiled(value.axes)) == 2 and bool(self.tiled(value.over))
        )

    def operands(self, wanted: Wanted, depth: int = 1, key_turn: int | None = None) -> list[Wanted]:
        """The tiles of its arguments that a tile needs. A product's left factor comes first, and a
        join lists only the parts that it may take entries from."""
        value, at = wanted.value, wanted.at
        if value.op == "join":
            return [part for part, _ in parts(wanted)]
        if value.op == "view":
            at = _viewed(wanted)
        elif value.op == "slice":
            ((offset, own),) = value.spans
            at[value.along[0]] = _flattened(own, at, offset)
        elif value.op == INVERSE:
            now, then = value.along
            at[now], at[then] = at[then], at[now]
        elif value.op in SCANS and is_cheap(*value.args):
            index, (axis,) = at[value.along[0]], value.along
            back = f"tl.minimum({{}} + 1, {axis.size - 1})"
            at[axis] = index.changed(
                "tl.maximum({} - 1, 0)" if value.op == "decay" else back, axis.size
            )
        elif value.op in REDUCTIONS:
            return self._terms(wanted, depth, key_turn)
        return [Wanted.of(arg, at) for arg in value.args]

    def _terms(self, wanted: Wanted, depth: int, key_turn: int | None) -> list[Wanted]:
        value, at = wanted.value, wanted.at

        def summed(sides: Iterable[int]) -> dict[Axis, Subscript]:
            side_of = dict(zip(self.tiled(value.over), sides, strict=False))
            turns = {self.key: key_turn}
            return {a: self.index(a, side_of.get(a), turns.get(a), depth) for a in value.over}

        if not self.is_product(value):
            taken = {index.side for index in wanted.indices}
            at |= summed(side for side in (0, 1) if side not in taken)
            return [Wanted.of(arg, at) for arg in value.args]
        is_left = any(at[axis].side == 0 for axis in value.args[0].axes if axis in at)
        left, right = value.args if is_left else value.args[::-1]
        return [Wanted.of(left, at | summed([1])), Wanted.of(right, at | summed([0]))]


class ChunkTiling(Tiling):
    """The tiling of a chunk program."""

    key: Axis
    column: Axis

    def __init__(self, work: Work, cut: Cut) -> None:
        self.key, self.column = work.key, work.column
        steps = tuple(sorted({*work.steps, *walked_axes(work.program)}))
        blocks = {axis: padded(axis.size) for axis in steps}
        for axis, block in ((work.key, cut.keys), (work.column, cut.columns)):
            blocks[axis] = min(block, padded(axis.size))
        super().__init__(work.program.values, blocks, steps, cut.sums)


def is_cheap(*values: Value) -> bool:
    """Whether they take only loads and coordinatewise work."""
    return all(value.op not in COSTLY and is_cheap(*value.args) for value in values)


def parts(join: Wanted) -> Iterator[tuple[Wanted, int]]:
    """Each part that the tile may take entries from, and the position at which it ends."""
    value, at = join.value, join.at
    index = at[value.along[0]]
    for part, (offset, own) in zip(value.args, value.spans, strict=True):
        size = count(own)
        if index.code.isdigit():
            if not offset <= int(index.code) < offset + size:
                continue
            inner = Subscript.fixed(int(index.code) - offset)
        else:  # Positions outside the part wrap around, so that no load strays.
            inner = index.changed(f"({{}} + {-offset % size}) % {size}", size)
        yield Wanted.of(part, at | _unflattened(own, inner)), offset + size


def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), LEAST_BLOCK)


def _viewed(view: Wanted) -> dict[Axis, Subscript]:
    """The subscripts of a view's argument. Runs of axes with equally many entries are matched."""
    at, source = view.at, view.value.args[0].axes
    found = {axis: at.get(axis, Subscript.fixed(0)) for axis in source if axis.size == 1}
    new, old = ([axis for axis in axes if axis.size > 1] for axes in (view.value.axes, source))
    while new:
        given, taken = [new.pop(0)], [old.pop(0)]
        while count(given) != count(taken):
            shorter, rest = (given, new) if count(given) < count(taken) else (taken, old)
            shorter.append(rest.pop(0))
        found |= _unflattened(tuple(taken), _flattened(tuple(given), at))
    return found


def _flattened(axes: Shape, at: At, offset: int = 0) -> Subscript:
    terms = [(at[axis], count(axes[n + 1 :])) for n, axis in enumerate(axes)]
    if len(terms) == 1 and not offset:
        return terms[0][0]
    limit = offset + 1 + sum((index.limit - 1) * stride for index, stride in terms)
    if all(index.code.isdigit() for index, _ in terms):
        return Subscript.fixed(limit - 1)
    code = " + ".join([*(f"({index.code}) * {stride}" for index, stride in terms), str(offset)])
    widest = max((index for index, _ in terms), key=lambda index: index.length)
    follows = frozenset(name for index, _ in terms for name in index.follows)
    return widest._replace(code=code, limit=limit, follows=follows)


def _unflattened(axes: Shape, index: Subscript) -> dict[Axis, Subscript]:
    if len(axes) == 1:
        return {axes[0]: index}
    return {axis: index.digit(count(axes[n + 1 :]), axis.size) for n, axis in enumerate(axes)}
