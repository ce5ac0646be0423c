"""Writes the Triton kernels of a chunk program. Their text holds numbers and generated names."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from math import prod
from typing import NamedTuple

from stqla.step.program import rebuild
from stqla.step.value import Axis, DType, Shape, Value, count, m, strides_of
from stqla.targets.triton.chunk_printer import ChunkPrinter, Storage
from stqla.targets.triton.indexing import ChunkTiling, Cut
from stqla.targets.triton.stages import Stage, Staging
from stqla.targets.triton.work import INVERSE, RENAMINGS, Work

# From the fastest to the one that needs the fewest registers.
WIDE = Cut(keys=64, columns=64, sums=4)
SQUARE = Cut(keys=32, columns=32, sums=4)
SLIM = Cut(keys=16, columns=32, sums=2)
LEAST = Cut(keys=16, columns=16, sums=1, apart=True)
STATE_COLUMNS = 32  # at most, since only columns and heads spread the state's pass over the device
ALIGNED = 64  # elements, at a multiple of which each value starts in the working memory


class TileKernel(NamedTuple):
    """Its arguments are `alarms`, `steps` and `given`, and for each buffer its address and its
    strides from tick to tick and from row to row."""

    name: str
    text: str
    buffers: tuple[int, ...]  # positions in a list of the streams and then the working memories
    blocks: int  # for each row and chunk, or for each row if it is sequential
    is_sequential: bool


class TritonSource(NamedTuple):
    kernels: list[list[TileKernel]]  # in the order of their launches, each in several cuts
    working: dict[DType, int]  # the elements of each working memory, for each row and chunk


class ChunkCode(NamedTuple):
    work: Work
    source: TritonSource | None  # None in float64
    half: bool  # whether the layer's outputs are rounded more than TF32 rounds


def chunk_code(work: Work, half: bool, narrow: bool) -> ChunkCode:
    """If `narrow`, most products are in bfloat16. Otherwise they are in TF32, which is as precise
    as float16 and does not overflow."""
    if work.real != "f32":
        return ChunkCode(work, None, half)
    return ChunkCode(work, _KernelWriter(_narrowed(work) if narrow else work).source(narrow), half)


def _narrowed(work: Work) -> Work:
    """Rounds the factors of products to bfloat16, except in a product with the inverse, whose
    entries nearly cancel when keys repeat."""
    tiles = ChunkTiling(work, WIDE)

    def rounded(value: Value) -> Value:
        if value.op == "where" and value.args[2] == m.number(0, work.real):  # It is a mask.
            kept, zero = rounded(value.args[1]), m.number(0, "bf16")
            return replace(value, args=(value.args[0], kept, zero), dtype="bf16")
        if value.op not in RENAMINGS:
            return m.cast(value, "bf16")
        return (m.view if value.op == "view" else m.spread)(rounded(value.args[0]), value.axes)

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if tiles.is_product(value) and not any(arg.op == INVERSE for arg in args):
            args = tuple(map(rounded, args))
        return rebuild(value, args)

    program = work.program.rewritten(visit)
    stores = zip(program.outputs.values(), (stream for _, stream in work.stores), strict=True)
    return work._replace(states=dict(program.states), stores=list(stores))


class _KernelWriter:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.tiles = ChunkTiling(work, WIDE)
        self.stages = Staging(work, self.tiles)
        self.working: dict[DType, int] = {}
        self.given = {value: self._in_stream(value, n) for value, n in work.loads.items()}
        self.results = [(value, self._in_stream(value, n)) for value, n in work.stores]
        # A result is loaded from its own stream, unless that rounds it.
        self.sites = {v: site for v, site in self.results if site.dtype == v.dtype}
        self.inner = {
            v: self._in_working_memory(v) for v in self.stages.kept if v not in self.sites
        }
        self.sites |= self.inner | {v: site for v, site in self.given.items() if v.op != "past"}

    def _in_stream(self, value: Value, position: int) -> Storage:
        ref, clock = self.work.streams[position]
        now = value.axes[0] if clock == "step" else None
        strides = {axis: ref.stride(axis) for axis in value.axes if axis != now}
        return Storage(f"b{position}", ref.dtype, strides, clock=clock, now=now)

    def _in_working_memory(self, value: Value) -> Storage:
        tiled = self.tiles.tiled(value.axes)
        axes = (*(axis for axis in value.axes if axis not in tiled), *tiled)
        offset = self.working.get(value.dtype, 0)
        self.working[value.dtype] = offset + -(-count(axes) // ALIGNED) * ALIGNED
        position = len(self.work.streams) + list(self.working).index(value.dtype)
        strides = dict(zip(axes, strides_of(axes), strict=True))
        return Storage(f"b{position}", value.dtype, strides, offset)

    def source(self, narrow: bool) -> TritonSource:
        kernels: list[list[TileKernel]] = []
        for stage in self.stages.roots:
            name = f"{'state' if stage.is_sequential else 'chunks'}{len(kernels)}"
            # Products in TF32, and the scans of a halving, are known to need the later cuts.
            halves, has_key = stage in self.stages.halving, self.work.key in stage.grid
            cuts = [WIDE] * (narrow and not halves)
            cuts += [SQUARE] * (not (halves and has_key)) + [SLIM, LEAST]
            # A lean cut follows each plain one. The state's pass has only a slim one, since several
            # warps would hold copies of a square tile of the state.
            for cut in [SLIM] if stage.is_sequential else [c for c in cuts if c != WIDE]:
                cuts.insert(cuts.index(cut) + 1, cut._replace(lean=True))
            kernels.append([*dict.fromkeys(self._kernel(name, stage, cut) for cut in cuts)])
        return TritonSource(kernels, self.working)

    def _kernel(self, name: str, stage: Stage, cut: Cut) -> TileKernel:
        write = self._sequential if stage.is_sequential else self._parallel
        roots = self.stages.roots[stage]
        p = write(stage, roots, cut)
        buffers = [f"{buffer}, {buffer}_step, {buffer}_row" for buffer in p.buffers]
        text = p.function(name, ["alarms, steps, given", *buffers])
        positions = tuple(int(buffer[1:]) for buffer in p.buffers)
        blocks = prod(map(p.tiles.turns, stage.grid))
        blocks *= len(roots) if cut.apart and not stage.is_sequential else 1
        return TileKernel(name, text, positions, blocks, stage.is_sequential)

    def _begin(self, stage: Stage, cut: Cut, computed: Iterable[Value]) -> ChunkPrinter:
        """Starts a kernel. Neighbouring blocks take the same chunk, so they share its loads in the
        cache."""
        tiles, own = (
            ChunkTiling(self.work, cut),
            {value for value in computed if value.op != "input"},
        )
        sites = {value: site for value, site in self.sites.items() if value not in own}
        carried = self.stages.carried if stage.is_sequential else ()
        p, size = ChunkPrinter(tiles, self.work.now, sites, carried), self.work.now.size
        p.hidden_zero = "(given >> 1)" if cut.lean else None  # `given` is 0 or 1
        p.say("block = tl.program_id(0)")
        for axis in reversed(stage.grid):
            if (turns := tiles.turns(axis)) > 1:
                p.say(f"{tiles.counter(axis)}, block = block % {turns}, block // {turns}")
        p.say(f"chunks = (steps + {size - 1}) // {size}")
        return p

    def _enter_chunk(self, p: ChunkPrinter, number: str) -> None:
        p.say(f"chunk = tl.cast({number}, tl.int64)")
        size = self.work.now.size
        p.say(f"last = tl.minimum(steps - 1 - chunk * {size}, {size - 1}).to(tl.int32)")

    def _store(self, p: ChunkPrinter, value: Value, turn: int | None, checks: bool) -> None:
        wanted = p.tiles.whole(value, turn)
        for result, site in self.results:
            if result == value:
                p.store(site, wanted, p.tile(wanted), checks)
        if value in self.inner:
            p.store(self.inner[value], wanted, p.tile(wanted), False)

    def _parallel(self, stage: Stage, roots: list[Value], cut: Cut) -> ChunkPrinter:
        p = self._begin(stage, cut, roots)
        if apart := cut.apart and len(roots) > 1:
            p.say(f"part, block = block % {len(roots)}, block // {len(roots)}")
        p.say("row = tl.cast(block // chunks, tl.int64)")
        self._enter_chunk(p, "block % chunks")
        for n, part in enumerate([[root] for root in roots] if apart else [roots]):
            with p.scope(f"if part == {n}:") if apart else nullcontext():
                p.expect([p.tiles.whole(value) for value in part])
                for value in part:
                    self._store(p, value, None, checks=True)
        return p

    def _sequential(self, stage: Stage, roots: list[Value], cut: Cut) -> ChunkPrinter:
        """The state's pass. All that it computes goes into the state, which never loses an infinity
        or a NaN, so only the final state is checked for those."""
        cut = cut._replace(columns=min(cut.columns, STATE_COLUMNS))
        p = self._begin(stage, cut, [*roots, *self.stages.carried])
        work, tiles = self.work, p.tiles
        assert work.state
        p.say("row = tl.cast(block, tl.int64)")
        turns = range(tiles.turns(work.key))
        pasts = [tiles.whole(work.state, turn) for turn in turns]
        held = [p.load(self.given[work.state], past, "(given != 0)") for past in pasts]
        turn_range = "tl.range(chunks, disable_licm=True)" if cut.lean else "range(chunks)"
        with p.scope(f"for turn in {turn_range}:"):
            self._enter_chunk(p, "chunks - 1 - turn" if work.backwards else "turn")
            p.known |= zip(pasts, held, strict=True)
            reads = [v for v in work.program.values if self._reads_state(v, stage.grid)]
            if reads[1:]:
                p.sum_unrolled([tiles.whole(value) for value in reads])
            for value in roots:
                with p.loops(_other_loops(tiles, value, (*stage.grid, work.key))):
                    for turn in turns if work.key in value.axes else [None]:
                        self._store(p, value, turn, checks=False)
            new = [p.tile(tiles.whole(work.program.states[work.state], turn)) for turn in turns]
            for name, tile, past in zip(held, new, pasts, strict=True):
                p.say(f"{name} = tl.broadcast_to({tile}, {past.shape})")
        for name, past in zip(held, pasts, strict=True):
            p.store(self._in_stream(work.state, len(work.streams) - 1), past, name, checks=True)
        return p

    def _reads_state(self, value: Value, grid: Shape) -> bool:
        """Whether it is a plain product of the state with keys, in the state's pass."""
        plain = value.over == (self.work.key,) and self.tiles.spanned(value.axes) == grid
        return plain and value in self.stages.carried and self.work.state in value.args


def _other_loops(tiles: ChunkTiling, value: Value, known: tuple[Axis, ...]) -> Shape:
    return tuple(a for a in tiles.spanned(value.axes) if a not in known and tiles.turns(a) > 1)
