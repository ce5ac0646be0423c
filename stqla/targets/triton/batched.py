"""Runs a chunk program as PyTorch's batched products, where Triton is missing or not trusted.

A value's tensor has (chunk, batch) before its axes. Only the state's loop goes chunk by chunk.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from stqla.primitives import PRIMITIVES
from stqla.schedule.signature import BYTES
from stqla.step.value import Shape, Value, count, union
from stqla.targets.binder import DTYPES
from stqla.targets.triton.work import INVERSE, ChunkStream, Work

LEAD = 2  # dimensions before a value's axes


class Located(NamedTuple):
    """Where a stream is in one call. Strides are in elements, and `tick` may be negative."""

    memory: Tensor
    start: int  # the bytes before its first tick
    tick: int
    row: int

    @property
    def address(self) -> int:
        return self.memory.data_ptr() + self.start


class Invocation(NamedTuple):
    """What one run covers."""

    steps: int
    batch: int
    given: bool  # whether there is an initial state, or else it is zero
    alarms: Tensor  # of int64, set to 1 for each row with a result that is not finite


class Batched:
    def __init__(self, work: Work) -> None:
        self.work, program = work, work.program
        moving, computed = work.fed_by_state(), [v for v in program.values if v not in work.loads]
        looped = moving & work.feeding_state()
        # What is computed before the state's loop, on it, and after it.
        self.before = [value for value in computed if value not in moving]
        self.looped = [value for value in computed if value in looped]
        self.after = [value for value in computed if value in moving and value not in looped]
        read = [*(arg for value in self.after for arg in value.args), *program.outputs.values()]
        # The loop collects the `stacked` values, and takes one chunk at a time of the `sliced`.
        self.stacked = [value for value in dict.fromkeys(read) if value in looped]
        self.sliced = {arg for value in self.looped for arg in value.args} - looped
        made = (value for value in program.values if value.op not in ("view", "spread", "slice"))
        self.row_bytes = sum(count(v.axes) for v in made) * BYTES[program.real] // work.now.size

    def run(self, places: Sequence[Located], call: Invocation) -> None:
        work, device = self.work, call.alarms.device
        real, size = DTYPES[work.program.real], work.now.size
        steps = torch.arange(-(-call.steps // size) * size, device=device).view(-1, 1, size)
        known = {v: self._load(n, places[n], call, steps).to(real) for v, n in work.loads.items()}
        with torch.autocast(device.type, enabled=False):
            for value in self.before:
                known[value] = (
                    _compute(value, known) if value.args else _leaf(value, steps, call, real)
                )
            if work.state:
                self._store(-1, places[-1], call, self._loop(known, len(steps)))
            for value in self.after:
                known[value] = _compute(value, known)
        for value, n in work.stores:
            result = known[value].expand(len(steps), call.batch, *_shape(value.axes))
            self._store(n, places[n], call, result)

    def _loop(self, known: dict[Value, Tensor], chunks: int) -> Tensor:
        """Takes the state through the chunks, and returns its final value."""
        ((past, new),), order = self.work.program.states.items(), -1 if self.work.backwards else 1
        state, found = known[past], []
        for chunk in range(chunks)[::order]:
            now = {v: known[v][chunk % len(known[v]), None] for v in self.sliced} | {past: state}
            for value in self.looped:
                now[value] = _compute(value, now)
            found.append([now[value] for value in self.stacked])
            state = now[new]
        known |= zip(self.stacked, map(torch.cat, zip(*found[::order], strict=True)), strict=True)
        return state

    def _load(self, position: int, place: Located, call: Invocation, steps: Tensor) -> Tensor:
        stream = self.work.streams[position]
        if stream.clock == "call" and not call.given:
            return place.memory.new_zeros(()).expand(1, call.batch, *_shape(stream.ref.axes))
        view = self._view(stream, place, call)
        if stream.clock != "step":
            return view
        steps = steps[:, 0].clamp(max=call.steps - 1)
        return view[call.steps - 1 - steps if place.tick < 0 else steps].transpose(1, 2)

    def _store(self, position: int, place: Located, call: Invocation, result: Tensor) -> None:
        stream = self.work.streams[position]
        if stream.clock == "step":
            result = result.transpose(1, 2).flatten(0, 1)[: call.steps]
        self._view(stream, place, call).copy_(result.flip(0) if place.tick < 0 else result)
        is_finite = result.isfinite().all([0, *range(LEAD, result.dim())])
        call.alarms.masked_fill_(~is_finite, 1)

    def _view(self, stream: ChunkStream, place: Located, call: Invocation) -> Tensor:
        """(ticks, batch, *axes), in the order in which the ticks lie in memory."""
        ref, memory = stream.ref, place.memory.view(DTYPES[stream.ref.dtype])
        ticks = self.work.ticks(stream, call.steps)
        start = int(memory.storage_offset()) + place.start // memory.itemsize
        start += min(place.tick, 0) * (ticks - 1)
        shape = ticks, call.batch, *_shape(ref.axes)
        return memory.as_strided(shape, (abs(place.tick), place.row, *ref.strides), start)


def _shape(axes: Shape) -> list[int]:
    return [axis.size for axis in axes]


def _aligned(tensor: Tensor, axes: Shape, wanted: Shape) -> Tensor:
    order = [LEAD + axes.index(axis) for axis in wanted if axis in axes]
    added = [slice(None) if axis in axes else None for axis in wanted]
    return tensor.permute(*range(LEAD), *order)[:, :, *added]


def _leaf(value: Value, steps: Tensor, call: Invocation, real: torch.dtype) -> Tensor:
    if value.op == "number":
        return torch.full((1, 1), value.number, dtype=real, device=steps.device)
    if value.op == "index":
        return torch.arange(value.axes[0].size, dtype=real, device=steps.device)[None, None]
    return (steps < call.steps).to(real)  # It says which steps are the call's.


def _compute(value: Value, known: dict[Value, Tensor]) -> Tensor:
    op, axes, args = value.op, value.axes, [known[arg] for arg in value.args]
    lead, first = torch.broadcast_shapes(*(arg.shape[:LEAD] for arg in args)), value.args[0]
    if op == "view":
        return args[0].reshape(*lead, *_shape(axes))
    if op == "slice":
        ((offset, own),), at = value.spans, LEAD + first.axes.index(value.along[0])
        return args[0].narrow(at, offset, count(own)).reshape(*lead, *_shape(axes))
    if op == "join":
        at, sizes = axes.index(value.along[0]), _shape(axes)
        whole = (arg.expand(*lead, *arg.shape[LEAD:]) for arg in args)
        return torch.cat(
            [x.reshape(*lead, *sizes[:at], -1, *sizes[at + 1 :]) for x in whole], LEAD + at
        )
    if value.over:
        numbers = {axis: number for number, axis in enumerate(union(value.args))}
        terms: list = []
        for arg, tensor in zip(value.args, args, strict=True):
            terms += tensor, [..., *map(numbers.get, arg.axes)]
        return torch.einsum(*terms, [..., *map(numbers.get, axes)])
    if op == INVERSE:
        rest = tuple(axis for axis in axes if axis not in value.along)
        lower = _aligned(args[0], first.axes, rest + value.along)
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        inverse = torch.linalg.solve_triangular(
            -lower, identity.expand_as(lower), upper=False, unitriangular=True
        )
        return _aligned(inverse, rest + value.along[::-1], axes)
    args = [_aligned(x, arg.axes, axes) for x, arg in zip(args, value.args, strict=True)]
    if op in ("spread", "cast"):
        return args[0].expand(*lead, *_shape(axes))
    if value.along:
        return _decay(args[0], args[1], LEAD + axes.index(value.along[0]), op != "decay")
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    function = attrgetter(str(PRIMITIVES[op].torch).removeprefix("torch."))(torch)
    return function(*args).to(args[0].dtype)


def _decay(gate: Tensor, added: Tensor, dimension: int, back: bool) -> Tensor:
    """The scan of `decay`, in rounds that each double the steps which an entry has gathered."""
    size, reach = gate.shape[dimension], 1

    def earlier(x: Tensor, by: int) -> Tensor:
        padding = [0, 0] * (x.dim() - 1 - dimension) + ([-by, by] if back else [by, -by])
        return torch.nn.functional.pad(x, padding)

    added = added.expand(torch.broadcast_shapes(gate.shape, added.shape))
    gate, added = earlier(gate, 1), earlier(added, 1)
    while reach < size:
        gate, added = gate * earlier(gate, reach), added.addcmul(gate, earlier(added, reach))
        reach *= 2
    return added
