"""The suites for linear memories, which stqla runs in chunks."""

from dataclasses import replace
from functools import partial
from math import inf
from statistics import geometric_mean
from unittest.mock import patch

import torch
from torch.nn import functional as F

from stqla.measure import Shape, Trial, race
from stqla.runtime import routine
from stqla.targets.cpu import target

from .alone import scaling
from .memory import return_freed_memory, rise_in_megabytes
from .peers import Referee, jax_scan, loop
from .recurrences import RECURRENCES
from .rivals import METHOD
from .settings import find_cell, progress
from .tables import Table

# Each shape, and the size of its heads: K = V.
HEAD_SIZES = {Shape(8192, 1, 128): 64, Shape(1024, 2, 256): 128, Shape(512, 1, 1024): 256}
CHUNK_SIZES = {64: (32, 64), 128: (64, 128), 256: (64, 128)}  # the best lies among these
ALL_CHUNK_SIZES = (16, 32, 64, 128, 256)
RIVALS = ("steps", "peer")


@torch.no_grad()
def trial_of(name, shape, **options):
    """Keys are unit vectors, rates lie between 0 and 1, and a gate forgets in some twenty steps."""
    size = HEAD_SIZES.get(shape, min(shape.width, 64 if shape.width <= 512 else 128))
    sizes = {"G": shape.width // size, "K": size, "V": size}
    trial = Trial(find_cell(name), shape, sizes, **options)
    inputs = dict(zip(trial.cell.inputs, trial.inputs, strict=True))
    for key, x in inputs.items():
        if key[0] in "qk":
            x.copy_(F.normalize(x.unflatten(2, (-1, size)), dim=-1).flatten(2))
        elif key[0] in "gb":
            x.copy_(F.logsigmoid(x) / 16 if key == "g" else x.sigmoid())
    if "k3" in inputs:  # RWKV-7 erases a share of each channel of what it probes for.
        inputs["k3"].copy_(inputs["k2"] * torch.rand_like(inputs["k2"]))
    return trial


def stepwise(trial):
    """The same work, compiled as if no memory were large enough for chunks."""
    with patch.object(target, "FEWEST_KEYS", inf), patch.object(routine, "_routines", {}):
        twin = trial.reference(backend="auto")
        twin.train()
    return twin.train


def peers_of(name, chunk_sizes):
    return {
        f"{library}, chunks of {chunk}": partial(run, partial(RECURRENCES[name], chunk=chunk))
        for library, run in (("JAX", jax_scan), ("PyTorch", loop))
        for chunk in chunk_sizes
    }


def chunks(settings):
    table = Table("Recurrences in chunks", METHOD)
    for name in settings.among(RECURRENCES):
        for shape in settings.shapes_or(list(HEAD_SIZES)):
            progress("chunks:", name, shape)
            table.rows.append(row := _measured(table, settings, name, shape))
            ratios = {f"Against {rival}": row.get(f"against {rival}") for rival in RIVALS}
            case = {"Model": f"`{row['cell']}`", "Shape": shape, "K = V": row["K"]}
            shown = {key: ratio and f"{ratio:.2f}×" for key, ratio in ratios.items()}
            table.summary.append(case | {"stqla, ms": row["stqla, ms"]} | shown)
    for rival, mean, each in ("steps", 2, 1), ("peer", 4, 3):
        ratios = [row.get(f"against {rival}") for row in table.rows]
        known = bool(ratios) and None not in ratios
        table.at_least(f"against {rival}, mean", mean, geometric_mean(ratios) if known else None)
        table.at_least(f"against {rival}, at worst", each, min(ratios) if known else None)
    return table


def _measured(table, settings, name, shape):
    trial = trial_of(name, shape)
    size, referee, rivals = trial.sizes["K"], Referee(trial), {}
    sizes = ALL_CHUNK_SIZES if settings.thorough else CHUNK_SIZES.get(size, (16,))
    for label, peer in peers_of(name, sizes).items():
        if isinstance(work := referee.admit(peer), str):
            table.note(f"{label} was not timed for {name} at {shape}: {work}")
        else:
            rivals[label] = work
    own = {"chunks": trial.train, "steps": stepwise(trial)}
    times = race(own | rivals, settings.seconds, rivals=rivals)
    ours, steps = times.pop("chunks"), times.pop("steps")
    row = {"cell": name.removesuffix("_core"), "shape": shape, "K": size, "stqla, ms": 1000 * ours}
    row |= {"by steps, ms": 1000 * steps, "against steps": steps / ours}
    if best := min(times, key=times.get, default=None):
        row |= {"fastest peer": best, "its ms": 1000 * times[best]}
        row["against peer"] = times[best] / ours
    return row


def peak_megabytes(name, shape):
    return_freed_memory()
    trial = trial_of(name, shape)
    trial_of(name, shape._replace(time=4)).train()
    return rise_in_megabytes(trial.train)


def matrix_scaling(settings):
    shapes = tuple(settings.shapes_or([Shape(512, 2, 256)]))
    chosen = replace(settings, cells=tuple(settings.among(RECURRENCES)), shapes=shapes)
    table = scaling(chosen, trial_of, peak_megabytes)
    return replace(table, title="Linear memories, at ten times the length or the batch")
