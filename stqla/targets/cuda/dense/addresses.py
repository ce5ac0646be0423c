"""How a block of a dense loop's kernel finds its memory, through the call's fields."""

from stqla.codegen.frame import BATCH, REVERSE, STEPS, Field
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, DESCRIBED_BY, Role, Signature
from stqla.targets.cuda.frame import BEGIN, DIRECTION, END, TABLE_AT, TIMED
from stqla.targets.triton.indexing import At
from stqla.targets.triton.jit import POINTERS, VECTOR, Formal


class Addresses:
    """Spells addresses for the block's `rows`. Each field that it uses becomes one of the kernel's
    `parameters`, with the number that it is a multiple of when a call is aligned."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.parameters: dict[str, tuple[Field, Formal]] = {}

    def field(self, field: Field, multiple: int = 1) -> str:
        name = field.name + ("" if field.port is None else str(field.port))
        self.parameters[name] = field, Formal("i64", multiple)
        return name

    def of(self, ref: Ref, at: At, step: str) -> str:
        """Each entry's address in a tile. Constants come last, so that tiles share the rest."""
        is_given = ref.role in DESCRIBED_BY
        field = Field("at", ref.slot) if is_given else TABLE_AT[ref.role]
        pointer = f"{field.name}{ref.slot if is_given else ''}_{ref.dtype}"
        alignment = _alignment(ref) if is_given else VECTOR
        self.parameters[pointer] = field, Formal(POINTERS[ref.dtype], alignment)
        terms = [pointer, *(self._given(ref, step) if is_given else self._tabled(ref, step))]
        terms += (f"{at[axis].laid} * {ref.stride(axis)}" for axis in ref.axes)
        return f"{' + '.join(terms)} + {ref.offset if is_given else ref.start // BYTES[ref.dtype]}"

    def _given(self, ref: Ref, step: str) -> list[str]:
        multiple = max(_alignment(ref) // BYTES[ref.dtype], 1)
        counters = {"step": step, "row": "rows"}
        names = (name for name in DESCRIBED_BY[ref.role] if name in counters)
        return [f"{counters[n]} * {self.field(Field(n, ref.slot), multiple)}" for n in names]

    def _tabled(self, ref: Ref, step: str) -> list[str]:
        if ref.is_fixed:
            return []
        if ref.role is Role.RING:
            ticks = [f"(({step} + {int(ref.ahead)}) & 1)"]
        else:
            ticks = [f"{step} * {self.field(DIRECTION)}"] * (ref.role in TIMED)
        return [*(f"{t} * {self.field(BATCH)} * {ref.pitch}" for t in ticks), f"rows * {ref.pitch}"]

    def live_steps(self) -> list[str]:
        """Lines that set `first` and `stop`, between which a row's steps are not padding."""
        begin, end = self.field(BEGIN), self.field(END)
        for slot, port in enumerate(self.signature.reads):
            if port.role is Role.LENGTHS:
                steps, ref = self.field(STEPS), Ref(port.role, (), port.dtype, slot)
                address = self.of(ref, {}, "")
                return [
                    # No length, however wrong, may lead outside the memory.
                    f"length = clamp(tl.load({address}, mask=real, other=0), 0, {steps})",
                    f"skipped = {self.field(REVERSE)} * ({steps} - length)",
                    f"first = clamp(skipped, {begin}, {end})",
                    f"stop = clamp(skipped + length, {begin}, {end})",
                ]
        return [f"first, stop = {begin}, {end}"]

    def taken(self, step: str) -> str:
        """How many steps a delay line has given up before this one. Only live steps move it."""
        taken = f"stop - 1 - {step}" if self.signature.backwards else f"{step} - first"
        return f"clamp({taken}, 0, stop - first)"


def _alignment(ref: Ref) -> int:
    """Only a tensor of the caller's whose rows are whole vectors gains from being aligned."""
    return VECTOR if ref.row_bytes % VECTOR == 0 else 1
