"""Makes a peer of a layer from `*_layers.py` or `recurrences.py`, in PyTorch or in JAX."""

from functools import partial

import torch

from stqla.measure import gradients

from .arrays import Jax, JaxHoisted, TorchLoop, TorchScan


class Weights(dict):
    """A trial's weights, merged as a layer asks for them, and so before any timing starts.

    `w["A B"]` puts A's outputs before B's, and `w["A B | C D"]` also puts their inputs before those
    of C and D. Matrices are (in, out). Every other parameter is as the cell stores it.
    """

    def __init__(self, trial, merged=()):
        super().__init__(merged)
        self.params, self.stored = trial.cell.params, trial.rnn.l0.state_dict()
        self.sizes = trial.sizes

    def __missing__(self, key):
        def get(name):
            return self.stored[name].mT if self.params[name].source else self.stored[name]

        def join(tensors, axis):
            return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]

        merged = join([join([*map(get, part.split())], -1) for part in key.split("|")], 0)
        self[key] = merged.clone(memory_format=torch.contiguous_format).requires_grad_()
        return self[key]


def merged_weights(layer, trial):
    weights = Weights(trial)
    with torch.no_grad():
        layer(TorchLoop(), weights, *(x[:2] for x in trial.inputs))
    return weights


def in_torch(forward, inputs, weights):
    """The last step of making a peer, from a function of the inputs and the weights it reads."""

    def work(seed):
        with torch.set_grad_enabled(seed is not None):
            y = forward(*inputs)
        return [y] if seed is None else [y, *gradients([y], [seed], [*inputs, *weights])]

    return lambda seed: partial(work, seed)


def loop(layer, trial):
    weights = merged_weights(layer, trial)
    return in_torch(partial(layer, TorchLoop(), weights), trial.inputs, weights.values())


def compiled_scan(layer, trial):
    weights, arrays = merged_weights(layer, trial), TorchScan()
    torch.compiler.reset()  # Or it would stop compiling after eight shapes.
    forward = torch.compile(lambda *xs: layer(arrays, weights, *xs), fullgraph=True, dynamic=False)
    return in_torch(forward, trial.inputs, weights.values())


def _in_jax(both, trial, weights):
    """`both` goes from a seed, the inputs and the weights to the output and all the gradients."""
    import jax

    def convert(tensor):
        return jax.device_put(tensor.detach().numpy(), jax.devices("cpu")[0])

    def work(seed):
        return jax.tree.leaves(jax.block_until_ready(compiled(seed, *arguments)))

    compiled, arguments = jax.jit(both), jax.tree.map(convert, [trial.inputs, [*weights.values()]])
    return lambda seed: partial(work, convert(seed))


def jax_scan(layer, trial, inside=False):
    import jax

    weights = merged_weights(layer, trial)

    def forward(inputs, merged):
        return layer(Jax(inside), Weights(trial, zip(weights, merged, strict=True)), *inputs)

    def both(seed, *arguments):
        y, backward = jax.vjp(forward, *arguments)
        return y, backward(seed)

    return _in_jax(both, trial, weights)


def jax_hoisted(layer, trial, key):
    """For a loop whose one product is of the last output and the weights `key`.

    A scan adds to their gradient at every step. This finds it afterwards, in one large product.
    """
    import jax

    weights = merged_weights(layer, trial)

    def forward(inputs, merged, offsets):
        named = Weights(trial, zip(weights, merged, strict=True))
        named[key] = jax.lax.stop_gradient(named[key])
        return layer(JaxHoisted(offsets), named, *inputs)

    def both(seed, *arguments):
        offsets = jax.numpy.zeros((*seed.shape[:2], weights[key].shape[1]))
        y, backward = jax.vjp(forward, *arguments, offsets)
        of_inputs, of_weights, of_products = backward(seed)
        before, after = (x.reshape(-1, x.shape[-1]) for x in (y[:-1], of_products[1:]))
        of_weights[list(weights).index(key)] = before.T @ after
        return y, of_inputs, of_weights

    return _in_jax(both, trial, weights)
