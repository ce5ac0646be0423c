"""Checks what is claimed of loops: that they are separated or not, and their transitions."""

from collections import defaultdict
from contextlib import suppress

from stqla.analysis.checker.sampled_memory import SampledMemory
from stqla.analysis.checker.sampled_step import SampledStep, TooMuchWork
from stqla.analysis.packing.blocks import holder_of, written_name
from stqla.analysis.proofs import Chunking, Circuit, Transition, require
from stqla.analysis.reshapes import Coordinates, Digits
from stqla.graphs import components, inverted, postorder, reachable
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES


def _mixes(n: Typed) -> bool:
    return n.op in ("matmul", "recut") or (n.op in PRIMITIVES and PRIMITIVES[n.op].mixes != "")


class LoopChecker:
    def __init__(self, cell: TypedCell) -> None:
        self.cell, self.reads, self.coordinates = cell, cell.reads, Coordinates(cell)
        parts = components(self.reads, self.reads.__getitem__)
        self.loops = [set(part) for part in parts if len(part) > 1]
        self.loop_of = {n: loop for loop in self.loops for n in loop}

    def _movers(self, loop: set[Typed]) -> set[Typed]:
        """The operations by which a loop that mixes no coordinates moves some."""
        held = {n: holder_of(self.cell, n.name) for n in loop if n.op == "delay"}
        blocks = defaultdict(set)
        for block in held.values():
            blocks[written_name(block)].add(block)
        # These delays carry two blocks of one vector round the same loop.
        exchanging = {n for n, block in held.items() if len(blocks[written_name(block)]) > 1}
        reshapes = {n for n in loop if n.op == "reshape"}
        if exchanging or not reshapes:
            return exchanging
        # One entry is followed from the first value. Every way must take it to the same place.
        readers = inverted(loop, self.reads.__getitem__)
        first = min(loop, key=self.cell.position.__getitem__)
        frames = {first: self.coordinates.start(first)}
        for arg in reversed(postorder([first], readers.__getitem__)):
            for n in readers[arg]:
                frame = self.coordinates.after(n, frames[arg])
                if frames.setdefault(n, frame) != frame:
                    return reshapes
        return set()

    def _is_affine(self, n: Typed, moving: set[Typed]) -> bool:
        places = {place for place, arg in enumerate(self.reads[n]) if arg in moving}
        if n.op in PRIMITIVES:
            return any(places <= set(linear) for linear in PRIMITIVES[n.op].linear)
        return (n.op, n.name) != ("noise", "bernoulli")

    def _is_any_map(self, n: Typed, digits: Digits) -> bool:
        """Whether it may be any linear map, which no sample could show."""
        if n.op == "matmul":
            param = self.cell.params[n.name]
            return min(map(len, param.ends(False))) > len(param.per)
        return n.op == "recut" or digits.cuts_across(n)

    def _loop_through(self, delay: Typed) -> set[Typed]:
        require(delay.op == "delay" and delay in self.loop_of, "it names no loop")
        return self.loop_of[delay]

    def separation(self, heights: dict[Typed, int]) -> None:
        for n, reads in self.reads.items():
            for arg in reads:
                require(heights[n] >= heights[arg] + _mixes(n), "it is too low", n)
        for loop in self.loops:
            first = min(loop, key=self.cell.position.__getitem__)
            require(not self._movers(loop), "its loop moves values", first)

    def circuit(self, circuit: Circuit) -> None:
        route = circuit.route
        for place, n in enumerate(route):
            require(route[place - 1] in self.reads[n], "the route breaks here", n)
        loop = self.loop_of[route[0]]
        require(loop.issuperset(circuit.mixers), "a listed operation is off the loop")
        mixers = set(filter(_mixes, loop)) or self._movers(loop)
        require(not mixers.isdisjoint(route), "the route mixes no coordinates")
        require(mixers.issuperset(circuit.mixers), "a listed operation mixes no coordinates")

    def transition(self, claim: Transition) -> None:
        loop, name, blamed = self._loop_through(claim.delay), claim.name, claim.blamed
        nodes = sorted(loop, key=self.cell.position.__getitem__)
        require((blamed in loop) == (name in ("linear", "nonlinear")), "the blame is misplaced")
        require(bool(claim.key) == (name == "low-rank"), "only a low-rank step has a key")
        if blamed is not None and name == "nonlinear":
            return require(not self._is_affine(blamed, loop), "it is affine", blamed)
        for n in nodes:
            require(self._is_affine(n, loop), "it is not affine", n)
        if not (any(map(_mixes, nodes)) or self._movers(loop)):
            return require(name == "diagonal", "the loop keeps its coordinates apart")
        digits = Digits(self.cell, nodes)
        if maps := [n for n in nodes if self._is_any_map(n, digits)]:
            return require(name == "linear" and blamed in maps, "it is any linear map", maps[0])
        if blamed is not None:
            require(_mixes(blamed) or blamed.op == "reshape", "it moves nothing", blamed)
        with suppress(TooMuchWork):
            step = SampledStep(self.cell, loop, digits)
            key = step.key()
            require(bool(key) != (name == "diagonal"), f"the Jacobian is not {name}")
            require(name == "linear" or key == claim.key, "the step mixes along another key")
            if key and step.has_low_rank(key):
                require(name == "low-rank", "its rank does not grow with the key")
            elif key:
                require(name == "linear", "its rank grows with the key")

    def chunking(self, claim: Chunking) -> None:
        state, loop = claim.delay, self._loop_through(claim.delay)
        require(set() < set(claim.key) < set(state.axes), "its key leaves no columns")
        # The state moves with the loop and with all after it, as far as the first sums.
        outputs = {self.cell.values[name] for name in self.cell.outputs}
        needed = reachable(outputs, self.reads.__getitem__) | loop
        readers = inverted(needed, self.reads.__getitem__)
        moving = reachable(loop, lambda n: readers[n] if n in loop or not _mixes(n) else ())
        reads = [n for n in self.reads if n in moving and n not in loop and _mixes(n)]
        summed = bool(reads) and all(n.op in ("sum", "mean", "dot") for n in reads)
        require(summed and outputs.isdisjoint(moving.difference(reads)), "it is used whole")
        for n in moving:
            require(self._is_affine(n, moving), "it is not affine", n)
            is_last = (n.name, n.detail) == (state.name, 1)
            require(n.op != "delay" or is_last, "it is not the state's last value", n)
        with suppress(TooMuchWork):
            memory = SampledMemory(self.cell, moving, reads, claim.key)
            columns = (axis for axis in state.axes if axis not in claim.key)
            require(any(map(memory.has_columns, columns)), "its columns share no keys and gates")
