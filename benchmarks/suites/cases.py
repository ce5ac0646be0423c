"""The calls that `compare.py` times, in a process that has imported one version of stqla."""

import torch

import stqla
from stqla import catalog
from stqla.measure import Shape, race

from .alone import SAMPLE, arguments_of, work_of
from .settings import trial_of

BURST_SECONDS = 0.03
USUAL = Shape(128, 8, 256)
LONG, WIDE, NARROW = Shape(2048, 2, 64), Shape(32, 16, 1024), Shape(256, 64, 64)

_prepared = {}


def cases(cells):
    """For each label: a cell, a shape, a mode and an option."""
    found = [(name, USUAL, "training", "") for name in (*catalog.names(), "gla_heads")]
    for name in SAMPLE:
        found += [(name, shape, "training", "") for shape in (LONG, WIDE, NARROW)]
        found += [(name, shape, "inference", "") for shape in (USUAL, LONG)]
        found += [(name, Shape(1, 1, 64), "step", ""), (name, Shape(8, 1, 64), "inference", "")]
    for name in SAMPLE[:2]:
        found += [(name, USUAL, "training", option) for option in ("lengths", "resets")]
    chosen = [case for case in found if case[0] in cells or not cells]
    # The shape goes back as a plain tuple, since the process that asks must not import stqla.
    return {" ".join(map(str, c)).strip(): (c[0], tuple(c[1]), *c[2:]) for c in chosen}


def location():
    return stqla.__file__


def prepare(name, shape, mode, option):
    torch.manual_seed(0)
    shape = Shape(*shape)
    _prepared["work"] = work_of(trial_of(name, shape), mode, arguments_of(option, shape))
    _prepared["work"]()


def burst():
    """The median seconds of a few calls to what was last prepared."""
    return race(_prepared, BURST_SECONDS)["work"]
