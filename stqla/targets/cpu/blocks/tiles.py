"""Products and triangular systems of static shapes, a tile of the result at a time in registers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stqla.codegen.kernel import Operand, Reg
from stqla.step.chunk import Steps
from stqla.step.value import Axis, Shape, Value, count
from stqla.targets.cpu.blocks.prefetch import Prefetcher
from stqla.targets.cpu.blocks.strided import BlockKernel, Position, Strided, every, stretches
from stqla.targets.cpu.microkernel import HEIGHT

TALLEST = 16  # rows of a tile that is one vector wide
UNROLLED_DEPTH = 2


class _Tile(NamedTuple):
    """The part of a result that is in registers. Each of its *cells* is one vector."""

    k: BlockKernel
    lane: Axis
    rows: Axis
    corner: Position
    height: int
    width: int  # in vectors

    def cells(self) -> list[Position]:
        across = range(0, self.width * self.k.lanes, self.k.lanes)
        return [{self.rows: i, self.lane: j} for i in range(self.height) for j in across]

    def depths(self, depth: Axis, last: Axis | None) -> Iterator[tuple[Reg, int]]:
        """As `stretches`, less those where a triangular factor is 0 in all of the tile's rows.
        `last` is that factor's `last_axis`."""
        k, top = self.k, self.corner[self.rows]
        if not last or depth.size % UNROLLED_DEPTH or {depth, self.rows} != {*Steps.of(last.size)}:
            yield from stretches(k, depth.size, UNROLLED_DEPTH)
            return
        first = top - top % UNROLLED_DEPTH if last == depth else 0
        stop = depth.size if last == depth else top + self.height
        with k.loop(first, stop, UNROLLED_DEPTH) as start:
            yield start, UNROLLED_DEPTH

    def entries(self, whole: Strided | float) -> Iterable[Operand]:
        if isinstance(whole, Strided):
            return self.load(whole.at(self.corner))
        return [whole] * len(self.cells())

    def load(self, block: Strided) -> Iterator[Reg]:
        """Each cell's entry, in a block that starts at the corner. None is loaded twice."""
        loaded: dict[int, Reg] = {}
        for cell in map(block.at, self.cells()):
            if cell.offset not in loaded:
                loaded[cell.offset] = cell.load(self.lane)
            yield loaded[cell.offset]


class _Sums:
    def __init__(self, tile: _Tile, starts: Sequence[Operand]) -> None:
        self.tile, self.cells = tile, tile.k.array(len(starts), vector=True)
        for n, start in enumerate(starts):
            self.cells[n] = start

    def add(self, a: Strided, b: Strided) -> None:
        for n, pair in enumerate(zip(self.tile.load(a), self.tile.load(b), strict=True)):
            self.cells[n] = self.tile.k.fma(*pair, self.cells[n])

    def store(self, result: Strided) -> None:
        for n, cell in enumerate(self.tile.cells()):
            result.at(self.tile.corner).at(cell).store(self.cells[n], self.tile.lane)


def write_product(
    k: BlockKernel,
    value: Value,
    args: list[Strided | float],
    result: Strided,
    triangles: Mapping[Value, Axis],
    prefetcher: Prefetcher,
) -> None:
    """For a `product`, whose arguments are blocks or numbers."""
    (lane, rows), (x, y, *factors) = value.along, args
    depths = [_depth(value, a, b) for a, b in zip(value.args[2::2], value.args[3::2], strict=True)]
    lasts = [triangles.get(a) for a in value.args[2::2]]
    # The outer loop walks the larger operand, so that the smaller stays in the nearest cache.
    by_rows = rows.size > depths[0][-1].size
    for tile in _tiles(k, value.axes, lane, rows, by_rows):
        prefetcher.fetch(len(tile.cells()) * sum(map(count, depths)))
        pairs = zip(tile.entries(x), tile.entries(y), strict=True)
        sums = _Sums(tile, [p if y == 1 else p * q for p, q in pairs])
        terms = zip(factors[::2], factors[1::2], depths, lasts, strict=True)
        for a, b, (*outer, depth), last in terms:
            assert isinstance(a, Strided) and isinstance(b, Strided)
            for at in every(k, outer):
                for start, length in tile.depths(depth, last):
                    pair = [block.at(tile.corner).at({**at, depth: start}) for block in (a, b)]
                    for i in range(length):
                        sums.add(*(block.at({depth: i}) for block in pair))
        sums.store(result)


def write_substitution(
    k: BlockKernel, value: Value, lane: Axis, matrix: Strided, right: Strided, result: Strided
) -> None:
    """Solves result = right + matrix @ result, where the matrix is strictly triangular.

    A tile first takes in the rows that earlier tiles have solved, and then solves its own in turn.
    """
    rows, columns = value.along
    if value.op == "substitute_back":
        matrix, right = matrix.mirrored(rows, columns), right.mirrored(rows)
        result = result.mirrored(columns)
    solved = result.renamed(columns, rows)
    for tile in _tiles(k, (*(a for a in value.axes if a != columns), rows), lane, rows, True):
        sums, top = _Sums(tile, [*tile.entries(right)]), tile.corner[rows]
        with k.loop(0, top) as earlier:
            sums.add(*(block.at(tile.corner).at({columns: earlier}) for block in (matrix, result)))
        near = matrix.at(tile.corner).at({columns: top})
        for n, cell in enumerate(tile.cells()):
            for i in range(n // tile.width):
                share, above = near.at(cell).at({columns: i}), i * tile.width + n % tile.width
                sums.cells[n] = k.fma(share.load(lane), sums.cells[above], sums.cells[n])
        sums.store(solved)


def _depth(product: Value, a: Value, b: Value) -> Shape:
    """The axes that a term sums over, the longest last."""
    return tuple(sorted({*a.axes, *b.axes} - {*product.axes}, key=lambda axis: (axis.size, axis)))


def _tiles(k: BlockKernel, axes: Shape, lane: Axis, rows: Axis, by_rows: bool) -> Iterator[_Tile]:
    """Drives a Python loop over a result's tiles. With `by_rows`, the outer loop is on the rows."""
    vectors = -(-lane.size // k.lanes)
    # Besides its cells, a tile takes a register for each vector of one factor, and two more.
    widest = min(vectors, k.registers // (HEIGHT + 2))
    tallest = min((k.registers - widest - 2) // widest, TALLEST)
    cuts = {rows: (rows.size, tallest), lane: (vectors, widest)}
    outer, inner = (rows, lane) if by_rows else (lane, rows)
    for at in every(k, (axis for axis in axes if axis not in cuts)):
        for first in _evenly(k, *cuts[outer]):
            for second in _evenly(k, *cuts[inner]):
                (top, height), (left, width) = (first, second) if by_rows else (second, first)
                starts = {rows: top, lane: left * k.lanes}
                corner = {**at, outer: starts[outer], inner: starts[inner]}
                yield _Tile(k, lane, rows, corner, height, width)


def _evenly(k: BlockKernel, size: int, most: int) -> Iterator[tuple[Reg, int]]:
    """As `stretches`, with lengths that differ by one at most: a short tile waits on itself."""
    length, longer = divmod(size, -(-size // most))
    split = longer * (length + 1)
    for start, stop, step in (0, split, length + 1), (split, size, length):
        if start < stop:
            with k.loop(start, stop, step) as i:
                yield i, step
