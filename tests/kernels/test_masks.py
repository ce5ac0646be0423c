"""Widths that do not fill their last vector, and that are long enough to be cut into tasks."""

import pytest
import torch

import stqla
from tests.kernels.harness import Subject, compare

GATED = stqla.parse("""
cell Gated(x: H) -> y: H, total
  param b: H
  c = sigmoid(x + b) * c[t-1] + x
  y = tanh(c)
  total = sum(c * x, H)
""")


@pytest.mark.parametrize("width", [203, 1001, 1024])
def test_whole_vectors_and_masked_ones_together_cover_the_width(width):
    compare(Subject(GATED, width, width), 19, 2, torch.float32)
