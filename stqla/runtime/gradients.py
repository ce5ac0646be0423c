"""The gradients of a call's tensors, from those of its results. None stands for zeros."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stqla.compiler import Task
from stqla.runtime.routine import Mode, Routine, Variant
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import Port, Role
from stqla.targets.binder import DTYPES, FLOATS, Arguments, check
from stqla.targets.internals import has_tangents, transforms_may_be_active

Gradients = list[Tensor | None]


def is_transformed(tensors: Arguments) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return transforms_may_be_active() or has_tangents(tensors)


def need_reference(grads: Arguments) -> bool:
    """Whether the gradients will be differentiated, or have no memory that a kernel could read."""
    if torch.is_grad_enabled() or is_transformed(grads):
        return True
    try:
        for grad in grads:
            if type(grad) is Tensor:
                grad.data_ptr()
    except RuntimeError:  # It is batched or sparse.
        return True
    return False


def by_kernels(
    routine: Routine,
    variant: Variant,
    mode: Mode,
    held: Arguments,
    grads: Arguments,
    wanted: Sequence[bool],
) -> Gradients:
    """`held` is the call's tensors, and then the bytes that it saved."""
    (_, program, signature), x = variant, held[0]
    names, states = program.differentiable
    ports = [port for port, flag in zip(signature.reads, wanted, strict=True) if flag]
    task = Task(
        wanted=tuple(p.name for p in ports if p.role is not Role.STATE and p.name in names),
        wanted_states=tuple(p.name for p in ports if p.role is Role.STATE),
    )
    if task == Task():
        return [None] * len(wanted)
    adjoint = routine.code(variant, task, x.device).signature
    inputs, outputs = len(program.inputs), len(program.outputs)
    seeds = [
        x.new_zeros(()).expand(*x.shape[:-1], *port.shape) if g is None else g
        for port, g in zip(signature.writes, grads[:outputs], strict=False)
    ]
    finals = dict(zip(states, grads[outputs:], strict=True))
    carried = [finals[port.name] for port in adjoint.reads if port.role is Role.STATE]
    parameters = held[inputs : inputs + len(program.parameters)]
    arguments = [*held[:inputs], *seeds, *parameters, *carried, _aligned(held[-1])]

    key = mode, program, task
    if bound := routine.recent(key, arguments):
        call = bound[0]
    else:  # Checked again, since `module.half()` may have changed the weights meanwhile.
        check(adjoint, arguments, mode.layout, _convertible)
        call = routine.bind(key, variant, task, arguments, mode)
    found = {(p.role, p.name): g for p, g in zip(adjoint.writes, call(arguments), strict=True)}
    return [
        found.get((port.role, port.name)) if flag else None
        for port, flag in zip(signature.reads, wanted, strict=True)
    ]


def by_autograd(
    run: Callable[[Arguments], list[Tensor]],
    tensors: Arguments,
    grads: Arguments,
    wanted: Sequence[bool],
) -> Gradients:
    """From a second run in plain operations, so that they can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # An alias has a gradient of its own, though its tensor be passed twice or feed another.
        tensors = [t.view_as(t) if flag else t for t, flag in zip(tensors, wanted, strict=True)]
        pairs = zip(run(tensors), grads, strict=True)
    live = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    if not live:
        return [None] * len(wanted)
    sources = [t for t, flag in zip(tensors, wanted, strict=True) if flag]
    ys, gs = zip(*live, strict=True)
    found = iter(torch.autograd.grad(ys, sources, gs, create_graph=again, allow_unused=True))
    return [next(found) if flag else None for flag in wanted]


def _aligned(kept: Tensor) -> Tensor:
    """A hook on saved tensors may have moved the bytes."""
    aligned = kept.is_contiguous() and kept.data_ptr() % CACHE_LINE == 0
    return kept if aligned else kept.clone(memory_format=torch.contiguous_format)


def _convertible(port: Port) -> Sequence[torch.dtype]:
    exact = port.role is Role.WEIGHT or not DTYPES[port.dtype].is_floating_point
    return (DTYPES[port.dtype],) if exact else FLOATS
