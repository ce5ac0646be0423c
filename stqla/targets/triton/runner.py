"""Chooses between a chunk program's Triton kernels and its batched products.

Some releases of Triton are reported to give wrong results on some devices. So kernels are trusted
only once they have agreed with the batched products, on the device that will run them.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from stqla.graphs import reachable
from stqla.step.value import Value
from stqla.targets.binder import DTYPES
from stqla.targets.cuda.device import Device
from stqla.targets.triton import jit
from stqla.targets.triton.batched import Batched, Invocation, Located
from stqla.targets.triton.indexing import SCANS
from stqla.targets.triton.kernels import ALIGNED, ChunkCode
from stqla.targets.triton.launcher import DeviceLimits, Flavour, TritonKernels
from stqla.targets.triton.work import Work

LEAST_CAPABILITY = 80  # Earlier tensor cores have neither TF32 nor bfloat16.
TRIAL_CHUNKS, TRIAL_ROWS = 3.5, 2
TRIAL_GATES = (1, 0.5, 0.1, 0.01)  # A later one is for a cell that adds or scales its gates.
AGREEMENT = {"tf32x3": 1e-3, "tf32": 5e-2}  # as a share of a result's norm
RESETS = 0.01  # the share of a trial's flags that are set


class Runner:
    def __init__(self, code: ChunkCode, device: Device) -> None:
        self.device, limits = device, DeviceLimits(device.capability, device.shared_bytes)
        self.work, self.batched, self.kernels = code.work, Batched(code.work), None
        if code.source and limits.capability >= LEAST_CAPABILITY and jit.is_installed():
            self.kernels = TritonKernels(code.work, code.source, limits, code.half)
        self._trusted: set[Flavour] = set()

    def row_bytes(self, way: str | None) -> int:
        """Of the memory that it allocates, for each step and row."""
        return (self.kernels if self.kernels and way != "batched" else self.batched).row_bytes

    def run(self, places: Sequence[Located], call: Invocation, way: str | None) -> None:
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
        for gate in TRIAL_GATES:
            expected = _Trial(self.work, gate, device)
            self.batched.run(expected.places, expected.call)
            if all(result.norm().isfinite() for result in expected.results()):
                break
        got = _Trial(self.work, gate, device)
        try:
            kernels.run(self.device, flavour, got.places, got.call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Its compiler raises many kinds.
            reason = f"Triton failed with {type(error).__name__}: {error}"
        else:
            pairs = zip(got.results(), expected.results(), strict=True)
            share = AGREEMENT[flavour.precision]
            if all((a - b).norm() <= share * b.norm() for a, b in pairs):
                self._trusted.add(flavour)
                return True
            reason = "Triton's kernels gave other results than PyTorch's products"
        self.kernels = None
        warnings.warn(
            f"stqla runs this layer's chunks as slower batched products. {reason}", stacklevel=1
        )
        return False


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
