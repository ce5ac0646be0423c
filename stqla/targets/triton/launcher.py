"""Compiles a chunk program's Triton kernels for a device, and launches them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from stqla.schedule.signature import BYTES
from stqla.step.value import DType
from stqla.targets.cuda.device import Device, Function
from stqla.targets.cuda.script import Launch, Script, bases_of, within
from stqla.targets.triton import jit
from stqla.targets.triton.batched import Invocation, Located
from stqla.targets.triton.jit import POINTERS, VECTOR, DeviceLimits, Fitted, Formal, Setting
from stqla.targets.triton.kernels import TileKernel, TritonSource
from stqla.targets.triton.trust import product_precision
from stqla.targets.triton.work import Work

# Each list goes from the fastest to the one that needs the least memory. A chunk of fewer than
# `TALL` steps keeps only half as many warps busy.
TALL = 64
TALL_SETTINGS = (Setting(8, 2), Setting(8, 1))
SHORT_SETTINGS = (Setting(4, 2), Setting(8, 2), Setting(4, 1), Setting(8, 1))
RECENT_SCRIPTS = 64  # one for each shape of call


class ChunkBuild(NamedTuple):
    """What the kernels are compiled for, besides the device."""

    precision: str  # of the products in float32
    aligned: tuple[bool, ...]  # for each stream, whether its rows start at whole vectors


class ChunkKernels:
    def __init__(self, work: Work, source: TritonSource, limits: DeviceLimits, half: bool) -> None:
        self.work, self.source, self.limits, self.half = work, source, limits, half
        self.dtypes: list[DType] = [*(s.ref.dtype for s in work.streams), *source.working]
        self.row_bytes = sum(n * BYTES[d] for d, n in source.working.items()) // work.now.size
        # Only a stream with whole vectors gains from being aligned, so only those are told apart.
        self.has_vectors = tuple(
            any(s == 1 and a.size * BYTES[ref.dtype] % VECTOR == 0 for a, s in ref.layout)
            for ref, _ in work.streams
        )
        self._loaded: dict[ChunkBuild, list[tuple[TileKernel, Function]]] = {}
        self._script = lru_cache(RECENT_SCRIPTS)(self._write_script)

    def build_for(self, places: Sequence[Located]) -> ChunkBuild:
        aligned = [
            gains and (p.address | (p.tick | p.row) * BYTES[dtype]) % VECTOR == 0
            for p, dtype, gains in zip(places, self.dtypes, self.has_vectors, strict=False)
        ]
        return ChunkBuild(product_precision(self.half), tuple(aligned))

    def fitted(self, cuts: list[TileKernel], build: ChunkBuild) -> Fitted[TileKernel]:
        settings = SHORT_SETTINGS if self.work.now.size < TALL else TALL_SETTINGS
        candidates = ((k, self._formals(k, build), s) for k, s in product(cuts, settings))
        if not (found := jit.fitted(candidates, build.precision, self.limits)):
            raise RuntimeError("a kernel needs more shared memory than the device has")
        return found

    def _formals(self, kernel: TileKernel, build: ChunkBuild) -> list[Formal]:
        parameters = [Formal("*i64"), Formal("i64"), Formal("i32")]
        aligned = build.aligned + (True,) * len(self.source.working)
        for n in kernel.buffers:
            dtype, vector = self.dtypes[n], VECTOR if aligned[n] else 1
            stride = Formal("i64", max(vector // BYTES[dtype], 1))
            parameters += [Formal(POINTERS[dtype], vector), stride, stride]
        return parameters

    def run(
        self, device: Device, build: ChunkBuild, places: Sequence[Located], call: Invocation
    ) -> None:
        strides = tuple((place.tick, place.row) for place in places)
        script, size = self._script(device, build, strides, call.steps, call.batch, call.given)
        memory = torch.empty(size, dtype=torch.uint8, device=call.alarms.device)
        script(bases_of(call.alarms.data_ptr(), memory.data_ptr(), *(p.address for p in places)))

    def _write_script(
        self,
        device: Device,
        build: ChunkBuild,
        strides: tuple[tuple[int, int], ...],
        steps: int,
        batch: int,
        given: bool,
    ) -> tuple[Script, int]:
        """The script, and the bytes of its working memory. Its memories are the alarms, that
        working memory, and then the streams."""
        if build not in self._loaded:
            fitted = [self.fitted(cuts, build) for cuts in self.source.kernels]
            self._loaded[build] = [(f.kernel, device.load_triton(f.compiled)) for f in fitted]
        chunks, size, launches = -(-steps // self.work.now.size), 0, []
        buffers = [(within(2 + n), tick, row) for n, (tick, row) in enumerate(strides)]
        for dtype, tick in self.source.working.items():
            buffers.append((within(1, size), tick, tick * chunks))
            size += batch * chunks * tick * BYTES[dtype]
        for kernel, function in self._loaded[build]:
            blocks = kernel.blocks * batch * (1 if kernel.is_sequential else chunks)
            arguments = [number for n in kernel.buffers for number in buffers[n]]
            launches.append(Launch(function, (blocks, 1), [within(0), steps, given, *arguments]))
        return Script(device, launches), size
