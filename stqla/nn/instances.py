"""Keeps a layer's parameters where their names say: `u.W` is the attribute `W` of a module `u`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from stqla.ir.cell import Param
from stqla.nn.stored import Named


class InstanceModule(Named):
    """Holds the parameters of a cell that another calls. Its layer does all the computing."""

    def forward(self) -> None:
        """Is called for the sake of hooks, such as those with which pruning computes a weight."""

    def extra_repr(self) -> str:
        own = *self.named_parameters(recurse=False), *self.named_buffers(recurse=False)
        return ", ".join(f"{name}: {tuple(tensor.shape)}" for name, tensor in own)


def register(module: nn.Module, param: Param, tensor: Tensor) -> None:
    *path, name = param.name.split(".")
    for instance in path:
        if not hasattr(module, instance):
            module.add_module(instance, InstanceModule())
        module = getattr(module, instance)
    if param.learned:
        module.register_parameter(name, nn.Parameter(tensor))
    else:
        module.register_buffer(name, tensor)


class ParameterReader:
    """Reads a layer's parameters afresh, as much of PyTorch works by swapping them."""

    def __init__(self, params: Sequence[Param]) -> None:
        numbers: dict[tuple[int, str], int] = {}  # The layer itself is module 0.
        self.places: list[tuple[int, bool, str]] = []
        for param in params:
            owner, (*path, name) = 0, param.name.split(".")
            for instance in path:
                owner = numbers.setdefault((owner, instance), len(numbers) + 1)
            self.places.append((owner, param.learned, name))
        self.instances = list(numbers)  # each one's parent, and its name there
        plain = len(params) > 1 and not numbers and all(param.learned for param in params)
        self.pick = itemgetter(*(param.name for param in params)) if plain else None

    def read(self, layer: nn.Module) -> Sequence[Any]:
        if not is_dynamo_compiling():
            try:  # A module's own tables are ten times as fast to read as its attributes.
                return self.pick(layer._parameters) if self.pick else self._from_tables(layer)
            except (AttributeError, KeyError):  # One is computed from others.
                pass
        modules = [layer]
        for parent, name in self.instances:
            modules.append(getattr(modules[parent], name))
            modules[-1]()
        return [getattr(modules[owner], name) for owner, _, name in self.places]

    def _from_tables(self, layer: nn.Module) -> list[Any]:
        modules: list[Any] = [layer]
        for parent, name in self.instances:
            modules.append(modules[parent]._modules[name])
        return [
            (modules[owner]._parameters if learned else modules[owner]._buffers)[name]
            for owner, learned, name in self.places
        ]
