"""Rebuilds a module from a cell and a saved `state_dict`, whose shapes tell most of its sizes."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor

from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.nn.module import Recurrent

MOST_LISTED = 6
# As in `model.rnn.l1_reverse.W`.
_KEY = re.compile(r"(?P<prefix>.*?\.)??l(?P<layer>\d{1,6})(?P<reverse>_reverse)?\..+")


def read_weights(path: str, prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys have the prefix, without it."""
    saved = _load(path)
    if not isinstance(saved, Mapping):
        raise ValueError(f"expected {path} to hold a state_dict, but got {type(saved).__name__}")
    tensors = dict(_tensors(saved))
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    elif first := _KEY.fullmatch(next(iter(tensors), "")):
        # A wrapper, such as that of `torch.compile`, adds a prefix and no weights of its own.
        shared = first["prefix"] or ""
        prefix = shared if all(key.startswith(shared) for key in tensors) else ""
    own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    if tensors and not own:
        raise ValueError(f"no key of {path} starts with {prefix!r}: it has {_listed(tensors)}")
    return own


def _load(path: str) -> object:
    """Nothing in the file is run."""
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Its header is a length, and then JSON.
        file.seek(0)
        try:
            if not is_safetensors:
                return torch.load(file, map_location="cpu", weights_only=True)
            from safetensors.torch import load_file

            return load_file(path)
        except ImportError:
            raise ValueError(f"reading {path} needs the package safetensors") from None
        except Exception as error:  # A damaged file may raise anything.
            raise ValueError(
                f"cannot read {path}: expected what torch.save(rnn.state_dict(), file) writes, or "
                f"safetensors ({type(error).__name__})"
            ) from None


def _tensors(saved: Mapping, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """A checkpoint holds its `state_dict` under a key, beside such things as the epoch."""
    for key, entry in saved.items():
        if isinstance(entry, Mapping):
            yield from _tensors(entry, f"{prefix}{key}.")
        elif isinstance(entry, Tensor):
            yield f"{prefix}{key}", entry


def restore(cell: Cell, weights: dict[str, Tensor], **given: Any) -> Recurrent:
    """`given` has the options of `Recurrent` that the user chose, with `sizes` and `consts`."""
    keys = [found for found in map(_KEY.fullmatch, weights) if found]
    if prefixes := [key["prefix"] for key in keys if key["prefix"]]:
        raise ValueError(
            f"the weights are those of a larger model; choose its cell with --prefix {prefixes[0]}"
        )
    first_layer = [f"l0.{name}" for name in cell.params]
    _check_names(cell, first_layer, [key for key in first_layer if key in weights])
    given.setdefault("num_layers", len({key["layer"] for key in keys}) or 1)
    given.setdefault("bidirectional", any(key["reverse"] for key in keys))
    told = _sizes_told(cell, weights, given)
    unknown = [space for space in cell.sizes if space not in told]
    advice = f"the shapes do not tell {_listed(unknown)}, which --size NAME=N gives"
    try:
        given["sizes"] = _without_defaults(cell, told, given) | given["sizes"]
        wanted = Recurrent(cell, device="meta", **given).state_dict()
    except CellError as error:
        if not unknown:
            raise
        raise ValueError(f"{advice}\n{error}") from None

    _check_names(cell, wanted, weights)
    for key, tensor in weights.items():
        if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
            raise ValueError(f"expected {key} to be a dense tensor that holds its values")
        if tensor.shape != wanted[key].shape or not tensor.is_floating_point():
            fault = (
                f"expected {key} to be floats of shape {tuple(wanted[key].shape)}, but it is "
                f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            )
            raise ValueError(f"{fault}; {advice}" if unknown else fault)
    module = Recurrent(cell, **given)
    module.load_state_dict(weights)
    return module


def _check_names(cell: Cell, wanted: Collection[str], found: Collection[str]) -> None:
    differences = {
        "lack": [key for key in wanted if key not in found],
        "also have": [key for key in found if key not in wanted],
    }
    if faults := [f"{verb} {_listed(keys)}" for verb, keys in differences.items() if keys]:
        raise ValueError(f"the weights do not fit {cell.name}: they {' and '.join(faults)}")


def _sizes_told(cell: Cell, weights: dict[str, Tensor], given: dict[str, Any]) -> dict[str, int]:
    """A dimension tells the size of one of its spaces, once those of the others are known."""
    first = next(iter(cell.inputs.values()))
    dimensions = [(first, given.get("input_size")), (("H",), given.get("hidden_size"))]
    for name, param in cell.params.items():
        dimensions += zip(param.dimensions, weights[f"l0.{name}"].shape, strict=False)
    told = {space: size for space, size in given["sizes"].items() if size > 0}
    for _ in cell.sizes:
        for spaces, length in dimensions:
            unknown = [space for space in spaces if space not in told]
            rest = prod(told.get(space, 1) for space in spaces)
            if len(unknown) == 1 and unknown[0] in cell.sizes and length and length % rest == 0:
                told[unknown[0]] = length // rest
    return told


def _without_defaults(cell: Cell, told: dict[str, int], given: dict[str, Any]) -> dict[str, int]:
    """The sizes that were told, less those that the cell's defaults would give anyway. A size that
    follows from others must be left to do so, since it may differ from layer to layer."""

    def bound(chosen: dict[str, int]) -> dict[str, int]:
        return cell.bind(None, None, chosen, given["consts"], layers=given["num_layers"]).sizes

    sizes, kept = bound(told), {"H", *next(iter(cell.inputs.values())), *given["sizes"]}
    chosen = {space: size for space, size in sizes.items() if space in told or space in kept}
    for space in [each for each in chosen if each not in kept]:
        others = {name: size for name, size in chosen.items() if name != space}
        with suppress(CellError):
            chosen = others if bound(others) == sizes else chosen
    return chosen


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
