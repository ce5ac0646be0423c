"""Makes a peer of a layer from the package of a cell's authors.

A layer is given by a function of the weights `w` and the sizes `n`, both by name, which returns
its forward pass. The tests check the cells against the same peers.
"""

from functools import partial, wraps
from types import SimpleNamespace

import torch

from stqla.measure import gradients


def time_first(tensor):
    return tensor


def batch_first(tensor):
    return tensor.transpose(0, 1) if tensor.ndim == 3 else tensor


def peer(layout=time_first):
    """`layout` takes a sequence to the layer's own layout, and back. It is never timed."""

    def decorate(layer):
        @wraps(layer)
        def prepare(trial, **options):
            stored = trial.rnn.l0.state_dict()
            learned = [name for name, _ in trial.rnn.l0.named_parameters()]
            w = {name: stored[name].clone().requires_grad_(name in learned) for name in stored}
            w = SimpleNamespace(**w)
            forward = layer(w, SimpleNamespace(**trial.sizes), **options)
            inputs = [layout(x.detach()).contiguous().requires_grad_() for x in trial.inputs]
            weights = {name: getattr(w, name) for name in learned}

            def work(seed):
                if seed is None:
                    with torch.no_grad():
                        return map(layout, [forward(*inputs)])
                y = forward(*inputs)
                return restored(y, gradients([y], [seed], [*inputs, *weights.values()]))

            def restored(y, slopes):
                yield from map(layout, [y, *slopes[: len(inputs)]])
                for name, slope in zip(weights, slopes[len(inputs) :], strict=True):
                    yield slope.view_as(stored[name])

            return lambda seed: partial(work, seed if seed is None else layout(seed).contiguous())

        return prepare

    return decorate


@torch.no_grad()
def adopt(module, w, /, **theirs):
    """Loads each weight whole into the module's parameter of that name, which takes its place."""
    for name, key in theirs.items():
        parameter = module.get_parameter(key)
        setattr(w, name, parameter.copy_(getattr(w, name).view_as(parameter)))
    return module
