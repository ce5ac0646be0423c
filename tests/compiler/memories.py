"""Cells that hold linear memories: awkward ones by hand, and random ones."""

import random
import re

import pytest

import stqla
from stqla.compiler import step_program
from stqla.step.lower import Lowering, Options, Precision

SIZES = {"G": 2, "K": 3, "V": 4, "N": 2, "A": 2}
INPUTS = {
    **dict.fromkeys("qkpa", "(G, K)"),
    **dict.fromkeys("vu", "(G, V)"),
    **dict.fromkeys("gb", "G"),
    **{"ks": "(N, G, K)", "qs": "(N, G, K)", "vs": "(N, G, V)", "bs": "(N, G)"},
    **{"k2": "(G, A, K)", "q2": "(G, A, K)", "k1": "K", "v1": "V"},
}
READ = "\ny = dot(S, q, K)"
DELTA = "S: (G, K, V) = S[t-1] + outer(k, b * (v - dot(S[t-1], k, K)))"

MEMORIES = {
    "plain": "S = S[t-1] + outer(k, v)" + READ,
    "scalar gate": "S = g * S[t-1] + outer(k, v)" + READ,
    "key gate": "S = a * S[t-1] + outer(k, v)\ny = dot(S[t-1], q, K) + sum(S, K)",
    "value gate": "S = u * S[t-1] + outer(k, v)" + READ,
    "learned gate": "param w: G\nd: (G, K, V) = w\nS = d * S[t-1] + outer(k, v)" + READ,
    "delta": DELTA + READ,
    "distributed": "S = S[t-1] - b * outer(k, sum(S[t-1] * k, K)) + outer(b * k, v) / 2" + READ,
    "diagonal plus rank one": "S = a * S[t-1] - outer(p, dot(S[t-1], k, K)) + outer(k, v)" + READ,
    "two reflections": "M = g * S[t-1] + outer(k, b * (v - dot(g * S[t-1], k, K)))\n"
    "S = M + outer(p, v * v - dot(M, p, K))" + READ,
    "gradient": "e = dot(S[t-1], k, K) - v\nS: (G, K, V) = S[t-1] - b * grad(e ** 2, S[t-1])\n"
    "y = e + dot(S, q, K)",
    "weight decay": "l = sum((dot(S[t-1], k, K) - v) ** 2, V) + g * sum(S[t-1] ** 2, K, V)\n"
    "S: (G, K, V) = S[t-1] - grad(l, S[t-1]) / 2" + READ,
    "interpolated": "S: (G, K, V) = S[t-1] + a * (outer(k, v) - S[t-1])" + READ,
    "write used outside": "w = outer(k, v - dot(S[t-1], k, K))\nS: (G, K, V) = S[t-1] + w\n"
    "y = dot(S, q, K) + sum(w * w, K)",
    "write shared by heads": "S: (G, K, V) = g * S[t-1] + outer(k1, v1)\ny = dot(S, k1 * k1, K)",
    "several writes": "S: (G, K, V) = a * S[t-1] + sum(outer(ks, vs), N)" + READ,
    "one read, many keys": "S: (G, K, V) = S[t-1] + sum(outer(ks, vs * dot(S[t-1], k, K) + v), N)"
    + READ,
    "mini-batch": "S: (G, K, V) = g * S[t-1] + sum(outer(ks, bs * (vs - dot(S[t-1], ks, K))), N)\n"
    "y = sum(vs * dot(S, qs, K), N)",
    "two mini-batches": "M = S[t-1] + sum(outer(ks, vs - dot(S[t-1], ks, K)), N)\n"
    "P = M + outer(k, dot(M, p, K))\nS: (G, K, V) = P - sum(outer(qs, dot(P, qs, K)), N)" + READ,
    "two key axes": "S: (G, A, K, V) = a * S[t-1] + outer(k2, v - dot(S[t-1], k2, A, K))\n"
    "y = dot(S, q2, A, K)",
    "summed over heads": DELTA + "\ny = u * dot(S, q, G, K)",
    "summed over columns": "S = g * S[t-1] + outer(k, v)\ny = u * sum(S * q, K, V)",
    "summed over heads that share keys": "S: (G, K, V) = g * S[t-1] + outer(k1, v)\n"
    "y = u * dot(S, q, G, K)",
    "matrix to start from": "param Z: (K, V)\ninit S = Z\n" + DELTA + READ,
    "drawn to a matrix": "param Z, Y: (G, K, V)\ninit S = Y\n"
    "S = Z + a * (S[t-1] - Z) + outer(k, v - dot(S[t-1] + Y, k, K))\ny = dot(S - g * Z, q, K)",
    "matrices with one gradient": "param Z, Y: (G, K, V)\n"
    "S = g * S[t-1] + Z + Y + outer(k, v)" + READ,
    "number to start from": "init S = 2\n" + DELTA + READ,
    "outer product to start from": "param c: K\nparam d: V\ninit S = outer(c, d)\n" + DELTA + READ,
}


def all_slow_but(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def cell_of(body, sizes=SIZES):
    """The body finds all `INPUTS` that it names, and gives `y`."""
    words = set(re.findall(r"\w+", body))
    inputs = [f"{name}: {space}" for name, space in INPUTS.items() if name in words]
    spaces = set(re.findall(r"\w+", " ".join([body, *inputs, "G V"])))
    lines = [f"size {name} = {size}" for name, size in sizes.items() if name in spaces]
    return stqla.parse("\n".join([f"cell C({', '.join(inputs)}) -> y: (G, V)", *lines, body]))


def program_of(cell, *sizes, **options):
    binding = cell.bind(*sizes or (None, None))
    return step_program(Lowering(cell, binding, Options(**options), Precision("f64", "f64", "f64")))


def random_memory(seed):
    """A few gates, writes and corrections in turn, each in one of its spellings."""
    pick = random.Random(seed).choice

    def key():
        return pick(["k", "p", "k1", "(b * k)", "(-p)", "(a * k)"])

    def read(matrix):
        query = key()
        return pick([f"dot({matrix}, {query}, K)", f"sum({query} * {matrix} * g, K)"])

    def column(matrices):
        first, second = read(pick(matrices)), read(pick(matrices))
        return pick(
            ["v", "b * u", "v1", first, f"b * (v - {first})", f"{first} - g * {second} / 2"]
        )

    def update(matrices):
        last, gate = matrices[-1], pick(["g", "a", "u", "2", "(g * a)", "(1 - b)"])
        write = f"outer({key()}, {column(matrices)})"
        return pick(
            [
                f"{gate} * {last}",
                f"{last} - b * {last}",
                f"{last} + {write}",
                f"{gate} * ({write} + {last})",
                f"{gate} * {last} - b * {write}",
                f"where(b > 0, {last} + {write}, g * {pick(matrices)})",
                f"{last} + sum(outer(ks, vs - dot({pick(matrices)}, ks, K)), N)",
            ]
        )

    matrices, lines = ["S[t-1]"], []
    for name in pick([["M"], ["M", "P"]]):
        lines.append(f"{name}: (G, K, V) = {update(matrices)}")
        matrices.append(name)
    lines.append(f"S: (G, K, V) = {matrices[-1]} + outer({key()}, {column(matrices)})")
    return "\n".join([*lines, f"y = dot(S, q, K) + {column(matrices)}"])


WEIGHTS = "param Wq, Wk: X -> K\nparam Wv: X -> H\nq = Wq @ x\nk = Wk @ x / 3\nv = Wv @ x\n"
GLA = "S = 0.9 * S[t-1] + outer(k, v)\n"
# Whole layers around such loops, and how many of their loops run in chunks.
LAYERS = {
    "two that share their inputs": (
        GLA + "T = T[t-1] + outer(k, v - dot(T[t-1], k, K))\ny = dot(S, q, K) * dot(T, q, K)",
        2,
    ),
    "two that share a write": (
        "w = outer(k, v)\nS = 0.9 * S[t-1] + w\nT = w - T[t-1] / 2\n"
        "y = dot(S, q, K) * dot(T, k, K)",
        2,
    ),
    "one after another": (
        GLA + "T = T[t-1] / 2 + outer(dot(S, q, K), k)\ny = dot(T, q, K) + v * sum(dot(T, k, K))",
        2,
    ),
    "each reads with what the other gives": (
        GLA + "T = T[t-1] / 2 + outer(q, v)\n"
        "y = dot(S, q * sum(dot(T, k, K)), K) + dot(T, q * sum(dot(S, k, K)), K)",
        0,
    ),
    "weights on the loop": (
        "param a, c: K\nparam b: H\ne = b - dot(S[t-1], c, K) / 4\n"
        "S = a * S[t-1] + outer(c, e) / 4 + outer(k, v)\ny = dot(S, index(K), K) + e * sum(q)",
        1,
    ),
    "delays on both sides": (
        "S = S[t-1] / 2 + outer(k[t-1], v[t-7])\nr = dot(S, q[t-6], K)\ny = r[t-1] + r[t-9]",
        1,
    ),
    "between dense loops": (
        "param U, R: H -> H\nh = tanh(U @ h[t-1] + v)\nS = 0.9 * S[t-1] + outer(k, h)\n"
        "y = tanh(R @ y[t-1] + dot(S, q, K))",
        1,
    ),
    "reads in a join": (
        "size Z = 3 * H\nparam Wy: Z -> H\n"
        + GLA
        + "z: Z = [dot(S, q, K), v, dot(S[t-1], k, K)]\ny = Wy @ z",
        1,
    ),
    "inputs with one gradient": (
        "u = tanh(v)\nS = S[t-1] + outer(k, u + dot(S[t-1], k, K) / -4 + v)\ny = dot(S, q, K)",
        1,
    ),
    "no gradient through the read": (GLA + "y = v * stopgrad(dot(S, q, K))", 1),
    "no gradient into the loop": ("S = S[t-1] + stopgrad(outer(k, v))\ny = sum(S, K) * sum(q)", 0),
    "constant keys": ("S: (K, H) = S[t-1] / 2 + v\ny = sum(S, K) * sum(q * k)", 1),
    "a part of a state": (
        "size Z = 2 * K * H\nA, B = split(S[t-1], (H, K), (H, K))\n"
        "S: Z = [A / 2 + outer(k, v), tanh(B) + outer(q, v)]\ny = dot(A, q, K) + dot(B, k, K)",
        1,
    ),
    "reshaped": (
        "size D = K * H\nS: D = 0.9 * S[t-1] + reshape(outer(k, v), (K, H) -> D)\n"
        "y = dot(reshape(S, D -> (K, H)), q, K)",
        1,
    ),
    "a learned start": ("param S0: (K, H)\ninit S = S0\n" + GLA + "y = dot(S, q, K)", 1),
}


def layer_of(body):
    return stqla.parse(f"cell C(x: X) -> y: H\nsize K = 9\n{WEIGHTS}{body}")
