"""Spells the language's reshapes, joins and splits, which read axes in row-major order."""

from collections.abc import Sequence

from stqla.step.value import Shape, Value, count, m, stretch


def reshape(value: Value, source: Shape, target: Shape) -> Value:
    """The other axes keep their places as far as they can, so that little is copied."""
    if [axis.size for axis in source] == [axis.size for axis in target]:
        names = dict(zip(source, target, strict=True))  # No entry moves, not even in a transpose.
        return m.view(value, tuple(names.get(axis, axis) for axis in value.axes))
    rest = tuple(axis for axis in value.axes if axis not in source)
    at = next((i for i, axis in enumerate(value.axes) if axis in source), len(rest))
    before, after = rest[:at], rest[at:]
    return m.view(m.spread(value, before + source + after), before + target + after)


def join(values: Sequence[Value], axes: Shape) -> Value:
    if len(values) == 1:
        return m.view(values[0], axes)
    along, *inner = whole = _stacked(axes, [count(value.axes) for value in values])
    values = [m.view(value, _layers(value.axes, tuple(inner))) for value in values]
    return m.view(m.join(values, whole, along), axes)


def piece(value: Value, offset: int, axes: Shape) -> Value:
    """Consecutive entries of a value, from an offset on."""
    if count(axes) == count(value.axes):
        return m.view(value, axes)
    along, *inner = whole = _stacked(value.axes, [offset, count(axes)])
    layers = _layers(axes, tuple(inner))
    own = layers[: len(layers) - len(inner)]
    return m.view(m.slice(m.view(value, whole), along, offset // count(inner), own), axes)


def _stacked(axes: Shape, lengths: Sequence[int]) -> Shape:
    """The axes with as few leading ones merged as make each length a whole number of layers, where
    a layer is one index of the first axis."""
    inner = axes[1:]
    while any(length % count(inner) for length in lengths):
        inner = inner[1:]
    return axes if inner == axes[1:] else (*stretch(count(axes) // count(inner), inner), *inner)


def _layers(part: Shape, inner: Shape) -> Shape:
    """A part's axes, such that they end in the whole's inner ones."""
    if part[len(part) - len(inner) :] == inner:
        return part
    return (*stretch(count(part) // count(inner), inner), *inner)
