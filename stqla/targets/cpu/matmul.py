"""Matrix products for the CPU, compiled once and shared by all cells.

A dense loop cannot call PyTorch at each step, and a chunk's products must start in cache and cost
nothing to launch. A row `a[t, b]` belongs to step t and batch entry b.
"""

from collections.abc import Iterator

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.share import part_of

ROW_BLOCK = 96  # rows that meet each panel while it is in cache
DEPTH_BLOCK = 768  # rows of a panel that are used in one go, at most
GRADIENT_ROWS = 768  # of a gradient that meet each panel; so many that packing it costs little
MANY_ROWS = 48  # for each worker, from which they share out rows and not columns
DOTS_AT_ONCE = 4  # so that one sum's additions need not wait for each other

# The operand `a` and the result `c` come with their strides. `adds` keeps what the result holds.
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


def _pack(tiles: MatmulTiles, spacing: int) -> Kernel:
    """Packs panels `first` to `last` of some matrices, each (height, depth) unless transposed."""
    k, parameters = tiles.start(
        f"pack{spacing}", f"packed matrix height depth transposed first last {_GAPS}"
    )
    packed, matrix, height, depth, transposed, first, last, stride, pitch = parameters
    panels = (height + (tiles.panel - 1)) // tiles.panel
    with k.loop(first, last) as i:
        block, column = matrix + i // panels * stride * tiles.size, i % panels * tiles.panel
        panel, columns = packed + i * tiles.panel_bytes(depth), k.min(height - column, tiles.panel)
        with k.when(transposed), k.loop(0, depth) as d:
            tiles.pack_row(
                k, panel, d, block + (d * pitch + column * spacing) * tiles.size, columns, spacing
            )
        with k.when(1 - transposed):
            tiles.pack_columns(
                k, panel, block + column * pitch * tiles.size, pitch, depth, columns, spacing
            )
    return k


def _product(tiles: MatmulTiles, spacing: int) -> Kernel:
    """Workers `first` to `last` do their part of c (+)= matrix @ a, for each of its blocks."""
    k, parameters = tiles.start(
        f"product{spacing}", f"{_PRODUCT} workers blocks height packed {_GAPS}"
    )
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, depth, first, last, adds, workers, blocks, height, packed, stride, pitch = rest

    def run(t: Part, b: Part, columns: Part) -> None:
        with k.loop(0, blocks) as i:
            x = a + (t[0] * a_step + b[0] * a_row + i * depth) * tiles.size
            y = c + (t[0] * c_step + b[0] * c_row + i * height) * tiles.size
            ends = x, a_step, a_row, y, c_step, c_row, t[1] - t[0], b[1] - b[0]
            with k.when(packed):
                block = matrix + i * tiles.packed_bytes(height, depth)
                k.call(tiles.name("multiply"), *ends, block, depth, *columns, adds)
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
    k, (a, a_step, a_row, c, c_step, c_row, steps, rows, *rest) = tiles.start("multiply", _PRODUCT)
    packed, depth, first, last, adds = rest
    a_rows, c_rows = k.array(ROW_BLOCK, "int"), k.array(ROW_BLOCK, "int")
    cursor, block = _RowCursor(k, rows), _even_block(depth)
    with k.loop(0, steps * rows, ROW_BLOCK) as done:
        count = k.min(steps * rows - done, ROW_BLOCK)
        with k.loop(0, count) as i:
            t, b = cursor.next()
            a_rows[i] = a + (t * a_step + b * a_row) * tiles.size
            c_rows[i] = c + (t * c_step + b * c_row) * tiles.size
        with k.loop(first, last, tiles.panel) as column, k.loop(0, depth, block) as d:
            panel = packed + column // tiles.panel * tiles.panel_bytes(depth)
            k.call(
                tiles.name("strip"),
                *(count, a_rows.address(), c_rows.address(), d, 1),
                *(panel + d * (tiles.panel * tiles.size), k.min(depth - d, block)),
                *(column, k.min(last - column, tiles.panel), adds + d),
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

    The caller lends a `panel` of DEPTH_BLOCK rows, which is too large for the stack.
    """
    k, parameters = tiles.start("outer", f"{_PRODUCT} panel pitch")
    a, a_step, a_row, c, c_step, c_row, steps, rows, *rest = parameters
    matrix, width, first, last, adds, panel, pitch = rest
    size = tiles.size
    c_columns, lines = k.array(GRADIENT_ROWS, "int"), k.array(GRADIENT_ROWS, "int")
    a_rows = k.array(DEPTH_BLOCK, "int")

    # A tile needs evenly spaced rows of c. A caller's tensor may have those only within a step, or
    # within a row of the batch. Then walk the longer of the two, and start afresh for each run.
    swap = k.gt(steps, k.where(k.eq(c_step, c_row * rows), steps, rows))
    (a_step, a_row), (c_step, c_row), (steps, rows) = (
        (k.where(swap, y, x), k.where(swap, x, y))
        for x, y in ((a_step, a_row), (c_step, c_row), (steps, rows))
    )
    run = k.where(k.eq(c_step, c_row * rows), steps * rows, rows)
    block = _even_block(run)
    with k.loop(first, last, GRADIENT_ROWS) as done:
        count, cursor = k.min(last - done, GRADIENT_ROWS), _RowCursor(k, rows)
        with k.loop(0, count) as i:
            c_columns[i], lines[i] = c + (done + i) * size, matrix + (done + i) * pitch * size
        with k.loop(0, steps * rows // run) as r, k.loop(0, run, block) as d:
            depth = k.min(run - d, block)
            with k.loop(0, depth) as i:
                t, b = cursor.next()
                a_rows[i] = a + (t * a_step + b * a_row) * size
            with k.loop(0, width, tiles.panel) as column:
                columns = k.min(width - column, tiles.panel)
                with k.loop(0, depth) as i:
                    tiles.pack_row(k, panel, i, a_rows[i] + column * size, columns)
                k.call(
                    tiles.name("strip"),
                    *(count, c_columns.address(), lines.address(), r * c_step + d * c_row, c_row),
                    *(panel, depth, column, columns, adds + r + d),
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


def _even_block(depth: Reg) -> Reg:
    """Blocks of one size, since a short last block would cost nearly as much as a full one."""
    blocks = (depth + (DEPTH_BLOCK - 1)) // DEPTH_BLOCK
    return (depth + blocks - 1) // blocks
