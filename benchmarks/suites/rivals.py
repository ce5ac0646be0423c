"""The suites that measure stqla against other implementations."""

from functools import partial
from statistics import geometric_mean

from stqla.measure import lstm_pass, race

from . import libraries
from .alone import work_of
from .dense_layers import DENSE, LOOP_WEIGHTS
from .floor import products_alone
from .matrix_layers import CHUNK_SIZES, CHUNKED, MATRIX
from .peers import Referee, compiled_scan, jax_hoisted, jax_scan, loop
from .settings import MATRIX_SHAPES, SHAPES, model_sizes, progress, timed, trial_of
from .strong_layers import GATED, POINTWISE
from .tables import Table

LAYERS = GATED | POINTWISE | DENSE | MATRIX
# These do best where matrices are wide, so a poor start says nothing about them.
ALWAYS_TIMED = {"JAX scan", "PyTorch loop", "nn.LSTM", "nn.GRU"}
HOPELESS = 2  # Any other peer that takes this many times as long as the fastest is timed no more.
METHOD = "Forward + backward in float32, against peers that gave the same results."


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
        if settings.thorough:
            rows[-1]["products alone, ms"] = 1000 * products_alone(trial)
        else:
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
        for row in contest(table, settings, name, settings.shapes_or(SHAPES), peers):
            peer = {"Fastest peer": row.get("fastest peer")}
            table.summary.append({"Cell": f"`{name}`"} | in_full(row) | peer)
    return table


def strong(settings):
    table, rare = Table("Strong cells", METHOD), ["mingru_positive", "gates"]
    for name in settings.among(sorted((GATED | POINTWISE).keys() - rare), rare):
        peers = peers_of(name, settings.thorough)
        rows = contest(table, settings, name, settings.shapes_or(SHAPES), peers)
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


def tlstm(settings):
    table = Table("T-LSTM against nn.LSTM", "Forward + backward in float32, of different cells.")
    for shape in settings.shapes_or(SHAPES):
        progress("T-LSTM:", shape)
        works = {"stqla": trial_of("tlstm", shape).train, "nn.LSTM": lstm_pass(shape)}
        times = timed(works, 2 * settings.seconds)
        table.rows.append(_row("tlstm", shape, times.pop("stqla"), times))
    table.summary = [in_full(row) for row in table.rows]
    return table
