"""Picks the definitions that some C needs, from helpers.template and the elementary functions."""

import re
from functools import cache
from pathlib import Path

from stqla.graphs import postorder
from stqla.targets.c.printer import RULES, helper
from stqla.targets.c.text import wrapped

WEIGHT_TYPES = {"float32": "float", "bfloat16": "uint16_t", "int8": "int8_t"}


def definitions(code: str, format: str) -> list[str]:
    """The macros and types, and then the functions that the code needs, callees first."""
    template = Path(__file__).with_name("helpers.template").read_text(encoding="utf-8")
    common, functions = [], {}
    for paragraph in template.replace("FORMAT", format).strip().split("\n\n"):
        if found := re.search(r"^INLINE \w+ (\w+)\(", paragraph, re.M):
            functions[found[1]] = paragraph
        else:
            common.append(paragraph)
    common.append(f"typedef {WEIGHT_TYPES[format]} weight;")
    generated = {f"{op}_{kind}" for op in RULES for kind in "vs"}

    def text(name: str) -> str:
        return functions.get(name) or _generated(name)

    def called(code: str) -> list[str]:
        return [
            name for name in re.findall(r"(\w+)\(", code) if name in functions or name in generated
        ]

    return [*common, *map(text, postorder(called(code), lambda name: called(text(name))))]


@cache
def _generated(name: str) -> str:
    op, _, kind = name.rpartition("_")
    return "\n".join(part for line in helper(op, kind == "v") for part in wrapped(line))
