"""Writes a stream's passes of products, on matrices that were packed when it was frozen."""

from collections import Counter, defaultdict
from typing import NamedTuple

from stqla.codegen.kernel import Array, Reg
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Plan, Product, Products
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.targets.cpu.frozen.fields import CLOCK, MATRICES_AT, WORD, stream_slots
from stqla.targets.cpu.frozen.matrices import MATRICES, FrozenMatrix, Int8Matrix
from stqla.targets.cpu.frozen.routines import FrozenRoutines
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter, in_turns
from stqla.targets.cpu.rows import ROW_BLOCK, row_blocks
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
        words = [each.operand_words for each in layouts if isinstance(each, Int8Matrix)]
        quantised = share.k.array(ROW_BLOCK * max(words)) if words else None
        for key in sorted(groups, key=lambda key: key[0]):
            self._group(share, groups[key], quantised)

    def _matrix(self, p: Product) -> PackedMatrix:
        assert p.matrix.role is Role.WEIGHT and p.matrix.is_contiguous and not p.transposed
        if p.matrix.slot not in self.matrices:
            kind = MATRICES[self.format if p.height * p.width > NEAR_ENTRIES else "float32"]
            layout = kind(p.height, p.width, host())
            self.matrices[p.matrix.slot] = PackedMatrix(self.matrix_bytes, layout)
            self.matrix_bytes += aligned(p.blocks * layout.nbytes)
        return self.matrices[p.matrix.slot]

    def _group(self, share: Share, group: list[Product], quantised: Array | None) -> None:
        """`quantised` has room for a block of operands in int8."""
        k, first = share.k, group[0]
        turns = in_turns(share, first.repeats)
        with turns as (_, others, rows_of), k.loop(0, first.blocks) as block:
            ends = [rows_of(first.operand, block * first.width)]
            ends += [rows_of(p.result, block * p.height) for p in group]
            with row_blocks(k, others, share.rows, *ends) as (count, (operands, *results)):
                if quantised and isinstance(layout := self._matrix(first).layout, Int8Matrix):
                    with k.loop(0, count) as i:
                        copy = quantised.address() + i * (layout.operand_words * WORD)
                        k.call(self.routines.quantise(layout), operands[i], copy)
                        operands[i] = copy
                self._multiply(share, [*zip(group, results, strict=True)], block, count, operands)

    def _multiply(
        self,
        share: Share,
        group: list[tuple[Product, Array]],
        block: Reg,
        count: Reg,
        operands: Array,
    ) -> None:
        """Each product comes with the table of its results.

        Every other step walks the matrices backwards. So it starts with those that are still in
        the cache, where walking the same way each time would find none of them.
        """
        k, slots = share.k, stream_slots(share.plan.signature)
        at, clock = (k.load(share.context.fields, slots[f], "i64") for f in (MATRICES_AT, CLOCK))
        backwards = (clock + share.window.start) % 2

        def call(p: Product, results: Array) -> None:
            offset, layout = self._matrix(p)
            tables = operands.address(), results.address()
            panels = at + offset + block * layout.nbytes
            k.call(self.routines.product(layout), count, *tables, panels, p.adds, backwards)

        if len(group) == 1:
            call(*group[0])
            return
        for condition, in_order in (1 - backwards, group), (backwards, group[::-1]):
            with k.when(condition):
                for each in in_order:
                    call(*each)
