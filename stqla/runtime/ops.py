"""The custom ops that graphs record."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stqla import compiler
from stqla.compiler import Task
from stqla.runtime import gradients, onnx
from stqla.runtime.first_format import FirstFormat
from stqla.runtime.keys import key_for, read_key, run_key
from stqla.runtime.routine import DEVICES, Mode, Routine, Variant
from stqla.targets.binder import DTYPES, STANDARD, Arguments
from stqla.targets.internals import early_modes_may_be_active, has_tangents, modes_may_be_active


def needs_dispatcher(tensors: Arguments) -> bool:
    """Whether a tracer, a mode or a tensor's own kind needs a call to go through an op."""
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if tracing or modes_may_be_active() or early_modes_may_be_active():
        return True
    # The memory of a lazily negated or lazily zero tensor does not hold its values.
    plain = (Tensor, torch.nn.Parameter)
    return any(
        type(t) not in plain or t.is_neg() or not t.data_ptr() for t in tensors if t is not None
    )


def record(
    routine: Routine, variant: Variant, tensors: Arguments, mode: Mode, save: bool
) -> list[Tensor]:
    """Runs a layer through the op, so that a tracer or a mode sees it."""
    if torch.jit.is_tracing():
        onnx.register_for_tracing()
    entered = _entered(variant, tensors, mode)
    *results, _ = forward(entered, key_for(routine, mode), mode.reverse, save)
    return mode.layout.leave_all(variant.signature.writes, results)


def differentiate(
    routine: Routine,
    variant: Variant,
    mode: Mode,
    held: Arguments,
    grads: Arguments,
    wanted: Sequence[bool],
) -> gradients.Gradients:
    """What `gradients.by_kernels` gives, by the quickest path that is right for the call."""
    *tensors, kept = held
    if gradients.need_reference(grads):
        return gradients.by_autograd(partial(routine.reference, mode=mode), tensors, grads, wanted)
    if not needs_dispatcher([*held, *grads]):
        return gradients.by_kernels(routine, variant, mode, held, grads, wanted)
    signature, layout = variant.signature, mode.layout
    tensors, grads = _entered(variant, tensors, mode), layout.enter_all(signature.writes, grads)
    found = iter(backward(tensors, kept, grads, key_for(routine, mode), mode.reverse, [*wanted]))
    return layout.leave_all(signature.reads, [next(found) if flag else None for flag in wanted])


def _entered(variant: Variant, tensors: Arguments, mode: Mode) -> list[Tensor]:
    """The tensors as the ops take them: in the standard layout, and with no state missing."""
    ports = variant.signature.reads
    entered = mode.layout.enter_all(ports, tensors)
    x = entered[0]
    return [
        x.new_zeros(p.shape, dtype=DTYPES[p.dtype]).expand(x.shape[1], *p.shape) if t is None else t
        for p, t in zip(ports, entered, strict=True)
    ]


def _run(save: bool, routine: Routine, tensors: Arguments, mode: Mode) -> list[Tensor]:
    """The op's work. Its arguments may come from anywhere, so they are checked like any others."""
    if has_tangents(tensors):
        raise NotImplementedError("a captured graph has no forward-mode gradient: call the module")
    x = tensors[0]
    if x.device.type in DEVICES and x.numel():
        return routine.run(Task(save), tensors, mode)
    if save and x.device.type not in DEVICES:
        raise ValueError(f"there are no kernels for {x.device}")
    results = routine.reference(tensors, mode)
    return [*results, _shapes(save, routine, tensors, mode)[-1]] if save else results


def _shapes(save: bool, routine: Routine, tensors: Arguments, mode: Mode) -> list[Tensor]:
    """Empty tensors like those that `_run` gives."""
    x, (_, program, signature, _) = tensors[0], routine.check(tensors, mode)
    if save:
        signature = compiler.build(program, DEVICES[x.device.type][0], Task(save)).signature
    shapes = (STANDARD.shape(port, signature, *x.shape[:2]) for port in signature.writes)
    return [
        x.new_empty(shape, dtype=DTYPES[port.dtype])
        for shape, port in zip(shapes, signature.writes, strict=True)
    ]


def _results(run: Any, tensors: list[Tensor], key: str, reverse: bool, save: bool) -> list[Tensor]:
    results = run_key(partial(run, save), key, tensors, reverse)
    return results if save else [*results, tensors[0].new_empty(0, dtype=torch.uint8)]


@torch.library.custom_op("stqla::forward", mutates_args=())
def forward(tensors: list[Tensor], key: str, reverse: bool, save: bool) -> list[Tensor]:
    """The outputs, the final states, and last the bytes for `backward`: none unless `save`."""
    return _results(_run, tensors, key, reverse, save)


forward.register_fake(partial(_results, _shapes))


@torch.library.custom_op("stqla::backward", mutates_args=())
def backward(
    tensors: list[Tensor],
    saved: Tensor,
    grads: list[Tensor | None],
    key: str,
    reverse: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those `tensors` that are `wanted`, from `grads` of outputs and finals."""
    routine, mode = read_key(key, reverse)
    x, variant = tensors[0], routine.check_again(tensors, mode)
    signature = variant.signature
    if (len(grads), len(wanted)) != (len(signature.writes), len(tensors)):
        raise ValueError(f"expected {len(signature.writes)} gradients and {len(tensors)} flags")
    # The dispatcher writes out lazy tensors, but not those in a list that may hold None.
    grads = [g.resolve_neg() if g is not None and g.data_ptr() else None for g in grads]
    if x.numel():
        found = gradients.by_kernels(routine, variant, mode, [*tensors, saved], grads, wanted)
    else:  # With no step, only the states have a gradient: that of the finals.
        finals = [None if g is None else g.clone() for g in grads[len(variant.program.outputs) :]]
        found = [None] * (len(tensors) - len(finals)) + finals
    return [
        tensor.new_zeros(tensor.shape) if grad is None else grad.to(tensor.dtype)
        for tensor, grad, flag in zip(tensors, found, wanted, strict=True)
        if flag
    ]


@backward.register_fake
def _backward_shapes(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip(tensors, rest[-1], strict=True) if flag]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.key, ctx.reverse, save = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[-1] if save else None)


def _autograd(ctx: Any, grads: Arguments) -> tuple[Any, ...]:
    (*tensors, kept), wanted = ctx.saved_tensors, tuple(ctx.needs_input_grad[0])
    routine, mode = read_key(ctx.key, ctx.reverse)
    if isinstance(routine, FirstFormat):
        run = partial(routine.translated, Routine.reference, mode=mode)
        return gradients.by_autograd(run, tensors, grads[:-1], wanted), None, None, None
    if kept is None:  # An exported graph saves nothing, so its forward pass runs again.
        with torch.no_grad():
            kept = forward(tensors, ctx.key, ctx.reverse, True)[-1]
    variant = routine.check(tensors, mode)
    found = differentiate(routine, variant, mode, [*tensors, kept], grads[:-1], wanted)
    return found, None, None, None


forward.register_autograd(_autograd, setup_context=_setup)
