"""Rewrites from one step program to another."""

from collections import Counter
from collections.abc import Callable
from functools import reduce

from stqla.step.program import Program, Term, Value

Visit = Callable[[Value, list[Value]], Value]


def rebuild(value: Value, args: list[Value]) -> Value:
    """The same instruction on other arguments."""
    return value.m.make(value.op, args, value.axes, value.data)


def rewrite(program: Program, visit: Visit) -> dict[Value, Value]:
    """Maps each value to `visit(value, its mapped arguments)`."""
    new: dict[Value, Value] = {}
    for value in program.values:
        new[value] = visit(value, [new[arg] for arg in value.args])
    return new


def rewritten(program: Program, visit: Visit, *more_inputs: Value) -> Program:
    """The program with each value replaced as `rewrite` maps it."""
    m, new = program.m, rewrite(program, visit)
    outputs = tuple(m.spread(new[value], value.axes) for value in program.outputs)
    states = {past: m.spread(new[value], value.axes) for past, value in program.states.items()}
    return Program(m, program.inputs + more_inputs, outputs, states)


def gather_products(program: Program) -> Program:
    """Makes each sum of matrix products one `linear`, so that they accumulate in one buffer."""
    m = program.m
    uses = Counter(source for value in program.values for source in program.sources(value))
    uses.update(program.outputs)
    sums: dict[Value, tuple[list[Term], list[Value]]] = {}

    def visit(value: Value, args: list[Value]) -> Value:
        plain = rebuild(value, args)
        if value.op == "linear" and value.varies:
            sums[value] = plain.terms, []
        if value.op != "add":
            return plain
        terms: list[Term] = []
        others: list[Value] = []
        for old, new in zip(value.args, args, strict=True):
            opens = old in sums and uses[old] == 1 and old.axes == value.axes
            its_terms, its_others = sums[old] if opens else ([], [new])
            terms += its_terms
            others += its_others
        if not terms:
            return plain
        sums[value] = terms, others
        return reduce(m.add, others, m.linear(terms))

    return rewritten(program, visit)


def restart(program: Program, reset: Value, starts: dict[Value, Value]) -> Program:
    """Where `reset` is set, each state reads as its start. A select lets no NaN or gradient by."""

    def visit(value: Value, args: list[Value]) -> Value:
        if value in starts:
            return program.m.where(reset, starts[value], value)
        return rebuild(value, args)

    return rewritten(program, visit, reset)


def mask_padding(program: Program, live: Value) -> Program:
    """Where `live` is 0, outputs are 0 and states keep their values.

    A dead step may compute anything, NaN included, and 0 × NaN is NaN. So a select guards each
    place where a step meets the others: inputs, states, weights and both ends of a product.
    """
    m = program.m
    guarded = {*program.weights, *program.states, *(v for v in program.inputs if v.data[0] != "#")}

    def guard(value: Value) -> Value:
        done = value.op == "matrix" or (value.op == "where" and value.args[0] is live)
        return value if done else m.where(live, value, 0)

    def visit(value: Value, args: list[Value]) -> Value:
        if not value.varies:
            return value
        if value.op == "linear":
            return guard(rebuild(value, [guard(arg) for arg in args]))
        pairs = zip(value.args, args, strict=True)
        return rebuild(value, [guard(new) if old in guarded else new for old, new in pairs])

    new = rewrite(program, visit)
    outputs = tuple(guard(new[value]) for value in program.outputs)
    states = {past: m.where(live, new[value], past) for past, value in program.states.items()}
    return Program(m, (*program.inputs, live), outputs, states)
