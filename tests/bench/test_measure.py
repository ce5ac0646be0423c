import platform
import subprocess
import sys
from collections import Counter
from math import inf, nan

import pytest
import torch

import stqla
from stqla import measure
from stqla.measure import Shape, Trial, compare_with_float64, largest_error, race


@pytest.mark.parametrize(
    "found, exact, error",
    [
        ([[1, 4.5]], [[1, 4]], 1 / 8),
        ([[100], [2.5]], [[100], [2]], 1 / 4),  # each tensor has its own scale
        ([[100], [0.5]], [[100], [0]], 1 / 2),  # unless it cancels
        ([[nan, 1]], [[1, 1]], inf),
        ([[nan, 3]], [[nan, 2]], 1 / 2),
        ([[0]], [[0]], 0),
    ],
)
def test_largest_error(found, exact, error):
    found, exact = ([torch.tensor(row).double() for row in each] for each in (found, exact))
    assert largest_error(found, exact) == error


def test_a_chaotic_cell_is_not_blamed_on_its_kernels():
    cell = stqla.parse("cell Chaos(x: H) -> h: H\n h = sin(5 * h[t-1] + x)")
    values = compare_with_float64(Trial(cell, Shape(12, 2, 8)))["values"]
    assert values.error > 1e-4 and values.sensitive and values.good


def test_a_race_takes_medians_and_drops_only_slow_rivals(monkeypatch):
    costs, calls, now = {"ours": 8, "fast": 2, "slow": 16}, Counter(), [0]

    def work(name):
        calls[name] += 1
        now[0] += costs[name] + (50 if name == "ours" and calls[name] == 2 else 0)

    monkeypatch.setattr(measure, "clock", lambda: now[0])
    works = {name: lambda name=name: work(name) for name in costs}
    assert race(works, 36, rivals=["fast", "slow"]) == costs
    assert calls == {"ours": 3, "fast": 3, "slow": 1}


FAULTS = """
from resource import RUSAGE_SELF, getrusage
from stqla.measure import keep_freed_memory

def faults():
    for _ in range(3):
        before = getrusage(RUSAGE_SELF).ru_minflt
        b"1" * 2**26
    return getrusage(RUSAGE_SELF).ru_minflt - before

print(faults(), keep_freed_memory(), faults())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be told")
def test_kept_memory_is_not_faulted_in_again():
    before, kept, after = subprocess.check_output([sys.executable, "-c", FAULTS], text=True).split()
    assert kept == "True" and int(after) < 8 and int(before) >= 32  # even with pages of 2 MB


def test_a_trial_has_static_inputs_keeps_assumptions_and_repeats_noise():
    cell = stqla.parse("""
        cell C(x: H, g: H, s: H static) -> h: H
          assume g <= -1
          assume 2 <= s <= 3
          h = exp(g) * h[t-1] + normal(x, s)
    """)
    trial = Trial(cell, Shape(6, 2, 8))
    _, g, s = trial.inputs
    assert g.max() <= -1 and s.shape == (2, 8) and 2 <= s.min() < s.max() <= 3
    assert all(each.error < 1e-5 for each in compare_with_float64(trial).values())
