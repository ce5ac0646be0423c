"""Cells give the values and gradients of their authors' packages, from the `authors` extra."""

from functools import partial

import pytest
import torch

from benchmarks.peers import filters, language, science
from stqla.measure import Shape, gradients, largest_error
from tests.catalog.trials import SIZES, nudged_trial

pytestmark = pytest.mark.slow

WIDTH = 6
TOLERANCE = 1e-4  # Most of the packages compute in float32, whatever they are given.
WITH_GRADIENTS = {
    **language.PEERS,
    **science.LIQUID,
    **science.HYDROLOGY,
    **filters.TRAINING,
    "rwkv7": language.PEERS["rwkv7"] | {"rwkv": language.rwkv7_of_its_authors},
}


def trial_for(name, **options):
    # `neuralhydrology`'s MC-LSTM mixes its rows. Some chunked forms take only whole chunks.
    shape = Shape(
        {"kda": 64, "rwkv7": 64, "xlstm": 256}.get(name, 70), 1 if name == "mclstm" else 2, WIDTH
    )
    consts = {"sigma": 0} if name == "dale" else None
    return nudged_trial(name, shape, SIZES.get(name), consts=consts, **options)


def results_of(peer, trial, seed):
    try:
        return list(peer(trial)(seed)())
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")


@pytest.mark.parametrize(
    "name, label", [(name, label) for name, peers in WITH_GRADIENTS.items() for label in peers]
)
def test_values_and_gradients(name, label):
    trial = trial_for(name)
    expected = results_of(WITH_GRADIENTS[name][label], trial, trial.seeds[0])
    values, slopes = trial.train()
    assert largest_error(values[:1], expected[:1]) < TOLERANCE
    assert largest_error(slopes, expected[1:]) < TOLERANCE


@pytest.mark.parametrize(
    "name, peer, output",
    [
        ("biquad", filters.sosfilt, 0),
        ("kalman", filters.kalman, 0),
        ("kalman", partial(filters.kalman, likelihood=True), 1),
    ],
    ids=["SciPy", "filterpy's mean", "filterpy's likelihood"],
)
def test_values_and_finite_differences(name, peer, output):
    """These packages have no gradients, so each tensor is moved a little in one direction."""
    trial, step = trial_for(name, dtype=torch.float64), 1e-6
    y, seed = trial.train()[0][output], trial.seeds[output]
    torch.testing.assert_close([y], results_of(peer, trial, None))

    leaves = [*trial.inputs, *trial.rnn.parameters()]
    ys = trial.rnn(tuple(trial.inputs))[0]
    slopes = gradients([ys[output] if isinstance(ys, tuple) else ys], [seed], leaves)
    for leaf, slope in zip(leaves, slopes, strict=True):
        start, direction, losses = leaf.detach().clone(), torch.randn_like(leaf), []
        for moved in start + step * direction, start - step * direction:
            leaf.data = moved
            losses.append((results_of(peer, trial, None)[0] * seed).sum().item())
        leaf.data = start
        expected = (losses[0] - losses[1]) / (2 * step)
        assert (slope * direction).sum().item() == pytest.approx(expected, rel=1e-5)
