"""Static inputs, against plain loops."""

import copy
import io
import pickle
from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stqla
from stqla import compiler
from stqla.compiler import Task
from stqla.runtime.routine import Mode
from stqla.schedule.signature import Role
from stqla.step.lower import Precision
from stqla.targets.cpu import target as cpu
from tests.nn.zoo import close, gradients, loss

# The gate and the start are static work. `U` is read both there and at each step.
ENTITY = """
cell Entity(x: X, s: S static, dt: scalar, gain: scalar static) -> h: H, gate: H
  param W, V, b
  param U, Q: S -> H
  param R: X -> S
  init h = tanh(Q @ s) + gain
  gate = sigmoid(U @ s + b)
  h = gate * tanh(W @ x + Q @ s + V @ h[t-1]) + gain * dt * h[t-6] / 4 + U @ (s * R @ x)
"""


def entity(p, x, s, dt, gain):
    """One sequence with no batch, from its start."""
    past, gate = [torch.tanh(p.Q @ s) + gain] * 6, torch.sigmoid(p.U @ s + p.b)
    for x_t, dt_t in zip(x, dt, strict=True):
        new = torch.tanh(p.W @ x_t + p.Q @ s + p.V @ past[-1])
        past.append(gate * new + gain * dt_t * past[-6] / 4 + p.U @ (s * (p.R @ x_t)))
    return torch.stack(past)[6:], torch.stack(past[-6:])


def build(**options):
    options = {"dtype": torch.float64, "sizes": {"S": 2}, **options}
    return stqla.compile(stqla.parse(ENTITY), 3, 5, **options)


def data(time=9, batch=3):
    shapes = (time, batch, 3), (batch, 2), (time, batch, 1), (batch, 1)
    return tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)


def by_rows(layer, xs, lengths=None, reset=None, reverse=False):
    """The first output and the final state, with each segment run alone."""
    x, s, dt, gain = xs
    time, batch, _ = x.shape
    y, finals = x.new_zeros(time, batch, 5), []
    for row in range(batch):
        end = time if lengths is None else lengths[row]
        cuts = [0, *(t for t in range(1, end) if reset is not None and reset[t, row]), end]
        segments = [[*range(a, b)] for a, b in pairwise(cuts)]
        for steps in [each[::-1] for each in segments[::-1]] if reverse else segments:
            y[steps, row], final = entity(layer, x[steps, row], s[row], dt[steps, row], gain[row])
        finals.append(final)
    return y, torch.stack(finals)


def agree(found, expected, rnn, xs):
    close(found, expected)
    close(gradients(loss(found), rnn, xs), gradients(loss(expected), rnn, xs))


@pytest.fixture(scope="module", autouse=True)
def kernels_stay_loaded():
    yield build()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_values_and_gradients(backend):
    rnn, xs = build(backend=backend), data()
    (h, gate), state = rnn(xs)
    fixed = torch.sigmoid(xs[1] @ rnn.l0.U.T + rnn.l0.b).expand(9, 3, 5)
    agree((h, state["l0.h"], gate), (*by_rows(rnn.l0, xs), fixed), rnn, xs)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_lengths_resets_and_both_directions(backend):
    rnn, xs = build(bidirectional=True, batch_first=True, backend=backend), data()
    lengths, reset = [9, 0, 7], torch.zeros(9, 3, dtype=torch.bool)
    reset[2, 0] = reset[5, 2] = reset[8, 2] = True
    x, s, dt, gain = xs
    (h, _), state = rnn((x.transpose(0, 1), s, dt.transpose(0, 1), gain), None, lengths, reset.T)
    ahead, last = by_rows(rnn.l0, xs, lengths, reset)
    back, first = by_rows(rnn.l0_reverse, xs, lengths, reset, reverse=True)
    found = h.transpose(0, 1), state["l0.h"], state["l0_reverse.h"]
    agree(found, (torch.cat([ahead, back], 2), last, first), rnn, xs)


def test_steps_chunks_and_unbatched_input():
    rnn, (x, s, dt, gain) = build(), (xs := data())
    expected = by_rows(rnn.l0, xs)
    assert rnn.initial_state(3) == {}
    (head, _), state = rnn((x[:7], s, dt[:7], gain), rnn.initial_state(3))
    steps = []
    for t in (7, 8):
        (h, _), state = rnn.step({"gain": gain, "x": x[t], "dt": dt[t], "s": s}, state)
        steps.append(h)
    agree((torch.cat([head, torch.stack(steps)]), state["l0.h"]), expected, rnn, xs)
    close(rnn((x[:, 1], s[1], dt[:, 1], gain[1]))[0][0], expected[0][:, 1])
    close(rnn.step((x[0, 1], s[1], dt[0, 1], gain[1]))[0][0], expected[0][0, 1])
    close(rnn((x[:0], s, dt[:0], gain))[1]["l0.h"], by_rows(rnn.l0, xs, [0, 0, 0])[1])


def test_rows_keep_their_order_beside_a_packed_sequence():
    rnn, (x, s, dt, gain), lengths = build(backend="reference"), (xs := data()), [4, 9, 6]
    x, dt = (pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, dt))
    (h, _), state = rnn((x, s, dt, gain))
    close((pad_packed_sequence(h)[0], state["l0.h"]), by_rows(rnn.l0, xs, lengths))


def test_every_layer_reads_them():
    rnn, xs = build(num_layers=2, backend="reference"), data()
    below, _ = by_rows(rnn.l0, xs)
    close(rnn.trace(xs)["l1.h"], by_rows(rnn.l1, (below, *xs[1:]))[0])


def test_only_an_init_may_read_them():
    cell = stqla.parse("cell C(x: H, s: H static) -> h\n init h = 2 * s\n h = h[t-1] + x")
    rnn = stqla.compile(cell, 3, dtype=torch.float64)
    x, s = data()[0], torch.randn(3, 3).double().requires_grad_()
    agree(rnn((x, s))[0], 2 * s + x.cumsum(0), rnn, (x, s))


def test_static_work_is_off_the_steps_and_its_gradient_has_no_time_axis():
    lowering = build().l0._routine.variant(Mode(), Precision()).lowering
    prelude, main = compiler.staged_programs(lowering)
    products = [
        sorted(t.matrix.label.name for v in each.values if v.op == "matmul" for t in v.terms)
        for each in (prelude, main)
    ]
    assert products == [["Q", "U"], ["R", "U", "V", "W"]]
    assert "sigmoid" not in {value.op for value in main.values}
    writes = compiler.plan(main, cpu, Task(False, *main.differentiable)).signature.writes
    assert [port.name for port in writes if port.role is Role.SEQUENCE] == ["x", "dt"]


def test_some_gradients_alone():
    rnn, (x, s, dt, gain) = build().requires_grad_(False), data()
    xs = x.detach(), s, dt.detach(), gain.detach()
    found, expected = rnn(xs)[0][0], by_rows(rnn.l0, xs)[0]
    close(torch.autograd.grad(loss(found), s), torch.autograd.grad(loss(expected), s))


def test_second_derivatives_and_function_transforms():
    rnn, xs = build(), data(time=3)

    def curvature(run):
        [slope] = torch.autograd.grad(loss(run(xs)), xs[1], create_graph=True)
        return gradients(loss(slope), rnn, xs)

    close(curvature(lambda xs: rnn(xs)[0][0]), curvature(lambda xs: by_rows(rnn.l0, xs)[0]))
    mapped = torch.vmap(lambda *row: rnn(row)[0][0], in_dims=(1, 0, 1, 0), out_dims=1)
    close(mapped(*xs), by_rows(rnn.l0, xs)[0])


@pytest.mark.slow
def test_an_export_takes_them_as_they_are_given():
    rnn, (time, batch) = build(), torch.export.dims("time", "batch")
    shapes = [({0: time, 1: batch}, {0: batch}) * 2]
    program, file = torch.export.export(rnn, (data(),), dynamic_shapes=shapes), io.BytesIO()
    assert str(program.graph).count("stqla.forward") == 1
    torch.export.save(program, file)
    loaded, xs = torch.export.load(file).module(), data(time=4, batch=2)
    found, expected = loaded(xs)[0][0], by_rows(rnn.l0, xs)[0]
    close(found, expected)
    close(torch.autograd.grad(loss(found), xs), torch.autograd.grad(loss(expected), xs))


def test_copies():
    rnn, xs = build(), data()
    for other in (copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))):
        close(other(xs), rnn(xs))


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    rnn, xs, reset = build(), data(), torch.rand(9, 3) < 0.3
    (h, _), state = torch.compile(rnn, fullgraph=True, backend="aot_eager")(xs, reset=reset)
    agree((h, state["l0.h"]), by_rows(rnn.l0, xs, reset=reset), rnn, xs)
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_static_input_keeps_its_dtype(autocast):
    text = "cell C(x: X, s: H static) -> y: H\n param W\n c = c[t-1] + s * s\n y = c + W @ x"
    rnn = stqla.compile(stqla.parse(text), 3, 4, dtype=None if autocast else torch.bfloat16)
    x, s = torch.randn(50, 2, 3).bfloat16(), torch.rand(2, 4, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        y, state = rnn((x, s))
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(state["l0.c"], 50 * s * s)
    torch.testing.assert_close(torch.autograd.grad(state["l0.c"].sum(), s)[0], 100 * s)


@pytest.mark.parametrize("with_state", [False, True])
def test_a_wrong_shape_is_named(with_state):
    rnn, (x, s, dt, gain) = build(), data()
    state = {"l0.h": torch.zeros(3, 6, 5).double()} if with_state else None
    for bad in (s.expand(9, 3, 2), s[:2], s[0]):
        with pytest.raises(ValueError, match=r"expected input s to have shape \(3, 2\)"):
            rnn((x, bad, dt, gain), state)
