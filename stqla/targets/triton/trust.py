"""Decides whether Triton's kernels may run.

Some releases of Triton are reported to give wrong results on some devices. So kernels are trusted
only once they have agreed with a slower route, on the device that will run them.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from stqla.targets.triton import jit

LEAST_CAPABILITY = 80  # Earlier tensor cores have neither TF32 nor bfloat16.
AGREEMENT = {"tf32x3": 1e-3, "tf32": 5e-2}  # as a share of a result's norm
NOISE = 1e-6  # allowed in each entry, since a result that should be 0 is nothing but rounding
SCALES = (1, 0.5, 0.1, 0.01)  # of the made-up data. A later one is for a cell that blows up.

TrialRun = Callable[[float], list[Tensor]]
"""Runs one route on made-up data of the given scale, and returns its results."""


def can_run(capability: int) -> bool:
    return capability >= LEAST_CAPABILITY and jit.is_installed()


def product_precision(half: bool) -> str:
    """How Triton multiplies float32. Three TF32 products are about as exact as one in float32."""
    # This attribute answers for both of PyTorch's ways to allow TF32.
    return "tf32" if half or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def agrees(kernels: TrialRun, slower: TrialRun, precision: str, fallback: str) -> bool:
    """Whether the two routes give the same results. If they do not, it warns that stqla takes the
    `fallback`. It waits for the device."""
    for scale in SCALES:
        expected = slower(scale)
        if all(result.norm().isfinite() for result in expected):
            break
    try:
        pairs = zip(kernels(scale), expected, strict=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Its compiler raises many kinds.
        reason = f"Triton failed with {type(error).__name__}: {error}"
    else:
        share = AGREEMENT[precision]
        if all((a - b).norm() <= share * b.norm() + NOISE * b.numel() ** 0.5 for a, b in pairs):
            return True
        reason = "Triton's kernels gave other results than PyTorch's products"
    warnings.warn(f"stqla {fallback}. {reason}", stacklevel=1)
    return False
