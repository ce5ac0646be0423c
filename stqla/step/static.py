"""Takes the work that reads only static inputs and parameters off the steps.

That work becomes a *prelude*: a program with no state, which runs for one step. The main program
reads what the prelude gives as *held* inputs, which are sequences with a stride of 0 in time. So
the back ends need know nothing of static inputs.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Value, m

HELD = "#held"  # starts the name of each held input


def cut(program: Program, statics: Collection[str]) -> tuple[Program, Program]:
    """The prelude and the main program. Both take all the parameters.

    The prelude takes the static inputs. The main program takes the other inputs, and then the
    prelude's outputs.
    """
    given = [v for v in program.inputs if v.label.role == "named" and v.label.name in statics]
    program = _split_products(program, _static_values(program, given))
    static = _static_values(program, given)
    held: dict[Value, Value] = {}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value not in static:
            return rebuild(value, args)
        # These cost a step nothing, whereas the prelude would have to write their results out.
        if value.op == "spread":
            return m.spread(args[0], value.axes)
        if value.op == "cast":
            return m.cast(args[0], value.dtype)
        label = Label("named", f"{HELD}{len(held)}")
        held[value] = Value("input", (), value.axes, program.real, label=label)
        return held[value]

    main = program.rewritten(visit)
    read = set(main.values)
    held = {value: leaf for value, leaf in held.items() if leaf in read}
    outputs = {leaf.label.name: m.cast(value, program.real) for value, leaf in held.items()}
    others = [value for value in program.inputs if value not in given]
    return (
        replace(program, inputs=tuple(given), outputs=outputs, states={}),
        replace(main, inputs=(*others, *held.values())),
    )


def add_up_held(adjoint: Program) -> Program:
    """Makes the gradient of each held input a state that adds it up, from 0, over the steps."""
    outputs, states = dict(adjoint.outputs), dict(adjoint.states)
    for name, gradient in adjoint.outputs.items():
        if name.startswith(HELD):
            total = Value("past", (), gradient.axes, adjoint.real, label=Label("gradient", name, 1))
            states[total] = m.conform(total + outputs.pop(name), total)
    return replace(adjoint, outputs=outputs, states=states)


def _static_values(program: Program, given: list[Value]) -> set[Value]:
    """The values that differ from row to row, and not from step to step."""
    static = set(given)
    for value in program.values:
        varying = [arg for arg in value.args if arg.varies]
        if varying and static.issuperset(varying):
            static.add(value)
    return static


def _split_products(program: Program, static: set[Value]) -> Program:
    """Makes `W @ x + U @ s` two products again, if only `s` is static."""

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        new = rebuild(value, args)
        if value.op != "matmul":
            return new
        pairs = [*zip(new.terms, value.terms, strict=True)]
        stepped = [term for term, old in pairs if old.operand not in static]
        once = [term for term, old in pairs if old.operand in static]
        products = (m.matmul(terms, value.axes, value.dtype) for terms in (stepped, once) if terms)
        return reduce(m.add, products)

    return program.rewritten(visit)
