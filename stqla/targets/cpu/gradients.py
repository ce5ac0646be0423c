"""Writes a plan's passes of gradients, as calls to the routines in outer.py and narrow.py."""

from collections import defaultdict

from stqla.codegen.frame import BATCH
from stqla.codegen.kernel import Operand, Reg
from stqla.graphs import representatives
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Gradients, Product
from stqla.schedule.ref import Ref
from stqla.step.value import count, strides_of
from stqla.targets.cpu import outer
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.narrow import NarrowGradients
from stqla.targets.cpu.packing import even_block
from stqla.targets.cpu.products import in_turns
from stqla.targets.cpu.share import COPIES, GROUPS, Share


class GradientWriter:
    """The first group of rows adds to the gradients themselves. Each other group has its own
    copies, in `copy_bytes` of working memory."""

    def __init__(self, tiles: MatmulTiles) -> None:
        self.tiles, self.size = tiles, tiles.size
        self.copies: dict[Ref, tuple[Product, int]] = {}  # with its offset
        self.copy_bytes = 0
        self.narrow = NarrowGradients(tiles)

    def write(self, share: Share, gradients: Gradients) -> None:
        k, tiles = share.k, self.tiles
        for p in gradients.each:
            if p.matrix not in self.copies:
                self.copies[p.matrix] = p, self.copy_bytes
                self.copy_bytes += self._copy_size(p)
        begun: set[Ref] = set()  # the matrices that an earlier product of this pass has written
        narrow = {p: name for p in gradients.each if (name := self.narrow.routine(k.name, p))}
        for p in gradients.each:
            if p in narrow:
                self._narrow_gradient(share, p, narrow[p], begun)
        if not (related := _related([p for p in gradients.each if p not in narrow])):
            return
        most = max(outer.offsets(tiles, _operands(each).values())[-1] for each in related)
        spare = k.array(most // (tiles.lanes * self.size), vector=True).address()
        for each in related:
            with (
                k.loop(0, each[0].blocks) as block,
                k.loop(0, max(p.width for p in each), outer.PACKED_COLUMNS) as left,
            ):
                self._outer_products(share, each, block, left, spare, begun)

    def _narrow_gradient(self, share: Share, p: Product, routine: str, begun: set[Ref]) -> None:
        k = share.k
        with k.loop(0, p.blocks) as i, in_turns(share, p.repeats) as (turn, others, rows_of):
            adds = k.where(share.opens(share.window), share.turn + turn, 1) + (p.matrix in begun)
            factors = *rows_of(p.operand, i * p.width), *rows_of(p.result, i * p.height)
            place = *self._gradient_at(share, p, i), *share.part(p.height)
            k.call(routine, *place, adds, *factors, others, share.rows)
        begun.add(p.matrix)

    def _outer_products(
        self, share: Share, each: list[Product], block: Reg, left: Reg, spare: Reg, begun: set[Ref]
    ) -> None:
        """Writes one block of some related gradients, from the column `left` on, and packs each
        factor only once."""
        k, tiles, widths = share.k, self.tiles, _operands(each)
        offsets = outer.offsets(tiles, widths.values())
        panels = {operand: spare + offsets[i] for i, operand in enumerate(widths)}
        columns = {
            ref: k.min(k.max(n - left, 0), outer.PACKED_COLUMNS) for ref, n in widths.items()
        }
        with in_turns(share, each[0].repeats) as (turn, others, rows_of):
            count = others * share.rows
            size = even_block(count, outer.most_rows(tiles))
            with k.loop(0, count, size) as done:
                span = share.rows, done, k.min(count - done, size)
                goes_on = k.where(share.opens(share.window), share.turn + turn + done, 1)
                for operand, width in widths.items():
                    rows = rows_of(operand, block * width + left)
                    k.call(tiles.name("operand"), columns[operand], panels[operand], *rows, *span)
                for result, height in {p.result: p.height for p in each}.items():
                    own = [p for p in each if p.result == result]
                    table: list[Operand] = []
                    for p in own:
                        matrix, pitch = self._gradient_at(share, p, block)
                        table += panels[p.operand], columns[p.operand], matrix + left * self.size
                        table += pitch, goes_on + (p.matrix in begun)
                        begun.add(p.matrix)
                    rows, terms = rows_of(result, block * height), (k.stored(table), len(own))
                    k.call(tiles.name("outer"), *share.part(height), *terms, spare, *rows, *span)

    def _gradient_at(self, share: Share, p: Product, block: Reg) -> tuple[Reg, Operand]:
        """The address and the pitch of a block of the group's own gradient."""
        k = share.k
        copy = self._copies_at(share, p) + (share.group - 1) * self._copy_size(p)
        stride, pitch, _ = (  # A copy has no gaps.
            own if own == compact else k.where(share.group, compact, own)
            for own, compact in zip(p.matrix.strides, strides_of(p.matrix.axes), strict=True)
        )
        return k.where(share.group, copy, share.base(p.matrix)) + block * stride * self.size, pitch

    def add_copies(self, share: Share) -> None:
        """Adds the later groups' gradients to the first one's."""
        k, add = share.k, self.tiles.name("add")
        for p, _ in self.copies.values():
            total, first = share.base(p.matrix), self._copies_at(share, p)
            copies = self._copy_size(p), share[GROUPS] - 1
            if p.matrix.is_contiguous:
                mine = share.part(p.blocks * p.height * p.width, self.tiles.lanes)
                k.call(add, total, first, *copies, *mine, 1)
                continue
            stride, pitch, _ = p.matrix.strides
            with k.loop(*share.part(p.blocks * p.height)) as i:
                line = total + (i // p.height * stride + i % p.height * pitch) * self.size
                k.call(add, line, first + i * (p.width * self.size), *copies, 0, p.width, 1)

    def add_rows(self, sums: dict[Ref, Ref], share: Share) -> None:
        """Adds up each total over the rows of the batch."""
        begun = set()
        for rows, total in sums.items():
            parts = share.base(rows), rows.pitch * self.size, share[BATCH]
            mine = share.part(count(rows.axes), self.tiles.lanes)
            share.k.call(self.tiles.name("add"), share.base(total), *parts, *mine, total in begun)
            begun.add(total)

    def _copy_size(self, p: Product) -> int:
        return aligned(p.blocks * p.height * p.width * self.size)

    def _copies_at(self, share: Share, p: Product) -> Reg:
        return share.working(COPIES) + self.copies[p.matrix][1] * (share[GROUPS] - 1)


def _operands(each: list[Product]) -> dict[Ref, int]:
    """The width of each."""
    return {p.operand: p.width for p in each}


def _related(each: list[Product]) -> list[list[Product]]:
    """The products in sets that are linked by common factors, and have the same blocks."""
    reader: dict[tuple[str, Ref, int], Product] = {}  # the first of each factor
    links = [
        (p, reader.setdefault((side, factor, p.blocks), p))
        for p in each
        for side, factor in (("operand", p.operand), ("result", p.result))
    ]
    first, sets = representatives(each, links), defaultdict(list)
    for p in each:
        sets[first[p]].append(p)
    return list(sets.values())
