"""Single steps, whose inputs and outputs are (batch, features)."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from stqla.runtime import ops
from stqla.runtime.routine import Routine

Tensors = Sequence[Tensor]


def step(
    routine: Routine, save: bool, inputs: Tensors, weights: Tensors, states: Tensors
) -> tuple[Tensors, Tensors]:
    """A step as a sequence of one."""
    outputs, finals = ops.eager(routine, [x[None] for x in inputs], weights, states, False, save)
    # The outputs are fresh, so they can be reshaped in place, which is cheaper than a view.
    return [y.squeeze_(0) for y in outputs], finals


class BoundStep:
    """`step` on the CPU in float32 or float64, for contiguous tensors with the batch of `x`.

    At small sizes the engine spends longer describing tensors to a kernel than the kernel runs.
    Here every shape and stride is settled once, so that a call only fills in the addresses.
    """

    def __init__(self, routine: Routine, save: bool, x: Tensor) -> None:
        way: Any = routine.engine._way(x.dtype, x.device)[0]
        self.runner = way.prepare(save).runner
        self.routine, self.batch, self.finals = routine, len(x), len(routine.state_shapes)
        self.saved = (routine.engine.saved_size(1, len(x), x.dtype, x.device),) if save else None
        shapes = [*routine.state_shapes, *[(width,) for width in routine.output_widths]]
        examples = [torch.empty((len(x), *shape), device="meta") for shape in shapes]
        self.results = [(tuple(like.shape), like.stride(), x.dtype) for like in examples]

        # What follows each address, in the order of `Plan.arguments`.
        strides: list[tuple[int, ...]] = [(0, width) for width in routine.input_widths]
        strides += [()] * len(routine.weight_shapes)
        strides += [(prod(shape),) for shape in routine.state_shapes] * 2
        strides += [(0, width) for width in routine.output_widths]
        self.fields: list[int] = []
        self.slots = []
        for each in strides:
            self.slots.append(len(self.fields))
            self.fields += 0, *each

    def __call__(self, *tensors: Tensor) -> tuple[Tensors, Tensors]:
        """The outputs and final states, from the inputs, weights and states."""
        results = _apply(self, *tensors) if self.saved else self.run(tensors, None)
        return results[self.finals :], results[: self.finals]

    def run(self, tensors: Tensors, saved: Tensor | None) -> Tensors:
        """The final states, then the outputs."""
        results = [_empty_strided_cpu(*result) for result in self.results]
        tensors, fields = [*tensors, *results], self.fields.copy()
        for slot, tensor in zip(self.slots, tensors, strict=True):
            fields[slot] = tensor.data_ptr()
        self.runner(1, self.batch, tensors, fields, saved, False)
        return results


class _FusedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        saved = _empty_strided_cpu(bound.saved, (1,), torch.uint8)
        ops.remember(ctx, bound.routine, False, tensors, saved)
        return tuple(bound.run(tensors, saved))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        held, count = [*ctx.saved_tensors], len(ctx.routine.input_widths)
        held[:count] = [x[None] for x in held[:count]]
        finals = len(ctx.routine.state_shapes)
        seeds = [*[None if g is None else g[None] for g in grads[finals:]], *grads[:finals]]
        found = ops.gradients(ctx, held, seeds, ctx.needs_input_grad[1:])
        return None, *[None if g is None else g.squeeze(0) for g in found[:count]], *found[count:]


_apply = ops.bare_apply(_FusedStep)
