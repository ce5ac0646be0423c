"""Gives a number to each size and constant, from the caller's choices and the cell's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import inf, isfinite, isnan, nan, prod
from numbers import Integral
from numbers import Real as AnyReal
from typing import Any

from stqla.diagnostics import CellError, Label, suggest
from stqla.graphs import components
from stqla.ir import nodes
from stqla.ir.calls import COMPLEX_PARTS
from stqla.ir.code import DROPOUTS
from stqla.ir.nodes import spell
from stqla.ir.numbers import Real, calculate, exact
from stqla.ir.scope import GIVEN_CONSTS
from stqla.ir.sizes import Key, balances, defaults_of, implied_sizes, numbers_in, spell_total
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES
from stqla.syntax.limits import MAX_DELAY
from stqla.syntax.tree import is_hidden

MAX_SIZE = 2**31 - 1
MAX_SYSTEM = 64  # equations in a `solve` or a `logdet`
_ARITHMETIC = {op for op, record in PRIMITIVES.items() if not record.mixes} - set(COMPLEX_PARTS)


@dataclass(frozen=True)
class Binding:
    """The numbers that make a cell one layer: every size, and every constant."""

    sizes: dict[str, int]
    consts: dict[str, Real]

    def get(self, key: Key) -> Real | None:
        kind, name = key
        if kind == "const":
            return self.consts.get(name)
        return Fraction(self.sizes[name]) if name in self.sizes else None

    def lag(self, steps: nodes.Steps) -> int:
        """The steps of a delay. A window of length 1 holds a step too, so the state has its key."""
        if isinstance(steps, nodes.Reach):
            return max(self.lag(steps.steps) + self.sizes[steps.axis] - 1, 1)
        return int(self.consts[steps]) if isinstance(steps, str) else steps

    def number(self, expr: nodes.Typed) -> Real:
        """The value of an expression of numbers, constants and sizes."""

        def visit(node: nodes.Typed, args: Sequence[Real]) -> Real:
            if node.op == "size":
                return Fraction(self.sizes[node.name])
            if node.op == "const":
                return self.consts[node.name]
            return calculate(node.op, *args) if args else node.value

        return nodes.fold(expr, visit)


def bind(
    cell: TypedCell,
    input_size: int | None,
    hidden_size: int | None,
    sizes: Mapping[str, int],
    consts: Mapping[str, float],
    layer: int,
    layers: int,
    check: bool = True,
) -> Binding:
    """One layer's numbers. Without `check`, some may be missing or not fit the equations."""
    known = _given(cell, layer, layers)
    known |= {("const", name): _const(cell, name, value) for name, value in consts.items()}
    chosen = _choose_sizes(cell, input_size, hidden_size, sizes)
    known |= {("size", name): Fraction(size) for name, size in chosen.items()}
    _apply_defaults(cell, known)
    if input_size is not None:
        _fit_input(cell, int(input_size), known)
    if implied := implied_sizes(cell, known):
        _apply_defaults(cell, known, implied)
    if check:
        _check_complete(cell, known)
        _check_uses(cell, known)
        _check_sizes(cell, known)
    found = {name: int(known["size", name]) for name in cell.sizes if ("size", name) in known}
    return Binding(found, _consts(known))


def check_defaults(cell: TypedCell, given: Mapping[Key, Real] | None = None) -> dict[str, Real]:
    """Checks the numbers that need no choice of the caller's, and returns those constants."""
    known = dict(given or {})
    _apply_defaults(cell, known)
    _check_uses(cell, known)
    _check_sizes(cell, known)
    return _consts(known)


def default_consts(cell: TypedCell) -> dict[str, Real]:
    """The constants of a lone layer, except those that depend on a size with no default."""
    try:
        return check_defaults(cell, _given(cell, layer=0, layers=1))
    except CellError:  # The cell may still be valid in a stack, as with `layer / (layers - 1)`.
        return check_defaults(cell)


def _given(cell: TypedCell, layer: int, layers: int) -> dict[Key, Real]:
    """The constants that a stack gives to its layer, unless the cell has its own of that name."""
    given = {"layer": layer, "layers": layers}
    return {("const", name): Fraction(given[name]) for name in given if name not in cell.consts}


def _consts(known: dict[Key, Real]) -> dict[str, Real]:
    return {name: value for (kind, name), value in known.items() if kind == "const"}


def _const(cell: TypedCell, name: str, value: Any) -> Real:
    if name not in (own := [each for each in cell.consts if not is_hidden(each)]):
        advice = "the stack sets it" if name in GIVEN_CONSTS else suggest(str(name), own)
        advice = "pass it in `sizes`" if name in cell.sizes else advice
        advice = advice or f"its constants are: {', '.join(own) or 'none'}"
        raise cell.error(f"{cell.name} declares no constant `{name}`", help=advice)
    try:
        if isinstance(value, AnyReal):
            return exact(int(value) if isinstance(value, Integral) else float(value))
    except ArithmeticError:
        pass
    raise cell.error(f"the constant `{name}` must be a number, not {value!r}", cell.spans[name])


def _choose_sizes(
    cell: TypedCell, input_size: Any, hidden_size: Any, sizes: Mapping[str, Any]
) -> dict[str, int]:
    """The sizes that the caller has chosen, which must not contradict one another."""
    for name in sizes:
        if name not in cell.sizes:
            advice = suggest(str(name), cell.sizes) or f"its spaces are: {', '.join(cell.sizes)}"
            advice = "pass it in `consts`" if name in cell.consts else advice
            raise cell.error(f"{cell.name} has no space `{name}`", help=advice)
    first, axes = next(iter(cell.inputs.items()))
    choices = [("input_size", axes[0] if len(axes) == 1 else "", input_size)]
    choices += [("hidden_size", "H", hidden_size)]
    choices += [(f"sizes[{name!r}]", name, size) for name, size in sizes.items()]
    chosen: dict[str, tuple[str, int]] = {}
    for option, space, size in choices:
        if size is None:
            continue
        is_integer = isinstance(size, Integral) and not isinstance(size, bool)
        if not (is_integer and 0 < size <= MAX_SIZE):
            raise cell.error(f"{option} must be a positive integer below 2**31, not {size!r}")
        earlier, other = chosen.setdefault(space, (option, int(size)))
        if other != size:
            both = f"{earlier} is {other} and {option} is {size}"
            message = f"{both}, but both give the size of {space}"
            if earlier == "input_size":
                raise cell.error(message, cell.spans[first], f"the input `{first}` is in {space}")
            raise cell.error(message)
    return {space: size for space, (_, size) in chosen.items() if space}


def _apply_defaults(
    cell: TypedCell, known: dict[Key, Real], implied: dict[Key, nodes.Typed] | None = None
) -> None:
    """Adds to `known` each default or implied size that reads only what is known."""
    formulas = defaults_of(cell) | (implied or {})
    defaults = {key: default for key, default in formulas.items() if key not in known}
    reads = {key: numbers_in(default) for key, default in defaults.items()}
    for key, *_ in components(defaults, lambda key: [k for k in reads[key] if k in defaults]):
        if all(other in known for other in reads[key]):
            value = known[key] = _evaluate(cell, defaults[key], known)
            if key[0] == "size" and not _is_whole(value, 1, MAX_SIZE):
                message = f"the size `{key[1]}` comes to {show(value)}"
                if inputs := [f"{k[1]} is {show(known[k])}" for k in dict.fromkeys(reads[key])]:
                    message += f", where {', '.join(inputs)}"
                advice = "a size is a positive integer below 2**31"
                labels = _declarations(cell, [name for _, name in reads[key]], known)
                raise cell.error(message, defaults[key].span, advice, *labels)


def _evaluate(cell: TypedCell, default: nodes.Typed, known: dict[Key, Real]) -> Real:
    def visit(node: nodes.Typed, args: Sequence[Real]) -> Real:
        if not args:
            return node.value if isinstance(node, nodes.Number) else known[node.op, node.name]
        if isnan(value := _calculate(cell, node, args)):
            raise cell.error(f"this is undefined for {' and '.join(map(show, args))}", node.span)
        return value

    return nodes.fold(default, visit)


def _calculate(cell: TypedCell, node: nodes.Typed, args: Sequence[Real]) -> Real:
    """One operation on numbers. It gives NaN for what is undefined, even `1 / 0`."""
    try:
        return calculate(node.op, *args)
    except OverflowError:
        raise cell.error("this is too large for float64", node.span) from None
    except (ArithmeticError, ValueError):
        return nan


def _fit_input(cell: TypedCell, width: int, known: dict[Key, Real]) -> None:
    """`input_size` is the product of the first input's axes, so it can settle one of them."""
    name, axes = next(iter(cell.inputs.items()))
    missing = [axis for axis in axes if ("size", axis) not in known]
    free = [axis for axis in missing if cell.sizes[axis] is None]
    rest = prod(int(known["size", axis]) for axis in axes if axis not in missing)
    if len(missing) == len(free) == 1 and width % rest == 0:
        known["size", free[0]] = Fraction(width // rest)
        _apply_defaults(cell, known)
    elif width % rest or (not missing and width != rest):
        features = f"a multiple of {rest}" if missing else rest
        message = f"input_size is {width}, but `{name}` is {spell(axes)}, whose width is {features}"
        raise cell.error(message, cell.spans[name])


def _check_complete(cell: TypedCell, known: dict[Key, Real]) -> None:
    """Every size that the cell uses has a number. The others may be left out."""
    used: list[Key] = []
    for node in cell.nodes:
        used += [("size", axis) for axis in node.axes]
        if node.op in ("const", "size"):
            used.append((node.op, node.name))
        elif node.op == "delay" and isinstance(node.steps, str):
            used.append(("const", node.steps))
        elif node.op == "piece":
            used += [("size", axis) for axes in node.parts for axis in axes]
    for param in cell.params.values():
        used += [("size", axis) for axis in param.spaces]
        used += numbers_in(param.initial) if param.initial is not None else []
    defaults = defaults_of(cell)
    for key in used:
        # Blame the size that the missing default is waiting for. Two may wait for each other.
        seen = set()
        while key not in known and key in defaults and key not in seen:
            seen.add(key)
            key = next(other for other in numbers_in(defaults[key]) if other not in known)
        if key not in known:
            space = key[1]
            advice = how_to_size(space, is_input=next(iter(cell.inputs.values())) == (space,))
            raise cell.error(f"the size of {space} is not given", cell.spans[space], advice)


def _check_uses(cell: TypedCell, known: dict[Key, Real]) -> None:
    """Checks delays, rates, indices and arithmetic on numbers, as far as they are known."""
    values: dict[nodes.Typed, Real] = {}
    for node in cell.nodes:
        if node.op == "number":
            values[node] = node.value
        elif node.op in ("const", "size"):
            if (node.op, node.name) in known:
                values[node] = known[node.op, node.name]
        elif node.op == "delay":
            steps = known.get(("const", str(node.steps)), 1)
            if not _is_whole(steps, 1, MAX_DELAY):
                advice = f"a delay is a whole number from 1 to {MAX_DELAY:,}"
                raise cell.error(f"the delay `{node.steps}` is {show(steps)}", node.span, advice)
        elif node.op == "at":
            index = values.get(node.index, 0)
            if not _is_whole(index, 0, known.get(("size", node.name), inf) - 1):
                message = f"there is no entry {show(index)} along {node.name}"
                advice = f"an index is a whole number from 0 to {node.name} - 1"
                labels = _declarations(cell, [node.name], known)
                raise cell.error(message, node.index.span, advice, *labels)
        elif node.op == "pow" and node.operands[0].complex:
            if not _is_whole(power := values.get(node.operands[1], 0), -inf, inf):
                message = f"the power of a complex value is a whole number, not {show(power)}"
                raise cell.error(message, node.span)
        elif node.op in DROPOUTS:
            rate = values.get(node.operands[1], 0)
            if not 0 <= rate <= 1:
                raise cell.error(f"a dropout rate is from 0 to 1, not {show(rate)}", node.span)
        elif node.op in _ARITHMETIC and all(arg in values for arg in node.operands):
            values[node] = _calculate(cell, node, [values[arg] for arg in node.operands])


def _check_sizes(cell: TypedCell, known: dict[Key, Real]) -> None:
    """Checks that sizes add up and keep to their limits, as far as they are known."""
    sizes = {name: int(size) for (kind, name), size in known.items() if kind == "size"}
    for *sides, span in balances(cell.reads):
        spaces = [axis for side in sides for axes in side for axis in axes]
        if sizes.keys() >= set(spaces):
            counts = [sum(prod(map(sizes.__getitem__, axes)) for axes in side) for side in sides]
            if counts[0] != counts[1]:
                left, right = map(spell_total, sides)
                entries = "1 entry" if counts[0] == 1 else f"{counts[0]} entries"
                message = f"the sizes do not add up: {left} has {entries}"
                message += f", but {right} has {counts[1]}"
                raise cell.error(message, span, "", *_declarations(cell, spaces, known))
    for node in cell.reads:
        if node.op in ("solve", "logdet") and sizes.get(axis := node.over[0], 0) > MAX_SYSTEM:
            message = f"`{node.op}` takes sizes up to {MAX_SYSTEM}, not {sizes[axis]}"
            raise cell.error(message, node.span, "", *_declarations(cell, [axis], known))
        if node.op == "window":
            axis, steps = node.operands[1].steps
            newest = known.get(("const", steps), 1) if isinstance(steps, str) else steps
            if newest + sizes.get(axis, 1) - 1 > MAX_DELAY:
                message = f"a window reaches back at most {MAX_DELAY:,} steps"
                raise cell.error(message, node.span, "", *_declarations(cell, [axis], known))


def _declarations(cell: TypedCell, names: list[str], known: dict[Key, Real]) -> list[Label]:
    """Where each of some sizes is declared, and what it comes to."""
    sizes = (name for name in dict.fromkeys(names) if ("size", name) in known)
    return [(cell.spans[name], f"{name} is {show(known['size', name])}") for name in sizes]


def _is_whole(value: Real, least: Real, most: Real) -> bool:
    return isfinite(value) and least <= value <= most and value == int(value)


def show(value: Real) -> str:
    return f"{float(value):.12g}"


def how_to_size(space: str, is_input: bool = False) -> str:
    """Advice for a space that has no size. `is_input` says that it is the first input's."""
    if is_input:
        argument, option = "input_size", "--input-size"
    elif space == "H":
        argument, option = "hidden_size", "--hidden-size"
    else:
        argument, option = f'sizes={{"{space}": ...}}', f"--size {space}=..."
    return f"pass {argument}, or {option} on the command line"
