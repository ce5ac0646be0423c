"""Stages of a random cell: plain layers, and loops of every kind."""

from stqla.testing.writer import RandomCell, Section


def layer(c: RandomCell) -> str:
    return c.define(c.value())


def residual(c: RandomCell) -> str:
    """Inconsistent, with no loop."""
    z = c.define(c.value(1))
    return c.define(f"{z} + tanh({c.param('H -> H')} @ {z})")


def affine(c: RandomCell) -> str:
    s, f = c.state(), c.define(c.gate())
    c.define(f"{f} * {c.past(s)} + (1 - {f}) * {c.value()}", s)
    return c.define(f"{s} * {c.gate()}") if c.sometimes() else s


def pointwise(c: RandomCell) -> str:
    s = c.state()
    inner = f"{c.gate()} * {c.past(s)} + {c.value(1)}"
    return c.define(f"0.75 * {c.activate(inner)}", s)


def coupled(c: RandomCell) -> str:
    a, b, f = c.state(), c.state(), c.define(f"0.45 * {c.gate()}")
    link = c.pick(("{}", "tanh({})")).format(c.past(b))
    c.define(f"{f} * {c.past(a)} - {f} * {link} + {c.value(1)}", a)
    c.define(f"{f} * {c.past(b)} + 0.5 * {c.pick((c.past(a), a))}", b)
    return c.define(f"{a} + {b}")


def scalar_loop(c: RandomCell) -> str:
    s, rate = c.state("scalar"), c.declare("const", "rate", " = 0.5")
    c.define(f"{rate} * {c.past(s)} + sum({c.value(1)}) / H", s)
    return c.define(f"tanh({s} + {c.param('scalar')}) * {c.project()}")


def normalised_sum(c: RandomCell) -> str:
    """A running maximum that starts at minus infinity, and a sum that it keeps in range."""
    m, s, z = c.name("m"), c.state(), c.define(c.project())
    c.declarations.append(f"init {m} = -inf")
    c.define(f"max({m}[t-1] - 0.5, {z})", m)
    return c.define(f"exp({m}[t-1] - 1 - {m}) * {s}[t-1] + exp({z} - {m})", s)


def dense(c: RandomCell) -> str:
    s, matrix = c.state(), c.param("H -> H")
    fed = f"{matrix}{c.pick(('', '.T'))} @ {c.past(s)}"
    if c.sometimes():  # a deep transition, whose second matrix may be the first again
        second = f"{matrix}.T" if c.sometimes() else c.param("H -> H")
        fed = f"{second} @ ({c.gate()} * tanh({fed}))"
    if c.sometimes():  # the matrix only gates, which is consistent
        f = c.define(f"sigmoid(0.25 * {fed} + {c.project()})")
        return c.define(f"0.5 * {f} * {s}[t-1] + tanh({c.value(1)})", s)
    return c.define(f"tanh(0.5 * {fed} + {c.value(1)})", s)


def symmetric(c: RandomCell) -> str:
    s, matrix = c.state(), c.declare("param", "V", ": symmetric")
    return c.define(f"0.5 * {matrix} @ {c.past(s)} + {c.value(1)}", s)


def mixing_loop(c: RandomCell) -> str:
    s = c.state()
    mixed = c.mix(f"{c.past(s)} + {c.project()}")
    return c.define(f"0.5 * {mixed} + {c.value(1)}", s)


def matrix_state(c: RandomCell) -> str:
    key = c.size("K")
    axes = c.pick((f"(H, {key})", f"({key}, H)"))
    s, decay = c.state(axes), c.gate(c.pick((key, "H")))
    if c.sometimes():
        decay = f"exp(-{decay} * exp({c.param(axes)}))"
    new = f"{decay} * {c.past(s)} + outer(tanh{c.project(key)}, {c.value(1)})"
    c.define(f"tanh({new})" if c.sometimes() else new, f"{s}: {axes}")
    read = c.pick((s, s, f"{s}[t-1]", f"softmax({s}, {key})"))
    return c.define(f"{c.pick(('sum', 'mean'))}({read} * tanh{c.project(key)}, {key})")


def delta_rule(c: RandomCell) -> str:
    key = c.size("K")
    s, k = c.state(f"(H, {key})"), c.define(f"softmax({c.project(key)})")
    error = f"{c.value(1)} - sum({s}[t-1] * {k}, {key})"
    c.define(f"0.9 * {s}[t-1] + outer({k}, {c.gate()} * ({error}))", s)
    return c.define(f"sum({s} * tanh{c.project(key)}, {key})")


def heads(c: RandomCell) -> str:
    head, key = c.size("G"), c.size("K")
    axes = f"({head}, {key})"
    s, blocks = c.state(axes), c.param(f"{key} -> {key} per {head}")
    fed = f"{blocks}{c.pick(('', '.T'))} @ {c.past(s)}"
    c.define(f"tanh(0.5 * {c.gate(head)} * {fed} + {c.project(axes)})", s)
    return c.define(f"{c.param(f'{axes} -> H')} @ {s}")


def assumed(c: RandomCell) -> str:
    """Only the assumption, which its initial weights meet, makes this loop stable."""
    s = c.state()
    if c.sometimes():
        rate = c.declare("const", "rate", " = 0.5")
    else:
        rate = c.declare("param", "rate", ": H = uniform(0.1, 0.8)")
    c.declarations.append(f"assume 0 <= {rate} <= 1")
    return c.define(f"{rate} * {c.past(s)} + {c.value(1)}", s)


def spiking(c: RandomCell) -> str:
    s, spikes = c.state(), c.name("spikes")
    c.define(f"0.5 * {s}[t-1] - 0.25 * {spikes}[t-1] + {c.project()}", s)
    c.define(f"surrogate({s} > 0.3, sigmoid(4 * ({s} - 0.3)))", spikes)
    return c.define(f"{spikes} * {c.gate()}")


STAGES = [
    *map(Section, (affine, pointwise, coupled, layer, residual, scalar_loop, normalised_sum)),
    *(Section(write, ("dense",)) for write in (dense, symmetric, mixing_loop)),
    Section(matrix_state, ("several_axes",)),
    *(Section(write, ("dense", "several_axes")) for write in (delta_rule, heads)),
    Section(assumed),
    Section(spiking, ("stopgrad",)),
]
