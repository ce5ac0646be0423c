"""Finds the values of an optimised program that are a cell's equations, so that C can name them.

Passes rearrange entries, gather sums and fold weights. So a value is known by its *outline*, which
leaves all that out. An equation that is not found loses only its name.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from stqla.graphs import postorder
from stqla.step.program import Program
from stqla.step.value import Value

Outline = frozenset[int]  # the terms of a sum, hashed


def find_equations(
    program: Program, layers: Mapping[str, Program], output: str
) -> dict[Value, str]:
    """Each layer's program has all its equations as outputs, and gives `output` to the next."""
    names: dict[Value, str] = {}
    below = [program.inputs[0]]
    for layer, own in layers.items():
        written = _outlines(own.values, "", own.inputs[:1])
        equations = {name: written[value] for name, value in own.outputs.items() if value.varies}
        repeats = Counter(equations.values())
        found: dict[Outline, list[Value]] = {}
        for value, outline in _outlines(program.values, f"{layer}.", below).items():
            found.setdefault(outline, []).append(value)
        for name, outline in equations.items():
            if repeats[outline] == 1:
                values = found.get(outline, [])
                whole = [value for value in values if value.op == "add"][-1:] or values[:1]
                names |= {value: f"{layer}.{name}" for value in whole if value.args}
        below = found.get(equations.get(output, frozenset()), [])
    return names


def _outlines(
    values: Iterable[Value], prefix: str, first: Collection[Value]
) -> dict[Value, Outline]:
    """`first` stand for the layer's first input, and `prefix` starts the names of its own."""
    outlines: dict[Value, Outline] = {}

    def source(value: Value) -> str:
        names = (each.label.name for each in postorder([value], lambda v: v.args))
        return next(filter(None, names), "").removeprefix(prefix).partition(" ")[0]

    for value in values:
        args = [outlines[arg] for arg in value.args]
        terms: Iterable[object]
        if value in first:
            terms = ["first input"]
        elif not (value.varies and args):
            terms = [(value.varies, source(value), value.label.lag, value.number)]
        elif value.op in ("add", "view", "spread", "cast"):
            outlines[value] = frozenset().union(*args)
            continue
        elif value.op == "matmul":
            terms = zip(args[::2], args[1::2], strict=True)
        elif value.op == "slice":
            terms = [(term, value.offset) for term in args[0]]
        else:
            terms = [(value.op, *args)]
        outlines[value] = frozenset(map(hash, terms))
    return outlines
