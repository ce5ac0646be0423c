"""Runs plans on the CPU."""

import ctypes
import mmap
import struct
import threading
from functools import cache, lru_cache, partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from stqla.schedule.plan import BYTES, WORKING, Plan, Target
from stqla.step.program import Program
from stqla.targets.cpu.driver import Driver
from stqla.targets.cpu.jit import MachineCode, compile_object
from stqla.targets.cpu.matmul import ROUTINES, library
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.printer import aligned, print_module
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.symbols import outside_symbols
from stqla.targets.cpu.threads import Schedule, choose_schedule

RETAINED_BYTES = 1 << 27  # of working memory, for each thread that calls
HUGE_PAGE = 1 << 21


def target(dtype: str, program: Program) -> Target:
    matrix_states = any(len(past.axes) > 1 for past in program.states)
    return Target(dtype, host().vector_bytes // BYTES[dtype], 48, 4, 32 if matrix_states else 16)


def _tiles(target: Target) -> MatmulTiles:
    # A tile is six rows of vectors, and each needs a register.
    return MatmulTiles(target.real, target.lanes, host().vector_registers // 8)


@cache
def _library(tiles: MatmulTiles) -> MachineCode:
    return MachineCode(compile_object(library(tiles)), map(tiles.name, ROUTINES), outside_symbols())


def source(plans: dict[str, Plan]) -> str:
    tiles = _tiles(next(iter(plans.values())).target)
    kernels = [k for name, plan in plans.items() for k in Driver(plan, tiles, name).kernels]
    return print_module([*kernels, *library(tiles)], host())


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fresh tensor. Faulting a large one in by small pages takes longer than computing it."""
    tensor = torch.empty(size=shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % HUGE_PAGE
        start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


_retained = threading.local()


def _working_memory(size: int) -> Tensor:
    """Nothing in it outlives a call, and a thread makes one call at a time, so it can be reused."""
    memory = getattr(_retained, "memory", None)
    if memory is None or memory.nbytes < size:
        memory = empty((size,), torch.uint8, torch.device("cpu"))
        if size <= RETAINED_BYTES:
            _retained.memory = memory
    return memory


class _Arrangement(NamedTuple):
    """A call's schedule, and the bytes at which each part of its working memory starts."""

    schedule: Schedule
    packed: int
    copies: int
    heap: int
    end: int
    totals: list[tuple[tuple[int, int], tuple[int, int], int]]  # as `as_strided` takes them


class Runner:
    """A compiled plan."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, tiles = plan, _tiles(plan.target)
        driver = Driver(plan, tiles, "run")
        self._code = MachineCode(
            compile_object(driver.kernels), ["run"], outside_symbols(), _library(tiles)
        )
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._code.addresses["run"])
        self._pack = struct.Struct(f"{len(driver.slots)}q").pack
        self._heap_bytes = driver.heap_bytes
        sizes = driver.products.packed_bytes, driver.products.copy_bytes, driver.heap_bytes
        self._arrange = lru_cache(maxsize=64)(partial(_arrange, plan, *sizes))

    def __call__(
        self,
        steps: int,
        batch: int,
        tensors: list[Tensor],
        fields: list[int],
        kept: Tensor | None,
        reverse: bool,
    ) -> list[Tensor]:
        """Returns the rows that each of the plan's totals is the sum of."""
        kept_at, note, groups = 0 if kept is None else kept.data_ptr(), None, None
        if kept is not None and batch > 1:
            # The groups decide the layout of the kept memory, so it ends with their number.
            note = ctypes.c_int64.from_address(kept_at + kept.nbytes - 8)
            groups = min(max(note.value, 1), batch) if self.plan.backwards else None
        threads = torch.get_num_threads()
        schedule, packed, copies, heap, end, totals = self._arrange(steps, batch, threads, groups)
        if note is not None and groups is None:
            note.value = schedule.groups
        memory = _working_memory(end)
        work = memory.data_ptr()
        addresses = kept_at, work, work + packed, work + copies, work + heap
        self._run(self._pack(steps, batch, *schedule, *addresses, self._heap_bytes, *fields))
        if not totals:
            return []
        reals = memory.view(torch.float64 if self.plan.target.real == "f64" else torch.float32)
        return [reals.as_strided(*total) for total in totals]


def _arrange(
    plan: Plan,
    packed_bytes: int,
    copy_bytes: int,
    heap_bytes: int,
    steps: int,
    batch: int,
    threads: int,
    groups: int | None,
) -> _Arrangement:
    schedule = choose_schedule(plan, packed_bytes, steps, batch, threads, groups)
    packed = plan.extent(WORKING, steps, batch, schedule.chunk)
    copies = packed + packed_bytes
    totals = [
        (
            (batch, prod(plan.sizes[axis] for axis in ref.axes)),
            (ref.pitch, 1),
            plan.offset(ref, steps, batch, schedule.chunk) // BYTES[ref.dtype],
        )
        for _, ref in plan.totals
    ]
    heap = aligned(copies + copy_bytes * (schedule.groups - 1))
    end = heap + heap_bytes * max(schedule.groups, schedule.workers)
    return _Arrangement(schedule, packed, copies, heap, end, totals)
