"""Loads compiled code into this process, and runs it on tensors."""

import ctypes
import mmap
import struct
import threading
from functools import cache
from itertools import starmap
from math import prod
from typing import Any

import torch
from torch import Tensor

from stqla.cache import cached
from stqla.schedule.memory import aligned
from stqla.schedule.signature import NOTE_BYTES, WORKING, Signature
from stqla.targets.binder import Arguments, Call, Layout
from stqla.targets.cpu.jit import MachineCode, compile_objects, host_key
from stqla.targets.cpu.matmul import ROUTINES, library
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.symbols import outside_symbols
from stqla.targets.cpu.target import ENTRY, ObjectCode
from stqla.targets.cpu.threads import choose_schedule
from stqla.targets.internals import empty_strided_cpu

RETAINED_BYTES = 1 << 27  # of working memory, for each thread that calls
HUGE_PAGE = 1 << 21


class CpuCode:
    """Loaded code, which is freed along with this object."""

    def __init__(self, signature: Signature, code: ObjectCode, device: torch.device) -> None:
        self.signature, self.needs = signature, code._replace(files=[])
        self._loaded = MachineCode(
            code.files, [ENTRY], outside_symbols(), _library(code.tiles, host_key())
        )
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._loaded.addresses[ENTRY])
        self.pack_addresses = struct.Struct(f"{1 + len(signature.ports)}q").pack

    def bind(self, tensors: Arguments, layout: Layout, reverse: bool) -> "CpuCall":
        return CpuCall(self, tensors, layout, reverse)


class CpuCall(Call):
    code: CpuCode

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        large = any(prod(shape) * dtype.itemsize >= HUGE_PAGE for shape, _, dtype in self.results)
        self._empty = _empty_on_huge_pages if large else empty_strided_cpu
        # The groups decide the layout of the kept bytes, so the forward run notes their number.
        self._notes_groups = self.batch > 1 and (self.saves or self.signature.backwards)
        self._arranged: dict[tuple[int, int], tuple[bytes, int, int]] = {}

    def allocate(self) -> list[Tensor]:
        return [*starmap(self._empty, self.results)]

    def launch(self, tensors: list[Tensor]) -> None:
        addresses, groups = self.addresses(tensors), 0
        if self._notes_groups:
            slot = self.signature.kept_slot
            note = ctypes.c_int64.from_address(addresses[slot] + len(tensors[slot]) - NOTE_BYTES)
            groups = 0 if self.saves else min(max(note.value, 1), self.batch)
        choice = torch.get_num_threads(), groups
        fields, size, groups = self._arranged.get(choice) or self._arrange(tensors, *choice)
        if self._notes_groups and self.saves:
            note.value = groups
        _, work, held = memory = _retained.memory
        if size > held:
            _, work, _ = memory = _working_memory(size)  # noqa: F841  It must outlive the run.
        self.code.run(self.code.pack_addresses(work, *addresses) + fields)

    def _arrange(self, tensors: list[Tensor], threads: int, groups: int) -> tuple[bytes, int, int]:
        """The fields that follow the addresses, the bytes of working memory, and the groups."""
        needs, steps, batch = self.code.needs, self.steps, self.batch
        schedule = choose_schedule(needs.work, steps, batch, threads, groups)
        packed = self.signature.footprint.extent(WORKING, steps, batch, schedule.chunk)
        copies = packed + needs.work.matrix_bytes
        heap = aligned(copies + needs.copy_bytes * (schedule.groups - 1))
        size = heap + needs.heap_bytes * max(schedule.groups, schedule.workers)
        fields = self.descriptions(tensors, self.missing)
        fields += steps, batch, self.reverse, *schedule, packed, copies, heap, needs.heap_bytes
        arranged = struct.pack(f"{len(fields)}q", *fields), size, schedule.groups
        return self._arranged.setdefault((threads, groups), arranged)


@cache
def _library(tiles: MatmulTiles, processor: str) -> MachineCode:
    image = cached(f"{tiles} {processor}", lambda: compile_objects(library(tiles))[0])
    return MachineCode([image], map(tiles.name, ROUTINES), outside_symbols())


def _empty_on_huge_pages(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Faulting a large tensor in by small pages takes longer than computing it."""
    tensor = empty_strided_cpu(shape, strides, dtype)
    if tensor.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % HUGE_PAGE
        start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class _Retained(threading.local):
    """Nothing in working memory outlives a call, and a thread makes one call at a time."""

    memory: tuple[Tensor | None, int, int] = None, 0, 0  # with its address and size


_retained = _Retained()


def _working_memory(size: int) -> tuple[Tensor, int, int]:
    tensor = _empty_on_huge_pages((size,), (1,), torch.uint8)
    if size <= RETAINED_BYTES:
        _retained.memory = tensor, tensor.data_ptr(), size
    return tensor, tensor.data_ptr(), size
