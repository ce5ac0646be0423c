"""The processes that measurements run in. Importing this loads neither PyTorch nor stqla."""

import multiprocessing
import os
import sys
import traceback
from contextlib import closing
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

# glibc gives large blocks back to the system, and the next call pays a page fault for each of their
# pages. These settings stop that. With one arena, they also hold for what JAX's threads allocate.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "MALLOC_TOP_PAD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
}
CACHE = "STQLA_CACHE_DIR"
SECONDS_TO_EXIT = 5


class WorkerError(Exception):
    """A call in a worker raised an exception, or ended its process."""


class Worker:
    """Makes calls in another process, so that a crash or a hang costs only one of them.

    The process starts when it is needed, and first calls `setup`. A `fragile` one is also replaced
    after an exception, since a fault in one CUDA kernel spoils all later work in its process.
    """

    def __init__(self, environment=(), setup=None, fragile=False, start="spawn"):
        self.environment, self.setup, self.fragile = dict(environment), setup, fragile
        self.context, self.process = multiprocessing.get_context(start), None

    def call(self, function, *args, limit=None):
        """It raises `WorkerError`, or `TimeoutError` after `limit` seconds."""
        if self.process is None:
            self._start()
        try:
            self.pipe.send((function, args))
            answered = self.pipe.poll(limit)
            error, result = self.pipe.recv() if answered else (None, None)
        except (EOFError, ConnectionError):
            raise WorkerError(f"exit status {self.close()}") from None
        if not answered:
            self.process.kill()
            self.close()
            raise TimeoutError("out of time")
        if error:
            if self.fragile:
                self.close()
            raise WorkerError(error)
        return result

    def _start(self):
        self.pipe, theirs = self.context.Pipe()
        arguments = theirs, self.environment, self.setup
        self.process = self.context.Process(target=_serve, args=arguments, daemon=True)
        with theirs, patch.dict(os.environ, self.environment):  # glibc reads it only at the start.
            self.process.start()

    def close(self):
        """Ends the process, if there is one, and returns its exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        self.pipe.close()
        process.join(SECONDS_TO_EXIT)
        process.kill()
        process.join()
        return process.exitcode


def _serve(pipe, environment, setup):
    multiprocessing.current_process().daemon = False  # Otherwise it could start no workers itself.
    os.dup2(2, 1)  # Standard output is kept for the results.
    os.environ.update(environment)
    for name in KEEP_MEMORY:  # Its own children get the usual allocator.
        os.environ.pop(name, None)
    if setup:
        setup()
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, function(*args)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {str(error).strip():.150}".splitlines()[0], None))


def in_fresh_process(function, *args, cache="off", limit=None, start="forkserver"):
    """The result of a call in a process that has compiled nothing, with that cache folder.

    A forked process saves the seconds that importing PyTorch takes.
    """
    multiprocessing.set_forkserver_preload(["torch", "sympy"])
    with closing(Worker({CACHE: cache}, start=start)) as worker:
        return worker.call(function, *args, limit=limit)


def use_checkout(folder):
    """Makes a new process import the stqla of that folder."""
    sys.path.insert(0, str(folder))
    if not Path(found := import_module("stqla").__file__).is_relative_to(folder):
        raise ImportError(f"stqla came from {found}, and not from {folder}")
