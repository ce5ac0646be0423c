"""Runs a layer whose delays are too long for each of their steps to be a state.

The sequence is cut into chunks no longer than the shortest long delay. What such a delay reads
within a chunk is then known before the chunk starts, and is one more input to the reference.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from stqla.runtime import reference
from stqla.runtime.reference import shape_of, state_dtype
from stqla.step.lower import Lowered
from stqla.step.program import Value


class _History:
    """One name's last values, as (steps, batch, features), oldest first."""

    def __init__(self, oldest: Value, entry: Tensor | None, init: Tensor | None, x: Tensor) -> None:
        self.steps, self.shape = oldest.data[1], shape_of(oldest)
        batch, width = x.shape[1], prod(self.shape)
        self.init = (x.new_zeros(()) if init is None else init).expand(self.shape).reshape(width)
        entry = self.init.expand(batch, self.steps, width) if entry is None else entry.to(x.dtype)
        self.values = entry.reshape(batch, self.steps, width).transpose(0, 1)

    def state(self, lag: int) -> Tensor:
        return self.values[-lag].reshape(self.values.shape[1], *self.shape)

    def read(self, lag: int, reset: Tensor, live: Tensor) -> Tensor:
        """The delayed values for each step of a chunk."""
        index = self.steps - lag + live.cumsum(0) - live.long()
        return torch.where(reset.cumsum(0) > 0, self.init, _take(self.values, index))

    def write(self, new: Tensor, reset: Tensor, live: Tensor) -> None:
        """Appends a chunk's live steps, which are adjacent, and forgets what preceded a reset."""
        places = torch.arange(self.steps, device=new.device).view(-1, 1, 1) + live.sum(0)
        padding = (live.cumsum(0) == 0).sum(0)
        index = torch.where(places < self.steps, places, places + padding)
        ended = (live & (reset.cumsum(0) < reset.sum(0))).sum(0)  # steps before the last reset
        forgotten = reset.any(0) & (places < self.steps + ended)
        self.values = torch.where(forgotten, self.init, _take(torch.cat([self.values, new]), index))

    def entry(self) -> Tensor:
        steps = (self.steps,) if self.steps > 1 else ()
        entry = self.values.transpose(0, 1).reshape(self.values.shape[1], *steps, *self.shape)
        return entry.clone(memory_format=torch.contiguous_format)


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(0, index.expand(-1, -1, values.shape[2]))


def run(
    lowered: Lowered,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    entries: Sequence[Tensor | None],
    inits: Sequence[Tensor | None],
    flags: tuple[Tensor | None, Tensor | None],
    reverse: bool,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The outputs and the state's final entries. `flags` are the resets and the live steps."""
    x, count = inputs[0], len(lowered.outputs)
    everywhere = x.new_ones(*x.shape[:2], 1, dtype=torch.bool)
    live = everywhere if flags[1] is None else flags[1]
    reset = ~everywhere if flags[0] is None else flags[0] & live
    sequences = [each.to(state_dtype(x.dtype)) for each in inputs]
    histories = {
        name: _History(oldest, entry, init, sequences[0])
        for (name, oldest), entry, init in zip(lowered.oldest.items(), entries, inits, strict=True)
    }

    length = min(tap.data[1] for tap in lowered.taps)
    pieces = [(s.flip(0) if reverse else s).split(length) for s in (reset, live, *sequences)]
    chunks = []
    for reset, live, *given in zip(*pieces, strict=True):
        taps = [histories[tap.data[0]].read(tap.data[1], reset, live) for tap in lowered.taps]
        states = [histories[past.data[0]].state(past.data[1]) for past in lowered.program.states]
        results, _ = reference.run(lowered.program, taps + given, weights, states, False)
        chunks.append(results[:count])
        for history, new in zip(histories.values(), results[count:], strict=True):
            history.write(new, reset, live)
    outputs = [torch.cat(parts).to(x.dtype) for parts in zip(*chunks, strict=True)]
    return [y.flip(0) if reverse else y for y in outputs], [h.entry() for h in histories.values()]
