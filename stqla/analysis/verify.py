"""The proof checker. It reads the rules off the cell for itself and shares nothing with the search.

To trust a verdict, this is the only file that has to be read.
"""

from stqla.analysis.proofs import Case, Chain, Circuit, Derivation, Gates, Refutation, Typing
from stqla.graphs import reachable
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed
from stqla.primitives import PRIMITIVES


class InvalidProof(Exception):
    """A proof or refutation that does not hold for its cell."""


def verify(cell: Cell, proof: Derivation | Typing | Refutation) -> None:
    """Raises `InvalidProof` unless the proof shows the cell to be strong, consistent or weak."""
    checker = _Checker(cell)
    try:
        if isinstance(proof, Typing):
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
    if not holds:
        raise InvalidProof(fault if value is None else f"`{value}`: {fault}")


class _Checker:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.reads = cell.reads
        self.applied = {(n.name, n.transposed) for n in cell.reads if n.op == "matmul"}
        self.constant: set[Typed] = set()  # the values made only of parameters
        # Values that must have one type share a mark, which is the operation, space, state or end
        # of a matrix that joins them.
        self.marks: dict[Typed, set[object]] = {n: {n} for n in self.reads}
        self.products: set[Typed] = set()
        for n, reads in self.reads.items():
            if n.op not in ("input", "delay") and self.constant.issuperset(reads):
                self.constant.add(n)
            if n.axes or n.op == "matmul":
                self._mark(n)
        for name, init in cell.inits.items():
            if self._alike(init.expr, cell.values[name]):
                self.marks[init.expr].add(cell.values[name])

    def _alike(self, a: Typed, b: Typed) -> bool:
        return set(a.axes) == set(b.axes) != set()

    def _mark(self, n: Typed) -> None:
        typing = PRIMITIVES[n.op].typing if n.op in PRIMITIVES else "keep"
        if n.op == "input":
            self.marks[n].add(frozenset(n.axes))
        elif n.op == "matmul":
            symmetric = self.cell.params[n.name].symmetric
            self.marks[n.operands[0]].add((n.name, symmetric or n.transposed))
            self.marks[n].add((n.name, symmetric or not n.transposed))
        elif typing == "gate" and all(self._alike(n, arg) for arg in self.reads[n]):
            self.products.add(n)
        elif typing != "free":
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
        return n.op == "matmul" or (n.op in PRIMITIVES and PRIMITIVES[n.op].mixes != "")

    def _direction(self, n: Typed) -> int:
        """For `W @ v`: 1 if it leads downstream, 2 if it may lead either way, else 0."""
        if n.op != "matmul" or self.cell.params[n.name].symmetric:
            return 0
        if not (n.axes and n.operands[0].axes):  # a scalar has no type
            return 0
        return 1 + ((n.name, not n.transposed) in self.applied)

    def typing(self, typing: Typing) -> None:
        types = typing.types
        _require(types.keys() == {n for n in self.reads if n.axes}, "a type is missing")
        _require(typing.gates.keys() == self.products, "the gates are not those of the products")
        marked: dict[object, int] = {}
        first: dict[int, Typed] = {}
        for n, kind in types.items():
            args = self.reads[n]
            _require(kind in range(len(typing.names)), "its type is unknown", n)
            _require(self._alike(n, first.setdefault(kind, n)), f"type {kind} has two spaces")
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

    def circuit(self, circuit: Circuit) -> None:
        route = circuit.route
        for place, n in enumerate(route):
            _require(route[place - 1] in self.reads[n], "the route breaks here", n)
        _require(any(map(self._mixes, route)), "the route mixes no coordinates")
        _require(all(map(self._mixes, circuit.mixers)), "a listed operation mixes no coordinates")
        readers: dict[Typed, list[Typed]] = {n: [] for n in self._upstream(route[0])}
        for n in readers:
            for arg in self.reads[n]:
                readers[arg].append(n)
        loop = reachable(route, readers.__getitem__)
        _require(loop.issuperset(circuit.mixers), "a listed operation is off the loop")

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
