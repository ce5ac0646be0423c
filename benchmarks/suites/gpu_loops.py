"""Dense loops in training: against cuDNN, against FlashRNN, and against a loop in a CUDA graph."""

import time
from functools import partial
from importlib import import_module
from itertools import product
from math import inf

import torch
import torch.nn.functional as F
from isolation import serve

import stqla

from .gpu_bench import (
    DISAGREES,
    Bench,
    against_the_fastest,
    agree,
    graphed,
    output_of,
    tf32,
    training,
    worst,
)
from .tables import Table

STEPS, BATCH = 256, 64
NARROW = 128  # the widest layer that is to be twice as fast as cuDNN's
CUDNN = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
CUDNN_CASES = [*product(CUDNN, (32, 64, 128, 256, 512, 1024), ("float16", "float32"), (16, BATCH))]


def cudnn(bench):
    table = Table(
        "LSTM and GRU against cuDNN",
        f"Forward and backward over {STEPS} steps, in ms. In float32 both sides use TF32.",
    )
    for name, width, dtype, batch in bench.each(table, CUDNN_CASES):
        options = {"device": bench.device, "dtype": getattr(torch, dtype)}
        x, seed = (bench.random((STEPS, batch, width), options["dtype"]) for _ in range(2))
        modules = {
            "stqla": stqla.compile(name, width, width, **options),
            "cuDNN": CUDNN[name](width, width, **options),
        }
        with tf32():
            times = bench.race(
                {
                    n: training(output_of(m), [x], seed, [*m.parameters()])
                    for n, m in modules.items()
                }
            )
        row = {"cell": name, "width": width, "dtype": dtype, "batch": batch}
        table.rows.append(row | times | {"speed-up": times["cuDNN"] / times["stqla"]})
    for where, narrow, target in (("up to", True, 2), ("above", False, 1)):
        found = [row["speed-up"] for row in table.rows if (row["width"] <= NARROW) == narrow]
        cases = sum((width <= NARROW) == narrow for _, width, *_ in CUDNN_CASES)
        worst(table, f"speed-up {where} width {NARROW}", target, found, cases)
    return table


# sLSTM after its input's products, which FlashRNN leaves to its caller. The gates are in its order.
SLSTM = stqla.parse("""cell SLSTM(x: X) -> h: (G, K)
    size K = 16
    size G = H / K
    param Ri, Rf, Rz, Ro: K -> K per G
    param bi, bf, bz, bo: (G, K) = 0
    init m = -inf
    xi, xf, xz, xo = split(x, (G, K), (G, K), (G, K), (G, K))
    log_i = xi + Ri @ h[t-1] + bi
    log_f = logsigmoid(xf + Rf @ h[t-1] + bf) + m[t-1]
    m = max(log_f, log_i)
    c = exp(log_f - m) * c[t-1] + exp(log_i - m) * tanh(xz + Rz @ h[t-1] + bz)
    n = exp(log_f - m) * n[t-1] + exp(log_i - m)
    h = sigmoid(xo + Ro @ h[t-1] + bo) * c / n""")
SLSTM_STEPS, SLSTM_WIDTH = 1024, 768
SLSTM_CASES = [*product((64, 32, 128, 192, 768), (16, BATCH))]  # units in a head, and rows
# Each of its back ends, and the most units that it takes in a head.
PEERS = {"FlashRNN cuda_fused": inf, "FlashRNN cuda": inf, "FlashRNN triton_fused": 64}


def _slstm(bench, units, batch):
    """The layer, its input and the gradient of its output, with the batch first."""
    options = {"device": bench.device, "dtype": torch.bfloat16}
    steps, width = (4, 2 * units) if bench.dry else (SLSTM_STEPS, SLSTM_WIDTH)
    layer = stqla.compile(SLSTM, 4 * width, width, sizes={"K": units}, batch_first=True, **options)
    return layer, *(torch.randn(batch, steps, n, **options) for n in (4 * width, width))


def time_peer(name, bench, folder):
    function = partial(
        import_module("flashrnn").flashrnn, function="slstm", backend=name.split()[1]
    )

    def milliseconds(case):
        if case[0] > PEERS[name]:
            return inf
        layer, x, seed = _slstm(bench, *case)
        weights = [
            torch.stack([layer.get_parameter(f"l0.{kind}{gate}") for gate in "ifzo"])
            for kind in "Rb"
        ]
        weights = [each.detach().requires_grad_() for each in weights]

        def peer(x):
            return function(x.unflatten(2, (4, -1, case[0])), *weights)[0][0].flatten(2)

        work = training(peer, [x], seed, weights)
        if not agree(training(output_of(layer), [x], seed)(), work()[:1]):
            return DISAGREES
        return bench.race({name: work})[name]

    serve(folder, milliseconds)


def flashrnn(bench):
    table = Table(
        "sLSTM against FlashRNN",
        f"The recurrence alone, forward and backward in bfloat16, in ms, for {SLSTM_STEPS} steps of"
        f" width {SLSTM_WIDTH}. Each back end has its own process, and takes `inf` where the heads"
        " are too large for it. There is a speed-up only where every one ran.",
    )
    own = Bench(bench.dry, (bench.deadline - time.monotonic()) / 3)
    for units, batch in own.each(table, SLSTM_CASES):
        layer, x, seed = _slstm(bench, units, batch)
        work = training(output_of(layer), [x], seed, [*layer.parameters()])
        table.rows.append({"head": units, "batch": batch} | bench.race({"stqla": work}))
    against_the_fastest(bench, table, PEERS, SLSTM_CASES, 1)
    return table


# These loops take the input's products out, and stack the matrices that share an operand.


def _lnlstm(p, x):
    inward, recurrent = (torch.cat([p[kind + gate] for gate in "ifgo"]) for kind in "WV")
    gains, biases = (torch.stack([p[kind + gate] for gate in "ifgo"]) for kind in "gb")
    h = c = x.new_zeros(x.shape[1], width := len(p["gc"]))
    for z in F.linear(x, inward):
        z = F.layer_norm(torch.addmm(z, h, recurrent.T).unflatten(1, (4, width)), [width])
        i, f, g, o = torch.addcmul(biases, gains, z).unbind(1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        yield (h := o.sigmoid() * F.layer_norm(c, [width], p["gc"], p["bc"]).tanh())


def _mut1(p, x):
    zs, rs = F.linear(x, p["Wz"], p["bz"]).sigmoid(), F.linear(x, p["Wr"], p["br"])
    h = torch.zeros_like(zs[0])
    for z, r, n in zip(zs, rs, F.linear(x, p["Wh"]).tanh() + p["bh"], strict=True):
        r = torch.addmm(r, h, p["Vr"].T).sigmoid()
        yield (h := torch.lerp(h, torch.addmm(n, r * h, p["Vh"].T).tanh(), z))


LOOPS = {"lnlstm": _lnlstm, "mut1": _mut1}
INVENTED_CASES = [*product(LOOPS, (32, 64, 128, 256, 512))]
CHECKED_STEPS = 8  # Over many more, a loop may magnify the rounding of TF32.


def _both(bench, name, width, steps):
    """Training on the kernels, and on the PyTorch loop with the same weights."""
    layer = stqla.compile(name, width, width, device=bench.device)
    named = {key.removeprefix("l0."): value for key, value in layer.named_parameters()}
    x, seed = (bench.random((steps, BATCH, width)) for _ in range(2))
    sides = output_of(layer), lambda x: torch.stack([*LOOPS[name](named, x)])
    return [training(side, [x], seed, [*named.values()]) for side in sides]


def invented(bench):
    table = Table(
        "Cells with no vendor's kernel",
        f"Forward and backward over {STEPS} steps of {BATCH} rows with TF32, in ms. The PyTorch"
        " loop is captured in a CUDA graph, and stqla is called as usual.",
    )
    for name, width in bench.each(table, INVENTED_CASES):
        with tf32():
            if not agree(*(work() for work in _both(bench, name, width, CHECKED_STEPS))):
                table.note(f"{name} at width {width}: the loop {DISAGREES}.")
                continue
            ours, loop = _both(bench, name, width, STEPS)
            times = bench.race({"stqla": ours, "loop": graphed(bench, loop)})
        row = {"cell": name, "width": width, **times}
        table.rows.append(row | {"speed-up": times["loop"] / times["stqla"]})
    worst(table, "speed-up", 5, [row["speed-up"] for row in table.rows], len(INVENTED_CASES))
    return table
