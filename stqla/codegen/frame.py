"""How a kernel finds its memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.plan import Plan
from stqla.schedule.ref import Ref
from stqla.schedule.signature import DESCRIBED_BY, Role, Signature


class Field(NamedTuple):
    """One of the integers that describe a call."""

    name: str
    port: int | None = None  # a position among the signature's ports


STEPS, BATCH = Field("steps"), Field("batch")
REVERSE = Field("reverse")  # 1 if the steps run from the end of the caller's sequences, else 0


def port_fields(signature: Signature) -> list[Field]:
    """Each port's address, and then what else describes each, as the binder gives them."""
    ports = list(enumerate(signature.ports))
    described = [Field(name, slot) for slot, port in ports for name in DESCRIBED_BY[port.role]]
    return [Field("at", slot) for slot, _ in ports] + described


class Window(NamedTuple):
    """The steps from `start` to `stop`, for which scratch memory begins with `origin`."""

    start: Reg
    stop: Reg
    origin: Reg


class Frame(ABC):
    """A kernel's view of a call. Each target says how it passes fields and lays out buffers."""

    def __init__(self, k: Kernel, plan: Plan) -> None:
        self.k, self.plan = k, plan
        self._fields: dict[Field, Reg] = {}

    def __getitem__(self, field: Field) -> Reg:
        if field not in self._fields:
            with self.k.inside(self.k.prologue):
                self._fields[field] = self.fetch(field)
        return self._fields[field]

    @abstractmethod
    def fetch(self, field: Field) -> Reg: ...

    @abstractmethod
    def row(self, ref: Ref, window: Window, step: Reg, row: Operand) -> Reg:
        """The address of one row of the batch, at one step."""

    @contextmanager
    def in_time_order(self, start: Reg, stop: Reg) -> Iterator[Reg]:
        """Loops over a range, from its end if the plan runs backwards."""
        with self.k.loop(start, stop) as i:
            yield start + stop - 1 - i if self.plan.backwards else i

    @contextmanager
    def in_blocks(self, start: Reg, stop: Reg, size: Operand) -> Iterator[tuple[Reg, Reg]]:
        """The same, for ranges of so many steps. The one that ends at `stop` may be shorter."""
        with self.in_time_order(self.k.integer(0), (stop - start + (size - 1)) // size) as i:
            first = start + i * size
            yield first, self.k.min(first + size, stop)

    def covered(self) -> tuple[Operand, Operand]:
        """The steps that lie between the initial states and the final ones."""
        return 0, self[STEPS]

    def given_strides(self, ref: Ref) -> tuple[Reg, Reg]:
        """In a tensor of the caller's, the elements from step to step and from row to row."""
        names, zero = DESCRIBED_BY[ref.role], self.k.integer(0)
        step, row = (self[Field(n, ref.slot)] if n in names else zero for n in ("step", "row"))
        return step, row

    def given(self, ref: Ref) -> Reg | None:
        """For an initial state, whether the caller gave it. One that is missing reads as zeros."""
        is_initial = ref.role is Role.STATE and ref.slot < len(self.plan.signature.reads)
        return self[Field("given", ref.slot)] if is_initial else None

    def index(self, ref: Ref, step: Reg) -> Reg:
        """Which of a buffer's steps serves a step of the call."""
        if spacing := self.plan.signature.footprint.spacing(ref.role):
            return step // spacing
        return (step + int(ref.ahead)) % 2 if ref.role is Role.RING else step
