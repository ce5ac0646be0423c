"""Static inputs on the GPU, against a plain loop."""

import pytest
import torch

import stqla
from stqla.runtime.cuda import forcing
from tests.nn.test_module_statics import build, by_rows, data


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 32])
def test_a_dense_loop(device, window):
    rnn, xs, lengths = build(), data(time=70), [70, 0, 33]
    exact = build()
    exact.load_state_dict(rnn.state_dict())
    with forcing(window=window):
        (h, _), _ = rnn.to(device)([x.to(device) for x in xs], lengths=lengths)
        found = h.cpu(), torch.autograd.grad(h.sin().sum(), xs)
    h = by_rows(exact.l0, xs, lengths)[0]
    torch.testing.assert_close(found, (h, torch.autograd.grad(h.sin().sum(), xs)))


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_a_scan(device, split):
    cell = stqla.parse("cell C(x: H, s: H static) -> h\n h = sigmoid(s) * h[t-1] + x")
    rnn, (x, *_) = stqla.compile(cell, 3, device=device, dtype=torch.float64), data(time=70)
    s, h, hs = torch.randn(3, 3).double().requires_grad_(), 0, []
    for x_t in x:
        hs.append(h := s.sigmoid() * h + x_t)
    with forcing(split=split):
        found = rnn((x.to(device), s.to(device)))[0].cpu()
        gradients = torch.autograd.grad(found.sin().sum(), (x, s))
    h = torch.stack(hs)
    torch.testing.assert_close((found, gradients), (h, torch.autograd.grad(h.sin().sum(), (x, s))))
