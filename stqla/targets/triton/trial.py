"""Runs a chunk program on made-up data, so that two routes can be compared."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stqla.graphs import reachable
from stqla.step.value import Value
from stqla.targets.binder import DTYPES
from stqla.targets.triton.batched import Invocation, Located
from stqla.targets.triton.indexing import SCANS
from stqla.targets.triton.kernels import ALIGNED
from stqla.targets.triton.work import Work

CHUNKS = 3.5  # so that the last one is padded
ROWS = 2
RESETS = 0.01  # the share of reset flags that are set

ChunkRoute = Callable[[Sequence[Located], Invocation], None]


def trial_results(work: Work, device: torch.device, route: ChunkRoute, gate: float) -> list[Tensor]:
    """The alarms, and all that the route writes. The data depend only on `gate`, which is about
    the value of the gates. On them, a state neither fades at once nor blows up."""
    steps, random = int(CHUNKS * work.now.size), torch.Generator("cpu")
    scans = (value.args[0] for value in work.program.values if value.op in SCANS)
    gates = reachable(scans, lambda value: value.args)

    def drawn(value: Value, dtype: str, uniform: Tensor) -> Tensor:
        if dtype == "bool":
            return uniform < RESETS
        if value in gates:
            return gate * (1 - uniform / work.now.size)
        signed = torch.where(uniform < 0.5, uniform - 1, uniform)
        return signed / work.key.size**0.5 if work.key in value.axes else signed

    loaded, places = {n: value for value, n in work.loads.items()}, []
    for n, stream in enumerate(work.streams):
        ref = stream.ref
        extent = 1 + sum((axis.size - 1) * stride for axis, stride in ref.layout)
        shape = work.ticks(stream, steps), ROWS, extent + -extent % ALIGNED
        memory = torch.zeros(shape, device="cpu", dtype=torch.float32)
        if n in loaded:
            memory = drawn(loaded[n], ref.dtype, memory.uniform_(generator=random))
        memory = memory.to(device, DTYPES[ref.dtype])
        places.append(Located(memory, 0, *memory.stride()[:2]))
    alarms = torch.zeros(ROWS, dtype=torch.int64, device=device)
    route(places, Invocation(steps, ROWS, True, alarms))
    return [alarms.float(), *(place.memory.float() for place in places[len(work.loads) :])]
