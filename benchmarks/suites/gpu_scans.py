"""Coordinatewise loops: against a copy, against libraries of scans, and against cuDNN's LSTM."""

from functools import partial
from importlib import import_module
from itertools import product

import torch
import torch.nn.functional as F
from isolation import serve

import stqla
from stqla.runtime.cuda import forcing

from .gpu_bench import (
    DISAGREES,
    against_the_fastest,
    agree,
    name_of,
    output_of,
    tf32,
    training,
    worst,
)
from .tables import Table

# minGRU after its products.
GATES = stqla.parse("""cell Gates(z: H, n: H) -> h
    f = sigmoid(z)
    h = (1 - f) * h[t-1] + f * n""")
DTYPES = (torch.float32, torch.bfloat16)


def bandwidth(bench):
    table = Table(
        "Bandwidth",
        "minGRU's gates and recurrence. Forward must move 3 tensors and backward 5; checkpoints do"
        " not count. Rates are shares of a copy's, which counts bytes read and written.",
    )
    shapes = [(2048, 64, 1024), (512, 256, 2048), (4096, 32, 1536)]
    for shape, dtype in bench.each(table, product(shapes, DTYPES)):
        gates = output_of(stqla.compile(GATES, shape[2], shape[2]))
        z, n, seed = (bench.random(shape, dtype) for _ in range(3))
        copied, h = torch.empty_like(z), gates(z.requires_grad_(), n.requires_grad_())
        times = bench.race(
            {
                "copy": partial(copied.copy_, seed),
                "forward": partial(gates, z, n),
                "backward": partial(torch.autograd.grad, h, [z, n], seed, retain_graph=True),
            }
        )
        row = {"shape": shape, "dtype": name_of(dtype)}
        row["copy GB/s"] = 2e-6 * z.nbytes / times["copy"]
        for name, tensors in (("forward", 3), ("backward", 5)):
            row[name] = tensors / 2 * times["copy"] / times[name]
        table.rows.append(row)
    for name in ("forward", "backward"):
        worst(table, name, 0.8, [row[name] for row in table.rows], len(shapes) * len(DTYPES))
    return table


def _accelerated(scan, z, n):
    f = torch.sigmoid(z)
    return scan(1 - f, f * n)


def _hgrn(scan, z, n):
    return scan(torch.sigmoid(z) * n, F.logsigmoid(-z))[0]


# Each peer's function, the PyTorch around it, and the order of dimensions that it takes. The last
# two get the time that the others leave: one is built by nvcc, and one may need many processes.
PEERS = {
    "HGRN chunk": ("fla.ops.hgrn", "chunk_hgrn", _hgrn, (1, 0, 2)),
    "HGRN recurrent": ("fla.ops.hgrn", "fused_recurrent_hgrn", _hgrn, (1, 0, 2)),
    "accelerated-scan warp": ("accelerated_scan.warp", "scan", _accelerated, (1, 2, 0)),
    "accelerated-scan Triton": ("accelerated_scan.scalar", "scan", _accelerated, (1, 2, 0)),
}
SCAN_WIDTH, SPEED_UP = 1024, 2
# The longest come first, since the last peer's backward reads out of bounds below 2048 steps.
SCANS = [
    ((steps, batch, SCAN_WIDTH), name_of(dtype))
    for steps, batch, dtype in product((65_536, 8192, 1024, 128), (1, 8, 64, 256), DTYPES)
    if steps * batch <= 2**19
]


def scan_gates():
    return output_of(stqla.compile(GATES, SCAN_WIDTH, SCAN_WIDTH))


def scan_data(bench, shape, dtype):
    return [bench.random(shape, getattr(torch, dtype)) for _ in range(3)]


def time_peer(name, bench, folder):
    """The whole work of a peer's process."""
    module, function, around, order = PEERS[name]
    peer, ours = partial(around, getattr(import_module(module), function)), scan_gates()

    def milliseconds(case):
        z, n, seed = scan_data(bench, *case)
        *inputs, theirs = (t.permute(order).contiguous().detach() for t in (z, n, seed))
        work = training(peer, inputs, theirs)
        if not agree((each.permute(order) for each in training(ours, [z, n], seed)()), work()):
            return DISAGREES
        return bench.race({name: work})[name]

    serve(folder, milliseconds)


def scans(bench):
    table = Table(
        "Scans",
        "minGRU's gates and recurrence, forward and backward, in ms. Each peer gets its own process"
        " and layout, with the gates in eager PyTorch. `whole` and `split` force a schedule;"
        " `stqla` is the one that it chooses. There is a speed-up only where every peer ran.",
    )
    module = scan_gates()

    def own_times(shape, dtype):
        *inputs, seed = scan_data(bench, shape, dtype)
        ours = training(module, inputs, seed)
        return bench.race(
            {"stqla": ours, "whole": forcing(False)(ours), "split": forcing(True)(ours)}
        )

    for shape, dtype in bench.each(table, SCANS):
        table.rows.append({"shape": shape, "dtype": dtype, **own_times(shape, dtype)})
    against_the_fastest(bench, table, PEERS, SCANS, SPEED_UP)
    return table


def layers(bench):
    table = Table(
        "Layers against cuDNN's LSTM",
        "320 units in float32; the figures are speed-ups. Both sides use TF32, except under"
        " `default`, where only cuDNN does.",
    )
    lstm = torch.nn.LSTM(320, 320, device=bench.device)
    ours = {name: stqla.compile(name, 320, 320, device=bench.device) for name in ("qrnn", "tlstm")}
    grid = [*product((8, 16, 32, 64, 128, 256), (512, 256, 128, 64, 32))]
    for batch, steps in bench.each(table, grid):
        x, seed = (bench.random((steps, batch, 320)) for _ in range(2))
        works = {}
        for name, module in {"lstm": lstm, **ours}.items():
            infer = torch.no_grad()(partial(module, x))
            train = training(output_of(module), [x], seed, list(module.parameters()))
            works |= {(name, "inference"): tf32()(infer), (name, "training"): tf32()(train)}
            works[name, "default"] = infer
        times = bench.race(works)
        row = {"batch": batch, "length": steps, "LSTM inference ms": times["lstm", "inference"]}
        for name, mode in product(ours, ("inference", "default", "training")):
            row[f"{name} {mode}"] = times["lstm", mode] / times[name, mode]
        table.rows.append(row)
    for name in ours:
        found = [row[f"{name} inference"] for row in table.rows]
        table.at_least(f"{name} inference, batch 8, length 512", 17, next(iter(found), None))
        worst(table, f"{name} inference", 2, found, len(grid))
    return table
