"""A call's inputs and outputs: how they are listed and laid out, and whether they keep their axes.

Layers take and give tensors with one dimension of features.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor

from stqla.diagnostics import suggest
from stqla.ir.cell import Binding, Cell
from stqla.targets.binder import STANDARD, Layout, StackedLayout, expect_shape

Shapes = dict[str, tuple[int, ...]]

# A call's layout, by whether it is a step, whether the batch comes first, and how many dimensions
# come before the features.
LAYOUTS = {
    (False, False, 2): STANDARD,
    (False, True, 2): Layout(time=1, batch=0),
    **{(False, first, 1): Layout(time=0, batch=None) for first in (False, True)},
    **{(True, first, 1): Layout(time=None, batch=0) for first in (False, True)},
    **{(True, first, 0): Layout(time=None, batch=None) for first in (False, True)},
}
STACKED = {layout: StackedLayout(*layout) for layout in LAYOUTS.values()}


def listed(x: Any, cell: Cell) -> list[Any]:
    """Inputs that are given by name, in the header's order. Anything else raises."""
    names = ", ".join(cell.inputs)
    if not isinstance(x, Mapping):
        got = len(x) if isinstance(x, (tuple, list)) else type(x).__name__
        raise TypeError(f"expected one tensor for each input ({names}), but got {got}")
    missing = [name for name in cell.inputs if name not in x]
    for name in x:
        if name not in cell.inputs:
            advice = suggest(str(name), missing) or f"its inputs are {names}"
            raise ValueError(f"{cell.name} has no input {name!r}: {advice}")
    if missing:
        lacking = ", ".join(missing)
        raise ValueError(f"expected one tensor for each input ({names}), but got no {lacking}")
    return [x[name] for name in cell.inputs]


def layout_of(x: Tensor, step: bool, batch_first: bool, axes: Sequence[str]) -> Layout:
    """The layout of a first input, whose last dimensions are these."""
    if layout := LAYOUTS.get((step, bool(batch_first), x.dim() - len(axes))):
        return layout
    lead = "batch" if step else "batch, time" if batch_first else "time, batch"
    raise ValueError(
        f"expected an input of shape ({', '.join([lead, *axes])}), with or without the batch, "
        f"but got {x.dim()} dimensions"
    )


def shapes_of(names: Sequence[str], cell: Cell, binding: Binding) -> Shapes:
    """The shape of some inputs or equations at one step. A complex one ends in 2."""
    values = {name: cell.values[name] for name in names}
    return {
        name: tuple(binding.sizes[axis] for axis in value.axes) + (2,) * value.complex
        for name, value in values.items()
    }


def flattened(xs: Sequence[Any], shapes: Shapes, cell: Cell, layout: Layout) -> list[Tensor]:
    """The inputs with their axes made one. Only those that are not evenly spaced are copied."""
    lead = tuple(xs[0].shape[: (layout.time is not None) + (layout.batch is not None)])
    rows = () if layout.batch is None else (lead[layout.batch],)
    first, own = next(iter(shapes.items()))
    if len(lead) < 2 and (got := tuple(xs[0].shape))[len(lead) :] != own:
        # The batch only seems to be missing if the axes came flattened, so no whole shape is named.
        raise ValueError(
            f"expected input {first} to have a shape that ends in {own}, but got {got}"
        )
    flat = []
    for x, (name, shape) in zip(xs, shapes.items(), strict=True):
        outer = rows if name in cell.statics else lead
        x = expect_shape(x, f"input {name}", (*outer, *shape))
        flat.append(x if len(shape) == 1 else x.reshape(*outer, prod(shape)))
    return flat


def unflattened(y: Tensor, shape: tuple[int, ...], directions: int = 1) -> Tensor:
    """Two directions lie end to end along the first axis, which a scalar gains for the purpose."""
    if directions > 1:
        shape = (directions * prod(shape[:1]), *shape[1:])
    return y if len(shape) == 1 else y.view((*y.shape[:-1], *shape))
