"""The benchmarks' command, runner and targets, and the way of their results into the manual."""

import json
import os
import re
import shutil
import time
import xml.etree.ElementTree as ET
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

import stqla
from benchmarks import __main__ as command
from benchmarks import contest, manual
from benchmarks.peers.frameworks import loop
from benchmarks.peers.strong_layers import trnn
from benchmarks.processes import KEEP_MEMORY, Worker, WorkerError
from benchmarks.results import Results, at_least, at_most
from benchmarks.runner import RunOptions, Suite, chosen_cases, grid, tabulate
from benchmarks.suites import calls, compare, compiling, launches, layers
from benchmarks.table import MANUAL, SUITES
from benchmarks.trials import trial_of
from stqla.measure import Shape, largest_error

ROOT = Path(__file__).parents[2]
SMALL = Shape(5, 2, 8)
QUICK = RunOptions(shapes=[SMALL], seconds=0)


def faked(name, measure, **options):
    """The results of a suite's own cases and targets, with another measurement."""
    return tabulate(replace(SUITES[name], measure=measure), RunOptions(**options))


def verdicts(results):
    return [target["met"] for target in results.targets]


def test_peers_that_differ_or_are_absent_are_reported_and_not_timed():
    peers = {
        "right": partial(loop, trnn),
        "wrong value": partial(loop, lambda xp, w, x: trnn(xp, w, x) + 0.01),
        "wrong gradient": partial(loop, lambda xp, w, x: trnn(xp, w, x) + x - x.detach()),
        "absent": lambda trial: import_module("a_package_that_is_absent"),
    }
    suite = Suite("", grid(cell="trnn", shape=SMALL), partial(contest.contest, lambda *_: peers))
    results = tabulate(suite, QUICK)
    [row] = results.rows
    assert row["peer"] == "right" and "others, ms" not in row
    assert row["speed-up"] == pytest.approx(row["peer, ms"] / row["stqla, ms"])
    value, gradient, missing, _ = results.notes
    assert "differs by" in value and "differs by" in gradient and "not installed" in missing


@pytest.mark.parametrize("thorough", [False, True])
def test_a_hopeless_peer_skips_the_later_shapes(monkeypatch, thorough):
    seconds = {"stqla": 1, "fast": 2, "near": 3, "hopeless": 5, "PyTorch loop": 9}
    monkeypatch.setattr(contest, "race", lambda works, *_: {name: seconds[name] for name in works})
    monkeypatch.setattr(contest, "_hopeless", {})
    peers = dict.fromkeys([*seconds][1:], partial(loop, trnn))
    measure = partial(contest.contest, lambda *_: peers)
    suite = Suite("", grid(cell="trnn", shape=[SMALL, SMALL._replace(time=3)]), measure)
    first, second = tabulate(suite, RunOptions(thorough=thorough)).rows
    assert first["speed-up"] == second["speed-up"] == 2
    assert [*first["others, ms"]] == ["near", "hopeless", "PyTorch loop"]
    assert [*second["others, ms"]] == ["near", *["hopeless"] * thorough, "PyTorch loop"]


@pytest.mark.parametrize(
    "options, chosen",
    [
        ({}, "a90 a70 b90"),
        ({"thorough": True}, "a90 a70 b90 a3 c3"),
        ({"cells": ["a", "c"]}, "a90 a70 c3"),
        ({"shapes": [SMALL]}, "a8 b8"),
        ({"tiny": True, "thorough": True}, "a16 b16 a3 c3"),
    ],
)
def test_options_choose_the_cases(options, chosen):
    cases = grid(cell="a", shape=[Shape(1, 1, 90), Shape(1, 1, 70)])
    cases += grid(cell="b", shape=Shape(1, 1, 90))
    cases += grid(cell=["a", "c"], shape=Shape(1, 1, 3), rare=True)
    found = chosen_cases(cases, RunOptions(**options))
    assert [f"{case['cell']}{case['shape'].width}" for case in found] == chosen.split()


def test_a_seed_replaces_a_suites_own():
    cases = grid(seed=3) + grid(cell="a")
    assert chosen_cases(cases, RunOptions(seed=0)) == [{"seed": 0}, {"cell": "a"}]


@pytest.mark.parametrize(
    "ratios, each, mean",
    [
        ([3, 12], "yes", "yes"),
        ([3, 4], "yes", "**no**"),
        ([1, 100], "**no**", "yes"),
        ([9, None], "not measured", "not measured"),
        ([1, None], "**no**", "not measured"),
    ],
)
def test_one_case_can_miss_a_target_but_only_all_can_meet_it(ratios, each, mean):
    rows = [{"speed-up": ratio} if ratio else {} for ratio in ratios]
    lines = at_least("speed-up", each=2, mean=5).judge(rows)
    assert [line["met"] for line in lines] == [mean, each]


def test_a_target_chooses_and_groups_its_rows():
    rows = grid(cell=["a", "b"], shape=[Shape(1, 1, 8), Shape(1, 1, 64)])
    rows = [row | {"ms": ms} for row, ms in zip(rows, [1, 9, 3, 9], strict=True)]
    lines = at_most("ms", 2, by="cell", width=range(1, 9)).judge(rows)
    assert [(line["measured"], line["met"]) for line in lines] == [(1, "yes"), (3, "**no**")]
    assert not [*at_most("ms", 2, cell="c").judge(rows)]


def test_a_field_holds_each_cell_and_their_mean_to_a_target():
    results = tabulate(SUITES["liquid"], replace(QUICK, cells=["dale"]))
    [row] = results.rows
    found = [(target["target"], target["measured"]) for target in results.targets]
    assert found == [("≥ 5", pytest.approx(row["speed-up"])), ("≥ 2", row["speed-up"])]


def test_each_option_meets_the_reference_in_some_mode():
    suite = SUITES["reference"]
    cases = [case for case in suite.cases if case["option"] in ("", "lengths", "resets")]
    results = tabulate(replace(suite, cases=cases), replace(QUICK, cells=["trnn"]))
    assert {row["mode"] for row in results.rows} == {"training", "inference", "step"}
    assert {row["option"] for row in results.rows} == {"", "lengths", "resets"}
    worst = min(row["speed-up"] for row in results.rows)
    assert worst == min(target["measured"] for target in results.targets)


@pytest.mark.parametrize("kind", compiling.KINDS)
def test_a_large_cell_is_of_its_kind(kind):
    cell = stqla.parse(compiling.large_cell(kind, 6))
    assert 6 < len(cell.equations) <= 9
    loops = 1 if "on a loop" in kind else 0 if "off a loop" in kind else 3 if "other" in kind else 6
    assert len(stqla.check(cell).loops) == loops


def test_the_cost_of_a_step_leaves_out_the_cost_of_a_call(monkeypatch):
    monkeypatch.setattr(calls, "_echo", lambda rnn, x, seed=None: lambda: 7 + 2e-9 * len(x))
    monkeypatch.setattr(calls, "timed", lambda works, _: {k: work() for k, work in works.items()})
    [costs] = calls._delay_costs(QUICK, "y", [8], 1000)
    assert costs["inference, ns"] == pytest.approx(2)
    assert costs["a call of one step, µs"] == pytest.approx(7e6)


@pytest.mark.slow
def test_the_stepwise_twin_of_a_memory_takes_no_chunks():
    """Chunks and steps round differently."""
    trial = trial_of("gla_core", Shape(1024, 2, 256), head=128)
    in_chunks, by_steps = trial.train()[1], layers._stepwise(trial)["steps"]()[1]
    assert 0 < largest_error(in_chunks, by_steps) < 1e-4


@pytest.mark.slow
def test_the_idle_device_counts_the_launches_and_the_products():
    counts = launches.counts_of("mingru", "inference")
    assert counts["launches"] > 0 and counts["products"] > 0


@pytest.mark.parametrize(
    "new, verdict",
    [([1.04, 2, 1], "ok"), ([1, 2, 9], "ok"), ([1, 3, 2], "unclear"), ([1.1, 2.2, 1.1], "slower")],
)
def test_a_loss_is_told_from_noise(new, verdict):
    row = compare.change([1, 2, 1], new)
    assert row["verdict"] == verdict
    assert (verdicts(faked("compare", lambda run, **_: row))[-1] == "yes") == (verdict != "slower")


def test_a_worker_outlives_an_exception_and_is_replaced_after_a_crash_or_a_hang():
    with closing(Worker(KEEP_MEMORY)) as worker:
        first = worker.call(os.getpid)
        assert first != os.getpid() and worker.call(os.getenv, "MALLOC_MMAP_MAX_") is None
        with pytest.raises(WorkerError, match="ModuleNotFoundError: No module named 'absent'"):
            worker.call(import_module, "absent")
        assert worker.call(os.getpid) == first
        with pytest.raises(WorkerError, match="exit status 9"):
            worker.call(os._exit, 9)
        with pytest.raises(TimeoutError):
            worker.call(time.sleep, 600, limit=0.01)
        assert worker.call(os.getpid) != first


def test_a_fragile_worker_is_replaced_after_an_exception():
    with closing(Worker(fragile=True)) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError):
            worker.call(int, "x")
        assert worker.call(os.getpid) != first


class Inline:
    """A worker that makes its calls here."""

    def __init__(self, *_, **__):
        self.close = lambda: None

    def call(self, work, limit):
        return work()


@pytest.mark.parametrize("error, measured", [(WorkerError, [0, 2]), (TimeoutError, [0])])
def test_a_failure_costs_its_case_and_a_hang_the_rest_of_its_suite(
    monkeypatch, tmp_path, capsys, error, measured
):
    def measure(run, n):
        if n == 1:
            raise error("the cause")
        return {"ms": 1.0}

    monkeypatch.setattr(command, "Worker", Inline)
    monkeypatch.setitem(SUITES, "bad", Suite("", grid(n=[0, 1, 2]), measure, [at_most("ms", 2)]))
    monkeypatch.setitem(SUITES, "good", Suite("", grid(n=0), measure, [at_most("ms", 0.5)]))
    file = tmp_path / "results.json"
    assert command.main(["bad", "good", "--json", str(file)]) == 1
    bad, good = (Results(**each) for each in json.loads(file.read_text())["suites"].values())
    assert [row["n"] for row in bad.rows if "ms" in row] == measured and len(bad.rows) == 3
    assert verdicts(bad) == ["not measured"] and "1: failed: the cause" in bad.notes
    assert verdicts(good) == ["**no**"] and "failed: bad." in capsys.readouterr().err


@pytest.mark.parametrize("ratio, status", [(1.04, 0), (1.06, 1)])
def test_a_comparison_fails_on_a_loss(tmp_path, capsys, ratio, status):
    results = faked("compare", lambda run, **_: compare.change([1] * 3, [ratio] * 3))
    saved = {"machine": {"hardware": "", "packages": ""}, "suites": {"compare": asdict(results)}}
    (file := tmp_path / "results.json").write_text(json.dumps(saved))
    assert command.main(["--load", str(file)]) == status
    assert str(results) in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, cause",
    [
        ("dence", "no suite 'dence'"),
        ("dense --cells lsmt", "cell 'lsmt'"),
        ("compare", "--against"),
        ("war_and_peace", "--text"),
        ("--load absent.json", "no file"),
        ("--tiny --write", "usual cases"),
    ],
)
def test_mistakes_are_named_before_anything_runs(capsys, words, cause):
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert cause in capsys.readouterr().err


def test_results_go_into_the_manual_without_their_targets(tmp_path):
    def measure(run, cell, shape):
        ratio = {"lstm": shape.width / 512, "gru": 3.0}.get(cell, 4.0)
        return {"stqla, ms": 7.0, "peer": f"JAX, chunks of {shape.width}", "speed-up": ratio}

    results = {name: faked(name, measure) for name in ("dense", "strong", "matrix")}
    (tmp_path / "docs").mkdir()
    for page in manual.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    for name in "An abacus", "A slide rule":
        kept = manual.write(tmp_path, results, {"hardware": name, "threads": 3, "packages": "none"})

    readme, page, c, chart = (
        " ".join((tmp_path / name).read_text("utf-8").split())
        for name in (*manual.PAGES, manual.CHART)
    )
    assert "1.0× the speed for LSTM, 3.0× for GRU, 4.0× for strong" in readme
    assert "3 CPU threads. Single cases range from 0.5× to 4.0×" in readme
    assert "| `lstm` | 7.00 ms, 0.50× | 7.00 ms, 1.00× | 7.00 ms, 2.00× | JAX |" in page
    assert "A slide rule" in page and "abacus" not in page and "≥" not in page
    assert "dense" not in kept and "delays" in kept and "<!-- microcontroller --> | Cell" in c
    assert ET.parse(tmp_path / manual.CHART).getroot().tag.endswith("svg") and "3.0×" in chart


def test_the_readme_gives_a_range_only_if_every_case_has_a_peer():
    names = "small_training", "language", "liquid", "hydrology", "streams"
    results = {name: faked(name, lambda run, cell, **_: {"speed-up": len(cell)}) for name in names}
    assert "| the same | 3.0× to 9.0× |" in " ".join(manual.other_work(results).split())
    del results["hydrology"].rows[0]["speed-up"]
    assert manual.other_work(results) is None


def test_the_manual_has_a_place_for_each_suites_figures():
    pages = "".join((ROOT / page).read_text("utf-8") for page in manual.PAGES)
    marked = set(re.findall(r"<!-- (\w+) -->", pages)) - {"end", "machine", "headline"}
    assert marked == manual.BLOCKS.keys()
    assert MANUAL.keys() - marked == {"language", "liquid", "hydrology"}  # These share a table.
