"""Runs a dense loop by its fastest route that fits the device, and that has proved right on it."""

from functools import cache, partial

from torch import Tensor

from stqla.codegen.frame import Field, port_fields
from stqla.schedule.plan import Loop
from stqla.targets.cuda.chunk import Chunk
from stqla.targets.cuda.dense.launcher import Build, Fitted, LoopKernels
from stqla.targets.cuda.dense.trial import tried
from stqla.targets.cuda.device import Device
from stqla.targets.cuda.driver import Dense
from stqla.targets.cuda.frame import START
from stqla.targets.cuda.grid import LoopWay
from stqla.targets.cuda.library import Action
from stqla.targets.cuda.script import FIRST_MEMORY, STEP, Argument, Launch, Relative, Script
from stqla.targets.triton import trust
from stqla.targets.triton.jit import VECTOR
from stqla.targets.triton.launcher import DeviceLimits

OTHERWISE = "runs this layer's loop as slower products and sweeps"


class LoopRunner:
    def __init__(self, job: Dense, device: Device) -> None:
        assert job.code
        self.job, self.code, self.device = job, job.code, device
        limits = DeviceLimits(device.capability, device.shared_bytes)
        self.kernels = LoopKernels(job.code, limits, device.processors)
        self._built = cache(self.kernels.built)
        self._trusted: set[Build] = set()
        self._failed = False

    def action(self, chunk: Chunk, way: LoopWay | None) -> Action:
        """It chooses at each call, since the precision and the addresses may change."""
        fields = _fields(chunk)
        multiples = {
            (fields[field], formal.multiple)
            for kernel in self.code.kernels
            for field, formal in zip(kernel.fields, kernel.formals, strict=True)
            if formal.multiple > 1
        }
        is_even = all((x.offset if isinstance(x, Relative) else x) % n == 0 for x, n in multiples)
        slots = sorted({x.base - FIRST_MEMORY for x, _ in multiples if isinstance(x, Relative)})
        chosen: dict[tuple[str, bool], Action] = {}

        def run(memories: list[Tensor], bases: bytes) -> None:
            aligned = is_even and not any(memories[slot].data_ptr() % VECTOR for slot in slots)
            key = trust.product_precision(self.code.half), aligned
            if key not in chosen:
                chosen[key] = self._choose(chunk, way, *key)
            chosen[key](memories, bases)

        return run

    def _choose(self, chunk: Chunk, way: LoopWay | None, precision: str, aligned: bool) -> Action:
        tiles = self.kernels.choices(chunk.call.batch, precision, way)
        builds = [Build(tile, precision, aligned) for tile in tiles]
        if way or (builds and self._passes(chunk, builds)):
            return self._launching(builds, chunk)
        return chunk.plain(self.job)

    def _passes(self, chunk: Chunk, builds: list[Build]) -> bool:
        """After one build has failed, no other is tried."""
        if self._trusted.isdisjoint(builds) and not self._failed:
            kernels = partial(tried, chunk, self.code, partial(self._launching, builds))
            slower = partial(tried, chunk, self.code, lambda trial: trial.plain(self.job))
            self._failed = not trust.agrees(kernels, slower, builds[0].precision, OTHERWISE)
            if not self._failed:
                self._trusted.add(self._fitting(builds)[0])
        return not self._trusted.isdisjoint(builds)

    def _fitting(self, builds: list[Build]) -> tuple[Build, Loop[Fitted]]:
        for build in builds:
            if loop := self._built(build):
                return build, loop
        raise RuntimeError("the loop's kernels do not fit a multiprocessor of this device")

    def _launching(self, builds: list[Build], chunk: Chunk) -> Action:
        (_, loop), fields = self._fitting(builds), _fields(chunk)
        order = chunk.window[:: -1 if chunk.call.signature.backwards else 1]

        def launch(fitted: Fitted) -> Launch:
            function, kernel = self.device.load_triton(fitted.compiled), fitted.kernel
            arguments = [fields[field] for field in kernel.fields]
            return Launch(function, (kernel.blocks_for(chunk.call.batch), 1), arguments)

        parts = (loop.enter, order[:1]), (loop.body, order), (loop.leave, order[-1:])
        scripts = [(Script(self.device, [*map(launch, p)]), steps) for p, steps in parts if p]

        def run(memories: list[Tensor], bases: bytes) -> None:
            for script, steps in scripts:
                script(bases, steps)

        return run


def _fields(chunk: Chunk) -> dict[Field, Argument]:
    ports = zip(port_fields(chunk.call.signature), chunk.ports, strict=True)
    return chunk.header | dict(ports) | {START: STEP}
