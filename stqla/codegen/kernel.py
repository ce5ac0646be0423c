"""The kernel IR: loops over instructions on integers, reals and vectors of reals.

A vector is a SIMD register on the CPU, and one value for each thread of a warp on the GPU. A
`Kernel` is also the namespace `m` of the primitives' rules, so they write kernels too.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from stqla.primitives import PRIMITIVES, Arithmetic, Rule

Type = Literal["int", "bool", "real"]
COMPARISONS = ("lt", "le", "eq", "ne", "ge", "gt")
# The result of each of these depends on its arguments alone, lane by lane.
ARITHMETIC = frozenset(
    [name for name, primitive in PRIMITIVES.items() if primitive.grads and not primitive.mixes]
    + ["mod", "fmod", "copysign", "fma", "raise_bits", "exponent"]
)


@dataclass(eq=False)
class Reg(Arithmetic):
    """A result, or a constant. Integers have 64 bits, and addresses are integers."""

    m: "Kernel"
    name: str
    type: Type
    vector: bool = False
    known: Any = None  # a constant's value

    def __floordiv__(self, other: "Operand") -> "Reg":
        return self.m.apply("div", self, other)

    def __mod__(self, other: "Operand") -> "Reg":
        return self.m.apply("mod", self, other)


Operand = Reg | int | float


@dataclass
class Instruction:
    """One of the primitives that have no kernel rule, or else one of these.

    mod(a, b), min(a, b), max(a, b)     of integers
    fmod(a, b), copysign(a, b)          as in C
    fma(a, b, c)                        a * b + c, which a processor may round once or twice
    raise_bits(x)                       the number whose exponent is the lowest bits of x
    exponent(x)                         of a normal number
    load(base, index[, count])          with `dtype` and `stride`
    store(value, base, index[, count])  with `dtype` and `stride`
    get(index), set(value, index)       an element of `array`
    address()                           of `array`
    prefetch(address[, level])          into that level of the cache
    valid(count)                        true in the first `count` lanes
    count_from(n)                       the integer n as a real; in a vector, n, n + 1, n + 2, ...
    reduce_add(x), reduce_max(x)        across the lanes
    anywhere(condition)                 whether it holds in any lane
    zip_low(a, b, unit, group)          that half of each `group` of a's and b's lanes, interleaved
    zip_high(a, b, unit, group)         `unit` lanes at a time
    pair(a, b)                          a float32 whose bits are a and b, each rounded to bfloat16
    dot_pairs(a, b, c)                  c plus the products of a's and b's two halves
    call(*integers)                     calls `function`
    function()                          the address of `function`
    spelled(*operands)                  whatever `spelling` writes, given the printer and those

    A scalar that meets a vector is repeated across the lanes. Lanes from `count` on are not
    touched in memory, and load as 0; `count` may be negative or beyond the last lane.
    """

    op: str
    result: Reg | None
    args: tuple[Reg, ...]
    array: "Array | None" = None
    function: str = ""
    dtype: str = ""  # in memory; in a register, all but "i64" are reals
    stride: int = 0  # elements from one lane to the next, or 0 for a scalar
    spelling: Callable[..., str] | None = None


@dataclass
class For:
    index: Reg
    start: Reg
    stop: Reg
    step: Reg
    body: list["Statement"] = field(default_factory=list)
    rolled: bool = False  # whether spelling it out, or a loop around it, would only waste time


@dataclass
class If:
    condition: Reg
    body: list["Statement"] = field(default_factory=list)


@dataclass
class Subroutine:
    """Statements that become a function, which equal pieces share. It owns its `arrays`."""

    body: list["Statement"] = field(default_factory=list)
    arrays: list["Array"] = field(default_factory=list)


Statement = Instruction | For | If | Subroutine


@dataclass(eq=False)
class Array:
    """Memory that is private to one run of a kernel. One of size 1 is a variable."""

    k: "Kernel"
    name: str
    size: int
    type: Type
    vector: bool

    def __getitem__(self, index: Operand) -> Reg:
        return self.k.emit("get", [self.k.integer(index)], self.type, self.vector, array=self)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.k.do("set", [self.k.cast(value, self.type), self.k.integer(index)], array=self)

    def address(self) -> Reg:
        return self.k.emit("address", [], "int", False, array=self)


_RULES = {name: primitive.kernel for name, primitive in PRIMITIVES.items()}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


class Kernel:
    """A function of integers, under construction. It returns nothing."""

    # A target's subclass may add to these.
    arithmetic = ARITHMETIC
    other_operations = frozenset(
        {"load", "store", "get", "set", "address", "prefetch", "call", "function", "spelled"}
        | {"valid", "count_from", "anywhere", "reduce_add", "reduce_max", "zip_low", "zip_high"}
        | {"pair", "dot_pairs"}
    )

    def __init__(
        self, name: str, real: str, lanes: int, maths: dict[str, Rule] | None = None
    ) -> None:
        self.name, self.real, self.lanes = name, real, lanes
        self.maths = maths or {}  # rules that replace the primitives' own on this target
        self.parameters: list[Reg] = []
        self.arrays: list[Array] = []
        self.heap: Reg | None = None  # the address of memory for arrays too large for the stack
        self.in_pieces = False  # whether `piece` has any effect
        self.flushes_denormals = (
            False  # whether it may do so, on processors that are slow with them
        )
        self.prologue: list[Statement] = []  # runs before the body
        self.body: list[Statement] = []
        self._block = self.body
        self._count = 0
        self._results: dict[tuple[Any, ...], Reg] = {}  # of the arithmetic that is in scope
        self._prologue_results: dict[tuple[Any, ...], Reg] = {}

    def declare(self, *names: str) -> list[Reg]:
        """Adds parameters."""
        added = [Reg(self, name, "int") for name in names]
        self.parameters += added
        return added

    def array(self, size: int, type: Type = "real", vector: bool = False) -> Array:
        self.arrays.append(Array(self, f"a{len(self.arrays)}", size, type, vector))
        return self.arrays[-1]

    def stored(self, integers: Sequence[Operand]) -> Reg:
        """The address of a new array that holds them."""
        array = self.array(len(integers), "int")
        for i, value in enumerate(integers):
            array[i] = value
        return array.address()

    # Control flow

    @property
    def block(self) -> list[Statement]:
        """The statements that are being added to."""
        return self._block

    @contextmanager
    def inside(self, block: list[Statement]) -> Iterator[None]:
        """Adds to the end of another block for a while."""
        outer = self._block, self._results
        self._block = block
        self._results = self._prologue_results if block is self.prologue else dict(self._results)
        yield
        self._block, self._results = outer

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, rolled: bool = False
    ) -> Iterator[Reg]:
        """As `range`, with a positive step."""
        start, stop, step = map(self.integer, (start, stop, step))
        known = start.known, stop.known, step.known
        if None not in known and len(range(*known)) == 1:
            yield start
            return
        loop = For(self._fresh("int", False), start, stop, step, rolled=rolled)
        self._block.append(loop)
        with self.inside(loop.body):
            yield loop.index

    def vectors(self, start: Operand, stop: Reg) -> Iterator[tuple[Reg, Reg | None]]:
        """Drives a Python loop whose body is written twice: for the whole vectors of a range, and
        for the partial one at its end. Gives the index and the `count` of each."""
        left = (stop - start) % self.lanes
        with self.loop(start, stop - left, self.lanes) as index:
            yield index, None
        with self.when(self.gt(left, 0)):
            yield stop - left, left

    @contextmanager
    def when(self, *conditions: Reg) -> Iterator[None]:
        """Runs a block if all the conditions hold. They must be the same in every lane."""
        body = self._block
        for branch in [If(self.cast(condition, "bool")) for condition in conditions]:
            body.append(branch)
            body = branch.body
        with self.inside(body):
            yield

    @contextmanager
    def piece(self) -> Iterator[None]:
        """Marks code that may become a function, as its results and new arrays end with it."""
        if not self.in_pieces:
            yield
            return
        piece, earlier = Subroutine(), len(self.arrays)
        self._block.append(piece)
        with self.inside(piece.body):
            yield
        piece.arrays = self.arrays[earlier:]

    def call(self, name: str, *args: Operand) -> None:
        self.do("call", [self.integer(arg) for arg in args], function=name)

    # Memory

    def load(
        self, base: Reg, index: Operand, dtype: str, stride: int = 0, count: Operand | None = None
    ) -> Reg:
        """Element `index` from `base`, or with a stride, a vector that starts there."""
        args = [base, self.integer(index), *self._partial(count)]
        type: Type = "int" if dtype == "i64" else "real"
        return self.emit("load", args, type, stride > 0, dtype=dtype, stride=stride)

    def store(
        self,
        value: Operand,
        base: Reg,
        index: Operand,
        dtype: str,
        stride: int = 0,
        count: Operand | None = None,
    ) -> None:
        args = [self.cast(value, "real"), base, self.integer(index), *self._partial(count)]
        self.do("store", args, dtype=dtype, stride=stride)

    def _partial(self, count: Operand | None) -> list[Reg]:
        """The count as an argument, unless it is known to cover all the lanes."""
        known = count.known if isinstance(count, Reg) else count
        return [] if count is None or (known or 0) >= self.lanes else [self.integer(count)]

    # Arithmetic

    def apply(self, op: str, *operands: Operand) -> Reg:
        if op not in self.arithmetic:
            raise ValueError(f"kernels have no arithmetic operation {op!r}")
        conditions = []
        if op == "where":
            conditions, operands = [self.cast(operands[0], "bool")], operands[1:]
        integers = all(
            x.type == "int" if isinstance(x, Reg) else isinstance(x, int) for x in operands
        )
        args = [self.cast(x, "int" if integers else "real") for x in operands]
        if integers and (folded := self._fold(op, args)):
            return folded
        if not integers and (rule := self.maths.get(op) or _RULES.get(op)):
            return rule(self, *args)
        type, args = "bool" if op in COMPARISONS else args[0].type, conditions + args
        return self.emit(op, args, type, any(arg.vector for arg in args))

    def _fold(self, op: str, args: list[Reg]) -> Reg | None:
        """The result of integer arithmetic, if it needs no instruction."""
        known = [arg.known for arg in args]
        if op in _FOLDS and None not in known:
            return self.integer(_FOLDS[op](*known))
        if (op == "mul" and 0 in known) or (op == "mod" and known[1] == 1):
            return self.integer(0)
        if op in ("div", "mod") and known[0] == 0:
            return args[0]
        neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
        if neutral is not None and known[1] == neutral:
            return args[0]
        return args[1] if op in ("add", "mul") and known[0] == neutral else None

    def __getattr__(self, op: str) -> Callable[..., Reg]:
        if op not in self.arithmetic:
            raise AttributeError(f"kernels have no arithmetic operation {op!r}")
        return lambda *operands: self.apply(op, *operands)

    def reduce(self, op: str, value: Reg) -> Reg:
        return self.emit(f"reduce_{op}", [value], "real", False)

    def anywhere(self, condition: Reg) -> Reg:
        return self.emit("anywhere", [condition], "bool", False) if condition.vector else condition

    def count_from(self, n: Reg, vector: bool = False) -> Reg:
        if n.known is not None and not vector:
            return self.cast(n, "real")
        return self.emit("count_from", [n], "real", vector)

    def valid(self, count: Operand) -> Reg:
        return self.emit("valid", [self.integer(count)], "bool", True)

    def integer(self, value: Operand) -> Reg:
        return self.cast(value, "int")

    def cast(self, value: Operand, type: Type) -> Reg:
        """A comparison counts as 0 or 1, and anything but 0 is true."""
        if not isinstance(value, Reg):
            if type == "bool":
                return self.ne(float(value), 0.0)
            return Reg(self, "", type, known=float(value) if type == "real" else int(value))
        if value.type == type:
            return value
        if type == "bool":
            return self.ne(value, 0)
        if value.known is not None:
            return self.cast(value.known, type)
        one, zero = self.cast(1, type), self.cast(0, type)
        return self.emit("where", [self.cast(value, "bool"), one, zero], type, value.vector)

    def emit(self, op: str, args: list[Reg], type: Type, vector: bool, **attributes: Any) -> Reg:
        """Adds an instruction that has a result, unless that result is at hand already."""
        key = (op, *(arg.name or repr(arg.known) for arg in args))
        if key in self._results:
            return self._results[key]
        result = self._fresh(type, vector)
        self._append(Instruction(op, result, tuple(args), **attributes))
        if op in self.arithmetic or op == "valid":
            self._results[key] = result
        return result

    def do(self, op: str, args: Sequence[Operand], **attributes: Any) -> None:
        """Adds an instruction that has no result."""
        regs = tuple(arg if isinstance(arg, Reg) else self.integer(arg) for arg in args)
        self._append(Instruction(op, None, regs, **attributes))

    def _append(self, instruction: Instruction) -> None:
        if instruction.op not in self.arithmetic and instruction.op not in self.other_operations:
            raise ValueError(f"kernels have no operation {instruction.op!r}")
        self._block.append(instruction)

    def _fresh(self, type: Type, vector: bool) -> Reg:
        self._count += 1
        return Reg(self, f"{type[0]}{self._count}", type, vector)
