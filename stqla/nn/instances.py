"""Keeps a layer's parameters where their names say: `u.W` is the attribute `W` of a module `u`."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from stqla.ir.cell import Param
from stqla.nn.stored import Named


class InstanceModule(Named):
    """Holds the parameters of a cell that another calls. Its layer does all the computing."""

    def forward(self) -> None:
        """Does nothing. The layer calls it to run hooks, with which pruning computes a weight."""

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
        # Parameters that follow one another in one table of one module are read together.
        self.groups = []
        for (path, table), group in groupby(params, _home):
            names = [param.name.rpartition(".")[2] for param in group]
            self.groups.append((path, table, names, itemgetter(*names)))

    def read(self, layer: nn.Module) -> list[Any]:
        if not is_dynamo_compiling():
            try:  # A module's own tables are ten times as fast to read as its attributes.
                found: list[Any] = []
                for path, table, names, pick in self.groups:
                    module: Any = layer
                    for name in path:
                        module = module._modules[name]
                    picked = pick(getattr(module, table))
                    found += picked if len(names) > 1 else (picked,)
                return found
            except (AttributeError, KeyError):  # A parameter is computed from others.
                pass
        return self._from_attributes(layer)

    def _from_attributes(self, layer: nn.Module) -> list[Any]:
        modules: dict[tuple[str, ...], nn.Module] = {(): layer}
        for path, *_ in self.groups:
            for n, name in enumerate(path):
                if path[: n + 1] not in modules:
                    modules[path[: n + 1]] = instance = getattr(modules[path[:n]], name)
                    instance()
        return [getattr(modules[path], name) for path, _, names, _ in self.groups for name in names]


def _home(param: Param) -> tuple[tuple[str, ...], str]:
    """The instances on the way to a parameter, and the table in which the last of them keeps it."""
    return tuple(param.name.split(".")[:-1]), "_parameters" if param.learned else "_buffers"
