"""The algebra's SymPy expressions, as text and as LaTeX."""

import re
from typing import Any
from unicodedata import normalize

from sympy import Expr, Symbol
from sympy.printing.latex import LatexPrinter
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from stqla.analysis.blocks import labels_of, written_name
from stqla.analysis.calls import called
from stqla.ir.latex import COMPARISONS, decimals, tex_function, tex_name
from stqla.primitives import PRIMITIVES


def plain(expr: Expr) -> str:
    return _Text({"full_prec": False}).doprint(decimals(expr))


def tex(expr: Expr) -> str:
    return _Tex().doprint(decimals(expr))


def tex_block(name: str, index: str = "") -> str:
    """A name that may be of a block, as `W[0,1].T` is."""
    name, transposed = name.removesuffix(".T"), ".T" * name.endswith(".T")
    whole = written_name(name)
    labels = labels_of(name).replace("rest", r"\text{rest}").replace(" ", r"\,")
    return (tex_name(whole + transposed, index) if whole else "") + labels.replace(":", "{:}")


def _tex_names(text: str) -> str:
    """Names, with the numbers and signs between them left as they are."""
    return re.sub(r"[^\d ,()+-][^ ,()+-]*", lambda found: tex_name(found[0]), text)


class _Text(StrPrinter):
    def _print_Function(self, expr: Expr) -> str:
        name = called(expr)
        symbol = "@" if name == "matmul" else PRIMITIVES[name].symbol if name in PRIMITIVES else ""
        if not symbol:
            return f"{name}({', '.join(map(self._argument, expr.args))})"
        left, right = (self.parenthesize(arg, PRECEDENCE["Mul"]) for arg in expr.args)
        return f"({left} {symbol} {right})"

    def _argument(self, expr: Expr) -> str:
        """An operator's own brackets are not needed inside a call's."""
        text = self._print(expr)
        return text[1:-1] if expr.is_Function and text[0] == "(" else text

    def _print_Sum(self, expr: Any) -> str:
        [(index, first, last)] = expr.limits
        sign = "Σ" if expr.func.__name__ == "Sum" else "Π"
        body = self._print(expr.function)
        return f"{sign}[{index}={self._print(first).replace(' ', '')}..{last}]({body})"

    _print_Product = _print_Sum

    def _print_Infinity(self, expr: Expr) -> str:
        return "inf"


class _Tex(LatexPrinter):
    def _print_Symbol(self, expr: Symbol, style: str = "") -> str:
        if " -> " in expr.name:  # the axes of a reshape
            return r" \to ".join(map(_tex_names, expr.name.split(" -> ")))
        name, _, back = expr.name.partition("[t-")
        return tex_block(name, f"t-{_tex_names(back[:-1])}" * bool(back))

    def _print_Indexed(self, expr: Any) -> str:
        return tex_block(expr.base.name, self._print(expr.indices[0]))

    def _print_Function(self, expr: Expr, exp: str | None = None) -> str:
        name, args = called(expr), [self._print(arg) for arg in expr.args]
        if name == "matmul":
            matrix = self.parenthesize(expr.args[0], PRECEDENCE["Mul"])
            text = rf"\left({matrix}\,{self.parenthesize(expr.args[1], PRECEDENCE['Add'])}\right)"
        elif name == "Γ":
            text = rf"\Gamma\left({', '.join(args)}\right)"
        elif name in COMPARISONS:
            text = rf"\left[{args[0]} {COMPARISONS[name]} {args[1]}\right]"
        else:
            text = rf"{tex_function(normalize('NFKC', name))}\left({', '.join(args)}\right)"
        return f"{text}^{{{exp}}}" if exp else text
