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
from stqla.schedule.memory import CACHE_LINE, aligned
from stqla.schedule.signature import NOTE_BYTES, WORKING, Role, Signature
from stqla.targets.binder import DTYPES, Arguments, Call, Layout
from stqla.targets.cpu.jit import MachineCode, compile_objects, host_key
from stqla.targets.cpu.matmul import exports, library
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.share import bytes_of
from stqla.targets.cpu.symbols import outside_symbols
from stqla.targets.cpu.target import ENTRY, ObjectCode
from stqla.targets.cpu.threads import Schedule, Settled, choose_schedule
from stqla.targets.internals import empty_strided_cpu

RETAINED_BYTES = 1 << 27  # of working memory, for each thread that calls
HUGE_PAGE = 1 << 21
NOTE = struct.Struct("<HI?x")  # a `Settled`


class CpuCode:
    """Loaded code, which is freed along with this object."""

    def __init__(
        self, signature: Signature, code: ObjectCode, device: Any = None, entry: str = ENTRY
    ) -> None:
        self.signature, self.needs = signature, code._replace(files=[])
        self._loaded = MachineCode(
            code.files, [entry], outside_symbols(), _library(code.tiles, host_key())
        )
        self.address = self._loaded.addresses[entry]
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.address)
        self.pack_addresses = struct.Struct(f"{1 + len(signature.ports)}q").pack

    def bind(self, tensors: Arguments, layout: Layout, reverse: bool) -> "CpuCall":
        return CpuCall(self, tensors, layout, reverse)

    def header(
        self, schedule: Schedule, steps: int, batch: int, reverse: int = 0, prepared: bool = False
    ) -> tuple[list[int], int]:
        """The fields that `HEADER` lists, and the bytes of working memory. If what comes from the
        weights is `prepared` elsewhere, it gets no room there."""
        needs, footprint = self.needs, self.signature.footprint
        under_way = schedule.groups * schedule.turn_rows
        packed = bytes_of(footprint, WORKING, steps, batch, schedule.chunk, under_way)
        once = packed - footprint.row_bytes[Role.ONCE]
        copies = once if prepared else packed + needs.work.matrix_bytes
        stages = aligned(copies + needs.copy_bytes * (schedule.groups - 1))
        fixed, each_step = (0, 0) if schedule.stepwise else needs.stage_bytes
        stage = fixed + each_step * schedule.chunk
        heap = stages + stage * under_way + CACHE_LINE  # A twin looks at a flag in any case.
        size = heap + needs.heap_bytes * max(schedule.groups, schedule.workers)
        fields = [steps, batch, reverse, *schedule, prepared, once, packed, copies, stages, stage]
        return [*fields, heap, needs.heap_bytes], size


class CpuCall(Call):
    code: CpuCode

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        large = any(prod(shape) * dtype.itemsize >= HUGE_PAGE for shape, _, dtype in self.results)
        self._empty = _empty_on_huge_pages if large else empty_strided_cpu
        # The forward run notes how it laid out the kept bytes, where there is a choice.
        has_choice = self.batch > 1 or self.code.needs.work.tasks
        self._has_note = has_choice and (self.saves or self.signature.backwards)
        ports = enumerate(self.signature.ports) if self.reverse else ()
        self._reversed = [slot for slot, port in ports if port.role is Role.SEQUENCE]
        self._arranged: dict[tuple[int, int], tuple[bytes, int, int]] = {}

    def allocate(self) -> list[Tensor]:
        return [*starmap(self._empty, self.results)]

    def readable(self, slot: int, tensor: Tensor) -> Tensor:
        """PyTorch copies a sequence several times as fast if it can take it as one matrix, with
        time and batch in the order that they have in memory."""
        port = self.signature.reads[slot]
        if port.role is not Role.SEQUENCE or tensor.dim() != 3 or 0 in tensor.stride():
            return super().readable(slot, tensor)
        order = (1, 0, 2) if tensor.stride(0) < tensor.stride(1) else (0, 1, 2)
        ordered = tensor.permute(order)
        matrix = ordered.flatten(0, 1).contiguous().to(DTYPES[port.dtype])
        return matrix.view(ordered.shape).permute(order)

    def launch(self, tensors: list[Tensor]) -> None:
        addresses, noted = self.starts(tensors), 0
        for slot in self._reversed:
            addresses[slot] += self.first_byte(slot, tensors[slot])
        if self._has_note:
            slot = self.signature.kept_slot
            note = ctypes.c_uint64.from_address(addresses[slot] + len(tensors[slot]) - NOTE_BYTES)
            noted = 0 if self.saves else note.value
        choice = torch.get_num_threads(), noted
        fields, size, noted = self._arranged.get(choice) or self._arrange(tensors, *choice)
        if self._has_note and self.saves:
            note.value = noted
        _, work, held = memory = _retained.memory
        if size > held:
            _, work, _ = memory = _working_memory(size)  # noqa: F841  It must outlive the run.
        self.code.run(self.code.pack_addresses(work, *addresses) + fields)

    def _arrange(self, tensors: list[Tensor], threads: int, noted: int) -> tuple[bytes, int, int]:
        """The fields that follow the addresses, the bytes of working memory, and the note."""
        needs, steps, batch = self.code.needs, self.steps, self.batch
        schedule = choose_schedule(needs.work, steps, batch, threads, _settled(noted, batch))
        header, size = self.code.header(schedule, steps, batch, self.reverse)
        fields = self.descriptions(tensors, self.missing) + header
        arranged = struct.pack(f"{len(fields)}q", *fields), size, _note(schedule)
        return self._arranged.setdefault((threads, noted), arranged)


def _note(schedule: Schedule) -> int:
    return int.from_bytes(
        NOTE.pack(schedule.groups, schedule.turn_rows, schedule.stepwise), "little"
    )


def _settled(noted: int, batch: int) -> Settled | None:
    """What a note says. It is clamped, so that a damaged one cannot lead outside the memory."""
    groups, turn_rows, stepwise = NOTE.unpack(noted.to_bytes(NOTE_BYTES, "little"))
    groups, turn_rows = (min(max(number, 1), batch) for number in (groups, turn_rows))
    return Settled(groups, turn_rows, stepwise) if noted else None


@cache
def _library(tiles: MatmulTiles, processor: str) -> MachineCode:
    image = cached(f"{tiles} {processor}", lambda: compile_objects(library(tiles))[0])
    return MachineCode([image], exports(tiles), outside_symbols())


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
