"""Operations that PyTorch has no single function for. They never raise, whatever the numbers."""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor


class Surrogate(torch.autograd.Function):
    """The value of `hard`, even where `soft` is infinite, with the gradient of `soft`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(hard: Tensor, soft: Tensor) -> Tensor:
        return hard.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[1].clone()


def cumsum(x: Tensor, axes: int, back: bool) -> Tensor:
    """Running sums over the last `axes` dimensions, in row-major order or its reverse."""
    flat = x.flatten(-axes)
    return (flat.flip(-1).cumsum(-1).flip(-1) if back else flat.cumsum(-1)).reshape(x.shape)


def latest(flags: Tensor, values: Tensor, before: Tensor | int) -> Tensor:
    """For each step, the value at the last flagged step so far. It avoids `cummax` for ONNX."""
    counts, chosen = flags.long().cumsum(0), torch.where(flags, values, before)
    # Entry 0 of the table is read only if some step before the first flag has written it.
    table = chosen.new_zeros((flags.shape[0] + 1, *flags.shape[1:]))
    return table.scatter(0, torch.where(flags, counts, 0), chosen).gather(0, counts)


def logdet(matrix: Tensor) -> Tensor:
    regular, singular = _regular(matrix)
    return torch.where(singular[..., 0, 0], -inf, torch.linalg.slogdet(regular).logabsdet)


def decay(gate: Tensor, added: Tensor, back: bool) -> Tensor:
    """y[0] = 0 and y[i + 1] = gate[i] * y[i] + added[i], along the last dimension."""
    gate, added = (x.flip(-1) if back else x for x in torch.broadcast_tensors(gate, added))
    found = [torch.zeros_like(added[..., 0])]
    for a, b in zip(gate.unbind(-1)[:-1], added.unbind(-1), strict=False):
        found.append(a * found[-1] + b)
    return torch.stack(found[::-1] if back else found, -1)


def solve(matrix: Tensor, b: Tensor, further: int, op: str = "solve") -> Tensor:
    """`b` has that many further dimensions after the one that is solved for."""
    columns = b.shape[b.dim() - further :]
    b = b.flatten(-further) if further else b.unsqueeze(-1)
    if op != "solve":
        x = torch.linalg.solve_triangular(-matrix, b, upper=op != "substitute", unitriangular=True)
        return x.reshape(*x.shape[:-1], *columns)
    regular, singular = _regular(matrix)
    batch = torch.broadcast_shapes(matrix.shape[:-2], b.shape[:-2])
    x = torch.linalg.solve_ex(regular.expand(*batch, -1, -1), b.expand(*batch, -1, -1)).result
    return (x * torch.where(singular, nan, 1).to(x.dtype)).reshape(*x.shape[:-1], *columns)


def _regular(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices with the identity in place of each singular one, and which those are.

    PyTorch's second derivatives would raise an error for the whole batch.
    """
    singular = (torch.linalg.lu_factor_ex(matrix.detach()).info != 0)[..., None, None]
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.where(singular, identity, matrix), singular
