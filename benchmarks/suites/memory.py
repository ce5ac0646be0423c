"""Peak memory, and what dropped modules keep. Memory is read as Linux reports it."""

import ctypes
import gc
import re
from pathlib import Path

import torch

import stqla
from stqla.measure import Shape, gradients

from .processes import in_fresh_process
from .settings import model_sizes, progress, trial_of
from .tables import Table

M_MMAP_THRESHOLD = -3
MEASURABLE_MB = 1  # Less than this is lost in what the allocator already holds.
WARM_UP = 4  # modules
NOTHING_MB = 0.1  # The same, for the mean over many modules.


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def _module(name, width):
    """A function from an input to an output, and its weights."""
    if name == "mambapy":
        from mambapy.mamba import MambaBlock, MambaConfig

        block = MambaBlock(MambaConfig(width, 1, d_state=model_sizes("mamba", width)["N"]))
        return lambda x: block(x.transpose(0, 1)).transpose(0, 1), [*block.parameters()]
    rnn = (
        torch.nn.LSTM(width, width) if name == "nn.LSTM" else trial_of(name, Shape(1, 1, width)).rnn
    )
    return lambda x: rnn(x)[0], [*rnn.parameters()]


def peak_megabytes(name, shape, training=True):
    """How far one call raises the resident memory, once all is compiled."""
    return_freed_memory()
    forward, weights = _module(name, shape.width)

    @torch.set_grad_enabled(training)
    def call(x, seed):
        y = forward(x.requires_grad_(training))
        if training:
            gradients([y], [seed], [x, *weights])

    x, seed = torch.randn(shape), torch.randn(shape)
    call(x[:4].clone(), seed[:4])
    return rise_in_megabytes(lambda: call(x, seed))


def return_freed_memory():
    """Otherwise a call would hide in the leavings of earlier ones."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)


def rise_in_megabytes(work):
    before = _resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return _megabytes("VmHWM") - before


def memory(settings):
    table = Table("Peak memory", "The rise in a fresh process's peak during one call.")
    cases = [("lstm", "nn.LSTM", True), ("lstm", "nn.LSTM", False), ("mamba", "mambapy", True)]
    for name, peer, training in settings.sample(cases):
        for shape in settings.shapes_or([Shape(512, 8, 256)]):
            progress("memory:", name, shape)
            ours, theirs = (
                in_fresh_process(peak_megabytes, each, shape, training) for each in (name, peer)
            )
            row = {
                "Cell": f"`{name}`",
                "Shape": shape,
                "Pass": "training" if training else "inference",
            }
            table.rows.append(row | {"stqla, MB": ours, "Peer": f"`{peer}`", "Peer, MB": theirs})
    return table


def kept_megabytes(name, count):
    """The memory that stays for each module that was trained and dropped. No two are alike."""

    def use(widths):
        for width in widths:
            stqla.compile(name, width, width)(torch.randn(4, 2, width))[0].sum().backward()
            gc.collect()  # Garbage that waits would grow Python's heap once, by about 4 MB.
        return _resident()

    # The first ones load libraries, and are the widest, so that the heap has reached its full size.
    before = use(range(32 + count, 32 + count + WARM_UP))
    return (use(range(32, 32 + count)) - before) / count


def dropped(settings):
    table = Table("Dropped modules", "The memory that stays after a module is collected.")
    count = 1 if settings.tiny else 24
    kept = in_fresh_process(kept_megabytes, "lstm", count)
    table.rows.append({"Cell": "`lstm`", "Modules dropped": count, "MB kept for each": kept})
    table.at_most("MB kept for each dropped module", NOTHING_MB, kept)
    return table
