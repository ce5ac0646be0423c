"""What half precision rounds on a GPU. Each test runs on the host, and on any GPU.

A product's result is rounded, as PyTorch's own is. Where it then meets a jump or a kink, an entry
may fall on the other side than in float64, and no tolerance covers that entry's error.
"""

import pytest
import torch

import stqla
from tests.kernels.harness import TOLERANCE

KINKS = {
    "where(a > b, 1, 0) + a / 8": lambda a, b: torch.where(a > b, 1, 0) + a / 8,
    "max(a, b)": torch.maximum,
    "relu(a - b)": lambda a, b: torch.relu(a - b),
}


def loop(kink, x, W, V, product_dtype):
    """In float64, but for the results of the products."""

    def product(matrix):
        exact = x @ matrix.T
        return exact + (exact.to(product_dtype) - exact).detach()

    h, outputs = 0, []
    for z in KINKS[kink](product(W), product(V)):
        outputs.append(h := h / 2 + z)
    return torch.stack(outputs)


def worst_error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(
        ((a.double().cpu() - b).abs().max() / b.abs().max().clamp(1)).item() for a, b in pairs
    )


@pytest.mark.parametrize(
    ("kink", "dtype", "autocast"),
    [
        pytest.param(
            kink, dtype, autocast, marks=[pytest.mark.slow] * (kink != "max(a, b)" or i > 0)
        )
        for kink in KINKS
        for i, (dtype, autocast) in enumerate([(torch.float16, False), (torch.bfloat16, True)])
    ],
    ids=str,
)
def test_rounded_products_explain_every_error_at_a_kink(device, kink, dtype, autocast):
    equations = f"param W, V\n a = W @ x\n b = V @ x\n h = h[t-1] / 2 + {kink}"
    rnn = stqla.compile(stqla.parse(f"cell C(x) -> h\n {equations}"), 8, 6, device=device)
    # Either dtype holds these factors exactly, and float32 holds their sums, in any order.
    x, W = (torch.randint(-127, 128, shape) / 64 for shape in [(9, 2, 8), (6, 8)])
    V = W.clone()
    V[:, 0] += 1 / 64  # Where x[0] is small, the two products then round to the same number.
    x[::2, :, 0] = -1 / 64
    x[::4, :, 0] = 1 / 64
    rnn.load_state_dict({"l0.W": W, "l0.V": V})
    held = torch.float32 if autocast else dtype
    given = x.to(device, held).requires_grad_()
    with torch.autocast(device, dtype, enabled=autocast):
        y, _ = rnn.to(held)(given)
    found = y, *torch.autograd.grad(y.sum(), [given, rnn.l0.W, rnn.l0.V], materialize_grads=True)

    def expected(product_dtype):
        leaves = [each.double().requires_grad_() for each in (x, W, V)]
        y = loop(kink, *leaves, product_dtype)
        slopes = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
        return y.detach(), *slopes

    assert worst_error(found, expected(dtype)) < 2 * torch.finfo(dtype).eps
    assert worst_error(found, expected(torch.float64)) > TOLERANCE[dtype]
