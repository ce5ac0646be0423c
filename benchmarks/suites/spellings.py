"""What the constructs of the language cost, against the same cells written out by hand."""

from pathlib import Path

import torch

import stqla
from stqla.measure import Shape, Trial, largest_error

from .alone import work_of
from .peers import TOLERANCE
from .settings import progress, timed
from .tables import Table

COST_TARGET = 1.05
STEP_SHAPE = Shape(1, 1, 64)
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
    file = Path(__file__).with_suffix(".cell")
    cells = stqla.load(file, name), stqla.load(file, f"{name}_by_hand")
    short, long = (Trial(cell, shape, **options) for cell in cells)
    given = [*cut(dict(short.rnn.l0.state_dict())), *short.inputs, *short.seeds]
    for copy, tensor in zip(
        [*long.rnn.parameters(), *long.inputs, *long.seeds], given, strict=True
    ):
        copy.copy_(tensor)
    return {"written": short, "by hand": long}


def difference(construct, **options):
    """The largest error between the spellings, in the output and in the first input's gradient."""
    results = (trial.train() for trial in trials_of(construct, CHECKED_SHAPE, **options).values())
    return largest_error(*([values[0], slopes[0]] for values, slopes in results))


def _after_forming(trials, work):
    """By hand, PyTorch forms the matrix for each call. Its backward pass is left out."""
    stored, formed = trials["written"].rnn.l0.state_dict(), trials["by hand"].rnn.l0.V.detach()
    return lambda: (torch.abs(stored["V"], out=formed).mul_(stored["mask"]), work())


def spellings(settings):
    method = "The time of a cell that uses a construct, over that of the same cell without it."
    table = Table("Spellings", method)
    [shape, *_] = settings.shapes_or([Shape(256, 16, 256)])
    for construct in settings.sample(list(PAIRS)):
        progress("spellings:", construct)
        if (error := difference(construct)) > TOLERANCE:
            raise ValueError(f"{construct}: the two spellings differ by {error:.0e}")
        row = {"Construct": construct}
        for mode, size in ("training", shape), ("inference", shape), ("step", STEP_SHAPE):
            trials = trials_of(construct, size)
            works = {label: work_of(trial, mode, {}) for label, trial in trials.items()}
            if PAIRS[construct][0] == "masked":
                works["by hand"] = _after_forming(trials, works["by hand"])
            written, by_hand = timed(works, 2 * settings.seconds).values()
            row[f"{mode.capitalize()} at {size}"] = written / by_hand
            table.at_most(f"{construct}, {mode}", COST_TARGET, written / by_hand)
        table.rows.append(row)
    return table
