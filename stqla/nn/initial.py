"""Draws the initial values of a layer's parameters."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor

from stqla.ir import nodes
from stqla.ir.cell import Binding, Cell, Param
from stqla.runtime.reference import align, coordinatewise, number


def initial_values(cell: Cell, binding: Binding, dtype: torch.dtype) -> dict[str, Tensor]:
    """They are drawn on the CPU, so that a seed gives the same weights on every device."""
    values: dict[str, Tensor] = {}
    with torch.device("cpu"):
        for name, param in cell.params.items():
            if param.initial is None:
                values[name] = _default(param, binding, dtype)
            else:
                values[name] = value = _stated(param, binding, dtype, values)
                if type(value) is Tensor and value.isnan().any():  # A fake tensor has no values.
                    raise cell.error(f"the initial value of `{name}` is not a number", param.span)
    return values


def _default(param: Param, binding: Binding, dtype: torch.dtype) -> Tensor:
    value = torch.zeros(param.shape(binding.sizes), dtype=dtype)
    if param.source is None and not param.axes:
        return value
    bound = 1 / sqrt(value.numel() if param.source is None else value.shape[-1])
    return value.uniform_(-bound, bound)


def _stated(
    param: Param, binding: Binding, dtype: torch.dtype, earlier: dict[str, Tensor]
) -> Tensor:
    """Every part of the expression is a tensor that broadcasts over all the parameter's axes."""
    assert param.initial is not None
    stored, axes = param.shape(binding.sizes), param.grid
    shape = [binding.sizes[space] for space in param.spaces]

    def visit(node: nodes.Typed, args: Sequence[Tensor]) -> Tensor:
        match node:
            case nodes.Number():
                return number(float(node.value), dtype, None)
            case nodes.Const():
                return number(float(binding.consts[node.name]), dtype, None)
            case nodes.Size():
                return number(binding.sizes[node.name], dtype, None)
            case nodes.Index():
                return align(torch.arange(binding.sizes[node.name], dtype=dtype), node.axes, axes)
            case nodes.Parameter():
                return align(earlier[node.name], node.axes, axes)
            case nodes.Weights():
                return earlier[node.name].reshape(shape)
            case nodes.Draw(name="uniform"):
                return args[0] + (args[1] - args[0]) * torch.rand(shape, dtype=dtype)
            case nodes.Draw(name="normal"):
                return args[0] + args[1] * torch.randn(shape, dtype=dtype)
            case nodes.Draw():
                matrix = torch.empty(stored, dtype=dtype)
                fill = torch.nn.init.eye_ if node.name == "identity" else torch.nn.init.orthogonal_
                for block in matrix.view(-1, *stored[-2:]):
                    fill(block)
                return matrix.view(shape)
        return coordinatewise("mul" if node.name == "outer" else node.name, args, dtype)

    return nodes.fold(param.initial, visit).expand(shape).reshape(stored)
