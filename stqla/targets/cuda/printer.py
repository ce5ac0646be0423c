"""Prints the kernel IR as CUDA C++ that needs no headers.

A vector is one or two adjacent elements in each thread of a warp. Every thread holds its own copy
of whatever is not a vector, and the first one stores it. A vector of fewer than 32 lanes is
held by each group of that many threads.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from math import inf, isfinite, isnan
from pathlib import Path

import numpy as np

from stqla.codegen.kernel import (
    COMPARISONS,
    Array,
    For,
    If,
    Instruction,
    Reg,
    Statement,
    Subroutine,
)
from stqla.primitives import PRIMITIVES
from stqla.schedule.signature import BYTES
from stqla.targets.cuda.frame import MAX_FIELDS, QUAD, WARP, WarpKernel

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")
MAX_THREADS = 128  # in a block
# Any other operation on numbers is the C function of the same name.
SPELLINGS = {
    **{op: f"{{}} {PRIMITIVES[op].symbol} {{}}" for op in ("add", "sub", "mul", "div")},
    **{op: f"{{}} {PRIMITIVES[op].symbol} {{}}" for op in COMPARISONS},
    "mod": "{} % {}",
    "neg": "-{}",
    "where": "{} ? {} : {}",
    "exact_div": "__fdiv_rn({}, {})",
    "exact_sqrt": "__fsqrt_rn({})",
    "warp": "warp",
    "thread": "lane",
    "segment": "blockIdx.y",
    "opaque": "opaque({})",
    "exchange": "__shfl_xor_sync(0xffffffffu, {}, {})",
    "pinned": "__shfl_xor_sync(0xffffffffu, (unsigned){}, 0)",
}
RENAMED = {"abs": "fabs", "round": "rint"}  # C's `round` takes halves away from 0.
UNROLLED = 10_000  # instructions, at most, in a loop that is spelled out
REGISTERS = 255  # of a thread, so an array that a longer loop walks cannot stay in them
PARTLY = 4  # the turns that are spelled out together in a loop that is too long for that
# The driver reserves a thread's local memory for every thread that the device could hold. So an
# array goes to the call's heap if it exceeds the first limit, or takes the thread past the second.
ARRAY_BYTES, THREAD_BYTES = 1024, 3072

# This kernel writes fields to memory. It takes their address, their number, and then the fields.
STORE_FIELDS = f"""
extern "C" __global__ void store_fields(const Fields<{MAX_FIELDS}> fields) {{
#pragma unroll
  for (int i = 2; i < {MAX_FIELDS}; i++)
    store(fields.at[0] + (i - 2) * 8, threadIdx.x == 0 && i - 2 < fields.at[1], fields.at[i]);
}}
"""


def print_module(functions: Iterable["CudaFunction"]) -> str:
    return "\n".join([PRELUDE, *(function.text() for function in functions)])


class CudaFunction:
    def __init__(self, kernel: WarpKernel) -> None:
        self.kernel, self.real, self.width = kernel, kernel.real, kernel.width
        self.lines: list[str] = []
        self.indent = 1
        self.used: set[Reg | Array] = set()
        self.short: set[Reg] = set()  # A loop that stops at one of these counts in 32 bits.
        self.body = self.prune(kernel.prologue + kernel.body)
        self.heap: dict[Array, int] = {}  # where each of its arrays starts in a warp's share
        self.heap_bytes = 0  # of that share
        self.fill_heap()

    def fill_heap(self) -> None:
        """Moves the largest arrays out of the thread's local memory."""
        shared, local_bytes = self.kernel.shared, 0
        # The tapes of a matrix state stay local if they can, where one access reads four entries.
        most = THREAD_BYTES if shared else ARRAY_BYTES
        for array in sorted((a for a in self.arrays() if a not in shared), key=self.elements):
            size = self.elements(array) * BYTES[self.real]
            local_bytes += size
            if size > most or local_bytes > THREAD_BYTES:
                self.heap[array] = self.heap_bytes
                self.heap_bytes += size * WARP

    def prune(self, statements: list[Statement]) -> list[Statement]:
        """Drops the results that nothing reads."""
        kept: list[Statement] = []
        for each in reversed(statements):
            if isinstance(each, For):
                if body := self.prune(each.body):
                    self.used.update((each.start, each.stop, each.step))
                    kept.append(replace(each, body=body))
            elif isinstance(each, If):
                if body := self.prune(each.body):
                    self.used.add(each.condition)
                    kept.append(If(each.condition, body))
            elif isinstance(each, Subroutine):
                kept.append(Subroutine(self.prune(each.body)))
            elif not each.result or each.result in self.used:
                self.used.update(each.args, [each.array] if each.array else [])
                kept.append(each)
        return kept[::-1]

    def arrays(self) -> list[Array]:
        return [array for array in self.kernel.arrays if array in self.used]

    def elements(self, array: Array) -> int:
        return array.size * len(self.parts(array))

    def parts(self, value: Reg | Array) -> range:
        return range(self.width if value.vector else 1)

    def text(self) -> str:
        kernel, self.lines = self.kernel, []
        self.put(f"const int lane = threadIdx.x % {WARP};")
        if kernel.shared:
            self.put("[[maybe_unused]] const Int warps = 1, warp = blockIdx.x;")
        else:
            self.put(f"const Int warps = blockDim.x / {WARP};")
            self.put(f"const Int warp = blockIdx.x * warps + threadIdx.x / {WARP};")
        if self.heap:
            share = f"(blockIdx.y * (gridDim.x * warps) + warp) * {self.heap_bytes}"
            self.put(f"const Int heap = fields.at[{kernel.heap_field}] + {share};")
        # The shared arrays are parts of one, so that one register serves for all their addresses.
        *starts, size = accumulate((a.size + -a.size % QUAD for a in kernel.shared), initial=0)
        shared = dict(zip(kernel.shared, starts, strict=True))
        if size:
            self.put(f"__shared__ __align__(16) {self.real} shared[{size}];")
        for array in self.arrays():
            if array in shared:
                self.put(f"{self.real}* const {array.name} = shared + {shared[array]};")
            elif array in self.heap:
                start = f"global<{self.real}>(heap + {self.heap[array]}) + lane"
                self.put(f"{self.real}* const {array.name} = {start};")
            else:
                self.put(f"{self.real} {array.name}[{self.elements(array)}];")
        self.block(self.body)
        threads = WARP if kernel.shared else MAX_THREADS
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 1)'
        signature = f"{kernel.name}(const Fields<{kernel.fields}> fields) {{"
        return "\n".join([head, signature, *self.lines, "}", ""])

    def put(self, line: str) -> None:
        self.lines.append("  " * self.indent + line)

    # Statements

    def block(self, statements: list[Statement]) -> None:
        for each in statements:
            if isinstance(each, For):
                i, (start, stop, step) = each.index.name, map(self.name, _bounds(each))
                self.put(f"#pragma unroll {self.unrolling(each)}".strip())
                type = "int" if each.stop in self.short else "Int"
                start, stop = (f"(int){n}" if type == "int" else n for n in (start, stop))
                self.nest(f"for ({type} {i} = {start}; {i} < {stop}; {i} += {step})", each.body)
            elif isinstance(each, If):
                self.nest(f"if ({self.name(each.condition)})", each.body)
            elif isinstance(each, Subroutine):
                self.block(each.body)
            elif each.op in ("load", "store"):
                self.access(each)
            elif each.op == "prefetch":
                self.put(f"prefetch({self.name(each.args[0])});")
            elif each.op == "fence":
                self.put("__syncwarp();")
            elif each.op == "set" and each.array:
                for j in self.parts(each.array):
                    self.put(f"{self.element(each, j)} = {self.name(each.args[0], j)};")
            else:
                assert each.result
                for j in self.parts(each.result):
                    self.define(each.result, j, self.expression(each, j))

    def unrolling(self, loop: For) -> str:
        """The argument of `#pragma unroll`, where none spells the loop out. An array stays in
        registers only if all the loops that index it are spelled out."""
        trips, cost = _trips(loop), _cost(loop) * self.width
        if 0 < trips <= REGISTERS and cost <= UNROLLED:
            return ""
        is_light = trips and PARTLY * cost <= UNROLLED * trips // PARTLY
        return str(PARTLY if is_light else 1)

    def nest(self, head: str, body: list[Statement]) -> None:
        self.put(head + " {")
        self.indent += 1
        self.block(body)
        self.indent -= 1
        self.put("}")

    def define(self, result: Reg, j: int, text: str) -> None:
        type = {"int": "Int", "bool": "bool", "real": self.real}[result.type]
        self.put(f"const {type} {self.name(result, j)} = {text};")

    def access(self, instruction: Instruction) -> None:
        dtype, stride, result = instruction.dtype, instruction.stride, instruction.result
        base, index, *limit = map(self.name, instruction.args[not result :])
        type = "Int" if dtype == "i64" else dtype
        format, width = f"Format<{type}>", self.width if stride else 1
        pairs = stride == 1 and width == 2
        for j in range(1 if pairs else width):
            offset = f"{index} + (Int){self.position(j)} * {stride}" if stride else index
            wanted = "true" if stride or result or self.kernel.threads_differ else "lane == 0"
            wanted = f"{self.position(j)} < {limit[0]}" if limit else wanted
            where = f"{base} + ({offset}) * {BYTES[dtype]}, {wanted}"
            if not result:
                parts = [self.name(instruction.args[0], i) for i in ((0, 1) if pairs else (j,))]
                self.put(f"store({where}, {format}::narrow({', '.join(parts)}));")
            elif pairs:
                self.put(f"const Two<{type}> {result.name} = load<Two<{type}>>({where});")
                self.define(result, 0, f"{format}::low({result.name})")
                self.define(result, 1, f"{format}::high({result.name})")
            else:
                self.define(result, j, f"{format}::widen(load<One<{type}>>({where}))")

    # Expressions

    def expression(self, instruction: Instruction, j: int) -> str:
        op, args = instruction.op, [self.name(arg, j) for arg in instruction.args]
        match op:
            case "field":
                return f"fields.at[{instruction.args[0].known}]"
            case "short" if instruction.result:
                self.short.add(instruction.result)
                return f"(unsigned){args[0]}"
            case "get":
                return self.element(instruction, j)
            case "valid":
                return f"{self.position(j)} < {args[0]}"
            case "count_from" if instruction.result:
                offset = self.position(j) if instruction.result.vector else 0
                return f"({self.real})((int){args[0]} + {offset})"
            case "anywhere":
                parts = " || ".join(self.name(instruction.args[0], i) for i in range(self.width))
                return f"warp_add((int)({parts})) > 0"
            case "reduce_add" | "reduce_max":
                function = "add" if op == "reduce_add" else "larger"
                parts = ", ".join(self.name(instruction.args[0], i) for i in range(self.width))
                span = f"<1, {self.kernel.lanes}>" * (self.kernel.groups > 1)
                return f"warp_{function}{span}({function if self.width > 1 else ''}({parts}))"
            case "groups_add" | "groups_max":
                function = "add" if op == "groups_add" else "larger"
                return f"warp_{function}<{self.kernel.lanes}>({args[0]})"
            case "min" | "max":
                if self.short.issuperset(instruction.args):
                    args = [f"(unsigned){arg}" for arg in args]
                return "{0} {2} {1} ? {0} : {1}".format(*args, "<" if op == "min" else ">")
        if op in SPELLINGS:
            return SPELLINGS[op].format(*args)
        return f"{RENAMED.get(op, op)}{'f' * (self.real == 'f32')}({', '.join(args)})"

    def position(self, j: int) -> str:
        """The lane of a vector that is the thread's jth element."""
        if self.kernel.groups > 1:
            return f"(lane % {self.kernel.lanes})"
        return "lane" if self.width == 1 else f"(lane * {self.width} + {j})"

    def element(self, instruction: Instruction, j: int) -> str:
        array, index = instruction.array, self.name(instruction.args[-1])
        assert array
        if len(self.parts(array)) > 1:
            index = f"{index} * {self.width} + {j}"
        if array in self.heap:  # There the threads' arrays are interleaved.
            index = f"({index}) * {WARP}"
        return f"{array.name}[{index}]"

    def name(self, reg: Reg, j: int = 0) -> str:
        if reg.known is None:
            return f"{reg.name}_{j}" if len(self.parts(reg)) > 1 else reg.name
        text = f"{reg.known}LL" if reg.type == "int" else self.number(reg.known)
        return f"({text})" if text[0] == "-" else text

    def number(self, value: float) -> str:
        if self.real == "f32":
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        if isfinite(value):
            return repr(value) + "f" * (self.real == "f32")
        bits = "0x7fc00000u" if isnan(value) else "0x7f800000u" if value > 0 else "0xff800000u"
        return f"({self.real})__uint_as_float({bits})"


def _bounds(loop: For) -> tuple[Reg, Reg, Reg]:
    return loop.start, loop.stop, loop.step


def _trips(loop: For) -> int:
    """0 if the number is not known."""
    known = [bound.known for bound in _bounds(loop)]
    return 0 if None in known else len(range(*known))


def _cost(statement: Statement) -> float:
    """The instructions that a statement comes to, with every loop of known length spelled out."""
    if isinstance(statement, Instruction):
        return 1
    if isinstance(statement, For) and statement.rolled:
        return inf
    trips = _trips(statement) if isinstance(statement, For) else 1
    return max(trips, 1) * sum(map(_cost, statement.body))
