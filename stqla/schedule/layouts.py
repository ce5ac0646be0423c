"""The layouts that a matrix product can read and write where they lie."""

from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import BLOCKS, COLUMNS, ROWS, Axis, Term, Value, count

REPEATS, ENTRIES = "#repeats", "#entries"


def extents(term: Term) -> tuple[int, int, int, int]:
    """The repeats, the blocks, and the sizes of a block's result and of its operand."""
    *blocks, rows, columns = term.matrix.axes
    height, width = (columns, rows) if term.transposed else (rows, columns)
    repeats = count(term.operand.axes) // count([*blocks, width])
    return repeats, count(blocks), height.size, width.size


def as_rows(ref: Ref, repeats: int) -> Ref | None:
    """An operand or a result, as evenly spaced repeats that each have no gaps."""
    return _viewed(ref, {REPEATS: repeats, ENTRIES: count(ref.axes) // repeats}, 1)


def as_matrix(ref: Ref, spacing: int = 1) -> Ref | None:
    """A matrix, as evenly spaced blocks of rows whose columns lie at most `spacing` apart."""
    *blocks, rows, columns = ref.axes
    return _viewed(ref, {BLOCKS: count(blocks), ROWS: rows.size, COLUMNS: columns.size}, spacing)


def can_hold(ref: Ref, value: Value) -> bool:
    """Whether a product, a total or an outlet can be written straight to a place."""
    if value.op == "matmul":
        return all(as_rows(ref, extents(term)[0]) for term in value.terms)
    if value.op == "outlet":
        return ref.is_compact
    return bool(as_matrix(ref)) if value.op == "outer_total" else ref.is_contiguous


def _viewed(ref: Ref, sizes: dict[str, int], spacing: int) -> Ref | None:
    axes = tuple(Axis(*pair) for pair in sizes.items())
    viewed = None if ref.role is Role.LINE else ref.viewed(axes)
    return viewed if viewed and viewed.strides[-1] <= spacing else None
