"""The ways out of PyTorch, on one thread: frozen streams, plain C and exported loops."""

import ctypes
import io
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

import stqla
from stqla.targets.rounding import FORMATS

from ..contest import Referee, timed, versus
from ..peers import runtimes
from ..trials import find_cell, model_sizes, trial_of

RUNTIMES = {"ONNX Runtime": runtimes.onnx_runtime, "OpenVINO": runtimes.openvino}
QUANTISED = {"ONNX Runtime, int8": partial(runtimes.onnx_runtime, bits=8)}
# As shares of the largest output. On AVX2, the peer's int8 products saturate.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.5}
SHORT_CALLS = 100  # that are timed together, since reading the clock takes as long as one
SHORT_WORK = 1 << 16  # A call is short if its steps times the square of its width are fewer.
ERROR_STEPS = 256

COMPILERS = ("gcc", "clang")
FLAGS = "-std=c99", "-O3", "-march=native"
BLOCKS = 1, 64, 512
CORTEX_M4 = "arm-none-eabi-gcc", "-std=c99", "-O2", "-mcpu=cortex-m4", "-mfloat-abi=hard"


def streams(run, cell, shape, weights="float32"):
    trial = trial_of(cell, shape, backend="reference")
    stream, x = stqla.freeze(trial.rnn, shape.batch, weights), trial.inputs[0].detach().numpy()
    referee, int8 = Referee(trial, training=False), weights == "int8"
    checked = referee.admit(lambda trial: lambda seed: lambda: [stream(x)], TOLERANCES[weights])
    if isinstance(checked, str):
        raise ValueError(f"the stream {checked}")
    peers, tolerance = (
        (QUANTISED, TOLERANCES["int8"]) if int8 else (RUNTIMES, TOLERANCES["float32"])
    )
    calls = SHORT_CALLS if x.size * shape.width < SHORT_WORK else 1
    rivals = {k: _repeated(w, calls) for k, w in referee.admit_all(run, peers, tolerance).items()}
    row = versus(run, _repeated(partial(stream, x), calls), rivals, unit="µs", calls=calls)
    if int8:
        return row | _errors(stream, trial)
    weight_bytes = sum(weight.nbytes for weight in trial.rnn.parameters())
    return row | {"within_L2": weight_bytes < _l2_bytes()}


def _repeated(work, calls):
    def repeat():
        for _ in range(calls):
            work()

    return repeat


@torch.no_grad()
def _errors(stream, trial):
    """Over one long input that is cut into blocks, since the peer scales a block at a time."""
    block = trial.inputs[0].detach().numpy()
    x = torch.randn(ERROR_STEPS // len(block) or 1, *block.shape)
    exact = trial.rnn(x.flatten(0, 1))[0].numpy()

    def error(work):
        outputs = []
        for each in x.numpy():
            block[...] = each
            outputs.append(np.array(work()))
        return float(np.sqrt(np.mean((np.reshape(outputs, exact.shape) - exact) ** 2)))

    stream.reset()
    ours = error(partial(stream, block))
    theirs = min(error(runtimes.onnx_runtime(trial, bits)(None)) for bits in (8, 7))
    return {"error": ours, "peer's error": theirs, "error ratio": ours / theirs}


def _l2_bytes():
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
    return int(size.strip().removesuffix("K")) * 1024


def overhead(run):
    stream = stqla.freeze(stqla.compile(stqla.parse("cell C(x: H) -> y: H\n y = y[t-1] + x"), 1))
    work = _repeated(partial(stream, np.zeros((1, 1, 1), np.float32)), SHORT_CALLS)
    return {"µs": 1e6 * timed({"stream": work}, run.seconds)["stream"] / SHORT_CALLS}


def plain_c(run, cell, inputs, width):
    """A row for each length of block, with a column for each compiler that is installed."""
    rnn = stqla.compile(find_cell(cell), inputs, width, sizes=model_sizes(cell, width))
    stream, rows = stqla.freeze(rnn), []
    with tempfile.TemporaryDirectory() as folder:
        libraries = {
            each: _build(rnn, Path(folder), each) for each in filter(shutil.which, COMPILERS)
        }
    for steps in BLOCKS:
        x = torch.randn(steps, 1, inputs).numpy()
        stream.reset()
        y = stream(x)
        works = {each: _calling(library, x, y) for each, library in libraries.items()}
        times = timed({"stream": partial(stream, x)} | works, run.seconds)
        row = {"block": steps, "stream, ns a step": 1e9 * times["stream"] / steps}
        rows.append(row | {each: times[each] / times["stream"] for each in works})
    return rows


def _build(rnn, folder, compiler):
    """A library of the module's C, which also tells the size of its state."""
    _, source = stqla.to_c(rnn, folder / "model")
    size = folder / "size.c"
    size.write_text('#include "model.h"\nsize_t state_size = sizeof(model_state);\n')
    library = folder / f"{compiler}.so"
    command = [compiler, *FLAGS, "-fPIC", "-shared", source, size, "-lm", "-o", library]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


def _calling(library, x, expected):
    """A function that runs the block, once a first call has given the expected output."""
    y = np.empty_like(expected)
    state = np.empty(ctypes.c_size_t.in_dll(library, "state_size").value, np.uint8)
    addresses = [each.ctypes.data_as(ctypes.c_void_p) for each in (state, x, y)]
    library.model_reset(addresses[0])
    work = partial(library.model_run, *addresses, ctypes.c_size_t(len(x)))
    work()
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return work


def microcontroller(run, cell, width):
    if not shutil.which(CORTEX_M4[0]):
        run.note(f"{CORTEX_M4[0]} is not installed")
        return {}
    rnn = stqla.compile(cell, 1, width)
    with tempfile.TemporaryDirectory() as folder:
        sizes = [_sizes(rnn, weights, Path(folder)) for weights in FORMATS]
    flash, states, stacks = zip(*sizes, strict=True)
    row = {f"flash, {weights}": size for weights, size in zip(FORMATS, flash, strict=True)}
    return row | {"state": max(states), "stack": max(stacks)}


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


def exported(run, cell, shape):
    layer = getattr(torch.nn, cell.upper())(shape.width, shape.width).eval()
    x = torch.randn(shape).numpy()
    works = {"loop": _session(stqla.from_torch(layer), x), "operator": _session(layer, x)}
    np.testing.assert_allclose(works["loop"]()[0], works["operator"]()[0], atol=1e-4)
    times = timed(works, run.seconds)
    row = {f"{way}, µs": 1e6 * time / shape.time for way, time in times.items()}
    return row | {"ratio": times["loop"] / times["operator"]}


def _session(module, x):
    import onnxruntime

    file, example = io.BytesIO(), torch.randn(8, *x.shape[1:])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return partial(onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"x": x})


def example(run):
    script, start = Path(__file__).parents[2] / "examples/overdrive.py", perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, script], cwd=folder, check=True)
    return {"seconds": perf_counter() - start}
