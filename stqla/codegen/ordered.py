"""Writes the operations that take some axes one coordinate at a time: running sums and elimination.

The task holds those axes whole, and none lies along its lanes. So each lane works for itself.
"""

from collections.abc import Callable, Iterator

from stqla.codegen.indexing import write_join, write_slice, write_view
from stqla.codegen.kernel import Array, Operand, Reg
from stqla.codegen.tiles import Local, Place, Point, Tile
from stqla.step.value import Value

UNROLLED_SYSTEM = 4  # A system with up to this many unknowns becomes straight-line code.


def _cumsum(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    (axis,), k = value.along, tile.k
    running = k.array(1, vector=result.array.vector)
    for others in tile.every(a for a in value.axes if a != axis):
        running[0] = 0.0
        with k.loop(0, axis.size) as i:
            at = others | {axis: i if value.op == "cumsum" else axis.size - 1 - i}
            running[0] = total = running[0] + args[0].load(at)
            result.store(at, total)


class _Factors:
    """The LU factors of one matrix in each lane, with partial pivoting.

    Lanes may choose different pivots, so rows change places by selects. No index then depends on
    the data, and a singular matrix or a NaN spoils nothing but its own results.
    """

    def __init__(self, tile: Tile, value: Value, matrix: Place, at: Point) -> None:
        self.k, (rows, columns) = tile.k, value.along
        self.size = rows.size
        self.unrolled = self.size <= UNROLLED_SYSTEM
        vector = tile.is_vector(value.args[0].axes)
        # L lies below the diagonal, and U on and above it. Only the rows of U are exchanged.
        self.entries = self.k.array(self.size**2, vector=vector)
        self.pivots = self.k.array(self.size, vector=vector)  # the row chosen for each column
        for i in self.span():
            for j in self.span():
                self[i, j] = matrix.load(at | {rows: i, columns: j})
        for column in self.span(0, self.size - 1):
            self._choose_pivot(column)
            self._exchange_rows(column)
            self._eliminate(column)

    def __getitem__(self, at: tuple[Reg, Reg]) -> Reg:
        return self.entries[at[0] * self.size + at[1]]

    def __setitem__(self, at: tuple[Reg, Reg], entry: Reg) -> None:
        self.entries[at[0] * self.size + at[1]] = entry

    def span(self, start: Operand = 0, stop: Operand | None = None) -> Iterator[Reg]:
        """Drives a Python loop over some rows or columns, by default up to the last."""
        k = self.k
        start, stop = k.integer(start), k.integer(self.size if stop is None else stop)
        if self.unrolled:
            yield from map(k.integer, range(start.known, stop.known))
        else:
            with k.loop(start, stop, rolled=True) as i:
                yield i

    def solve(self, x: Array) -> None:
        """Replaces a right side with the solution."""
        for column in self.span(0, self.size - 1):
            for i in self.span(column + 1):
                self._swap(x, column, i, self._is_pivot(i, column))
            known = x[column]
            for i in self.span(column + 1):
                x[i] -= self[i, column] * known
        for done in self.span():
            column = self.size - 1 - done
            x[column] = known = x[column] / self[column, column]
            for i in self.span(0, column):
                x[i] -= self[i, column] * known

    def _choose_pivot(self, column: Reg) -> None:
        k = self.k
        largest = k.array(1, vector=self.entries.vector)
        largest[0], self.pivots[column] = k.abs(self[column, column]), k.count_from(column)
        for i in self.span(column + 1):
            size, so_far = k.abs(self[i, column]), largest[0]
            wins = k.gt(size, so_far)
            largest[0] = k.where(wins, size, so_far)
            self.pivots[column] = k.where(wins, k.count_from(i), self.pivots[column])

    def _is_pivot(self, row: Reg, column: Reg) -> Reg:
        return self.k.eq(self.pivots[column], self.k.count_from(row))

    def _exchange_rows(self, column: Reg) -> None:
        k, size = self.k, self.size
        for i in self.span(column + 1):
            chosen = self._is_pivot(i, column)
            # In a large matrix, most rows are the pivot of no lane.
            with k.when(*[] if self.unrolled else [k.anywhere(chosen)]):
                for j in self.span(column):
                    self._swap(self.entries, column * size + j, i * size + j, chosen)

    def _swap(self, array: Array, i: Reg, j: Reg, wanted: Reg) -> None:
        a, b = array[i], array[j]
        array[i], array[j] = self.k.where(wanted, b, a), self.k.where(wanted, a, b)

    def _eliminate(self, column: Reg) -> None:
        # Below a pivot of 0 there are only zeros. They stay so, and the determinant comes out as 0.
        pivot = self[column, column]
        pivot = self.k.where(self.k.eq(pivot, 0), 1, pivot)
        for i in self.span(column + 1):
            self[i, column] = factor = self[i, column] / pivot
            for j in self.span(column + 1):
                self[i, j] -= factor * self[column, j]


def _factorised(tile: Tile, value: Value, matrix: Place) -> Iterator[tuple[_Factors, Point]]:
    """Drives a Python loop over the matrices that the first argument holds."""
    for at in tile.every(axis for axis in value.args[0].axes if axis not in value.along):
        yield _Factors(tile, value, matrix, at), at


def _solve(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    (rows, columns), (matrix, b) = value.along, args
    x = tile.k.array(rows.size, vector=result.array.vector)
    for factors, shared in _factorised(tile, value, matrix):
        for further in tile.every(a for a in value.axes if a != columns and a not in shared):
            at = shared | further
            for i in factors.span():
                x[i] = b.load(at | {rows: i})
            factors.solve(x)
            for j in factors.span():
                result.store(at | {columns: j}, x[j])


def _logdet(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    k = tile.k
    for factors, at in _factorised(tile, value, args[0]):
        result.store(at, 0.0)
        for i in factors.span():
            result.store(at, result.load(at) + k.log(k.abs(factors[i, i])))


# Each writes a value's `result`, given the places of its arguments.
WALKS: dict[str, Callable[[Tile, Value, list[Place], Local], None]] = {
    "cumsum": _cumsum,
    "cumsum_back": _cumsum,
    "solve": _solve,
    "logdet": _logdet,
    "slice": write_slice,
    "join": write_join,
    "view": write_view,
}
