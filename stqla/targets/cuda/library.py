"""The products and sums of a window: PyTorch's, or our own small kernels where those cost less."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import count
from stqla.targets.cuda import direct
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.script import Launch
from stqla.targets.cuda.views import Views

Action = Callable[[list[Tensor], bytes], Any]  # It takes the memories, and their addresses.


def add_up(rows: Ref, total: Ref, adds: bool, views: Views) -> Launch | Action:
    """Sums the partial gradients of a parameter."""
    width = count(rows.axes)
    parts = views.strided(rows, [(views.space.totals[rows], rows.pitch), (width, 1)])
    result = views.strided(total, [(width, 1)])
    if launch := direct.add_up(parts, result, adds, views):
        return launch
    if adds:
        return lambda memories, _: result.of(memories).add_(parts.of(memories).sum(0))
    return lambda memories, _: torch.sum(parts.of(memories), 0, out=result.of(memories))


def in_place(job: Merged, views: Views) -> Iterator[Launch | Action]:
    """A product whose matrices have not been packed."""
    if launch := direct.product(job, views):
        yield launch
    elif job.packed is None:
        yield product(job, views)
    else:
        for row in job.tiles:
            for i, tile in enumerate(row):
                alone = replace(tile, adds=job.product.adds or i > 0)
                yield product(Merged(alone, False, None), views)


def product(job: Merged, views: Views) -> Action:
    """A product for all the steps of the window."""
    p, beta = job.product, int(job.product.adds)
    result, operand = views.rows(p, p.result, p.height), views.rows(p, p.operand, p.width)
    if job.gradient:
        c, a, b = views.matrix(job), result.transposed(), operand
    else:
        c, a, b = result, operand, views.factor(job, len(views.window))
    multiply = MULTIPLIERS[len(c.shape)]

    def over_repeats(memories: list[Tensor], _: bytes) -> None:
        """PyTorch's product sums over one dimension, so a copy merges the repeats and the rows."""
        y, x = (v.of(memories).movedim(0, -3).flatten(-3, -2) for v in (result, operand))
        multiply(c.of(memories), y.mT, x, beta=beta)

    if job.gradient and p.repeats > 1:
        return over_repeats
    return lambda memories, _: multiply(c.of(memories), a.of(memories), b.of(memories), beta=beta)


def stepwise(job: Merged, views: Views, memories: list[Tensor]) -> Callable[[int], Any]:
    """A product on a dense loop, as a function of the step."""
    p, window = job.product, views.window

    def each_step(ref: Ref, width: int) -> Sequence[Tensor]:
        if ref.role is Role.RING:
            halves = views.rows(p, ref, width, 2).of(memories).unbind()
            return [halves[(step + ref.ahead) % 2] for step in window]
        steps = views.rows(p, ref, width, len(window)).of(memories).unbind()
        return steps[:: -1 if views.call.reverse else 1]

    ys, xs = each_step(p.result, p.height), each_step(p.operand, p.width)
    multiply, matrix = MULTIPLIERS[ys[0].dim()], views.factor(job).of(memories)
    first, beta = window.start, int(p.adds)
    return lambda step: multiply(ys[step - first], xs[step - first], matrix, beta=beta)


def _multiply_each(results: Tensor, operands: Tensor, matrices: Tensor, beta: int) -> None:
    for result, operand, matrix in zip(results, operands, matrices, strict=True):
        result.baddbmm_(operand, matrix, beta=beta)


# By the number of the result's dimensions. Autocast does not touch operations that work in place,
# and with beta = 0 these ignore what the result held, even if that is a NaN.
MULTIPLIERS: dict[int, Callable] = {2: Tensor.addmm_, 3: Tensor.baddbmm_, 4: _multiply_each}
