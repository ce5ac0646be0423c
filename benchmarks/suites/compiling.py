"""The time to a first gradient: for large cells, and with and without the disk cache."""

import multiprocessing
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from stqla import compile, parse

from .processes import in_fresh_process
from .settings import find_cell, progress
from .tables import Table

WIDTH = 32
LIMIT_SECONDS = 20
TARGET_EQUATIONS, TARGET_SECONDS = 200, 5
SECOND_PROCESS_TARGET_SECONDS = 0.15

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


def first_gradient(text):
    """The seconds from a cell's text to its first output, and to its first gradient."""
    x = torch.randn(8, 2, WIDTH, requires_grad=True)
    start = perf_counter()
    rnn = compile(parse(text), WIDTH, WIDTH)
    y, _ = rnn(x)
    forward = perf_counter() - start
    y.sum().backward()
    return forward, perf_counter() - start, rnn.path


def compiling(settings):
    table = Table(
        "Compile time",
        "Seconds from the text, after the imports, in a fresh process with no cache.",
    )
    counts = (25, 50, 100, 200) if settings.thorough else (4,) if settings.tiny else (25, 200)
    for kind in settings.sample([*KINDS]):
        row = {"Equations": kind}
        for count in counts:
            progress("compiling:", kind, count)
            try:
                text = large_cell(kind, count)
                forward, both, path = in_fresh_process(first_gradient, text, limit=LIMIT_SECONDS)
                shown = forward, both
                if path == "reference":
                    both, shown = None, ("no kernels",) * 2
            except multiprocessing.TimeoutError:
                both, shown = None, (None, f"over {LIMIT_SECONDS}")
            row[f"{count}: output, s"], row[f"{count}: gradient, s"] = shown
            if count == TARGET_EQUATIONS:
                table.at_most(f"{count} equations, {kind}, seconds", TARGET_SECONDS, both)
        table.rows.append(row)
    return table


def startup(settings):
    table = Table("The first gradient", "From the text, after the imports.")
    for name in settings.among(["tlstm", "lstm", "mamba"]):
        progress("startup:", name)
        with TemporaryDirectory() as folder:
            text = find_cell(name).text
            _, cold, _ = in_fresh_process(first_gradient, text, cache=folder)
            # A forked process pays to copy the pages that it touches, which would show here.
            _, warm, _ = in_fresh_process(first_gradient, text, cache=folder, start="spawn")
        table.rows.append({"Cell": f"`{name}`", "Empty cache, s": cold, "Second process, s": warm})
        table.at_most(f"{name} in a second process, seconds", SECOND_PROCESS_TARGET_SECONDS, warm)
    return table
