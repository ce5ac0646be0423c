"""What a GPU's call costs the host. It needs no GPU: the driver and the products do nothing."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

import stqla
from stqla.runtime import routine
from stqla.targets.cuda import device, library
from stqla.targets.triton import jit

from ..contest import timed

BATCH, WIDTH = 8, 64
H100 = {"capability": 90, "processors": 132, "shared_bytes": 227 << 10, "memory": 80 << 30}


class IdleDevice(device.Device):
    """It takes launches through the real native loop, up to the call to the driver."""

    def __init__(self, launch):
        vars(self).update(H100, device=torch.device("cuda", 0), context=0)
        idle = ctypes.CDLL(None).fegetround  # It takes no time, and returns 0 as a success does.
        functions = idle, idle, launch or idle
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
        self._issue = device.ISSUE(device._issuer(*addresses).addresses["issue"])

    def functions(self, source, names):
        return dict.fromkeys(names, device.Function(0))


@contextmanager
def idling(launch=None, multiply=lambda *_, beta: None):
    """Within this, modules on the CPU take the GPU's path. None of them may outlive it."""
    with (
        patch.dict(routine.DEVICES, cpu=routine.DEVICES["cuda"]),
        patch.dict(routine._routines, clear=True),
        patch.dict(routine._loaded, clear=True),
        patch.dict(library.MULTIPLIERS, dict.fromkeys(library.MULTIPLIERS, multiply)),
        patch.object(device, "Device", lambda _: IdleDevice(launch)),
        patch.object(device, "current_stream", lambda index: 0),
        patch.object(jit, "is_installed", lambda: False),
    ):
        device.device_for.cache_clear()
        yield
    device.device_for.cache_clear()


def work_of(name, mode):
    rnn, x = stqla.compile(name, WIDTH, WIDTH), torch.zeros(32, BATCH, WIDTH)
    if mode == "training":
        leaves, seed = [x.requires_grad_(), *rnn.parameters()], torch.zeros_like(x)
        return lambda: torch.autograd.grad(rnn(x)[0], leaves, seed)
    rnn.requires_grad_(False)
    if mode == "inference":
        return partial(rnn, x)
    return partial(rnn.step, x[0], rnn.initial_state(BATCH))


def counts_of(name, mode):
    counts = Counter(launches=0, products=0)
    launch = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: counts.update(["launches"]) or 0)
    with idling(launch, lambda *_, beta: counts.update(["products"])):
        work_of(name, mode)()
    return counts


def launches(run, cell, mode):
    with idling():
        seconds = timed({mode: work_of(cell, mode)}, run.seconds)[mode]
    return {**counts_of(cell, mode), "host, µs": 1e6 * seconds}
