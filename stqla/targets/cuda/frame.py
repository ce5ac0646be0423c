"""How a warp finds its task and its memory.

A task is a warp, and warps never talk to each other. The grid's first dimension counts the tasks
of all rows, and its second the segments of time. Every kernel of a plan takes one argument, the
call's fields.
"""

from contextlib import AbstractContextManager

from stqla.codegen.frame import BATCH, REVERSE, STEPS, Field, Frame, Window
from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.primitives import Rule
from stqla.schedule.plan import Hardware, Plan
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, DESCRIBED_BY, KEPT_PARTS, WORKING, Role

WARP = 32
QUAD = 4  # entries of shared memory that a thread can move in one access
TABLES = (*KEPT_PARTS, *WORKING, Role.SEGMENT)
TIMED = (Role.SAVED, Role.SCRATCH)  # These hold their steps in the caller's order, even in reverse.

# The range of steps that this launch takes, and the length of each of its segments.
START, STOP, SPAN = map(Field, ("start", "stop", "span"))
BEGIN, END = Field("begin"), Field("end")  # of the window, which has initial and final states
AHEAD = Field("ahead")  # how many steps early a sweep asks the cache for its loads, if at all
DIRECTION = Field("direction")  # of steps in memory: 1 or -1
# The address of the packed matrices, of the arrays that are too large for a thread, and of the
# fields that are too many for an argument.
PACKED_AT, HEAP_AT, FIELDS_AT = map(Field, ("packed", "heap", "fields"))
# The twin of a linear memory takes the rows whose alarms are not 0, or all if `ALL_ROWS` is set.
ALARMS_AT, ALL_ROWS = Field("alarms"), Field("all rows")
TABLE_AT = {role: Field(role.name.lower()) for role in TABLES}  # at step 0
SHARED_HEADER = (  # All the launches of a window agree on these.
    *(BEGIN, END, STEPS, BATCH, REVERSE, DIRECTION),
    *(PACKED_AT, HEAP_AT, FIELDS_AT, ALARMS_AT, ALL_ROWS, *TABLE_AT.values()),
)
HEADER = (START, STOP, SPAN, AHEAD, *SHARED_HEADER)
MAX_FIELDS = 500  # A kernel's arguments may take up 4096 bytes.
SHARED_BYTES = 48 * 1024  # the most that a kernel may declare


class WarpKernel(Kernel):
    """A kernel of `fields` integers, which may also use these instructions.

    field(n)     the nth of the integers
    warp()       the position along the grid's first dimension, in warps
    segment()    the position along its second
    thread()     the position within the warp; only a prefetch may depend on it, unless
                 `threads_differ`
    opaque(n)    n, but the compiler cannot tell
    short(n)     n, which is known to be an unsigned integer of 32 bits
    pinned(n)    the same, kept in a register: the assembler cannot work it out again at each use
    fence()      no load before it is made after it, nor any use of shared memory
    exchange(x, n)                  the x of the thread whose position differs in the bit n
    groups_add(x), groups_max(x)    across the groups of a warp that has fewer lanes than threads
    quick_sigmoid(x)                from the hardware's approximate exponential and reciprocal
    exact_div(a, b), exact_sqrt(x)  correctly rounded, which `div` and `sqrt` in float32 are not
    """

    arithmetic = Kernel.arithmetic | {"quick_sigmoid", "exact_div", "exact_sqrt"}
    other_operations = Kernel.other_operations.union(
        ["field", "warp", "segment", "thread", "opaque", "short", "pinned"],
        ["fence", "exchange", "groups_add", "groups_max"],
    )

    def __init__(self, name: str, hardware: Hardware, lanes: int, fields: int) -> None:
        rules: dict[str, Rule] = {}
        if hardware.half:  # There is so little to load that an exact sigmoid would be the limit.
            rules["sigmoid"] = lambda k, x: k.quick_sigmoid(x)
        if hardware.exact_division:
            rules |= {
                "div": lambda k, a, b: k.exact_div(a, b),
                "sqrt": lambda k, x: k.exact_sqrt(x),
            }
        super().__init__(name, hardware.real, lanes, rules)
        self.fields, self.heap_field = min(fields, MAX_FIELDS), HEADER.index(HEAP_AT)
        self.width = max(lanes // WARP, 1)  # the lanes of a vector that one thread holds
        self.groups = max(WARP // lanes, 1)  # the copies of a vector that one warp holds
        self.threads_differ = self.groups > 1  # If so, each stores its own scalars.
        self.shared: list[Array] = []  # A kernel that has any runs in blocks of one warp.
        self._sums: dict[Reg, list[Reg]] = {}  # the terms of each sum of integers
        self._thread: Reg | None = None

    def thread(self) -> Reg:
        with self.inside(self.prologue):
            self._thread = self._thread or self.emit("thread", [], "int", False)
        return self._thread

    def shared_array(self, size: int, vector: bool = False) -> Array:
        """An array that all the warp's threads see. `vector` says how its elements are read."""
        self.shared.append(self.array(size, vector=vector))
        return self.shared[-1]

    def has_room(self, size: int) -> bool:
        """Whether shared memory can take that many more elements."""
        return (size + sum(each.size for each in self.shared)) * BYTES[self.real] <= SHARED_BYTES

    def fence(self) -> None:
        self.do("fence", [])

    def exchange(self, x: Reg, bit: int) -> Reg:
        return self.emit("exchange", [x, self.integer(bit)], "real", x.vector)

    def across_groups(self, op: str, x: Reg) -> Reg:
        return self.emit(f"groups_{op}", [x], "real", x.vector)

    def opaque(self, n: Reg) -> Reg:
        return self.emit("opaque", [n], "int", False)

    def short(self, n: Reg) -> Reg:
        return self.emit("short", [n], "int", False)

    def pinned(self, n: Operand) -> Reg:
        return self.emit("pinned", [self.integer(n)], "int", False)

    def after_loads(self, step: Reg) -> AbstractContextManager[None]:
        """A branch that is always taken. It keeps the compiler from starting on the arithmetic,
        and so from waiting for the first load, before it has issued the last."""
        self.fence()
        return self.when(self.ge(self.opaque(step), 0))

    def apply(self, op: str, *operands: Operand) -> Reg:
        """Knows that (a + n) - a is n, so that a loop over a few steps has a known length."""
        if op == "sub" and (terms := self._sums.get(operands[0])) and terms[0] is operands[1]:  # type: ignore[arg-type]
            return terms[1]
        result = super().apply(op, *operands)
        if op == "add" and result.type == "int" and result not in operands:
            self._sums[result] = [self.integer(operand) for operand in operands]
        return result


class WarpFrame(Frame):
    k: WarpKernel

    def __init__(self, k: WarpKernel, plan: Plan, slots: dict[Field, int]) -> None:
        super().__init__(k, plan)
        self._slots = slots
        self.warp = k.emit("warp", [], "int", False)
        # The scan sets this to None, since it takes one step for each segment.
        self.segment: Reg | None = k.emit("segment", [], "int", False)

    def fetch(self, field: Field) -> Reg:
        if (slot := self._slots[field]) < MAX_FIELDS:
            return self.k.emit("field", [self.k.integer(slot)], "int", False)
        return self.k.load(self[FIELDS_AT], slot - MAX_FIELDS, "i64")

    def covered(self) -> tuple[Reg, Reg]:
        return self[BEGIN], self[END]

    def window(self, segment: Reg) -> Window:
        start = self[START] + segment * self[SPAN]
        return Window(start, self.k.min(start + self[SPAN], self[STOP]), start)

    def segments(self) -> Reg:
        return (self[STOP] - self[START] + self[SPAN] - 1) // self[SPAN]

    def base(self, ref: Ref) -> Reg:
        """The address of the first row."""
        if ref.role in DESCRIBED_BY:
            return self[Field("at", ref.slot)] + ref.offset * BYTES[ref.dtype]
        return self[TABLE_AT[ref.role]] + ref.start

    def row(self, ref: Ref, window: Window, step: Reg, row: Operand) -> Reg:
        # If it saw through the step, the compiler would hoist the offset of each unrolled step out
        # of the loop, where each would take two registers.
        step = self.k.opaque(step)
        if ref.role in DESCRIBED_BY:
            stride, size = (elements * BYTES[ref.dtype] for elements in self.given_strides(ref))
            return self.base(ref) + row * size + step * stride
        size = 0 if ref.is_fixed else ref.pitch * BYTES[ref.dtype]
        stride = self[BATCH] * (0 if ref.role is Role.LINE else size)
        if ref.role in TIMED:
            stride *= self[DIRECTION]
        elif ref.role in (Role.TOTAL, Role.SEGMENT):
            step = self.segment or step
        return self[TABLE_AT[ref.role]] + row * size + self.index(ref, step) * stride + ref.start
