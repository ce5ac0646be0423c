"""Loads a stream's code with its weights, and fills in the fields of its calls."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stqla.codegen.frame import BATCH, Field
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import Role, Signature
from stqla.targets.cpu.frozen.entry import address_of
from stqla.targets.cpu.frozen.fields import MATRICES_AT, stream_slots
from stqla.targets.cpu.frozen.target import StreamCode
from stqla.targets.cpu.launcher import CpuCode
from stqla.targets.cpu.share import HEADER, ONCE, PACKED, WORK_AT
from stqla.targets.cpu.threads import choose_schedule


class RowsAt(NamedTuple):
    """Where the rows of a sequence or a state lie. The strides are in elements."""

    step: int
    row: int
    address: int = 0  # unless each call brings its own


class StreamScratch:
    """The working memory of one stream. It holds nothing between calls."""

    def __init__(self) -> None:
        self._blocks = [aligned_bytes(0)]  # Calls that were bound earlier go on using theirs.

    def address(self, size: int) -> int:
        if size > len(self._blocks[-1]):
            self._blocks.append(aligned_bytes(max(size, 2 * len(self._blocks[-1]))))
        return self._blocks[-1].ctypes.data


class FrozenCode:
    """Code and weights. No call changes them, so any number of streams and threads share them."""

    def __init__(self, signature: Signature, code: StreamCode, weights: Mapping[str, np.ndarray]):
        self.signature, self._code = signature, CpuCode(signature, code.objects, entry=code.entry)
        self.address = self._code.address
        self._slots = stream_slots(signature)
        ports = enumerate(signature.ports)
        self._weights = {slot: weights[p.name] for slot, p in ports if p.role is Role.WEIGHT}
        self._matrices = _packed(code, self._weights)
        self._fixed = {Field("at", slot): w.ctypes.data for slot, w in self._weights.items()}
        self._fixed[MATRICES_AT] = self._matrices.ctypes.data

        # A call with no rows only works out what the steps need of the weights.
        header, size = self._header(1, 1, prepared=False)
        self._prepared = aligned_bytes(size)
        start = self._prepared.ctypes.data
        self._code.run(self._listed(header | {WORK_AT: start, BATCH: 0}).tobytes())
        self._prepared_at = {part: start + header[part] for part in (ONCE, PACKED)}
        for slot in code.replaced:
            del self._weights[slot]

    def fields(
        self, steps: int, batch: int, places: Mapping[int, RowsAt], work: StreamScratch
    ) -> array:
        """Those of one call. `places` has the slot of every port but the weights."""
        fields, size = self._header(steps, batch, prepared=True)
        fields[WORK_AT] = start = work.address(size)
        # These fields are offsets from the working memory, though here they lead out of it.
        fields |= {part: address - start for part, address in self._prepared_at.items()}
        for slot, (step, row, address) in places.items():
            described = {"at": address, "step": step, "row": row, "given": 1}
            fields |= {Field(name, slot): value for name, value in described.items()}
        return self._listed(fields)

    def address_in(self, fields: array, field: Field) -> int:
        return address_of(fields) + self._slots[field] * fields.itemsize

    def _header(self, steps: int, batch: int, prepared: bool) -> tuple[dict[Field, int], int]:
        """The fields that describe no port, and the bytes of working memory."""
        schedule = choose_schedule(self._code.needs.work, max(steps, 1), batch, threads=1)
        values, size = self._code.header(schedule, steps, batch, prepared=prepared)
        return dict(zip(HEADER, values, strict=True)), size

    def _listed(self, fields: dict[Field, int]) -> array:
        fields = self._fixed | fields
        return array("q", [fields.get(field, 0) for field in self._slots])


def aligned_bytes(size: int) -> np.ndarray:
    """Memory that starts a cache line."""
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]


def _packed(code: StreamCode, weights: Mapping[int, np.ndarray]) -> np.ndarray:
    memory = aligned_bytes(code.matrix_bytes)
    for slot, (offset, layout) in code.matrices.items():
        for i, block in enumerate(weights[slot].reshape(-1, layout.height, layout.depth)):
            panels = np.ascontiguousarray(layout.pack(block)).reshape(-1).view(np.uint8)
            memory[offset + i * layout.nbytes :][: layout.nbytes] = panels
    return memory
