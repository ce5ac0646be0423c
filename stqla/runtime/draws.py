"""Draws the masks and the noise that a layer's program reads, from PyTorch's generator.

The state holds a locked mask as signs: 1 where it keeps, -1 where it drops, and 0 if not yet drawn.
"""

import torch
from torch import Tensor

from stqla.runtime.extras import Walk
from stqla.runtime.functions import latest
from stqla.runtime.reference import state_dtype
from stqla.runtime.stages import repeated
from stqla.schedule.signature import Role
from stqla.step.lower import Randomness
from stqla.targets.binder import FLOATS, expect, is_readable


def fresh(draw: Randomness, width: int, x: Tensor) -> Tensor:
    """Noise or a mask for each step and row, laid out like `x`."""
    generate = torch.randn if draw.kind == "normal" else torch.rand
    drawn = generate((*x.shape[:-1], width), dtype=state_dtype(x.dtype), device=x.device)
    return _mask((drawn >= draw.rate).to(drawn.dtype), draw) if draw.kind == "dropout" else drawn


def signs(entry: Tensor | None, key: str, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """A locked mask's entry in the caller's state, checked and copied."""
    if entry is None:
        return x.new_zeros(shape, dtype=state_dtype(x.dtype))
    entry = expect(entry, f"state '{key}'", shape, FLOATS, x.device)
    return entry.detach().sign().to(state_dtype(x.dtype))


def locked(draw: Randomness, entry: Tensor, x: Tensor, walk: Walk) -> tuple[Tensor, Tensor]:
    """A locked mask for each step and row, laid out like `x`, and its entry in the final state."""
    layout, real = walk.layout, state_dtype(x.dtype)
    time, batch = layout.extents(x)
    given = layout.enter(entry, Role.STATE).unsqueeze(-1).flatten(1)

    def new(count: int) -> Tensor:
        drawn = torch.rand((count, given.shape[1]), dtype=real, device=x.device)
        return (drawn >= draw.rate).to(real) * 2 - 1

    final = first = torch.where(given == 0, new(batch), given)
    if (resets := walk.resets) is None or time == 0:
        [masks] = repeated([layout.leave(_mask(first.relu(), draw), Role.STATE)], x, layout)
    else:
        # Each sequence gets a row of a table. If the resets cannot be read, as in a trace, the
        # table has room for one at every step.
        count = int(resets.sum()) if is_readable(resets) else time * batch
        table = torch.cat([first, new(count)])
        numbers = resets.flatten().long().cumsum(0).view(time, batch) + (batch - 1)
        numbers = latest(resets, numbers, torch.arange(batch, device=x.device))
        masks = layout.leave(_mask(table.relu(), draw)[walk.in_order(numbers)])
        final = table[numbers[-1]]
    if walk.lengths is not None:
        final = torch.where(walk.lengths.unsqueeze(1) > 0, final, given)
    return masks, (given if time == 0 else final).reshape(entry.shape)


def _mask(kept: Tensor, draw: Randomness) -> Tensor:
    return kept * (1 / (1 - draw.rate) if draw.rate < 1 else 0)
