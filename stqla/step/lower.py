"""Turns a cell into a step program: delays become states, and options become inputs."""

from collections import Counter
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from stqla.ir.cell import Binding, Cell
from stqla.ir.nodes import Typed
from stqla.step.program import Builder, Matrix, Program, Value
from stqla.step.rewrite import gather_products, mask_padding, restart

# No name in a cell starts with "#".
LIVE, RESET = "#live", "#reset"


class Options(NamedTuple):
    """What a call asks for, beyond the cell. Each choice gives its own program."""

    lengths: bool = False  # adds the scalar input LIVE: 1 within a row's length, else 0
    reset: bool = False  # adds the scalar input RESET: 1 where a step starts a new sequence
    training: bool = False  # adds an input for the mask of each `dropout`
    trace: bool = False  # outputs every equation, in the order of `Lowered.outputs`


@dataclass(frozen=True)
class Lowered:
    """A layer's program, and what its caller needs to feed it.

    The program's inputs are the cell's, then the dropout masks, then RESET, then LIVE. Its states
    come name by name, oldest first, and its outputs have the axes that the cell gives them.
    If there are `taps`, they come before the inputs, and each name with state after the outputs.
    """

    program: Program
    outputs: tuple[str, ...]
    inits: dict[str, Value]  # for each name with state, its value before the first step
    masks: dict[Value, Value]  # each mask, and its rate p: it is 0 that often, else 1 / (1 - p)
    oldest: dict[str, Value]  # for each name with state, what its longest delay reads
    taps: tuple[Value, ...]  # the long delays, as inputs whose data is (name, lag)


def lower(cell: Cell, binding: Binding, options: Options, longest: float = inf) -> Lowered:
    """A delay of more than `longest` steps takes no states: the caller supplies what it reads."""
    m = Builder(binding.sizes)
    made: dict[Typed, Value] = {}
    masks: dict[Value, Value] = {}
    depths: dict[str, int] = {}
    near: Counter[str] = Counter()  # the steps that are states
    taps: dict[Value, None] = {}

    def past(name: str, lag: int) -> Value:
        return m.make("past", (), cell.values[name].axes, (name, lag))

    def convert(node: Typed) -> Value:
        if node.op == "delay":
            lag = int(binding.consts[node.steps]) if isinstance(node.steps, str) else node.steps
            depths[node.name] = max(lag, depths.get(node.name, 0))
            if lag > longest:
                taps[tap := m.make("input", (), past(node.name, lag).axes, (node.name, lag))] = None
                return tap
            near[node.name] = max(lag, near[node.name])
            return past(node.name, lag)
        args = [made[arg] for arg in cell.reads[node]]
        match node.op:
            case "input" | "param":
                return m.make(node.op, (), node.axes, node.name)
            case "number":
                return m.number(node.value)
            case "const":
                return m.number(binding.consts[node.name])
            case "size":
                return m.number(binding.sizes[node.name])
            case "equation":
                return args[0]
            case "matmul":
                p = cell.params[node.name]
                matrix = Matrix(p.name, p.axes, p.source or (), p.per, p.symmetric)
                return m.linear([(m.make("matrix", (), (), matrix), args[0], node.transposed)])
            case "dropout" if options.training:
                mask = m.make("input", (), node.axes, f"#mask{len(masks)}")
                masks[mask] = args[1]
                return args[0] * mask
            case "dropout":
                return args[0]
        return m.apply(node.op, *args, over=node.over)

    for node in cell.reads:
        value = convert(node)
        # The order of the axes is settled where a value is stored, not before.
        made[node] = value if set(value.axes) == set(node.axes) else m.spread(value, node.axes)

    def named(name: str) -> Value:
        return m.spread(made[cell.values[name]], cell.values[name].axes)

    states, inits = {}, {}
    for name in sorted(depths, key=lambda name: cell.position[cell.values[name]]):
        init = made[cell.inits[name].expr] if name in cell.inits else m.number(0)
        inits[name] = init if init.op == "number" else m.spread(init, named(name).axes)
        for lag in range(near[name], 0, -1):
            states[past(name, lag)] = past(name, lag - 1) if lag > 1 else named(name)

    equations = [name for name in cell.values if name not in cell.inputs]
    outputs = tuple(equations if options.trace else cell.outputs)
    inputs = [m.make("input", (), axes, name) for name, axes in cell.inputs.items()]
    results = tuple(map(named, (*outputs, *inits) if taps else outputs))
    program = gather_products(Program(m, (*taps, *inputs, *masks), results, states))
    if options.reset:
        starts = {state: inits[state.data[0]] for state in states}
        program = restart(program, m.make("input", (), (), RESET), starts)
    if options.lengths:
        program = mask_padding(program, m.make("input", (), (), LIVE))
    oldest = {name: past(name, depths[name]) for name in inits}
    return Lowered(program, outputs, inits, masks, oldest, tuple(taps))
