"""Routines that turn a row's entries into one lane of as many vectors, and back."""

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
    last row, so no access needs a mask. It prefetches what lies `soon` bytes further on.
    """
    names = "vectors pitch memory step row rows steps entries soon"
    vectors, pitch, memory, step, row, rows, steps, entries, soon = k.declare(*names.split())
    size, lanes = BYTES[dtype], k.lanes

    def move(starts: list[Reg], count: int) -> None:
        """With one start, the rows lie side by side and are a vector already."""
        turned = transposed if starts[1:] else lambda _, square: square
        with k.loop(0, steps) as t, k.loop(0, entries if width == lanes else 1, width) as j:
            corner = memory + (t * step + j) * size
            staged = vectors + (t * pitch + j) * (lanes * BYTES[k.real])
            for start in starts:
                k.do("prefetch", [corner + soon + start * size, 2])
            if stores:
                square = [k.load(staged, i * lanes, k.real, 1) for i in range(width)]
                square += square[-1:] * (len(starts) - width)
                for start, vector in zip(starts, turned(k, square), strict=True):
                    k.store(vector, corner, start, dtype, 1, count)
            else:
                square = [k.load(corner, start, dtype, 1, count) for start in starts]
                for i, vector in enumerate(turned(k, square)[:width]):
                    k.store(vector, staged, i * lanes, k.real, 1)

    apart = []
    if width == 1:
        is_vector = k.where(k.eq(row, 1), k.integer(k.eq(rows, lanes)), 0)
        with k.when(is_vector):
            move([k.integer(0)], lanes)
        apart = [1 - is_vector]
    with k.when(*apart):
        move([k.min(lane, rows - 1) * row for lane in range(lanes)], width)
