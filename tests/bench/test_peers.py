"""Each peer of the benchmarks computes its cell."""

from functools import partial

import pytest
import torch

from benchmarks import peers
from benchmarks.contest import Referee, as_tensor
from benchmarks.peers import libraries, runtimes, science
from benchmarks.peers.frameworks import Weights, jax_hoisted, jax_scan, loop, merged_weights
from benchmarks.suites import spellings
from benchmarks.trials import find_cell, trial_of
from stqla.measure import Shape, Trial, largest_error
from tests.catalog.trials import nudged_trial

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


@pytest.mark.parametrize("name", peers.LAYERS)
def test_each_layer_computes_its_cell(name):
    assert_computes_its_cell(loop, peers.LAYERS[name], name)


@pytest.mark.parametrize("name", peers.CHUNKED)
def test_each_chunked_layer_computes_its_cell(name):
    assert_computes_its_cell(loop, partial(peers.CHUNKED[name], chunk=CHUNK), name)


@pytest.mark.parametrize("name", peers.RECURRENCES)
def test_each_chunked_recurrence_computes_its_cell(name):
    trial = trial_of(name, Shape(11, 2, 4), backend="reference")
    work = Referee(trial).admit(partial(loop, partial(peers.RECURRENCES[name], chunk=CHUNK)))
    assert callable(work), work


# Each takes a second to compile, and the layers are the same, so a sample checks the library.
@pytest.mark.parametrize("name", ["gla", "mlstm", "mamba2"])
def test_jax_computes_the_chunked_layer(name):
    pytest.importorskip("jax")
    assert_computes_its_cell(jax_scan, partial(peers.LAYERS[name], chunk=CHUNK), name)


def test_jax_finds_the_gradient_of_a_loops_weights_after_the_loop():
    pytest.importorskip("jax")
    peer = partial(jax_hoisted, key=peers.LOOP_WEIGHTS["gru"])
    assert_computes_its_cell(peer, peers.LAYERS["gru"], "gru")


@pytest.mark.parametrize("name", sorted(libraries.PEERS.keys() - {"sru", "mingru_positive"}))
def test_each_package_computes_its_cell(name):
    referee = Referee(small_trial(name))
    for label, peer in libraries.PEERS[name].items():
        work = referee.admit(peer)
        assert callable(work), f"{label}: {work}"


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_onnx_runtime_computes_the_cell_and_carries_its_state(name):
    pytest.importorskip("onnxruntime")
    trial = small_trial(name)
    work = runtimes.onnx_runtime(trial)(None)
    found = torch.cat([as_tensor(work()[0]) for _ in range(3)])
    assert largest_error([found], [trial.rnn(trial.inputs[0].repeat(3, 1, 1))[0]]) < 1e-5


@pytest.mark.parametrize("construct", spellings.PAIRS)
def test_both_spellings_compute_the_same(construct):
    assert spellings.difference(construct, backend="reference") < 1e-5


@pytest.mark.parametrize("training", [True, False])
def test_a_package_that_differs_is_not_admitted(training):
    trial = nudged_trial("dale", Shape(5, 2, 8), consts={"sigma": 0}, backend="reference")
    referee = Referee(trial, training)
    assert callable(referee.admit(science.dale))
    assert "differs by" in referee.admit(lambda trial: science.dale(trial, alpha=0.3))
