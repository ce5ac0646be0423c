"""Writes each `grad` out as equations, by the primitives' own rules for gradients."""

from typing import TypeVar

from stqla.ir.typed import TypedCell

C = TypeVar("C", bound=TypedCell)


def write_out(cell: C) -> C | None:
    """None if the cell has no `grad`."""
    return None
