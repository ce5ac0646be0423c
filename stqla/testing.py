"""Hypothesis strategies for random cells, to test claims that should hold for every cell.

The cells are numerically tame: at their initial weights, on inputs of order 1, every loop
contracts and every function is used away from its poles. Each takes any `input_size` and
`hidden_size`, and its other sizes have small defaults. The first output is always in H.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hypothesis import strategies as st

from stqla.catalog import parse
from stqla.ir.cell import Cell

T = TypeVar("T")

# Each has a slope of about 1 at most, so any of them can stand on a loop.
_UNARY = (
    *(f"{name}({{}})" for name in ("tanh", "sigmoid", "relu", "softplus", "silu", "gelu")),
    *("sin({})", "cos({})", "abs({})", "-({})", "exp(-sigmoid({}))", "expm1(-sigmoid({}))"),
    *("log(1 + sigmoid({}))", "log1p(sigmoid({}))", "sqrt(1 + sigmoid({}))", "sigmoid({}) ** 2"),
)
_BINARY = (
    *("({} + {})", "({} - {})", "sigmoid({}) * {}", "{} * tanh({})", "{} / (1 + sigmoid({}))"),
    *("max({}, {})", "min({}, {})", "logaddexp({}, {})", "(1 + sigmoid({})) ** tanh({})"),
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def cells(**options: Any) -> st.SearchStrategy[Cell]:
    """The cells of `sources`, parsed. It takes the same options."""
    return sources(**options).map(parse)


@st.composite
def sources(
    draw: st.DrawFn,
    *,
    dense: bool = True,
    several_axes: bool = True,
    several_ports: bool = True,
    stopgrad: bool = True,
    dropout: bool = False,
    max_stages: int = 3,
) -> str:
    """The text of a valid cell, in which everything reaches an output.

    dense: loops may pass through a matrix or mix coordinates, so the cell may not be separated.
    several_axes: there may be matrix states, heads and `per` matrices.
    several_ports: there may be further inputs and outputs, some of them scalars.
    stopgrad: `stopgrad` may appear, which makes gradients differ from finite differences.
    dropout: `dropout` may appear, which makes a module random until `eval()`.
    max_stages: the most stages, each a loop or a layer that reads the one before.
    """
    extras = ("stopgrad({})",) * stopgrad + ("dropout({}, 0.25)",) * dropout
    writer = _RandomCell(draw, _UNARY + extras)
    stages: list[Callable[[], str]] = [writer.affine, writer.pointwise, writer.coupled]
    stages += [writer.layer, writer.residual, writer.scalar_loop, writer.normalised_sum]
    stages += [writer.dense, writer.symmetric, writer.mixing_loop] * dense
    stages += [writer.matrix_state] * several_axes
    stages += [writer.delta_rule, writer.heads] * (dense and several_axes)
    if several_ports:
        writer.more_inputs()
    for _ in range(draw(st.integers(1, max_stages))):
        writer.last, writer.space = writer.pick(stages)(), "H"
    if several_ports:
        writer.more_outputs()
    return writer.text()


class _RandomCell:
    """Writes a cell stage by stage. A stage reads `last`, and returns its result's name, in H."""

    def __init__(self, draw: st.DrawFn, unary: Sequence[str]) -> None:
        self.draw, self.unary = draw, unary
        self.inputs, self.outputs = ["x: X"], list[str]()
        self.declarations, self.equations = list[str](), list[str]()
        self.last, self.space = "x", "X"
        self.count = 0

    def text(self) -> str:
        outputs = ", ".join([f"{self.last}: H", *self.outputs])
        header = f"cell Random({', '.join(self.inputs)}) -> {outputs}"
        return "\n  ".join([header, *self.declarations, *self.equations]) + "\n"

    def pick(self, options: Sequence[T]) -> T:
        return options[self.draw(st.integers(0, len(options) - 1))]

    def function(self, options: Sequence[str]) -> str:
        """Hypothesis favours small and repeated numbers, so the choice shifts as the cell grows."""
        return options[(self.pick(range(len(options))) + self.count) % len(options)]

    def activate(self, value: str) -> str:
        for _ in range(self.pick((1, 2, 3))):
            value = self.function(self.unary).format(value)
        return value

    def sometimes(self) -> bool:
        return self.pick((False, False, True))

    def name(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def declare(self, keyword: str, stem: str, rest: str) -> str:
        name = self.name(stem)
        self.declarations.append(f"{keyword} {name}{rest}")
        return name

    def param(self, shape: str) -> str:
        return self.declare("param", "W" if "->" in shape else "b", f": {shape}")

    def size(self, stem: str) -> str:
        return self.declare("size", stem, f" = {self.pick((2, 3, 1, 5))}")

    def define(self, value: str, name: str = "") -> str:
        name = name or self.name("v")
        self.equations.append(f"{name} = {value}")
        return name

    def past(self, name: str) -> str:
        steps: int | str = self.pick((1, 1, 1, 2, 3, 0))
        steps = steps or self.declare("const", "k", " = 2")
        return f"{name}[t-{steps}]"

    def state(self, axes: str = "H") -> str:
        name = self.name("s")
        if self.sometimes():
            start = "0.5" if self.sometimes() else f"tanh({self.param(axes)})"
            self.declarations.append(f"init {name} = {start}")
        return name

    def project(self, axes: str = "H") -> str:
        """A new type, downstream of the last stage."""
        shape = f"{self.space} -> {axes}"
        if self.sometimes():
            terms = [f"{self.param(f'{axes} -> {self.space}')}.T @ {self.last}"]
        else:
            terms = [f"{self.param(shape)} @ {self.last}"]
        if self.sometimes():
            terms.append(f"{self.param(shape)} @ {self.past(self.last)}")
        if self.sometimes():
            terms.append(self.param(axes))
        return f"({' + '.join(terms)})"

    def gate(self, axes: str = "H") -> str:
        return f"sigmoid({self.param(axes) if self.sometimes() else self.project(axes)})"

    def mix(self, value: str) -> str:
        """The norms get an offset, because they are ill-conditioned near a constant vector."""
        form = self.pick(("softmax({})", "rmsnorm(2 + tanh({}))", "mean({})", "layernorm"))
        if form == "layernorm":
            ramp = self.declare("buffer", "ramp", ": H = 4 * index(H)")
            return f"layernorm({ramp} + tanh({value}))"
        return form.format(value)

    def value(self, depth: int = 2) -> str:
        """An expression in H that reads the last stage."""
        form = self.pick(("leaf", "unary", "binary", "where", "mix")) if depth else "leaf"
        if form == "leaf":
            return self.project()
        first = self.value(depth - 1)
        if form == "unary":
            return self.activate(first)
        if form == "mix":
            return f"{self.mix(first)} * {self.gate()}"
        if form == "binary":
            return self.function(_BINARY).format(first, self.value(depth - 1))
        condition = f"{self.project()} {self.function(_COMPARISONS)} 0.1"
        return f"where({condition}, {first}, {self.value(depth - 1)})"

    def more_inputs(self) -> None:
        if self.sometimes():
            self.inputs.append("dt: scalar")
            self.last = self.define(f"sigmoid({self.pick(('dt', 'dt[t-1]'))}) * {self.last}")
        if self.sometimes():
            space = self.size("U")
            self.inputs.append(f"u: {space}")
            self.last = self.define(f"{self.project()} + {self.param(f'{space} -> H')} @ u")
            self.space = "H"

    def more_outputs(self) -> None:
        if self.sometimes():
            self.outputs.append(f"{self.define(f'mean({self.last})')}: scalar")
        if self.sometimes():
            space = self.size("Y")
            self.outputs.append(f"{self.define(self.project(space))}: {space}")

    def layer(self) -> str:
        return self.define(self.value())

    def residual(self) -> str:
        """Inconsistent, with no loop."""
        z = self.define(self.value(1))
        return self.define(f"{z} + tanh({self.param('H -> H')} @ {z})")

    def affine(self) -> str:
        s, f = self.state(), self.define(self.gate())
        self.define(f"{f} * {self.past(s)} + (1 - {f}) * {self.value()}", s)
        return self.define(f"{s} * {self.gate()}") if self.sometimes() else s

    def pointwise(self) -> str:
        s = self.state()
        inner = f"{self.gate()} * {self.past(s)} + {self.value(1)}"
        return self.define(f"0.75 * {self.activate(inner)}", s)

    def coupled(self) -> str:
        a, b, f = self.state(), self.state(), self.define(f"0.45 * {self.gate()}")
        link = self.pick(("{}", "tanh({})")).format(self.past(b))
        self.define(f"{f} * {self.past(a)} - {f} * {link} + {self.value(1)}", a)
        self.define(f"{f} * {self.past(b)} + 0.5 * {self.pick((self.past(a), a))}", b)
        return self.define(f"{a} + {b}")

    def scalar_loop(self) -> str:
        s, rate = self.state("scalar"), self.declare("const", "rate", " = 0.5")
        self.define(f"{rate} * {self.past(s)} + sum({self.value(1)}) / H", s)
        return self.define(f"tanh({s} + {self.param('scalar')}) * {self.project()}")

    def normalised_sum(self) -> str:
        """A running maximum that starts at minus infinity, and a sum that it keeps in range."""
        m, s, z = self.name("m"), self.state(), self.define(self.project())
        self.declarations.append(f"init {m} = -inf")
        self.define(f"max({m}[t-1] - 0.5, {z})", m)
        return self.define(f"exp({m}[t-1] - 1 - {m}) * {s}[t-1] + exp({z} - {m})", s)

    def dense(self) -> str:
        s, matrix = self.state(), self.param("H -> H")
        fed = f"{matrix}{self.pick(('', '.T'))} @ {self.past(s)}"
        if self.sometimes():  # a deep transition, whose second matrix may be the first again
            second = f"{matrix}.T" if self.sometimes() else self.param("H -> H")
            fed = f"{second} @ ({self.gate()} * tanh({fed}))"
        if self.sometimes():  # the matrix only gates, which is consistent
            f = self.define(f"sigmoid(0.25 * {fed} + {self.project()})")
            return self.define(f"0.5 * {f} * {s}[t-1] + tanh({self.value(1)})", s)
        return self.define(f"tanh(0.5 * {fed} + {self.value(1)})", s)

    def symmetric(self) -> str:
        s, matrix = self.state(), self.declare("param", "V", ": symmetric")
        return self.define(f"0.5 * {matrix} @ {self.past(s)} + {self.value(1)}", s)

    def mixing_loop(self) -> str:
        s = self.state()
        mixed = self.mix(f"{self.past(s)} + {self.project()}")
        return self.define(f"0.5 * {mixed} + {self.value(1)}", s)

    def matrix_state(self) -> str:
        key = self.size("K")
        axes = self.pick((f"(H, {key})", f"({key}, H)"))
        s, decay = self.state(axes), self.gate(self.pick((key, "H")))
        if self.sometimes():
            decay = f"exp(-{decay} * exp({self.param(axes)}))"
        new = f"{decay} * {self.past(s)} + outer(tanh{self.project(key)}, {self.value(1)})"
        self.define(f"tanh({new})" if self.sometimes() else new, f"{s}: {axes}")
        read = self.pick((s, s, f"{s}[t-1]", f"softmax({s}, {key})"))
        return self.define(f"{self.pick(('sum', 'mean'))}({read} * tanh{self.project(key)}, {key})")

    def delta_rule(self) -> str:
        key = self.size("K")
        s, k = self.state(f"(H, {key})"), self.define(f"softmax({self.project(key)})")
        error = f"{self.value(1)} - sum({s}[t-1] * {k}, {key})"
        self.define(f"0.9 * {s}[t-1] + outer({k}, {self.gate()} * ({error}))", s)
        return self.define(f"sum({s} * tanh{self.project(key)}, {key})")

    def heads(self) -> str:
        head, key = self.size("G"), self.size("K")
        axes = f"({head}, {key})"
        s, blocks = self.state(axes), self.param(f"{key} -> {key} per {head}")
        fed = f"{blocks}{self.pick(('', '.T'))} @ {self.past(s)}"
        self.define(f"tanh(0.5 * {self.gate(head)} * {fed} + {self.project(axes)})", s)
        return self.define(f"{self.param(f'{axes} -> H')} @ {s}")
