"""The CPU, as the compiler sees it."""

from typing import NamedTuple

from stqla.schedule.plan import Hardware, Plan
from stqla.schedule.signature import BYTES
from stqla.step.passes import round_products
from stqla.step.program import Program
from stqla.targets.cpu.driver import ThreadDriver
from stqla.targets.cpu.jit import compile_objects, host_key
from stqla.targets.cpu.matmul import SPACINGS, library
from stqla.targets.cpu.microkernel import HEIGHT, MatmulTiles
from stqla.targets.cpu.printer import heap_layout, print_modules
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.threads import Workload, measure

ENTRY = "run"
TASK_VECTORS, MATRIX_TASK_VECTORS = 48, 4
# A matrix state is costly to write, so its checkpoints are rarer.
INTERVAL, MATRIX_INTERVAL = 16, 32


class ObjectCode(NamedTuple):
    """Object files, and what their caller must know to schedule them and to give them memory."""

    files: list[bytes]
    tiles: MatmulTiles  # of the library of products that they call
    work: Workload
    copy_bytes: int  # of gradients, for each group after the first
    heap_bytes: int  # for each thread


identity = host_key


def prepare(program: Program) -> Program:
    """Few processors do arithmetic in half precision, so products here round nothing."""
    return round_products(program, program.real)


def hardware(program: Program) -> Hardware:
    interval = MATRIX_INTERVAL if any(len(past.axes) > 1 for past in program.states) else INTERVAL
    lanes = host().vector_bytes // BYTES[program.real]
    vectors = TASK_VECTORS, MATRIX_TASK_VECTORS
    return Hardware(program.real, lanes, *vectors, interval, spacing=max(SPACINGS))


def generate(plan: Plan) -> ObjectCode:
    tiles = _tiles(plan)
    driver = ThreadDriver(plan, tiles, ENTRY)
    heap_bytes = max(heap_layout(kernel)[1] for kernel in driver.kernels)
    work = measure(plan, driver.products.packed_bytes)
    return ObjectCode(
        compile_objects(driver.kernels), tiles, work, driver.products.copy_bytes, heap_bytes
    )


def source(plans: dict[str, Plan]) -> str:
    tiles = _tiles(next(iter(plans.values())))
    kernels = [k for name, plan in plans.items() for k in ThreadDriver(plan, tiles, name).kernels]
    return print_modules([*kernels, *library(tiles)], host(), apart=False)[0]


def _tiles(plan: Plan) -> MatmulTiles:
    # Each column of vectors takes a register for each row of a tile, and two more for its factors.
    return MatmulTiles(
        plan.hardware.real, plan.hardware.lanes, host().vector_registers // (HEIGHT + 2)
    )
