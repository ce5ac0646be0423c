"""Derives a program's backward pass, which is another program."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from stqla.graphs import reachable
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program, rebuild
from stqla.step.value import REDUCTIONS, Label, Term, Value, m, stand_in


class Adjoint(NamedTuple):
    """The backward program, and how it relates to the forward one.

    It reads the forward inputs, the gradients of the forward outputs, and the values that are
    `saved` because they are costly to get again. It replays the other states from checkpoints,
    and recomputes the rest.
    """

    program: Program
    saved: dict[Value, Value]  # a forward value, and the input that stands for it


def differentiate(
    forward: Program, names: Collection[str], state_names: Collection[str]
) -> Adjoint:
    """The adjoint for the inputs and parameters with these names, and for these initial states."""
    names, leaves = set(names), (*forward.inputs, *forward.parameters)
    wanted = {value for value in leaves if value.label.name in names}
    wanted.update(past for past in forward.states if past.label.name in state_names)
    saved = {value: stand_in("input", "saved", value) for value in _worth_saving(forward)}
    known = forward.mapped(lambda value, args: saved.get(value) or rebuild(value, args))
    flow = _GradientFlow(forward, wanted, known)

    seeds = [
        Value("input", (), value.axes, value.dtype, label=Label("gradient", name))
        for name, value in forward.outputs.items()
    ]
    carried = {
        past: replace(past, label=past.label._replace(role="gradient"))
        for past in forward.states
        if past in flow.active
    }
    for seed, output in zip(seeds, forward.outputs.values(), strict=True):
        flow.send(seed, seed, output)
    for past, seed in carried.items():
        flow.send(seed, past, forward.states[past])
    for value in reversed(forward.values):
        flow.pull_back(value)

    def gradient(value: Value) -> Value:
        return m.conform(flow.received(value), value)

    outputs, gradients = (
        {value.label.name: gradient(value) for value in values if value in wanted}
        for values in (forward.inputs, forward.parameters)
    )
    states = {state: gradient(past) for past, state in carried.items()}

    replayable = {past: known[new] for past, new in forward.states.items() if past not in saved}
    nexts = replayable | states
    roots = [*outputs.values(), *gradients.values(), *states]
    needed = reachable(roots, lambda value: (nexts[value],) if value.op == "past" else value.args)
    replayed = {past: new for past, new in replayable.items() if past in needed}
    saved = {value: stand for value, stand in saved.items() if stand in needed}
    program = replace(
        forward,
        inputs=(*forward.inputs, *seeds, *saved.values()),
        outputs=outputs,
        states=states | replayed,
        gradients=gradients,
        replayed=frozenset(replayed),
    )
    return Adjoint(program, saved)


def _worth_saving(program: Program) -> list[Value]:
    """Products and reductions, and the states that only a product or a long wait gives back."""
    loops = [loop.nodes for loop in program.separation.loops]
    dense = {value for loop in loops if any(v.op == "matmul" for v in loop) for value in loop}

    def costly(value: Value) -> bool:
        if value.op == "past":
            return value.is_line or value in dense
        return value.varies and value.op in ("matmul", *REDUCTIONS)

    return list(filter(costly, program.values))


class _GradientFlow:
    """Gathers each value's gradient from its readers. `known` spells forward values for it."""

    def __init__(self, forward: Program, wanted: Collection[Value], known: dict[Value, Value]):
        self.known, self.zero = known, m.number(0, forward.real)
        readers = defaultdict(list)
        for value in forward.values:
            for source in forward.sources(value):
                readers[source].append(value)
        self.active = reachable(wanted, readers.__getitem__)
        # The parts of a gradient. Products are kept apart, to accumulate in one buffer.
        self.parts: dict[Value, list[Value]] = defaultdict(list)
        self.terms: dict[Value, list[Term]] = defaultdict(list)
        self.factors: dict[Value, list[Value]] = defaultdict(list)

    def received(self, value: Value) -> Value:
        products = []
        if terms := self.terms.get(value):
            products.append(m.matmul(terms, value.axes, value.dtype))
        if factors := self.factors.get(value):
            products.append(m.outer_total(factors, value))
        return reduce(m.add, products + self.parts[value] or [self.zero])

    def send(self, g: Value | None, reader: Value, to: Value) -> None:
        """Passes a gradient to an operand. A gradient is constant along axes that it lacks."""
        if g is None or to not in self.active:
            return
        extra = tuple(axis for axis in reader.axes + reader.over if axis not in to.axes)
        if constant := tuple(axis for axis in extra if axis not in g.axes):
            g = g * m.count(constant)
        if reader.varies and not to.varies:  # Its other axes are summed once, after the last step.
            g = m.total(g)
        self.parts[to].append(m.sum(g, over=extra))

    def pull_back(self, value: Value) -> None:
        """Passes a value's whole gradient on to its arguments."""
        if not (value.args and (self.parts[value] or value in self.terms or value in self.factors)):
            return
        g, known, first = self.received(value), self.known, value.args[0]
        if value.op == "matmul":
            g = m.spread(g, value.axes)
            for matrix, operand, transposed in value.terms:
                if operand in self.active:
                    self.terms[operand].append(Term(matrix, g, not transposed))
                if matrix in self.active:
                    self.factors[matrix] += [g, known[operand]][:: -1 if transposed else 1]
        elif value.op == "view":
            if first in self.active:
                self.parts[first].append(m.view(m.spread(g, value.axes), first.axes))
        elif value.op in ("spread", "cast"):
            self.send(g, value, first)
        elif rule := PRIMITIVES[value.op].grads:
            over = {"over": value.along or value.over} if PRIMITIVES[value.op].mixes else {}
            grads = rule(m, g, known[value], *(known[arg] for arg in value.args), **over)
            for arg, grad in zip(value.args, grads, strict=True):
                self.send(grad, value, arg)
