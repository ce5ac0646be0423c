"""A pass that uses entries with gaps between them, such as one column of a matrix."""

import pytest
import torch

import stqla
from stqla import compiler
from stqla.targets.cpu import target
from tests.kernels.harness import Subject, compare

# The running sum takes H one coordinate at a time, so only rows of the batch can fill the lanes.
COLUMN = stqla.parse("""
cell Column(x: (H, K)) -> y: H
  size K = 2
  y = cumsum(at(x, K, 0), H)
""")


def lines_of_code(height, backward):
    program = Subject(COLUMN, 2 * height, height).variant().program
    task = compiler.Task(False, *program.differentiable) if backward else compiler.Task()
    return target.source({"run": compiler.plan(program, target, task)}).count("\n")


@pytest.mark.parametrize("backward", [False, True])
def test_the_code_does_not_grow_with_a_long_column(backward):
    assert lines_of_code(2048, backward) <= lines_of_code(16, backward)


@pytest.mark.slow
@pytest.mark.parametrize("height", [16, 2048])
def test_values_and_gradients(height):
    compare(Subject(COLUMN, 2 * height, height), 7, 19, torch.float32)
