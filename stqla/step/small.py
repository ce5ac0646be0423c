"""Spells out the products of very small matrices, so that their loops fit in one sweep."""

from functools import reduce

from stqla.step.program import Program, rebuild
from stqla.step.value import Value, m
from stqla.step.walks import FEW_LANES, covered, walked


def spell_out_products(program: Program) -> Program:
    """Applies where a loop transposes or inverts such matrices, as a Kalman filter's does. Its
    work is in scalar registers then, and a product would send each step through memory."""
    loops = [loop.nodes for loop in program.separation.loops if all(map(_is_small, loop.nodes))]
    looped = {value for loop in loops for value in loop}
    if not any(map(walked, looped)):
        return program

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        new = rebuild(value, args)
        if value.op != "matmul" or value not in looped:
            return new
        small = [term for term in new.terms if _is_small(term.matrix)]
        rest = [term for term in new.terms if term not in small]
        parts = [m.summed_product(term, value.axes) for term in small]
        parts += [m.matmul(rest, value.axes, value.dtype)] if rest else []
        return m.cast(reduce(m.add, parts), value.dtype)

    return program.rewritten(visit)


def _is_small(value: Value) -> bool:
    return all(axis.size < FEW_LANES for axis in covered(value))
