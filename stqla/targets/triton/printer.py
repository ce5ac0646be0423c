"""Prints the tiles of values as Triton. Its compiler lays them out, and owns the barriers."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count, product
from typing import NamedTuple

from stqla.graphs import postorder
from stqla.step.halving import LEVEL
from stqla.step.value import INDEXING, REDUCTIONS, Axis, DType, Shape, Value
from stqla.targets.triton.indexing import SCANS, Tiles, Wanted, is_cheap, parts
from stqla.targets.triton.maths import Spelling
from stqla.targets.triton.work import INVERSE, RENAMINGS

TYPES = {"bool": "int8", "u8": "uint8", "f16": "float16", "bf16": "bfloat16", "f32": "float32"}


class Storage(NamedTuple):
    """Where a kernel finds a value. Its `buffer` names three of the kernel's arguments."""

    buffer: str
    dtype: DType
    strides: Mapping[Axis, int]
    offset: int = 0
    clock: str = "chunk"  # as a stream's
    now: Axis | None = None  # the value's axis that moves with a clock of steps


class TilePrinter:
    """The body of one kernel, in which `row`, `chunk` and `last`, that chunk's last step, are set.

    It loads the values that have `sites`, and computes the rest. Only the state's pass has any
    that are `carried`.
    """

    def __init__(
        self, tiles: Tiles, now: Axis, sites: Mapping[Value, Storage], carried: Container[Value]
    ):
        self.tiles, self.now, self.sites, self.carried = tiles, now, sites, carried
        # A state is held as one tile for each block of the key, so a sum over them has no loop.
        self.key_turns = range(tiles.turns(tiles.key)) if carried else None
        self.lines: list[str] = []
        self.buffers: dict[str, None] = {}
        self.known: dict[Wanted, str] = {}
        self._sums: list[Wanted] = []  # those with loops that the present scope will need
        self._names, self._indent, self._row = count(), 1, "row"
        self._last = "last"
        self.nought: str | None = None  # in a lean kernel, a 0 that the compiler cannot see to be 0
        self.maths = Spelling(self.let, half=False)

    def say(self, line: str) -> None:
        self.lines.append("    " * self._indent + line)

    def let(self, code: str) -> str:
        name = f"v{next(self._names)}"
        self.say(f"{name} = {code}")
        return name

    def loop(self, counter: str, turns: int | str) -> AbstractContextManager[None]:
        return self.scope(f"for {counter} in range({turns}):")

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self.say(header)
        outer = self.known, self._sums, self._row, self._last
        self.known, self._indent = dict(self.known), self._indent + 1
        yield
        (self.known, self._sums, self._row, self._last), self._indent = outer, self._indent - 1

    @contextmanager
    def loops(self, axes: Shape, depth: int = 0) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                counter, turns = self.tiles.counter(axis, depth), self.tiles.turns(axis)
                if self.nought:  # The loop stays rolled, and shares no addresses with others.
                    stack.enter_context(self.loop(counter, f"{turns} + {self.nought}"))
                    self._last = self.let(f"last + {counter} * {self.nought}")
                else:
                    stack.enter_context(self.loop(counter, turns))
                if axis.name == LEVEL:
                    # It adds 0. Otherwise all loads move before the loop, and fill the registers.
                    self._row = self.let(f"row + {counter} // {turns}")
            yield

    def expect(self, wanted: list[Wanted]) -> None:
        """Says what this scope will need, so that sums over the same axes can share a loop."""

        def operands(each: Wanted) -> list[Wanted]:
            given = each in self.known or each.value in self.sites or self._looped(each.value)
            return [] if given else self.tiles.operands(each, self._indent)

        found = postorder(wanted, operands)
        self._sums = [w for w in found if w.value not in self.sites and self._looped(w.value)]

    # Memory

    def load(self, site: Storage, wanted: Wanted, *conditions: str) -> str:
        masks = [*self._masks(wanted), *conditions]
        masking = f", mask={' & '.join(masks)}, other=0" if masks else ""
        address = self._address(site, wanted, f"tl.minimum({{}}, {self._last})")
        return self.let(f"tl.load({address}{masking})")

    def store(self, site: Storage, wanted: Wanted, tile: str, checks: bool) -> None:
        masks, tile = self._masks(wanted), f"tl.broadcast_to({tile}, {wanted.shape})"
        if site.now:
            masks.append(f"({wanted.at[site.now].laid} <= last)")
        mask = " & ".join(masks)
        address = f"tl.broadcast_to({self._address(site, wanted, '{}')}, {wanted.shape})"
        self.say(f"tl.store({address}, {tile}.to(tl.{TYPES[site.dtype]}), mask={mask or None})")
        if checks:
            tile += ".to(tl.float32)"
            self.say(
                f"raise_alarm(alarms + row, {f'tl.where({mask}, {tile}, 0.0)' if mask else tile})"
            )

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

    def _masks(self, wanted: Wanted, axes: Shape | None = None) -> list[str]:
        at = wanted.at
        padded = (axis for axis in (at if axes is None else axes) if at[axis].limit > axis.size)
        return [f"({at[axis].laid} < {axis.size})" for axis in padded]

    # Values

    def tile(self, wanted: Wanted) -> str:
        """The name of a scalar or a matrix, which broadcasts to the tile."""
        if wanted not in self.known:
            other = wanted.transposed
            if other in self.known and not self._loads_again(wanted.value):
                turned = f"tl.trans(tl.broadcast_to({self.known[other]}, {other.shape}))"
                self.known[wanted] = self.let(turned)
            else:
                self.known[wanted] = self._gathered(wanted) or self._computed(wanted)
        return self.known[wanted]

    def real(self, wanted: Wanted) -> str:
        return self.tile(wanted) + ".to(tl.float32)" * (wanted.value.dtype != "f32")

    def _loads_again(self, value: Value) -> bool:
        """Then it costs less to load it the other way round than to transpose it. But the state's
        pass holds each load in shared memory, where a factor serves either way."""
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

    def _computed(self, wanted: Wanted) -> str:
        value, op = wanted.value, wanted.value.op
        if site := self.sites.get(value):
            tile = self.load(site, wanted)
            return (
                tile
                if site.dtype == value.dtype
                else self.let(f"{tile}.to(tl.{TYPES[value.dtype]})")
            )
        if op == "number":
            return self.maths.number(value.number).name + ".to(tl.bfloat16)" * (
                value.dtype == "bf16"
            )
        if op == "index":
            return self.let(f"tl.cast({wanted.indices[0].laid}, tl.float32)")
        if op == "input":  # The only one with no site says which steps are the call's.
            return self.let(f"{wanted.indices[0].laid} <= {self._last}")
        if op in REDUCTIONS:
            return self._sum(wanted)
        operands = self.tiles.operands(wanted)
        if op in (*RENAMINGS, "slice"):
            return self.tile(operands[0])
        if op == "cast":
            return self.let(f"{self.tile(operands[0])}.to(tl.{TYPES[value.dtype]})")
        if op == "join":
            return self._joined(wanted)
        args = [self.real(operand) for operand in operands]
        if value.dtype == "bf16":  # Only a `where` is so narrow.
            args[1:] = map(self.tile, operands[1:])
        if op in SCANS:
            return self._scan(wanted, *args)
        return self._inverse(wanted, *args) if op == INVERSE else self.maths.spell(op, args)

    def _joined(self, wanted: Wanted) -> str:
        *others, (final, _) = parts(wanted)
        tile, index = self.tile(final), wanted.at[wanted.value.along[0]]
        for part, end in reversed(others):
            tile = self.let(f"tl.where({index.laid} < {end}, {self.tile(part)}, {tile})")
        return tile

    def _scan(self, wanted: Wanted, gate: str, added: str) -> str:
        """Triton's includes each step's own term. So cheap terms come from the step before, and
        otherwise the results are moved."""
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
        lower = " & ".join([f"({earlier} < {later})", *self._masks(wanted, value.along)])
        levels = (value.along[0].size - 1).bit_length()
        arguments = f"tl.where({lower}, {matrix}, 0.0), {earlier} ^ {later}, {levels}, PRECISION"
        return self.let(f"unit_inverse({arguments})")

    # Sums

    def _looped(self, value: Value) -> Shape:
        tiles, unrolled = self.tiles, self.key_turns and self.tiles.key
        return tuple(a for a in tiles.spanned(value.over) if tiles.turns(a) > 1 and a != unrolled)

    def sum_unrolled(self, group: list[Wanted]) -> None:
        """Sums with no loop. Each block of the state serves all of them before the next does."""
        totals: dict[Wanted, str] = {}
        for turn, each in product(self._turns(group[0].value), group):
            totals[each] = self._term(each, self._indent, turn, totals.get(each))
        self.known |= totals

    def _turns(self, value: Value) -> Sequence[int | None]:
        return self.key_turns if self.key_turns and self.tiles.key in value.over else [None]

    def _sum(self, wanted: Wanted) -> str:
        axes, depth = self._looped(wanted.value), self._indent
        if not axes:
            self.sum_unrolled([wanted])
            return self.known[wanted]
        group = [wanted]
        for other in self._sums:
            taken = any(w in group or w in self.known for w in (other, other.transposed))
            if self._looped(other.value) == axes and not taken and len(group) < self.tiles.sums:
                group.append(other)
        totals = [self.let(f"tl.full({w.shape}, {_neutral(w.value)}, tl.float32)") for w in group]
        with self.loops(axes, depth):
            self.expect([term for each in group for term in self.tiles.operands(each, depth)])
            for each, total in zip(group, totals, strict=True):
                for turn in self._turns(each.value):
                    self.say(f"{total} = {self._term(each, depth, turn, total)}")
        self.known |= zip(group, totals, strict=True)
        return totals[0]

    def _term(self, wanted: Wanted, depth: int, key_turn: int | None, total: str | None) -> str:
        """The total so far, plus the term at which the loops stand."""
        value, tiles = wanted.value, self.tiles
        summed, operands = tiles.tiled(value.over), tiles.operands(wanted, depth, key_turn)
        narrow = tiles.is_product(value) and {arg.dtype for arg in value.args} in (
            {"bf16"},
            {"f16"},
        )
        factors = []
        for operand in operands:
            factor = self.tile(operand) if narrow else self.real(operand)
            if masks := self._masks(operand, summed):  # Padding may hold anything.
                factor = f"tl.where({' & '.join(masks)}, {factor}, {_neutral(value)})"
            factors.append(f"tl.broadcast_to({factor}, {operand.shape})")
        if tiles.is_product(value):
            precision = "" if narrow else ", input_precision=PRECISION"
            return self.let(f"tl.dot({', '.join(factors)}, {total}{precision})")
        term = " * ".join(factors)
        reduce, join = (
            ("largest", "larger({}, {})") if value.op == "amax" else ("tl.sum", "{} + {}")
        )
        for axis in summed:
            term = f"{reduce}({term}, {operands[0].at[axis].side}, keep_dims=True)"
        return self.let(join.format(total, term) if total else term)


def _neutral(reduction: Value) -> str:
    return 'float("-inf")' if reduction.op == "amax" else "0.0"
