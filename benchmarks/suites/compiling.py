"""The time to check a cell and to compile it, for small cells and for large ones."""

import gc
import json
import subprocess
import sys
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat

import torch

import stqla
from stqla import catalog, compile, parse  # These load now, so that their imports are not timed.

from ..processes import in_fresh_process
from ..trials import find_cell

WIDTH = 32
LIMIT_SECONDS = 20

# For each kind: whether a loop runs through all the equations, and the lines that are repeated.
# They read `p`, and their result is `h`.
_POINTWISE = "h{i} = tanh({p}) * {i}.5 + x"
_MATRIX = "param W{i}: H -> H\nh{i} = tanh(W{i} @ {p})"
KINDS = {
    "layernorm, on a loop": (True, "h{i} = layernorm({p} + x)"),
    "layernorm, off a loop": (False, "h{i} = layernorm({p} + x)"),
    "pointwise, on a loop": (True, _POINTWISE),
    "pointwise, off a loop": (False, _POINTWISE),
    "a matrix in each, on a loop": (True, _MATRIX),
    "a matrix in each, off a loop": (False, _MATRIX),
    "a state in each": (False, "h{i} = sigmoid({p}) * h{i}[t-1] + x"),
    "a matrix state in every other": (
        False,
        "S{i} = 0.9 * S{i}[t-1] + outer(k, {p})\nh{i} = tanh(sum(S{i} * k, K))",
    ),
}


def large_cell(kind, equations):
    """The text of a cell with that many equations of one kind, and three that join them up."""
    looped, lines = KINDS[kind]
    count = equations // lines.count(" = ")
    body = [lines.format(i=i + 1, p=f"h{i}") for i in range(count)]
    head = ["cell Large(x: H) -> y: H", "size K = 8", "param Wk: H -> K", "k = Wk @ x"]
    first = "h0 = x + y[t-1]" if looped else "h0 = 2 * x"
    return "\n".join([*head[: 4 if "outer" in lines else 1], first, *body, f"y = h{count}"])


def _first_gradient(text):
    """The seconds from a cell's text to its first output, and to its first gradient."""
    x = torch.randn(8, 2, WIDTH, requires_grad=True)
    start = perf_counter()
    rnn = compile(parse(text), WIDTH, WIDTH)
    y, _ = rnn(x)
    forward = perf_counter() - start
    y.sum().backward()
    both = perf_counter() - start
    if rnn.path == "reference":
        raise ValueError("the cell does not run on the kernels")
    return forward, both


def compiling(run, kind):
    """A row for each size. A growth of 1 is that of a time in proportion to the equations."""
    counts, rows = (4, 8) if run.tiny else (25, 50, 100, 200) if run.thorough else (25, 200), []
    for count in counts:
        row = {"equations": count}
        rows.append(row)
        try:
            times = in_fresh_process(_first_gradient, large_cell(kind, count), limit=LIMIT_SECONDS)
        except TimeoutError:
            run.note(f"{count} equations took over {LIMIT_SECONDS} s")
            break
        row["output, s"], row["gradient, s"] = times
        row["growth"] = (row["gradient, s"] / rows[0]["gradient, s"]) / (count / counts[0])
    return rows


def startup(run, cell):
    with TemporaryDirectory() as folder:
        first_gradient = partial(in_fresh_process, _first_gradient, find_cell(cell).text)
        _, cold = first_gradient(cache=folder)
        # A forked process pays to copy the pages that it touches, which would show here.
        _, warm = first_gradient(cache=folder, start="spawn")
    return {"empty cache, s": cold, "second process, s": warm}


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


def _stack(layer, equations):
    count = equations // 4
    layers = [layer.format(i=i, p=f"h{i - 1}" if i else "x") for i in range(count)]
    return "\n".join(["cell Stack(x: H) -> y: H", *layers, f"y = h{count - 1}"])


def _judge(text):
    report = stqla.check(stqla.parse(text))
    json.dumps([str(report), report.to_json()])


def _seconds(work, repeats):
    return median(repeat(work, "gc.enable()", repeat=repeats, number=1, globals={"gc": gc}))


def checking(run, work):
    """`work` is "the command", "a catalog cell", or a number and the word "equations"."""
    if work == "the command":
        command = [sys.executable, "-m", "stqla", "check", "tlstm"]
        seconds = _seconds(partial(subprocess.run, command, check=True, capture_output=True), 3)
    elif work == "a catalog cell":
        texts = [stqla.load(name).text for name in catalog.names()[: 1 if run.tiny else None]]
        seconds = median(_seconds(partial(_judge, text), 3) for text in texts)
    else:
        count = 8 if run.tiny else int(work.split()[0].replace(",", ""))
        seconds = max(_seconds(partial(_judge, _stack(each, count)), 1) for each in LAYERS.values())
    return {"ms": 1000 * seconds}
