"""The sizes of each layer in a stack."""

from math import prod

from stqla.ir.cell import Binding, Cell
from stqla.ir.nodes import Axes


def bind_stack(
    cell: Cell,
    input_size: int | None,
    hidden_size: int | None,
    sizes: dict[str, int] | None,
    consts: dict[str, float] | None,
    layers: int,
    bidirectional: bool,
) -> list[Binding]:
    """The binding of each layer, whose first input is the first output of the layer below."""
    first, *others = cell.inputs.values()
    bindings = [cell.bind(input_size, hidden_size, sizes, consts, layers=layers)]
    sizes = {space: n for space, n in (sizes or {}).items() if (space,) != first}
    for index in range(1, layers):
        below = width_of(next(iter(cell.outputs.values())), bindings[-1]) * (1 + bidirectional)
        bindings.append(cell.bind(below, hidden_size, sizes, consts, layer=index, layers=layers))
        given = [below, *(width_of(axes, bindings[0]) for axes in others)]
        for (name, axes), width in zip(cell.inputs.items(), given, strict=True):
            if width_of(axes, bindings[-1]) != width:
                raise ValueError(
                    f"cannot stack {cell.name}: in layer {index}, its input {name} takes "
                    f"{width_of(axes, bindings[-1])} features but would be given {width}"
                )
    return bindings


def width_of(axes: Axes, binding: Binding) -> int:
    return prod(binding.sizes[axis] for axis in axes)
