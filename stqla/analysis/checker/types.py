"""Checks that a cell is consistent, or that it is not."""

from stqla.analysis.proofs import Case, Chain, Gates, Typing, require
from stqla.graphs import reachable
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES

# The operations that take a type to another space, and the operands whose type they take.
_CROSSING = {
    "reshape": slice(None),
    "recut": slice(None),
    "window": slice(1),
    "portion": slice(1, None),
}


def _alike(a: Typed, b: Typed) -> bool:
    """Whether both are vectors of one space."""
    return set(a.axes) == set(b.axes) != set()


class TypeChecker:
    def __init__(self, cell: TypedCell) -> None:
        self.cell, self.reads = cell, cell.reads
        matmuls = (n for n in cell.reads if n.op == "matmul")
        self.applied = {(m.name, m.transposed) for n in matmuls for m in n.matrices}
        self.constant: set[Typed] = set()  # the values made only of parameters
        self.products: set[Typed] = set()  # of two vectors, one of which is the gate
        # Values that must have one type share a mark, which is the operation, space, state or end
        # of a matrix that joins them.
        self.marks: dict[Typed, set[object]] = {n: {n} for n in self.reads}
        for n, reads in self.reads.items():
            if n.op not in ("input", "delay", "noise") and self.constant.issuperset(reads):
                self.constant.add(n)
            if n.axes or n.op == "matmul":
                self._mark(n)
        for name, init in cell.inits.items():
            if _alike(init.expr, cell.values[name]):
                self.marks[init.expr].add(cell.values[name])

    def _mark(self, n: Typed) -> None:
        rule = PRIMITIVES[n.op].typing if n.op in PRIMITIVES else "same"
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
            for arg in self.reads[n][_CROSSING[n.op]]:
                if arg.axes:
                    self.marks[arg].add(n)
        elif rule == "gate" and all(_alike(n, arg) for arg in self.reads[n]):
            self.products.add(n)
        elif rule != "free" and n.op != "gather":
            rule = "keep" if (n.op, n.name) == ("noise", "normal") else rule
            for place, arg in enumerate(self.reads[n]):
                if _alike(n, arg) and (rule, place) not in (("where", 0), ("keep", 1)):
                    self.marks[arg].add(n)

    def _may_gate(self, product: Typed, gate: int) -> bool:
        """On a loop, an operand made only of parameters has to be the gate."""
        reads = self.reads[product]
        is_constant = reads[1 - gate] in self.constant
        return not (is_constant and product in reachable(reads, self.reads.__getitem__))

    def _direction(self, n: Typed) -> str:
        """For `W @ v`: "down" if it leads downstream, and "either" if `W.T` is applied too."""
        found = set()
        for m in n.matrices if n.op == "matmul" else ():
            param = self.cell.params[m.name]
            if all(param.ends(False)) and not param.symmetric:  # A scalar end has no type.
                found.add("either" if (m.name, not m.transposed) in self.applied else "down")
        return "down" if "down" in found else "either" if found else ""

    def _is_shared(self, n: Typed) -> bool:
        """Whether this is a product over axes that its matrix lacks."""
        if n.op != "matmul":
            return False
        _, gives = self.cell.params[n.name].ends(n.transposed)
        return len(n.axes) > len(gives)

    def typing(self, typing: Typing) -> None:
        types = typing.types
        require(types.keys() == {n for n in self.reads if n.axes}, "a type is missing")
        require(typing.gates.keys() == self.products, "the gates are not those of the products")
        type_of_mark: dict[object, int] = {}
        first: dict[int, Typed] = {}  # value of each type
        # A matrix that is shared over further axes also has one type in several spaces.
        crossing = {types[n] for n in types if n.op in _CROSSING}
        crossing |= {types[v] for n in self.reads if self._is_shared(n) for v in (n, *n.operands)}
        for n, kind in types.items():
            args = self.reads[n]
            require(kind in range(len(typing.names)), "its type is unknown", n)
            alike = _alike(n, first.setdefault(kind, n))
            require(alike or kind in crossing, f"type {kind} has two spaces")
            for mark in self.marks[n]:
                require(type_of_mark.setdefault(mark, kind) == kind, "it needs another type", n)
            if n in self.products:
                gate = typing.gates[n]
                require(gate in (0, 1) and self._may_gate(n, gate), "the gate is wrong", n)
                require(kind == types[args[1 - gate]], "it lacks its operand's type", n)
            elif direction := self._direction(n):
                rises = kind > types[args[0]] if direction == "down" else kind != types[args[0]]
                require(rises, "it is not downstream of its operand", n)

    def cases(self, cases: tuple[Case, ...]) -> None:
        for place, case in enumerate(cases):
            require(set(case.gates.values()) <= {0, 1}, f"case {place} has an unknown gate")
            if isinstance(case, Chain):
                self._chain(case)
                continue
            require(len(case.cases) == 2, f"case {place} must cover both gates")
            for gate, earlier in enumerate(case.cases):
                supposed = case.gates | {case.product: gate}
                covers = 0 <= earlier < place and cases[earlier].gates.items() <= supposed.items()
                require(covers, f"case {place} does not follow")
        require(not (cases and cases[-1].gates), "the last case still supposes a gate")

    def _chain(self, chain: Chain) -> None:
        below = {chain.start: False}  # values at or below the start; True if strictly below
        # A matrix that may lead either way only refutes its two ends having one type.
        lone = sum(step.relation != "same" for step in chain.steps) == 1
        directions = ("down", "either") if lone else ("down",)
        for n, relation, sources, _ in chain.steps:
            if relation == "same":
                holds = len(sources) == 1 and self._tied(n, sources[0], chain.gates)
            elif relation == "either":
                holds = n in self.products and sources == self.reads[n]
            else:
                leads = self._direction(n) in directions
                holds = relation == "downstream" and leads and sources == self.reads[n]
            require(holds, "no rule gives this step", n)
            strictly = [below[source] for source in sources]
            below[n] = below.get(n, False) or relation == "downstream" or all(strictly)
        require(below[chain.start], "the chain does not come back to its start")

    def _tied(self, a: Typed, b: Typed, gates: Gates) -> bool:
        """Whether they share a mark, or one is a product whose gate leaves it the other's type."""
        return bool(self.marks[a] & self.marks[b]) or any(
            n in self.products
            and self.reads[n][1 - gate] == kept
            and (gates.get(n) == gate or not self._may_gate(n, 1 - gate))
            for n, kept in ((a, b), (b, a))
            for gate in (0, 1)
        )
