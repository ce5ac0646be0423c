"""Marks the boundary of each loop that will run in chunks.

All that enters such a loop passes an *inlet*, and each of its reads passes an *outlet*. Both leave
a value as it is, and each is the other's adjoint. So the backward program has the same boundary,
and the planner can give the work within it to either algorithm.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from stqla.analysis.memory import NotAMemory
from stqla.graphs import components, inverted
from stqla.step.chunk import Chunked
from stqla.step.keys import single_keys
from stqla.step.memories import survey
from stqla.step.program import Program, rebuild
from stqla.step.value import Value, m

Chunker = Callable[[Program, Value], Chunked | None]
"""A target's choice for a state: its loop in chunks, or None to leave it in steps."""


class Enclosed(NamedTuple):
    """A loop, and the serial number of the port on each of its inputs and outputs."""

    chunked: Chunked
    inlets: list[int]
    outlets: list[int]


def choose(program: Program, chunker: Chunker | None) -> tuple[Program, dict[Value, Chunked | str]]:
    """The program made ready for chunks, and for each state its chunks or why it has none."""
    if not chunker:
        return program, dict.fromkeys(program.states, "runs on a target that has no chunks")
    program, loops, refusals = _offered(program, chunker)
    return program, {
        state: loops.get(state) or refusals.get(state) or _reason(program, state)
        for state in program.states
    }


def chunked_loops(program: Program, chunker: Chunker) -> list[Chunked]:
    return [*_offered(program, chunker)[1].values()]


def _offered(
    program: Program, chunker: Chunker
) -> tuple[Program, dict[Value, Chunked], dict[Value, str]]:
    """The program made ready, the loops that take chunks, and why others that the chunker would
    take cannot. Why it declines a loop takes long to find, and is left to `_reason`."""
    program = single_keys(program)
    loops = {state: each for state in program.states if (each := chunker(program, state))}
    owners = {read: state for state, each in loops.items() for read in each.outputs}

    def needs(value: Value) -> Iterable[Value]:
        if value in loops:
            return loops[value].inputs
        return [owners[value]] if value in owners else program.sources(value)

    # A loop takes all its inputs before it gives any read, so none may wait for one of those.
    alone = {part[0] for part in components(loops, needs) if len(part) == 1}
    refusals = {}
    for state, each in loops.items():
        if state not in alone:
            refusals[state] = "is read with what it has given in the same step"
        elif any(owners.get(value, state) != state for value in each.members):
            refusals[state] = "is combined with another state"
    return program, {state: loops[state] for state in loops if state not in refusals}, refusals


def _reason(program: Program, state: Value) -> str:
    try:
        if len(survey(program).memory(state).key) > 1:
            return "has a key whose axes do not lie side by side"
    except NotAMemory as refusal:
        return refusal.reason
    return "would gain nothing from chunks at these sizes"


def enclose(program: Program, chunker: Chunker | None) -> tuple[Program, list[Enclosed]]:
    """The same program with ports. Work that is used on both sides of them is done on both."""
    ready, chosen, _ = _offered(program, chunker) if chunker else (program, {}, {})
    if not chosen:
        return program, []
    program, loops = ready, chosen.values()
    serials, real = count(1), program.real
    inlets = {each.state: {value: next(serials) for value in each.inputs} for each in loops}
    outlets = {read: next(serials) for each in loops for read in each.outputs}
    owners = inverted(chosen, lambda state: chosen[state].members)
    within: dict[Value, dict[Value, Value]] = {state: {} for state in chosen}  # each loop's copies

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        for state in owners.get(value, ()):
            inner = within[state]
            for old, new in zip(value.args, args, strict=True):
                if old not in inner:
                    serial = inlets[state].get(old)
                    inner[old] = m.port("inlet", new, serial, real) if serial else old
            inner[value] = rebuild(value, tuple(inner[old] for old in value.args))
            if value in outlets:
                return m.port("outlet", inner[value], outlets[value], real)
        return rebuild(value, args)

    new = program.mapped(visit)
    outputs = {name: new[value] for name, value in program.outputs.items()}
    states = {past: within.get(past, new)[value] for past, value in program.states.items()}
    # The backward pass of a chunk may read any of these, where that of a step might not.
    pinned = [within[each.state][v] for each in loops for v in (each.state, *each.inputs)]
    pinned += [new[read] for each in loops for read in each.looped]
    enclosed = [
        Enclosed(each, [*inlets[each.state].values()], [outlets[read] for read in each.outputs])
        for each in loops
    ]
    return replace(program, outputs=outputs, states=states, pinned=tuple(pinned)), enclosed
