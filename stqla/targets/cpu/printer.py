"""Prints the kernel IR as LLVM assembly, with explicit vector types."""

import struct
from collections.abc import Iterable
from itertools import count

import numpy as np

from stqla.codegen.kernel import COMPARISONS, Array, For, If, Instruction, Kernel, Reg, Statement
from stqla.codegen.maths import FORMATS
from stqla.schedule.plan import BYTES

REALS = {"f32": "float", "f64": "double"}
INTEGER_OPS = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "mod": "srem"}
INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "fma": "fmuladd"}
# A thread's stack may be small, so arrays beyond this many bytes come from the heap.
STACK_BYTES = 1 << 16


def print_module(kernels: Iterable[Kernel]) -> str:
    """One module. Functions that it calls and does not define are declared."""
    declarations: dict[str, str] = {}
    functions = {kernel.name: _Function(kernel, declarations).text() for kernel in kernels}
    undefined = [text for name, text in declarations.items() if name not in functions]
    return "\n\n".join([*functions.values(), "\n".join(undefined)]) + "\n"


class _Function:
    """Operands are strings that include their type, as in `i64 %x`."""

    def __init__(self, kernel: Kernel, declarations: dict[str, str]) -> None:
        self.kernel, self.declarations = kernel, declarations
        self.lanes, self.real = kernel.lanes, REALS[kernel.real]
        self.lines: list[str] = []
        self.names: dict[Reg | Array, str] = {p: f"i64 %{p.name}" for p in kernel.parameters}
        self.serial = count()
        self.label = "entry"

    def text(self) -> str:
        heap = self.allocate()
        self.block(self.kernel.prologue + self.kernel.body)
        if heap:
            self.call("void", "free", heap)
        parameters = ", ".join(self.names[parameter] for parameter in self.kernel.parameters)
        # Otherwise LLVM halves wide vectors on some processors.
        width = f'"min-legal-vector-width"="{self.lanes * BYTES[self.kernel.real] * 8}"'
        head = f"define void @{self.kernel.name}({parameters}) nounwind {width} {{\nentry:"
        return "\n".join([head, *self.lines, "  ret void", "}"])

    def allocate(self) -> str | None:
        def size(array: Array) -> int:
            element = BYTES[self.kernel.real] if array.type == "real" else 8
            return -(-array.size * element * (self.lanes if array.vector else 1) // 64) * 64

        used, large = 0, []
        for array in sorted(self.kernel.arrays, key=size):
            used += size(array)
            if used > STACK_BYTES:
                large.append(array)
            else:
                self.names[array] = self.put("ptr", f"alloca [{array.size} x {self.type(array)}]")
        if not large:
            return None
        heap = self.call("ptr", "malloc", f"i64 {sum(map(size, large)) + 64}")
        start = self.put("ptr", f"getelementptr i8, {heap}, i64 63")
        start = self.call("ptr", "llvm.ptrmask.p0.i64", start, "i64 -64")
        for array in large:
            self.names[array] = start
            start = self.put("ptr", f"getelementptr i8, {start}, i64 {size(array)}")
        return heap

    # Statements

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, For):
                self.loop(statement)
            elif isinstance(statement, If):
                then, after = self.labels("then", "after")
                self.jump(
                    f"{self.operand(statement.condition)}, label %{then}, label %{after}", then
                )
                self.block(statement.body)
                self.jump(f"label %{after}", after)
            elif (result := self.instruction(statement)) and statement.result:
                self.names[statement.result] = result

    def loop(self, loop: For) -> None:
        head, body, latch, after = self.labels("head", "body", "latch", "after")
        index, before = loop.index.name, self.label
        start, stop, step = (_bare(self.operand(x)) for x in (loop.start, loop.stop, loop.step))
        self.names[loop.index] = f"i64 %{index}"
        self.jump(f"label %{head}", head)
        self.lines.append(f"  %{index} = phi i64 [{start}, %{before}], [%{index}.next, %{latch}]")
        more = self.put("i1", f"icmp slt i64 %{index}, {stop}")
        self.jump(f"{more}, label %{body}, label %{after}", body)
        self.block(loop.body)
        self.jump(f"label %{latch}", latch)
        self.lines.append(f"  %{index}.next = add nsw i64 %{index}, {step}")
        self.jump(f"label %{head}", after)

    def labels(self, *names: str) -> list[str]:
        number = next(self.serial)
        return [f"{name}{number}" for name in names]

    def jump(self, branch: str, label: str) -> None:
        self.lines += [f"  br {branch}", f"{label}:"]
        self.label = label

    def instruction(self, instruction: Instruction) -> str | None:
        op, args, data = instruction.op, instruction.args, instruction.data
        match op:
            case "load" | "store":
                return self.access(instruction)
            case "get" | "set":
                type, index = self.type(data), self.operand(args[-1])
                slot = self.put(
                    "ptr", f"getelementptr inbounds {type}, {self.names[data]}, {index}"
                )
                if op == "get":
                    return self.put(type, f"load {type}, {slot}")
                return self.put("void", f"store {self.operand(args[0], data.vector)}, {slot}")
            case "address":
                return self.put("i64", f"ptrtoint {self.names[data]} to i64")
            case "function":
                return self.put("i64", f"ptrtoint ptr @{data} to i64")
            case "call":
                return self.call("void", data, *map(self.operand, args))
            case "prefetch":
                pointer = self.put("ptr", f"inttoptr {self.operand(args[0])} to ptr")
                return self.call(
                    "void", "llvm.prefetch.p0", pointer, "i32 0", f"i32 {4 - data}", "i32 1"
                )
            case "valid":
                return self.mask(args[0])
            case "reduce":
                return self.reduce(data, self.operand(args[0], True))
            case "zip":
                half = range(data * self.lanes // 2, (data + 1) * self.lanes // 2)
                order = [lane + side for lane in half for side in (0, self.lanes)]
                return self.shuffle(self.operand(args[0]), self.operand(args[1]), order)
        assert instruction.result
        operands = [self.operand(arg, instruction.result.vector) for arg in args]
        type = self.type(instruction.result)
        if op == "where":
            return self.put(type, f"select {', '.join(operands)}")
        if args[0].type == "int":
            return self.integer_op(op, *operands)
        return self.real_op(op, type, instruction.result.vector, *operands)

    def integer_op(self, op: str, a: str, b: str) -> str:
        if op in COMPARISONS:
            return self.put("i1", f"icmp {op if op in ('eq', 'ne') else 's' + op} {a}, {_bare(b)}")
        if op in ("min", "max"):
            return self.call("i64", f"llvm.s{op}.i64", a, b)
        return self.put("i64", f"{INTEGER_OPS[op]} {a}, {_bare(b)}")

    def real_op(self, op: str, type: str, vector: bool, *operands: str) -> str:
        a, b = operands[0], _bare(operands[-1])
        if op in COMPARISONS:
            return self.put(type, f"fcmp {'une' if op == 'ne' else 'o' + op} {a}, {b}")
        if op in INTEGER_OPS:
            return self.put(type, f"f{op} {a}, {b}")
        if op == "neg":
            return self.put(type, f"fneg {a}")
        if op in INTRINSICS:
            return self.call(type, f"llvm.{INTRINSICS[op]}.{self.suffix(vector)}", *operands)
        if op in ("raise_bits", "exponent"):
            return self.bit_op(op, type, vector, a)
        name = op + "f" * (self.real == "float")  # What is left comes from libm.
        if not vector:
            return self.call(type, name, *operands)
        result = f"{type} poison"
        for lane in range(self.lanes):
            scalars = [self.put(self.real, f"extractelement {x}, i32 {lane}") for x in operands]
            scalar = self.call(self.real, name, *scalars)
            result = self.put(type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def bit_op(self, op: str, type: str, vector: bool, x: str) -> str:
        digits, bias, *_ = FORMATS[self.kernel.real]
        fraction = digits - 1
        word = f"i{BYTES[self.kernel.real] * 8}"
        words = f"<{self.lanes} x {word}>" if vector else word
        shift = _bare(self.repeat(f"{word} {fraction}", vector))
        bits = self.put(words, f"bitcast {x} to {words}")
        if op == "raise_bits":
            return self.put(type, f"bitcast {self.put(words, f'shl {bits}, {shift}')} to {type}")
        # In the lowest bits of 2^fraction, a small whole number is added to it.
        large = _bare(self.repeat(f"{word} {(bias + fraction) << fraction}", vector))
        bits = self.put(words, f"or {self.put(words, f'lshr {bits}, {shift}')}, {large}")
        offset = _bare(self.repeat(self.number(2.0**fraction + bias), vector))
        return self.put(type, f"fsub {self.put(type, f'bitcast {bits} to {type}')}, {offset}")

    def access(self, instruction: Instruction) -> str:
        dtype, stride = instruction.data
        stores = instruction.op == "store"
        base, index, *limit = instruction.args[stores:]
        element = REALS.get(dtype, dtype)
        pointer = self.put("ptr", f"inttoptr {self.operand(base)} to ptr")
        pointer = self.put("ptr", f"getelementptr {element}, {pointer}, {self.operand(index)}")
        type = f"<{self.lanes} x {element}>" if stride else element
        value = self.operand(instruction.args[0], stride > 0) if stores else ""
        if stride <= 1 and not limit:
            what = f"store {value}" if stores else f"load {type}"
            return self.put("void" if stores else type, f"{what}, {pointer}, align {BYTES[dtype]}")

        name = f"{instruction.op}.{self.suffix(True)}.p0"
        if stride > 1:
            offsets = _vector("i64", range(0, self.lanes * stride, stride))
            pointer = self.put(
                f"<{self.lanes} x ptr>", f"getelementptr {element}, {pointer}, {offsets}"
            )
            name = f"{'scatter' if stores else 'gather'}.{self.suffix(True)}.v{self.lanes}p0"
        mask = self.mask(limit[0]) if limit else _vector("i1", [1] * self.lanes)
        where = pointer, f"i32 {BYTES[dtype]}", mask
        if stores:
            return self.call("void", f"llvm.masked.{name}", value, *where)
        return self.call(type, f"llvm.masked.{name}", *where, f"{type} zeroinitializer")

    def mask(self, limit: Reg) -> str:
        limits = self.repeat(self.put("i32", f"trunc {self.operand(limit)} to i32"), True)
        lanes = _vector("i32", range(self.lanes))
        return self.put(f"<{self.lanes} x i1>", f"icmp slt {lanes}, {_bare(limits)}")

    def reduce(self, op: str, vector: str) -> str:
        if op == "max":
            return self.call(self.real, f"llvm.vector.reduce.fmaximum.{self.suffix(True)}", vector)
        name = f"llvm.vector.reduce.fadd.{self.suffix(True)}"
        return self.call(self.real, name, self.number(-0.0), vector, flags="reassoc ")

    # Operands

    def type(self, value: Reg | Array) -> str:
        scalar = {"int": "i64", "bool": "i1", "real": self.real}[value.type]
        return f"<{self.lanes} x {scalar}>" if value.vector else scalar

    def suffix(self, vector: bool) -> str:
        return f"v{self.lanes}" * vector + self.kernel.real

    def operand(self, reg: Reg, vector: bool = False) -> str:
        if reg.known is None:
            text = self.names[reg]
        else:
            text = self.number(reg.known) if reg.type == "real" else f"i64 {reg.known}"
        return self.repeat(text, vector and not reg.vector)

    def number(self, value: float) -> str:
        if self.real == "float":
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        return f"{self.real} 0x{struct.pack('>d', value).hex().upper()}"

    def repeat(self, scalar: str, vector: bool) -> str:
        if not vector:
            return scalar
        type = f"<{self.lanes} x {scalar.split()[0]}>"
        if "%" not in scalar:
            return f"{type} splat ({scalar})"
        first = self.put(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.put(
            type, f"shufflevector {first}, {type} poison, <{self.lanes} x i32> zeroinitializer"
        )

    def shuffle(self, a: str, b: str, order: list[int]) -> str:
        return self.put(_type_of(a), f"shufflevector {a}, {b}, {_vector('i32', order)}")

    def call(self, type: str, name: str, *operands: str, flags: str = "") -> str:
        self.declarations[name] = f"declare {type} @{name}({', '.join(map(_type_of, operands))})"
        return self.put(type, f"call {flags}{type} @{name}({', '.join(operands)})")

    def put(self, type: str, text: str) -> str:
        name = f"%t{next(self.serial)}"
        self.lines.append(f"  {text}" if type == "void" else f"  {name} = {text}")
        return f"{type} {name}"


def _vector(type: str, elements: Iterable[int]) -> str:
    items = [f"{type} {element}" for element in elements]
    return f"<{len(items)} x {type}> <{', '.join(items)}>"


def _type_of(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.split()[0]


def _bare(operand: str) -> str:
    return operand[len(_type_of(operand)) + 1 :]
