"""The gradients of narrow matrices, by routines that know their sizes.

The library's routine packs both factors, which here would take longer than the arithmetic.
"""

from math import isqrt

from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.plan import Product
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.rows import declare_ends

MOST_VECTORS, MOST_ROWS = 6, 256  # across a narrow matrix, and down it
THIN_FACTOR = 4  # A matrix with fewer rows than a vector has lanes may be so many times as wide.
CACHED_ROWS = 64  # of the two factors, that every tile meets while they are in the nearest cache
TALLEST = 12  # rows of a tile


class NarrowGradients:
    """Its `kernels` must be compiled with those that call them."""

    def __init__(self, tiles: MatmulTiles) -> None:
        self.tiles = tiles
        self.kernels: dict[str, Kernel] = {}

    def routine(self, caller: str, p: Product) -> str | None:
        """The name of the routine for a product's gradient, or None if the library's is faster."""
        real, lanes = self.tiles.real, self.tiles.lanes
        # The vectors that cover the matrix, if they lie along its rows or along its columns.
        in_rows, in_columns = p.height * -(-p.width // lanes), p.width * -(-p.height // lanes)
        transposed = p.matrix.is_contiguous and 2 * in_columns <= in_rows
        down, across = (p.width, p.height) if transposed else (p.height, p.width)
        widest = MOST_VECTORS * (THIN_FACTOR if down < lanes else 1) // (1 + self.tiles.paired)
        if across > widest * lanes or down > MOST_ROWS:
            return None
        name = f"{caller}_outer{down}x{across}{'t' * transposed}"
        if name not in self.kernels:
            self.kernels[name] = Kernel(name, real, lanes)
            _write(self.kernels[name], down, across, transposed)
        return name


def _write(k: Kernel, down: int, across: int, transposed: bool) -> None:
    """matrix[first:last] (+)= Σ c[t, b, first:last] ⊗ a[t, b]

    Vectors lie `across` the matrix's rows, or if it is `transposed`, along its columns.
    """
    matrix, pitch, first, last, adds = k.declare("matrix", "pitch", "first", "last", "adds")
    (a, c, steps, rows), stride = declare_ends(k), 1
    if transposed:  # The worker that has the first row does all the work.
        a, c, stride, pitch = c, a, down, k.integer(1)
        first, last = k.integer(0), k.where(first, 0, k.min(last, 1) * down)

    def tile(top: Reg, height: int, columns: range, start: Reg, stop: Reg) -> None:
        """The last tile moves up to fit, and stores only the rows that are its own."""
        corner, sums = k.min(top, down - height), k.array(height * len(columns), vector=True)
        for n in range(sums.size):
            sums[n] = 0.0
        with k.loop(start, stop) as t, k.loop(0, rows) as b:
            x, y = a.at(t, b), c.at(t, b, corner)
            vectors = [k.load(x, column, k.real, 1, across - column) for column in columns]
            for line in range(height):
                scalar = k.load(y, line, k.real)
                for n, vector in enumerate(vectors, line * len(columns)):
                    sums[n] = k.fma(scalar, vector, sums[n])
        # The loop below indexes a copy, so that the sums themselves can stay in registers.
        totals = k.array(sums.size, vector=True)
        for n in range(sums.size):
            totals[n] = sums[n]
        with k.loop(top, k.min(top + height, last)) as i:
            for n, column in enumerate(columns):
                place = matrix, i * pitch + column * stride, k.real, stride, across - column
                so_far = k.where(adds + start, k.load(*place), 0.0)
                k.store(so_far + totals[(i - corner) * len(columns) + n], *place)

    # A tile takes a register for each sum and each vector, and one for a scalar. It loads least
    # if it is about square.
    registers, block = host().vector_registers - 1, k.max(k.div(CACHED_ROWS, rows), 1)
    widest = registers // (min(down, isqrt(registers) + 1) + 1)
    with k.loop(0, steps, block) as start:
        for columns in _even_parts(range(0, across, k.lanes), widest):
            height = len(_even_parts(range(down), min(registers // len(columns) - 1, TALLEST))[0])
            with k.loop(first, last, height) as top:
                tile(top, height, columns, start, k.min(start + block, steps))


def _even_parts(whole: range, longest: int) -> list[range]:
    """Cuts a range into the fewest parts that are short enough. The first part is the longest."""
    count = -(-len(whole) // longest)
    length = -(-len(whole) // count)
    return [whole[i : i + length] for i in range(0, len(whole), length)]
