"""What the C files are written from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stqla.step.program import Program
from stqla.step.value import Value


class StoredMatrix(NamedTuple):
    entries: np.ndarray  # float32, the bits of bfloat16, or int8
    scales: np.ndarray | None = None  # for each row of int8


@dataclass(frozen=True)
class TrainedModel:
    """The fields that `shipping.snapshot.Snapshot` also has mean what they mean there."""

    title: str
    text: str  # of the cell
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Mapping[str, tuple[int, ...]]
    statics: tuple[str, ...]
    program: Program
    prelude: Program | None
    start: Program | None
    noise: Mapping[str, str]  # "normal" or "uniform", for the input of each name
    weights: Mapping[str, np.ndarray]
    matrices: Mapping[str, StoredMatrix]
    format: str
    state: Mapping[str, np.ndarray]
    names: Mapping[Value, str]  # of the values that are equations, as in `l0.f`
