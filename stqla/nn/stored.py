"""How modules are pickled. The format names nothing of stqla's but `stqla.unpickle`.

A module's state is its own attributes, as PyTorch would store them, with the private ones replaced
by a plain dict under the key "stqla". Format 1 stored the private attributes themselves.
"""

from typing import Any, ClassVar

from torch import nn

from stqla.catalog import read
from stqla.ir.cell import Cell

FORMAT = 2
_KINDS: dict[str, type["Named"]] = {}


class Named(nn.Module):
    """A module that is pickled under the name of its class, wherever that class may move."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("stqla."):
            _KINDS[cls.__name__] = cls

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind = type(self)
        return unpickle, (kind.__name__ if kind in _KINDS.values() else kind,), self.__getstate__()


class Stored(Named):
    """A module that is made from a cell."""

    _derived: ClassVar[tuple[str, ...]]  # the attributes that `_restore` sets
    _obsolete: ClassVar[tuple[str, ...]]  # those that only format 1 has

    def __getstate__(self) -> dict[str, Any]:
        cell, fields = self._fields(vars(self))
        source = {"text": cell.text, "name": cell.name, "file": cell.file}
        own = _without(super().__getstate__(), *self._derived)
        return own | {"stqla": {"format": FORMAT, "cell": source, **fields}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (fields := state.get("stqla")) is None:
            cell, fields = self._fields(state)
            state = _without(state, *self._obsolete)
        elif (version := fields["format"]) == FORMAT:
            cell = read(**fields["cell"])
        else:
            raise ValueError(f"this module has format {version}, so it needs a later stqla")
        super().__setstate__(_without(state, "stqla", *self._derived))
        self._restore(cell, fields)

    def _fields(self, attributes: dict[str, Any]) -> tuple[Cell, dict[str, Any]]:
        """What `_restore` takes, from the attributes of this release or the first."""
        raise NotImplementedError

    def _restore(self, cell: Cell, fields: dict[str, Any]) -> None:
        raise NotImplementedError


def _without(state: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def unpickle(kind: str | type[Named]) -> Named:
    """An empty module, of one of stqla's kinds or of a subclass, for pickle to fill."""
    cls = _KINDS[kind] if isinstance(kind, str) else kind
    return cls.__new__(cls)


unpickle.__module__ = "stqla"
