"""Stages of a random cell that call functions and other cells."""

from stqla.testing.pair import either
from stqla.testing.writer import RandomCell, Section

# Bodies of a function of a value v, and perhaps of a matrix A or an axis K.
_COORDINATEWISE = ("sigmoid({v}) * tanh({v}[t-1])", "{v} / (1 + {v} * {v})")
_MIXING = (
    *("{v} + tanh({A} @ {v})", "sigmoid({A}.T @ {v}) * {v}"),
    "{v} * rsqrt(mean({v} * {v}, {K}) + 1)",
)


def called(c: RandomCell) -> str:
    """One function, called once or on its own result. It may lie on a loop."""
    s, f, looped = c.state(), c.name("f"), c.sometimes()
    body = c.function(_COORDINATEWISE + _MIXING * (c.allowed.dense or not looped))
    others = [name for name in "AK" if f"{{{name}}}" in body]
    if inside := c.sometimes():
        body = f"({body}) * {c.define(c.gate())}"
    definition = f"def {f}({', '.join(['v', *others])}) = {body.format(v='v', A='A', K='K')}"
    if inside:
        c.declarations.append(either(definition))
    else:  # After the header of another cell, it would be that cell's own.
        c.preamble.insert(0, either(definition))
    packed = written = f"0.25 * {s}[t-1] + " * looped + c.value(1)
    for _ in range(c.pick((1, 2))):
        given = {name: c.param("H -> H") if name == "A" else "H" for name in others}
        v = c.name("v")
        c.define_twice([], [f"{v} = {written}"])
        packed, written = f"{f}({', '.join([packed, *given.values()])})", body.format(v=v, **given)
    return c.define(f"0.5 * ({either(packed, written)}) + 0.25 * {s}[t-1]", s)


def iterated(c: RandomCell) -> str:
    """A few steps of a solver within each step."""
    s, f, steps, target = c.state(), c.name("f"), c.pick((2, 3, 1)), c.define(c.value(1))
    keyword = c.pick(("", "const", "size"))
    count = c.declare(keyword, "n", f" = {steps}") if keyword else str(steps)
    rate = c.pick(("0.5", "1 / (2 + {i})"))
    if keyword == "size" and c.sometimes():
        rate = f"sigmoid(at({c.param(count)}, {count}, {{i}}))"
    pull = f"0.25 * {c.param('H -> H')} @ {{v}}" if c.sometimes(c.allowed.dense) else "tanh({v})"
    body = f"{{v}} + {rate} * ({target} - {pull}) / 2"
    arguments = "v, i" if "{i}" in body else "v"
    c.declarations.append(either(f"def {f}({arguments}) = {body.format(v='v', i='i')}"))
    written = start = f"0.5 * {c.past(s)}"
    for i in range(steps):
        v = c.name("v")
        c.define_twice([], [f"{v} = {written}"])
        written = body.format(v=v, i=i)
    return c.define(either(f"iterate({f}, {start}, {count})", written), s)


def instance(c: RandomCell) -> str:
    """Any other stage, as a cell of its own. It may lie on a loop."""
    s, u, port, name = c.state(), c.name("u"), c.name("x"), c.name("Inner")
    argument, space = c.last, c.space
    if c.sometimes(c.allowed.dense):
        argument, space = f"0.25 * {s}[t-1] + {c.project()}", "H"
    outer = c.declarations, c.equations, c.static
    c.declarations, c.equations = [], []
    c.static = c.static if c.static and c.static[1] == "scalar" else None
    c.last, c.space = port, either(c.pick(("X", space)), space)
    inputs, arguments = [f"{port}: {c.space}"], [argument]
    if c.static:
        inputs.append(f"{c.static[0]}: scalar static")
        arguments.append(c.static[0])
    c.add_inner_stage()
    gain = c.declare("const", "gain", f" = {either('2', '0.5')}")
    outputs, targets = [f"{c.define(f'{gain} * {c.last}')}: H"], [u]
    keywords = [f"{gain}=0.5"]
    if c.sometimes():
        axis = c.declare("size", "Y", f" = {either('2', '3')}")
        outputs.append(f"{c.define(c.project(axis))}: {axis}")
        targets.append(c.name("u"))
        keywords.append(f"{axis}=3")
    c.preamble.append(either(c.cell(name, inputs, outputs)))
    body = [f"{port} = {argument}", *c.declarations, *c.equations]
    body += [f"{t} = {y.partition(':')[0]}" for t, y in zip(targets, outputs, strict=True)]
    c.declarations, c.equations, c.static = outer
    c.define_twice([f"{', '.join(targets)} = {name}({', '.join(arguments + keywords)})"], body)
    total = u + "".join(f" + mean({other})" for other in targets[1:])
    return c.define(f"0.5 * tanh({total}) + 0.25 * {s}[t-1]", s)


def twice_called_cell(c: RandomCell) -> str:
    """Each instance has its own parameters and state, and may flatten several axes."""
    name, rate = c.name("Smooth"), c.name("b")
    header = f"cell {name}(u: X) -> y: X"
    c.preamble.append(f"{header}\n  param {rate}\n  y = u + sigmoid({rate}) * y[t-1] / 2")
    axes = f"({c.size('G')}, H)" if c.sometimes(c.allowed.several_axes) else "H"
    s = c.state(axes)
    first = c.define(f"{name}(0.25 * {c.past(s)} + {c.project(axes)})")
    c.define(f"0.5 * {c.define(f'{name}({first})')}", f"{s}: {axes}")
    return s if axes == "H" else c.define(f"{c.param(f'{axes} -> H')} @ {s}")


def imported(c: RandomCell) -> str:
    entry, name = c.pick([("trnn", "TRNN"), *[("gru", "GRU")] * c.allowed.dense])
    c.preamble.insert(0, f"use {entry}")
    return c.define(f"{name}({c.last})")


STAGES = [
    Section(called, twofold=True),
    Section(iterated, twofold=True),
    Section(instance, twofold=True, nests=True),
    Section(twice_called_cell),
    Section(imported),
]
