"""Finds the values of an optimised program that are a cell's equations, so that C can name them.

Passes rearrange entries, gather sums and fold weights. So a value is recognised by its *outline*,
which leaves all that out. An equation that is not found loses only its name.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from stqla.graphs import postorder
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.value import Value
from stqla.targets.snapshot import Snapshot

Outline = frozenset[int]  # the terms of a sum, hashed


def find_equations(shot: Snapshot) -> dict[Value, str]:
    """Names such as `l0.f`, for some values of the snapshot's main program."""
    names: dict[Value, str] = {}
    layer_input = [shot.program.inputs[0]]
    for layer, binding in shot.layers.items():
        # This is the layer as it was written, with all of its equations as outputs.
        traced = Lowering(shot.cell, binding, Options(trace=True), Precision()).program
        written = _outlines(traced.values, "", traced.inputs[:1])
        equations = {name: written[value] for name, value in traced.outputs.items() if value.varies}
        repeats = Counter(equations.values())
        matches: dict[Outline | None, list[Value]] = defaultdict(list)
        for value, outline in _outlines(shot.program.values, f"{layer}.", layer_input).items():
            matches[outline].append(value)
        for name, outline in equations.items():
            if repeats[outline] == 1:
                # A partial sum may match too, so the last addition is the equation itself.
                sums = [value for value in matches[outline] if value.op == "add"]
                chosen = sums[-1:] or matches[outline][:1]
                names |= {value: f"{layer}.{name}" for value in chosen if value.args}
        layer_input = matches[equations.get(next(iter(shot.outputs)))]
    return names


def _outlines(
    values: Iterable[Value], prefix: str, layer_input: Collection[Value]
) -> dict[Value, Outline]:
    """`prefix` starts the names of the layer's own parameters and states."""
    outlines: dict[Value, Outline] = {}

    def source(value: Value) -> str:
        """The cell's name for the first input, state or parameter that the value comes from."""
        names = (each.label.name for each in postorder([value], lambda v: v.args))
        return next(filter(None, names), "").removeprefix(prefix).partition(" ")[0]

    for value in values:
        args = [outlines[arg] for arg in value.args]
        terms: Iterable[object]
        if value in layer_input:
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
