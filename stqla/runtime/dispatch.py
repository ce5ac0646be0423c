"""Runs one layer, by the quickest path that is right for the call.

Eager calls go straight to the kernels, since the dispatcher costs more than a small step does.
Whatever records a graph sees the custom op `stqla::forward`. Whatever needs more than a first-order
gradient, and any device with no kernels, gets the reference.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stqla.compiler import Task
from stqla.runtime import draws, extras, ops
from stqla.runtime.gradients import is_transformed
from stqla.runtime.precision import checked_precision
from stqla.runtime.routine import DEVICES, Mode, Routine, described
from stqla.schedule.signature import Role
from stqla.targets.binder import Arguments, Layout
from stqla.targets.internals import has_tangents, modes_may_be_active


def run_layer(
    routine: Routine, tensors: list[Any], mode: tuple, extras_added: bool = False
) -> list[Tensor]:
    """The outputs and the final state, from the inputs, any resets and lengths, the parameters,
    and the state's entries. An entry that is None starts from the cell's `init`.

    `mode` has the fields of a `Mode`. It may be a plain tuple, which is quicker to make.
    """
    if is_dynamo_compiling():
        return _record_layer(routine, tensors, Mode(*mode))
    if routine.has_extras and not extras_added:
        mode = Mode._make(mode)
        if extras.are_needed(routine, tensors, mode):
            return _run_with_extras(routine, tensors, mode)
    key = mode, torch.is_grad_enabled()
    plain = not (modes_may_be_active() or has_tangents(tensors))
    if not (plain and (bound := routine.recent(key, tensors))):
        mode = Mode._make(mode)
        if not ((mode.kernels and _has_kernels(tensors)) or _exports_onnx()):
            return routine.reference(tensors, mode)
        variant = routine.check(tensors, mode)
        save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if ops.needs_dispatcher(tensors):
            # An exported graph serves inference. If it is trained after all, backward recomputes.
            save = save and not (torch.compiler.is_exporting() or torch.jit.is_tracing())
            return ops.record(routine, variant, tensors, mode, save)
        bound = routine.bind(key, variant, Task(save), tensors, mode)
    call = bound.call
    return _apply((routine, bound), *tensors) if call.saves else call(tensors)


def _has_kernels(tensors: Arguments) -> bool:
    x = tensors[0]
    return x.numel() != 0 and x.device.type in DEVICES and not is_transformed(tensors)


def _exports_onnx() -> bool:
    """The op becomes a loop there, where the reference would be unrolled to one length."""
    capturing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return capturing and torch.onnx.is_in_onnx_export()


def _run_with_extras(routine: Routine, tensors: list[Any], mode: Mode) -> list[Tensor]:
    """Adds the starts, masks, noise and ages that the program reads, and runs it."""
    x, layout, cell = tensors[0], mode.layout, routine.cell
    inputs, given = len(cell.inputs), len(tensors) - len(routine.entries)
    rows = () if layout.batch is None else (x.shape[layout.batch],)
    entries = dict(zip(routine.entries, tensors[given:], strict=True))
    forgets, starts = mode.reset and routine.lines, {}
    if routine.started and (forgets or any(entries[name] is None for name in routine.started)):
        leaves = [*tensors[:inputs], *tensors[given - len(cell.params) : given]]
        named = dict(zip([*cell.inputs, *cell.params], leaves, strict=True))
        # Autocast would round the result of a product in an `init`, and not only its factors.
        with torch.autocast(x.device.type, enabled=False) if mode.autocast else nullcontext():
            starts = extras.starts(routine, named, rows, x, mode.layer)
        for name, start in starts.items():
            if entries[name] is None:
                entries[name] = start.expand((*rows, *routine.entries[name]))

    if forgets or routine.locked:
        walk = extras.walk_of(tensors[inputs:], mode)
    masks = {
        key: draws.signs(entries.pop(key), f"{mode.layer}.{key}", (*rows, *shape), x)
        for key, shape in routine.locked.items()
    }
    added = []
    for draw, width in routine.draws[mode.training]:
        if draw.key:
            mask, masks[draw.key] = draws.locked(draw, masks[draw.key], x, walk)
            added.append(mask)
        else:
            added.append(draws.fresh(draw, width, x))
    if forgets:
        ages, final_age = extras.ages(walk)
        added.append(layout.leave(ages.float()))

    tensors = [*tensors[:inputs], *added, *tensors[inputs:given], *entries.values()]
    results = list(run_layer(routine, tensors, mode, extras_added=True))
    for i, name in enumerate(entries, -len(entries)) if forgets else ():
        if name in routine.lines:
            final = extras.forget(layout.enter(results[i], Role.STATE), starts.get(name), final_age)
            results[i] = layout.leave(final, Role.STATE)
    return [*results, *(m if mode.training else torch.zeros_like(m) for m in masks.values())]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: tuple, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.routine, (call, ctx.variant, ctx.mode) = bound
        *results, kept = call(tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        held, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        return None, *ops.differentiate(ctx.routine, ctx.variant, ctx.mode, held, grads, wanted)


# `_Fused.apply` without its Python prologue, which is for `torch.func`.
_apply = super(torch.autograd.Function, _Fused).apply


def _record_layer(routine: Routine, tensors: list[Any], mode: Mode) -> list[Tensor]:
    """Dynamo cannot trace the compiler, so it records one op, which later stages see through."""
    # An error from within the op would come wrapped in one of Dynamo's.
    inputs = len(routine.cell.inputs)
    unflagged = tensors[:inputs] + tensors[inputs + mode.reset + mode.lengths :]
    rules = mode.layout, mode.autocast, mode.layer
    checked_precision(routine.cell, routine.signature, unflagged, *rules)

    *options, kernels, layout = mode
    kernels = kernels and not is_transformed(tensors)  # Only Dynamo knows of its tangents.
    names = routine.description, routine.build
    return torch.ops.stqla.forward.layer(tensors, *names, *options, kernels, *layout)


torch.library.define(
    "stqla::forward.layer",
    "(Tensor?[] tensors, str description, str build, bool training, bool reverse, str layer, "
    "bool lengths, bool reset, bool trace, ScalarType? autocast, bool kernels, int? time, "
    "int? batch) -> Tensor[]",
)


@torch.library.impl(
    "stqla::forward.layer", ["CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"]
)
def _layer(tensors: list[Any], description: str, build: str, *fields: Any) -> list[Tensor]:
    *options, time, batch = fields
    return list(run_layer(described(description), tensors, (*options, Layout(time, batch))))
