"""Copies the factors of a product into the order in which tiles read them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.microkernel import MatmulTiles, transposed

BAND = 8  # rows that are read side by side. The processor can prefetch about so many streams.


class RowStorage(NamedTuple):
    """How the entries of a factor's rows lie in memory."""

    dtype: str
    spacing: int = 1  # elements from one to the next

    @property
    def size(self) -> int:
        return BYTES[self.dtype]

    def version(self, routine: str) -> str:
        """The version of a routine that reads such a matrix."""
        return f"{routine}_{self.dtype}by{self.spacing}"

    def load(self, k: Kernel, row: Reg, index: Reg, count: Operand | None) -> Reg:
        return k.load(row, index * self.spacing, self.dtype, self.spacing, count)


class FactorPacker(NamedTuple):
    k: Kernel
    tiles: MatmulTiles
    storage: RowStorage

    def rows(
        self, packed: Reg, row: Callable[[Reg], Reg], depth: Reg, columns: Reg, width: int
    ) -> None:
        """packed[p, d, j] = row(d)[p * width + j], in panels that are `width` columns wide."""
        k, tiles = self.k, self.tiles
        half, panel_bytes = tiles.packed_depth(depth), self.panel_bytes(depth, width)

        def copy(band: Reg, p: Reg, left: Reg | None) -> None:
            with k.loop(band, k.min(band + BAND, half)) as d:
                line = packed + p * panel_bytes + d * (width * tiles.size)
                for j in range(0, width, tiles.lanes):
                    column, count = p * width + j, left and left - j
                    vector = load(d, column, count)
                    if tiles.paired:  # The last of an odd number of rows is paired with zeros.
                        later = load(k.min(d + half, depth - 1), column, count)
                        later = k.where(k.lt(d + half, depth), later, 0.0)
                        vector = k.emit("pair", [vector, later], "real", True)
                    k.store(vector, line, j, tiles.real, 1)

        def load(d: Reg, column: Reg, count: Reg | None) -> Reg:
            return self._load(row(d), row(k.min(d + BAND, depth - 1)), column, count)

        with k.loop(0, half, BAND) as band:
            with k.loop(0, columns // width) as p:
                copy(band, p, None)
            with k.when(columns % width):
                copy(band, columns // width, columns % width)

    def panel_bytes(self, depth: Reg, width: int) -> Reg:
        """The size of a panel that is `width` columns wide."""
        return self.tiles.panel_bytes(depth) // (self.tiles.panel // width)

    def columns(self, panel: Reg, source: Reg, pitch: Reg, depth: Reg, columns: Reg) -> None:
        """panel[d, j] = source[j, d]. The source's rows lie `pitch` apart."""
        k, tiles, lanes = self.k, self.tiles, self.tiles.lanes
        rows = k.array(lanes, "int")
        with k.loop(0, columns, lanes) as j:
            with k.loop(0, lanes) as lane:
                rows[lane] = source + k.min(j + lane, columns - 1) * pitch * self.storage.size
            soon = lanes * pitch * self.storage.size
            for d, square in self.along([rows[i] for i in range(lanes)], depth, soon):
                corner = panel + (d * tiles.panel + j) * tiles.size
                for i, vector in enumerate(transposed(k, square)):
                    k.store(vector, corner, i * tiles.panel, tiles.real, 1)

    def along(self, rows: list[Reg], depth: Reg, soon: Reg) -> Iterator[tuple[Reg, list[Reg]]]:
        """Drives a Python loop along the packed depth of some rows. Gives the position, and each
        row's vector there. It prefetches the rows that lie `soon` bytes further on."""
        k, half, lanes = self.k, self.tiles.packed_depth(depth), self.tiles.lanes

        def vector(row: Reg, d: Reg, is_last: bool) -> Reg:
            first = self._load(row, row + soon, d, half - d if is_last else None)
            if not self.tiles.paired:
                return first
            later = self._load(row, row + soon, half + d, depth - half - d if is_last else None)
            return k.emit("pair", [first, later], "real", True)

        whole = (depth - half if self.tiles.paired else depth) // lanes * lanes
        with k.loop(0, whole, lanes) as d:
            yield d, [vector(row, d, False) for row in rows]
        with k.when(k.lt(whole, half)):
            yield whole, [vector(row, whole, True) for row in rows]

    def _load(self, row: Reg, next_row: Reg, index: Reg, count: Operand | None) -> Reg:
        k, storage = self.k, self.storage
        k.do("prefetch", [next_row + index * (storage.spacing * storage.size), 2])
        return storage.load(k, row, index, count)


def even_block(depth: Reg, most: int) -> Reg:
    """The size that cuts `depth` into the fewest blocks, all about equal. A short last block would
    cost nearly as much as a full one."""
    blocks = (depth + (most - 1)) // most
    return (depth + blocks - 1) // blocks
