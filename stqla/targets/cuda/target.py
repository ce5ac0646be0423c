"""NVIDIA GPUs, as the compiler sees them."""

from stqla.codegen.kernel import COMPARISONS
from stqla.graphs import reachable
from stqla.schedule.partition import lane_of, rank_axes
from stqla.schedule.plan import Hardware, Plan, unlooped
from stqla.schedule.signature import BYTES, Role
from stqla.step.program import Program, rebuild
from stqla.step.value import Value, m
from stqla.targets.cuda.frame import WARP
from stqla.targets.cuda.jobs import CudaSource, Job, LoopJob, MemoryJob, sweeps_of
from stqla.targets.cuda.lane_groups import spread
from stqla.targets.cuda.printer import CudaFunction, print_module
from stqla.targets.cuda.twin import chunker
from stqla.targets.cuda.writer import CudaWriter
from stqla.targets.triton import jit

# The steps between checkpoints. A backward sweep holds the loads and states of a whole interval in
# registers, so the long one is only for a step that has few of those, or for a small matrix state.
LONG_INTERVAL, SHORT_INTERVAL = 16, 8
FEW_STREAMS = 5  # vectors that a step loads, carries or stores
FEW_HELD = 32  # entries of a matrix state, along any axis that lies within a thread
SCALAR_WORK = 8192  # operations that take one thread about as long as a step's few launches
JUMPS = (*COMPARISONS, "sign", "floor", "ceil", "round", "remainder")
APPROXIMATED = ("div", "sqrt", "rsqrt")  # In float32, a GPU's quick ones are up to 2 ulps off.
TINY = 1e-6  # A comparison with a smaller number than this only keeps a divisor away from 0.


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
        few = len(streams) + len(program.outputs) <= FEW_STREAMS
        light = few and program.real == "f32" and not half
        lanes *= 1 + half
    return Hardware(
        real=program.real,
        lanes=lanes,
        vectors=1,
        matrix_vectors=1,
        interval=LONG_INTERVAL if light else SHORT_INTERVAL,
        half=half,
        scalar_work=SCALAR_WORK,
        gathers=True,
        chunker=chunker,
        chunk_checkpoints=Role.BOUNDARY,
        retile=spread,
        exact_division=program.real == "f32" and _jumps_on_a_quotient(program),
    )


def _jumps_on_a_quotient(program: Program) -> bool:
    """Whether the last bit of a quotient or a root can matter much. A GPU's quick division gives
    41 / 41 as just under 1, and its `floor` is then 0."""

    def tested(value: Value) -> tuple[Value, ...]:
        if value.op == "where":
            return value.args[:1]
        is_guard = value.op == "lt" and 0 < value.args[1].number < TINY
        return value.args if value.op in JUMPS and not is_guard else ()

    def sources(value: Value) -> tuple[Value, ...]:
        if value.op == "matmul" or value.op in JUMPS:
            return ()
        return value.args[:1] if value.op == "surrogate" else program.sources(value)

    read = reachable((arg for value in program.values for arg in tested(value)), sources)
    return any(value.op in APPROXIMATED for value in read)


def generate(plan: Plan) -> CudaSource:
    writer = CudaWriter(plan, "backward" if plan.backwards else "forward")
    functions = {kernel.name: CudaFunction(kernel) for kernel in writer.kernels}
    sweeps = [*sweeps_of([*writer.jobs, *writer.after])]
    return CudaSource(
        print_module(functions[job.main] for job in sweeps),
        print_module(functions[name] for job in sweeps for name in job.splitting),
        writer.jobs,
        writer.plan.sums,
        writer.after,
        writer.plan.signature.footprint.row_bytes | {Role.SEGMENT: writer.segment_bytes},
        writer.packed_bytes,
        {name: function.heap_bytes for name, function in functions.items()},
        sorted(writer.paired),
    )


def source(plans: dict[str, Plan]) -> str:
    writers = [CudaWriter(plan, name) for name, plan in plans.items()]
    text = print_module(CudaFunction(kernel) for writer in writers for kernel in writer.kernels)
    for writer in writers:
        for what, kernels in filter(None, map(_in_triton, writer.jobs)):
            joined = "\n\n".join([jit.PRELUDE, *kernels])
            text += f"\n/* {what} of {writer.name}, in Triton.\n\n{joined}*/\n"
    return text


def _in_triton(job: Job) -> tuple[str, list[str]] | None:
    """For a job that has Triton kernels: what it is, and the first choice for each kernel."""
    if isinstance(job, MemoryJob) and job.chunks.source:
        return "A linear memory", [cuts[0].text for cuts in job.chunks.source.kernels]
    if isinstance(job, LoopJob) and job.code:
        kernels = filter(None, [job.code.whole, *unlooped(job.code.steps[:1])])
        return "A dense loop", [tries[0].text for tries in kernels]
    return None
