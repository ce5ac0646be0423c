"""Writes the slices, joins and views that a sweep computes, because they lie on its loop.

They copy between a task's own arrays. Where those are small they are registers, and the copies
compile away.
"""

from stqla.codegen.kernel import Reg
from stqla.codegen.tiles import Local, Place, Point, Tile
from stqla.step.value import Shape, Value, strides_of
from stqla.step.walks import walked


def write_slice(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    ((offset, own),) = value.spans
    for at in tile.every(value.axes):
        result.store(
            at, args[0].load(at | {value.along[0]: _position(tile, at, own, own) + offset})
        )


def write_join(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    for part, place, (offset, own) in zip(value.args, args, value.spans, strict=True):
        for at in tile.every(part.axes):
            result.store(
                at | {value.along[0]: _position(tile, at, own, own) + offset}, place.load(at)
            )


def write_view(tile: Tile, value: Value, args: list[Place], result: Local) -> None:
    old, moved = value.args[0].axes, walked(value)
    for at in tile.every(value.axes):
        position = _position(tile, at, value.axes, moved)
        strides = zip(old, strides_of(old), strict=True)
        source = {axis: position // stride % axis.size for axis, stride in strides if axis in moved}
        result.store(at, args[0].load(at | source))


def _position(tile: Tile, at: Point, axes: Shape, among: Shape) -> Reg:
    """What some of the axes add to a point's position in row-major order."""
    strides = zip(axes, strides_of(axes), strict=True)
    return sum((at[axis] * stride for axis, stride in strides if axis in among), tile.k.integer(0))
