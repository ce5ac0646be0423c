"""Cells whose states are vectors."""

import torch
from torch import exp, sigmoid, tanh
from torch.nn.functional import linear, silu

from tests.catalog.loops.common import norm, previous, zeros


def tmr(w, xs):
    h = 0
    for x in xs:
        yield (h := torch.relu(w.b * h + linear(x, w.W, w.c)))


def indrnn(w, xs):
    h = 0
    for x in xs:
        yield (h := torch.relu(w.u * h + linear(x, w.W, w.b)))


def qrnn(w, xs):
    c = 0
    for x, before in zip(xs, previous(xs), strict=True):
        z = tanh(linear(x, w.Wz, w.bz) + linear(before, w.Vz))
        c = z + sigmoid(linear(x, w.Wf, w.bf) + linear(before, w.Vf)) * (c - z)
        yield c * sigmoid(linear(x, w.Wo, w.bo) + linear(before, w.Vo))


def sru(w, xs):
    c = zeros(xs, len(w.W))
    for x in xs:
        r = sigmoid(linear(x, w.Wr, w.br) + w.vr * c)
        c = torch.lerp(linear(x, w.W), c, sigmoid(linear(x, w.Wf, w.bf) + w.vf * c))
        yield torch.lerp(x, c, r)


def mingru(w, xs):
    h = zeros(xs, len(w.Wh))
    for x in xs:
        yield (h := torch.lerp(h, linear(x, w.Wh, w.bh), sigmoid(linear(x, w.Wz, w.bz))))


def minlstm(w, xs):
    h = 0
    for x in xs:
        f, i = sigmoid(linear(x, w.Wf, w.bf)), sigmoid(linear(x, w.Wi, w.bi))
        yield (h := (f * h + i * linear(x, w.Wh, w.bh)) / (f + i))


def hgrn(w, xs):
    h = zeros(xs, len(w.Wc))
    for x in xs:
        h = torch.lerp(silu(linear(x, w.Wc, w.bc)), h, sigmoid(linear(x, w.Wf, w.bf)))
        yield linear(norm(h * sigmoid(linear(x, w.Wg, w.bg))), w.Wy, w.by)


def rglru(w, xs):
    h = 0
    for u in linear(xs, w.W):
        a = sigmoid(w.decay) ** (8 * sigmoid(linear(u, w.Wr, w.br)))
        yield (h := a * h + (1 - a**2 + 1e-12).sqrt() * sigmoid(linear(u, w.Wi, w.bi)) * u)


def lru(w, xs):
    h, eigenvalues = 0, exp(torch.complex(-exp(w.nu), exp(w.theta)))
    for x in xs:
        h = eigenvalues * h + exp(w.gamma) * linear(x + 0j, torch.complex(w.Bre, w.Bim))
        yield linear(h, torch.complex(w.Cre, w.Cim)).real + linear(x, w.D)


def rwkv4(w, xs):
    a = b = 0
    for x, before in zip(xs, previous(xs), strict=True):
        pairs = ((w.mr, w.Wr), (w.mk, w.Wk), (w.mv, w.Wv))
        r, k, v = (linear(torch.lerp(before, x, mix), matrix) for mix, matrix in pairs)
        yield linear(sigmoid(r) * (a + exp(w.bonus + k) * v) / (b + exp(w.bonus + k)), w.Wy)
        a, b = exp(-exp(w.decay)) * a + exp(k) * v, exp(-exp(w.decay)) * b + exp(k)


def scrn(w, xs):
    s, h = 0, zeros(xs, len(w.R))
    for x in xs:
        s = 0.95 * s + 0.05 * linear(x, w.B)
        h = sigmoid(linear(s, w.P) + linear(x, w.A) + linear(h, w.R))
        yield linear(h, w.U) + linear(s, w.V)


def mut1(w, xs):
    h = zeros(xs, len(w.Vh))
    for x in xs:
        r = sigmoid(linear(x, w.Wr, w.br) + linear(h, w.Vr))
        new = tanh(linear(r * h, w.Vh, w.bh) + tanh(linear(x, w.Wh)))
        yield (h := torch.lerp(h, new, sigmoid(linear(x, w.Wz, w.bz))))


def lnlstm(w, xs):
    c = h = zeros(xs, len(w.Vi))
    p = vars(w)
    for x in xs:
        i, f, g, o = (
            norm(linear(x, p["W" + k]) + linear(h, p["V" + k])) * p["g" + k] + p["b" + k]
            for k in "ifgo"
        )
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        yield (h := sigmoid(o) * tanh(norm(c) * w.gc + w.bc))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(sigmoid(4 * v))
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        [s] = ctx.saved_tensors
        return grad * 4 * s * (1 - s)


def lif(w, xs):
    v = spike = zeros(xs, len(w.W))
    for x in xs:
        v = 0.9 * v + linear(x, w.W, w.b) - spike.detach()
        yield (spike := Spike.apply(v - 1))


def symrnn(w, xs):
    h = zeros(xs, len(w.V))
    for x in xs:
        yield (h := h @ (w.V + w.V.T) / 2 + linear(x, w.W))


def elman(xs, weight, recurrent, bias):
    h = zeros(xs, len(bias))
    return torch.stack([h := tanh(linear(x, weight, bias) + linear(h, recurrent)) for x in xs])


def stacked(w, xs):
    return linear(elman(elman(xs, w.W1, w.V1, w.b1), w.W2, w.V2, w.b2), w.Wy, w.by)


def deepinput(w, xs):
    return linear(elman(tanh(linear(xs, w.Wu, w.bu)), w.W, w.V, w.b), w.Wy, w.by)


def deepoutput(w, xs):
    return linear(tanh(linear(elman(xs, w.W, w.V, w.b), w.Wu, w.bu)), w.Wy, w.by)


def deeptransition(w, xs):
    h = zeros(xs, len(w.V))
    for x in xs:
        h = tanh(linear(tanh(linear(x, w.W, w.bz) + linear(h, w.V)), w.U, w.b))
        yield linear(h, w.Wy, w.by)


def deepskip(w, xs):
    h = zeros(xs, len(w.V))
    for x in xs:
        z = tanh(linear(x, w.W, w.bz) + linear(h, w.V))
        h = tanh(linear(z, w.U, w.b) + linear(x, w.Ws) + linear(h, w.Vs))
        yield linear(h, w.Wy, w.by)


def slstm(w, xs):
    c = n = h = zeros(xs, len(w.Wz))
    p = vars(w)
    for x in xs:
        z, i, f, o = (
            linear(x, p["W" + k], p["b" + k].flatten()) + linear(h, torch.block_diag(*p["R" + k]))
            for k in "zifo"
        )
        c, n = sigmoid(f) * c + exp(i) * tanh(z), sigmoid(f) * n + exp(i)
        yield (h := sigmoid(o) * c / n)
