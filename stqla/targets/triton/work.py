"""A chunk program in the form that a GPU runs: for all chunks at once, but for its state.

Backward computes again whatever forward did not write, from the state at each chunk's start.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from stqla.graphs import reachable
from stqla.schedule.ref import Ref
from stqla.step.adjoint import differentiate
from stqla.step.chunk import Chunked
from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Label, Shape, Value, m, stand_in

# For L along (now, then), the transpose of (I - L)⁻¹. Only the entries with then < now count.
INVERSE = "unit_inverse"
RENAMINGS = ("view", "spread")


class Stream(NamedTuple):
    """Memory outside the work, which has an entry for each row and each tick of its clock."""

    ref: Ref
    clock: Literal["step", "chunk", "call"]


class Work(NamedTuple):
    """Each value that is read or written has the position of its stream."""

    program: Program
    now: Axis
    key: Axis
    column: Axis
    backwards: bool
    streams: list[Stream]
    loads: dict[Value, int]  # of the inputs, and of the state before the first chunk
    stores: list[tuple[Value, int]]
    final: int | None  # of the state after the last chunk

    @property
    def state(self) -> Value | None:
        """A gradient has none, if it is only that of a query."""
        return next(iter(self.program.states), None)

    def moving(self) -> set[Value]:
        """The state, and all that is computed from it."""
        found = set(self.program.states)
        for value in self.program.values:
            if not found.isdisjoint(value.args):
                found.add(value)
        return found

    def feeding(self) -> set[Value]:
        """The state, and all that its next value is computed from."""
        return reachable(self.program.states, self.program.sources)


def within(chunked: Chunked) -> Value:
    """Whether a step is one of the call's. The last chunk is padded with copies of its last."""
    return Value("input", (), (chunked.steps.now,), "bool", label=Label("live"))


def forward_work(
    chunked: Chunked,
    inputs: Iterable[Ref],
    outputs: Iterable[tuple[int, Ref]],
    ends: tuple[Ref, Ref],
    checkpoint: Ref | None,
) -> Work:
    """`ends` are the initial state and the final one. Outputs come with their positions."""
    program, outputs = chunked.program, list(outputs)
    results = {str(n): program.outputs[str(place)] for n, (place, _) in enumerate(outputs)}
    stores = [Stream(ref, "step") for _, ref in outputs]
    if checkpoint:
        results["checkpoint"] = chunked.state
        stores.append(Stream(checkpoint, "chunk"))
    loads = {value: Stream(ref, "step") for value, ref in zip(program.inputs, inputs, strict=False)}
    return _work(chunked, replace(program, outputs=results), loads, stores, ends, False)


def backward_work(
    chunked: Chunked,
    inputs: Iterable[Ref],
    reads: Mapping[int, Ref],
    seeds: Mapping[int, Ref],
    gradients: Iterable[tuple[int, Ref]],
    ends: tuple[Ref, Ref] | None,
    checkpoint: Ref | None,
) -> Work:
    """By their positions: the outputs that forward saved, the gradients of some outputs, and those
    that are wanted of the inputs. `ends` are the state's gradients, if it has any."""
    whole, gradients = chunked.program, list(gradients)
    forward = replace(whole, outputs={str(place): whole.outputs[str(place)] for place in seeds})
    names = [str(place) for place, _ in gradients]
    adjoint, saved = differentiate(forward, names, [chunked.state.label.name] if ends else [])

    loads = {value: Stream(ref, "step") for value, ref in zip(whole.inputs, inputs, strict=False)}
    known = {chunked.state: stand_in("input", "checkpoint", chunked.state)}
    if checkpoint:
        loads[known[chunked.state]] = Stream(checkpoint, "chunk")
    for place, ref in reads.items():
        read = whole.outputs[str(place)]
        known[read] = stand_in("input", "read", read)
        loads[known[read]] = Stream(ref, "step")
    for value in reversed(whole.values):
        known |= _recovered(value, known)
    again = whole.mapped(lambda value, args: known.get(value) or rebuild(value, args))
    given = {stand: again[value] for value, stand in saved.items()}
    given[chunked.state] = known[chunked.state]
    for seed in adjoint.inputs:
        if seed.label.role == "gradient":
            loads[seed] = Stream(seeds[int(seed.label.name)], "step")
            given[seed] = m.where(within(chunked), seed, 0)

    new = adjoint.mapped(lambda value, args: given.get(value) or rebuild(value, args))
    outputs = {str(n): new[adjoint.outputs[name]] for n, name in enumerate(names)}
    states = {past: new[v] for past, v in adjoint.states.items() if past not in adjoint.replayed}
    program = Program(whole.real, tuple(loads), (), outputs, states)
    stores = [Stream(ref, "step") for _, ref in gradients]
    return _work(chunked, program, loads, stores, ends, True)


def _recovered(value: Value, known: dict[Value, Value]) -> Iterator[tuple[Value, Value]]:
    """What a value that is known tells of its argument."""
    if value not in known or not value.args:
        return
    whole = value.args[0]
    if value.op == "view":
        yield whole, m.view(known[value], whole.axes)
    elif value.op == "spread" and len(value.axes) == len(whole.axes):
        yield whole, m.spread(known[value], whole.axes)
    elif value.op == "slice":
        (axis,) = value.along
        parts = [m.slice(whole, axis, at, ()) for at in range(axis.size)]
        if all(part in known for part in parts):
            yield whole, m.join([known[part] for part in parts], whole.axes, axis)


def _work(
    chunked: Chunked,
    program: Program,
    loads: dict[Value, Stream],
    stores: list[Stream],
    ends: tuple[Ref, Ref] | None,
    backwards: bool,
) -> Work:
    program, column = program.rewritten(_as_products), column_of(chunked)
    assert column
    needed = set(program.values)
    loads = {value: stream for value, stream in loads.items() if value in needed}
    finals = []
    if ends and program.states:
        loads[next(iter(program.states))], *finals = (Stream(ref, "call") for ref in ends)
    streams = [*loads.values(), *stores, *finals]
    return Work(
        program,
        chunked.steps.now,
        chunked.key,
        column,
        backwards,
        streams,
        {value: n for n, value in enumerate(loads)},
        [(value, n) for n, value in enumerate(program.outputs.values(), len(loads))],
        len(streams) - 1 if finals else None,
    )


def _as_products(value: Value, args: tuple[Value, ...]) -> Value:
    """A triangular system is solved by its inverse, which both directions share. And a `dot` sums
    only along axes that both of its factors have."""
    if value.op.startswith("substitute"):
        along = value.along if value.op == "substitute" else value.along[::-1]
        inverse = Value(INVERSE, args[:1], args[0].axes, value.dtype, along=along)
        return m.spread(m.sum(inverse * args[1], over=value.along[:1]), value.axes)
    if value.op == "dot":
        a, b = (
            m.sum(x, over=tuple(axis for axis in value.over if axis not in other.axes))
            for x, other in (args, args[::-1])
        )
        return m.spread(m.sum(a * b, over=value.over), value.axes)
    return rebuild(value, args)


def step_axes(program: Program) -> Shape:
    """Those that count the steps of a chunk or the rows of its system, `now` before `then`."""
    walked = {axis for value in program.values if value.op != "join" for axis in value.along}
    walked -= {axis for value in program.values if value.op == "slice" for axis in value.along}
    return tuple(sorted(walked))


def column_of(chunked: Chunked) -> Axis | None:
    """The largest axis of the state along which its columns share their scores and their keys."""
    program, key = chunked.program, chunked.key
    tiled = {*chunked.steps, *step_axes(program), key}
    for axis in sorted(chunked.state.axes, key=lambda axis: -axis.size):
        others = [set(value.axes) & tiled for value in program.values if axis in value.axes]
        if axis != key and max(map(len, others)) < 2:
            return axis
    return None
