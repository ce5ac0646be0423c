"""Runs the ops of programs that were exported in format 1.

Such an op takes what the steps read, in the order of that release's step program.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stqla.graphs import postorder
from stqla.runtime.routine import Mode, Routine
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.passes import round_products
from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Value, m
from stqla.targets.binder import Arguments

Run = Callable[[Routine, Arguments, Mode], list[Tensor]]


class FirstFormat(Routine):
    """In format 1, the graph itself computed all that comes from parameters alone. So here those
    weights are the parameters, in the order in which the equations first reach them."""

    CHAIN = 256  # Each step of a delay was a state, and a cell had at most this many.

    def lower(self, options: Options, precision: Precision) -> tuple[Lowering, Program]:
        real, narrow = precision.real, dict(precision.narrow)
        lowering, program = super().lower(options, Precision(real, real, real, precision.narrow))
        reached = {v: i for i, v in enumerate(postorder(lowering.made, lambda value: value.args))}
        weights = {}
        for i, value in enumerate(sorted(program.weights, key=reached.__getitem__)):
            label, dtype = Label("named", f"#{i}"), narrow.get(f"#{i}", real)
            weights[value] = Value("param", (), value.axes, dtype, label=label)
        program = program.rewritten(lambda value, args: weights.get(value) or rebuild(value, args))
        masks, first = sorted(lowering.draws, key=reached.__getitem__), len(self.cell.inputs)
        inputs = (*program.inputs[:first], *masks, *program.inputs[first + len(masks) :])
        outputs = {name: m.cast(value, precision.output) for name, value in program.outputs.items()}
        program = replace(
            program, inputs=inputs, parameters=tuple(weights.values()), outputs=outputs
        )
        return lowering, round_products(program, precision.product)

    def translated(self, run: Run, tensors: Arguments, mode: Mode) -> list[Tensor]:
        """Flags were sequences of 0 and 1, and each step of a state was a tensor of its own."""
        program = self.variant(mode, Precision()).program
        inputs, given = len(program.inputs), len(program.inputs) + len(program.parameters)
        tensors, states = list(tensors[:given]), iter(tensors[given:])
        if mode.lengths:
            tensors[inputs - 1] = (tensors[inputs - 1] != 0).sum((0, 2))
        if mode.reset:
            tensors[inputs - 1 - mode.lengths] = tensors[inputs - 1 - mode.lengths][..., 0] != 0
        for pasts in program.entries.values():
            steps = [next(states) for _ in pasts]
            tensors.append(torch.stack(steps, 1) if len(steps) > 1 else steps[0])
        results = run(self, tensors, mode)
        outputs, finals = results[: len(program.outputs)], results[len(program.outputs) :]
        for pasts, final in zip(program.entries.values(), finals, strict=True):
            if len(pasts) > 1:
                outputs += [s.clone(memory_format=torch.contiguous_format) for s in final.unbind(1)]
            else:
                outputs.append(final)
        return outputs
