"""A layer for any cell that has no hand-written one, translated from the cell's step program.

It is what one would write: everything off the loops runs over whole sequences, products that share
an operand are merged, and each loop is one scan.
"""

from stqla.graphs import reachable
from stqla.primitives import PRIMITIVES
from stqla.step.lower import Options, lower


def derive(cell, sizes):
    lowered = lower(cell, cell.bind(None, None, sizes), Options())
    program = lowered.program
    together = {}  # the plain matrices that are applied to each operand
    for value in program.values:
        for matrix, operand, transposed in value.terms if value.op == "linear" else ():
            if not (transposed or matrix.data.per or matrix.data.symmetric):
                together.setdefault(operand, {})[matrix.data.name] = matrix.data.target

    groups = _groups(program)

    def layer(xp, w, *inputs):
        time, batch, _ = inputs[0].shape
        known = _Known(xp, w, together)
        for value, x in zip(program.inputs, inputs, strict=True):
            known[value] = x.reshape(time, batch, *_shape(value))

        def start(past):
            init = lowered.inits[past.data[0]]
            return xp.zeros((batch, *_shape(past))) + _align(xp, known[init], init.axes, past.axes)

        for group in groups:
            pasts = [value for value in group if value.op == "past"]
            if pasts and (len(group) > 1 or program.states[pasts[0]] in group):
                _scan(program, group, tuple(map(start, pasts)), known)
            elif pasts:
                later = known[program.states[pasts[0]]]
                known[pasts[0]] = xp.cat([start(pasts[0])[None], later[:-1]], 0)
        return known[program.outputs[0]].reshape(time, batch, -1)

    return layer


def _groups(program):
    """A matrix state's loop takes in its update and its read-out, so that it is not kept."""
    widest = max(program.states, key=lambda past: past.m.count(past.axes), default=None)
    if widest is None or len(widest.axes) < 2:
        return program.groups
    wide = {v for v in program.values if v.varies and set(v.axes) == set(widest.axes)}
    ends = wide | {v for v in program.values if v.over and v.args[0] in wide}
    before = reachable(ends, program.sources)
    inside = [v for v in sorted(before) if not wide.isdisjoint(reachable([v], program.sources))]
    others = [group for group in program.groups if group[0] not in inside]
    earlier = [group for group in others if group[0] in before]
    return [*earlier, inside, *(group for group in others if group[0] not in before)]


def _scan(program, group, starts, known):
    pasts = [value for value in group if value.op == "past"]
    outside = [arg for value in group for arg in value.args if arg not in group]
    feeds = {value: known[value] for value in outside if value.op != "matrix"}
    moving = [value for value in feeds if value.varies]
    read = {each for v in program.values if v not in group for each in program.sources(v)}
    kept = [value for value in group if value in read or value in program.outputs]

    def step(states, *items):
        now = _Known(known.xp, known.w, known.together)
        now.update(feeds | dict(zip([*pasts, *moving], [*states, *items], strict=True)))
        return tuple(now[program.states[past]] for past in pasts), tuple(now[v] for v in kept)

    results = known.xp.scan(step, starts, *(feeds[value] for value in moving))
    known.update(zip(kept, results, strict=True))


class _Known(dict):
    """The array of each value, computed when it is first read. It ends in the value's axes."""

    def __init__(self, xp, w, together):
        self.xp, self.w, self.together = xp, w, together

    def __missing__(self, value):
        self[value] = self._compute(value)
        return self[value]

    def _compute(self, value):
        xp, op = self.xp, value.op
        if op in ("number", "param"):
            return xp.full((), float(value.data)) if op == "number" else self.w[value.data]
        if op == "linear":
            first, *rest = (self._product(*term) for term in value.terms)
            total = sum(rest, first)
            return total.reshape(*total.shape[:-1], *_shape(value))
        if op in ("sum", "amax"):
            [arg] = value.args
            over = tuple(arg.axes.index(axis) - len(arg.axes) for axis in value.over)
            return getattr(xp, op)(self[arg], over)
        args = [_align(xp, self[arg], arg.axes, value.axes) for arg in value.args]
        if op == "spread":
            return args[0] + xp.zeros(_shape(value))
        if op == "where":
            return xp.where(args[0] != 0, *args[1:])
        result = getattr(xp, PRIMITIVES[op].torch.rpartition(".")[2])(*args)
        return result if result.dtype == args[0].dtype else result * 1.0  # after a comparison

    def _product(self, matrix, operand, transposed):
        xp, data, x = self.xp, matrix.data, self[operand]
        x = x.reshape(*x.shape[: x.ndim - len(operand.axes)], -1)
        if data.name in (merged := self.together.get(operand, {})) and not transposed:
            if (operand, data.name) not in self:
                widths = [matrix.m.count(axes) for axes in merged.values()]
                parts = xp.split(x @ self.w[" ".join(merged)], widths)
                self.update(zip([(operand, name) for name in merged], parts, strict=True))
            return self[operand, data.name]
        weight = self.w[data.name]
        weight = (weight + weight.mT) / 2 if data.symmetric else weight.mT if transposed else weight
        if not data.per:
            return x @ weight
        blocks = x.reshape(*x.shape[:-1], len(weight), -1)
        return xp.einsum("...gi,gio->...go", blocks, weight).reshape(*x.shape[:-1], -1)


def _shape(value):
    return tuple(value.m.sizes[axis] for axis in value.axes)


def _align(xp, array, axes, wanted):
    """`array`, which ends in `axes`, ready to broadcast against one that ends in `wanted`."""
    order = [axes.index(axis) - len(axes) for axis in wanted if axis in axes]
    if order != sorted(order):
        array = xp.moveaxis(array, order, sorted(order))
    if axes == wanted or array.ndim == 0:
        return array
    return array[(..., *(slice(None) if axis in axes else None for axis in wanted))]
