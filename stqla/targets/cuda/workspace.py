"""Lays out the working memory of one chunk of a call, and the grids of its kernels."""

from itertools import accumulate
from typing import NamedTuple

from stqla.codegen.frame import Field
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.targets.cuda.driver import Launches, launches_of
from stqla.targets.cuda.frame import ALARMS_AT, FIELDS_AT, HEAP_AT, PACKED_AT, TABLE_AT, WARP
from stqla.targets.cuda.grid import FEW_STEPS, Forced, Grid, Way, choose_grid
from stqla.targets.cuda.target import CudaSource

ALIGNMENT = 256  # bytes


class Workspace(NamedTuple):
    """What follows from a chunk's shape."""

    grids: dict[Launches, Grid]
    starts: dict[Field, int]  # the byte at which each part of the working memory starts
    size: int
    totals: dict[Ref, int]  # the rows that each has
    way: Way | None  # of the linear memories, if they have no choice


def lay_out(
    source: CudaSource, steps: int, batch: int, fields: int, processors: int, forced: Forced
) -> Workspace:
    grids, heap, segments, totals = {}, 0, 0, dict.fromkeys(source.sums, batch)
    for each in launches_of([*source.jobs, *source.after]):
        rows = 1 if each.once else batch
        grids[each] = grid = choose_grid(each, each.steps or steps, rows, processors, forced)
        launched = [each.main, *each.splitting * (grid.segments > 1)]
        warps = grid.blocks * grid.threads // WARP * grid.segments
        heap = max(heap, *(warps * source.heap_bytes[name] for name in launched))
        segments = max(segments, grid.segments if len(launched) > 1 else 0)
        totals |= dict.fromkeys(each.totals, grid.segments * batch)
    rows_of = {
        Role.SCRATCH: steps * batch,
        Role.RING: 2 * batch,
        Role.LINE: batch,
        Role.TOTAL: max(totals.values(), default=0),
        Role.ONCE: 1,
        Role.SEGMENT: segments * batch,
    }
    sizes = {TABLE_AT[role]: source.row_bytes[role] * rows for role, rows in rows_of.items()}
    sizes |= {
        PACKED_AT: source.packed_bytes,
        HEAP_AT: heap,
        FIELDS_AT: 8 * fields,
        ALARMS_AT: 8 * batch,
    }
    way = forced.memories or ("steps" if steps <= FEW_STEPS else None)
    *starts, size = accumulate((n + -n % ALIGNMENT for n in sizes.values()), initial=0)
    return Workspace(grids, dict(zip(sizes, starts, strict=True)), size, totals, way)
