"""The routines that multiply frozen matrices, each written for the sizes of one matrix."""

from collections.abc import Callable

from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.frozen.fields import WORD
from stqla.targets.cpu.frozen.matrices import FrozenMatrix, Int8Matrix

SUMS = 8  # vectors that a tile adds to at once, at least, so that no addition waits for another


class FrozenRoutines:
    """Each public method gives the name of one of the `kernels`, and writes it if it is new."""

    def __init__(self) -> None:
        self.kernels: dict[tuple, Kernel] = {}

    def product(self, layout: FrozenMatrix) -> str:
        return self._name("product", self._product, layout)

    def quantise(self, layout: Int8Matrix) -> str:
        return self._name("quantise", _quantise, layout)

    def _name(self, label: str, write: Callable, layout: FrozenMatrix, *sizes: int) -> str:
        if (key := (label, layout, *sizes)) not in self.kernels:
            self.kernels[key] = Kernel(f"frozen_{label}{len(self.kernels)}", "f32", layout.lanes)
            write(self.kernels[key], layout, *sizes)
        return self.kernels[key].name

    def _product(self, k: Kernel, layout: FrozenMatrix) -> None:
        """results[i] (+)= the matrix @ operands[i], where two tables give the rows' addresses.

        A *band* is as many panels as a single operand takes at once. All operands meet one band
        before the next: most of them in tall tiles, and the rest in wider ones.
        """
        count, operands, results, panels, adds, backwards = k.declare(
            "count", "operands", "results", "panels", "adds", "backwards"
        )
        band, tall, even = SUMS * layout.lanes, count - count % layout.tallest, count - count % 2
        # Each kind of tile: its operands, its results for each, and the range that it takes.
        tiles = [
            (layout.tallest, layout.panel, 0, tall),
            (2, band // 2, tall, even),
            (1, band, even, count),
        ]

        def run(start: Reg, height: int) -> None:
            for rows, width, first, last in tiles:
                for offset in range(0, height, width):
                    tile = self._name("tile", _tile, layout, rows, min(width, height - offset))
                    own = panels + (start + offset) // layout.panel * layout.panel_bytes
                    with k.loop(first, last, rows) as i:
                        tables = (table + i * BYTES["i64"] for table in (operands, results))
                        k.call(tile, *tables, own, start + offset, adds)

        bands, rest = divmod(layout.height, band)
        if bands:
            with k.loop(0, bands) as i:
                run(k.where(backwards, bands - 1 - i, i) * band, band)
        run(k.integer(bands * band), rest)


def _quantise(k: Kernel, layout: Int8Matrix) -> None:
    layout.quantise(k, *k.declare("source", "operand"))


def _tile(k: Kernel, layout: FrozenMatrix, rows: int, width: int) -> None:
    """results[i][start : start + width] (+)= the panels @ operands[i], for that many rows."""
    operands, results, panels, start, adds = k.declare(
        "operands", "results", "panels", "start", "adds"
    )
    columns = range(0, width, layout.lanes)
    sums = k.array(rows * len(columns), vector=True)
    for n in range(sums.size):
        sums[n] = 0.0
    layout.multiply(k, [k.load(operands, i, "i64") for i in range(rows)], panels, sums)
    ends = [k.load(results, i, "i64") + start * WORD for i in range(rows)]
    places = [(end, column, "f32", 1, width - column) for end in ends for column in columns]
    with k.when(adds):
        for n, place in enumerate(places):
            sums[n] = sums[n] + k.load(*place)
    for n, place in enumerate(places):
        k.store(sums[n], *place)
