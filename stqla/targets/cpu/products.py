"""Writes a plan's passes of products, as calls to the routines in matmul.py."""

from stqla.codegen.frame import BATCH, STEPS
from stqla.codegen.kernel import Operand, Reg
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Gradients, Product, Products, Ref
from stqla.step.value import count
from stqla.targets.cpu.matmul import DEPTH_BLOCK
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.share import COPIES, GROUPS, PACKED, Share

FEW_ROWS = 6  # up to which packing a matrix costs more than it saves


class ProductWriter:
    """Keeps track of the memory that products need: packed matrices, and copies of gradients."""

    def __init__(self, tiles: MatmulTiles) -> None:
        self.tiles, self.size = tiles, tiles.size
        self.packed: dict[tuple[Ref, bool], tuple[Product, int]] = {}  # with its offset
        self.copies: dict[Ref, tuple[Product, int]] = {}
        self.packed_bytes = self.copy_bytes = 0

    def products(self, share: Share, products: Products) -> None:
        for p in products.each:
            if (p.matrix, p.transposed) not in self.packed:
                self.packed[p.matrix, p.transposed] = p, self.packed_bytes
                self.packed_bytes += p.blocks * self.tiles.packed_bytes(p.height, p.width)
            is_packed = self._is_packed(share, p)
            matrix = share.k.where(is_packed, self._packed_at(share, p), share.base(p.matrix))
            share.k.call(
                self.tiles.name("product"),
                *self._ends(share, p, 0),
                *(matrix, p.width, share.first_worker, share.last_worker, int(p.adds)),
                *(share.workers, p.blocks, p.height, is_packed),
            )

    def pack(self, share: Share) -> None:
        for p, _ in self.packed.values():
            places = self._packed_at(share, p), share.base(p.matrix)
            panels = p.blocks * -(-p.height // self.tiles.panel) * self._is_packed(share, p)
            shape = p.height, p.width, int(p.transposed)
            share.k.call(self.tiles.name("pack"), *places, *shape, *share.part(panels))

    def gradients(self, share: Share, gradients: Gradients) -> None:
        k = share.k
        panel = k.array(DEPTH_BLOCK * self.tiles.vectors, vector=True).address()
        for p in gradients.each:
            if p.matrix not in self.copies:
                self.copies[p.matrix] = p, self.copy_bytes
                self.copy_bytes += self._copy_size(p)
            copy = self._copies_at(share, p) + (share.group - 1) * self._copy_size(p)
            matrix = k.where(share.group, copy, share.base(p.matrix))
            adds = k.where(share.opens(share.window), int(p.adds), 1)
            with k.loop(0, p.blocks) as i:
                k.call(
                    self.tiles.name("outer"),
                    *self._ends(share, p, i),
                    matrix + i * (p.height * p.width * self.size),
                    *(p.width, *share.part(p.height), adds, panel),
                )

    def add_copies(self, share: Share) -> None:
        """Adds the later groups' gradients to the first one's."""
        for p, _ in self.copies.values():
            copies = self._copies_at(share, p), self._copy_size(p), share[GROUPS] - 1
            mine = share.part(p.blocks * p.height * p.width, self.tiles.lanes)
            share.k.call(self.tiles.name("add"), share.base(p.matrix), *copies, *mine, 1)

    def add_rows(self, sums: dict[Ref, Ref], share: Share) -> None:
        """Adds up each total over the rows of the batch."""
        for rows, total in sums.items():
            parts = share.base(rows), rows.pitch * self.size, share[BATCH]
            mine = share.part(count(rows.axes), self.tiles.lanes)
            share.k.call(self.tiles.name("add"), share.base(total), *parts, *mine, 0)

    def _ends(self, share: Share, p: Product, block: Operand) -> list[Reg]:
        """The operand and the result, each with its strides, and then the extents."""
        ends = []
        for ref, width in ((p.operand, p.width), (p.result, p.height)):
            corner = share.row(ref, share.window, share.window.start, 0)
            ends += [corner + block * (width * self.size), *share.strides(ref)]
        return [*ends, share.window.stop - share.window.start, share.rows]

    def _is_packed(self, share: Share, p: Product) -> Reg:
        k = share.k
        return k.cast(1 if p.transposed else k.gt(share[STEPS] * share[BATCH], FEW_ROWS), "int")

    def _packed_at(self, share: Share, p: Product) -> Reg:
        return share.working(PACKED) + self.packed[p.matrix, p.transposed][1]

    def _copy_size(self, p: Product) -> int:
        return aligned(p.blocks * p.height * p.width * self.size)

    def _copies_at(self, share: Share, p: Product) -> Reg:
        return share.working(COPIES) + self.copies[p.matrix][1] * (share[GROUPS] - 1)
