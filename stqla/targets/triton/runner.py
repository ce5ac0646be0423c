"""Chooses between a chunk program's Triton kernels and its batched products."""

from collections.abc import Sequence
from functools import partial

import torch

from stqla.schedule.signature import Role
from stqla.step.value import count
from stqla.targets.binder import DTYPES
from stqla.targets.cuda.device import Device
from stqla.targets.internals import reinterpret
from stqla.targets.triton import trust
from stqla.targets.triton.batched import Batched, Invocation, Located
from stqla.targets.triton.jit import DeviceLimits
from stqla.targets.triton.kernels import ChunkCode
from stqla.targets.triton.launcher import ChunkBuild, ChunkKernels
from stqla.targets.triton.trial import trial_results

FALLBACK = "runs this layer's chunks as slower batched products"


class MemoryRunner:
    def __init__(self, code: ChunkCode, device: Device) -> None:
        self.device, limits = device, DeviceLimits(device.capability, device.shared_bytes)
        self.work, self.batched, self.kernels = code.work, Batched(code.work), None
        if code.source and trust.can_run(limits.capability):
            self.kernels = ChunkKernels(code.work, code.source, limits, code.half)
        streams = enumerate(code.work.streams)
        self._totals = {n: ref for n, (ref, _) in streams if ref.role is Role.TOTAL}
        self._trusted: set[ChunkBuild] = set()

    def row_bytes(self, route: str | None) -> int:
        """The bytes that a run allocates, for each step and row."""
        chosen = self.kernels if self.kernels and route != "batched" else self.batched
        parts = sum(ref.row_bytes for ref in self._totals.values()) // self.work.now.size
        return chosen.row_bytes + parts

    def run(self, places: Sequence[Located], call: Invocation, route: str | None) -> None:
        """Each chunk writes its own part of a total, and those parts are then added up."""
        chunks, own = -(-call.steps // self.work.now.size), [*places]
        for n, ref in self._totals.items():
            shape = chunks, call.batch, count(ref.axes)
            parts = places[n].memory.new_empty(shape, dtype=DTYPES[ref.dtype])
            own[n] = Located(parts, 0, *parts.stride()[:2])
        self._run(own, call, route)
        for n in self._totals:
            (memory, start, _, row), parts = places[n], own[n].memory
            skipped = start // parts.itemsize
            rows = reinterpret(memory.view(parts.dtype), parts.shape[1:], (row, 1), skipped)
            torch.sum(parts, 0, out=rows)

    def _run(self, places: Sequence[Located], call: Invocation, route: str | None) -> None:
        kernels = None if route == "batched" else self.kernels
        if route == "triton" and not kernels:
            raise RuntimeError("chunks were forced onto Triton, which cannot run this call")
        if kernels:
            build = kernels.build_for(places)
            trusted = route == "triton" or build in self._trusted
            if trusted or self._passes(kernels, build, call.alarms.device):
                return kernels.run(self.device, build, places, call)
        return self.batched.run(places, call)

    def _passes(self, kernels: ChunkKernels, build: ChunkBuild, device: torch.device) -> bool:
        fast = partial(trial_results, self.work, device, partial(kernels.run, self.device, build))
        slow = partial(trial_results, self.work, device, self.batched.run)
        if trust.agrees(fast, slow, build.precision, FALLBACK):
            self._trusted.add(build)
        else:
            self.kernels = None
        return bool(self.kernels)
