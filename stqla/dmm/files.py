"""Machines as JSON. Loading runs no code, and every later release must read every version."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import isfinite, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stqla.dmm.links import Limits, Link, checked_link
from stqla.dmm.neurons import NEURONS, Constant, Gather, Linear, Neuron, Regroup, Standard
from stqla.dmm.values import Leaf, V
from stqla.storage import write_atomically

FORMAT, VERSION = "stqla.dmm", 1
DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


class Saved(NamedTuple):
    """All that a file holds of a machine."""

    kinds: dict[str, Neuron]
    links: Sequence[Link]
    weights: Tensor
    initial: V
    limits: Limits


def save(machine: Saved, path: str | os.PathLike[str]) -> None:
    weights = zip(machine.links, machine.weights.tolist(), strict=True)
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "dtype": str(machine.weights.dtype).removeprefix("torch."),
        "limits": asdict(machine.limits),
        "neurons": [{"name": name, **_neuron_data(kind)} for name, kind in machine.kinds.items()],
        "links": [[*link, _leaf_data(weight)] for link, weight in weights],
        "initial": _value_data(machine.initial),
    }
    text = ",\n".join(f'"{key}": {_lines(value)}' for key, value in fields.items())
    write_atomically(path, ("{\n" + text + "\n}\n").encode())


def _lines(value: Any) -> str:
    """JSON with one item of a list on each line, so that changes to a machine diff well."""
    if not isinstance(value, list) or not value:
        return json.dumps(value)
    return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]"


def _neuron_data(kind: Neuron) -> dict[str, Any]:
    match kind:
        case Standard():
            return {"kind": kind.name}
        case Constant():
            return {"kind": "Constant", "value": _value_data(kind.value)}
        case Linear():
            return {"kind": "Linear", "matrix": _leaf_data(kind.matrix)}
        case Regroup() | Gather():
            return {"kind": type(kind).__name__, **asdict(kind)}
    return {"kind": "custom"}


def _value_data(value: V) -> list[Any]:
    for path in value.leaves:
        if not all(isinstance(key, str | int) for key in path):
            raise ValueError(f"only strings and integers can be saved as keys, not {list(path)}")
    return [[path, _leaf_data(leaf)] for path, leaf in value.leaves.items()]


def _leaf_data(leaf: Leaf) -> Any:
    if isinstance(leaf, Tensor):
        return {"shape": leaf.shape, "data": [*map(_leaf_data, leaf.double().flatten().tolist())]}
    return leaf if isfinite(leaf) else str(leaf)  # JSON has no infinity or NaN


def read(content: bytes, supplied: Mapping[str, Neuron]) -> Saved:
    """What `save` wrote. `supplied` has the machine's own functions."""
    data = json.loads(content)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if (version := _field(data, "version", int)) != VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
    if (dtype := DTYPES.get(_field(data, "dtype", str))) is None:
        raise ValueError(f"its dtype is not one of {', '.join(DTYPES)}")
    entries = _field(data, "neurons", list)
    kinds = {_field(entry, "name", str): _neuron(entry, supplied, dtype) for entry in entries}
    initial = _value(_field(data, "initial", list), dtype)
    limits = Limits(**_field(data, "limits", dict))
    rows = [_expect(row, list, "a link") for row in _field(data, "links", list)]
    links = [checked_link(tuple(row[:-1]), kinds) for row in rows]
    if len(set(links)) < len(links) or len(kinds) < len(entries):
        raise ValueError("it lists a link or a neuron twice")
    weights = torch.tensor([_number(row[-1]) for row in rows], dtype=dtype)
    return Saved(kinds, links, weights, initial, limits)


def _neuron(entry: Any, supplied: Mapping[str, Neuron], dtype: torch.dtype) -> Neuron:
    name, kind = entry["name"], _field(entry, "kind", str)
    match kind:
        case "custom":
            if found := supplied.get(name, supplied.get(name.partition(":")[0])):
                return found
            raise ValueError(f"it needs your function {name!r}; pass neurons={{{name!r}: ...}}")
        case "Constant":
            return Constant(_value(_field(entry, "value", list), dtype))
        case "Linear":
            return Linear(_tensor(_field(entry, "matrix", dict), dtype))
        case "Regroup":
            source, target = (tuple(_field(entry, side, list)) for side in ("source", "target"))
            sizes = tuple(dict(_field(entry, "sizes", list)).items())
            return Regroup(source, target, sizes, _field(entry, "reduction", str))
        case "Gather":
            return Gather(_field(entry, "size", int), tuple(_field(entry, "indices", list)))
    if kind not in NEURONS:
        raise ValueError(f"its neuron {name!r} has the unknown kind {kind!r}")
    return NEURONS[kind]


def _value(pairs: list[Any], dtype: torch.dtype) -> V:
    leaves = []
    for pair in pairs:
        match pair:
            case [list(path), leaf] if all(isinstance(key, str | int) for key in path):
                leaf = _tensor(leaf, dtype) if isinstance(leaf, dict) else _number(leaf)
                leaves.append((tuple(path), leaf))
            case _:
                raise ValueError(f"expected [path, leaf], not {pair!r:.60}")
    return V.from_leaves(leaves)


def _tensor(data: Any, dtype: torch.dtype) -> Tensor:
    shape = [_expect(size, int, "a size") for size in _field(data, "shape", list)]
    numbers = [_number(number) for number in _field(data, "data", list)]
    if len(numbers) != prod(shape):
        raise ValueError(f"a tensor of shape {shape} has {len(numbers)} numbers")
    return torch.tensor(numbers, dtype=dtype).reshape(shape)


def _number(data: Any) -> float:
    if type(data) not in (int, float) and data not in ("inf", "-inf", "nan"):
        raise ValueError(f"expected a number, not {data!r:.60}")
    return float(data)


def _field(data: Any, key: str, kind: type) -> Any:
    if key not in _expect(data, dict, "an entry"):
        raise ValueError(f"the field {key!r} is missing")
    return _expect(data[key], kind, f"the field {key!r}")


def _expect(data: Any, kind: type, what: str) -> Any:
    if type(data) is not kind:
        raise ValueError(f"{what} should be of type {kind.__name__}, not {data!r:.60}")
    return data
