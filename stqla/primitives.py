"""The functions of the language: one record each, read by every later stage.

The rules in a record are written against `m`, a namespace that has every primitive as a method
and whose values have Python's arithmetic. So one rule serves the step program, the kernels and
SymPy alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import atan, ceil, erf, exp, expm1, floor, inf, log, log1p, pi, sqrt, tanh
from typing import Any, Literal

Rule = Callable[..., Any]
NORM_EPSILON, LEAST_LENGTH, NEGATIVE_SLOPE = 1e-5, 1e-12, 0.01  # PyTorch's defaults


def _infix(op: str, reflected: bool = False) -> Rule:
    if reflected:
        return lambda self, other: self.m.apply(op, other, self)
    return lambda self, other: self.m.apply(op, self, other)


class Namespace:
    """Gives each primitive, as a method, to a namespace `m` that has `apply(op, *args)`."""

    def __getattr__(self, op: str) -> Rule:
        if op not in PRIMITIVES:
            raise AttributeError(op)
        return partial(self.apply, op)


class Arithmetic:
    """Gives Python's operators to the values of such a namespace."""

    m: Any
    __add__, __radd__ = _infix("add"), _infix("add", reflected=True)
    __sub__, __rsub__ = _infix("sub"), _infix("sub", reflected=True)
    __mul__, __rmul__ = _infix("mul"), _infix("mul", reflected=True)
    __truediv__, __rtruediv__ = _infix("div"), _infix("div", reflected=True)

    def __neg__(self) -> Any:
        return self.m.apply("neg", self)


@dataclass(frozen=True)
class Primitive:
    name: str
    arity: int
    # Which rule of docs/typing.md applies. "keep" is T1, "same" is T2 and "gate" is T4.
    typing: Literal["keep", "same", "gate", "where", "free"]
    # PyTorch's spelling, as a dotted name. None for a function that `define` gives.
    torch: str | None = None
    # (m, g, y, *args) -> each argument's gradient, or None, given the gradient g of the result y.
    # One that mixes coordinates also receives `over`, the axes that it mixes.
    grads: Rule | None = None
    # (m, *args) -> the result, from other primitives. Its gradient and kernel then follow from
    # theirs. It receives `over` as `grads` does.
    define: Rule | None = None
    # (m, *args) -> the result in a kernel. None when the back ends have it built in.
    kernel: Rule | None = None
    bounds: tuple[float, float] = (-inf, inf)  # of the result, whatever the arguments
    # Bounds on the derivative in the first argument. The second's, if any, is 1 minus that one.
    slope: tuple[float, float] | None = None
    # The function on plain numbers, if it never decreases as any argument increases.
    rising: Rule | None = None
    linear: tuple[tuple[int, ...], ...] = ((),)  # each set of arguments that it is linear in
    # If it mixes the coordinates along some axes: whether its result lacks those, or keeps them.
    mixes: Literal["", "reduces", "keeps"] = ""
    symbol: str = ""  # an operator's spelling
    public: bool = True  # whether a cell may call it by name
    # The names of further arguments, made of numbers and constants. `define` has their defaults.
    optional: tuple[str, ...] = ()
    ordered: bool = False  # whether it walks the axes that it mixes one coordinate at a time
    # Whether complex arguments give a "complex" or a "real" result, or "" if it refuses them.
    # "makes" is for a complex result from real arguments.
    complex: Literal["", "complex", "real", "makes"] = ""


def _unary(name: str, torch: str, grad: Rule, **rest: Any) -> Primitive:
    return Primitive(name, 1, "keep", torch, lambda m, g, y, x: (grad(m, g, y, x),), **rest)


def _operator(name: str, symbol: str, typing: Any, grads: Rule, **rest: Any) -> Primitive:
    return Primitive(name, 2, typing, f"torch.{name}", grads, symbol=symbol, public=False, **rest)


def _comparison(name: str, symbol: str) -> Primitive:
    return _operator(name, symbol, "same", lambda m, g, y, a, b: (None, None), bounds=(0, 1))


def _stepped(name: str, rising: Rule, **rest: Any) -> Primitive:
    """A function that is flat between its jumps, so that no gradient passes."""
    return _unary(name, f"torch.{name}", lambda m, g, y, x: None, rising=rising, **rest)


def _share(m: Any, g: Any, loses: Any, ties: Any) -> Any:
    """One side's gradient through max or min. A tie splits it evenly."""
    return m.where(loses, 0, m.where(ties, g / 2, g))


def _pow_grads(m: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    at_zero = m.eq(a, 0) * m.ge(b, 0)
    return m.where(m.eq(b, 0), 0, g * b * m.pow(a, b - 1)), g * m.where(at_zero, 0, y * m.log(a))


def _remainder(m: Any, a: Any, b: Any) -> Any:
    """It has the sign of b, where C's `fmod` has that of a."""
    r = m.fmod(a, b)
    return m.where(m.where(m.lt(b, 0), m.gt(r, 0), m.lt(r, 0)), r + b, r)


def _remainder_grads(m: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    # floor(a / b) may be 1 too large after rounding, so the quotient is recovered from the result.
    # That is b itself only where a tiny `a` of the other sign was rounded away.
    return g, -g * m.where(m.eq(y, b), -1, m.round((a - y) / b))


def _clamp_grads(m: Any, g: Any, y: Any, x: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    return (
        m.where(m.ge(x, low), m.where(m.le(x, high), g, 0), 0),
        m.where(m.lt(x, low), m.where(m.lt(low, high), g, 0), 0),
        m.where(m.gt(x, high), g, m.where(m.lt(high, low), g, 0)),
    )


def _leaky_relu(m: Any, x: Any, negative_slope: Any = NEGATIVE_SLOPE) -> Any:
    return x * m.where(m.gt(x, 0), 1, negative_slope)


def _elu(m: Any, x: Any, alpha: Any = None) -> Any:
    return m.unit_elu(x) if alpha is None else m.unit_elu(x) * m.where(m.gt(x, 0), 1, alpha)


def _gelu_tanh(m: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u.
    return x * m.sigmoid(x * (sqrt(8 / pi) + sqrt(8 / pi) * 0.044715 * (x * x)))


def _normal_cdf(m: Any, x: Any) -> Any:
    return m.erfc(x * -sqrt(0.5)) / 2


def _logaddexp(m: Any, a: Any, b: Any) -> Any:
    # Equal infinities have no difference.
    return m.max(a, b) + m.log1p(m.exp(m.where(m.eq(a, b), 0, -m.abs(a - b))))


def _amax_grads(m: Any, g: Any, y: Any, x: Any, over: Any) -> tuple[Any]:
    wins = m.eq(x, y)
    return (g / m.sum(wins, over=over) * wins,)


def _softmax(m: Any, x: Any, *, over: Any) -> Any:
    e = m.exp(x - m.amax(m.stopgrad(x), over=over))  # The shift cancels, so it needs no gradient.
    return e / m.sum(e, over=over)


def _logsumexp(m: Any, x: Any, *, over: Any) -> Any:
    top = m.amax(m.stopgrad(x), over=over)
    shift = m.where(m.eq(m.abs(top), inf), 0, top)
    return m.log(m.sum(m.exp(x - shift), over=over)) + shift


def _normalize(m: Any, x: Any, eps: Any = LEAST_LENGTH, *, over: Any) -> Any:
    square = m.sum(x * x, over=over)
    short = m.lt(m.sqrt(square), eps)
    # The inner `where` keeps the infinite slope of the root at 0 out of the gradient.
    return x * (1 / m.where(short, eps, m.sqrt(m.where(short, 1, square))))


def _rmsnorm(m: Any, x: Any, eps: Any = NORM_EPSILON, *, over: Any) -> Any:
    return x * (1 / m.sqrt(m.mean(x * x, over=over) + eps))


def _layernorm(m: Any, x: Any, eps: Any = NORM_EPSILON, *, over: Any) -> Any:
    return m.rmsnorm(x - m.mean(x, over=over), eps, over=over)


def _solve_grads(m: Any, g: Any, y: Any, matrix: Any, b: Any, over: Any) -> tuple[Any, Any]:
    back = m.solve(matrix, g, over=over[::-1])
    return -back * y, back


def _transposed_grads(other: str, m: Any, g: Any, y: Any, a: Any, b: Any, over: Any) -> Any:
    """The gradients of a walk that is linear in b, and whose transpose is the `other` walk."""
    back = m.apply(other, a, g, over=over[::-1])
    return back * y, back


def _walks(name: str, mixes: Any) -> list[Primitive]:
    """A walk along an axis, and the same walk backwards. Each is the other's transpose."""
    walk = partial(Primitive, arity=2, typing="keep", mixes=mixes, ordered=True, public=False)
    pairs = [(name, f"{name}_back"), (f"{name}_back", name)]
    return [walk(own, grads=partial(_transposed_grads, other)) for own, other in pairs]


# fmt: off
_RECORDS = [
    _operator("add", "+", "same", lambda m, g, y, a, b: (g, g), linear=((0, 1),),
              complex="complex"),
    _operator("sub", "-", "same", lambda m, g, y, a, b: (g, -g), linear=((0, 1),),
              complex="complex"),
    _operator("mul", "*", "gate", lambda m, g, y, a, b: (g * b, g * a), linear=((0,), (1,)),
              complex="complex"),
    _operator("div", "/", "gate", lambda m, g, y, a, b: (g / b, -g * (y / b)), linear=((0,),),
              complex="complex"),
    _operator("pow", "**", "gate", _pow_grads, complex="complex"),
    _operator("remainder", "%", "same", _remainder_grads, kernel=_remainder),
    _unary("neg", "torch.neg", lambda m, g, y, x: -g, symbol="-", public=False, linear=((0,),),
           complex="complex"),
    _comparison("lt", "<"), _comparison("le", "<="), _comparison("eq", "=="),
    _comparison("gt", ">"), _comparison("ge", ">="), _comparison("ne", "!="),

    _unary("sigmoid", "torch.sigmoid", lambda m, g, y, x: g * ((1 - y) * y), bounds=(0, 1),
           kernel=lambda m, x: 1 / (1 + m.exp(-x)),
           slope=(0, 0.25), rising=lambda x: (1 + tanh(x / 2)) / 2),
    _unary("tanh", "torch.tanh", lambda m, g, y, x: g * (1 - y * y), bounds=(-1, 1),
           slope=(0, 1), rising=tanh),
    _unary("relu", "torch.relu", lambda m, g, y, x: m.where(m.le(x, 0), 0, g), bounds=(0, inf),
           kernel=lambda m, x: m.where(m.lt(x, 0), 0, x), slope=(0, 1), rising=lambda x: max(x, 0)),
    _unary("softplus", "torch.nn.functional.softplus",
           lambda m, g, y, x: m.where(m.gt(x, 20), g, g * m.sigmoid(x)), bounds=(0, inf),
           kernel=lambda m, x: m.where(m.gt(x, 20), x, m.log1p(m.exp(x))),
           slope=(0, 1), rising=lambda x: log1p(exp(x))),
    _unary("silu", "torch.nn.functional.silu",
           lambda m, g, y, x: g * m.sigmoid(x) * (1 + x * (1 - m.sigmoid(x))),
           bounds=(-0.28, inf), slope=(-0.1, 1.1), kernel=lambda m, x: x * m.sigmoid(x)),
    _unary("gelu", "torch.nn.functional.gelu",
           lambda m, g, y, x: g * (_normal_cdf(m, x) + x * m.exp(-x * x / 2) / sqrt(2 * pi)),
           bounds=(-0.17, inf), slope=(-0.13, 1.13), kernel=lambda m, x: x * _normal_cdf(m, x)),
    Primitive("gelu_tanh", 1, "keep", define=_gelu_tanh, bounds=(-0.171, inf), slope=(-0.13, 1.13)),
    _unary("logsigmoid", "torch.nn.functional.logsigmoid", lambda m, g, y, x: g * m.sigmoid(-x),
           kernel=lambda m, x: m.min(x, 0) - m.log1p(m.exp(-m.abs(x))), bounds=(-inf, 0),
           slope=(0, 1), rising=lambda x: min(x, 0) - log1p(exp(-abs(x)))),
    # The range and the slope of these two depend on their option, so they follow from `define`.
    Primitive("leaky_relu", 1, "keep", define=_leaky_relu, optional=("negative_slope",)),
    Primitive("elu", 1, "keep", define=_elu, optional=("alpha",)),
    _unary("unit_elu", "torch.nn.functional.elu",
           lambda m, g, y, x: m.where(m.gt(x, 0), g, g * m.exp(x)), bounds=(-1, inf),
           kernel=lambda m, x: m.where(m.ge(x, 0), x, m.expm1(-m.abs(x))),
           slope=(0, 1), rising=lambda x: x if x > 0 else expm1(x), public=False),
    _unary("erf", "torch.erf", lambda m, g, y, x: g * m.exp(-x * x) * (2 / sqrt(pi)),
           bounds=(-1, 1), slope=(0, 1.13), rising=erf),
    _unary("erfc", "torch.erfc", lambda m, g, y, x: g * m.exp(-x * x) * (-2 / sqrt(pi)),
           bounds=(0, 2), public=False),
    _unary("exp", "torch.exp", lambda m, g, y, x: g * y, bounds=(0, inf), rising=exp,
           complex="complex"),
    _unary("expm1", "torch.expm1", lambda m, g, y, x: g * (y + 1), bounds=(-1, inf), rising=expm1,
           complex="complex"),
    _unary("log", "torch.log", lambda m, g, y, x: g / x, rising=log),
    _unary("log1p", "torch.log1p", lambda m, g, y, x: g / (x + 1), rising=log1p),
    _unary("sqrt", "torch.sqrt", lambda m, g, y, x: g / (2 * y), bounds=(0, inf), rising=sqrt),
    _unary("rsqrt", "torch.rsqrt", lambda m, g, y, x: g * -0.5 * (y * y * y), bounds=(0, inf),
           kernel=lambda m, x: 1 / m.sqrt(x)),
    _unary("abs", "torch.abs", lambda m, g, y, x: g * (m.gt(x, 0) - m.lt(x, 0)), bounds=(0, inf),
           slope=(-1, 1), complex="real"),
    _unary("sin", "torch.sin", lambda m, g, y, x: g * m.cos(x), bounds=(-1, 1)),
    _unary("cos", "torch.cos", lambda m, g, y, x: -g * m.sin(x), bounds=(-1, 1)),
    _unary("tan", "torch.tan", lambda m, g, y, x: g * (1 + y * y)),
    _unary("atan", "torch.atan", lambda m, g, y, x: g / (x * x + 1), bounds=(-1.5708, 1.5708),
           slope=(0, 1), rising=atan),
    _stepped("sign", lambda x: (x > 0) - (x < 0), bounds=(-1, 1),
             kernel=lambda m, x: m.gt(x, 0) - m.lt(x, 0)),
    _stepped("floor", floor), _stepped("ceil", ceil), _stepped("round", round),
    _unary("stopgrad", "torch.detach", lambda m, g, y, x: None, kernel=lambda m, x: x,
           rising=lambda x: x, complex="complex"),
    # PyTorch has no such function, so the reference and the emitted module have their own.
    Primitive("surrogate", 2, "same", grads=lambda m, g, y, hard, soft: (None, g),
              kernel=lambda m, hard, soft: hard, rising=lambda hard, soft: hard),

    # The kernels' max and min pass a NaN on from either side, as PyTorch's do.
    Primitive("max", 2, "same", "torch.maximum",
              lambda m, g, y, a, b: (_share(m, g, m.lt(a, b), m.eq(a, b)),
                                     _share(m, g, m.gt(a, b), m.eq(a, b))),
              slope=(0, 1), rising=max,
              kernel=lambda m, a, b: m.where(m.gt(a, b), a, m.where(m.eq(a, a), b, a))),
    Primitive("min", 2, "same", "torch.minimum",
              lambda m, g, y, a, b: (_share(m, g, m.gt(a, b), m.eq(a, b)),
                                     _share(m, g, m.lt(a, b), m.eq(a, b))),
              slope=(0, 1), rising=min,
              kernel=lambda m, a, b: m.where(m.lt(a, b), a, m.where(m.eq(a, a), b, a))),
    Primitive("clamp", 3, "same", "torch.clamp", _clamp_grads,
              rising=lambda x, low, high: min(max(x, low), high),
              kernel=lambda m, x, low, high: m.min(high, m.max(low, x))),
    Primitive("logaddexp", 2, "same", "torch.logaddexp",
              lambda m, g, y, a, b: (g * m.sigmoid(a - b), g * m.sigmoid(b - a)),
              slope=(0, 1), kernel=_logaddexp),
    Primitive("where", 3, "where", "torch.where",
              lambda m, g, y, c, a, b: (None, m.where(c, g, 0), m.where(c, 0, g)),
              linear=((1, 2),), complex="complex"),
    Primitive("outer", 2, "free", define=lambda m, a, b: a * b, linear=((0,), (1,)),
              complex="complex"),
    # Lowering turns this into a product with a random mask, or drops it outside training.
    Primitive("dropout", 2, "keep", linear=((0,),), complex="complex"),
    Primitive("locked_dropout", 2, "keep", linear=((0,),), complex="complex"),

    # Lowering takes complex values apart, so no step program holds these.
    Primitive("complex", 2, "same", "torch.complex", linear=((0, 1),), complex="makes"),
    Primitive("real", 1, "keep", "torch.real", linear=((0,),), complex="real"),
    Primitive("imag", 1, "keep", "torch.imag", linear=((0,),), complex="real"),
    Primitive("conj", 1, "keep", "torch.conj", linear=((0,),), complex="complex"),

    # The adjoint broadcasts a gradient back over the axes that were summed.
    Primitive("sum", 1, "free", "torch.sum", lambda m, g, y, x, over: (g,), mixes="reduces",
              linear=((0,),), complex="complex"),
    # The sum of a product, which step programs keep as one operation.
    Primitive("dot", 2, "free", grads=lambda m, g, y, a, b, over: (g * b, g * a), mixes="reduces",
              linear=((0,), (1,)), complex="complex"),
    Primitive("amax", 1, "free", "torch.amax", _amax_grads, mixes="reduces", rising=lambda x: x),
    Primitive("amin", 1, "free", define=lambda m, x, over: -m.amax(-x, over=over), mixes="reduces",
              rising=lambda x: x),
    Primitive("logsumexp", 1, "free", define=_logsumexp, mixes="reduces"),
    Primitive("mean", 1, "free", mixes="reduces", linear=((0,),), complex="complex",
              define=lambda m, x, over: m.sum(x, over=over) / m.count(over)),
    Primitive("softmax", 1, "keep", define=_softmax, mixes="keeps", bounds=(0, 1)),
    Primitive("rmsnorm", 1, "keep", define=_rmsnorm, mixes="keeps", optional=("eps",)),
    Primitive("layernorm", 1, "keep", define=_layernorm, mixes="keeps", optional=("eps",)),
    Primitive("normalize", 1, "keep", define=_normalize, mixes="keeps", optional=("eps",),
              bounds=(-1, 1)),

    Primitive("cumsum", 1, "keep", grads=lambda m, g, y, x, over: (m.cumsum_back(g, over=over),),
              mixes="keeps", ordered=True, linear=((0,),), complex="complex"),
    # The sum of each entry and those after it.
    Primitive("cumsum_back", 1, "keep", grads=lambda m, g, y, x, over: (m.cumsum(g, over=over),),
              mixes="keeps", ordered=True, linear=((0,),), complex="complex", public=False),
    # With `over` as (N, M), the result has M where the second argument has N.
    Primitive("solve", 2, "free", grads=_solve_grads, mixes="reduces", ordered=True,
              linear=((1,),)),
    Primitive("logdet", 1, "free", grads=lambda m, g, y, x, over: (g * m.inverse(x, over=over),),
              mixes="reduces", ordered=True),
    # What chunks are made of. decay(a, b) is y[t + 1] = a[t] * y[t] + b[t], from y[0] = 0, and
    # substitute(L, b) is y[t] = b[t] + Σ L[t, s] * y[s] over s < t, with axes as `solve` has them.
    *_walks("decay", mixes="keeps"), *_walks("substitute", mixes="reduces"),
    # The transpose of the inverse, under the argument's own axes.
    Primitive("inverse", 1, "free", mixes="keeps", ordered=True, public=False),
]
# fmt: on

PRIMITIVES = {record.name: record for record in _RECORDS}
