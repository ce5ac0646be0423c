"""Runs a step program and its adjoint through generated kernels."""

from typing import Any

import torch
from torch import Tensor

from stqla.runtime.compiled import COMPILING, Compiled, MaybeTensors, Tensors, backend
from stqla.step.program import Program


def supports(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def _widens(dtype: torch.dtype, device: torch.device) -> bool:
    """Few processors do arithmetic in half precision, so the CPU does none."""
    return dtype.itemsize == 2 and device.type == "cpu"


class Engine:
    """Compiles what each call needs, once. It trusts its arguments, so callers check them.

    Sequences are (time, batch, features) and share a dtype with the matrices. States are
    (batch, *axes), or None for zeros; they and the other weights are float32 or float64.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._sources = [*program.inputs, *program.weights, *program.states]
        self._widths = [program.m.count(value.axes) for value in program.outputs]
        self._ways: dict[tuple[torch.dtype, torch.device], tuple[Compiled, Any, bool]] = {}

    def forward(
        self, inputs: Tensors, weights: Tensors, states: MaybeTensors, reverse: bool, save: bool
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """The outputs, the final states, and if `save`, what `backward` will need."""
        x = inputs[0]
        (steps, batch, _), dtype, device = x.shape, x.dtype, x.device
        way, empty, widens = self._way(dtype, device)
        if widens:
            inputs, weights = _widened(inputs), _widened(weights)
        outputs = [empty((steps, batch, n), inputs[0].dtype, device) for n in self._widths]
        kept = empty((way.kept_bytes(steps, batch),), torch.uint8, device) if save else None
        finals = way.forward(inputs, weights, states, outputs, kept, reverse)
        return [y.to(dtype) for y in outputs] if widens else outputs, finals, kept

    def backward(
        self,
        inputs: Tensors,
        weights: Tensors,
        saved: Tensor,
        grad_outputs: MaybeTensors,
        grad_finals: MaybeTensors,
        reverse: bool,
        wanted: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """The wanted ones among the gradients of the inputs, weights and initial states."""
        program, x = self.program, inputs[0]
        way, empty, widens = self._way(x.dtype, x.device)
        given = dict(zip(self._sources, [*inputs, *weights], strict=False))
        sequences = [*inputs] + [
            x.new_zeros(width).expand(*x.shape[:2], width) if g is None else g
            for width, g in zip(self._widths, grad_outputs, strict=True)
        ]
        if widens:
            sequences, weights = _widened(sequences), _widened(weights)
        sources = frozenset(v for v, wants in zip(self._sources, wanted, strict=True) if wants)
        dtype = sequences[0].dtype
        found = {v: empty(given[v].shape, dtype, x.device) for v in program.inputs if v in sources}
        ends = dict(zip(program.states, grad_finals, strict=True))
        found |= way.backward(sequences, weights, ends, [*found.values()], saved, reverse, sources)

        for value in sources.intersection(given):
            if value not in found:
                found[value] = given[value].new_zeros(given[value].shape)
            elif widens:
                found[value] = found[value].to(given[value].dtype)
        return [found[value] if value in sources else None for value in self._sources]

    def saved_size(self, steps: Any, batch: Any, dtype: torch.dtype, device: torch.device) -> Any:
        return self._way(dtype, device)[0].kept_bytes(steps, batch)

    def source(self, target: str, dtype: torch.dtype) -> str:
        """The generated code for training, as one file."""
        device = torch.device({"llvm": "cpu", "cuda": "cuda"}[target])
        compiled = Compiled(
            self.program, torch.float32 if _widens(dtype, device) else dtype, device
        )
        plans = {
            "forward": compiled.plan(True),
            "backward": compiled.plan(frozenset(self._sources)),
        }
        return backend(device.type).source(plans)

    def _way(self, dtype: torch.dtype, device: torch.device) -> tuple[Compiled, Any, bool]:
        """What runs such tensors, what allocates them, and whether they become float32 first."""
        if (dtype, device) not in self._ways:
            with COMPILING:
                widens = _widens(dtype, device)
                computed = torch.float32 if widens else dtype
                way = Compiled(self.program, computed, device)
                self._ways.setdefault((dtype, device), (way, backend(device.type).empty, widens))
        return self._ways[dtype, device]


def _widened(tensors: Tensors) -> list[Tensor]:
    return [tensor.float() for tensor in tensors]
