"""Takes the work that reads only static inputs and parameters off the steps.

That work becomes a *prelude*: a program with no state, which runs for one step. The main program
reads what the prelude gives as *held* inputs, which are sequences with a stride of 0 in time. So
the back ends need know nothing of static inputs.
"""

from collections.abc import Collection
from dataclasses import replace

from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Value, m

HELD = "#held"  # The name of each held input starts so.


def cut(program: Program, statics: Collection[str]) -> tuple[Program, Program]:
    """The prelude and the main program. Both take all the parameters.

    The prelude takes the static inputs. The main program takes the other inputs, and then the
    prelude's outputs.
    """
    given = [v for v in program.inputs if v.label.role == "named" and v.label.name in statics]
    program = _part_products(program, _still(program, given))
    still = _still(program, given)
    held: dict[Value, Value] = {}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value not in still:
            return rebuild(value, args)
        # A step spreads and casts for nothing, where the prelude would write the result out.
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


def _still(program: Program, given: list[Value]) -> set[Value]:
    """The values that differ from row to row, and not from step to step."""
    still = set(given)
    for value in program.values:
        varying = [arg for arg in value.args if arg.varies]
        if varying and still.issuperset(varying):
            still.add(value)
    return still


def _part_products(program: Program, still: set[Value]) -> Program:
    """Makes `W @ x + U @ s` two products again, if only `s` is still."""

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        new = rebuild(value, args)
        if value.op != "matmul":
            return new
        pairs = [*zip(new.terms, value.terms, strict=True)]
        groups = ([t for t, old in pairs if (old.operand in still) is k] for k in (False, True))
        first, *rest = (m.matmul(terms, value.axes, value.dtype) for terms in groups if terms)
        return first + rest[0] if rest else first

    return program.rewritten(visit)
