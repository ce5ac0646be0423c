"""Rebuilds a module from a cell and a saved `state_dict`, whose shapes tell most of its sizes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor

from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.nn.module import Recurrent

MOST_LISTED = 6
_KEY = re.compile(r"(.*?\.)??l(\d{1,6})(_reverse)?\..+")


def read_weights(path: str, prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys have the prefix, without it. Nothing in the file is run."""
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Its header is a length, and then JSON.
        file.seek(0)
        try:
            if is_safetensors:
                from safetensors.torch import load_file

                saved: Any = load_file(path)
            else:
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except ImportError:
            raise ValueError(f"reading {path} needs the package safetensors") from None
        except Exception as error:  # A damaged file may raise anything.
            raise ValueError(
                f"cannot read {path}: expected what torch.save(rnn.state_dict(), file) writes, or "
                f"safetensors ({type(error).__name__})"
            ) from None
    if not isinstance(saved, Mapping):
        raise ValueError(f"expected {path} to hold a state_dict, but got {type(saved).__name__}")
    tensors = dict(_tensors(saved))
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    elif found := _KEY.fullmatch(next(iter(tensors), "")):
        # A wrapper, such as that of `torch.compile`, adds a prefix and no weights of its own.
        prefix = found[1] if found[1] and all(k.startswith(found[1]) for k in tensors) else ""
    own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    if tensors and not own:
        raise ValueError(f"no key of {path} starts with {prefix!r}: it has {_listed(tensors)}")
    return own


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
    if prefixes := [found[1] for found in keys if found[1]]:
        raise ValueError(
            f"the weights are those of a larger model; choose its cell with --prefix {prefixes[0]}"
        )
    _check_names([f"l0.{name}" for name in cell.params if f"l0.{name}" not in weights], [], cell)
    given.setdefault("num_layers", len({found[2] for found in keys}) or 1)
    given.setdefault("bidirectional", any(found[3] for found in keys))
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

    _check_names(
        [k for k in wanted if k not in weights], [k for k in weights if k not in wanted], cell
    )
    for key, tensor in weights.items():
        if tensor.shape != wanted[key].shape or not tensor.is_floating_point():
            raise ValueError(
                f"expected {key} to be floats of shape {tuple(wanted[key].shape)}, but it is "
                f"{tensor.dtype} of shape {tuple(tensor.shape)}" + f"; {advice}" * bool(unknown)
            )
    module = Recurrent(cell, **given)
    module.load_state_dict(weights)
    return module


def _check_names(missing: list[str], unexpected: list[str], cell: Cell) -> None:
    faults = [f"lack {_listed(missing)}"] * bool(missing)
    faults += [f"also have {_listed(unexpected)}"] * bool(unexpected)
    if faults:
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
    """A size that follows from others must stay free, since it may differ from layer to layer."""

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
    return ", ".join(names[:MOST_LISTED]) + f" and {more} more" * (more > 0)
