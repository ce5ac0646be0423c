"""Writes a random cell's names, declarations and expressions, which its stages put together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from hypothesis import strategies as st

from stqla.testing.pair import Excerpt, either, spelled

T = TypeVar("T")

# Each has a slope of about 1 at most, so any of them can stand on a loop.
_UNARY = (
    *(f"{name}({{}})" for name in ("tanh", "sigmoid", "relu", "softplus", "silu", "gelu")),
    *("sin({})", "cos({})", "abs({})", "-({})", "exp(-sigmoid({}))", "expm1(-sigmoid({}))"),
    *("log(1 + sigmoid({}))", "log1p(sigmoid({}))", "sqrt(1 + sigmoid({}))", "sigmoid({}) ** 2"),
    *("atan({})", "tan(0.5 * tanh({}))", "erf(0.8 * ({}))", "gelu_tanh({})", "logsigmoid({})"),
    *("elu({})", "elu({}, alpha=0.5)", "leaky_relu({})", "leaky_relu({}, negative_slope=0.2)"),
    either("rsqrt(1 + sigmoid({0}))", "(1 / sqrt(1 + sigmoid({0})))"),
    either("clamp({0}, -0.7, 0.9)", "min(max({0}, -0.7), 0.9)"),
)
_OPTIONAL_UNARY = {
    "stopgrad": ("stopgrad({})", "surrogate(tanh({0}), sin({0}))"),
    "dropout": ("dropout({}, 0.25)", "locked_dropout({}, 0.25)"),
    "noise": ("normal({}, 0.1)", "({} + uniform(-0.1, 0.1))", "(({}) * bernoulli(0.8))"),
}
_BINARY = (
    *("({} + {})", "({} - {})", "sigmoid({}) * {}", "{} * tanh({})", "{} / (1 + sigmoid({}))"),
    *("max({}, {})", "min({}, {})", "logaddexp({}, {})", "(1 + sigmoid({})) ** tanh({})"),
    "clamp({}, -sigmoid({}), 0.9)",
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# The offsets keep an operand of exactly 0 away from the jumps, where rounding would decide.
_JUMPS = (
    *(f"{name}({{}} + 0.3)" for name in ("sign", "floor", "ceil", "round")),
    *("(({} + 0.3) % 0.75)", "(({0} + 0.3) % (-1 - sigmoid({0})))"),
)
# The norms get an offset, because they are ill-conditioned near a constant vector.
_MIXING = (
    *("softmax({0})", "rmsnorm(2 + tanh({0}){eps})", "mean({0})"),
    *("layernorm({ramp} + tanh({0}){eps})", "normalize(2 + tanh({0}){eps})", "amax({0})"),
    *(either("amin({0})", "(-amax(-({0})))"), "(logsumexp({0}) - log(H))", "(cumsum({0}) / H)"),
)


class Allowed(NamedTuple):
    """The options of `sources`."""

    dense: bool = True
    several_axes: bool = True
    several_ports: bool = True
    statics: bool = False
    complex: bool = True
    stopgrad: bool = True
    dropout: bool = False
    noise: bool = False


class Section(NamedTuple):
    """A loop or a layer. It reads the cell's `last` value, and gives its result's name, in H."""

    write: Callable[["RandomCell"], str]
    needs: tuple[str, ...] = ()  # the options that must allow it
    twofold: bool = False  # whether it also has a written-out spelling
    nests: bool = False  # whether it holds another stage


class RandomCell:
    """A cell so far. Its text has two spellings at once, marked by `either`."""

    def __init__(self, draw: st.DrawFn, allowed: Allowed, stages: Sequence[Section]) -> None:
        self.draw, self.allowed, self.stages = draw, allowed, stages
        optional = [forms for name, forms in _OPTIONAL_UNARY.items() if getattr(allowed, name)]
        self.unary = sum(optional, _UNARY)
        self.inputs, self.outputs = ["x: X"], list[str]()
        self.preamble = list[str]()  # the imports, functions and cells before this cell
        self.declarations, self.equations = list[str](), list[str]()
        self.excerpts: dict[str, Excerpt] = {}
        self.last, self.space = "x", "X"
        self.static: tuple[str, str] | None = None  # a static input, and its space
        self.count = 0

    def cell(self, name: str, inputs: list[str], outputs: list[str]) -> str:
        """The statements so far, under a header."""
        header = f"cell {name}({', '.join(inputs)}) -> {', '.join(outputs)}"
        return "\n  ".join([header, *self.declarations, *self.equations])

    def text(self, side: int) -> str:
        own = self.cell("Random", self.inputs, [f"{self.last}: H", *self.outputs])
        lines = spelled("\n".join([*dict.fromkeys(self.preamble), own]), side).splitlines()
        return "".join(f"{line}\n" for line in lines if line.strip())

    def add_stage(self, among: Sequence[Section]) -> str:
        fitting = [s for s in among if all(getattr(self.allowed, need) for need in s.needs)]
        self.last, self.space = self.pick(fitting).write(self), "H"
        return self.last

    def add_inner_stage(self) -> str:
        return self.add_stage([stage for stage in self.stages if not stage.nests])

    def pick(self, options: Sequence[T]) -> T:
        return options[self.draw(st.integers(0, len(options) - 1))]

    def function(self, options: Sequence[str]) -> str:
        """Hypothesis favours small and repeated numbers, so the choice shifts as the cell grows."""
        return options[(self.pick(range(len(options))) + self.count) % len(options)]

    def activate(self, value: str) -> str:
        for _ in range(self.pick((1, 2, 3))):
            value = self.function(self.unary).format(value)
        return value

    def coin(self) -> bool:
        return self.pick((False, True))

    def sometimes(self, allowed: Any = True) -> bool:
        return bool(allowed) and self.pick((False, False, True))

    def name(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def declare(self, keyword: str, stem: str, rest: str) -> str:
        name = self.name(stem)
        self.declarations.append(f"{keyword} {name}{rest}")
        return name

    def param(self, shape: str) -> str:
        return self.declare("param", "W" if "->" in shape else "b", f": {shape}")

    def packed(self, keyword: str, stem: str, rest: str) -> str:
        """A declaration that only the packed spelling has."""
        name = self.declare(keyword, stem, rest)
        self.declarations[-1] = either(self.declarations[-1])
        return name

    def excerpt(self, shape: str, whole: str, *entries: Any) -> str:
        """A parameter that only the written-out spelling has: these entries of `whole`."""
        name = self.param(shape)
        self.declarations[-1] = either("", self.declarations[-1])
        self.excerpts[name] = Excerpt(whole, entries)
        return name

    def size(self, stem: str) -> str:
        return self.declare("size", stem, f" = {self.pick((2, 3, 1, 5))}")

    def define(self, value: str, name: str = "") -> str:
        name = name or self.name("v")
        self.equations.append(f"{name} = {value}")
        return name

    def define_twice(self, packed: Sequence[str], written: Sequence[str]) -> None:
        """Whole equations, for each spelling."""
        self.equations.append(either("\n  ".join(packed), "\n  ".join(written)))

    def past(self, name: str) -> str:
        steps: int | str = self.pick((1, 1, 1, 2, 3, 0))
        steps = steps or self.declare("const", "k", " = 2")
        return f"{name}[t-{steps}]"

    def state(self, axes: str = "H") -> str:
        name = self.name("s")
        if self.sometimes(self.static):
            self.declarations.append(f"init {name} = tanh({self.from_static(axes)})")
        elif self.sometimes():
            start = "0.5" if self.sometimes() else f"tanh({self.param(axes)})"
            self.declarations.append(f"init {name} = {start}")
        return name

    def from_static(self, axes: str) -> str:
        assert self.static
        name, space = self.static
        return f"{self.param(f'{space} -> {axes}')} @ {name}"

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
        if self.sometimes(self.static):
            terms.append(self.from_static(axes))
        return f"({' + '.join(terms)})"

    def gate(self, axes: str = "H") -> str:
        if self.sometimes(self.static):
            return f"sigmoid({self.from_static(axes)})"
        return f"sigmoid({self.param(axes) if self.sometimes() else self.project(axes)})"

    def mix(self, value: str) -> str:
        form = self.function(_MIXING)
        ramp = self.declare("buffer", "ramp", ": H = 4 * index(H)") if "ramp" in form else ""
        return form.format(value, ramp=ramp, eps=", eps=0.01" * self.sometimes("eps" in form))

    def value(self, depth: int = 2) -> str:
        """An expression in H that reads the last stage."""
        form = self.pick(("leaf", "unary", "binary", "where", "mix", "jump")) if depth else "leaf"
        if form == "leaf":
            return self.project()
        first = self.value(depth - 1)
        if form == "unary":
            return self.activate(first)
        if form == "mix":
            return f"{self.mix(first)} * {self.gate()}"
        if form == "jump":
            return f"tanh({first}) * {self.function(_JUMPS).format(self.project())}"
        if form == "binary":
            return self.function(_BINARY).format(first, self.value(depth - 1))
        condition = f"{self.project()} {self.function(_COMPARISONS)} 0.1"
        return f"where({condition}, {first}, {self.value(depth - 1)})"

    def more_inputs(self) -> None:
        if self.sometimes():
            self.inputs.append("dt: scalar")
            self.declarations += ["assume -100 < dt < 100"] * self.sometimes()
            self.last = self.define(f"sigmoid({self.pick(('dt', 'dt[t-1]'))}) * {self.last}")
        if self.allowed.statics and not self.sometimes():
            self.static = "c", "scalar" if self.sometimes() else self.size("C")
            self.inputs.append(f"c: {self.static[1]} static")
            self.last = self.define(f"sigmoid({self.from_static(self.space)}) * {self.last}")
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
            space = f"({space}, H)" if self.sometimes(self.allowed.several_axes) else space
            self.outputs.append(f"{self.define(self.project(space))}: {space}")
