"""Prints what only a chunk program has: its addresses, scans, inverses and carried states."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stqla.step.halving import LEVEL
from stqla.step.value import INDEXING, Axis, DType, Shape, Value
from stqla.targets.triton.indexing import SCANS, ChunkTiling, Wanted, is_cheap, parts
from stqla.targets.triton.printer import TYPES, TilePrinter, where
from stqla.targets.triton.work import INVERSE


class Storage(NamedTuple):
    """Where a kernel finds a value. Its `buffer` names three of the kernel's arguments."""

    buffer: str
    dtype: DType
    strides: Mapping[Axis, int]
    offset: int = 0
    clock: str = "chunk"  # as a stream's
    now: Axis | None = None  # the value's axis that moves with a clock of steps


class ChunkPrinter(TilePrinter):
    """The body of one kernel, in which `row`, `chunk` and `last`, that chunk's last step, are set.
    Only the state's pass has values that are `carried`."""

    tiles: ChunkTiling

    def __init__(
        self,
        tiles: ChunkTiling,
        now: Axis,
        sites: Mapping[Value, Storage],
        carried: Container[Value],
    ) -> None:
        super().__init__()
        self.tiles, self.now, self.sites, self.carried = tiles, now, sites, carried
        # A state is held as one tile for each block of the key, so a sum over them has no loop.
        self.key_turns = range(tiles.turns(tiles.key)) if carried else None
        self.buffers: dict[str, None] = {}
        self.hidden_zero: str | None = None  # in a lean kernel, a 0 that the compiler cannot see
        self._row, self._last = "row", "last"

    @contextmanager
    def loop_over(self, axis: Axis, depth: int) -> Iterator[None]:
        counter, turns = self.tiles.counter(axis, depth), self.tiles.turns(axis)
        outer = self._row, self._last
        with self.loop(counter, f"{turns} + {self.hidden_zero}" if self.hidden_zero else turns):
            if self.hidden_zero:  # The loop stays rolled, and shares no addresses with others.
                self._last = self.let(f"last + {counter} * {self.hidden_zero}")
            if axis.name == LEVEL:
                # This adds 0, but keeps the compiler from hoisting all the loads into registers.
                self._row = self.let(f"row + {counter} // {turns}")
            yield
        self._row, self._last = outer

    # Memory

    def load(self, site: Storage, wanted: Wanted, *conditions: str) -> str:
        address = self._address(site, wanted, f"tl.minimum({{}}, {self._last})")
        return self.masked_load(address, [*self._masks(wanted), *conditions])

    def store(self, site: Storage, wanted: Wanted, tile: str, checks: bool) -> None:
        masks, tile = self._masks(wanted), f"tl.broadcast_to({tile}, {wanted.shape})"
        if site.now:
            masks.append(f"({wanted.at[site.now].laid} <= last)")
        mask = " & ".join(masks)
        address = f"tl.broadcast_to({self._address(site, wanted, '{}')}, {wanted.shape})"
        self.say(f"tl.store({address}, {tile}.to(tl.{TYPES[site.dtype]}), mask={mask or None})")
        if checks:
            stored = where(masks, f"{tile}.to(tl.float32)", "0.0")
            self.say(f"raise_alarm(alarms + row, {stored})")

    def _address(self, site: Storage, wanted: Wanted, clamped: str) -> str:
        name, at = site.buffer, wanted.at
        self.buffers[name] = None
        ticks = {"step": f"chunk * {self.now.size}", "chunk": "chunk", "call": "0"}[site.clock]
        terms = [f"({name} + {self._row} * {name}_row + {ticks} * {name}_step + {site.offset})"]
        for axis, stride in sorted(site.strides.items(), key=lambda pair: at[pair[0]].length):
            terms.append(f"{at[axis].laid} * {stride}")
        if site.now:
            terms.append(f"{clamped.format(at[site.now].laid)} * {name}_step")
        return " + ".join(terms)

    # Values

    def _computed(self, wanted: Wanted) -> str:
        value, op, other = wanted.value, wanted.value.op, wanted.transposed
        if other in self.known and not self._loads_again(value):
            return self.let(f"tl.trans(tl.broadcast_to({self.known[other]}, {other.shape}))")
        if gathered := self._gathered(wanted):
            return gathered
        if value in self.sites or op not in ("input", "join", INVERSE, *SCANS):
            return super()._computed(wanted)
        if op == "input":  # The only one with no site says which steps are the call's.
            return self.let(f"{wanted.indices[0].laid} <= {self._last}")
        if op == "join":
            return self._joined(wanted)
        args = [self.real(operand) for operand in self.tiles.operands(wanted)]
        return self._inverse(wanted, *args) if op == INVERSE else self._scan(wanted, *args)

    def _loads_again(self, value: Value) -> bool:
        """Whether loading the value the other way round costs less than transposing it. In the
        state's pass a bfloat16 factor lies in shared memory, where it serves either way round."""
        is_shared = self.key_turns and value.dtype == "bf16"
        return not is_shared and (value in self.sites or is_cheap(value))

    def _gathered(self, wanted: Wanted) -> str | None:
        """The rows of a system interleave several reads. Each is computed once, and then moved."""
        value, at = wanted.value, wanted.at
        if value not in self.carried or value.op in ("spread", *INDEXING) or 1 in wanted.shape:
            return None
        for axis in (axis for axis in self.tiles.steps if axis in at):
            index, side = at[axis], at[axis].side
            plain = self.tiles.index(axis, side, None)
            if index.code != plain.code and [i.side for i in wanted.indices].count(side) == 1:
                source = Wanted.of(value, at | {axis: plain})
                tile = f"tl.broadcast_to({self.tile(source)}, {source.shape})"
                rows = f"tl.broadcast_to({index.laid} % {plain.length}, {wanted.shape})"
                return self.let(f"tl.gather({tile}, {rows}, {side})")
        return None

    def _joined(self, wanted: Wanted) -> str:
        *others, (final, _) = parts(wanted)
        tile, index = self.tile(final), wanted.at[wanted.value.along[0]]
        for part, end in reversed(others):
            tile = self.let(f"tl.where({index.laid} < {end}, {self.tile(part)}, {tile})")
        return tile

    def _scan(self, wanted: Wanted, gate: str, added: str) -> str:
        """A `decay` leaves out each step's own term, and Triton's scan includes it. So cheap terms
        are taken from the step before, and otherwise the results are shifted by a step."""
        value, shape = wanted.value, wanted.shape
        (axis,), back = value.along, value.op != "decay"
        index, early = wanted.at[axis], is_cheap(*value.args)
        begun = f"{index.laid} < {axis.size - 1}" if back else f"{index.laid} > 0"
        added = f"tl.where({begun}, {added}, 0.0)" if early else added
        pair, side = [f"tl.broadcast_to({each}, {shape})" for each in (gate, added)], index.side
        source = f"({index.code} + {1 if back else axis.size - 1}) % {axis.size}"
        if 1 in shape:  # Triton cannot scan a matrix of one column in every layout.
            pair, side = [f"tl.reshape({each}, ({axis.size},))" for each in pair], 0
        else:
            source = f"tl.broadcast_to({index._replace(code=source).laid}, {shape})"
        tile = self.let(f"tl.associative_scan(({', '.join(pair)}), {side}, compose, {back})[1]")
        tile = tile if early else f"tl.gather({tile}, {source}, {side})"
        tile = index._replace(code=tile).laid if 1 in shape else tile
        return self.let(tile if early else f"tl.where({begun}, {tile}, 0.0)")

    def _inverse(self, wanted: Wanted, matrix: str) -> str:
        value = wanted.value
        earlier, later = (wanted.at[axis].laid for axis in value.along)
        lower = where([f"({earlier} < {later})", *self._masks(wanted, value.along)], matrix, "0.0")
        levels = (value.along[0].size - 1).bit_length()
        return self.let(f"unit_inverse({lower}, {earlier} ^ {later}, {levels}, PRECISION)")

    # Sums

    def _looped(self, value: Value) -> Shape:
        unrolled = self.key_turns and self.tiles.key
        return tuple(axis for axis in super()._looped(value) if axis != unrolled)

    def _turns(self, value: Value) -> Sequence[int | None]:
        return self.key_turns if self.key_turns and self.tiles.key in value.over else [None]
