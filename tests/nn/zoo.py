"""Cells that between them use every part of the language, and ways to run and compare them."""

from math import prod

import torch
from torch.utils._pytree import tree_leaves, tree_map

import stqla

TEXTS = {
    "delays": """
        cell Delays(x: X) -> h: H
          param W, V, U, b
          param start: H = uniform(-2, -1)
          const lag = 3
          init h = start
          f = sigmoid(W @ x + V @ x[t-1] + b)
          h = f * h[t-2] + (1 - f) * tanh(U @ x[t-lag])
    """,
    "peak": """
        cell Peak(x: X) -> y: H
          param W, V
          init m = -inf
          k = W @ x
          m = max(m[t-1] - 0.1, k)
          n = exp(m[t-1] - m) * n[t-1] + exp(k - m)
          y = V @ x / n
    """,
    "dense": """
        cell Dense(x: X) -> h: H
          param W, U, b
          param V: symmetric
          g = sigmoid(U.T @ (U @ h[t-1]) + b)
          h = g * tanh(layernorm(V @ h[t-1] + W @ x))
    """,
    "heads": """
        cell Heads(x: X) -> y: H
          size G = 2
          size K = 3
          size V = 2
          param Wq, Wk: X -> (G, K)
          param Wv: X -> (V, G)
          param R: K -> K per G
          param Wy: (G, V) -> H
          param a: G = log(uniform(1, 4))
          k = softmax(R @ (Wk @ x), K)
          S = exp(-exp(a)) * S[t-1] + outer(k, Wv @ x)
          y = Wy @ sum(S * Wq @ x, K)
    """,
    "several": """
        cell Several(x: X, dt: scalar) -> h: H, total: scalar
          param W
          param rate: H = uniform(0.5, 1)
          buffer gain: H = 1 + index(H) / H
          decay = exp(-rate * abs(dt))
          h = decay * h[t-1] + gain * (W @ x) / (1 + layer)
          total = total[t-1] + mean(h) * (dt > 0)
    """,
}
NAMES = ["tlstm", *TEXTS]

INITIALS = """
    cell Start(x: X) -> y: H
      size N = 3
      const tau = 2
      param W, b
      param s: scalar
      param Q, P: H -> H = orthogonal
      param I: H -> H = tau * identity
      param R: N -> N per H = orthogonal
      param A: (N, H) = log(1 + index(N))
      param n: H = normal(5, 0.1)
      param twice: H = 2 * n + layer
      buffer u: H = uniform(1, H)
      y = s * Q @ P @ I @ W @ x + b + n * twice * u + sum(R @ A, N)
"""


def cell(name):
    return stqla.parse(TEXTS[name]) if name in TEXTS else stqla.load(name)


def build(name, **options):
    return stqla.compile(cell(name), 3, 5, **{"dtype": torch.float64, **options})


def input_widths(rnn):
    sizes = rnn.l0._binding.sizes
    return [prod(sizes[axis] for axis in axes) for axes in rnn.cell.inputs.values()]


def inputs(rnn, *lead, grad=False):
    """Random input for a module made by `build`, with these dimensions before the features."""
    dtype = next(rnn.parameters()).dtype
    widths = [3 if axes else 1 for axes in rnn.cell.inputs.values()]
    xs = tuple(torch.randn(*lead, n, dtype=dtype, requires_grad=grad) for n in widths)
    return xs[0] if len(xs) == 1 else xs


def cut(tree, *index):
    return tree_map(lambda tensor: tensor[index], tree)


def join(trees, dim=0):
    return tree_map(lambda *parts: torch.cat(parts, dim), *trees)


def loss(*trees):
    """A number that every entry matters to, and that adds up over any way of cutting them."""
    return sum(leaf.nan_to_num(neginf=0.0).sin().sum() for leaf in tree_leaves(trees))


def gradients(number, rnn, *others):
    sources = [*rnn.parameters(), *tree_leaves(others)]
    return torch.autograd.grad(number, sources, allow_unused=True, materialize_grads=True)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
