"""The suites that measure stqla against other implementations."""

from functools import partial
from statistics import geometric_mean

import torch

from stqla.measure import lstm_pass, race
from stqla.targets.cpu.processor import host

from . import libraries
from .alone import work_of
from .dense_layers import DENSE, LOOP_WEIGHTS
from .matrix_layers import CHUNK_SIZES, CHUNKED, MATRIX
from .peers import Referee, compiled_scan, jax_hoisted, jax_scan, loop
from .settings import MATRIX_SHAPES, SHAPES, model_sizes, progress, trial_of
from .strong_layers import GATED, POINTWISE
from .tables import Table

LAYERS = GATED | POINTWISE | DENSE | MATRIX
# These do best where matrices are wide, so a poor start says nothing about them.
ALWAYS_TIMED = {"JAX scan", "PyTorch loop", "nn.LSTM", "nn.GRU"}
HOPELESS = 2  # Any other peer that takes this many times as long as the fastest is timed no more.
METHOD = "Forward + backward in float32, against peers that gave the same results."
# Speed-ups: the geometric mean, and the least at any shape.
LSTM_TARGETS, TLSTM_TARGETS = (1.6, 1.05), (2.2, 1.35)
STRONG_TARGETS, GATES_TARGETS = (2.5, 1.1), (5, 1.1)
AUTOCAST_TARGETS = {"lstm": (1.7, 1.4), "tlstm": (2.4, 2)}


def peers_of(name, thorough=False):
    layer = LAYERS[name]
    if name in CHUNKED:
        peers = {"JAX, by steps": partial(jax_scan, layer)}
        for chunk in CHUNK_SIZES:
            peers[f"JAX, chunks of {chunk}"] = partial(jax_scan, partial(layer, chunk=chunk))
            peers[f"PyTorch, chunks of {chunk}"] = partial(loop, partial(layer, chunk=chunk))
        return peers
    peers = {"JAX scan": partial(jax_scan, layer), "PyTorch loop": partial(loop, layer)}
    if name in GATED:
        peers["JAX scan, gates inside"] = partial(jax_scan, layer, inside=True)
    if name in LOOP_WEIGHTS:
        peers["JAX scan, gradient hoisted"] = partial(jax_hoisted, layer, key=LOOP_WEIGHTS[name])
    if thorough and name in GATED | POINTWISE:  # It takes many seconds to build for each shape.
        peers["torch.compile of scan"] = partial(compiled_scan, layer)
    return peers | libraries.PEERS.get(name, {})


def contest(table, settings, name, shapes, peers, make_trial=trial_of, training=True):
    """Adds a row for each shape to the table, and returns those rows."""
    rows = []
    for shape in shapes:
        progress(f"{table.title}:", name, shape)
        trial = make_trial(name, shape)
        referee, works = Referee(trial, training), {}
        for label, peer in peers.items():
            if isinstance(work := referee.admit(peer), str):
                table.note(f"{label} was not timed for {name} at {shape}: {work}")
            else:
                works[label] = work
        own = work_of(trial, "training" if training else "inference", {})
        times = race({"stqla": own} | works, settings.seconds, rivals=works)
        ours = times.pop("stqla")
        rows.append(_row(name, shape, ours, times))
        if not settings.thorough:
            slow = {label for label in times if times[label] > HOPELESS * min(times.values())}
            peers = {label: peers[label] for label in peers if label not in slow - ALWAYS_TIMED}
    table.rows += rows
    return rows


def _row(name, shape, ours, peers):
    row = {"cell": name, "shape": shape, "stqla, ms": 1000 * ours}
    if ranked := sorted(peers, key=peers.get):
        best = peers[ranked[0]]
        row |= {"fastest peer": ranked[0], "its ms": 1000 * best, "speed-up": best / ours}
    if ranked[1:]:
        row["other peers, ms"] = {label: 1000 * peers[label] for label in ranked[1:]}
    return row


def mean_speed_up(rows):
    """A row without a peer leaves the mean unknown, as it might have been the worst."""
    ratios = [row.get("speed-up") for row in rows]
    return geometric_mean(ratios) if ratios and None not in ratios else None


def _judge(table, name, rows, targets):
    mean = mean_speed_up(rows)
    table.at_least(f"{name}, geometric mean", targets[0], mean)
    table.at_least(f"{name}, at worst", targets[1], mean and min(row["speed-up"] for row in rows))


def _times(ratio):
    return "no peer" if ratio is None else f"{ratio:.2f}×"


def in_full(row):
    """A row as the manual shows it, less its cell."""
    times = {"stqla, ms": row["stqla, ms"], "Peer, ms": row.get("its ms")}
    return {"Shape": row["shape"], **times, "Speed-up": _times(row.get("speed-up"))}


def dense(settings):
    table, usual = Table("Dense cells", METHOD), ["lstm", "gru", "lnlstm"]
    for name in settings.among(usual, [name for name in DENSE if name not in usual]):
        peers = peers_of(name, settings.thorough)
        rows = contest(table, settings, name, settings.shapes_or(SHAPES), peers)
        if name == "lstm":
            _judge(table, name, rows, LSTM_TARGETS)
        for row in rows:
            peer = {"Fastest peer": row.get("fastest peer")}
            table.summary.append({"Cell": f"`{name}`"} | in_full(row) | peer)
    return table


def strong(settings):
    table, rare = Table("Strong cells", METHOD), ["mingru_positive", "gates"]
    for name in settings.among(sorted((GATED | POINTWISE).keys() - rare), rare):
        peers = peers_of(name, settings.thorough)
        rows = contest(table, settings, name, settings.shapes_or(SHAPES), peers)
        _judge(table, name, rows, GATES_TARGETS if name == "gates" else STRONG_TARGETS)
        ratios = {str(row["shape"]): _times(row.get("speed-up")) for row in rows}
        fastest = sorted({row["fastest peer"].split(",")[0] for row in rows if "speed-up" in row})
        overall = {"Mean": _times(mean_speed_up(rows)), "Fastest peers": ", ".join(fastest)}
        table.summary.append({"Cell": f"`{name}`"} | ratios | overall)
    return table


def matrix(settings):
    table = Table("Matrix states", METHOD)
    for name in settings.among(MATRIX):
        peers = peers_of(name, settings.thorough)
        for row in contest(table, settings, name, settings.shapes_or(MATRIX_SHAPES), peers):
            sizes = model_sizes(name, row["shape"].width)
            cell = {"Cell": f"`{name}`", "Sizes": ", ".join(f"{a} = {n}" for a, n in sizes.items())}
            table.summary.append(cell | in_full(row) | {"Fastest peer": row.get("fastest peer")})
    return table


def _against_lstm(table, settings, name, works_of):
    """As `contest`. The first of a shape's works is stqla's, and the others are of `nn.LSTM`."""
    rows = []
    for shape in settings.shapes_or(SHAPES):
        progress(f"{table.title}:", name, shape)
        works = works_of(trial_of(name, shape), shape)
        for work in works.values():
            work()
        ours, *peers = works
        times = race(works, 2 * settings.seconds, rivals=peers)
        rows.append(_row(name, shape, times.pop(ours), times))
    table.rows += rows
    return rows


def tlstm(settings):
    def works(trial, shape):
        return {"stqla": trial.train, "nn.LSTM": lstm_pass(shape)}

    table = Table("T-LSTM against nn.LSTM", "Forward + backward in float32, of different cells.")
    _judge(table, "tlstm", _against_lstm(table, settings, "tlstm", works), TLSTM_TARGETS)
    table.summary = [in_full(row) for row in table.rows]
    return table


def autocast(settings):
    half = torch.autocast("cpu", torch.bfloat16)

    def works(trial, shape):
        trial.seeds = [seed.bfloat16() for seed in trial.seeds]
        found = {"stqla": half(trial.train), "float32": lstm_pass(shape)}
        # Without the processor's help, PyTorch takes minutes in bfloat16, or refuses.
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            found["autocast"] = half(lstm_pass(shape))
            found["bfloat16"] = lstm_pass(shape, dtype=torch.bfloat16)
        return found

    method = "Forward + backward under bfloat16 autocast, against nn.LSTM in its fastest precision."
    table = Table("Autocast", method)
    if not host().multiplies_bf16:
        table.note("This processor has no fast bfloat16 dot product, so products stay in float32.")
    for name in settings.among(AUTOCAST_TARGETS):
        rows = _against_lstm(table, settings, name, works)
        _judge(table, name, rows, AUTOCAST_TARGETS[name])
        table.summary += [
            {"Cell": f"`{name}`"} | in_full(row) | {"Peer's precision": row["fastest peer"]}
            for row in rows
        ]
    return table
