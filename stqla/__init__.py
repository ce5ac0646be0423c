"""A compiler for recurrent cells."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stqla import autoload, forks
from stqla.version import __version__

if TYPE_CHECKING:
    from stqla.catalog import load, parse
    from stqla.diagnostics import CellError, CellWarning
    from stqla.ir.cell import Cell
    from stqla.nn import Recurrent, compile, from_onnx, from_torch, unpickle
    from stqla.report import Report, check
    from stqla.shipping.c import to_c
    from stqla.shipping.stream import Stream, freeze

__all__ = [
    "Cell",
    "CellError",
    "CellWarning",
    "Recurrent",
    "Report",
    "Stream",
    "__version__",
    "check",
    "compile",
    "freeze",
    "from_onnx",
    "from_torch",
    "load",
    "parse",
    "to_c",
    "unpickle",
]

# Names load on first use, so that checking a cell never waits for PyTorch to import.
_HOMES = {
    "Cell": "ir.cell",
    "CellError": "diagnostics",
    "CellWarning": "diagnostics",
    "Recurrent": "nn",
    "Report": "report",
    "Stream": "shipping.stream",
    "check": "report",
    "compile": "nn",
    "freeze": "shipping.stream",
    "from_onnx": "nn",
    "from_torch": "nn",
    "load": "catalog",
    "parse": "catalog",
    "to_c": "shipping.c",
    "unpickle": "nn",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"stqla.{_HOMES[name]}"), name)
    if name in ("dmm", "testing"):
        return import_module(f"stqla.{name}")
    raise AttributeError(f"module 'stqla' has no attribute {name!r}")


autoload.watch()
forks.watch()
