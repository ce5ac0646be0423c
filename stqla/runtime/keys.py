"""The key of `stqla::forward`: a string that tells an exported graph's op what to compute.

In format 2 it is JSON: the layer's description and the call's options. The op takes a `Routine`'s
tensors, as (time, batch, features), whose order follows from the cell's text alone.

In format 1 it took what the steps read, in the order of that release's step program.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from stqla.cache import source_digest
from stqla.catalog import read
from stqla.graphs import postorder
from stqla.runtime.precision import NAMES
from stqla.runtime.routine import Mode, Routine, binding_of, described
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.passes import round_products
from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Value, m
from stqla.targets.binder import DTYPES, Arguments

FORMAT = 2
_OPTIONS = ("lengths", "reset", "training", "trace")

Run = Callable[[Routine, Arguments, Mode], list[Tensor]]


def key_for(routine: Routine, mode: Mode) -> str:
    options = {name: getattr(mode, name) for name in _OPTIONS}
    fields = {"format": FORMAT, "layer": routine.description, "options": options}
    # The size of the saved bytes may change with the source, which PyTorch's caches cannot know.
    return json.dumps(
        fields | {"autocast": mode.autocast and NAMES[mode.autocast], "build": source_digest()}
    )


def read_key(key: str, reverse: bool) -> tuple[Routine, Mode]:
    try:
        layer, mode = _parse(key)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"this string does not name a compiled cell: {key[:80]!r}") from error
    return described(layer) if isinstance(layer, str) else layer, mode._replace(reverse=reverse)


def run_key(run: Run, key: str, tensors: Arguments, reverse: bool) -> list[Tensor]:
    """What `run` gives for an op's arguments, of either format."""
    routine, mode = read_key(key, reverse)
    if not tensors or tensors[0].dim() != 3:
        raise ValueError("expected a floating-point input of shape (time, batch, features)")
    if isinstance(routine, FirstFormat):
        return routine.translated(run, tensors, mode)
    return run(routine, tensors, mode)


@lru_cache(maxsize=1024)
def _parse(key: str) -> tuple["str | FirstFormat", Mode]:
    fields = json.loads(key)
    if (version := fields.get("format", 1)) > FORMAT:
        raise ValueError(f"this program has format {version}, so it needs a later stqla")
    mode = Mode(**{name: fields["options"][name] for name in _OPTIONS})
    if version == FORMAT:
        return fields["layer"], mode._replace(autocast=DTYPES.get(fields["autocast"]))
    cell = read(fields["text"], fields["name"])
    return FirstFormat(cell, binding_of(fields), FirstFormat.CHAIN), mode


class FirstFormat(Routine):
    """In format 1, the graph itself computed all that comes from parameters alone. So here those
    weights are the parameters, in the order in which the equations first reach them."""

    CHAIN = 256  # Each step of a delay was a state, and there were no more than this.

    def lower(self, options: Options, precision: Precision) -> tuple[Lowering, Program]:
        real, narrow = precision.real, dict(precision.narrow)
        lowering, program = super().lower(options, Precision(real, real, real, precision.narrow))
        reached = {v: i for i, v in enumerate(postorder(lowering.made, lambda value: value.args))}
        weights = {
            value: Value(
                "param", (), value.axes, narrow.get(f"#{i}", real), label=Label("named", f"#{i}")
            )
            for i, value in enumerate(sorted(program.weights, key=reached.__getitem__))
        }
        program = program.rewritten(lambda value, args: weights.get(value) or rebuild(value, args))
        masks, first = sorted(lowering.rates, key=reached.__getitem__), len(self.cell.inputs)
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
            tensors.append(
                torch.stack([next(states) for _ in pasts], 1) if pasts[1:] else next(states)
            )
        results = run(self, tensors, mode)
        outputs, finals = results[: len(program.outputs)], results[len(program.outputs) :]
        for pasts, final in zip(program.entries.values(), finals, strict=True):
            outputs += (
                [step.clone(memory_format=torch.contiguous_format) for step in final.unbind(1)]
                if pasts[1:]
                else [final]
            )
        return outputs
