"""The CPU, as the compiler sees it."""

from typing import NamedTuple

from stqla.schedule.plan import Hardware, Plan
from stqla.schedule.signature import BYTES
from stqla.step.chunk import Chunked, chunk
from stqla.step.passes import widen_products
from stqla.step.ports import chunked_loops
from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.targets.cpu.across.choice import MARGINS
from stqla.targets.cpu.blocks.head import Head
from stqla.targets.cpu.driver import ThreadDriver
from stqla.targets.cpu.jit import compile_objects, host_key
from stqla.targets.cpu.matmul import SPACINGS, library
from stqla.targets.cpu.microkernel import HEIGHT, MatmulTiles
from stqla.targets.cpu.printer import heap_layout, print_modules
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.threads import Workload, measure

ENTRY = "run"
TASK_VECTORS, MATRIX_TASK_VECTORS = 48, 4
# A matrix state is costly to write, so its checkpoints are rarer.
INTERVAL, MATRIX_INTERVAL, CHUNKED_INTERVAL = 16, 32, 64
# Chunks save no arithmetic here. They keep it in registers, for which a few steps are enough.
CHUNK_STEPS = 16
FEWEST_KEYS, FEWEST_COLUMNS = 32, 32  # of a linear memory that gains from chunks
# Steps have no tape to fill on the way forward, so there chunks need more keys to win.
FORWARD_FACTOR = 2
MOST_READS = 8  # that the writes of one step depend on. The work in a chunk grows as their square.


class ObjectCode(NamedTuple):
    """Object files, and what their caller must know to schedule them and to give them memory."""

    files: list[bytes]
    tiles: MatmulTiles  # of the library of products that they call
    work: Workload
    copy_bytes: int  # of gradients, for each group after the first
    heap_bytes: int  # for each thread
    stage_bytes: tuple[int, int]  # for each row that is under way, and for each of its steps


def identity() -> str:
    """Tests and benchmarks change these limits, to choose the algorithm."""
    return f"{host_key()} {CHUNK_STEPS} {FEWEST_KEYS} {FEWEST_COLUMNS} {MARGINS}"


def prepare(program: Program) -> Program:
    """Products round their factors only as they pack them, and only where that is faster."""
    return widen_products(program)


def hardware(program: Program) -> Hardware:
    interval = MATRIX_INTERVAL if any(len(past.axes) > 1 for past in program.states) else INTERVAL
    if chunked_loops(program, _chunker):
        interval = CHUNKED_INTERVAL
    lanes = host().vector_bytes // BYTES[program.real]
    vectors = TASK_VECTORS, MATRIX_TASK_VECTORS
    return Hardware(
        program.real,
        lanes,
        *vectors,
        interval,
        spacing=max(SPACINGS),
        chunker=_chunker,
        paired=program.half == "bf16" and host().multiplies_bf16,
        half_matrices=next((p.dtype for p in program.parameters if p.dtype == program.half), None),
    )


def _chunker(program: Program, state: Value) -> Chunked | None:
    is_small = count(state.axes) < FEWEST_KEYS * FEWEST_COLUMNS
    if is_small or not (chunked := chunk(program, state, CHUNK_STEPS, fused=True)):
        return None
    head = Head(chunked)
    systems = (value.along[0] for value in chunked.program.values if value.op == "substitute")
    reads = max((rows.size // CHUNK_STEPS for rows in systems), default=0)
    fewest_keys = FEWEST_KEYS * max(reads / 2, 1) * (2 if head.has_gated_columns else 1)
    gains = head.key.size >= fewest_keys and head.column.size >= FEWEST_COLUMNS
    return chunked if gains and reads <= MOST_READS else None


def generate(
    plan: Plan,
    products: ProductWriter | None = None,
    fused_bytes: int | None = None,
    one_row: bool = False,
) -> ObjectCode:
    """A stream brings its own `products`, settles which loops are fused, and knows its batch."""
    products = products or ProductWriter(plan, tiles_for(plan))
    driver = ThreadDriver(plan, products, ENTRY, _fewest_keys(plan), fused_bytes, one_row)
    heap_bytes = max(heap_layout(kernel)[1] for kernel in driver.kernels)
    work = measure(plan, products.packed_bytes)
    stages = [(each.state_bytes, each.step_bytes) for each in driver.memories]
    stage_bytes = max((s[0] for s in stages), default=0), max((s[1] for s in stages), default=0)
    files = compile_objects(driver.kernels)
    return ObjectCode(
        files, tiles_for(plan), work, driver.gradients.copy_bytes, heap_bytes, stage_bytes
    )


def source(plans: dict[str, Plan]) -> str:
    tiles = tiles_for(next(iter(plans.values())))
    kernels = []
    for name, plan in plans.items():
        kernels += ThreadDriver(plan, ProductWriter(plan, tiles), name, _fewest_keys(plan)).kernels
    return print_modules([*kernels, *library(tiles)], host(), apart=False)[0]


def _fewest_keys(plan: Plan) -> int:
    return FEWEST_KEYS * (1 if plan.backwards else FORWARD_FACTOR)


def tiles_for(plan: Plan) -> MatmulTiles:
    # Each column of vectors takes a register for each row of a tile, and two more for its factors.
    hardware, vectors = plan.hardware, host().vector_registers // (HEIGHT + 2)
    narrowing = hardware.paired, hardware.half_matrices
    return MatmulTiles(hardware.real, hardware.lanes, vectors, *narrowing)
