"""Makes one step program of a stack of layers, and takes the parameters' own work out of it."""

from collections.abc import Mapping
from dataclasses import replace

from stqla.graphs import postorder
from stqla.step.lower import Lowering, Randomness
from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Term, Value, m


class Stack:
    """The `program` of layers whose first input is the first output of the one below.

    Its parameters, states and noise have their layer's name in front, as in `l0.h`.
    """

    def __init__(self, layers: Mapping[str, Lowering]) -> None:
        bottom = next(iter(layers.values()))
        inputs = bottom.program.inputs[: len(bottom.cell.inputs)]
        self.draws: dict[Value, Randomness] = {}
        self.starts: dict[str, Value] = {}
        parameters: list[Value] = []
        states: dict[Value, Value] = {}
        below = inputs[0]
        for layer, lowering in layers.items():
            new = _renamed(lowering, layer, (below, *inputs[1:]))
            parameters += [new[value] for value in lowering.program.parameters]
            states |= {new[past]: new[value] for past, value in lowering.program.states.items()}
            self.draws |= {new[value]: draw for value, draw in lowering.draws.items()}
            self.starts |= {f"{layer}.{name}": new[v] for name, v in lowering.starts.items()}
            outputs = {name: new[value] for name, value in lowering.program.outputs.items()}
            below = next(iter(outputs.values()))
        self.program = Program("f32", (*inputs, *self.draws), (*parameters,), outputs, states)


def _renamed(lowering: Lowering, layer: str, inputs: tuple[Value, ...]) -> dict[Value, Value]:
    """What takes the place of each of a layer's values, when it reads these inputs."""
    program = lowering.program
    new = {own: m.view(given, own.axes) for own, given in zip(program.inputs, inputs, strict=False)}
    roots = *program.inputs, *program.parameters, *program.values, *lowering.starts.values()
    for value in postorder(roots, lambda value: value.args):
        if value.op not in ("input", "param", "past"):
            new[value] = rebuild(value, tuple(new[arg] for arg in value.args))
        elif value not in new:
            label = value.label._replace(name=f"{layer}.{value.label.name}")
            new[value] = replace(value, label=label)
    return new


class ConstantFolder:
    """Replaces each value that steps read, and that comes from parameters alone, with a parameter.

    `vectors` and `matrices` map those values to their parameters. Afterwards no product is
    transposed, and only products read a matrix.
    """

    def __init__(self) -> None:
        self.vectors: dict[Value, Value] = {}
        self.matrices: dict[Value, Value] = {}
        self._names: set[str] = set()

    def fold(self, program: Program) -> Program:
        def read(value: Value) -> Value:
            """Spreading costs a step nothing, and would only make the parameter larger."""
            if value.varies or value.op == "number":
                return value
            if value.op == "spread":
                return m.spread(read(value.args[0]), value.axes)
            return self._parameter(value, self.vectors)

        def plain(term: Term) -> Term:
            matrix = m.transpose(term.matrix) if term.transposed else term.matrix
            return Term(self._parameter(matrix, self.matrices), read(term.operand), False)

        def visit(value: Value, args: tuple[Value, ...]) -> Value:
            if not value.varies:
                return value
            if value.op == "matmul":
                return m.matmul([*map(plain, rebuild(value, args).terms)], value.axes, value.dtype)
            return rebuild(value, tuple(map(read, args)))

        new = program.rewritten(visit)
        outputs = {name: read(value) for name, value in new.outputs.items()}
        new = replace(new, outputs=outputs, states={p: read(v) for p, v in new.states.items()})
        return replace(new, parameters=tuple(v for v in new.values if v.op == "param"))

    def _parameter(self, value: Value, table: dict[Value, Value]) -> Value:
        """It is named after the first parameter that it comes from."""
        if value not in table:
            sources = (v.label.name for v in postorder([value], lambda v: v.args) if v.label.name)
            name = next(sources, "constant")
            name += f" {len(self._names)}" * (name in self._names)
            self._names.add(name)
            table[value] = Value("param", (), value.axes, value.dtype, label=Label("named", name))
        return table[value]
