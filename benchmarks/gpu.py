"""Checks the CUDA kernels on a GPU, times them beside their peers, and prints Markdown.

    pip install -e ".[test]" accelerated-scan flash-linear-attention mamba-ssm causal-conv1d
    python benchmarks/gpu.py
    python benchmarks/gpu.py bandwidth layers --json results.json

Shapes are (time, batch, width). Each suite stops when its share of ten minutes is spent, and says
what it left out; one that runs alone has more time. `recurrences`, `blocks` and `mamba` compile
many kernels and may take half an hour each, so they run only if named. `--dry-run` tries this
script on the CPU at toy sizes, and measures nothing real.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import torch
import torch.nn.functional as F
from isolation import isolated, serve
from suites.gpu_memories import Contest, memory_cases
from suites.tables import Table

import stqla
from stqla.runtime.cuda import forcing

# minGRU after its products.
GATES = stqla.parse("""cell Gates(z: H, n: H) -> h
    f = sigmoid(z)
    h = (1 - f) * h[t-1] + f * n""")
DTYPES = (torch.float32, torch.bfloat16)


class Bench:
    """Makes data, and times work, until its deadline."""

    def __init__(self, dry, seconds):
        self.dry, self.device = dry, "cpu" if dry else "cuda"
        self.deadline = time.monotonic() + seconds

    def each(self, table, cases):
        cases = list(cases)
        for i, case in enumerate(cases[:2] if self.dry else cases):
            if time.monotonic() > self.deadline:
                table.note(f"Out of time: {len(cases) - i} of {len(cases)} cases were left out.")
                return
            yield case

    def random(self, shape, dtype=torch.float32):
        shape = (4, 2, shape[2]) if self.dry else shape
        return torch.randn(shape, dtype=dtype, device=self.device)

    def burst(self, work, calls):
        """Milliseconds for each call, by the device's clock."""
        if self.dry:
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

    def race(self, works):
        """The median time of each work, over bursts of about 10 ms that take turns."""
        calls = {}
        for name, work in works.items():
            work()
            calls[name] = max(1, min(50, round(10 / self.burst(work, 1))))
        rounds = [{n: self.burst(work, calls[n]) for n, work in works.items()} for _ in range(5)]
        return {name: median(times[name] for times in rounds) for name in works}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def worst(table, measure, target, found, cases):
    """One case can show that a target is missed, but it takes all of them to meet it."""
    found = [each for each in found if each is not None]
    settled = len(found) == cases or any(each < target for each in found)
    table.at_least(f"{measure}, worst", target, min(found) if settled else None)


def training(function, inputs, seed, parameters=()):
    sources = [*(x.requires_grad_() for x in inputs), *parameters]
    return lambda: torch.autograd.grad(function(*inputs), sources, seed)


def output_of(module):
    return lambda *inputs: module(inputs if len(inputs) > 1 else inputs[0])[0]


def check(bench):
    table = Table("Correctness", "The tests marked `gpu`: values and gradients against float64.")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    command += ["-n", "6"] if find_spec("xdist") and not bench.dry else []
    try:
        done = subprocess.run(
            [*command, "tests/cuda"],
            cwd=Path(__file__).parents[1],
            timeout=bench.deadline - time.monotonic(),
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        table.at_most("pytest's exit status", 0, None)
        table.note("Out of time.")
        return table
    print(done.stdout, done.stderr, file=sys.stderr)
    table.at_most("pytest's exit status", 0, done.returncode)
    table.note((done.stdout + done.stderr).strip().splitlines()[-1])
    return table


def bandwidth(bench):
    table = Table(
        "Bandwidth",
        "minGRU's gates and recurrence. Forward must move 3 tensors and backward 5; checkpoints do"
        " not count. Rates are shares of a copy's, which counts bytes read and written.",
    )
    shapes = [(2048, 64, 1024), (512, 256, 2048), (4096, 32, 1536)]
    for shape, dtype in bench.each(table, product(shapes, DTYPES)):
        gates = output_of(stqla.compile(GATES, shape[2], shape[2]))
        z, n, seed = (bench.random(shape, dtype) for _ in range(3))
        copied, h = torch.empty_like(z), gates(z.requires_grad_(), n.requires_grad_())
        times = bench.race(
            {
                "copy": partial(copied.copy_, seed),
                "forward": partial(gates, z, n),
                "backward": partial(torch.autograd.grad, h, [z, n], seed, retain_graph=True),
            }
        )
        row = {"shape": shape, "dtype": name_of(dtype)}
        row["copy GB/s"] = 2e-6 * z.nbytes / times["copy"]
        for name, tensors in (("forward", 3), ("backward", 5)):
            row[name] = tensors / 2 * times["copy"] / times[name]
        table.rows.append(row)
    for name in ("forward", "backward"):
        worst(table, name, 0.8, [row[name] for row in table.rows], len(shapes) * len(DTYPES))
    return table


def _accelerated(scan, z, n):
    f = torch.sigmoid(z)
    return scan(1 - f, f * n)


def _hgrn(scan, z, n):
    return scan(torch.sigmoid(z) * n, F.logsigmoid(-z))[0]


# Each peer's function, the PyTorch around it, and the order of dimensions that it takes. The last
# two get the time that the others leave: one is built by nvcc, and one may need many processes.
PEERS = {
    "HGRN chunk": ("fla.ops.hgrn", "chunk_hgrn", _hgrn, (1, 0, 2)),
    "HGRN recurrent": ("fla.ops.hgrn", "fused_recurrent_hgrn", _hgrn, (1, 0, 2)),
    "accelerated-scan warp": ("accelerated_scan.warp", "scan", _accelerated, (1, 2, 0)),
    "accelerated-scan Triton": ("accelerated_scan.scalar", "scan", _accelerated, (1, 2, 0)),
}
SCAN_WIDTH, SPEED_UP = 1024, 2
# The longest come first, since the last peer's backward reads out of bounds below 2048 steps.
SCANS = [
    ((steps, batch, SCAN_WIDTH), name_of(dtype))
    for steps, batch, dtype in product((65_536, 8192, 1024, 128), (1, 8, 64, 256), DTYPES)
    if steps * batch <= 2**19
]
AGREEMENT = 0.05  # the error allowed in a peer's gradients, as a share of their norm
MEMORIES = "memories"  # the name that all their peers go by


def scan_gates():
    return output_of(stqla.compile(GATES, SCAN_WIDTH, SCAN_WIDTH))


def scan_data(bench, shape, dtype):
    return [bench.random(shape, getattr(torch, dtype)) for _ in range(3)]


def time_peer(bench, name, folder):
    """The whole work of a peer's process."""
    module, function, around, order = PEERS[name]
    peer, ours = partial(around, getattr(import_module(module), function)), scan_gates()

    def milliseconds(case):
        z, n, seed = scan_data(bench, *case)
        *inputs, theirs = (t.permute(order).contiguous().detach() for t in (z, n, seed))
        work = training(peer, inputs, theirs)
        for expected, got in zip(training(ours, [z, n], seed)(), work(), strict=True):
            error = (got.float() - expected.permute(order)).norm() / expected.float().norm()
            if not error <= AGREEMENT:
                return "has other gradients than stqla"
        return bench.race({name: work})[name]

    serve(folder, milliseconds)


def contest_work(contest, side):
    function, parameters = side()
    return training(function, contest.inputs, contest.seed, parameters)


def time_memory_peer(bench, folder):
    """A recurrence must give our gradients. Whole layers have weights of their own."""

    def milliseconds(case):
        contest = Contest(case, bench.device, bench.dry)
        work = contest_work(contest, contest.peer)
        if contest.kind == "recurrence":
            for expected, got in zip(contest_work(contest, contest.ours)(), work(), strict=True):
                if not (got.float() - expected).norm() <= AGREEMENT * expected.float().norm():
                    return "has other gradients than stqla"
        return bench.race({"peer": work})["peer"]

    serve(folder, milliseconds)


def contests(bench, kind, title):
    """The table, and the speed-up in each case that ran."""
    table = Table(
        title,
        "Forward and backward in bfloat16, in ms, for 16,384 tokens of width 2048. The peer is"
        " flash-linear-attention, or mamba-ssm for Mamba's layers, in a process of its own.",
    )
    own = Bench(bench.dry, (bench.deadline - time.monotonic()) / 2)
    for case in own.each(table, memory_cases(kind)):
        contest = Contest(case, bench.device, bench.dry)
        times = bench.race({"stqla": contest_work(contest, contest.ours)})
        table.rows.append(dict(zip(("model", "K", "steps"), case[1:], strict=True)) | times)
    torch.cuda.empty_cache()
    ran, seconds = memory_cases(kind)[: len(table.rows)], bench.deadline - time.monotonic()
    results = isolated(peer_command(bench, MEMORIES), ran, seconds)
    for row, result in zip(table.rows, results, strict=True):
        if isinstance(result, str):
            table.note(f"{row['model']} at K = {row['K']}: the peer {result}.")
        else:
            row |= {"peer": result, "speed-up": result / row["stqla"]}
    return table, [row["speed-up"] for row in table.rows if "speed-up" in row]


def recurrences(bench):
    table, found = contests(bench, "recurrence", "Linear memories: the recurrence alone")
    worst(table, "speed-up", 1, found, len(memory_cases("recurrence")))
    return table


def blocks(bench):
    table, found = contests(bench, "layer", "Linear memories: whole layers")
    mean = geometric_mean(found) if len(found) == len(memory_cases("layer")) else None
    table.at_least("speed-up, geometric mean", 1.5, mean)
    return table


def mamba(bench):
    table, found = contests(bench, "Mamba-1", "Mamba-1, which has no chunked form")
    worst(table, "speed-up", 1, found, len(memory_cases("Mamba-1")))
    return table


def peer_command(bench, name):
    return [sys.executable, __file__, *["--dry-run"] * bench.dry, "--peer", name]


def scans(bench):
    table = Table(
        "Scans",
        "minGRU's gates and recurrence, forward and backward, in ms. Each peer gets its own process"
        " and layout, with the gates in eager PyTorch. `whole` and `split` force a schedule;"
        " `stqla` is the one that it chooses. There is a speed-up only where every peer ran.",
    )
    module = scan_gates()

    def own_times(shape, dtype):
        *inputs, seed = scan_data(bench, shape, dtype)
        ours = training(module, inputs, seed)
        return bench.race(
            {"stqla": ours, "whole": forcing(False)(ours), "split": forcing(True)(ours)}
        )

    for shape, dtype in bench.each(table, SCANS):
        table.rows.append({"shape": shape, "dtype": dtype, **own_times(shape, dtype)})
    torch.cuda.empty_cache()

    for i, name in enumerate(PEERS):
        share = (bench.deadline - time.monotonic()) / (len(PEERS) - i)
        results = isolated(peer_command(bench, name), SCANS[: len(table.rows)], share)
        failures = defaultdict(list)
        for row, result in zip(table.rows, results, strict=True):
            row[name] = None if isinstance(result, str) else result
            if row[name] is None:
                failures[result].append(f"{row['shape']} in {row['dtype']}")
        for why, cases in failures.items():
            where = "Every case" if len(cases) == len(table.rows) else ", ".join(cases)
            table.note(f"{where}: {name} {why}.")

    found = []
    for row in table.rows:
        ratios = [row[name] / row["stqla"] for name in PEERS if row[name] is not None]
        row["speed-up"] = min(ratios) if len(ratios) == len(PEERS) else None
        # The peer that failed might have been the fastest, so the others can show only a miss.
        found.append(min(ratios) if any(ratio < SPEED_UP for ratio in ratios) else row["speed-up"])
    worst(table, "speed-up over the fastest peer", SPEED_UP, found, len(SCANS))
    return table


@contextmanager
def tf32():
    """cuDNN uses TF32 by default, and PyTorch's products do not."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def layers(bench):
    table = Table(
        "Layers against cuDNN's LSTM",
        "320 units in float32; the figures are speed-ups. Both sides use TF32, except under"
        " `default`, where only cuDNN does.",
    )
    lstm = torch.nn.LSTM(320, 320, device=bench.device)
    ours = {name: stqla.compile(name, 320, 320, device=bench.device) for name in ("qrnn", "tlstm")}
    grid = [*product((8, 16, 32, 64, 128, 256), (512, 256, 128, 64, 32))]
    for batch, steps in bench.each(table, grid):
        x, seed = (bench.random((steps, batch, 320)) for _ in range(2))
        works = {}
        for name, module in {"lstm": lstm, **ours}.items():
            infer = torch.no_grad()(partial(module, x))
            train = training(output_of(module), [x], seed, list(module.parameters()))
            works |= {(name, "inference"): tf32()(infer), (name, "training"): tf32()(train)}
            works[name, "default"] = infer
        times = bench.race(works)
        row = {"batch": batch, "length": steps, "LSTM inference ms": times["lstm", "inference"]}
        for name, mode in product(ours, ("inference", "default", "training")):
            row[f"{name} {mode}"] = times["lstm", mode] / times[name, mode]
        table.rows.append(row)
    for name in ours:
        found = [row[f"{name} inference"] for row in table.rows]
        table.at_least(f"{name} inference, batch 8, length 512", 17, next(iter(found), None))
        worst(table, f"{name} inference", 2, found, len(grid))
    return table


def graphed(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def others(bench):
    table = Table(
        "Dense loops and matrix states",
        "Forward and backward at (256, 32, 512) with TF32, in ms: as called, and in a CUDA graph.",
    )
    cudnn = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
    for name in bench.each(table, ["lstm", "gru", "mamba", "gla", "deltanet"]):
        x, seed = (bench.random((256, 32, 512)) for _ in range(2))
        modules = {"stqla": stqla.compile(name, 512, 512, device=bench.device)}
        if name in cudnn:
            modules["cuDNN"] = cudnn[name](512, 512, device=bench.device)
        works = {
            n: training(output_of(m), [x], seed, [*m.parameters()]) for n, m in modules.items()
        }
        with tf32():
            if not bench.dry:
                works["stqla, graph"] = graphed(works["stqla"])
            table.rows.append({"cell": name, **bench.race(works)})
    return table


# Each suite, and the second of the run by which it must end.
SUITES = {check: 210, bandwidth: 240, layers: 320, others: 360, scans: 540}
LONG_SUITES, LONG_SECONDS = (recurrences, blocks, mamba), 1800


def main():
    suites = {suite.__name__: suite for suite in (*SUITES, *LONG_SUITES)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}")
    parser.add_argument("--json", type=Path, help="also write the tables here")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(suites):
        parser.error(f"there is no suite {unknown.pop()}")
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")

    torch.manual_seed(0)
    if args.peer and args.peer[0] == MEMORIES:
        return time_memory_peer(Bench(args.dry_run, 0), args.peer[1])
    if args.peer:
        return time_peer(Bench(args.dry_run, 0), *args.peer)

    machine = "A dry run, with no GPU" if args.dry_run else torch.cuda.get_device_name()
    print(f"# {machine}; PyTorch {torch.__version__}\n")
    start, tables = time.monotonic(), {}
    for name, suite in suites.items():
        if name in args.suites or (suite in SUITES and not args.suites):
            left = start + SUITES[suite] - time.monotonic() if suite in SUITES else LONG_SECONDS
            tables[name] = suite(Bench(args.dry_run, left))
            print(tables[name], flush=True)
            torch.cuda.empty_cache()
            if args.json:
                saved = {key: asdict(table) for key, table in tables.items()}
                args.json.write_text(json.dumps({"machine": machine, **saved}, indent=1))
    return int("check" in tables and tables["check"].targets[0]["met"] != "yes")


if __name__ == "__main__":
    sys.exit(main())
