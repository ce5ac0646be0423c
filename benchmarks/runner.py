"""What a suite is, and the loop that takes one through its cases."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import inf
from pathlib import Path

import torch

from stqla.measure import Shape

from .processes import WorkerError
from .results import Goal, Results, show

TINY = Shape(6, 2, 16)
CASE_SECONDS = 180  # A usual case that takes longer has hung.
HEAP_BYTES = 3 << 30
SPREAD_SECONDS = 20


@dataclass(frozen=True)
class RunOptions:
    """What the command line asks for. A measurement also leaves its notes here."""

    cells: Sequence[str] = ()  # if any, only these
    shapes: Sequence[Shape] = ()  # if any, these in place of each suite's own
    seconds: float = 0.5  # of timing for each row, unless two rounds take longer
    thorough: bool = False
    tiny: bool = False  # tries the suites at toy sizes, and measures nothing real
    seed: int | None = None  # in place of a suite's own
    against: Path | None = None  # another checkout
    text: Path | None = None  # to train on
    effort: float = 1
    jobs: int | None = None
    out: Path | None = None
    deadline: float = inf  # of the suite, by `time.monotonic`
    notes: list[str] = field(default_factory=list)

    def note(self, text):
        self.notes.append(text)


@dataclass(frozen=True)
class Suite:
    """`measure(run, **case)` gives a row, or a list of rows: a dict of figures by their names."""

    about: str
    cases: list[dict]
    measure: Callable
    targets: Sequence[Goal] = ()
    seconds: float | None = None  # for all its cases, in place of `CASE_SECONDS` for each
    strict: bool = False  # whether the command fails unless every target is met


def grid(**keys):
    """A case for each combination. A list gives a key's values, and anything else its only one.

    Cases with `rare=True` run only in a thorough run, or if their cell is named and has no others.
    """
    values = (each if isinstance(each, list) else [each] for each in keys.values())
    return [dict(zip(keys, chosen, strict=True)) for chosen in product(*values)]


def chosen_cases(cases, run):
    usual = {case.get("cell") for case in cases if not case.get("rare")}
    found = []
    for case in map(dict, cases):
        named = case.get("cell") in run.cells
        if case.pop("rare", False) and not (run.thorough or (named and case["cell"] not in usual)):
            continue
        if run.cells and "cell" in case and not named:
            continue
        if "seed" in case and run.seed is not None:
            case["seed"] = run.seed
        if "shape" not in case:
            found.append(case)
            continue
        own = Shape(*map(min, case["shape"], TINY)) if run.tiny else case["shape"]
        found += [case | {"shape": shape} for shape in run.shapes or [own]]
    found = list({repr(case): case for case in found}.values())
    if run.tiny and not (run.thorough or run.cells):
        del found[1:-1]
    return found


def tabulate(suite, run, worker=None, seconds=None):
    """The suite's results, from the worker's process if there is one, within `seconds` if given.

    A case that fails or is left out keeps a row with no figures, so that it meets no target.
    """
    start, seconds = time.monotonic(), seconds or suite.seconds
    run, results = replace(run, deadline=start + (seconds or inf)), Results(suite.about)
    patient = seconds or run.thorough or run.shapes
    left = chosen_cases(suite.cases, run)
    while left and (spare := run.deadline - time.monotonic()) > 0:
        case = left.pop(0)
        label = ", ".join(filter(None, map(show, case.values())))
        print(" ", label or "...", file=sys.stderr, flush=True)
        limit = CASE_SECONDS if not patient else spare if spare < inf else None
        try:
            work = partial(_measure, suite.measure, run, case)
            rows, notes = worker.call(work, limit=limit) if worker else work()
        except (WorkerError, TimeoutError) as error:
            rows, notes = [case], [f"failed: {error}"]
            results.failures += 1
            if isinstance(error, TimeoutError):  # The later cases would probably hang too.
                run = replace(run, deadline=-inf)
        results.rows += rows
        results.notes += [f"{label}: {note}" if label else note for note in notes]
    if left:
        results.rows += left
        results.failures += len(left)
        results.notes.append(f"Out of time: {len(left)} cases were left out.")
    results.targets = [line for target in suite.targets for line in target.judge(results.rows)]
    results.notes.append(f"The suite took {time.monotonic() - start:.0f} s.")
    return results


def warm_up():
    """Readies a new process for timing.

    A heap that still grew would charge its page faults to the first calls. And on an idle machine,
    some Linux kernels keep all threads on one core until they have been busy for some seconds.
    """
    bytearray(HEAP_BYTES)
    x, end = torch.randn(1024, 1024), time.monotonic() + SPREAD_SECONDS
    while torch.get_num_threads() > 1 and (start := time.monotonic()) < end:
        before = time.process_time()
        for _ in range(10):
            x @ x
        if time.process_time() - before > 1.7 * (time.monotonic() - start):
            return


def _measure(measure, run, case):
    torch.manual_seed(0)
    run = replace(run, notes=[])
    found = measure(run, **case)
    return [case | row for row in ([found] if isinstance(found, dict) else found)], run.notes
