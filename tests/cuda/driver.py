"""A CUDA driver for the real bindings to call. It holds its caller to the driver's rules."""

import ctypes
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch

from tests.cuda.native import build
from tests.cuda.ptx import Module

# NVRTC knows no such devices, so the driver gets PTX, for sm_75 and sm_90, and not machine code.
TURING, HOPPER = 76, 91
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76  # attributes, from cuda.h
MAX_SHARED_MEMORY = 97
MAX_DYNAMIC_SHARED_SIZE = 8  # an attribute of a function
FREE_SHARED_BYTES = 48 << 10  # for which a function need not ask
INTERPRETED_SHARED_BYTES = 64 << 10  # that an interpreted kernel claims, so that it has to ask
SCRATCH_PARAMETERS = 2  # that Triton adds to a kernel's own
ILLEGAL_ADDRESS, UNKNOWN = 700, 999  # statuses, likewise
HANDLE = POINTER(c_void_p)
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceTotalMem": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [HANDLE, c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [HANDLE],
    "cuModuleLoadData": [HANDLE, c_char_p],
    "cuModuleGetFunction": [HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, HANDLE, HANDLE],
}

_parsed = cache(Module)


def library():
    return build("libcuda", "-Wl,-soname,libcuda.so.1")


@cache
def install():
    """Puts the stand-in under the bindings, unless the machine's own driver has that place."""
    torch.cuda.is_available()  # PyTorch looks for a driver only once, and must not find this one.
    try:
        loaded = ctypes.CDLL("libcuda.so.1")
    except OSError:
        loaded = ctypes.CDLL(library())
    if not hasattr(loaded, "stand_in_lookup"):
        return False
    c_void_p.in_dll(loaded, "stand_in_lookup").value = ctypes.cast(_lookup, c_void_p).value
    return True


@cache
def _callback(name):
    signature = ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])
    return signature(lambda *args: Driver.current.call(name, args) if Driver.current else UNKNOWN)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    name = name.decode()
    return ctypes.cast(_callback(name), c_void_p).value if name in SIGNATURES else None


class Driver:
    current = None  # the one that the bindings reach

    def __init__(self):
        self.capability, self.processors = HOPPER, 2
        self.descending, self.executes = False, True
        self.hurried = False  # whether NVRTC is to optimise less than it does for users
        self.has_triton = False  # It takes the interpreter, since Triton needs a real device.
        self.initialised = False
        self.stream = 0  # PyTorch's current one
        self.storages = WeakValueDictionary()  # all that kernels may touch
        self.failures = {}  # the status that a function is to return
        self.faults = []  # the rules that were broken
        self.calls, self.launches, self.modules, self.functions = [], [], [], []
        self.triton = {}  # by its image, each kernel that the interpreter runs
        self.allowed = {}  # the shared memory that each function has asked for
        self.local = threading.local()

    @property
    def contexts(self):
        """This thread's stack. A device's primary context is its ordinal plus one."""
        return self.local.__dict__.setdefault("contexts", [])

    def call(self, name, args):
        self.calls.append(name)
        try:
            assert self.initialised or name == "cuInit"
            return self.failures.get(name) or getattr(self, name)(*args) or 0
        except BaseException as error:  # It cannot pass through the bindings.
            traceback.print_exc()
            self.faults.append(repr(error))
            return UNKNOWN

    def interpreted(self, kernel, warps):
        """The `metadata` and the `asm` of an interpreted kernel, as if Triton had compiled it."""
        image = f"{kernel.name}({len(self.triton)})"
        self.triton[image] = kernel
        declared = ", ".join([".param"] * (len(kernel.parameters) + SCRATCH_PARAMETERS))
        needs = {"global_scratch_size": 0, "profile_scratch_size": 0}
        metadata = SimpleNamespace(shared=INTERPRETED_SHARED_BYTES, num_warps=warps, **needs)
        return metadata, {"cubin": image.encode(), "ptx": f".entry {kernel.name}({declared})"}

    def cuInit(self, flags):
        assert flags == 0
        self.initialised = True

    def cuDeviceGet(self, result, ordinal):
        result[0] = ordinal

    def cuDeviceGetAttribute(self, result, attribute, device):
        result[0] = {
            MULTIPROCESSOR_COUNT: self.processors,
            MAX_SHARED_MEMORY: 227 << 10,
            CAPABILITY_MAJOR: self.capability // 10,
            CAPABILITY_MINOR: self.capability % 10,
        }[attribute]

    def cuDeviceTotalMem(self, result, device):
        result[0] = 80 << 30

    def cuDevicePrimaryCtxRetain(self, result, device):
        result[0] = device + 1

    def cuCtxPushCurrent(self, context):
        assert context
        self.contexts.append(context)

    def cuCtxPopCurrent(self, result):
        result[0] = self.contexts.pop()

    def cuModuleLoadData(self, result, image):
        self.modules.append((self.contexts[-1], image.decode()))
        result[0] = len(self.modules)

    def cuModuleGetFunction(self, result, module, name):
        (context, text), name = self.modules[module - 1], name.decode()
        assert self.contexts[-1] == context and f"{name}(" in text
        self.functions.append((context, text, name))
        result[0] = len(self.functions)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert self.contexts[-1] == self.functions[function - 1][0]
        assert attribute == MAX_DYNAMIC_SHARED_SIZE and value <= 227 << 10
        self.allowed[function] = value

    def cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, at, extra):
        context, text, name = self.functions[function - 1]
        assert self.contexts[-1] == context
        assert 0 < x < 2**31 and 0 < y < 2**16 and (z, ty, tz) == (1, 1, 1) and not extra
        assert shared <= self.allowed.get(function, FREE_SHARED_BYTES)
        self.launches.append(SimpleNamespace(name=name, x=x, y=y, stream=stream))
        if kernel := self.triton.get(text):
            assert (threads, shared) == (32 * kernel.metadata.num_warps, kernel.metadata.shared)
            kinds = [c_int if p.type == "i32" else c_int64 for p in kernel.parameters]
            numbers = [
                kind.from_address(at[n]).value
                for n, kind in enumerate(kinds + [c_int64] * SCRATCH_PARAMETERS)
            ]
            assert not any(numbers[len(kinds) :])
            if self.executes:
                kernel.run((x, y, 1), numbers[: len(kinds)], stream)
            return
        assert 0 < threads <= 128 and not shared
        if self.executes:
            memory = [(each.data_ptr(), each.nbytes()) for each in self.storages.values()]
            _parsed(text).kernel(name).run(at[0], x, y, threads, memory, self.descending)
