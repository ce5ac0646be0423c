"""Prints the lines with which a layer works out its sizes and constants, as binding does."""

from typing import NamedTuple

from stqla.graphs import components, reachable
from stqla.ir.binding import Binding
from stqla.ir.cell import Cell
from stqla.ir.nodes import Reach, Typed
from stqla.ir.numbers import Real
from stqla.ir.scope import GIVEN_CONSTS
from stqla.ir.sizes import Key, defaults_of, implied_sizes, numbers_in
from stqla.targets.torch.expressions import ExpressionPrinter


class LayerNumbers(NamedTuple):
    """The constructor's defaults, and what they come to in one layer."""

    input_size: int | None
    hidden_size: int | None
    sizes: set[str]  # the names of those that `sizes=` sets
    binding: Binding
    counted: list[Key]  # the numbers that decide how often each `iterate` is written out

    def value(self, key: Key) -> Real:
        return (self.binding.sizes if key[0] == "size" else self.binding.consts)[key[1]]


def define_numbers(m: ExpressionPrinter, given: LayerNumbers) -> list[str]:
    """Defines each size and constant that has been printed, after those that it is made from."""
    cell = m.cell
    first = next(iter(cell.inputs.values()))
    # `input_size` sets the first input's only axis, or else the only one that nothing else sets.
    free = [axis for axis in first if not cell.sizes[axis] and axis not in {"H", *given.sizes}]
    from_input = first[0] if len(first) == 1 else free[0] if len(free) == 1 else None
    others = tuple(axis for axis in first if axis != from_input)
    delays = {k.steps if isinstance(k, Reach) else k for ks in cell.delays.values() for k in ks}
    defaults, checks = _usable_defaults(cell, given, from_input), _count_checks(m, given)

    def reads(key: Key) -> list[Key]:
        found = [("size", axis) for axis in others if key == ("size", from_input)]
        return found + (numbers_in(defaults[key]) if key in defaults else [])

    for [(kind, name)] in components(sorted(reachable(m.numbers, reads)), reads):
        value = f'{kind}s["{name}"]'
        if stated := defaults.get((kind, name)):
            value = f'{kind}s.get("{name}", {m.scalar(m.expression(stated))})'
        if (kind == "size" and stated) or (kind == "const" and name in delays):
            value = f"round({value})"
        if (kind, name) == ("size", "H"):
            value = f"hidden_size or {value}"
        if (kind, name) == ("size", from_input):
            share = " // ".join(["input_size", *m.sizes(others)])
            value = f"{share} if input_size else {value}" if others else f"input_size or {value}"
        m.once.append(f"{m.name(kind, name)} = {value}")
    lines = m.take() + checks
    if from_input == "H":
        lines.append(f"if hidden_size not in (None, {m.name('size', 'H')}):")
        lines.append('    raise ValueError("input_size and hidden_size disagree on the size of H")')
    if any("number(" in line for line in lines):
        lines.insert(0, "number, dtype = partial(torch.tensor, dtype=torch.double), torch.double")
    return lines


def _usable_defaults(cell: Cell, given: LayerNumbers, from_input: str | None) -> dict[Key, Typed]:
    """The defaults that the constructor may evaluate. That of a size which the caller gives is left
    out if it reads a number that has no value, or reads that size itself."""
    defaults = {
        k: v for k, v in defaults_of(cell).items() if k[0] != "size" or k[1] not in given.sizes
    }
    chosen = {*given.sizes, *["H"] * bool(given.hidden_size)}
    chosen |= {from_input} if from_input and given.input_size else set()
    stack = [("const", name) for name in GIVEN_CONSTS]
    defaults |= implied_sizes(cell, [*stack, *(("size", name) for name in chosen)])
    bound = {("size", name) for name in given.binding.sizes}
    bound |= {("const", name) for name in given.binding.consts}
    first = next(iter(cell.inputs.values()))

    def reads(key: Key) -> list[Key]:
        return numbers_in(defaults[key]) if key in defaults else []

    arguments = ["H"] if given.hidden_size else []
    arguments += first if given.input_size and len(first) == 1 else ()
    for name in arguments:
        if not reachable(reads(("size", name)), reads) <= bound - {("size", name)}:
            del defaults["size", name]
    return defaults


def _count_checks(m: ExpressionPrinter, given: LayerNumbers) -> list[str]:
    """Each `iterate` is written out, so no argument may change its count."""
    lines = []
    for key in given.counted:
        own, value = m.name(*key), m.literal(given.value(key)).text
        message = f"`iterate` is written out for {key[1]} = {value}, not {{{own}}}"
        lines.append(f"if not math.isclose({own}, {value}, rel_tol=1e-12):")
        lines.append(f'    raise ValueError(f"{message}: emit the module with these arguments")')
    return lines
