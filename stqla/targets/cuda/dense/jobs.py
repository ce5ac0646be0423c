"""Puts the products and the sweeps of a dense loop in one form: values, between loads and stores.

Every value that differs from row to row gains an axis for the batch. A product is then one of two
matrices, with the weight on the left, where the tensor cores of Hopper want it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from math import gcd
from typing import Any, NamedTuple

from stqla.graphs import postorder
from stqla.schedule.layouts import REPEATS
from stqla.schedule.plan import Loop, Product, Products, Sweep, unlooped
from stqla.schedule.ref import Ref
from stqla.step.value import BLOCKS, COLUMNS, ROWS, Axis, DType, Label, Value, count, m, replaced
from stqla.targets.cuda.passes import computed, map_loop, roots_of

BATCH_AXIS = Axis("#batch", 0)  # Its size is known only at run time.
CUMSUMS = ("cumsum", "cumsum_back")
MOST_PIECES = 8  # into which a packed axis is cut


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
    def refs(self) -> list[Ref]:
        return [ref for _, ref in (*self.loads.items(), *self.stores)]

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
        if value.op in CUMSUMS:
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
    """Packed gates are cut apart, so that each is a tile which the next job can take as it is."""
    refs = {ref for each in unlooped([loop]) for ref in refs_of(each)}

    def jobs(passes: list[Sweep | Products]) -> list[TileJob]:
        found = (
            _swept(p, refs) if isinstance(p, Sweep) else _multiplied(p.each, refs) for p in passes
        )
        return [*chain.from_iterable(found)]

    while True:  # One cut may call for another.
        known = len(refs)
        found = map_loop(jobs, loop)
        refs.update([ref for job in unlooped([found]) for ref in job.refs])
        if len(refs) == known:
            return found


def _loaded(ref: Ref, loads: dict[Value, Ref], dtype: DType = "f32") -> Value:
    axes = ref.axes if ref.is_fixed else (*ref.axes, BATCH_AXIS)
    value = Value("input", (), axes, dtype, label=Label("stand-in", repr(ref)))
    loads[value] = ref
    return value


def _swept(sweep: Sweep, refs: set[Ref]) -> list[TileJob]:
    """One job, or one for each piece if the loop's `refs` use the sweep's lanes in pieces."""
    if not sweep.stores:
        return []
    job = _as_job(sweep, {}, lambda ref: ref)
    if (lane := job.lane) not in job.divisible or any(r.initial for r in job.refs):
        return [job]
    assert lane
    size = gcd(lane.size, *(_piece_size(r, lane.size, refs) for r in job.refs if r.axes == (lane,)))
    if not size < lane.size <= size * MOST_PIECES:
        return [job]
    piece = Axis(lane.name, size)

    def cut(start: int, ref: Ref) -> Ref:
        if lane not in ref.axes:
            return ref
        return ref.sliced(lane, start, replaced(ref.axes, lane, (piece,)))

    return [_as_job(sweep, {lane: piece}, partial(cut, n)) for n in range(0, lane.size, size)]


def _as_job(sweep: Sweep, renamed: dict[Any, Axis], place: Callable[[Ref], Ref]) -> TileJob:
    """The sweep with some axes renamed and its places moved. Casts go, as only a store rounds."""
    loads: dict[Value, Ref] = {}
    new = {value: _loaded(place(ref), loads) for value, ref in sweep.loads.items()}
    for value in _computed_by(sweep):
        args = tuple(new[arg] for arg in value.args)
        axes = tuple(renamed.get(axis, axis) for axis in value.axes)
        axes += (BATCH_AXIS,) * any(BATCH_AXIS in arg.axes for arg in args)
        if value.op == "cast":
            new[value] = args[0]
        elif value.op == "dot":
            new[value] = Value("sum", (args[0] * args[1],), axes, "f32")
        else:
            new[value] = replace(value, args=args, axes=axes, dtype="f32")
    stores = [(new[value], place(ref)) for value, ref in sweep.stores]
    stores = [(m.spread(value, (*ref.axes, BATCH_AXIS)), ref) for value, ref in stores]
    return TileJob(renamed.get(lane := _lane(sweep), lane), loads, stores)


def _computed_by(sweep: Sweep) -> list[Value]:
    return computed(sweep, roots_of(sweep))


def _multiplied(products: list[Product], refs: set[Ref]) -> list[TileJob]:
    """One job for the results of each shape."""
    loads: dict[Value, Ref] = {}
    terms: dict[Ref, list[Value]] = defaultdict(list)
    for p in products:
        matrix = p.matrix
        if p.transposed:
            matrix = matrix.reordered((matrix.axes[0], *matrix.axes[:0:-1]))
        rows = Axis(ROWS, _piece_size(p.result, p.height, refs))
        columns = Axis(COLUMNS, _piece_size(p.operand, p.width, refs))
        for top in range(0, p.height, rows.size):
            result = _piece(p, p.result, p.height, top, rows)
            if p.adds and result not in terms:
                terms[result].append(_loaded(result, loads))
            for left in range(0, p.width, columns.size):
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


def _piece_size(ref: Ref, size: int, refs: Iterable[Ref]) -> int:
    """The size of the equal pieces in which the loop uses each run of `size` entries of a place."""
    found = size
    for other in refs:
        if (other.role, other.slot) == (ref.role, ref.slot) and not ref.is_fixed:
            run = count(other.axes if other.is_contiguous else other.axes[-1:])
            start = other.offset - ref.offset
            found = gcd(found, *(at for at in (start, start + run) if 0 < at < ref.axes[-1].size))
    return found if size <= found * MOST_PIECES else size


def _piece(p: Product, ref: Ref, size: int, start: int, axis: Axis) -> Ref:
    """The entries from `start` on in each block of a product's operand or result."""
    axes, strides = (Axis(REPEATS, p.repeats), Axis(BLOCKS, p.blocks), axis), ref.strides
    return replace(ref, axes=axes, strides=(strides[0], size, 1), offset=ref.offset + start)
