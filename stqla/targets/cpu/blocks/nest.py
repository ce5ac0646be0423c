"""Writes coordinatewise work, decays and sums of one shape, with the steps of a chunk spelled out.

Steps are then known as the code is written. So masks fold away, decays are chains in registers,
and what is 0 for a pair of steps costs nothing.
"""

import operator
from collections.abc import Iterator, Mapping

from stqla.codegen.kernel import COMPARISONS, Operand, Reg
from stqla.step.chunk import Steps
from stqla.step.value import Axis, Shape, Value
from stqla.targets.cpu.blocks.strided import BlockKernel, Position, Strided, every

_FOLDS = {op: getattr(operator, op) for op in ("sub", "neg", *COMPARISONS)}


class SpelledNest:
    """From the outside in, it covers any other axes, `steps.then`, the lanes and `steps.now`."""

    def __init__(
        self,
        k: BlockKernel,
        steps: Steps,
        axes: Shape,
        lane: Axis | None,
        given: Mapping[Value, Strided],
        results: Mapping[Value, Strided],
    ) -> None:
        self.k, self.steps, self.given, self.results = k, steps, given, results
        self.lane = None if lane == steps.now else lane
        self.outer = [axis for axis in axes if axis not in (self.lane, steps.now)]
        self.nows = range(steps.now.size if steps.now in axes else 1)
        # A sum over an outer axis grows in memory.
        self.growing = [v for v in results if any(axis in self.outer for axis in v.over)]

    def write(self) -> None:
        k, lane, then = self.k, self.lane, self.steps.then
        for value in self.growing:
            for at in every(k, (axis for axis in value.axes if axis != lane)):
                for start in _vectors(k, lane if lane in value.axes else None):
                    self.results[value].at({**at, **start}).store(0.0, lane)
        for at in every(k, (axis for axis in self.outer if axis != then)):
            for step in [{then: i} for i in range(then.size)] if then in self.outer else [{}]:
                self._along_lanes({**at, **step})

    def _entries(self) -> Iterator[tuple[Value, int, list[int]]]:
        """Each result, each of its positions on `steps.now`, and the steps that go into it there.
        One that lacks that axis comes last, and takes in all the steps."""
        for now in self.nows:
            for value in self.results:
                if self.steps.now in value.axes:
                    yield value, now, [now]
                elif now == self.nows[-1]:
                    yield value, 0, [*self.nows]

    def _along_lanes(self, at: Position) -> None:
        """A sum over the lanes has a register for each step, unless it has no terms there."""
        k, lane, used = self.k, self.lane, set()
        lanewise = {
            (value, now): k.array(1, vector=True)
            for value, now, _ in self._entries()
            if lane in value.over
        }
        for running in lanewise.values():
            running[0] = 0.0
        for start in _vectors(k, lane):
            column = _Column(k, self.steps.now, lane, {**at, **start}, self.given)
            for value, now, terms in self._entries():
                if (value, now) not in lanewise:
                    self._write(column, value, now, terms)
                    continue
                before = lanewise[value, now][0]
                if (after := column.summed(value, terms, before)) is not before:
                    lanewise[value, now][0] = column.within(after, before)
                    used.add((value, now))
        for (value, now), running in lanewise.items():
            place = self.results[value].at({**at, self.steps.now: now})
            total = k.reduce("add", running[0]) if (value, now) in used else 0.0
            place.store(place.load() + total if value in self.growing else total)

    def _write(self, column: "_Column", value: Value, now: int, terms: list[int]) -> None:
        place = self.results[value].at(column.at).at({self.steps.now: now})
        if value in self.growing:
            before = place.load(self.lane)
            if (after := column.summed(value, terms, before)) is not before:
                place.store(after, self.lane)
        elif value.over:
            place.store(column.summed(value, terms, 0.0), self.lane)
        else:
            place.store(column.entry(value, now), self.lane)


def _vectors(k: BlockKernel, lane: Axis | None) -> Iterator[Position]:
    if lane is None:
        yield {}
        return
    with k.loop(0, lane.size, k.lanes) as start:
        yield {lane: start}


class _Column:
    """The entries of values at each step, for one position on all other axes.

    Each is computed when it is first asked for. One that is known already is a Python number.
    """

    def __init__(
        self,
        k: BlockKernel,
        now: Axis,
        lane: Axis | None,
        at: Position,
        given: Mapping[Value, Strided],
    ) -> None:
        self.k, self.now, self.lane, self.at, self.given = k, now, lane, at, given
        self._entries: dict[tuple[Value, int], Operand] = {}

    def entry(self, value: Value, now: int) -> Operand:
        key = value, now if self.now in value.axes else 0
        if key not in self._entries:
            self._entries[key] = self._computed(*key)
        return self._entries[key]

    def summed(self, value: Value, nows: list[int], total: Operand) -> Operand:
        """Adds the terms of a sum at those steps."""
        for now in nows:
            if value.op == "dot":
                a, b = (self.entry(arg, now) for arg in value.args)
                total = self._fma(a, b, total)
            else:
                total = self._plus(total, value.args[0], now)
        return total

    def within(self, value: Operand, beyond: Operand) -> Operand:
        """One value for the lanes that lie on the axis, and another for the spare ones."""
        assert self.lane
        if self.lane.size % self.k.lanes == 0:
            return value
        return self.k.where(self.k.valid(self.lane.size - self.at[self.lane]), value, beyond)

    def _computed(self, value: Value, now: int) -> Operand:
        k, op, args = self.k, value.op, value.args
        if value in self.given:
            return self.given[value].at(self.at).at({self.now: now}).load(self.lane)
        if op == "number":
            return value.number
        if op == "index":
            index = {**self.at, self.now: now}[axis := value.axes[0]]
            if isinstance(index, Reg):
                return k.count_from(index, vector=axis == self.lane)
            return float(index)
        if op in ("spread", "cast", "held"):
            return self.entry(args[0], now)
        if op in ("decay", "decay_back"):
            other = now - 1 if op == "decay" else now + 1
            if not 0 <= other < self.now.size:
                return 0.0
            return self._fma(self.entry(value, other), *(self.entry(arg, other) for arg in args))
        if op == "add":
            first, second = sorted(args, key=self._is_product)
            return self._plus(self.entry(first, now), second, now)
        if op == "where" and not isinstance(chosen := self.entry(args[0], now), Reg):
            return self.entry(args[1] if chosen else args[2], now)
        entries = [self.entry(arg, now) for arg in args]
        if op == "mul":
            return self._fma(entries[0], entries[1], 0.0)
        if op in _FOLDS and not any(isinstance(entry, Reg) for entry in entries):
            return float(_FOLDS[op](*entries))
        return k.apply(op, *entries)

    def _is_product(self, value: Value) -> bool:
        return value.op == "mul" and value not in self.given

    def _plus(self, total: Operand, value: Value, now: int) -> Operand:
        """Adds a value's entry, by a multiply-add if it is a product."""
        if self._is_product(value):
            return self._fma(self.entry(value.args[0], now), self.entry(value.args[1], now), total)
        return self._fma(self.entry(value, now), 1.0, total)

    def _fma(self, a: Operand, b: Operand, c: Operand) -> Operand:
        """a * b + c, less any work on a known 0 or 1. A known 0 says that there is no such term, so
        it also cancels an infinity."""
        if a == 0 or b == 0:
            return c
        if a == 1 or b == 1 or not (isinstance(a, Reg) or isinstance(b, Reg)):
            product = b if a == 1 else a if b == 1 else a * b
            return product if c == 0 else product + c
        return a * b if c == 0 else self.k.fma(a, b, c)
