"""Recursion that does not use Python's stack, which a long expression would overflow."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

Task = Generator[Any, Any, T]
"""A function that writes `result = yield other(...)` to call another such function."""


def finish(task: Task[T]) -> T:
    """The task's result. An exception ends every task at once: none of them can catch it."""
    stack: list[Task[Any]] = [task]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result
