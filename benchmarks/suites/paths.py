"""Every way to call a cell against the reference back end, on sizes that are drawn at random.

A seed gives a list of models. Each is called through several interfaces and at several shapes,
since a new length or batch compiles nothing. A run takes as many models as its time allows.
"""

import ctypes
import shutil
import subprocess
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import pairwise, product
from math import exp, inf, log
from pathlib import Path
from random import Random
from statistics import geometric_mean
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import stqla
from stqla import catalog
from stqla.measure import Shape, Trial, gradients

from ..runner import TINY
from ..trials import find_cell, make_realistic, one_thread
from .shipping import FLAGS

SECONDS = 70  # after which no case is begun
# The back ends take turns at short bursts of calls, until stqla is clearly ahead.
BURST_SECONDS, MOST_TURNS, CLEAR_LEAD = 0.002, 5, 2

WIDEST, LONGEST, MOST_ROWS = 2048, 2048, 8192
KEYS = 16, 32, 64  # of a linear memory. The larger ones run in chunks.
# These limits keep a call of the reference to a fraction of a second.
MOST_WORK = 400_000_000  # multiply-adds
MOST_ROW_WORK = 20_000_000  # of those, in one step of one row
MOST_OPERATIONS = 1500  # of the cell's, over all steps
ENTRY_WORK = 100  # for each entry of the state, an input, an output or a vector parameter
MOST_C_WEIGHTS = 100_000  # A C compiler takes long over more.
POOL = 64  # rows of random input, from which those of each call are drawn

# Cells for the constructs that the catalog has few of.
CONSTRUCTS = (
    *("echo", "dilated", "long_window", "dropped", "locked", "feedforward"),
    *("packed", "instances", "iterated", "masked", "rotating", "fixed"),
)
# What may be special about a module or its data, and the arguments of `stqla.compile` for that.
OPTIONS = {
    "": {},
    "two layers": {"num_layers": 2},
    "bidirectional": {"bidirectional": True},
    "batch_first": {"batch_first": True},
    "named inputs with axes": {"flatten": False},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "mixed dtypes": {"dtype": torch.bfloat16},
    "frozen weights": {},
    "strided inputs": {},
}


class Model(NamedTuple):
    cell: str
    inputs: int
    width: int
    option: str = ""
    keys: int = 0  # the size of K, if it is not the cell's own

    def __str__(self):
        words = f"{self.cell} {self.inputs} → {self.width}", self.keys and f"K = {self.keys}"
        return ", ".join(filter(None, [*words, self.option]))


class Subject:
    """A model on both back ends, with the same weights."""

    def __init__(self, model):
        self.model, self.cell, self.option = model, find_cell(model.cell), model.option
        trial = make_realistic(model.cell, _trial(model))
        self.rnn, self.reference = trial.rnn, trial.reference().rnn
        self.pool = [x.detach().view(POOL, -1) for x in trial.inputs]
        self.sizes, self.row_work = trial.sizes, _row_work(trial)
        for rnn in self.rnn, self.reference:
            rnn.requires_grad_(self.option != "frozen weights")
        if self.option == "mixed dtypes":  # Only the first input and the matrices stay in half.
            self.pool[1:] = [x.float() for x in self.pool[1:]]
            for weight in *_vectors(self.rnn), *_vectors(self.reference):
                weight.data = weight.data.float()

    def lead(self, time, batch):
        """The dimensions of a sequence before its features. A single step has no `time`."""
        return (
            (batch,) if time is None else (batch, time) if self.rnn.batch_first else (time, batch)
        )

    def inputs(self, time, batch):
        found = []
        for (name, axes), pool in zip(self.cell.inputs.items(), self.pool, strict=True):
            x = pool[
                torch.randint(POOL, self.lead(None if name in self.cell.statics else time, batch))
            ]
            if self.option == "strided inputs":  # as a convolution leaves them
                x = x.movedim(-1, 0).contiguous().movedim(0, -1)
            if not self.rnn.flatten:
                x = x.view([*x.shape[:-1], *(self.sizes[axis] for axis in axes)])
            found.append(x)
        return found

    def given(self, inputs):
        """As the module's first argument."""
        return inputs if self.rnn.flatten else dict(zip(self.cell.inputs, inputs, strict=True))


def _trial(model, **options):
    cell = find_cell(model.cell)
    sizes = {"X": model.inputs} if cell.sizes.get("X", 0) is None else {}
    sizes |= {"K": model.keys} if model.keys else {}
    return Trial(cell, Shape(1, POOL, model.width), sizes, **OPTIONS[model.option], **options)


def _vectors(rnn):
    """The parameters that are not the matrix of a product."""
    named = rnn.named_parameters()
    return [p for name, p in named if rnn.cell.params[name.partition(".")[2]].source is None]


def _row_work(trial):
    rnn = trial.rnn
    entries = sum(x.shape[-1] for x in (*trial.inputs, *trial.seeds))
    entries += sum(map(torch.numel, [*rnn.initial_state().values(), *_vectors(rnn)]))
    return ENTRY_WORK * entries + sum(map(torch.numel, rnn.parameters()))


# The interfaces. Each gives a function that makes one call, from a subject, its module on either
# back end, and a shape.


def _data(values):
    values = values if type(values) in (tuple, list) else [values]
    return [each.data if isinstance(each, PackedSequence) else each for each in values]


def _work(subject, rnn, call, inputs, training):
    """Forward, and if it is `training`, backward to the inputs and the weights."""
    rnn.train(training)
    call = partial(call, subject.given(inputs))
    if not training:
        return torch.no_grad()(call)
    sources = [x.requires_grad_() for x in _data(inputs)]
    sources += [weight for weight in rnn.parameters() if weight.requires_grad]
    seeds = []

    def train():
        outputs = _data(call()[0])
        seeds[:] = seeds or [torch.randn_like(y) for y in outputs]
        gradients(outputs, seeds, sources)

    return train


def sequence(subject, rnn, time, batch, training, **arguments):
    return _work(subject, rnn, partial(rnn, **arguments), subject.inputs(time, batch), training)


def step(subject, rnn, time, batch, training):
    with torch.no_grad():
        call = partial(rnn.step, state=rnn.initial_state(batch))
    return _work(subject, rnn, call, subject.inputs(None, batch), training)


def _lengths(time, batch):
    """Nearly full rows, so that nothing is gained by skipping the padding."""
    return (time - torch.arange(batch) % 2).clamp(min=1)


def with_lengths(subject, rnn, time, batch, training):
    return sequence(subject, rnn, time, batch, training, lengths=_lengths(time, batch))


def with_resets(subject, rnn, time, batch, training):
    reset = torch.rand(subject.lead(time, batch)) < 0.02
    return sequence(subject, rnn, time, batch, training, reset=reset)


def packed_sequence(subject, rnn, time, batch, training):
    how = _lengths(time, batch), rnn.batch_first, False
    inputs = [
        x if name in subject.cell.statics else pack_padded_sequence(x, *how)
        for name, x in zip(subject.cell.inputs, subject.inputs(time, batch), strict=True)
    ]
    return _work(subject, rnn, rnn, inputs, training)


def under_autocast(subject, rnn, time, batch, training):
    call = torch.autocast("cpu", torch.bfloat16)(rnn)
    return _work(subject, rnn, call, subject.inputs(time, batch), training)


def compiled(subject, rnn, time, batch, training):
    torch.compiler.reset()  # Or it would stop compiling after eight modules.
    call = torch.compile(rnn, fullgraph=True)
    return _work(subject, rnn, call, subject.inputs(time, batch), training)


def stream(subject, rnn, time, batch, training):
    arrays = [x.float().numpy() for x in subject.inputs(time, batch)]
    return partial(stqla.freeze(rnn, batch), subject.given(arrays))


def in_c(subject, rnn, time, batch, training):
    with tempfile.TemporaryDirectory() as folder:
        _, source = stqla.to_c(rnn, Path(folder, "model"))
        with source.open("a") as file:
            file.write("size_t state_size = sizeof(model_state);\n")
        command = "cc", *FLAGS, "-fPIC", "-shared", source, "-lm", "-o", f"{source}.so"
        subprocess.run(command, check=True)
        library = ctypes.CDLL(f"{source}.so")
    inputs = subject.inputs(time, 1)
    with torch.no_grad():
        ports = [*inputs, *_data(rnn(subject.given(inputs))[0])]
    state = np.empty(ctypes.c_size_t.in_dll(library, "state_size").value, np.uint8)
    arrays = [state, *(port.float().contiguous().numpy() for port in ports)]
    addresses = [each.ctypes.data_as(ctypes.c_void_p) for each in arrays]  # They hold the arrays.
    library.model_reset(addresses[0])
    return partial(library.model_run, *addresses, ctypes.c_size_t(time))


INTERFACES = {
    "Whole sequences": sequence,
    "`step`": step,
    "`lengths`": with_lengths,
    "`reset`": with_resets,
    "`PackedSequence`": packed_sequence,
    "Autocast": under_autocast,
    "`torch.compile`": compiled,
    "Streams": stream,
    "C": in_c,
}
SHIPPED = stream, in_c


class Case(NamedTuple):
    interface: str
    training: bool
    time: int
    batch: int


def _between(random, low, high):
    """Each doubling is as likely as any other, and either end is likelier."""
    share = min(max(random.uniform(-0.15, 1.15), 0), 1)
    return round(exp(log(low) + share * (log(max(high, low)) - log(low))))


def _in_turn(choices, seed, index):
    """Each once in a random order, and then each again."""
    turn, place = divmod(index, len(choices))
    return Random(f"{seed} {turn}").sample(list(choices), len(choices))[place]


def draw_model(seed, index, names, widest=WIDEST):
    name, random = _in_turn(names, seed, index), Random(f"{seed} model {index}")
    keys = random.choice(KEYS) if "K" in find_cell(name).sizes else 0
    sizes = _between(random, 1, widest), _between(random, 1, widest)
    model = Model(name, *sizes, _in_turn(OPTIONS, seed, index), keys)
    if model.option == "two layers":  # The second takes the first one's output.
        model = model._replace(inputs=model.width)
    while True:
        try:
            if _row_work(_trial(model, device="meta")) <= MOST_ROW_WORK:
                return model
            model = model._replace(inputs=-(-model.inputs // 2), width=-(-model.width // 2))
        except stqla.CellError:  # Not every cell can be stacked, or leaves K to its user.
            if not (model.option or model.keys):
                raise
            model = model._replace(keys=0) if model.keys else model._replace(option="")


def draw_cases(subject, seed, index, shapes=2):
    """Plain calls and steps in both modes, and two of the other interfaces in one mode each."""
    random, rnn = Random(f"{seed} cases {index}"), subject.rnn
    most_rows = MOST_WORK // subject.row_work
    operations = len(subject.cell.core.reads) * rnn.num_layers * (1 + rnn.bidirectional)
    longest = min(LONGEST, most_rows, MOST_OPERATIONS // operations)
    plain, stepping, *others = INTERFACES
    chosen = [*product([plain, stepping], [True, False])]
    for name in (_in_turn(others, seed, 2 * index + i) for i in range(2)):
        chosen.append((name, random.random() < 0.5 and INTERFACES[name] not in SHIPPED))
    is_small = sum(weight.numel() for weight in rnn.parameters()) <= MOST_C_WEIGHTS
    for name, training in chosen:
        call = INTERFACES[name]
        if rnn.bidirectional and call in (step, *SHIPPED):
            continue
        if call is in_c and not (is_small and shutil.which("cc")):
            continue
        for _ in range(1 if call in (compiled, in_c) else shapes):  # Those compile for each case.
            time = 1 if call is step else _between(random, 1, longest)
            batch = 1 if call is in_c else _between(random, 1, min(MOST_ROWS, most_rows // time))
            yield Case(name, training, time, batch)


def time_case(subject, case):
    """The least seconds of the call on each back end, and of a plain call of the same shape."""
    call, shape = INTERFACES[case.interface], (case.time, case.batch, case.training)
    with one_thread() if call in SHIPPED else nullcontext():
        works = {"stqla": call(subject, subject.rnn, *shape)}
        theirs = sequence if call in (*SHIPPED, compiled) else call
        works["reference"] = theirs(subject, subject.reference, *shape)
        if call is not sequence:
            works["plain"] = sequence(subject, subject.rnn, *shape)
        best = dict.fromkeys(works, inf)
        for name in works.keys() - {"reference"}:  # These compile.
            works[name]()
        for _ in range(MOST_TURNS):
            best = {name: min(best[name], _least_time(work)) for name, work in works.items()}
            if best["reference"] > CLEAR_LEAD * best["stqla"]:
                break
    return best


def _least_time(work):
    """Of a burst of calls. It has at least two, as the first may find the caches cold."""
    marks = [perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < BURST_SECONDS:
        work()
        marks.append(perf_counter())
    return min(end - start for start, end in pairwise(marks))


def paths(run, seed):
    """A row for each interface and mode. A thorough run takes every cell twice."""
    names, found = run.cells or [*catalog.names(), *CONSTRUCTS], defaultdict(list)
    end = inf if run.thorough else perf_counter() + SECONDS
    for index in range(1 if run.tiny else 2 * len(names)):
        subject = Subject(draw_model(seed, index, names, TINY.width if run.tiny else WIDEST))
        for case in draw_cases(subject, seed, index):
            if perf_counter() > end:
                return _summary(found)
            times = time_case(subject, case)
            speed_up = times["reference"] / times["stqla"]
            label = f"{subject.model}, {case.time} × {case.batch}"
            key = case.interface, "training" if case.training else "inference"
            found[key].append((speed_up, label, times["stqla"] / times.get("plain", inf)))
            if speed_up < 1:
                run.note(f"{', '.join(key)} is at {speed_up:.2f}× for {label}")
    return _summary(found)


def _summary(found):
    rows = []
    for interface, mode in filter(found.get, product(INTERFACES, ["training", "inference"])):
        speed_ups, _, costs = zip(*found[interface, mode], strict=True)
        worst, label, _ = min(found[interface, mode])
        row = {"interface": interface, "mode": mode, "cases": len(speed_ups)}
        row |= {"mean": geometric_mean(speed_ups), "worst": worst, "worst case": label}
        rows.append(row | {"most time over a plain call's": max(costs) or None})
    return rows
