"""The suites that compare stqla with its reference back end, and with itself at larger sizes."""

from functools import partial

import torch

from stqla import CellError, catalog
from stqla.measure import Shape

from .memory import MEASURABLE_MB, peak_megabytes
from .processes import in_fresh_process
from .settings import progress, timed, trial_of
from .tables import Table

MODES = ("training", "inference", "step")
OPTIONS = ("lengths", "resets", "two directions", "bfloat16", "torch.compile", "one thread")
SAMPLE = ("tlstm", "lstm", "mamba", "gla_heads")  # one for each way that loops are compiled


def reference(settings):
    table = Table(
        "Every cell and option against the reference back end",
        "Worst first. Unless the run is thorough, each cell takes each option and each further "
        "shape in one mode, which changes from cell to cell. Under `torch.compile` the reference "
        "stays eager, as its unrolled loop takes minutes to compile.",
    )
    usual, *others = settings.shapes_or([Shape(48, 8, 64), Shape(2, 1, 16), Shape(33, 3, 67)])
    variants = [(usual, option) for option in OPTIONS] + [(shape, "") for shape in others]
    for index, name in enumerate(settings.among(catalog.names())):
        progress("reference:", name)
        cases = [(usual, "", mode) for mode in MODES]
        for turn, (shape, option) in enumerate(variants, index):
            # A single step has no length and no direction.
            modes = MODES[:2] if option in ("lengths", "two directions") else MODES
            chosen = modes if settings.thorough else [modes[turn % len(modes)]]
            cases += [(shape, option, mode) for mode in chosen]
        for shape, option, mode in cases:
            row = {"cell": name, "mode": mode, "option": option, "shape": str(shape)}
            try:
                ours, theirs = _against_reference(name, shape, option, mode, settings.seconds / 8)
            except CellError as error:
                table.note(f"{name} does not take {shape}: {error.message}")
                continue
            times = {"stqla, ms": 1000 * ours, "reference, ms": 1000 * theirs}
            table.rows.append(row | times | {"speed-up": theirs / ours})
    table.rows.sort(key=lambda row: row["speed-up"])
    for mode in MODES:
        ratios = [row["speed-up"] for row in table.rows if row["mode"] == mode]
        table.at_least(f"{mode}: worst speed-up of {len(ratios)}", 1, min(ratios, default=None))
    return table


def _against_reference(name, shape, option, mode, seconds):
    dtype = torch.bfloat16 if option == "bfloat16" else torch.float32
    trial = trial_of(name, shape, dtype=dtype, bidirectional=option == "two directions")
    arguments = arguments_of(option, shape)
    trials = {"stqla": trial, "reference": trial.reference()}
    if option == "torch.compile":
        torch.compiler.reset()  # Or it would stop compiling after eight modules.
        trial.rnn.compile(fullgraph=True)
    works = {key: work_of(each, mode, arguments) for key, each in trials.items()}
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if option == "one thread" else threads)
    try:
        return timed(works, seconds).values()
    finally:
        torch.set_num_threads(threads)


def arguments_of(option, shape):
    if option == "lengths":  # Nearly full rows, so that nothing is gained by skipping the padding.
        return {"lengths": shape.time - torch.arange(shape.batch) % 2}
    if option == "resets":
        return {"reset": torch.rand(shape.time, shape.batch) < 0.02}
    return {}


def work_of(trial, mode, arguments):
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


def scaling(settings, trial_of=trial_of, peak_megabytes=peak_megabytes):
    table = Table(
        "Ten times the length or the batch",
        "Forward + backward. Memory is the rise in a fresh process's peak, data included.",
    )
    for name in _sample(settings):
        for base in settings.shapes_or([Shape(256, 8, 128)]):
            progress("scaling:", name, base)
            longer, wider = base._replace(time=10 * base.time), base._replace(batch=10 * base.batch)
            works = {shape: trial_of(name, shape).train for shape in (base, longer, wider)}
            times = timed(works, 2 * settings.seconds)
            peaks = [in_fresh_process(peak_megabytes, name, shape) for shape in works]
            for shape, peak in zip(works, peaks, strict=True):
                row = {"cell": name, "shape": str(shape), "ms": 1000 * times[shape], "MB": peak}
                if shape != base:
                    row["time grows"] = times[shape] / times[base]
                    row["memory grows"] = peak / peaks[0] if peaks[0] > MEASURABLE_MB else None
                table.rows.append(row)
    for column in "time grows", "memory grows":
        table.at_most(f"{column}, at worst", 11, _largest(table, column))
    return table


def _sample(settings):
    return settings.cells or (catalog.names() if settings.thorough else settings.sample(SAMPLE))


def _largest(table, column):
    return max((row[column] for row in table.rows if row.get(column) is not None), default=None)
