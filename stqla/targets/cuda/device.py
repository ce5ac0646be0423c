"""Every call to the CUDA driver. None of them waits for the device."""

import ctypes
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stqla.cache import cached
from stqla.targets.cpu.jit import MachineCode, compile_module, host_key
from stqla.targets.cuda import nvrtc
from stqla.targets.cuda.frame import WARP
from stqla.targets.internals import current_stream

# PyTorch calls its default stream 0, which the driver may take for each thread's own default.
LEGACY_STREAM = 1
NATIVE_CALLS = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel")
NATIVE_VERSION = 4000  # Those calls have had their present parameters since CUDA 4.0.
ISSUE = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3
)


class Function(NamedTuple):
    """A loaded kernel, and what each of its blocks takes."""

    handle: int
    threads: int = WARP
    shared_bytes: int = 0  # beyond what it declares
    parameters: int = 0  # A launch that has fewer arguments than this is padded with zeros.


class Device:
    """One GPU, in the context that PyTorch uses.

    A thread may have no context, as autograd's has none at first, or another device's. So each use
    makes this one current, and then leaves the thread as it was.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.api = device, nvrtc.bindings("driver")
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", device.index)

        def attribute(name: str) -> int:
            key = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call("cuDeviceGetAttribute", key, handle)

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.memory = self._call("cuDeviceTotalMem", handle)
        self.context = int(self._call("cuDevicePrimaryCtxRetain", handle))
        # Modules are never unloaded, since a captured graph may still launch their kernels.
        self._modules: dict[str | bytes, Any] = {}
        self._functions: dict[str, dict[str, Function]] = {}
        self._loading = threading.Lock()
        found = (
            self._call("cuGetProcAddress", n.encode(), NATIVE_VERSION, 0) for n in NATIVE_CALLS
        )
        self._issue = ISSUE(_issuer(*map(int, found)).addresses["issue"])

    def functions(self, source: str, names: Iterable[str]) -> dict[str, Function]:
        """The kernels of a text in CUDA C++."""
        found = self._functions.setdefault(source, {})
        if lacking := [name for name in names if name not in found]:
            with self._loaded(source) as module:
                found |= {name: Function(self._handle(module, name)) for name in lacking}
        return found

    def load_triton(self, compiled: Any) -> Function:
        """Loads a kernel that Triton has compiled. Triton's own launcher needs a C compiler and a
        return to Python for each launch, and may unload a kernel that a graph still uses."""
        name, needs = compiled.name, compiled.metadata
        # Triton adds parameters for working memory, which none of our kernels needs.
        if needs.global_scratch_size or needs.profile_scratch_size:
            raise RuntimeError(f"the kernel {name} asks for working memory of Triton's own")
        (declared,) = re.findall(rf"\.entry {name}\(([^)]*)\)", compiled.asm["ptx"])
        with self._loaded(compiled.asm["cubin"]) as module:
            handle = self._handle(module, name)
            key = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", self.api.CUfunction(handle), key, needs.shared)
        return Function(handle, needs.num_warps * WARP, needs.shared, declared.count(".param"))

    def issue(self, table: bytes, bases: bytes, steps: range) -> None:
        """Runs a `Script`. The driver copies all arguments before this returns."""
        stream = current_stream(self.device.index) or LEGACY_STREAM
        if status := self._issue(table, bases, stream, steps.start, steps.step, len(steps)):
            raise self._error("a launch", self.api.CUresult(status))

    @contextmanager
    def _loaded(self, code: str | bytes) -> Iterator[Any]:
        """The module of a source or of an image, with the context current."""
        with self._loading:
            self._call("cuCtxPushCurrent", self.api.CUcontext(self.context))
            try:
                if code not in self._modules:
                    image = code if isinstance(code, bytes) else self._compiled(code)
                    self._modules[code] = self._call("cuModuleLoadData", image)
                yield self._modules[code]
            finally:
                self._call("cuCtxPopCurrent")

    def _compiled(self, source: str) -> bytes:
        key = f"{nvrtc.version()} {self.capability} {source}"
        return cached(key, lambda: nvrtc.compile_for(source, self.capability)[0])

    def _handle(self, module: Any, name: str) -> int:
        return int(self._call("cuModuleGetFunction", module, name.encode()))

    def _call(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self.api, name)(*args)
        if status:
            raise self._error(name, status)
        return results[0] if results else None

    def _error(self, name: str, status: Any) -> RuntimeError:
        return RuntimeError(f"{name} failed on {self.device} with {status.name}")


@cache
def _issuer(*addresses: int) -> MachineCode:
    """The native loop of issue.template, linked to the driver's functions at these addresses."""
    text = Path(__file__).with_name("issue.template").read_text(encoding="utf-8")
    image = cached(f"issue {host_key()}", lambda: compile_module(text, level=2))
    return MachineCode([image], ["issue"], dict(zip(NATIVE_CALLS, addresses, strict=True)))


@cache
def device_for(device: torch.device) -> Device:
    return Device(device)
