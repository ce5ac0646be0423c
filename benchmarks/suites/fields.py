"""The suites that time the cells of each field against their authors' packages."""

import torch

from stqla.measure import Shape

from . import filter_peers, language_peers, science_peers
from .rivals import METHOD, contest, in_full, mean_speed_up
from .settings import model_sizes, trial_of
from .tables import Table

EACH_TARGET, MEAN_TARGET = 2, 5
LANGUAGE_SHAPE = Shape(512, 1, 1024)
SHAPES = {
    "cfc": Shape(128, 64, 64),
    "ltc": Shape(64, 32, 32),
    "rsynaptic": Shape(100, 32, 256),
    "dale": Shape(200, 32, 128),
    "ealstm": Shape(270, 64, 256),
    "mclstm": Shape(365, 32, 64),
    "hbv": Shape(730, 100, 16),
    "allpole": Shape(48_000, 16, 1),
    "biquad": Shape(48_000, 16, 1),
    "kalman": Shape(500, 16, 8),
}


@torch.no_grad()
def make_realistic(name, trial):
    """Changes random data where a cell means nothing on it."""
    if name == "allpole":  # A filter is stable if its coefficients' sizes add up to less than 1.
        trial.inputs[1].copy_(0.9 * torch.nn.functional.normalize(trial.inputs[1], 1, -1))
    if name == "hbv":  # Millimetres of rain, degrees and millimetres of evaporation.
        rain, heat, demand = trial.inputs[0].unbind(-1)
        trial.inputs[0].copy_(torch.stack([20 * rain.relu(), 2 + 6 * heat, 2 * demand.abs()], -1))
    return trial


def _comparable_trial(name, shape):
    """Where a peer cannot give the same numbers, the cause is made tiny. The work remains."""
    trial = trial_of(name, shape, consts={"sigma": 1e-7} if name == "dale" else None)
    if name == "mclstm":  # The peer's gates read the stores divided by their sum over all rows.
        for key in "Wi", "Wo", "Wr":
            trial.rnn.l0.get_parameter(key).data[:, -trial.sizes["H"] :] = 0
    return make_realistic(name, trial)


def _contests(table, settings, peers, training=True):
    for name in settings.among(peers):
        shapes = settings.shapes_or([SHAPES.get(name, LANGUAGE_SHAPE)])
        for row in contest(table, settings, name, shapes, peers[name], _comparable_trial, training):
            sizes = model_sizes(name, row["shape"].width)
            cell = {"Cell": f"`{name}`", "Sizes": ", ".join(f"{a} = {n}" for a, n in sizes.items())}
            table.summary.append(cell | in_full(row) | {"Fastest peer": row.get("fastest peer")})
            yield row


def _field(title, settings, peers, mean_target=None):
    table = Table(title, METHOD)
    for row in _contests(table, settings, peers):
        table.at_least(f"{row['cell']} at {row['shape']}", EACH_TARGET, row.get("speed-up"))
    if mean_target:
        table.at_least("geometric mean", mean_target, mean_speed_up(table.rows))
    return table


def language(settings):
    return _field("Layers of language models", settings, language_peers.PEERS)


def liquid(settings):
    return _field("Liquid and spiking networks", settings, science_peers.LIQUID, MEAN_TARGET)


def hydrology(settings):
    return _field("Hydrology", settings, science_peers.HYDROLOGY, MEAN_TARGET)


def filters(settings):
    table = Table("Filters", "In float32, against peers that gave the same results.")
    passes = {"forward + backward": filter_peers.TRAINING, "forward": filter_peers.FORWARD}
    for label, peers in passes.items():
        for row in _contests(table, settings, peers, training=label != "forward"):
            row["pass"] = table.summary[-1]["Pass"] = label
            if "torchlpc" in peers[row["cell"]]:
                times = row.get("other peers, ms", {}) | {
                    row.get("fastest peer"): row.get("its ms")
                }
                found = times["torchlpc"] / row["stqla, ms"] if "torchlpc" in times else None
                table.at_least(f"{row['cell']}, {label}, against torchlpc", EACH_TARGET, found)
    return table
