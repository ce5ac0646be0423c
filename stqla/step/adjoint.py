"""Derives a program's backward pass, which is another program."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from stqla.graphs import reachable
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program, rebuild
from stqla.step.saving import saved_values
from stqla.step.value import (
    PORTS,
    Axis,
    Label,
    Term,
    Value,
    count,
    m,
    replaced,
    stand_in,
    stretch,
)


class Adjoint(NamedTuple):
    """The backward program, and how it relates to the forward one.

    It reads the forward inputs, the gradients of the forward outputs, and the values that are
    `saved` because they are costly to get again. It replays the other states from checkpoints,
    and recomputes the rest.
    """

    program: Program
    saved: dict[Value, Value]  # a forward value, and the input that stands for it


def differentiate(
    forward: Program, names: Collection[str], state_names: Collection[str], saves: bool = True
) -> Adjoint:
    """The adjoint for the inputs and parameters with these names, and for these initial states.
    With `saves` false, forward saves nothing and the adjoint computes everything again."""
    names, leaves = set(names), (*forward.inputs, *forward.parameters)
    wanted = {value for value in leaves if value.label.name in names}
    wanted.update(past for past in forward.states if past.label.name in state_names)

    # Forward's values, as the adjoint knows them: read from what was saved, or computed from that.
    kept = saved_values(forward) if saves else {}
    saved = {form: stand_in("input", "saved", form) for form in kept.values()}
    given = {value: m.cast(saved[form], value.dtype) for value, form in kept.items()}
    given |= {value.args[0]: given[value] for value in kept if value.op == "outlet"}
    known = forward.mapped(lambda value, args: given.get(value) or rebuild(value, args))

    # Gradients flow back from the outputs and from the next states.
    flow = _GradientFlow(forward, wanted, known)
    seeds = [
        Value("input", (), value.axes, value.dtype, label=Label("gradient", name))
        for name, value in forward.outputs.items()
    ]
    # A name's tensor has one gradient, so all of its states are carried or none is.
    moving = {past.label.name for past in forward.states if past in flow.active}
    carried = {past: carried_gradient(past) for past in forward.states if past.label.name in moving}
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

    # Only the states and saved values that the results need are replayed or read.
    replayable = {past: known[new] for past, new in forward.states.items() if past not in kept}
    nexts = replayable | states
    pinned = tuple(known[value] for value in forward.pinned)
    roots = [*outputs.values(), *gradients.values(), *states, *pinned]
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
        pinned=pinned,
    )
    return Adjoint(program, saved)


def carried_gradient(past: Value) -> Value:
    """The state of an adjoint that holds the gradient of a forward one."""
    return replace(past, label=past.label._replace(role="gradient"))


class _GradientFlow:
    """Gathers each value's gradient from its readers. `known` spells forward values for it."""

    def __init__(self, forward: Program, wanted: Collection[Value], known: dict[Value, Value]):
        self.known, self.zero = known, m.number(0, forward.real)
        self.active = reachable(wanted, forward.readers.__getitem__)  # the values that need one
        # A value's gradient is a sum. Some kinds of its terms are kept apart, to be done together.
        self.parts: dict[Value, list[Value]] = defaultdict(list)  # all but the kinds below
        self.terms: dict[Value, list[Term]] = defaultdict(list)  # of one `matmul`
        self.factors: dict[Value, list[Value]] = defaultdict(list)  # of one `outer_total`
        self.slices: dict[Value, dict[Value, Value]] = defaultdict(dict)  # and their gradients
        # What the steps send to a weight, by its axes. Those that are alike share one total.
        self.stepped: dict[Value, dict[frozenset[Axis], list[Value]]] = defaultdict(dict)

    def received(self, value: Value) -> Value:
        """The sum of all that has been sent to a value."""
        products = []
        if terms := self.terms.get(value):
            products.append(m.matmul(terms, value.axes, value.dtype))
        if factors := self.factors.get(value):
            products.append(m.outer_total(factors, value))
        joins = [*_joined(value, self.slices.get(value, {}), self.zero)]
        totals = [m.total(*alike) for alike in self.stepped.get(value, {}).values()]
        totals = [m.sum(t, over=tuple(a for a in t.axes if a not in value.axes)) for t in totals]
        return reduce(m.add, products + joins + totals + self.parts[value] or [self.zero])

    def send(self, g: Value | None, reader: Value, to: Value) -> None:
        """Passes a gradient to an operand. A gradient is constant along axes that it lacks."""
        if g is None or to not in self.active:
            return
        # The rule of an ordered primitive has dealt with the axes that it walks.
        own = to.axes + reader.along
        extra = tuple(axis for axis in reader.axes + reader.over if axis not in own)
        if constant := tuple(axis for axis in extra if axis not in g.axes):
            g = g * m.count(constant)
        if reader.varies and not to.varies:  # Its other axes are summed once, after the last step.
            self.stepped[to].setdefault(frozenset(g.axes), []).append(g)
        else:
            self.parts[to].append(m.sum(g, over=extra))

    def pull_back(self, value: Value) -> None:
        """Passes a value's whole gradient on to its arguments."""
        sent = self.parts, self.terms, self.factors, self.slices, self.stepped
        if not (value.args and any(each.get(value) for each in sent)):
            return
        g, known, first = self.received(value), self.known, value.args[0]
        if value.op == "matmul":
            g = m.spread(g, value.axes)
            for matrix, operand, transposed in value.terms:
                if operand in self.active:
                    self.terms[operand].append(Term(matrix, g, not transposed))
                if matrix in self.active:
                    self.factors[matrix] += (
                        (known[operand], g) if transposed else (g, known[operand])
                    )
        elif value.op == "view":
            if first in self.active:
                self.parts[first].append(m.view(m.spread(g, value.axes), first.axes))
        elif value.op == "slice":
            if first in self.active:
                self.slices[first][value] = m.spread(g, value.axes)
        elif value.op == "join":
            g = m.spread(g, value.axes)
            for part, span in zip(value.args, value.spans, strict=True):
                piece = m.slice(g, value.along[0], *span)
                self.send(piece, m.copy(piece), part)  # Its reader has its axes, and no others.
        elif value.op in PORTS:
            other = "inlet" if value.op == "outlet" else "outlet"
            passed = m.port(other, m.spread(g, value.axes), value.offset, value.dtype)
            self.send(passed, value, first)
        elif value.op in ("spread", "cast"):
            self.send(g, value, first)
        elif rule := PRIMITIVES[value.op].grads:
            g = m.broadcast(g, (axis for axis in value.along if axis in value.axes))
            over = {"over": value.along or value.over} if PRIMITIVES[value.op].mixes else {}
            grads = rule(m, g, known[value], *(known[arg] for arg in value.args), **over)
            for arg, grad in zip(value.args, grads, strict=True):
                self.send(grad, value, arg)


def _joined(whole: Value, slices: dict[Value, Value], zero: Value) -> Iterator[Value]:
    """The gradients of a value's slices, as one join for each layer of them that do not overlap."""
    spans: dict[Axis, dict[tuple[int, int], Value]] = defaultdict(dict)
    for piece, g in slices.items():
        ((offset, own),), found = piece.spans, spans[piece.along[0]]
        same = found.get((offset, count(own)))
        found[offset, count(own)] = same + m.view(g, same.axes) if same else g

    def gap(axis: Axis, size: int) -> list[Value]:
        axes = replaced(whole.axes, axis, stretch(size, whole.axes))
        return [m.spread(zero, axes)] if size else []

    for axis, found in spans.items():
        layers: list[list[Value]] = []
        ends: list[int] = []
        for offset, size in sorted(found):
            at = next((i for i, end in enumerate(ends) if end <= offset), len(ends))
            if at == len(ends):
                layers.append([])
                ends.append(0)
            layers[at] += *gap(axis, offset - ends[at]), found[offset, size]
            ends[at] = offset + size
        for parts, end in zip(layers, ends, strict=True):
            yield m.join(parts + gap(axis, axis.size - end), whole.axes, axis)
