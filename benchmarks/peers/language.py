"""Layers of language models, from `transformers`, `fla-core`, `xlstm` and `rwkv`.

`fla-core` has only the recurrences, so the layers round them are written here. Its plain forms
are in PyTorch alone, and are what its own kernels are tested against.
"""

import os
import runpy
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import exp, sigmoid, tanh
from torch.nn import functional as F

from .authors import adopt, batch_first, peer

CHUNKS = (32, 64, 128)
SHORT_CHUNKS = (8, 16, 32)  # With a decay for each coordinate, the work within a chunk is dearer.


@cache
def fla(operation):
    """An operation's plain forms. Importing them by name would need Triton, which they do not."""
    if not (spec := find_spec("fla")):
        raise ModuleNotFoundError(name="fla")
    path = Path(spec.origin).parent / "ops" / operation / "naive.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def unit(v):
    return v * (v.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _with_core(layer, home, name, core):
    """The layer's forward pass, with `core` in place of the function `name` of its file."""

    def forward(x):
        with patch.object(home, name, core):
            return layer(x)

    return forward


def _delta_core(own_forms, operation, package, chunk):
    """A delta rule with the arguments that `transformers` gives one. No chunk means by steps."""
    options = {"chunk_size": chunk} if chunk else {}

    def core(q, k, v, g, beta, **_):
        if package == "transformers":
            state = {"initial_state": None, "output_final_state": False}
            form = own_forms[bool(chunk)]
            return form(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **state, **options)
        form = getattr(fla(operation), f"naive_{'chunk' if chunk else 'recurrent'}_{operation}")
        q, k = (unit(each).repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
        return form(q, k, v, g=g, beta=beta, **options)

    return core


@peer(batch_first)
def gated_deltanet(w, n, package, chunk=None):
    from transformers.models.qwen3_5 import Qwen3_5TextConfig
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    config = Qwen3_5TextConfig(
        hidden_size=n.H,
        linear_num_key_heads=n.G,
        linear_num_value_heads=n.G * n.R,
        linear_key_head_dim=n.K,
        linear_value_head_dim=n.V,
    )
    names = {f"W{key}": f"in_proj_{key}.weight" for key in ("qkv", "z", "b", "a")}
    names |= {"conv": "conv1d.weight", "gain": "norm.weight", "Wy": "out_proj.weight"}
    layer = adopt(
        home.Qwen3_5GatedDeltaNet(config, 0), w, **names, dt_bias="dt_bias", A_log="A_log"
    )
    forms = home.torch_recurrent_gated_delta_rule, home.torch_chunk_gated_delta_rule
    core = _delta_core(forms, "gated_delta_rule", package, chunk)
    return _with_core(layer, home, "torch_chunk_gated_delta_rule", core)


@peer(batch_first)
def kda(w, n, package, chunk=None):
    from transformers.models.kimi_linear import KimiLinearConfig
    from transformers.models.kimi_linear import modeling_kimi_linear as home

    config = KimiLinearConfig(hidden_size=n.H, linear_num_heads=n.G, linear_head_dim=n.K)
    names = {f"W{key}": f"{key}_proj.weight" for key in "qkvb"}
    names |= {"Wf1": "forget_gate.f_a_proj.weight", "Wf2": "forget_gate.f_b_proj.weight"}
    names |= {"Wg1": "g_a_proj.weight", "Wg2": "g_b_proj.weight", "Wy": "o_proj.weight"}
    names |= {key: f"forget_gate.{key}" for key in ("dt_bias", "A_log")}
    layer = home.KimiLinearDeltaAttention(config, 0)
    adopt(layer, w, **names, conv="conv1d.weight", gain="o_norm.weight")
    forms = home.recurrent_kimi_delta_attention, home.chunk_kimi_delta_attention
    core = _delta_core(forms, "kda", package, chunk)
    return _with_core(layer, home, "chunk_kimi_delta_attention", core)


@peer(batch_first)
def mamba2_grouped(w, n, package, chunk):
    from transformers.models.mamba2 import Mamba2Config
    from transformers.models.mamba2 import modeling_mamba2 as home

    def from_fla(u, dt, A, B, C, D, dt_bias, **_):
        dt = F.softplus(dt + dt_bias)
        q, k = (each.repeat_interleave(n.R, 2) for each in (C, B))
        form = fla("simple_gla").naive_chunk_simple_gla
        return form(q, k, u * dt[..., None], A * dt, chunk_size=chunk, scale=1)[0] + D[:, None] * u

    heads = {"num_heads": n.G * n.R, "n_groups": n.G, "head_dim": n.P}
    config = Mamba2Config(hidden_size=n.H, state_size=n.N, chunk_size=chunk, **heads)
    names = {"Win": "in_proj.weight", "conv": "conv1d.weight", "bias": "conv1d.bias"}
    names |= {"gain": "norm.weight", "Wy": "out_proj.weight"}
    layer = adopt(home.Mamba2Mixer(config, 0), w, **names, dt_bias="dt_bias", A_log="A_log", D="D")
    return _with_core(layer, home, "mamba2_chunk_scan", from_fla) if package == "fla" else layer


@peer(batch_first)
def xlstm(w, n, chunk=None):
    from xlstm.blocks.mlstm.backends import chunkwise_simple
    from xlstm.blocks.mlstm.block import mLSTMBlock, mLSTMBlockConfig
    from xlstm.blocks.mlstm.layer import mLSTMLayerConfig

    longest = 4096  # It sizes only a causal mask.
    layer = mLSTMLayerConfig(embedding_dim=n.H, num_heads=n.G, context_length=longest)
    names = {f"W{key}": f"{key}_proj.weight" for key in "qkv"}
    names |= {f"W{key}": f"mlstm_cell.{key}gate.weight" for key in "if"}
    names |= {f"b{key}": f"mlstm_cell.{key}gate.bias" for key in "if"}
    names |= {"Wup": "proj_up.weight", "conv": "conv1d.conv.weight", "bias": "conv1d.conv.bias"}
    names |= {"gain": "mlstm_cell.outnorm.weight", "skip": "learnable_skip"}
    block = mLSTMBlock(mLSTMBlockConfig(layer, _num_blocks=1, _block_idx=0))
    adopt(block.xlstm, w, **names, Wy="proj_down.weight")
    if chunk:
        block.xlstm.mlstm_cell.backend_fn = partial(chunkwise_simple, chunk_size=chunk)
    return adopt(block, w, pre_gain="xlstm_norm.weight")


@peer(batch_first)
def deltaproduct(w, n, chunk=None):
    def convolved(x, matrix, taps):
        flat = taps.view(-1, 1, n.L)
        full = F.conv1d(F.linear(x, matrix).mT, flat, padding=n.L - 1, groups=len(flat))
        return F.silu(full[..., : x.shape[1]].mT).reshape(len(x), -1, *taps.shape[-3:-1])

    def forward(x):
        q, k = unit(convolved(x, w.Wq, w.conv_q)), unit(convolved(x, w.Wk, w.conv_k))
        v, beta = convolved(x, w.Wv, w.conv_v), 2 * sigmoid(F.linear(x, w.Wb)).view(len(x), -1, n.G)
        g = -exp(w.A_log) * F.softplus(F.linear(x, w.Wa, w.dt_bias))
        if chunk:  # Each token is N steps of the gated rule: the first decays, and the last reads.
            q = F.pad(q[:, :, None], (0, 0, 0, 0, n.N - 1, 0)).flatten(1, 2)
            g = F.pad(g[:, :, None], (0, 0, 0, n.N - 1)).flatten(1, 2)
            o, _ = fla("gated_delta_rule").naive_chunk_gated_delta_rule(q, k, v, g, beta, chunk)
            o = o[:, n.N - 1 :: n.N]
        else:
            form = fla("gated_delta_product").naive_recurrent_gated_delta_product
            o, _ = form(q, k, v, g, beta, n.K**-0.5, num_householder=n.N)
        o = F.rms_norm(o, [n.V], w.gain, 1e-5).flatten(2)
        return F.linear(o * F.silu(F.linear(x, w.Wg)), w.Wy)

    return forward


@peer(batch_first)
def rwkv7(w, n, chunk=None):
    def heads(v):
        return v.unflatten(2, (n.G, n.K))

    def forward(x):
        change = F.pad(x, (0, 0, 1, -1)) - x
        xr, xw, xk, xv, xa, xg = (x.addcmul(change, vars(w)[f"x_{key}"]) for key in "rwkvag")
        r, k, v = (heads(F.linear(u, m)) for u, m in ((xr, w.Wr), (xk, w.Wk), (xv, w.Wv)))
        log_decay = -(torch.e**-0.5) * sigmoid(w.w0 + heads(tanh(xw @ w.w1) @ w.w2))
        a = sigmoid(w.a0 + heads(xa @ w.a1 @ w.a2))
        kappa, k = F.normalize(k * w.k_k, dim=-1), k.lerp(k * a, w.k_a)
        terms = (u.transpose(1, 2) for u in (r * n.K**0.5, k, v, -kappa, kappa * a, log_decay))
        forms = fla("generalized_delta_rule/dplr")
        o, _ = (
            forms.dplr_chunkwise(*terms, chunk_size=chunk)
            if chunk
            else forms.dplr_recurrence(*terms)
        )
        o = F.layer_norm(o.transpose(1, 2), [n.V], eps=64e-5) * w.gain + w.bias
        o = o + (r * k * w.r_k).sum(-1, keepdim=True) * v
        return F.linear(o.flatten(2) * (sigmoid(xg @ w.g1) @ w.g2), w.Wy)

    return forward


@peer(batch_first)
def rwkv7_of_its_authors(w, n):
    """Their package is for inference, and takes one token of one row at a time."""
    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark
    with patch.dict(os.environ, RWKV_V7_ON="1", RWKV_JIT_ON="0"):
        from rwkv.model import RWKV_x070_TMix_one as mix
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark = flags  # It sets both.

    def run(row):
        names = "x_r x_w x_k x_v x_a x_g w1 w2 a1 a2 g1 g2"
        given = {key: getattr(w, key) for key in names.split()} | dict.fromkeys(["v0", "v1", "v2"])
        given |= {key: getattr(w, key).flatten() for key in ("w0", "a0", "k_k", "k_a", "r_k")}
        given |= {"R_": w.Wr.T, "K_": w.Wk.T, "V_": w.Wv.T, "O_": w.Wy.T}
        given |= {"ln_w": w.gain.flatten(), "ln_b": w.bias.flatten()}
        before, state = torch.zeros(n.X), torch.zeros(n.G, n.V, n.K)
        for x in row:
            y, before, state, _ = mix(0, n.G, n.K, x, before, None, state, **given)
            yield y

    return lambda x: torch.stack([torch.stack([*run(row)]) for row in x])


@peer(batch_first)
def ttt_linear(w, n):
    def forward(x):
        q, k, v = (F.linear(x, m).unflatten(2, (n.G, n.K)) for m in (w.Wq, w.Wk, w.Wv))
        eta = sigmoid(F.linear(x, w.We, w.be))[..., None] / n.K
        start = {"initial_state": w.W0[None], "initial_state_bias": w.b0[None, :, None]}
        o, *_ = fla("ttt").chunk_ttt_linear_ref(q, k, v, w.gain, w.bias, eta, scale=1, **start)
        post = w.post_gain.flatten(), w.post_bias.flatten()
        return F.linear(F.layer_norm(o.flatten(2), [n.G * n.V], *post, 1e-6), w.Wy)

    return forward


@peer(batch_first)
def s4d(w, n, block=None):
    """No package has S4D. The paper convolves by FFT, with every mode's every power written out.

    With a `block`, the powers are the products of two short tables, which is far less work.
    """

    def response(length):
        a = torch.complex(-exp(w.log_A_real), w.A_imag)
        rate = (exp(w.log_dt)[:, None] * a)[..., None]
        weights = torch.view_as_complex(w.C)[..., None] * (exp(rate) - 1) / a[..., None]
        if block:
            weights = weights * exp(rate * torch.arange(0, length, block))
        powers = exp(rate * torch.arange(block or length))
        return 2 * (weights.mT @ powers).real.flatten(1)[:, :length]

    def forward(x):
        length = x.shape[1]
        signal, kernel = (torch.fft.rfft(each, 2 * length) for each in (x.mT, response(length)))
        u = torch.fft.irfft(signal * kernel)[..., :length].mT + w.D * x
        return F.glu(F.linear(F.gelu(u), w.W, w.b))

    return forward


def _forms(layer, label, chunks=CHUNKS, steps=True, **options):
    forms = {f"{label}, chunks of {n}": partial(layer, chunk=n, **options) for n in chunks}
    return forms | ({f"{label}, by steps": partial(layer, **options)} if steps else {})


def _of_both(layer, **options):
    own = _forms(layer, "transformers", package="transformers", **options)
    return own | _forms(layer, "fla", package="fla", **options)


PEERS = {
    "gated_deltanet": _of_both(gated_deltanet),
    "kda": _of_both(kda, chunks=SHORT_CHUNKS),
    "rwkv7": _forms(rwkv7, "fla", chunks=SHORT_CHUNKS),
    "deltaproduct": _forms(deltaproduct, "fla"),
    "ttt_linear": {"fla": ttt_linear},
    "xlstm": {"xlstm, parallel": xlstm} | _forms(xlstm, "xlstm", chunks=(128, 256), steps=False),
    "mamba2_grouped": _of_both(mamba2_grouped, steps=False),
    "s4d": {"PyTorch FFT": s4d, "PyTorch FFT, powers in blocks": partial(s4d, block=32)},
}
