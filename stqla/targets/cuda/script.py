"""Launches that are written down once, and then made by native code with no Python between them."""

from array import array
from collections.abc import Sequence
from operator import gt
from typing import NamedTuple

from stqla.targets.cuda.device import Device, Function

MOST_BLOCKS = 2**31 - 1, 2**16 - 1  # in each dimension of a grid
FIRST_MEMORY = 2  # among the bases, where 0 is the number zero and 1 is the step
ONCE = range(1)


class Relative(NamedTuple):
    """An argument that is known only when the script runs: one of its bases, plus an offset."""

    base: int
    offset: int = 0


STEP = Relative(1)
Argument = int | Relative


def within(memory: int, offset: int = 0) -> Relative:
    """An address that many bytes into one of the memories that the script will be run on."""
    return Relative(FIRST_MEMORY + memory, offset)


def bases_of(*addresses: int) -> bytes:
    """What a script is run on: the address of each memory."""
    return array("q", (0,) * FIRST_MEMORY + addresses).tobytes()


NO_BASES = bases_of()


class Launch(NamedTuple):
    function: Function
    blocks: tuple[int, int]
    arguments: Sequence[Argument]  # one for each parameter, or for each field of the only one


class Script:
    """A list of launches. It never changes, so several threads may run it at once."""

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        table: list[int] = []  # in the layout that issue.template reads
        most = 0
        for function, blocks, arguments in launches:
            if any(map(gt, blocks, MOST_BLOCKS)):
                raise ValueError(f"a grid of {blocks} blocks is too large for {device.device}")
            count = max(len(arguments), function.parameters)
            table += function.handle, *blocks, function.threads, function.shared_bytes, count
            for argument in [*arguments, *[0] * (count - len(arguments))]:
                table += argument if isinstance(argument, Relative) else (0, argument)
            most = max(most, count)
        self.device = device
        self._table = array("q", [device.context, len(launches), most, *table]).tobytes()

    def __call__(self, bases: bytes = NO_BASES, steps: range = ONCE) -> None:
        """Makes all the launches for each step in turn, on PyTorch's current stream."""
        self.device.issue(self._table, bases, steps)
