"""Merges the products of an arranged plan whose results and operands lie side by side."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from stqla.schedule.plan import Chunks, Gradients, Loop, Pass, Plan, Product, Products, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count, m
from stqla.targets.cuda.arrange import siblings

PACKED_ALIGNMENT = 128  # elements, since cuBLAS is fastest on aligned memory


@dataclass(frozen=True)
class Block:
    """Where one matrix lies within the packed memory, in elements."""

    matrix: Ref
    rows: int
    columns: int
    start: int
    pitch: int


@dataclass(frozen=True)
class Merged:
    """Several products as one, whose result and operand span the adjacent buffers of them all."""

    product: Product
    gradient: bool  # whether it is run the other way, as in `Gradients`
    packed: int | None  # where its matrix starts in the packed memory, unless it is read in place
    tiles: tuple[list[Product], ...] = ()  # the rows of products that it is made of


@dataclass(frozen=True)
class MergedLoop:
    """A dense loop, and what must be zeroed and packed before its merged form runs."""

    given: Loop
    merged: Loop
    cleared: list[Sweep]
    weights: list[Block]


class Merger:
    """Its `jobs` do the work of the plan's passes, once the `weights` are copied into the packed
    memory. The `gradients` are to be copied out of it afterwards."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.weights: list[Block] = []
        self.gradients: list[Block] = []
        self.packed_elements = self.packed_bytes = 0
        self._writers = Counter(
            p.matrix for each in plan.passes if isinstance(each, Gradients) for p in each.each
        )
        self.jobs: list[Sweep | Merged | MergedLoop | Chunks] = []
        for each in plan.passes:
            if isinstance(each, Loop):
                self.jobs.append(self._loop(each))
            else:
                self.jobs += [each] if isinstance(each, Chunks) else self._jobs(each)

    def _loop(self, loop: Loop) -> MergedLoop:
        outer, self.weights = self.weights, []
        zeroed: list[Sweep] = []
        body = [job for each in loop.body for job in self._jobs(self._cleared(each, zeroed))]
        own, self.weights = self.weights, outer
        return MergedLoop(loop, replace(loop, body=body), zeroed, own)

    def _cleared(self, each: Pass, zeroed: list[Sweep]) -> Pass:
        """Has a product add to a result that is zeroed before the loop, if it can then merge with
        products that add to theirs. The sweeps that do the zeroing are appended to `zeroed`."""
        if not isinstance(each, Products):
            return each
        cleared: set[Ref] = set()
        for table in siblings(each.each):
            begun = {row[0].result for row in table if row[0].adds}
            for run in self._runs(table, lambda row: row[0].result):
                refs = [row[0].result for row in run]
                if refs[0].role is not Role.RING and not begun.isdisjoint(refs):
                    cleared.update(row[0].result for row in run if not row[0].adds)
        for ref in sorted(cleared, key=lambda ref: ref.start):
            zeros, lane = m.spread(m.number(0, ref.dtype), ref.axes), next(reversed(ref.axes), None)
            blocks = {axis: self.plan.hardware.lanes if axis == lane else 1 for axis in ref.axes}
            zeroed.append(Sweep([], {}, [(zeros, ref)], lane, blocks=blocks))
        return Products([replace(p, adds=p.adds or p.result in cleared) for p in each.each])

    def _jobs(self, each: Pass) -> list[Sweep | Merged]:
        if isinstance(each, Sweep):
            return [each]
        assert isinstance(each, Products | Gradients)
        gradient = isinstance(each, Gradients)
        # A matrix with several gradients takes them one after another, in its own memory.
        alone = [p for p in each.each if gradient and self._writers[p.matrix] > 1]
        jobs: list[Sweep | Merged] = [Merged(p, gradient, None) for p in alone]
        # A merged product adds to all of its results or to none, so those that hold something
        # already are merged apart from the rest.
        begun = {p.result for p in each.each} - {p.result for p in each.each if not p.adds}
        for table in siblings([p for p in each.each if p not in alone]):
            old = [row for row in table if row[0].result in begun and not gradient]
            for rows, adds in ((old, True), ([row for row in table if row not in old], False)):
                for run in self._runs(rows, lambda row: row[0].result):
                    columns = [self._runs(row, lambda p: p.operand) for row in run]
                    for i, tiles in enumerate(zip(*columns, strict=True)):
                        jobs.append(self._merge(tiles, gradient, adds or (i > 0 and not gradient)))
            begun.update(row[0].result for row in table)
        return jobs

    def _runs(self, items: list, ref_of: Callable[..., Ref]) -> list[list]:
        """Products or rows of them, grouped so that each group's buffers have no gaps."""
        runs: list[list] = []
        end = None
        for item in sorted(items, key=lambda x: (*_table(ref_of(x)), ref_of(x).start)):
            ref, product = ref_of(item), item if isinstance(item, Product) else item[0]
            plain = product.blocks == product.repeats == 1
            if end != (_table(ref), ref.start) or not ref.pitch or not plain:
                runs.append([])
            runs[-1].append(item)
            end = (_table(ref), ref.start + count(ref.axes) * BYTES[ref.dtype]) if plain else None
        return runs

    def _merge(self, tiles: tuple[list[Product], ...], gradient: bool, adds: bool) -> Merged:
        first = tiles[0][0]
        height, width = sum(row[0].height for row in tiles), sum(p.width for p in tiles[0])
        whole = replace(first, height=height, width=width, adds=adds)
        blocks, top = [], 0
        for row in tiles:
            left = 0
            for p in row:
                if p.transposed:
                    blocks.append(Block(p.matrix, p.width, p.height, left * height + top, height))
                else:
                    blocks.append(Block(p.matrix, p.height, p.width, top * width + left, width))
                left += p.width
            top += row[0].height
        if all(_lies_in_place(block, first.matrix) for block in blocks):
            return Merged(whole, gradient, None, tiles)
        start = self.packed_elements
        placed = (replace(block, start=start + block.start) for block in blocks)
        (self.gradients if gradient else self.weights).extend(placed)
        self.packed_elements += -(-height * width // PACKED_ALIGNMENT) * PACKED_ALIGNMENT
        self.packed_bytes = self.packed_elements * BYTES[first.matrix.dtype]
        return Merged(whole, gradient, start, tiles)


def _lies_in_place(block: Block, corner: Ref) -> bool:
    """Whether the block is a slice of the same parameter as the top left one, and lies just where
    the merged matrix needs it. If all do, nothing has to be packed."""
    matrix, (top, left) = block.matrix, divmod(block.start, block.pitch)
    alike = (matrix.buffer, matrix.strides[1]) == (corner.buffer, corner.strides[1])
    return alike and matrix.offset == corner.offset + top * corner.strides[1] + left


def _table(ref: Ref) -> tuple[int, bool]:
    return ref.role.value, ref.ahead
