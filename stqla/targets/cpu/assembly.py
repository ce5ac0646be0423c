"""Writes lines of LLVM assembly. An operand is a string that includes its type, as in `i64 %x`."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np


class Assembly:
    """The body of one function, whose vectors all have the same number of lanes."""

    def __init__(self, lanes: int, declarations: dict[str, str]) -> None:
        self.lanes = lanes
        self.declarations = declarations  # of the functions that the module calls, by name
        self.slots: list[str] = []  # These lines go first, or LLVM makes no registers of them.
        self.lines: list[str] = []
        self.label = "entry"  # of the block being written
        self._serial = count()

    def put(self, type: str, text: str) -> str:
        name = f"%t{next(self._serial)}"
        self.lines.append(f"  {text}" if type == "void" else f"  {name} = {text}")
        return f"{type} {name}"

    def on_stack(self, type: str) -> str:
        pointer = self.put("ptr", f"alloca {type}")
        self.slots.append(self.lines.pop())
        return pointer

    def labels(self, *names: str) -> list[str]:
        serial = next(self._serial)
        return [f"{name}{serial}" for name in names]

    def jump(self, branch: str, label: str) -> None:
        """Ends a block with the branch, and starts the one with the label."""
        self.lines += [f"  br {branch}", f"{label}:"]
        self.label = label

    def either(self, condition: str, usual: Callable[[], str], rare: Callable[[], str]) -> str:
        """Branches to what one of two functions writes, and gives its result."""
        *arms, after = self.labels("usual", "rare", "after")
        odds = '!prof !{!"branch_weights", i32 1000, i32 1}'
        self.jump(f"{condition}, label %{arms[0]}, label %{arms[1]}, {odds}", arms[0])
        results = []
        for write, following in ((usual, arms[1]), (rare, after)):
            result = write()
            results.append(f"[{bare(result)}, %{self.label}]")
            self.jump(f"label %{after}", following)
        type = type_of(result)
        return result if type == "void" else self.put(type, f"phi {type} {', '.join(results)}")

    def call(self, type: str, name: str, *operands: str, flags: str = "") -> str:
        self.declarations[name] = f"declare {type} @{name}({', '.join(map(type_of, operands))})"
        return self.put(type, f"call {flags}{type} @{name}({', '.join(operands)})")

    def binary(self, op: str, a: str, b: str | int | float) -> str:
        type = self.like(a, "i1") if "cmp" in op else type_of(a)
        return self.put(type, f"{op} {a}, {bare(self.matching(a, b))}")

    def select(self, condition: str, a: str | int, b: str) -> str:
        return self.put(type_of(b), f"select {condition}, {self.matching(b, a)}, {b}")

    def shuffle(self, order: Sequence[int], a: str, b: str | None = None) -> str:
        """The vector of some lanes of a and b, where those of b are numbered after a's."""
        type, b = f"<{len(order)} x {element_of(a)}>", b or f"{type_of(a)} poison"
        return self.put(type, f"shufflevector {a}, {b}, {vector_of('i32', order)}")

    def convert(self, op: str, x: str, element: str) -> str:
        return self.put(self.like(x, element), f"{op} {x} to {self.like(x, element)}")

    def like(self, x: str, element: str) -> str:
        """The type with x's shape and these elements."""
        return f"<{self.lanes} x {element}>" if x[0] == "<" else element

    def matching(self, x: str, value: str | int | float) -> str:
        """Makes a Python number into a constant of x's type."""
        if isinstance(value, str):
            return value
        return self.repeat(number(element_of(x), value), x[0] == "<")

    def repeat(self, scalar: str, vector: bool) -> str:
        if not vector:
            return scalar
        type = f"<{self.lanes} x {type_of(scalar)}>"
        if "%" not in scalar:
            return f"{type} splat ({scalar})"
        first = self.put(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.put(
            type, f"shufflevector {first}, {type} poison, <{self.lanes} x i32> zeroinitializer"
        )


def number(type: str, value: float) -> str:
    if type[0] == "i":
        return f"{type} {value}"
    if type == "float":
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    return f"{type} 0x{struct.pack('>d', value).hex().upper()}"


def vector_of(type: str, elements: Iterable[int]) -> str:
    items = [f"{type} {element}" for element in elements]
    return f"<{len(items)} x {type}> <{', '.join(items)}>"


def type_of(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.split()[0]


def element_of(operand: str) -> str:
    return type_of(operand).strip("<>").split()[-1]


def bare(operand: str) -> str:
    """An operand without its type."""
    return operand[len(type_of(operand)) + 1 :]


def suffix(type: str) -> str:
    """A type as the names of intrinsics spell it: `<4 x float>` is `v4f32`."""
    *lanes, element = type.strip("<>").split(" x ")
    return "".join(f"v{n}" for n in lanes) + {"float": "f32", "double": "f64"}.get(element, element)
