"""Writes a plan's passes of products, as calls to the routines in matmul.py."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from stqla.codegen.frame import BATCH, STEPS
from stqla.codegen.kernel import Operand, Reg
from stqla.schedule.plan import Loop, Plan, Product, Products, unlooped
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.matmul import spare_for_product
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.packing import BAND, RowStorage
from stqla.targets.cpu.rows import StridedRows
from stqla.targets.cpu.share import PACKED, Share
from stqla.targets.cpu.unpacked import DOT_OUTPUTS

FEW_ROWS = 6  # up to which packing a matrix costs more than it saves
# Long dot products waste little, so the limit is at least the width in vectors, divided by this.
DOT_VECTORS = 2
FEW_TRANSPOSED_ROWS = 3  # the limit for a transposed matrix, which is quicker to pack
CACHED_BYTES = 1 << 18  # of matrices, which stay in any core's cache from step to step

RowsOf = Callable[[Ref, Operand], StridedRows]
"""Gives the rows of a place that one turn takes, from a column on."""


class ProductWriter:
    """It also lays out the packed matrices, in `packed_bytes` of working memory."""

    def __init__(self, plan: Plan, tiles: MatmulTiles) -> None:
        self.tiles = tiles
        self.interleaved, self.alternating = _interleaved(plan), _alternating(plan, tiles)
        self.packed: dict[tuple[Ref, bool], tuple[Product, int]] = {}  # with its offset
        self.packed_bytes = 0

    def products(self, share: Share, products: Products) -> None:
        k = share.k
        spare = spare_for_product(k, self.tiles, max(p.width for p in products.each))
        if products not in self.alternating:
            self._in_order(share, products.each, spare)
            return
        is_odd = share.window.start % 2
        with k.when(1 - is_odd):
            self._in_order(share, products.each, spare)
        with k.when(is_odd):
            for p in _reversed(products.each):
                self._product(share, p, spare, backwards=True)

    def _in_order(self, share: Share, each: list[Product], spare: Operand) -> None:
        k = share.k
        for p in each:
            if not (terms := self.interleaved.get(p.result)):
                self._product(share, p, spare)
                continue
            in_bands = k.where(k.eq(share[STEPS], 1), k.integer(k.le(share[BATCH], FEW_ROWS)), 0)
            with k.when(1 - in_bands):
                self._product(share, p, spare)
            if p is terms[-1]:
                with k.when(in_bands):
                    self._in_bands(share, terms)

    def _in_bands(self, share: Share, terms: list[Product]) -> None:
        """A single step is bound by reading the matrix. Half of each row costs nearly as much as
        all of it, since the processor reads ahead. So the terms take turns on each band of rows."""
        k, (first, last) = share.k, share.part(terms[0].height, BAND)
        with k.loop(first, last, BAND) as row:
            for p in terms:
                with self._ends(share, p) as ends:
                    band = share.base(p.matrix), p.width, row, k.min(row + BAND, last)
                    k.call(self._reader("dot", p), *band, int(p.adds), p.matrix.strides[1], *ends)

    def _product(self, share: Share, p: Product, spare: Operand, backwards: bool = False) -> None:
        key = p.matrix, p.transposed
        if key not in self.packed:
            self.packed[key] = p, self.packed_bytes
            self.packed_bytes += p.blocks * self.tiles.packed_bytes(p.height, p.width)
        if p.repeats > self.packed[key][0].repeats:  # It is packed if any reader needs that.
            self.packed[key] = p, self.packed[key][1]
        is_packed = self._is_packed(share, p)
        matrix = share.k.where(is_packed, self._packed_at(share, p), share.base(p.matrix))
        with self._ends(share, p) as ends:
            share.k.call(
                self._reader("product", p),
                *(matrix, p.width, share.first_worker, share.last_worker, int(p.adds)),
                *(share.workers, p.blocks, p.height, is_packed),
                *(*p.matrix.strides[:2], int(p.transposed), spare, int(backwards)),
                *ends,
            )

    def pack(self, share: Share) -> None:
        for p, _ in self.packed.values():
            places = self._packed_at(share, p), share.base(p.matrix)
            panels = p.blocks * -(-p.height // self.tiles.panel) * self._is_packed(share, p)
            shape, gaps = (p.height, p.width, int(p.transposed)), p.matrix.strides[:2]
            share.k.call(self._reader("pack", p), *places, *shape, *share.part(panels), *gaps)

    @contextmanager
    def _ends(self, share: Share, p: Product) -> Iterator[list[Operand]]:
        """Loops over the turns, and gives the arguments that `declare_ends` lists."""
        with in_turns(share, p.repeats) as (_, others, rows_of):
            yield [*rows_of(p.operand, 0), *rows_of(p.result, 0), others, share.rows]

    def _reader(self, routine: str, p: Product) -> str:
        """The version of a routine that suits the matrix."""
        return self.tiles.name(RowStorage(p.matrix.dtype, p.matrix.strides[-1]).version(routine))

    def _is_packed(self, share: Share, p: Product) -> Reg:
        """1 if the call has enough rows to repay packing the matrix, and else 0."""
        k, rows = share.k, share[STEPS] * share[BATCH] * p.repeats
        if p.transposed:
            return k.integer(k.gt(rows, FEW_TRANSPOSED_ROWS))
        few = max(FEW_ROWS, 0 if self.tiles.paired else p.width // (DOT_VECTORS * self.tiles.lanes))
        # A panel of so few columns would be mostly padding.
        is_thin = p.height <= DOT_OUTPUTS and few > FEW_ROWS
        return k.integer(0 if is_thin else k.gt(rows, few))

    def _packed_at(self, share: Share, p: Product) -> Reg:
        return share.working(PACKED) + self.packed[p.matrix, p.transposed][1]


@contextmanager
def in_turns(share: Share, repeats: int) -> Iterator[tuple[Reg, Operand, RowsOf]]:
    """A product's rows lie along three axes: steps, batch entries and repeats. A routine takes
    only two, so this loops over the steps or the repeats, whichever are fewer. It gives the turn,
    the size of the other axis, and a way to find the turn's rows."""
    k, steps = share.k, share.window.stop - share.window.start

    def choose(step: Operand, repeat: Operand) -> tuple[Operand, Operand]:
        """The one that is looped over here, and the other."""
        if repeats == 1:
            return repeat, step
        few = k.lt(steps, repeats)
        return k.where(few, step, repeat), k.where(few, repeat, step)

    def rows_of(ref: Ref, column: Operand) -> StridedRows:
        corner = share.row(ref, share.window, share.window.start, 0)
        step, row = share.strides(ref)
        looped, other = choose(step, ref.strides[0])
        return StridedRows(corner + (turn * looped + column) * BYTES[ref.dtype], other, row)

    turns, others = choose(steps, repeats)
    with k.loop(0, turns) as turn:
        yield turn, others, rows_of


def _alternating(plan: Plan, tiles: MatmulTiles) -> list[Products]:
    """The passes that walk their matrices backwards at every other step of a loop. They then start
    with what is still in the cache, where walking the same way each time would find nothing.

    Forward, the terms of a sum keep their order, so that a step rounds alike in any call.
    """
    bodies = (each.body for each in plan.passes if isinstance(each, Loop))
    return [
        each
        for each in chain(*bodies)
        if isinstance(each, Products)
        and sum(p.blocks * tiles.packed_bytes(p.height, p.width) for p in each.each) > CACHED_BYTES
        and (plan.backwards or len({p.result for p in each.each}) == len(each.each))
    ]


def _reversed(each: list[Product]) -> list[Product]:
    """The same sums, from the last term to the first."""
    adds = {p.result: p.adds for p in reversed(each)}  # whether each result's first term adds
    return [replace(p, adds=adds.pop(p.result, True)) for p in reversed(each)]


def _interleaved(plan: Plan) -> dict[Ref, list[Product]]:
    """Groups of terms that read parts of the same matrices' rows, as those of `W @ [h, x]` do.

    It maps each result to its group. A group has all the terms of the results that read the same
    matrices and are completed by the same pass, in the order of the plan.
    """
    passes = [each.each for each in unlooped(plan.passes) if isinstance(each, Products)]
    terms, last = defaultdict(list), {}
    for number, each in enumerate(passes):
        for p in each:
            terms[p.result].append(p)
            last[p.result] = number
    keys = {
        result: (last[result], frozenset(p.matrix.buffer for p in own), own[0].height)
        for result, own in terms.items()
        if all(p.repeats == p.blocks == 1 and not p.transposed for p in own)
    }
    groups = defaultdict(list)
    for p in chain(*passes):
        if p.result in keys:
            groups[keys[p.result]].append(p)
    gapped = [g for g in groups.values() if sum(not p.matrix.is_contiguous for p in g) > 1]
    return {p.result: group for group in gapped for p in group}
