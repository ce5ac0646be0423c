"""The time of the work that no implementation can avoid."""

from collections import Counter
from functools import cache, partial

import torch

from stqla.measure import Shape, race

from .settings import SHAPES, progress, timed, trial_of
from .tables import Table

ROWS = 1024  # enough for full speed, and few enough that no time goes on faulting memory in
CELLS = "tlstm", "mingru", "sru", "lstm", "gru"
NARROWEST = Shape(512, 16, 128)
TARGET = 1.2  # times as long as the products alone


def floor(settings):
    method = "Forward + backward in float32, against PyTorch's time for the matrix products."
    table = Table("Layers against their products alone", method)
    for name in settings.among(CELLS):
        for shape in settings.shapes_or([NARROWEST, *SHAPES]):
            progress(f"{table.title}:", name, shape)
            trial = trial_of(name, shape)
            ours, least = timed({name: trial.train}, settings.seconds)[name], products_alone(trial)
            times = {"stqla, ms": 1000 * ours, "Products, ms": 1000 * least, "Ratio": ours / least}
            table.rows.append({"Cell": f"`{name}`", "Shape": shape} | times)
    table.at_most("ratio, at worst", TARGET, max((r["Ratio"] for r in table.rows), default=None))
    return table


def products_alone(trial):
    """Three products for each written matrix: its result, and the gradients of both operands.

    Matrices that read the same space are merged. A layer can beat this by doing fewer products.
    """
    heights = Counter()
    for param in trial.cell.params.values():
        if param.source:
            *blocks, height, width = param.shape(trial.sizes)
            heights[width] += height * (blocks[0] if blocks else 1)
    rows = trial.shape.time * trial.shape.batch
    block = min(rows, ROWS)
    seconds = sum(
        _product(*sizes)
        for width, height in heights.items()
        for sizes in [(block, width, height), (block, height, width), (height, block, width)]
    )
    return seconds * rows / block


@cache
def _product(rows, inner, columns):
    """By the faster of PyTorch's two libraries: MKL, behind `mm`, is slow on some processors."""
    a, b = torch.randn(rows, inner), torch.randn(columns, inner)
    works = {"mm": partial(torch.mm, a, b.T, out=torch.empty(rows, columns))}
    if torch.backends.mkldnn.is_available():
        works["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], "")
    for work in works.values():
        work()
    return min(race(works, 0.08, rivals=works).values())
