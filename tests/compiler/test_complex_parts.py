"""The real spelling of each complex primitive, against PyTorch's complex tensors."""

from math import inf

import mpmath
import pytest
import torch

from stqla.primitives import PRIMITIVES
from stqla.runtime.reference import evaluate
from stqla.step.complex import Complex, apply
from stqla.step.value import Axis, Label, Value, m

AXIS = Axis("N", 6)
# A primitive, whether each argument is complex or real, and PyTorch's function.
CASES = [
    *(
        (op, kinds, getattr(torch, op))
        for op in ("add", "sub", "mul", "div")
        for kinds in ("cc", "cr", "rc")
    ),
    *((op, "c", getattr(torch, op)) for op in ("neg", "exp", "expm1", "abs", "real", "imag")),
    ("conj", "c", torch.conj_physical),
    ("imag", "r", lambda x: 0 * x),
    ("complex", "rr", torch.complex),
    ("pow", "rc", torch.pow),
    ("outer", "cc", torch.mul),
    ("stopgrad", "c", lambda z: z.detach() + 0 * z),
    ("where", "rcr", lambda c, a, b: torch.where(c != 0, a, b + 0j)),
    ("sum", "c", torch.sum),
    ("mean", "c", torch.mean),
    ("dot", "cc", torch.dot),
    ("dot", "rc", lambda a, b: (a * b).sum()),
    ("cumsum", "c", lambda z: z.cumsum(0)),
    ("cumsum_back", "c", lambda z: z.flip(0).cumsum(0).flip(0)),
]


def spelled(op, *args):
    """The primitive on tensors and Python numbers, by way of step values."""
    known, dtype = {}, "f64" if args[0].real.dtype is torch.float64 else "f32"

    def leaf(tensor):
        value = Value("param", (), (AXIS,), dtype, label=Label("named", str(len(known))))
        known[value] = tensor
        return value

    def operand(x):
        if not torch.is_tensor(x):
            return m.number(x, dtype)
        return Complex(leaf(x.real), leaf(x.imag)) if x.is_complex() else leaf(x)

    result = apply(op, *map(operand, args), over=(AXIS,) if PRIMITIVES[op].mixes else ())
    if isinstance(result, Complex):
        return torch.complex(*evaluate(result.parts, known, None))
    return evaluate([result], known, None)[0]


def assert_same_with_gradients(got, expected, args):
    torch.testing.assert_close(got, expected, rtol=1e-13, atol=1e-13)
    seed = torch.randn_like(expected)
    # The sum keeps a result that is constant from having no gradient at all.
    sums = [(y * seed).real.sum() + sum(x.sum().real for x in args) for y in (got, expected)]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, args) for y in sums), rtol=1e-11, atol=1e-11
    )


def draw(kind):
    dtype = torch.complex128 if kind == "c" else torch.float64
    return torch.randn(AXIS.size, dtype=dtype)


def test_the_cases_cover_every_complex_primitive():
    takes_complex = {name for name, record in PRIMITIVES.items() if record.complex}
    assert takes_complex - {op for op, *_ in CASES} == {"dropout", "locked_dropout"}


@pytest.mark.parametrize(("op", "kinds", "function"), CASES, ids=[" ".join(c[:2]) for c in CASES])
def test_values_and_gradients(op, kinds, function):
    args = [draw(kind) for kind in kinds]
    if op == "where":
        args[0][::2] = 0
    args = [x.requires_grad_() for x in args]
    assert_same_with_gradients(spelled(op, *args), function(*args), args)


@pytest.mark.parametrize("n", [-3, -1, 0, 1, 2, 5, 12])
def test_whole_powers(n):
    z = draw("c").requires_grad_()
    assert_same_with_gradients(spelled("pow", z, n), z**n, [z])


def test_no_square_overflows_or_underflows():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 1e30 + 1e-30j, 2e38j, 1e-38, -1 + 1j])
    w = z * (0.5 - 0.25j)
    torch.testing.assert_close(spelled("div", w, z), torch.full_like(z, 0.5 - 0.25j))
    torch.testing.assert_close(spelled("abs", z), z.cdouble().abs().float(), rtol=3e-7, atol=0)


def test_zeros_and_infinities():
    real, imag = torch.tensor([[0, 0, -3, inf, 1, inf], [0, 2, 0, 1, -inf, inf]])
    z = torch.complex(real, imag).requires_grad_()
    size = spelled("abs", z)
    assert size.tolist() == [0, 2, 3, inf, inf, inf]
    assert torch.autograd.grad(size.sum(), z)[0][:3].tolist() == [0, 1j, -1]
    quotient = spelled("div", torch.full_like(z, 1 + 1j), z)
    assert quotient[[0, 3, 4]].tolist() == [complex(inf, inf), 0, 0]
    # A real factor has no imaginary 0 to meet an infinity.
    assert spelled("mul", z, 2)[3] == complex(inf, 2)
    assert not spelled("pow", torch.zeros(6), torch.full_like(z, 2 + 1j)).any()


def test_expm1_does_not_cancel_near_zero():
    z = torch.tensor([1e-9 + 1e-9j, 1e-5j, -1e-12, -1e-4 + 3e-3j, 1e-20 - 1e-7j, 0.1 + 6.2j])
    with mpmath.workdps(60):
        exact = torch.tensor([complex(mpmath.expm1(each)) for each in z.tolist()])
    got, exact = map(torch.view_as_real, (spelled("expm1", z), exact))
    torch.testing.assert_close(got, exact, rtol=1e-6, atol=0)
