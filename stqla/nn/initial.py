"""Draws the initial values of a layer's parameters."""

from collections.abc import Callable, Sequence
from math import prod, sqrt

import torch
from torch import Tensor

from stqla.ir import nodes
from stqla.ir.cell import Binding, Cell, Param
from stqla.primitives import PRIMITIVES, Namespace
from stqla.runtime.reference import align, coordinatewise, number

_COMPLEX: dict[str, Callable[..., Tensor]] = {
    "complex": torch.complex,
    "real": torch.real,
    "imag": torch.imag,
    "conj": torch.conj,
}


def initial_values(cell: Cell, binding: Binding, dtype: torch.dtype) -> dict[str, Tensor]:
    """Draws on the CPU, so that a seed gives the same weights on every device."""
    values: dict[str, Tensor] = {}
    with torch.device("cpu"):
        for name, param in cell.params.items():
            if param.initial is None:
                values[name] = _default(param, binding, dtype)
            else:
                values[name] = value = _stated(cell, param, binding, dtype, values)
                if type(value) is Tensor and value.isnan().any():  # A fake tensor has no values.
                    raise cell.error(f"the initial value of `{name}` is not a number", param.span)
    return values


def _default(param: Param, binding: Binding, dtype: torch.dtype) -> Tensor:
    """Each part of a complex parameter is drawn as a real one would be."""
    value = torch.zeros(param.shape(binding.sizes), dtype=dtype)
    if param.source is None and not param.axes:
        return value
    spaces = param.axes if param.source is None else param.source
    bound = 1 / sqrt(prod(binding.sizes[space] for space in spaces))
    return value.uniform_(-bound, bound)


class _Tensors(Namespace):
    """The namespace `m` of the primitives' rules, for real and complex tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def apply(self, op: str, *operands: Tensor | float) -> Tensor:
        args = [x if isinstance(x, Tensor) else number(x, self.dtype, None) for x in operands]
        record, mixed = PRIMITIVES[op], any(arg.is_complex() for arg in args)
        if record.define:
            return record.define(self, *args)
        if op == "imag" and not mixed:
            return torch.zeros_like(args[0])
        if op in _COMPLEX:
            return _COMPLEX[op](*args)
        stays_complex = mixed and record.complex == "complex"
        return coordinatewise(op, args, self.dtype.to_complex() if stays_complex else self.dtype)


def _stated(
    cell: Cell, param: Param, binding: Binding, dtype: torch.dtype, earlier: dict[str, Tensor]
) -> Tensor:
    """The initial value that the cell states. Every part of its expression is a tensor that
    broadcasts over all the parameter's axes."""
    assert param.initial is not None
    stored, axes = param.shape(binding.sizes)[: len(param.dimensions)], param.grid
    shape, m = [binding.sizes[space] for space in param.spaces], _Tensors(dtype)
    known: dict[nodes.Typed, Tensor] = {}

    def read(name: str) -> Tensor:
        value = earlier[name]
        return torch.complex(*value.unbind(-1)) if cell.params[name].complex else value

    def visit(node: nodes.Typed, args: Sequence[Tensor]) -> Tensor:
        """A function that reads its argument twice holds one node twice, which is one draw."""
        if node not in known:
            known[node] = compute(node, args)
        return known[node]

    def compute(node: nodes.Typed, args: Sequence[Tensor]) -> Tensor:
        match node:
            case nodes.Number():
                return number(float(node.value), dtype, None)
            case nodes.Const():
                return number(float(binding.consts[node.name]), dtype, None)
            case nodes.Size():
                return number(binding.sizes[node.name], dtype, None)
            case nodes.Index():
                return align(torch.arange(binding.sizes[node.name], dtype=dtype), node.axes, axes)
            case nodes.Identity():
                rows, columns = (binding.sizes[axis] for axis in node.axes)
                return align(torch.eye(rows, columns, dtype=dtype), node.axes, axes)
            case nodes.Parameter():
                return align(read(node.name), node.axes, axes)
            case nodes.Weights():
                return (read(node.name).mT if node.transposed else read(node.name)).reshape(shape)
            case nodes.Draw(name="uniform"):
                return args[0] + (args[1] - args[0]) * torch.rand(shape, dtype=dtype)
            case nodes.Draw(name="normal"):
                return args[0] + args[1] * torch.randn(shape, dtype=dtype)
            case nodes.Draw(name="bernoulli"):
                return m.lt(torch.rand(shape, dtype=dtype), args[0])
            case nodes.Draw():
                matrix = torch.empty(stored, dtype=dtype)
                fill = torch.nn.init.eye_ if node.name == "identity" else torch.nn.init.orthogonal_
                for block in matrix.view(-1, *stored[-2:]):
                    fill(block)
                return matrix.view(shape)
        return m.apply(node.name, *args)

    value = nodes.fold(param.initial, visit).expand(shape).reshape(stored)
    return torch.stack([m.real(value), m.imag(value)], -1) if param.complex else value
