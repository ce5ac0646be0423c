"""Prints the kernel IR as C, with nested expressions.

A vector has as many lanes as the machine that the file is built for, so no kernel here knows how
many. Each elementary function becomes a call of a helper, which is printed from the same rule that
the CPU's kernels spell out.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from stqla.codegen.kernel import For, If, Instruction, Kernel, Operand, Reg, Statement
from stqla.codegen.maths import MATHS
from stqla.primitives import PRIMITIVES
from stqla.targets.c.text import block, literal

RULES = {name: record.kernel for name, record in PRIMITIVES.items() if record.kernel} | MATHS
LONGEST_OPERAND = 72  # in characters. A longer one gets a variable.

CHOICE, COMPARISON, SUM, PRODUCT, SIGNED, ATOM = range(6)  # how tightly an expression binds
_OPERATORS = {
    **{op: (PRIMITIVES[op].symbol, COMPARISON) for op in ("lt", "le", "eq", "ne", "ge", "gt")},
    **{"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)},
}
_SCALAR_CALLS = {"abs": "fabsf", "sqrt": "sqrtf", "copysign": "copysignf"}
_VECTOR_CALLS = {"abs": "magnitude", "sqrt": "root", "copysign": "with_sign", "fma": "madd"}


class CKernel(Kernel):
    """Besides the usual instructions it has "text", whose `function` is C with a `{}` for each
    argument."""

    other_operations = Kernel.other_operations | {"text"}

    def __init__(self) -> None:
        super().__init__("", "f32", lanes=0, maths={op: partial(_call_helper, op) for op in RULES})
        self.names: dict[Reg, str] = {}  # of the results that deserve a variable
        self._ranked: dict[Operand, list[object]] = {}  # each comparison's larger and smaller side

    def apply(self, op: str, *operands: Operand) -> Reg:
        if op == "eq" and operands[0] is operands[1]:  # Clang's -ffast-math would make it true.
            return self.le(operands[0], inf)
        result = super().apply(op, *operands)
        if op in ("lt", "gt"):
            self._ranked[result] = [*map(_identity, operands if op == "gt" else operands[::-1])]
        elif op == "where" and result.vector:
            # A choice between the two vectors that its condition compares is one instruction.
            ranked, choices = self._ranked.get(operands[0]), [*map(_identity, operands[1:])]
            if ranked in (choices, choices[::-1]):
                call = "larger({}, {})" if ranked == choices else "smaller({}, {})"
                return self.expression(call, *map(self.splat, operands[1:]), vector=True)
        return result

    def expression(self, text: str, *args: Reg, vector: bool = False) -> Reg:
        return self.emit("text", [*args], "real", vector, function=text)

    def statement(self, text: str, *args: Operand) -> None:
        self.do("text", args, function=text)

    def write(self, *lines: str) -> None:
        """Adds lines of C as they are."""
        for line in lines:
            self.statement(line.replace("{", "{{").replace("}", "}}"))

    def symbol(self, text: str) -> Reg:
        """An integer that only the C compiler knows."""
        return Reg(self, text, "int")

    def splat(self, value: Operand) -> Reg:
        value = self.cast(value, "real")
        return value if value.vector else self.expression("splat({})", value, vector=True)


def _identity(operand: Operand) -> object:
    """Equal for two operands that are sure to have the same bits."""
    known = operand.known if isinstance(operand, Reg) else operand
    return operand if known is None else repr(float(known))


def _call_helper(op: str, k: Kernel, *args: Reg) -> Reg:
    vector = any(arg.vector for arg in args)
    return k.emit(op, [*args], "real", vector, function=f"{op}_{'v' if vector else 's'}")


def helper(op: str, vector: bool) -> list[str]:
    """The definition of `op_v` for vectors, or of `op_s` for scalars."""
    k, type = CKernel(), "vec" if vector else "float"
    arity = PRIMITIVES[op].arity if op in PRIMITIVES else 2
    args = [Reg(k, name, "real", vector) for name in "xyz"[:arity]]
    if op in MATHS and not vector:  # These rules are written for vectors.
        result = k.expression("first({})", k.apply(op, *map(k.splat, args)))
    else:
        result = RULES[op](k, *args)
    k.statement("return {};", k.cast(result, "real"))
    parameters = ", ".join(f"{type} {arg.name}" for arg in args)
    head = f"INLINE {type} {op}_{'v' if vector else 's'}({parameters})"
    return block(head, CPrinter(k, exact=True).lines())


class _Spelling(NamedTuple):
    text: str
    binding: int = ATOM


class CPrinter:
    """With `exact`, a product that several sums read is kept from being fused into them, since the
    rules that recover a rounding error need it rounded."""

    def __init__(self, k: CKernel, exact: bool = False) -> None:
        self.k, self.exact = k, exact
        self.read_arrays = {each.array for each in _instructions(k.body) if each.op == "get"}
        self.uses, self.uses_in_sums = Counter[Reg](), Counter[Reg]()
        self.nested: set[Reg] = set()  # results that are spelled where they are used
        self.spellings: dict[Reg, _Spelling] = {}
        self.serials = count(1)  # for the variables that have no name of their own

    def lines(self) -> list[str]:
        declarations = [
            f"{'vec' if array.vector else 'float'} {array.name}{_subscript(array.size)};"
            for array in self.k.arrays
            if array in self.read_arrays
        ]
        return declarations + self._block(self._live(self.k.body))

    def _live(self, body: Sequence[Statement]) -> list[Statement]:
        """Drops what nothing reads, of which C compilers would warn, and counts the uses.

        A result with one use is nested in it, unless memory may change between the two.
        """
        kept: list[Statement] = []
        near: set[Reg] = set()  # what is read before memory next changes
        for each in reversed(body):
            if isinstance(each, For | If):
                each.body = self._live(each.body)
                args = [each.condition] if isinstance(each, If) else [each.start, each.stop]
                near = set(args)
            else:
                assert isinstance(each, Instruction)
                result, args = each.result, [*each.args]
                if self._is_dead(each):
                    continue
                if result and (result.type == "int" or (self.uses[result] == 1 and result in near)):
                    self.nested.add(result)
                near = near.union(args) if result else set(args)
                self.uses_in_sums.update(args if each.op in ("add", "sub", "neg") else ())
            self.uses.update(args)
            kept.append(each)
        return kept[::-1]

    def _is_dead(self, instruction: Instruction) -> bool:
        if instruction.result:
            return not self.uses[instruction.result]
        return instruction.op == "set" and instruction.array not in self.read_arrays

    def _block(self, body: Sequence[Statement]) -> list[str]:
        lines = []
        for each in body:
            if isinstance(each, For):
                i, step = self._text(each.index), self._text(each.step)
                start, stop = self._text(each.start), self._text(each.stop)
                advance = f"{i}++" if step == "1" else f"{i} += {step}"
                head = f"for (int {i} = {start}; {i} < {stop}; {advance})"
                lines += block(head, self._block(each.body))
            elif isinstance(each, If):
                lines += block(f"if ({self._text(each.condition)})", self._block(each.body))
            elif isinstance(each, Instruction) and each.result:
                lines += self._define(each, each.result)
            elif isinstance(each, Instruction):
                lines.append(self._spell(each).text)
        return lines

    def _define(self, instruction: Instruction, result: Reg) -> list[str]:
        """The line that gives a result its variable, unless it is nested."""
        spelling, name = self._spell(instruction), self.k.names.get(result)
        if self.exact and instruction.op == "mul" and self.uses_in_sums[result] > 1:
            spelling = _Spelling(f"rounded({spelling.text})")
        is_short = len(spelling.text) <= LONGEST_OPERAND or result.type == "int"
        if result in self.nested and is_short and not name:
            self.spellings[result] = spelling
            return []
        name = name or f"v{next(self.serials)}"
        self.spellings[result] = _Spelling(name)
        types = ("int", "mask") if result.type == "bool" else ("float", "vec")
        return [f"{types[result.vector]} {name} = {spelling.text};"]

    def _text(self, reg: Reg, binding: int = CHOICE, vector: bool = False) -> str:
        """In parentheses unless it binds that tightly, and as a vector if one is needed."""
        if reg.known is None:
            text, own = self.spellings.get(reg) or _Spelling(reg.name)
        else:
            text = literal(reg.known) if reg.type == "real" else str(reg.known)
            text = text.replace("INFINITY", "infinite()").replace("NAN", "not_a_number()")
            own = SIGNED if text.startswith("-") else ATOM
        if vector and not reg.vector:
            return f"splat({text})"
        return text if own >= binding else f"({text})"

    def _spell(self, instruction: Instruction) -> _Spelling:
        op, args, text = instruction.op, instruction.args, self._text
        vector = any(arg.vector for arg in args)
        if op == "text":
            return _Spelling(instruction.function.format(*map(text, args)))
        if array := instruction.array:
            element = array.name + _subscript(array.size, text(args[-1]))
            stored = f" = {text(args[0], vector=array.vector)};" if op == "set" else ""
            return _Spelling(element + stored)
        if op in _OPERATORS:
            symbol, binding = _OPERATORS[op]
            left, right = text(args[0], max(binding, SUM)), text(args[1], binding + 1)
            return _Spelling(f"{left} {symbol} {right}", binding)
        if op == "neg":
            return _Spelling(f"-{text(args[0], ATOM)}", SIGNED)
        if op == "fma" and not vector:
            a, b, c = text(args[0], PRODUCT), text(args[1], SIGNED), text(args[2], PRODUCT)
            return _Spelling(f"{a} * {b} + {c}", SUM)
        if op == "count_from":
            return _Spelling(f"(float){text(args[0], ATOM)}", SIGNED)
        operands = [text(arg, COMPARISON, vector) for arg in args]
        if op == "where" and not args[0].vector:
            return _Spelling(f"{text(args[0], COMPARISON)} ? {' : '.join(operands[1:])}", CHOICE)
        if op in RULES and not instruction.function:  # A helper leaves it to the C library.
            function, operands = f"each_lane{len(args)}", [f"{op}f", *operands]
        else:
            calls = _VECTOR_CALLS | {"where": "pick"} if vector else _SCALAR_CALLS
            function = instruction.function or calls.get(op, op)
        return _Spelling(f"{function}({', '.join(operands)})")


def _subscript(size: int, index: str = "") -> str:
    """An array of one element is a variable."""
    return f"[{index or size}]" if size > 1 else ""


def _instructions(body: Sequence[Statement]) -> Iterator[Instruction]:
    for each in body:
        yield from [each] if isinstance(each, Instruction) else _instructions(each.body)
