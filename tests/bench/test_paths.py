"""The suite that times every interface against the reference, on cases drawn from a seed."""

import pytest

from benchmarks.runner import RunOptions
from benchmarks.suites import paths


def test_a_seed_settles_the_models_and_takes_each_cell_in_turn():
    names = ["rnn", "echo", "gla"]
    first, again, other = (
        [paths.draw_model(seed, index, names) for index in range(3)] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(model.cell for model in first) == sorted(names)


def test_a_slower_case_is_the_worst_and_is_noted(monkeypatch):
    def time_case(subject, case):
        return {"stqla": 1, "reference": 0.5 if case[:2] == ("`step`", True) else 4}

    monkeypatch.setattr(paths, "time_case", time_case)
    rows = paths.paths(run := RunOptions(cells=["rnn"], tiny=True), seed=0)
    slower = [(row["interface"], row["mode"], row["worst"]) for row in rows if row["mean"] < 1]
    assert slower == [("`step`", "training", 0.5)]
    assert len(run.notes) == 2 and all("is at 0.50×" in note for note in run.notes)


@pytest.mark.slow
@pytest.mark.parametrize("option", paths.OPTIONS)
def test_each_option_runs_with_a_static_input(option):
    subject = paths.Subject(paths.Model("fixed", 4, 4, option))
    for interface in "Whole sequences", "`PackedSequence`":
        times = paths.time_case(subject, paths.Case(interface, True, 3, 2))
        assert 0 < times["stqla"] < float("inf") and 0 < times["reference"] < float("inf")
