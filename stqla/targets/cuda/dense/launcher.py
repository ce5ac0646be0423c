"""Compiles a dense loop's kernels for a device, and chooses among them."""

from typing import Any, NamedTuple

from stqla.schedule.plan import Loop
from stqla.targets.cuda.dense.kernels import LoopCode, LoopKernel, Tries
from stqla.targets.cuda.grid import LoopWay
from stqla.targets.triton import jit
from stqla.targets.triton.launcher import DeviceLimits

SMALL_SPILL = 256  # bytes for each thread, which cost less than a launch at each step
# Multiplications in a step, from which a library's better products outweigh its further launches.
LIBRARY_WORK = 1 << 30


class Build(NamedTuple):
    """What a loop's kernels are compiled for, besides the device."""

    tile: int | None  # of the kernels for each step, or None for the one that takes all steps
    precision: str  # of the products in float32
    aligned: bool  # whether the call's fields are the multiples that the kernels hope for


class Fitted(NamedTuple):
    spilled: int  # bytes
    kernel: LoopKernel
    compiled: Any


class LoopKernels:
    def __init__(self, code: LoopCode, limits: DeviceLimits, processors: int) -> None:
        self.code, self.limits, self.processors = code, limits, processors

    def choices(self, batch: int, precision: str, way: LoopWay | None) -> list[int | None]:
        """The tiles of the builds that may fit, from the fastest."""
        code = self.code
        copies = 2 if precision == "tf32x3" else 1  # Each weight is held as two parts.
        may_hold = code.whole and copies * code.held_bytes < self.limits.shared_bytes
        if way:
            return [self._tile_for(batch)] if way == "steps" else [None] * bool(may_hold)
        if may_hold:
            return [None, self._tile_for(batch)]
        return [self._tile_for(batch)] * (code.multiplications * batch <= LIBRARY_WORK)

    def _tile_for(self, batch: int) -> int:
        """The smallest whose blocks all run at once. More of them would only read more."""
        *smaller, _ = self.code.steps
        for tile, loop in enumerate(smaller):
            blocks = (kernel.blocks_for(batch) for kernel, *_ in loop.body if kernel.rows > 1)
            if max(blocks) <= self.processors:
                return tile
        return len(smaller)

    def built(self, build: Build) -> Loop[Fitted] | None:
        """None if they do not fit. The kernel for all steps runs as a loop's `enter` does."""
        if build.tile is None:
            whole = self._fitted(self.code.whole, build)
            return Loop([whole], [], []) if whole and whole.spilled <= SMALL_SPILL else None
        loop = self.code.steps[build.tile]
        parts = (loop.enter, loop.body, loop.leave)
        found = [[self._fitted(tries, build) for tries in part] for part in parts]
        return Loop(*found) if all(map(all, found)) else None  # type: ignore[arg-type]

    def _fitted(self, tries: Tries, build: Build) -> Fitted | None:
        def compiled(kernel: LoopKernel, setting: jit.Setting) -> Any:
            formals = [f if build.aligned else f._replace(multiple=1) for f in kernel.formals]
            options = build.precision, setting, self.limits.capability
            return jit.compile_for(kernel.text, kernel.name, formals, *options)

        each = ((k, compiled(k, setting)) for setting in tries[0].settings for k in tries)
        found = jit.fitted(each, self.limits.shared_bytes)
        return Fitted(*found) if found else None
