"""Chooses the linear memories that run in chunks, and writes their twins.

A twin does the same work step by step. It takes short calls, and any row whose chunks have raised
an alarm because they gave an infinity or a NaN.
"""

from stqla.codegen.frame import Window
from stqla.codegen.kernel import Reg
from stqla.codegen.nests import write_step
from stqla.codegen.sweep import updates
from stqla.codegen.tiles import copy_all
from stqla.schedule.plan import Chunks, Sweep
from stqla.step.chunk import Chunked, chunk
from stqla.step.halving import LEVEL, halving_scores
from stqla.step.program import Program
from stqla.step.value import Value
from stqla.targets.cuda.frame import WarpFrame
from stqla.targets.cuda.lane_groups import columns
from stqla.targets.cuda.matrix import MatrixSweep
from stqla.targets.cuda.warp import WarpSweep
from stqla.targets.triton.indexing import LEAST_BLOCK
from stqla.targets.triton.work import column_of, walked_axes

# The steps of a chunk, with products in bfloat16 and in TF32, which takes up to four times the
# registers. If several terms read the state, this many rows of their system are shared among them.
BF16_CHUNK, TF32_CHUNK = 64, 32
MOST_KEYS = 256  # A block holds the whole key axis of some columns in its registers.
# Under a gate on each key, backward can hold this many matrices of scores for a chunk of full size.
HALVED_SCORES = 2
MOST_TERMS = 8  # that read the state in each step


def chunker(program: Program, state: Value) -> Chunked | None:
    """None for a state that would not fill the tiles of tensor cores, or that they cannot hold."""
    narrow = all(value.dtype == "bf16" for value in program.outputs.values())
    size = BF16_CHUNK if narrow else TF32_CHUNK
    found = chunk(program, state, size, halving_scores, ragged=True)
    if not found:
        return None
    rows = max([axis.size for axis in walked_axes(found.program)], default=size)
    if (terms := rows // size) > MOST_TERMS:
        return None
    halved = (v for v in found.program.values if any(axis.name == LEVEL for axis in v.axes))
    shares = max(terms, -(-sum(value.op == "dot" for value in halved) // HALVED_SCORES))
    if shares > 1:
        size = max(size >> (shares - 1).bit_length(), LEAST_BLOCK)
        found = chunk(program, state, size, halving_scores, ragged=True)
    if not (found and LEAST_BLOCK <= found.key.size <= MOST_KEYS):
        return None
    column = column_of(found)
    return found if column and column.size >= LEAST_BLOCK else None


def twin_writer(
    frame: WarpFrame, sweep: Sweep, window: Window, row: Reg, task: Reg, depth: int, chunks: Chunks
) -> WarpSweep:
    kind = MatrixTwinSweep if columns(sweep) else TwinSweep
    writer = kind(frame, sweep, window, row, task, depth)
    writer.period = chunks.chunked.steps.now.size
    return writer


class TwinSweep(WarpSweep):
    """It shares the chunks' checkpoints, which are `period` steps apart. A tape of so many states
    would be too large, so backward walks from the checkpoint to the start of each interval."""

    period: int

    def checkpoint(self, step: Reg) -> None:
        if self.has_checkpoints:
            with self.k.when(self.k.eq(step % self.period, 0)):
                super().checkpoint(step)

    def restore(self, step: Reg) -> None:
        if self.tapes:
            first = step - step % self.period
            super().restore(first)
            self.catch_up(first, step)

    def catch_up(self, start: Reg, stop: Reg) -> None:
        """Takes the first states on the tapes through these steps."""
        with self.k.loop(start, stop) as step:
            writes = updates(self.sweep.replays, self.tapes)
            write_step(self.tile, self.readable(step, self.k.integer(0)), writes)


class MatrixTwinSweep(TwinSweep, MatrixSweep):
    """The twin of a memory whose tasks are one vector wide, as most are."""

    def catch_up(self, start: Reg, stop: Reg) -> None:
        k, states = self.k, self.restored()
        with k.loop(start, stop, self.interval) as first:
            count = k.short(k.min(stop - first, self.interval))
            self.stage(first, first + count)
            with k.loop(0, count) as i:
                places = self.readable(first + i, i) | states
                write_step(self.tile, places, updates(self.sweep.replays, states))
        copy_all((state, self.tapes[past]) for past, state in states.items())
