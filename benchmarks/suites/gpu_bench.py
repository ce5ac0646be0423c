"""What the GPU's suites share: a clock, a deadline, and peers in processes of their own."""

import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch
from isolation import isolated

AGREEMENT = 0.05  # the error allowed in a peer's gradients, as a share of their norm
DISAGREES = "has other gradients than stqla"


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


@contextmanager
def tf32():
    """cuDNN uses TF32 by default, and PyTorch's products do not."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def graphed(bench, work):
    if bench.dry:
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


def agree(expected, got):
    pairs = zip(expected, got, strict=True)
    return all((b.float() - a).norm() <= AGREEMENT * a.float().norm() for a, b in pairs)


def peer_command(bench, name):
    script = Path(__file__).parents[1] / "gpu.py"
    return [sys.executable, str(script), *["--dry-run"] * bench.dry, "--peer", name]


def ask(bench, name, cases, seconds):
    """A peer's milliseconds for each case, or else why there are none."""
    torch.cuda.empty_cache()
    return isolated(peer_command(bench, name), cases, seconds)


def against_the_fastest(bench, table, peers, cases, target):
    """Adds each peer's times to rows that have stqla's, for the first of the cases."""
    ran = cases[: len(table.rows)]
    for i, name in enumerate(peers):
        results = ask(bench, name, ran, (bench.deadline - time.monotonic()) / (len(peers) - i))
        failures = defaultdict(list)
        for row, case, result in zip(table.rows, ran, results, strict=True):
            row[name] = None if isinstance(result, str) else result
            if row[name] is None:
                failures[result].append(str(case))
        for why, failed in failures.items():
            where = "Every case" if len(failed) == len(ran) else ", ".join(failed)
            table.note(f"{where}: {name} {why}.")

    found = []
    for row in table.rows:
        ratios = [row[name] / row["stqla"] for name in peers if row[name] is not None]
        row["speed-up"] = min(ratios) if len(ratios) == len(peers) else None
        # The peer that failed might have been the fastest, so the others can show only a miss.
        found.append(min(ratios) if any(ratio < target for ratio in ratios) else row["speed-up"])
    worst(table, "speed-up over the fastest peer", target, found, len(cases))
