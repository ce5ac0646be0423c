"""Writes a stream's passes of products, on matrices that were packed when it was frozen."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from stqla.codegen.frame import Field
from stqla.codegen.kernel import Array, Kernel, Reg
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Plan, Product, Products
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role, Signature
from stqla.targets.cpu.frozen.matrices import MATRICES, WORD, Float32Matrix, Int8Matrix
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import Share, field_order
from stqla.targets.rounding import Format

MATRICES_AT = Field("matrices")  # the address of the packed matrices
CLOCK = Field("clock")  # the steps that the stream has taken before the call
ROW_BLOCK = 96  # rows of operands that meet each panel while it is in cache
SUMS = 8  # vectors that a tile adds to at once, at least, so that no addition waits for another
NARROW_ENTRIES = 1 << 12  # A smaller matrix stays in the nearest cache, and is held as float32.
ADDRESS = BYTES["i64"]


class PackedMatrix(NamedTuple):
    slot: int  # of the weight among the signature's ports
    offset: int  # of its first block, in bytes
    layout: Float32Matrix  # of each block


def stream_fields(signature: Signature) -> list[Field]:
    return [*field_order(signature), MATRICES_AT, CLOCK]


class FrozenProducts(ProductWriter):
    """Its `kernels` must be linked with the driver's, and its `matrices` packed by the caller."""

    def __init__(self, plan: Plan, tiles: MatmulTiles, format: Format) -> None:
        super().__init__(plan, tiles)
        self.format, self.fields = format, stream_fields(plan.signature)
        self.matrices: dict[int, PackedMatrix] = {}
        self.kernels: dict[tuple, Kernel] = {}
        self.taken: set[Product] = set()  # Any other is part of a fused loop.
        self.matrix_bytes = 0

    def products(self, share: Share, products: Products) -> None:
        """Those with one operand go together, but no two that add to the same result."""
        self.taken.update(products.each)
        turns: Counter[Ref] = Counter()
        groups = defaultdict(list)
        for p in products.each:
            kind = type(self._matrix(p).layout)
            groups[turns[p.result], p.operand, p.repeats, p.blocks, kind].append(p)
            turns[p.result] += 1
        for key in sorted(groups, key=lambda key: key[0]):
            self._group(share, groups[key])

    def _matrix(self, p: Product) -> PackedMatrix:
        slot = p.matrix.slot
        assert p.matrix.role is Role.WEIGHT and p.matrix.is_contiguous and not p.transposed
        if slot not in self.matrices:
            kind = MATRICES[self.format if p.height * p.width > NARROW_ENTRIES else "float32"]
            self.matrices[slot] = PackedMatrix(
                slot, self.matrix_bytes, kind(p.height, p.width, host())
            )
            self.matrix_bytes += aligned(p.blocks * self.matrices[slot].layout.nbytes)
        return self.matrices[slot]

    def _group(self, share: Share, group: list[Product]) -> None:
        """Every other step walks the matrices backwards. So it starts with those that are still in
        the cache, where walking the same way each time would find none of them."""
        k, window, first = share.k, share.window, group[0]
        at, clock = (
            k.load(share.whose[0], self.fields.index(f), "i64") for f in (MATRICES_AT, CLOCK)
        )
        backwards, layout = (clock + window.start) % 2, self._matrix(first).layout
        steps, rows, repeats, operands, results = (k.array(ROW_BLOCK, "int") for _ in range(5))
        total = (window.stop - window.start) * share.rows * first.repeats

        def locate(table: Array, ref: Ref, width: int) -> None:
            with k.loop(0, count) as i:
                row = share.row(ref, window, steps[i], rows[i])
                table[i] = row + (repeats[i] * ref.strides[0] + block * width) * WORD

        def multiply(p: Product) -> None:
            _, offset, layout = self._matrix(p)
            locate(results, p.result, p.height)
            name = self._function("product", layout, self._write_product)
            panels = at + offset + block * layout.nbytes
            k.call(name, count, operands.address(), results.address(), panels, p.adds, backwards)

        with k.loop(0, total, ROW_BLOCK) as done:
            count = k.min(total - done, ROW_BLOCK)
            with k.loop(0, count) as i:
                row, repeats[i] = (done + i) // first.repeats, (done + i) % first.repeats
                steps[i], rows[i] = window.start + row // share.rows, row % share.rows
            with k.loop(0, first.blocks) as block:
                locate(operands, first.operand, first.width)
                if isinstance(layout, Int8Matrix):
                    self._quantise(k, layout, operands, count)
                for when, order in (1 - backwards, group), (backwards, group[::-1]):
                    with k.when(when):
                        for p in order:
                            multiply(p)

    def _quantise(self, k: Kernel, layout: Int8Matrix, operands: Array, count: Reg) -> None:
        """Puts the address of a quantised copy in the place of each operand's."""
        copies = k.array(ROW_BLOCK * layout.operand_words).address()
        name = self._function(
            "quantise", layout, lambda k, layout: layout.quantise(k, *k.declare("source", "copy"))
        )
        with k.loop(0, count) as i:
            copy = copies + i * (layout.operand_words * WORD)
            k.call(name, operands[i], copy)
            operands[i] = copy

    def _function(self, label: str, layout: Float32Matrix, write: Callable, *sizes: int) -> str:
        """The name of a kernel, which is written once for each layout and sizes."""
        key = label, layout, *sizes
        if key not in self.kernels:
            self.kernels[key] = k = Kernel(
                f"frozen_{label}{len(self.kernels)}", "f32", layout.lanes
            )
            write(k, layout, *sizes)
        return self.kernels[key].name

    def _write_product(self, k: Kernel, layout: Float32Matrix) -> None:
        """A *band* is as many panels as a single row of operands takes at once."""
        count, operands, results, panels, adds, backwards = k.declare(
            "count", "operands", "results", "panels", "adds", "backwards"
        )
        band = SUMS * layout.lanes
        tall = count - count % layout.tallest
        even = count - count % 2

        def run(start: Reg, height: int) -> None:
            for rows, width, first, last in (
                (layout.tallest, layout.panel, 0, tall),
                (2, band // 2, tall, even),
                (1, band, even, count),
            ):
                for offset in range(0, height, width):
                    name = self._function("tile", layout, _tile, rows, min(width, height - offset))
                    own = panels + (start + offset) // layout.panel * layout.panel_bytes
                    with k.loop(first, last, rows) as i:
                        tables = operands + i * ADDRESS, results + i * ADDRESS
                        k.call(name, *tables, own, start + offset, adds)

        bands, rest = divmod(layout.height, band)
        if bands:
            with k.loop(0, bands) as i:
                run(k.where(backwards, bands - 1 - i, i) * band, band)
        run(k.integer(bands * band), rest)


def _tile(k: Kernel, layout: Float32Matrix, rows: int, width: int) -> None:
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
