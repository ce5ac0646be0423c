"""Peak memory, how it and time grow, and what dropped modules keep, as Linux reports them."""

import ctypes
import gc
import re
from pathlib import Path

import torch

import stqla

from ..contest import timed
from ..peers import libraries
from ..processes import in_fresh_process
from ..trials import trial_of, work_of

M_MMAP_THRESHOLD = -3  # an option of glibc's `mallopt`
MEASURABLE_MB = 1  # Less than this is lost in what the allocator already holds.
WARM_UP, DROPPED = 4, 12  # modules


def memory(run, cell, mode, shape):
    [peer] = libraries.PEERS[cell]
    ours, theirs = (in_fresh_process(_peak, cell, shape, mode, side) for side in (None, peer))
    return {"stqla, MB": ours, "peer": peer, "peer, MB": theirs}


def scaling(run, cell, shape):
    shapes = shape, shape._replace(time=10 * shape.time), shape._replace(batch=10 * shape.batch)
    times = timed({each: trial_of(cell, each).train for each in shapes}, 2 * run.seconds)
    peaks = {each: in_fresh_process(_peak, cell, each) for each in shapes}
    row = {"ms": 1000 * times[shape], "MB": peaks[shape]}
    row["time grows"] = max(times.values()) / times[shape]
    if peaks[shape] > MEASURABLE_MB:
        row["memory grows"] = max(peaks.values()) / peaks[shape]
    return row


def _peak(cell, shape, mode="training", peer=None):
    """How many MB one call adds to the resident memory at most, once all is compiled."""
    # Freed memory goes back to the system, or the call would hide in the leavings of earlier ones.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)

    def work_at(shape):
        trial = trial_of(cell, shape)
        if not peer:
            return work_of(trial, mode)
        return libraries.PEERS[cell][peer](trial)(trial.seeds[0] if mode == "training" else None)

    work = work_at(shape)
    work_at(shape._replace(time=4))()
    before = _resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return _megabytes("VmHWM") - before


def dropped(run, cell):
    count = 1 if run.tiny else DROPPED
    return {"modules": count, "MB kept for each": in_fresh_process(_kept, cell, count)}


def _kept(name, count):
    """The MB that stay for each module that was trained and dropped. No two are alike."""

    def use(widths):
        for width in widths:
            stqla.compile(name, width, width)(torch.randn(4, 2, width))[0].sum().backward()
            gc.collect()  # Garbage that waits would grow Python's heap once, by about 4 MB.
        return _resident()

    # The first ones load libraries, and are the widest, so that the heap has reached its full size.
    before = use(range(32 + count, 32 + count + WARM_UP))
    return (use(range(32, 32 + count)) - before) / count


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")
