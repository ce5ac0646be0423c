"""Measurements on a GPU, by its own clock. A tiny run tries them on the CPU instead."""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import product
from math import inf
from pathlib import Path
from statistics import median

import torch

import stqla

from ..peers import DENSE, frameworks
from ..peers.gpu import agree, output_of, training
from ..peers.gpu_scans import ScanSides
from ..processes import Worker, WorkerError
from ..trials import trial_of

ROUNDS, BURST_MS, MOST_CALLS = 5, 10, 50
CHECKED_STEPS = 8  # Over many more, a loop may magnify the rounding of TF32.
SPARE_SECONDS = 5  # in which to report that the tests ran out of time

_workers = defaultdict(partial(Worker, fragile=True))  # one for each peer
_given_up = {}  # why a peer is asked no more


def _device(run):
    return "cpu" if run.tiny else "cuda"


def race(run, works):
    """The median ms of each work, over short bursts that take turns."""
    calls = {}
    for name, work in works.items():
        work()
        calls[name] = max(1, min(MOST_CALLS, round(BURST_MS / _burst(run, work, 1))))
    rounds = [{n: _burst(run, work, calls[n]) for n, work in works.items()} for _ in range(ROUNDS)]
    return {name: median(times[name] for times in rounds) for name in works}


def _burst(run, work, calls):
    """Milliseconds for each call, by the device's clock."""
    if run.tiny:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


@contextmanager
def tf32():
    """cuDNN uses TF32 by default, and PyTorch's products do not."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def graphed(run, work):
    if run.tiny:
        return work
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def against_libraries(sides_of, run, **case):
    """The row of a case against the fastest of its peers, each of which has its own process."""
    sides = sides_of(_device(run), **case)
    row, peers = race(run, {"stqla": sides.ours} | sides.variants()), sides.peers
    del sides
    torch.cuda.empty_cache()
    for name in peers:
        if isinstance(answer := _ask(name, sides_of, run, case), str):
            run.note(f"{name} {answer}")
        else:
            row[name] = answer
    if ratios := [row[name] / row["stqla"] for name in peers if name in row]:
        # A peer that failed might have been the fastest.
        row["speed-up" if len(ratios) == len(peers) else "speed-up at best"] = min(ratios)
    return row


def _ask(name, sides_of, run, case):
    """A peer's ms, or else why there are none. A hang may cost half of the suite's time left."""
    if name in _given_up:
        return _given_up[name]
    limit = max(0, run.deadline - time.monotonic()) / 2 if run.deadline < inf else None
    try:
        return _workers[name].call(_time_peer, name, sides_of, run, case, limit=limit)
    except (WorkerError, TimeoutError) as error:
        if isinstance(error, TimeoutError) or str(error).startswith("ModuleNotFoundError"):
            _given_up[name] = f"failed: {error}"
        return f"failed: {error}"


def _time_peer(name, sides_of, run, case):
    torch.manual_seed(0)
    work = sides_of(_device(run), **case).theirs(name)
    answer = race(run, {name: work})[name] if work else "has other gradients than stqla"
    del work
    torch.cuda.empty_cache()
    return answer


def check(run):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow", "tests/cuda"]
    command += ["-n", "6"] if find_spec("xdist") and not run.tiny else []
    limit = run.deadline - time.monotonic() - SPARE_SECONDS
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], timeout=limit, capture_output=True, text=True
    )
    print(done.stdout, done.stderr, file=sys.stderr)
    run.note((done.stderr + done.stdout).strip().splitlines()[-1])
    return {"exit status": abs(done.returncode)}


def bandwidth(run, shape, dtype):
    sides = ScanSides(_device(run), shape, dtype)
    z, n, seed = sides.data
    works = {
        "copy": partial(torch.empty_like(z).copy_, seed),
        "forward": partial(sides.gates, z, n),
        "backward": partial(
            torch.autograd.grad, sides.gates(z, n), [z, n], seed, retain_graph=True
        ),
    }
    times = race(run, works)
    row = {"copy, GB/s": 2e-6 * z.nbytes / times["copy"]}
    for name, tensors in ("forward", 3), ("backward", 5):
        row[name] = tensors / 2 * times["copy"] / times[name]
    return row


def _training(module, shape):
    """Forward and backward on random data, in the module's dtype."""
    weights = [*module.parameters()]
    x, seed = (weights[0].new_empty(shape).normal_() for _ in range(2))
    return training(output_of(module), [x], seed, weights)


def layers(run, shape):
    width, device = shape.width, _device(run)
    ours = {name: stqla.compile(name, width, width, device=device) for name in ("qrnn", "tlstm")}
    x, works = torch.randn(shape, device=device), {}
    for name, module in {"lstm": torch.nn.LSTM(width, width, device=device), **ours}.items():
        works[name, "default"] = torch.no_grad()(partial(module, x))
        works[name, "inference"] = tf32()(works[name, "default"])
        works[name, "training"] = tf32()(_training(module, shape))
    times = race(run, works)
    return {"LSTM inference, ms": times["lstm", "inference"]} | {
        f"{name} {mode}": times["lstm", mode] / times[name, mode]
        for name, mode in product(ours, ("inference", "default", "training"))
    }


@tf32()
def graphs(run, cell, shape):
    work = _training(stqla.compile(cell, shape.width, shape.width, device=_device(run)), shape)
    return race(run, {"called": work, "graph": graphed(run, work)})


@tf32()
def cudnn(run, cell, dtype, shape):
    options, width = {"device": _device(run), "dtype": getattr(torch, dtype)}, shape.width
    modules = {
        "stqla": stqla.compile(cell, width, width, **options),
        "cuDNN": getattr(torch.nn, cell.upper())(width, width, **options),
    }
    times = race(run, {name: _training(module, shape) for name, module in modules.items()})
    return times | {"speed-up": times["cuDNN"] / times["stqla"]}


@tf32()
def invented(run, cell, shape):
    def both(shape):
        trial = trial_of(cell, shape, device=_device(run))
        return trial.train, frameworks.loop(DENSE[cell], trial)(trial.seeds[0])

    ours, loop = both(shape._replace(time=CHECKED_STEPS))
    (y, *_), (slope, *_) = ours()
    if not agree([y, slope], loop()[:2]):
        raise ValueError("the loop has other results than stqla")
    ours, loop = both(shape)
    times = race(run, {"stqla": ours, "loop": graphed(run, loop)})
    return times | {"speed-up": times["loop"] / times["stqla"]}
