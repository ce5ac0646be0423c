"""Whole sequences: against peers with more to them than a contest, and against lower bounds."""

from collections import Counter
from functools import partial
from math import inf
from unittest.mock import patch

import torch

from stqla.measure import lstm_pass
from stqla.runtime import routine
from stqla.targets.cpu import target
from stqla.targets.cpu.processor import host

from .. import peers
from ..contest import contest, timed, versus, warm
from ..trials import one_thread, trial_of

ROWS = 1024  # of a product: enough for full speed, and too few to spend time on page faults


def small_inference(run, cell, inputs, shape):
    with one_thread():
        given = None if inputs == "the width" else inputs
        return contest(peers.onnx_runtime, run, cell, shape, "inference", inputs=given)


def against_lstm(run, cell, shape):
    return versus(run, *warm(trial_of(cell, shape).train, {"nn.LSTM": lstm_pass(shape)}), longer=2)


def autocast(run, cell, shape):
    trial, half = trial_of(cell, shape), torch.autocast("cpu", torch.bfloat16)
    trial.seeds = [seed.bfloat16() for seed in trial.seeds]
    rivals = {"float32": lstm_pass(shape)}
    # Without the processor's help, PyTorch takes minutes in bfloat16, or refuses.
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        rivals["autocast"] = half(lstm_pass(shape))
        rivals["bfloat16"] = lstm_pass(shape, dtype=torch.bfloat16)
    products = "bfloat16" if host().multiplies_bf16 else "float32"
    return {"products": products} | versus(run, *warm(half(trial.train), rivals), longer=2)


def chunks(run, cell, shape, head):
    return contest(partial(peers.chunked, head), run, cell, shape, also=_stepwise, head=head)


def _stepwise(trial):
    """The same work, compiled as if no memory were large enough for chunks."""
    with patch.object(target, "FEWEST_KEYS", inf), patch.object(routine, "_routines", {}):
        twin = trial.reference(backend="auto")
        twin.train()
    return {"steps": twin.train}


def filters(run, cell, mode, shape):
    peers_of = peers.of_authors if mode == "training" else peers.forward_filters
    row = contest(peers_of, run, cell, shape, mode)
    times = row.get("others, ms", {}) | {row.get("peer"): row.get("peer, ms")}
    if "torchlpc" in times:
        row["against torchlpc"] = times["torchlpc"] / row["stqla, ms"]
    return row


def floor(run, cell, shape):
    """The layer and its products take turns. Each product counts by its faster library."""
    trial, rows = trial_of(cell, shape), shape.time * shape.batch
    block = min(rows, ROWS)
    counts = Counter(_product_sizes(trial, block))
    forms = {sizes: _product_forms(*sizes) for sizes in counts}
    works = {label: work for each in forms.values() for label, work in each.items()}
    seconds = timed({cell: trial.train, **works}, 2 * run.seconds)
    least = sum(n * min(map(seconds.get, forms[sizes])) for sizes, n in counts.items())
    ours, least = seconds[cell], least * rows / block
    return {"stqla, ms": 1000 * ours, "products, ms": 1000 * least, "ratio": ours / least}


def _product_sizes(trial, rows):
    """Three products for each written matrix: its result, and the gradients of both operands.

    Matrices that read the same space are merged. A layer can beat this by doing fewer products.
    """
    heights = Counter()
    for param in trial.cell.params.values():
        if param.source:
            *blocks, height, width = param.shape(trial.sizes)
            heights[width] += height * (blocks[0] if blocks else 1)
    for width, height in heights.items():
        yield from [(rows, width, height), (rows, height, width), (height, rows, width)]


def _product_forms(rows, inner, columns):
    """In both of PyTorch's libraries: MKL, behind `mm`, is slow on some processors."""
    a, b = torch.randn(rows, inner), torch.randn(columns, inner)
    works = {"mm": partial(torch.mm, a, b.T, out=torch.empty(rows, columns))}
    if torch.backends.mkldnn.is_available():
        works["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], "")
    return {f"{library} {rows} {inner} {columns}": work for library, work in works.items()}
