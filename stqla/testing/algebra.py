"""Stages of a random cell with matrix expressions, linear systems, `grad` and complex numbers."""

from stqla.testing.pair import either
from stqla.testing.writer import RandomCell, Section


def matrix_sum(c: RandomCell) -> str:
    s, looped = c.state(), c.sometimes(c.allowed.dense)
    v = f"{s}[t-1]" if looped else c.define(c.value(1))
    first, second = c.param("H -> H"), c.param("H -> H") + c.pick(("", ".T"))
    gain = f"sigmoid({c.param('scalar')})"
    whole = f"({gain} * {first} - {second} / 2) @ {v}"
    fed = either(whole, f"({gain} * {first} @ {v} - {second} @ {v} / 2)")
    return c.define(f"0.4 * tanh({fed}) + 0.5 * {s}[t-1] * sigmoid{c.project()}", s)


def masked_matrix(c: RandomCell) -> str:
    """Its entries have fixed signs, as under Dale's law."""
    s, looped = c.state(), c.sometimes(c.allowed.dense)
    shape = "H -> H" if looped else f"{c.space} -> H"
    mask = c.declare("buffer", "mask", f": {shape} = sign(normal(0, 1))")
    size = c.pick(("abs({})", "sin({})", "clamp({}, -0.1, 0.3)")).format(c.param(shape))
    fed = f"({size} * {mask}) @ {c.past(s) if looped else c.last}"
    return c.define(f"0.4 * {fed} + 0.25 * {s}[t-1] + {c.value(1)}", s)


def shared_matrix(c: RandomCell) -> str:
    """One matrix serves every head."""
    head = c.size("G")
    scale, matrix = c.define(c.gate(head)), c.param(f"{c.space} -> H")
    if c.sometimes():
        matrix = f"(0.5 * {matrix})"
    spread = f"{matrix} @ outer({scale}, {c.last})"
    heads = either(spread, f"outer({scale}, {matrix} @ {c.last})")
    return c.define(f"mean(tanh({heads} + {c.param(f'({head}, H)')}), {head})")


def shared_loop(c: RandomCell) -> str:
    head, key = c.size("G"), c.size("K")
    blocks = c.sometimes()
    axes = f"({head}, H, {key})" if blocks else c.pick((f"({key}, H)", f"(H, {key})"))
    s, matrix = c.state(axes), c.param(f"{key} -> {key}" + f" per {head}" * blocks)
    fed = f"{matrix}{c.pick(('', '.T'))} @ {c.past(s)}"
    c.define(f"tanh(0.5 * {fed} + {c.project(axes)})", f"{s}: {axes}")
    return c.define(f"mean({s}, {f'{head}, ' * blocks}{key})")


def rank_one_system(c: RandomCell) -> str:
    """Sherman and Morrison's formula solves it. `outer` starts a free type, as `solve` does."""
    n = c.size("N")
    m = c.packed("size", "M", f" = {n}")
    a, b, r = (c.define(f"tanh{c.project(n)}") for _ in range(3))
    matrix, x, volume, scale = (c.name("v") for _ in range(4))
    c.define_twice(
        [
            f"{matrix} = 2 * identity + outer({a}, reshape({b}, {n} -> {m})) / {n}",
            f"{x} = reshape(solve({matrix}, {r}, {n} -> {m}), {m} -> {n})",
            f"{volume} = logdet({matrix}, {n}, {m}) - {n} * log(2)",
        ],
        [
            f"{scale} = 2 + mean({a} * {b})",
            f"{x} = outer({r} - {a} * mean({b} * {r}) / {scale}, 0.5)",
            f"{volume} = log({scale} / 2)",
        ],
    )
    return c.define(f"{c.param(f'{n} -> H')} @ {x} + {volume}")


def linear_system(c: RandomCell) -> str:
    """The matrix is near a multiple of a permutation, so it is tame but may need pivoting."""
    n = c.size("N")
    m = c.declare("size", "M", f" = {n}")
    axes = c.pick((f"({n}, {m})", f"({m}, {n})"))
    s = c.name("s")
    c.declarations.append(f"init {s} = identity")
    large = c.pick(("identity", f"(0 * {s}[t-1] + index({n}) + index({m}) == {n} - 1)"))
    matrix = c.define(f"tanh({s}[t-1]) / {n} + 2.5 * {large}")
    volume = f"logdet({matrix}, {n}, {m}) / {n}"
    fed = f" + 0.25 * {volume}" * c.sometimes(c.allowed.dense)
    c.define(f"0.5 * {s}[t-1] + {c.project(axes)}{fed}", f"{s}: {axes}")
    if c.sometimes():  # a right side for each coordinate of H
        right = f"outer(tanh{c.project(n)}, {c.value(1)})"
        return c.define(f"mean(solve({matrix}, {right}, {n} -> {m}), {m})")
    x = f"solve({matrix}, {c.project(m)}, {m} -> {n})"
    return c.define(f"{c.param(f'{n} -> H')} @ {x} * {volume}")


def descent(c: RandomCell) -> str:
    """A step of gradient descent on each coordinate."""
    s, target, weight = c.state(), c.define(c.value(1)), c.define(c.gate())
    old = c.past(s)
    loss, slope = c.pick((("({}) ** 2 / 2", "({})"), ("-cos({})", "sin({})")))
    error = f"{old} - {target}"
    step = either(
        f"grad({weight} * {loss.format(error)}, {old})", f"{weight} * {slope.format(error)}"
    )
    c.define(f"0.9 * {old} - 0.5 * {step}", f"{s}: H")
    return s


def learned_memory(c: RandomCell) -> str:
    """The delta rule, as a step of gradient descent."""
    key = c.size("K")
    s, k, v = c.state(f"(H, {key})"), c.define(f"softmax{c.project(key)}"), c.define(c.value(1))
    old = c.define(f"0.9 * {s}[t-1]")
    loss = f"sum((dot({old}, {k}, {key}) - {v}) ** 2, H) / 2"
    step = either(f"grad({loss}, {old})", f"outer(sum({old} * {k}, {key}) - {v}, {k})")
    c.define(f"{old} - {c.gate('scalar')} * {step}", f"{s}: (H, {key})")
    q = f"tanh{c.project(key)}"
    return c.define(either(f"dot({s}, {q}, {key})", f"sum({s} * {q}, {key})"))


def differentiated(c: RandomCell) -> str:
    """The gradient of any other stage."""
    v = c.last = c.define(c.project())
    c.space = "H"
    result = c.add_inner_stage()
    return c.define(f"grad(sin({result} + {v}), {v})")


def rotation(c: RandomCell) -> str:
    radius, angle = c.define(c.gate()), c.define(c.project())
    matrix = c.packed("param", "W", f": complex {c.space} -> H")
    news = [f"{c.excerpt(f'{c.space} -> H', matrix, ..., i)} @ {c.last}" for i in range(2)]
    s, re, im, y = c.name("s"), c.name("s"), c.name("s"), c.name("v")
    cos, sin, k = f"{radius} * cos({angle})", f"{radius} * sin({angle})", c.pick((1, 2))
    c.define_twice(
        [
            f"{s} = {radius} * exp(complex(0, {angle})) * {s}[t-{k}] + {matrix} @ {c.last}",
            f"{y} = real({s}) - imag(conj({s})) / 2",
        ],
        [
            f"{re} = {cos} * {re}[t-{k}] - {sin} * {im}[t-{k}] + {news[0]}",
            f"{im} = {sin} * {re}[t-{k}] + {cos} * {im}[t-{k}] + {news[1]}",
            f"{y} = {re} + {im} / 2",
        ],
    )
    return y


# Each keeps a complex value of order 1 so.
_COMPLEX = (
    *("{0}", "conj({0})", "{0} / (1 + abs(3 + {0}))", "({0} / (3 + abs(3 + {0}))) ** 3"),
    *("{0} / complex(2, real({0}))", "2 ** complex(0, imag({0}))", "expm1(complex(-1, real({0})))"),
    *("where(real({0}) > 0.1, {0}, imag({0}))", "complex(2, imag({0})) ** -2"),
)


def modes(c: RandomCell) -> str:
    """A diagonal state space model."""
    n = c.size("N")
    axes = f"(H, {n})" if c.sometimes(c.allowed.several_axes) else n
    s, pole = c.name("s"), c.declare("param", "A", f": complex {axes}")
    if c.sometimes():
        start = c.declare("param", "b", f": complex {n} = complex(normal(0, 1), index({n}))")
        c.declarations.append(f"init {s} = {c.pick((start, '0.5'))} + 0 * real({start})")
    old = c.past(s)
    if c.sometimes(c.allowed.dense):
        matrix = c.param(f"{c.pick(('complex ', ''))}{n} -> {n}") + c.pick(("", ".T"))
        old = f"(0.4 * {matrix} @ {old})"
    decay = f"exp(complex(-0.2 - abs(1 + {pole}), imag({pole})))"
    c.define(f"{decay} * {old} + {c.project(axes)}", s)
    z = c.define(c.function(_COMPLEX).format(s))
    if axes == n:
        return c.define(f"real({c.param(f'complex {n} -> H')} @ {z})")
    read = c.pick((f"dot({z}, {pole}, {n})", f"mean({z}, {n})", f"sum(cumsum({z}, {n}), {n})"))
    return c.define(f"imag({read}) / {n}")


STAGES = [
    Section(matrix_sum, twofold=True),
    Section(masked_matrix),
    Section(shared_matrix, ("several_axes",), twofold=True),
    Section(shared_loop, ("dense", "several_axes")),
    Section(rank_one_system, ("several_axes",), twofold=True),
    Section(linear_system, ("several_axes",)),
    Section(descent, twofold=True),
    Section(learned_memory, ("dense", "several_axes"), twofold=True),
    Section(differentiated, nests=True),
    Section(rotation, ("complex",), twofold=True),
    Section(modes, ("complex",)),
]
