"""Other implementations of a trial's cell, on the same weights and inputs.

A peer takes a `Trial` and returns a function from the output's gradient to a piece of work. The
work runs forward and backward, and returns the output, the inputs' gradients and the weights'.
Given None for that gradient, it only runs forward.

Each function here gives a cell's peers, by their labels. A thorough run has more of them.
"""

from functools import partial

from . import filters, language, libraries, runtimes, science
from .dense_layers import DENSE, LOOP_WEIGHTS
from .frameworks import compiled_scan, jax_hoisted, jax_scan, loop
from .matrix_layers import CHUNK_SIZES, CHUNKED, MATRIX
from .recurrences import RECURRENCES
from .strong_layers import GATED, POINTWISE

STRONG = GATED | POINTWISE
LAYERS = STRONG | DENSE | MATRIX
AUTHORS = language.PEERS | science.LIQUID | science.HYDROLOGY | filters.TRAINING
ALL_CHUNK_SIZES = (*CHUNK_SIZES, 256)


def everyone(cell, thorough=False):
    """The cell as written by hand for JAX and for PyTorch, and the packages that have it."""
    layer = LAYERS[cell]
    if cell in CHUNKED:
        return {"JAX, by steps": partial(jax_scan, layer)} | _in_chunks(layer, CHUNK_SIZES)
    peers = {"JAX scan": partial(jax_scan, layer), "PyTorch loop": partial(loop, layer)}
    if cell in GATED:
        peers["JAX scan, gates inside"] = partial(jax_scan, layer, inside=True)
    if cell in LOOP_WEIGHTS:
        peers["JAX scan, gradient hoisted"] = partial(jax_hoisted, layer, key=LOOP_WEIGHTS[cell])
    if thorough and cell in STRONG:  # It takes many seconds to build for each shape.
        peers["torch.compile of scan"] = partial(compiled_scan, layer)
    return peers | libraries.PEERS.get(cell, {})


def compiled(cell, thorough=False):
    """In a small cell, a loop in Python takes a hundred times as long as any other peer."""
    return {k: peer for k, peer in everyone(cell, thorough).items() if k != "PyTorch loop"}


def chunked(head, cell, thorough=False):
    """The best chunk is among two sizes, which grow with the head."""
    likely = (32, 64) if head <= 64 else (64, 128)
    return _in_chunks(RECURRENCES[cell], ALL_CHUNK_SIZES if thorough else likely)


def _in_chunks(layer, sizes):
    return {
        f"{library}, chunks of {chunk}": partial(peer, partial(layer, chunk=chunk))
        for chunk in sizes
        for library, peer in (("JAX", jax_scan), ("PyTorch", loop))
    }


def of_authors(cell, thorough=False):
    """Their forms that go step by step take many times as long as those that take chunks."""
    return {k: peer for k, peer in AUTHORS[cell].items() if thorough or "by steps" not in k}


def forward_filters(cell, thorough=False):
    return filters.FORWARD[cell]


def onnx_runtime(cell, thorough=False):
    return {"ONNX Runtime": runtimes.onnx_runtime}
