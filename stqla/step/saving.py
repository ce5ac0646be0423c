"""Chooses what a forward run saves for the backward one, and in which precision."""

from stqla.analysis.classify import mixes
from stqla.graphs import reachable
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program
from stqla.step.value import INDEXING, PORTS, Value, m
from stqla.step.walks import is_dense

MOVES = (*INDEXING, "spread", "cast", "where", "past")  # These do no arithmetic.
# Backward must find exactly the arguments that these had in the forward run.
EXACTING = {
    # These jump, or their slopes do.
    *("lt", "le", "eq", "ne", "ge", "gt", "sign", "floor", "ceil", "round", "remainder"),
    *("relu", "abs", "max", "min", "clamp"),
    # Rounding could move an argument by a good part of a period, or up to a pole.
    *("sin", "cos", "tan", "sqrt", "rsqrt", "log", "log1p", "pow"),
    # These are saved exactly, and must agree with their arguments, as a mean must in a norm.
    *(name for name, primitive in PRIMITIVES.items() if primitive.mixes),
    *PORTS,
}


def saved_values(program: Program) -> dict[Value, Value]:
    """Each value that is saved, and the form in which it is written.

    Under bfloat16, that is a rounded copy of a product, or of a state that only products read.
    Forward itself goes on with the exact value. In float16 the copy alone might overflow.
    """
    saved = {value: value for value in _worth_saving(program)}
    if program.half != "bf16":
        return saved

    def sources_of(readers: list[Value]) -> set[Value]:
        """All that they are computed from, as far back as the last products."""
        first = [source for value in readers for source in program.sources(value)]
        return set(reachable(first, lambda v: () if v.op == "matmul" else program.sources(v)))

    exact = sources_of([value for value in program.values if value.op in EXACTING])
    computed = sources_of([value for value in program.values if value.op not in (*MOVES, "matmul")])
    for value in saved:
        is_factor = value.op == "past" and value not in computed
        if is_factor or (value.op == "matmul" and value not in exact):
            saved[value] = m.cast(m.copy(value), program.half)
    return saved


def _worth_saving(program: Program) -> list[Value]:
    """What mixes coordinates, and the states that no sweep can replay. Within a chunked loop only
    the outlets are saved, since a chunk does not compute a step's other values."""
    reads = [value.args[0] for value in program.values if value.op == "outlet"]
    enclosed = reachable(reads, lambda value: () if value.op == "inlet" else program.sources(value))
    loops = [loop.nodes for loop in program.separation.loops]
    dense = {value for loop in loops if is_dense(loop) for value in loop}

    def costly(value: Value) -> bool:
        if value.op == "past":
            return value.is_line or value in dense
        return value.op == "outlet" or (value.varies and mixes(value) and value not in enclosed)

    return list(filter(costly, program.values))
