"""How the routines of matrix products find their rows. Row `[t, b]` belongs to step t and batch
entry b. Addresses are in bytes, and strides in elements."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.schedule.signature import BYTES

ROW_BLOCK = 96  # rows that meet each panel of a matrix while it is in cache


class StridedRows(NamedTuple):
    """The address of row `[0, 0]`, and the strides along t and along b."""

    start: Reg
    step: Operand
    row: Operand

    @classmethod
    def declare(cls, k: Kernel, name: str) -> "StridedRows":
        return cls(*k.declare(name, f"{name}_step", f"{name}_row"))

    def at(self, t: Operand, b: Operand, column: Operand = 0) -> Reg:
        k = self.start.m
        return self.start + (k.mul(t, self.step) + k.mul(b, self.row) + column) * BYTES[k.real]

    def moved(self, t: Operand, b: Operand, column: Operand) -> "StridedRows":
        return self._replace(start=self.at(t, b, column))


def declare_ends(k: Kernel) -> tuple[StridedRows, StridedRows, Reg, Reg]:
    """The last parameters of a product's routine: the operand a, the result c, the number of
    steps, and the number of rows in each."""
    a, c = StridedRows.declare(k, "a"), StridedRows.declare(k, "c")
    steps, rows = k.declare("steps", "rows")
    return a, c, steps, rows


class RowCursor:
    """Walks through the rows of one step after another, from the `first`, with few divisions."""

    def __init__(self, k: Kernel, rows: Reg, first: Operand = 0) -> None:
        self.k, self.rows, self.position = k, rows, k.array(2, "int")
        first = k.integer(first)
        self.position[0], self.position[1] = first // rows, first % rows

    def tables(self, count: Reg, most: int, *each: StridedRows) -> list[Array]:
        """A table for `each`, with room for `most` addresses, of the next `count` rows."""
        k, position = self.k, self.position
        tables = [k.array(most, "int") for _ in each]
        with k.loop(0, count) as i:
            t, b = position[0], position[1]
            wraps = k.eq(b + 1, self.rows)
            position[0], position[1] = k.where(wraps, t + 1, t), k.where(wraps, 0, b + 1)
            for table, rows in zip(tables, each, strict=True):
                table[i] = rows.at(t, b)
        return tables


@contextmanager
def row_blocks(
    k: Kernel, steps: Operand, rows: Reg, *each: StridedRows
) -> Iterator[tuple[Reg, list[Array]]]:
    """Loops over blocks of rows. Gives the size of a block, and a table of addresses for `each`."""
    cursor, total = RowCursor(k, rows), steps * rows
    with k.loop(0, total, ROW_BLOCK) as done:
        count = k.min(total - done, ROW_BLOCK)
        yield count, cursor.tables(count, ROW_BLOCK, *each)
