"""One direction of one layer: its parameters, and the call that feeds them to a routine."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor, nn

from stqla.ir.cell import Binding, Cell
from stqla.nn import history
from stqla.nn.initial import initial_values
from stqla.runtime import ops
from stqla.runtime.reference import shape_of, state_dtype
from stqla.runtime.routine import FLOATS, Recipe, Shape, expect, routine_for
from stqla.step.lower import Options

State = dict[str, Tensor]


class Layer(nn.Module):
    """Holds the parameters under their written names, so its own names start with an underscore."""

    def __init__(
        self,
        cell: Cell,
        binding: Binding,
        name: str,
        reverse: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._cell = cell
        self._binding, self._name, self._reverse = binding, name, reverse
        # Lowered now, as torch.compile cannot trace that. Kernels wait for their first call.
        choices = product((False, True), repeat=3)
        self._routines = {(*c, False): routine_for(cell, binding, Options(*c)) for c in choices}

        # Each parameter's shape, whether it must have the input's own dtype, and what to call it.
        self._expected: dict[str, tuple[Shape, bool, str]] = {}
        for param in cell.params.values():
            shape = param.shape(binding.sizes)
            exact = param.learned and param.source is not None
            self._expected[param.name] = shape, exact, f"{name}.{param.name}, given the input,"
            empty = torch.empty(shape, device=device, dtype=dtype)
            if param.learned:
                self.register_parameter(param.name, nn.Parameter(empty))
            else:
                self.register_buffer(param.name, empty)

        # Each entry of the state: its name, its shape without the batch, and the steps it holds.
        self._entries: dict[str, tuple[str, Shape, int]] = {}
        plain = self._routines[Options()]
        self._has_kernels = plain.has_kernels
        for past in plain.lowered.oldest.values():
            held, lag = past.data
            shape = (lag, *shape_of(past)) if lag > 1 else shape_of(past)
            self._entries[f"{name}.{held}"] = held, shape, lag
        self.reset_parameters()

    def reset_parameters(self) -> None:
        tensors = [getattr(self, name) for name in self._expected]
        if all(tensor.is_meta for tensor in tensors):
            return
        values = initial_values(self._cell, self._binding, state_dtype(tensors[0].dtype))
        for tensor, value in zip(tensors, values.values(), strict=True):
            if hasattr(tensor, "device_mesh"):  # FSDP has sharded it
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
            with torch.no_grad():
                tensor.copy_(value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {shape}" for name, (shape, *_) in self._expected.items())

    def forward(
        self,
        inputs: Sequence[Tensor],
        state: Mapping[str, Tensor],
        reset: Tensor | None,
        live: Tensor | None,
        trace: bool,
        fused: bool,
        autocast: bool,
    ) -> tuple[dict[str, Tensor], State]:
        """The outputs and the final state, for checked inputs of shape (time, batch, features)."""
        x = inputs[0]
        (time, batch, _), dtype, device = x.shape, x.dtype, x.device
        wide = state_dtype(dtype)
        options = (live is not None, reset is not None, self.training, trace)
        if options not in self._routines:
            self._routines[options] = routine_for(self._cell, self._binding, Options(*options))
        routine = self._routines[options]
        lowered = routine.lowered

        inputs = list(inputs)
        if lowered.masks:
            for mask, p in zip(lowered.masks, routine.rates([], dtype, device), strict=True):
                kept = torch.rand(time, batch, prod(shape_of(mask)), dtype=wide, device=device) >= p
                inputs.append(torch.where(kept, 1 / (1 - p), 0).to(dtype))
        inputs += [flags.to(dtype) for flags in (reset, live) if flags is not None]

        entries: list[Tensor | None] = []
        for key, (name, shape, _) in self._entries.items():
            if key in state:
                expect(state[key], f"state {key!r}", (batch, *shape), (wide, dtype), device)
                entries.append(state[key])
            else:
                init = self._init(name, dtype, device, autocast)
                entries.append(None if init is None else init.expand(batch, *shape))

        weights = self._compute(routine.weights, dtype, device, autocast)
        if lowered.taps:
            inits = [self._init(name, dtype, device, autocast) for name in lowered.oldest]
            outputs, ends = history.run(
                lowered, inputs, weights, entries, inits, (reset, live), self._reverse
            )
        else:
            states, fused = self._unpack(entries, dtype), fused and self._has_kernels
            outputs, ends = ops.run(routine, inputs, weights, states, self._reverse, fused)
            ends = self._pack(ends)
        finals = dict(zip(self._entries, ends, strict=True))
        return dict(zip(lowered.outputs, outputs, strict=True)), finals

    def _init(
        self, name: str, dtype: torch.dtype, device: torch.device, autocast: bool
    ) -> Tensor | None:
        """A state's value before the first step, or None if that is zero."""
        recipe = self._routines[False, False, False, False].inits.get(name)
        return None if recipe is None else self._compute(recipe, dtype, device, autocast)[0]

    def _compute(
        self, recipe: Recipe, dtype: torch.dtype, device: torch.device, autocast: bool
    ) -> list[Tensor]:
        """Reads and checks the parameters afresh, as much of PyTorch works by swapping them."""
        parameters, held = [], self._parameters
        narrow, either = (FLOATS, FLOATS) if autocast else ((dtype,), (dtype, state_dtype(dtype)))
        for name in recipe.names:
            tensor = held[name] if name in held else getattr(self, name)
            shape, exact, label = self._expected[name]
            parameters.append(expect(tensor, label, shape, narrow if exact else either, device))
        return recipe(parameters, dtype, device)

    def _unpack(self, entries: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
        """The program's states, one for each step that an entry holds. None stands for zeros."""
        wide = state_dtype(dtype)
        states: list[Tensor | None] = []
        for entry, (_, _, steps) in zip(entries, self._entries.values(), strict=True):
            if entry is None:
                states += [None] * steps
            else:
                entry = entry if entry.dtype is wide else entry.to(wide)
                states += entry.unbind(1) if steps > 1 else [entry]
        return states

    def _pack(self, states: Sequence[Tensor]) -> list[Tensor]:
        entries, start = [], 0
        for _, _, steps in self._entries.values():
            held = list(states[start : start + steps])
            entries.append(torch.stack(held, 1) if steps > 1 else held[0])
            start += steps
        return entries
