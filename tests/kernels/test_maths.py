"""The kernels' functions, against PyTorch's in higher precision and mpmath's."""

from itertools import product
from math import inf, log, nan

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stqla
from stqla.codegen.formats import FORMATS
from tests.kernels.harness import Subject
from tests.kernels.test_jit import assert_same_bits

# A function, in PyTorch and in mpmath, and the error allowed in units of the last place.
FUNCTIONS = {
    "exp(x)": (torch.exp, mpmath.exp, 2),
    "expm1(x)": (torch.expm1, mpmath.expm1, 2),
    "tanh(x)": (torch.tanh, mpmath.tanh, 3),
    "sigmoid(x)": (torch.sigmoid, mpmath.sigmoid, 3),
    "log(x)": (torch.log, mpmath.log, 2),
    "log1p(x)": (torch.log1p, mpmath.log1p, 2),
    "sin(x)": (torch.sin, mpmath.sin, 3),
    "cos(x)": (torch.cos, mpmath.cos, 3),
    "tan(x)": (torch.tan, mpmath.tan, 4),
    "atan(x)": (torch.atan, mpmath.atan, 2),
    "erf(x)": (torch.erf, mpmath.erf, 2),
    "rsqrt(x)": (torch.rsqrt, lambda x: 1 / mpmath.sqrt(x), 2),
    "elu(x)": (F.elu, lambda x: x if x > 0 else mpmath.expm1(x), 2),
    "logsigmoid(x)": (F.logsigmoid, lambda x: -mpmath.log1p(mpmath.exp(-x)), 4),
    "x ** 1.75": (lambda x: x**1.75, lambda x: x**1.75, 10),
    "softplus(x)": (F.softplus, lambda x: x if x > 20 else mpmath.log1p(mpmath.exp(x)), 4),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, inf, -inf, nan, 1e-42, 1e-310, 88.7, 89, -104, 709.7, 710, 1e30]


DTYPES = [torch.float32, torch.float64]


def evaluator():
    names = [f"y{i}" for i in range(len(FUNCTIONS))]
    lines = [f"{name} = {call}" for name, call in zip(names, FUNCTIONS, strict=True)]
    source = "\n".join([f"cell F(x: H) -> {', '.join(names)}, g", *lines, "g = gelu(x)"])
    subject = Subject(stqla.parse(source), 20, 20)

    def run(x):
        outputs = subject([x.view(-1, 1, 20)])
        return dict(zip([*FUNCTIONS, "gelu"], (y.flatten() for y in outputs), strict=True))

    return run


@pytest.fixture(scope="module")
def evaluate():
    return evaluator()


def power_and_remainder(a, b):
    cell = stqla.parse("cell F(a: H, b: H) -> p, r\n p = a ** b\n r = a % b")
    return [y.flatten() for y in Subject(cell, 20, 20)([a.view(-1, 1, 20), b.view(-1, 1, 20)])]


def samples(count, dtype):
    sizes = 10 ** (torch.rand(count // 2, dtype=dtype) * 16 - 11)
    return torch.cat([sizes * torch.randn_like(sizes).sign(), torch.randn_like(sizes) * 5])


def ulps(got, exact):
    limits = torch.finfo(got.dtype)
    normal = (exact.abs() > limits.tiny * 4) & (exact.abs() < limits.max)
    spacing = limits.eps * 2 ** exact.abs().log2().floor()
    return ((got - exact).abs() / spacing)[normal].max()


def test_float32_is_within_a_few_ulps(evaluate, count=400_000):
    x = samples(count, torch.float32)
    results = evaluate(x)
    for call, (exact, _, limit) in FUNCTIONS.items():
        assert ulps(results[call], exact(x.double())) <= limit, call


def test_float64_is_within_a_few_ulps(evaluate):
    x = samples(1000, torch.float64)
    results = evaluate(x)
    for call, (_, function, limit) in FUNCTIONS.items():
        with mpmath.workdps(40):
            exact = [function(mpmath.mpf(value)) for value in x.tolist()]
        exact = [float(y) if isinstance(y, mpmath.mpf) else nan for y in exact]
        assert ulps(results[call], torch.tensor(exact, dtype=torch.float64)) <= limit, call


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_power_keeps_its_accuracy(dtype):
    """Only towards the ends of float64's range does the error exceed a few units."""
    a = torch.cat([samples(400, dtype).abs(), torch.rand(400, dtype=dtype) + 0.6])
    for power, limit in (
        (20, 10),
        (log(torch.finfo(dtype).max), 10 if dtype is torch.float32 else 40),
    ):
        b = (torch.rand_like(a) * 2 - 1) * power / a.log()
        with mpmath.workdps(40):
            exact = [float(mpmath.mpf(x) ** y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert ulps(power_and_remainder(a, b)[0], torch.tensor(exact, dtype=torch.float64)) <= limit


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_powers_are_pytorchs(dtype):
    sizes = [0, 1e-42, 0.5, 1, 2, 3, 2**23 + 1, 1e30, inf]
    values = [*map(float, sizes), *(-float(size) for size in sizes), nan, 2.5]
    a, b = torch.tensor(list(product(values, values)), dtype=dtype).T.contiguous()
    got, expected, limits = power_and_remainder(a, b)[0], a**b, torch.finfo(dtype)
    torch.testing.assert_close(
        got, expected, equal_nan=True, rtol=10 * limits.eps, atol=limits.tiny
    )
    assert torch.equal(got[expected == 0].signbit(), expected[expected == 0].signbit())


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_remainder_is_exact(dtype):
    """Rounded multiples are the hardest, since they may lie on either side of the true ones."""
    b = samples(20_000, dtype)
    multiples = [b * torch.randint(-most, most, b.shape) for most in (5, 2**20, 2**50)]
    for a in (b[torch.randperm(len(b))], *multiples):
        exact = torch.from_numpy(np.remainder(a.numpy(), b.numpy()))
        assert_same_bits(power_and_remainder(a, b)[1] + 0, exact + 0)  # NumPy signs 0 otherwise.


@pytest.mark.slow
def test_older_processors_are_as_accurate(older_processor):
    """SSE has neither a fused multiply-add nor an instruction that rounds."""
    test_float32_is_within_a_few_ulps(evaluator(), 100_000)
    for dtype in DTYPES:
        test_a_large_power_keeps_its_accuracy(dtype)
        test_the_remainder_is_exact(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu_keeps_its_accuracy_in_the_tail(evaluate, dtype):
    x = torch.linspace(-10, 10, 400, dtype=dtype)
    with mpmath.workdps(40):
        exact = torch.tensor([float(v * mpmath.ncdf(v)) for v in x.tolist()], dtype=torch.float64)
    # Rounding x / √2 alone costs x² units.
    allowed = (6 + x * x) * torch.finfo(dtype).eps * exact.abs()
    assert ((evaluate(x)["gelu"] - exact).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_are_pytorchs(evaluate, dtype):
    x = torch.tensor(SPECIAL + [0.5] * 5, dtype=dtype)
    results, limits = evaluate(x), torch.finfo(dtype)
    for call, (exact, *_) in FUNCTIONS.items():
        tolerance = {"rtol": 10 * limits.eps, "atol": limits.tiny}
        torch.testing.assert_close(results[call], exact(x), equal_nan=True, msg=call, **tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_the_tables_give_the_functions_that_they_stand_for(name):
    form = FORMATS[name]

    def value(coefficients, x):
        return sum(c * x**power for power, c in enumerate(coefficients))

    def exp(r):
        return 1 + r + r * r * value(form.exp, r)

    def atanh(s):
        return s + s**3 * value(form.atanh, s * s) / 2

    def erfc(a):
        t = 3 / (3 + a)
        return value(form.erfc, 2 * t - 1) * t * mpmath.exp(-a * a)

    def erf(x):
        return x + x * value(form.erf, x * x)

    def atan(x):
        return x + x**3 * value(form.atan, x * x)

    underflow = 10.2 if name == "f32" else 27.3
    with mpmath.workdps(60):
        ulp = mpmath.mpf(2) ** (1 - form.digits)
        ranges = (exp, -0.35, 0.35), (atanh, 1e-9, 1 / 3), (erfc, 0, underflow)
        for function, low, high in (*ranges, (erf, 1e-9, 1), (atan, 1e-9, 1)):
            exact = getattr(mpmath, function.__name__)
            errors = [abs(function(x) / exact(x) - 1) for x in mpmath.linspace(low, high, 50)]
            assert max(errors) < 2 * ulp, function.__name__
        assert abs(mpmath.fsum(form.pi) - mpmath.pi) < ulp**2
