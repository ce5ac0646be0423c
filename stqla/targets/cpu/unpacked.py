"""Products that read their matrix where it lies, for rows too few to repay packing it.

Both routines compute c[t, b, first:last] (+)= matrix @ a[t, b, :depth]. They keep what c holds if
`adds` is not 0, and the matrix's rows lie `pitch` apart.
"""

from itertools import product

from stqla.codegen.kernel import Kernel, Reg
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.packing import BAND, RowStorage
from stqla.targets.cpu.rows import declare_ends, row_blocks

DOT_ROWS, DOT_OUTPUTS = 3, 4  # of a tile of dot products, which fits in 16 registers
_MATRIX = "matrix depth first last adds pitch"


def dot(tiles: MatmulTiles, storage: RowStorage) -> Kernel:
    """Each entry of a result is a dot product with one row of the matrix."""
    k, (matrix, depth, first, last, adds, pitch) = tiles.start(storage.version("dot"), _MATRIX)
    (a, c, steps, rows), real = declare_ends(k), tiles.real

    def tile(chosen: list[Reg], outputs: list[Reg]) -> None:
        xs, ys = ([table[i] for i in chosen] for table in tables)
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

    with (
        row_blocks(k, steps, rows, a, c) as (count, tables),
        k.loop(first, last, DOT_OUTPUTS) as n,
    ):
        # Spare outputs and spare rows repeat the last one.
        outputs = [k.min(n + j, last - 1) for j in range(DOT_OUTPUTS)]
        with k.loop(0, count - 1, DOT_ROWS) as i:
            tile([k.min(i + more, count - 1) for more in range(DOT_ROWS)], outputs)
        with k.when(k.eq(count % DOT_ROWS, 1)):
            tile([count - 1], outputs)
    return k


def combine(tiles: MatmulTiles, storage: RowStorage) -> Kernel:
    """The matrix is transposed, so each result is a weighted sum of its rows."""
    k, (matrix, depth, first, last, adds, pitch) = tiles.start(storage.version("combine"), _MATRIX)
    (a, c, steps, rows), real = declare_ends(k), tiles.real

    def add_band(top: Reg, height: int) -> None:
        lines = [matrix + (top + i) * pitch * storage.size for i in range(height)]
        with k.loop(0, steps) as t, k.loop(0, rows) as b:
            x, y = a.at(t, b), c.at(t, b)
            weights = [k.load(x, top + i, real) for i in range(height)]
            for column, count in k.vectors(first, last):
                total = k.where(adds + top, k.load(y, column, real, 1, count), 0.0)
                for weight, line in zip(weights, lines, strict=True):
                    total = k.fma(weight, storage.load(k, line, column, count), total)
                k.store(total, y, column, real, 1, count)

    whole = depth - depth % BAND
    with k.loop(0, whole, BAND) as top:
        add_band(top, BAND)
    with k.loop(whole, depth) as top:
        add_band(top, 1)
    return k
