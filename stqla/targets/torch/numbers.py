"""Prints the lines with which a layer works out its sizes and constants, as binding does."""

from stqla.graphs import components, reachable
from stqla.ir.binding import Key, defaults_of, numbers_in
from stqla.ir.nodes import Reach
from stqla.targets.torch.expressions import Printer


def define_numbers(m: Printer, chosen: set[str]) -> list[str]:
    """Defines each size and constant that has been printed, after those that it is made from."""
    cell = m.cell
    first = next(iter(cell.inputs.values()))
    free = [axis for axis in first if not cell.sizes[axis] and axis not in {"H", *chosen}]
    fitted = first[0] if len(first) == 1 else free[0] if len(free) == 1 else None
    others = tuple(axis for axis in first if axis != fitted)
    delays = {k.steps if isinstance(k, Reach) else k for ks in cell.delays.values() for k in ks}
    defaults = defaults_of(cell)

    def reads(key: Key) -> list[Key]:
        found = [("size", axis) for axis in others if key == ("size", fitted)]
        return found + (numbers_in(defaults[key]) if key in defaults else [])

    for [(kind, name)] in components(sorted(reachable(m.numbers, reads)), reads):
        value = f'{kind}s["{name}"]'
        if stated := defaults.get((kind, name)):
            value = f'{kind}s.get("{name}", {m.scalar(m.expression(stated))})'
        if (kind == "size" or name in delays) and stated:
            value = f"round({value})"
        if (kind, name) == ("size", "H"):
            value = f"hidden_size or {value}"
        if (kind, name) == ("size", fitted):
            share = " // ".join(["input_size", *m.sizes(others)])
            value = f"{share} if input_size else {value}" if others else f"input_size or {value}"
        m.once.append(f"{m.name(kind, name)} = {value}")
    lines = m.take()
    if fitted == "H":
        lines.append(f"if hidden_size not in (None, {m.name('size', 'H')}):")
        lines.append('    raise ValueError("input_size and hidden_size disagree on the size of H")')
    if any("number(" in line for line in lines):
        lines.insert(0, "number, dtype = partial(torch.tensor, dtype=torch.double), torch.double")
    return lines
