"""Checks that a step program is well formed. Every pass must keep it so."""

from collections.abc import Iterator

from stqla.primitives import PRIMITIVES
from stqla.step.program import Program
from stqla.step.value import REDUCTIONS, Phase, Value, count, union


class MalformedProgram(Exception):
    """A fault of the compiler's, never of a cell's."""


def verify(program: Program) -> Program:
    declared = {*program.inputs, *program.parameters, *program.states}
    faults = []
    for index, value in enumerate(program.values):
        for holds, rule in _rules(program, value, declared):
            if not holds:
                faults.append(f"v{index} {value!r}: {rule}")
    if faults:
        raise MalformedProgram("\n".join([*faults, str(program)]))
    return program


def _rules(program: Program, value: Value, declared: set[Value]) -> Iterator[tuple[bool, str]]:
    op, args, axes = value.op, value.args, set(value.axes)
    yield len({axis.name for axis in value.axes}) == len(value.axes), "no axis comes twice"
    late = any(arg.phase is Phase.AFTER for arg in args)
    yield not (late and any(arg.varies for arg in args)), "no step reads a total"

    if op in ("input", "param", "past"):
        yield value in declared, "the program declares what it reads"
        if new := program.states.get(value):
            yield (new.axes, new.dtype) == (value.axes, program.real), "a state keeps its type"
    elif op == "spread":
        yield axes >= set(args[0].axes), "a spread drops no axis"
    elif op == "view":
        yield count(axes) == count(args[0].axes), "a view keeps the number of entries"
    elif op in ("cast", "total"):
        yield value.axes == args[0].axes, "it keeps its argument's axes"
    elif op in ("matmul", "outer_total"):
        yield all(arg.dtype == value.dtype for arg in args), "its factors have its dtype"
        yield all(_fits(*each) for each in _products(value)), "a matrix fits both of its ends"
    elif op != "number":
        primitive = PRIMITIVES.get(op)
        known = primitive is not None and not primitive.define and primitive.arity == len(args)
        yield known, "it is a primitive, with that many arguments"
        yield value.dtype == program.real, "arithmetic is in the program's dtype"
        if op in REDUCTIONS:
            yield axes < set(union(args)), "a reduction removes axes, and adds none"
        else:
            yield axes == set(union(args)), "it has the axes of its arguments"


def _products(value: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Each matrix, with what lies along its rows and what lies along its columns."""
    if value.op == "outer_total":
        yield from ((value, u, v) for u, v in zip(value.args[::2], value.args[1::2], strict=True))
    for matrix, operand, transposed in value.terms:
        yield (matrix, operand, value) if transposed else (matrix, value, operand)


def _fits(matrix: Value, left: Value, right: Value) -> bool:
    if matrix.varies or len(matrix.axes) not in (2, 3):
        return False
    *blocks, rows, columns = matrix.axes
    return (count(left.axes), count(right.axes)) == (
        count([*blocks, rows]),
        count([*blocks, columns]),
    )
