"""Puts one chunk of a call on the current stream: kernels, and PyTorch's products between them."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from stqla.codegen.frame import Field
from stqla.schedule.plan import BYTES, Ref, Role
from stqla.targets.cuda.driver import Kernels, Steps
from stqla.targets.cuda.frame import FIELDS_AT, HEAP_AT, MAX_FIELDS, PACKED_AT, TABLE_AT
from stqla.targets.cuda.grid import Grid
from stqla.targets.cuda.merge import Merged
from stqla.targets.tensors import DTYPES

if TYPE_CHECKING:
    from stqla.targets.cuda.launcher import Runner

START, STOP, SPAN, AHEAD = range(4)  # the fields that change from one launch to the next


class Layout(NamedTuple):
    """What follows from a chunk's shape."""

    grids: dict[Kernels, Grid]
    starts: dict[Field, int]  # the byte at which each part of the working memory starts
    size: int
    totals: dict[Ref, int]  # the rows that each has


class Chunk:
    """`window` counts steps as kernels do, which in `reverse` is from the end of the tensors."""

    def __init__(
        self,
        runner: "Runner",
        layout: Layout,
        window: range,
        steps: int,
        batch: int,
        tensors: list[Tensor],
        fields: list[int],
        kept: Tensor | None,
        reverse: bool,
    ) -> None:
        self.runner, self.layout, self.window, self.batch = runner, layout, window, batch
        self.plan, self.tensors, self.reverse = runner.plan, tensors, reverse
        self.first = steps - window.stop if reverse else window.start  # in the tensors
        self.stream, dtype = runner.device.stream(), runner.dtype
        self.work = torch.empty(
            layout.size // dtype.itemsize, dtype=dtype, device=tensors[0].device
        )
        self.kept = None if kept is None else kept.view(dtype)

        work, kept_at = self.work.data_ptr(), 0 if kept is None else kept.data_ptr()
        at = {field: work + start for field, start in layout.starts.items()}
        saved, scratch = (self.plan.row_bytes[role] * batch for role in (Role.SAVED, Role.SCRATCH))
        at[TABLE_AT[Role.SAVED]] = kept_at + (steps - 1) * saved * reverse
        at[TABLE_AT[Role.CHECKPOINT]] = kept_at + steps * saved
        at[TABLE_AT[Role.SCRATCH]] += (window[-1] if reverse else -window[0]) * scratch
        header = [0, 0, 0, 0, batch, -1 if reverse else 1]  # in the order of `field_order`
        header += [at[field] for field in (PACKED_AT, HEAP_AT, FIELDS_AT, *TABLE_AT.values())]
        self.fields = array("q", header + fields)
        self.arguments = ctypes.c_void_p(self.fields.buffer_info()[0])
        for i in range(MAX_FIELDS, len(self.fields), MAX_FIELDS - 2):
            self.store_fields(
                at[FIELDS_AT] + 8 * (i - MAX_FIELDS), self.fields[i:][: MAX_FIELDS - 2]
            )

    def run(self) -> list[Tensor]:
        """Returns the rows of each total."""
        program = self.runner.program
        if self.plan.totals and any(isinstance(job, Steps) for job in program.jobs):
            start = self.layout.starts[TABLE_AT[Role.TOTAL]]  # Dense loops add to their totals.
            size = self.plan.row_bytes[Role.TOTAL] * self.batch
            self.work.view(torch.uint8)[start : start + size].zero_()
        with torch.no_grad():
            for job in (program.pack, *program.jobs, program.unpack):
                if isinstance(job, Kernels):
                    self.sweep(job)
                elif isinstance(job, Merged):
                    self.product(job)
                elif job:
                    self.loop(job)
        return [self.total(ref) for _, ref in self.plan.totals]

    def total(self, ref: Ref) -> Tensor:
        shape = self.layout.totals[ref], prod(self.plan.sizes[axis] for axis in ref.axes)
        start = (self.layout.starts[TABLE_AT[Role.TOTAL]] + ref.slot) // BYTES[ref.dtype]
        return self.work.view(DTYPES[ref.dtype]).as_strided(shape, (ref.pitch, 1), start)

    # Kernels

    def launcher(self, function: Any, grid: Grid) -> Callable[..., None]:
        launch, at = self.runner.device.launch, ctypes.addressof(self.arguments)
        arguments = function, grid.blocks, grid.segments, grid.threads, self.stream, at
        return lambda *_: launch(*arguments)

    def store_fields(self, address: int, values: Sequence[int]) -> None:
        """A copy from the host could not be replayed by a graph, but a kernel's argument can."""
        fields = (ctypes.c_int64 * MAX_FIELDS)(address, len(values), *values)
        arguments = ctypes.c_void_p(ctypes.addressof(fields))
        function, at = self.runner.store_fields, ctypes.addressof(arguments)
        self.runner.device.launch(function, 1, 1, 1, self.stream, at)

    def sweep(self, kernels: Kernels) -> None:
        runner, fields, grid = self.runner, self.fields, self.layout.grids[kernels]
        fields[START], fields[STOP] = self.window.start, self.window.stop
        fields[SPAN], fields[AHEAD] = grid.span, grid.ahead
        for summary, scan in kernels.rounds if grid.segments > 1 else ():
            self.launcher(runner.split_functions[summary.name], grid)()
            self.launcher(runner.split_functions[scan.name], grid._replace(segments=1))()
        self.launcher(runner.functions[kernels.main.name], grid)()

    def loop(self, loop: Steps) -> None:
        """All that can be is prepared first, so that a step costs only its launches."""

        def prepare(job: Kernels | Merged) -> Callable[[int], Any]:
            if isinstance(job, Kernels):
                return self.launcher(self.runner.functions[job.main.name], self.layout.grids[job])
            p, beta = job.product, int(job.product.adds)
            matrix = self.matrix(job) if p.transposed else self.matrix(job).mT
            results = self.each_step(p.result, p.per, p.height)
            operands = self.each_step(p.operand, p.per, p.width)
            multiply = _multiplier(p.per)
            return lambda i: multiply(results[i], operands[i], matrix, beta=beta)

        enter, body, leave = ([*map(prepare, part)] for part in (loop.enter, loop.body, loop.leave))
        order = range(len(self.window))[:: -1 if self.plan.backwards else 1]
        for steps, jobs in ((order[:1], enter), (order, body), (order[-1:], leave)):
            for i in steps:
                self.fields[START] = self.window.start + i
                for job in jobs:
                    job(i)

    # Products

    def product(self, job: Merged) -> None:
        p, matrix = job.product, self.matrix(job)
        result, operand = self.rows(p.result, p.per, p.height), self.rows(p.operand, p.per, p.width)
        if job.gradient:
            _multiplier(p.per)(matrix, result.mT, operand, beta=int(p.adds))
        else:
            matrix = matrix if p.transposed else matrix.mT
            _multiplier(p.per)(result, operand, matrix, beta=int(p.adds))

    def matrix(self, job: Merged) -> Tensor:
        p = job.product
        shape = (p.width, p.height) if p.transposed else (p.height, p.width)
        if job.packed is None:
            return self.tensors[p.matrix.slot].view((p.per,) * (p.per > 1) + shape)
        start = self.layout.starts[PACKED_AT] // self.work.itemsize + job.packed
        return self.work.as_strided(shape, (shape[1], 1), start)

    def rows(self, ref: Ref, per: int, width: int, steps: int = 0) -> Tensor:
        """A view of a buffer in the chunk: ([steps], [per], rows, width)."""
        if ref.role is Role.SEQUENCE:
            memory, pitch = self.tensors[ref.slot], per * width
            start = self.first * self.batch * pitch
        elif ref.role is Role.SAVED:
            assert self.kept is not None
            memory, pitch = self.kept, ref.pitch
            start = self.first * self.batch * pitch + ref.slot // memory.itemsize
        else:
            memory, pitch = self.work, ref.pitch
            start = (self.layout.starts[TABLE_AT[ref.role]] + ref.slot) // memory.itemsize
        dimensions = [(steps, self.batch * pitch)] * (steps > 0) + [(per, width)] * (per > 1)
        dimensions += (self.batch * (1 if steps else len(self.window)), pitch), (width, 1)
        shape, strides = zip(*dimensions, strict=True)
        return memory.as_strided(shape, strides, int(memory.storage_offset()) + start)

    def each_step(self, ref: Ref, per: int, width: int) -> Sequence[Tensor]:
        if ref.role is Role.RING:
            halves = self.rows(ref, per, width, 2).unbind()
            return [halves[(step + ref.ahead) % 2] for step in self.window]
        return self.rows(ref, per, width, len(self.window)).unbind()[:: -1 if self.reverse else 1]


def _multiplier(per: int) -> Callable[..., Tensor]:
    """Autocast leaves operations in place alone. With beta = 0 they ignore what was there."""
    return Tensor.baddbmm_ if per > 1 else Tensor.addmm_
