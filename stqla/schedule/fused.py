"""Finds the dense loops that are small enough to run as one loop body, a row at a time.

Such a loop is bound by latency, and not by arithmetic. So it also takes in the small passes on
either side, which the processor then does while it waits.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from stqla.schedule.panels import Panel, Panels, Rows, lay_out
from stqla.schedule.plan import (
    Gradients,
    Loop,
    Pass,
    Product,
    Products,
    Sweep,
    block_axis,
    in_steps,
    unlooped,
)
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count
from stqla.step.walks import covered

# The size of a body's code, at most, since LLVM's time grows faster than a function's length.
MOST_OPERATIONS, MOST_STRIPS, MOST_PANELS = 300, 400, 24
MOST_WORK = 1 << 16  # of its sweeps, in operations on one coordinate. More would repay threads.
GROWTH = 1.125  # by which its neighbours may enlarge the weights of a loop that the cache loses
SPARE_REGISTERS = 4  # that a tile of a product leaves for its factors


class Core(NamedTuple):
    """What a fused loop needs to know of the processor."""

    lanes: int
    registers: int  # of vectors
    near_bytes: int  # of weights that its nearest cache keeps from one step to the next
    far_bytes: int  # of weights, beyond which a loop is not fused


@dataclass(frozen=True, eq=False)
class Fused:
    """Loops, products and sweeps with no states, all of which run for one step of one row before
    any runs for the next. The loops' `enter` and `leave` run as they otherwise would."""

    passes: list[Loop | Products | Sweep]
    core: Core
    size: int  # the bytes of a real
    read_later: frozenset[Ref] = frozenset()  # the buffers that other passes use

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

    @cached_property
    def lanes(self) -> int:
        """Fewer than the processor's, if the sweeps would leave half of those empty."""
        longest = max((s.lane.size for s in self.sweeps if s.lane), default=self.core.lanes)
        return min(self.core.lanes, max(1 << (longest - 1).bit_length(), 16 // self.size))

    @cached_property
    def steps(self) -> list[Panels | Sweep]:
        """The body, with its products laid out, and each sweep as a single task."""
        starts, widest = _starts(self.sweeps, self.lanes), self.core.registers - SPARE_REGISTERS
        return [
            replace(p, blocks={})
            if isinstance(p, Sweep)
            else lay_out(p, starts, self.lanes, widest)
            for p in self.body
        ]

    @cached_property
    def panels(self) -> list[Panel]:
        return [panel for each in self.steps if isinstance(each, Panels) for panel in each.each]

    @cached_property
    def offsets(self) -> dict[object, int]:
        """The vector at which each panel's `weights` begin. Under None, that at which all end."""
        found: dict[object, int] = {}
        end = 0
        for panel in self.panels:
            if found.setdefault(panel.weights, end) == end:
                end += panel.vectors
        return found | {None: end}

    @property
    def packed_bytes(self) -> int:
        return self.offsets[None] * self.lanes * self.size

    @property
    def is_near(self) -> bool:
        """Whether its weights stay in the nearest cache from one step to the next."""
        return self.packed_bytes <= self.core.near_bytes

    def packing(self) -> list[tuple[Rows, int, int]]:
        """Column j of each of these goes to the packed vector `position + j * span`, padded with
        zeros. Gives the rows, the position and the span."""
        return [
            (rows, self.offsets[weights] + position, panel.span)
            for weights, panel in {panel.weights: panel for panel in self.panels}.items()
            for rows, position in panel.packing()
        ]

    def is_private(self, ref: Ref) -> bool:
        """Whether what a step writes there is of no use after that step."""
        return ref.role is Role.SCRATCH and ref.buffer not in self.read_later


def fuse_loops(passes: Sequence[Pass], core: Core, real: str) -> list[Pass | Fused]:
    """The passes in an order that can run, with the small loops and their neighbours fused."""
    done: list[Pass | Fused] = []
    waiting = list(passes)
    while waiting:
        first = waiting.pop(0)
        fused = Fused([first], core, BYTES[real]) if isinstance(first, Loop) else None
        if not (fused and _fits(fused, core.far_bytes)):
            done.append(first)
            continue
        room = max(core.near_bytes, int(fused.packed_bytes * GROWTH))
        while done and _fits(larger := replace(fused, passes=[done[-1], *fused.passes]), room):
            fused, done = larger, done[:-1]
        # A later pass may overtake those that stay outside, unless it uses what they write.
        later, waiting, written = waiting, [], set[Ref]()
        for each in later:
            larger = replace(fused, passes=[*fused.passes, each])
            if written.isdisjoint(_used([each])) and _fits(larger, room):
                fused = larger
            else:
                waiting.append(each)
                written |= _used([each], reads=False)
        done.append(replace(fused, read_later=frozenset(_used([*done, *waiting]))))
    return done


def _fits(fused: Fused, room: int) -> bool:
    if not all(isinstance(each, Products | Sweep) for each in fused.body):
        return False
    if not all(map(_takes_single_steps, fused.sweeps)):
        return False
    values = [value for sweep in fused.sweeps for value in sweep.values]
    products = fused.products
    strips = sum(p.repeats * p.blocks * -(-p.height // fused.lanes) for p in products)
    return (
        len(values) <= MOST_OPERATIONS
        and sum(count(covered(value)) for value in values) <= MOST_WORK
        and strips <= MOST_STRIPS
        and len(fused.panels) <= MOST_PANELS
        and sum(p.width for p in products if p.height == 1) <= MOST_STRIPS * fused.lanes
        and fused.packed_bytes <= room
    )


def _takes_single_steps(sweep: Sweep) -> bool:
    """It must carry nothing from step to step, and leave no sum in parts."""
    parts = {block_axis(axis, block) for axis, block in sweep.blocks.items()}
    in_parts = any(parts.intersection(ref.axes) for _, ref in sweep.stores)
    return not (sweep.states or sweep.replays or sweep.totals or in_parts)


def _used(passes: Iterable[Pass | Fused], reads: bool = True) -> set[Ref]:
    """The buffers that the passes write, and unless told otherwise, those that they read."""
    found: set[Ref] = set()
    flat = (p for each in passes for p in (each.passes if isinstance(each, Fused) else [each]))
    for each in unlooped(in_steps(flat)):
        if isinstance(each, Sweep):
            read, written = [*each.loads.values()], [ref for _, ref in each.stores]
        else:
            read, written = [p.operand for p in each.each], [p.result for p in each.each]
            read, written = (read + written, []) if isinstance(each, Gradients) else (read, written)
        found.update(ref.buffer for ref in written + read * reads)
    return found


def _starts(sweeps: list[Sweep], lanes: int) -> dict[Ref, list[int]]:
    """Where the sweeps begin to read each buffer along their lanes, as in each gate of a split."""
    found = defaultdict(set)
    for sweep in sweeps:
        for ref in sweep.loads.values():
            if sweep.lane and 2 * sweep.lane.size >= lanes and ref.stride(sweep.lane) == 1:
                others = [(a.size, stride) for a, stride in ref.layout if a != sweep.lane]
                offsets = product(*(range(0, size * stride, stride) for size, stride in others))
                found[ref.buffer].update(ref.offset + sum(each) for each in offsets)
    return {buffer: sorted(starts) for buffer, starts in found.items()}
