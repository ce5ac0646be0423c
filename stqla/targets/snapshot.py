"""A trained module as plain data, from which streams and C are made."""

from dataclasses import dataclass

import numpy as np

from stqla.ir.binding import Binding
from stqla.ir.cell import Cell
from stqla.step.lower import Randomness
from stqla.step.program import Program
from stqla.targets.rounding import Format


@dataclass(frozen=True)
class Snapshot:
    """All layers make one `program`, with dropout off. It shares nothing with the module.

    That program reads the inputs that are not static, then the `noise`, then the outputs of the
    `prelude`, which runs once a call on the static inputs. `start` gives the states whose `init`
    reads those: one step of each, which fills its whole entry in the first call after a reset.
    """

    cell: Cell
    layers: dict[str, Binding]  # by their names, as in `l0`
    inputs: dict[str, tuple[int, ...]]  # the shape of one step of each, in the header's order
    outputs: dict[str, tuple[int, ...]]
    program: Program
    prelude: Program | None
    start: Program | None
    noise: dict[str, Randomness]  # for the input of each name, in the order of the module's draws
    weights: dict[str, np.ndarray]  # in float32, with the matrices rounded to the format
    format: Format
    state: dict[str, np.ndarray]  # one row before the first step, with zeros for those of `start`
    masks: dict[str, tuple[int, ...]]  # the state's other keys, which only `locked_dropout` uses
