"""Checks the arrays that a stream is given, and works out the shapes of what it returns."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stqla.nn.ports import layout_of
from stqla.shipping.snapshot import Snapshot
from stqla.targets.binder import Layout, expect_dense
from stqla.targets.cpu.frozen.launcher import Strided
from stqla.targets.cpu.frozen.matrices import WORD


class Block(NamedTuple):
    """What follows from the shapes, strides and dtypes of a call's inputs."""

    steps: int
    lead: tuple[int, ...]  # the dimensions of a sequence that come before its features
    inputs: dict[str, Strided]
    copied: list[int]  # the inputs that kernels cannot read where they lie
    layout: Layout

    def place(self, width: int) -> Strided:
        """That of a fresh sequence."""
        return _place(self.layout, _contiguous((*self.lead, width)))


def as_array(x: Any, name: str) -> np.ndarray:
    """The same memory, as a plain array."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    if not isinstance(x, Tensor):
        kind = type(x).__name__
        raise TypeError(f"expected input {name} to be a NumPy array or a tensor, but got {kind}")
    if expect_dense(x, f"input {name}").dtype is not torch.float32:
        raise ValueError(f"expected input {name} to have dtype float32, but got {x.dtype}")
    if not x.is_cpu:
        raise ValueError(f"expected input {name} to be on cpu, but got {x.device}")
    return x.numpy(force=True)


def checked_block(
    xs: Sequence[np.ndarray], shot: Snapshot, batch: int, step: bool, batch_first: bool, flat: bool
) -> Block:
    axes = ("features",) if flat else next(iter(shot.cell.inputs.values()))
    layout = layout_of(torch.empty(xs[0].shape, device="meta"), step, batch_first, axes)
    lead = xs[0].shape[: xs[0].ndim - len(axes)]
    rows = () if layout.batch is None else (lead[layout.batch],)
    if prod(rows) != batch:
        got = f"a batch of {rows[0]}" if rows else "no batch"
        raise ValueError(
            f"the stream has batch={batch}, but an input of shape {xs[0].shape} has {got}"
        )
    places, copied = {}, []
    for position, (x, (name, own)) in enumerate(zip(xs, shot.inputs.items(), strict=True)):
        is_static = name in shot.cell.statics
        outer = rows if is_static else lead
        shape = *outer, *((prod(own),) if flat else own)
        if x.dtype != np.float32:
            raise ValueError(f"expected input {name} to have dtype float32, but got {x.dtype}")
        if x.shape != shape:
            raise ValueError(f"expected input {name} to have shape {shape}, but got {x.shape}")
        strides = x.strides
        if x.size and not (x.flags.aligned and x[(*[0] * len(outer), ...)].flags.c_contiguous):
            copied.append(position)
            strides = _contiguous(shape)
        places[name] = _place(Layout(None, 0 if rows else None) if is_static else layout, strides)
    steps = 1 if layout.time is None else lead[layout.time]
    return Block(steps, lead, places, copied, layout)


def _place(layout: Layout, strides: Sequence[int]) -> Strided:
    step, row = (0 if dim is None else strides[dim] // WORD for dim in layout)
    return Strided(step, row)


def _contiguous(shape: tuple[int, ...]) -> list[int]:
    return [WORD * prod(shape[dim + 1 :]) for dim in range(len(shape))]
