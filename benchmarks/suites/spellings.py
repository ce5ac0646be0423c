"""What the constructs of the language cost, against the same cells written out by hand."""

from functools import cache

import torch

from stqla.measure import Shape, largest_error

from ..contest import TOLERANCE, timed
from ..trials import trial_of, work_of

CHECKED_SHAPE = Shape(8, 2, 16)


def _gates(w):
    recurrent, direct = w["W"].chunk(2, 1)
    return [*recurrent.chunk(4), *direct.chunk(4), *w["b"].chunk(4)]


# Each construct's cell, and how its weights are cut into those of the cell written by hand.
PAIRS = {
    "Joins and splits, in an LSTM": ("packed", _gates),
    "`window`": ("windowed", lambda w: w["w"].unbind(1)),
    "`def`": ("defined", dict.values),
    "Instances": ("instances", dict.values),
    "`iterate`": ("iterated", dict.values),
    "A matrix expression": ("masked", lambda w: [w["W"], w["V"].abs() * w["mask"]]),
    "Complex numbers": ("rotating", lambda w: [*w["a"].unbind(1), *w["c"].unbind(1)]),
    "A static input": ("fixed", dict.values),
}


@torch.no_grad()
def trials_of(construct, shape, **options):
    """The trials of both spellings, with the same weights and data."""
    name, cut = PAIRS[construct]
    short, long = (trial_of(cell, shape, **options) for cell in (name, f"{name}_by_hand"))
    given = [*cut(dict(short.rnn.l0.state_dict())), *short.inputs, *short.seeds]
    copies = [*long.rnn.parameters(), *long.inputs, *long.seeds]
    for copy, tensor in zip(copies, given, strict=True):
        copy.copy_(tensor)
    return {"written": short, "by hand": long}


@cache
def difference(construct, **options):
    """The largest error between the spellings, in the output and in the first input's gradient."""
    results = (trial.train() for trial in trials_of(construct, CHECKED_SHAPE, **options).values())
    return largest_error(*([values[0], slopes[0]] for values, slopes in results))


def _after_forming(trials, work):
    """By hand, PyTorch forms the matrix for each call. Its backward pass is left out."""
    stored, formed = trials["written"].rnn.l0.state_dict(), trials["by hand"].rnn.l0.V.detach()
    return lambda: (torch.abs(stored["V"], out=formed).mul_(stored["mask"]), work())


def spellings(run, construct, mode, shape):
    if (error := difference(construct)) > TOLERANCE:
        raise ValueError(f"the two spellings differ by {error:.0e}")
    trials = trials_of(construct, shape)
    works = {label: work_of(trial, mode) for label, trial in trials.items()}
    if PAIRS[construct][0] == "masked":
        works["by hand"] = _after_forming(trials, works["by hand"])
    written, by_hand = timed(works, 2 * run.seconds).values()
    return {"ms": 1000 * written, "ratio": written / by_hand}
