"""Strong cells written directly for speed, with products hoisted and merged.

A layer takes one of `arrays.py`'s libraries, the merged weights of `frameworks.py`, and the inputs.
"""


def trnn(xp, w, x):
    def gates(pre):
        z, f = xp.chunk(pre, 2)
        f = xp.sigmoid(f + w["b"])
        return f, (1 - f) * z, None

    return xp.gated(gates, x @ w["W V"])


def _two_taps(xp, w, x):
    return xp.linear(xp.cat([x, xp.delay(x)], -1), w["Wz Wf Wo | Vz Vf Vo"], w["bz bf bo"])


def _tlstm_gates(xp, z, f, o):
    f = xp.sigmoid(f)
    return f, (1 - f) * z, xp.tanh(o)


def gates(xp, w, *pres):
    return xp.gated(lambda *pres: _tlstm_gates(xp, *pres), *pres)


def tlstm(xp, w, x):
    return xp.gated(lambda pre: _tlstm_gates(xp, *xp.chunk(pre, 3)), _two_taps(xp, w, x))


def tgru(xp, w, x):
    def gates(pre):
        z, f, o = xp.chunk(pre, 3)
        return xp.sigmoid(f), z * xp.tanh(o), None

    return xp.gated(gates, _two_taps(xp, w, x))


def qrnn(xp, w, x):
    def gates(pre):
        z, f, o = xp.chunk(pre, 3)
        f = xp.sigmoid(f)
        return f, (1 - f) * xp.tanh(z), xp.sigmoid(o)

    return xp.gated(gates, _two_taps(xp, w, x))


def mingru(xp, w, x):
    def gates(pre):
        z, n = xp.chunk(pre, 2)
        z = xp.sigmoid(z)
        return 1 - z, z * n, None

    return xp.gated(gates, xp.linear(x, w["Wz Wh"], w["bz bh"]))


def mingru_positive(xp, w, x):
    def gates(pre):
        z, n = xp.chunk(pre, 2)
        z = xp.sigmoid(z)
        return 1 - z, z * xp.where(n >= 0, n + 0.5, xp.sigmoid(n)), None

    return xp.gated(gates, x @ w["Wz Wh"])


def _rectified(xp, keep, pre):
    def step(h, u):
        h = xp.relu(xp.addcmul(u, keep, h))
        return h, h

    return xp.scan(step, xp.zeros_like(pre[0]), pre)


def tmr(xp, w, x):
    return _rectified(xp, w["b"], xp.linear(x, w["W"], w["c"]))


def indrnn(xp, w, x):
    return _rectified(xp, w["u"], xp.linear(x, w["W"], w["b"]))


def sru(xp, w, x):
    def step(c, u, f):
        c = xp.lerp(u, c, xp.sigmoid(xp.addcmul(f, w["vf"], c)))
        return c, c

    u, f, r = xp.chunk(x @ w["W Wf Wr"], 3)
    c = xp.scan(step, xp.zeros_like(x[0]), u, f + w["bf"])
    return xp.lerp(x, c, xp.sigmoid(xp.addcmul(r + w["br"], w["vr"], xp.delay(c))))


def minlstm(xp, w, x):
    def gates(pre):
        f, i, n = xp.chunk(pre, 3)
        f, i = xp.sigmoid(f), xp.sigmoid(i)
        f = f / (f + i)
        return f, (1 - f) * n, None

    return xp.gated(gates, xp.linear(x, w["Wf Wi Wh"], w["bf bi bh"]))


def hgrn(xp, w, x):
    """The first layer, whose forget gate has a floor of 0."""

    def gates(pre):
        f, c, g = xp.chunk(pre, 3)
        f = xp.sigmoid(f)
        return f, (1 - f) * xp.silu(c), xp.sigmoid(g)

    h = xp.gated(gates, xp.linear(x, w["Wf Wc Wg"], w["bf bc bg"]))
    return xp.linear(xp.layernorm(h), w["Wy"], w["by"])


def rglru(xp, w, x):
    u, rate = x @ w["W"], -8 * xp.softplus(-w["decay"])

    def gates(u, pre):
        r, i = xp.chunk(xp.sigmoid(pre), 2)
        return xp.exp(rate * r), xp.sqrt(1e-12 - xp.expm1(2 * rate * r)) * i * u, None

    return xp.gated(gates, u, xp.linear(u, w["Wr Wi"], w["br bi"]))


def lif(xp, w, x):
    def step(state, u):
        v = 0.9 * state[0] + u - state[1]
        return (v, xp.where(v > 1, 1.0, 0.0)), v

    pre = xp.linear(x, w["W"], w["b"])
    v = xp.scan(step, (xp.zeros_like(pre[0]), xp.zeros_like(pre[0])), pre)
    soft = xp.sigmoid(4 * (v - 1))
    return xp.where(v > 1, 1.0, 0.0) + (soft - xp.detach(soft))


def lru(xp, w, x):
    radius, angle, gain = xp.exp(-xp.exp(w["nu"])), xp.exp(w["theta"]), xp.exp(w["gamma"])
    a, b = radius * xp.cos(angle), radius * xp.sin(angle)

    def step(state, u, v):
        re, im = state
        return ((a * re - b * im + u, a * im + b * re + v),) * 2

    u, v = x @ (w["Bre"] * gain), x @ (w["Bim"] * gain)
    re, im = xp.scan(step, (xp.zeros_like(u[0]), xp.zeros_like(u[0])), u, v)
    return re @ w["Cre"] - im @ w["Cim"] + x @ w["D"]


def rwkv4(xp, w, x):
    before, decay = xp.delay(x), xp.exp(w["decay"])
    r, k, v = (xp.lerp(before, x, w["m" + each]) @ w["W" + each] for each in "rkv")

    # The result does not depend on the stabilisers, so they need no gradient.
    def step(state, k, v):
        a, b, m = state
        top = xp.detach(xp.maximum(m, w["bonus"] + k))
        old, new = xp.exp(m - top), xp.exp(w["bonus"] + k - top)
        later = xp.detach(xp.maximum(m - decay, k))
        f, i = xp.exp(m - decay - later), xp.exp(k - later)
        return (f * a + i * v, f * b + i, later), (old * a + new * v) / (old * b + new)

    start = xp.zeros_like(k[0]), xp.zeros_like(k[0]), xp.full_like(k[0], -1e30)
    return (xp.sigmoid(r) * xp.scan(step, start, k, v)) @ w["Wy"]


_GATED = trnn, gates, tlstm, tgru, qrnn, mingru, mingru_positive, minlstm, hgrn, rglru
GATED = {layer.__name__: layer for layer in _GATED}
POINTWISE = {layer.__name__: layer for layer in (tmr, indrnn, sru, lif, lru, rwkv4)}
