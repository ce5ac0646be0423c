"""Sweeps that transpose a matrix which is too large for the nearest cache."""

import stqla
from tests.kernels.harness import Subject, compare


def test_a_large_symmetric_matrix():
    compare(Subject(stqla.load("symrnn"), 3, 67), 3, 2)
