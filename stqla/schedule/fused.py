"""Finds the dense loops that are small enough to run as one loop body, a row at a time.

Such a loop is bound by latency, and not by arithmetic. So it also takes in the small passes on
either side, which the processor then does while it waits. Tiny products with no loop get a body
too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Any

from stqla.schedule.panels import Core, Panel, Panels, Rows, Weights, lay_out
from stqla.schedule.plan import Chunks, Gradients, Loop, Pass, Product, Products, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count
from stqla.step.walks import covered

# The size of a body's code, at most, since LLVM's time grows faster than a function's length.
MOST_OPERATIONS, MOST_STRIPS, MOST_PANELS = 300, 400, 24
MOST_WORK = 1 << 16  # operations of a step's sweeps. With more, threads should share each step.
# A loop takes in neighbours until it has this much work, or its weights fill the nearest cache.
# A larger one may still grow by a little, as by a narrow input or a read-out.
IDLE_WORK, GROWTH = 1 << 13, 1.125
TINY_TERMS = 1024  # multiply-adds of a row, up to which products get a body even with no loop
MOST_PRODUCT_PASSES = 8  # In a plan with more, such bodies would take too long to compile.
SHORTEST_VECTOR = 16  # bytes


@dataclass(frozen=True, eq=False)
class Fused:
    """Loops, products and sweeps with no states, all of which run for one step of one row before
    any runs for the next. The loops' `enter` and `leave` run as they otherwise would."""

    passes: list[Any]
    core: Core
    size: int  # the bytes of a real
    shared: frozenset[Ref] = frozenset()  # the buffers that other passes use too

    @property
    def loops(self) -> list[Loop]:
        return [each for each in self.passes if isinstance(each, Loop)]

    @cached_property
    def body(self) -> list[Products | Sweep]:
        return [
            p for each in self.passes for p in (each.body if isinstance(each, Loop) else [each])
        ]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return [each for each in self.body if isinstance(each, Sweep)]

    @property
    def products(self) -> list[Product]:
        return [p for each in self.body if isinstance(each, Products) for p in each.each]

    @property
    def terms(self) -> int:
        """The multiply-adds of its products, for one row."""
        return sum(p.repeats * p.blocks * p.height * p.width for p in self.products)

    @property
    def work(self) -> int:
        """Of its sweeps, in operations on one coordinate."""
        return sum(count(covered(value)) for sweep in self.sweeps for value in sweep.values)

    @cached_property
    def lanes(self) -> int:
        """Fewer than the processor's, if the sweeps would leave half of those empty."""
        longest = max((s.lane.size for s in self.sweeps if s.lane), default=self.core.lanes)
        enough = 1 << (longest - 1).bit_length()
        return min(self.core.lanes, max(enough, SHORTEST_VECTOR // self.size))

    @cached_property
    def merged(self) -> list[Products | Sweep]:
        """The body, where a sweep that computes an earlier one's values again has joined it."""
        merged: list[Products | Sweep] = []
        for each in self.body:
            for i, first in enumerate(merged):
                if isinstance(first, Sweep) and isinstance(each, Sweep) and _repeats(each, first):
                    values = list(dict.fromkeys(first.values + each.values))
                    merged[i] = replace(first, values=values, stores=first.stores + each.stores)
                    break
            else:
                merged.append(each)
        return merged

    @cached_property
    def steps(self) -> list[Panels | Sweep]:
        """The body, with its products laid out, and each sweep as a single task."""
        starts, core = _starts(self.sweeps, self.lanes), self.core._replace(lanes=self.lanes)
        return [
            replace(p, blocks={}) if isinstance(p, Sweep) else lay_out(p, starts, core)
            for p in self.merged
        ]

    @cached_property
    def panels(self) -> list[Panel]:
        return [panel for each in self.steps if isinstance(each, Panels) for panel in each.each]

    @cached_property
    def _packed(self) -> dict[Weights, Panel]:
        """One of the panels that share each set of packed weights."""
        return {panel.weights: panel for panel in self.panels}

    @cached_property
    def offsets(self) -> dict[Weights, int]:
        """The packed vector at which each panel's weights begin."""
        starts = accumulate((panel.vectors for panel in self._packed.values()), initial=0)
        return dict(zip(self._packed, starts, strict=False))

    @property
    def packed_bytes(self) -> int:
        return sum(panel.vectors for panel in self._packed.values()) * self.lanes * self.size

    @property
    def is_near(self) -> bool:
        """Whether its weights stay in the nearest cache from one step to the next."""
        return self.packed_bytes <= self.core.near_bytes

    def packing(self) -> list[tuple[Rows, int, int]]:
        """Some rows, a position and a span, for each block of weights. Column j of the rows goes
        to the packed vector `position + j * span`, padded with zeros."""
        return [
            (rows, self.offsets[weights] + position, panel.span)
            for weights, panel in self._packed.items()
            for rows, position in panel.packing()
        ]

    def is_private(self, ref: Ref) -> bool:
        """Whether what a step writes there is of no use after that step."""
        return ref.role is Role.SCRATCH and ref.buffer not in self.shared


def fuse_loops(passes: Sequence[Pass], core: Core, real: str) -> list[Pass | Fused]:
    """The passes in an order that can run, with the small loops and their neighbours fused."""
    done: list[Pass | Fused] = []
    waiting = list(passes)
    while waiting:
        first = waiting.pop(0)
        fused = Fused([first], core, BYTES[real])
        if not (isinstance(first, Loop) and _fits(fused, core.far_bytes, MOST_WORK)):
            done.append(first)
            continue
        room = (
            max(core.near_bytes, fused.packed_bytes * GROWTH),
            max(IDLE_WORK, fused.work * GROWTH),
        )
        while done and _fits(larger := replace(fused, passes=[done[-1], *fused.passes]), *room):
            fused, done = larger, done[:-1]
        # A later pass may overtake those that stay outside, unless it uses what they write.
        later, waiting, written = waiting, [], set[Ref]()
        for each in later:
            larger = replace(fused, passes=[*fused.passes, each])
            if written.isdisjoint(_used([each])) and _fits(larger, *room):
                fused = larger
            else:
                waiting.append(each)
                written.update(ref.buffer for _, writes in _accesses(each) for ref in writes)
        done.append(replace(fused, shared=_used([*done, *waiting])))
    return done


def fuse_products(passes: list[Pass | Fused], core: Core, real: str) -> list[Pass | Fused]:
    """Makes a body of each pass of tiny products, which would fill little of a general tile."""

    def fused(each: Pass | Fused) -> Pass | Fused:
        alone = Fused([each], core, BYTES[real], shared=_used([each]))
        is_tiny = isinstance(each, Products) and alone.terms <= TINY_TERMS
        return alone if is_tiny and _fits(alone, core.near_bytes, 0) else each

    is_long = sum(isinstance(each, Products) for each in passes) > MOST_PRODUCT_PASSES
    return passes if is_long else list(map(fused, passes))


def _fits(fused: Fused, most_bytes: float, most_work: float) -> bool:
    if not all(isinstance(each, Products | Sweep) for each in fused.body):
        return False
    products, lanes = fused.products, fused.lanes
    strips = sum(p.repeats * p.blocks * -(-p.height // lanes) for p in products)
    strips += sum(p.repeats * p.blocks * p.width // lanes for p in products if p.height == 1)
    return (
        all(map(_takes_single_steps, fused.sweeps))
        and sum(len(sweep.values) for sweep in fused.sweeps) <= MOST_OPERATIONS
        and fused.work <= most_work
        and strips <= MOST_STRIPS
        and len(fused.panels) <= MOST_PANELS
        and fused.packed_bytes <= most_bytes
    )


def _takes_single_steps(sweep: Sweep) -> bool:
    """It must carry nothing from step to step, and leave no sum in parts."""
    return not (sweep.states or sweep.replays or sweep.totals or sweep.has_partial_sums)


def _repeats(sweep: Sweep, earlier: Sweep) -> bool:
    """Whether it shares values with the earlier sweep, and loads only what that one does. Two that
    add to the same total stay apart, since each must see what the other added."""
    loads = sweep.loads.items()
    return (
        sweep.lane == earlier.lane
        and not set(sweep.values).isdisjoint(earlier.values)
        and all(
            earlier.loads.get(value) == ref and ref.role is not Role.TOTAL for value, ref in loads
        )
    )


def _used(passes: Iterable[Pass | Fused]) -> frozenset[Ref]:
    """The buffers that they read or write."""
    pairs = (pair for each in passes for pair in _accesses(each))
    return frozenset(ref.buffer for reads, writes in pairs for ref in reads + writes)


def _accesses(each: Pass | Fused) -> Iterator[tuple[list[Ref], list[Ref]]]:
    """The places that each of its parts reads and writes at every step."""
    match each:
        case Sweep():
            yield [*each.loads.values()], [ref for _, ref in each.stores]
        case Products():
            yield from (([p.operand], [p.result]) for p in each.each)
        case Gradients():
            yield from (([p.operand, p.result], []) for p in each.each)
        case Chunks():
            yield [*filter(None, [*each.inputs, *each.seeds, *each.outputs])], []
            yield from (pair for sweep in each.twin for pair in _accesses(sweep))
        case Loop() | Fused():
            yield from (pair for inner in each.body for pair in _accesses(inner))


def _starts(sweeps: list[Sweep], lanes: int) -> dict[Ref, list[int]]:
    """Where the sweeps begin to read each buffer along their lanes, as in each gate of a split."""
    found: dict[Ref, set[int]] = defaultdict(set)
    for sweep in sweeps:
        for ref in sweep.loads.values():
            if sweep.lane and 2 * sweep.lane.size >= lanes and ref.stride(sweep.lane) == 1:
                others = [(a.size, stride) for a, stride in ref.layout if a != sweep.lane]
                offsets = product(*(range(0, size * stride, stride) for size, stride in others))
                found[ref.buffer].update(ref.offset + sum(each) for each in offsets)
    return {buffer: sorted(starts) for buffer, starts in found.items()}
