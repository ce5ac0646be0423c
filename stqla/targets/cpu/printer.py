"""Prints the kernel IR as LLVM assembly, with explicit vector types."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

from stqla.codegen.formats import FORMATS
from stqla.codegen.kernel import (
    COMPARISONS,
    Array,
    For,
    If,
    Instruction,
    Kernel,
    Reg,
    Statement,
    Subroutine,
)
from stqla.schedule.memory import aligned
from stqla.schedule.signature import BYTES
from stqla.targets.cpu import halves
from stqla.targets.cpu.accesses import Accesses
from stqla.targets.cpu.assembly import bare, number, suffix, type_of, vector_of
from stqla.targets.cpu.processor import Processor

INTEGER_OPS = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "mod": "srem"}
INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "fma": "fmuladd", "copysign": "copysign"}
FLUSH_TO_ZERO = 0x8000  # the bit of x86's MXCSR that makes denormal results 0
STACK_BYTES = 1 << 15  # of a kernel's arrays of reals, at most, since a thread's stack may be small


def print_modules(kernels: Iterable[Kernel], processor: Processor, apart: bool) -> list[str]:
    """The text of one module. If `apart`, any kernels that are written in pieces come before it
    in a module of their own, which then needs no optimising."""
    kernels = list(kernels)
    declarations: dict[str, str] = {}
    names: dict[str, str] = {}  # of each piece's text
    functions = {k.name: _LlvmPrinter(k, processor, declarations, names).text() for k in kernels}
    pieces = {name: text for text, name in names.items()}
    callers = {k.name: functions.pop(k.name) for k in kernels if k.in_pieces and apart and pieces}
    modules = []
    for defined in filter(None, [callers, functions | pieces]):
        lines = [f"define void @{name}{text}" for name, text in defined.items()]
        lines += [text for name, text in declarations.items() if name not in defined]
        modules.append("\n\n".join(lines) + "\n")
    return modules


def heap_layout(kernel: Kernel) -> tuple[dict[Array, int], int]:
    """Where the arrays that do not fit on the stack start in `kernel.heap`, and its size."""
    sizes = {
        array: aligned(array.size * BYTES[kernel.real] * (kernel.lanes if array.vector else 1))
        for array in kernel.arrays
        if array.type == "real"
    }
    offsets, total, end = {}, 0, 0
    for array in sorted(sizes, key=sizes.__getitem__):
        total += sizes[array]
        if total > STACK_BYTES:
            offsets[array], end = end, end + sizes[array]
    return offsets, end


class _Parameters(dict[Reg | Array, str]):
    """The names within a piece. Whatever it reads from outside becomes a parameter."""

    def __init__(self, outside: dict[Reg | Array, str]) -> None:
        self.outside = outside
        self.arguments: dict[str, str] = {}  # for each parameter

    def __missing__(self, key: Reg | Array) -> str:
        self[key] = f"{type_of(self.outside[key])} %p{len(self.arguments)}"
        self.arguments[self[key]] = self.outside[key]
        return self[key]


class _LlvmPrinter(Accesses):
    """Prints one kernel, or one piece of it."""

    def __init__(
        self,
        kernel: Kernel,
        processor: Processor,
        declarations: dict[str, str],
        pieces: dict[str, str],
    ) -> None:
        super().__init__(kernel, processor, declarations)
        self.pieces = pieces

    def text(self) -> str:
        kernel, (offsets, _) = self.kernel, heap_layout(self.kernel)
        self.block(kernel.prologue)
        for array, offset in offsets.items():
            assert kernel.heap, f"{kernel.name} has arrays too large for the stack, and no heap"
            self.names[array] = self.pointer(kernel.heap, "i8", f"i64 {offset}")
        self.on_heap = offsets.keys()
        flushes = kernel.flushes_denormals and self.processor.has_slow_denormals
        with self.flushing_denormals() if flushes else nullcontext():
            self.write(kernel.arrays, kernel.body)
        return self.function([self.names[parameter] for parameter in kernel.parameters])

    def write(self, arrays: list[Array], body: list[Statement]) -> None:
        """An array that a piece within owns is left unused here, and LLVM drops it."""
        for array in arrays:
            if array not in self.on_heap:
                self.names[array] = self.on_stack(f"[{array.size} x {self.type(array)}]")
        self.block(body)

    def function(self, parameters: list[str]) -> str:
        """The text of the function, from after its name."""
        # Without this attribute, LLVM splits wide vectors in two on some processors.
        size = self.lanes * BYTES[self.kernel.real]
        width = f'"min-legal-vector-width"="{size * 8}"'
        # A cell's arithmetic spills vectors, which would otherwise straddle lines of the cache.
        stack = f" alignstack({size})" if self.kernel.maths and size > 16 else ""
        head = f"({', '.join(parameters)}) nounwind{stack} {width} {{\nentry:"
        return "\n".join([head, *self.slots, *self.lines, "  ret void", "}"])

    def piece(self, piece: Subroutine) -> None:
        inner = _LlvmPrinter(self.kernel, self.processor, self.declarations, self.pieces)
        inner.names = taken = _Parameters(self.names)
        inner.on_heap = self.on_heap
        inner.write(piece.arrays, piece.body)
        text = inner.function([*taken.arguments])
        name = self.pieces.setdefault(text, f"stqla_piece{len(self.pieces)}")
        self.call("void", name, *taken.arguments.values())

    # Statements

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, For):
                self.loop(statement)
            elif isinstance(statement, Subroutine):
                self.piece(statement)
            elif isinstance(statement, If):
                then, after = self.labels("then", "after")
                condition = self.operand(statement.condition)
                self.jump(f"{condition}, label %{then}, label %{after}", then)
                self.block(statement.body)
                self.jump(f"label %{after}", after)
            elif (result := self.instruction(statement)) and statement.result:
                self.names[statement.result] = result

    def loop(self, loop: For) -> None:
        head, body, latch, after = self.labels("head", "body", "latch", "after")
        index, before = f"{head}.index", self.label
        start, stop, step = (bare(self.operand(x)) for x in (loop.start, loop.stop, loop.step))
        self.names[loop.index] = f"i64 %{index}"
        self.jump(f"label %{head}", head)
        self.lines.append(f"  %{index} = phi i64 [{start}, %{before}], [%{index}.next, %{latch}]")
        more = self.put("i1", f"icmp slt i64 %{index}, {stop}")
        self.jump(f"{more}, label %{body}, label %{after}", body)
        self.block(loop.body)
        self.jump(f"label %{latch}", latch)
        self.lines.append(f"  %{index}.next = add nsw i64 %{index}, {step}")
        self.jump(f"label %{head}", after)

    def instruction(self, instruction: Instruction) -> str | None:
        op, args, array = instruction.op, instruction.args, instruction.array
        match op:
            case "load":
                return self.widen(self.access(instruction), instruction.dtype)
            case "store":
                value = self.operand(args[0], instruction.stride > 0)
                return self.access(instruction, self.narrow(value, instruction.dtype))
            case "get" | "set" if array:
                type, start, index = self.type(array), self.names[array], self.operand(args[-1])
                slot = self.put("ptr", f"getelementptr inbounds {type}, {start}, {index}")
                if op == "get":
                    return self.put(type, f"load {type}, {slot}")
                return self.put("void", f"store {self.operand(args[0], array.vector)}, {slot}")
            case "address" if array:
                return self.convert("ptrtoint", self.names[array], "i64")
            case "function":
                return self.convert("ptrtoint", f"ptr @{instruction.function}", "i64")
            case "call":
                return self.call("void", instruction.function, *map(self.operand, args))
            case "spelled" if instruction.spelling:
                return instruction.spelling(self, *map(self.operand, args))
            case "prefetch":
                pointer = self.convert("inttoptr", self.operand(args[0]), "ptr")
                locality = f"i32 {4 - args[1].known}"
                return self.call("void", "llvm.prefetch.p0", pointer, "i32 0", locality, "i32 1")
            case "valid":
                return self.mask(args[0])
            case "count_from" if instruction.result:
                whole = self.operand(args[0])
                if instruction.result.vector:
                    start = self.repeat(self.convert("trunc", whole, "i32"), True)
                    whole = self.binary("add", start, vector_of("i32", range(self.lanes)))
                return self.convert("sitofp", whole, self.real)
            case "anywhere":
                name = f"llvm.vector.reduce.or.v{self.lanes}i1"
                return self.call("i1", name, self.operand(args[0]))
            case "reduce_add" | "reduce_max":
                return self.reduce(op, self.operand(args[0], True))
            case "zip_low" | "zip_high":
                (a, b), (unit, group) = map(self.operand, args[:2]), (x.known for x in args[2:])
                half = [i for i in range(self.lanes) if (2 * i // group % 2) == (op == "zip_high")]
                units = (half[i : i + unit] for i in range(0, len(half), unit))
                order = [i + side for each in units for side in (0, self.lanes) for i in each]
                return self.shuffle(order, a, b)
        assert instruction.result
        operands = [self.operand(arg, instruction.result.vector) for arg in args]
        type = self.type(instruction.result)
        if op == "where":
            return self.put(type, f"select {', '.join(operands)}")
        if op in ("pair", "dot_pairs"):
            return getattr(halves, op)(self, *operands, self.processor.bf16_dot)
        if args[0].type == "int":
            return self.integer_op(op, *operands)
        return self.real_op(op, type, instruction.result.vector, *operands)

    def integer_op(self, op: str, a: str, b: str) -> str:
        if op in COMPARISONS:
            return self.put("i1", f"icmp {op if op in ('eq', 'ne') else 's' + op} {a}, {bare(b)}")
        if op in ("min", "max"):
            return self.call("i64", f"llvm.s{op}.i64", a, b)
        return self.put("i64", f"{INTEGER_OPS[op]} {a}, {bare(b)}")

    def real_op(self, op: str, type: str, vector: bool, *operands: str) -> str:
        a, b = operands[0], bare(operands[-1])
        if op in COMPARISONS:
            return self.put(type, f"fcmp {'une' if op == 'ne' else 'o' + op} {a}, {b}")
        if op in INTEGER_OPS:
            return self.put(type, f"f{op} {a}, {b}")
        if op == "neg":
            return self.put(type, f"fneg {a}")
        if op in INTRINSICS:
            return self.call(type, f"llvm.{INTRINSICS[op]}.{suffix(type)}", *operands)
        if op in ("raise_bits", "exponent"):
            return self.exponent_op(op, a)
        name = op + "f" * (self.real == "float")  # Any other function comes from the C library.
        if not vector:
            return self.call(type, name, *operands)
        result = f"{type} poison"
        for lane in range(self.lanes):
            scalars = [self.put(self.real, f"extractelement {x}, i32 {lane}") for x in operands]
            scalar = self.call(self.real, name, *scalars)
            result = self.put(type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def exponent_op(self, op: str, x: str) -> str:
        digits, bias, *_ = FORMATS[self.kernel.real]
        fraction = digits - 1
        bits = self.convert("bitcast", x, f"i{BYTES[self.kernel.real] * 8}")
        if op == "raise_bits":
            return self.convert("bitcast", self.binary("shl", bits, fraction), self.real)
        # The biased exponent goes into the lowest bits of 2^fraction, which adds the two.
        bits = self.binary("or", self.binary("lshr", bits, fraction), (bias + fraction) << fraction)
        return self.binary("fsub", self.convert("bitcast", bits, self.real), 2.0**fraction + bias)

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Only results are flushed, so that a caller's tiny number keeps its sign and its log.
        Setting the mode is slow, and a function whose caller has done so leaves it alone."""
        slot = self.on_stack("i32")
        self.call("void", "llvm.x86.sse.stmxcsr", slot)
        before = self.put("i32", f"load i32, {slot}")
        flushing = self.binary("or", before, FLUSH_TO_ZERO)
        is_set = self.binary("icmp eq", before, flushing)

        def set_mode(mode: str) -> str:
            self.put("void", f"store {mode}, {slot}")
            return self.call("void", "llvm.x86.sse.ldmxcsr", slot)

        self.either(is_set, lambda: "void", lambda: set_mode(flushing))
        yield
        self.either(is_set, lambda: "void", lambda: set_mode(before))

    def reduce(self, op: str, vector: str) -> str:
        shape = suffix(type_of(vector))
        if op == "reduce_max":
            return self.call(self.real, f"llvm.vector.reduce.fmaximum.{shape}", vector)
        name = f"llvm.vector.reduce.fadd.{shape}"
        return self.call(self.real, name, number(self.real, -0.0), vector, flags="reassoc ")
