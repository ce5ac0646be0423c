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
from tests.catalog import loops

HIDDEN = 6
UNBOUNDED = ("lru.gamma", "lru.theta")  # the output needs their exponentials, which overflow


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


def compare(rnn, width, oracle, **tolerance):
    weights = {name.removeprefix("l0."): weight for name, weight in rnn.named_parameters()}
    with torch.no_grad():
        for weight in weights.values():  # equal initial values would hide a swap
            weight += 0.1 * torch.randn_like(weight)
    x = torch.randn(9, 3, width, dtype=rnn.l0.get_parameter(next(iter(weights))).dtype)
    leaves = [x.requires_grad_(), *weights.values()]
    expected, found = torch.stack(list(oracle(SimpleNamespace(**weights), x))), rnn(x)[0]
    torch.testing.assert_close(found, expected, **tolerance)
    grad = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (found, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", catalog.names())
def test_a_cell_equals_its_oracle(name, backend):
    width, sizes = HIDDEN if name == "sru" else 5, {"G": 2} if name == "slstm" else {}
    rnn = stqla.compile(name, width, HIDDEN, sizes=sizes, backend=backend, dtype=torch.float64)
    compare(rnn, width, PEERS.get(name) or getattr(loops, name), rtol=1e-9, atol=1e-10)


def test_mamba_equals_mambapy():
    # mambapy rounds A and D to float32, whatever the dtype.
    compare(stqla.compile("mamba", HIDDEN, HIDDEN), HIDDEN, mambapy)


@pytest.mark.parametrize("name", catalog.names())
def test_a_cell_is_cited_and_fits_any_width(name):
    cell = stqla.load(name)
    assert re.search(r"^#.*\b(19|20)\d\d\b", cell.text, re.MULTILINE)
    assert not cell.warnings
    assert stqla.parse(str(cell)) == cell
    for width in (1, 7):
        y, _ = stqla.compile(cell, width, width, backend="reference")(torch.randn(5, 2, width))
        assert y.shape == (5, 2, width) and y.isfinite().all()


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
    rnn, x = stqla.compile(name, HIDDEN, HIDDEN, backend=backend), torch.randn(4, 8, HIDDEN)
    for scale in (0, 1e-20, 1e2, 1e4):
        yield f"inputs of {scale}", run_with_gradients(rnn, scale * x)
    for key, weight in rnn.l0.named_parameters():
        if rnn.cell.params[key].source is None and f"{name}.{key}" not in UNBOUNDED:
            start = weight.detach().clone()
            for shift in (100, -100):
                weight.data = start + shift
                yield f"{key} moved by {shift}", run_with_gradients(rnn, x)
            weight.data = start


# The kernels run for the cells that have an exponential or a root that could overflow.
@pytest.mark.parametrize(
    "name, backend",
    [(name, "reference") for name in catalog.names()]
    + [(name, "auto") for name in ("mlstm", "slstm", "rwkv4", "rglru", "mamba2")],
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
        return (torch.stack(list(loops.mlstm(w, x))),)

    oracle.parameters = rnn.double().parameters
    for ours, theirs in zip(found, run_with_gradients(oracle, x.detach().double()), strict=True):
        assert (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max()
