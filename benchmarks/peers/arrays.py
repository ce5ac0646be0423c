"""The array libraries that the layers in `*_layers.py` run on, each behind the same few names."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map


class Arrays:
    """`scan(step, state, *sequences)` stacks y, where `state, y = step(state, *items)`."""

    def gated(self, gates, *sequences):
        """c = f * c + u and h = c * o, where `gates` gives f, u and o. An o of None means 1."""
        f, u, o = gates(*sequences)
        c = self.scan(lambda c, f, u: (self.addcmul(u, f, c),) * 2, self.zeros_like(u[0]), f, u)
        return c if o is None else c * o

    def delay(self, x, steps=1):
        return self.cat([self.zeros_like(x[:steps]), x[:-steps]], 0)


class TorchLoop(Arrays):
    """PyTorch, with a Python loop over time."""

    softplus, silu = map(staticmethod, (F.softplus, F.silu))

    def __getattr__(self, name):
        return getattr(torch, name)

    def linear(self, x, weight, plus):
        if x.dim() == 2:
            return torch.addmm(plus, x, weight)
        return torch.addmm(plus, x.flatten(0, 1), weight).unflatten(0, x.shape[:2])

    def chunk(self, x, count):
        return x.chunk(count, -1)

    def split(self, x, widths):
        return x.split(widths, -1)

    def contiguous(self, x):
        return x.contiguous()

    def running_max(self, x):
        return x.cummax(0).values

    def invert_unit_lower(self, x):
        """The inverse of the identity plus what lies below the diagonal of `x`."""
        identity = torch.eye(x.shape[-1])
        return torch.linalg.solve_triangular(x, identity, upper=False, unitriangular=True)

    def layernorm(self, x, gain=None, bias=None):
        return F.layer_norm(x, x.shape[-1:], gain, bias)

    def scan(self, step, state, *sequences):
        outputs = []
        # One unbind has one gradient, where indexing would make a whole sequence for each step.
        for items in zip(*(each.unbind() for each in sequences), strict=True):
            state, output = step(state, *items)
            outputs.append(output)
        return tree_map(lambda *steps: torch.stack(steps), *outputs)


class TorchScan(TorchLoop):
    """PyTorch's `scan` operator, for use under `torch.compile`."""

    def scan(self, step, state, *sequences):
        from torch._higher_order_ops import scan

        def combine(state, items):
            state, output = step(state, *items)
            return state, tree_map(torch.clone, output)  # it may not alias the state

        return scan(combine, state, sequences)[1]


class Jax(Arrays):
    """JAX. `inside` computes the gates step by step, which XLA runs faster at some shapes."""

    def __init__(self, inside):
        import jax.scipy.linalg

        self.jax, self.inside = jax, inside
        self.cat, self.chunk = jax.numpy.concatenate, partial(jax.numpy.split, axis=-1)

    def __getattr__(self, name):
        libraries = self.jax.numpy, self.jax.nn, self.jax.lax
        name = {"detach": "stop_gradient"}.get(name, name)
        return next(getattr(each, name) for each in libraries if hasattr(each, name))

    def addcmul(self, plus, a, b):
        return plus + a * b

    def lerp(self, start, end, share):
        return start + share * (end - start)

    def linear(self, x, weight, plus):
        return x @ weight + plus

    def split(self, x, widths):
        return self.jax.lax.split(x, widths, x.ndim - 1)

    def contiguous(self, x):
        return x

    def running_max(self, x):
        return self.jax.lax.cummax(x, 0)

    def invert_unit_lower(self, x):
        identity = self.broadcast_to(self.eye(x.shape[-1]), x.shape)
        return self.jax.scipy.linalg.solve_triangular(x, identity, lower=True, unit_diagonal=True)

    def layernorm(self, x, gain=1, bias=0):
        return self.jax.nn.standardize(x, epsilon=1e-5) * gain + bias

    def scan(self, step, state, *sequences):
        return self.jax.lax.scan(lambda state, items: step(state, *items), state, sequences)[1]

    def gated(self, gates, *sequences):
        if not self.inside:
            return super().gated(gates, *sequences)

        def step(c, *items):
            f, u, o = gates(*items)
            c = f * c + u
            return c, c if o is None else c * o

        first = gates(*(each[0] for each in sequences))[1]
        return self.scan(step, self.zeros_like(first), *sequences)


class JaxHoisted(Jax):
    """Adds `offsets` to the product on a loop. They are zeros, whose gradient is the product's."""

    def __init__(self, offsets):
        super().__init__(inside=False)
        self.offsets, self.offset = offsets, None

    def linear(self, x, weight, plus):
        product = super().linear(x, weight, plus)
        return product + self.offset if x.ndim == 2 else product

    def scan(self, step, state, *sequences):
        def with_offset(state, offset, *items):
            self.offset = offset
            return step(state, *items)

        return super().scan(with_offset, state, self.offsets, *sequences)
