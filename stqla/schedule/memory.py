"""Decides where each value of a plan lives."""

from collections import defaultdict

from stqla.schedule.partition import WHOLE, lane_of
from stqla.schedule.plan import Ref
from stqla.schedule.signature import BYTES, KEPT_PARTS, WORKING, Role
from stqla.step.program import Program
from stqla.step.value import DType, Shape, Value, count

CACHE_LINE = 64  # bytes, which is also the widest vector
CONFLICTING = 1024  # Rows that lie a multiple of this many bytes apart share a few cache sets.


def aligned(size: int) -> int:
    """Rounds bytes up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


class Memory:
    def __init__(self, program: Program, ranking: Shape) -> None:
        self.ranking = ranking
        self.row_bytes = dict.fromkeys(KEPT_PARTS + WORKING, 0)
        self.places: dict[Value, Ref] = {}  # where a value can be read
        self.pending: dict[Value, list[Ref]] = defaultdict(list)  # where it is yet to be written
        whole = [value for value in program.values if value.op in WHOLE]
        self._row_major = {end for value in whole for end in (value, *value.args)}

    def buffer(self, role: Role, axes: Shape, dtype: DType, copies: int = 1) -> Ref:
        """A new buffer, with that many copies of a value in each row."""
        size = copies * count(axes) * BYTES[dtype]
        padded = aligned(size)
        padded += CACHE_LINE if padded % CONFLICTING == 0 else 0
        pitch = (padded if size > CACHE_LINE else size) // BYTES[dtype]
        ref = Ref(role, axes, dtype, self.row_bytes[role], pitch)
        self.row_bytes[role] += padded
        return ref

    def private(self, role: Role, value: Value) -> Ref:
        """A buffer that only sweeps touch, so its axes can be in the order that suits them."""
        lane = lane_of(value.axes, self.ranking)
        return self.buffer(role, tuple(sorted(value.axes, key=lambda a: a == lane)), value.dtype)

    def settle(self, value: Value) -> Ref:
        """Gives a value a place from which later passes can read it."""
        if value not in self.places:
            refs, role = self.pending[value], Role.SCRATCH if value.varies else Role.ONCE
            if not refs or (value.op not in WHOLE and refs[0].role is not Role.SAVED):
                if value in self._row_major:
                    refs.insert(0, self.buffer(role, value.axes, value.dtype))
                else:
                    refs.insert(0, self.private(role, value))
            self.places[value] = refs[0]
        return self.places[value]
