"""Checks that each peer computes the same cell as stqla, and times all of them in turns."""

import warnings
from itertools import islice
from statistics import median_low

import numpy as np
import torch

from stqla.measure import gradients, largest_error, race

from .trials import trial_of, work_of

CHECKED_STEPS = 160  # past the end of the longest chunk
TOLERANCE = 1e-3
UNITS = {"s": 1, "ms": 1e3, "µs": 1e6}
HOPELESS = 2  # A peer that takes this many times as long as the fastest skips the later shapes.
# Except these, which do best where matrices are wide, or which a target names.
ALWAYS_TIMED = {"JAX scan", "PyTorch loop", "nn.LSTM", "nn.GRU", "torchlpc"}

_hopeless = {}  # the labels of such peers, for each case less its shape


def contest(peers_of, run, cell, shape, mode="training", also=None, **sizes):
    """The row of a cell against the fastest of `peers_of(cell, run.thorough)`.

    `also` makes further works from the trial, which take the same turns and are no rivals.
    """
    trial = trial_of(cell, shape, **sizes)
    skipped = _hopeless.setdefault(repr((peers_of, cell, mode, sizes)), set())
    peers = {k: peer for k, peer in peers_of(cell, run.thorough).items() if k not in skipped}
    rivals = Referee(trial, mode == "training").admit_all(run, peers)
    row = versus(run, work_of(trial, mode), rivals, also=also(trial) if also else {})
    if not run.thorough:
        slow = {k for k, ms in row.get("others, ms", {}).items() if ms > HOPELESS * row["peer, ms"]}
        skipped |= slow - ALWAYS_TIMED
    return row


def versus(run, ours, rivals, also=(), unit="ms", calls=1, longer=1):
    """A row with our time, the fastest rival's and the speed-up. Each work has run once before.

    A work makes `calls` calls. `longer` multiplies the time that is spent on the row.
    """
    seconds = race({"stqla": ours, **dict(also), **rivals}, longer * run.seconds, rivals)
    times = {label: UNITS[unit] * each / calls for label, each in seconds.items()}
    row = {f"stqla, {unit}": times["stqla"]}
    row |= {f"against {label}": times[label] / times["stqla"] for label in also}
    if rivals:
        best, *others = sorted(rivals, key=times.get)
        row |= {"peer": best, f"peer, {unit}": times[best]}
        row["speed-up"] = times[best] / times["stqla"]
        if others:
            row[f"others, {unit}"] = {label: times[label] for label in others}
    return row


def warm(ours, rivals):
    """The same works after a first call, which compiles them. It is for those with no referee."""
    for work in ours, *rivals.values():
        work()
    return ours, rivals


def timed(works, seconds):
    """The median seconds of each work, after a first call that compiles it."""
    for work in works.values():
        work()
    return race(works, seconds)


class Referee:
    """Admits a peer only if its output and its inputs' gradients are those of stqla.

    It looks at the first steps of the very problem that is timed: over thousands of steps, a
    chaotic cell would part from itself. Half of the rows must agree, since at a kink or a spike one
    rounding error can change the rest of a row.
    """

    def __init__(self, trial, training=True):
        self.trial, self.seed, self.probe, found = trial, None, None, []
        with torch.set_grad_enabled(training):
            y = trial.rnn(tuple(trial.inputs))[0]
        y = y[0] if isinstance(y, tuple) else y
        if training:
            self.seed, self.probe = trial.seeds[0], trial.seeds[0].clone()
            self.probe[CHECKED_STEPS:] = 0
            found = gradients([y], [self.probe], [*trial.inputs, *trial.rnn.parameters()])
        self.expected = [_first_steps(each) for each in (y, *found[: len(trial.inputs)])]

    def admit(self, peer, tolerance=TOLERANCE):
        """The peer's work, which has run once, or else the reason why it is not timed."""
        try:
            with warnings.catch_warnings(action="ignore"):
                seeded = peer(self.trial)
                found = islice(seeded(self.probe)(), len(self.expected))
                results = [_first_steps(as_tensor(each)) for each in found]
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed"
        except Exception as error:  # One broken peer must not cost the whole run.
            return f"failed with {error!r:.100}"
        pairs = list(zip(results, self.expected, strict=True))
        error = median_low(
            max(largest_error([found[:, row]], [wanted[:, row]]) for found, wanted in pairs)
            for row in range(self.trial.shape.batch)
        )
        return seeded(self.seed) if error <= tolerance else f"differs by {error:.0e}"

    def admit_all(self, run, peers, tolerance=TOLERANCE):
        """The work of each peer that is admitted. The run's notes name the others."""
        works = {}
        for label, peer in peers.items():
            if isinstance(work := self.admit(peer, tolerance), str):
                run.note(f"{label} was not timed: {work}")
            else:
                works[label] = work
        return works


def _first_steps(tensor):
    """What belongs to a static input counts as a single step."""
    return (tensor[:CHECKED_STEPS] if tensor.ndim == 3 else tensor[None]).detach()


def as_tensor(array):
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array))
