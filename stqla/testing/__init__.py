"""Hypothesis strategies for random cells, to test claims that should hold for every cell.

The cells are numerically tame: at their initial weights, on inputs of order 1, every loop
contracts and every function is used away from its poles. Each takes any `input_size` and
`hidden_size`, and its other sizes have small defaults. The first output is always in H.
"""

from typing import Any

from hypothesis import strategies as st

from stqla.catalog import parse
from stqla.ir.cell import Cell
from stqla.testing import algebra, loops, reuse, shapes, tangle
from stqla.testing.pair import PACKED, WRITTEN, Pair
from stqla.testing.writer import Allowed, RandomCell, Section

__all__ = ["Pair", "cells", "pairs", "sources"]

# Hypothesis shrinks towards the first.
_STAGES = [*loops.STAGES, *shapes.STAGES, *algebra.STAGES, *reuse.STAGES, *tangle.STAGES]


def cells(**options: Any) -> st.SearchStrategy[Cell]:
    """The cells of `sources`, parsed. It takes the same options."""
    return sources(**options).map(parse)


@st.composite
def sources(
    draw: st.DrawFn,
    *,
    dense: bool = True,
    several_axes: bool = True,
    several_ports: bool = True,
    statics: bool = False,
    complex: bool = True,
    stopgrad: bool = True,
    dropout: bool = False,
    noise: bool = False,
    max_stages: int = 3,
) -> str:
    """The text of a valid cell, in which everything reaches an output.

    dense: loops may pass through a matrix or mix coordinates, so the cell may not be separated.
    several_axes: there may be values with several axes, such as matrix states, heads and windows.
    several_ports: there may be further inputs and outputs, some of them scalars.
    statics: one of those inputs may be static, so that it has no time axis.
    complex: parameters and states may be complex.
    stopgrad: `stopgrad` and `surrogate` may appear, so gradients differ from finite differences.
    dropout: `dropout` and `locked_dropout` may appear, which make a module random until `eval()`.
    noise: `normal`, `uniform` and `bernoulli` may appear, which make a module random in any mode.
    max_stages: the most stages, each a loop or a layer that reads the one before.
    """
    allowed = Allowed(
        dense, several_axes, several_ports, statics, complex, stopgrad, dropout, noise
    )
    return _write(draw, allowed, max_stages, _STAGES).text(PACKED)


@st.composite
def pairs(draw: st.DrawFn, *, max_stages: int = 2, **options: bool) -> Pair:
    """One cell in two spellings. It takes the options of `sources`, but for the random ones."""
    allowed = Allowed(**options)
    if allowed.dropout or allowed.noise:
        raise ValueError("two spellings need not draw alike, so pairs have no dropout or noise")
    writer = _write(draw, allowed, max_stages, [stage for stage in _STAGES if stage.twofold])
    return Pair(parse(writer.text(PACKED)), parse(writer.text(WRITTEN)), writer.excerpts)


def _write(draw: st.DrawFn, allowed: Allowed, most: int, lasts: list[Section]) -> RandomCell:
    """The last stage is one of `lasts`."""
    writer = RandomCell(draw, allowed, _STAGES)
    if allowed.several_ports:
        writer.more_inputs()
    for stages in [_STAGES] * draw(st.integers(0, most - 1)) + [lasts]:
        writer.add_stage(stages)
    if allowed.several_ports:
        writer.more_outputs()
    return writer
