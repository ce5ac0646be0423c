"""The typed SymPy IR: inert expressions that keep what was written, and know their axes.

SymPy's own operators simplify as they are built, which erases what typing needs: `x - x` becomes 0.
These nodes simplify nothing. Each knows where it was written, so an expression that is written
twice is two nodes. An input, a parameter and an equation are one node each, wherever they are read.

Functions, instances and `iterate` are written out before any node is made. `Cell.core` also writes
out each Grad, and only it has Spread.

A parameter's initial value is made of Number, Const, Size, Parameter, Apply (`outer` and the
coordinatewise primitives, without dropout), Index, Identity, Draw and, for a matrix, Weights. It is
computed for each entry of the parameter, and an operand is broadcast by name over the axes that
it lacks. For a matrix those are per + axes + source, and a name on both sides means the output.
"""

from collections.abc import Callable, Sequence
from decimal import Context
from fractions import Fraction
from functools import cached_property, reduce
from math import inf, isinf
from operator import attrgetter, mul
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from sympy import Expr

from stqla.diagnostics import Span
from stqla.primitives import PRIMITIVES, Arithmetic, Namespace
from stqla.syntax.limits import MAX_DIGITS

T = TypeVar("T")

Axes = tuple[str, ...]
"""The spaces that index a value, in storage order. A scalar has none."""

COMPARISON, SUM, PRODUCT, FACTOR, ATOM = range(5)
Printed = tuple[str, int]
"""Some text, and how tightly it binds."""

UNWRITTEN = Span(0, 0, 0, 0)  # the span of a node that the compiler derived
_LEVELS = {"add": SUM, "sub": SUM, "mul": PRODUCT, "div": PRODUCT, "remainder": PRODUCT}
_PLAIN_EXPONENTS = range(-4, 16)  # of the numbers that are printed with no `e`, as in Python
_DETAIL: Any = property(attrgetter("detail"))  # With this, a class gives its `detail` a name.
_FIELD_NAMES = ("name", "axes", "operands", "detail", "span", "owner", "complex")
_FIELDS = attrgetter(*_FIELD_NAMES)
_INTERNED: WeakValueDictionary[tuple[Any, ...], "Typed"] = WeakValueDictionary()


class Reach(NamedTuple):
    """The delay of a window's oldest entry, which is `steps + size of axis - 1`."""

    axis: str
    steps: int | str  # the delay of its newest entry, which may be 0

    def __str__(self) -> str:
        """What follows the `t-` in `v[t-L+1]`."""
        return f"{self.axis}+1-{self.steps}" if self.steps else f"{self.axis}+1"


Steps = int | str | Reach
"""The length of a delay. A string names a constant."""


def _field(position: int) -> Any:
    """A property for one item of a `detail` that is a tuple."""
    return property(lambda node: node.detail[position])


class _NodeBuilder(Namespace):
    """The namespace `m` of the primitives' rules, for typed nodes."""

    def count(self, axes: Axes) -> "Typed":
        return reduce(mul, map(Size, axes)) if axes else literal(1)

    def apply(self, op: str, *args: Any, over: Axes = ()) -> "Typed":
        operands = tuple(arg if isinstance(arg, Typed) else literal(arg) for arg in args)
        axes = tuple(dict.fromkeys(axis for operand in operands for axis in operand.axes))
        if PRIMITIVES[op].mixes == "reduces":
            axes = tuple(axis for axis in axes if axis not in (over[:1] if op == "solve" else over))
        complex = gives_complex(op, any(operand.complex for operand in operands))
        return Apply(op, axes, operands, over, complex=complex)


def gives_complex(op: str, takes_complex: bool) -> bool:
    """Whether a primitive's result is complex, given whether any argument is."""
    rule = PRIMITIVES[op].complex
    return rule == "makes" or (rule == "complex" and takes_complex)


class Typed(Arithmetic, Expr):
    """One operation. Its SymPy `args` are its operands, and `func` rebuilds it on others.

    Nodes are interned, so two with equal fields are one object, and to hash or compare one takes
    constant time at any depth. That hash differs between runs: never take an order from a set.
    """

    m = _NodeBuilder()  # So `+ - * /` on nodes give more nodes, and simplify nothing.
    is_commutative = True
    is_number = False
    stored = False  # whether a state or a trace can hold it, with its axes in this order
    op: str  # a primitive's name, or else the kind of node
    name: str
    axes: Axes
    operands: tuple["Typed", ...]
    detail: Any  # whatever else a kind of node needs, such as the steps of a delay
    span: Span
    owner: str  # the name whose statement holds this node
    complex: bool
    attached: tuple["Typed", ...] = ()  # expressions within it that are not operands

    def __new__(
        cls,
        name: str,
        axes: Axes = (),
        operands: tuple["Typed", ...] = (),
        detail: Any = None,
        span: Span = UNWRITTEN,
        owner: str = "",
        complex: bool = False,
    ) -> "Typed":
        node = Expr.__new__(cls, *operands)
        node.name, node.axes, node.operands = name, axes, operands
        node.detail, node.span, node.owner, node.complex = detail, span, owner, complex
        node.op = name if cls is Apply else cls.op
        return _INTERNED.setdefault((cls, *_FIELDS(node)), node)

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __getnewargs__(self) -> tuple[Any, ...]:
        return _FIELDS(self)

    def but(self, **changes: Any) -> "Typed":
        """The same node, with some fields changed."""
        return type(self)(**dict(zip(_FIELD_NAMES, _FIELDS(self), strict=True)) | changes)

    def func(self, *operands: "Typed") -> "Typed":
        return self.but(operands=operands)

    def _sympystr(self, printer: Any) -> str:
        return str(self)

    def __str__(self) -> str:
        return fold(self, _source)[0]


class Number(Typed):
    """An exact literal. Only `inf` and `pi` have a name."""

    op = "number"
    value = _DETAIL  # a Fraction, or a float if infinite


class Const(Typed):
    """The constant `name`."""

    op = "const"


class Size(Typed):
    """The size of the space `name`, as a number."""

    op = "size"


class Input(Typed):
    """The input `name`, at this step."""

    op, stored = "input", True


class Variable(Typed):
    """The value of the equation `name` at this step: its right side, broadcast to `axes`."""

    op, stored = "equation", True


class Parameter(Typed):
    """The vector or scalar parameter or buffer `name`."""

    op = "param"


class Delay(Typed):
    """The input or equation `name`, some steps back."""

    op = "delay"
    steps = _DETAIL  # as `Steps`


class MatMul(Typed):
    """A matrix applied to one operand. It is shared over the axes that its source lacks.

    `weights` is a coordinatewise expression of Weights and scalars, which has no axes of its own.
    `name` and `transposed` are those of its first matrix, whose ends the others share.
    """

    op = "matmul"
    weights = _DETAIL
    attached: Any = property(lambda node: (node.weights,))

    @cached_property
    def matrices(self) -> list["Weights"]:
        return [node for node in postorder(self.weights) if isinstance(node, Weights)]

    @property
    def transposed(self) -> bool:
        return self.matrices[0].transposed

    @property
    def matrix(self) -> str:
        """What stands left of `@`."""
        return bracketed(ATOM, fold(self.weights, _source))


class Apply(Typed):
    """The primitive `name`. Its optional operands are there only if they were written."""

    over = _DETAIL  # the axes whose coordinates it mixes; `solve` has them as in `N -> M`


class Reshape(Typed):
    """The operand with its axes `source` replaced by `target`, both read in row-major order."""

    op = "reshape"
    source, target = _field(0), _field(1)


class Join(Typed):
    """The operands end to end, along its axes read in row-major order."""

    op = "join"
    parts = _DETAIL  # the axes of each operand, in the order in which it is flattened


class Piece(Typed):
    """One of the results of `split`. The operand's axes are flattened in the order of `source`."""

    op = "piece"
    source, parts, place = _field(0), _field(1), _field(2)  # Its own axes are `parts[place]`.


class At(Typed):
    """The entry along the axis `name` at `index`, an expression of numbers, constants and sizes."""

    op = "at"
    index = _DETAIL
    attached: Any = property(lambda node: (node.index,))


class SlidingWindow(Typed):
    """The last values of the input or equation `name` along `axis`, oldest first.

    Its operands are the newest of them, and a Delay with a `Reach` that stands for the others.
    """

    op = "window"
    axis = _DETAIL


class Noise(Typed):
    """`normal(mean, std)`, `uniform(low, high)` or `bernoulli(p)`, drawn for each of its `axes`."""

    op = "noise"


class Identity(Typed):
    """1 where the coordinates along its two axes are equal, and 0 elsewhere."""

    op = "identity"


class Grad(Typed):
    """The gradient of the sum of its first operand in its second: an Input, Variable or Delay."""

    op = "grad"


class Spread(Typed):
    """The operand, broadcast to `axes`."""

    op = "spread"
    like = _DETAIL  # None, or the value whose type it has: a gradient has that of its variable


class Index(Typed):
    """`index(N)`: 0 to N - 1, along its one axis `name`."""

    op = "index"


class Draw(Typed):
    """An initialiser: `uniform(low, high)`, `normal(mean, std)`, `orthogonal` or `identity`.

    It fills the whole parameter, whatever its own `axes`, which are only those of its operands.
    The last two have no operands, are only for matrices, and fill each block of a `per` matrix
    on its own.
    """

    op = "draw"


class Weights(Typed):
    """The entries of the matrix `name`: left of `@`, or in the initial value of a later one."""

    op = "weights"
    transposed = _DETAIL


def literal(value: Fraction | float) -> Typed:
    """A float is taken as the decimal that spells it, so that 1e-5 prints as it is written."""
    if isinf(value):
        return Number("inf", detail=inf) if value > 0 else -Number("inf", detail=inf)
    return Number("", detail=Fraction(str(value)))


def _source(node: Typed, operands: Sequence[Printed]) -> Printed:
    """A node as source, given its operands as source."""
    arguments = [text for text, _ in operands]
    match node:
        case Number(name=""):
            context = Context(prec=MAX_DIGITS)  # It was written in decimal, so this is exact.
            number = context.normalize(context.divide(*node.value.as_integer_ratio()))
            return f"{number:f}" if number.adjusted() in _PLAIN_EXPONENTS else f"{number:e}", ATOM
        case Delay():
            return f"{node.name}[t-{node.steps}]", ATOM
        case Index():
            return f"index({node.name})", ATOM
        case MatMul():
            return f"{node.matrix} @ {bracketed(FACTOR, operands[0])}", FACTOR
        case Apply() if PRIMITIVES[node.name].symbol:
            return infix(node.name, operands)
        case Weights():
            return node.name + ".T" * node.transposed, ATOM
        case Apply() if PRIMITIVES[node.name].mixes:
            arguments = _with_axes(node, arguments)
        case Reshape():
            return f"reshape({arguments[0]}, {spell(node.source)} -> {spell(node.target)})", ATOM
        case Join():
            return f"[{', '.join(arguments)}]", ATOM
        case Piece():
            return f"split({arguments[0]}, {', '.join(map(spell, node.parts))})[{node.place}]", ATOM
        case At():
            return f"at({arguments[0]}, {node.name}, {node.index})", ATOM
        case SlidingWindow():
            return f"window({arguments[0]}, {node.axis})", ATOM
        case Spread():
            return operands[0]
    return f"{node.name}({', '.join(arguments)})" if arguments else node.name, ATOM


def _with_axes(node: Typed, arguments: list[str]) -> list[str]:
    """The arguments of a function that mixes coordinates. A lone axis goes without saying."""
    record = PRIMITIVES[node.name]
    over = list(node.over) if len({a for each in node.operands for a in each.axes}) > 1 else []
    over = [" -> ".join(over)] if node.name == "solve" else over
    options = zip(record.optional, arguments[record.arity :], strict=False)
    return [*arguments[: record.arity], *over, *(f"{name}={text}" for name, text in options)]


def spell(axes: Axes) -> str:
    """Axes as an annotation has them."""
    if len(axes) > 1:
        return f"({', '.join(axes)})"
    return axes[0] if axes else "scalar"


def infix(op: str, operands: Sequence[Printed]) -> Printed:
    """An operator with its operands. The language groups them as Python does."""
    symbol, left, right = PRIMITIVES[op].symbol, operands[0], operands[-1]
    if op == "neg":
        return symbol + bracketed(FACTOR, left), FACTOR
    if op == "pow":
        return f"{bracketed(ATOM, left)} ** {bracketed(FACTOR, right)}", FACTOR
    level = _LEVELS.get(op, COMPARISON)
    return f"{bracketed(max(level, SUM), left)} {symbol} {bracketed(level + 1, right)}", level


def bracketed(level: int, printed: Printed) -> str:
    """The text, in brackets unless it binds at least as tightly as `level`."""
    return printed[0] if printed[1] >= level else f"({printed[0]})"


def postorder(root: Typed) -> list[Typed]:
    """Each operation after its operands, left to right. A name appears each time it is read."""
    found, pending = [], [root]
    while pending:
        found.append(pending.pop())
        pending.extend(found[-1].operands)
    return found[::-1]


def fold(root: Typed, visit: Callable[[Any, Sequence[T]], T]) -> T:
    """Calls `visit(node, its operands' results)` bottom up, at any depth, and gives the root's."""
    stack: list[T] = []
    for node in postorder(root):
        first = len(stack) - len(node.operands)
        stack[first:] = [visit(node, stack[first:])]
    return stack[0]
