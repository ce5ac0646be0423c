"""Derives a program's backward pass, which is another program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from stqla.graphs import reachable
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program, Term, Value
from stqla.step.rewrite import rebuild, rewrite


@dataclass(frozen=True)
class Adjoint:
    """The backward program, and how it relates to the forward one.

    Its inputs are the forward inputs, then the gradients of the forward outputs. Products, sums
    and the states of dense loops are costly to get again, so it reads them as `saved`. It replays
    the other states from checkpoints, and recomputes the rest.
    """

    program: Program
    saved: dict[Value, Value]  # a forward value, and the input that stands for it
    input_gradients: list[Value]  # its outputs, but for the weights' gradients


def differentiate(forward: Program, wanted: Sequence[Value]) -> Adjoint:
    """The adjoint for the wanted inputs, weights and initial states."""
    m = forward.m
    saved = {v: m.make("input", (), v.axes, ("saved", v.id)) for v in _worth_saving(forward)}
    known = rewrite(forward, lambda value, args: saved.get(value) or rebuild(value, args))
    active = _downstream(forward, wanted)

    parts: dict[Value, list[Value]] = defaultdict(list)
    products: dict[Value, list[Term]] = defaultdict(list)
    totals: list[Value] = []

    def send(g: Value | None, result: Value, to: Value) -> None:
        """Passes a gradient to an operand. A gradient is constant along axes that it lacks."""
        if g is None or to not in active:
            return
        extra = tuple(axis for axis in result.axes if axis not in to.axes)
        if constant := tuple(axis for axis in extra if axis not in g.axes):
            g = g * m.count(constant)
        if to.varies:
            parts[to].append(m.sum(g, over=extra))
        else:  # Its other axes are summed along with the rows, once, after the last step.
            axes = tuple(dict.fromkeys(g.axes + to.axes))
            totals.append(m.make("total", [m.spread(g, axes)], axes, (to, len(totals))))

    def received(value: Value) -> Value:
        terms = [m.linear(products[value])] if products[value] else []
        return reduce(m.add, terms + parts[value] or [m.number(0)])

    seeds = [m.make("input", (), v.axes, ("gradient", i)) for i, v in enumerate(forward.outputs)]
    carried = {
        p: m.make("past", (), p.axes, ("gradient", p)) for p in forward.states if p in active
    }
    for output, seed in zip(forward.outputs, seeds, strict=True):
        send(seed, output, output)
    for past, seed in carried.items():
        send(seed, past, forward.states[past])

    for value in reversed(forward.values):
        if not value.args or not (parts[value] or products[value]):
            continue
        g = received(value)
        if value.op == "linear":
            for matrix, operand, transposed in value.terms:
                if operand in active:
                    products[operand].append((matrix, g, not transposed))
                if matrix in active:
                    ends = [m.spread(g, value.axes), known[operand]][:: -1 if transposed else 1]
                    totals.append(m.make("gradient", ends, (), (matrix, len(totals))))
        elif value.op == "spread":
            send(g, value, value.args[0])
        elif rule := PRIMITIVES[value.op].grads:
            grads = rule(m, g, known[value], *(known[arg] for arg in value.args))
            for arg, grad in zip(value.args, grads, strict=True):
                send(grad, value, arg)

    outputs = [m.spread(received(v), v.axes) for v in forward.inputs if v in wanted]
    states = {state: m.spread(received(past), past.axes) for past, state in carried.items()}
    roots = (*outputs, *totals)

    replayable = {past: known[new] for past, new in forward.states.items() if past not in saved}
    sources = Program(m, (), (), replayable | states).sources
    needed = reachable([*roots, *states], sources)
    replayed = {past: new for past, new in replayable.items() if past in needed}
    program = Program(m, (*forward.inputs, *seeds), roots, states | replayed, frozenset(replayed))
    return Adjoint(program, {v: s for v, s in saved.items() if s in needed}, outputs)


def _worth_saving(program: Program) -> list[Value]:
    found = []
    for group in program.groups:
        dense = any(value.op == "linear" for value in group)
        costly = ("linear", "sum", "amax", "past") if dense else ("sum", "amax")
        found += [value for value in group if value.varies and value.op in costly]
    return found


def _downstream(program: Program, wanted: Sequence[Value]) -> set[Value]:
    """The wanted values, and the steps' values that depend on them."""
    readers = defaultdict(list)
    for value in program.values:
        if value.varies:
            for source in program.sources(value):
                readers[source].append(value)
    return reachable(wanted, readers.__getitem__)
