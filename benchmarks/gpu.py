"""Checks the CUDA kernels on a GPU, times them beside their peers, and prints Markdown.

    pip install -e ".[test]" accelerated-scan flash-linear-attention mamba-ssm causal-conv1d
    pip install flashrnn
    python benchmarks/gpu.py
    python benchmarks/gpu.py bandwidth cudnn --json results.json

Shapes are (time, batch, width). Each suite stops when its share of ten minutes is spent, and says
what it left out; one that runs alone has more time. Those of dense loops and of linear memories
compile many kernels and may take half an hour each, so they run only if named. `--dry-run` tries
this script on the CPU at toy sizes, and measures nothing real.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from suites import gpu_loops, gpu_memories, gpu_scans
from suites.gpu_bench import Bench
from suites.tables import Table


def check(bench):
    table = Table("Correctness", "The quick tests marked `gpu`: results against float64.")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow"]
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


# Each suite, and the second of the run by which it must end.
SUITES = {
    check: 210,
    gpu_scans.bandwidth: 240,
    gpu_scans.layers: 320,
    gpu_memories.graphs: 360,
    gpu_scans.scans: 540,
}
LONG_SUITES = (
    *(gpu_loops.cudnn, gpu_loops.flashrnn, gpu_loops.invented),
    *(gpu_memories.recurrences, gpu_memories.blocks, gpu_memories.mamba),
)
LONG_SECONDS = 1800
# The whole work of each peer's process.
PEERS = {
    **{
        name: partial(each.time_peer, name)
        for each in (gpu_scans, gpu_loops)
        for name in each.PEERS
    },
    gpu_memories.PEER: gpu_memories.time_peer,
}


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
    if args.peer:
        return PEERS[args.peer[0]](Bench(args.dry_run, 0), args.peer[1])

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
