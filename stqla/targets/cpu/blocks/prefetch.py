"""Fetches the next chunk's memory while products run.

A task's steps lie far apart, where the processor does not look ahead. Asking for all of a chunk at
once would only wait for it sooner, so its rows queue up, and each tile of a product takes a few.
"""

from stqla.codegen.kernel import Kernel
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.blocks.strided import Strided, every

RUN = 4 * CACHE_LINE  # bytes that are fetched together
CAPACITY = 1024  # runs, beyond which the oldest are dropped
OPERATIONS_PER_RUN = 192  # multiply-adds of vectors that take about as long as a run


class Prefetcher:
    def __init__(self, k: Kernel) -> None:
        self.k, self._runs = k, k.array(CAPACITY, "int")
        self._added, self._taken = k.array(1, "int"), k.array(1, "int")
        self._added[0] = self._taken[0] = 0

    def expect(self, block: Strided) -> None:
        """Queues the block that lies ahead of this one, if there is any."""
        k, unit = self.k, block.unit
        if not (block.ahead and unit):
            return
        block = block.rebased()
        with k.piece():
            added = k.array(1, "int")
            added[0] = self._added[0]
            for at in every(k, (axis for axis in block.strides if axis != unit)):
                row = block.at(at).base + block.ahead
                with k.loop(0, unit.size * BYTES[block.dtype], RUN) as i:
                    self._runs[added[0] % CAPACITY] = row + i
                    added[0] += 1
            self._added[0] = added[0]

    def fetch(self, operations: int) -> None:
        """Asks for as many runs as can arrive during that many multiply-adds."""
        k, added = self.k, self._added[0]
        first = k.max(self._taken[0], added - CAPACITY)
        self._taken[0] = last = k.min(first + max(operations // OPERATIONS_PER_RUN, 1), added)
        with k.loop(first, last) as i:
            run = self._runs[i % CAPACITY]
            for line in range(0, RUN, CACHE_LINE):
                k.do("prefetch", [run + line, 2])
