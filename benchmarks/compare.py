"""Times stqla alone, to show whether a change has made anything more than 5% slower.

    python benchmarks/compare.py record ../before=old.json .=new.json
    python benchmarks/compare.py show old.json new.json

Each checkout runs in a process of its own. They take turns at every case, so that a busy moment on
the host falls on both, and a case that looks slower gets more rounds. Recording two checkouts also
shows them. The exit status is 1 if a case is slower.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from suites.changes import changes, verdict
from suites.processes import CACHE, KEEP_MEMORY

ROUNDS, MOST_ROUNDS = 5, 15


def call(function, *args):
    """Runs in a worker, which imports the stqla of its own checkout."""
    return getattr(import_module("suites.cases"), function)(*args)


def use_checkout(folder):
    sys.path.insert(0, str(folder))
    if not Path(found := call("location")).is_relative_to(folder):
        raise ImportError(f"stqla came from {found}, and not from {folder}")


def time_case(workers, case):
    """A list of seconds for each worker."""
    for prepared in [worker.submit(call, "prepare", *case) for worker in workers]:
        prepared.result()
    times = {worker: [] for worker in workers}
    for done in range(1, MOST_ROUNDS + 1):
        for worker in workers if done % 2 else reversed(workers):
            times[worker].append(worker.submit(call, "burst").result())
        first, *others = times.values()
        if done >= ROUNDS and all(verdict(first, other) == "ok" for other in others):
            break
    return times.values()


def record(checkouts, cells):
    os.environ.update(KEEP_MEMORY | {CACHE: "off"})
    context, results = multiprocessing.get_context("spawn"), [{} for _ in checkouts]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, context, use_checkout, (folder,)))
            for folder, _ in checkouts
        ]
        cases, *_ = [each.result() for each in [w.submit(call, "cases", cells) for w in workers]]
        if not cases:
            sys.exit(f"No case times {', '.join(cells)}.")
        for label, case in cases.items():
            print(label, file=sys.stderr, flush=True)
            found = time_case(workers, case)
            for (_, file), result, times in zip(checkouts, results, found, strict=True):
                result[label] = times
                file.write_text(json.dumps(result, indent=1) + "\n")


def show(old, new):
    table = changes(json.loads(old.read_text()), json.loads(new.read_text()))
    print(table)
    return int(any(target["measured"] for target in table.targets))


def checkout(text):
    folder, _, file = text.partition("=")
    if not (file and Path(folder, "stqla").is_dir()):
        raise argparse.ArgumentTypeError(f"expected a checkout of stqla, = and a file: {text!r}")
    return Path(folder).resolve(), Path(file)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="time one checkout or several")
    recording.add_argument("checkouts", type=checkout, nargs="+", metavar="FOLDER=FILE")
    recording.add_argument("--cells", nargs="+", default=[], metavar="CELL", help="only these")
    showing = commands.add_parser("show", help="compare two records")
    showing.add_argument("files", type=Path, nargs=2, metavar="FILE")
    args = parser.parse_args()
    if args.command == "show":
        return show(*args.files)
    record(args.checkouts, args.cells)
    return show(*(file for _, file in args.checkouts)) if len(args.checkouts) == 2 else 0


if __name__ == "__main__":
    sys.exit(main())
