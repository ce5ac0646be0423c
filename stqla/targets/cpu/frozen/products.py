"""Writes a stream's passes of products, on matrices that were packed when it was frozen."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stqla.codegen.kernel import Array, Reg
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Plan, Product, Products
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.targets.cpu.frozen.fields import CLOCK, MATRICES_AT, WORD, stream_slots
from stqla.targets.cpu.frozen.matrices import MATRICES, FrozenMatrix, Int8Matrix
from stqla.targets.cpu.frozen.routines import FrozenRoutines
from stqla.targets.cpu.microkernel import ROW_BLOCK, MatmulTiles
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import Share
from stqla.targets.rounding import Format

NEAR_ENTRIES = 1 << 12  # A matrix with no more stays in the nearest cache, and is held as float32.


class PackedMatrix(NamedTuple):
    offset: int  # of its first block, in bytes
    layout: FrozenMatrix  # of each block


class FrozenProducts(ProductWriter):
    """Its `routines` must be linked with the driver's code, and its `matrices` packed."""

    def __init__(self, plan: Plan, tiles: MatmulTiles, format: Format) -> None:
        super().__init__(plan, tiles)
        self.format, self.routines = format, FrozenRoutines()
        self.matrices: dict[int, PackedMatrix] = {}  # by the slots of their weights
        self.matrix_bytes = 0
        self.written: set[Product] = set()  # Any other is part of a fused loop.

    def products(self, share: Share, products: Products) -> None:
        """Those with one operand make a group, which quantises it once and may run in any order.
        So those that add to one result go in different groups, which take their turns."""
        self.written.update(products.each)
        turns: Counter[Ref] = Counter()
        groups = defaultdict(list)
        for p in products.each:
            kind = type(self._matrix(p).layout)
            groups[turns[p.result], p.operand, p.repeats, p.blocks, kind].append(p)
            turns[p.result] += 1
        layouts = (self._matrix(p).layout for p in products.each)
        words = (each.operand_words for each in layouts if isinstance(each, Int8Matrix))
        rows = _RowBlock(share, max(words, default=0))
        for key in sorted(groups, key=lambda key: key[0]):
            self._group(share, rows, groups[key])

    def _matrix(self, p: Product) -> PackedMatrix:
        assert p.matrix.role is Role.WEIGHT and p.matrix.is_contiguous and not p.transposed
        if p.matrix.slot not in self.matrices:
            kind = MATRICES[self.format if p.height * p.width > NEAR_ENTRIES else "float32"]
            layout = kind(p.height, p.width, host())
            self.matrices[p.matrix.slot] = PackedMatrix(self.matrix_bytes, layout)
            self.matrix_bytes += aligned(p.blocks * layout.nbytes)
        return self.matrices[p.matrix.slot]

    def _group(self, share: Share, rows: "_RowBlock", group: list[Product]) -> None:
        """Every other step walks the matrices backwards. So it starts with those that are still in
        the cache, where walking the same way each time would find none of them."""
        k, first, slots = share.k, group[0], stream_slots(share.plan.signature)
        at, clock = (k.load(share.whose[0], slots[f], "i64") for f in (MATRICES_AT, CLOCK))
        backwards = (clock + share.window.start) % 2

        def multiply(products: list[Product], block: Reg) -> None:
            for p in products:
                offset, layout = self._matrix(p)
                rows.locate(rows.results, p.result, block * p.height)
                tables = rows.count, rows.operands.address(), rows.results.address()
                panels = at + offset + block * layout.nbytes
                k.call(self.routines.product(layout), *tables, panels, p.adds, backwards)

        with rows.walk(first.repeats), k.loop(0, first.blocks) as block:
            rows.locate(rows.operands, first.operand, block * first.width)
            if isinstance(layout := self._matrix(first).layout, Int8Matrix):
                rows.quantise(self.routines.quantise(layout), layout.operand_words)
            if len(group) == 1:
                multiply(group, block)
                return
            with k.when(1 - backwards):
                multiply(group, block)
            with k.when(backwards):
                multiply(group[::-1], block)


class _RowBlock:
    """Tables of the rows that are under way. A row is one repeat of one step and batch entry."""

    def __init__(self, share: Share, quantised_words: int) -> None:
        self.share, self.k = share, share.k
        tables = (share.k.array(ROW_BLOCK, "int") for _ in range(5))
        self.steps, self.entries, self.repeats, self.operands, self.results = tables
        self.copies = share.k.array(max(ROW_BLOCK * quantised_words, 1))

    @contextmanager
    def walk(self, repeats: int) -> Iterator[None]:
        """Loops over the window's rows, `count` at a time."""
        k, window, batch = self.k, self.share.window, self.share.rows
        total = (window.stop - window.start) * batch * repeats
        with k.loop(0, total, ROW_BLOCK) as done:
            self.count = k.min(total - done, ROW_BLOCK)
            with k.loop(0, self.count) as i:
                row, self.repeats[i] = (done + i) // repeats, (done + i) % repeats
                self.steps[i], self.entries[i] = window.start + row // batch, row % batch
            yield

    def locate(self, table: Array, ref: Ref, start: Reg) -> None:
        """Fills a table with the address of one entry in each row."""
        with self.k.loop(0, self.count) as i:
            row = self.share.row(ref, self.share.window, self.steps[i], self.entries[i])
            table[i] = row + (self.repeats[i] * ref.strides[0] + start) * WORD

    def quantise(self, routine: str, words: int) -> None:
        """Puts the address of a quantised copy in the place of each operand's."""
        with self.k.loop(0, self.count) as i:
            copy = self.copies.address() + i * (words * WORD)
            self.k.call(routine, self.operands[i], copy)
            self.operands[i] = copy
