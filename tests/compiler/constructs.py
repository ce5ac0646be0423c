"""Cells that use each construct, with a step in plain PyTorch for one row of the batch.

A step takes the parameters `p`, the input `x`, and `was(name, k)`, which reads k steps back. It
returns the output `y` and each name with state. X is 4 and H is 6.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import cat, sigmoid, stack, tanh


class Case(NamedTuple):
    text: str
    step: Callable
    starts: Callable  # the nonzero `init`s, from the parameters


CASES: dict[str, Case] = {}


def case(body, starts=lambda p: {}):
    def register(step):
        CASES[step.__name__] = Case(f"cell C(x: X) -> y: H\n{body}", step, starts)
        return step

    return register


def last(was, name, newest, length):
    """The steps of a window, oldest first."""
    return [was(name, k) for k in range(newest + length - 1, max(newest, 1) - 1, -1)]


@case("""
  size Z = H + X
  size Q = 4 * H
  param W: Z -> Q
  param b: Q
  i, f, g, o = split(W @ [y[t-1], x] + b, H, H, H, H)
  c = sigmoid(f) * c[t-1] + sigmoid(i) * tanh(g)
  y = sigmoid(o) * tanh(c)
""")
def packed_lstm(p, x, was):
    i, f, g, o = (p.W @ cat([was("y"), x]) + p.b).chunk(4)
    c = sigmoid(f) * was("c") + sigmoid(i) * tanh(g)
    return {"c": c, "y": sigmoid(o) * tanh(c)}


@case("""
  size Z = H + X + 3
  param W: H -> Z
  param a: Z
  param s: scalar
  y = W.T @ tanh(a * [s, x, sum(x), y[t-1], 1])
""")
def join_of_all_phases(p, x, was):
    joined = cat([p.s[None], x, x.sum()[None], was("y"), x.new_ones(1)])
    return {"y": p.W.T @ tanh(p.a * joined)}


@case(
    """
  size Z = H + X
  param a, s0: Z
  param W: X -> H
  init s = s0
  u, v = split(s[t-1], H, X)
  s: Z = a * [tanh(u) + W @ v, x] + s[t-7] / 4
  y = u + at(s[t-2], Z, 7)
""",
    lambda p: {"s": p.s0},
)
def state_in_parts(p, x, was):
    u, v = was("s").split([6, 4])
    return {"s": p.a * cat([tanh(u) + p.W @ v, x]) + was("s", 7) / 4, "y": u + was("s", 2)[7]}


@case("""
  size M = H - 1
  first, rest = split(y[t-1], scalar, M)
  y = [rest, tanh(first + sum(x))]
""")
def shift_register(p, x, was):
    return {"y": cat([was("y")[1:], tanh(was("y")[0] + x.sum())[None]])}


@case("""
  size Z = X + H
  size A = 2
  size B = 2
  param W: X -> Z
  z = tanh(W @ x)
  a, b = split(z, X, H)
  c, d = split(z, H, X)
  e, f = split(a * d, A, B)
  y = b * c + sum(e) * at(f, B, 1) + at(z, Z, 5) * at(z, Z, 5)
""")
def overlapping_slices(p, x, was):
    z = tanh(p.W @ x)
    e, f = (z[:4] * z[6:]).split(2)
    return {"y": z[4:] * z[:6] + e.sum() * f[1] + z[5] ** 2}


@case("""
  size G = 5
  size V = 3
  size K = 2
  param W: X -> (G, K)
  a, b = split(W @ x + S[t-1], X, (V, K))
  size Z = G * K
  S = tanh(reshape([b, a], Z -> (G, K)))
  c, d, e = split(S, scalar, V, H)
  y = c * e + sum(d)
""")
def parts_of_several_axes(p, x, was):
    state = tanh((p.W @ x + was("S").flatten()).roll(-4))
    return {"S": state.view(5, 2), "y": state[0] * state[4:] + state[1:4].sum()}


@case("""
  size G = 2
  size K = 3
  size V = K
  param W: X -> H
  param a: H
  param d: G
  k = reshape(tanh(W @ x) * a, H -> (G, K))
  v = reshape(k, K -> V)
  S: (G, K, V) = d * reshape(S[t-1], (K, V) -> (V, K)) + outer(k, v * v)
  y = reshape(dot(S, k, K), (G, V) -> H) + a * y[t-1]
""")
def reshapes(p, x, was):
    k = (tanh(p.W @ x) * p.a).view(2, 3)
    state = p.d[:, None, None] * was("S").mT + k[:, :, None] * (k * k)[:, None]
    return {"S": state, "y": (state * k[:, :, None]).sum(1).flatten() + p.a * was("y")}


@case("""
  size G = 2
  size K = 3
  size A = 3
  size B = 2
  size One = 1
  param W: X -> (G, K)
  param a: (A, B)
  n: One = reshape(sum(x), scalar -> One) + n[t-1] / 2
  s: (G, K) = W @ x + reshape(a * reshape(s[t-1], (G, K) -> (A, B)), (A, B) -> (G, K))
  y = reshape(s, (K, G) -> H) * sum(n)
""")
def regrouped_state(p, x, was):
    n, s = x.sum() + was("n") / 2, (p.W @ x).view(2, 3) + p.a.view(2, 3) * was("s")
    return {"n": n, "s": s, "y": s.T.flatten() * n}


def windows(length):
    @case(
        f"""
  size L = {length}
  size P = {length}
  param w: (H, L)
  param a: P
  param u0: H
  param W
  init u = u0
  u = W @ x
  v = sum(x) - dot(a, window(v[t-1], P), P) / P
  y = sum(w * window(u, L), L) + u[t-2] * u[t-{length + 9}] + v + at(window(u[t-3], L), L, 0)
""",
        lambda p: {"u": p.u0},
    )
    def window(p, x, was):
        u, v = p.W @ x, x.sum() - p.a @ stack(last(was, "v", 1, length)) / length
        taps = (p.w * stack([*last(was, "u", 0, length), u], 1)).sum(1)
        y = taps + was("u", 2) * was("u", length + 9) + v + was("u", length + 2)
        return {"u": u, "v": v, "y": y}

    CASES[f"windows_of_{length}"] = CASES.pop("window")


for each in (1, 4, 70):
    windows(each)


@case("""
  size L = 3
  param W: (L, X) -> H
  param U: (X, L) -> H
  param V: X -> H
  w = window(x, L)
  y = W @ w + U @ w + amax(relu(V @ w), L) + sum(softmax(w, L) * w * index(L), L, X)
""")
def products_of_a_window(p, x, was):
    w = stack([*last(was, "x", 0, 3), x])
    mean = (w.softmax(0) * w * torch.arange(3)[:, None]).sum()
    return {
        "x": x,
        "y": p.W @ w.flatten() + p.U @ w.T.flatten() + (w @ p.V.T).relu().amax(0) + mean,
    }


@case("""
  size L = 3
  param W
  u = W @ x
  y = amax(window(u, L), L)
""")
def ties_in_a_window(p, x, was):
    return {"u": p.W @ x, "y": stack([*last(was, "u", 0, 3), p.W @ x]).amax(0)}


@case(
    """
  size M = H
  param W: X -> H
  param B: (X, H)
  init P = identity
  k = tanh(W @ x)
  P: (H, M) = P[t-1] / 2 + outer(k, reshape(k * k, H -> M)) / 8 + identity
  z = solve(P, B * x, H -> M)
  y = cumsum(reshape(sum(z * z, X), M -> H)) + logdet(P, H, M)
""",
    lambda p: {"P": torch.eye(6).double()},
)
def linear_algebra(p, x, was):
    k = tanh(p.W @ x)
    matrix = was("P") / 2 + torch.outer(k, k * k) / 8 + torch.eye(6)
    z = torch.linalg.solve(matrix, p.B.T * x)
    return {"P": matrix, "y": (z * z).sum(1).cumsum(0) + matrix.det().abs().log()}


@case("""
  size G = 3
  param W, U: H -> H
  param V: symmetric
  param A: X -> H
  param s: scalar
  param g: G
  many = (W.T * s + V) @ outer(y[t-1], g)
  fixed = sum(A @ outer(g, index(X)), G)
  y = tanh((abs(W) * s - U.T) @ y[t-1] + A @ x + sum(many * many, G) + fixed)
""")
def matrix_expressions(p, x, was):
    many = (p.W.T * p.s + (p.V + p.V.T) / 2) @ torch.outer(was("y"), p.g)
    fixed = p.A @ torch.arange(4).double() * p.g.sum()
    return {
        "y": tanh((p.W.abs() * p.s - p.U.T) @ was("y") + p.A @ x + many.square().sum(1) + fixed)
    }


@case(
    """
  size N = 5
  size L = 3
  param a, z0: complex N
  param B: complex X -> N
  param C: complex N -> H
  param R: N -> N
  init z = z0
  z = a * z[t-1] + B @ x + conj(z[t-8]) / 4
  y = real(C @ z) + abs((2 * C) @ R @ sum(window(z, L) ** 2, L) + 1)
""",
    lambda p: {"z": p.z0},
)
def complex_values(p, x, was):
    z = p.a * was("z") + p.B @ (x + 0j) + was("z", 8).conj() / 4
    squares = stack([*last(was, "z", 0, 3), z]).square().sum(0)
    return {"z": z, "y": (p.C @ z).real + (2 * p.C @ (p.R + 0j) @ squares + 1).abs()}


@case(
    """
  size Z = H + 1
  size L = 67
  param a: complex Z
  param W: X -> H
  init z = 1
  u, v = split(z[t-1], H, scalar)
  z: Z = a * [u + W @ x, complex(sum(x), real(v))]
  y = imag(u) + imag(sum(window(z, L), L, Z))
""",
    lambda p: {"z": torch.ones(7).cdouble()},
)
def complex_parts(p, x, was):
    u, v = was("z")[:6], was("z")[6]
    z = p.a * cat([u + p.W @ x, torch.complex(x.sum(), v.real)[None]])
    return {"z": z, "y": u.imag + stack([*last(was, "z", 0, 67), z]).sum().imag}
