"""Routines that turn a row's entries into one lane of as many vectors, and back."""

from collections.abc import Iterator

from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.microkernel import transposed


class Transposes:
    """Its `kernels` must be compiled with those that call them."""

    def __init__(self, prefix: str, real: str, lanes: int) -> None:
        self.prefix, self.real, self.lanes = prefix, real, lanes
        self.kernels: dict[str, Kernel] = {}

    def routine(self, dtype: str, width: int, stores: bool) -> str:
        """The name of one that moves `width` entries of each row at a time."""
        name = f"{self.prefix}_{'scatter' if stores else 'gather'}{width}_{dtype}"
        if name not in self.kernels:
            self.kernels[name] = Kernel(name, self.real, self.lanes)
            _write(self.kernels[name], dtype, width, stores)
        return name


def _write(k: Kernel, dtype: str, width: int, stores: bool) -> None:
    """vectors[t * pitch + j][lane] = memory[t * step + lane * row + j], or the other way round.

    `j` runs up to `entries`, which is a multiple of the width. The lanes from `rows` on repeat the
    last row, so a square needs no mask. It prefetches what lies `soon` bytes further on.
    """
    names = "vectors pitch memory step row rows steps entries soon"
    vectors, pitch, memory, step, row, rows, steps, entries, soon = k.declare(*names.split())
    size, lanes = BYTES[dtype], k.lanes

    def places(starts: list[Reg]) -> Iterator[tuple[Reg, Reg]]:
        """Drives a Python loop over the squares: where each lies in memory, and where staged."""
        with k.loop(0, steps) as t, k.loop(0, entries if width == lanes else 1, width) as j:
            corner = memory + (t * step + j) * size
            for start in starts:
                k.do("prefetch", [corner + soon + start * size, 2])
            yield corner, vectors + (t * pitch + j) * (lanes * BYTES[k.real])

    def transpose() -> None:
        starts = [k.min(lane, rows - 1) * row for lane in range(lanes)]
        for corner, staged in places(starts):
            if stores:
                square = [k.load(staged, i * lanes, k.real, 1) for i in range(width)]
                square += square[-1:] * (lanes - width)
                for start, vector in zip(starts, transposed(k, square), strict=True):
                    k.store(vector, corner, start, dtype, 1, width)
            else:
                square = [k.load(corner, start, dtype, 1, width) for start in starts]
                for i, vector in enumerate(transposed(k, square)[:width]):
                    k.store(vector, staged, i * lanes, k.real, 1)

    def copy() -> None:
        """Rows of one entry that lie side by side are a vector already."""
        for corner, staged in places([k.integer(0)]):
            if stores:
                k.store(k.load(staged, 0, k.real, 1), corner, 0, dtype, 1, rows)
            else:
                vector, last = k.load(corner, 0, dtype, 1, rows), k.load(corner, rows - 1, dtype)
                k.store(k.where(k.valid(rows), vector, last), staged, 0, k.real, 1)

    if width > 1:
        return transpose()
    are_adjacent = k.integer(k.eq(row, 1))
    with k.when(are_adjacent):
        copy()
    with k.when(1 - are_adjacent):
        transpose()
