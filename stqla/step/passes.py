"""The short passes: sums of products, the precision of products, resets and lengths."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from stqla.step.program import Program, rebuild
from stqla.step.value import PAIR, DType, Label, Term, Value, m

LIVE = Value("input", (), (), "bool", label=Label("live"))  # true within a row's length
RESET = Value("input", (), (), "bool", label=Label("reset"))  # true where a new sequence starts


def gather_products(program: Program) -> Program:
    """Makes each sum of matrix products one `matmul`, so that they accumulate in one buffer."""
    uses = Counter(source for value in program.values for source in program.sources(value))
    uses.update(program.outputs.values())
    sums: dict[Value, tuple[list[Term], list[Value]]] = {}  # each one's products and other terms

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        plain = rebuild(value, args)
        if value.op == "view" and args[0].op == "matmul" and uses[value.args[0]] == 1:
            plain = replace(args[0], axes=value.axes)  # A product takes any axes of its size.
        if plain.op == "matmul" and value.op in ("matmul", "view"):
            sums[value] = plain.terms, []
        if value.op != "add":
            return plain
        terms: list[Term] = []
        others: list[Value] = []
        for old, new in zip(value.args, args, strict=True):
            absorbed = old in sums and uses[old] == 1 and old.axes == value.axes
            its_terms, its_others = sums[old] if absorbed else ([], [new])
            terms += its_terms
            others += its_others
        if not terms:
            return plain
        sums[value] = terms, others
        return reduce(m.add, others, m.matmul(terms, value.axes, terms[0].matrix.dtype))

    return program.rewritten(visit)


def round_products(program: Program, dtype: DType) -> Program:
    """Makes `dtype` the one to which the factors of every matrix product are rounded."""

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        return rebuild(replace(value, dtype=dtype) if value.op == "matmul" else value, args)

    return program.rewritten(visit)


def widen_products(program: Program) -> Program:
    """Holds the factors and results of products in full precision, and notes what they were."""
    products = (value.dtype for value in program.values if value.op == "matmul")
    half = next((dtype for dtype in products if dtype in ("f16", "bf16")), program.half)
    return replace(round_products(program, program.real), half=half)


def restart(program: Program, starts: Mapping[str, Value]) -> Program:
    """Where RESET is set, each state reads as its start. A select passes on no NaN or gradient.

    Emptying a delay line would cost as much as its length. So it reads as its start until it has
    filled again, which one more input tells: the age, or the steps since the last reset.
    """
    age = Value("input", (), (), program.real, label=Label("age"))

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value.op != "past":
            return rebuild(value, args)
        fresh = m.lt(age, value.label.length) if value.is_line else RESET
        start = starts[value.label.name]
        if PAIR in start.axes:  # The state is the real or the imaginary part.
            start = m.slice(start, PAIR, value.part.offset, ())
            start = start.args[0] if start.op == "spread" else start
        return m.where(fresh, start, value)

    has_lines = any(past.is_line for past in program.states)
    return program.rewritten(visit, *([age, RESET] if has_lines else [RESET]))


def mask_padding(program: Program) -> Program:
    """Where LIVE is not set, outputs are 0 and states keep their values.

    Such a step may compute anything, NaN included, and 0 × NaN is NaN. So a select guards each
    place where a step meets the others: inputs, states, weights and both ends of a product.
    """
    named = [value for value in program.inputs if value.label.role == "named"]
    shared = {*program.weights, *program.states, *named}

    def is_guard(value: Value) -> bool:
        return value.op == "where" and value.args[0] == LIVE

    def guard(value: Value) -> Value:
        value = value.args[0] if value.op == "cast" else value
        return value if is_guard(value) else m.where(LIVE, value, 0)

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if not value.varies:
            return value
        if value.op == "matmul":  # Its matrices need no guard, since their other factors have one.
            return guard(rebuild(value, tuple(guard(a) if a.varies else a for a in args)))
        pairs = zip(value.args, args, strict=True)
        args = tuple(guard(new) if old in shared else new for old, new in pairs)
        if value.op in ("view", "slice") and is_guard(args[0]):  # So it stays an alias of memory.
            return guard(rebuild(value, (args[0].args[1],)))
        return rebuild(value, args)

    new = program.mapped(visit)
    outputs = {name: m.conform(guard(new[value]), value) for name, value in program.outputs.items()}
    # A delay line does not advance past a row's length, so it needs no old value.
    states = {
        past: m.where(LIVE, new[value], 0 if past.is_line else past)
        for past, value in program.states.items()
    }
    return replace(program, inputs=(*program.inputs, LIVE), outputs=outputs, states=states)
