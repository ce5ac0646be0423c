"""Kinds of option that several commands take."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1 to 2**31 - 1, but got {text!r}")
    return int(text)


def add_pairs(group: Any, flag: str, read: Callable[[str], Any], form: str, **shown: str) -> None:
    """A repeatable option: a name, `=`, and a value for `read`. An error shows `form`."""

    def parse(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        with suppress(ValueError):
            if equals:
                return name, read(value)
        raise ArgumentTypeError(f"expected {form}, but got {text!r}")

    group.add_argument(flag, type=parse, action="append", default=[], **shown)
