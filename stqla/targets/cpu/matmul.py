"""Matrix products for the CPU, compiled once and shared by all cells.

A dense loop cannot call PyTorch at each step, and a window's products must start in cache and cost
nothing to launch. A routine adds to what the result c holds if `adds` is not 0.
"""

from collections.abc import Iterator
from typing import Any

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.targets.cpu import outer
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.packing import FactorPacker, RowStorage, even_block
from stqla.targets.cpu.rows import ROW_BLOCK, declare_ends, row_blocks
from stqla.targets.cpu.share import part_of
from stqla.targets.cpu.unpacked import combine, dot

DEPTH_BLOCK = 768  # rows of a panel that are used in one go, at most
ROWS_AHEAD = 2  # by which prefetches lead the row that is being paired
MANY_ROWS = 48  # With so many for each worker, the workers share out rows and not columns.
# The elements from column to column of a matrix that can be read in place. The real part of a
# complex matrix has 2.
SPACINGS = (1, 2)

_MATRIX = "matrix depth first last adds"
_GAPS = "stride pitch"  # from one of a matrix's blocks to the next, and from row to row

Part = tuple[Operand, Reg]  # the start and the end of a range


def library(tiles: MatmulTiles) -> Iterator[Kernel]:
    yield from tiles.kernels()
    yield from outer.kernels(tiles)
    yield _multiply(tiles)
    for write in _pack, _product, dot, combine:
        yield from (write(tiles, each) for each in _storages(tiles))


def exports(tiles: MatmulTiles) -> list[str]:
    """The names of the routines that cells call."""
    readers = (
        each.version(name) for name in ("pack", "product", "dot") for each in _storages(tiles)
    )
    return [tiles.name(routine) for routine in (*outer.ROUTINES, *readers)]


def _storages(tiles: MatmulTiles) -> list[RowStorage]:
    halves = [RowStorage(tiles.half)] if tiles.half else []
    return [*(RowStorage(tiles.real, spacing) for spacing in SPACINGS), *halves]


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
    """Packs panels `first` to `last` of a matrix's blocks, numbered through all the blocks.
    Each block is (height, depth), unless it is transposed."""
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
    k, (matrix, depth, first, last, adds, workers, blocks, height, *rest) = tiles.start(
        storage.version("product"),
        f"{_MATRIX} workers blocks height packed {_GAPS} transposed spare backwards",
    )
    packed, stride, pitch, transposed, spare, backwards = rest
    a, c, steps, rows = declare_ends(k)

    def run(t: Part, b: Part, columns: Part) -> None:
        with k.loop(0, blocks) as i:
            x, y = a.moved(t[0], b[0], i * depth), c.moved(t[0], b[0], i * height)
            ends = *x, *y, t[1] - t[0], b[1] - b[0]
            with k.when(packed):
                block = matrix + i * tiles.packed_bytes(height, depth)
                name = tiles.name("multiply")
                k.call(name, block, depth, *columns, adds, spare, backwards, *ends)
            for routine, chosen in ("dot", 1 - transposed), ("combine", transposed):
                with k.when(1 - packed, chosen):
                    block = matrix + i * stride * storage.size
                    name = tiles.name(storage.version(routine))
                    k.call(name, block, depth, *columns, adds, pitch, *ends)

    def part(chosen: Reg, extent: Reg, unit: int = 1) -> Part:
        """The workers' part of the extent if it is the chosen one, or else all of it."""
        start, stop = part_of(k, extent, first, last, workers, unit)
        return k.where(chosen, start, 0), k.where(chosen, stop, extent)

    with k.when(k.eq(workers, 1)):  # Divisions would take a good share of a small product's time.
        run((0, steps), (0, rows), (0, height))
    with k.when(k.gt(workers, 1)):
        many = k.integer(k.ge(steps * rows, MANY_ROWS * workers))
        # Sweeps share out the batch, so a worker finds those rows in its own cache. The steps are
        # shared out only if they divide more evenly.
        most_steps, most_rows = ((n + workers - 1) // workers for n in (steps, rows))
        by_steps = k.integer(k.lt(most_steps * rows, most_rows * steps))
        run(
            part(many * by_steps, steps),
            part(many * (1 - by_steps), rows),
            part(1 - many, height, tiles.panel),
        )
    return k


def _multiply(tiles: MatmulTiles) -> Kernel:
    """c[t, b, first:last] (+)= a packed matrix @ a[t, b, :depth]. `first` begins a panel.

    The caller lends `spare` memory for paired rows, since the stack may be too small. Going
    `backwards`, it takes the panels from last to first.
    """
    k, parameters = tiles.start("multiply", f"{_MATRIX} spare backwards")
    packed, depth, first, last, adds, spare, backwards = parameters
    a, c, steps, rows = declare_ends(k)
    size, packed_depth = tiles.size, tiles.packed_depth(depth)
    block, panel_bytes = even_block(packed_depth, DEPTH_BLOCK), tiles.panel_bytes(depth)
    panels = (last - first + (tiles.panel - 1)) // tiles.panel
    onwards = k.where(backwards, 0 - panel_bytes, panel_bytes)
    with row_blocks(k, steps, rows, a, c) as (count, (a_rows, c_rows)):
        if tiles.paired:
            packer = FactorPacker(k, tiles, RowStorage(tiles.real))
            with k.loop(0, count) as i:
                copy, soon = spare + i * _paired_pitch(tiles, depth) * size, ROWS_AHEAD * size
                for d, (vector,) in packer.along([a_rows[i]], depth, k.mul(a.row, soon)):
                    k.store(vector, copy, d, tiles.real, 1)
                a_rows[i] = copy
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
