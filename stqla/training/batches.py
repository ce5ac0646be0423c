"""Windows of tokens, in rows that run on from one window to the next so that state carries over.

Each window is (inputs, targets), both (time, rows), and the targets are one token ahead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

PADDING = -100  # the target that `cross_entropy` skips
SHORTEST_ROW = 2048  # A held-out row starts with no context, so short rows would raise the loss.


@dataclass(frozen=True)
class TrainingWindows:
    """A window depends only on the seed and the step, so a checkpoint needs no text position."""

    tokens: np.ndarray
    batch: int
    window: int
    seed: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.tokens) // (self.batch * self.window))

    def at(self, step: int, rows: slice) -> tuple[Tensor, Tensor]:
        epoch, index = divmod(step, self.steps_per_epoch)
        # Each epoch starts at a random offset and wraps round, so windows break in new places.
        start = _epoch_offset(self.seed, epoch, len(self.tokens)) + index * self.window
        tokens = self.tokens.take(start + self._positions[:, rows], mode="wrap").astype(np.int64)
        return torch.from_numpy(tokens[:-1]), torch.from_numpy(tokens[1:])

    @cached_property
    def _positions(self) -> np.ndarray:
        starts = np.arange(self.batch) * len(self.tokens) // self.batch
        return starts + np.arange(self.window + 1)[:, None]


@lru_cache(maxsize=1)
def _epoch_offset(seed: int, epoch: int, size: int) -> int:
    return int(np.random.default_rng((seed, epoch)).integers(size))


def held_out_windows(
    tokens: np.ndarray, batch: int, window: int, rows: slice
) -> Iterator[tuple[Tensor, Tensor]]:
    """Windows in which every token but the first is a target exactly once."""
    count = len(tokens) - 1
    row_count = min(max(count // SHORTEST_ROW, 1), batch)
    length = -(-count // row_count)
    starts = np.arange(row_count)[rows] * length
    for time in range(0, length if len(starts) else 0, window):
        positions = starts + np.arange(time, min(time + window, length))[:, None]
        inputs = tokens.take(positions, mode="clip").astype(np.int64)
        targets = tokens.take(positions + 1, mode="clip").astype(np.int64)
        targets[positions >= count] = PADDING
        yield torch.from_numpy(inputs), torch.from_numpy(targets)
