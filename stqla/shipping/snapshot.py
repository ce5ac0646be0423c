"""A module as it is now, for inference: step programs, and float32 copies of what they read."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from stqla.ir.cell import Cell
from stqla.nn.convert import forward_hooks, hooks_of
from stqla.nn.module import Recurrent
from stqla.nn.ports import shapes_of
from stqla.runtime.reference import evaluate, shape_of
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.optimise import optimise
from stqla.step.program import Program
from stqla.step.stacking import ConstantFolder, Stack
from stqla.step.static import cut
from stqla.step.value import Value
from stqla.step.verify import verify
from stqla.targets.binder import FLOATS, expect
from stqla.targets.rounding import FORMATS, Format, rounded
from stqla.targets.snapshot import Snapshot


def snapshot(module: Recurrent, format: Format = "float32") -> Snapshot:
    """It refuses a module that cannot be shipped."""
    if format not in FORMATS:
        raise ValueError(f"expected weights to be one of {FORMATS}, but got {format!r}")
    _check_shippable(module)
    cell, layers = module.cell, module._layers()
    stack = Stack({e._name: Lowering(cell, e._binding, Options(), Precision()) for e in layers})
    known = _parameters(module, stack.program.parameters)

    def computed(values: dict[str, Value]) -> dict[str, np.ndarray]:
        with torch.autocast("cpu", enabled=False):
            tensors = evaluate([*values.values()], known, torch.device("cpu"))
        return {name: t.contiguous().numpy() for name, t in zip(values, tensors, strict=True)}

    folder = ConstantFolder()
    program, prelude, start = (
        verify(folder.fold(each)) if each.outputs else None for each in _programs(stack, cell)
    )
    assert program
    folded = *folder.vectors.items(), *folder.matrices.items()
    weights = computed({parameter.label.name: value for value, parameter in folded})
    for name in (parameter.label.name for parameter in folder.matrices.values()):
        if format == "int8" and not np.isfinite(weights[name]).all():
            raise ValueError(f"cannot store {name.split()[0]} as int8, since it is not finite")
        weights[name] = rounded(weights[name], format)

    starts = computed({key: value for key, value in stack.starts.items() if not value.varies})
    shapes = {f"{e._name}.{n}": shape for e in layers for n, shape in e._routine.entries.items()}
    return Snapshot(
        cell,
        layers={layer._name: layer._binding for layer in layers},
        inputs=shapes_of([*cell.inputs], cell, layers[0]._binding),
        outputs=shapes_of([*cell.outputs], cell, layers[-1]._binding),
        program=program,
        prelude=prelude,
        start=start,
        noise={value.label.name: draw for value, draw in stack.draws.items()},
        weights=weights,
        format=format,
        state={k: np.broadcast_to(starts.get(k, np.float32(0)), shapes[k]) for k in stack.starts},
        masks={key: shape for key, shape in shapes.items() if key not in stack.starts},
    )


def _programs(stack: Stack, cell: Cell) -> tuple[Program, Program, Program]:
    """The main program, the prelude and the start. The last two may have no outputs."""
    prelude, main = cut(optimise(verify(stack.program)), cell.statics)
    statics = tuple(value for value in stack.program.inputs if value.label.name in cell.statics)
    starts = {key: value for key, value in stack.starts.items() if value.varies}
    start = replace(stack.program, inputs=statics, outputs=starts, states={})
    return main, prelude, optimise(start)


def _check_shippable(module: Recurrent) -> None:
    """Refuses a module that may compute anything but its cell's steps, in order."""
    name = type(module).__name__
    if not isinstance(module, Recurrent):
        is_convertible = isinstance(module, nn.RNNBase | nn.RNNCellBase)
        advice = "; convert it with stqla.from_torch" if is_convertible else ""
        raise TypeError(f"expected a module that stqla compiled, but got {name}{advice}")
    if module.bidirectional or any(layer._reverse for layer in module._layers()):
        raise ValueError(
            "cannot ship a bidirectional or reversed module: it starts from the end of the whole "
            "sequence, which a stream has not yet seen"
        )
    for fixed in ("sequence_lens", "initial_h", "initial_c"):  # as `from_onnx` may leave them
        if hasattr(module, fixed):
            raise ValueError(
                f"cannot ship this module, whose {fixed} is fixed for each row of one batch; "
                f"delete it first, with `del module.{fixed}`"
            )
    for each in (module, *module._layers()):
        if not getattr(each.forward, "__module__", "").startswith("stqla.nn."):
            raise TypeError(
                f"cannot ship this {name}, which overrides forward; load its weights into a plain "
                "module, and ship that"
            )
        if hooks := forward_hooks(each):
            raise ValueError(
                f"cannot ship this {name}, whose hook {hooks[0]!r} may change what it computes; "
                "remove the hook first"
            )


@torch.no_grad()
def _parameters(module: Recurrent, leaves: tuple[Value, ...]) -> dict[Value, Tensor]:
    """Copies of the weights that a call in `eval()` would use. Hooks such as pruning's compute
    those, and in that mode `spectral_norm` does not iterate."""
    modes = {each: each.training for each in module.modules()}
    tensors: list[Tensor] = []
    try:
        module.eval()
        for layer in module._layers():
            for hook in hooks_of(layer, "forward_pre"):
                hook(layer, ())
            tensors += layer._tensors()
    finally:
        for each, mode in modes.items():
            each.training = mode
    copies = {}
    for leaf, tensor in zip(leaves, tensors, strict=True):
        if expect(tensor, leaf.label.name, shape_of(leaf), FLOATS, tensor.device).is_meta:
            raise ValueError("cannot ship a module on the meta device, which has no weights")
        copies[leaf] = tensor.detach().to("cpu", torch.float32, copy=True)
    return copies
