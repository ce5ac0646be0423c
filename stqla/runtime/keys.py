"""The key of `stqla::forward`: a string that tells an exported graph's op what to compute.

In format 2 it is JSON: the layer's description and the call's options. The op takes a `Routine`'s
tensors, as (time, batch, features), whose order follows from the cell's text alone.
"""

import json
from functools import lru_cache

from torch import Tensor

from stqla.catalog import read
from stqla.runtime.first_format import FirstFormat, Run
from stqla.runtime.precision import NAMES
from stqla.runtime.routine import Mode, Routine, binding_of, described
from stqla.targets.binder import DTYPES, Arguments

FORMAT = 2
_OPTIONS = ("lengths", "reset", "training", "trace")


def key_for(routine: Routine, mode: Mode) -> str:
    options = {name: getattr(mode, name) for name in _OPTIONS}
    fields = {"format": FORMAT, "layer": routine.description, "options": options}
    fields |= {"step": True} if mode.layout.time is None else {}  # In ONNX it needs no loop.
    autocast = mode.autocast and NAMES[mode.autocast]
    return json.dumps(fields | {"autocast": autocast, "build": routine.build})


def read_key(key: str, reverse: bool) -> tuple[Routine, Mode]:
    try:
        layer, mode = _parse(key, reverse)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"this string does not name a compiled cell: {key[:80]!r}") from error
    return described(layer) if isinstance(layer, str) else layer, mode


def run_key(run: Run, key: str, tensors: Arguments, reverse: bool) -> list[Tensor]:
    """What `run` gives for an op's arguments, of either format."""
    routine, mode = read_key(key, reverse)
    if not tensors or tensors[0].dim() != 3:
        raise ValueError("expected a floating-point input of shape (time, batch, features)")
    if isinstance(routine, FirstFormat):
        return routine.translated(run, tensors, mode)
    return run(routine, tensors, mode)


@lru_cache(maxsize=1024)
def _parse(key: str, reverse: bool) -> tuple[str | FirstFormat, Mode]:
    fields = json.loads(key)
    if (version := fields.get("format", 1)) > FORMAT:
        raise ValueError(f"this program has format {version}, so it needs a later stqla")
    mode = Mode(reverse=reverse, **{name: fields["options"][name] for name in _OPTIONS})
    if version == FORMAT:
        return fields["layer"], mode._replace(autocast=DTYPES.get(fields["autocast"]))
    cell = read(fields["text"], fields["name"])
    return FirstFormat(cell, binding_of(fields), FirstFormat.CHAIN), mode
