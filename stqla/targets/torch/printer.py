"""Prints a cell as a PyTorch module that stands alone.

It prints the equations as they were written, not the step program, so that the file reads like the
cell. Of the user's text only the names reach it, and the parser has made sure that each is an
identifier.
"""

from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from stqla.graphs import components, reachable
from stqla.ir.binding import Key, defaults_of, numbers_in
from stqla.ir.cell import Cell
from stqla.targets.torch.expressions import Printer


def print_module(
    cell: Cell,
    input_size: int | None,
    hidden_size: int | None,
    *,
    num_layers: int = 1,
    batch_first: bool = False,
    dropout: float = 0.0,
    bidirectional: bool = False,
    sizes: dict[str, int] | None = None,
    consts: dict[str, float] | None = None,
) -> str:
    """One Python file. The arguments are `stqla.compile`'s, and become its class's defaults."""
    m = Printer(cell)
    blocks = {"equations": _equations(m), "starts": _starts(m), "initialise": _initialise(m)}
    blocks["weights"] = _weights(m)
    # The module's dtype is that of its matrices, as its vectors may be kept in float32.
    params = sorted(cell.params.values(), key=lambda p: (p.source is None, not p.learned))
    declarations = _declarations(m)
    numbers = _numbers(m, set(sizes or ()))
    names = _tuple([m.name(*key) for key in m.numbers]) if m.numbers else "()"
    blocks["construct"] = [*numbers, f"self._numbers = {names}", *declarations]
    fields: dict[str, Any] = {key: "\n        ".join(lines) for key, lines in blocks.items()}
    return Template(files(__package__).joinpath("module.template").read_text()).substitute(
        fields,
        cell="\n".join(f"# {line}".rstrip() for line in str(cell).splitlines()),
        helpers="".join(f"\n\n{helper}\n" for helper in m.helpers.values()),
        name=m.name("class", cell.name),
        unpack=f"{names} = self._numbers",
        inputs=", ".join(m.name("value", name) for name in cell.inputs),
        sample=f"self.{params[0].name}" if params else "xs[0]",
        input_size=input_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        batch_first=batch_first,
        dropout=dropout,
        bidirectional=bidirectional,
        sizes=_dict({name: str(int(size)) for name, size in (sizes or {}).items()}),
        consts=_dict({name: m.literal(value).text for name, value in (consts or {}).items()}),
    )


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _dict(items: dict[str, str]) -> str:
    return "{" + ", ".join(f'"{name}": {text}' for name, text in items.items()) + "}"


def _weights(m: Printer) -> list[str]:
    lines = []
    for name, param in m.cell.params.items():
        text = f"self.{name}.to(dtype)"
        text = m.helper("symmetric", text) if param.symmetric else text
        lines.append(f"    {name}={text if param.source is None else f'rounded({text})'},")
    return ["return SimpleNamespace(", *lines, ")"]


def _equations(m: Printer) -> list[str]:
    cell, lines = m.cell, []
    first = m.name("value", next(iter(cell.inputs)))
    for name in cell.order:
        axes = cell.equations[name].axes
        code = m.tensor(m.expression(cell.equations[name].expr))
        spread = set(code.axes) != set(axes)
        code = m.align(code, axes)
        if spread:
            code = code.then(f".expand({', '.join(['-1'] * code.varies + m.sizes(axes))})")
        if code.varies:
            m.varying.add(name)
        lines += m.statement(f"{m.name('value', name)} = {code.text}")
    kept = {name: m.name("value", name) for name in [*cell.delays, *cell.outputs]}
    if any("number(" in line or "dtype" in line for line in lines):
        lines.insert(0, f"number, dtype = {first}.new_tensor, {first}.dtype")
    return [*lines, f"return {_dict(kept)}"]


def _starts(m: Printer) -> list[str]:
    starts = dict.fromkeys(m.cell.delays, "number(0)")
    for name, init in m.cell.inits.items():
        starts[name] = m.align(m.tensor(m.expression(init.expr)), init.axes).text
    return m.statement(f"return {_dict(starts)}")


def _initialise(m: Printer) -> list[str]:
    lines = []
    for name, param in m.cell.params.items():
        if param.initial is not None:
            lines.append(f"shape = {_tuple(m.sizes(param.spaces))}")
            code = m.align(m.tensor(m.expression(param.initial, param)), param.grid)
            value = code.then(f".expand(shape).reshape_as(self.{name})")
            lines += m.statement(f"self.{name}.copy_({value.text})")
        elif param.source is None and not param.axes:
            lines.append(f"self.{name}.zero_()")
        else:
            n = " * ".join(m.sizes(param.axes if param.source is None else param.source)) or "1"
            lines.append(f"self.{name}.uniform_(-1 / math.sqrt({n}), 1 / math.sqrt({n}))")
    return lines


def _declarations(m: Printer) -> list[str]:
    cell, states = m.cell, {}
    for name, delays in cell.delays.items():
        steps = [str(k) if isinstance(k, int) else m.name("const", str(k)) for k in delays]
        longest = steps[0] if len(steps) == 1 else f"max({', '.join(steps)})"
        states[name] = f"({longest}, {_tuple(m.sizes(cell.values[name].axes))})"
    outputs = {name: _tuple(m.sizes(axes)) for name, axes in cell.outputs.items()}
    lines = [
        f"self._inputs = [{', '.join(_tuple(m.sizes(axes)) for axes in cell.inputs.values())}]",
        f"self._outputs = {_dict(outputs)}",
        f"self._states = {_dict(states)}  # the steps that each holds, and its shape",
    ]
    for name, param in cell.params.items():
        shape = ", ".join(" * ".join(m.sizes(spaces)) or "1" for spaces in param.dimensions)
        empty = f"torch.empty({shape or '()'})"
        learned = f"self.{name} = nn.Parameter({empty})"
        lines.append(learned if param.learned else f'self.register_buffer("{name}", {empty})')
    return lines


def _numbers(m: Printer, chosen: set[str]) -> list[str]:
    """Defines each size and constant that has been printed, after those that it is made from."""
    cell = m.cell
    first = next(iter(cell.inputs.values()))
    free = [axis for axis in first if not cell.sizes[axis] and axis not in {"H", *chosen}]
    fitted = first[0] if len(first) == 1 else free[0] if len(free) == 1 else None
    others = tuple(axis for axis in first if axis != fitted)
    delays = {steps for each in cell.delays.values() for steps in each}
    defaults = defaults_of(cell)

    def reads(key: Key) -> list[Key]:
        found = [("size", axis) for axis in others if key == ("size", fitted)]
        return found + (numbers_in(defaults[key]) if key in defaults else [])

    lines = []
    for [(kind, name)] in components(sorted(reachable(m.numbers, reads)), reads):
        value = f'{kind}s["{name}"]'
        if stated := defaults.get((kind, name)):
            code = m.expression(stated)
            value = f'{kind}s.get("{name}", {code.text if code.plain else f"float({code.text})"})'
        if (kind == "size" or name in delays) and stated:
            value = f"round({value})"
        if (kind, name) == ("size", "H"):
            value = f"hidden_size or {value}"
        if (kind, name) == ("size", fitted):
            share = " // ".join(["input_size", *m.sizes(others)])
            value = f"{share} if input_size else {value}" if others else f"input_size or {value}"
        lines += m.statement(f"{m.name(kind, name)} = {value}")
    if fitted == "H":
        lines.append(f"if hidden_size not in (None, {m.name('size', 'H')}):")
        lines.append('    raise ValueError("input_size and hidden_size disagree on the size of H")')
    if any("number(" in line for line in lines):
        lines.insert(0, "number, dtype = partial(torch.tensor, dtype=torch.double), torch.double")
    return lines
