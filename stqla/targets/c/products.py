"""Lays out the matrices that multiply one vector as a single one, and writes the call.

It is stored in *panels* of rows. A panel holds its part of each column in turn, so `multiply` reads
it in order, and needs no sum across lanes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stqla.targets.c.memory import CMemory
from stqla.targets.c.model import StoredMatrix
from stqla.targets.c.text import comment, identifier, padded, round_up, table

PANEL = 64  # rows, where there are several panels
MOST_ROWS = 128  # that always make a single panel
MOST_ZEROS = 1 / 8  # the share that filling the last panel may add
# A larger matrix is read forwards and backwards in turn, so that it starts with what is in cache.
CACHED_BYTES = 1 << 18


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

    def multiply(self, out: str, operand: str, vectors: str = "1", block: str = "") -> str:
        """`out` and `operand` are each an address, and how far it is from the next vector's."""
        weights = f"(const weight *){self.name}{block}"
        scales = f"(const float *){self.scales}{block}" if self.scales else "NULL"
        shape = f"{self.panels}, {self.width}, {self.columns}, {self.backwards}"
        return f"multiply({out}, {operand}, {vectors}, {weights}, {scales}, {shape});"


def pack(
    memory: CMemory, stored: Mapping[str, StoredMatrix], names: Sequence[str]
) -> PackedMatrices:
    """The matrices have one shape."""
    entries, scales = (
        np.stack(parts, -3) if parts[0] is not None else None
        for parts in zip(*(_with_columns(stored[name]) for name in names), strict=True)
    )
    assert entries is not None
    *blocks, members, rows, columns = entries.shape
    total = members * rows
    whole = round_up(total, PANEL)
    in_panels = total > MOST_ROWS and whole - total <= MOST_ZEROS * total

    def declare(declaration: str, array: np.ndarray) -> list[str]:
        """Takes ([blocks,] members, rows, columns), and moves the rows last."""
        if in_panels:
            array = array.reshape(*blocks, total, -1)
            array = np.pad(array, [(0, 0)] * len(blocks) + [(0, whole - total), (0, 0)])
            array = array.reshape(*blocks, whole // PANEL, PANEL, -1).swapaxes(-1, -2)
        else:
            array = np.moveaxis(array, -1, -3)
        outer = [*blocks, *(size for size in array.shape[len(blocks) : -1] if size > 1)]
        sizes = "".join(f"[{size}]" for size in (*outer, padded(array.shape[-1])))
        return table(f"ALIGNED {declaration}{sizes}", array.reshape(*outer, array.shape[-1]))

    new = memory.identifiers.new
    name = new(" ".join([names[0], *(other.partition(".")[2] for other in names[1:])]))
    order = "panel, column and row" if in_panels else "column and row"
    lines = comment(f"{', '.join(names)}: {rows} rows and {columns} columns, stored by {order}")
    starts, step = dict.fromkeys(names, ""), str(rows) if in_panels else padded(rows)
    if members > 1:
        starts = {each: new(identifier(each)) for each in names}
        offsets = [f"{start} = {at} * {step}" for at, start in enumerate(starts.values())]
        lines += ["enum {", *(f"  {offset}," for offset in offsets[:-1]), f"  {offsets[-1]}", "};"]
    lines += declare(f"weight {name}", entries)
    scales_name = "" if scales is None else new(f"{name} scales")
    lines += [] if scales is None else declare(f"float {scales_name}", scales)
    memory.constants += ["", *lines]

    if in_panels:
        shape = whole // PANEL, str(PANEL), str(whole), whole
    else:
        width = f"{members} * {step}" if members > 1 else step
        shape = 1, width, width, members * round_up(rows)
    backwards = "0"
    if in_panels and not blocks and entries.nbytes > CACHED_BYTES:
        memory.turns.append(new(f"{names[0]} turn"))
        backwards = f"state->{memory.turns[-1]} ^= 1"
    return PackedMatrices(name, scales_name, starts, *shape, columns, backwards)


def _with_columns(matrix: StoredMatrix) -> StoredMatrix:
    """Its scales are laid out as one more matrix, of one column."""
    return matrix if matrix.scales is None else matrix._replace(scales=matrix.scales[..., None])
