"""The time to parse a cell and prove or refute it."""

import gc
import json
import subprocess
import sys
from functools import partial
from statistics import median
from timeit import repeat

import stqla
from stqla.catalog import names

from .tables import Table

# Layers of four equations. Each reads `p`, and its result is `h`.
LAYERS = {
    "T-RNN stack": "param W{i}, V{i}\nz{i} = W{i} @ {p}\nf{i} = sigmoid(V{i} @ {p})\n"
    "c{i} = f{i} * c{i}[t-1] + (1 - f{i}) * z{i}\nh{i} = tanh(c{i})",
    "highway": "param W{i}, V{i}\nz{i} = W{i} @ {p}\nf{i} = sigmoid(V{i} @ {p})\n"
    "c{i} = f{i} * z{i}\nh{i} = f{i} * c{i} + (1 - f{i}) * {p}",
    "GRU stack": "param W{i}, V{i}, U{i}\nr{i} = sigmoid(V{i} @ h{i}[t-1])\nf{i} = 1 - r{i}\n"
    "z{i} = tanh(W{i} @ {p} + U{i} @ h{i}[t-1])\nh{i} = f{i} * h{i}[t-1] + r{i} * z{i}",
    "one deep loop": "param W{i}, V{i}\nz{i} = W{i} @ {p}\nf{i} = sigmoid(V{i} @ {p})\n"
    "c{i} = f{i} * z{i}\nh{i} = c{i} + 0.5 * y[t-1]",
}


def stack(layer: str, equations: int) -> str:
    count = equations // 4
    layers = [layer.format(i=i, p=f"h{i - 1}" if i else "x") for i in range(count)]
    return "\n".join(["cell Stack(x: H) -> y: H", *layers, f"y = h{count - 1}"])


def _judge(text):
    report = stqla.check(stqla.parse(text))
    json.dumps([str(report), report.to_json()])


def _seconds(work, repeats):
    return median(repeat(work, "gc.enable()", repeat=repeats, number=1, globals={"gc": gc}))


def checking(settings):
    table = Table("Checking", "Parsing, judging, and writing the proof as text and as JSON.")

    def add(label, seconds, target):
        table.rows.append({"Work": label, "ms": 1000 * seconds})
        table.at_most(f"{label}, ms", 1000 * target, 1000 * seconds)

    command = [sys.executable, "-P", "-m", "stqla", "check", "tlstm"]
    process = partial(subprocess.run, command, check=True, capture_output=True)
    add("`stqla check tlstm`, as a whole process", _seconds(process, 3), 1)
    texts = [stqla.load(name).text for name in settings.sample(names())]
    add("A catalog cell, median", median(_seconds(partial(_judge, t), 3) for t in texts), 0.01)
    for count in settings.sample([200, 2000]):
        slowest = max(_seconds(partial(_judge, stack(each, count)), 1) for each in LAYERS.values())
        add(f"{count:,} equations, the slowest of {len(LAYERS)} kinds", slowest, count / 200)
    return table
