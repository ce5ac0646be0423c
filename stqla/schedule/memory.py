"""Decides where each value of a plan lives.

A slice or a view is an *alias*: it is read from its argument's memory. A join is memory too, and
each of its parts is written straight into it.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from itertools import count as numbers

from stqla.graphs import postorder
from stqla.schedule.layouts import can_hold
from stqla.schedule.partition import ALIASES, HOMED, PRODUCTS, lane_of
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, KEPT_PARTS, WORKING, Role
from stqla.step.program import Program
from stqla.step.value import DType, Shape, Value, count, m

CACHE_LINE = 64  # bytes, which is also the widest vector
CONFLICTING = 1024  # Rows that lie a multiple of this many bytes apart share a few cache sets.
LASTING = (Role.SAVED, Role.SCRATCH, Role.ONCE)  # Any later pass can read what is written there.


def aligned(size: int) -> int:
    """Rounds bytes up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


class Memory:
    """The buffers of one plan. `ranking` is that of `rank_axes`, and the `swept` values are the
    slices and views that a sweep computes, which are therefore not aliases."""

    def __init__(self, program: Program, ranking: Shape, swept: Container[Value]) -> None:
        self.program, self.ranking, self.swept = program, ranking, swept
        self.row_bytes = dict.fromkeys(KEPT_PARTS + WORKING, 0)
        self.places: dict[Value, Ref] = {}  # where a value can be read
        self.pending: dict[Value, list[Ref]] = defaultdict(list)  # where it is still to be written
        self._serials = numbers(1)
        self._row_major = row_major(program)

    def buffer(self, role: Role, axes: Shape, dtype: DType, copies: int = 1) -> Ref:
        """A new buffer, with that many copies of a value in each row."""
        size = copies * count(axes) * BYTES[dtype]
        padded = aligned(size)
        padded += CACHE_LINE if padded % CONFLICTING == 0 else 0
        # Short rows may share a cache line, unless different threads write them at each step.
        is_apart = size > CACHE_LINE or (role in (Role.RING, Role.TOTAL) and axes)
        pitch = (padded if is_apart else size) // BYTES[dtype]
        ref = Ref(role, axes, dtype, self.row_bytes[role], pitch)
        self.row_bytes[role] += padded
        return ref

    def holding(self, role: Role, value: Value, plain: bool = False) -> Ref:
        """A new buffer for a value. Unless it must be in `plain` row-major order, its axes are in
        the order that suits sweeps."""
        lane = None if plain else lane_of(value.axes, self.ranking)
        order = tuple(sorted(value.axes, key=lambda axis: axis == lane))
        return self.buffer(role, order, value.dtype).reordered(value.axes)

    def working(self, value: Value, plain: bool) -> Ref:
        """A new buffer in working memory, which lasts only as long as the call needs it."""
        return self.holding(Role.SCRATCH if value.varies else Role.ONCE, value, plain)

    def settle(self, value: Value) -> Ref:
        """Gives a value a place from which later passes can read it."""
        if value not in self.places:
            refs = self.pending[value]
            if value.op not in HOMED:
                refs = [ref for ref in refs if ref.role in LASTING and ref.is_compact]
            if not refs:
                refs = [self.working(value, value in self._row_major)]
                self.pending[value].insert(0, refs[0])
            self.places[value] = refs[0]
        return self.places[value]

    def is_alias(self, value: Value, ready: Container[Value]) -> bool:
        return value.op in ALIASES and value not in ready and value not in self.swept

    def aliased(self, value: Value, ready: Container[Value]) -> list[Value]:
        """The chain of aliases from a value to the one that has a place of its own."""
        chain = [value]
        while self.is_alias(chain[-1], ready):
            chain.append(chain[-1].args[0])
        return chain

    def write(self, value: Value, ref: Ref, ready: Container[Value] = ()) -> Value:
        """Has a value written to `ref`, and returns what must be computed for that."""
        while value.op == "view" and self.is_alias(value, ready):
            if not (inner := ref.viewed(value.args[0].axes)):
                break
            value, ref = value.args[0], inner
        # A product or a total is written to only one place. If that cannot be `ref`, a sweep
        # copies it there.
        homed = value.op in HOMED
        taken = homed and (self.pending[value] or value in self.places or not can_hold(ref, value))
        if taken or self.is_alias(value, ready) or (value.args and value in ready):
            value = self.copy(value)
        self.pending[value].append(ref)
        return value

    def copy(self, value: Value) -> Value:
        return self.distinct(m.copy(value))

    def distinct(self, value: Value) -> Value:
        """An equivalent value that equals no other, so that no other pass does its stores."""
        return replace(value, offset=next(self._serials))

    def assemble(
        self,
        roots: list[Value],
        ready: Container[Value],
        kept: Collection[Value] = (),
        ends: Container[Value] = (),
    ) -> dict[Value, list[Value]]:
        """Has the parts of each join that the roots need written straight into the join's places.

        Returns what must be computed for each join. A join on a loop waits until that loop is cut
        at its states. The `kept` values are read afterwards, and other passes compute the `ends`.
        """
        program, parts = self.program, {}

        def sources(value: Value) -> Iterable[Value]:
            return () if value in ready or value in ends else program.sources(value)

        needed = [value for value in postorder(roots, sources) if value not in ready]
        readers = [value for value in needed if value.op not in ("join", *ALIASES)]
        read = {*kept, *(source for value in readers for source in program.sources(value))}
        waiting = _on_loops(program, needed)
        read.update(arg for value in waiting for arg in value.args)
        for value in reversed(postorder(needed, lambda v: v.args if sources(v) else ())):
            if value in ready or value in waiting:
                continue
            if value.op in ALIASES and value in read:
                read.add(value.args[0])
            elif value.op == "join":
                if value in read:
                    self.settle(value)
                parts[value] = self._write_parts(value, ready)
                read.update(part.args[0] for part in parts[value] if part.op == "spread")
        return parts

    def _write_parts(self, join: Value, ready: Container[Value]) -> list[Value]:
        """A part that exists already, or that belongs to another phase, has to be copied."""
        (axis,), writers = join.along, []
        for whole in self.pending.pop(join, []):
            for part, (start, _) in zip(join.args, join.spans, strict=True):
                apart = part in ready or part.phase is not join.phase
                place = whole.sliced(axis, start, part.axes)
                writers.append(self.write(self.copy(part) if apart else part, place, ready))
        return list(dict.fromkeys(writers))


def row_major(program: Program) -> set[Value]:
    """The values that must lie in row-major order, since not only sweeps use their memory."""
    whole = [value for value in program.values if value.op in (*PRODUCTS, "total", "view")]
    found = {end for value in whole for end in (value, *value.args)}
    for value in reversed(program.values):
        if value.op == "join" and any(part.op in PRODUCTS for part in value.args):
            found.add(value)
        elif value.op == "slice" and value in found:
            found.add(value.args[0])
    return found


def _on_loops(program: Program, values: list[Value]) -> set[Value]:
    """Those of the values that lie on a loop which has not been cut."""
    among = set(values)
    whole = (loop.nodes for loop in program.separation.loops if among.issuperset(loop.nodes))
    return {value for nodes in whole for value in nodes}
