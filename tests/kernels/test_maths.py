"""The kernels' functions, against PyTorch's in higher precision and mpmath's."""

from math import inf, nan

import mpmath
import pytest
import torch
import torch.nn.functional as F

import stqla
from stqla.codegen.formats import FORMATS
from tests.kernels.harness import Subject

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
    "x ** 1.75": (lambda x: x**1.75, lambda x: x**1.75, 3),
    "softplus(x)": (F.softplus, lambda x: x if x > 20 else mpmath.log1p(mpmath.exp(x)), 4),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, inf, -inf, nan, 1e-42, 1e-310, 88.7, 89, -104, 709.7, 710, 1e30]


@pytest.fixture(scope="module")
def evaluate():
    names = [f"y{i}" for i in range(len(FUNCTIONS))]
    lines = [f"{name} = {call}" for name, call in zip(names, FUNCTIONS, strict=True)]
    source = "\n".join([f"cell F(x: H) -> {', '.join(names)}, g", *lines, "g = gelu(x)"])
    subject = Subject(stqla.parse(source), 20, 20)

    def run(x):
        outputs = subject([x.view(-1, 1, 20)])
        return dict(zip([*FUNCTIONS, "gelu"], (y.flatten() for y in outputs), strict=True))

    return run


def samples(count, dtype):
    sizes = 10 ** (torch.rand(count // 2, dtype=dtype) * 16 - 11)
    return torch.cat([sizes * torch.randn_like(sizes).sign(), torch.randn_like(sizes) * 5])


def ulps(got, exact):
    limits = torch.finfo(got.dtype)
    normal = (exact.abs() > limits.tiny * 4) & (exact.abs() < limits.max)
    spacing = limits.eps * 2 ** exact.abs().log2().floor()
    return ((got - exact).abs() / spacing)[normal].max()


def test_float32_is_within_a_few_ulps(evaluate):
    x = samples(400_000, torch.float32)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gelu_keeps_its_accuracy_in_the_tail(evaluate, dtype):
    x = torch.linspace(-10, 10, 400, dtype=dtype)
    with mpmath.workdps(40):
        exact = torch.tensor([float(v * mpmath.ncdf(v)) for v in x.tolist()], dtype=torch.float64)
    # Rounding x / √2 alone costs x² units.
    allowed = (6 + x * x) * torch.finfo(dtype).eps * exact.abs()
    assert ((evaluate(x)["gelu"] - exact).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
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

    underflow = 10.2 if name == "f32" else 27.3
    with mpmath.workdps(60):
        ulp = mpmath.mpf(2) ** (1 - form.digits)
        for function, low, high in ((exp, -0.35, 0.35), (atanh, 1e-9, 1 / 3), (erfc, 0, underflow)):
            exact = getattr(mpmath, function.__name__)
            errors = [abs(function(x) / exact(x) - 1) for x in mpmath.linspace(low, high, 50)]
            assert max(errors) < 2 * ulp, function.__name__
        assert abs(mpmath.fsum(form.pi) - mpmath.pi) < ulp**2
