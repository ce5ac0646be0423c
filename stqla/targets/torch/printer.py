"""Prints a cell as a PyTorch module that stands alone.

It prints the equations as they were written, not the step program, so that the file reads like the
cell. Of the user's text only the names reach it, and the parser has made sure that each is made of
identifiers.
"""

from collections.abc import Iterable, Sequence
from string import Template

from stqla.ir.cell import Cell
from stqla.ir.numbers import Real
from stqla.ir.sizes import Key
from stqla.ir.stack import bind_stack
from stqla.targets.torch.code import GLOBALS, HELPERS, Identifiers, template
from stqla.targets.torch.expressions import ExpressionPrinter
from stqla.targets.torch.numbers import LayerNumbers, define_numbers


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
    flatten: bool = True,
) -> str:
    """One Python file. The arguments are `stqla.compile`'s, and become its class's defaults."""
    bindings = bind_stack(cell, input_size, hidden_size, sizes, consts, num_layers, bidirectional)
    # Layers share a class unless their `iterate`s have different counts.
    layers: dict[tuple[tuple[Key, Real], ...], LayerNumbers] = {}
    for binding in bindings:
        given = LayerNumbers(
            input_size, hidden_size, {*(sizes or ())}, binding, cell.counted(binding)
        )
        layers.setdefault(tuple((key, given.value(key)) for key in given.counted), given)
    classes, helpers = {}, dict[str, str]()
    for number, given in enumerate(layers.values(), 1):
        m, name = (
            ExpressionPrinter(cell.unrolled(given.binding).core),
            f"_Cell{number if number > 1 else ''}",
        )
        classes[name] = _layer(m, name, given)
        helpers |= m.helpers
    build = "_Cell"
    if len(classes) > 1:
        build, helpers["fitting"] = f"fitting({', '.join(classes)})", HELPERS["fitting"]
    # A constant that the cell declares replaces the stack's.
    stack = {"layer": "index", "layers": "num_layers"}
    return Template(template("module")).substitute(
        cell="\n".join(f"# {line}".rstrip() for line in str(cell).splitlines()),
        inputs=_strings(cell.inputs),
        statics=_strings(cell.statics),
        helpers="".join(f"\n\n{helper}\n" for helper in helpers.values()),
        layers="\n\n".join(classes.values()),
        build=build,
        given=_dict({name: text for name, text in stack.items() if name not in cell.consts}),
        name=Identifiers([*GLOBALS, *helpers]).fresh(cell.name),
        input_size=input_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        batch_first=batch_first,
        dropout=dropout,
        bidirectional=bidirectional,
        sizes=_dict({name: str(int(size)) for name, size in (sizes or {}).items()}),
        consts=_dict({name: m.literal(value).text for name, value in (consts or {}).items()}),
        flatten=flatten,
    )


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _strings(names: Iterable[str]) -> str:
    return _tuple([f'"{name}"' for name in names])


def _dict(items: dict[str, str]) -> str:
    return "{" + ", ".join(f'"{name}": {text}' for name, text in items.items()) + "}"


def _block(lines: Iterable[str], depth: int = 2) -> str:
    return ("\n" + "    " * depth).join(lines)


def _layer(m: ExpressionPrinter, name: str, given: LayerNumbers) -> str:
    """The class that holds the parameters and equations."""
    cell = m.cell
    inputs = {name: m.values[name].text for name in cell.inputs}
    statics = [inputs.pop(name) for name in cell.statics]
    each_step, starts = _equations(m), _starts(m)
    once = [*_weights(m), *m.take()]
    initialise, declarations = _initialise(m), _declarations(m)
    numbers = define_numbers(m, given)
    names = _tuple([m.name(*key) for key in m.numbers])
    # The module's dtype is read from a matrix if there is one, since vectors may stay in float32.
    params = sorted(cell.params.values(), key=lambda p: (p.source is None, not p.learned))
    return Template(template("layer")).substitute(
        name=name,
        construct=_block([*numbers, f"self._numbers = {names}", *declarations]),
        unpack=f"{names} = self._numbers",
        initialise=_block(initialise),
        sample=f"self.{params[0].name}" if params else "x",
        parameters=", ".join(["self", "rounded", "draw", "number", "dtype", *statics]),
        once=_block(once),
        arguments=", ".join(["past", "t", "rows", *inputs.values()]),
        each_step=_block(each_step, 3),
        starts=starts,
    )


def _weights(m: ExpressionPrinter) -> list[str]:
    """Defines `w`, which holds the parameters as the equations read them."""
    lines = []
    for name, param in m.cell.params.items():
        text = m.stored(name, ".to(dtype)")
        text = m.helper("symmetric", text) if param.symmetric else text
        lines.append(f"    {m.attributes[name]}={text},")
    return ["w = SimpleNamespace(", *lines, ")"]


def _equations(m: ExpressionPrinter) -> list[str]:
    """The body of the step. Equations that do not vary by step stay behind in `m.once`."""
    cell = m.cell
    for name in cell.order:
        equation = cell.equations[name]
        code = m.tensor(m.expression(equation.expr), cell.values[name].complex)
        m.values[name] = m.assign(m.name("value", name), m.spread(code, equation.axes))
    kept = [*cell.delays, *cell.locked.values(), *cell.outputs]
    return [*m.each_step, f"return {_dict({n: m.in_step(m.values[n]).text for n in kept})}"]


def _starts(m: ExpressionPrinter) -> str:
    """A dict of the value that each state has before the first step."""
    cell, starts = m.cell, dict.fromkeys(m.cell.locked.values(), "number(0)")
    for name in cell.delays:
        init, value = cell.inits.get(name), cell.values[name]
        code = m.expression(init.expr) if init else m.literal(0)
        starts[name] = m.align(m.tensor(code, value.complex), value.axes).text
    return _dict(starts)


def _initialise(m: ExpressionPrinter) -> list[str]:
    """The lines that give each parameter its initial value."""
    for name, param in m.cell.params.items():
        if param.initial is not None:
            m.once.append(f"shape = {_tuple(m.sizes(param.spaces))}")
            code = m.tensor(m.expression(param.initial, param), param.complex)
            value = m.align(code, param.grid).then(".expand(shape)").text
            value = f"_to_pairs({value})" if param.complex else value
            m.once.append(f"self.{name}.copy_({value}.reshape_as(self.{name}))")
        elif param.source is None and not param.axes:
            m.once.append(f"self.{name}.zero_()")
        else:
            n = m.count(param.axes if param.source is None else param.source)
            m.once.append(f"self.{name}.uniform_(-1 / math.sqrt({n}), 1 / math.sqrt({n}))")
    return m.take()


def _declarations(m: ExpressionPrinter) -> list[str]:
    """The lines that record the shapes of ports and states, and register the parameters."""
    cell, states = m.cell, {}
    for name, delays in cell.delays.items():
        steps = [m.steps(each) for each in delays]
        longest = steps[0] if len(steps) == 1 else f"max({', '.join(steps)})"
        states[name] = f"({longest}, {_tuple(m.sizes(cell.values[name].axes))})"
    states |= {key: f"(1, {_tuple(m.sizes(node.axes))})" for node, key in cell.locked.items()}
    outputs = {name: _tuple(m.sizes(axes)) for name, axes in cell.outputs.items()}
    lines = [
        f"self._inputs = [{', '.join(_tuple(m.sizes(axes)) for axes in cell.inputs.values())}]",
        f"self._outputs = {_dict(outputs)}",
        f"self._states = {_dict(states)}  # the steps that each holds, and its shape",
        f"self._masks = {_strings(cell.locked.values())}  # the states that `eval()` leaves at 0",
    ]
    for name, param in cell.params.items():
        arguments = [f'"{name}"', *map(m.count, param.dimensions), *["2"] * param.complex]
        if not param.learned:
            arguments.append("learned=False")
        lines.append(f"self._declare({', '.join(arguments)})")
    return lines
