"""The recurrences of the published linear memories, on inputs that a test can set."""

import torch

import stqla
from tests.kernels.harness import Subject, backpropagate, leaves

READ = "y = dot(S, q, K)"
DELTA = "outer(k, b * (v - dot(old, k, K)))"
# Each has its ports, and then its equations. Gates are `g` and `a`, and step sizes `b`.
STRUCTURES = {
    "gla": ("q: (G, K), k: (G, K), v: (G, V), a: (G, K)", f"S = a * S[t-1] + outer(k, v)\n{READ}"),
    "mamba2": ("q: K, k: K, v: (G, V), g: G, b: G", f"S = g * S[t-1] + outer(b * v, k)\n{READ}"),
    "mlstm": (
        "q: (G, K), k: (G, K), v: (G, V), g: G, b: G",
        """S = g * S[t-1] + outer(b * k, v)
        n = g * n[t-1] + b * k
        y = dot(S, q, K) / sqrt(1 + dot(n, q, K) ** 2)""",
    ),
    "gated_deltanet": (
        "q: (G, K), k: (G, K), v: (G, V), g: G, b: G",
        f"old = g * S[t-1]\nS: (G, K, V) = old + {DELTA}\n{READ}",
    ),
    "kda": (
        "q: (G, K), k: (G, K), v: (G, V), a: (G, K), b: G",
        f"old = a * S[t-1]\nS: (G, K, V) = old + {DELTA}\n{READ}",
    ),
    "rwkv7": (
        "q: (G, K), k: (G, K), p: (G, K), v: (G, V), a: (G, K), b: G",
        f"S: (G, K, V) = a * S[t-1] - outer(b * k, dot(S[t-1], k, K)) + outer(p, v)\n{READ}",
    ),
    "deltaproduct": (
        "q: (G, K), k: (G, K), p: (G, K), v: (G, V), u: (G, V), g: G, b: G",
        f"""old = g * S[t-1]
        M = old + {DELTA}
        S: (G, K, V) = M + outer(p, b * (u - dot(M, p, K)))
        {READ}""",
    ),
}
AWKWARD = {
    "three terms": (
        "q: (G, K), k: (G, K), p: (G, K), v: (G, V), b: G",
        f"""old = S[t-1]
        M = old + {DELTA}
        N = M - outer(p, b * dot(M, p, K))
        S: (G, K, V) = N + outer(q, v - dot(N, q, K))
        y = dot(S, k, K)""",
    ),
    "shared keys": (
        "q: K, k: K, v: (G, V), g: G, b: G",
        f"old = g * S[t-1]\nS: (G, K, V) = old + {DELTA}\n{READ}",
    ),
    "several keys": (
        "q: (G, K), k: (R, G, K), v: (R, G, V), g: G, b: G",
        f"""size R = 2
        old = g * S[t-1]
        S: (G, K, V) = old + sum({DELTA}, R) / 2
        {READ}""",
    ),
    "no gate": (
        "q: (G, K), k: (G, K), v: (G, V)",
        f"S: (G, K, V) = S[t-1] + outer(k, v) + k - v\n{READ}",
    ),
    "scaled gate": (
        "q: K, k: K, v: (G, V), g: G",
        f"S = g / 4 * S[t-1] * 4 + outer(k, v)\n{READ}",
    ),
    "learned start": (
        "q: (G, K), k: (G, K), v: (G, V), g: G, b: G",
        f"""param Z: (G, K, V)
        init S = Z
        old = g * S[t-1]
        S: (G, K, V) = old + {DELTA}
        {READ}""",
    ),
    "learned start under a gate on each key": (
        "q: (G, K), k: (G, K), v: (G, V), a: (G, K)",
        f"""param Z: (K, V)
        param W: V -> V
        init S = Z
        S = a * S[t-1] + outer(k, W @ v)
        {READ}""",
    ),
    "two reads": (
        "q: (G, K), k: (G, K), v: (G, V), g: G",
        "S = g * S[t-1] + outer(k, v) / 2\ny = dot(S[t-1], q, K) * tanh(sum(S, K))",
    ),
}


def memory(name, keys, columns, heads=2, **options):
    ports, body = (STRUCTURES | AWKWARD)[name]
    sizes = f"size G = {heads}\nsize K = {keys}\nsize V = {columns}"
    cell = stqla.parse(f"cell C({ports}) -> y: (G, V)\n{sizes}\n{body}")
    return Subject(cell, None, None, **options)


def inputs(subject, steps, batch, dtype):
    """By name, and in order: keys of length 1, slow gates, and step sizes below 1."""
    ports, size = subject.variant().signature.reads, subject.routine.binding.sizes["K"]
    found = dict(zip([p.name for p in ports], subject.arguments(steps, batch, dtype), strict=True))
    for name, x in found.items():
        if name in ("q", "k", "p"):
            unit = torch.nn.functional.normalize(x.double().unflatten(-1, (-1, size)), dim=-1)
            x.copy_(unit.flatten(-2))
        elif name in ("a", "g", "b"):
            x.uniform_(0 if name == "b" else 0.95, 1)
        elif name == "reset":
            x.copy_(torch.rand(x.shape) < 0.02)
    return found


def both(subject, given, reverse=False, device="cpu"):
    """Pairs of the kernels' results and the loop's in float64, and then of their gradients."""
    tensors = leaves([x.to(device) for x in given.values()])
    exact = leaves([x.double() if x.is_floating_point() else x for x in given.values()])
    got, expected = subject(tensors, reverse), subject.exact(exact, reverse)
    seeds = [torch.randn(y.shape).to(y) for y in got]
    got += backpropagate(got, tensors, seeds)
    expected = [*expected, *backpropagate(expected, exact, seeds)]
    return [(a.detach().double().cpu(), b.detach()) for a, b in zip(got, expected, strict=True)]


def worst_error(pairs):
    """As a share of a tensor's largest entry."""
    return (
        torch.stack([(a - b).abs().max() / b.abs().max().clamp(1e-30) for a, b in pairs])
        .max()
        .item()
    )
