"""Compiles a plan's kernels, lays out a call's working memory, and runs it chunk by chunk."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stqla.codegen.frame import DESCRIBED_BY
from stqla.schedule.plan import Plan, Ref, Role
from stqla.targets.cuda import grid as schedule
from stqla.targets.cuda.chunk import Chunk, Layout
from stqla.targets.cuda.device import device_for
from stqla.targets.cuda.driver import CudaProgram, Kernels, Steps
from stqla.targets.cuda.frame import FIELDS_AT, HEAP_AT, PACKED_AT, TABLE_AT, WARP
from stqla.targets.cuda.grid import Forced, choose_chunk, choose_grid
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.printer import PRELUDE, STORE_FIELDS, Function
from stqla.targets.tensors import DTYPES

ALIGNMENT = 256  # bytes


class Runner:
    """A compiled plan. It keeps no memory between calls, so streams and graphs cannot clash."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.program = program = CudaProgram(plan, "backward" if plan.backwards else "forward")
        self.plan, self.device = program.plan, device_for(device)
        self.dtype = DTYPES[plan.target.dtype]
        printed = [Function(kernel) for kernel in program.kernels]
        self._sources = {each.kernel: each.text() for each in printed}
        self._heap_bytes = {each.kernel: each.heap_bytes for each in printed}
        self._kernels = [job for job in self._jobs() if isinstance(job, Kernels)]
        self.functions = self._load([each.main for each in self._kernels])
        self._layout = lru_cache(maxsize=256)(self._lay_out)

        sizes = [len(DESCRIBED_BY[ref.role]) for ref in plan.arguments]
        self._fields = [
            slice(end - n, end) for n, end in zip(sizes, accumulate(sizes), strict=True)
        ]
        self._table_bytes = 8 * sum(sizes)
        products = [job.product for job in self._jobs() if isinstance(job, Merged)]
        ends = (ref for p in products for ref in (p.operand, p.result))
        self._multiplied = {ref.slot for ref in ends if ref.role is Role.SEQUENCE}
        self._states = [ref.slot for ref in plan.arguments if ref.role is Role.STATE]

    def _jobs(self) -> Iterator[Kernels | Merged | None]:
        for job in (self.program.pack, *self.program.jobs, self.program.unpack):
            yield from (*job.enter, *job.body, *job.leave) if isinstance(job, Steps) else (job,)

    def _load(self, kernels: list) -> dict[str, Any]:
        source = "\n".join([PRELUDE, *(self._sources[kernel] for kernel in kernels)])
        return self.device.functions(source, [kernel.name for kernel in kernels])

    @cached_property
    def split_functions(self) -> dict[str, Any]:
        """Compiled when a call is first split, which large batches never are."""
        return self._load([k for each in self._kernels for pair in each.rounds for k in pair])

    @cached_property
    def store_fields(self) -> Any:
        return self.device.functions(PRELUDE + STORE_FIELDS, ["store_fields"])["store_fields"]

    def _lay_out(self, steps: int, batch: int, forced: Forced) -> Layout:
        program, row_bytes, device = self.program, self.plan.row_bytes, self.device
        grids, heap, segments, totals = {}, 0, 0, dict[Ref, int]()
        for each in self._kernels:
            rows = 1 if each in (program.pack, program.unpack) else batch
            grids[each] = grid = choose_grid(each, steps, rows, device.processors, forced)
            launched = [each.main, *(k for pair in each.rounds for k in pair if grid.segments > 1)]
            warps = grid.blocks * grid.threads // WARP * grid.segments
            heap = max(heap, *(warps * self._heap_bytes[kernel] for kernel in launched))
            segments = max(segments, grid.segments if len(launched) > 1 else 0)
            totals |= dict.fromkeys(each.totals, grid.segments * batch)
        sizes = {
            TABLE_AT[Role.SCRATCH]: row_bytes[Role.SCRATCH] * steps * batch,
            TABLE_AT[Role.RING]: row_bytes[Role.RING] * 2 * batch,
            TABLE_AT[Role.TOTAL]: row_bytes[Role.TOTAL] * max(totals.values(), default=0),
            TABLE_AT[Role.SEGMENT]: program.segment_bytes * segments * batch,
            PACKED_AT: program.packed * self.dtype.itemsize,
            HEAP_AT: heap,
            FIELDS_AT: self._table_bytes,
        }
        *starts, size = accumulate((n + -n % ALIGNMENT for n in sizes.values()), initial=0)
        return Layout(grids, dict(zip(sizes, starts, strict=True)), size, totals)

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
        for slot in self.program.paired:
            address, *strides = fields[self._fields[slot]]
            if address % (2 * tensors[slot].itemsize) or any(stride % 2 for stride in strides):
                copy = tensors[slot].clone(memory_format=torch.contiguous_format)
                self._replace(slot, copy, tensors, fields, reverse)
        for slot in self._multiplied:  # A product takes the steps and the batch as one dimension.
            if not tensors[slot].is_contiguous():
                self._replace(slot, tensors[slot].contiguous(), tensors, fields, reverse)

        forced, scratch = schedule.forced, self.plan.row_bytes[Role.SCRATCH]
        length = choose_chunk(steps, batch, scratch, self.device.memory, forced)

        def run(start: int) -> list[Tensor]:
            window = range(start, min(start + length, steps))
            layout = self._layout(len(window), batch, forced)
            return Chunk(self, layout, window, steps, batch, tensors, fields, kept, reverse).run()

        with self.device:
            if length == steps:
                return run(0)
            # Each chunk is like a call of its own. Their gradients add up in full precision.
            count, real = len(self.plan.states), DTYPES[self.plan.target.real]
            gradients = tensors[len(tensors) - len(self.plan.matrices) :]
            sums: list[Tensor] = []
            for start in range(0, steps, length)[:: -1 if self.plan.backwards else 1]:
                parts = [rows.sum(0, keepdim=True) for rows in run(start)]
                parts += [gradient.to(real, copy=True) for gradient in gradients]
                sums = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts
                for initial, final in zip(self._states[:count], self._states[count:], strict=True):
                    self._replace(initial, tensors[final].clone(), tensors, fields, reverse)
            for gradient, total in zip(gradients, sums[len(self.plan.totals) :], strict=True):
                gradient.copy_(total)
            return sums[: len(self.plan.totals)]

    def _replace(
        self, slot: int, tensor: Tensor, tensors: list[Tensor], fields: list[int], reverse: bool
    ) -> None:
        """Puts a contiguous tensor in the place of one of the caller's."""
        where = self._fields[slot]
        address, strides = tensor.data_ptr(), [*tensor.stride()[: where.stop - where.start - 1]]
        if reverse and self.plan.arguments[slot].role is Role.SEQUENCE:
            address += (len(tensor) - 1) * strides[0] * tensor.itemsize
            strides[0] *= -1
        tensors[slot], fields[where] = tensor, [address, *strides]
