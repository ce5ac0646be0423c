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
DISTRIBUTIONS = {"normal": r"\mathcal{N}", "uniform": r"\mathcal{U}", "bernoulli": r"\mathcal{B}"}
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
    """The text, in brackets unless it binds at least as tightly as `level`."""
    return printed[0] if printed[1] >= level else rf"\left({printed[0]}\right)"


def _print(node: nodes.Typed, operands: Sequence[Printed]) -> Printed:
    name = node.name
    if isinstance(node, nodes.Number):
        value = S(inf) if node.value == inf else Rational(*node.value.as_integer_ratio())
        text = r"\pi" if name == "pi" else latex(decimals(value))
        return text, FACTOR if "^" in text else ATOM
    if isinstance(node, nodes.Delay):
        return tex_name(name, f"t-{_steps(node.steps)}"), ATOM
    if isinstance(node, nodes.MatMul):
        return rf"{_at(ATOM, nodes.fold(node.weights, _print))}\,{_at(ATOM, operands[0])}", FACTOR
    if not operands:
        return _leaf(node), ATOM
    if not isinstance(node, nodes.Apply):
        return _rearranged(node, operands)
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
        "remainder": (rf"{_at(PRODUCT, a)} \bmod {_at(FACTOR, b)}", PRODUCT),
        "floor": (rf"\left\lfloor {a[0]} \right\rfloor", ATOM),
        "ceil": (rf"\left\lceil {a[0]} \right\rceil", ATOM),
        "complex": (rf"{_at(SUM, a)} + \mathrm{{i}}\,{_at(FACTOR, b)}", SUM),
        "conj": (rf"\overline{{{a[0]}}}", ATOM),
        "solve": (rf"{{{_at(ATOM, a)}}}^{{-1}}\,{_at(ATOM, b)}", FACTOR),
        "dot": (rf"\left\langle {a[0]}, {b[0]} \right\rangle_{{{_axes(node.over)}}}", ATOM),
    }
    return special.get(name) or _call(tex_function(name), _axes(node.over), operands)


def _leaf(node: nodes.Typed) -> str:
    match node:
        case nodes.Weights():
            return tex_name(node.name + ".T" * node.transposed)
        case nodes.Identity():
            return "I"
        case nodes.Index():
            return rf"\left(0, \dots, {tex_name(node.name)} - 1\right)"
    return tex_name(node.name, "t" * isinstance(node, nodes.Input | nodes.Variable))


def _rearranged(node: nodes.Typed, operands: Sequence[Printed]) -> Printed:
    """The nodes with operands that are not primitives."""
    first = _at(ATOM, operands[0])
    match node:
        case nodes.Reshape() if len(node.source) == 2 and node.source == node.target[::-1]:
            return rf"{{{first}}}^{{\top}}", FACTOR
        case nodes.Reshape():
            change = rf"{_axes(node.source) or 1} \to {_axes(node.target) or 1}"
            return _call(tex_function("reshape"), change, operands)
        case nodes.Join():
            return rf"\left[{'; '.join(text for text, _ in operands)}\right]", ATOM
        case nodes.Piece():
            return _call(tex_function("piece"), str(node.place + 1), operands)
        case nodes.At():
            index = nodes.fold(node.index, _print)[0]
            return rf"\left[{operands[0][0]}\right]_{{{tex_name(node.name)} = {index}}}", ATOM
        case nodes.SlidingWindow():
            return _call(tex_function("window"), tex_name(node.axis), operands[:1])
        case nodes.Grad():
            return rf"\nabla_{{{operands[1][0]}}}\,{first}", FACTOR
        case nodes.Noise():
            return _call(DISTRIBUTIONS[node.name], "", operands)
    return operands[0]


def _call(function: str, below: str, operands: Sequence[Printed]) -> Printed:
    arguments = ", ".join(text for text, _ in operands)
    return rf"{function}{f'_{{{below}}}' * bool(below)}\left({arguments}\right)", ATOM


def _axes(axes: nodes.Axes) -> str:
    return ",".join(map(tex_name, axes))


def decimals(expr: Expr) -> Expr:
    """Writes 9/10 as the 0.9 that the cell had."""
    short = (n for n in expr.atoms(Rational) if n.q > 1 and 10**MOST_PLACES % n.q == 0)
    return expr.xreplace({n: Float(n) for n in short if abs(n) < LARGEST_DECIMAL})


def tex_name(name: str, index: str = "") -> str:
    """A name as a paper has it: `Wz` is W with a subscript z, and `index` joins the subscript.

    The instance in `u.W` becomes a superscript.
    """
    name = unicodedata.normalize("NFKC", name)
    transposed, name = name.endswith(".T"), name.removesuffix(".T")
    holder, _, name = name.replace("._", ".").rpartition(".")
    above = f"({_letters(holder)})" * bool(holder) + r"\top" * transposed
    head, tail = re.findall(r"^(.[^_\d]*)_?(.*)$", name)[0]
    if re.fullmatch(r"[A-Z][a-z]{1,3}|b[a-z]{1,2}", head):
        head, tail = head[0], name[1:]
    letters = rf"\{head}" if head in greek_letters_set - {"omicron"} else _letters(head)
    below = ",".join(filter(None, [_letters(tail), index]))
    return letters + f"_{{{below}}}" * bool(below) + f"^{{{above}}}" * bool(above)


def _steps(steps: nodes.Steps) -> str:
    return str(steps) if isinstance(steps, int) else tex_name(str(steps))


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
    spelled = stem.replace("_", r"\_")
    return (r"\sigma" if stem == "sigmoid" else rf"\operatorname{{{spelled}}}") + prime
