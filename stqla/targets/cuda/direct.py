"""Kernels for products and sums that take less time to run than PyTorch takes to launch its own.

A merged product reads each of its matrices where it lies. Packing them would take longer than one
step's products do, and the packed copy cannot be kept, since an optimiser may change them unseen.
"""

from math import prod
from pathlib import Path

from stqla.targets.binder import DTYPES
from stqla.targets.cuda.frame import MAX_FIELDS, WARP
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.printer import MAX_THREADS, PRELUDE
from stqla.targets.cuda.script import Argument, Launch
from stqla.targets.cuda.views import View, Views

TEMPLATES = PRELUDE + Path(__file__).with_name("direct.cuh").read_text(encoding="utf-8")
TYPES = {dtype: name for name, dtype in DTYPES.items()}
ROWS = 4  # of the batch, which a warp takes together in a product
FEW_ROWS = 8  # With so few rows, only reading the weights takes time, whatever their size.
# The work that takes about as long as a call to PyTorch.
SMALL_PRODUCT = 1 << 25  # multiplications
SMALL_SUM, SHORT_SUM = 1 << 19, 1 << 12  # terms in all the columns, and in one


def product(job: Merged, views: Views) -> Launch | None:
    """The product of a single step, unless it is large or has blocks or repeats."""
    p, batch = job.product, views.batch
    is_small = batch <= FEW_ROWS or batch * p.height * p.width <= SMALL_PRODUCT
    if not is_small or p.blocks * p.repeats > 1 or sum(map(len, job.tiles)) > MAX_FIELDS // 2:
        return None
    result, operand = views.rows(p, p.result, p.height), views.rows(p, p.operand, p.width)
    fields: list[Argument] = [batch, result.address, result.strides[0]]
    fields += operand.address, operand.strides[0]
    real = "f64" if p.matrix.dtype == "f64" else "f32"
    lines, top = [f"Sums<{p.matrix.dtype}, {real}, {ROWS}, {p.height}> sums(fields);"], 0
    for row in job.tiles:
        left = 0
        for tile in row:
            matrix = views.factor(Merged(tile, False, None))
            place = ", ".join(map(str, [top, tile.height, left, tile.width, *matrix.strides]))
            lines.append(f"sums.add<{place}>(fields.at[{len(fields)}]);")
            fields.append(matrix.address)
            left += tile.width
        top += row[0].height
    lines.append(f"sums.finish({int(p.adds)});")
    return _launch("product", lines, fields, p.height * -(-batch // ROWS), views)


def add_up(parts: View, total: View, adds: bool, views: Views) -> Launch | None:
    """The sum of a matrix's rows, if it is small."""
    rows, width = parts.shape
    if rows > SHORT_SUM or prod(parts.shape) > SMALL_SUM:
        return None
    line = f"add_rows<{TYPES[parts.dtype]}, {TYPES[total.dtype]}>(fields);"
    fields: list[Argument] = [parts.address, rows, parts.strides[0], total.address, width, adds]
    return _launch("add_up", [line], fields, width, views)


def _launch(
    name: str, lines: list[str], fields: list[Argument], warps: int, views: Views
) -> Launch:
    head = f'extern "C" __global__ void {name}(const Fields<{len(fields)}> fields) {{'
    source = "\n".join([TEMPLATES, head, *lines, "}"])
    function = views.call.code.device.functions(source, [name])[name]
    blocks = -(-warps * WARP // MAX_THREADS)
    return Launch(function._replace(threads=MAX_THREADS), (blocks, 1), fields)
