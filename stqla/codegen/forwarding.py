"""Hands values from one pass of a step to the next in registers, and not through memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.ref import Ref


class _Access(NamedTuple):
    """The entries that a load or a store covers."""

    first: int
    last: int
    stride: int


@dataclass
class _Buffer:
    held: dict[_Access, Reg]  # what it is known to hold
    unread: dict[_Access, int]  # the `id` of each store that no load has needed yet


class Forwarder:
    """Does the loads and stores of one step, which begins where the kernel now stands.

    It tracks the accesses that are not inside a further loop or branch. It leaves out a load of
    what one of those has loaded or stored, and `finish` removes the stores that nothing needs.
    """

    def __init__(self, k: Kernel, address: Callable[[Ref], Reg]) -> None:
        self.k, self._address, self.block = k, address, k.block
        self._addresses: dict[Ref, Reg] = {}  # those that are in scope until the step ends
        self.buffers: dict[tuple[Ref, bool], _Buffer] = defaultdict(lambda: _Buffer({}, {}))
        self.dead: set[int] = set()

    def address(self, ref: Ref) -> Reg:
        found = self._addresses.get(ref) or self._address(ref)
        if self.k.block is self.block:
            self._addresses[ref] = found
        return found

    def load(self, ref: Ref, index: Operand, stride: int = 0, count: Operand | None = None) -> Reg:
        """As the kernel's, except that the lanes from `count` on may hold anything."""
        buffer = self.buffers[ref.buffer, ref.ahead]
        entries = self._entries(ref, index, stride, count)
        if entries in buffer.held:
            return buffer.held[entries]
        buffer.unread.clear()
        value = self.k.load(self.address(ref), index, ref.dtype, stride, count)
        if entries and self.k.block is self.block:
            buffer.held[entries] = value
        return value

    def store(
        self,
        value: Operand,
        ref: Ref,
        index: Operand,
        stride: int = 0,
        count: Operand | None = None,
    ) -> None:
        k, buffer = self.k, self.buffers[ref.buffer, ref.ahead]
        value, entries = k.cast(value, "real"), self._entries(ref, index, stride, count)
        k.store(value, self.address(ref), index, ref.dtype, stride, count)
        if not entries or k.block is not self.block:
            buffer.held.clear()
            return
        for old in [e for e in buffer.held if e.first <= entries.last and entries.first <= e.last]:
            del buffer.held[old]
        if ref.dtype == k.real:  # A store in any other dtype rounds.
            buffer.held[entries] = value
        if entries in buffer.unread:
            self.dead.add(buffer.unread[entries])
        buffer.unread[entries] = id(self.block[-1])

    def finish(self, is_private: Callable[[Ref], bool]) -> None:
        for (ref, _), buffer in self.buffers.items():
            if is_private(ref):
                self.dead.update(buffer.unread.values())
        self.block[:] = [each for each in self.block if id(each) not in self.dead]

    def _entries(
        self, ref: Ref, index: Operand, stride: int, count: Operand | None
    ) -> _Access | None:
        """None unless they are known before the kernel runs."""
        index, count = (self.k.integer(x).known for x in (index, count or self.k.lanes))
        if index is None or count is None:
            return None
        return _Access(ref.offset + index, ref.offset + index + (count - 1) * stride, stride)
