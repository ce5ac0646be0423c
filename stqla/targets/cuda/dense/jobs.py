"""Puts the products and the sweeps of a dense loop in one form: values, between loads and stores.

Every value that differs from row to row gains an axis for the batch. A product is then one of two
matrices, with the weight on the left, where the tensor cores of Hopper want it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from stqla.graphs import postorder
from stqla.schedule.layouts import REPEATS
from stqla.schedule.plan import Loop, Product, Products, Sweep, unlooped
from stqla.schedule.ref import Ref
from stqla.step.value import BLOCKS, COLUMNS, ROWS, Axis, DType, Label, Value, count, m

BATCH_AXIS = Axis("#batch", 0)  # Its size is known only at run time.
SUMS_SO_FAR = ("cumsum", "cumsum_back")
MOST_PIECES = 8  # into which the rows or the columns of a matrix are cut


class TileJob(NamedTuple):
    """Work that a block does in tiles, with the `lane` down each and the batch across it."""

    lane: Axis | None
    loads: dict[Value, Ref]
    stores: list[tuple[Value, Ref]]
    later: int = 0  # 1 if it belongs to the step after its kernel's own

    @property
    def values(self) -> list[Value]:
        return postorder([value for value, _ in self.stores], lambda value: value.args)

    @property
    def matrices(self) -> list[Value]:
        return [value.args[0] for value in self.values if value.op == "dot"]

    @property
    def divisible(self) -> list[Axis]:
        """The axes along which blocks can share the work without meeting."""
        summed = {axis for value in self.values for axis in value.over + value.along}
        axes = (axis for axis in self.stores[0][1].axes if axis not in summed)
        return [axis for axis in axes if all(axis in ref.axes for _, ref in self.stores)]


def can_print(sweep: Sweep) -> bool:
    """A tile can be scanned along its lanes, but it solves no system."""
    for value in _computed_by(sweep):
        if value.op in SUMS_SO_FAR:
            if value.along != (_lane(sweep),):
                return False
        elif value.along or value.op == "view":
            return False
    return True


def _lane(sweep: Sweep) -> Axis | None:
    walked = (axis for value in _computed_by(sweep) for axis in value.along)
    stored = (axis for _, ref in sweep.stores for axis in ref.axes)
    return sweep.lane or next(walked, None) or max(stored, key=lambda a: a.size, default=None)


def refs_of(each: Sweep | Products) -> Iterator[Ref]:
    if isinstance(each, Sweep):
        yield from (*each.loads.values(), *(ref for _, ref in each.stores))
    else:
        yield from (ref for p in each.each for ref in (p.result, p.matrix, p.operand))


def jobs_of(loop: Loop) -> Loop[TileJob]:
    refs = [ref for each in unlooped([loop]) for ref in refs_of(each)]

    def jobs(each: Sweep | Products) -> list[TileJob]:
        return [_swept(each)] if isinstance(each, Sweep) else _multiplied(each.each, refs)

    parts = loop.enter, loop.body, loop.leave
    return Loop(*([job for each in part for job in jobs(each) if job.stores] for part in parts))


def _loaded(ref: Ref, loads: dict[Value, Ref], dtype: DType = "f32") -> Value:
    axes = ref.axes if ref.is_fixed else (*ref.axes, BATCH_AXIS)
    value = Value("input", (), axes, dtype, label=Label("stand-in", repr(ref)))
    loads[value] = ref
    return value


def _swept(sweep: Sweep) -> TileJob:
    """As in any sweep, only a store rounds."""
    loads: dict[Value, Ref] = {}
    new = {value: _loaded(ref, loads) for value, ref in sweep.loads.items()}
    for value in _computed_by(sweep):
        args = tuple(new[arg] for arg in value.args)
        axes = value.axes + (BATCH_AXIS,) * any(BATCH_AXIS in arg.axes for arg in args)
        if value.op == "cast":
            new[value] = args[0]
        elif value.op == "dot":
            new[value] = Value("sum", (args[0] * args[1],), axes, "f32")
        else:
            new[value] = replace(value, args=args, axes=axes, dtype="f32")
    stores = [(m.spread(new[v], (*ref.axes, BATCH_AXIS)), ref) for v, ref in sweep.stores]
    return TileJob(_lane(sweep), loads, stores)


def _computed_by(sweep: Sweep) -> list[Value]:
    roots = [value for value, _ in sweep.stores]
    cone = postorder(roots, lambda value: () if value in sweep.loads else value.args)
    return [value for value in cone if value not in sweep.loads]


def _multiplied(products: list[Product], refs: list[Ref]) -> list[TileJob]:
    """One job for the results of each shape. Packed gates are cut apart, so that each is a tile
    which a sweep can take as it is."""
    loads: dict[Value, Ref] = {}
    terms: dict[Ref, list[Value]] = defaultdict(list)
    for p in products:
        matrix = p.matrix
        if p.transposed:
            matrix = matrix.reordered((matrix.axes[0], *matrix.axes[:0:-1]))
        for top, rows in _pieces(p.result, ROWS, p.height, refs):
            result = _piece(p, p.result, p.height, top, rows)
            if p.adds and result not in terms:
                terms[result].append(_loaded(result, loads))
            for left, columns in _pieces(p.operand, COLUMNS, p.width, refs):
                offset = matrix.offset + top * matrix.strides[1] + left * matrix.strides[2]
                block = replace(matrix, axes=(Axis(BLOCKS, p.blocks), rows, columns), offset=offset)
                operand = _piece(p, p.operand, p.width, left, columns)
                factors = tuple(_loaded(ref, loads, ref.dtype) for ref in (block, operand))
                terms[result].append(Value("dot", factors, (*result.axes, BATCH_AXIS), "f32"))
    jobs: dict[tuple[Axis, ...], TileJob] = {}
    for ref, added in terms.items():
        job = jobs.setdefault(ref.axes, TileJob(ref.axes[-1], loads, []))
        job.stores.append((reduce(m.add, added), ref))
    return list(jobs.values())


def _pieces(ref: Ref, name: str, size: int, refs: Iterable[Ref]) -> list[tuple[int, Axis]]:
    """The start and the axis of each run of a block's entries that the loop uses on its own."""
    cuts = {0, size}
    for other in refs:
        if (other.role, other.slot) == (ref.role, ref.slot):
            run = count(other.axes if other.is_contiguous else other.axes[-1:])
            start = other.offset - ref.offset
            cuts.update(at % size for at in (start, start + run) if 0 < at < ref.axes[-1].size)
    ends = sorted(cuts) if len(cuts) <= MOST_PIECES + 1 else (0, size)
    return [(start, Axis(name, stop - start)) for start, stop in pairwise(ends)]


def _piece(p: Product, ref: Ref, size: int, start: int, axis: Axis) -> Ref:
    axes, strides = (Axis(REPEATS, p.repeats), Axis(BLOCKS, p.blocks), axis), ref.strides
    return replace(ref, axes=axes, strides=(strides[0], size, 1), offset=ref.offset + start)
