"""The inner routines of a matrix product, after Goto.

One factor is packed into panels a few vectors wide. A tile of the result stays in registers while
a panel and a few rows of the other factor stream past. Addresses are in bytes, strides in elements.

Where products are `paired`, packing rounds both factors to bfloat16, and each element holds two
entries: one from the first half of the depth, and one from the second. Sums stay in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import BYTES

HEIGHT = 6  # rows of a full tile
SUMS_IN_FLIGHT = 8  # With fewer, a multiply-add waits for the one before. Pairs take longer.
UNROLLED = 4  # terms in each turn of a full tile's loop
ZIPS = ("zip_low", "zip_high")
_STRIP = "a_rows c_rows a_start a_stride panel depth c_start columns adds ahead pace"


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
        """A new routine and its parameters, whose names are separated by spaces."""
        k = Kernel(self.name(routine), self.real, self.lanes)
        return k, k.declare(*parameters.split())

    def kernels(self) -> Iterator[Kernel]:
        """The routine `strip`, and the tiles that it calls."""
        yield from (self._tiles(HEIGHT, self.vectors, stride) for stride in self._strides)
        yield from (self._tiles(height, self.vectors) for height in range(1, HEIGHT))
        # Only a matrix's last panel can be narrow, so one height is enough for that.
        yield from (self._tiles(HEIGHT, vectors) for vectors in range(1, self.vectors))
        yield self._strip()

    @property
    def _strides(self) -> tuple[int, ...]:
        """The values of `a_stride`: a row lies as it came, or down a lane of a packed panel."""
        return 1, self.lanes

    def _tile_name(self, height: int, vectors: int, stride: int | None) -> str:
        return f"tile{height}x{vectors}" + (f"by{stride}" if stride else "")

    def _tiles(self, height: int, vectors: int, stride: int | None = None) -> Kernel:
        """c[i, :columns] (+)= Σ_d a[i, d] panel[d], for i from `first` to `last`, in tiles of this
        size. Two tables give the rows' addresses. Meanwhile it prefetches from `ahead`, which
        moves on by `pace` bytes for each d of each tile.

        A version for one `stride` is unrolled. With any stride, it would run out of registers.
        """
        name = self._tile_name(height, vectors, stride)
        k, (first, last, a_rows, c_rows, *rest) = self.start(name, f"first last {_STRIP}")
        a_start, a_stride, panel, depth, c_start, columns, adds, ahead, pace = rest
        size, lanes, real = self.size, self.lanes, self.real
        cells = [(i, j) for i in range(height) for j in range(vectors)]
        # A small tile has several sets of sums, which take turns.
        sets = max(SUMS_IN_FLIGHT * (1 + self.paired) // len(cells), 1)
        sums = [k.array(len(cells), vector=True) for _ in range(sets)]
        total, terms = sums[0], UNROLLED if stride else sets
        # A tile of one or two rows is its panel's only one, and waits for memory anyway.
        prefetched = terms * self._top_pace if height > 2 else 0

        def addresses(table: Reg, start: Reg) -> list[Reg]:
            return [k.load(table, row, "i64") + start * size for row in rows]

        def accumulate(own: Array, d: Reg, term: int) -> None:
            line = panel + (d + term) * (self.panel * size)
            b = [k.load(line, j * lanes, real, 1) for j in range(vectors)]
            for i in range(height):
                scalar = k.load(a[i], (d + term) * (stride or a_stride), real)
                for j in range(vectors):
                    own[i * vectors + j] = self._multiply_add(k, scalar, b[j], own[i * vectors + j])

        with k.loop(0, (last - first + (height - 1)) // height) as tile:
            rows = [first + tile * height + i for i in range(height)]
            if vectors < self.vectors:  # Spare rows repeat the last one.
                rows = [k.min(row, last - 1) for row in rows]
            a, width = addresses(a_rows, a_start), vectors * lanes * size
            for row in addresses(c_rows, c_start):
                for offset in (*range(0, width, CACHE_LINE), width - 1):
                    k.do("prefetch", [row + offset, 1])
            for own, n in product(sums, range(len(cells))):
                own[n] = 0.0

            whole, soon = depth // terms * terms, ahead + tile * depth * pace
            with k.loop(0, whole, terms) as d:
                for line in range(0, prefetched, CACHE_LINE):
                    k.do("prefetch", [soon + d * pace + line, 2])
                for term in range(terms):
                    accumulate(sums[term % sets], d, term)
            if terms > 1:
                with k.loop(whole, depth) as d:
                    accumulate(total, d, 0)

            c, counts = addresses(c_rows, c_start), {vectors - 1: columns - (vectors - 1) * lanes}
            places = [(c[i], j * lanes, real, 1, counts.get(j)) for i, j in cells]
            for n in range(len(cells)):
                total[n] = reduce(k.add, (own[n] for own in sums))
            with k.when(adds):
                for n, place in enumerate(places):
                    total[n] = total[n] + k.load(*place)
            for n, place in enumerate(places):
                k.store(total[n], *place)
        return k

    def _multiply_add(self, k: Kernel, *operands: Reg) -> Reg:
        if self.paired:
            return k.emit("dot_pairs", [*operands], "real", True)
        return k.fma(*operands)

    def _strip(self) -> Kernel:
        """The same for `count` rows and up to a panel of columns, in the tiles that suit them."""
        k, (count, *arguments, ahead, pace) = self.start("strip", f"count {_STRIP}")
        *_, a_stride, _, depth, _, columns, _ = arguments

        def run(first: Operand, last: Reg, height: int, vectors: int, stride: int | None) -> None:
            soon = ahead + (first + (HEIGHT - 1)) // HEIGHT * depth * pace
            name = self.name(self._tile_name(height, vectors, stride))
            k.call(name, first, last, *arguments, soon, pace)

        needed = (columns + (self.lanes - 1)) // self.lanes
        for vectors in range(1, self.vectors):
            with k.when(k.eq(needed, vectors)):
                run(0, count, HEIGHT, vectors, None)
        with k.when(k.eq(needed, self.vectors)):
            # Low tiles are slow, so one with under four rows takes some of the tile before it.
            left = count % HEIGHT
            borrows = k.where(k.lt(left, 4), k.where(k.gt(count, HEIGHT), left, 0), 0)
            rest = k.where(borrows, left + HEIGHT, left)
            full = count - rest
            for stride in self._strides:
                with k.when(full, k.eq(a_stride, stride)):
                    run(0, full, HEIGHT, self.vectors, stride)
            middle = full + k.where(borrows, (rest + 1) // 2, rest)
            for first, last in (full, middle), (middle, count):
                for height in range(1, HEIGHT):
                    with k.when(k.eq(last - first, height)):
                        run(first, last, height, self.vectors, None)
        return k

    def pace(self, k: Kernel, rows: Reg) -> Reg:
        """The pace at which the tiles of so many rows prefetch one whole panel between them."""
        tiles = (rows + (HEIGHT - 1)) // HEIGHT
        return k.min((self.panel * self.size + tiles - 1) // tiles, self._top_pace)

    @property
    def _top_pace(self) -> int:
        """At this pace, two tiles prefetch a whole panel."""
        return self.panel * self.size // 2


def transposed(k: Kernel, square: list[Reg]) -> list[Reg]:
    """Transposes a square matrix whose rows are vectors. Moves within 16 bytes are the cheapest,
    so it transposes blocks of that width, and then moves those whole."""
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
