"""Runs plans on NVIDIA GPUs."""

import torch
from torch import Tensor

from stqla.schedule.partition import lane_of, rank_axes
from stqla.schedule.plan import BYTES, Plan, Target
from stqla.step.program import Program
from stqla.targets.cuda.driver import CudaProgram
from stqla.targets.cuda.frame import WARP
from stqla.targets.cuda.grid import forcing
from stqla.targets.cuda.launcher import Runner
from stqla.targets.cuda.printer import print_module

__all__ = ["Runner", "empty", "forcing", "source", "target"]


def target(dtype: str, program: Program) -> Target:
    """A task is one vector wide. In half precision a thread takes two coordinates, so that a warp
    still moves 128 bytes at once, unless a matrix state needs the registers."""
    m, ranking = program.m, rank_axes(program)
    if matrices := [past for past in program.states if len(past.axes) > 1]:
        # What a thread holds is at most the state's longest axis across the lanes.
        held = max(m.sizes[a] for p in matrices for a in p.axes if a != lane_of(p.axes, ranking))
        return Target(dtype, WARP, 1, 1, 16 if held <= 32 else 8)
    # The backward sweep holds an interval's loads and states in registers.
    streams = [v for v in program.values if v.op in ("input", "linear", "past") and v.axes]
    light = dtype == "f32" and len(streams) + len(program.outputs) <= 5
    return Target(dtype, WARP * max(4 // BYTES[dtype], 1), 1, 1, 16 if light else 8)


def source(plans: dict[str, Plan]) -> str:
    return print_module(k for name, plan in plans.items() for k in CudaProgram(plan, name).kernels)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
