"""Prints the tiles of values as Triton. Its compiler lays them out, and owns the barriers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count, product
from typing import Any

from stqla.graphs import postorder
from stqla.schedule.plan import Hardware
from stqla.step.value import REDUCTIONS, Axis, Shape, Value
from stqla.targets.triton.indexing import Tiling, Wanted
from stqla.targets.triton.maths import TileMaths
from stqla.targets.triton.work import RENAMINGS

TYPES = {"bool": "int8", "f16": "float16", "bf16": "bfloat16", "f32": "float32"}
NARROW = ({"bf16"}, {"f16"})  # factors that tensor cores take as they are


class TilePrinter(ABC):
    """The body of one kernel. It loads the values that have `sites`, and computes the rest."""

    tiles: Tiling
    sites: Mapping[Value, Any]  # each with the `dtype` of its memory

    def __init__(self, hardware: Hardware | None = None) -> None:
        self.lines: list[str] = []
        self.known: dict[Wanted, str] = {}
        self.maths = TileMaths(self.let, hardware)
        self._sums: list[Wanted] = []  # the sums with loops that the present scope will need
        self._names, self._indent = count(), 1

    def function(self, name: str, parameters: Iterable[str]) -> str:
        """The whole kernel. `jit.compile_for` supplies the last parameter, which this adds."""
        listed = ", ".join([*parameters, "PRECISION: tl.constexpr"])
        return "\n".join(["@triton.jit", f"def {name}({listed}):", *self.lines, ""])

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
        outer = self.known, self._sums
        self.known, self._indent = dict(self.known), self._indent + 1
        yield
        (self.known, self._sums), self._indent = outer, self._indent - 1

    def loop_over(self, axis: Axis, depth: int) -> AbstractContextManager[None]:
        return self.loop(self.tiles.counter(axis, depth), self.tiles.turns(axis))

    @contextmanager
    def loops(self, axes: Shape, depth: int = 0) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.loop_over(axis, depth))
            yield

    def expect(self, wanted: list[Wanted]) -> None:
        """Says what this scope will need, so that sums over the same axes can share a loop."""

        def operands(each: Wanted) -> list[Wanted]:
            given = each in self.known or each.value in self.sites or self._looped(each.value)
            return [] if given else self.tiles.operands(each, self._indent)

        found = postorder(wanted, operands)
        self._sums = [w for w in found if w.value not in self.sites and self._looped(w.value)]

    @abstractmethod
    def load(self, site: Any, wanted: Wanted) -> str: ...

    def masked_load(self, address: str, masks: list[str]) -> str:
        masking = f", mask={' & '.join(masks)}, other=0" if masks else ""
        return self.let(f"tl.load({address}{masking})")

    def _masks(self, wanted: Wanted, axes: Shape | None = None) -> list[str]:
        """The conditions under which a tile's entries lie within these axes, or else all."""
        at = wanted.at
        padded = (axis for axis in (at if axes is None else axes) if at[axis].limit > axis.size)
        return [f"({at[axis].laid} < {axis.size})" for axis in padded]

    # Values

    def tile(self, wanted: Wanted) -> str:
        """The name of a scalar or a matrix, which broadcasts to the tile."""
        if wanted not in self.known:
            self.known[wanted] = self._computed(wanted)
        return self.known[wanted]

    def real(self, wanted: Wanted) -> str:
        return self.tile(wanted) + ".to(tl.float32)" * (wanted.value.dtype != "f32")

    def _computed(self, wanted: Wanted) -> str:
        value, op = wanted.value, wanted.value.op
        if site := self.sites.get(value):
            tile = self.load(site, wanted)
            return tile if site.dtype == value.dtype else self._cast(tile, value)
        if op == "number":
            number = self.maths.number(value.number).name
            return number if value.dtype == "f32" else self._cast(number, value)
        if op == "index":
            return self.let(f"tl.cast({wanted.indices[0].laid}, tl.float32)")
        if op in REDUCTIONS:
            return self._sum(wanted)
        operands = self.tiles.operands(wanted)
        if op in (*RENAMINGS, "slice"):
            return self.tile(operands[0])
        if op == "cast":
            return self._cast(self.tile(operands[0]), value)
        args = [self.real(operand) for operand in operands]
        if value.dtype == "bf16":  # Only a `where` that masks a factor has that dtype.
            args[1:] = map(self.tile, operands[1:])
        return self.maths.spell(op, args)

    def _cast(self, tile: str, like: Value) -> str:
        return self.let(f"{tile}.to(tl.{TYPES[like.dtype]})")

    # Sums

    def _looped(self, value: Value) -> Shape:
        """The axes that a sum has to loop over."""
        return tuple(a for a in self.tiles.spanned(value.over) if self.tiles.turns(a) > 1)

    def sum_unrolled(self, group: list[Wanted]) -> None:
        """Computes sums with no loop. Each block of the state serves all of them in turn."""
        totals: dict[Wanted, str] = {}
        for turn, each in product(self._turns(group[0].value), group):
            totals[each] = self._term(each, self._indent, turn, totals.get(each))
        self.known |= totals

    def _turns(self, value: Value) -> Sequence[int | None]:
        """The blocks of the key that a sum spells out."""
        return [None]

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
        narrow = tiles.is_product(value) and {arg.dtype for arg in value.args} in NARROW
        factors = []
        for operand in operands:
            factor = self.tile(operand) if narrow else self.real(operand)
            # Padding may hold anything.
            factor = where(self._masks(operand, summed), factor, _neutral(value))
            factors.append(f"tl.broadcast_to({factor}, {operand.shape})")
        if tiles.is_product(value):
            precision = "" if narrow else ", input_precision=PRECISION"
            return self.let(f"tl.dot({', '.join(factors)}, {total}{precision})")
        term = " * ".join(factors)
        is_maximum = value.op == "amax"
        reduce, join = ("largest", "larger({}, {})") if is_maximum else ("tl.sum", "{} + {}")
        for axis in summed:
            term = f"{reduce}({term}, {operands[0].at[axis].side}, keep_dims=True)"
        return self.let(join.format(total, term) if total else term)


def where(masks: list[str], tile: str, otherwise: str) -> str:
    return f"tl.where({' & '.join(masks)}, {tile}, {otherwise})" if masks else tile


def _neutral(reduction: Value) -> str:
    return 'float("-inf")' if reduction.op == "amax" else "0.0"
