import json
import subprocess
import sys
import xml.etree.ElementTree as ET
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch

import stqla
from benchmarks.suites import alone, chart, chunks, compiling, delays, libraries, manual, rivals
from benchmarks.suites.changes import changes
from benchmarks.suites.peers import (
    Referee,
    Weights,
    as_tensor,
    jax_hoisted,
    jax_scan,
    loop,
    merged_weights,
)
from benchmarks.suites.settings import Settings, find_cell
from benchmarks.suites.strong_layers import trnn
from benchmarks.suites.tables import Table
from stqla.measure import Shape, Trial, largest_error

ROOT = Path(__file__).parents[2]
TINY = Settings(cells=("trnn",), shapes=(Shape(5, 2, 8),), seconds=0)
SIZES = {"G": 2, "K": 3, "V": 3, "N": 5, "R": 2}
CHUNK = 4  # so that eleven steps make two whole chunks and part of a third


def small_trial(name):
    torch.manual_seed(0)
    cell = find_cell(name)
    sizes = {space: size for space, size in SIZES.items() if space in cell.sizes}
    trial = Trial(cell, Shape(11, 2, 8), sizes, backend="reference")
    with torch.no_grad():  # Weights that start at 0 or 1 would hide a slip.
        for weight in trial.rnn.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return trial


def assert_computes_its_cell(peer, layer, name):
    trial = small_trial(name)
    found = [as_tensor(each) for each in peer(layer, trial)(trial.seeds[0])()]

    twin = trial.reference(dtype=torch.float64)
    (y, *_), slopes = twin.train()
    inputs = len(twin.inputs)
    weights = Weights(twin)  # It merges the weights' gradients as it would the weights.
    weights.stored = dict(zip(dict(twin.rnn.l0.named_parameters()), slopes[inputs:], strict=True))
    exact = [y, *slopes[:inputs], *(weights[key] for key in merged_weights(layer, trial))]
    assert largest_error(found, exact) < 2e-5


@pytest.mark.parametrize("name", rivals.LAYERS)
def test_each_layer_computes_its_cell(name):
    assert_computes_its_cell(loop, rivals.LAYERS[name], name)


@pytest.mark.parametrize("name", rivals.CHUNKED)
def test_each_chunked_layer_computes_its_cell(name):
    assert_computes_its_cell(loop, partial(rivals.CHUNKED[name], chunk=CHUNK), name)


@pytest.mark.parametrize("name", chunks.RECURRENCES)
def test_each_chunked_recurrence_computes_its_cell(name):
    trial = chunks.trial_of(name, Shape(11, 2, 4), backend="reference")
    work = Referee(trial).admit(partial(loop, partial(chunks.RECURRENCES[name], chunk=CHUNK)))
    assert callable(work), work


# Each takes a second to compile, and the layers are the same, so a sample checks the library.
@pytest.mark.parametrize("name", ["gla", "mlstm", "mamba2"])
def test_jax_computes_the_chunked_layer(name):
    pytest.importorskip("jax")
    assert_computes_its_cell(jax_scan, partial(rivals.LAYERS[name], chunk=CHUNK), name)


def test_jax_finds_the_gradient_of_a_loops_weights_after_the_loop():
    pytest.importorskip("jax")
    peer = partial(jax_hoisted, key=rivals.LOOP_WEIGHTS["gru"])
    assert_computes_its_cell(peer, rivals.LAYERS["gru"], "gru")


@pytest.mark.parametrize("name", sorted(libraries.PEERS.keys() - {"sru", "mingru_positive"}))
def test_each_package_computes_its_cell(name):
    referee = Referee(small_trial(name))
    for label, peer in libraries.PEERS[name].items():
        work = referee.admit(peer)
        assert callable(work), f"{label}: {work}"


def absent(trial):
    import a_package_that_is_absent  # noqa: F401


def test_peers_that_differ_or_are_absent_are_reported_and_not_timed():
    peers = {
        "right": partial(loop, trnn),
        "wrong value": partial(loop, lambda xp, w, x: trnn(xp, w, x) + 0.01),
        "wrong gradient": partial(loop, lambda xp, w, x: trnn(xp, w, x) + x - x.detach()),
        "absent": absent,
    }
    table = Table("Title", "Method")
    [row] = rivals.contest(table, TINY, "trnn", TINY.shapes, peers)
    assert row["fastest peer"] == "right" and "other peers, ms" not in row
    assert row["speed-up"] == pytest.approx(row["its ms"] / row["stqla, ms"])
    value, gradient, missing = table.notes
    assert "differs by" in value and "differs by" in gradient and "not installed" in missing


def test_options_cover_every_mode_and_list_the_worst_first(monkeypatch):
    monkeypatch.setattr(alone, "OPTIONS", ("lengths", "resets"))
    table = alone.reference(TINY)
    assert {row["mode"] for row in table.rows} == set(alone.MODES)
    assert {row["option"] for row in table.rows} == {"", "lengths", "resets"}
    assert table.rows[0]["speed-up"] == min(target["measured"] for target in table.targets)


@pytest.mark.parametrize("kind", compiling.KINDS)
def test_a_large_cell_is_of_its_kind(kind):
    cell = stqla.parse(compiling.large_cell(kind, 6))
    assert 6 < len(cell.equations) <= 9
    loops = 1 if "on a loop" in kind else 0 if "off a loop" in kind else 3 if "other" in kind else 6
    assert len(stqla.check(cell).loops) == loops


def test_the_cost_of_a_step_leaves_out_the_cost_of_a_call(monkeypatch):
    monkeypatch.setattr(delays, "timed", lambda works, _: {key: 7 + 2e-9 * key for key in works})
    costs = delays._costs("y", 8, 1000, 0)
    assert costs["Inference, ns a step"] == pytest.approx(2)
    assert costs["A call of one step, µs"] == pytest.approx(7e6)


def test_a_loss_is_told_from_noise():
    old = dict.fromkeys(["same", "busy", "lucky", "worse", "gone"], (1.0, 2.0, 1.0))
    new = {"same": [1.04, 2, 1], "busy": [1, 2, 9], "lucky": [1, 3, 2], "worse": [1.1, 2.2, 1.1]}
    table = changes(old, new)
    verdicts = {row["case"]: row["verdict"] for row in table.rows}
    assert verdicts == {"same": "ok", "busy": "ok", "lucky": "unclear", "worse": "slower"}
    assert table.rows[0]["case"] == "worse"
    assert [target["measured"] for target in table.targets] == [1, 1]


@pytest.mark.parametrize("seconds, status", [(1.04, 0), (1.06, 1)])
def test_comparing_two_records_fails_on_a_loss(tmp_path, seconds, status):
    for name, time in ("old", 1), ("new", seconds):
        (tmp_path / name).write_text(json.dumps({"a case": [time] * 3}))
    command = [sys.executable, ROOT / "benchmarks/compare.py", "show", "old", "new"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and "a case" in done.stdout


def test_results_go_into_the_manual_without_their_targets(tmp_path):
    def table(*cases):
        return Table("", "", [{"cell": cell, "speed-up": ratio} for cell, ratio in cases])

    tables = {
        "dense": table(("lstm", 0.5), ("lstm", 2.0), ("gru", 3.0)),
        "strong": table(("trnn", 2.0), ("sru", 8.0)),
        "matrix": table(("gla", 5.0)),
    }
    tables["matrix"].at_least("an ambition", 9, 5)
    (tmp_path / "docs").mkdir()
    for page in manual.PAGES:
        (tmp_path / page).write_bytes((ROOT / page).read_bytes())
    for machine in "An abacus.", "A slide rule.":
        manual.write(tmp_path, tables, machine, 2)

    readme = " ".join((tmp_path / "README.md").read_text("utf-8").split())
    assert "1.0× the speed for LSTM, 3.0× for GRU, 4.0× for strong" in readme
    assert "from 0.5× to 8.0×" in readme
    page = (tmp_path / "docs/performance.md").read_text("utf-8")
    assert "A slide rule." in page and "| gla  | 5.00" in page and "## Delays" in page
    assert "abacus" not in page and "ambition" not in page


def test_a_table_judges_its_targets_and_survives_json():
    table = Table("Title", "Method", [{"shape": Shape(1, 2, 3), "others": {"a": 1.5}}])
    table.at_least("speed", 2, 1.5)
    table.at_most("memory", 2, 1.5)
    table.at_least("unknown", 2, None)
    assert [target["met"] for target in table.targets] == ["**no**", "yes", "not measured"]
    assert "| (1, 2, 3) | a 1.50 |" in str(table)
    assert str(Table(**json.loads(json.dumps(asdict(table))))) == str(table)


def test_the_chart_shows_the_geometric_mean(tmp_path):
    rows = [{"cell": "gru", "fastest peer": "nn.GRU", "speed-up": ratio} for ratio in (2, 8)]
    chart.draw({"dense": Table("", "", rows)}, "a machine", path := tmp_path / "speed.svg")
    assert ET.parse(path).getroot().tag.endswith("svg")
    assert "gru" in path.read_text("utf-8") and "4.0×" in path.read_text("utf-8")
