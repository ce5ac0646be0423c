"""Dataflow matrix machines: networks whose neurons carry trees, and whose program is a matrix."""

from stqla.dmm.equations import to_cell
from stqla.dmm.links import GrowthError, Limits, wire
from stqla.dmm.machine import Machine, blend, load
from stqla.dmm.neurons import NEURONS, Constant, Linear
from stqla.dmm.state import Run, State
from stqla.dmm.unrolling import from_cell
from stqla.dmm.values import V

__all__ = [
    "NEURONS",
    "Constant",
    "GrowthError",
    "Limits",
    "Linear",
    "Machine",
    "Run",
    "State",
    "V",
    "blend",
    "from_cell",
    "load",
    "to_cell",
    "wire",
]
