"""What the module round the kernels costs: single steps, short calls, lengths and resets."""

from functools import partial

import torch

import stqla

from .alone import arguments_of
from .settings import SHAPES, timed, trial_of
from .tables import Table

SHORT_CALL_TARGET_MICROSECONDS = 40


def _race(table, label, ours, theirs, x, seconds):
    """Adds a row for two calls that are each given their state, and returns stqla's µs."""
    with torch.no_grad():
        result = theirs(x)
        state = result if isinstance(theirs, torch.nn.LSTMCell) else result[1]
        works = {"stqla": partial(ours, x, ours(x)[1]), "PyTorch": partial(theirs, x, state)}
        mine, peer = (1e6 * each for each in timed(works, seconds).values())
    row = {"Call": label, "stqla, µs": mine, "PyTorch, µs": peer}
    table.rows.append(row | {"Speed-up": f"{peer / mine:.2f}×"})
    return mine


def steps(settings):
    table = Table("Steps and short calls", "An LSTM at batch 1, with gradients off.")
    for width in settings.sample([64, 256]):
        ours, theirs = stqla.compile("lstm", width, width), torch.nn.LSTMCell(width, width)
        label = f"`step` against `nn.LSTMCell`, width {width}"
        _race(table, label, ours.step, theirs, torch.randn(1, width), settings.seconds)
    for length, width in settings.sample([(1, 64), (8, 32)]):
        lstm, x = torch.nn.LSTM(width, width), torch.randn(length, 1, width)
        label = f"`from_torch` against `nn.LSTM`, {tuple(x.shape)}"
        found = _race(table, label, stqla.from_torch(lstm), lstm, x, settings.seconds)
        table.at_most(f"{label}, µs", SHORT_CALL_TARGET_MICROSECONDS, found)
    return table


def masks(settings):
    table = Table("Lengths and resets", "What they add to a forward and backward pass.")
    for name in settings.among(["tlstm", "lstm"]):
        for shape in settings.shapes_or(SHAPES[:1]):
            train = trial_of(name, shape).train
            lengths, reset = arguments_of("lengths", shape), arguments_of("resets", shape)
            calls = {"plain": {}, "`lengths`": lengths, "`reset`": reset, "Both": lengths | reset}
            works = {label: partial(train, **call) for label, call in calls.items()}
            times = timed(works, 6 * settings.seconds)
            plain = times.pop("plain")
            added = {label: f"{each / plain - 1:+.0%}" for label, each in times.items()}
            row = {"Cell": f"`{name}`", "Shape": shape, "Plain, ms": 1000 * plain}
            table.rows.append(row | added)
    return table
