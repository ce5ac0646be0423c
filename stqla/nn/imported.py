"""Turns an LSTM, GRU or RNN node of an ONNX file into a compiled module."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from stqla.nn.gates import gated_cell
from stqla.nn.layer import Layer, State
from stqla.nn.module import Recurrent
from stqla.nn.padding import Lengths
from stqla.targets.binder import FLOATS
from stqla.targets.onnx.equations import GATES, activations, equations

if TYPE_CHECKING:
    from stqla.targets.onnx.reader import FoundNode

# For each direction that a node may have, its layers and whether they run in reverse.
_LAYERS = {
    "forward": {"l0": False},
    "reverse": {"l0": True},
    "bidirectional": {"l0": False, "l0_reverse": True},
}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


class Imported(Recurrent):
    """A node as a module. Its own buffers hold what the file fixes for each row of one batch:
    `sequence_lens`, and any `initial_h` or `initial_c` whose rows differ."""

    def forward(  # type: ignore[override]
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        **options: Any,
    ) -> tuple[Any, State]:
        if options.get("_mode") != "step":
            lengths = getattr(self, "sequence_lens", None) if lengths is None else lengths
        elif self._layers()[0]._reverse:
            raise ValueError("a reversed module needs the whole sequence, and cannot step")
        return super().forward(
            x, self._starts() if state is None else state, lengths, reset, **options
        )

    def initial_state(self, batch: int | None = None) -> State:
        return super().initial_state(batch) | {k: v.clone() for k, v in self._starts().items()}

    def _starts(self) -> State:
        names = [name for name in "hc" if hasattr(self, f"initial_{name}")]
        return {
            f"{layer}.{name}": getattr(self, f"initial_{name}")[direction]
            for name in names
            for direction, layer in enumerate(self._stack[0])
        }


@torch.inference_mode(False)
def from_onnx(path: str | PathLike | Any, node: str | int | None = None) -> Recurrent:
    """A compiled module with the equations and the weights of an ONNX LSTM, GRU or RNN node.

    `path` may also be a loaded model, or its bytes. `node` names or numbers one of several.
    """
    try:
        from stqla.targets.onnx.reader import find_node
    except ModuleNotFoundError as error:
        raise ImportError("from_onnx needs the onnx package: pip install onnx") from error
    found = find_node(path, node)
    try:
        return _module(found)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot convert the {found}: {error}") from error


def _module(node: "FoundNode") -> Imported:
    kind, attributes = node.proto.op_type, node.attributes
    direction, layout = attributes.get("direction", "forward"), attributes.get("layout", 0)
    if direction not in _LAYERS or layout not in (0, 1):
        raise ValueError(f"there is no direction {direction!r} with layout {layout!r}")
    layers, gates = _LAYERS[direction], GATES[kind]
    weights = _weights(node, len(layers), gates)
    if kind == "LSTM" and attributes.get("input_forget"):
        gates, weights = "iog", {name: w for name, w in weights.items() if name[-1] != "f"}
    sample = weights[f"Wi{gates[0]}"]
    _, hidden_size, input_size = sample.shape

    buffers, declared = {}, [f"param {name}: H" for name in weights if name.startswith("p")]
    for name in "hc" if kind == "LSTM" else "h":
        start = _start(node, f"initial_{name}", (len(layers), hidden_size), layout)
        if start is not None and (start == start[:, :1]).all():
            weights[f"{name}0"] = start[:, 0].to(sample.dtype)
            declared += [f"param {name}0: H = 0", f"init {name} = {name}0"]
        elif start is not None:
            buffers[f"initial_{name}"] = start.to(sample.dtype)
    if (lengths := node.constant(_INPUTS.index("sequence_lens"))) is not None:
        buffers["sequence_lens"] = torch.tensor(lengths, dtype=torch.int64, device="cpu")

    bias, peepholes = f"bi{gates[0]}" in weights, "pi" in weights
    cells = [
        gated_cell(kind, gates, bias, declared + equations(kind, attributes, own, bias, peepholes))
        for own in activations(kind, attributes, len(layers))
    ]
    # On the meta device it draws no weights, so the caller's random numbers are left alone.
    options: Any = {"batch_first": bool(layout), "bidirectional": len(layers) > 1}
    module = Imported(cells[0], input_size, hidden_size, device="meta", **options)
    for index, (cell, (name, reverse)) in enumerate(zip(cells, layers.items(), strict=True)):
        layer = Layer(cell, module._layers()[index]._binding, name, reverse, "meta", None)
        for key, weight in weights.items():
            own = weight[index].clone(memory_format=torch.contiguous_format)
            layer.register_parameter(key, nn.Parameter(own))
        module.add_module(name, layer)
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def _weights(node: "FoundNode", directions: int, gates: str) -> dict[str, Tensor]:
    """Each of the cell's parameters, with a first dimension for the directions."""
    given = {}
    for name in ("W", "R", "B", "P") if len(gates) == 4 else ("W", "R", "B"):
        if source := node.input(_INPUTS.index(name)):
            if (array := node.constant(_INPUTS.index(name))) is None:
                raise ValueError(f"the file lacks its weight {name}: {source!r} is not a constant")
            given[name] = _tensor(array, name)
    if not all(name in given and given[name].dim() == 3 for name in "WR"):
        raise ValueError("expected it to have the weights W and R, of three dimensions each")

    size = node.attributes.get("hidden_size", given["R"].shape[2])
    parts = {  # the parameters that each holds, and its columns
        "W": ([f"Wi{gate}" for gate in gates], given["W"].shape[2:]),
        "R": ([f"Wh{gate}" for gate in gates], (size,)),
        "B": ([f"b{side}{gate}" for side in "ih" for gate in gates], ()),
        "P": (["pi", "po", "pf"], ()),
    }
    weights: dict[str, Tensor] = {}
    for name, tensor in given.items():
        keys, columns = parts[name]
        if tensor.shape != (shape := (directions, len(keys) * size, *columns)):
            raise ValueError(f"expected {name} to have shape {shape}, but got {(*tensor.shape,)}")
        weights.update(zip(keys, tensor.to(given["W"].dtype).chunk(len(keys), 1), strict=True))
    return weights


def _start(node: "FoundNode", name: str, ends: tuple[int, int], layout: int) -> Tensor | None:
    """A state that the file fixes, as (directions, batch, H), unless it is all zeros."""
    array = node.constant(_INPUTS.index(name), batch_of_one=True)
    if array is None or not (start := _tensor(array, name)).any():
        return None
    if start.dim() != 3 or (start.shape[layout], start.shape[2]) != ends:
        raise ValueError(f"{name} has shape {(*start.shape,)}, which does not fit its weights")
    return start.transpose(0, layout).contiguous()


def _tensor(array: np.ndarray, name: str) -> Tensor:
    """PyTorch cannot read NumPy's bfloat16, so every dtype is converted by way of float64."""
    dtype = getattr(torch, array.dtype.name, None)
    if dtype not in FLOATS:
        raise ValueError(f"expected {name} to hold floating-point numbers, but got {array.dtype}")
    return torch.from_numpy(array.astype(np.float64)).to(dtype)
