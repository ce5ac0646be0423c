"""A program's plans, compiled on first use, and the work of handing them tensors."""

import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stqla.schedule.plan import Plan, Ref
from stqla.schedule.planner import plan_backward, plan_forward
from stqla.step.program import Program, Value
from stqla.targets.tensors import DTYPES

NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Planning adds values to a program's builder, and LLVM has global state.
COMPILING = threading.RLock()

Tensors = Sequence[Tensor]
MaybeTensors = Sequence[Tensor | None]
Task = bool | frozenset[Value]
"""A forward task says whether to save. A backward one holds what needs a gradient."""


def backend(kind: str) -> Any:
    """The module that has `target`, `source`, `empty` and `Runner` for a kind of device."""
    return import_module(
        {"cpu": "stqla.targets.cpu.launcher", "cuda": "stqla.targets.cuda.backend"}[kind]
    )


class Compiled:
    """Runs a program in one dtype on one device. Results are written to the caller's `outputs`."""

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        self.program, self.device = program, device
        self.target = backend(device.type).target(NAMES[dtype], program)
        self._plans: dict[Task, Plan] = {}
        self._calls: dict[Task, _Call] = {}

    def plan(self, task: Task) -> Plan:
        with COMPILING:
            if task not in self._plans:
                if isinstance(task, bool):
                    self._plans[task] = plan_forward(self.program, self.target, task)
                else:
                    self._plans[task] = plan_backward(self.program, self.target, sorted(task))
            return self._plans[task]

    def prepare(self, task: Task) -> "_Call":
        if task not in self._calls:
            with COMPILING:
                if task not in self._calls:
                    self._calls[task] = _Call(self.plan(task), self.device)
        return self._calls[task]

    def kept_bytes(self, steps: Any, batch: Any) -> Any:
        return (self._plans.get(True) or self.plan(True)).kept_bytes(steps, batch)

    def forward(
        self,
        inputs: Tensors,
        weights: Tensors,
        states: MaybeTensors,
        outputs: Tensors,
        kept: Tensor | None,
        reverse: bool,
    ) -> list[Tensor]:
        """Returns the final states."""
        return self.prepare(kept is not None)(inputs, weights, states, outputs, kept, reverse)[0]

    def backward(
        self,
        inputs: Tensors,
        weights: Tensors,
        grad_finals: dict[Value, Tensor | None],
        outputs: Tensors,
        kept: Tensor,
        reverse: bool,
        wanted: frozenset[Value],
    ) -> dict[Value, Tensor]:
        """`inputs` end with the gradients of the forward outputs, and `outputs` take those of the
        wanted inputs. Returns the gradients that reach weights and initial states."""
        call = self.prepare(wanted)
        pasts = [state.data[1] for state in call.plan.states]
        states = [grad_finals.get(past) for past in pasts]
        finals, gradients = call(inputs, weights, states, outputs, kept, reverse)
        return gradients | dict(zip(pasts, finals, strict=True))


class _Call:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.runner = backend(device.type).Runner(plan, device)
        self.empty = backend(device.type).empty
        self.real = DTYPES[plan.target.real]
        self.shapes = [self._shape(past.axes) for past in plan.states]

    def _shape(self, axes: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.plan.sizes[axis] for axis in axes)

    def __call__(
        self,
        inputs: Tensors,
        weights: Tensors,
        states: MaybeTensors,
        outputs: Tensors,
        kept: Tensor | None,
        reverse: bool,
    ) -> tuple[list[Tensor], dict[Value, Tensor]]:
        """The final states, and the weights' gradients."""
        plan, device = self.plan, self.device
        steps, batch, _ = inputs[0].shape
        tensors = [x if x.stride(2) == 1 else _with_dense_rows(x, 2) for x in inputs]
        fields = _describe(tensors, steps, reverse)
        weights = list(map(Tensor.contiguous, weights))
        fields += map(Tensor.data_ptr, weights)
        tensors += weights
        for state, shape in zip(states, self.shapes, strict=True):
            if state is None:
                state = torch.zeros(shape, dtype=self.real, device=device)
                fields += state.data_ptr(), 0
            else:
                state = state if state.is_contiguous() else _with_dense_rows(state, 1)
                fields += state.data_ptr(), state.stride(0)
            tensors.append(state)
        finals = [self.empty((batch, *shape), self.real, device) for shape in self.shapes]
        for state in finals:
            fields += state.data_ptr(), state.stride(0)
        fields += _describe(outputs, steps, reverse)
        gradients = {}
        for matrix, i in plan.matrices.items():
            gradients[matrix] = self.empty(weights[i].shape, weights[i].dtype, device)
            fields.append(gradients[matrix].data_ptr())

        tensors += *finals, *outputs, *gradients.values()
        totals = self.runner(steps, batch, tensors, fields, kept, reverse)
        for (weight, ref), rows in zip(plan.totals, totals, strict=True):
            part = self._total(weight, ref, rows)
            gradients[weight] = gradients[weight] + part if weight in gradients else part
        return finals, gradients

    def _total(self, weight: Value, ref: Ref, rows: Tensor) -> Tensor:
        """Sums a weight's gradient over its rows, and over the axes that the weight lacks."""
        if ref.axes == weight.axes and len(ref.axes) == 1:
            return rows.sum(0)
        order = [0] + [1 + ref.axes.index(axis) for axis in dict.fromkeys(weight.axes + ref.axes)]
        rows = rows.view(len(rows), *self._shape(ref.axes)).permute(order)
        return rows.sum([0, *range(1 + len(weight.axes), rows.dim())]).contiguous()


def _describe(sequences: Tensors, steps: int, reverse: bool) -> list[int]:
    """Kernels run in reverse by starting at the last step, with a negative stride."""
    fields: list[int] = []
    for sequence in sequences:
        address, (step, row, _) = sequence.data_ptr(), sequence.stride()
        if reverse:
            address, step = address + (steps - 1) * step * sequence.itemsize, -step
        fields += address, step, row
    return fields


def _with_dense_rows(tensor: Tensor, outer: int) -> Tensor:
    """Kernels take any strides in the first `outer` dimensions only. Repeats stay unwritten."""
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:outer])]
    return distinct.contiguous().expand(tensor.shape)
