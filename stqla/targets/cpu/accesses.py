"""Prints a kernel's operands, loads and stores as LLVM assembly."""

from stqla.codegen.kernel import Array, Instruction, Kernel, Reg
from stqla.schedule.signature import BYTES
from stqla.targets.cpu import halves
from stqla.targets.cpu.assembly import Assembly, bare, number, suffix, vector_of
from stqla.targets.cpu.processor import Processor

REALS = {"f32": "float", "f64": "double"}
IN_MEMORY = {**REALS, "f16": "i16", "bf16": "i16", "bool": "i8", "i64": "i64"}


class Accesses(Assembly):
    """The part of the printer that depends on how the processor reaches memory."""

    def __init__(self, kernel: Kernel, processor: Processor, declarations: dict[str, str]) -> None:
        super().__init__(kernel.lanes, declarations)
        self.kernel, self.processor, self.real = kernel, processor, REALS[kernel.real]
        self.names: dict[Reg | Array, str] = {p: f"i64 %{p.name}" for p in kernel.parameters}

    def type(self, value: Reg | Array) -> str:
        scalar = {"int": "i64", "bool": "i1", "real": self.real}[value.type]
        return f"<{self.lanes} x {scalar}>" if value.vector else scalar

    def operand(self, reg: Reg, vector: bool = False) -> str:
        if reg.known is None:
            text = self.names[reg]
        else:
            text = number(self.real, reg.known) if reg.type == "real" else f"i64 {reg.known}"
        return self.repeat(text, vector and not reg.vector)

    def pointer(self, base: Reg, element: str, index: str) -> str:
        pointer = self.convert("inttoptr", self.operand(base), "ptr")
        return self.put("ptr", f"getelementptr {element}, {pointer}, {index}")

    def access(self, instruction: Instruction, value: str = "") -> str:
        """Stores the value, or without one, loads."""
        dtype, stride = instruction.dtype, instruction.stride
        base, index, *limit = instruction.args[bool(value) :]
        element = IN_MEMORY[dtype]
        pointer = self.pointer(base, element, self.operand(index))
        type = f"<{self.lanes} x {element}>" if stride else element

        def whole() -> str:
            if stride > 1:
                return self.alternate(pointer, element, BYTES[dtype])
            what = f"store {value}" if value else f"load {type}"
            return self.put("void" if value else type, f"{what}, {pointer}, align {BYTES[dtype]}")

        def masked() -> str:
            name, target = f"{instruction.op}.{suffix(type)}.p0", pointer
            if stride > 1:
                offsets = vector_of("i64", range(0, self.lanes * stride, stride))
                pointers = f"<{self.lanes} x ptr>"
                target = self.put(pointers, f"getelementptr {element}, {pointer}, {offsets}")
                name = f"{'scatter' if value else 'gather'}.{suffix(type)}.v{self.lanes}p0"
            mask = self.mask(limit[0]) if limit else vector_of("i1", [1] * self.lanes)
            where = target, f"i32 {BYTES[dtype]}", mask
            if value:
                return self.call("void", f"llvm.masked.{name}", value, *where)
            return self.call(type, f"llvm.masked.{name}", *where, f"{type} zeroinitializer")

        if stride == 1 and limit and 0 < (limit[0].known or 0) < self.lanes:
            return self.first_lanes(pointer, dtype, limit[0].known, value)
        is_scattered = stride > (1 if value else 2)
        if not (is_scattered or limit):
            return whole()
        is_cheap = stride <= 1 and self.processor.has_masked_moves(BYTES[dtype], bool(value))
        if is_scattered or is_cheap or limit[0].known is not None:
            return masked()
        # Here a mask is slow, so only the vector at the end of a row uses one.
        is_whole = self.binary("icmp sge", self.operand(limit[0]), self.lanes)
        return self.either(is_whole, whole, masked)

    def first_lanes(self, pointer: str, dtype: str, count: int, value: str) -> str:
        """Stores or loads a known number of lanes, in pieces whose lengths are powers of two. With
        no mask, a load can take its value from a store that has not reached the cache."""
        element, lanes = IN_MEMORY[dtype], range(self.lanes)
        long = f"<{self.lanes} x {element}>"
        loaded, first = f"{long} zeroinitializer", 0
        while first < count:
            size = 1 << ((count - first).bit_length() - 1)
            own, short = range(first, first + size), f"<{size} x {element}>"
            start = self.put("ptr", f"getelementptr {element}, {pointer}, i64 {first}")
            where, first = f"{start}, align {BYTES[dtype]}", own.stop
            if value:
                self.put("void", f"store {self.shuffle(own, value)}, {where}")
                continue
            piece = self.put(short, f"load {short}, {where}")
            placed = self.shuffle([i - own.start if i in own else size for i in lanes], piece)
            loaded = self.shuffle([i + self.lanes * (i in own) for i in lanes], loaded, placed)
        return "void" if value else loaded

    def alternate(self, pointer: str, element: str, size: int) -> str:
        """Every other element, such as one part of complex numbers, with no gather. The two loads
        overlap, so that neither reads past the last one."""
        type, lanes = f"<{self.lanes} x {element}>", self.lanes
        later = self.put("ptr", f"getelementptr {element}, {pointer}, i64 {lanes - 1}")
        a, b = (self.put(type, f"load {type}, {start}, align {size}") for start in (pointer, later))
        order = [i + (i >= lanes) for i in range(0, 2 * lanes, 2)]
        return self.shuffle(order, a, b)

    def widen(self, x: str, dtype: str) -> str:
        """From the form that `dtype` has in memory to that in a register."""
        if dtype in (self.kernel.real, "i64"):
            return x
        if dtype == "bool":
            return self.convert("uitofp", self.binary("icmp ne", x, 0), self.real)
        if dtype != "f32":
            x = halves.widen(self, x, dtype, self.processor.converts_f16)
        return x if self.real == "float" else self.convert("fpext", x, self.real)

    def narrow(self, x: str, dtype: str) -> str:
        if dtype == self.kernel.real:
            return x
        x = x if self.real == "float" else self.convert("fptrunc", x, "float")
        return x if dtype == "f32" else halves.narrow(self, x, dtype, self.processor.converts_f16)

    def mask(self, limit: Reg) -> str:
        limits = self.repeat(self.put("i32", f"trunc {self.operand(limit)} to i32"), True)
        lanes = vector_of("i32", range(self.lanes))
        return self.put(f"<{self.lanes} x i1>", f"icmp slt {lanes}, {bare(limits)}")
