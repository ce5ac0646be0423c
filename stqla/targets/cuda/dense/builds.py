"""Compiles a dense loop's kernels for a device, and chooses among them."""

from typing import NamedTuple

from stqla.schedule.plan import Loop, unlooped
from stqla.targets.cuda.dense.kernels import LoopCode, LoopKernel, Tries
from stqla.targets.cuda.grid import LoopRoute
from stqla.targets.cuda.passes import map_loop
from stqla.targets.triton import jit
from stqla.targets.triton.jit import DeviceLimits, Fitted

SMALL_SPILL = 256  # bytes for each thread. Spilling so few costs less than a launch at each step.
# With more multiplications in a step, cuBLAS's better products outweigh its further launches.
LIBRARY_WORK = 1 << 30


class Build(NamedTuple):
    """What a loop's kernels are compiled for, besides the device."""

    tile: int | None  # of the kernels for each step, or None for the one that takes all steps
    precision: str  # of the products in float32
    aligned: bool  # whether each of the call's fields is a multiple of what its `Formal` says


class LoopKernels:
    def __init__(self, code: LoopCode, limits: DeviceLimits, processors: int) -> None:
        self.code, self.limits, self.processors = code, limits, processors

    def tiles(self, batch: int, precision: str, route: LoopRoute | None) -> list[int | None]:
        """The `tile` of each build that may fit, fastest first."""
        code = self.code
        copies = 2 if precision == "tf32x3" else 1  # Each weight is held as two parts.
        may_hold = code.whole and copies * code.held_bytes < self.limits.shared_bytes
        if route:
            return [self._tile_for(batch)] if route == "steps" else [None] * bool(may_hold)
        if may_hold:
            return [None, self._tile_for(batch)]
        return [self._tile_for(batch)] * (code.multiplications * batch <= LIBRARY_WORK)

    def _tile_for(self, batch: int) -> int:
        """The smallest tile whose blocks all run at once. More blocks would only read more."""
        *smaller, _ = self.code.steps
        for tile, loop in enumerate(smaller):
            blocks = (kernel.blocks_for(batch) for kernel, *_ in loop.body if kernel.rows > 1)
            if max(blocks) <= self.processors:
                return tile
        return len(smaller)

    def built(self, build: Build) -> Loop[Fitted[LoopKernel]] | None:
        """None if they do not fit. The kernel for all steps is launched once, as the `enter`."""
        if build.tile is None:
            whole = self._fitted(self.code.whole, build)
            return Loop([whole], [], []) if whole and whole.spilled <= SMALL_SPILL else None
        found: Loop = map_loop(
            lambda part: [self._fitted(tries, build) for tries in part], self.code.steps[build.tile]
        )
        return found if all(unlooped([found])) else None

    def _fitted(self, tries: Tries, build: Build) -> Fitted[LoopKernel] | None:
        def formals(kernel: LoopKernel) -> list[jit.Formal]:
            return [f if build.aligned else f._replace(multiple=1) for f in kernel.formals]

        candidates = ((k, formals(k), setting) for setting in tries[0].settings for k in tries)
        return jit.fitted(candidates, build.precision, self.limits)
