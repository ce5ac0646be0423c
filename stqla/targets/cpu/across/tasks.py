"""Writes a sweep or a fused loop for a vector of rows."""

from collections.abc import Iterator

from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.tiles import Global, Place
from stqla.schedule.fused import Fused
from stqla.schedule.panels import SPARE_REGISTERS
from stqla.schedule.plan import Product, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.across.stage import RowStage, RowsTile
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.sweep import ThreadSweep

UNROLLED_TERMS = 16  # multiply-adds in a tile of a product that has no loop


def write_sweep(stage: RowStage, sweep: Sweep) -> None:
    """If the sweep has checkpoints, the stage's blocks must be their intervals."""
    writer = _StagedSweep(stage, sweep)
    with stage.window():
        writer.begin()
        with stage.blocks() as (start, stop):
            writer.checkpoint(start)
            writer.restore(start)
            writer.replay(start, stop)
            with stage.steps(start, stop) as step:
                writer.step(step, step - start)
        writer.end()


def write_loop(stage: RowStage, fused: Fused) -> None:
    with stage.window(), stage.blocks() as block, stage.steps(*block) as step:
        for each in fused.merged:
            if isinstance(each, Sweep):
                _StagedSweep(stage, each).step(step, stage.k.integer(0))
                continue
            for p in each.each:
                _write_product(stage, p, step)


class _StagedSweep(ThreadSweep):
    tile_type = RowsTile

    def __init__(self, stage: RowStage, sweep: Sweep) -> None:
        super().__init__(stage.share, sweep, stage.share.window, stage.row, stage.k.integer(0))
        self.stage = stage

    def source(self, ref: Ref, step: Reg) -> Place:
        return self.place(ref, step)

    def place(self, ref: Ref | None, step: Reg) -> Global:
        assert ref
        return super().place(ref, step) if ref.is_fixed else self.stage.place(self.tile, ref, step)


def _write_product(stage: RowStage, p: Product, step: Reg) -> None:
    """Each weight is read where it lies, and repeated across the lanes."""
    k, size = stage.k, BYTES[p.matrix.dtype]
    stride, *steps = p.matrix.strides
    pitch, spacing = reversed(steps) if p.transposed else steps

    def entry(ref: Ref, index: Reg) -> Reg:
        return stage.address(ref, step) + (repeat * ref.strides[0] + index) * stage.vector_bytes

    with k.loop(0, p.repeats) as repeat, k.loop(0, p.blocks) as block:
        operand = entry(p.operand, block * p.width)
        for top, height in _tiles(stage, p.height):
            result = entry(p.result, block * p.height + top)
            weights = stage.share.base(p.matrix) + (block * stride + top * pitch) * size
            sums = k.array(height, vector=True)
            for i in range(height):
                sums[i] = k.load(result, i * k.lanes, k.real, 1) if p.adds else -0.0
            for j in _columns(stage, p.width, height):
                x, column = k.load(operand, j * k.lanes, k.real, 1), weights + j * (spacing * size)
                for i in range(height):
                    sums[i] = k.fma(k.load(column, i * pitch, p.matrix.dtype), x, sums[i])
            for i in range(height):
                k.store(sums[i], result, i * k.lanes, k.real, 1)


def _columns(stage: RowStage, width: int, height: int) -> Iterator[Operand]:
    """Drives a Python loop over a tile's columns."""
    if width * height <= UNROLLED_TERMS:
        yield from range(width)
        return
    with stage.k.loop(0, width) as j:
        yield j


def _tiles(stage: RowStage, height: int) -> Iterator[tuple[Reg, int]]:
    """Drives a Python loop over a result's tiles, and gives each one's first entry and height."""
    k, count = stage.k, -(-height // (host().vector_registers - SPARE_REGISTERS))
    even = -(-height // count)
    whole = height // even * even
    with k.loop(0, whole, even) as top:
        yield top, even
    if whole < height:
        yield k.integer(whole), height - whole
