"""The routines for the gradients of matrices, which are sums of outer products c[t, b] ⊗ a[t, b].

The rows are the depth of such a product. Both factors are packed: a into panels, and c into narrow
panels of a single vector, down whose lanes the tiles walk.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from stqla.codegen.kernel import Array, Kernel, Reg
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.packing import FactorPacker, RowStorage
from stqla.targets.cpu.rows import ROW_BLOCK, RowCursor, StridedRows

PACKED_DEPTH, PACKED_COLUMNS = 512, 1024  # of an operand, at most
ROUTINES = "operand", "outer", "add"
# What `outer` is told of each product: its packed operand, and where its gradient goes.
TERM = "panels", "width", "matrix", "pitch", "adds"


def kernels(tiles: MatmulTiles) -> Iterator[Kernel]:
    yield from (routine(tiles) for routine in (_operand, _outer, _add))


def most_rows(tiles: MatmulTiles) -> int:
    return PACKED_DEPTH * (2 if tiles.paired else 1)


def offsets(tiles: MatmulTiles, widths: Iterable[int]) -> list[int]:
    """Where each packed operand starts in the caller's `spare` memory, and last where that ends.
    A block of c comes before them."""
    columns = ROW_BLOCK, *(min(width, PACKED_COLUMNS) for width in widths)
    return list(accumulate(tiles.packed_bytes(n, most_rows(tiles)) for n in columns))


def _operand(tiles: MatmulTiles) -> Kernel:
    """Packs a[:width]."""
    k, (width, panels) = tiles.start("operand", "width panels")
    table, depth = _declare_factor(k, tiles)
    packer = FactorPacker(k, tiles, RowStorage(tiles.real))
    packer.rows(panels, table.__getitem__, depth, width, tiles.panel)
    return k


def _outer(tiles: MatmulTiles) -> Kernel:
    """matrix[first:last] (+)= Σ c[first:last] ⊗ a, for `count` products that share c."""
    k, (first, last, terms, count, spare) = tiles.start("outer", "first last terms count spare")
    table, depth = _declare_factor(k, tiles)
    size, lanes, packer = tiles.size, tiles.lanes, FactorPacker(k, tiles, RowStorage(tiles.real))
    panel_bytes = tiles.panel_bytes(depth)
    scalars, lines = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")
    with k.loop(first, last, ROW_BLOCK) as top:
        height = k.min(last - top, ROW_BLOCK)
        pace = tiles.pace(k, height)
        packer.rows(spare, lambda d: table[d] + top * size, depth, height, lanes)
        with k.loop(0, height) as i:
            scalars[i] = spare + i // lanes * packer.panel_bytes(depth, lanes) + i % lanes * size
        with k.loop(0, count) as term:
            fields = (k.load(terms, term * len(TERM) + i, "i64") for i in range(len(TERM)))
            panels, width, matrix, pitch, adds = fields
            with k.loop(0, height) as i:
                lines[i] = matrix + (top + i) * pitch * size
            with k.loop(0, width, tiles.panel) as column:
                panel = panels + column // tiles.panel * panel_bytes
                k.call(
                    tiles.name("strip"),
                    *(height, scalars.address(), lines.address(), 0, lanes),
                    *(panel, tiles.packed_depth(depth), column, k.min(width - column, tiles.panel)),
                    *(adds, panel + panel_bytes, pace),
                )
    return k


def _declare_factor(k: Kernel, tiles: MatmulTiles) -> tuple[Array, Reg]:
    """A routine takes `depth` rows of a factor, after the first `done`, where each step has `rows`.
    Returns the table of their addresses, and that depth."""
    factor, (rows, done, depth) = StridedRows.declare(k, "x"), k.declare("rows", "done", "depth")
    (table,) = RowCursor(k, rows, done).tables(depth, most_rows(tiles), factor)
    return table, depth


def _add(tiles: MatmulTiles) -> Kernel:
    """total[first:last] (+)= each of `count` parts, which lie `stride` bytes apart, in order."""
    k, parameters = tiles.start("add", "total parts stride count first last adds")
    total, parts, stride, count, first, last, adds = parameters
    with k.loop(0, count) as part:
        for i, lanes in k.vectors(first, last):
            where = i, tiles.real, 1, lanes
            so_far = k.where(adds + part, k.load(total, *where), 0.0)
            k.store(so_far + k.load(parts + part * stride, *where), total, *where)
    return k
