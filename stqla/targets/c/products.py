"""Lays out the matrices that multiply one vector as a single one, and writes the call.

It is stored in *panels* of rows. A panel holds its part of each column in turn, so `multiply` reads
it in order, and needs no sum across lanes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stqla.targets.c.memory import CMemory, times
from stqla.targets.c.model import StoredMatrix
from stqla.targets.c.text import comment, padded, round_up, table, wrapped

PANEL = 64  # rows, where there are several panels
MOST_ROWS = 128  # that always make a single panel
MOST_ZEROS = 1 / 8  # the share that filling the last panel may add
# A larger matrix is read forwards and backwards in turn, so that it starts with what is in cache.
CACHED_BYTES = 1 << 18
GROUP, GROUP_FLOATS = 64, 18  # as products.template has them


class PackedMatrices(NamedTuple):
    name: str
    scales: str
    starts: dict[str, str]  # where the rows of each matrix begin, in the result
    panels: int
    width: str  # of a panel
    length: str  # of the result
    floats: int  # the same, in the widest build
    columns: int
    backwards: str  # whether to take the panels last to first

    @property
    def code_floats(self) -> int:
        """What an operand takes once it is rounded to int8, or 0 if it is not."""
        is_rounded = self.scales and self.columns > GROUP
        return -(-self.columns // GROUP) * GROUP_FLOATS if is_rounded else 0

    def multiply(
        self, out: str, operand: str, count: str, codes: str, block: str = ""
    ) -> Iterator[str]:
        """`out` and `operand` are each an address, and how far it is from the next vector's.
        `codes` has room for the `count` of rounded operands."""
        if self.code_floats:
            yield f"quantise({codes}, {operand}, {count}, {self.columns});"
            operand = f"{codes}, {self.code_floats}"
        weights = f"(const weight *){self.name}{block}"
        scales = f"(const float *){self.scales}{block}" if self.scales else "NULL"
        shape = f"{self.panels}, {self.width}, {self.columns}, {self.backwards}"
        yield f"multiply({out}, {operand}, {count}, {weights}, {scales}, {shape});"


def pack(
    memory: CMemory, stored: Mapping[str, StoredMatrix], names: Sequence[str]
) -> PackedMatrices:
    """Adds matrices of one shape to the constants."""
    new, matrices = memory.identifiers.new, [stored[name] for name in names]
    entries = np.stack([matrix.entries for matrix in matrices], -3)
    *blocks, members, rows, columns = entries.shape
    total, whole = members * rows, round_up(members * rows, PANEL)
    in_panels = total > MOST_ROWS and whole - total <= MOST_ZEROS * total

    name = new(" ".join([names[0], *(other.partition(".")[2] for other in names[1:])]))
    lines = comment(
        f"{', '.join(names)}: {rows} rows and {columns} columns, as `multiply` reads them"
    )
    starts, step = dict.fromkeys(names, ""), str(rows) if in_panels else padded(rows)
    if members > 1:
        starts = {each: new(each) for each in names}
        offsets = [f"{start} = {at} * {step}" for at, start in enumerate(starts.values())]
        lines += wrapped(f"enum {{ {', '.join(offsets)} }};")
    lines += _table(f"weight {name}", entries, in_panels)
    scales = [matrix.scales[..., None] for matrix in matrices if matrix.scales is not None]
    scales_name = new(f"{name} scales") if scales else ""
    lines += _table(f"float {scales_name}", np.stack(scales, -3), in_panels) if scales else []
    memory.constants += ["", *lines]

    backwards = "0"
    if in_panels and not blocks and entries.nbytes > CACHED_BYTES:
        memory.turns.append(new(f"{names[0]} turn"))
        backwards = f"state->{memory.turns[-1]} ^= 1"
    if in_panels:
        shape = whole // PANEL, str(PANEL), str(whole), whole
    else:
        width = f"{members} * {step}" if members > 1 else step
        shape = 1, width, width, members * round_up(rows)
    return PackedMatrices(name, scales_name, starts, *shape, columns, backwards)


def _table(declaration: str, entries: np.ndarray, in_panels: bool) -> list[str]:
    """Takes ([blocks,] members, rows, columns). A row's entries fill a lane of 32 bits."""
    blocks, depth = entries.shape[:-3], 4 // entries.itemsize

    def cut(array: np.ndarray, axis: int, size: int) -> np.ndarray:
        """Makes two axes of one, with zeros at its end."""
        padding = [(0, 0)] * array.ndim
        padding[axis] = 0, -array.shape[axis] % size
        shape = *array.shape[:axis], -1, size, *array.shape[axis:][1:]
        return np.pad(array, padding).reshape(shape)

    if in_panels:
        panels = cut(entries.reshape(*blocks, -1, entries.shape[-1]), -2, PANEL)
        array = cut(panels, -1, depth).swapaxes(-2, -3)
    else:
        array = np.moveaxis(cut(entries, -1, depth), -2, -4)
    outer = [*blocks, *(size for size in array.shape[len(blocks) : -2] if size > 1)]
    sizes = "".join(f"[{size}]" for size in (*outer, padded(array.shape[-2]) + times(depth)))
    return table(f"ALIGNED {declaration}{sizes}", array.reshape(*outer, -1))
