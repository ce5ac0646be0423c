"""A GPU made of the host. The real launcher runs on CPU tensors, down to its calls of the driver,
which end up here: modules are compiled by g++, and launches run through warps.cpp."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from stqla.runtime import compiled, engine, routine
from stqla.targets.cuda import backend as cuda
from stqla.targets.cuda import device, nvrtc

HERE = Path(__file__).parent
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
KERNEL = re.compile(r"(\w+)\(const Fields<(\d+)> fields\)")


def require(found, tool):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {tool}")


def require_bindings():
    require(find_spec("cuda") and find_spec("cuda.bindings"), "cuda-bindings")


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="stqla-host-")


def _build(source, *flags):
    handle, path = tempfile.mkstemp(".so", dir=_folder().name)
    os.close(handle)
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", *flags, "-xc++", "-", "-o", path]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000]
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


@cache
def _warps():
    launch = _build((HERE / "warps.cpp").read_text(), "-O1", "-fcf-protection=none").launch
    launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 3 + [ctypes.c_bool]
    launch.restype = ctypes.c_bool
    return launch


_libraries = {}  # for each source that has been compiled: its library, and its prefix there


def _compile(sources):
    """Several modules in one run of the compiler."""
    _warps()
    parts, prefixes = [(HERE / "shim.h").read_text()], {}
    for source in sources:
        prefixes[source] = prefix = f"module{len(_libraries) + len(prefixes)}"
        parts += ["namespace {", f"namespace {prefix} {{", source.replace('extern "C" ', ""), "}}"]
        for name, count in KERNEL.findall(source):
            assert 8 * int(count) <= 4096, "too many bytes of arguments"
            call = f"{prefix}::{name}(*({prefix}::Fields<{count}>*)at[0]);"
            parts.append(f'extern "C" void {prefix}_{name}(void** at) {{ {call} }}')
    checks = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"] * SANITIZED
    library = _build("\n".join(parts), "-O0", "-pipe", "-ffp-contract=off", *checks)
    _libraries.update({source: (library, prefix) for source, prefix in prefixes.items()})


class Driver:
    """Stands in for `cuda.bindings.driver`, and holds its caller to the driver's rules."""

    def __init__(self):
        self.real = nvrtc.bindings("driver")
        self.CUstream, self.CUdevice_attribute = self.real.CUstream, self.real.CUdevice_attribute
        self.processors, self.descending, self.executes = 2, False, True
        self.initialised = False
        self.stream = 0  # PyTorch's current one
        self.failures = {}  # the status that a function is to return
        self.calls, self.launches, self.modules, self.functions = [], [], [], []
        self.local, self.lock = threading.local(), threading.Lock()

    @property
    def contexts(self):
        """This thread's stack. A device's primary context is its ordinal plus one."""
        return self.local.__dict__.setdefault("contexts", [])

    def __getattr__(self, name):
        assert hasattr(self.real, name), f"the bindings have no {name}"
        function = getattr(type(self), "_" + name)

        def call(*args):
            self.initialised |= name == "cuInit"
            assert self.initialised
            self.calls.append(name)
            if name in self.failures:
                return (self.failures[name],)
            result = function(self, *args)
            return (self.real.CUresult.CUDA_SUCCESS, *[result] * (result is not None))

        return call

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, ordinal):
        return self.real.CUdevice(ordinal or 0)

    def _cuDeviceGetAttribute(self, attribute, handle):
        return {"MAJOR": 9, "MINOR": 0, "COUNT": self.processors}[attribute.name[-5:]]

    def _cuDeviceTotalMem(self, handle):
        return 80 << 30

    def _cuDevicePrimaryCtxRetain(self, handle):
        return self.real.CUcontext(int(handle) + 1)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return self.real.CUcontext(self.contexts.pop())

    def _cuModuleLoadData(self, image):
        self.modules.append((self.contexts[-1], image.decode()))
        return self.real.CUmodule(len(self.modules))

    def _cuModuleGetFunction(self, module, name):
        context, source = self.modules[int(module) - 1]
        assert self.contexts[-1] == context and name.decode() in dict(KERNEL.findall(source))
        self.functions.append((context, source, name.decode()))
        return self.real.CUfunction(len(self.functions))

    def _cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, at, extra):
        context, source, name = self.functions[int(function) - 1]
        assert self.contexts[-1] == context
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < threads <= 128
        assert (z, ty, tz, shared, extra) == (1, 1, 1, 0, 0) and type(at) is int
        self.launches.append(SimpleNamespace(name=name, x=x, y=y, stream=int(stream)))
        if not self.executes:
            return
        with self.lock:
            if source not in _libraries:
                _compile({each: None for _, each in self.modules if each not in _libraries})
            library, prefix = _libraries[source]
            kernel = getattr(library, f"{prefix}_{name}")
            assert _warps()(kernel, at, x, y, threads, self.descending), "a warp diverged"


@contextmanager
def simulated():
    """Within this, CPU tensors take the CUDA path, and fresh memory is full of NaNs."""
    require(shutil.which("g++"), "g++")
    require_bindings()
    driver, empty = Driver(), torch.empty

    def poisoned(*args, **options):
        tensor = empty(*args, **options)
        if tensor.numel() and driver.executes and type(tensor) is torch.Tensor:
            tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    def current_stream(device):
        return SimpleNamespace(cuda_stream=driver.stream)

    def forget():
        device.device_for.cache_clear()
        routine.routine_named.cache_clear()

    with ExitStack() as stack:
        for owner, name, value in [
            (compiled, "backend", lambda kind: cuda),
            (engine, "backend", lambda kind: cuda),
            (engine, "_widens", lambda dtype, device: False),
            (nvrtc, "bindings", lambda name: driver),
            (nvrtc, "compile_for", lambda source, capability: (source.encode(), "")),
            (torch.cuda, "current_stream", current_stream),
            (torch, "empty", poisoned),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        forget()
        stack.callback(forget)
        yield driver
