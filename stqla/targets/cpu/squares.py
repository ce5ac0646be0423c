"""Copies between memory and a task's arrays, by squares that are transposed in registers.

A matrix state lies in the caller's order, which often has the lane axis first. To copy it one entry
at a time would take as long as a dozen steps do.
"""

from collections.abc import Iterable

from stqla.codegen.tiles import Global, Local, Place, copy_all
from stqla.targets.cpu.microkernel import transposed

WIDEST_SPACING = 2  # of a square's columns in memory, as for one part of complex numbers


def load_all(pairs: Iterable[tuple[Global, Local]]) -> None:
    _copy_all([*pairs], loads=True)


def store_all(pairs: Iterable[tuple[Global, Local]]) -> None:
    _copy_all([*pairs], loads=False)


def _copy_all(pairs: list[tuple[Global, Local]], loads: bool) -> None:
    plain: list[tuple[Place, Place]] = []
    for memory, array in pairs:
        if _has_squares(memory):
            _copy_squares(memory, array, loads)
        else:
            plain.append((memory, array) if loads else (array, memory))
    copy_all(plain)


def _has_squares(memory: Global) -> bool:
    tile, ref = memory.tile, memory.ref
    if memory.unless or not tile.lane or ref.stride(tile.lane) <= WIDEST_SPACING:
        return False
    inner, spacing = ref.layout[-1]
    is_own = inner not in tile.blocks and tile.blocks.keys() <= {*ref.axes}
    return is_own and inner.size % tile.k.lanes == 0 and 0 < spacing <= WIDEST_SPACING


def _copy_squares(memory: Global, array: Local, loads: bool) -> None:
    tile, k = memory.tile, memory.tile.k
    inner, spacing = memory.ref.layout[-1]
    with k.piece():
        for at in tile.every(axis for axis in memory.axes if axis != inner):
            with k.loop(0, inner.size, k.lanes) as first:
                corner, dtype, pitch, left = memory.access(at | {inner: first})
                # A row past the end of the lane axis has no entries to copy.
                counts = (left and k.where(k.lt(i, left), k.lanes, 0) for i in range(k.lanes))
                rows = [(corner + i * pitch, dtype, spacing, n) for i, n in enumerate(counts)]
                points = [at | {inner: first + i} for i in range(k.lanes)]
                if loads:
                    square = transposed(k, [k.load(memory.address, *row) for row in rows])
                    for point, vector in zip(points, square, strict=True):
                        array.store(point, k.where(memory.given or 1, vector, 0.0))
                else:
                    square = transposed(k, [array.load(point) for point in points])
                    for row, vector in zip(rows, square, strict=True):
                        k.store(vector, memory.address, *row)
