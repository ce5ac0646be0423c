"""NVIDIA GPUs, as the compiler sees them."""

from typing import NamedTuple

from stqla.schedule.partition import lane_of, rank_axes
from stqla.schedule.plan import Hardware, Plan, unlooped
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.program import Program, rebuild
from stqla.step.value import Value, m
from stqla.targets.cuda.driver import (
    Dense,
    Job,
    Launches,
    Twinned,
    WarpDriver,
    launches_of,
    leaves_of,
)
from stqla.targets.cuda.frame import WARP
from stqla.targets.cuda.groups import spread
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.printer import CudaFunction, print_module
from stqla.targets.cuda.twin import chunker
from stqla.targets.triton import jit

# The backward sweep holds an interval's loads and states in registers. So the interval is the long
# one only if a step has few of those, or if a thread holds little of a matrix state.
LONG_INTERVAL, SHORT_INTERVAL = 16, 8
FEW_STREAMS, FEW_HELD = 5, 32
SCALAR_WORK = 8192  # operations that take one thread about as long as a step's few launches


class CudaSource(NamedTuple):
    """The kernels' source, and what to launch in which order."""

    main: str
    splitting: str  # the kernels that only a call that is split in time needs
    jobs: list[Job]
    sums: dict[Ref, Ref]  # as in a plan; they come after `jobs`, and before `after`
    after: list[Launches]
    row_bytes: dict[Role, int]  # of each table
    packed_bytes: int
    heap_bytes: dict[str, int]  # for each warp of each kernel
    paired: list[int]  # the ports that are read or written two elements at a time
    multiplied: list[int]  # the sequences that a product reads or writes


def identity() -> str:
    return "cuda"  # The source is the same for every device.


def prepare(program: Program) -> Program:
    """Copies an input that meets matrices both now and with a delay. The copy then lies beside the
    delayed value, and one product serves for both."""
    delayed = {new.args[0] if new.op == "cast" else new for new in program.states.values()}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "matmul":
            args = tuple(m.copy(a) if a.op == "input" and a in delayed else a for a in args)
        return rebuild(value, args)

    return program.rewritten(visit)


def hardware(program: Program) -> Hardware:
    """A task is one vector wide. In half precision a thread takes two coordinates, so that a warp
    still moves 128 bytes at once, unless a matrix state needs the registers."""
    half = all(BYTES[value.dtype] == 2 for value in program.outputs.values())
    ranking, lanes = rank_axes(program), WARP
    if matrices := [past for past in program.states if len(past.axes) > 1]:
        held = [a.size for past in matrices for a in past.axes if a != lane_of(past.axes, ranking)]
        light = max(held) <= FEW_HELD
    else:
        streams = [v for v in program.values if v.op in ("input", "matmul", "past") and v.axes]
        light = (
            program.real == "f32"
            and not half
            and len(streams) + len(program.outputs) <= FEW_STREAMS
        )
        lanes *= 1 + half
    interval = LONG_INTERVAL if light else SHORT_INTERVAL
    return Hardware(
        program.real,
        lanes,
        1,
        1,
        interval,
        half,
        SCALAR_WORK,
        gathers=True,
        chunker=chunker,
        chunk_checkpoints=Role.BOUNDARY,
        retile=spread,
    )


def generate(plan: Plan) -> CudaSource:
    driver = WarpDriver(plan, "backward" if plan.backwards else "forward")
    functions = {kernel.name: CudaFunction(kernel) for kernel in driver.kernels}
    jobs = [*leaves_of(driver.jobs), *driver.after]
    launches = [*launches_of(jobs)]
    products = [job.product for job in jobs if isinstance(job, Merged)]
    ends = [ref for p in products for ref in (p.operand, p.result) if ref.role is Role.SEQUENCE]

    return CudaSource(
        print_module(functions[each.main] for each in launches),
        print_module(functions[name] for each in launches for name in each.splitting),
        driver.jobs,
        driver.plan.sums,
        driver.after,
        driver.plan.signature.footprint.row_bytes | {Role.SEGMENT: driver.segment_bytes},
        driver.packed_bytes,
        {name: function.heap_bytes for name, function in functions.items()},
        sorted(driver.paired),
        sorted({ref.slot for ref in ends}),
    )


def source(plans: dict[str, Plan]) -> str:
    drivers = [WarpDriver(plan, name) for name, plan in plans.items()]
    text = print_module(CudaFunction(kernel) for driver in drivers for kernel in driver.kernels)
    for driver in drivers:
        for what, kernels in filter(None, map(_in_triton, driver.jobs)):
            joined = "\n\n".join([jit.PRELUDE, *kernels])
            text += f"\n/* {what} of {driver.name}, in Triton.\n\n{joined}*/\n"
    return text


def _in_triton(job: Job) -> tuple[str, list[str]] | None:
    """What it is, and the first choice for each of its kernels."""
    if isinstance(job, Twinned) and job.chunks.source:
        return "A linear memory", [cuts[0].text for cuts in job.chunks.source.kernels]
    if isinstance(job, Dense) and job.code:
        kernels = filter(None, [job.code.whole, *unlooped(job.code.steps[:1])])
        return "A dense loop", [tries[0].text for tries in kernels]
    return None
