"""Lays out the matrices that multiply one operand as a single constant, for `multiply` to read.

It is stored in *panels* of rows. A panel holds its part of each column in turn, so a product reads
it in order, and needs no sum across lanes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stqla.targets.c.memory import CMemory
from stqla.targets.c.text import comment, padded, round_up, table, times, wrapped
from stqla.targets.rounding import Format, bfloat16_bits, quantised

PANEL = 64  # rows, where there are several panels
MOST_ROWS = 128  # that always make a single panel
MOST_ZEROS = 1 / 8  # the share that filling the last panel may add
# A larger matrix is read forwards and backwards in turn, so that it starts with what is in cache.
CACHED_BYTES = 1 << 18
GROUP, GROUP_FLOATS = 64, 18  # of an operand in int8, as products.template has them


class PackedMatrices(NamedTuple):
    """Its strings are expressions in C."""

    name: str
    scales: str  # of the rows, in int8
    starts: dict[str, str]  # where the rows of each matrix begin, in the result
    panels: int
    width: str  # of a panel
    length: str  # of the result
    floats: int  # the same, in the build with the widest vectors
    columns: int
    backwards: str  # whether to take the panels last to first

    @property
    def code_floats(self) -> int:
        """The room that an operand takes once it is rounded to int8, or 0 if it is not."""
        is_rounded = self.scales and self.columns > GROUP
        return -(-self.columns // GROUP) * GROUP_FLOATS if is_rounded else 0

    def multiply(
        self, out: str, operand: str, count: str, codes: str, block: str = ""
    ) -> Iterator[str]:
        """The calls for `count` vectors. `out` and `operand` are each an address and a stride from
        vector to vector, `codes` has room for the rounded operands, and `block` is a subscript."""
        if self.code_floats:
            yield f"quantise({codes}, {operand}, {count}, {self.columns});"
            operand = f"{codes}, {self.code_floats}"
        weights = f"(const weight *){self.name}{block}"
        scales = f"(const float *){self.scales}{block}" if self.scales else "NULL"
        shape = f"{self.panels}, {self.width}, {self.columns}, {self.backwards}"
        yield f"multiply({out}, {operand}, {count}, {weights}, {scales}, {shape});"


def pack(memory: CMemory, names: Sequence[str], format: Format) -> PackedMatrices:
    """Adds the weights of these names, which have one shape, to the constants."""
    new, entries = memory.identifiers.new, np.stack([memory.weights[name] for name in names], -3)
    *blocks, members, rows, columns = entries.shape
    total, in_whole_panels = members * rows, round_up(members * rows, PANEL)
    in_panels = total > MOST_ROWS and in_whole_panels - total <= MOST_ZEROS * total

    name = new(" ".join([names[0], *(other.partition(".")[2] for other in names[1:])]))
    about = f"{', '.join(names)}: {rows} rows and {columns} columns, as `multiply` reads them"
    memory.constants += ["", *comment(about)]
    # Within a single panel, each matrix starts at a whole vector.
    starts, pitch = dict.fromkeys(names, ""), str(rows) if in_panels else padded(rows)
    if members > 1:
        starts = {each: new(each) for each in names}
        offsets = [f"{start} = {at} * {pitch}" for at, start in enumerate(starts.values())]
        memory.constants += wrapped(f"enum {{ {', '.join(offsets)} }};")

    scales = None
    if format == "int8":
        entries, scales = quantised(entries)
    elif format == "bfloat16":
        entries = bfloat16_bits(entries)
    memory.constants += _table(f"weight {name}", entries, in_panels)
    scales_name = ""
    if scales is not None:
        scales_name = new(f"{name} scales")
        memory.constants += _table(f"float {scales_name}", scales[..., None], in_panels)

    backwards = "0"
    if in_panels and not blocks and entries.nbytes > CACHED_BYTES:
        memory.turns.append(new(f"{names[0]} turn"))
        backwards = f"state->{memory.turns[-1]} ^= 1"
    if in_panels:
        shape = in_whole_panels // PANEL, str(PANEL), str(in_whole_panels), in_whole_panels
    else:
        width = f"{members} * {pitch}" if members > 1 else pitch
        shape = 1, width, width, members * round_up(rows)
    return PackedMatrices(name, scales_name, starts, *shape, columns, backwards)


def _table(declaration: str, entries: np.ndarray, in_panels: bool) -> list[str]:
    """The entries are ([blocks,] members, rows, columns). Each lane has 32 bits, and so holds one
    row's entries in `depth` columns."""
    blocks, depth = entries.shape[:-3], 4 // entries.itemsize
    if in_panels:  # to ([blocks,] panels, columns / depth, rows, depth)
        panels = _cut(entries.reshape(*blocks, -1, entries.shape[-1]), -2, PANEL)
        array = _cut(panels, -1, depth).swapaxes(-2, -3)
    else:  # to ([blocks,] columns / depth, members, rows, depth)
        array = np.moveaxis(_cut(entries, -1, depth), -2, -4)
    outer = [*blocks, *(size for size in array.shape[len(blocks) : -2] if size > 1)]
    sizes = "".join(f"[{size}]" for size in (*outer, padded(array.shape[-2]) + times(depth)))
    return table(f"LINE_ALIGNED {declaration}{sizes}", array.reshape(*outer, -1))


def _cut(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Makes two axes of one, of which the second has this size. Zeros fill up the end."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, -array.shape[axis] % size
    return np.pad(array, padding).reshape(*array.shape[:axis], -1, size, *array.shape[axis:][1:])
