"""Linear memories at real sizes, and the same work in `flash-linear-attention` and `mamba-ssm`.

All is in bfloat16, with the batch first, as the peers have it.
"""

import torch

import stqla

from ..trials import trial_of
from .gpu import Sides, agree, imported, output_of, training


def _interleaved(*terms):
    return torch.stack(terms, 2).flatten(1, 2)


def _shared(x, like):
    return x.expand(*like.shape[:-1], -1).contiguous()


# For each of `cells/recurrences.cell`: its function in `fla.ops`, and that function's arguments
# from the cell's inputs as (batch, time, heads, ...), unless they are the same.
RECURRENCES = {
    "gla_core": ("gla.chunk_gla", None),
    "mamba2_core": (
        "simple_gla.chunk_simple_gla",
        lambda q, k, v, g: (_shared(q, v), _shared(k, v), v, g),
    ),
    "mlstm_matrix_core": ("simple_gla.chunk_simple_gla", None),
    "gated_deltanet_core": ("gated_delta_rule.chunk_gated_delta_rule", None),
    "kda_core": ("kda.chunk_kda", None),
    "rwkv7_core": ("rwkv7.chunk_rwkv7", lambda q, k, v, g, k2, k3: (q, g, k, v, -k2, k3)),
    "deltaproduct_core": (
        "gated_delta_product.chunk_gated_delta_product",
        lambda q, k, v, g, b, k2, v2, b2: (
            (q, _interleaved(k, k2), _interleaved(v, v2), g, _interleaved(b, b2), 2)
        ),
    ),
}


class RecurrenceSides(Sides):
    peers = ("flash-linear-attention",)

    def __init__(self, device, head, cell, shape):
        trial = trial_of(cell, shape, head, batch_first=True, device=device, dtype=torch.bfloat16)
        self.path, self.arrange = RECURRENCES[cell]
        self.seed, *self.inputs = (
            x.detach().transpose(0, 1).contiguous() for x in trial.seeds + trial.inputs
        )
        # A key that the heads share counts as one head.
        self.axes = [
            [1] * ("G" not in axes) + [trial.sizes[axis] for axis in axes]
            for axes in trial.cell.inputs.values()
        ]
        self.ours = training(output_of(trial.rnn), self.inputs, self.seed)

    def theirs(self, name):
        function = imported(f"fla.ops.{self.path}")

        def peer(*inputs):
            split = [x.unflatten(2, axes) for x, axes in zip(inputs, self.axes, strict=True)]
            arguments = self.arrange(*split) if self.arrange else split
            return function(*arguments, scale=1.0)[0].flatten(2)

        work = training(peer, self.inputs, self.seed)
        return work if agree(self.ours(), work()) else None


# The catalog's GLA is a single head, without the gate and the norm of the peer's layer.
GLA = """cell GLA(x: X) -> y: H
    size K = 16
    size V = K
    size G = H / K
    size R = 16
    param Wq, Wk: X -> (G, K)
    param Wv, Wg: X -> (G, V)
    param Wa1: X -> R
    param Wa2: R -> (G, K)
    param ba: (G, K) = 0
    param gain: V = 1
    param Wy: (G, V) -> H
    S = exp(logsigmoid(Wa2 @ Wa1 @ x + ba) / 16) * S[t-1] + outer(Wk @ x, Wv @ x)
    y = Wy @ (gain * rmsnorm(dot(S, Wq @ x / sqrt(K), K), V) * silu(Wg @ x))"""


def _heads(width, size):
    return {"hidden_size": width, "num_heads": width // size, "head_dim": size, "expand_v": 1}


# From the width and the head size: our cell and its sizes, and the peer's class and its arguments.
LAYERS = {
    "GLA": lambda w, k: (
        (stqla.parse(GLA), {"K": k}),
        ("fla.layers.GatedLinearAttention", {"hidden_size": w, "expand_k": 1, "num_heads": w // k}),
    ),
    "Mamba-2": lambda w, k: (
        ("mamba2_grouped", {"G": 1, "P": k, "N": k}),
        ("mamba_ssm.Mamba2", {"d_model": w, "d_state": k, "headdim": k}),
    ),
    "Gated DeltaNet": lambda w, k: (
        ("gated_deltanet", {"K": k}),
        ("fla.layers.GatedDeltaNet", _heads(w, k)),
    ),
    "KDA": lambda w, k: (("kda", {"K": k}), ("fla.layers.KimiDeltaAttention", _heads(w, k))),
    "RWKV-7": lambda w, k: (
        ("rwkv7", {"K": k, "R": 96, "Q": 256}),
        (
            "fla.layers.RWKV7Attention",
            {"hidden_size": w, "head_dim": k, "layer_idx": 0, "num_hidden_layers": 2}
            | {"decay_low_rank_dim": 96, "a_low_rank_dim": 96, "gate_low_rank_dim": 256},
        ),
    ),
    "DeltaProduct": lambda w, k: (
        ("deltaproduct", {"K": k}),
        ("fla.layers.GatedDeltaProduct", _heads(w, k)),
    ),
    "Mamba-1": lambda w, k: (
        ("mamba", {"N": k, "R": -(-w // 16)}),
        ("mamba_ssm.Mamba", {"d_model": w, "d_state": k}),
    ),
}


class LayerSides(Sides):
    """The peer's layer has weights of its own, so its gradients are not compared."""

    def __init__(self, device, head, model, shape):
        width, self.options = shape.width, {"device": device, "dtype": torch.bfloat16}
        (cell, sizes), (self.path, self.arguments) = LAYERS[model](width, min(head, width))
        self.peers = [self.path.split(".")[0]]
        self.x, self.seed = (
            torch.randn(shape.batch, shape.time, width, **self.options) for _ in range(2)
        )
        module = stqla.compile(cell, width, width, sizes=sizes, batch_first=True, **self.options)
        self.ours = training(output_of(module), [self.x], self.seed, [*module.parameters()])

    def theirs(self, name):
        module = imported(self.path)(**self.arguments).to(**self.options)

        def peer(x):
            return y[0] if isinstance(y := module(x), tuple) else y

        return training(peer, [self.x], self.seed, [*module.parameters()])
