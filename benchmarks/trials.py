"""The cells that are measured, with their sizes and their data, and the calls that are timed."""

import re
from contextlib import contextmanager
from functools import cache, partial
from math import ceil
from pathlib import Path

import torch
from torch.nn import functional as F

from stqla import catalog
from stqla.measure import Trial

CELLS = Path(__file__).with_name("cells")


@cache
def _extras():
    """The file of each. None is parsed here, since a comparison may run an older parser."""
    header, files = re.compile(r"^cell (\w+)", re.MULTILINE), sorted(CELLS.glob("*.cell"))
    return {name: file for file in files for name in header.findall(file.read_text("utf-8"))}


@cache
def find_cell(name):
    """A catalog cell, or one of those that only the benchmarks need."""
    return catalog.load(_extras()[name], name) if name in _extras() else catalog.load(name)


def model_sizes(name, width, head=None):
    """The sizes that a published model of this width would give a cell's other spaces."""
    head = min(width, head or (64 if width <= 512 else 128))
    if name in ("gla", "mlstm", "deltanet"):
        return {"K": head}
    if name in ("gla_heads", "deltanet_heads") or name.endswith("_core"):
        return {"G": width // head, "K": head, "V": head}
    if name == "mamba2":
        return {"G": max(1, 2 * width // 64), "N": head}
    narrow, wide = min(width, 64), min(width, 128)
    others = {
        "mamba": {"N": 16, "R": ceil(width / 16)},
        "gated_deltanet": {"G": ceil(2 * width / wide), "K": wide},
        "kda": {"G": ceil(2 * width / wide), "K": wide},
        "deltaproduct": {"K": wide, "N": 2},
        "rwkv7": {"K": narrow, "R": narrow, "Q": wide},
        "ttt_linear": {"K": narrow},
        "mamba2_grouped": {"G": 2, "P": narrow, "N": wide},
        "ltc": {"X": narrow, "H": narrow},
        "ealstm": {"X": 5, "S": 27},
        "mclstm": {"X": 31, "H": narrow},
        "kalman": {"X": 4, "H": min(width, 16)},
    }
    return others.get(name, {})


def trial_of(name, shape, head=None, inputs=None, **options):
    """`head` is the size of its keys and values, and `inputs` the width of its input."""
    sizes = model_sizes(name, shape.width, head) | ({"X": inputs} if inputs else {})
    # Where a peer cannot give the same numbers, the cause is made tiny. The work remains.
    if name == "dale":
        options["consts"] = {"sigma": 1e-7}
    trial = Trial(find_cell(name), shape, sizes, **options)
    if name == "mclstm":  # The peer's gates read the stores divided by their sum over all rows.
        for key in "Wi", "Wo", "Wr":
            trial.rnn.l0.get_parameter(key).data[:, -trial.sizes["H"] :] = 0
    return make_realistic(name, trial)


@torch.no_grad()
def make_realistic(name, trial):
    """Changes random data where a cell means nothing on it."""
    if name == "allpole":  # A filter is stable if its coefficients' sizes add up to less than 1.
        trial.inputs[1].copy_(0.9 * F.normalize(trial.inputs[1], 1, -1))
    if name == "hbv":  # Millimetres of rain, degrees and millimetres of evaporation.
        rain, heat, demand = trial.inputs[0].unbind(-1)
        trial.inputs[0].copy_(torch.stack([20 * rain.relu(), 2 + 6 * heat, 2 * demand.abs()], -1))
    if name.endswith("_core"):  # Unit keys, rates below 1, and gates that forget in twenty steps.
        inputs = dict(zip(trial.cell.inputs, trial.inputs, strict=True))
        for key, x in inputs.items():
            if key[0] in "qk":
                x.copy_(F.normalize(x.unflatten(2, (-1, trial.sizes["K"])), dim=-1).flatten(2))
            elif key[0] in "gb":
                x.copy_(F.logsigmoid(x) / 16 if key == "g" else x.sigmoid())
        if "k3" in inputs:  # RWKV-7 erases a share of each channel of what it probes for.
            inputs["k3"].copy_(inputs["k2"] * torch.rand_like(inputs["k2"]))
    return trial


def arguments_of(option, shape):
    if option == "lengths":  # Nearly full rows, so that nothing is gained by skipping the padding.
        return {"lengths": shape.time - torch.arange(shape.batch) % 2}
    if option == "resets":
        return {"reset": torch.rand(shape.time, shape.batch) < 0.02}
    return {}


def work_of(trial, mode, arguments=None):
    """A call in one of the modes "training", "inference" and "step"."""
    arguments = arguments or {}
    if mode == "training":
        return partial(trial.train, **arguments)
    rnn, inputs = trial.rnn.eval(), tuple(x.detach() for x in trial.inputs)
    if mode == "inference":
        return torch.no_grad()(partial(rnn, inputs, **arguments))
    first = {key: flags[0] for key, flags in arguments.items()}
    step = partial(rnn.step, tuple(x[0] if x.ndim == 3 else x for x in inputs), **first)
    with torch.no_grad():
        state = rnn.initial_state(trial.shape.batch)
    return torch.no_grad()(partial(step, state))


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
