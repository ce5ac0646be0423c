"""Measures stqla on a Linux machine's CPU, and prints Markdown.

    pip install -e ".[bench,authors]"
    python benchmarks/cpu.py --json results.json --write    # every figure in the manual
    python benchmarks/cpu.py dense --cells lstm gru --shape 128 32 256

Shapes are (time, batch, width). Run it on a quiet machine. Progress goes to standard error.
"""

import argparse
import json
import platform
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path
from time import perf_counter

from suites.processes import restart_keeping_memory
from suites.tables import Table

# The module that holds each suite. Child processes import this file, and should not load them all.
MANUAL_SUITES = {
    **dict.fromkeys(["dense", "strong", "matrix", "tlstm", "autocast"], "rivals"),
    **dict.fromkeys(["language", "liquid", "hydrology", "filters"], "fields"),
    **dict.fromkeys(["steps", "masks"], "calls"),
    **dict.fromkeys(["streams", "wide_streams"], "streams"),
    **dict.fromkeys(["plain_c", "microcontroller"], "plain_c"),
    **dict.fromkeys(["small_inference", "small_training"], "small_loops"),
    **dict.fromkeys(["memory", "dropped"], "memory"),
    **dict.fromkeys(["startup", "compiling"], "compiling"),
    **{name: name for name in ("chunks", "exported", "spellings", "delays", "checking")},
    "machines": "machines",
}
SUITES = MANUAL_SUITES | dict.fromkeys(["reference", "scaling"], "alone")
SUITES |= {"floor": "floor", "matrix_scaling": "chunks", "launches": "launches"}
PACKAGES = (
    *("stqla", "torch", "jax", "sru", "minGRU-pytorch", "torchrecurrent", "mambapy"),
    *("transformers", "fla-core", "xlstm", "ncps", "snntorch", "neuralhydrology", "hydrodl2"),
    *("filterpy", "torchlpc", "scipy", "onnxruntime", "openvino"),
)
HEAP_BYTES = 3 << 30
ROOT = Path(__file__).resolve().parent.parent


def arguments():
    from suites.settings import Settings, cell_names

    from stqla.cli.options import positive
    from stqla.measure import Shape

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: the manual's)")
    add("--cells", nargs="+", default=[], metavar="CELL", help="for suites that have several")
    add(
        "--shape",
        type=positive,
        nargs=3,
        action="append",
        default=[],
        metavar=("TIME", "BATCH", "WIDTH"),
        help="in place of each suite's own shapes; may be repeated",
    )
    add("--seconds", type=float, default=Settings.seconds, help="of timing for each row")
    add("--thorough", action="store_true", help="every peer, cell and size; much slower")
    add("--tiny", action="store_true", help="try the suites at toy sizes")
    add("--json", type=Path, metavar="FILE", help="write the results here after each suite")
    add("--load", type=Path, metavar="FILE", help="earlier results: run only the named suites")
    add("--write", action="store_true", help="put the results in the README and the manual")
    args = parser.parse_args()
    for given, known in (args.suites, list(SUITES)), (args.cells, cell_names()):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    if args.write and (args.tiny or args.shape or args.cells):
        parser.error("the manual describes the usual cells and shapes, so --write takes no others")
    shapes = tuple(Shape(*shape) for shape in args.shape)
    return args, Settings(tuple(args.cells), shapes, args.seconds, args.thorough, args.tiny)


def machine():
    import torch

    name = platform.machine()
    with suppress(TypeError):  # ARM gives no name.
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    packages = [f"Python {platform.python_version()}", " ".join(platform.libc_ver())]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages.append(f"{package} {metadata.version(package)}")
    return {
        "processor": f"{name} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "packages": ", ".join(packages),
    }


def run(name, settings):
    import torch

    torch.manual_seed(0)
    start = perf_counter()
    table = getattr(import_module(f"suites.{SUITES[name]}"), name)(settings)
    table.note(f"The suite took {perf_counter() - start:.0f} s.")
    return table


def main():
    args, settings = arguments()
    from suites import chart, manual

    results = json.loads(args.load.read_text()) if args.load else machine() | {"suites": {}}
    hardware = "{processor}, {threads} threads".format(**results)
    described = f"{hardware}; {results['packages']}."
    print(f"# CPU benchmarks\n\n{described}\n", flush=True)

    if not args.tiny:  # A heap that still grew would charge its page faults to the first calls.
        bytearray(HEAP_BYTES)
    tables = {name: Table(**fields) for name, fields in results["suites"].items()}
    chosen, failed = args.suites or ([] if args.load else MANUAL_SUITES), []
    for name in SUITES:
        if name in chosen:
            try:
                tables[name] = run(name, settings)
            except Exception:  # One broken suite must not cost the whole run.
                traceback.print_exc()
                failed.append(name)
                continue
            results["suites"][name] = asdict(tables[name])
        if name in tables:
            print(tables[name], flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    if headline := manual.headline(tables, results["threads"]):
        print(headline)
    elif args.write:
        print("The README and the chart stay as they are: dense, strong or matrix is incomplete.")
    if args.write:
        manual.write(ROOT, tables, described, results["threads"])
        if headline:
            chart.draw(tables, hardware, ROOT / "docs/speed.svg")
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    restart_keeping_memory()
    main()
