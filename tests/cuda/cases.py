"""Cells, and the ways to run them, that between them reach every path of the CUDA back end."""

import torch

import stqla
from stqla.runtime.cuda import forcing
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, compare

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
OWN = {
    # A delay that needs no scan, a loop that it feeds, and sums that span tasks.
    "convolution and matrix": """cell C(x) -> y
        size N = 3
        param Wu, Wd: X -> H
        param WB, WC: H -> N
        param A: (H, N)
        param a, b
        p = Wu @ x
        u = silu(a * p + b * p[t-2])
        dt = softplus(Wd @ x)
        S = exp(-dt * A) * S[t-1] + outer(dt * u, WB @ u)
        y = sum(S * WC @ u, N)""",
    # The tape is too large for a thread's own memory.
    "large matrix": """cell C(x) -> y
        size K = 40
        param Wq, Wk: X -> K
        param Wv
        S = sigmoid(Wq @ x) * S[t-1] + outer(Wk @ x, Wv @ x) / 8
        y = sum(S * Wq @ x, K)""",
    "norm in a dense loop": """cell C(x) -> h
        param W, U, V, g
        h = tanh(g * layernorm(W @ x + U @ h[t-1] + V @ h[t-2]))""",
}


def subject(name, width, **options):
    text = (AWKWARD | REARRANGED | OWN).get(name)
    cell = stqla.parse(text) if text else stqla.load(name)
    return Subject(cell, width if name == "sru" else 6, width, **options)


def check(subject, dtype, device, steps=53, batch=2):
    """Both schedules and both directions, and then several windows."""
    for split, window, reverse in [(False, None, False), (True, None, True), (True, 32, False)]:
        with forcing(split, window):
            compare(subject, steps, batch, dtype, reverse, device=device)
