"""Puts any cell in the catalog's residual block. The result is itself a cell."""

import re
from collections.abc import Container, Mapping
from functools import cache, lru_cache
from pathlib import PurePath
from typing import TypeVar

from stqla import catalog
from stqla.ir.cell import Cell

T = TypeVar("T")

MIXER = "mixer"  # the instance of the cell, as in `l0.mixer.W`
# The block and the cell stay in files of their own, so neither sees the other's functions.
WRAPPER = """\
use "<block>"
use "{file}"
cell {wrapper}(x: H) -> y: H
  {projection}
  y, normed = {block}(x, {mixed})
  {outputs} = {cell}(normed, H=H)
=== "<block>"
{block_text}
=== "{file}"
{cell_text}"""


@cache
def current_block() -> str:
    """The block's text in this release. A checkpoint keeps its own."""
    return str(catalog.load("residual", "Block"))


def wrap(cell: Cell, block: str) -> Cell:
    """If the cell's first output is not in H, a matrix `W` takes it there."""
    first, *others = cell.outputs.values()
    source = f"({', '.join(f'{MIXER}.{axis}' for axis in first)})" if first else "scalar"
    projects, block_name = first != ("H",), _unused("Block", cell.text)
    text = WRAPPER.format(
        file=re.sub(r"[^\w.-]", "_", PurePath(cell.file).name),
        wrapper=_unused(f"Residual{cell.name}", cell.text),
        projection=f"param W: {source} -> H" if projects else "",
        block=block_name,
        mixed=f"W @ {MIXER}" if projects else MIXER,
        outputs=", ".join([MIXER, *"_" * len(others)]),
        cell=cell.name,
        block_text=block.replace("cell Block(", f"cell {block_name}("),
        cell_text=cell.text,
    )
    return _read(text, str(PurePath(cell.file).with_name("<residual>")))


def renamed(overrides: Mapping[str, T], own: Container[str]) -> dict[str, T]:
    """Sizes or constants, with the cell's `own` under the names that they have in the block."""
    return {f"{MIXER}.{key}" if key in own else key: value for key, value in overrides.items()}


@lru_cache(maxsize=8)  # The search for a width builds the same model many times.
def _read(text: str, file: str) -> Cell:
    return catalog.read(text, file=file)


def _unused(name: str, text: str) -> str:
    """The name, with enough underscores after it to occur nowhere in the text."""
    while name in text:
        name += "_"
    return name
