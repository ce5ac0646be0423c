"""Checks that a step program is well formed. Every pass must keep it so."""

from collections.abc import Iterator
from math import prod

from stqla.primitives import PRIMITIVES
from stqla.step.program import Program
from stqla.step.value import REDUCTIONS, Phase, Value, count, replaced, union


class MalformedProgram(Exception):
    """A fault of the compiler's, never of a cell's."""


def verify(program: Program) -> Program:
    declared = {*program.inputs, *program.parameters, *program.states}
    faults = []
    for index, value in enumerate(program.values):
        for holds, rule in _rules(program, value, declared):
            if not holds:
                faults.append(f"v{index} {value!r}: {rule}")
    for name, pasts in program.entries.items():
        if not _fills(pasts):
            faults.append(f"{name}: its states fill its tensor, oldest first")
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
        yield value.dtype == args[0].dtype, "a view keeps the dtype"
    elif op in ("slice", "join"):
        yield all(arg.dtype == value.dtype for arg in args), "the parts have the dtype of the whole"
        yield _has_parts(value), "a part has the axes of the whole, and lies within it"
    elif op == "index":
        yield len(axes) == 1, "an index has one axis"
    elif op == "total":
        yield all(set(arg.axes) == axes for arg in args), "it has the axes of each argument"
    elif op == "cast":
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
        elif primitive and primitive.ordered:
            yield _walks(value), "its arguments have the axes that it walks"
        else:
            yield axes == set(union(args)), "it has the axes of its arguments"


def _fills(pasts: list[Value]) -> bool:
    shape, lags = pasts[0].part.shape, [past.label.lag for past in pasts]
    alike = all(p.part.shape == shape and len(p.part.strides) == len(p.axes) for p in pasts)
    held = sum(past.label.length * count(past.axes) for past in pasts)
    return alike and held == lags[0] * prod(shape) and lags[0] == max(lags)


def _has_parts(value: Value) -> bool:
    whole, parts = (value, value.args) if value.op == "join" else (value.args[0], (value,))
    if len(value.along) != 1 or (axis := value.along[0]) not in whole.axes:
        return False
    spans = value.spans
    pairs = zip(parts, spans, strict=True)
    fit = all(part.axes == replaced(whole.axes, axis, own) for part, (_, own) in pairs)
    start, end = spans[0][0], spans[-1][0] + count(spans[-1][1])
    return fit and (end == axis.size if value.op == "join" else start >= 0 and end <= axis.size)


def _walks(value: Value) -> bool:
    along, axes = value.along, set(union(value.args))
    if not along or not set(along) <= set(value.args[0].axes):
        return False
    if value.op not in ("solve", "logdet"):
        return set(value.axes) == axes
    if len(along) != 2 or along[0].size != along[1].size:
        return False
    if value.op == "logdet":
        return set(value.axes) == axes - set(along)
    given = value.args[1].axes
    return along[0] in given and along[1] not in given and set(value.axes) == axes - {along[0]}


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
    shared, rest = divmod(count(left.axes), count([*blocks, rows]))
    return not rest and count(right.axes) == shared * count([*blocks, columns])
