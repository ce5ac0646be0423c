"""Chunked forms of the cells in `cells/recurrences.cell`, in the manner of `matrix_layers.py`."""

from functools import wraps
from math import inf

from .matrix_layers import flat, gated_by_head, gated_by_key, in_chunks, in_heads, in_steps


def _pairing(xp, so_far):
    """A function that gives each step's a times each earlier step's b, decayed in between."""
    chunk = so_far.shape[-2]
    if so_far.shape[-1] == 1:
        decay = xp.exp(xp.where(xp.tril(xp.ones((chunk, chunk))) > 0, so_far - so_far.mT, -inf))
        return lambda a, b: (a @ b.mT) * decay
    # As in `gated_by_key`, this is the cheapest form, and not a safe one.
    decay = xp.exp(so_far - so_far[..., chunk // 2, None, :])
    return lambda a, b: xp.tril((a * decay) @ (b / decay).mT)


def _scanned(xp, decay, q, k, scores, keys, values, *added):
    """The pass from chunk to chunk. What each writes is `values - keys @ state`."""

    def whole_chunk(state, decay, q, k, scores, keys, values, *added):
        written = values - keys @ state
        new = xp.addcmul(sum(added, k.mT @ written), decay, state)
        return new, q @ state + scores @ written

    start = xp.zeros((*k.shape[1:-2], k.shape[-1], values.shape[-1]))
    return xp.scan(whole_chunk, start, decay.mT, q, k, scores, keys, values, *added)


def _gated_delta(xp, q, k, v, log_decay, rate, chunk):
    """After Yang et al., "Gated Delta Networks", 2025, arXiv:2412.06464."""
    time = len(q)
    q, k, v, log_decay, rate = (in_chunks(xp, x, chunk) for x in (q, k, v, log_decay, rate))
    so_far = xp.cumsum(log_decay, -2)
    paired, decay, whole = _pairing(xp, so_far), xp.exp(so_far), so_far[..., -1:, :]
    mixing = xp.invert_unit_lower(rate * paired(k, k)) * rate.mT
    ends = xp.exp(whole), q * decay, k * xp.exp(whole - so_far)
    y = _scanned(xp, *ends, paired(q, k), mixing @ (k * decay), mixing @ v)
    return in_steps(xp, y, time)


def _by_heads(form):
    @wraps(form)
    def layer(xp, w, *inputs, chunk=16):
        return flat(form(xp, *(in_heads(x, w.sizes["G"]) for x in inputs), chunk))

    return layer


def mamba2_core(xp, w, q, k, v, g, chunk=16):
    v, g = in_heads(v, w.sizes["G"]), in_heads(g, w.sizes["G"])
    return flat(gated_by_head(xp, in_heads(q, 1), in_heads(k, 1), [v], g, chunk)[0])


@_by_heads
def gla_core(xp, q, k, v, g, chunk):
    return gated_by_key(xp, q, k, v, g, chunk)


@_by_heads
def mlstm_core(xp, q, k, v, g, b, chunk):
    read, total = gated_by_head(xp, q, b * k, [v, xp.ones_like(b)], g, chunk)
    return read / xp.maximum(xp.abs(total), xp.ones_like(total))


@_by_heads
def rwkv7_core(xp, q, k, v, g, probe, erased, chunk):
    """After Peng et al., "RWKV-7 'Goose' with Expressive Dynamic State Evolution", 2025."""
    time = len(q)
    q, k, v, g, probe, erased = (in_chunks(xp, x, chunk) for x in (q, k, v, g, probe, erased))
    so_far, probe = xp.cumsum(g, -2), probe * xp.exp(-g)
    paired, decay, whole = _pairing(xp, so_far), xp.exp(so_far), so_far[..., -1:, :]
    mixing, left = xp.invert_unit_lower(paired(probe, erased)), xp.exp(whole - so_far)
    keys, values = mixing @ (probe * decay), -(mixing @ xp.tril(paired(probe, k), -1)) @ v
    ends = xp.exp(whole), q * decay, erased * left
    y = _scanned(xp, *ends, paired(q, erased), keys, values, (k * left).mT @ v)
    return in_steps(xp, y + paired(q, k) @ v, time)


@_by_heads
def deltaproduct_core(xp, q, k, v, g, b, k2, v2, b2, chunk):
    """Each token is two steps of the gated rule: the first decays, and the second reads."""
    pairs = (xp.zeros_like(q), q), (k, k2), (v, v2), (g, xp.zeros_like(g)), (b, b2)
    doubled = (xp.stack(pair, 1).reshape(-1, *pair[0].shape[1:]) for pair in pairs)
    return _gated_delta(xp, *doubled, chunk)[1::2]


RECURRENCES = {
    "gla_core": gla_core,
    "mamba2_core": mamba2_core,
    "mlstm_core": mlstm_core,
    "gated_deltanet_core": _by_heads(_gated_delta),
    "kda_core": _by_heads(_gated_delta),
    "rwkv7_core": rwkv7_core,
    "deltaproduct_core": deltaproduct_core,
}
