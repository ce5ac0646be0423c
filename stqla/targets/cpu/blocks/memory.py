"""A task's own memory, in which the place of a block is used again once nothing reads it."""

from collections import defaultdict

from stqla.codegen.kernel import Kernel
from stqla.schedule.memory import aligned
from stqla.schedule.signature import BYTES
from stqla.step.value import Axis, Value
from stqla.targets.cpu.blocks.arrange import Arrangement
from stqla.targets.cpu.blocks.strided import Strided


class BlockMemory:
    """Sizes and offsets count elements."""

    def __init__(self, k: Kernel, arrangement: Arrangement) -> None:
        self._lanes, self._layout = k.lanes, arrangement.layout
        self._array = k.array(1, vector=True)
        self._base, self._used = self._array.address(), 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by their sizes

    def reserve(self, like: Value, along: Axis | None = None) -> Strided:
        """New memory for a value, or for one at each position along an axis."""
        block, size = Strided.of(self._base, self._layout(like), self._used), self._size(like)
        self._used += size * (along.size if along else 1)
        self._array.size = self._used // self._lanes + 1  # A slice's last vector may overhang.
        return block.repeated(along, size) if along else block

    def take(self, value: Value) -> Strided:
        """Memory that was given back, if there is any of the value's size."""
        if free := self._free[self._size(value)]:
            return Strided.of(self._base, self._layout(value), free.pop())
        return self.reserve(value)

    def give_back(self, value: Value, block: Strided) -> None:
        self._free[self._size(value)].append(block.offset)

    def alias(self, value: Value, source: Strided) -> Strided:
        """The place of an alias, given that of its argument."""
        own = self._layout(value)
        shift = own.offset - self._layout(value.args[0]).offset
        return Strided.of(source.base, own, source.offset + shift)

    def _size(self, value: Value) -> int:
        ref = self._layout(value)
        return aligned(ref.row_bytes) // BYTES[ref.dtype]
