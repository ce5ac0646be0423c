"""Chooses between a chunk program's Triton kernels and its batched products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stqla.graphs import reachable
from stqla.schedule.signature import Role
from stqla.step.value import Value, count
from stqla.targets.binder import DTYPES
from stqla.targets.cuda.device import Device
from stqla.targets.internals import reinterpret
from stqla.targets.triton import trust
from stqla.targets.triton.batched import Batched, Invocation, Located
from stqla.targets.triton.indexing import SCANS
from stqla.targets.triton.kernels import ALIGNED, ChunkCode
from stqla.targets.triton.launcher import DeviceLimits, Flavour, TritonKernels
from stqla.targets.triton.work import Work

TRIAL_CHUNKS, TRIAL_ROWS = 3.5, 2
RESETS = 0.01  # the share of a trial's flags that are set


class Runner:
    def __init__(self, code: ChunkCode, device: Device) -> None:
        self.device, limits = device, DeviceLimits(device.capability, device.shared_bytes)
        self.work, self.batched, self.kernels = code.work, Batched(code.work), None
        if code.source and trust.can_run(limits.capability):
            self.kernels = TritonKernels(code.work, code.source, limits, code.half)
        streams = enumerate(code.work.streams)
        self._totals = {n: ref for n, (ref, _) in streams if ref.role is Role.TOTAL}
        self._trusted: set[Flavour] = set()

    def row_bytes(self, way: str | None) -> int:
        """Of the memory that it allocates, for each step and row."""
        chosen = self.kernels if self.kernels and way != "batched" else self.batched
        parts = sum(ref.row_bytes for ref in self._totals.values()) // self.work.now.size
        return chosen.row_bytes + parts

    def run(self, places: Sequence[Located], call: Invocation, way: str | None) -> None:
        """Each chunk writes its own part of a total."""
        chunks, own = -(-call.steps // self.work.now.size), [*places]
        for n, ref in self._totals.items():
            shape = chunks, call.batch, count(ref.axes)
            parts = places[n].memory.new_empty(shape, dtype=DTYPES[ref.dtype])
            own[n] = Located(parts, 0, *parts.stride()[:2])
        self._run(own, call, way)
        for n in self._totals:
            (memory, start, _, row), parts = places[n], own[n].memory
            skipped = start // parts.itemsize
            rows = reinterpret(memory.view(parts.dtype), parts.shape[1:], (row, 1), skipped)
            torch.sum(parts, 0, out=rows)

    def _run(self, places: Sequence[Located], call: Invocation, way: str | None) -> None:
        kernels = None if way == "batched" else self.kernels
        if way == "triton" and not kernels:
            raise RuntimeError("chunks were forced onto Triton, which cannot run this call")
        if kernels:
            flavour = kernels.flavour(places)
            trusted = way == "triton" or flavour in self._trusted
            if trusted or self._passes(kernels, flavour, call.alarms.device):
                return kernels.run(self.device, flavour, places, call)
        return self.batched.run(places, call)

    def _passes(self, kernels: TritonKernels, flavour: Flavour, device: torch.device) -> bool:
        def tried(run: Callable, gate: float) -> list[Tensor]:
            trial = _Trial(self.work, gate, device)
            run(trial.places, trial.call)
            return trial.results()

        fast = partial(tried, partial(kernels.run, self.device, flavour))
        otherwise = "runs this layer's chunks as slower batched products"
        if trust.agrees(fast, partial(tried, self.batched.run), flavour.precision, otherwise):
            self._trusted.add(flavour)
        else:
            self.kernels = None
        return bool(self.kernels)


class _Trial:
    """The same made-up streams each time, on which a state neither fades at once nor blows up."""

    def __init__(self, work: Work, gate: float, device: torch.device) -> None:
        steps, self.work, self.gate = int(TRIAL_CHUNKS * work.now.size), work, gate
        alarms = torch.zeros(TRIAL_ROWS, dtype=torch.int64, device=device)
        self.call, self.random = Invocation(steps, TRIAL_ROWS, True, alarms), torch.Generator("cpu")
        scans = (value.args[0] for value in work.program.values if value.op in SCANS)
        self.gates = reachable(scans, lambda value: value.args)
        loaded, self.places = {n: value for value, n in work.loads.items()}, []
        for n, (ref, clock) in enumerate(work.streams):
            extent = 1 + sum((axis.size - 1) * stride for axis, stride in ref.layout)
            ticks = {"step": steps, "chunk": int(TRIAL_CHUNKS) + 1, "call": 1}[clock]
            memory = torch.zeros(
                ticks, TRIAL_ROWS, extent + -extent % ALIGNED, device="cpu", dtype=torch.float32
            )
            memory = self._filled(memory, loaded[n], ref.dtype) if n in loaded else memory
            memory = memory.to(device, DTYPES[ref.dtype])
            self.places.append(Located(memory, 0, *memory.stride()[:2]))

    def _filled(self, memory: Tensor, value: Value, dtype: str) -> Tensor:
        uniform = memory.uniform_(generator=self.random)
        if dtype == "bool":
            return uniform < RESETS
        if value in self.gates:
            return self.gate * (1 - uniform / self.work.now.size)
        signed = torch.where(uniform < 0.5, uniform - 1, uniform)
        return signed / self.work.key.size ** (0.5 * (self.work.key in value.axes))

    def results(self) -> list[Tensor]:
        written = self.places[len(self.work.loads) :]
        return [self.call.alarms.float(), *(place.memory.float() for place in written)]
