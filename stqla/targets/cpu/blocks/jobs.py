"""Orders a chunk's work, fuses its nests, and finds each value a place in the task's memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from stqla.codegen.kernel import Reg
from stqla.fusion import Bits, fuse
from stqla.graphs import postorder
from stqla.schedule.memory import aligned
from stqla.schedule.signature import BYTES
from stqla.step.value import SOLVERS, Axis, Value, m
from stqla.targets.cpu.blocks.arrange import APART, Arrangement
from stqla.targets.cpu.blocks.head import Head
from stqla.targets.cpu.blocks.nest import SpelledNest
from stqla.targets.cpu.blocks.prefetch import Prefetcher
from stqla.targets.cpu.blocks.strided import BlockKernel, Strided, copy
from stqla.targets.cpu.blocks.tiles import write_product, write_substitution


class Update(NamedTuple):
    """A new state, and where it goes. That may be where the old one is."""

    value: Value
    block: Strided


class _JobTraits(NamedTuple):
    shape: frozenset[Axis] | None  # None for work that joins no other
    sums: int = 0  # the reductions that it computes: a set of values, as bits
    reads: int = 0


class BlockWriter:
    def __init__(self, k: BlockKernel, head: Head) -> None:
        self.k, self.head, self.arrangement = k, head, Arrangement(head, k.lanes)
        self._memory, self.prefetcher = k.array(1, vector=True), Prefetcher(k)
        self._base, self._used = self._memory.address(), 0  # in elements
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by their sizes
        self._checked = self.reserve(self.arrangement.zero)

    def reserve(self, like: Value, along: Axis | None = None) -> Strided:
        """New memory for a value, or for one at each position along an axis."""
        ref, size = self.arrangement.layout(like), self._size(like)
        block = Strided.of(self._base, replace(ref, offset=self._used))
        self._used += size * (along.size if along else 1)
        self._memory.size = self._used // self.k.lanes + 1  # A slice's last vector may overhang.
        return replace(block, strides={**block.strides, along: size}) if along else block

    def begin_check(self) -> None:
        self._checked.store(0.0)

    def found_trouble(self) -> Reg:
        """Whether anything that was checked is infinite or NaN."""
        return self.k.ne(self._checked.load() * 0.0, 0.0)

    def write(
        self,
        blocks: Mapping[Value, Strided],
        results: Iterable[tuple[Value, Strided]] = (),
        update: Update | None = None,
        checked: Iterable[Value] = (),
    ) -> None:
        """Computes values from the inputs and the states in `blocks`. Inputs and results may lie
        anywhere, but states in memory that was reserved for them."""
        results, sums = list(results), [*map(self._summed, checked)]
        blocks = dict(blocks)
        if sums:
            so_far = Value("past", (), (), self.head.program.real)
            blocks[so_far] = self._checked
            results.append((reduce(m.add, sums, so_far), self._checked))
        new = self.arrangement.rewritten([pair[0] for pair in (*results, *filter(None, [update]))])
        stores: dict[Value, list[Strided]] = defaultdict(list)
        for value, block in results:
            stores[new[value]].append(block)
        places = {value: block for value, block in blocks.items() if value.op == "past"}
        last = None
        if update:
            last = new[update.value]
            while last.op == "alias":
                last = last.args[0]
            places[last] = update.block
        self._run(self._ordered([*stores, *filter(None, [last])], last), blocks, places, stores)

    def _summed(self, value: Value) -> Value:
        """In two stages, so that no sum is one long chain."""
        lane = self.arrangement.lane(value.axes)
        return m.sum(m.sum(value, over=tuple(a for a in value.axes if a != lane)), over=(lane,))

    def _operands(self, value: Value) -> list[Value]:
        """Those in memory or in its own nest that a value is computed from."""
        inlined = self.arrangement.is_inlined
        cone = postorder(value.args, lambda arg: arg.args if inlined(arg) else ())
        return [arg for arg in cone if not inlined(arg)]

    def _ordered(self, roots: list[Value], last: Value | None) -> list[list[Value]]:
        """The jobs, each of which is one value or a nest of them."""
        needs = {value: self._operands(value) for value in postorder(roots, self._operands)}
        bits, traits = Bits[Value](), {}
        for value, operands in needs.items():
            shape = (
                None if value.op in APART or value == last else frozenset(value.axes + value.over)
            )
            sums, reads = (
                bits.of([value] if value.over else []),
                bits.of(o for o in operands if o.over),
            )
            traits[value] = _JobTraits(shape, sums, reads)
        pairs = [(need, value) for value in needs for need in needs[value]]
        pairs.sort(key=lambda pair: -len(traits[pair[0]].shape or ()))
        jobs = [job for job, _ in fuse(needs, pairs, traits, _join, lambda each: each.shape)]
        return sorted(jobs, key=lambda job: job == [last])  # It may overwrite the old state.

    def _run(
        self,
        jobs: list[list[Value]],
        blocks: Mapping[Value, Strided],
        places: dict[Value, Strided],
        stores: Mapping[Value, list[Strided]],
    ) -> None:
        reads = [
            dict.fromkeys(o for value in job for o in self._operands(value) if o not in job)
            for job in jobs
        ]
        readers, fixed = Counter(value for each in reads for value in each), set(places)

        def release(value: Value) -> None:
            readers[value] -= 1
            if readers[value] > 0 or value in fixed:
                return
            if value.op == "alias":
                release(value.args[0])
            else:
                self._free[self._size(value)].append(places[value].offset)

        for job, read in zip(jobs, reads, strict=True):
            kept, first = [v for v in job if readers[v] or v in stores or v in fixed], job[0]
            if first.op == "alias":
                places[first] = self._alias(first, places)
            elif first.op != "past":
                places |= {value: self._take(value) for value in kept if value not in places}
                given = (
                    {first: blocks[first]} if first.op == "input" else {v: places[v] for v in read}
                )
                self._job(first, given, {value: places[value] for value in kept})
                for value in read:
                    release(value)
            for value in kept:
                for block in stores.get(value, ()):
                    copy(self.k, places[value], block)
                    self.prefetcher.expect(block)
                readers[value] += 1
                release(value)

    def _job(
        self, first: Value, given: dict[Value, Strided], results: dict[Value, Strided]
    ) -> None:
        k, lane = self.k, self.arrangement.lane(axes := first.axes + first.over)
        if first.op not in APART:
            with k.piece():
                SpelledNest(k, self.head.steps, axes, lane, given, results).write()
            return
        result, given = results[first].rebased(), {v: b.rebased() for v, b in given.items()}
        if first.op == "join":
            for part, (offset, _) in zip(first.args, first.spans, strict=True):
                ref = self.arrangement.layout(first).sliced(first.along[0], offset, part.axes)
                copy(k, given[part], Strided.of(result.base, ref))
        elif first.op == "product":
            with k.piece():
                args = [given.get(value, value.number) for value in first.args]
                write_product(k, first, args, result, self.arrangement.triangles, self.prefetcher)
        elif first.op in SOLVERS:
            assert lane
            with k.piece():
                write_substitution(
                    k, first, lane, given[first.args[0]], given[first.args[1]], result
                )
        else:
            (source,) = given.values()
            copy(k, source, result)
            self.prefetcher.expect(source)

    def _alias(self, value: Value, places: Mapping[Value, Strided]) -> Strided:
        source, ref = places[value.args[0]], self.arrangement.layout(value)
        start = source.offset - self.arrangement.layout(value.args[0]).offset
        return Strided.of(source.base, replace(ref, offset=start + ref.offset))

    def _take(self, value: Value) -> Strided:
        if not (free := self._free[self._size(value)]):
            return self.reserve(value)
        return Strided.of(self._base, replace(self.arrangement.layout(value), offset=free.pop()))

    def _size(self, value: Value) -> int:
        ref = self.arrangement.layout(value)
        return aligned(ref.row_bytes) // BYTES[ref.dtype]


def _join(a: _JobTraits, b: _JobTraits) -> _JobTraits | None:
    """A sum is complete only when its nest ends, so nothing in that nest may read it."""
    if a.shape is None or a.shape != b.shape or a.sums & b.reads or b.sums & a.reads:
        return None
    return _JobTraits(a.shape, a.sums | b.sums, a.reads | b.reads)
