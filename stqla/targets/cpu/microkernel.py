"""The inner routines of a matrix product, after Goto.

One factor is packed into panels a few vectors wide. A tile of the result stays in registers while
a panel and a few rows of the other factor stream past. Addresses are in bytes, strides in elements.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import BYTES

HEIGHT = 6  # rows of a full tile
ZIPS = ("zip_low", "zip_high")
_TILE = "count a_rows c_rows a_start a_stride panel depth c_start columns adds"


@dataclass(frozen=True)
class MatmulTiles:
    """The shape of the tiles on one processor, and the kernels that compute them."""

    real: str  # the dtype
    lanes: int
    vectors: int  # across a full tile

    @property
    def size(self) -> int:
        """The bytes of an element."""
        return BYTES[self.real]

    @property
    def panel(self) -> int:
        """The columns of a panel."""
        return self.lanes * self.vectors

    def panel_bytes(self, depth: Any) -> Any:
        """Packing fills whole squares of `lanes` rows, so the depth is rounded up."""
        return (depth + (self.lanes - 1)) // self.lanes * (self.lanes * self.panel * self.size)

    def packed_bytes(self, height: Any, depth: Any) -> Any:
        return (height + (self.panel - 1)) // self.panel * self.panel_bytes(depth)

    def name(self, routine: str) -> str:
        return f"stqla_{routine}_{self.real}x{self.lanes}x{self.vectors}"

    def start(self, routine: str, parameters: str) -> tuple[Kernel, list[Reg]]:
        k = Kernel(self.name(routine), self.real, self.lanes)
        return k, k.declare(*parameters.split())

    def kernels(self) -> Iterator[Kernel]:
        for vectors in range(1, self.vectors + 1):
            yield from (self._tile(height, vectors) for height in self._heights(vectors))
        yield self._strip()

    def _heights(self, vectors: int) -> tuple[int, ...]:
        """A narrow tile is bound by latency, so spare rows cost it little."""
        return (HEIGHT, 4, 2) if vectors == self.vectors else (HEIGHT,)

    def _tile(self, height: int, vectors: int) -> Kernel:
        """c[i, :columns] (+)= Σ_d a[i, d] panel[d]. Two tables give the rows' addresses."""
        k, parameters = self.start(f"tile{height}x{vectors}", _TILE)
        count, a_rows, c_rows, a_start, a_stride, panel, depth, c_start, columns, adds = parameters
        rows = [k.min(i, count - 1) for i in range(height)]  # Spare rows repeat the last one.
        a = [k.load(a_rows, row, "i64") + a_start * self.size for row in rows]
        c = [k.load(c_rows, row, "i64") + c_start * self.size for row in rows]
        cells = [(i, j) for i in range(height) for j in range(vectors)]
        sums = k.array(len(cells), vector=True)

        def access(i: int, j: int) -> tuple:
            left = columns - j * self.lanes if j == vectors - 1 else None
            return c[i], j * self.lanes, self.real, 1, left

        for n, (i, j) in enumerate(cells):
            sums[n] = 0.0
            if j * self.lanes * self.size % CACHE_LINE == 0:
                k.do("prefetch", [c[i] + j * self.lanes * self.size, 1])
        with k.loop(0, depth) as d:
            line = panel + d * (self.panel * self.size)
            b = [k.load(line, j * self.lanes, self.real, 1) for j in range(vectors)]
            for i in range(height):
                scalar = k.load(a[i], d * a_stride, self.real)
                for j in range(vectors):
                    sums[i * vectors + j] = k.fma(scalar, b[j], sums[i * vectors + j])
        with k.when(adds):
            for n, cell in enumerate(cells):
                sums[n] = sums[n] + k.load(*access(*cell))
        for n, cell in enumerate(cells):
            k.store(sums[n], *access(*cell))
        return k

    def _strip(self) -> Kernel:
        """As a tile, for any number of rows and up to a panel of columns."""
        k, (count, a_rows, c_rows, *rest) = self.start("strip", _TILE)
        *_, columns, _ = rest
        needed = (columns + (self.lanes - 1)) // self.lanes
        with k.loop(0, count, HEIGHT) as i:
            left, skipped = k.min(count - i, HEIGHT), i * BYTES["i64"]
            for vectors in range(1, self.vectors + 1):
                heights = self._heights(vectors)
                for height, lower in zip(heights, (*heights[1:], 0), strict=True):
                    with k.when(k.eq(needed, vectors), k.le(left, height), k.gt(left, lower)):
                        tile = self.name(f"tile{height}x{vectors}")
                        k.call(tile, left, a_rows + skipped, c_rows + skipped, *rest)
        return k

    def pack_row(
        self, k: Kernel, panel: Reg, row: Reg, source: Reg, columns: Reg, spacing: int = 1
    ) -> None:
        """panel[row] = source[:columns]"""
        for j in range(0, self.panel, self.lanes):
            vector = k.load(source, j * spacing, self.real, spacing, columns - j)
            k.store(vector, panel + row * (self.panel * self.size), j, self.real, 1)

    def pack_columns(
        self, k: Kernel, panel: Reg, source: Reg, pitch: Reg, depth: Reg, columns: Reg, spacing: int
    ) -> None:
        """panel[d, j] = source[j, d], for d below `depth`. The source's rows lie `pitch` apart."""
        lanes = self.lanes
        rows = k.array(lanes, "int")
        with k.loop(0, columns, lanes) as j:
            with k.loop(0, lanes) as lane:
                rows[lane] = source + k.min(j + lane, columns - 1) * pitch * self.size
            for d, count in k.vectors(0, depth):
                square = [
                    k.load(rows[i], d * spacing, self.real, spacing, count) for i in range(lanes)
                ]
                corner = panel + (d * self.panel + j) * self.size
                for i, vector in enumerate(transposed(k, square)):
                    k.store(vector, corner, i * self.panel, self.real, 1)


def transposed(k: Kernel, square: list[Reg]) -> list[Reg]:
    """The columns of as many vectors as each has lanes."""
    half = k.lanes // 2
    for _ in range(half.bit_length()):  # That many perfect shuffles do it.
        pairs = zip(square[:half], square[half:], strict=True)
        square = [k.emit(op, [a, b], "real", True) for a, b in pairs for op in ZIPS]
    return square
