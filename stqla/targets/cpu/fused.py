"""Runs a plan's small loops as fused ones, and packs their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from stqla.codegen.frame import STEPS
from stqla.codegen.fused import write_fused
from stqla.codegen.kernel import Kernel, Reg
from stqla.schedule.fused import Fused, fuse_loops, fuse_products
from stqla.schedule.memory import aligned
from stqla.schedule.panels import Core
from stqla.schedule.plan import Pass, Plan
from stqla.schedule.signature import BYTES
from stqla.targets.cpu.microkernel import transposed
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import LOOP_WORKERS, PACKED, TURN_ROWS, Share

NEAR_BYTES, FAR_BYTES = 20 << 10, 5 << 18  # of weights: see `Core`
LARGE_NEAR_BYTES = 40 << 10  # in a large cache, unless training fills that with saved values
# With more weights than this, rows gain by sharing their loads, and packing takes a while. So such
# a loop is fused only in calls that give each thread one row, and that have some steps.
ALWAYS_BYTES, FEWEST_STEPS = 32 << 10, 7


class FusedLoop:
    """A fused body and its packed weights. If some calls run its passes instead, `unfused` writes
    their products."""

    def __init__(self, fused: Fused, unfused: ProductWriter | None) -> None:
        self.fused, self.unfused, self.offset = fused, unfused, 0

    @contextmanager
    def placed(self, products: ProductWriter) -> Iterator[None]:
        """Makes room for the packed weights of the body and of the passes that are written
        meanwhile. A call packs only one of the two, so they share their memory."""
        self.offset = products.packed_bytes
        other = self.unfused or products
        other.packed_bytes = self.offset
        yield
        end = self.offset + aligned(self.fused.packed_bytes)
        products.packed_bytes = max(end, other.packed_bytes)

    def is_chosen(self, share: Share) -> Reg:
        """1 if this call runs it as one body, and 0 if it runs its passes."""
        k = share.k
        if not self.unfused:
            return k.integer(1)
        limits = [(FEWEST_STEPS, share[STEPS]), (share[TURN_ROWS], 1), (share[LOOP_WORKERS], 1)]
        return reduce(k.mul, (k.integer(k.le(*pair)) for pair in limits))

    def steps(self, share: Share, first: Reg, last: Reg) -> None:
        """Writes the steps of a range of rows. The rows are innermost, since the processor can
        then overlap one with the next. They run backwards when time does, so that each buffer is
        walked in one direction."""
        window, packed = share.window, share.working(PACKED) + self.offset
        with (
            share.in_time_order(window.start, window.stop) as step,
            share.in_time_order(first, last) as row,
        ):
            write_fused(share, self.fused, packed, window, step, row)

    def pack(self, share: Share, packers: dict[str, Kernel]) -> None:
        """It adds the routines that it calls to the `packers`."""
        k, fused, chosen = share.k, self.fused, self.is_chosen(share)
        with k.when(chosen, k.eq(share.first_worker, 0)):
            for rows, position, span in fused.packing():
                whole = rows.ref.buffer
                source = share.base(whole) + rows.ref.offset * BYTES[whole.dtype]
                packed = share.working(PACKED) + (self.offset + position * fused.lanes * fused.size)
                way = whole.dtype, rows.pitch < rows.spacing, min(rows.pitch, rows.spacing)
                name = "_".join(map(str, [k.name, fused.lanes, *way]))
                if name not in packers:
                    packers[name] = Kernel(name, k.real, fused.lanes)
                    _write_packer(packers[name], *way)
                k.call(name, packed, span, source, *rows[1:])
        if self.unfused:
            with k.when(1 - chosen):
                self.unfused.pack(share)


def with_fused_loops(
    plan: Plan, products: ProductWriter, always: int | None
) -> list[Pass | FusedLoop]:
    """The plan's passes. If `always` is given, every call fuses the loops with up to so many bytes
    of weights, and no others."""
    hardware, most = plan.hardware, FAR_BYTES if always is None else always
    near = LARGE_NEAR_BYTES if host().has_large_l1 and not plan.signature.trains else NEAR_BYTES
    core = Core(hardware.lanes, host().vector_registers, near, most)
    found = fuse_loops(plan.passes, core, hardware.real)
    if always is None and not hardware.paired:
        found = fuse_products(found, core, hardware.real)
    passes: list[Pass | FusedLoop] = []
    for each in found:
        if not isinstance(each, Fused):
            passes.append(each)
        elif always is None and each.packed_bytes > max(ALWAYS_BYTES, near):
            passes.append(FusedLoop(each, unfused := ProductWriter(plan, products.tiles)))
            unfused.interleaved = products.interleaved
        else:
            passes.append(FusedLoop(each, None))
            # A call of one step takes these terms together, which it cannot if some are fused.
            for result, terms in list(products.interleaved.items()):
                if not set(terms).isdisjoint(each.products):
                    del products.interleaved[result]
    return passes


def _write_packer(k: Kernel, dtype: str, by_columns: bool, stride: int) -> None:
    """packed[j * span] = source[:height, j]. It loads vectors along the shorter `stride`."""
    names = "packed span source height width pitch spacing"
    packed, span, source, height, width, pitch, spacing = k.declare(*names.split())

    def put(column: Reg, vector: Reg) -> None:
        k.store(vector, packed, column * span * k.lanes, k.real, 1)

    if by_columns:
        with k.loop(0, width) as j:
            put(j, k.load(source, j * spacing, dtype, stride, height))
        return
    square = k.array(k.lanes, vector=True)
    with k.loop(0, width, k.lanes) as start:
        count = k.min(width - start, k.lanes)
        with k.loop(0, k.lanes) as i:
            square[i] = 0.0
            with k.when(k.lt(i, height)):
                square[i] = k.load(source, i * pitch + start * stride, dtype, stride, count)
        for n, column in enumerate(transposed(k, [square[n] for n in range(k.lanes)])):
            square[n] = column
        with k.loop(0, count) as j:
            put(start + j, square[j])
