"""Parameters, state, options and saving."""

import copy
import io
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from stqla.runtime.routine import DEVICES
from tests.nn.zoo import INITIALS, NAMES, build, close, cut, inputs


def compile_text(text, *sizes, **options):
    return stqla.compile(stqla.parse(text), *sizes, dtype=torch.float64, **options)


def test_several_axes_against_a_written_out_loop():
    rnn = build("heads")
    p, x = rnn.l0, inputs(rnn, 4, 2)
    state, ys = torch.zeros(2, 2, 3, 2).double(), []
    for x_t in x:
        q, k = ((x_t @ w.T).view(2, 2, 3) for w in (p.Wq, p.Wk))
        k = torch.einsum("goi,bgi->bgo", p.R, k).softmax(2)
        v = (x_t @ p.Wv.T).view(2, 2, 2)
        state = (-p.a.exp()).exp()[:, None, None] * state + torch.einsum("bgk,bvg->bgkv", k, v)
        ys.append(torch.einsum("bgkv,bgk->bgv", state, q).flatten(1) @ p.Wy.T)
    close(rnn(x), (torch.stack(ys), {"l0.S": state}))


def test_the_state_is_keyed_by_layer_and_holds_long_delays_oldest_first():
    rnn = build("delays", num_layers=2, bidirectional=True)
    start = rnn.initial_state(4)
    assert {key: tuple(entry.shape) for key, entry in start.items()} == {
        f"{layer}.{name}": shape
        for layer, width in [("l0", 3), ("l0_reverse", 3), ("l1", 10), ("l1_reverse", 10)]
        for name, shape in [("x", (4, 3, width)), ("h", (4, 2, 5))]
    }
    close(start["l1.h"], rnn.l1.start.expand(4, 2, 5))
    assert [entry.requires_grad for entry in start.values()] == [False, True] * 4
    x = inputs(rnn, 6, 4)
    y, state = rnn(x)
    assert y.shape == (6, 4, rnn.output_size)
    close(state["l0.x"], x[-3:].transpose(0, 1))
    close(state["l0_reverse.x"], x[:3].flip(0).transpose(0, 1))
    close(rnn(x, start), (y, state))
    close(rnn(x, {"l1.h": start["l1.h"]}), (y, state))
    close(rnn(x[:, 0], rnn.initial_state()), (y[:, 0], cut(state, 0)))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("time", [0, 1, 2])
def test_results_alias_nothing(backend, time):
    text = "cell Echo(x: H) -> y: H, z: H, w: H\n param b\n y = x\n z = y[t-1] + x[t-1]\n w = b"
    rnn = compile_text(text, 2, backend=backend)
    x, start = torch.randn(time, 1, 2).double(), rnn.initial_state(1)
    results = rnn(x, start)
    close(results[0][2], rnn.l0.b.expand(time, 1, 2))
    tensors = [t for t in tree_leaves([x, start, results, rnn.l0.b]) if t.numel()]
    assert len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)


def test_a_cell_with_no_parameters_still_follows_its_dtype_and_device():
    rnn = compile_text("cell Sum(x: H) -> h: H\n h = h[t-1] + x", 2)
    assert rnn.initial_state(1)["l0.h"].dtype == torch.float64
    assert rnn.to("meta").initial_state(1)["l0.h"].is_meta
    assert not rnn.state_dict()


def test_in_a_stack_the_other_inputs_go_to_every_layer():
    stack = build("several", num_layers=2)
    x, dt = inputs(stack, 4, 2)
    h = x
    for index, layer in enumerate([stack.l0, stack.l1]):
        single = stqla.compile(stack.cell, h.shape[2], 5, dtype=torch.float64)
        single.l0.load_state_dict(layer.state_dict())
        single.l0.gain /= 1 + index  # the cell divides by 1 + layer
        (h, total), _ = single((h, dt))
    close(stack((x, dt))[0], (h, total))


def test_trace_gives_every_equation_of_every_layer():
    rnn = build("tlstm", num_layers=2, bidirectional=True, batch_first=True)
    x = inputs(rnn, 2, 4)
    seen = rnn.trace(x, lengths=[4, 2])
    layers = ["l0", "l0_reverse", "l1", "l1_reverse"]
    assert set(seen) == {f"{layer}.{name}" for layer in layers for name in "zfoch"}
    close(seen["l0.h"], seen["l0.c"] * seen["l0.o"])
    close(seen["l0.z"][:, 0], x[:, 0] @ rnn.l0.Wz.T + rnn.l0.bz)
    close(torch.cat([seen["l1.h"], seen["l1_reverse.h"]], 2), rnn(x, lengths=[4, 2])[0])


@pytest.mark.parametrize(("rate", "kept"), [("0.25", 0.75), ("1 / (1 + layers)", 0.5), ("1", 0)])
def test_dropout_in_a_cell_rescales_and_is_off_in_eval(rate, kept):
    rnn = compile_text(f"cell Drop(x: H) -> y: H\n y = dropout(x, {rate})", 10)
    x = torch.ones(100, 10, 10, dtype=torch.float64, requires_grad=True)
    y, _ = rnn(x)
    assert (y != 0).double().mean() == pytest.approx(kept, abs=0.02)
    close(y * kept, (y != 0).double())
    close(torch.autograd.grad(y.sum(), x)[0], y)
    close(rnn.eval()(x)[0], x)


def test_dropout_acts_between_layers_and_not_after_the_last():
    rnn = compile_text("cell Next(x: H) -> y: H\n y = x + 1", 10, num_layers=2, dropout=0.5)
    x = torch.zeros(10, 10, 10).double()
    assert rnn(x)[0].unique().tolist() == [1, 3]
    assert rnn.eval()(x)[0].unique().tolist() == [2]


def test_initial_values():
    rnn = compile_text(INITIALS, 100, 64, consts={"tau": 3}, num_layers=2)
    p, eye = rnn.l0, torch.eye(64).double()
    assert 0.09 < p.W.abs().max() <= 1 / math.sqrt(100) < p.b.abs().max() <= 1 / math.sqrt(64)
    assert p.s == 0
    assert not torch.equal(p.Q, p.P)
    close((p.Q @ p.Q.T, p.I, p.R @ p.R.mT), (eye, 3 * eye, eye[:3, :3].expand(64, 3, 3)))
    close(p.A, torch.tensor([1.0, 2, 3]).double().log()[:, None].expand(3, 64))
    assert (p.n.mean().item(), p.n.std().item()) == pytest.approx((5, 0.1), abs=0.04)
    close((p.twice, rnn.l1.twice), (2 * p.n, 2 * rnn.l1.n + 1))
    assert 1 <= p.u.min() < 8 < 56 < p.u.max() <= 64
    assert [name for name, _ in rnn.named_buffers()] == ["l0.u", "l1.u"]


@pytest.mark.parametrize("name", NAMES)
def test_the_meta_device_gives_shapes_and_then_the_same_weights(name):
    torch.manual_seed(1)
    rnn, ghost = build(name), build(name, device="meta")
    x = inputs(rnn, 3, 2)
    shapes = ghost(tree_map(lambda t: t.to("meta"), x), lengths=[3, 1])
    assert tree_map(torch.Tensor.size, shapes) == tree_map(torch.Tensor.size, rnn(x))
    torch.manual_seed(1)
    ghost.to_empty(device="cpu").reset_parameters()
    close(ghost.state_dict(), rnn.state_dict())


def test_the_module_names_its_cell_verdict_and_path(monkeypatch):
    rnn = build("tlstm", num_layers=np.int64(2))
    assert "TLSTM (strong), 3, 5, num_layers=2, path='cpu kernels'" in repr(rnn)
    assert "Dense (weak), 3, 5, path='reference'" in repr(build("dense", backend="reference"))
    x = inputs(rnn, 3, 2)
    assert "Fused" in rnn(x)[0].grad_fn.name()

    monkeypatch.delitem(DEVICES, "cpu")
    x = inputs(rnn, 4, 2)
    assert rnn.path == "reference"
    assert "Fused" not in rnn(x)[0].grad_fn.name()


def through_torch_save(rnn):
    file = io.BytesIO()
    torch.save(rnn, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_safetensors(rnn):
    other = build("several", num_layers=2)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(rnn.state_dict())))
    return other


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        through_torch_save,
        through_safetensors,
    ],
)
def test_a_copy_runs_alike_and_apart(clone):
    rnn = build("several", num_layers=2)
    x = inputs(rnn, 3, 2)
    expected, other = rnn(x), clone(rnn)
    rnn.reset_parameters()
    close(other(x), expected)


@pytest.mark.parametrize("name", ["tlstm", "delays", "heads"])
def test_a_checkpoint_from_the_first_release_still_loads(name):
    golden = json.loads(Path(__file__).with_name("golden.json").read_text())[name]
    weights, x, y, state = (
        tree_map(torch.tensor, golden[part], is_leaf=lambda node: isinstance(node, list))
        for part in ("state_dict", "x", "y", "state")
    )
    rnn = stqla.compile(build(name).cell, 2, 2, num_layers=2, bidirectional=True)
    rnn.load_state_dict(weights)
    torch.testing.assert_close(rnn(x), (y, state))
