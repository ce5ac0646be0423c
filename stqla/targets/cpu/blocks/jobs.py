"""Writes a chunk's work as *jobs*, each of which is a product, a copy, a solve or a nest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from math import inf
from typing import NamedTuple

from stqla.codegen.grouping import NestItem, group_into_nests
from stqla.codegen.kernel import Reg
from stqla.graphs import postorder
from stqla.step.value import SOLVERS, Value, m
from stqla.targets.cpu.blocks.arrange import APART, Arrangement
from stqla.targets.cpu.blocks.head import Head
from stqla.targets.cpu.blocks.memory import BlockMemory
from stqla.targets.cpu.blocks.nest import SpelledNest
from stqla.targets.cpu.blocks.prefetch import Prefetcher
from stqla.targets.cpu.blocks.strided import BlockKernel, Strided, copy
from stqla.targets.cpu.blocks.tiles import write_product, write_substitution

Blocks = Mapping[Value, Strided]


class Update(NamedTuple):
    """A new state, and where it goes. That may be where the old one is."""

    value: Value
    block: Strided


class BlockWriter:
    """It adds up all the values that it is asked to check, so that one number tells of them all."""

    def __init__(self, k: BlockKernel, head: Head) -> None:
        self.k, self.head, self.arrangement = k, head, Arrangement(head, k.lanes)
        self.memory, self.prefetcher = BlockMemory(k, self.arrangement), Prefetcher(k)
        self._checksum = self.memory.reserve(self.arrangement.zero)

    def begin_check(self) -> None:
        self._checksum.store(0.0)

    def found_trouble(self) -> Reg:
        """Whether anything that was checked is infinite or NaN."""
        return self.k.ne(self._checksum.load() * 0.0, 0.0)

    def write(
        self,
        blocks: Blocks,
        results: Iterable[tuple[Value, Strided]] = (),
        update: Update | None = None,
        checked: Iterable[Value] = (),
    ) -> None:
        """Computes values from the inputs and the states in `blocks`. Inputs and results may lie
        anywhere, but states must lie in memory that was reserved for them."""
        blocks, results = dict(blocks), list(results)
        if sums := [*map(self._summed, checked)]:
            so_far = Value("past", (), (), self.head.program.real)
            blocks[so_far] = self._checksum
            results.append((reduce(m.add, sums, so_far), self._checksum))
        wanted = [value for value, _ in results] + ([update.value] if update else [])
        new = self.arrangement.rewritten(wanted)
        stores: dict[Value, list[Strided]] = defaultdict(list)
        for value, block in results:
            stores[new[value]].append(block)
        states = {value: block for value, block in blocks.items() if value.op == "past"}
        next_state = None
        if update:
            next_state = new[update.value]
            while next_state.op == "alias":
                next_state = next_state.args[0]
            states[next_state] = update.block
        self._run(self._jobs([*stores], next_state), blocks, states, stores)

    def _summed(self, value: Value) -> Value:
        """In two stages, so that no sum is one long chain."""
        lane = self.arrangement.lane(value.axes)
        return m.sum(m.sum(value, over=tuple(a for a in value.axes if a != lane)), over=(lane,))

    def _operands(self, value: Value) -> list[Value]:
        """Those in memory or in its own nest that a value is computed from."""
        inlined = self.arrangement.is_inlined
        cone = postorder(value.args, lambda arg: arg.args if inlined(arg) else ())
        return [arg for arg in cone if not inlined(arg)]

    def _jobs(self, results: list[Value], next_state: Value | None) -> list[list[Value]]:
        """The values of each. The next state comes last, since it may overwrite the old one."""

        def item(value: Value) -> NestItem[Value]:
            is_apart = value.op in APART or value == next_state
            axes = None if is_apart else frozenset(value.axes + value.over)
            needs = self._operands(value)
            return NestItem(needs, [need for need in needs if need.over], axes, len(axes or ()))

        values = postorder(results + ([next_state] if next_state else []), self._operands)
        jobs = group_into_nests({value: item(value) for value in values}, longest=inf)
        return sorted(jobs, key=lambda job: job == [next_state])

    def _run(
        self,
        jobs: list[list[Value]],
        inputs: Blocks,
        states: Blocks,
        stores: Mapping[Value, list[Strided]],
    ) -> None:
        """Gives each job's results their memory, and frees that after the last job to read it."""
        reads = [
            dict.fromkeys(o for value in job for o in self._operands(value) if o not in job)
            for job in jobs
        ]
        readers, places = Counter(value for each in reads for value in each), dict(states)

        def free_if_unread(value: Value) -> None:
            if readers[value] > 0 or value in states:
                return
            if value.op == "alias":  # It has held on to its argument.
                readers[value.args[0]] -= 1
                free_if_unread(value.args[0])
            else:
                self.memory.give_back(value, places[value])

        for job, read in zip(jobs, reads, strict=True):
            first, kept = job[0], [v for v in job if readers[v] or v in stores or v in states]
            if first.op == "alias":
                places[first] = self.memory.alias(first, places[first.args[0]])
            elif first.op != "past":
                places |= {value: self.memory.take(value) for value in kept if value not in places}
                given = {first: inputs[first]} if first.op == "input" else {}
                given |= {value: places[value] for value in read}
                self._job(first, given, {value: places[value] for value in kept})
                for value in read:
                    readers[value] -= 1
                    free_if_unread(value)
            for value in kept:
                for block in stores.get(value, ()):
                    copy(self.k, places[value], block)
                    self.prefetcher.expect(block)
                free_if_unread(value)

    def _job(self, first: Value, given: Blocks, results: Blocks) -> None:
        k, lane = self.k, self.arrangement.lane(axes := first.axes + first.over)
        if first.op not in APART:
            with k.piece():
                SpelledNest(k, self.head.steps, axes, lane, given, results).write()
            return
        result, given = results[first].rebased(), {v: b.rebased() for v, b in given.items()}
        if first.op == "join":
            for part, (offset, _) in zip(first.args, first.spans, strict=True):
                ref = self.arrangement.layout(first).sliced(first.along[0], offset, part.axes)
                copy(k, given[part], Strided.of(result.base, ref, ref.offset))
        elif first.op == "product":
            with k.piece():
                args = [given.get(value, value.number) for value in first.args]
                write_product(k, first, args, result, self.arrangement.triangles, self.prefetcher)
        elif first.op in SOLVERS:
            assert lane
            matrix, right = (given[arg] for arg in first.args)
            with k.piece():
                write_substitution(k, first, lane, matrix, right, result)
        else:  # an input or a copy
            (source,) = given.values()
            copy(k, source, result)
            self.prefetcher.expect(source)
