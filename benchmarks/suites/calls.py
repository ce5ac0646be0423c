"""What a call costs: single steps, options, delays, and the reference back end."""

from contextlib import nullcontext
from functools import partial

import torch

import stqla
from stqla.measure import gradients

from ..contest import timed, versus, warm
from ..trials import arguments_of, one_thread, trial_of, work_of

DELAYS, DELAY_WIDTH = (8, 128, 4096, 65_536, 1_048_576), 8


@torch.no_grad()
def steps(run, call, shape):
    """Both sides are given their state."""
    width, x = shape.width, torch.randn(shape)
    if call == "step":
        ours, theirs = stqla.compile("lstm", width, width).step, torch.nn.LSTMCell(width, width)
        x, state = x[0], theirs(x[0])
    else:
        theirs = torch.nn.LSTM(width, width)
        ours, state = stqla.from_torch(theirs), theirs(x)[1]
    rivals = {f"nn.{type(theirs).__name__}": partial(theirs, x, state)}
    return versus(run, *warm(partial(ours, x, ours(x)[1]), rivals), unit="µs")


def masks(run, cell, shape):
    lengths, reset = arguments_of("lengths", shape), arguments_of("resets", shape)
    calls = {"plain": {}, "lengths": lengths, "reset": reset, "both": lengths | reset}
    train = trial_of(cell, shape).train
    times = timed({label: partial(train, **call) for label, call in calls.items()}, 6 * run.seconds)
    plain = times.pop("plain")
    return {"plain, ms": 1000 * plain} | {label: each / plain - 1 for label, each in times.items()}


def reference(run, cell, mode, option, shape):
    dtype = torch.bfloat16 if option == "bfloat16" else torch.float32
    try:
        trial = trial_of(cell, shape, dtype=dtype, bidirectional=option == "two directions")
    except stqla.CellError as error:
        run.note(f"the cell does not take this shape: {error.message}")
        return []
    arguments = arguments_of(option, shape)
    rivals = {"reference": work_of(trial.reference(), mode, arguments)}
    if option == "torch.compile":
        torch.compiler.reset()  # Or it would stop compiling after eight modules.
        trial.rnn.compile(fullgraph=True)
    with one_thread() if option == "one thread" else nullcontext():
        return versus(run, *warm(work_of(trial, mode, arguments), rivals), longer=1 / 8)


def delays(run, delayed):
    """A row for each delay. Growth is that of the cost of a step, from the shortest delay."""
    lengths = (8, 2048) if run.tiny else DELAYS
    rows = _delay_costs(run, delayed, lengths, max(lengths))
    for row in rows:
        costs = [
            (row.get(key, 0), rows[0].get(key, 0)) for key in ("inference, ns", "training, ns")
        ]
        if all(min(pair) > 0 for pair in costs):
            row["growth"] = max(now / first for now, first in costs)
    return rows


def _delay_costs(run, delayed, delays, steps):
    """A step costs what a call of twice the length adds, so the copy of the state cancels. All
    the delays take turns, on the same input."""
    rows, rnns = {delay: {"delay": delay} for delay in delays}, {}
    for delay in delays:
        cell = stqla.parse(f"cell Echo(x: H) -> y: H\n y = x + 0.5 * {delayed}[t-{delay}]")
        rnn = stqla.compile(cell, DELAY_WIDTH, DELAY_WIDTH)
        if rnn.path == "reference":
            run.note(f"a delay of {delay:,} does not run on the kernels")
        else:
            rnns[delay] = rnn
    x, seed = torch.randn(2, 2 * steps, 1, DELAY_WIDTH)
    for mode in "inference", "training":
        calls = {
            (delay, n): _echo(rnn, x[:n], seed[:n] if mode == "training" else None)
            for delay, rnn in rnns.items()
            for n in (steps, 2 * steps)
        }
        seconds = timed(calls, len(rnns) * run.seconds)
        for delay in rnns:
            added = seconds[delay, 2 * steps] - seconds[delay, steps]
            rows[delay][f"{mode}, ns"] = 1e9 * added / steps
    calls = {delay: _echo(rnn, x[:1]) for delay, rnn in rnns.items()}
    for delay, once in timed(calls, run.seconds / 2).items():
        rows[delay]["a call of one step, µs"] = 1e6 * once
    return [*rows.values()]


def _echo(rnn, x, seed=None):
    """With a seed, it trains."""
    with torch.no_grad():
        state = rnn.initial_state(1)
    if seed is None:
        return torch.no_grad()(partial(rnn, x, state))
    x = x.detach().requires_grad_()
    return lambda: gradients([rnn(x, state)[0]], [seed], [x])
