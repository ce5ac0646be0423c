"""Checks the arrays that a stream is given, and works out the shapes of what it returns."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stqla.nn.ports import layout_of
from stqla.runtime.stages import one_step
from stqla.targets.binder import Layout, expect, expect_dense
from stqla.targets.cpu.frozen.fields import WORD
from stqla.targets.cpu.frozen.launcher import RowsAt
from stqla.targets.snapshot import Snapshot

NUMPY = np.ndarray, np.generic
ARRAYS = *NUMPY, Tensor


class BlockLayout(NamedTuple):
    """How the sequences of a call are laid out."""

    layout: Layout
    lead: tuple[int, ...]  # the dimensions that come before their features

    @property
    def steps(self) -> int:
        return 1 if self.layout.time is None else self.lead[self.layout.time]

    def place(self, strides: Sequence[int], static: bool = False) -> RowsAt:
        """Where the rows lie in an array that has these strides in bytes."""
        layout = one_step(self.layout) if static else self.layout
        step, row = (0 if dim is None else strides[dim] // WORD for dim in layout)
        return RowsAt(step, row)

    def output_place(self, width: int) -> RowsAt:
        shape = *self.lead, width
        return self.place([WORD * prod(shape[dim + 1 :]) for dim in range(len(shape))])


def as_array(x: Any, name: str) -> np.ndarray:
    """The same memory, as a plain array."""
    if isinstance(x, NUMPY):
        return np.asarray(x)
    if not isinstance(x, Tensor):
        kind = type(x).__name__
        raise TypeError(f"expected input {name} to be a NumPy array or a tensor, but got {kind}")
    if x.dtype is not torch.float32 or not x.is_cpu or x.is_nested or x.layout is not torch.strided:
        what = f"input {name}"  # One of these raises the module's own error.
        expect(expect_dense(x, what), what, tuple(x.shape), [torch.float32], torch.device("cpu"))
    return x.numpy(force=x.requires_grad or x.is_neg())


def checked_block(
    xs: Sequence[np.ndarray], shot: Snapshot, batch: int, step: bool, batch_first: bool, flat: bool
) -> BlockLayout:
    """The layout of a call's inputs. It raises an error if they do not fit the stream."""
    axes = ("features",) if flat else next(iter(shot.cell.inputs.values()))
    layout = layout_of(torch.empty(xs[0].shape, device="meta"), step, batch_first, axes)
    lead = xs[0].shape[: xs[0].ndim - len(axes)]
    rows = () if layout.batch is None else (lead[layout.batch],)
    if prod(rows) != batch:
        got = f"a batch of {rows[0]}" if rows else "no batch"
        raise ValueError(
            f"the stream has batch={batch}, but an input of shape {xs[0].shape} has {got}"
        )
    for x, (name, own) in zip(xs, shot.inputs.items(), strict=True):
        shape = (rows if name in shot.cell.statics else lead) + ((prod(own),) if flat else own)
        if x.dtype != np.float32:
            raise ValueError(f"expected input {name} to have dtype float32, but got {x.dtype}")
        if x.shape != shape:
            raise ValueError(f"expected input {name} to have shape {shape}, but got {x.shape}")
    return BlockLayout(layout, lead)


def is_readable_array(x: np.ndarray, features: int) -> bool:
    """Kernels take any strides, except that the last dimensions (`features`) have no gaps."""
    first = (slice(1),) * (x.ndim - features)
    return x.flags.aligned and x[first].flags.c_contiguous
