"""Prints the language's functions and operators as calls of PyTorch.

Where PyTorch has a function, the file calls it, and does not spell it out as the kernels do.
"""

from collections.abc import Sequence
from dataclasses import replace

from stqla.ir import nodes
from stqla.ir.nodes import COMPARISON, SUM, Axes
from stqla.primitives import PRIMITIVES, Namespace
from stqla.targets.torch.code import HELPERS, Code, LineWriter, others

_LONE = ""  # the name of an axis of size 1, which a scalar gains so that it can be summed over


class FunctionPrinter(LineWriter, Namespace):
    """It also serves as the namespace `m` of the primitives that are defined from others."""

    def apply(self, op: str, *operands: Code | float) -> Code:
        """A coordinatewise primitive, on operands that broadcast as they are."""
        record = PRIMITIVES[op]
        args = [self.short(a) if isinstance(a, Code) else self.literal(a) for a in operands]
        varies = max(arg.varies for arg in args)
        if record.symbol:
            return replace(self._operator(op, args), varies=varies)
        if op in ("sqrt", "log") and args[0].positive:
            return Code(self, f"math.{op}({args[0].text})", plain=True, positive=op == "sqrt")
        texts = [self.tensor(arg).text for arg in args[: record.arity]]
        if op in HELPERS:
            optional = [arg.text for arg in args[record.arity :]]
            return Code(self, self.helper(op, *texts, *optional), varies=varies)
        if not record.torch:
            assert record.define
            return record.define(self, *args)
        if op == "where":
            test = args[0].test or f"{self.tensor(args[0]).at(SUM)} != 0"
            either = args[1].complex or args[2].complex
            texts = [test, *(self.tensor(arg, either).text for arg in args[1:])]
        elif op == "imag":
            texts = [self.tensor(args[0], complex=True).text]
        return Code(self, f"{record.torch}({', '.join(texts)})", varies=varies)

    def _operator(self, op: str, args: list[Code]) -> Code:
        a, b = args[0], args[-1]
        if op == "pow" and a.complex:  # PyTorch takes a logarithm unless the exponent is an int.
            b = Code(self, self.whole(b), plain=True)
        # Python raises where PyTorch gives an infinity or NaN, and its comparisons give no tensor.
        safe = op in ("add", "sub", "mul", "neg") or (op in ("div", "remainder") and b.positive)
        a = self.tensor(a) if (b.plain or op == "remainder") and not safe else a
        b = b.then("") if op == "pow" else b  # An exponent reads better in brackets.
        text, level = nodes.infix(op, [(a.text, a.level), (b.text, b.level)])
        if level == COMPARISON:
            return Code(self, f"({text}).to(dtype)", test=text)
        positive = a.positive and b.positive and op in ("add", "mul", "div")
        return Code(self, text, level, plain=a.plain and b.plain, positive=positive)

    def mix(self, op: str, args: Sequence[Code], over: Axes) -> Code:
        """A primitive that mixes the coordinates along `over`."""
        if op == "solve":
            return self._solve(args[0], args[1], *over)
        if op == "dot":
            both = tuple(dict.fromkeys(args[0].axes + args[1].axes))
            product = self.apply("mul", *(self.align(arg, both) for arg in args))
            return self.mix("sum", [replace(product, axes=both)], over)
        operand, reduces = self.tensor(args[0]), PRIMITIVES[op].mixes == "reduces"
        if not over:
            lone = operand.then("[..., None]", axes=(*operand.axes, _LONE))
            mixed = self.mix(op, [lone, *args[1:]], (_LONE,))
            return mixed if reduces else mixed.then("[..., 0]", axes=operand.axes)
        if op in ("logdet", "inverse"):
            operand = self.ending_in(operand, over)
            axes = operand.axes[:-2] if reduces else operand.axes
            return operand.becomes(self.helper(op, operand.text), axes=axes)
        dims = tuple(operand.axes.index(axis) - len(operand.axes) for axis in over)
        spelled = str(dims[0] if len(dims) == 1 else dims)
        if op in HELPERS:
            optional = [arg.text for arg in args[1:]]
            return operand.becomes(self.helper(op, operand.text, spelled, *optional))
        axes = others(operand.axes, over) if reduces else operand.axes
        return operand.then(f".{op}({spelled})", axes=axes)

    def _solve(self, matrix: Code, b: Code, source: str, target: str) -> Code:
        shared = others(tuple(dict.fromkeys(matrix.axes + b.axes)), (source, target))
        matrix = self.align(self.ending_in(matrix, (source, target)), (*shared, source, target))
        b = self.align(self.ending_in(b, (source,)), (*shared, source))
        text = self.helper("solve", matrix.text, b.text)
        return Code(self, text, axes=(*shared, target), varies=max(matrix.varies, b.varies))
