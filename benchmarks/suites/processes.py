"""The processes that measurements run in. Importing this loads neither PyTorch nor stqla."""

import multiprocessing
import os
import sys

# glibc gives large blocks back to the system, and the next call pays a page fault for each of their
# pages. These settings stop that. With one arena, they also hold for what JAX's threads allocate.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "MALLOC_TOP_PAD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
}
CACHE = "STQLA_CACHE_DIR"


def restart_keeping_memory():
    """glibc reads its settings as a process starts. Children of this one get the usual ones."""
    if not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | KEEP_MEMORY)
    for name in KEEP_MEMORY:
        del os.environ[name]


def in_fresh_process(function, *args, cache="off", limit=300, start="forkserver"):
    """The result of a call in a process that has compiled nothing, with that cache folder.

    It raises `multiprocessing.TimeoutError` after `limit` seconds. A forked process saves the
    seconds that importing PyTorch takes.
    """
    context = multiprocessing.get_context(start)
    if start == "forkserver":
        context.set_forkserver_preload(["torch", "sympy"])
    with context.Pool(1, _use_cache, (cache,)) as pool:
        return pool.apply_async(function, args).get(limit)


def _use_cache(folder):
    os.environ[CACHE] = folder
