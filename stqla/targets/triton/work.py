"""A chunk program in the form that a GPU runs: for all chunks at once, but for its state.

Backward computes again whatever forward did not write, from the state at each chunk's start.
The last chunk is padded with copies of its last step, and one input with no stream marks those.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from stqla.graphs import reachable
from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Chunks
from stqla.schedule.ref import Ref
from stqla.step.chunk import Chunked, Steps, adjoint_of
from stqla.step.program import Program, rebuild
from stqla.step.value import INDEXING, Axis, DType, Value, m, stand_in

# For L along (now, then), the transpose of (I - L)⁻¹. Only the entries with then < now count.
INVERSE = "unit_inverse"
RENAMINGS = ("view", "spread")


class ChunkStream(NamedTuple):
    """A buffer that the chunk program reads or writes. It has an entry for each row of the batch
    and each *tick* of its clock, which ticks once a step, once a chunk or once a call.

    A fixed matrix has a single entry, and each row of a total takes the sum of its chunks.
    """

    ref: Ref
    clock: Literal["step", "chunk", "call"]


class Work(NamedTuple):
    """A chunk program, and for each value that it reads or writes, the position of a stream."""

    real: DType
    states: dict[Value, Value]  # at most one: the gradient of a query alone needs none
    steps: Steps
    key: Axis
    column: Axis
    backwards: bool
    streams: list[ChunkStream]  # the loads, the stores, and then the final state
    loads: dict[Value, int]  # of the inputs, and of the state before the first chunk
    stores: list[tuple[Value, int]]

    @property
    def now(self) -> Axis:
        return self.steps.now

    @property
    def state(self) -> Value | None:
        return next(iter(self.states), None)

    @property
    def program(self) -> Program:
        outputs = {str(n): value for value, n in self.stores}
        return Program(self.real, (), (), outputs, self.states)

    def ticks(self, stream: ChunkStream, steps: int) -> int:
        return {"step": steps, "chunk": -(-steps // self.now.size), "call": 1}[stream.clock]

    def fed_by_state(self) -> set[Value]:
        """The state, and all that is computed from it."""
        found = set(self.program.states)
        for value in self.program.values:
            if not found.isdisjoint(value.args):
                found.add(value)
        return found

    def feeding_state(self) -> set[Value]:
        """The state, and all that its next value is computed from."""
        return reachable(self.program.states, self.program.sources)


def work_of(chunks: Chunks, backwards: bool) -> Work:
    chunked, whole = chunks.chunked, chunks.chunked.program
    loads = dict(zip(whole.inputs, _by_name(chunks.inputs).values(), strict=False))
    if backwards:
        program, stores = _adjoint(chunks, loads), _by_name(chunks.gradients)
    else:
        stores = _by_name(chunks.outputs)
        results = {name: whole.outputs[name] for name in stores}
        if chunks.checkpoint:
            results["checkpoint"] = chunked.state
            stores["checkpoint"] = ChunkStream(chunks.checkpoint, "chunk")
        program = replace(whole, outputs=results)

    program, column = program.rewritten(_as_products), column_of(chunked)
    assert column
    loads = {value: stream for value, stream in loads.items() if value in program.values}
    finals = []
    for past in program.states:
        assert chunks.initial and chunks.final
        loads[past] = ChunkStream(chunks.initial, "call")
        finals.append(ChunkStream(chunks.final, "call"))
    return Work(
        program.real,
        dict(program.states),
        chunked.steps,
        chunked.key,
        column,
        backwards,
        [*loads.values(), *stores.values(), *finals],
        {value: n for n, value in enumerate(loads)},
        [(program.outputs[name], n) for n, name in enumerate(stores, len(loads))],
    )


def _by_name(refs: Sequence[Ref | None]) -> dict[str, ChunkStream]:
    return {
        str(place): ChunkStream(ref, "step" if ref.role in PER_STEP else "chunk")
        for place, ref in enumerate(refs)
        if ref
    }


def _adjoint(chunks: Chunks, loads: dict[Value, ChunkStream]) -> Program:
    """The backward chunk program. The streams that it reads are added to `loads`."""
    chunked, state = chunks.chunked, chunks.chunked.state
    seeds, wanted = _by_name(chunks.seeds), _by_name(chunks.gradients)
    positions = [*map(int, seeds)], [*map(int, wanted)]
    adjoint = adjoint_of(chunked.resumed, *positions, carried=bool(chunks.initial))

    assert chunks.checkpoint
    given = {state: stand_in("input", "checkpoint", state)}
    loads[given[state]] = ChunkStream(chunks.checkpoint, "chunk")
    *_, within = plain = chunked.program.inputs
    reads = _by_name(chunks.outputs)
    for value, read in zip(chunked.resumed.inputs[len(plain) :], chunked.looped, strict=True):
        loads[value] = reads[str(chunked.outputs.index(read))]
    for seed in adjoint.inputs:
        if seed.label.role == "gradient":
            loads[seed] = seeds[seed.label.name]
            given[seed] = m.where(within, seed, 0)  # The padding has no gradient.
    states = {past: new for past, new in adjoint.states.items() if past not in adjoint.replayed}
    adjoint = Program(adjoint.real, (), (), adjoint.outputs, states)
    return adjoint.rewritten(lambda value, args: given.get(value) or rebuild(value, args))


def _as_products(value: Value, args: tuple[Value, ...]) -> Value:
    """Rewrites a value for tensor cores. A triangular system is solved by a product with its
    inverse, which both directions share. A `dot` sums only along axes that both factors have."""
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


def walked_axes(program: Program) -> set[Axis]:
    """The axes along which it scans or solves. They count steps, or the rows of a system."""
    return {axis for value in program.values if value.op not in INDEXING for axis in value.along}


def column_of(chunked: Chunked) -> Axis | None:
    """The largest axis of the state along which its columns share their scores and their keys."""
    program, key = chunked.program, chunked.key
    tiled = {*chunked.steps, *walked_axes(program), key}
    for axis in sorted(chunked.state.axes, key=lambda axis: -axis.size):
        others = [set(value.axes) & tiled for value in program.values if axis in value.axes]
        if axis != key and max(map(len, others)) < 2:
            return axis
    return None
