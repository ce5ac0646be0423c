"""Other implementations of a trial's cell, on the same weights and inputs.

A peer takes a `Trial` and returns a function from the output's gradient to a piece of work. The
work runs forward and backward, and returns the output, the inputs' gradients and the weights'.
Some peers also take None for that gradient, and then only run forward.
"""

import warnings
from functools import partial
from itertools import islice
from statistics import median_low

import numpy as np
import torch

from stqla.measure import gradients, largest_error

from .arrays import Jax, JaxHoisted, Loop, Scan

CHECKED_STEPS = 160  # past the end of the longest chunk
TOLERANCE = 1e-3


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
        layer(Loop(), weights, *(x[:2] for x in trial.inputs))
    return weights


def in_torch(forward, inputs, weights):
    def work(seed):
        y = forward(*inputs)
        return y, *gradients([y], [seed], [*inputs, *weights])

    return lambda seed: partial(work, seed)


def loop(layer, trial):
    weights = merged_weights(layer, trial)
    return in_torch(partial(layer, Loop(), weights), trial.inputs, weights.values())


def compiled_scan(layer, trial):
    weights, arrays = merged_weights(layer, trial), Scan()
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


class Referee:
    """Admits a peer only if its output and its inputs' gradients are those of stqla.

    It looks at the first steps of the very problem that is timed: over thousands of steps, a
    chaotic cell would part from itself. Half of the rows must agree, since at a kink or a spike one
    rounding error can change the rest of a row.
    """

    def __init__(self, trial, training=True):
        self.trial, self.seed, self.probe, found = trial, None, None, []
        with torch.set_grad_enabled(training):
            y = trial.rnn(tuple(trial.inputs))[0]
        y = y[0] if isinstance(y, tuple) else y
        if training:
            self.seed, self.probe = trial.seeds[0], trial.seeds[0].clone()
            self.probe[CHECKED_STEPS:] = 0
            found = gradients([y], [self.probe], [*trial.inputs, *trial.rnn.parameters()])
        self.expected = [_first_steps(each) for each in (y, *found[: len(trial.inputs)])]

    def admit(self, peer):
        """The peer's work, which has run once, or else the reason why it is not timed."""
        try:
            with warnings.catch_warnings(action="ignore"):
                seeded = peer(self.trial)
                found = islice(seeded(self.probe)(), len(self.expected))
                results = [_first_steps(as_tensor(each)) for each in found]
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed"
        except Exception as error:  # One broken peer must not cost the whole run.
            return f"failed with {error!r:.100}"
        pairs = list(zip(results, self.expected, strict=True))
        error = median_low(
            max(largest_error([found[:, row]], [wanted[:, row]]) for found, wanted in pairs)
            for row in range(self.trial.shape.batch)
        )
        return seeded(self.seed) if error <= TOLERANCE else f"differs by {error:.0e}"


def _first_steps(tensor):
    """What belongs to a static input counts as a single step."""
    return (tensor[:CHECKED_STEPS] if tensor.ndim == 3 else tensor[None]).detach()


def as_tensor(array):
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array))
