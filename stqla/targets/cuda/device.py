"""Every call to the CUDA driver. None of them waits for the device."""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from stqla.cache import cached
from stqla.targets.cuda import nvrtc

LEGACY_STREAM = 1  # PyTorch's default stream is 0, which the bindings can be set to read otherwise


class Device:
    """One GPU, in the context that PyTorch uses. Within `with`, that context is current.

    A thread may have no context, as autograd's has none at first, or another device's.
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
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        # Modules are never unloaded, since a captured graph may still launch their kernels.
        self._modules: dict[str, Any] = {}
        self._loading = threading.Lock()

    def __enter__(self) -> None:
        self._call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: object) -> None:
        self._call("cuCtxPopCurrent")

    def functions(self, source: str, names: Iterable[str]) -> dict[str, Any]:
        with self._loading, self:
            if source not in self._modules:
                key = f"{nvrtc.version()} {self.capability} {source}"
                image = cached(key, lambda: nvrtc.compile_for(source, self.capability)[0])
                self._modules[source] = self._call("cuModuleLoadData", image)
            module = self._modules[source]
            return {
                name: self._call("cuModuleGetFunction", module, name.encode()) for name in names
            }

    def stream(self) -> Any:
        """PyTorch's current stream, for this thread and this device."""
        return self.api.CUstream(
            torch.cuda.current_stream(self.device).cuda_stream or LEGACY_STREAM
        )

    def launch(self, function: Any, x: int, y: int, threads: int, stream: Any, at: int) -> None:
        """`at` is the address of the arguments' addresses. They are copied before this returns."""
        (status,) = self.api.cuLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, at, 0)
        if status:
            raise self._error("cuLaunchKernel", status)

    def _call(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self.api, name)(*args)
        if status:
            raise self._error(name, status)
        return results[0] if results else None

    def _error(self, name: str, status: Any) -> RuntimeError:
        return RuntimeError(f"{name} failed on {self.device} with {status.name}")


@cache
def device_for(device: torch.device) -> Device:
    return Device(device)
