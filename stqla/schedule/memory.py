"""Decides where each value of a plan lives."""

from collections import defaultdict

from stqla.ir.nodes import Axes
from stqla.schedule.partition import lane_of
from stqla.schedule.plan import BYTES, KEPT, WORKING, Ref, Role, Target
from stqla.step.program import Program, Value

LINE = 64  # bytes in a cache line


class Memory:
    def __init__(self, program: Program, target: Target, ranking: Axes) -> None:
        self.m, self.target, self.ranking = program.m, target, ranking
        self.arguments: list[Ref] = []
        self.row_bytes = dict.fromkeys(KEPT + WORKING, 0)
        self.places: dict[Value, Ref] = {}  # where a value can be read
        self.pending: dict[Value, list[Ref]] = defaultdict(list)  # where it is yet to be written
        products = [value for value in program.values if value.op in ("linear", "gradient")]
        self._multiplied = {end for value in products for end in (value, *value.args)}

    def argument(self, role: Role, value: Value) -> Ref:
        """The caller's next tensor."""
        narrow = role is Role.SEQUENCE or value.op == "matrix"
        dtype = self.target.dtype if narrow else self.target.real
        self.arguments.append(Ref(role, value.axes, dtype, len(self.arguments)))
        return self.arguments[-1]

    def buffer(self, role: Role, axes: Axes, narrow: bool = False) -> Ref:
        """A new buffer. Only what a matrix reads or writes is `narrow`."""
        dtype = self.target.dtype if narrow else self.target.real
        size = self.m.count(axes) * BYTES[dtype]
        padded = -(-size // LINE) * LINE
        if padded % 1024 == 0:  # Such rows would all compete for a few sets of the cache.
            padded += LINE
        pitch = (padded if size > LINE else size) // BYTES[dtype]
        ref = Ref(role, axes, dtype, self.row_bytes[role], pitch)
        self.row_bytes[role] += padded
        return ref

    def private(self, role: Role, value: Value) -> Ref:
        """A buffer that only sweeps touch, so its axes can be in the order that suits them."""
        lane = lane_of(value.axes, self.ranking)
        return self.buffer(role, tuple(sorted(value.axes, key=lambda axis: axis == lane)))

    def settle(self, value: Value) -> Ref:
        """Gives a value a place from which later passes can read it."""
        if value not in self.places:
            refs = self.pending[value]
            if not refs or (value.op != "linear" and refs[0].role is not Role.SAVED):
                if value in self._multiplied:
                    refs.insert(0, self.buffer(Role.SCRATCH, value.axes, narrow=True))
                else:
                    refs.insert(0, self.private(Role.SCRATCH, value))
            self.places[value] = refs[0]
        return self.places[value]
