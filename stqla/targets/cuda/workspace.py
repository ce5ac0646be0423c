"""Lays out the working memory of one window of a call, and chooses the grids of its sweeps."""

from itertools import accumulate
from typing import NamedTuple

from stqla.codegen.frame import Field
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.targets.cuda.frame import ALARMS_AT, FIELDS_AT, HEAP_AT, PACKED_AT, TABLE_AT, WARP
from stqla.targets.cuda.grid import Forced, Grid, choose_grid
from stqla.targets.cuda.jobs import CudaSource, SweepJob

ALIGNMENT = 256  # bytes


class Workspace(NamedTuple):
    grids: dict[SweepJob, Grid]
    starts: dict[Field, int]  # the byte at which each part of the working memory starts
    size: int  # in bytes
    totals: dict[Ref, int]  # the rows of partial sums that each total has


def lay_out(
    source: CudaSource, steps: int, batch: int, fields: int, processors: int, forced: Forced
) -> Workspace:
    grids, heap, segments, totals = {}, 0, 0, dict.fromkeys(source.sums, batch)
    for job in source.sweeps:
        rows = 1 if job.once else batch
        grids[job] = grid = choose_grid(job, job.steps or steps, rows, processors, forced)
        launched = [job.main, *job.splitting * (grid.segments > 1)]
        warps = grid.blocks * grid.threads // WARP * grid.segments
        heap = max(heap, *(warps * source.heap_bytes[name] for name in launched))
        segments = max(segments, grid.segments if len(launched) > 1 else 0)
        totals |= dict.fromkeys(job.totals, grid.segments * batch)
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
        FIELDS_AT: BYTES["i64"] * fields,
        ALARMS_AT: BYTES["i64"] * batch,
    }
    *starts, size = accumulate((n + -n % ALIGNMENT for n in sizes.values()), initial=0)
    return Workspace(grids, dict(zip(sizes, starts, strict=True)), size, totals)
