"""How a warp finds its task and its memory.

A task is a warp, and warps never talk to each other. The grid's first dimension counts the tasks
of all rows, and its second the segments of time. Every kernel of a plan takes one argument, the
call's fields.
"""

from contextlib import AbstractContextManager

from stqla.codegen.frame import BATCH, DESCRIBED_BY, Field, Frame, Window, argument_fields
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.schedule.plan import BYTES, Plan, Ref, Role, Target

WARP = 32
TABLES = (Role.SAVED, Role.CHECKPOINT, Role.SCRATCH, Role.RING, Role.TOTAL, Role.SEGMENT)
TIMED = (Role.SAVED, Role.SCRATCH)  # These follow the caller's order of steps, as products do.

# The steps of this launch, and of each of its segments.
START, STOP, SPAN = map(Field, ("start", "stop", "span"))
AHEAD = Field("ahead")  # how many steps early a sweep asks the cache for its loads, if at all
DIRECTION = Field("direction")  # of steps in memory: 1 or -1
# The address of the packed matrices, of the arrays that are too large for a thread, and of the
# fields that are too many for an argument.
PACKED_AT, HEAP_AT, FIELDS_AT = map(Field, ("packed", "heap", "fields"))
TABLE_AT = {role: Field(role.name.lower()) for role in TABLES}  # at step 0
HEADER = (START, STOP, SPAN, AHEAD, BATCH, DIRECTION, PACKED_AT, HEAP_AT, FIELDS_AT)
MAX_FIELDS = 500  # A kernel's arguments may take up 4096 bytes.


def field_order(plan: Plan) -> list[Field]:
    return [*HEADER, *TABLE_AT.values(), *argument_fields(plan)]


class WarpKernel(Kernel):
    """A kernel of `fields` integers, which may also use these instructions.

    field(n)     the nth of the integers
    warp()       the position along the grid's first dimension, in warps
    segment()    the position along its second
    thread()     the position within the warp; only a prefetch may depend on it
    opaque(n)    n, but the compiler cannot tell
    fence()      no load before it is made after it
    quick_sigmoid(x)
    """

    arithmetic = Kernel.arithmetic | {"quick_sigmoid"}
    other_operations = Kernel.other_operations | {
        *("field", "warp", "segment", "thread", "opaque", "fence")
    }

    def __init__(self, name: str, target: Target, lanes: int, fields: int) -> None:
        # In half precision, the memory is fast enough for the exact one to be what takes the time.
        quick = {"sigmoid": lambda k, x: k.quick_sigmoid(x)} if BYTES[target.dtype] == 2 else None
        super().__init__(name, target.real, lanes, quick)
        self.fields, self.heap_field = min(fields, MAX_FIELDS), HEADER.index(HEAP_AT)
        self._sums: dict[Reg, list[Reg]] = {}

    def opaque(self, n: Reg) -> Reg:
        return self.emit("opaque", [n], "int", False)

    def after_loads(self, step: Reg) -> AbstractContextManager[None]:
        """A branch that is always taken. It keeps the compiler from starting on the arithmetic,
        and so from waiting for the first load, before it has issued the last."""
        self.do("fence", [])
        return self.when(self.ge(self.opaque(step), 0))

    def apply(self, op: str, *operands: Operand) -> Reg:
        """Knows that (a + n) - a is n, so that a loop over a few steps has a known length."""
        if op == "sub" and (terms := self._sums.get(operands[0])) and terms[0] is operands[1]:  # type: ignore[arg-type]
            return terms[1]
        result = super().apply(op, *operands)
        if op == "add" and result.type == "int" and result not in operands:
            self._sums[result] = [self.integer(operand) for operand in operands]
        return result


class Launch(Frame):
    k: WarpKernel

    def __init__(self, k: WarpKernel, plan: Plan) -> None:
        slots = {field: i for i, field in enumerate(field_order(plan))}

        def fetch(field: Field) -> Reg:
            if slots[field] < MAX_FIELDS:
                return k.emit("field", [k.integer(slots[field])], "int", False)
            return k.load(self[FIELDS_AT], slots[field] - MAX_FIELDS, "i64")

        super().__init__(k, plan, fetch)
        self.warp = k.emit("warp", [], "int", False)
        self.segment: Reg | None = k.emit("segment", [], "int", False)  # None: a step is one

    def window(self, segment: Reg) -> Window:
        start = self[START] + segment * self[SPAN]
        return Window(start, self.k.min(start + self[SPAN], self[STOP]), start)

    def segments(self) -> Reg:
        return (self[STOP] - self[START] + self[SPAN] - 1) // self[SPAN]

    def row(self, ref: Ref, window: Window, step: Reg, row: Operand) -> Reg:
        # Otherwise the offset of each unrolled step is worked out once, and takes two registers.
        step = self.k.opaque(step)
        if ref.role in DESCRIBED_BY:
            stride, size = (elements * BYTES[ref.dtype] for elements in self.strides(ref))
            return self.base(ref) + row * size + step * stride
        size = ref.pitch * BYTES[ref.dtype]
        stride = self[BATCH] * size
        if ref.role in TIMED:
            stride *= self[DIRECTION]
        elif ref.role is Role.CHECKPOINT:
            step = step // self.plan.target.interval
        elif ref.role is Role.RING:
            step = (step + int(ref.ahead)) % 2
        elif ref.role in (Role.TOTAL, Role.SEGMENT):
            step = self.segment or step
        return self[TABLE_AT[ref.role]] + row * size + step * stride + ref.slot
