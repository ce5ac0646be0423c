"""How a kernel finds its memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.plan import BYTES, KEPT, Plan, Ref, Role


class Field(NamedTuple):
    """One of the integers that describe a call."""

    name: str
    argument: int | None = None  # a position in `Plan.arguments`


# The call's length and batch, the length of a chunk, and the kept and working memory.
STEPS, BATCH, CHUNK, KEPT_AT, WORK_AT = map(Field, ("steps", "batch", "chunk", "kept", "work"))

# What the caller says of each tensor: its address and its strides, in elements.
DESCRIBED_BY = {
    Role.SEQUENCE: ("at", "step", "row"),
    Role.STATE: ("at", "row"),
    Role.WEIGHT: ("at",),
}


def argument_fields(plan: Plan) -> list[Field]:
    return [Field(name, ref.slot) for ref in plan.arguments for name in DESCRIBED_BY[ref.role]]


@dataclass(frozen=True)
class Window:
    """The steps from `start` to `stop`, within the chunk that begins at `origin`."""

    start: Reg
    stop: Reg
    origin: Reg


class Frame:
    """A kernel's view of a call. `fetch` gets a field in the way of the back end."""

    def __init__(self, k: Kernel, plan: Plan, fetch: Callable[[Field], Reg]) -> None:
        self.k, self.plan, self._fetch = k, plan, fetch
        self._fields: dict[Field, Reg] = {}
        self._bases: dict[Ref, Reg] = {}

    def __getitem__(self, field: Field) -> Reg:
        if field not in self._fields:
            with self.k.inside(self.k.prologue):
                self._fields[field] = self._fetch(field)
        return self._fields[field]

    def batch(self) -> Reg:
        """The rows that each step has in the plan's own buffers."""
        return self[BATCH]

    def base(self, ref: Ref) -> Reg:
        if ref.role in DESCRIBED_BY:
            return self[Field("at", ref.slot)]
        ref = replace(ref, ahead=False)
        if ref not in self._bases:
            with self.k.inside(self.k.prologue):
                offset = self.plan.offset(ref, self[STEPS], self[BATCH], self[CHUNK])
                self._bases[ref] = self[KEPT_AT if ref.role in KEPT else WORK_AT] + offset
        return self._bases[ref]

    def strides(self, ref: Ref) -> tuple[Reg, Reg]:
        """The elements from one step to the next, and from one row to the next."""
        zero = self.k.integer(0)
        if ref.role in DESCRIBED_BY:
            given = DESCRIBED_BY[ref.role]
            step, row = (self[Field(n, ref.slot)] if n in given else zero for n in ("step", "row"))
            return step, row
        step = zero if ref.role is Role.TOTAL else self.batch() * ref.pitch
        return step, self.k.integer(ref.pitch)

    def row(self, ref: Ref, window: Window, step: Reg, row: Operand) -> Reg:
        """The address of one row of the batch, at one step."""
        match ref.role:
            case Role.SCRATCH:
                step = step - window.origin
            case Role.CHECKPOINT:
                step = step // self.plan.target.interval
            case Role.RING:
                step = (step + int(ref.ahead)) % 2
        step_stride, row_stride = self.strides(ref)
        return self.base(ref) + (step * step_stride + row * row_stride) * BYTES[ref.dtype]

    def opens(self, window: Window) -> Reg:
        """Whether the window is the first that the call runs."""
        k = self.k
        return k.eq(window.stop, self[STEPS]) if self.plan.backwards else k.eq(window.start, 0)
