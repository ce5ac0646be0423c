"""What a plan compiles to: the source of its kernels, and the jobs that launch them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stqla.schedule.plan import Loop, unlooped
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.targets.cuda.dense.kernels import LoopCode
from stqla.targets.cuda.merge import Merged
from stqla.targets.triton.kernels import ChunkCode


class SweepJob(NamedTuple):
    """The names of a sweep's kernels, and what the choice of their grid depends on."""

    main: str
    tasks: int  # for each row of the batch
    lead: int | None = None  # as in `Split`, or None if the sweep cannot be split in time
    # The summary and the scan of each round. They run before `main` if the sweep is split.
    rounds: tuple[tuple[str, str], ...] = ()
    totals: tuple[Ref, ...] = ()
    steps: int = 0  # its own number of steps, or 0 if it takes those of the call
    once: bool = False  # whether it has one row, whatever the batch
    one_warp: bool = False  # whether each block must be a single warp
    packs: bool = False  # whether it only copies weights into the packed memory

    @property
    def splitting(self) -> list[str]:
        return [name for pair in self.rounds for name in pair]


class MemoryJob(NamedTuple):
    """A linear memory in chunks. The `twin` takes short calls and rows that raise an alarm."""

    chunks: ChunkCode
    twin: list[SweepJob]


class LoopJob(NamedTuple):
    """A dense loop in two forms: Triton kernels, and a plain loop of products and sweeps."""

    code: LoopCode | None  # None if Triton's tiles do not suit the loop
    before: list[SweepJob]  # the packing and zeroing that only the plain loop needs
    plain: Loop[SweepJob | Merged]


Job = SweepJob | Merged | MemoryJob | LoopJob


class CudaSource(NamedTuple):
    main: str  # the CUDA C++ that every call needs
    splitting: str  # the kernels that only a call that is split in time needs
    jobs: list[Job]
    sums: dict[Ref, Ref]  # as in a plan; they run after `jobs`, and before `after`
    after: list[SweepJob]
    row_bytes: dict[Role, int]  # of each table
    packed_bytes: int
    heap_bytes: dict[str, int]  # for each warp of each kernel
    paired: list[int]  # the ports that are read or written two elements at a time

    @property
    def sweeps(self) -> list[SweepJob]:
        return [*sweeps_of([*self.jobs, *self.after])]

    @property
    def products(self) -> list[Merged]:
        return [job for job in _leaves_of(self.jobs) if isinstance(job, Merged)]


def sweeps_of(jobs: Iterable[Job]) -> Iterator[SweepJob]:
    return (job for job in _leaves_of(jobs) if isinstance(job, SweepJob))


def _leaves_of(jobs: Iterable[Job]) -> Iterator[SweepJob | Merged]:
    """The sweeps and the products, with those of plain loops and of twins."""
    for job in jobs:
        if isinstance(job, LoopJob):
            yield from unlooped([*job.before, job.plain])
        else:
            yield from job.twin if isinstance(job, MemoryJob) else [job]
