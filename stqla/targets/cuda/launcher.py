"""Loads a plan's kernels onto a device, and runs a call on it chunk by chunk."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stqla.schedule.signature import Role, Signature
from stqla.targets.binder import Arguments, Call, Layout
from stqla.targets.cuda import grid
from stqla.targets.cuda.chunk import Chunk
from stqla.targets.cuda.dense.runner import LoopRunner
from stqla.targets.cuda.device import Function, device_for
from stqla.targets.cuda.driver import Dense, Twinned, launches_of
from stqla.targets.cuda.frame import MAX_FIELDS
from stqla.targets.cuda.printer import PRELUDE, STORE_FIELDS
from stqla.targets.cuda.target import CudaSource
from stqla.targets.triton import trust
from stqla.targets.triton.runner import Runner


class CudaCode:
    """Loaded kernels. They keep no memory between calls, so streams and graphs cannot clash."""

    def __init__(self, signature: Signature, source: CudaSource, device: torch.device) -> None:
        self.signature, self.source, self.device = signature, source, device_for(device)
        self._launches = [*launches_of([*source.jobs, *source.after])]
        twinned = ((n, job) for n, job in enumerate(source.jobs) if isinstance(job, Twinned))
        self.runners = {n: Runner(job.chunks, self.device) for n, job in twinned}  # by position
        dense = (
            (n, job) for n, job in enumerate(source.jobs) if isinstance(job, Dense) and job.code
        )
        self.loops = {
            n: LoopRunner(job, self.device)
            for n, job in dense
            if trust.can_run(self.device.capability)
        }
        self.functions = self.device.functions(source.main, [job.main for job in self._launches])

    @cached_property
    def splitting(self) -> dict[str, Function]:
        """Compiled when a call is first split, which large batches never are."""
        names = [name for job in self._launches for name in job.splitting]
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
        self._chunks: dict[tuple, Chunk] = {}

    def allocate(self) -> list[Tensor]:
        empty, device = torch.empty_strided, self.device
        return [empty(shape, strides, dtype=d, device=device) for shape, strides, d in self.results]

    def can_read(self, slot: int, tensor: Tensor) -> bool:
        source, port = self.code.source, self.signature.reads[slot]
        if not super().can_read(slot, tensor):
            return False
        if slot in source.multiplied:  # A product takes the steps and the batch as one dimension.
            return self.layout.enter(tensor).is_contiguous()
        outer = tensor.stride()[: tensor.dim() - len(port.shape)]
        return slot not in source.paired or not any(stride % 2 for stride in outer)

    def readable(self, slot: int, tensor: Tensor) -> Tensor:
        tensor = super().readable(slot, tensor)
        return tensor if self.can_read(slot, tensor) else self._copy(slot, tensor)

    def launch(self, tensors: list[Tensor]) -> None:
        moved: tuple[int, ...] = ()
        for slot in self.code.source.paired:
            if tensors[slot].data_ptr() % (2 * tensors[slot].itemsize):
                tensors[slot], moved = self._copy(slot, tensors[slot]), (*moved, slot)
        # The strides are the same in every call, unless a tensor was moved.
        if chunk := self._chunks.get((range(self.steps), moved, grid.forced)):
            chunk.run(tensors)
        elif (length := self._chunk_length()) == self.steps:
            self._run(range(self.steps), moved, tensors, self.missing)
        else:
            self._run_in_chunks(length, moved, tensors)

    def _chunk_length(self) -> int:
        code, unit, forced = self.code, grid.UNIT, grid.forced
        scratch = code.source.row_bytes[Role.SCRATCH]
        for runner in code.runners.values():
            scratch += runner.row_bytes(forced.memories)
            unit = max(unit, runner.work.now.size)
        return grid.choose_chunk(self.steps, self.batch, scratch, code.device.memory, forced, unit)

    def _run_in_chunks(self, length: int, moved: tuple[int, ...], tensors: list[Tensor]) -> None:
        """Each chunk is like a call of its own. Their gradients add up in full precision."""
        reads, missing = self.signature.reads, [*self.missing]
        written = zip(self.signature.writes, tensors[len(reads) :], strict=True)
        gradients = [tensor for port, tensor in written if port.role is Role.WEIGHT]
        sums = [
            torch.zeros_like(g, dtype=torch.promote_types(g.dtype, torch.float32))
            for g in gradients
        ]
        for start in range(0, self.steps, length)[:: -1 if self.signature.backwards else 1]:
            self._run(range(start, min(start + length, self.steps)), moved, tensors, missing)
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient
            missing = []
            for slot, port in enumerate(reads):
                if port.role is Role.STATE:
                    tensors[slot] = tensors[self.signature.final_slot(port)].clone()
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.copy_(total)

    def _run(
        self, window: range, moved: tuple[int, ...], tensors: list[Tensor], missing: Collection[int]
    ) -> None:
        key = window, moved, grid.forced
        if key not in self._chunks:
            self._chunks[key] = Chunk(self, window, tensors, missing, key[-1])
        self._chunks[key].run(tensors)

    def _copy(self, slot: int, tensor: Tensor) -> Tensor:
        shape, strides, dtype = self.fresh(self.signature.reads[slot])
        return tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
