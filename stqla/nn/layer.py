"""One direction of one layer: its parameters, and the call that feeds them to a routine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stqla.ir.cell import Binding, Cell
from stqla.nn.initial import initial_values
from stqla.nn.instances import ParameterReader, register
from stqla.nn.stored import Stored
from stqla.runtime import extras
from stqla.runtime.dispatch import run_layer
from stqla.runtime.reference import state_dtype
from stqla.runtime.routine import routine_for
from stqla.targets.binder import Layout

State = dict[str, Tensor]
Request = tuple[bool, bool, bool, torch.dtype | None, bool, Layout]  # `Mode`'s last fields


class Layer(Stored):
    """Holds the parameters under their written names, so its own names start with an underscore."""

    _derived = ("_cell", "_binding", "_name", "_reverse", "_routine", "_keys", "_reader")
    _obsolete = ("_routines", "_expected", "_entries", "_has_kernels")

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
        self._restore(cell, {**vars(binding), "name": name, "reverse": reverse})
        for param in cell.params.values():
            shape = param.shape(binding.sizes)
            register(self, param, torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def forward(
        self, inputs: Sequence[Tensor], state: Mapping[str, Tensor], request: Request
    ) -> list[Tensor]:
        """The outputs and then the final state. `inputs` end with any resets and lengths."""
        tensors = [*inputs, *self._reader.read(self), *map(state.get, self._keys)]
        mode = (self.training, self._reverse, self._name, *request)
        return run_layer(self._routine, tensors, mode)

    def reset_parameters(self) -> None:
        tensors = self._tensors()
        if all(tensor.is_meta for tensor in tensors):
            return
        cell = self._cell.unrolled(self._binding)
        values = initial_values(cell, self._binding, state_dtype(tensors[0].dtype))
        for tensor, value in zip(tensors, values.values(), strict=True):
            if hasattr(tensor, "device_mesh"):  # FSDP has sharded it
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
            with torch.no_grad():
                tensor.copy_(value)

    def extra_repr(self) -> str:
        own = {name: param for name, param in self._cell.params.items() if "." not in name}
        sizes = self._binding.sizes
        return ", ".join(f"{name}: {param.shape(sizes)}" for name, param in own.items())

    def _tensors(self) -> Sequence[Any]:
        return self._reader.read(self)

    def _initial_state(self, rows: tuple[int, ...], like: Tensor) -> State:
        """The state before the first step, without the entries that start from static inputs."""
        routine, named = self._routine, dict(zip(self._cell.params, self._tensors(), strict=True))
        starts, state = extras.starts(routine, named, rows, like, self._name), {}
        for key, (name, shape) in zip(self._keys, routine.entries.items(), strict=True):
            if not routine.started.get(name):
                zeros = like.new_zeros((*rows, *shape), dtype=state_dtype(like.dtype))
                state[key] = zeros + starts[name] if name in starts else zeros
        return state

    def _fields(self, attributes: dict[str, Any]) -> tuple[Cell, dict[str, Any]]:
        place = {"name": attributes["_name"], "reverse": attributes["_reverse"]}
        return attributes["_cell"], vars(attributes["_binding"]) | place

    def _restore(self, cell: Cell, fields: dict[str, Any]) -> None:
        self._cell, self._binding = cell, Binding(fields["sizes"], fields["consts"])
        self._name, self._reverse = fields["name"], fields["reverse"]
        self._routine = routine_for(cell, self._binding)
        self._reader = ParameterReader([*cell.params.values()])
        self._keys = [f"{self._name}.{name}" for name in self._routine.entries]
