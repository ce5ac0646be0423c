"""The C that `to_c` writes, against a frozen stream, and its size on a microcontroller."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import stqla
from stqla.targets.rounding import FORMATS

from .settings import find_cell, model_sizes, progress, timed
from .tables import Table

COMPILERS = ("gcc", "clang")
FLAGS = "-std=c99", "-O3", "-march=native", "-fPIC", "-shared"
# The cell, its inputs and its width.
CASES = [
    *((name, 1, width) for name in ("lstm", "gru") for width in (12, 20, 40)),
    *(("lstm", width, width) for width in (64, 128, 256)),
    *((name, 128, 128) for name in ("gru", "tlstm", "mamba", "gated_deltanet")),
]
BLOCKS = 1, 64, 512
MOST_TIME = 1.15  # as a share of the stream's
METHOD = (
    f"Batch 1 on one thread, in float32. The C is built with `{' '.join(FLAGS[:3])}`, and called "
    "through `ctypes`, so both times include a call from Python. Each compiler's column is its "
    "time over the stream's."
)
CORTEX_M4 = "arm-none-eabi-gcc", "-std=c99", "-O2", "-mcpu=cortex-m4", "-mfloat-abi=hard"
SMALL_CASES = [("gru", 8), ("lstm", 20), ("lstm", 64), ("gru", 128), ("mamba", 16)]


def build(rnn, folder, compiler):
    """A library of the module's C, which also tells the size of its state."""
    _, source = stqla.to_c(rnn, folder / "model")
    size = folder / "size.c"
    size.write_text('#include "model.h"\nsize_t state_size = sizeof(model_state);\n')
    library = folder / f"{compiler}.so"
    subprocess.run([compiler, *FLAGS, source, size, "-lm", "-o", library], check=True)
    return library


def calling(path, x, expected):
    """A function that runs the block, once a first call has given the expected output."""
    library, y = ctypes.CDLL(str(path)), np.empty_like(expected)
    state = np.empty(ctypes.c_size_t.in_dll(library, "state_size").value, np.uint8)
    addresses = [each.ctypes.data_as(ctypes.c_void_p) for each in (state, x, y)]
    library.model_reset(addresses[0])
    work = partial(library.model_run, *addresses, ctypes.c_size_t(len(x)))
    work()
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return work


def plain_c(settings):
    table = Table("Plain C", METHOD)
    compilers = [name for name in COMPILERS if shutil.which(name)]
    cells = settings.among([*dict.fromkeys(name for name, *_ in CASES)])
    for name, inputs, width in settings.sample([case for case in CASES if case[0] in cells]):
        progress("plain C:", name, width)
        torch.manual_seed(0)
        rnn = stqla.compile(find_cell(name), inputs, width, sizes=model_sizes(name, width))
        stream = stqla.freeze(rnn)
        with tempfile.TemporaryDirectory() as folder:
            libraries = {each: build(rnn, Path(folder), each) for each in compilers}
            for steps in settings.sample(BLOCKS):
                x = torch.randn(steps, 1, inputs).numpy()
                stream.reset()
                y = stream(x)
                works = {each: calling(path, x, y) for each, path in libraries.items()}
                times = timed({"stream": partial(stream, x)} | works, settings.seconds)
                row = {"Cell": f"`{name}`", "Inputs": inputs, "Width": width, "Block": steps}
                row["Stream, ns a step"] = 1e9 * times["stream"] / steps
                table.rows.append(row | {each: times[each] / times["stream"] for each in works})
    for compiler in COMPILERS:
        shares = [row[compiler] for row in table.rows if compiler in row]
        for measure, summary in (("geometric mean", geometric_mean), ("most", max)):
            found = summary(shares) if shares else None
            table.at_most(f"time with {compiler}, over the stream's: {measure}", MOST_TIME, found)
    return table


def _sizes(rnn, weights, folder):
    """The bytes of flash, of the state and of the stack."""
    _, source = stqla.to_c(rnn, folder / "model", weights)
    (folder / "state.c").write_text('#include "model.h"\nmodel_state state;\n')
    run = partial(subprocess.check_output, cwd=folder, text=True)
    run([*CORTEX_M4, "-c", "-fstack-usage", source, "state.c"])
    link = "-nostartfiles", "--specs=nano.specs", "-Wl,-e,model_run"
    run([*CORTEX_M4, *link, "model.o", "-lm", "-o", "model.elf"])
    program, state = (
        [*map(int, line.split()[:3])]
        for line in run(["arm-none-eabi-size", "model.elf", "state.o"]).splitlines()[1:]
    )
    frames = (line.split("\t")[1] for line in (folder / "model.su").read_text().splitlines())
    return sum(program[:2]), sum(state), sum(map(int, frames))


def microcontroller(settings):
    table = Table(
        "Plain C on a Cortex-M4",
        f"Bytes, with one input, built with `{' '.join(CORTEX_M4)}`. Flash is the size of the "
        "model linked alone with newlib-nano. Stack is the sum of its functions' frames, from "
        "`-fstack-usage`.",
    )
    if not shutil.which(CORTEX_M4[0]):
        table.note(f"It needs {CORTEX_M4[0]}.")
        return table
    for name, width in settings.sample(SMALL_CASES):
        torch.manual_seed(0)
        rnn, row = stqla.compile(name, 1, width), {"Cell": f"`{name}`", "Width": width}
        with tempfile.TemporaryDirectory() as folder:
            sizes = [_sizes(rnn, weights, Path(folder)) for weights in FORMATS]
        flash, states, stacks = zip(*sizes, strict=True)
        row |= {f"Flash, {weights}": size for weights, size in zip(FORMATS, flash, strict=True)}
        table.rows.append(row | {"State": max(states), "Stack": max(stacks)})
    return table
