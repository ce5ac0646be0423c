"""The time of the work that no implementation can avoid."""

from collections import Counter
from functools import cache, partial

import torch

from stqla.measure import race

ROWS = 1024  # enough for full speed, and few enough that no time goes on faulting memory in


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
