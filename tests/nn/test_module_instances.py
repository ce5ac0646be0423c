"""The parameters and states of cells that call cells, and the newer initial values."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import stqla
from tests.nn.zoo import close, gradients, loss

NESTED = """
cell Leak(x: H) -> h: H
  param a: H = uniform(0.2, 0.8)
  buffer k: H = 1 + index(H)
  h = a * h[t-1] + k * x

cell Block(x: X) -> y: H
  param W
  inner = Leak(W @ x)
  y = tanh(inner)

cell Outer(x: X) -> y: H
  param b
  u = Block(x)
  y = u + b
"""


def build(**options):
    return stqla.compile(stqla.parse(NESTED), 3, 4, dtype=torch.float64, **options)


def outer(layer, x):
    h, ys = 0, []
    for x_t in x:
        h = layer.u.inner.a * h + layer.u.inner.k * (x_t @ layer.u.W.T)
        ys.append(h.tanh() + layer.b)
    return torch.stack(ys), h


@pytest.fixture(scope="module", autouse=True)
def kernels_stay_loaded():
    yield build()


def test_names_are_dotted():
    rnn, x = build(), torch.randn(5, 2, 3).double()
    assert {*rnn.state_dict()} == {"l0.b", "l0.u.W", "l0.u.inner.a", "l0.u.inner.k"}
    (y, state), (expected, h) = rnn(x), outer(rnn.l0, x)
    close((y, state), (expected, {"l0.u.inner.h": h}))
    close(gradients(loss(y), rnn), gradients(loss(expected), rnn))
    close(rnn.trace(x)["l0.u.inner.h"][-1], h)
    assert "a: (4,), k: (4,)" in repr(rnn)


def test_swapped_parameters_are_read():
    rnn, other, x = build(), build(), torch.randn(5, 2, 3).double()
    rnn(x)
    close(torch.func.functional_call(rnn, other.state_dict(), x)[0], outer(other.l0, x)[0])
    rnn.l0.u = other.l0.u
    close(rnn(x)[0], outer(rnn.l0, x)[0])
    parametrize.register_parametrization(rnn.l0.u.inner, "a", nn.Sigmoid())
    close(rnn(x)[0], outer(rnn.l0, x)[0])


def test_pruning_follows_the_weight():
    rnn, x = build(), torch.randn(5, 2, 3).double()
    prune.l1_unstructured(rnn.l0.u, "W", 0.5)
    with torch.no_grad():
        rnn.l0.u.W_orig.mul_(2)
    y, _ = rnn(x)
    close(rnn.l0.u.W, rnn.l0.u.W_orig * rnn.l0.u.W_mask)
    close(y, outer(rnn.l0, x)[0])


def test_copies_are_apart_and_name_no_class_of_ours():
    rnn, x = build(), torch.randn(5, 2, 3).double()
    stored, expected = pickle.dumps(rnn), outer(rnn.l0, x)[0]
    assert b"stqla.nn" not in stored
    copies = copy.deepcopy(rnn), pickle.loads(stored)
    rnn.reset_parameters()
    assert not torch.equal(rnn(x)[0], expected)
    close([each(x)[0] for each in copies], [expected] * 2)


@pytest.mark.slow
def test_they_compile_and_export():
    rnn, x = build(), torch.randn(5, 2, 3).double()
    expected = outer(rnn.l0, x)[0]
    y, _ = torch.compile(rnn, fullgraph=True, backend="aot_eager")(x)
    close((y, gradients(loss(y), rnn)), (expected, gradients(loss(expected), rnn)))
    close(torch.export.export(rnn, (x,)).module()(x)[0], expected)
    torch.compiler.reset()


def test_each_layer_has_the_states_of_its_own_count():
    text = """
        def smooth(v) = (v + v[t-1]) / 2
        cell C(x: H) -> y: H
          const n = 1 + layer
          y = iterate(smooth, x, n)
    """
    rnn = stqla.compile(stqla.parse(text), 3, num_layers=2, backend="reference")
    expected = x = torch.randn(6, 2, 3)
    for _ in range(3):
        expected = (expected + torch.cat([0 * x[:1], expected[:-1]])) / 2
    head, state = rnn(x[:2], rnn.initial_state(2))
    assert [key[:2] for key in state] == ["l0", "l1", "l1"]
    tail, _ = pickle.loads(pickle.dumps(rnn))(x[2:], state)
    torch.testing.assert_close(torch.cat([head, tail]), expected)
    assert [*rnn.trace(x)] == ["l0.y", "l1.y"]


def test_initial_values():
    text = """
        def square(v) = v * v
        cell C(x: X) -> y: H
          size N = 3
          size M = 3
          param A: complex (H, N) = complex(-0.5, pi * index(N))
          param E: complex (H, N) = conj(exp(A / 2)) * 2
          param r: (H, N) = abs(E) + imag(A)
          param one: complex H = 1
          param z: complex H = complex(normal(0, 1), normal(0, 1))
          param B: complex X -> H
          param P: (N, M) = 2 * identity
          param e: N = elu(index(N) - 1, 2) + leaky_relu(-index(N)) + clamp(index(N), 0.5, 1)
          param s: H = square(normal(0, 1))
          y = real(sum(A * E * r, N) * one * z * B @ x) * s * sum(P * e, N, M)
    """
    p, n = stqla.compile(stqla.parse(text), 100, 400, dtype=torch.float64).l0, torch.arange(3.0)
    A = (-0.5 + 1j * math.pi * n.double()).expand(400, 3)
    E = (A / 2).exp().conj() * 2
    close([torch.view_as_complex(each) for each in (p.A, p.E, p.one)], [A, E, 1 + 0 * A[:, 0]])
    close((p.r, p.P), (E.abs() + A.imag, 2 * torch.eye(3).double()))
    close(p.e, torch.tensor([2 * math.expm1(-1) + 0.5, 0.99, 1.98], dtype=torch.float64))
    assert abs(torch.corrcoef(p.z.T)[0, 1]) < 0.2 and p.s.min() >= 0
    assert p.B.shape == (400, 100, 2)
    assert all(0.099 < part.abs().max() <= 0.1 for part in p.B.unbind(-1))
