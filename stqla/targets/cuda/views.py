"""Says where a plan's buffers lie in one window of a call, before its tensors are known.

A window's *memories* are the call's tensors, followed by its working memory.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from stqla.schedule.plan import Product
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, KEPT_PARTS, Role
from stqla.targets.binder import DTYPES, Call
from stqla.targets.cuda.frame import PACKED_AT, TABLE_AT
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.script import Relative, within
from stqla.targets.cuda.workspace import Workspace
from stqla.targets.internals import reinterpret
from stqla.targets.triton.batched import Located
from stqla.targets.triton.work import ChunkStream

Dimensions = list[tuple[int, int]]  # the size and the stride of each


class View(NamedTuple):
    """A tensor within one of the memories. Its start and strides count its own elements."""

    memory: int
    dtype: torch.dtype
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, memories: Sequence[Tensor]) -> Tensor:
        position, dtype, start, shape, strides = self
        if (memory := memories[position]).dtype is not dtype:
            memory = memory.view(dtype)
        return reinterpret(memory, shape, strides, start)

    @property
    def address(self) -> Relative:
        return within(self.memory, self.start * self.dtype.itemsize)

    def transposed(self) -> "View":
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


class StreamView(NamedTuple):
    """A stream of a chunk program within one of the memories. The rest is as in `Located`."""

    memory: int
    start: int
    tick: int
    row: int

    def of(self, memories: Sequence[Tensor]) -> Located:
        return Located(memories[self.memory], *self[1:])


class Views:
    """`window` counts steps as kernels do, which in reverse is from the end of the tensors."""

    def __init__(self, call: Call, space: Workspace, window: range) -> None:
        self.call, self.space, self.window, self.batch = call, space, window, call.batch
        self.first = call.steps - window.stop if call.reverse else window.start  # in the tensors
        self.kept, self.work = call.signature.kept_slot, len(call.signature.ports)  # memories
        # The byte of the kept memory at which the checkpoints of linear memories start.
        self.boundaries = call.signature.footprint.extent(KEPT_PARTS[:-1], call.steps, call.batch)

    def stream(self, stream: ChunkStream, period: int, tensors: Sequence[Tensor]) -> StreamView:
        """`period` is the number of steps in a chunk. Of the `tensors`, only the strides count."""
        ref, call = stream.ref, self.call
        size, tick, row = BYTES[ref.dtype], self.batch * ref.pitch, ref.pitch
        if ref.role is Role.STATE:
            row = call.layout.row_stride(tensors[ref.slot], ref.role)
            return StreamView(ref.slot, ref.offset * size, 0, row)
        if ref.role is Role.BOUNDARY:
            tick *= period // call.signature.footprint.boundary
            start = self.boundaries + ref.start + self.window.start // period * tick * size
            return StreamView(self.kept, start, tick, row)
        if stream.clock == "chunk":
            return StreamView(*self.origin(ref), 0, 0 if ref.is_fixed else row)
        if ref.role is Role.SEQUENCE:
            tick, row = call.strides(tensors[ref.slot])
        memory, start = self.origin(ref)
        start += (self._skipped(ref) + (len(self.window) - 1) * call.reverse) * tick * size
        return StreamView(memory, start, -tick if call.reverse else tick, row)

    def matrix(self, job: Merged) -> View:
        p = job.product
        rows, columns = (p.width, p.height) if p.transposed else (p.height, p.width)
        if job.packed is None:
            stride, pitch, _ = p.matrix.strides
            blocks = [(p.blocks, stride)] * (p.blocks > 1)
            return self.strided(p.matrix, [*blocks, (rows, pitch), (columns, 1)])
        dtype = DTYPES[p.matrix.dtype]
        start = self.space.starts[PACKED_AT] // dtype.itemsize + job.packed
        return View(self.work, dtype, start, (rows, columns), (columns, 1))

    def factor(self, job: Merged, steps: int = 1) -> View:
        """The matrix, to be applied to `rows` from the right."""
        p, matrix = job.product, self.matrix(job)
        matrix = matrix if p.transposed else matrix.transposed()
        if p.repeats == 1:
            return matrix
        repeats = min(p.repeats, steps * self.batch)
        return matrix._replace(shape=(repeats, *matrix.shape), strides=(0, *matrix.strides))

    def rows(self, p: Product, ref: Ref, width: int, steps: int = 0) -> View:
        """A product's operand or result, as ([steps], [repeats], [blocks], rows, width). Without
        `steps`, the rows are those of the whole window. The rows and the repeats change places
        if that makes for fewer and larger products."""
        pitch = ref.pitch or ref.span
        rows = self.batch * (1 if steps else len(self.window)), pitch
        *repeats, rows = sorted(
            [(p.repeats, ref.strides[0])] * (p.repeats > 1) + [rows], key=itemgetter(0)
        )
        dimensions = [(steps, self.batch * pitch)] * (steps > 0) + repeats
        dimensions += [(p.blocks, width)] * (p.blocks > 1) + [rows, (width, 1)]
        half = (self.window.start + ref.ahead) % 2 if ref.role is Role.RING and not steps else 0
        return self.strided(ref, dimensions, (self._skipped(ref) + half) * self.batch * pitch)

    def strided(self, ref: Ref, dimensions: Dimensions, skipped: int = 0) -> View:
        """A view that starts `skipped` elements past a place."""
        (memory, start), (shape, strides) = self.origin(ref), zip(*dimensions, strict=True)
        return View(memory, DTYPES[ref.dtype], start // BYTES[ref.dtype] + skipped, shape, strides)

    def origin(self, ref: Ref) -> tuple[int, int]:
        """The memory of a place, and the byte at which it starts in its buffer's first row."""
        if ref.role in (Role.SEQUENCE, Role.WEIGHT):
            return ref.slot, ref.offset * BYTES[ref.dtype]
        if ref.role is Role.SAVED:
            return self.kept, ref.start
        return self.work, self.space.starts[TABLE_AT[ref.role]] + ref.start

    def _skipped(self, ref: Ref) -> int:
        """The steps of a buffer that come before the window. Most hold this window alone."""
        return self.first if ref.role in (Role.SEQUENCE, Role.SAVED) else 0
