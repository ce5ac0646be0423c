"""A GPU made of the host. The real launcher runs on CPU tensors, NVRTC compiles its kernels, and
the real bindings hand the PTX to the stand-in of driver.py."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from stqla.runtime import routine
from stqla.targets.cuda import device, nvrtc
from stqla.targets.cuda.launcher import CudaCall
from stqla.targets.triton import jit
from tests.cuda.driver import Driver, install

compile_once = cache(nvrtc.compile_for)


def require(found, tool):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {tool}")


def require_nvrtc():
    """Returns its version."""
    require(find_spec("cuda") and find_spec("cuda.bindings"), "cuda-bindings")
    try:
        return nvrtc.bindings("nvrtc").nvrtcVersion()[1:]
    except RuntimeError:
        require(False, "NVRTC")


def has_real_driver():
    require(shutil.which("g++"), "g++")
    require_nvrtc()
    return not install()


@contextmanager
def standing_in():
    """Within this, the bindings reach a new `Driver`. Kernels may touch only the live tensors whose
    addresses were taken, and fresh memory is full of NaNs."""
    if has_real_driver():
        pytest.skip("runs in another process, since this one has the real driver")
    driver, data_ptr = Driver(), torch.Tensor.data_ptr

    def poisoned(empty, *args, **options):
        tensor = empty(*args, **options)
        if tensor.numel() and driver.executes and type(tensor) is torch.Tensor:
            tensor.untyped_storage().fill_(255)
        return tensor

    def noted(tensor):
        storage = tensor.untyped_storage()
        driver.storages[id(storage)] = storage
        return data_ptr(tensor)

    with (
        patch.object(Driver, "current", driver),
        patch.object(torch, "empty", partial(poisoned, torch.empty)),
        patch.object(torch, "empty_strided", partial(poisoned, torch.empty_strided)),
        patch.object(torch.Tensor, "data_ptr", noted),
        patch.object(device, "current_stream", lambda index: driver.stream),
    ):
        yield driver
    assert not driver.faults


@contextmanager
def simulated():
    """Within this, CPU tensors take the CUDA path. Nothing else patches stqla's internals."""

    def compile_for(source, capability):
        options = ["--Ofast-compile=mid"] * (driver.hurried and require_nvrtc() >= (12, 9))
        return (
            compile_once(source, capability, *options) if driver.executes else (source.encode(), "")
        )

    def launch(call, tensors, real=CudaCall.launch):
        """A missing state has the address of its final state, which kernels load and then discard.
        It gets memory of its own here, since that harmless load would count as a race."""
        for slot in call.missing:
            final = tensors[slot]
            tensors[slot] = torch.empty_strided(final.shape, final.stride(), dtype=final.dtype)
        real(call, tensors)

    def forget():
        device.device_for.cache_clear()
        routine._routines.clear()
        routine._loaded.clear()

    with standing_in() as driver, ExitStack() as stack:
        for owner, name, value in [
            (device, "cached", lambda key, build: build()),
            (device, "Device", lambda _, real=device.Device: real(torch.device("cuda", 0))),
            (CudaCall, "launch", launch),
            (nvrtc, "compile_for", compile_for),
            (jit, "is_installed", lambda: driver.has_triton),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(patch.dict(routine.DEVICES, cpu=routine.DEVICES["cuda"]))
        forget()
        stack.callback(forget)
        yield driver
