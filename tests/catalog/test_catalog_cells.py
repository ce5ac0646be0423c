"""Every catalog cell gives the values and gradients of an implementation that shares no code."""

import re
from types import SimpleNamespace

import pytest
import torch
import torchrecurrent
from mambapy.mamba import MambaBlock, MambaConfig
from torch.func import functional_call

import stqla
from stqla import catalog
from stqla.measure import Shape, Trial
from tests.catalog import loops
from tests.catalog.trials import HEAVY, SIZES, nudged_trial

HIDDEN = 6
# The output needs their exponentials or powers, which overflow, or else they are covariances.
UNBOUNDED = {"lru.gamma", "lru.theta", "s4d.log_dt", "s4d.log_A_real", "biquad.sos"}
UNBOUNDED |= {"kalman.Q", "kalman.R"}
EQUAL_WIDTHS = ("allpole", "biquad", "residual", "s4d", "sru", "xlstm")


def stack(w, prefix, gates):
    return torch.cat([getattr(w, prefix + gate) for gate in gates])


def classical(kind, gates):
    def run(w, xs):
        names = {"weight_ih": "Wi", "weight_hh": "Wh", "bias_ih": "bi", "bias_hh": "bh"}
        weights = {f"{name}_l0": stack(w, prefix, gates) for name, prefix in names.items()}
        return functional_call(kind(xs.shape[-1], HIDDEN).double(), weights, xs)[0]

    return run


def typed(kind):
    def run(w, xs):
        names = {"weight_ih": "W", "weight_hh": "V", "bias_ih": "b"}
        weights = {f"cells.0.{name}": stack(w, prefix, "zfo") for name, prefix in names.items()}
        return functional_call(kind(xs.shape[-1], HIDDEN).double(), weights, xs)[0]

    return run


def trnn(w, xs):
    weights = {
        "cells.0.weight_ih": torch.cat([w.W, w.V]),
        "cells.0.bias_ih": torch.cat([torch.zeros_like(w.b), w.b]),
    }
    return functional_call(torchrecurrent.TRNN(xs.shape[-1], HIDDEN).double(), weights, xs)[0]


def mambapy(w, xs):
    weights = {
        "in_proj.weight": torch.cat([w.Wp, w.Wz]),
        "conv1d.weight": torch.stack([w.k3, w.k2, w.k1, w.k0], -1)[:, None],
        "conv1d.bias": w.bk,
        "x_proj.weight": torch.cat([w.Wr, w.WB, w.WC]),
        "dt_proj.weight": w.Wdt,
        "dt_proj.bias": w.bdt,
        "A_log": w.A_log,
        "D": w.D,
        "out_proj.weight": w.Wy,
    }
    block = MambaBlock(MambaConfig(HIDDEN, 1, dt_rank=8))
    return functional_call(block, weights, xs.transpose(0, 1)).transpose(0, 1)


PEERS = {
    "rnn": classical(torch.nn.RNN, "h"),
    "lstm": classical(torch.nn.LSTM, "ifgo"),
    "gru": classical(torch.nn.GRU, "rzn"),
    "trnn": trnn,
    "tlstm": typed(torchrecurrent.TLSTM),
    "tgru": typed(torchrecurrent.TGRU),
}


def compare(trial, oracle, **tolerance):
    rnn, inputs = trial.rnn, tuple(trial.inputs)
    w = SimpleNamespace(**rnn.l0.state_dict(keep_vars=True), sizes=SimpleNamespace(**trial.sizes))
    if "noise" in trial.cell.equations:
        torch.manual_seed(1)
        w.noise = rnn.trace(inputs)["l0.noise"].detach()
    torch.manual_seed(1)
    found, expected = rnn(inputs)[0], torch.stack(list(oracle(w, *inputs)))
    found = torch.cat(found, -1) if isinstance(found, tuple) else found
    torch.testing.assert_close(found, expected, **tolerance)
    leaves, grad = [*inputs, *rnn.parameters()], torch.cat(trial.seeds, -1)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (found, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


def on_both_backends(names):
    yield from ((name, "reference") for name in names)
    for name in names:
        yield pytest.param(name, "auto", marks=[pytest.mark.slow] * (name in HEAVY))


@pytest.mark.parametrize("name, backend", list(on_both_backends(catalog.names())))
def test_a_cell_equals_its_oracle(name, backend):
    sizes = SIZES.get(name, {}) | ({} if name in (*EQUAL_WIDTHS, "hbv") else {"X": 5})
    # The longer runs pass the end of a mini-batch, or of a window.
    shape = Shape(19 if name in ("ttt_linear", "hbv") else 9, 3, HIDDEN)
    trial = nudged_trial(name, shape, sizes, backend=backend, dtype=torch.float64)
    assert (trial.rnn.path == "reference") == (backend == "reference")
    compare(trial, PEERS.get(name) or loops.find(name), rtol=1e-9, atol=1e-10)


def test_mamba_equals_mambapy():
    # mambapy rounds A and D to float32, whatever the dtype.
    compare(nudged_trial("mamba", Shape(9, 3, HIDDEN)), mambapy)


@pytest.mark.parametrize("name", catalog.names())
def test_a_cell_is_cited_and_fits_any_width(name):
    cell = stqla.load(name)
    assert re.search(r"^#.*\b(19|20)\d\d\b", cell.text, re.MULTILINE)
    assert not cell.warnings
    assert stqla.parse(str(cell)) == cell
    for width in (1, 7):
        trial = Trial(cell, Shape(5, 2, width), backend="reference")
        y = trial.train()[0][0]
        assert y.shape == (5, 2, 1 if name == "hbv" else width) and y.isfinite().all()
        stqla.compile(cell, 3 if name == "hbv" else width, width, device="meta")


def test_dales_noise_has_the_stated_size_and_its_neurons_keep_their_signs():
    rnn = stqla.compile("dale", 1, 10, backend="reference")
    noise = rnn.trace(torch.zeros(50, 20, 1))["l0.noise"]
    assert noise.std().item() == pytest.approx(0.4**0.5 * 0.15, rel=0.03)

    def step(r):
        return rnn.step(torch.zeros(1, 1), {"l0.r": r[None], "l0.v": torch.zeros(1, 10)})[1]["l0.v"]

    signs = torch.autograd.functional.jacobian(step, torch.ones(10))[0].sign()
    assert torch.equal(signs, torch.tensor([1] * 8 + [-1] * 2) * (1 - torch.eye(10)))


def test_mclstm_loses_no_mass():
    trial = nudged_trial("mclstm", Shape(30, 2, 16), backend="reference", dtype=torch.float64)
    h, state = trial.rnn(tuple(trial.inputs))
    torch.testing.assert_close(h.sum((0, 2)) + state["l0.c"].sum(1), trial.inputs[1].sum((0, 2)))


def test_ealstm_starts_as_in_neuralhydrology():
    w = stqla.compile("ealstm", 4, HIDDEN, consts={"forget_bias": 3}).l0
    assert torch.equal(w.Wh, torch.eye(HIDDEN).repeat(1, 3))
    assert w.b.tolist() == [3] * HIDDEN + [0] * 2 * HIDDEN
    torch.testing.assert_close(w.Wx @ w.Wx.T, torch.eye(4))


@pytest.mark.parametrize("name", ["rnn", "lstm", "gru"])
def test_the_classical_cells_start_as_in_pytorch(name):
    for weight in stqla.compile(name, 4, 100).parameters():
        assert 0.09 < weight.abs().max() <= 0.1


def run_with_gradients(rnn, x):
    y = rnn(x.requires_grad_())[0]
    grad = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view_as(y)
    return y, *torch.autograd.grad(y, [x, *rnn.parameters()], grad)


def at_extremes(name, backend):
    """Outputs and gradients for inputs of every size, and for each vector pushed far either way."""
    torch.manual_seed(0)
    trial = Trial(stqla.load(name), Shape(4, 8, HIDDEN), backend=backend)

    def results():
        values, slopes = trial.train()
        return *values[: len(trial.seeds)], *slopes

    x = trial.inputs[0].detach().clone()
    for scale in (0, 1e-20, 1e2, 1e4, 1):
        trial.inputs[0].data = scale * x
        yield f"inputs of {scale}", results()
    for key, weight in trial.rnn.l0.named_parameters():
        if trial.cell.params[key].source is None and f"{name}.{key}" not in UNBOUNDED:
            start = weight.detach().clone()
            for shift in (100, -100):
                weight.data = start + shift
                yield f"{key} moved by {shift}", results()
            weight.data = start


@pytest.mark.slow
# The kernels run for the cells that have an exponential or a root that could overflow.
@pytest.mark.parametrize(
    "name, backend",
    [(name, "reference") for name in catalog.names()]
    + [(name, "auto") for name in ("mlstm", "slstm", "rwkv4", "rglru", "mamba2")]
    + [pytest.param(name, "auto", marks=pytest.mark.slow) for name in (*HEAVY, "gated_deltanet")],
)
def test_values_and_gradients_stay_finite(name, backend):
    for case, results in at_extremes(name, backend):
        assert all(result.isfinite().all() for result in results), case


def test_mlstm_is_right_where_its_stabiliser_would_overflow():
    rnn = stqla.compile("mlstm", HIDDEN, HIDDEN)
    x = 200 * torch.randn(4, 8, HIDDEN)
    assert rnn.trace(x)["l0.m"].min() < -89  # exp(89) is infinite in float32
    found = run_with_gradients(rnn, x)

    # In float64 the paper's equations need no stabiliser at this size.
    def oracle(x):
        w = SimpleNamespace(**dict(rnn.l0.named_parameters()))
        return (torch.stack(list(loops.find("mlstm")(w, x))),)

    oracle.parameters = rnn.double().parameters
    for ours, theirs in zip(found, run_with_gradients(oracle, x.detach().double()), strict=True):
        assert (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max()
