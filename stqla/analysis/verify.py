"""The proof checker. It reads the rules off the cell for itself and shares nothing with the search.

It takes the cell's meaning as given: its unpacked form, the primitives' records, and what a reshape
does to coordinates. To trust a verdict, one need only read this file and the two trials.
"""

from contextlib import suppress
from functools import cached_property

from stqla.analysis.blocks import holder_of, written_name
from stqla.analysis.coordinates import Coordinates
from stqla.analysis.digits import Digits
from stqla.analysis.memory_trial import MemoryTrial
from stqla.analysis.proofs import (
    Case,
    Chain,
    Chunking,
    Circuit,
    Derivation,
    Gates,
    Refutation,
    Transition,
    Typing,
)
from stqla.analysis.trial import FieldTrial, TooMuchWork
from stqla.analysis.unpack import unpack
from stqla.graphs import components, postorder, reachable
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES

_CROSSING = ("reshape", "window", "recut", "portion")  # which take a type to another space
_LONGEST_QUOTED = 40  # operations in a value that a fault shows as source


class InvalidProof(Exception):
    """A proof or refutation that does not hold for its cell."""


def verify(cell: Cell, *proofs: Derivation | Typing | Refutation | Transition | Chunking) -> None:
    """Raises `InvalidProof` unless each proof holds: that the cell is strong, consistent or weak,
    that a loop has a transition, or that chunks can carry a diagonal one."""
    checker = _Checker(unpack(cell))
    try:
        for proof in proofs:
            if isinstance(proof, Transition):
                checker.transition(proof)
            elif isinstance(proof, Chunking):
                _Checker(cell.core).chunking(proof)
            elif isinstance(proof, Typing):
                checker.typing(proof)
            elif isinstance(proof, Derivation):
                checker.typing(proof.typing)
                checker.separation(proof.heights)
            else:
                _require(bool(proof.cases or proof.circuits), "it refutes nothing")
                checker.cases(proof.cases)
                for circuit in proof.circuits:
                    checker.circuit(circuit)
    except (LookupError, TypeError, AttributeError) as error:
        raise InvalidProof(f"it refers to something that is not there: {error}") from error


def _require(holds: bool, fault: str, value: Typed | None = None) -> None:
    if holds:
        return
    if value is None:
        raise InvalidProof(fault)
    short = len(postorder([value], lambda n: n.operands)) <= _LONGEST_QUOTED
    raise InvalidProof(f"`{value if short else value.op}`: {fault}")


class _Checker:
    def __init__(self, cell: TypedCell) -> None:
        self.cell = cell
        self.reads = cell.reads
        products = (n for n in cell.reads if n.op == "matmul")
        self.applied = {(m.name, m.transposed) for n in products for m in n.matrices}
        self.coordinates = Coordinates(cell)
        self.constant: set[Typed] = set()  # the values made only of parameters
        # Values that must have one type share a mark, which is the operation, space, state or end
        # of a matrix that joins them.
        self.marks: dict[Typed, set[object]] = {n: {n} for n in self.reads}
        self.products: set[Typed] = set()
        for n, reads in self.reads.items():
            if n.op not in ("input", "delay", "noise") and self.constant.issuperset(reads):
                self.constant.add(n)
            if n.axes or n.op == "matmul":
                self._mark(n)
        for name, init in cell.inits.items():
            if self._alike(init.expr, cell.values[name]):
                self.marks[init.expr].add(cell.values[name])

    def _alike(self, a: Typed, b: Typed) -> bool:
        return set(a.axes) == set(b.axes) != set()

    def _mark(self, n: Typed) -> None:
        typing = PRIMITIVES[n.op].typing if n.op in PRIMITIVES else "same"
        if n.op == "spread" and n.like in self.reads:
            self.marks[n.like].add(n)
        if n.op == "input":
            self.marks[n].add(frozenset(n.axes))
        elif n.op == "matmul":
            for m in n.matrices:
                param = self.cell.params[m.name]
                takes, gives = param.ends(m.transposed)
                if takes:
                    self.marks[n.operands[0]].add((m.name, param.symmetric or m.transposed))
                if gives:
                    self.marks[n].add((m.name, param.symmetric or not m.transposed))
        elif n.op in _CROSSING:
            kept = {"window": slice(1), "portion": slice(1, None)}.get(n.op, slice(None))
            for arg in self.reads[n][kept]:
                if arg.axes:
                    self.marks[arg].add(n)
        elif typing == "gate" and all(self._alike(n, arg) for arg in self.reads[n]):
            self.products.add(n)
        elif typing != "free" and n.op != "gather":
            typing = "keep" if (n.op, n.name) == ("noise", "normal") else typing
            for place, arg in enumerate(self.reads[n]):
                if self._alike(n, arg) and (typing, place) not in (("where", 0), ("keep", 1)):
                    self.marks[arg].add(n)

    def _upstream(self, n: Typed) -> set[Typed]:
        return reachable(self.reads[n], self.reads.__getitem__)

    def _barred(self, product: Typed, gate: int) -> bool:
        """On a loop, an operand made only of parameters has to be the gate."""
        other = self.reads[product][1 - gate]
        return other in self.constant and product in self._upstream(product)

    def _mixes(self, n: Typed) -> bool:
        return n.op in ("matmul", "recut") or (n.op in PRIMITIVES and PRIMITIVES[n.op].mixes != "")

    def _moving(self, loop: set[Typed]) -> set[Typed]:
        """The operations by which a loop that mixes no coordinates moves some."""
        held = {n: holder_of(self.cell, n.name) for n in loop if n.op == "delay"}
        first: dict[str, str] = {}
        twice = {
            written_name(b) for b in held.values() if first.setdefault(written_name(b), b) != b
        }
        reshapes = {n for n in loop if n.op == "reshape"}
        if twice or not reshapes:  # Two blocks of one vector are on the loop, or nothing can move.
            return {n for n, block in held.items() if written_name(block) in twice}
        # One entry is followed from the first value. Every way must take it to the same place.
        readers = self._readers(loop)
        order = postorder([min(loop, key=self.cell.position.__getitem__)], readers.__getitem__)
        frames = {order[-1]: self.coordinates.start(order[-1])}
        for arg in reversed(order):
            for n in readers[arg]:
                frame = self.coordinates.after(n, frames[arg])
                if frames.setdefault(n, frame) != frame:
                    return reshapes
        return set()

    def _readers(self, among: set[Typed]) -> dict[Typed, list[Typed]]:
        readers: dict[Typed, list[Typed]] = {n: [] for n in among}
        for n in among:
            for arg in among.intersection(self.reads[n]):
                readers[arg].append(n)
        return readers

    def _shared(self, n: Typed) -> bool:
        """Whether this is a product over axes that its matrix lacks."""
        return n.op == "matmul" and len(n.axes) > len(
            self.cell.params[n.name].ends(n.transposed)[1]
        )

    def _direction(self, n: Typed) -> int:
        """For `W @ v`: 1 if it leads downstream, 2 if it may lead either way, else 0."""
        found = []
        for m in n.matrices if n.op == "matmul" else ():
            param = self.cell.params[m.name]
            if all(param.ends(False)) and not param.symmetric:  # A scalar end has no type.
                found.append(1 + ((m.name, not m.transposed) in self.applied))
        return min(found, default=0)

    def typing(self, typing: Typing) -> None:
        types = typing.types
        _require(types.keys() == {n for n in self.reads if n.axes}, "a type is missing")
        _require(typing.gates.keys() == self.products, "the gates are not those of the products")
        marked: dict[object, int] = {}
        first: dict[int, Typed] = {}
        # A matrix that is shared over further axes also has one type in several spaces.
        crossing = {types[n] for n in types if n.op in _CROSSING}
        crossing |= {types[v] for n in self.reads if self._shared(n) for v in (n, *n.operands)}
        for n, kind in types.items():
            args = self.reads[n]
            _require(kind in range(len(typing.names)), "its type is unknown", n)
            alike = self._alike(n, first.setdefault(kind, n))
            _require(alike or kind in crossing, f"type {kind} has two spaces")
            for mark in self.marks[n]:
                _require(marked.setdefault(mark, kind) == kind, "it needs another type", n)
            if n in self.products:
                gate = typing.gates[n]
                _require(gate in (0, 1) and not self._barred(n, gate), "the gate is wrong", n)
                _require(kind == types[args[1 - gate]], "it lacks its operand's type", n)
            elif direction := self._direction(n):
                rises = kind > types[args[0]] if direction == 1 else kind != types[args[0]]
                _require(rises, "it is not downstream of its operand", n)

    def separation(self, heights: dict[Typed, int]) -> None:
        for n, reads in self.reads.items():
            for arg in reads:
                _require(heights[n] >= heights[arg] + self._mixes(n), "it is too low", n)
        for part in components(self.reads, self.reads.__getitem__):
            _require(len(part) < 2 or not self._moving(set(part)), "its loop moves values", part[0])

    def circuit(self, circuit: Circuit) -> None:
        route = circuit.route
        for place, n in enumerate(route):
            _require(route[place - 1] in self.reads[n], "the route breaks here", n)
        loop = reachable(route, self._readers(self._upstream(route[0])).__getitem__)
        _require(loop.issuperset(circuit.mixers), "a listed operation is off the loop")
        mixers = set(filter(self._mixes, loop)) or self._moving(loop)
        _require(not mixers.isdisjoint(route), "the route mixes no coordinates")
        _require(mixers.issuperset(circuit.mixers), "a listed operation mixes no coordinates")

    @cached_property
    def _parts(self) -> dict[Typed, list[Typed]]:
        return {n: part for part in components(self.reads, self.reads.__getitem__) for n in part}

    def _is_affine(self, n: Typed, loop: set[Typed]) -> bool:
        moving = {place for place, arg in enumerate(self.reads[n]) if arg in loop}
        if n.op in PRIMITIVES:
            return any(moving <= set(places) for places in PRIMITIVES[n.op].linear)
        return (n.op, n.name) != ("noise", "bernoulli")

    def transition(self, claim: Transition) -> None:
        nodes = sorted(self._parts[claim.delay], key=self.cell.position.__getitem__)
        loop, name, blamed = set(nodes), claim.name, claim.blamed
        _require(claim.delay.op == "delay" and len(loop) > 1, "it names no loop")
        _require((blamed in loop) == (name in ("linear", "nonlinear")), "the blame is misplaced")
        _require(bool(claim.key) == (name == "low-rank"), "only a low-rank step has a key")
        if blamed is not None and name == "nonlinear":
            return _require(not self._is_affine(blamed, loop), "it is affine", blamed)
        for n in nodes:
            _require(self._is_affine(n, loop), "it is not affine", n)
        if not (any(map(self._mixes, nodes)) or self._moving(loop)):
            return _require(name == "diagonal", "the loop keeps its coordinates apart")
        digits = Digits(self.cell, nodes)
        free = [  # These may be any linear map, which no trial could show.
            n
            for n in nodes
            if n.op == "recut"
            or (n.op == "matmul" and self._is_matrix(n))
            or (n.op == "reshape" and digits.renamed(n) is None)
        ]
        if free:
            return _require(name == "linear" and blamed in free, "it is any linear map", free[0])
        if blamed is not None:
            _require(self._mixes(blamed) or blamed.op == "reshape", "it moves nothing", blamed)
        with suppress(TooMuchWork):
            self._try(claim, FieldTrial(self.cell, loop, digits))

    def _is_matrix(self, n: Typed) -> bool:
        param = self.cell.params[n.name]
        return min(map(len, param.ends(False))) > len(param.per)

    def _try(self, claim: Transition, trial: FieldTrial) -> None:
        key = trial.key()
        _require(bool(key) != (claim.name == "diagonal"), f"the Jacobian is not {claim.name}")
        _require(claim.name == "linear" or key == claim.key, "the step mixes along another key")
        if key:
            bounded = trial.has_low_rank(key)
            fault = f"its rank {'does not grow' if bounded else 'grows'} with the key"
            _require(bounded == (claim.name == "low-rank"), fault)

    def chunking(self, claim: Chunking) -> None:
        state, loop = claim.delay, set(self._parts[claim.delay])
        _require(state.op == "delay" and len(loop) > 1, "it names no loop")
        _require(set() < set(claim.key) < set(state.axes), "its key leaves no columns")
        outputs = {self.cell.values[name] for name in self.cell.outputs}
        readers = self._readers(reachable(outputs, self.reads.__getitem__) | loop)
        moving = reachable(loop, lambda n: readers[n] if n in loop or not self._mixes(n) else ())
        reads = [n for n in self.reads if n in moving and n not in loop and self._mixes(n)]
        summed = bool(reads) and all(n.op in ("sum", "mean", "dot") for n in reads)
        _require(summed and outputs.isdisjoint(moving.difference(reads)), "it is used whole")
        for n in moving:
            _require(self._is_affine(n, moving), "it is not affine", n)
            is_last = (n.name, n.detail) == (state.name, 1)
            _require(n.op != "delay" or is_last, "it is not the state's last value", n)
        with suppress(TooMuchWork):
            trial = MemoryTrial(self.cell, moving, reads, claim.key)
            columns = (axis for axis in state.axes if axis not in claim.key)
            _require(any(map(trial.has_columns, columns)), "its columns share no keys and gates")

    def cases(self, cases: tuple[Case, ...]) -> None:
        for place, case in enumerate(cases):
            _require(set(case.gates.values()) <= {0, 1}, f"case {place} has an unknown gate")
            if isinstance(case, Chain):
                self.chain(case)
                continue
            _require(len(case.cases) == 2, f"case {place} must cover both gates")
            for gate, earlier in enumerate(case.cases):
                supposed = case.gates | {case.product: gate}
                covers = 0 <= earlier < place and cases[earlier].gates.items() <= supposed.items()
                _require(covers, f"case {place} does not follow")
        _require(not (cases and cases[-1].gates), "the last case still supposes a gate")

    def chain(self, chain: Chain) -> None:
        below = {chain.start: False}  # values at or below the start; True if strictly below
        unequal = sum(step.relation != "same" for step in chain.steps)
        for n, relation, sources, _ in chain.steps:
            if relation == "same":
                holds = len(sources) == 1 and self._tied(n, sources[0], chain.gates)
            elif relation == "either":
                holds = n in self.products and sources == self.reads[n]
            else:
                # A matrix that may lead either way only refutes its two ends having one type.
                leads = self._direction(n) == 1 or (self._direction(n) == 2 and unequal == 1)
                holds = relation == "downstream" and leads and sources == self.reads[n]
            _require(holds, "no rule gives this step", n)
            strictly = [below[source] for source in sources]
            below[n] = below.get(n, False) or relation == "downstream" or all(strictly)
        _require(below[chain.start], "the chain does not come back to its start")

    def _tied(self, a: Typed, b: Typed, gates: Gates) -> bool:
        return bool(self.marks[a] & self.marks[b]) or any(
            n in self.products
            and self.reads[n][1 - gate] == kept
            and (gates.get(n) == gate or self._barred(n, 1 - gate))
            for n, kept in ((a, b), (b, a))
            for gate in (0, 1)
        )
