"""A frozen module, which runs block after block and keeps its state inside."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stqla.nn.module import Recurrent
from stqla.nn.ports import listed
from stqla.shipping.arrays import (
    ARRAYS,
    NUMPY,
    BlockLayout,
    as_array,
    checked_block,
    is_readable_array,
)
from stqla.shipping.frozen import FrozenModule, StreamMemory
from stqla.targets.cpu.frozen.entry import Entry
from stqla.targets.rounding import Format

RECENT_BLOCKS = 1024  # layouts of input for which a stream remembers its checks

Rows = int | slice | Sequence[int] | np.ndarray | Tensor | None


def freeze(module: Recurrent, batch: int = 1, weights: Format = "float32") -> "Stream":
    """A stream of `batch` rows that computes what the module does now in `eval()`, in float32.

    Its matrices are packed once, as "float32", "bfloat16" or "int8".
    """
    if isinstance(batch, bool) or not isinstance(batch, Integral) or batch < 1:
        raise ValueError(f"expected batch to be a whole number from 1, but got {batch!r}")
    return Stream(FrozenModule(module, int(batch), weights))


class _BoundBlock(NamedTuple):
    block: BlockLayout
    entry: Entry
    copied: list[int]  # the inputs that kernels cannot read where they lie


class Stream:
    """What `stqla.freeze` returns. It runs on the thread that calls it, without the GIL.

    `copy.copy` gives a stream that shares the weights and goes on from the same state. Give each
    thread its own: threads that call the same one take turns.
    """

    def __init__(self, frozen: FrozenModule) -> None:
        self._frozen, self._memory = frozen, StreamMemory(frozen)
        self._state, self._lock = self._memory.state, self._memory.lock
        self._bound: dict[tuple, _BoundBlock] = {}  # by all that describes the inputs
        # An entry checks its input itself, so it does no harm to try a likely one first: the last
        # that ran, and then the last that ran for the same shape.
        self._last: list[Entry] = [_unbound, _unbound]  # for a block, and for a step
        self._by_shape: dict[tuple, Entry] = {}
        self.reset()

    def __call__(self, x: Any) -> Any:
        """Runs a block of steps, laid out as the module's input, and returns the outputs alone."""
        y = self._last[0](x)
        return self._run(x, False) if y is None else y

    def step(self, x: Any) -> Any:
        """Runs one step. `x` is (batch, features), or with a batch of 1, (features,)."""
        y = self._last[1](x)
        return self._run(x, True) if y is None else y

    @property
    def batch(self) -> int:
        return self._frozen.batch

    @property
    def state(self) -> Any:
        """A copy of the state, as the module takes and gives it. Assign to it to set the state."""
        return self.get_state()

    @state.setter
    def state(self, state: Any) -> None:
        self.set_state(state)

    def get_state(self, rows: Rows = None) -> Any:
        """A copy of the state of some rows. For a single number, it has no batch dimension."""
        chosen, form = self._chosen(rows), self._frozen.state_form
        with self._lock:
            entries = self._state.read(chosen.reshape(-1))
        state = {
            key: torch.from_numpy(entry.reshape(chosen.shape + entry.shape[1:]))
            for key, entry in entries.items()
        }
        return form.join(state) if form else state

    def set_state(self, state: Any, rows: Rows = None) -> None:
        """Sets the state of some rows. An entry that is left out goes back to its start."""
        chosen, form = self._chosen(rows), self._frozen.state_form
        state = form.split(_as_tensors(state)) if form else _as_tensors(state)
        entries = self._state.checked({} if state is None else state, chosen.shape)
        with self._lock:
            self._state.write(chosen.reshape(-1), entries)

    def reset(self, rows: Rows = None) -> None:
        """Takes some rows, or all, back to the state before the first step."""
        self.set_state(None, rows)

    def __copy__(self) -> "Stream":
        twin, rows = Stream(self._frozen), self._chosen(None)
        with self._lock:
            twin._state.write(rows, self._state.read(rows))
        return twin

    def __deepcopy__(self, memo: dict) -> "Stream":
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a stream holds code for this processor, and cannot be pickled; "
            "save the module and the stream's state, and freeze it again"
        )

    def __repr__(self) -> str:
        shot = self._frozen.shot
        return f"Stream({shot.cell.name}, batch={self.batch}, weights={shot.format!r})"

    def _chosen(self, rows: Rows) -> np.ndarray:
        """The numbers of the rows that an index selects."""
        index: Any = slice(None) if rows is None else rows
        if not isinstance(index, slice):
            index = np.asarray(index)
            index = index if index.size else index.astype(int)
            if index.ndim > 1 or index.dtype.kind not in ("iub" if index.ndim else "iu"):
                raise TypeError(f"expected rows to be numbers, a slice or a mask, but got {rows!r}")
        return np.asarray(np.arange(self.batch)[index])

    def _run(self, x: Any, step: bool) -> Any:
        """Runs inputs that may be tensors, or given by name."""
        names = self._frozen.shot.inputs
        if type(x) is dict and x.keys() == names.keys():
            x = [*map(x.__getitem__, names)]
        given = [x] if isinstance(x, ARRAYS) else x
        if not isinstance(given, (tuple, list)) or len(given) != len(names):
            given = listed(x, self._frozen.shot.cell)
        xs = [*map(as_array, given, names)]
        self._last[step] = entry = self._by_shape.get((step, xs[0].shape), _unbound)
        if (y := entry(_together(xs))) is None:
            y = self._checked(xs, step)
        if isinstance(given[0], NUMPY):
            return y
        return tuple(map(torch.from_numpy, y)) if type(y) is tuple else torch.from_numpy(y)

    def _checked(self, xs: list[np.ndarray], step: bool) -> Any:
        """Runs arrays that are unlike the last ones, or that need a copy, noise or a start."""
        frozen, state = self._frozen, self._state
        key = step, *[(x.shape, x.strides, x.dtype, x.flags.aligned) for x in xs]
        with self._lock:
            block, entry, copied = self._bound.get(key) or self._bind(key, xs, step)
            if block.steps and state.status.is_waiting:
                state.start(frozen.starts(xs))
            if not frozen.draws:  # An entry cannot draw its own noise.
                self._last[step] = self._by_shape[step, xs[0].shape] = entry
            y = entry(_together(_readable(xs, copied) + frozen.noise(block)))
        if y is None:
            raise MemoryError(f"cannot allocate the outputs of {block.steps} steps")
        return y

    def _bind(self, key: tuple, xs: list[np.ndarray], step: bool) -> _BoundBlock:
        frozen, shot = self._frozen, self._frozen.shot
        block = checked_block(xs, shot, frozen.batch, step, frozen.batch_first, frozen.flatten)
        ranks = [1 if frozen.flatten else len(own) for own in shot.inputs.values()]
        copied = [i for i, x in enumerate(xs) if not is_readable_array(x, ranks[i])]
        if len(self._bound) >= RECENT_BLOCKS:
            self._bound.clear()
            self._by_shape.clear()
        entry = self._memory.bind(block, _readable(xs, copied))
        return self._bound.setdefault(key, _BoundBlock(block, entry, copied))


def _unbound(x: Any) -> None:
    """The entry that takes no input."""


def _as_tensors(state: Any) -> Any:
    """A state in any form, with tensors in place of its arrays."""
    if isinstance(state, Mapping):
        return {key: _as_tensors(entry) for key, entry in state.items()}
    if isinstance(state, tuple | list):
        return tuple(map(_as_tensors, state))
    return torch.from_numpy(np.array(state)) if isinstance(state, NUMPY) else state


def _readable(xs: list[np.ndarray], copied: list[int]) -> list[np.ndarray]:
    return [x.copy() if i in copied else x for i, x in enumerate(xs)] if copied else xs


def _together(xs: list[np.ndarray]) -> Any:
    return tuple(xs) if len(xs) > 1 else xs[0]
