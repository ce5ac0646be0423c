"""The cost of a step against the length of a delay."""

from functools import partial

import torch

import stqla
from stqla.measure import gradients

from .settings import progress, timed
from .tables import Table

DELAYS = (8, 128, 4096, 65_536, 1_048_576)
WIDTH = 8
PLACES = {"an input": "x", "a loop": "y"}
GROWTH_TARGET = 1.5  # No growth, with room for a delay line that no longer fits the caches.


def _call(rnn, steps, training):
    x, seed = torch.randn(steps, 1, WIDTH, requires_grad=training), torch.ones(steps, 1, WIDTH)
    with torch.no_grad():
        state = rnn.initial_state(1)
    if training:
        return lambda: gradients([rnn(x, state)[0]], [seed], [x])
    return torch.no_grad()(partial(rnn, x, state))


def _costs(name, delay, steps, seconds):
    """A step costs what a call of twice the length adds, so the copy of the state cancels."""
    cell = stqla.parse(f"cell Echo(x: H) -> y: H\n y = x + 0.5 * {name}[t-{delay}]")
    rnn, costs = stqla.compile(cell, WIDTH, WIDTH), {}
    if rnn.path == "reference":
        return {}
    for label, training in ("Inference", False), ("Training", True):
        calls = {length: _call(rnn, length, training) for length in (steps, 2 * steps)}
        short, long = timed(calls, seconds).values()
        costs[f"{label}, ns a step"] = 1e9 * (long - short) / steps
    [once] = timed({1: _call(rnn, 1, False)}, seconds / 10).values()
    return costs | {"A call of one step, µs": 1e6 * once}


def delays(settings):
    table = Table("Delays", f"`y = x + 0.5 * x[t-D]` or `y[t-D]`, at width {WIDTH} and batch 1.")
    lengths = (8, 2048) if settings.tiny else DELAYS
    for place, name in PLACES.items():
        rows = []
        for delay in lengths:
            progress("delays:", place, delay)
            try:
                costs = _costs(name, delay, max(lengths), settings.seconds)
            except stqla.CellError:
                costs = {}
            if not costs:
                table.note(f"A delay of {delay:,} on {place} does not run on the kernels.")
            rows.append({"Delay on": place, "Steps": f"{delay:,}"} | costs)
        for column in "Inference, ns a step", "Training, ns a step":
            found = [row.get(column) for row in rows]
            known = all(cost is not None and cost > 0 for cost in found)
            growth = max(found) / found[0] if known else None
            table.at_most(f"on {place}: {column}, growth with the delay", GROWTH_TARGET, growth)
        table.rows += rows
    return table
