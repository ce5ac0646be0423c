"""Loads a stream's code with its weights, and describes the calls that `entry` then makes."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stqla.codegen.frame import BATCH, Field
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import Role, Signature
from stqla.targets.cpu.frozen.entry import entry
from stqla.targets.cpu.frozen.products import MATRICES_AT, stream_fields
from stqla.targets.cpu.frozen.target import StreamCode
from stqla.targets.cpu.launcher import HUGE_PAGE, CpuCode
from stqla.targets.cpu.share import HEADER, ONCE, PACKED, PREPARED, WORK_AT
from stqla.targets.cpu.threads import choose_schedule

# Matrices of this many bytes fill much of a cache. Only on a huge page do they fill it evenly.
HUGE_MATRICES = 1 << 18


class Strided(NamedTuple):
    """Where the rows of a sequence or a state lie. The strides are in elements."""

    step: int
    row: int
    address: int | None = None  # None if each call passes an array


class Workspace:
    """The working memory of one stream. It holds nothing between calls."""

    def __init__(self) -> None:
        self._blocks = [aligned_bytes(0)]  # Earlier jobs go on using the earlier ones.

    def address(self, size: int) -> int:
        if size > len(self._blocks[-1]):
            self._blocks.append(aligned_bytes(max(size, 2 * len(self._blocks[-1]))))
        return self._blocks[-1].ctypes.data


class FrozenCode:
    """Code and weights. No call changes them, so any number of streams and threads share them."""

    def __init__(self, signature: Signature, code: StreamCode, weights: Mapping[str, np.ndarray]):
        self.signature, self._code = signature, CpuCode(signature, code.objects, entry=code.entry)
        self._slots = {field: i for i, field in enumerate(stream_fields(signature))}
        ports = [*enumerate(signature.ports)]
        self._weights = {slot: weights[p.name] for slot, p in ports if p.role is Role.WEIGHT}
        self._matrices = _packed(code, self._weights)
        self._fields = {Field("at", slot): w.ctypes.data for slot, w in self._weights.items()}
        self._fields[MATRICES_AT] = self._matrices.ctypes.data

        # A call with no rows only works out what the steps need of the weights.
        header, size = self._header(1, 1)
        self._prepared = aligned_bytes(size)
        start = self._prepared.ctypes.data
        entry()(self._job(header | {WORK_AT: start, BATCH: 0}, []))
        self._starts = {part: start + header[part] for part in (ONCE, PACKED)}
        for matrix in code.matrices:
            del self._weights[matrix.slot]

    def job(self, steps: int, batch: int, places: Sequence[Strided], work: Workspace) -> array:
        """`places` are those of each port but the weights. The job's last entry is the clock."""
        fields, size = self._header(steps, batch)
        start = work.address(size)
        fields |= {part: address - start for part, address in self._starts.items()}
        fields |= {WORK_AT: start, PREPARED: 1}
        slots = [slot for slot, p in enumerate(self.signature.ports) if p.role is not Role.WEIGHT]
        passed = []
        for slot, (step, row, address) in zip(slots, places, strict=True):
            described = {"at": address or 0, "step": step, "row": row, "given": 1}
            fields |= {Field(name, slot): value for name, value in described.items()}
            passed += [self._slots[Field("at", slot)]] * (address is None)
        return self._job(fields, passed)

    def _header(self, steps: int, batch: int) -> tuple[dict[Field, int], int]:
        schedule = choose_schedule(self._code.needs.work, max(steps, 1), batch, threads=1)
        values, size = self._code.header(schedule, steps, batch, reverse=False)
        return dict(zip(HEADER, values, strict=True)), size

    def _job(self, fields: dict[Field, int], passed: list[int]) -> array:
        fields = self._fields | fields
        return array("q", [self._code.address, *passed, *(fields.get(f, 0) for f in self._slots)])


def aligned_bytes(size: int, alignment: int = CACHE_LINE) -> np.ndarray:
    """NumPy asks for huge pages where it allocates two of them or more."""
    block = np.empty(size + (2 if alignment == HUGE_PAGE else 1) * alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def _packed(code: StreamCode, weights: Mapping[int, np.ndarray]) -> np.ndarray:
    size = code.matrix_bytes
    memory = aligned_bytes(size, HUGE_PAGE if size >= HUGE_MATRICES else CACHE_LINE)
    for slot, offset, layout in code.matrices:
        for i, block in enumerate(weights[slot].reshape(-1, layout.height, layout.depth)):
            panels = np.ascontiguousarray(layout.pack(block)).reshape(-1).view(np.uint8)
            memory[offset + i * layout.nbytes :][: layout.nbytes] = panels
    return memory
