"""The state of a stream: memory that its kernels update, and its form under the module's keys."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from stqla.schedule.signature import Role, Signature
from stqla.step.value import Value
from stqla.targets.binder import FLOATS, expect, expect_dense
from stqla.targets.cpu.frozen.entry import StreamStatus
from stqla.targets.cpu.frozen.fields import WORD
from stqla.targets.cpu.frozen.launcher import RowsAt, aligned_bytes
from stqla.targets.cpu.frozen.lines import OpenedProgram, capacity
from stqla.targets.snapshot import Snapshot

Entries = dict[str, np.ndarray]  # under the module's keys, each with some rows first


class StreamState:
    """Its methods take `rows` as an array of their numbers.

    An entry whose `init` reads a static input is *waiting* in a row from a reset to the next step.
    It reads as NaN until then.
    """

    def __init__(
        self, shot: Snapshot, opened: OpenedProgram, signature: Signature, batch: int
    ) -> None:
        self._homes, self._lines, self.status = opened.homes, opened.lines, StreamStatus()
        self._shapes = {key: start.shape for key, start in shot.state.items()} | shot.masks
        late = shot.start.outputs if shot.start else {}
        self._waiting = {key: np.ones(batch, bool) for key in late}
        self._starts = shot.state | {key: np.float32(np.nan) for key in late}
        shapes = {p.name: (batch, *p.shape) for p in signature.reads if p.role is Role.STATE}
        for port in (port for port in signature.reads if port.name in self._lines):
            shapes[port.name] = (capacity(self._lines[port.name]), batch, *port.shape)
        self._memory = {name: _floats(shape) for name, shape in shapes.items()}

    def place(self, name: str) -> RowsAt:
        """Where the kernels find the port of this name."""
        memory = self._memory[name]
        step, row = memory.strides[:2] if name in self._lines else (0, memory.strides[0])
        return RowsAt(step // WORD, row // WORD, memory.ctypes.data)

    def read(self, rows: np.ndarray) -> Entries:
        """It lacks the entries that wait in all of the rows, as `initial_state` does."""
        entries = {key: np.zeros((len(rows), *s), np.float32) for key, s in self._shapes.items()}
        for part, memory, index in self._parts(entries, rows):
            part[...] = memory[index].reshape(part.shape)
        for key, waits in self._waiting.items():
            entries[key][waits[rows]] = np.nan
            if waits[rows].all():
                del entries[key]
        return entries

    def write(self, rows: np.ndarray, entries: Entries) -> None:
        """Sets these entries, and no others."""
        entries = {key: np.ascontiguousarray(entry) for key, entry in entries.items()}
        for part, memory, index in self._parts(entries, rows):
            memory[index] = part.reshape(*part.shape[: len(index)], *memory.shape[len(index) :])
        for key in self._waiting.keys() & entries.keys():
            self._waiting[key][rows] = np.isnan(entries[key]).all((*range(1, entries[key].ndim),))
        self.status.is_waiting = any(map(np.any, self._waiting.values()))

    def start(self, entries: Entries) -> None:
        """Fills in the rows that are waiting, from entries that have all the rows."""
        for key, waits in self._waiting.items():
            self.write(np.flatnonzero(waits), {key: entries[key][waits]})
            waits[:] = False  # A start may well be NaN.
        self.status.is_waiting = False

    def checked(self, state: Mapping[str, Any], lead: tuple[int, ...]) -> Entries:
        """Every entry, from a state of the module's whose tensors start with these dimensions.
        Those of a single row may lack them."""
        if not isinstance(state, Mapping):
            raise TypeError(f"expected the state to be a dict, but got {type(state).__name__}")
        shapes, count = self._shapes, prod(lead)
        entries = {k: np.broadcast_to(s, (count, *shapes[k])) for k, s in self._starts.items()}
        for key, entry in state.items():
            if key not in shapes:
                raise ValueError(f"unknown state {key!r}: expected {sorted(shapes)}")
            entry = expect_dense(entry, f"state {key!r}")
            is_unbatched = count == 1 and entry.shape == shapes[key]
            shape = shapes[key] if is_unbatched else lead + shapes[key]
            expect(entry, f"state {key!r}", shape, FLOATS, entry.device)
            if key in entries:
                entries[key] = entry.float().numpy(force=True).reshape(entries[key].shape)
        return entries

    def _parts(self, entries: Entries, rows: np.ndarray) -> Iterator[tuple[Any, Any, tuple]]:
        """For each port, its part of the entries, its memory, and the index of the rows in that."""
        for name, memory in self._memory.items():
            past = self._homes.get(name)
            if (entry := entries.get(past.label.name if past else name)) is None:
                continue
            index: tuple = (rows,)
            if length := self._lines.get(name):
                index = (self.status.clock + np.arange(length)) % len(memory), rows[:, None]
            yield _part_of(entry, past) if past else entry, memory, index


def _part_of(entry: np.ndarray, past: Value) -> np.ndarray:
    """A view of one state, as (rows, steps, its axes), in an entry with its oldest step first."""
    shape, offset, strides = past.part
    offset += (entry.shape[1] - past.label.lag) * prod(shape)
    return as_strided(
        entry.reshape(-1)[offset:],
        (len(entry), past.label.length, *(axis.size for axis in past.axes)),
        [WORD * stride for stride in (prod(entry.shape[1:]), prod(shape), *strides)],
    )


def _floats(shape: tuple[int, ...]) -> np.ndarray:
    return aligned_bytes(prod(shape) * WORD).view(np.float32).reshape(shape)
