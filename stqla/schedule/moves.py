"""Finds where a pass can read a value, and plans a copy where strides cannot describe it."""

from collections.abc import Container, Iterable

from stqla.schedule.layouts import as_matrix
from stqla.schedule.memory import Memory
from stqla.schedule.partition import ALIASES, lane_of
from stqla.schedule.plan import Hardware, Pass, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.schedule.tiling import tile
from stqla.step.value import Axis, Value


class Mover:
    """It adds its copies to `planned`, the list of passes that the planner is building."""

    def __init__(self, memory: Memory, hardware: Hardware) -> None:
        self.memory, self.hardware = memory, hardware
        self.planned: list[Pass] = []

    def locate(self, value: Value, known: dict[Value, Ref]) -> Ref:
        """The place of a value. Those of any aliases on the way are added to the `known` ones."""
        *aliases, base = self.memory.aliased(value, known)
        ref = known.get(base) or self.memory.places[base]
        for each in reversed(aliases):
            while not (found := _alias(each, ref)):
                ref = known[each.args[0]] = self.compacted(each.args[0], ref)
            ref = known[each] = found
        return ref

    def compacted(self, value: Value, ref: Ref) -> Ref:
        """Plans a copy of a value in row-major order."""
        place = self.memory.working(value, plain=True)
        self.planned += self.copies([(value, ref, place)])
        return place

    def gather(self, weights: Iterable[Value], matrices: Container[Value]) -> list[Sweep]:
        """Sweeps that close the gaps in weights, once a call and not at each step. One tap of a
        convolution has such gaps, and so may the real part of a complex matrix."""
        memory, moves = self.memory, []
        for value in weights:
            ref = memory.places[value]
            if value in matrices:
                spacing = self.hardware.spacing if ref.dtype == value.dtype else 1
                scattered = not as_matrix(ref, spacing)
            else:
                strided = ref.stride(lane_of(value.axes, memory.ranking)) > 1
                scattered = strided and value.op in ALIASES and not self.hardware.gathers
            if scattered:
                moves.append((value, ref, memory.working(value, plain=value in matrices)))
        memory.places |= {value: place for value, _, place in moves}
        return self.copies(moves)

    def copies(self, moves: Iterable[tuple[Value, Ref | None, Ref]]) -> list[Sweep]:
        """Sweeps that take each value from one place to another, or compute it if it has none."""
        sweeps: dict[Axis | None, Sweep] = {}
        for value, source, destination in moves:
            lane = lane_of(value.axes, self.memory.ranking)
            sweep = sweeps.setdefault(lane, Sweep([], {}, [], lane))
            sweep.loads.update({value: source} if source else {})
            sweep.stores.append((value, destination))
        return [tile(sweep, self.hardware, self.memory)[0] for sweep in sweeps.values()]


def _alias(value: Value, argument: Ref) -> Ref | None:
    """The place of a slice or a view, given its argument's, if strides can describe it."""
    if argument.role is Role.LINE:  # Its steps lie in two tensors.
        return None
    if value.op == "inlet":
        return argument
    if value.op == "view":
        return argument.viewed(value.axes)
    return argument.sliced(value.along[0], value.offset, value.axes)
