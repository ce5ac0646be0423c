"""Runs a step program with plain PyTorch operations, on any device and under any transform.

A value's tensor ends in the value's axes. One that varies has (time, batch) before them, or just
(batch) inside a loop. Products run in the matrices' dtype and all else in the state's.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from operator import attrgetter

import torch
from torch import Tensor

from stqla.ir.nodes import Axes
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program, Value

Known = dict[int, Tensor]
"""The tensor of each value that has been computed, by its id."""

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: attrgetter(primitive.torch.removeprefix("torch."))(torch)
    for name, primitive in PRIMITIVES.items()
    if primitive.torch
}


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that states are kept in, for inputs of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def shape_of(value: Value, axes: Axes | None = None) -> tuple[int, ...]:
    return tuple([value.m.sizes[axis] for axis in (value.axes if axes is None else axes)])


def align(tensor: Tensor, axes: Axes, wanted: Axes) -> Tensor:
    """A view of `tensor`, which ends in `axes`, that broadcasts against one ending in `wanted`."""
    lead = tensor.dim() - len(axes)
    if axes == wanted or tensor.dim() == 0:
        return tensor
    order = [lead + axes.index(axis) for axis in wanted if axis in axes]
    if order != sorted(order):
        tensor = tensor.permute(*range(lead), *order)
    for position, axis in enumerate(wanted):
        if axis not in axes:
            tensor = tensor.unsqueeze(lead + position)
    return tensor


def number(value: float, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    overflows = abs(value) > torch.finfo(dtype).max
    return torch.full((), value * inf if overflows else value, dtype=dtype, device=device)


def coordinatewise(op: str, args: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    result = _FUNCTIONS[op](*args)
    return result if result.dtype is dtype else result.to(dtype)  # a comparison gives booleans


def _product(matrix: Value, weight: Tensor, operand: Tensor, transposed: bool) -> Tensor:
    source, target = matrix.data.ends(transposed)
    lead = operand.shape[: operand.dim() - len(source)]
    weight = weight.mT if transposed else weight
    operand = operand.to(weight.dtype).reshape(*lead, *weight.shape[:-2], weight.shape[-1])
    if matrix.data.per:
        result = torch.einsum("...gi,goi->...go", operand, weight)
    else:
        result = torch.nn.functional.linear(operand, weight)
    return result.reshape((*lead, *shape_of(matrix, target)))


def compute(value: Value, known: Known, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One instruction, from the tensors of its arguments."""
    if value.op == "number":
        return number(value.data, dtype, device)
    if value.op == "linear":
        terms = [
            _product(w, known[w.id], known[v.id], flip).to(dtype) for w, v, flip in value.terms
        ]
        return sum(terms[1:], terms[0])
    if value.op in ("sum", "amax"):
        (arg,) = value.args
        dims = [arg.axes.index(axis) - len(arg.axes) for axis in value.over]
        result = _FUNCTIONS[value.op](known[arg.id], dims)
        return result.detach() if value.op == "amax" else result
    args = [align(known[arg.id], arg.axes, value.axes) for arg in value.args]
    if value.op == "spread":
        lead = args[0].shape[: args[0].dim() - len(value.axes)] if value.varies else ()
        return args[0].expand((*lead, *shape_of(value)))
    return coordinatewise(value.op, args, dtype)


def with_zeros(program: Program, states: Sequence[Tensor | None], x: Tensor) -> list[Tensor]:
    """The states for the input `x`, with zeros for each that is None."""
    zero = x.new_zeros((), dtype=state_dtype(x.dtype))
    return [
        zero.expand(x.shape[1], *shape_of(past)) if state is None else state
        for past, state in zip(program.states, states, strict=True)
    ]


def run(
    program: Program,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    states: Sequence[Tensor | None],
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the final states. The arguments are those of `Engine.forward`."""
    (time, batch, _), device = inputs[0].shape, inputs[0].device
    dtype = state_dtype(inputs[0].dtype)
    known = {value.id: weight for value, weight in zip(program.weights, weights, strict=True)}
    for value, x in zip(program.inputs, inputs, strict=True):
        x = x.flip(0) if reverse else x
        known[value.id] = x.to(dtype).reshape(time, batch, *shape_of(value))
    starts = with_zeros(program, states, inputs[0])
    current = {past.id: state for past, state in zip(program.states, starts, strict=True)}
    nexts = {past.id: value.id for past, value in program.states.items()}

    for group in program.groups:
        first = group[0]
        is_loop = len(group) > 1 or nexts.get(first.id) == first.id
        if is_loop and time > 0:
            _loop(program, group, nexts, known, current)
            continue
        for value in group:
            if value.id in known or not (value.varies or value.op == "number"):
                continue
            if value.op != "past":
                known[value.id] = compute(value, known, dtype, device)
            elif is_loop:  # there is no step, but the empty result must still reach every weight
                known[value.id] = current[value.id].unsqueeze(0)[:0]
            else:  # a delay off the loops is a shift
                state = current[value.id]
                later = known[nexts[value.id]].expand(time, *state.shape)
                shifted = torch.cat([state.unsqueeze(0), later])
                known[value.id], current[value.id] = shifted[:-1], shifted[-1]

    outputs = []
    for value in program.outputs:
        y = known[value.id].expand(time, batch, *shape_of(value))
        y = y.reshape(time, batch, prod(shape_of(value)))
        outputs.append(_fresh(y.flip(0) if reverse else y, inputs[0].dtype))
    return outputs, [_fresh(state, dtype) for state in current.values()]


def _loop(
    program: Program, group: list[Value], nexts: dict[int, int], known: Known, current: Known
) -> None:
    """Runs a feedback loop step by step. Updates `known`, and the loop's states in `current`."""
    inside = {value.id for value in group}
    pasts = [value.id for value in group if value.op == "past"]
    dtype, device = current[pasts[0]].dtype, current[pasts[0]].device
    feeds = {arg.id: arg for value in group for arg in value.args if arg.id not in inside}
    # One unbind has one gradient, where each index would have a whole sequence of its own.
    sliced = {key: known[key].unbind(0) for key, arg in feeds.items() if arg.varies}
    read = [arg.id for value in program.values if value.id not in inside for arg in value.args]
    read += [value.id for value in program.outputs]
    read += [value for past, value in nexts.items() if past not in inside]
    kept: dict[int, list[Tensor]] = {key: [] for key in read if key in inside}

    now = {key: known[key] for key in feeds}
    for t in range(known[program.inputs[0].id].shape[0]):
        for key, steps in sliced.items():
            now[key] = steps[t]
        for value in group:
            is_past = value.op == "past"
            now[value.id] = current[value.id] if is_past else compute(value, now, dtype, device)
        for key, so_far in kept.items():
            so_far.append(now[key])
        for past in pasts:
            current[past] = now[nexts[past]]
    for key, so_far in kept.items():
        known[key] = torch.stack(so_far)


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy that the caller may change in place, with no harm to an input or to backward."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
