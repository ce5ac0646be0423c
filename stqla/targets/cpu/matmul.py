"""Matrix products for the CPU, compiled once and shared by all cells.

A dense loop cannot call PyTorch at each step, and a chunk's products must start in cache and cost
nothing to launch. A row `a[t, b]` belongs to step t and batch entry b.
"""

from collections.abc import Callable, Iterator
from typing import Any

from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.packing import Packer
from stqla.targets.cpu.share import part_of

ROW_BLOCK = 96  # rows that meet each panel while it is in cache
DEPTH_BLOCK = 768  # rows of a panel that are used in one go, at most
GRADIENT_DEPTH, GRADIENT_COLUMNS = 512, 1024  # of the operand that a gradient packs in one go
MANY_ROWS = 48  # for each worker, from which they share out rows and not columns
DOTS_AT_ONCE = 4  # so that one sum's additions need not wait for each other

# The operand `a` and the result `c` come with their strides. `adds` keeps what the result holds.
# Routines that pack as they go borrow `spare` memory, since the stack may be too small.
_PRODUCT = "a a_step a_row c c_step c_row steps rows matrix depth first last adds"
_GAPS = "stride pitch"  # from one of a matrix's blocks to the next, and from row to row
# Of the columns of a matrix that is read in place. Those of a complex one's parts lie 2 apart.
SPACINGS = (1, 2)
# Those that cells call.
ROUTINES = (
    "outer",
    "add",
    *(f"{name}{n}" for name in ("pack", "product", "dot") for n in SPACINGS),
)

Part = tuple[Operand, Reg]  # the start and the end of a range


def library(tiles: MatmulTiles) -> Iterator[Kernel]:
    yield from tiles.kernels()
    yield from (routine(tiles) for routine in (_multiply, _outer, _add))
    yield from (routine(tiles, n) for routine in (_pack, _product, _dot) for n in SPACINGS)


def spare_for_product(k: Kernel, tiles: MatmulTiles, depth: int) -> Operand:
    """Room for a block of rows, if they have to be paired."""
    vectors = ROW_BLOCK * _paired_pitch(tiles, depth) // tiles.lanes
    return k.array(vectors, vector=True).address() if tiles.paired else 0


def spare_for_gradient(k: Kernel, tiles: MatmulTiles, width: int) -> Reg:
    columns = -(-min(width, GRADIENT_COLUMNS) // tiles.panel) * tiles.panel
    return k.array((ROW_BLOCK + columns) * GRADIENT_DEPTH).address()


def _paired_pitch(tiles: MatmulTiles, depth: Any) -> Any:
    """An odd number of vectors, so that the rows fall into different sets of the cache."""
    vectors = (tiles.packed_depth(depth) + (tiles.lanes - 1)) // tiles.lanes
    return (vectors // 2 * 2 + 1) * tiles.lanes


def _pack(tiles: MatmulTiles, spacing: int) -> Kernel:
    """Packs panels `first` to `last` of some matrices, each (height, depth) unless transposed."""
    k, parameters = tiles.start(
        f"pack{spacing}", f"packed matrix height depth transposed first last {_GAPS}"
    )
    packed, matrix, height, depth, transposed, first, last, stride, pitch = parameters
    packer, size = Packer(k, tiles, spacing), tiles.size
    panels = (height + (tiles.panel - 1)) // tiles.panel
    with k.loop(first // panels, (last + panels - 1) // panels) as i:
        block, skipped = matrix + i * stride * size, k.max(first - i * panels, 0)
        start, stop = skipped * tiles.panel, k.min((last - i * panels) * tiles.panel, height)
        place = packed + (i * panels + skipped) * tiles.panel_bytes(depth)
        with k.when(transposed):
            corner = block + start * (spacing * size)
            packer.rows(
                place, lambda d: corner + d * pitch * size, depth, stop - start, tiles.panel
            )
        with k.when(1 - transposed), k.loop(start, stop, tiles.panel) as column:
            panel = place + (column - start) // tiles.panel * tiles.panel_bytes(depth)
            columns = k.min(stop - column, tiles.panel)
            packer.columns(panel, block + column * pitch * size, pitch, depth, columns)
    return k


def _product(tiles: MatmulTiles, spacing: int) -> Kernel:
    """Workers `first` to `last` do their part of c (+)= matrix @ a, for each of its blocks."""
    k, parameters = tiles.start(
        f"product{spacing}", f"{_PRODUCT} workers blocks height packed {_GAPS} spare"
    )
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, depth, first, last, adds, workers, blocks, height, packed, stride, pitch, spare = rest

    def run(t: Part, b: Part, columns: Part) -> None:
        with k.loop(0, blocks) as i:
            x = a + (t[0] * a_step + b[0] * a_row + i * depth) * tiles.size
            y = c + (t[0] * c_step + b[0] * c_row + i * height) * tiles.size
            ends = x, a_step, a_row, y, c_step, c_row, t[1] - t[0], b[1] - b[0]
            with k.when(packed):
                block = matrix + i * tiles.packed_bytes(height, depth)
                k.call(tiles.name("multiply"), *ends, block, depth, *columns, adds, spare)
            with k.when(1 - packed):
                block = matrix + i * stride * tiles.size
                k.call(tiles.name(f"dot{spacing}"), *ends, block, depth, *columns, adds, pitch)

    def part(chosen: Reg, extent: Reg, unit: int = 1) -> Part:
        start, stop = part_of(k, extent, first, last, workers, unit)
        return k.where(chosen, start, 0), k.where(chosen, stop, extent)

    with k.when(k.eq(workers, 1)):  # Divisions would take a good share of a small product's time.
        run((0, steps), (0, rows), (0, height))
    with k.when(k.gt(workers, 1)):
        many = k.cast(k.ge(steps * rows, MANY_ROWS * workers), "int")
        long = k.cast(k.ge(steps, rows), "int")
        run(
            part(many * long, steps),
            part(many * (1 - long), rows),
            part(1 - many, height, tiles.panel),
        )
    return k


def _multiply(tiles: MatmulTiles) -> Kernel:
    """c[t, b, first:last] (+)= a packed matrix @ a[t, b, :depth]. `first` begins a panel."""
    k, parameters = tiles.start("multiply", f"{_PRODUCT} spare")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    packed, depth, first, last, adds, spare = rest
    a_rows, c_rows = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")
    cursor, size, packed_depth = _RowCursor(k, rows), tiles.size, tiles.packed_depth(depth)
    block, panel_bytes = _even_block(packed_depth, DEPTH_BLOCK), tiles.panel_bytes(depth)
    with k.loop(0, steps * rows, ROW_BLOCK) as done:
        count = k.min(steps * rows - done, ROW_BLOCK)
        with k.loop(0, count) as i:
            t, b = cursor.next()
            row = a + (t * a_step + b * a_row) * size
            if tiles.paired:
                given, row = row, spare + i * _paired_pitch(tiles, depth) * size
                for d, (vector,) in Packer(k, tiles).along([given], depth):
                    k.store(vector, row, d, tiles.real, 1)
            a_rows[i], c_rows[i] = row, c + (t * c_step + b * c_row) * size
        pace = tiles.pace(k, count)
        with k.loop(0, packed_depth, block) as d, k.loop(first, last, tiles.panel) as column:
            panel = packed + column // tiles.panel * panel_bytes + d * (tiles.panel * size)
            k.call(
                tiles.name("strip"),
                *(count, a_rows.address(), c_rows.address(), d, 1),
                *(panel, k.min(packed_depth - d, block)),
                *(column, k.min(last - column, tiles.panel), adds + d, panel + panel_bytes, pace),
            )
    return k


def _dot(tiles: MatmulTiles, spacing: int) -> Kernel:
    """As `multiply`, with the matrix unpacked: for rows too few to repay packing."""
    k, parameters = tiles.start(f"dot{spacing}", f"{_PRODUCT} pitch")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, depth, first, last, adds, pitch = rest
    real, size = tiles.real, tiles.size
    sums = k.array(DOTS_AT_ONCE, vector=True)
    with k.loop(first, last, DOTS_AT_ONCE) as n:
        outputs = [k.min(n + i, last - 1) for i in range(DOTS_AT_ONCE)]
        lines = [matrix + output * pitch * size for output in outputs]
        cursor = _RowCursor(k, rows)
        with k.loop(0, steps * rows):
            t, b = cursor.next()
            x, y = a + (t * a_step + b * a_row) * size, c + (t * c_step + b * c_row) * size
            for i in range(DOTS_AT_ONCE):
                sums[i] = 0.0
            for d, count in k.vectors(0, depth):
                operand = k.load(x, d, real, 1, count)
                for i, line in enumerate(lines):
                    sums[i] = k.fma(
                        k.load(line, d * spacing, real, spacing, count), operand, sums[i]
                    )
            before = [k.where(adds, k.load(y, output, real), 0.0) for output in outputs]
            for i, output in enumerate(outputs):
                k.store(before[i] + k.reduce("add", sums[i]), y, output, real)
    return k


def _outer(tiles: MatmulTiles) -> Kernel:
    """matrix[first:last] (+)= Σ c[t, b, first:last] ⊗ a[t, b, :depth]

    The rows of the batch are the depth of this product. It packs a into panels, and c into narrow
    ones of a single vector, down whose lanes the tiles walk.
    """
    k, parameters = tiles.start("outer", f"{_PRODUCT} spare pitch")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, width, first, last, adds, spare, pitch = rest
    size, lanes, packer = tiles.size, tiles.lanes, Packer(k, tiles)
    most = GRADIENT_DEPTH * (1 + tiles.paired)
    a_rows, c_rows = k.array(most, "int"), k.array(most, "int")
    scalars, lines = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")
    panels = spare + ROW_BLOCK * GRADIENT_DEPTH * size

    def from_column(table: Array, column: Reg) -> Callable[[Reg], Reg]:
        return lambda d: table[d] + column * size

    cursor, block = _RowCursor(k, rows), _even_block(steps * rows, most)
    with k.when(k.lt(first, last)), k.loop(0, steps * rows, block) as done:
        depth = k.min(steps * rows - done, block)
        panel_bytes = tiles.panel_bytes(depth)
        with k.loop(0, depth) as d:
            t, b = cursor.next()
            a_rows[d] = a + (t * a_step + b * a_row) * size
            c_rows[d] = c + (t * c_step + b * c_row) * size
        with k.loop(0, width, GRADIENT_COLUMNS) as left:
            columns = k.min(width - left, GRADIENT_COLUMNS)
            packer.rows(panels, from_column(a_rows, left), depth, columns, tiles.panel)
            with k.loop(first, last, ROW_BLOCK) as top:
                count = k.min(last - top, ROW_BLOCK)
                packer.rows(spare, from_column(c_rows, top), depth, count, lanes)
                with k.loop(0, count) as i:
                    narrow = spare + i // lanes * packer.panel_bytes(depth, lanes)
                    scalars[i] = narrow + i % lanes * size
                    lines[i] = matrix + ((top + i) * pitch + left) * size
                pace = tiles.pace(k, count)
                with k.loop(0, columns, tiles.panel) as column:
                    panel = panels + column // tiles.panel * panel_bytes
                    k.call(
                        tiles.name("strip"),
                        *(count, scalars.address(), lines.address(), 0, lanes),
                        *(panel, tiles.packed_depth(depth), column),
                        *(k.min(columns - column, tiles.panel), adds + done),
                        *(panel + panel_bytes, pace),
                    )
    return k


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


class _RowCursor:
    """Walks through the rows of one step after another, with no division."""

    def __init__(self, k: Kernel, rows: Reg) -> None:
        self.k, self.rows, self.position = k, rows, k.array(2, "int")
        self.position[0] = self.position[1] = 0

    def next(self) -> tuple[Reg, Reg]:
        k, t, b = self.k, self.position[0], self.position[1]
        wraps = k.eq(b + 1, self.rows)
        self.position[0], self.position[1] = k.where(wraps, t + 1, t), k.where(wraps, 0, b + 1)
        return t, b


def _even_block(depth: Reg, most: int) -> Reg:
    """Blocks of one size, since a short last block would cost nearly as much as a full one."""
    blocks = (depth + (most - 1)) // most
    return (depth + blocks - 1) // blocks
