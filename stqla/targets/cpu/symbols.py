"""Finds the functions that compiled code calls and does not define."""

import ctypes
import sys
from functools import cache

import torch

C_LIBRARY = (
    *("sin", "sinf", "cos", "cosf", "tan", "tanf", "fmod", "fmodf"),  # for huge arguments
    *("memcpy", "memmove", "memset"),  # LLVM may add calls to these.
)


@cache
def outside_symbols() -> dict[str, int]:
    if sys.platform == "win32":
        # A function with over a page of stack has `__chkstk` touch each page in turn.
        libraries = {
            "torch_cpu.dll": ["torch_parallel_for"],
            "ucrtbase.dll": C_LIBRARY,
            "ntdll.dll": ["__chkstk"],
        }
    else:
        # A search of PyTorch's extension covers the libraries that it depends on.
        libraries = {torch._C.__file__: ["torch_parallel_for", *C_LIBRARY]}
    return {
        name: ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        for library, names in libraries.items()
        for name in names
    }
