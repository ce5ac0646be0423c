"""Lets a forked child run on PyTorch's threads.

GNU OpenMP keeps its threads between calls. A child inherits the record of them but not the threads,
and would wait for them for ever. So they are dismissed before a fork, and each process starts new
ones when it next needs them. Other OpenMP runtimes see to this themselves.
"""

import ctypes
import os
import sys

_PAUSE_SOFT = 1  # omp_pause_soft, which keeps settings such as the number of threads


def _dismiss_threads() -> None:
    # A search of PyTorch's extension covers its OpenMP runtime, if it was built with one.
    if extension := sys.modules.get("torch._C"):
        pause = getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None)
        if pause:
            pause(_PAUSE_SOFT)


def watch() -> None:
    if sys.platform == "linux":
        os.register_at_fork(before=_dismiss_threads)
