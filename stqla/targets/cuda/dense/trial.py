"""Runs a dense loop on its own, on made-up data, so that two routes can be compared."""

from collections.abc import Callable

import torch
from torch import Tensor

from stqla.schedule.chunks import PER_STEP
from stqla.schedule.ref import Ref
from stqla.schedule.signature import DESCRIBED_BY, Port, Role
from stqla.targets.binder import DTYPES, STANDARD
from stqla.targets.cuda.dense.kernels import LoopCode
from stqla.targets.cuda.grid import Forced
from stqla.targets.cuda.library import Action
from stqla.targets.cuda.script import bases_of
from stqla.targets.cuda.window import BoundWindow

STEPS = 3  # too few for differences in rounding to grow
ROWS = 35  # which fill several blocks, and a part of another
RESETS = 0.2  # the share of reset flags that are set
LEAST = 0.1  # of a vector's entries, since some vectors are sums of squares and some are divisors


def trial_results(
    like: BoundWindow, code: LoopCode, route: Callable[[BoundWindow], Action], scale: float
) -> list[Tensor]:
    """What the loop leaves in memory. The data depend only on `scale`, and not on the route."""
    signature, device, random = like.call.signature, like.call.device, torch.Generator("cpu")

    def zeros(port: Port) -> Tensor:
        shape = STANDARD.shape(port, signature, STEPS, ROWS)
        return torch.zeros(shape, dtype=DTYPES[port.dtype], device=device)

    tensors = [*map(zeros, signature.ports)]
    call = like.code.bind(tensors[: len(signature.reads)], STANDARD, False)
    window = BoundWindow(call, range(STEPS), tensors, (), Forced())
    memories = [*tensors, torch.zeros(window.length, dtype=window.dtype, device=device)]

    def entries(ref: Ref) -> Tensor:
        if ref.role in DESCRIBED_BY:
            return tensors[ref.slot]
        ticks = [] if ref.is_fixed else [(ROWS * (STEPS if ref.role in PER_STEP else 1), ref.pitch)]
        dimensions = [*ticks, *((axis.size, ref.stride(axis)) for axis in ref.axes), (1, 1)]
        return window.views.strided(ref, dimensions).of(memories).squeeze(-1)

    for ref in code.reads:
        place = entries(ref)
        uniform = torch.rand(place.shape, generator=random, dtype=torch.float32, device="cpu")
        if ref.role is Role.LENGTHS:
            place.copy_(1 + uniform * STEPS)
        elif ref.dtype == "bool":
            place.copy_(uniform < RESETS)
        elif ref.is_fixed and place.dim() > 1:
            place.copy_((2 * uniform - 1) * scale / max(place.shape) ** 0.5)
        else:
            place.copy_((LEAST + uniform) * scale)
    route(window)(memories, bases_of(*map(Tensor.data_ptr, memories)))
    return [entries(ref).to(torch.float32, copy=True) for ref in code.writes]
