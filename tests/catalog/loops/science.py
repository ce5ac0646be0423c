"""Liquid, spiking and rate networks, and models of rivers."""

import torch
from torch import pi, sigmoid, tanh
from torch.distributions import Gamma
from torch.nn.functional import linear, normalize, softplus

from tests.catalog.loops.common import zeros


def cfc(w, xs, dts):
    h = zeros(xs, len(w.b1))
    for x, dt in zip(xs, dts, strict=True):
        u = 1.7159 * tanh(0.666 * linear(torch.cat([x, h], 1), w.W, w.b))
        gate = sigmoid(linear(u, w.Wa, w.ba) * dt + linear(u, w.Wb, w.bb))
        yield (h := tanh(linear(u, w.W1, w.b1)).lerp(tanh(linear(u, w.W2, w.b2)), gate))


def ltc(w, xs, dts):
    """The inputs and the neurons are taken as one list of sources."""
    p, v = vars(w), zeros(xs, len(w.cm))
    names = "w", "sigma", "mu", "erev", "sparsity_mask"
    weight, sigma, mu, erev, mask = (torch.cat([p["sensory_" + key], p[key]]) for key in names)
    for x, dt in zip(xs, dts, strict=True):
        for _ in range(6):
            sources = torch.cat([x * w.input_w + w.input_b, v], 1)[..., None]
            g = softplus(weight) * mask * sigmoid(sigma * (sources - mu))
            inertia, leak = softplus(w.cm) / (dt / 6), softplus(w.gleak)
            current = inertia * v + leak * w.vleak + (g * erev).sum(1)
            v = current / (inertia + leak + g.sum(1) + 1e-8)
        yield v * w.output_w + w.output_b


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        [v] = ctx.saved_tensors
        return grad / (1 + (pi * v) ** 2)


def rsynaptic(w, xs):
    syn = mem = spike = zeros(xs, len(w.V))
    for x in xs:
        syn = w.alpha.clamp(0, 1) * syn + linear(x, w.W, w.b) + linear(spike, w.V, w.c)
        mem = w.beta.clamp(0, 1) * mem + syn - 1.0 * (mem > 1)
        yield (spike := Spike.apply(mem - 1))


def dale(w, xs):
    """`w.noise` has the draws, which only the cell's own trace can tell."""
    v = zeros(xs, len(w.V))
    recurrent = (w.V.abs() * w.mask) @ w.effect.diag()
    for x, noise in zip(xs, w.noise, strict=True):
        v = v + 0.2 * (linear(v.relu(), recurrent) + linear(x, w.W, w.b) - v) + noise
        yield v.relu()


def ealstm(w, xs, s):
    c = h = zeros(xs, len(w.Wh))
    i = sigmoid(linear(s, w.Wi, w.bi))
    for x in xs:
        f, o, g = (x @ w.Wx + h @ w.Wh + w.b).chunk(3, 1)
        c = sigmoid(f) * c + i * tanh(g)
        yield (h := sigmoid(o) * tanh(c))


def mclstm(w, xs, masses):
    c = zeros(xs, len(w.bo))
    for x, mass in zip(xs, masses, strict=True):
        z = torch.cat([mass, x, c / (c.norm(1, 1, keepdim=True) + 1e-5)], 1)
        moves = normalize((linear(z, w.Wr).unflatten(1, w.br.shape) + w.br).relu(), 1, 2)
        total = (c[:, None] @ moves)[:, 0] + mass * normalize(sigmoid(linear(z, w.Wi, w.bi)), 1)
        yield (h := total * sigmoid(linear(z, w.Wo, w.bo)))
        c = total - h


# Of beta, fc, k0, k1, k2, lp, perc, uzl, tt, cfmax, cfr and cwh.
HBV_LOWEST = 1, 50, 0.05, 0.01, 0.001, 0.2, 0, 0, -2.5, 0.5, 0, 0
HBV_HIGHEST = 6, 1000, 0.9, 0.5, 0.2, 1, 10, 100, 2.5, 10, 0.1, 0.2


def hbv(w, days, raw):
    """Each flux is moved from one store to the next, in turn."""

    def move(amount, source, target):
        amount = amount.clamp(min=0).minimum(source)
        return source - amount, target + amount

    parts = sigmoid(raw[:, :-2]).chunk(12, 1)
    scaled = (a + (b - a) * p for p, a, b in zip(parts, HBV_LOWEST, HBV_HIGHEST, strict=True))
    beta, fc, k0, k1, k2, lp, perc, uzl, tt, cfmax, cfr, cwh = scaled
    gamma = Gamma(0.1 + 2.9 * sigmoid(raw[:, -2]), 1 / (0.5 + 6.5 * sigmoid(raw[:, -1])))
    route = normalize(gamma.log_prob(torch.arange(0.5, 15).to(raw)[:, None]).exp(), 1, 0)
    snow = water = soil = upper = lower = torch.full_like(fc, 0.001)
    runoffs = []
    for day in days:
        rain, heat, demand = day.split(1, 1)
        snow, water = move(cfmax * (heat - tt), snow + rain * (heat < tt), water)
        water, snow = move(cfr * cfmax * (tt - heat), water, snow)
        released = (water - cwh * snow).clamp(min=0)
        water, inflow = water - released, released + rain * (heat >= tt)
        recharge = inflow * ((soil / fc) ** beta).clamp(0, 1)
        soil = soil + inflow - recharge
        soil, upper = move(soil - fc, soil, upper + recharge)
        soil = (soil - soil.minimum(demand * (soil / (lp * fc)).clamp(0, 1))).clamp(min=1e-5)
        upper, lower = move(perc, upper, lower)
        upper, runoff = move(k0 * (upper - uzl), upper, 0)
        upper, runoff = upper * (1 - k1), runoff + k1 * upper
        lower, runoff = lower * (1 - k2), runoff + k2 * lower
        runoffs.insert(0, runoff.mean(1))
        yield sum(share * each for share, each in zip(route, runoffs, strict=False))[:, None]
