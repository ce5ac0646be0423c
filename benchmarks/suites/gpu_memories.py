"""Linear memories at real sizes, and the same work in `flash-linear-attention` and `mamba-ssm`.

Sequences have their batch first, as the peers' do. Gates `g` and `a` are logarithms.
"""

import time
from collections.abc import Callable
from importlib import import_module
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from isolation import serve

import stqla

from .gpu_bench import DISAGREES, Bench, agree, ask, graphed, output_of, tf32, training, worst
from .tables import Table

PEER = "memories"  # the name that all the peers go by
HEAD_SIZES, LENGTHS = (128, 64, 256), (2048, 512, 8192)
WIDTH, TOKENS = 2048, 16_384  # of all heads together, and of a batch
DELTA = "outer(k, b * (v - dot(old, k, K)))"
PORTS = {"q": "(G, K)", "k": "(G, K)", "p": "(G, K)", "a": "(G, K)", "v": "(G, V)", "u": "(G, V)"}
PORTS |= {"g": "G", "b": "G", "B": "K", "C": "K"}


class Recurrence(NamedTuple):
    ports: str  # one letter each
    equations: str
    peer: str  # in `fla.ops`
    call: Callable  # (the peer, *the ports as (batch, time, heads, ...)) -> its results


def _interleaved(*terms):
    return torch.stack(terms, 2).flatten(1, 2)


def _shared(x, like):
    return x.expand(*like.shape[:-1], -1).contiguous()


RECURRENCES = {
    "GLA": Recurrence(
        "qkva",
        "S = exp(a) * S[t-1] + outer(k, v)\ny = dot(S, q, K)",
        "gla.chunk_gla",
        lambda f, q, k, v, a: f(q, k, v, a, scale=1.0),
    ),
    "Mamba-2": Recurrence(
        "CBvg",
        "S = exp(g) * S[t-1] + outer(v, B)\ny = dot(S, C, K)",
        "simple_gla.chunk_simple_gla",
        lambda f, c, b, v, g: f(_shared(c, v), _shared(b, v), v, g, scale=1.0),
    ),
    # The library has no mLSTM, so this is its matrix alone, after the gates are stabilised.
    "mLSTM": Recurrence(
        "qkvg",
        "S = exp(g) * S[t-1] + outer(k, v)\ny = dot(S, q, K)",
        "simple_gla.chunk_simple_gla",
        lambda f, q, k, v, g: f(q, k, v, g, scale=1.0),
    ),
    "Gated DeltaNet": Recurrence(
        "qkvgb",
        f"old = exp(g) * S[t-1]\nS: (G, K, V) = old + {DELTA}\ny = dot(S, q, K)",
        "gated_delta_rule.chunk_gated_delta_rule",
        lambda f, q, k, v, g, b: f(q, k, v, g, b, scale=1.0),
    ),
    "KDA": Recurrence(
        "qkvab",
        f"old = exp(a) * S[t-1]\nS: (G, K, V) = old + {DELTA}\ny = dot(S, q, K)",
        "kda.chunk_kda",
        lambda f, q, k, v, a, b: f(q, k, v, a, b, scale=1.0),
    ),
    "RWKV-7": Recurrence(
        "qkpvab",
        "S: (G, K, V) = exp(a) * S[t-1] - outer(b * p, dot(S[t-1], p, K)) + outer(k, v)\n"
        "y = dot(S, q, K)",
        "rwkv7.chunk_rwkv7",
        lambda f, q, k, p, v, a, b: f(q, a, k, v, -p, b[..., None] * p, scale=1.0),
    ),
    "DeltaProduct": Recurrence(
        "qkpvugb",
        f"old = exp(g) * S[t-1]\nM = old + {DELTA}\n"
        "S: (G, K, V) = M + outer(p, b * (u - dot(M, p, K)))\ny = dot(S, q, K)",
        "gated_delta_product.chunk_gated_delta_product",
        lambda f, q, k, p, v, u, g, b: f(
            q, _interleaved(k, p), _interleaved(v, u), g, _interleaved(b, b), 2, scale=1.0
        ),
    ),
}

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
        *(stqla.parse(GLA), {"K": k}),
        *(
            "fla.layers.GatedLinearAttention",
            {"hidden_size": w, "expand_k": 1, "num_heads": w // k},
        ),
    ),
    "Mamba-2": lambda w, k: (
        *("mamba2_grouped", {"G": 1, "P": k, "N": k}),
        *("mamba_ssm.Mamba2", {"d_model": w, "d_state": k, "headdim": k}),
    ),
    "Gated DeltaNet": lambda w, k: (
        *("gated_deltanet", {"K": k}),
        *("fla.layers.GatedDeltaNet", _heads(w, k)),
    ),
    "KDA": lambda w, k: ("kda", {"K": k}, "fla.layers.KimiDeltaAttention", _heads(w, k)),
    "RWKV-7": lambda w, k: (
        *("rwkv7", {"K": k, "R": 96, "Q": 256}),
        "fla.layers.RWKV7Attention",
        {"hidden_size": w, "head_dim": k, "layer_idx": 0, "num_hidden_layers": 2}
        | {"decay_low_rank_dim": 96, "a_low_rank_dim": 96, "gate_low_rank_dim": 256},
    ),
    "DeltaProduct": lambda w, k: (
        *("deltaproduct", {"K": k}),
        *("fla.layers.GatedDeltaProduct", _heads(w, k)),
    ),
    "Mamba-1": lambda w, k: (
        *("mamba", {"N": k, "R": -(-w // 16)}),
        *("mamba_ssm.Mamba", {"d_model": w, "d_state": k}),
    ),
}


def memory_cases(kind):
    """(kind, model, head size, steps), with each model's most usual sizes first."""
    if kind == "Mamba-1":
        return [("layer", kind, 16, steps) for steps in LENGTHS]
    models = [name for name in (LAYERS if kind == "layer" else RECURRENCES) if name != "Mamba-1"]
    return [(kind, name, k, steps) for k in HEAD_SIZES for name in models for steps in LENGTHS]


def _imported(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


class Contest:
    """One case in bfloat16. Each side is a function of `inputs`, and its parameters."""

    def __init__(self, case, device, dry):
        self.kind, self.name, self.size, steps = case
        self.options = {"device": device, "dtype": torch.bfloat16}
        self.size, self.width = (16, 32) if dry else (self.size, WIDTH)
        self.shape = (1, 4) if dry else (TOKENS // steps, steps)
        self.seed = torch.randn(*self.shape, self.width, **self.options)
        ports = RECURRENCES[self.name].ports if self.kind == "recurrence" else "v"
        self.inputs = [self._drawn(port).flatten(2).to(torch.bfloat16) for port in ports]

    def _axes(self, port):
        heads = self.width // self.size
        return {"G": (heads,), "K": (1, self.size)}.get(PORTS[port], (heads, self.size))

    def _drawn(self, port):
        x = torch.randn(*self.shape, *self._axes(port), device=self.options["device"])
        if port in "qkpBC":
            return F.normalize(x, dim=-1)
        return F.logsigmoid(x) / 16 if port in "ga" else x.sigmoid() if port == "b" else x

    def ours(self):
        if self.kind == "layer":
            (cell, sizes, *_), widths = LAYERS[self.name](self.width, self.size), [self.width] * 2
        else:
            ports, equations, *_ = RECURRENCES[self.name]
            head = ", ".join(f"{port}: {PORTS[port]}" for port in ports)
            stated = f"size G = {self.width // self.size}\nsize K = {self.size}\nsize V = K"
            cell = stqla.parse(f"cell Memory({head}) -> y: (G, V)\n{stated}\n{equations}")
            sizes, widths = None, [None] * 2
        module = stqla.compile(cell, *widths, sizes=sizes, batch_first=True, **self.options)
        return lambda *x: module(x if len(x) > 1 else x[0])[0], [*module.parameters()]

    def peer(self):
        if self.kind == "layer":
            *_, path, arguments = LAYERS[self.name](self.width, self.size)
            module = _imported(path)(**arguments).to(**self.options)
            return lambda x: y[0] if isinstance(y := module(x), tuple) else y, [
                *module.parameters()
            ]
        ports, _, path, call = RECURRENCES[self.name]
        function = _imported(f"fla.ops.{path}")

        def run(*inputs):
            split = (
                x.unflatten(2, self._axes(port)) for port, x in zip(ports, inputs, strict=True)
            )
            return call(function, *split)[0].flatten(2)

        return run, []


def contest_work(contest, side):
    function, parameters = side()
    return training(function, contest.inputs, contest.seed, parameters)


def time_peer(bench, folder):
    """A recurrence must give our gradients. Whole layers have weights of their own."""

    def milliseconds(case):
        contest = Contest(case, bench.device, bench.dry)
        work = contest_work(contest, contest.peer)
        if contest.kind == "recurrence" and not agree(
            contest_work(contest, contest.ours)(), work()
        ):
            return DISAGREES
        return bench.race({"peer": work})["peer"]

    serve(folder, milliseconds)


def contests(bench, kind, title):
    """The table, and the speed-up in each case that ran."""
    table = Table(
        title,
        "Forward and backward in bfloat16, in ms, for 16,384 tokens of width 2048. The peer is"
        " flash-linear-attention, or mamba-ssm for Mamba's layers, in a process of its own.",
    )
    own = Bench(bench.dry, (bench.deadline - time.monotonic()) / 2)
    for case in own.each(table, memory_cases(kind)):
        contest = Contest(case, bench.device, bench.dry)
        times = bench.race({"stqla": contest_work(contest, contest.ours)})
        table.rows.append(dict(zip(("model", "K", "steps"), case[1:], strict=True)) | times)
    ran, seconds = memory_cases(kind)[: len(table.rows)], bench.deadline - time.monotonic()
    results = ask(bench, PEER, ran, seconds)
    for row, result in zip(table.rows, results, strict=True):
        if isinstance(result, str):
            table.note(f"{row['model']} at K = {row['K']}: the peer {result}.")
        else:
            row |= {"peer": result, "speed-up": result / row["stqla"]}
    return table, [row["speed-up"] for row in table.rows if "speed-up" in row]


def recurrences(bench):
    table, found = contests(bench, "recurrence", "Linear memories: the recurrence alone")
    worst(table, "speed-up", 1, found, len(memory_cases("recurrence")))
    return table


def blocks(bench):
    table, found = contests(bench, "layer", "Linear memories: whole layers")
    mean = geometric_mean(found) if len(found) == len(memory_cases("layer")) else None
    table.at_least("speed-up, geometric mean", 1.5, mean)
    return table


def mamba(bench):
    table, found = contests(bench, "Mamba-1", "Mamba-1, which has no chunked form")
    worst(table, "speed-up", 1, found, len(memory_cases("Mamba-1")))
    return table


def graphs(bench):
    table = Table(
        "Matrix states in a CUDA graph",
        "Forward and backward at (256, 32, 512) with TF32, in ms: as called, and in a graph.",
    )
    for name in bench.each(table, ["mamba", "gla", "deltanet"]):
        x, seed = (bench.random((256, 32, 512)) for _ in range(2))
        module = stqla.compile(name, 512, 512, device=bench.device)
        work = training(output_of(module), [x], seed, [*module.parameters()])
        with tf32():
            times = bench.race({"called": work, "graph": graphed(bench, work)})
        table.rows.append({"cell": name, **times})
    return table
