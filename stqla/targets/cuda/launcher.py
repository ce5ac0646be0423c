"""Loads a plan's kernels onto a device, and runs a call on them, one window of time at a time."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stqla.schedule.signature import Role, Signature
from stqla.targets.binder import Arguments, Call, Layout
from stqla.targets.cuda import grid
from stqla.targets.cuda.dense.runner import LoopRunner
from stqla.targets.cuda.device import Function, device_for
from stqla.targets.cuda.frame import MAX_FIELDS
from stqla.targets.cuda.jobs import CudaSource, LoopJob, MemoryJob
from stqla.targets.cuda.printer import PRELUDE, STORE_FIELDS
from stqla.targets.cuda.window import BoundWindow
from stqla.targets.triton import trust
from stqla.targets.triton.runner import MemoryRunner


class CudaCode:
    """Loaded kernels. They keep no memory between calls, so streams and graphs cannot clash."""

    def __init__(self, signature: Signature, source: CudaSource, device: torch.device) -> None:
        self.signature, self.source, self.device = signature, source, device_for(device)
        self.functions = self.device.functions(source.main, [job.main for job in source.sweeps])
        products = [job.product for job in source.products]
        factors = (ref for p in products for ref in (p.operand, p.result))
        self.multiplied = {ref.slot for ref in factors if ref.role is Role.SEQUENCE}
        # Each runner is listed under its job's position.
        self.memory_runners: dict[int, MemoryRunner] = {}
        self.loop_runners: dict[int, LoopRunner] = {}
        for position, job in enumerate(source.jobs):
            if isinstance(job, MemoryJob):
                self.memory_runners[position] = MemoryRunner(job.chunks, self.device)
            elif isinstance(job, LoopJob) and job.code and trust.can_run(self.device.capability):
                self.loop_runners[position] = LoopRunner(job, self.device)

    @cached_property
    def splitting(self) -> dict[str, Function]:
        """These are compiled when a call is first split in time, which a large batch never is."""
        names = [name for job in self.source.sweeps for name in job.splitting]
        return self.device.functions(self.source.splitting, names)

    @cached_property
    def store_fields(self) -> Function:
        found = self.device.functions(PRELUDE + STORE_FIELDS, ["store_fields"])["store_fields"]
        return found._replace(parameters=MAX_FIELDS)

    def bind(self, tensors: Arguments, layout: Layout, reverse: bool) -> "CudaCall":
        return CudaCall(self, tensors, layout, reverse)


class CudaCall(Call):
    code: CudaCode

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._windows: dict[tuple, BoundWindow] = {}

    def allocate(self) -> list[Tensor]:
        empty, device = torch.empty_strided, self.device
        return [empty(shape, strides, dtype=d, device=device) for shape, strides, d in self.results]

    def can_read(self, slot: int, tensor: Tensor) -> bool:
        if not super().can_read(slot, tensor):
            return False
        if slot in self.code.multiplied:  # A product takes the steps and rows as one dimension.
            return self.layout.enter(tensor).is_contiguous()
        outer = tensor.stride()[: tensor.dim() - len(self.signature.reads[slot].shape)]
        return slot not in self.code.source.paired or not any(stride % 2 for stride in outer)

    def readable(self, slot: int, tensor: Tensor) -> Tensor:
        tensor = super().readable(slot, tensor)
        return tensor if self.can_read(slot, tensor) else self._copy(slot, tensor)

    def launch(self, tensors: list[Tensor]) -> None:
        # A misaligned tensor is copied, which may change its strides. All other strides are the
        # same in every call, so the slots of the copies tell the bound windows apart.
        copied: tuple[int, ...] = ()
        for slot in self.code.source.paired:
            if tensors[slot].data_ptr() % (2 * tensors[slot].itemsize):
                tensors[slot], copied = self._copy(slot, tensors[slot]), (*copied, slot)
        if whole := self._windows.get((range(self.steps), copied, grid.forced)):
            whole.run(tensors)
        elif (length := self._window_length()) == self.steps:
            self._run(range(self.steps), copied, tensors, self.missing)
        else:
            self._run_in_windows(length, copied, tensors)

    def _window_length(self) -> int:
        code, unit, forced = self.code, grid.UNIT, grid.forced
        scratch = code.source.row_bytes[Role.SCRATCH]
        for runner in code.memory_runners.values():
            scratch += runner.row_bytes(forced.memories)
            unit = max(unit, runner.work.now.size)
        return grid.choose_window(self.steps, self.batch, scratch, code.device.memory, forced, unit)

    def _run_in_windows(self, length: int, copied: tuple[int, ...], tensors: list[Tensor]) -> None:
        """Each window is like a call of its own, and starts from the final states of the one
        before. The weights' gradients add up in full precision."""
        reads, missing = self.signature.reads, [*self.missing]
        written = zip(self.signature.writes, tensors[len(reads) :], strict=True)
        gradients = [tensor for port, tensor in written if port.role is Role.WEIGHT]
        sums = [
            torch.zeros_like(g, dtype=torch.promote_types(g.dtype, torch.float32))
            for g in gradients
        ]
        for start in range(0, self.steps, length)[:: -1 if self.signature.backwards else 1]:
            self._run(range(start, min(start + length, self.steps)), copied, tensors, missing)
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient
            missing = []
            for slot, port in enumerate(reads):
                if port.role is Role.STATE:
                    tensors[slot] = tensors[self.signature.final_slot(port)].clone()
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.copy_(total)

    def _run(
        self, steps: range, copied: tuple[int, ...], tensors: list[Tensor], missing: Collection[int]
    ) -> None:
        key = steps, copied, (forced := grid.forced)
        if key not in self._windows:
            self._windows[key] = BoundWindow(self, steps, tensors, missing, forced)
        self._windows[key].run(tensors)

    def _copy(self, slot: int, tensor: Tensor) -> Tensor:
        shape, strides, dtype = self.fresh(self.signature.reads[slot])
        return tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
