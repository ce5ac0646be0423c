"""The suites for the authors' packages and for the language's constructs."""

import pytest

from benchmarks.suites import fields, science_peers, spellings
from benchmarks.suites.peers import Referee
from benchmarks.suites.settings import Settings
from stqla.measure import Shape
from tests.catalog.trials import nudged_trial


@pytest.mark.parametrize("construct", spellings.PAIRS)
def test_both_spellings_compute_the_same(construct):
    assert spellings.difference(construct, backend="reference") < 1e-5


def test_a_field_holds_each_cell_and_their_mean_to_a_target():
    table = fields.liquid(Settings(cells=("dale",), shapes=(Shape(5, 2, 8),), seconds=0))
    [row] = table.rows
    found = [(target["target"], target["measured"]) for target in table.targets]
    assert found == [("≥ 2", row["speed-up"]), ("≥ 5", pytest.approx(row["speed-up"]))]


@pytest.mark.parametrize("training", [True, False])
def test_a_package_that_differs_is_not_admitted(training):
    trial = nudged_trial("dale", Shape(5, 2, 8), consts={"sigma": 0}, backend="reference")
    referee = Referee(trial, training)
    assert callable(referee.admit(science_peers.dale))
    assert "differs by" in referee.admit(lambda trial: science_peers.dale(trial, alpha=0.3))
