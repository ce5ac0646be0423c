"""The tensors that a layer's program needs beyond its caller's: starts and ages."""

from typing import NamedTuple

import torch
from torch import Tensor

from stqla.runtime.functions import latest
from stqla.runtime.reference import evaluate, number, shape_of, state_dtype
from stqla.runtime.routine import Mode, Routine
from stqla.schedule.signature import Role
from stqla.step.value import count
from stqla.targets.binder import FLOATS, Arguments, Layout, expect

NEVER = -(2**24)  # the step of the last reset, for a row that has had none


class Walk(NamedTuple):
    """How a call goes through its steps. The tensors are in the standard layout."""

    layout: Layout
    reverse: bool
    lengths: Tensor | None
    resets: Tensor | None  # in the order in which steps are taken, and cleared in the padding

    def in_order(self, sequence: Tensor) -> Tensor:
        return sequence.flip(0) if self.reverse else sequence


def are_needed(routine: Routine, tensors: Arguments, mode: Mode) -> bool:
    """Whether the program reads more than these tensors, which end with the state's entries."""
    if routine.draws[mode.training] or routine.locked or (mode.reset and routine.lines):
        return True
    return any(tensors[slot] is None for slot in routine.started_slots)


def walk_of(flags: Arguments, mode: Mode) -> Walk:
    """`flags` has the resets and then the lengths, if the mode has them."""
    layout, resets = mode.layout, None
    lengths = layout.enter(flags[mode.reset], Role.LENGTHS) if mode.lengths else None
    if mode.reset:
        resets = layout.enter(flags[0])
        if lengths is not None:
            steps = torch.arange(resets.shape[0], device=resets.device).unsqueeze(1)
            resets = resets & (steps < lengths)
        resets = resets.flip(0) if mode.reverse else resets
    return Walk(layout, mode.reverse, lengths, resets)


def starts(
    routine: Routine,
    given: dict[str, Tensor],
    rows: tuple[int, ...],
    like: Tensor,
    layer: str,
) -> dict[str, Tensor]:
    """The values before the first step that are not zero, and come from the `given` parameters and
    inputs. Each broadcasts to its entry in a state of these rows."""
    real, known = state_dtype(like.dtype), {}
    stated, leaves = routine.starts(real, with_statics=given.keys() >= {*routine.cell.statics})
    for leaf in leaves:
        name, shape = leaf.label.name, shape_of(leaf)
        if leaf.varies:
            flat = (*rows, count(leaf.axes))
            tensor = expect(given[name], f"input {name}", flat, FLOATS, like.device)
            known[leaf] = tensor.to(real).reshape((*rows, *shape))
        else:
            tensor = expect(given[name], f"{layer}.{name}", shape, FLOATS, like.device)
            known[leaf] = tensor.to(real)
    found = {}
    for name, value in stated.items():
        shape = routine.entries[name]
        if value.op == "number":  # A kernel could not read a single one without a copy.
            found[name] = number(value.number, real, like.device, shape)
            continue
        [start] = evaluate([value], known, like.device)
        has_steps = value.varies and len(value.axes) < len(shape)
        found[name] = start.unsqueeze(len(rows)) if has_steps else start
    return found


def ages(walk: Walk) -> tuple[Tensor, Tensor]:
    """The steps since the last reset: at each step, and at the end.

    A delay line is never cleared. A read from further back than the row's age gives the start.
    """
    assert walk.resets is not None
    time, lengths = walk.resets.shape[0], walk.lengths
    steps = torch.arange(time, device=walk.resets.device).unsqueeze(1)
    last = latest(walk.resets, steps, NEVER)
    end = time if walk.reverse or lengths is None else lengths.clamp(0, time)
    final = end - last[-1] if time else last.new_full(last.shape[1:], -NEVER)
    return walk.in_order(steps - last), final


def forget(entry: Tensor, start: Tensor | None, age: Tensor) -> Tensor:
    """A final (batch, steps, *axes), with its start at the steps before each row's last reset."""
    older = torch.arange(entry.shape[1], 0, -1, device=entry.device) > age.unsqueeze(1)
    older = older.view(*older.shape, *[1] * (entry.dim() - 2))
    return torch.where(older, 0 if start is None else start, entry)
