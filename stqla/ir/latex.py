"""A cell's names and equations in LaTeX, as a paper would set them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from math import inf

from sympy import Expr, Float, Rational, S, Symbol, latex
from sympy.printing.latex import greek_letters_set

from stqla.ir import nodes
from stqla.ir.nodes import ATOM, FACTOR, PRODUCT, SUM, Printed
from stqla.ir.typed import TypedCell

COMPARISONS = {"lt": "<", "le": r"\le", "eq": "=", "gt": ">", "ge": r"\ge", "ne": r"\ne"}
MOST_PLACES, LARGEST_DECIMAL = 8, 10**6  # past either, a number is shown as a fraction


def equations(cell: TypedCell) -> list[str]:
    """The rows of an `align`, as written in the cell."""
    return [
        f"{tex_name(name, 't')} &= {nodes.fold(equation.expr, _print)[0]}"
        for name, equation in cell.equations.items()
    ]


def aligned(rows: Iterable[str], environment: str = "align*") -> str:
    body = " \\\\\n".join(rows)
    return f"\\begin{{{environment}}}\n{body}\n\\end{{{environment}}}"


def _at(level: int, printed: Printed) -> str:
    return printed[0] if printed[1] >= level else rf"\left({printed[0]}\right)"


def _print(node: nodes.Typed, operands: Sequence[Printed]) -> Printed:
    name = node.name
    if isinstance(node, nodes.Number):
        value = S(inf) if node.value == inf else Rational(*node.value.as_integer_ratio())
        text = r"\pi" if name == "pi" else latex(decimals(value))
        return text, FACTOR if "^" in text else ATOM
    if isinstance(node, nodes.Delay):
        return tex_delayed(name, str(node.steps)), ATOM
    if isinstance(node, nodes.MatMul):
        return rf"{tex_name(node.matrix)}\,{_at(ATOM, operands[0])}", FACTOR
    if not isinstance(node, nodes.Apply):
        return tex_name(name, "t" * isinstance(node, nodes.Input | nodes.Variable)), ATOM
    a, b = operands[0], operands[-1]
    if name in ("add", "sub"):
        return f"{_at(SUM, a)} {'+' if name == 'add' else '-'} {_at(PRODUCT, b)}", SUM
    if name in ("mul", "outer"):
        vectors = all(operand.axes for operand in node.operands)
        sign = r"\otimes" if name == "outer" else r"\odot" if vectors else r"\cdot"
        return f"{_at(PRODUCT, a)} {sign} {_at(FACTOR, b)}", PRODUCT
    if name in COMPARISONS:
        return rf"\left[{a[0]} {COMPARISONS[name]} {b[0]}\right]", ATOM
    special = {
        "neg": (f"-{_at(FACTOR, a)}", SUM),
        "div": (rf"\frac{{{a[0]}}}{{{b[0]}}}", FACTOR),
        "pow": (f"{{{_at(ATOM, a)}}}^{{{b[0]}}}", FACTOR),
        "sqrt": (rf"\sqrt{{{a[0]}}}", ATOM),
    }
    over = f"_{{{','.join(map(tex_name, node.over))}}}" * bool(node.over)
    arguments = ", ".join(text for text, _ in operands)
    return special.get(name, (rf"{tex_function(name)}{over}\left({arguments}\right)", ATOM))


def decimals(expr: Expr) -> Expr:
    """Writes 9/10 as the 0.9 that the cell had."""
    short = (n for n in expr.atoms(Rational) if n.q > 1 and 10**MOST_PLACES % n.q == 0)
    return expr.xreplace({n: Float(n) for n in short if abs(n) < LARGEST_DECIMAL})


def tex_name(name: str, index: str = "") -> str:
    """A name as a paper has it: `Wz` is W with a subscript z, and `index` joins the subscript."""
    name, transposed, _ = unicodedata.normalize("NFKC", name).partition(".T")
    head, tail = re.findall(r"^(.[^_\d]*)_?(.*)$", name)[0]
    if re.fullmatch(r"[A-Z][a-z]{1,3}|b[a-z]{1,2}", head):
        head, tail = head[0], name[1:]
    letters = rf"\{head}" if head in greek_letters_set - {"omicron"} else _letters(head)
    below = ",".join(filter(None, [_letters(tail), index]))
    return letters + f"_{{{below}}}" * bool(below) + r"^{\top}" * bool(transposed)


def tex_delayed(name: str, steps: str) -> str:
    return tex_name(name, f"t-{steps if steps.isdigit() else tex_name(steps)}")


def _letters(text: str) -> str:
    found: list[str] = []
    for c in unicodedata.normalize("NFD", text):
        name = unicodedata.name(c, "").lower()
        greek = name.rpartition(" ")[2].replace("lamda", "lambda")
        accent = {"\u0303": "tilde", "\u0302": "hat", "\u0304": "bar", "\u0307": "dot"}.get(c)
        if c.isascii():
            found.append(r"\_" if c == "_" else c)
        elif accent and found:
            found[-1] = rf"\{accent}{{{found[-1]}}}"
        elif name.startswith("greek") and greek in greek_letters_set:
            found.append(f"{{{latex(Symbol(greek.title() if c.isupper() else greek))}}}")
        else:
            found.append(rf"\mathtt{{U{ord(c):04X}}}")  # which any TeX engine can set
    return rf"\mathit{{{''.join(found)}}}" if len(found) > 1 else "".join(found)


def tex_function(name: str) -> str:
    stem, prime, _ = name.partition("'")
    return (r"\sigma" if stem == "sigmoid" else rf"\operatorname{{{stem}}}") + prime
