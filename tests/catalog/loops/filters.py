"""Filters, in other forms than the cells have."""

import torch
from torch.distributions import MultivariateNormal

from tests.catalog.loops.common import zeros


def kalman(w, zs):
    """With an inverse, and Joseph's form of the covariance."""
    m, eye = zeros(zs, len(w.F)), torch.eye(len(w.F)).to(zs)
    p, q, r = eye, (w.Q + w.Q.T) / 2, (w.R + w.R.T) / 2
    for z in zs:
        m, p = m @ w.F.T, w.F @ p @ w.F.T + q
        expected, spread = m @ w.C.T, w.C @ p @ w.C.T + r
        gain = p @ w.C.T @ spread.inverse()
        m, rest = m + (z - expected) @ gain.T, eye - gain @ w.C
        p = rest @ p @ rest.T + gain @ r @ gain.T
        yield torch.cat([m, MultivariateNormal(expected, spread).log_prob(z)[:, None]], 1)


def allpole(w, xs, coefficients):
    ys = []
    for x, a in zip(xs, coefficients, strict=True):
        ys.insert(0, x - sum(c[:, None] * y for c, y in zip(a.T.flip(0), ys, strict=False)))
        yield ys[0]


def biquad(w, xs):
    """In direct form I, one whole section after another."""
    rest = [torch.zeros_like(xs[0])] * 2
    for b0, b1, b2, _, a1, a2 in w.sos:
        us, ys = [*rest, *xs], [*rest]
        for t in range(len(xs)):
            ys.append(b0 * us[t + 2] + b1 * us[t + 1] + b2 * us[t] - a1 * ys[-1] - a2 * ys[-2])
        xs = ys[2:]
    return xs
