"""What the contests on a GPU share. Their peers are in `gpu_*.py`."""

from importlib import import_module

import torch

AGREEMENT = 0.05  # the error allowed in a peer's gradients, as a share of their norm


class Sides:
    """One case in training: stqla's work as `ours`, and that of each of `peers` by its name.

    It is made from the device and the case, once in each side's process.
    """

    peers = ()

    def theirs(self, name):
        """The peer's work, or None if its gradients are not ours."""
        raise NotImplementedError

    def variants(self):
        """Further works of ours to time, by their labels."""
        return {}


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def training(function, inputs, seed, parameters=()):
    sources = [*(x.requires_grad_() for x in inputs), *parameters]
    return lambda: torch.autograd.grad(function(*inputs), sources, seed)


def output_of(module):
    return lambda *inputs: module(inputs if len(inputs) > 1 else inputs[0])[0]


def agree(expected, got):
    pairs = zip(expected, got, strict=True)
    return all((b.float() - a).norm() <= AGREEMENT * a.float().norm() for a, b in pairs)
