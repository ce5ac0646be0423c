"""Picks the definitions that some C needs, from the templates and the elementary functions."""

import re
from functools import cache
from pathlib import Path

from stqla.graphs import postorder
from stqla.targets.c.printer import RULES, helper
from stqla.targets.c.text import wrapped
from stqla.targets.rounding import Format

WEIGHT_TYPES = {"float32": "float", "bfloat16": "uint16_t", "int8": "int8_t"}
GENERATED = {f"{op}_{kind}" for op in RULES for kind in "vs"}


def definitions(code: str, format: Format) -> list[str]:
    """The macros and types, and then the functions that the code needs, callees first.

    A paragraph of a template that defines a function is left out unless something calls that.
    """
    rounds_operands = "quantise(" in code
    products = _template("products").replace("FORMAT", format)
    products = products.replace("WEIGHT_TYPE", WEIGHT_TYPES[format])
    products = products.replace("TILE", "int8_tile" if rounds_operands else "float_tile")
    common, functions = [], {}
    for paragraph in f"{_template('helpers')}\n\n{products}".split("\n\n"):
        if found := re.search(r"^INLINE \w+ \*?(\w+)\(", paragraph, re.M):
            functions[found[1]] = paragraph
        else:
            common.append(paragraph)

    def text(name: str) -> str:
        return functions.get(name) or _generated(name)

    def called(code: str) -> list[str]:
        names = re.findall(r"(\w+)\(", code)
        return [name for name in names if name in functions or name in GENERATED]

    first = ["quantise"] if rounds_operands else []  # Its paragraph has an int8 tile's macros.
    return [*common, *map(text, postorder(first + called(code), lambda name: called(text(name))))]


def _template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.template").read_text(encoding="utf-8").strip()


@cache
def _generated(name: str) -> str:
    op, _, kind = name.rpartition("_")
    return "\n".join(part for line in helper(op, kind == "v") for part in wrapped(line))
