"""A backward sweep computes each elementary function once, though it also replays the states."""

import pytest
import torch

import stqla
from stqla import compiler
from stqla.codegen import taping
from stqla.targets.cpu import target
from tests.kernels.harness import Subject, compare

# The second state reads the first one's new value, and the third is a delay.
CHAINED = stqla.parse("""
cell Chained(x: H) -> y: H
  c = sigmoid(x) * c[t-1] + x
  d = tanh(c + 0.5 * d[t-1])
  y = d * c[t-2]
""")


def backward_divisions():
    """Each sigmoid and each tanh has one. The width fills whole vectors on any processor, so the
    sweep gets no second version with its rows across the lanes."""
    program = Subject(CHAINED, 64, 64).variant().program
    task = compiler.Task(False, *program.differentiable)
    return target.source({"backward": compiler.plan(program, target, task)}).count(" fdiv ")


def test_the_steps_read_the_functions_that_the_replay_computed(monkeypatch):
    assert backward_divisions() == 2
    monkeypatch.setattr(taping, "MOST_BYTES", 0)
    assert backward_divisions() == 4


@pytest.mark.parametrize("steps", [1, 16, 17, 35])
def test_gradients_around_the_ends_of_intervals(steps):
    compare(Subject(CHAINED, 21, 21, lengths=True, reset=True), steps, 3, torch.float64)
