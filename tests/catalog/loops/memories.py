"""Mamba, and single heads of linear attention."""

import torch
from torch import exp, sigmoid
from torch.nn.functional import conv1d, linear, rms_norm, silu, softplus

from tests.catalog.loops.common import zeros


def convolve(w, xs, key):
    p = vars(w)
    taps = torch.stack([p[f"k{key}{lag}"].flatten() for lag in (3, 2, 1, 0)], -1)[:, None]
    signal = linear(xs, p["W" + key]).permute(1, 2, 0)
    full = conv1d(signal, taps, p["b" + key].flatten(), padding=3, groups=len(taps))
    return silu(full.permute(2, 0, 1)[: len(xs)])


def mamba(w, xs):
    s = 0
    taps = torch.stack([w.k3, w.k2, w.k1, w.k0], -1)[:, None]
    full = conv1d(linear(xs, w.Wp).permute(1, 2, 0), taps, w.bk, padding=3, groups=len(taps))
    for x, u in zip(xs, silu(full.permute(2, 0, 1)), strict=False):
        dt = softplus(linear(u, w.Wdt @ w.Wr, w.bdt))[..., None]
        s = exp(-dt * exp(w.A_log)) * s + dt * u[..., None] * linear(u, w.WB)[:, None]
        y = torch.einsum("ben,bn->be", s, linear(u, w.WC)) + w.D * u
        yield linear(y * silu(linear(x, w.Wz)), w.Wy)


def mamba2(w, xs):
    s = 0
    for x, u, b, c in zip(xs, *(convolve(w, xs, key) for key in "pbc"), strict=True):
        u, dt = u.unflatten(1, w.gain.shape), softplus(linear(x, w.Wdt, w.bdt))
        decay = exp(-dt * exp(w.A_log))[..., None, None]
        s = decay * s + torch.einsum("bg,bgp,bn->bgpn", dt, u, b)
        y = (torch.einsum("bgpn,bn->bgp", s, c) + w.D[:, None] * u).flatten(1)
        y = y * silu(linear(x, w.Wz))
        yield linear(rms_norm(y, y.shape[1:], w.gain.flatten(), 1e-5), w.Wy)


def gla(w, xs):
    s = 0
    for x in xs:
        q, k, v, a = (linear(x, matrix) for matrix in (w.Wq, w.Wk, w.Wv, w.Wa))
        s = sigmoid(a)[..., None] * s + k[..., None] * v[:, None]
        yield torch.einsum("bk,bkv->bv", q, s) / 4


def deltanet(w, xs):
    s = zeros(xs, 16, len(w.Wv))
    for x in xs:
        q, k = (rms_norm(silu(linear(x, m)), [16], eps=1e-5)[..., None] / 4 for m in (w.Wq, w.Wk))
        beta = sigmoid(x @ w.wb)[:, None, None]
        s = (torch.eye(16) - beta * k @ k.mT) @ s + beta * k * linear(x, w.Wv)[:, None]
        yield (q.mT @ s)[:, 0]


def mlstm(w, xs):
    c = n = 0
    for x in xs:
        q, k, v = linear(x, w.Wq, w.bq), linear(x, w.Wk / 4, w.bk), linear(x, w.Wv, w.bv)
        i, f = exp(x @ w.wi + w.bi)[:, None], sigmoid(x @ w.wf + w.bf)[:, None]
        c, n = f[..., None] * c + (i * v)[..., None] * k[:, None], f * n + i * k
        total = (n * q).sum(1, keepdim=True).abs().clamp(min=1)
        yield sigmoid(linear(x, w.Wo, w.bo)) * torch.einsum("bvk,bk->bv", c, q) / total
