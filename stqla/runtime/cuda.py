"""What a program may set about the GPU's kernels."""

from stqla.targets.cuda.grid import forcing

__all__ = ["forcing"]
