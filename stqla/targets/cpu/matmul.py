"""Matrix products for the CPU, compiled once and shared by all cells.

A dense loop cannot call PyTorch at each step, and a chunk's products must start in cache and cost
nothing to launch. A row `a[t, b]` belongs to step t and batch entry b.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.targets.cpu import outer
from stqla.targets.cpu.microkernel import ROW_BLOCK, MatmulTiles
from stqla.targets.cpu.packing import FactorPacker, RowCursor, RowStorage, even_block
from stqla.targets.cpu.share import part_of

DEPTH_BLOCK = 768  # rows of a panel that are used in one go, at most
ROWS_AHEAD = 2  # of the one that is being paired, for prefetching
MANY_ROWS = 48  # for each worker, from which they share out rows and not columns
DOT_ROWS, DOT_OUTPUTS = 3, 4  # of a tile of dot products, which fits in 16 registers

# The operand `a` and the result `c` come with their strides. `adds` keeps what the result holds.
_PRODUCT = "a a_step a_row c c_step c_row steps rows matrix depth first last adds"
_GAPS = "stride pitch"  # from one of a matrix's blocks to the next, and from row to row
# Of the columns of a matrix that is read in place. Those of a complex one's parts lie 2 apart.
SPACINGS = (1, 2)

Part = tuple[Operand, Reg]  # the start and the end of a range


def library(tiles: MatmulTiles) -> Iterator[Kernel]:
    yield from tiles.kernels()
    yield from outer.kernels(tiles)
    yield _multiply(tiles)
    yield from (
        write(tiles, each) for write in (_pack, _product, _dot) for each in _storages(tiles)
    )


def exports(tiles: MatmulTiles) -> list[str]:
    """The names of the routines that cells call."""
    readers = (
        each.version(name) for name in ("pack", "product", "dot") for each in _storages(tiles)
    )
    return [tiles.name(routine) for routine in (*outer.ROUTINES, *readers)]


def _storages(tiles: MatmulTiles) -> list[RowStorage]:
    return [RowStorage(tiles.real, n) for n in SPACINGS] + (
        [RowStorage(tiles.half)] if tiles.half else []
    )


def spare_for_product(k: Kernel, tiles: MatmulTiles, depth: int) -> Operand:
    """Room for a block of rows, if they have to be paired."""
    if not tiles.paired:
        return 0
    return k.array(ROW_BLOCK * _paired_pitch(tiles, depth) // tiles.lanes, vector=True).address()


def _paired_pitch(tiles: MatmulTiles, depth: Any) -> Any:
    """An odd number of vectors, so that the rows fall into different sets of the cache."""
    vectors = (tiles.packed_depth(depth) + (tiles.lanes - 1)) // tiles.lanes
    return (vectors // 2 * 2 + 1) * tiles.lanes


def _pack(tiles: MatmulTiles, storage: RowStorage) -> Kernel:
    """Packs panels `first` to `last` of some matrices, each (height, depth) unless transposed."""
    k, parameters = tiles.start(
        storage.version("pack"), f"packed matrix height depth transposed first last {_GAPS}"
    )
    packed, matrix, height, depth, transposed, first, last, stride, pitch = parameters
    packer, size = FactorPacker(k, tiles, storage), storage.size
    panels = (height + (tiles.panel - 1)) // tiles.panel
    with k.loop(first // panels, (last + panels - 1) // panels) as i:
        block, skipped = matrix + i * stride * size, k.max(first - i * panels, 0)
        start, stop = skipped * tiles.panel, k.min((last - i * panels) * tiles.panel, height)
        place = packed + (i * panels + skipped) * tiles.panel_bytes(depth)
        with k.when(transposed):
            corner = block + start * (storage.spacing * size)
            packer.rows(
                place, lambda d: corner + d * pitch * size, depth, stop - start, tiles.panel
            )
        with k.when(1 - transposed), k.loop(start, stop, tiles.panel) as column:
            panel = place + (column - start) // tiles.panel * tiles.panel_bytes(depth)
            columns = k.min(stop - column, tiles.panel)
            packer.columns(panel, block + column * pitch * size, pitch, depth, columns)
    return k


def _product(tiles: MatmulTiles, storage: RowStorage) -> Kernel:
    """Workers `first` to `last` do their part of c (+)= matrix @ a, for each of its blocks."""
    k, parameters = tiles.start(
        storage.version("product"),
        f"{_PRODUCT} workers blocks height packed {_GAPS} spare backwards",
    )
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, depth, first, last, adds, workers, blocks, height, packed, stride, pitch, *more = rest

    def run(t: Part, b: Part, columns: Part) -> None:
        with k.loop(0, blocks) as i:
            x = a + (t[0] * a_step + b[0] * a_row + i * depth) * tiles.size
            y = c + (t[0] * c_step + b[0] * c_row + i * height) * tiles.size
            ends = x, a_step, a_row, y, c_step, c_row, t[1] - t[0], b[1] - b[0]
            with k.when(packed):
                block = matrix + i * tiles.packed_bytes(height, depth)
                k.call(tiles.name("multiply"), *ends, block, depth, *columns, adds, *more)
            with k.when(1 - packed):
                block, dot = matrix + i * stride * storage.size, storage.version("dot")
                k.call(tiles.name(dot), *ends, block, depth, *columns, adds, pitch)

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
    """c[t, b, first:last] (+)= a packed matrix @ a[t, b, :depth]. `first` begins a panel.

    The caller lends `spare` memory for paired rows, since the stack may be too small. Going
    `backwards`, it takes the panels from last to first.
    """
    k, parameters = tiles.start("multiply", f"{_PRODUCT} spare backwards")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    packed, depth, first, last, adds, spare, backwards = rest
    a_rows, c_rows = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")
    cursor, size, packed_depth = RowCursor(k, rows), tiles.size, tiles.packed_depth(depth)
    block, panel_bytes = even_block(packed_depth, DEPTH_BLOCK), tiles.panel_bytes(depth)
    packer = FactorPacker(k, tiles, RowStorage(tiles.real))
    panels = (last - first + (tiles.panel - 1)) // tiles.panel
    onwards = k.where(backwards, 0 - panel_bytes, panel_bytes)
    with k.loop(0, steps * rows, ROW_BLOCK) as done:
        count = k.min(steps * rows - done, ROW_BLOCK)
        with k.loop(0, count) as i:
            t, b = cursor.next()
            row = a + (t * a_step + b * a_row) * size
            if tiles.paired:
                given, row = row, spare + i * _paired_pitch(tiles, depth) * size
                for d, (vector,) in packer.along([given], depth, a_row * (ROWS_AHEAD * size)):
                    k.store(vector, row, d, tiles.real, 1)
            a_rows[i], c_rows[i] = row, c + (t * c_step + b * c_row) * size
        pace = tiles.pace(k, count)
        with k.loop(0, packed_depth, block) as d, k.loop(0, panels) as i:
            column = first + k.where(backwards, panels - 1 - i, i) * tiles.panel
            panel = packed + column // tiles.panel * panel_bytes + d * (tiles.panel * size)
            k.call(
                tiles.name("strip"),
                *(count, a_rows.address(), c_rows.address(), d, 1),
                *(panel, k.min(packed_depth - d, block)),
                *(column, k.min(last - column, tiles.panel), adds + d, panel + onwards, pace),
            )
    return k


def _dot(tiles: MatmulTiles, storage: RowStorage) -> Kernel:
    """As `multiply`, with the matrix unpacked: for rows too few to repay packing."""
    k, parameters = tiles.start(storage.version("dot"), f"{_PRODUCT} pitch")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, depth, first, last, adds, pitch = rest
    real, size, cursor = tiles.real, tiles.size, RowCursor(k, rows)
    a_rows, c_rows = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")

    def tile(chosen: list[Reg], outputs: list[Reg]) -> None:
        xs, ys = ([table[i] for i in chosen] for table in (a_rows, c_rows))
        cells = list(product(range(len(chosen)), outputs))
        sums = k.array(len(cells), vector=True)
        for n in range(len(cells)):
            sums[n] = 0.0
        for d, count in k.vectors(0, depth):
            operands = [k.load(x, d, real, 1, count) for x in xs]
            for j, output in enumerate(outputs):
                line = storage.load(k, matrix + output * pitch * storage.size, d, count)
                for i, operand in enumerate(operands):
                    n = i * len(outputs) + j
                    sums[n] = k.fma(line, operand, sums[n])
        before = [k.where(adds, k.load(ys[i], output, real), 0.0) for i, output in cells]
        for n, (i, output) in enumerate(cells):
            k.store(before[n] + k.reduce("add", sums[n]), ys[i], output, real)

    with k.loop(0, steps * rows, ROW_BLOCK) as done:
        count = k.min(steps * rows - done, ROW_BLOCK)
        with k.loop(0, count) as i:
            t, b = cursor.next()
            a_rows[i] = a + (t * a_step + b * a_row) * size
            c_rows[i] = c + (t * c_step + b * c_row) * size
        with k.loop(first, last, DOT_OUTPUTS) as n:
            # Spare outputs and spare rows repeat the last one.
            outputs = [k.min(n + j, last - 1) for j in range(DOT_OUTPUTS)]
            with k.loop(0, count - 1, DOT_ROWS) as i:
                tile([k.min(i + more, count - 1) for more in range(DOT_ROWS)], outputs)
            with k.when(k.eq(count % DOT_ROWS, 1)):
                tile([count - 1], outputs)
    return k
