"""Compiles a chunk program's Triton kernels for a device, and launches them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stqla.schedule.signature import BYTES
from stqla.step.value import DType
from stqla.targets.triton import jit
from stqla.targets.triton.batched import Located, Span
from stqla.targets.triton.jit import POINTERS, VECTOR, Parameter, Setting
from stqla.targets.triton.kernels import TileKernel, TritonSource
from stqla.targets.triton.work import Work

# From the fastest, to the one that needs the least shared memory.
SETTINGS = (Setting(8, 2), Setting(8, 1))


class Limits(NamedTuple):
    capability: int  # such as 90
    shared_bytes: int  # for one block


class DoesNotFit(Exception):
    """A kernel needs more shared memory than the device has."""


class TritonKernels:
    """They are compiled for each precision of products, and each set of aligned streams."""

    def __init__(self, work: Work, source: TritonSource, limits: Limits, half: bool) -> None:
        self.work, self.source, self.limits, self.half = work, source, limits, half
        self.dtypes: list[DType] = [*(s.ref.dtype for s in work.streams), *source.working]
        self.row_bytes = sum(n * BYTES[d] for d, n in source.working.items()) // work.now.size
        # Only a stream with whole vectors gains from being aligned, so only those are told apart.
        self._vectors = [
            any(s == 1 and a.size * BYTES[ref.dtype] % VECTOR == 0 for a, s in ref.layout)
            for ref, _ in work.streams
        ]
        self._compiled: dict[tuple, list[Any]] = {}

    def precision(self) -> str:
        """Of products in float32. Three TF32 products are as exact as one in float32."""
        return "tf32" if self.half or allows_tf32() else "tf32x3"

    def compiled(self, precision: str, aligned: tuple[bool, ...]) -> list[Any]:
        key = precision, aligned
        if key not in self._compiled:
            self._compiled[key] = [self._fitted(kernel, *key) for kernel in self.source.kernels]
        return self._compiled[key]

    def _fitted(self, kernel: TileKernel, precision: str, aligned: tuple[bool, ...]) -> Any:
        parameters = [Parameter("*i32"), Parameter("i64"), Parameter("i32")]
        for n in kernel.buffers:
            dtype, vector = self.dtypes[n], VECTOR if n >= len(aligned) or aligned[n] else 1
            stride = Parameter("i64", max(vector // BYTES[dtype], 1))
            parameters += [Parameter(POINTERS[dtype], vector), stride, stride]
        for setting in SETTINGS:
            arguments = kernel.name, parameters, precision, setting, self.limits.capability
            compiled = jit.compile_for(self.source.text, *arguments)
            if compiled.metadata.shared <= self.limits.shared_bytes:
                return compiled
        raise DoesNotFit(f"a kernel needs {compiled.metadata.shared} bytes of shared memory")

    def run(self, places: Sequence[Located], span: Span) -> None:
        chunks, device = -(-span.steps // self.work.now.size), span.alarms.device
        buffers = [(p.memory.data_ptr() + p.start, p.tick, p.row) for p in places]
        aligned = tuple(
            matters and (address | (tick | row) * BYTES[dtype]) % VECTOR == 0
            for (address, tick, row), dtype, matters in zip(buffers, self.dtypes, self._vectors, strict=False)
        )
        sizes = [span.batch * chunks * n * BYTES[dtype] for dtype, n in self.source.working.items()]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        for n, tick in enumerate(self.source.working.values()):
            buffers.append((memory.data_ptr() + sum(sizes[:n]), tick, tick * chunks))

        precision, stream = self.precision(), torch.cuda.current_stream(device).cuda_stream
        header = span.alarms.data_ptr(), span.steps, int(span.given)
        for kernel, compiled in zip(self.source.kernels, self.compiled(precision, aligned), strict=True):
            blocks = kernel.blocks * span.batch * (1 if kernel.is_sequential else chunks)
            arguments = [number for n in kernel.buffers for number in buffers[n]]
            compiled[blocks, 1, 1](*header, *arguments, precision, stream=stream)


def allows_tf32() -> bool:
    """This way of asking answers for both of PyTorch's ways of setting it."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
