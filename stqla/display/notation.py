"""The two notations for formulas and the lines that hold them: plain text and LaTeX."""

import re
from typing import Any
from unicodedata import normalize

from sympy import Expr, MatrixBase, Symbol
from sympy.printing.latex import LatexPrinter
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from stqla.analysis.algebra.intervals import Interval
from stqla.analysis.algebra.symbols import called
from stqla.analysis.packing.blocks import labels_of, written_name
from stqla.display.words import table
from stqla.ir.latex import COMPARISONS, decimals, tex_function, tex_name
from stqla.primitives import PRIMITIVES

_LONGEST_UNBROKEN = 200  # characters of LaTeX in a formula that is taken to fit on one line
_SIGNS = {"->": r"\to", "⊙": r"\odot", "∘": r"\circ", "−": "-", "\\": r"\backslash"}


class Notation:
    """Plain text. A line is made of `math`, which takes what `show` gives, and of `prose`."""

    transposed, diagonal = "ᵀ", "diag"
    product_of_matrices = "v[t] = Σ[s=1..t](A[t] ··· A[s+1] b[s]) + A[t] ··· A[1] v[0]"

    def show(self, expr: Expr) -> str:
        return _Text({"full_prec": False}).doprint(decimals(expr))

    def math(self, formula: str) -> str:
        return formula

    def prose(self, text: str) -> str:
        return text

    def equation(self, left: Expr, right: Expr) -> str:
        return self.math(f"{self.show(left)} = {self.show(right)}")

    def matrix(self, matrix: MatrixBase) -> list[str]:
        rows = table((map(self.show, row) for row in matrix.tolist()), indent=0)
        return [f"[{row:{max(map(len, rows))}}]" for row in rows]

    def derivative(self, of: str, by: Symbol, entry: Expr, within: Interval, complex: bool) -> str:
        return f"∂{of}/∂{by} = {self.show(entry)}   {'of modulus ' if complex else ''}in {within}"


class _LatexNotation(Notation):
    transposed, diagonal = r"{}^{\top}", r"\operatorname{diag}"
    product_of_matrices = r"v_t = \sum_{s=1}^{t} A_t \cdots A_{s+1} b_s + A_t \cdots A_1 v_0"

    def show(self, expr: Expr) -> str:
        return _Tex({"long_frac_ratio": 4}).doprint(decimals(expr))

    def math(self, formula: str) -> str:
        # TeX breaks a line after an operator, but never between `\left` and `\right`.
        if len(formula) > _LONGEST_UNBROKEN and "{matrix}" not in formula:
            formula = re.sub(r"\\(left|right)\b", "", formula)
            formula = formula.replace(r" \operatorname", r" \allowbreak\operatorname")
        return rf"$\displaystyle {formula}$"

    def prose(self, text: str) -> str:
        """The text may quote a cell, and none of it can become a command."""

        def escape(match: re.Match[str]) -> str:
            c = match[0]
            if c in _SIGNS or c in "<>":
                return f"${_SIGNS.get(c, c)}$"
            if c.isdigit():  # the subscript of a made-up name
                return f"$_{{{normalize('NFKC', c)}}}$"
            return rf"\{c}{{}}" if c.isascii() else f"${tex_name(c)}$"

        return re.sub(r"->|[₀-₉]+|[\\{}$&#%_^~<>]|[^\x00-\x7f]", escape, text.replace("`", ""))

    def matrix(self, matrix: MatrixBase) -> list[str]:
        return [self.math(self.show(matrix))]

    def derivative(self, of: str, by: Symbol, entry: Expr, within: Interval, complex: bool) -> str:
        left = rf"\frac{{\partial {_tex_block(of)}}}{{\partial {self.show(by)}}}"
        note = r"\text{, of modulus}" if complex else ""
        ends = str(within).replace("inf", r"\infty")
        return self.math(rf"{left} = {self.show(entry)}{note} \in {ends}")


PLAIN, LATEX = Notation(), _LatexNotation()


def _tex_block(name: str, index: str = "") -> str:
    """A name that may be of a block, as `W[0,1].T` is."""
    name, transposed = name.removesuffix(".T"), ".T" if name.endswith(".T") else ""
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
        return _tex_block(name, f"t-{_tex_names(back[:-1])}" if back else "")

    def _print_Indexed(self, expr: Any) -> str:
        return _tex_block(expr.base.name, self._print(expr.indices[0]))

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
            if len(args) == 1 and called(expr.args[0]) == "matmul":  # It has brackets of its own.
                args = [args[0].removeprefix(r"\left(").removesuffix(r"\right)")]
            text = rf"{tex_function(normalize('NFKC', name))}\left({', '.join(args)}\right)"
        return f"{text}^{{{exp}}}" if exp else text
