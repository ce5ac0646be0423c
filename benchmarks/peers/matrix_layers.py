"""Cells with a matrix state, in the manner of `strong_layers.py`.

A layer that takes `chunk` runs that many steps at once as matrix products, or else step by step.
q and k are (time, batch, heads, K) and v is (time, batch, heads, V). The state is K by V.
"""

from math import inf, sqrt

CHUNK_SIZES = (16, 32, 64, 128)


def in_chunks(xp, x, chunk):
    """To (chunks, batch, heads, chunk, features), with zeros after the last step."""
    if len(x) % chunk:
        x = xp.cat([x, xp.zeros((-len(x) % chunk, *x.shape[1:]))], 0)
    return xp.contiguous(xp.moveaxis(x.reshape(-1, chunk, *x.shape[1:]), 1, 3))


def in_steps(xp, x, time):
    x = xp.moveaxis(x, 3, 1)
    return x.reshape(-1, *x.shape[2:])[:time]


def _states_before(xp, decay, added):
    """The state at the start of each chunk."""

    def step(state, decay, added):
        return xp.addcmul(added, decay, state), state

    return xp.scan(step, xp.zeros_like(added[0]), decay, added)


def _gated_steps(xp, q, k, v, log_decay):
    def step(state, q, k, v, decay):
        state = xp.addcmul(decay[..., None] * state, k[..., None], v[..., None, :])
        return state, xp.sum(state * q[..., None], -2)

    start = xp.zeros((*v.shape[1:-1], k.shape[-1], v.shape[-1]))
    return xp.scan(step, start, q, k, v, xp.exp(log_decay))


def gated_by_key(xp, q, k, v, log_decay, chunk):
    """After Yang et al., "Gated Linear Attention Transformers", 2024, arXiv:2312.06635.

    This is the cheapest form, which divides by the decay from the middle of the chunk. It
    overflows where gates close within a chunk, and the referee then turns that chunk size away.
    """
    if not chunk:
        return _gated_steps(xp, q, k, v, log_decay)
    time = len(q)
    q, k, v, log_decay = (in_chunks(xp, x, chunk) for x in (q, k, v, log_decay))
    so_far = xp.cumsum(log_decay, -2)
    middle, whole = so_far[..., chunk // 2, None, :], so_far[..., -1:, :]
    q, k = q * xp.exp(so_far - middle), k * xp.exp(middle - so_far)
    states = _states_before(xp, xp.exp(whole).mT, (k * xp.exp(whole - middle)).mT @ v)
    return in_steps(xp, xp.tril(q @ k.mT) @ v + (q * xp.exp(middle)) @ states, time)


def gated_by_head(xp, q, k, values, log_decay, chunk):
    """After Dao and Gu, "Transformers are SSMs", 2024, arXiv:2405.21060.

    It gives a result for each of `values`. The heads may share one q and one k.
    """
    if not chunk:
        return [_gated_steps(xp, q, k, v, log_decay) for v in values]
    time = len(q)
    q, k, log_decay = (in_chunks(xp, x, chunk) for x in (q, k, log_decay))
    so_far = xp.cumsum(log_decay, -2)
    whole, causal = so_far[..., -1:, :], xp.tril(xp.ones((chunk, chunk))) > 0
    scores = (q @ k.mT) * xp.exp(xp.where(causal, so_far - so_far.mT, -inf))

    def read(v):
        states = _states_before(xp, xp.exp(whole), k.mT @ (v * xp.exp(whole - so_far)))
        return xp.addcmul(scores @ v, xp.exp(so_far), q @ states)

    return [in_steps(xp, read(in_chunks(xp, v, chunk)), time) for v in values]


def _delta(xp, q, k, v, rate, chunk):
    """After Yang et al., "Parallelizing Linear Transformers with the Delta Rule", 2024."""
    time, start = len(q), xp.zeros((*k.shape[1:], v.shape[-1]))

    def step(state, q, k, v, rate):
        written = rate * (v - xp.sum(state * k[..., None], -2))
        state = xp.addcmul(state, k[..., None], written[..., None, :])
        return state, xp.sum(state * q[..., None], -2)

    def whole_chunk(state, q, k, scores, keys, values):
        written = values - keys @ state
        return state + k.mT @ written, q @ state + scores @ written

    if not chunk:
        return xp.scan(step, start, q, k, v, rate)
    q, k, v, rate = (in_chunks(xp, x, chunk) for x in (q, k, v, rate))
    mixing = xp.invert_unit_lower(rate * k @ k.mT) * rate.mT
    y = xp.scan(whole_chunk, start, q, k, xp.tril(q @ k.mT), mixing @ k, mixing @ v)
    return in_steps(xp, y, time)


def in_heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def flat(x):
    return x.reshape(*x.shape[:2], -1)


def _rmsnorm(xp, x):
    return x * xp.rsqrt(xp.mean(x * x, -1)[..., None] + 1e-5)


def _convolved(xp, w, x, taps, bias):
    """A causal convolution of width 4 and a SiLU. `taps` is the name of a tap, less its number."""
    padded, total = xp.cat([xp.zeros((3, *x.shape[1:])), x], 0), w[bias].reshape(-1)
    for back in range(4):
        total = xp.addcmul(total, w[f"{taps}{back}"].reshape(-1), padded[3 - back :][: len(x)])
    return xp.silu(total)


def gla(xp, w, x, chunk=None):
    q, k, a = xp.chunk(in_heads(x @ w["Wq Wk Wa"], 1), 3)
    q, v = q / sqrt(q.shape[-1]), in_heads(x @ w["Wv"], 1)
    return flat(gated_by_key(xp, q, k, v, -xp.softplus(-a), chunk))


def gla_heads(xp, w, x, chunk=None):
    q, k, v, a = (in_heads(each, w.sizes["G"]) for each in xp.chunk(x @ w["Wq Wk Wv Wa"], 4))
    return flat(gated_by_key(xp, q, k, v, xp.softplus(a) / -16, chunk)) @ w["Wy"]


def deltanet_heads(xp, w, x, chunk=None):
    q, k, v = (in_heads(each, w.sizes["G"]) for each in xp.chunk(x @ w["Wq Wk Wv"], 3))
    k, rate = _rmsnorm(xp, k) / sqrt(w.sizes["K"]), xp.sigmoid(x @ w["Wb"])
    return flat(_delta(xp, q, k, v, rate[..., None], chunk)) @ w["Wy"]


def mlstm(xp, w, x, chunk=None):
    x = in_heads(x, 1)
    q, k = xp.chunk(x @ w["Wq Wk"], 2)
    q, k = q + w["bq"], k / sqrt(k.shape[-1]) + w["bk"]
    v, o = xp.chunk(x @ w["Wv Wo"] + w["bv bo"], 2)
    log_i = x @ w["wi"][:, None] + w["bi"]
    log_f = -xp.softplus(-(x @ w["wf"][:, None] + w["bf"]))
    # The result does not depend on the stabiliser m, so that needs no gradient.
    forgotten = xp.cumsum(log_f, 0)
    m = xp.detach(forgotten + xp.relu(xp.running_max(log_i - forgotten)))
    k, log_f = k * xp.exp(log_i - m), log_f + xp.delay(m) - m
    read, total = gated_by_head(xp, q, k, [v, xp.ones_like(m)], log_f, chunk)
    return flat(xp.sigmoid(o) * read / xp.maximum(xp.abs(total), xp.exp(-m)))


def mamba2(xp, w, x, chunk=None):
    heads, keys = w.sizes["G"], w.sizes["N"]
    inner = heads * w.sizes["P"]
    p, z, b, c, dt = xp.split(x @ w["Wp Wz Wb Wc Wdt"], [inner, inner, keys, keys, heads])
    u = in_heads(_convolved(xp, w, p, "kp", "bp"), heads)
    k, q = _convolved(xp, w, b, "kb", "bb"), _convolved(xp, w, c, "kc", "bc")
    dt = xp.softplus(dt + w["bdt"])[..., None]
    log_decay = dt * -xp.exp(w["A_log"])[:, None]
    [read] = gated_by_head(xp, in_heads(q, 1), in_heads(k, 1), [dt * u], log_decay, chunk)
    gated = xp.silu(z) * flat(xp.addcmul(read, w["D"][:, None], u))
    return (w["gain"].reshape(-1) * _rmsnorm(xp, gated)) @ w["Wy"]


def mamba(xp, w, x):
    """Each entry of the state has its own decay, so there is no form in matrix products."""
    p, z = xp.chunk(x @ w["Wp Wz"], 2)
    u = _convolved(xp, w, p, "k", "bk")
    low, b, c = xp.split(u @ w["Wr WB WC"], [w.sizes[axis] for axis in "RNN"])
    dt, rate = xp.softplus(xp.linear(low, w["Wdt"], w["bdt"])), -xp.exp(w["A_log"]).mT

    def step(state, dt, written, b, c):
        state = xp.addcmul(xp.exp(dt[:, None] * rate) * state, b[..., None], written[:, None])
        return state, xp.sum(state * c[..., None], -2)

    read = xp.scan(step, xp.zeros((x.shape[1], *rate.shape)), dt, dt * u, b, c)
    return (xp.silu(z) * xp.addcmul(read, w["D"], u)) @ w["Wy"]


CHUNKED = {layer.__name__: layer for layer in (gla, mlstm, mamba2, gla_heads, deltanet_heads)}
MATRIX = {"mamba": mamba} | CHUNKED
