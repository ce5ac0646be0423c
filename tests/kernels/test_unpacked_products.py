"""Products that read their matrices in place: those of a few rows, and those with few results."""

import pytest
import torch

import stqla
from tests.kernels.harness import Subject, compare

BOTH_WAYS = stqla.parse("""
cell BothWays(x: X) -> h: H
  param W: X -> H
  param U: H -> X
  h = W @ x + U.T @ tanh(x)
""")


@pytest.mark.parametrize("sizes", [(147, 3), (1001, 403)])
def test_products_either_way_round(sizes, three_threads):
    subject = Subject(BOTH_WAYS, *sizes)
    for shape in (1, 1), (1, 3), (2, 1), (2, 2), (7, 43):
        compare(subject, *shape, torch.float32)
