"""Stages of a random cell that move values between axes: joins, splits, reshapes and windows."""

from stqla.testing.pair import Segment, either
from stqla.testing.writer import RandomCell, Section


def packed_gates(c: RandomCell) -> str:
    """All the gates come from one product with a join, as in `nn.LSTM`."""
    s, gates = c.state(), [c.name("g") for _ in range(c.pick((2, 3, 4)))]
    parts = [(c.last, c.space)]
    if c.sometimes():
        parts.append((c.past(c.last), c.space))
    if c.sometimes():
        parts.insert(0, (f"mean({c.last})", "scalar"))
    if c.sometimes():
        parts.append((c.define(f"tanh{c.project()}"), "H"))
    if c.allowed.dense and c.coin():
        parts.insert(c.pick((0, len(parts))), (f"(0.25 * {s}[t-1])", "H"))
    _pack(c, gates, parts)
    new = f"tanh({gates[1]})"
    if c.sometimes():  # It is consistent only if each gate has a type of its own.
        new = f"tanh({gates[1]} + 0.5 * {c.param('H -> H')} @ {c.pick(gates)})"
    new += "".join(f" * sigmoid({gate})" for gate in gates[2:3])
    c.define(f"0.5 * sigmoid({gates[0]}) * {s}[t-1] + {new}", s)
    return c.define(f"{s} * sigmoid({gates[3]})") if gates[3:] else s


def _pack(c: RandomCell, gates: list[str], parts: list[tuple[str, str]]) -> None:
    """Defines each gate from all the parts, each of which is a value and its space."""
    values, spaces = zip(*parts, strict=True)
    source = c.packed("size", "Z", " = " + " + ".join(spaces).replace("scalar", "1"))
    if stacked := c.sometimes(c.allowed.several_axes):
        axis = c.packed("size", "G", f" = {len(gates)}")
    target = f"({axis}, H)" if stacked else c.packed("size", "P", f" = {len(gates)} * H")
    matrix = c.packed("param", "W", f": {source} -> {target}")
    bias = c.packed("param", "b", f": {target}")
    shared = c.pick(("{}", "tanh({})", "0.5 * sin({})"))
    z, written = c.name("z"), []
    packed = [f"{z} = {shared.format(f'{matrix} @ [' + ', '.join(values) + f'] + {bias}')}"]
    for place, gate in enumerate(gates):
        rows = Segment(("H",) * len(gates), place)
        terms = [
            f"{c.excerpt(f'{space} -> H', matrix, rows, Segment(spaces, column))} @ {value}"
            for column, (value, space) in enumerate(parts)
        ]
        terms.append(c.excerpt("H", bias, place if stacked else rows))
        written.append(f"{gate} = {shared.format(' + '.join(terms))}")
    if stacked:
        packed += [f"{gate} = at({z}, {axis}, {place})" for place, gate in enumerate(gates)]
    else:
        packed.append(f"{', '.join(gates)} = split({z}{', H' * len(gates)})")
    c.define_twice(packed, written)


def uneven_pieces(c: RandomCell) -> str:
    key = c.size("K")
    axes = f"({c.size('G')}, {key})" if c.sometimes(c.allowed.several_axes) else key
    whole = c.declare("size", "Z", f" = 1 + {axes.replace(',', ' *')} + H")
    gain, block, rest = c.name("v"), c.name("v"), c.name("v")
    c.define(f"split({c.project(whole)}, scalar, {axes}, H)", f"{gain}, {block}, {rest}")
    return c.define(f"tanh({gain}) * {rest} + {c.param(f'{axes} -> H')} @ {block}")


def rotating_register(c: RandomCell) -> str:
    """Each step moves every value to another coordinate."""
    key = c.size("K")
    whole = c.declare("size", "Z", f" = {key} + H")
    s, head, tail = c.state(whole), c.name("v"), c.name("v")
    c.define(f"split({c.past(s)}, {key}, H)", f"{head}, {tail}")
    c.define(f"0.5 * [{tail}, tanh({head})] + {c.project(whole)}", f"{s}: {whole}")
    return c.define(f"{tail} + {c.value(1)}")


def renamed_axis(c: RandomCell) -> str:
    """The loop goes through another space of the same size and back, which moves nothing."""
    s, other = c.state(), c.packed("size", "K", " = H")
    rate = c.packed("param", "b", f": {other}")
    old, written = c.past(s), c.excerpt("H", rate)
    there = f"sigmoid({rate}) * reshape({old}, H -> {other})"
    kept = either(f"reshape({there}, {other} -> H)", f"sigmoid({written}) * {old}")
    return c.define(f"{kept} + {c.value(1)}", s)


def flattened_heads(c: RandomCell) -> str:
    head = c.size("G")
    axes, flat = f"({head}, H)", c.packed("size", "Z", f" = {head} * H")
    first, second = c.packed("param", "W", f": {c.space} -> {flat}"), c.name("W")
    c.declarations.append(f"param {second}: {either(flat, axes)} -> H")
    whole = c.excerpt(f"{c.space} -> {axes}", first)
    new = either(f"reshape({first} @ {c.last}, {flat} -> {axes})", f"{whole} @ {c.last}")
    s = c.state(axes)
    c.define(f"{c.gate(head)} * {c.past(s)} + {new}", f"{s}: {axes}")
    return c.define(f"{second} @ {either(f'reshape({s}, {axes} -> {flat})', s)}")


def transposed(c: RandomCell) -> str:
    """A transpose if it is square, and otherwise a shuffle."""
    rows = c.size("N")
    columns = c.size("M") if c.sometimes() else c.declare("size", "M", f" = {rows}")
    axes = f"({rows}, {columns})"
    s, turn = c.state(axes), f"reshape({{}}, {axes} -> ({columns}, {rows}))"
    old = turn.format(c.past(s)) if c.allowed.dense and not c.sometimes() else c.past(s)
    c.define(f"{c.gate(rows)} * {old} + {c.project(axes)}", f"{s}: {axes}")
    return c.define(f"{c.param(f'{axes} -> H')} @ {turn.format(s)}")


def convolution(c: RandomCell) -> str:
    length, lag = c.pick((2, 3, 1, 7)), c.pick((0, 0, 1, 2))
    axis, u = c.packed("size", "L", f" = {length}"), c.state()
    c.define(c.value(1), u)
    if c.sometimes():  # The window of an expression starts at 0.
        u, newest, lag = c.name("v"), f"cos({u}) * {c.past(u)}", 0
        c.define_twice([], [f"{u} = {newest}"])
    else:
        newest = f"{u}[t-{lag}]" if lag else u
    window = f"window({newest}, {axis})"
    olds = [f"{u}[t-{k}]" if k else u for k in reversed(range(lag, lag + length))]
    if c.sometimes():
        place = c.pick(range(length))
        return c.define(f"{either(f'at({window}, {axis}, {place})', olds[place])} * {c.gate()}")
    taps = c.packed("param", "b", f": (H, {axis})")
    total = c.pick((f"sum({taps} * {window}, {axis})", f"dot({window}, {taps}, {axis})"))
    terms = [f"{c.excerpt('H', taps, ..., place)} * {old}" for place, old in enumerate(olds)]
    # A reduction starts a free type, and so does `outer`, where a plain sum would keep that of u.
    return c.define(either(total, f"outer({' + '.join(terms)}, 1)"))


def all_pole(c: RandomCell) -> str:
    order, axes = c.size("P"), "H" if c.sometimes(c.allowed.several_axes) else "scalar"
    s = c.state(axes)
    fed = f"dot(tanh{c.project(order)}, window({c.past(s)}, {order}), {order})"
    c.define(f"{c.project(axes)} - 0.8 / {order} * {fed}", f"{s}: {axes}")
    return c.define(f"{s} * {c.gate()}")


STAGES = [
    Section(packed_gates, twofold=True),
    Section(uneven_pieces),
    Section(rotating_register, ("dense",)),
    Section(renamed_axis, twofold=True),
    Section(flattened_heads, ("several_axes",), twofold=True),
    Section(transposed, ("several_axes",)),
    Section(convolution, ("several_axes",), twofold=True),
    Section(all_pole, ("dense",)),
]
