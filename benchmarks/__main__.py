"""Measures stqla beside its peers and its targets, on Linux, and prints Markdown.

    pip install -e ".[bench,authors]"
    python -m benchmarks --json results.json --write    # every figure in the manual
    python -m benchmarks dense --cells lstm gru --shape 128 32 256
    python -m benchmarks compare --against ../before    # is anything over 5% slower?
    python -m benchmarks war_and_peace --text war-and-peace.txt

    pip install -e ".[test]" accelerated-scan flash-linear-attention mamba-ssm causal-conv1d
    pip install flashrnn
    python -m benchmarks gpu    # the first five of the GPU's suites, within ten minutes

Run it on a quiet machine. Progress goes to standard error. The exit status is 1 if a case fails or
is left out, or if `compare` or `check` misses its target.
"""

import argparse
import json
import platform
import re
import sys
import textwrap
import time
from contextlib import closing, suppress
from dataclasses import asdict, fields
from importlib import metadata
from pathlib import Path

import torch

from stqla import __version__
from stqla.cli.options import positive
from stqla.measure import Shape

from . import manual
from .processes import KEEP_MEMORY, Worker
from .results import MET, Results
from .runner import RunOptions, tabulate, warm_up
from .table import GPU, MANUAL, ON_REQUEST, QUICK_GPU, SUITES

PACKAGES = (
    *("torch", "jax", "sru", "minGRU-pytorch", "torchrecurrent", "mambapy"),
    *("transformers", "fla-core", "xlstm", "ncps", "snntorch", "neuralhydrology", "hydrodl2"),
    *("filterpy", "torchlpc", "scipy", "onnxruntime", "openvino"),
)
ROOT = Path(__file__).resolve().parent.parent


def parser_of_arguments():
    groups = {"By default": MANUAL, "Only if named": ON_REQUEST, "On a GPU": GPU}
    lists = (textwrap.fill(f"{title}: {', '.join(each)}.", 100) for title, each in groups.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n\n".join(lists),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="see below; benchmarks/table.py defines them")
    add("--cells", nargs="+", default=[], metavar="CELL", help="only the cases of these")
    add(
        "--shape",
        dest="shapes",
        type=positive,
        nargs=3,
        action="append",
        default=[],
        metavar=("TIME", "BATCH", "WIDTH"),
        help="in place of each suite's own shapes; may be repeated",
    )
    add("--seconds", type=float, default=RunOptions.seconds, help="of timing for each row")
    add("--thorough", action="store_true", help="every peer, cell and size; much slower")
    add("--tiny", action="store_true", help="try two cases of each suite at toy sizes, on the CPU")
    add("--json", type=Path, metavar="FILE", help="save the results here after each suite")
    add("--load", type=Path, metavar="FILE", help="earlier results: run only the named suites")
    add("--write", action="store_true", help="put the results in the README and the manual")
    add("--seed", type=int, help="for paths, which draws its cases at random")
    add("--against", type=Path, metavar="FOLDER", help="the older checkout, for compare")
    add("--text", type=Path, metavar="FILE", help="for war_and_peace and trainer to train on")
    add("--effort", type=float, default=1, help="multiplies the length of war_and_peace's runs")
    add("--jobs", type=positive, help="the cells that it trains at once (default: one a core)")
    add("--out", type=Path, metavar="FOLDER", help="keep its checkpoints and curves here")
    return parser


def mistakes(args, names):
    """Whatever is wrong with the arguments. A long run should not end with finding that out."""
    for name in names:
        if name not in SUITES:
            yield f"there is no suite {name!r}: --help lists them"
        elif name in GPU and not (args.tiny or torch.cuda.is_available()):
            yield f"{name} needs a CUDA device, and PyTorch sees none"
    known = {case.get("cell") for suite in SUITES.values() for case in suite.cases}
    yield from (f"no suite has the cell {cell!r}" for cell in args.cells if cell not in known)
    for file in filter(None, (args.load, args.text)):
        if not file.is_file():
            yield f"there is no file {file}"
    if args.json and not args.json.parent.is_dir():
        yield f"there is no folder {args.json.parent}"
    if "compare" in names and not (args.against and (args.against / "stqla").is_dir()):
        yield "compare needs --against, with the folder of another checkout"
    if "war_and_peace" in names and not args.text:
        yield "war_and_peace needs --text, with the novel"
    if args.write and (args.tiny or args.shapes or args.cells or args.thorough):
        yield "the manual describes the usual cases, so --write takes no others"


def describe_machine(gpu):
    name = platform.machine()
    with suppress(TypeError):  # ARM gives no name.
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    capability, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    hardware = f"{name} ({capability}), {threads} threads"
    if gpu:
        hardware += f", {torch.cuda.get_device_name()}"
    packages = [
        f"Python {platform.python_version()}",
        " ".join(platform.libc_ver()),
        f"stqla {__version__}",
    ]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages.append(f"{package} {metadata.version(package)}")
    return {"hardware": hardware, "threads": threads, "packages": ", ".join(packages)}


def measured(names, run, ends):
    """Each suite's name and results. `ends` limits some, in seconds from the start of the first."""
    on_cpu, start = Worker(KEEP_MEMORY, None if run.tiny else warm_up), None
    with closing(on_cpu):
        for name in names:
            print(name, file=sys.stderr, flush=True)
            if name not in GPU:
                yield name, tabulate(SUITES[name], run, on_cpu)
                continue
            start = start or time.monotonic()
            seconds = start + ends[name] - time.monotonic() if name in ends else None
            with closing(Worker(fragile=True)) as on_gpu:  # Its peers' processes end with it.
                yield name, tabulate(SUITES[name], run, on_gpu, seconds)


def main(words=None):
    parser = parser_of_arguments()
    args = parser.parse_args(words)
    ends = QUICK_GPU if "gpu" in args.suites else {}
    names = list(dict.fromkeys([*ends, *(name for name in args.suites if name != "gpu")]))
    names = names or ([] if args.load else [*MANUAL])
    for mistake in mistakes(args, names):
        parser.error(mistake)
    args.shapes = [Shape(*shape) for shape in args.shapes]
    run = RunOptions(**{f.name: vars(args)[f.name] for f in fields(RunOptions) if f.name in args})

    saved = json.loads(args.load.read_text("utf-8")) if args.load else {"suites": {}}
    if names:
        saved["machine"] = describe_machine(gpu=not args.tiny and bool(GPU.keys() & names))
    results = {name: Results(**each) for name, each in saved["suites"].items()}
    print("# Benchmarks\n\n{hardware}; {packages}.\n".format(**saved["machine"]))
    for name in results:
        if name not in names:
            print(f"## {name}\n\n{results[name]}")
    for name, found in measured(names, run, ends):
        results[name], saved["suites"][name] = found, asdict(found)
        print(f"## {name}\n\n{found}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")
    if args.write and (kept := manual.write(ROOT, results, saved["machine"])):
        print(f"These have no new figures, and stay as they were: {', '.join(kept)}.")

    failed = [name for name, found in results.items() if not _passes(name, found)]
    if failed:
        print(f"These suites failed: {', '.join(failed)}. See their notes.", file=sys.stderr)
    return int(bool(failed))


def _passes(name, results):
    met = all(target["met"] == MET for target in results.targets)
    return not results.failures and (met or not SUITES[name].strict)


if __name__ == "__main__":
    sys.exit(main())
