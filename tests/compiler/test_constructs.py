"""Each construct's values, states and gradients, against a plain loop over rows and steps."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import stqla
from tests.compiler.constructs import CASES

STEPS = 10
LENGTHS = [STEPS, 6, 0]


def compiled(text, backend="reference", **options):
    return stqla.compile(stqla.parse(text), 4, 6, backend=backend, dtype=torch.float64, **options)


def plain_row(case, rnn, xs, resets, state):
    """The outputs and the final state of one row."""
    cell, given = rnn.cell, dict(rnn.l0.named_parameters())
    p = SimpleNamespace(
        **{n: torch.view_as_complex(v) if cell.params[n].complex else v for n, v in given.items()}
    )
    held, ys = {}, []
    for name in cell.delays:
        is_complex = name in cell.equations and cell.equations[name].expr.complex
        entry = state[f"l0.{name}"]
        entry = torch.view_as_complex(entry) if is_complex else entry
        axes = cell.inputs[name] if name in cell.inputs else cell.equations[name].axes
        held[name] = list(entry) if entry.dim() > len(axes) else [entry]
    for x, reset in zip(xs, resets, strict=False):
        for name, steps in held.items() if reset else ():
            steps[:] = [case.starts(p).get(name, 0) + torch.zeros_like(steps[0])] * len(steps)
        now = case.step(p, x, lambda name, k=1: held[name][-k])
        for name, steps in held.items():
            steps[:] = [*steps[1:], now[name]]
        ys.append(now["y"])
    finals = {f"l0.{name}": torch.stack(steps) for name, steps in held.items()}
    finals = {key: torch.view_as_real(v) if v.is_complex() else v for key, v in finals.items()}
    ys += [torch.zeros(6).double()] * (STEPS - len(xs))
    return torch.stack(ys), {key: v.reshape(state[key].shape) for key, v in finals.items()}


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("flags", [False, True], ids=["plain", "padded and reset"])
@pytest.mark.parametrize("name", CASES)
def test_a_construct_means_what_a_plain_loop_does(name, flags, backend):
    torch.manual_seed(0)
    case, rnn = CASES[name], compiled(CASES[name].text, backend)
    for parameter in rnn.parameters():
        parameter.data.uniform_(-0.5, 0.5)
    lengths = LENGTHS if flags else [STEPS] * 3
    x, reset = torch.randn(STEPS, 3, 4).double(), torch.zeros(STEPS, 3, dtype=torch.bool)
    x[1:3] = x[0]  # So some entries of a window tie.
    state = {key: v + torch.rand_like(v) / 8 for key, v in rnn.initial_state(3).items()}
    for row, length in enumerate(lengths):
        x[length:, row] = torch.nan
    reset[4, 0] = reset[0, 1] = reset[8, 1] = flags
    leaves = [x.requires_grad_(), *(v.requires_grad_() for v in state.values()), *rnn.parameters()]

    y, final = rnn(x, state, **{"lengths": lengths, "reset": reset} if flags else {})
    rows = [
        plain_row(case, rnn, x[:n, i], reset[:, i], {key: v[i] for key, v in state.items()})
        for i, n in enumerate(lengths)
    ]
    got = [y, *final.values()]
    expected = [torch.stack([ys for ys, _ in rows], 1)]
    expected += [torch.stack([ends[key] for _, ends in rows]) for key in final]
    assert_close(got, expected, rtol=1e-9, atol=1e-9)
    seeds = list(map(torch.randn_like, got))
    gradients = (torch.autograd.grad(results, leaves, seeds) for results in (got, expected))
    assert_close(*gradients, rtol=1e-9, atol=1e-9)


def test_a_singular_system_spoils_only_its_own_row_even_in_second_derivatives():
    rnn = compiled(
        """cell C(x: X) -> y: H
        size Y = X
        S: (X, Y) = x * identity
        y: H = sum(solve(S, 1 + 0 * x, X -> Y)) + logdet(S, X, Y)"""
    )
    x = torch.rand(1, 2, 4).double() + 1
    x[0, 0, 2] = 0
    y = rnn(x.requires_grad_())[0]
    (first,) = torch.autograd.grad(y[..., 0].sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert not y[0, 0].isfinite().any()
    v = x[0, 1]
    assert_close(y[0, 1, 0], (1 / v + v.log()).sum())
    assert_close(second[0, 1], 2 / v**3 - 1 / v**2)


def test_a_state_in_parts_restarts_from_a_value_of_its_own_row():
    rnn = compiled(
        """cell C(x: X, c: X static) -> y: H
        size Z = H + X
        param W: X -> Z
        init s = W @ c
        u, v = split(s[t-1], H, X)
        s: Z = [u * sum(v), x]
        y = u * sum(v)"""
    )
    x, c = torch.randn(3, 2, 4).double(), torch.randn(2, 4).double()
    y = rnn((x, c), reset=torch.tensor([[False] * 2, [False] * 2, [True] * 2]))[0]
    u, v = (c @ rnn.l0.W.T).split([6, 4], 1)
    first = u * v.sum(1, keepdim=True)
    assert_close(y, torch.stack([first, first * x[0].sum(1, keepdim=True), first]))


def test_a_complex_name_may_be_given_real_values():
    rnn = compiled(
        """cell C(x: X) -> y: H
        size L = 2
        f: complex X = x
        init f = complex(0, 2)
        y: H = cumsum(sum(imag(window(f, L) + f ** 2), L, X))"""
    )
    x = torch.randn(2, 1, 4).double()
    y, state = rnn(x)
    assert y[:, 0, 0].tolist() == [8, 0]
    assert_close(torch.view_as_complex(state["l0.f"]), x[-1] + 0j)
