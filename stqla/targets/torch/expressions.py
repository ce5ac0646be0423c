"""Prints a cell's expressions as Python that calls PyTorch."""

import builtins
import keyword
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import dropwhile
from typing import Any

from stqla.ir import nodes
from stqla.ir.cell import Cell, Param
from stqla.ir.nodes import ATOM, COMPARISON, FACTOR, SUM, Axes
from stqla.primitives import PRIMITIVES, Arithmetic, Namespace, Primitive

LONGEST = 160  # characters in an operand; a longer one gets its own line, which bounds the nesting

# The generated file's own names, which no name from the cell may hide.
_OWN = """torch nn math partial linear dropout self past number dtype shape sizes consts
    input_size hidden_size SimpleNamespace w rounded"""

HELPERS = {
    "product": '''def product(matrix, operand, axes, *shape):
    """Applies a matrix, or one for each block, to the last `axes` axes. Gives them `shape`."""
    lead = operand.shape[: operand.dim() - axes]
    rows = operand.reshape(*lead, *matrix.shape[:-2], 1, matrix.shape[-1])
    return (rows @ matrix.mT).reshape((*lead, *shape))''',
    "symmetric": """def symmetric(matrix):
    return (matrix + matrix.mT) / 2""",
    "uniform": """def uniform(low, high, shape):
    return low + (high - low) * torch.rand(shape)""",
    "normal": """def normal(mean, std, shape):
    return mean + std * torch.randn(shape)""",
    "orthogonal": """def orthogonal(like):
    blocks = torch.empty(like.shape).view(-1, *like.shape[-2:])
    return torch.stack([nn.init.orthogonal_(block) for block in blocks])""",
    "identity": """def identity(like):
    return torch.eye(*like.shape[-2:]).expand(like.shape)""",
}


@dataclass(frozen=True)
class Code(Arithmetic):
    """An expression. Its tensor ends in `axes`, and starts with the batch if it `varies`."""

    m: "Printer"
    text: str
    level: int = ATOM
    axes: Axes = ()
    varies: bool = False
    plain: bool = False  # a Python number, not a tensor
    positive: bool = False  # plain, and known to be above 0, so that Python cannot raise on it
    test: str = ""  # for a comparison, the same as booleans

    def at(self, level: int) -> str:
        return nodes.bracketed(level, (self.text, self.level))

    def then(self, suffix: str, **changes: Any) -> "Code":
        return replace(self, text=self.at(ATOM) + suffix, level=ATOM, test="", **changes)


class Printer(Namespace):
    """Also serves as the namespace `m` for the primitives that are defined from others."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.helpers: dict[str, str] = {}
        self.numbers: dict[tuple[str, str], None] = {}  # the sizes and constants that were printed
        self.varying = set(cell.inputs)
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._taken = {*_OWN.split(), *HELPERS, *dir(builtins), *keyword.kwlist}
        self._taken |= {name for name, primitive in PRIMITIVES.items() if primitive.mixes}

    def name(self, kind: str, written: str) -> str:
        """The written name, changed only as much as Python needs."""
        if kind in ("size", "const"):
            self.numbers[kind, written] = None
        if (kind, written) not in self._names:
            name = f"v{written}" if written.startswith("_") else written
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[kind, written] = name
        return self._names[kind, written]

    def sizes(self, axes: Axes) -> list[str]:
        return [self.name("size", axis) for axis in axes]

    def statement(self, line: str) -> list[str]:
        """The line, after those that define the long operands in it."""
        lines, self._lines = [*self._lines, line], []
        return lines

    def expression(self, expr: nodes.Typed, filling: Param | None = None) -> Code:
        """`filling` is the parameter whose initial value this is."""
        return nodes.fold(expr, partial(self._visit, filling))

    def tensor(self, code: Code) -> Code:
        return Code(self, f"number({code.text})") if code.plain else code

    def align(self, code: Code, wanted: Axes) -> Code:
        """The code with its axes in the order of `wanted`, and size 1 for those that it lacks."""
        if code.axes == wanted or not (code.axes or code.varies):
            return code
        order = [code.axes.index(axis) - len(code.axes) for axis in wanted if axis in code.axes]
        if order != sorted(order):
            code = code.then(f".movedim({tuple(order)}, {tuple(sorted(order))})")
        index = [":" if axis in code.axes else "None" for axis in wanted]
        if not code.varies:  # broadcasting adds the leading ones
            index = index[index.index(":") :]
        index = list(dropwhile(":".__eq__, index))
        return code.then(f"[..., {', '.join(index)}]" if index else "", axes=wanted)

    def apply(self, op: str, *operands: Code | float, over: str = "") -> Code:
        """A primitive, on operands that broadcast as they are. Reductions keep their axes."""
        record = PRIMITIVES[op]
        args = [self._short(a) if isinstance(a, Code) else self.literal(a) for a in operands]
        if record.mixes == "reduces":
            return Code(self, f"torch.{op}({args[0].text}, {over}, keepdim=True)")
        if record.mixes:
            if op not in self.helpers:
                self._define(record)
            return Code(self, f"{op}({args[0].text}, {over})")
        if record.define:
            return record.define(self, *args)
        varies = any(arg.varies for arg in args)
        if record.symbol:
            return replace(self._operator(op, args), varies=varies)
        if op in ("sqrt", "log") and args[0].positive:
            return Code(self, f"math.{op}({args[0].text})", plain=True, positive=op == "sqrt")
        texts = [self.tensor(arg).text for arg in args]
        if op == "dropout":
            rate = args[1].text if args[1].plain else f"float({args[1].text})"
            return Code(self, f"dropout({texts[0]}, {rate}, self.training)", varies=varies)
        if op == "where":
            texts[0] = args[0].test or f"{self.tensor(args[0]).at(SUM)} != 0"
        return Code(self, f"{record.torch}({', '.join(texts)})", varies=varies)

    def _define(self, record: Primitive) -> None:
        """Adds a helper for a primitive that mixes coordinates, from its definition."""
        assert record.define
        pending, self._lines = self._lines, []
        body = self.statement(f"return {record.define(self, Code(self, 'x'), over='over').text}")
        self.helpers[record.name] = "\n    ".join([f"def {record.name}(x, over):", *body])
        self._lines = pending

    def _operator(self, op: str, args: list[Code]) -> Code:
        a, b = args[0], args[-1]
        # Python raises where PyTorch gives an infinity or NaN, and its comparisons give no tensor.
        safe = op in ("add", "sub", "mul", "neg") or (op == "div" and b.positive)
        a = self.tensor(a) if b.plain and not safe else a
        b = b.then("") if op == "pow" else b  # An exponent reads better in brackets.
        text, level = nodes.infix(op, [(a.text, a.level), (b.text, b.level)])
        if level == COMPARISON:
            return Code(self, f"({text}).to(dtype)", test=text)
        positive = a.positive and b.positive and op not in ("sub", "neg")
        return Code(self, text, level, plain=a.plain and b.plain, positive=positive)

    def literal(self, value: Fraction | float) -> Code:
        whole = -(2**24) < value < 2**24 and value == int(value)
        text = repr(int(value) if whole else float(value)).replace("inf", "math.inf")
        return Code(self, text, ATOM if value >= 0 else FACTOR, plain=True, positive=value > 1e-30)

    def _short(self, code: Code) -> Code:
        if len(code.text) <= LONGEST:
            return code
        name = self.name("part", f"part{len(self._lines) + 1}")
        self._lines.append(f"{name} = {code.text}")
        return replace(code, text=name, level=ATOM, test="")

    def helper(self, name: str, *args: str) -> str:
        self.helpers[name] = HELPERS[name]
        return f"{name}({', '.join(args)})"

    def _visit(self, filling: Param | None, node: Any, args: Sequence[Code]) -> Code:
        name, axes = node.name, filling.grid if filling else node.axes
        match node:
            case nodes.Number():
                return self.literal(node.value)
            case nodes.Const():
                return Code(self, self.name("const", name), plain=True)
            case nodes.Size():
                return Code(self, self.name("size", name), plain=True, positive=True)
            case nodes.Input() | nodes.Variable():
                return Code(self, self.name("value", name), ATOM, axes, name in self.varying)
            case nodes.Parameter():
                return Code(self, f"{'self' if filling else 'w'}.{name}", axes=node.axes)
            case nodes.Delay():
                steps = (
                    node.steps if isinstance(node.steps, int) else self.name("const", node.steps)
                )
                return Code(self, f'past["{name}"][-{steps}]', ATOM, axes, varies=True)
            case nodes.Index():
                return Code(self, f"number(range({self.name('size', name)}))", axes=node.axes)
            case nodes.Weights():
                return Code(self, f"self.{name}.reshape(shape)", axes=axes)
            case nodes.Draw() if args:
                bounds = [self.align(arg, axes).text for arg in args]
                return Code(self, self.helper(name, *bounds, "shape"), axes=axes)
            case nodes.Draw() if filling:
                drawn = self.helper(name, f"self.{filling.name}")
                return Code(self, f"{drawn}.reshape(shape)", axes=axes)
            case nodes.MatMul():
                return self._product(self.cell.params[name], node.transposed, self._short(args[0]))
        if PRIMITIVES[name].mixes:
            return self._mix(name, self.tensor(self._short(args[0])), node.over)
        if not any(arg.axes for arg in args):
            return self.apply(name, *args)
        return replace(self.apply(name, *[self.align(arg, axes) for arg in args]), axes=axes)

    def _product(self, param: Param, transposed: bool, operand: Code) -> Code:
        source, target = param.per + (param.source or ()), param.per + param.axes
        matrix = f"w.{param.name}"
        if transposed:
            matrix, source, target = f"{matrix}.mT", target, source
        v = f"rounded({self.tensor(self.align(operand, source)).text})"
        if len(source) == len(target) == 1 and not param.per:
            text = f"linear({v}, {matrix})"
        else:
            text = self.helper("product", matrix, v, str(len(source)), *self.sizes(target))
        return Code(self, text, ATOM, target, operand.varies)

    def _mix(self, op: str, operand: Code, over: Axes) -> Code:
        if not over:  # a scalar mixes with itself alone
            inner = self._mix(op, operand.then("[..., None]", axes=("",)), ("",))
            return inner.then("[..., 0]", axes=()) if inner.axes else inner
        dims = tuple(operand.axes.index(axis) - len(operand.axes) for axis in over)
        spelled = str(dims[0] if len(dims) == 1 else dims)
        if PRIMITIVES[op].mixes == "reduces":
            kept = tuple(axis for axis in operand.axes if axis not in over)
            return operand.then(f".{op}({spelled})", axes=kept)
        return replace(
            self.apply(op, operand, over=spelled), axes=operand.axes, varies=operand.varies
        )
