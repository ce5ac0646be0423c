"""Whole layers of language models, with several heads."""

from types import SimpleNamespace

import torch
from torch import einsum, exp, sigmoid, tanh
from torch.nn.functional import conv1d, gelu, glu, linear, logsigmoid, rms_norm, silu, softplus

from tests.catalog.loops.common import norm, previous
from tests.catalog.loops.vectors import mingru as mixer


def convolved(xs, taps, bias=None):
    taps = taps.flatten(0, -2)[:, None]
    full = conv1d(xs.permute(1, 2, 0), taps, bias, padding=taps.shape[-1] - 1, groups=len(taps))
    return silu(full.permute(2, 0, 1)[: len(xs)])


def unit(v):
    return v / (v.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def delta_rule(s, k, v, beta):
    """Multiplies by a Householder matrix, as the papers write it. s is (..., K, V)."""
    k, beta = k[..., None], beta[..., None, None]
    return (torch.eye(k.shape[-2]) - beta * k @ k.mT) @ s + beta * k * v[..., None, :]


def read_out(w, s, q, gate, eps):
    o = einsum("bgkv,bgk->bgv", s, unit(q)) / w.sizes.K**0.5
    return linear(rms_norm(o, o.shape[-1:], w.gain, eps).flatten(1) * gate, w.Wy)


def gated_deltanet(w, xs):
    n = w.sizes
    s = xs.new_zeros(n.K, n.V)
    for x, u in zip(xs, convolved(linear(xs, w.Wqkv), w.conv), strict=True):
        q, k, v = u.split([n.G * n.K, n.G * n.K, n.G * n.R * n.V], 1)
        q, k = (each.unflatten(1, (n.G, n.K)).repeat_interleave(n.R, 1) for each in (q, k))
        decay = exp(-exp(w.A_log.flatten()) * softplus(linear(x, w.Wa, w.dt_bias.flatten())))
        v, beta = v.unflatten(1, (-1, n.V)), sigmoid(linear(x, w.Wb))
        s = delta_rule(decay[..., None, None] * s, unit(k), v, beta)
        yield read_out(w, s, q, silu(linear(x, w.Wz)), 1e-6)


def kda(w, xs):
    s = xs.new_zeros(w.sizes.K, w.sizes.V)
    for x, u in zip(xs, convolved(linear(xs, torch.cat([w.Wq, w.Wk, w.Wv])), w.conv), strict=True):
        q, k, v = u.unflatten(1, (3, *w.dt_bias.shape)).unbind(1)
        rate = softplus(linear(x, w.Wf2 @ w.Wf1).view_as(k) + w.dt_bias) * exp(w.A_log)[:, None]
        s = delta_rule(exp(-rate).diag_embed() @ s, unit(k), v, sigmoid(linear(x, w.Wb)))
        yield read_out(w, s, q, sigmoid(linear(x, w.Wg2 @ w.Wg1)), 1e-5)


def deltaproduct(w, xs):
    pairs = (w.Wq, w.conv_q), (w.Wk, w.conv_k), (w.Wv, w.conv_v)
    each = (convolved(linear(xs, m), taps).unflatten(2, taps.shape[:-1]) for m, taps in pairs)
    s = xs.new_zeros(w.sizes.K, w.sizes.V)
    for x, q, k, v in zip(xs, *each, strict=True):
        s = exp(-exp(w.A_log) * softplus(linear(x, w.Wa, w.dt_bias)))[..., None, None] * s
        beta = 2 * sigmoid(linear(x, w.Wb)).view(k.shape[:-1])
        for i in range(w.sizes.N):
            s = delta_rule(s, unit(k[:, i]), v[:, i], beta[:, i])
        yield read_out(w, s, q, silu(linear(x, w.Wg)), 1e-5)


def rwkv7(w, xs):
    def heads(v):
        return v.unflatten(1, (w.sizes.G, -1))

    s = xs.new_zeros(w.sizes.V, w.sizes.K)
    for x, before in zip(xs, previous(xs), strict=True):
        xr, xw, xk, xv, xa, xg = (x.lerp(before, vars(w)[f"x_{key}"]) for key in "rwkvag")
        r, k, v = heads(linear(xr, w.Wr)), heads(linear(xk, w.Wk)), heads(linear(xv, w.Wv))
        decay = exp(-exp(logsigmoid(w.w0 + heads(tanh(xw @ w.w1) @ w.w2)) - 0.5))
        a = sigmoid(w.a0 + heads(xa @ w.a1 @ w.a2))
        kappa = k * w.k_k / (k * w.k_k).norm(dim=-1, keepdim=True)
        k = k.lerp(k * a, w.k_a)
        transition = decay.diag_embed() - kappa[..., None] * (a * kappa)[..., None, :]
        s = s @ transition + v[..., None] * k[..., None, :]
        o = norm(einsum("bgvk,bgk->bgv", s, r), 64e-5) * w.gain + w.bias
        o = o + (r * w.r_k * k).sum(-1, keepdim=True) * v
        yield linear(o.flatten(1) * (sigmoid(xg @ w.g1) @ w.g2), w.Wy)


def ttt_linear(w, xs):
    def model(u, weights):  # The bias is the last row.
        return einsum("bgk,bgkv->bgv", u, weights[..., :-1, :]) + weights[..., -1, :]

    def scaled(u):
        return norm(u, 1e-6) * w.gain + w.bias

    start = torch.cat([w.W0, w.b0[:, None]], 1).expand(xs.shape[1], -1, -1, -1)
    for mini_batch in xs.split(16):
        loss = 0
        for x in mini_batch:
            q, k, v = (linear(x, m).unflatten(1, w.b0.shape) for m in (w.Wq, w.Wk, w.Wv))
            loss = loss + (scaled(model(k, start)) - (v - k)).square().sum() / 2
            [slope] = torch.autograd.grad(loss, start, create_graph=True)
            trained = start - sigmoid(linear(x, w.We, w.be))[..., None, None] / w.sizes.K * slope
            o = (model(q, trained) + scaled(model(q, trained))).flatten(1)
            yield linear(norm(o, 1e-6) * w.post_gain.flatten() + w.post_bias.flatten(), w.Wy)
        start = trained


def xlstm(w, xs):
    """The parallel form, whose stabiliser is the largest of the weights of all earlier steps."""
    us, zs = linear(norm(xs) * (1 + w.pre_gain), w.Wup).chunk(2, -1)
    cs = convolved(us, w.conv, w.bias)
    qkv = [linear(a, torch.block_diag(*m)) for a, m in ((cs, w.Wq), (cs, w.Wk), (us, w.Wv))]
    log_i = linear(torch.cat(qkv, -1), w.Wi, w.bi)
    kept = logsigmoid(linear(torch.cat(qkv, -1), w.Wf, w.bf)).cumsum(0)
    q, k, v = (each.unflatten(2, w.gain.shape) for each in qkv)
    for t, x in enumerate(xs):
        logs = (log_i + kept[t] - kept)[: t + 1]
        m = logs.amax(0)
        scores = exp(logs - m) * (q[t] * k[: t + 1]).sum(-1) / w.sizes.K**0.5
        scores = scores / (scores.sum(0).abs().maximum(exp(-m)) + 1e-6)
        h = norm(einsum("tbg,tbgv->bgv", scores, v[: t + 1])) * (1 + w.gain)
        yield x + linear((h.flatten(1) + w.skip * cs[t]) * silu(zs[t]), w.Wy)


def mamba2_grouped(w, xs):
    n, s = w.sizes, 0
    zs, ps, steps = linear(xs, w.Win).split([w.gain.numel(), len(w.conv), w.D.numel()], -1)
    for z, p, step in zip(zs, convolved(ps, w.conv, w.bias), steps, strict=True):
        u, bc = p.tensor_split([w.gain.numel()], 1)
        u, (b, c) = u.unflatten(1, w.gain.shape), bc.unflatten(1, (2, n.G, n.N)).unbind(1)
        dt = softplus(step.unflatten(1, w.D.shape) + w.dt_bias)
        s = exp(-dt * exp(w.A_log))[..., None, None] * s + einsum("bgr,bgrp,bgn->bgrpn", dt, u, b)
        o = ((einsum("bgrpn,bgn->bgrp", s, c) + w.D[..., None] * u) * silu(z).view_as(u)).flatten(2)
        yield linear(rms_norm(o, o.shape[-1:], eps=1e-5).flatten(1) * w.gain.flatten(), w.Wy)


def s4d(w, xs):
    """As a convolution with the impulse response."""
    a = torch.complex(-exp(w.log_A_real), w.A_imag)
    rate = exp(w.log_dt)[:, None] * a
    weights = torch.view_as_complex(w.C) * rate.expm1() / a
    response = [2 * (weights * exp(rate * lag)).sum(1).real for lag in range(len(xs))]
    for t, x in enumerate(xs):
        u = sum(response[lag] * xs[t - lag] for lag in range(t + 1)) + w.D * x
        yield glu(linear(gelu(u), w.W, w.b))


def residual(w, xs):
    p = vars(w)
    inner = SimpleNamespace(**{key.removeprefix("mixer."): p[key] for key in p})
    normed = rms_norm(xs, xs.shape[-1:], p["y.gain1"], 1e-5)
    for x, mixed in zip(xs, mixer(inner, normed), strict=True):
        u = rms_norm(x + mixed, x.shape[-1:], p["y.gain2"], 1e-5)
        hidden = silu(linear(u, p["y.Wgate"])) * linear(u, p["y.Wup"])
        yield x + mixed + linear(hidden, p["y.Wdown"])
