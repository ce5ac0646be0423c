"""Cuts a chunk program into kernels, and decides what passes between them through memory.

One kernel takes the state through the chunks. Each of the others works on all chunks at once, and
gives the values that span the same axes: the square ones (scores, decays and the inverse), those
with a key, or those with columns. So a block holds few tiles at a time. Coordinatewise work is done
wherever it is needed, and a product or a scan is stored only if it would otherwise be repeated.
"""

from collections import defaultdict
from typing import NamedTuple

from stqla.step.halving import LEVEL
from stqla.step.value import INDEXING, Shape, Value
from stqla.targets.triton.indexing import COSTLY, INVERSE, SCANS, ChunkTiling, Wanted
from stqla.targets.triton.work import RENAMINGS, Work

# A stage runs before all stages of smaller depth. Square values get odd depths and the others even
# ones, so that values of one kind gather in few kernels. The state's pass has this depth.
STATE_DEPTH = 1000


class Stage(NamedTuple):
    """One kernel."""

    depth: int
    grid: Shape  # the axes that its blocks divide, besides rows and chunks
    inverts: bool = False  # An inverse takes all of a block's registers, so it has its own kernel.

    @property
    def is_sequential(self) -> bool:
        return self.depth == STATE_DEPTH


class Use(NamedTuple):
    """A tile that a stage needs."""

    stage: Stage
    wanted: Wanted
    loops: tuple[str, ...]  # the counters of the grid, and of the loops around it

    @property
    def repeats(self) -> bool:
        """Whether several blocks, or several turns of a loop, want the same tile."""
        followed = {counter for index in self.wanted.indices for counter in index.follows}
        return self.stage.is_sequential or not followed.issuperset(self.loops)


class Staging:
    """`roots` are what each stage computes, and `kept` those of them that later ones load."""

    def __init__(self, work: Work, tiles: ChunkTiling) -> None:
        self.work, self.tiles, self.fed_by_state = work, tiles, work.fed_by_state()
        # A value as large as the state takes less time to compute in its pass than to load there.
        large = {v for v in work.program.values if v.args and {work.key, work.column} <= {*v.axes}}
        # The state's pass computes the `carried` values.
        self.carried = work.feeding_state() & (self.fed_by_state | large)
        # A turn of that pass is short, and needs few registers, if its factors are stored for it.
        self.factors = {_renamed(a) for v in self.carried if tiles.is_product(v) for a in v.args}
        self.roots: dict[Stage, list[Value]] = defaultdict(list)
        self.halving: set[Stage] = set()  # the stages that loop over the levels of a halving
        self.kept: list[Value] = []
        self.uses: dict[Value, dict[Use, None]] = defaultdict(dict)
        program = work.program
        self.costly: set[Value] = set()  # those that take more than coordinatewise work on loads
        for value in program.values:
            alike = (arg for arg in value.args if len(arg.axes) == len(value.axes))
            if value.op in COSTLY or value.op == "join" or any(a in self.costly for a in alike):
                self.costly.add(value)

        results = {value for value, _ in work.stores}
        if state := work.state:
            grid = tiles.spanned(axis for axis in state.axes if axis != work.key)
            self.sequential = Stage(STATE_DEPTH, grid)
            self.roots[self.sequential] = []
            self._want(Use(self.sequential, tiles.whole(program.states[state]), ()))
        for value in reversed(program.values):
            self._place(value, value in results)
        order = sorted(self.roots, key=lambda stage: -stage.depth)
        self.roots = {stage: self.roots[stage][::-1] for stage in order}

    def _want(self, use: Use) -> None:
        self.uses[use.wanted.value][use] = None

    def _place(self, value: Value, is_result: bool) -> None:
        """Decides which stages compute a value, once all its readers have theirs."""
        tiles, uses = self.tiles, list(self.uses.pop(value, ()))
        if value in self.carried or (is_result and _renamed(value) in self.carried):
            outside = [use for use in uses if not use.stage.is_sequential]
            if is_result or (outside and not self._is_scaled(value)):
                uses = [use for use in uses if use not in outside]
                uses.append(self._root(self.sequential, value, bool(outside)))
        elif not value.args:
            if is_result:
                self._root(self._stage(value, []), value, False)
        elif is_result or self._must_be_stored(value, uses):
            stage = self._stage(value, uses)
            uses = [self._root(stage, value, any(use.stage != stage for use in uses))]
        for use in uses:
            self.halving.update(use.stage for axis in value.axes if axis.name == LEVEL)
            depth = len(use.loops) + 1
            loops = use.loops + tiles.counters(value.over, depth)
            for operand in tiles.operands(use.wanted, depth):
                self._want(Use(use.stage, operand, loops))

    def _root(self, stage: Stage, value: Value, is_kept: bool) -> Use:
        self.roots[stage].append(value)
        self.kept += [value] * is_kept
        return Use(stage, self.tiles.whole(value), self.tiles.counters(stage.grid))

    def _is_scaled(self, value: Value) -> bool:
        """Whether it follows from one other carried value by next to no work."""
        if value.op in RENAMINGS or value.op == "join":
            return True
        if value.op not in ("mul", "neg", "cast"):
            return False
        if value.op == "cast":
            return value.args[0].op != "past"
        return sum(len(arg.axes) == len(value.axes) for arg in value.args) == 1

    def _must_be_stored(self, value: Value, uses: list[Use]) -> bool:
        if not uses or value.op in (*RENAMINGS, *INDEXING):
            return False
        if value in self.factors:
            return True
        if value in self.costly and any(use.repeats for use in uses):
            return True
        if (any(use.stage.inverts for use in uses) and value in self.costly) or value.op == INVERSE:
            return True
        if value.op not in COSTLY:
            return False
        if value.op in SCANS:  # It needs the whole of the axis that it walks.
            whole = self.tiles.whole(value).at
            if any(u.wanted.at[a].code != whole[a].code for u in uses for a in value.along):
                return True
        # The levels of a halving would take more time to load than to compute.
        if any(axis.name == LEVEL for axis in value.axes):
            return False
        tiles = {
            (use.stage, min(use.wanted.indices, use.wanted.transposed.indices, key=repr))
            for use in uses
        }
        return len(tiles) > 1

    def _stage(self, value: Value, uses: list[Use]) -> Stage:
        """The last stage that is early enough for all the uses. A stage can use one of its own
        roots, but only the tile that the same block computes."""
        tiles = self.tiles
        grid, whole = tiles.spanned(value.axes), tiles.whole(value)
        # Forward gathers all that it can before the state's pass. Backward would then store more.
        depth = 0 if self.work.backwards or value in self.fed_by_state else STATE_DEPTH + 2
        for use in uses:
            own = use.stage.grid == grid and use.wanted in (whole, whole.transposed)
            own &= not (value.op == INVERSE or use.stage.inverts or use.repeats)
            depth = max(depth, use.stage.depth + (2 if use.stage.is_sequential else not own))
        is_square = tiles.key not in grid and tiles.column not in grid
        if value.op == INVERSE:
            return Stage(depth + depth % 2, grid, inverts=True)
        return Stage(depth + (depth % 2 != is_square), grid)


def _renamed(value: Value) -> Value:
    while value.op in RENAMINGS:
        value = value.args[0]
    return value
