"""Frozen streams against ONNX Runtime and OpenVINO, on one thread at batch 1."""

from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import stqla

from . import runtimes
from .settings import progress, timed
from .tables import Table

KINDS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
PEERS = {"ONNX Runtime": runtimes.onnx_runtime, "OpenVINO": runtimes.openvino}
WIDTHS, WIDE_WIDTHS = (16, 32, 64, 128, 256), (256, 512, 1024)
BLOCKS, WIDE_BLOCKS = (1, 16, 64, 512), (1, 16, 64)
SHORT_CALLS = 100  # that are timed together, since reading the clock takes as long as one
ERROR_STEPS = 256


def streams(settings):
    table = Table("Streams", "The time of a call from NumPy. The width is also the input's.")
    fitting = []
    for name, layer, x in _cases(settings, WIDTHS, BLOCKS):
        stream = stqla.freeze(stqla.from_torch(layer))
        times = _race({"stqla": partial(stream, x)} | _peers(layer, x), layer, x, settings)
        table.rows.append(_row(name, x, times.pop("stqla"), times))
        if sum(weight.nbytes for weight in layer.parameters()) < _l2_bytes():
            fitting.append(table.rows[-1]["Speed-up"])
    ratios = [row["Speed-up"] for row in table.rows]
    table.at_least("geometric mean", 3, geometric_mean(ratios) if ratios else None)
    table.at_least("worst whose weights fit in the L2 cache", 2, min(fitting, default=None))
    table.at_most("overhead of a call, µs", 3, _overhead(settings))
    return table


def wide_streams(settings):
    table = Table(
        "Wide streams",
        "float32 and bfloat16 meet the peers in float32, and int8 meets ONNX Runtime's dynamic "
        "int8. Errors are root mean squares against float32. ONNX Runtime's is the smaller of "
        "those with and without `reduce_range`.",
    )
    for name, layer, x in _cases(settings, WIDE_WIDTHS, WIDE_BLOCKS):
        # ONNX Runtime has no quantised GRU.
        formats = ["float32", "bfloat16", "int8"] if name == "lstm" else ["float32"]
        module = stqla.from_torch(layer)
        frozen = {format: stqla.freeze(module, weights=format) for format in formats}
        works = {format: partial(stream, x) for format, stream in frozen.items()}
        works |= _peers(layer, x)
        if "int8" in frozen:
            works["ONNX Runtime, int8"] = runtimes.onnx_runtime(layer, x, bits=8)
        times = _race(works, layer, x, settings)
        for format in formats:
            rivals = ["ONNX Runtime, int8"] if format == "int8" else PEERS
            row = _row(name, x, times[format], {rival: times[rival] for rival in rivals})
            table.rows.append({"Weights": format} | row)
        if "int8" in frozen:
            table.rows[-1] |= _errors(frozen["int8"], layer, len(x))

    def ratios(format):
        return [row["Speed-up"] for row in table.rows if row["Weights"] == format]

    errors = [row["Error"] / row["Peer's error"] for row in table.rows if "Error" in row]
    table.at_least("worst in float32", 1, min(ratios("float32"), default=None))
    table.at_least(
        "geometric mean in int8", 1.3, geometric_mean(ratios("int8")) if errors else None
    )
    table.at_least("worst in int8", 1.3, min(ratios("int8"), default=None))
    table.at_most("int8's error over the peer's, at worst", 1, max(errors, default=None))
    return table


def _cases(settings, widths, blocks):
    sizes = [(shape.time, shape.width) for shape in settings.shapes_or([])]
    for name in settings.among(KINDS):
        for steps, width in sizes or [(steps, width) for width in widths for steps in blocks]:
            progress(name, width, steps)
            layer = KINDS[name](width, width).requires_grad_(False)
            yield name, layer, torch.randn(steps, 1, width).numpy()


def _peers(layer, x):
    return {name: peer(layer, x) for name, peer in PEERS.items()}


def _race(works, layer, x, settings):
    """The µs of a call to each, once its first call has given the layer's output."""
    exact = layer(torch.from_numpy(x))[0].numpy()
    for name, work in works.items():
        tolerance = 0.5 if "int8" in name else 0.02 if name == "bfloat16" else 1e-4
        np.testing.assert_allclose(work().reshape(exact.shape), exact, atol=tolerance, err_msg=name)
    calls = SHORT_CALLS if x.size * layer.hidden_size < 1 << 16 else 1
    times = timed(
        {name: partial(_repeat, work, calls) for name, work in works.items()}, settings.seconds
    )
    return {name: 1e6 * time / calls for name, time in times.items()}


def _repeat(work, calls):
    for _ in range(calls):
        work()


def _row(name, x, ours, theirs):
    best = min(theirs, key=theirs.get)
    row = {"Cell": name, "Width": x.shape[-1], "Steps": len(x), "stqla, µs": ours}
    return row | {"Fastest peer": best, "Peer, µs": theirs[best], "Speed-up": theirs[best] / ours}


def _errors(stream, layer, steps):
    """Over one long input that is cut into blocks, since the peer scales a block at a time."""
    x = torch.randn(ERROR_STEPS // steps or 1, steps, 1, layer.input_size).numpy()
    exact, block = layer(torch.from_numpy(x).flatten(0, 1))[0].numpy(), x[0].copy()

    def error(run):
        outputs = []
        for each in x:
            block[...] = each
            outputs.append(run().copy())
        return float(np.sqrt(np.mean((np.reshape(outputs, exact.shape) - exact) ** 2)))

    stream.reset()
    theirs = min(error(runtimes.onnx_runtime(layer, block, bits)) for bits in (8, 7))
    return {"Error": error(partial(stream, block)), "Peer's error": theirs}


def _overhead(settings):
    """The whole time of a step that does next to nothing."""
    stream = stqla.freeze(stqla.compile(stqla.parse("cell C(x: H) -> y: H\n y = y[t-1] + x"), 1))
    work = partial(_repeat, partial(stream, np.zeros((1, 1, 1), np.float32)), SHORT_CALLS)
    return 1e6 * timed({"": work}, settings.seconds)[""] / SHORT_CALLS


def _l2_bytes():
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
    return int(size.strip().removesuffix("K")) * 1024
