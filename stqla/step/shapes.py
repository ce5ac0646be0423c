"""Spells the language's reshapes, joins and splits, which read axes in row-major order."""

from collections.abc import Sequence

from stqla.step.value import Shape, Value, count, m, stretch


def reshape(value: Value, source: Shape, target: Shape) -> Value:
    """The other axes stay on their sides of the first one that is replaced."""
    rest = tuple(axis for axis in value.axes if axis not in source)
    at = next((i for i, axis in enumerate(value.axes) if axis in source), len(rest))
    before, after = rest[:at], rest[at:]
    return m.view(m.spread(value, before + source + after), before + target + after)


def join(values: Sequence[Value], parts: Sequence[Shape], axes: Shape) -> Value:
    values = list(map(m.spread, values, parts))
    if len(values) == 1:
        return m.view(values[0], axes)
    along, *inner = whole = _stacked(axes, parts)
    values = [m.view(value, _layers(value.axes, tuple(inner))) for value in values]
    return m.view(m.join(values, whole, along), axes)


def piece(value: Value, source: Shape, parts: Sequence[Shape], place: int) -> Value:
    value, axes = m.spread(value, source), parts[place]
    if len(parts) == 1:
        return m.view(value, axes)
    along, *inner = whole = _stacked(source, parts)
    layers = _layers(axes, tuple(inner))
    offset = sum(map(count, parts[:place])) // count(inner)
    own = layers[: len(layers) - len(inner)]
    return m.view(m.slice(m.view(value, whole), along, offset, own), axes)


def _stacked(axes: Shape, parts: Sequence[Shape]) -> Shape:
    """The whole's axes, with the leading ones as one, so that no part ends within the others."""
    inner = axes[1:]
    while any(count(part) % count(inner) for part in parts):
        inner = inner[1:]
    return axes if inner == axes[1:] else (*stretch(count(axes) // count(inner), inner), *inner)


def _layers(part: Shape, inner: Shape) -> Shape:
    """A part's axes, such that they end in the whole's inner ones."""
    if part[len(part) - len(inner) :] == inner:
        return part
    return (*stretch(count(part) // count(inner), inner), *inner)
