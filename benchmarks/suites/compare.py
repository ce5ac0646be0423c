"""Times this checkout against another, on a host whose speed may wander.

Each runs in a process of its own. They take turns, so that a busy moment on the host falls on both.
"""

from functools import cache, partial
from pathlib import Path
from statistics import median

import torch

from stqla.measure import race

from ..processes import CACHE, KEEP_MEMORY, Worker, use_checkout
from ..trials import arguments_of, trial_of, work_of

ALLOWED = 1.05
ROUNDS, MOST_ROUNDS = 5, 15  # A case that looks slower gets the most.
BURST_SECONDS = 0.03

_prepared = {}


def compare(run, **case):
    workers = _workers(run.against)
    for worker in workers:
        worker.call(partial(_prepare, **case))
    times = {worker: [] for worker in workers}
    for done in range(1, MOST_ROUNDS + 1):
        for worker in workers if done % 2 else reversed(workers):
            times[worker].append(worker.call(_burst))
        row = change(*times.values())
        if done >= ROUNDS and row["verdict"] == "ok":
            break
    return row


def change(old, new):
    """New time over old: of the best rounds, and the median over rounds taken side by side.

    Noise seldom raises both ratios, and a real loss does. So the smaller one counts.
    """
    best, typical = min(new) / min(old), median(b / a for a, b in zip(old, new, strict=True))
    verdict = ("ok", "unclear", "slower")[(best > ALLOWED) + (typical > ALLOWED)]
    row = {"old, ms": 1000 * min(old), "new, ms": 1000 * min(new), "best": best, "median": typical}
    return row | {"ratio": min(best, typical), "verdict": verdict}


@cache
def _workers(old):
    folders, environment = (old, Path(__file__).parents[2]), KEEP_MEMORY | {CACHE: "off"}
    return [Worker(environment, partial(use_checkout, each.resolve())) for each in folders]


def _prepare(cell, shape, mode, option=""):
    torch.manual_seed(0)
    _prepared["work"] = work_of(trial_of(cell, shape), mode, arguments_of(option, shape))
    _prepared["work"]()


def _burst():
    return race(_prepared, BURST_SECONDS)["work"]
