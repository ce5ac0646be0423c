"""A kernel for a merged product of few rows, which reads each of its matrices where it lies.

Packing the weights would take longer than one step's products do, and cannot be done once for all
steps, since an optimiser may change them unseen.
"""

from pathlib import Path

from stqla.targets.cuda.device import Device
from stqla.targets.cuda.frame import MAX_FIELDS, WARP
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.printer import MAX_THREADS, PRELUDE
from stqla.targets.cuda.script import Argument, Launch
from stqla.targets.cuda.views import Views

KERNEL = Path(__file__).with_name("direct.cuh").read_text(encoding="utf-8")
ROWS = 4  # of the batch, which a warp takes together
FEW_ROWS = 8  # for which reading the weights is all that takes time
SMALL_WORK = 1 << 25  # multiplications that take about as long as a call of the library


def suits(job: Merged, batch: int) -> bool:
    p, matrices = job.product, sum(map(len, job.tiles))
    small = batch <= FEW_ROWS or batch * p.height * p.width <= SMALL_WORK
    return small and p.blocks == p.repeats == 1 and matrices < MAX_FIELDS // 2


def launch_for(job: Merged, views: Views, device: Device) -> Launch:
    p = job.product
    result, operand = views.rows(p, p.result, p.height), views.rows(p, p.operand, p.width)
    fields: list[Argument] = [views.batch, result.address, result.strides[0]]
    fields += operand.address, operand.strides[0]
    lines, top = [], 0
    for row in job.tiles:
        left = 0
        for tile in row:
            matrix = views.factor(Merged(tile, False, None))
            place = ", ".join(map(str, [top, tile.height, left, tile.width, *matrix.strides]))
            lines.append(f"  sums.add<{place}>(fields.at[{len(fields)}]);")
            fields.append(matrix.address)
            left += tile.width
        top += row[0].height
    real = "f64" if p.matrix.dtype == "f64" else "f32"
    text = [
        f'extern "C" __global__ void direct(const Fields<{len(fields)}> fields) {{',
        f"  Sums<{p.matrix.dtype}, {real}, {ROWS}, {p.height}> sums(fields);",
        *lines,
        f"  sums.finish({int(p.adds)});",
        "}",
    ]
    function = device.functions("\n".join([PRELUDE, KERNEL, *text]), ["direct"])["direct"]
    blocks = -(-p.height * -(-views.batch // ROWS) * WARP // MAX_THREADS)
    return Launch(function._replace(threads=MAX_THREADS), (blocks, 1), fields)
