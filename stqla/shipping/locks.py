"""The locks of streams, which a fork waits for.

A child has only the thread that forked it. If another were in the middle of a call, the child's
stream would stay locked for ever, with half of its state updated.
"""

import os
from contextlib import ExitStack
from threading import RLock
from weakref import WeakSet

_locks: WeakSet[RLock] = WeakSet()
_guard = RLock()  # of that set, and of the stack below
_held = ExitStack()


def new_lock() -> RLock:
    with _guard:
        _locks.add(lock := RLock())
    return lock


def _take_all() -> None:
    _held.enter_context(_guard)
    for lock in [*_locks]:
        _held.enter_context(lock)


def _release_all() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
