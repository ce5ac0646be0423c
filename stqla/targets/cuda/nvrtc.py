"""Compiles CUDA source with the NVRTC library that PyTorch's wheels bring. It needs no GPU."""

from importlib import import_module
from typing import Any

OPTIONS = (
    "--std=c++17",
    # NVRTC might fuse a product with a sum in one copy of a step and not in another, and backward's
    # replay would then differ from the forward run.
    "--fmad=false",
    # In float32 the quick forms are within 2 ulps over the whole range, and have no branches.
    "--prec-div=false",
    "--prec-sqrt=false",
)


def bindings(name: str) -> Any:
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        advice = "install `cuda-bindings` for PyTorch's CUDA version, or use backend='reference'"
        raise RuntimeError(f"the CUDA kernels need `cuda.bindings`: {advice}") from error


def version() -> tuple[int, int]:
    return bindings("nvrtc").nvrtcVersion()[1:]


def compile_for(source: str, capability: int, *options: str) -> tuple[bytes, str]:
    """An image for a device of this compute capability, such as 90, and the compiler's log.

    It is machine code if NVRTC knows the device, and otherwise PTX for the driver to finish.
    """
    nvrtc = bindings("nvrtc")

    def call(name: str, *args: Any) -> Any:
        status, *results = getattr(nvrtc, name)(*args)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def read(what: str) -> bytes:
        buffer = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    older = [each for each in call("nvrtcGetSupportedArchs") if each <= capability]
    if not older:
        raise RuntimeError(f"this NVRTC is too new for compute capability {capability / 10}")
    exact = capability in older
    architecture = f"--gpu-architecture={'sm' if exact else 'compute'}_{max(older)}"
    flags = [flag.encode() for flag in (architecture, *OPTIONS, *options)]
    program = call("nvrtcCreateProgram", source.encode(), b"stqla.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"nvrtcCompileProgram failed with {status.name}:\n{log}")
        return read("CUBIN" if exact else "PTX"), log
    finally:
        call("nvrtcDestroyProgram", program)
