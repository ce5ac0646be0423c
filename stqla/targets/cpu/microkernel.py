"""The inner routines of a matrix product, after Goto.

One factor is packed into panels a few vectors wide. A tile of the result stays in registers while
a panel and a few rows of the other factor stream past. Addresses are in bytes, strides in elements.

Where products are `paired`, packing rounds both factors to bfloat16, and each element holds two
entries: one from the first half of the depth, and one from the second. Sums stay in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import BYTES

HEIGHT = 6  # rows of a full tile
ROW_BLOCK = 96  # rows that meet each panel while it is in cache
SUMS_IN_FLIGHT = 8  # With fewer, a multiply-add waits for the one before. Pairs take longer.
ZIPS = ("zip_low", "zip_high")
_TILE = "count a_rows c_rows a_start a_stride panel depth c_start columns adds"


@dataclass(frozen=True)
class MatmulTiles:
    """The shape of the tiles on one processor, and the kernels that compute them."""

    real: str  # the dtype
    lanes: int
    vectors: int  # across a full tile
    paired: bool = False
    half: str | None = None  # another dtype in which a matrix may be read where it lies

    @property
    def size(self) -> int:
        """The bytes of an element."""
        return BYTES[self.real]

    @property
    def panel(self) -> int:
        """The columns of a panel."""
        return self.lanes * self.vectors

    def packed_depth(self, depth: Any) -> Any:
        return (depth + 1) // 2 if self.paired else depth

    def panel_bytes(self, depth: Any) -> Any:
        """Packing fills whole squares of `lanes` rows, so the depth is rounded up."""
        squares = (self.packed_depth(depth) + (self.lanes - 1)) // self.lanes
        return squares * (self.lanes * self.panel * self.size)

    def packed_bytes(self, height: Any, depth: Any) -> Any:
        return (height + (self.panel - 1)) // self.panel * self.panel_bytes(depth)

    def name(self, routine: str) -> str:
        return f"stqla_{routine}_{'bf16' if self.paired else self.real}x{self.lanes}x{self.vectors}"

    def start(self, routine: str, parameters: str) -> tuple[Kernel, list[Reg]]:
        k = Kernel(self.name(routine), self.real, self.lanes)
        return k, k.declare(*parameters.split())

    def kernels(self) -> Iterator[Kernel]:
        for vectors in range(1, self.vectors + 1):
            yield from (self._tile(height, vectors) for height in self._heights(vectors))
        yield self._strip()

    def _heights(self, vectors: int) -> tuple[int, ...]:
        """A narrow tile is bound by latency, so spare rows cost it little."""
        return (HEIGHT, 4, 2, 1) if vectors == self.vectors else (HEIGHT,)

    def _tile(self, height: int, vectors: int) -> Kernel:
        """c[i, :columns] (+)= Σ_d a[i, d] panel[d]. Two tables give the rows' addresses.

        Meanwhile it prefetches from `ahead`, which moves on by `pace` bytes for each d.
        """
        k, parameters = self.start(f"tile{height}x{vectors}", f"{_TILE} ahead pace")
        count, a_rows, c_rows, a_start, a_stride, panel, depth, *rest = parameters
        c_start, columns, adds, ahead, pace = rest
        rows = [k.min(i, count - 1) for i in range(height)]  # Spare rows repeat the last one.
        a = [k.load(a_rows, row, "i64") + a_start * self.size for row in rows]
        c = [k.load(c_rows, row, "i64") + c_start * self.size for row in rows]
        cells = [(i, j) for i in range(height) for j in range(vectors)]
        # A low tile has several sets of sums, which take turns.
        sets = max(SUMS_IN_FLIGHT * (1 + self.paired) // len(cells), 1)
        sums = [k.array(len(cells), vector=True) for _ in range(sets)]

        def access(i: int, j: int) -> tuple:
            left = columns - j * self.lanes if j == vectors - 1 else None
            return c[i], j * self.lanes, self.real, 1, left

        def accumulate(turn: int, d: Reg) -> None:
            line, own = panel + d * (self.panel * self.size), sums[turn]
            b = [k.load(line, j * self.lanes, self.real, 1) for j in range(vectors)]
            for i in range(height):
                scalar = k.load(a[i], d * a_stride, self.real)
                for j in range(vectors):
                    own[i * vectors + j] = self._multiply_add(k, scalar, b[j], own[i * vectors + j])

        for n, (i, j) in enumerate(cells):
            for own in sums:
                own[n] = 0.0
            if j * self.lanes * self.size % CACHE_LINE == 0:
                k.do("prefetch", [c[i] + j * self.lanes * self.size, 1])
        whole = depth - depth % sets
        with k.loop(0, whole, sets) as d:
            # A low tile is a panel's only one, and waits for memory anyway.
            for line in range(0, self._top_pace if height > 2 else 0, CACHE_LINE):
                k.do("prefetch", [ahead + d * pace + line, 2])
            for turn in range(sets):
                accumulate(turn, d + turn)
        if sets > 1:
            with k.loop(whole, depth) as d:
                accumulate(0, d)
        total = sums[0]
        for n in range(len(cells)):
            total[n] = reduce(k.add, (own[n] for own in sums))
        with k.when(adds):
            for n, cell in enumerate(cells):
                total[n] = total[n] + k.load(*access(*cell))
        for n, cell in enumerate(cells):
            k.store(total[n], *access(*cell))
        return k

    def _multiply_add(self, k: Kernel, *operands: Reg) -> Reg:
        if self.paired:
            return k.emit("dot_pairs", [*operands], "real", True)
        return k.fma(*operands)

    def _strip(self) -> Kernel:
        """As a tile, for any number of rows and up to a panel of columns. Its tiles share out the
        prefetching of the next panel, at `ahead`."""
        k, (count, a_rows, c_rows, *rest, ahead, pace) = self.start("strip", f"{_TILE} ahead pace")
        *_, depth, _, columns, _ = rest
        needed = (columns + (self.lanes - 1)) // self.lanes
        with k.loop(0, (count + (HEIGHT - 1)) // HEIGHT) as tile:
            # Seven or eight rows at the end go faster as two tiles of four.
            start, stop = (
                k.min(row, k.where(k.lt(row, count), k.max(count - 4, 0), count))
                for row in (tile * HEIGHT, (tile + 1) * HEIGHT)
            )
            rows, skipped = stop - start, start * BYTES["i64"]
            arguments = rows, a_rows + skipped, c_rows + skipped, *rest
            for vectors in range(1, self.vectors + 1):
                heights = self._heights(vectors)
                for height, lower in zip(heights, (*heights[1:], 0), strict=True):
                    with k.when(k.eq(needed, vectors), k.le(rows, height), k.gt(rows, lower)):
                        name = self.name(f"tile{height}x{vectors}")
                        k.call(name, *arguments, ahead + tile * depth * pace, pace)
        return k

    def pace(self, k: Kernel, rows: Reg) -> Reg:
        """That at which the tiles of so many rows get through one panel between them."""
        tiles = (rows + (HEIGHT - 1)) // HEIGHT
        return k.min((self.panel * self.size + tiles - 1) // tiles, self._top_pace)

    @property
    def _top_pace(self) -> int:
        """Two tiles can fetch a whole panel."""
        return max(self.panel * self.size // 2, CACHE_LINE)


def transposed(k: Kernel, square: list[Reg]) -> list[Reg]:
    """The columns of as many vectors as each has lanes. Moves within 16 bytes are the cheapest,
    so it transposes squares of that width, and then moves those whole."""
    width = min(16 // BYTES[k.real], k.lanes)

    def shuffled(vectors: list[Reg], unit: int, group: int) -> list[Reg]:
        half, sizes = len(vectors) // 2, [k.integer(unit), k.integer(group)]
        for _ in range(half.bit_length()):  # That many perfect shuffles transpose them.
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [k.emit(op, [*pair, *sizes], "real", True) for pair in pairs for op in ZIPS]
        return vectors

    bands = [shuffled(square[i : i + width], 1, width) for i in range(0, k.lanes, width)]
    columns = [shuffled([band[i] for band in bands], width, k.lanes) for i in range(width)]
    return [columns[i % width][i // width] for i in range(k.lanes)]
