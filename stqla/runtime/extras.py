"""The tensors that a layer's program needs beyond its caller's: starts, dropout masks and ages."""

import torch
from torch import Tensor

from stqla.graphs import reachable
from stqla.runtime.precision import uniform_precision
from stqla.runtime.reference import evaluate, shape_of, state_dtype
from stqla.runtime.routine import Mode, Routine
from stqla.step.lower import Precision
from stqla.step.value import count
from stqla.targets.binder import FLOATS, Arguments, expect

NEVER = -(2**24)  # the step of the last reset, for a row that has had none


def starts(
    routine: Routine, parameters: Arguments, like: Tensor, layer: str
) -> list[Tensor | None]:
    """Each state's value before the first step, or None if that is zero."""
    real = state_dtype(like.dtype)
    lowering = routine.variant(Mode(), uniform_precision(routine.cell, real)).lowering
    stated = {name: lowering.starts[name] for name in routine.started}
    read = reachable(stated.values(), lambda value: value.args)
    known = {}
    for value, tensor in zip(lowering.program.parameters, parameters, strict=True):
        if value in read:
            what = f"{layer}.{value.label.name}"
            known[value] = expect(tensor, what, shape_of(value), FLOATS, like.device).to(real)
    found = dict(zip(stated, evaluate([*stated.values()], known, like.device), strict=True))
    return [found.get(name) for name in routine.entries]


def masks(routine: Routine, x: Tensor) -> list[Tensor]:
    """A fresh one for each `dropout`, laid out like `x`."""
    rates = routine.variant(Mode(training=True), Precision("f64", "f64", "f64")).lowering.rates
    real, drawn = state_dtype(x.dtype), []
    for mask, p in zip(rates, evaluate([*rates.values()], {}, torch.device("cpu")), strict=True):
        spared = torch.rand((*x.shape[:-1], count(mask.axes)), dtype=real, device=x.device) >= p
        drawn.append(spared.to(real) * torch.where(p < 1, 1 / (1 - p), 0))
    return drawn


def ages(reset: Tensor, lengths: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
    """The steps since the last of the (time, batch) resets: at each step, and at the end.

    A delay line is never cleared. A read from further back than the row's age gives the start.
    """
    time = reset.shape[0]
    steps = torch.arange(time, device=reset.device).unsqueeze(1)
    if lengths is not None:
        reset = reset & (steps < lengths)
    last = torch.where(reset.flip(0) if reverse else reset, steps, NEVER)
    last = last.cummax(0).values if time > 1 else last
    end = time if reverse or lengths is None else lengths.clamp(0, time)
    final = end - last[-1] if time else last.new_full(last.shape[1:], -NEVER)
    return (steps - last).flip(0) if reverse else steps - last, final


def forget(entry: Tensor, start: Tensor | None, age: Tensor) -> Tensor:
    """A final (batch, steps, *axes), with its start at the steps before each row's last reset."""
    older = torch.arange(entry.shape[1], 0, -1, device=entry.device) > age.unsqueeze(1)
    older = older.view(*older.shape, *[1] * (entry.dim() - 2))
    return torch.where(older, 0 if start is None else start, entry)
