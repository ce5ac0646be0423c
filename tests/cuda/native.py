"""Builds the C++ files of this folder."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="stqla-host-")


@cache
def build(name, *flags):
    """The path of a shared library made of `name`.cpp."""
    source, path = Path(__file__).with_name(f"{name}.cpp"), f"{_folder().name}/{name}.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", *flags, source, "-o", path]
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000]
    return path
