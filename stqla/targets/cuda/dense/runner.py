"""Runs a dense loop by its fastest route that fits the device, and that has proved right on it."""

from functools import cache, partial

from torch import Tensor

from stqla.codegen.frame import Field, port_fields
from stqla.schedule.plan import Loop
from stqla.targets.cuda.dense.builds import Build, LoopKernels
from stqla.targets.cuda.dense.trial import trial_results
from stqla.targets.cuda.device import Device
from stqla.targets.cuda.frame import START
from stqla.targets.cuda.grid import LoopRoute
from stqla.targets.cuda.jobs import LoopJob
from stqla.targets.cuda.library import Action
from stqla.targets.cuda.script import FIRST_MEMORY, STEP, Argument, Launch, Relative, Script
from stqla.targets.cuda.window import BoundWindow
from stqla.targets.triton import trust
from stqla.targets.triton.jit import VECTOR, DeviceLimits, Fitted

FALLBACK = "runs this layer's loop as slower products and sweeps"


class LoopRunner:
    def __init__(self, job: LoopJob, device: Device) -> None:
        assert job.code
        self.job, self.code, self.device = job, job.code, device
        limits = DeviceLimits(device.capability, device.shared_bytes)
        self.kernels = LoopKernels(job.code, limits, device.processors)
        self._built = cache(self.kernels.built)
        self._trusted: set[Build] = set()
        self._failed = False

    def action(self, window: BoundWindow, route: LoopRoute | None) -> Action:
        """The action picks a build at each call, since PyTorch's TF32 setting and the alignment of
        the tensors may change between calls."""
        fields = _fields(window)
        multiples = {
            (fields[field], formal.multiple)
            for kernel in self.code.kernels
            for field, formal in zip(kernel.fields, kernel.formals, strict=True)
            if formal.multiple > 1
        }
        offsets_aligned = all(
            (x.offset if isinstance(x, Relative) else x) % n == 0 for x, n in multiples
        )
        slots = sorted({x.base - FIRST_MEMORY for x, _ in multiples if isinstance(x, Relative)})
        chosen: dict[tuple[str, bool], Action] = {}

        def run(memories: list[Tensor], bases: bytes) -> None:
            aligned = offsets_aligned and not any(
                memories[slot].data_ptr() % VECTOR for slot in slots
            )
            key = trust.product_precision(self.code.half), aligned
            if key not in chosen:
                chosen[key] = self._choose(window, route, *key)
            chosen[key](memories, bases)

        return run

    def _choose(
        self, window: BoundWindow, route: LoopRoute | None, precision: str, aligned: bool
    ) -> Action:
        tiles = self.kernels.tiles(window.call.batch, precision, route)
        builds = [Build(tile, precision, aligned) for tile in tiles]
        if route or (builds and self._passes(window, builds)):
            return self._launching(builds, window)
        return window.plain(self.job)

    def _passes(self, window: BoundWindow, builds: list[Build]) -> bool:
        """Whether the first of the builds that fits is trusted. It gets a trial if it has had
        none, unless another build has failed one."""
        if self._trusted.isdisjoint(builds) and not self._failed:
            kernels = partial(trial_results, window, self.code, partial(self._launching, builds))
            slower = partial(trial_results, window, self.code, lambda trial: trial.plain(self.job))
            self._failed = not trust.agrees(kernels, slower, builds[0].precision, FALLBACK)
            if not self._failed:
                self._trusted.add(self._fitting(builds)[0])
        return not self._trusted.isdisjoint(builds)

    def _fitting(self, builds: list[Build]) -> tuple[Build, Loop[Fitted]]:
        for build in builds:
            if loop := self._built(build):
                return build, loop
        raise RuntimeError("the loop's kernels do not fit a multiprocessor of this device")

    def _launching(self, builds: list[Build], window: BoundWindow) -> Action:
        (_, loop), fields, order = self._fitting(builds), _fields(window), window.order

        def launch(fitted: Fitted) -> Launch:
            function, kernel = self.device.load_triton(fitted.compiled), fitted.kernel
            arguments = [fields[field] for field in kernel.fields]
            return Launch(function, (kernel.blocks_for(window.call.batch), 1), arguments)

        parts = (loop.enter, order[:1]), (loop.body, order), (loop.leave, order[-1:])
        scripts = [(Script(self.device, [*map(launch, p)]), steps) for p, steps in parts if p]

        def run(memories: list[Tensor], bases: bytes) -> None:
            for script, steps in scripts:
                script(bases, steps)

        return run


def _fields(window: BoundWindow) -> dict[Field, Argument]:
    ports = zip(port_fields(window.call.signature), window.ports, strict=True)
    return window.header | dict(ports) | {START: STEP}
