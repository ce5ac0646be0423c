"""Refuses work that cannot fit in memory, before any of it is allocated."""

import os

import torch


def require_memory(needed: int, device: torch.device, work: str, advice: str) -> None:
    """Linux grants more memory than it has, and later kills the process with no message."""
    if device.type == "cuda":
        present = torch.cuda.get_device_properties(device).total_memory
    elif os.name == "posix":
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:  # Windows grants only what it has, so the allocation itself will fail.
        return
    if needed > present:
        raise ValueError(
            f"not enough memory: {work} needs at least {needed // 2**30:,} GiB, "
            f"and {device} has {present // 2**30:,} GiB; {advice}"
        )
