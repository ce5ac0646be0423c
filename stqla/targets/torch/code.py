"""Pieces of generated Python: their names, the order of their axes, and when they are computed."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction
from importlib.resources import files
from itertools import dropwhile
from typing import Any

from stqla.ir.nodes import ATOM, FACTOR, SUM, Axes, bracketed
from stqla.primitives import Arithmetic

LONGEST = 160  # characters in an operand; a longer one gets its own line, which bounds the nesting
LARGEST_WHOLE = 2**24  # Any larger number is printed as a float, since PyTorch limits integers.
LEAST_POSITIVE = 1e-30  # Products of smaller numbers could underflow to 0.

# The generated file's own names, which no name from the cell may hide.
GLOBALS = {*"torch nn math partial linear dropout SimpleNamespace".split(), *dir(builtins)}  # noqa: SIM905
_LOCALS = """self past number dtype shape sizes consts input_size hidden_size w rounded step rows
    draw t"""


def template(name: str) -> str:
    return files(__package__).joinpath(f"{name}.template").read_text(encoding="utf-8")


# The functions that a file defines if its cell needs them. None calls another.
HELPERS = {
    re.findall(r"^def (\w+)", text, re.MULTILINE)[0]: text.strip()
    for text in template("helpers").split("\n\n\n")
}


class Varies(IntEnum):
    """What a value varies with. If it varies at all, its tensor's first dimension is the batch."""

    NEVER = 0
    BY_ROW = 1  # It reads static inputs, and holds every row of the batch.
    BY_STEP = 2  # It holds the rows that have not ended.


@dataclass(frozen=True)
class Code(Arithmetic):
    """An expression, whose tensor ends in `axes`."""

    m: "LineWriter"
    text: str
    level: int = ATOM  # the precedence of its outermost operator
    axes: Axes = ()
    varies: Varies = Varies.NEVER
    plain: bool = False  # a Python number, not a tensor
    positive: bool = False  # plain, and known to be above 0, so that Python cannot raise on it
    test: str = ""  # for a comparison, the same as booleans
    complex: bool = False

    def at(self, level: int) -> str:
        """The text, in brackets if an operator of that precedence needs them."""
        return bracketed(level, (self.text, self.level))

    def becomes(self, text: str, level: int = ATOM, **changes: Any) -> "Code":
        return replace(self, text=text, level=level, test="", **changes)

    def then(self, suffix: str, **changes: Any) -> "Code":
        """The code followed by a method call or a subscript."""
        return self.becomes(self.at(ATOM) + suffix, **changes)


class Identifiers:
    """Gives out Python names that differ from one another, and from those that are `taken`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._clashes = {*taken, *keyword.kwlist}, Counter[str]()

    def fresh(self, written: str) -> str:
        stem = "".join(c if f"_{c}".isidentifier() else "_" for c in written.replace("._", "_"))
        name = stem = f"v{stem}" if stem.startswith("_") else stem
        while name in self._taken:
            self._clashes[stem] += 1
            name = f"{stem}_{self._clashes[stem] if self._clashes[stem] > 1 else ''}"
        self._taken.add(name)
        return name


class LineWriter:
    """Collects the lines of one layer. What does not vary by step is computed once a call."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}
        self.numbers: dict[tuple[str, str], None] = {}  # the sizes and constants that were printed
        self.once: list[str] = []
        self.each_step: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self.fresh = Identifiers([*GLOBALS, *_LOCALS.split(), *HELPERS]).fresh

    def name(self, kind: str, written: str) -> str:
        """The written name, changed only as much as Python needs."""
        if kind in ("size", "const"):
            self.numbers[kind, written] = None
        if (kind, written) not in self._names:
            self._names[kind, written] = self.fresh(written)
        return self._names[kind, written]

    def sizes(self, axes: Axes) -> list[str]:
        return [self.name("size", axis) for axis in axes]

    def count(self, axes: Axes) -> str:
        return " * ".join(self.sizes(axes)) or "1"

    def helper(self, name: str, *args: str) -> str:
        self.helpers[name] = HELPERS[name]
        return f"{name}({', '.join(args)})"

    def assign(self, name: str, code: Code) -> Code:
        lines = self.each_step if code.varies is Varies.BY_STEP else self.once
        lines.append(f"{name} = {code.text}")
        return code.becomes(name)

    def take(self) -> list[str]:
        """Removes and returns the lines so far that run once."""
        lines, self.once = self.once, []
        return lines

    def short(self, code: Code) -> Code:
        """The code, or a name for it if it is long."""
        return code if len(code.text) <= LONGEST else self.assign(self.fresh("part"), code)

    def in_step(self, code: Code) -> Code:
        """The code as a step reads it. Static work is done beforehand, for all rows."""
        if code.varies is not Varies.BY_ROW:
            return code
        if not code.text.isidentifier():
            code = self.assign(self.fresh("static"), code)
        return code.then("[rows]", varies=Varies.BY_STEP)

    def literal(self, value: Fraction | float) -> Code:
        whole = -LARGEST_WHOLE < value < LARGEST_WHOLE and value == int(value)
        text = repr(int(value) if whole else float(value)).replace("inf", "math.inf")
        return Code(
            self, text, ATOM if value >= 0 else FACTOR, plain=True, positive=value > LEAST_POSITIVE
        )

    def tensor(self, code: Code, complex: bool = False) -> Code:
        """The code as a tensor, not a Python number. It is made complex if that is asked for."""
        code = Code(self, f"number({code.text})", axes=code.axes) if code.plain else code
        if complex and not code.complex:
            return code.becomes(f"{code.at(SUM)} + 0j", SUM, complex=True)
        return code

    def scalar(self, code: Code) -> str:
        """An expression of numbers, constants and sizes, as a Python number."""
        return code.text if code.plain else f"float({code.text})"

    def whole(self, code: Code) -> str:
        """The same, as a Python integer."""
        return code.text if code.text.isdecimal() else f"round({self.scalar(code)})"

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

    def spread(self, code: Code, wanted: Axes) -> Code:
        """A tensor that has exactly these axes, at their full sizes."""
        aligned = self.align(self.tensor(code), wanted)
        if len(code.axes) == len(wanted):
            return aligned
        shape = ["-1"] * bool(code.varies) + self.sizes(wanted)
        return aligned.then(f".expand({', '.join(shape)})", axes=wanted)

    def ending_in(self, code: Code, last: Axes) -> Code:
        """A tensor whose axes end in these."""
        return self.spread(code, (*others(code.axes, last), *last))

    def reshape(self, code: Code, source: Axes, target: Axes) -> Code:
        code = self.ending_in(code, source)
        text = self.helper("reshape", code.text, str(len(source)), *self.sizes(target))
        return code.becomes(text, axes=others(code.axes, source) + target)

    def flatten(self, code: Code, axes: Axes) -> str:
        """The code with these axes as its last dimension."""
        code = self.ending_in(code, axes)
        suffix = "[..., None]" if not axes else f".flatten({-len(axes)})" if axes[1:] else ""
        return code.then(suffix).text if suffix else code.text


def others(axes: Axes, but: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in but)
