"""The command line. Each command is a module with `configure(parser)` and `run(args) -> int`."""

import argparse
import io
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from stqla.diagnostics import CellError
from stqla.version import __version__

COMMANDS = {
    "cells": "list the catalog with verdicts",
    "check": "prove or refute that cells are strongly typed",
    "explain": "show a cell's stages, closed form, gradient bound and depth",
    "emit": "print the generated source, or write a trained cell as C",
    "bench": "check a cell's kernels against float64 and time them",
    "train": "train a language model on a cell",
    "sample": "continue a prompt with a trained model",
}
INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
# PyTorch reports a tensor that is too large as a plain RuntimeError, worded for each platform.
TOO_LARGE = re.compile("can't allocate memory|not enough memory|out of memory|size calc.* overflow")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Both quote cells, which are UTF-8 in any locale.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    command, args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            # Python would add a line of our own source, which means nothing to the reader.
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            return command.run(args)
    except CellError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        sys.stdout = None
        return BROKEN_PIPE
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not TOO_LARGE.search(str(error)):
            raise
        print("error: not enough memory for these sizes", error, sep="\n", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 2


def _parse(argv: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="stqla", description="A compiler for recurrent cells.")
    parser.add_argument("--version", action="version", version=f"stqla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    # Only the chosen command is imported: some need PyTorch, which takes seconds.
    name = parser.parse_args(argv[:1]).command
    command, own = import_module(f"stqla.cli.{name}"), commands.choices[name]
    command.configure(own)
    # Options may come between the files. But that kind of parsing loses a `--` before the first.
    parse = own.parse_args if "--" in argv else own.parse_intermixed_args
    return command, parse(argv[1:])
