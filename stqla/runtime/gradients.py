"""The gradients of a call's tensors, from those of its results. None stands for zeros."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stqla.compiler import Task
from stqla.runtime.routine import Mode, Routine, StagedVariant, Variant, one_step_of
from stqla.runtime.stages import repeated
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import Port, Role
from stqla.step.static import HELD
from stqla.targets.binder import Arguments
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
    x, (_, program, signature, staged) = held[0], variant
    if staged:
        return _by_stages(routine, staged, mode, held, grads, wanted)
    one_step = mode.layout.time is None
    key = program, x.device, one_step, *wanted
    if key not in routine.adjoints:
        routine.adjoints[key] = _wiring(routine, variant, x.device, wanted, one_step)
    if not (wiring := routine.adjoints[key]):
        return [None] * len(wanted)
    inputs = len(program.inputs)
    seeds = [
        x.new_zeros(()).expand(*x.shape[:-1], *port.shape) if g is None else g
        for port, g in zip(signature.writes, grads[: len(program.outputs)], strict=False)
    ]
    carried = [None if n is None else grads[n] for n in wiring.carried]
    parameters = held[inputs : inputs + len(program.parameters)]
    arguments = [*held[:inputs], *seeds, *parameters, *carried, _aligned(held[-1])]
    results = routine.run(wiring.task, arguments, mode, variant)
    return [None if n is None else results[n] for n in wiring.found]


class AdjointWiring(NamedTuple):
    """How an adjoint's ports meet those of its program."""

    task: Task
    carried: list[int | None]  # for each state that it reads, which of the results' gradients
    found: list[int | None]  # for each of the call's tensors, which of its results


def _wiring(
    routine: Routine, variant: Variant, device: torch.device, wanted: Sequence[bool], one_step: bool
) -> AdjointWiring | None:
    """None if nothing that is wanted has a gradient."""
    program, reads = variant.program, variant.signature.reads
    names, states = program.differentiable
    ports = [port for port, flag in zip(reads, wanted, strict=True) if flag]
    task = Task(
        wanted=tuple(p.name for p in ports if p.role is not Role.STATE and p.name in names),
        wanted_states=tuple(p.name for p in ports if p.role is Role.STATE),
    )
    if task == Task():
        return None
    # If all states are wanted, a step's adjoint is the same as a sequence's.
    task = task._replace(one_step=one_step and len(task.wanted_states) < len(states))
    adjoint = routine.code(variant, task, device).signature
    finals = {name: n for n, name in enumerate(states, len(program.outputs))}
    results = {_identity(port): n for n, port in enumerate(adjoint.writes)}
    return AdjointWiring(
        task,
        [finals.get(port.name) for port in adjoint.reads if port.role is Role.STATE],
        [results.get(_identity(port)) if port in ports else None for port in reads],
    )


def _identity(port: Port) -> tuple[bool, str]:
    """A state may share its name with an input. The gradient of a held input comes as a state."""
    return port.role is Role.STATE or port.name.startswith(HELD), port.name


def _by_stages(
    routine: Routine,
    staged: StagedVariant,
    mode: Mode,
    held: Arguments,
    grads: Arguments,
    wanted: Sequence[bool],
) -> Gradients:
    """The same for a layer with static inputs. Forward saves nothing of the prelude, which is only
    one step, so that runs again here."""
    (stages, prelude, main, _), (*tensors, kept), once = staged, held, one_step_of(mode)
    early, early_wanted = stages.for_prelude(tensors), stages.for_prelude(wanted)
    rows: list[Tensor] = []
    if prelude.program.outputs:
        *rows, early_kept = routine.run(Task(save=True), early, once, prelude)
    names, ports = prelude.program.differentiable[0], prelude.signature.reads
    needed = any(flag and p.name in names for p, flag in zip(ports, early_wanted, strict=True))

    late = stages.for_main(tensors, repeated(rows, tensors[0], mode.layout))
    late_wanted = stages.for_main(wanted, [needed] * len(rows))
    found = by_kernels(routine, main, mode, [*late, kept], grads, late_wanted)
    seeds = [found.pop(len(stages.sequences)) for _ in rows]
    pairs = list(zip(stages.sequences + stages.rest, found, strict=True))
    if rows and needed:
        seeds = [g if g is None else g.view(row.shape) for g, row in zip(seeds, rows, strict=True)]
        found = by_kernels(routine, prelude, once, [*early, early_kept], seeds, early_wanted)
        pairs += zip(stages.early, found, strict=True)
    totals: Gradients = [None] * len(wanted)
    for slot, gradient in pairs:  # Both programs may read a parameter.
        if gradient is not None:
            totals[slot] = gradient if (other := totals[slot]) is None else other + gradient
    return totals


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
