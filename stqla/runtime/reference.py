"""Runs a step program with plain PyTorch operations, on any device and under any transform.

A value's tensor ends in the value's axes. One that varies has (time, batch) before them, or just
(batch) inside a loop.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf, prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stqla.graphs import postorder
from stqla.primitives import PRIMITIVES
from stqla.runtime import functions
from stqla.step.entries import places
from stqla.step.passes import LIVE
from stqla.step.program import Program
from stqla.step.value import INDEXING, SOLVERS, Term, Value, arithmetic_dtype, count, union
from stqla.targets.binder import DTYPES, Arguments

Known = dict[Value, Tensor]

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: attrgetter(primitive.torch.removeprefix("torch."))(torch)
    for name, primitive in PRIMITIVES.items()
    if primitive.torch
}


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that states are kept in, for inputs of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple([axis.size for axis in value.axes])


def align(tensor: Tensor, axes: tuple[Any, ...], wanted: tuple[Any, ...]) -> Tensor:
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


def number(
    value: float, dtype: torch.dtype, device: torch.device | None, shape: tuple[int, ...] = ()
) -> Tensor:
    overflows = abs(value) > torch.finfo(dtype).max
    return torch.full(shape, value * inf if overflows else value, dtype=dtype, device=device)


def coordinatewise(op: str, args: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    if op == "surrogate":
        return functions.Surrogate.apply(*torch.broadcast_tensors(*(_to(a, dtype) for a in args)))
    return _to(_FUNCTIONS[op](*args), dtype)  # A comparison gives booleans.


def evaluate(
    values: Sequence[Value], parameters: Known, device: torch.device | None
) -> list[Tensor]:
    """Values that come from the parameters alone."""
    known = dict(parameters)
    for value in postorder(values, lambda value: value.args):
        if value not in known:
            known[value] = _compute(value, known, device)
    return [known[value] for value in values]


def _compute(value: Value, known: Known, device: torch.device | None) -> Tensor:
    """One instruction, from the tensors of its arguments."""
    op, dtype = value.op, DTYPES[value.dtype]
    if op == "number":
        return number(value.number, dtype, device)
    if op == "index":
        return torch.arange(value.axes[0].size, dtype=dtype, device=device)
    if op == "matmul":  # Its terms add up in full precision.
        real = DTYPES[arithmetic_dtype([value])]
        first, *rest = (_to(_product(term, value, known), real) for term in value.terms)
        return sum(rest, first)
    args = [known[arg] for arg in value.args]
    if op == "cast":
        return _to(args[0], dtype)
    if op == "spread":
        shape = *_lead(args[0], value.args[0]), *shape_of(value)
        return align(args[0], value.args[0].axes, value.axes).expand(shape)
    if op in INDEXING:
        return _moved(value, args)
    if value.along:
        return _ordered(value, [_to(arg, dtype) for arg in args])
    over = value.over
    axes = union(value.args) if over else value.axes
    args = [align(tensor, arg.axes, axes) for tensor, arg in zip(args, value.args, strict=True)]
    if not over:
        return coordinatewise(op, args, dtype)
    dims = [axes.index(axis) - len(axes) for axis in over]
    if op == "amax":
        return args[0].amax(dims)
    return (args[0] * args[1] if op == "dot" else args[0]).sum(dims)


def _lead(tensor: Tensor, value: Value) -> tuple[int, ...]:
    """The dimensions before the value's axes."""
    return tensor.shape[: tensor.dim() - len(value.axes)]


def _moved(value: Value, args: Sequence[Tensor]) -> Tensor:
    """Computes a view, a slice or a join."""
    lead = max(map(_lead, args, value.args), key=len)
    if value.op == "view":
        return args[0].reshape((*lead, *shape_of(value)))
    whole = value if value.op == "join" else value.args[0]
    at, shape = whole.axes.index(value.along[0]), shape_of(whole)
    sizes = [count(own) for _, own in value.spans]
    if value.op == "slice":
        piece = args[0].narrow(len(lead) + at, value.offset, sizes[0])
        return piece.reshape((*lead, *shape_of(value)))
    parts = [
        tensor.expand((*lead, *shape_of(part))).reshape(*lead, *shape[:at], size, *shape[at + 1 :])
        for tensor, part, size in zip(args, value.args, sizes, strict=True)
    ]
    return torch.cat(parts, len(lead) + at)


def _ordered(value: Value, args: Sequence[Tensor]) -> Tensor:
    """Computes an operation that walks along axes: a decay, a running sum, a solve or a logdet."""
    along, first = value.along, value.args[0]
    if value.op.startswith("decay"):
        axes = (*(axis for axis in value.axes if axis not in along), *along)
        gate, added = (align(x, arg.axes, axes) for x, arg in zip(args, value.args, strict=True))
        return align(functions.decay(gate, added, value.op != "decay"), axes, value.axes)
    batch = tuple(axis for axis in first.axes if axis not in along)
    x, axes = align(args[0], first.axes, batch + along), batch + along
    if value.op == "logdet":
        y, axes = functions.logdet(x), batch
    elif value.op in SOLVERS:
        further = tuple(axis for axis in value.axes if axis not in first.axes)
        b = align(args[1], value.args[1].axes, (*batch, along[0], *further))
        y, axes = functions.solve(x, b, len(further), value.op), (*batch, along[1], *further)
    else:
        y = functions.cumsum(x, len(along), back=value.op == "cumsum_back")
    return align(y, axes, value.axes)


def _product(term: Term, result: Value, known: Known) -> Tensor:
    matrix, operand = (_to(known[factor], DTYPES[result.dtype]) for factor in term[:2])
    lead = _lead(operand, term.operand)
    matrix = matrix.mT if term.transposed else matrix
    source = *matrix.shape[:-2], matrix.shape[-1]
    shared = count(term.operand.axes) // prod(source)
    operand = operand.reshape(*lead, *[shared] * (shared > 1), *source)
    if matrix.dim() == 3:
        product = torch.einsum("...gi,goi->...go", operand, matrix)
    else:
        product = torch.nn.functional.linear(operand, matrix)
    return product.reshape((*lead, *shape_of(result)))


def run(program: Program, tensors: Arguments, reverse: bool) -> list[Tensor]:
    """The outputs and the final states. Sequences are (time, batch, features)."""
    (time, batch, _), device, real = tensors[0].shape, tensors[0].device, DTYPES[program.real]
    leaves = (*program.inputs, *program.parameters)
    # Each is widened once, so that the parts of its gradient add up before they are rounded.
    given = zip(leaves, tensors, strict=False)
    known: Known = {value: _to(t, real) if t.is_floating_point() else t for value, t in given}
    lengths, steps = known.get(LIVE), torch.arange(time, device=device).unsqueeze(1)
    if lengths is not None:
        lengths = lengths.clamp(0, time)
        known[LIVE] = steps < lengths

    def in_order(sequence: Tensor) -> Tensor:
        """Reverses each row within its length, if the steps run in reverse."""
        if not reverse or lengths is None:
            return sequence.flip(0) if reverse else sequence
        mirrored = torch.where(known[LIVE], lengths - 1 - steps, steps)
        return sequence[mirrored, torch.arange(batch, device=device)]

    for value in program.inputs:
        if value != LIVE:
            known[value] = in_order(known[value]).reshape(time, batch, *shape_of(value))

    # What each state holds, as (length, batch, *axes) with the oldest step first.
    held: Known = {}
    for pasts, entry in zip(program.entries.values(), tensors[len(leaves) :], strict=True):
        shape = (batch, pasts[0].label.lag, *pasts[0].part.shape)
        entry = number(0, real, device).expand(shape) if entry is None else entry.reshape(shape)
        held.update(zip(pasts, _taken_apart(_to(entry, real), pasts), strict=True))

    def shift(past: Value) -> Tensor:
        """Passes the whole sequence through a state, and returns what comes out."""
        later = known[program.states[past]].expand(time, *held[past].shape[1:])
        whole = torch.cat([held[past], later])
        if lengths is None or not past.is_line:
            held[past] = whole[time:]
        else:
            newest = torch.arange(past.label.length, device=device).unsqueeze(1) + lengths
            held[past] = whole[newest, torch.arange(batch, device=device)]
        return whole[:time]

    loops, levels = program.separation
    loop_of = {value: loop.nodes for loop in loops for value in loop.nodes}
    for value in levels:  # Each comes after all that it reads, but for the rest of its loop.
        if (loop := loop_of.get(value)) and value == loop[0]:
            _loop(program, loop, known, held, time)
            for line in filter(attrgetter("is_line"), loop):
                shift(line)
        elif not loop and value not in known:
            known[value] = shift(value) if value.op == "past" else _compute(value, known, device)

    results = []
    for value in program.outputs.values():
        y = known[value].expand(time, batch, *shape_of(value))
        results.append(
            _fresh(in_order(y.reshape(time, batch, count(value.axes))), DTYPES[value.dtype])
        )
    for pasts in program.entries.values():
        entry = _put_together([held[past] for past in pasts], pasts)
        results.append(_fresh(entry if pasts[0].label.lag > 1 else entry.squeeze(1), real))
    return results


def _places(pasts: Sequence[Value], device: torch.device) -> list[Tensor]:
    return places(pasts, partial(torch.arange, device=device))


def _taken_apart(entry: Tensor, pasts: Sequence[Value]) -> Sequence[Tensor]:
    """Each state as (length, batch, *axes), from its name's (batch, steps, ...)."""
    if not any(past.label.part for past in pasts):
        return entry.transpose(0, 1).split([past.label.length for past in pasts])
    return [entry.flatten(1)[:, at].transpose(0, 1) for at in _places(pasts, entry.device)]


def _put_together(held: list[Tensor], pasts: Sequence[Value]) -> Tensor:
    if not any(past.label.part for past in pasts):
        return torch.cat(held).transpose(0, 1)
    order = torch.cat([at.flatten() for at in _places(pasts, held[0].device)]).argsort()
    entry = torch.cat([each.transpose(0, 1).flatten(1) for each in held], 1)[:, order]
    return entry.unflatten(1, (pasts[0].label.lag, *pasts[0].part.shape))


def _loop(program: Program, loop: Iterable[Value], known: Known, held: Known, time: int) -> None:
    """Runs a feedback loop step by step. Updates `known`, and `held` but for delay lines."""
    inside = set(loop)
    values = [value for value in program.values if value in inside and value.op != "past"]
    pasts = [past for past in program.states if past in inside]
    device = held[pasts[0]].device
    if time == 0:  # There is no step, but the empty results must still reach every parameter.
        known |= {past: held[past][:0] for past in pasts}
        for value in values:
            known[value] = _compute(value, known, device)
        return
    now = {arg: known[arg] for value in values for arg in value.args if arg not in inside}
    # One unbind has one gradient, where each index would have a whole sequence of its own.
    sliced = {value: tensor.unbind() for value, tensor in now.items() if value.varies}
    waiting = {past: deque(held[past][:time].unbind()) for past in pasts}
    readers = (value for value in program.values if value not in inside or value.is_line)
    read = [*(s for value in readers for s in program.sources(value)), *program.outputs.values()]
    kept: dict[Value, list[Tensor]] = {value: [] for value in read if value in inside}

    for t in range(time):
        now |= {value: steps[t] for value, steps in sliced.items()}
        now |= {past: queue.popleft() for past, queue in waiting.items()}
        for value in values:
            now[value] = _compute(value, now, device)
        for value, so_far in kept.items():
            so_far.append(now[value])
        for past, queue in waiting.items():
            queue.append(now[program.states[past]])
    known |= {value: torch.stack(so_far) for value, so_far in kept.items()}
    held |= {past: waiting[past][0].unsqueeze(0) for past in pasts if not past.is_line}


def _to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy that the caller may change in place, with no harm to an input or to backward."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
