"""The search for gates that leave no type downstream of itself.

It backtracks, takes forced choices first, and jumps over choices that played no part in a dead
end. The dead ends, joined case by case, are the refutation.
"""

from collections import Counter
from dataclasses import dataclass

from stqla.analysis.bases.order import Move, Order, Subproblem, cycle
from stqla.analysis.proofs import CaseSplit, Gates
from stqla.ir.nodes import Typed

# Counted in links and products visited after the first dead end, so that the same cell gets the
# same answer on every machine, and length alone never exhausts it.
BUDGET = 3_000_000
_ROOTS_TRIED = 8  # starts of a cycle, among which the shortest refutation is picked
_WORK_PER_LINK = 4  # to trace the cycle of a dead end


class OutOfBudget(Exception):
    """The search gave up while choosing the gate of the product `args[0]`."""


@dataclass(frozen=True)
class DeadEnd:
    """With these gates, the moves lead from a class back to it, strictly downstream."""

    gates: Gates
    moves: list[Move]


class Search:
    """Solves the parts of one cell, which share a budget."""

    def __init__(self, likelier: Gates) -> None:
        self.likelier = likelier  # the gate to try first for each product
        self.spent = 0
        self.cases: list[DeadEnd | CaseSplit] = []  # each refutes some gates
        self._blame: Counter[Typed] = Counter()  # the dead ends that each product took part in

    def solve(self, part: Subproblem) -> Gates | None:
        """Gates that settle every product of the part, or None when the last case refutes all."""
        if (found := self._guess(part)) is not None:
            return found
        gates: Gates = {}
        # For each product whose second gate is being tried, the case that refutes its first.
        failed: dict[Typed, int] = {}
        first_case = len(self.cases)
        while True:
            order = Order(part, gates)
            roots = order.circular()
            if not roots and self._extend(order, gates):
                return gates
            if len(self.cases) > first_case:
                self.spent += order.work
            if self.spent > BUDGET:
                raise OutOfBudget(self._blame.most_common(1)[0][0])
            if roots:
                self._record(part, gates, roots)
                if not self._back_up(gates, failed):
                    return None

    def _guess(self, part: Subproblem) -> Gates | None:
        """One pass that never looks ahead. It spares most cells the quadratic `_extend`."""
        gates: Gates = {}
        order = Order(part, gates)
        if order.circular():
            return None
        for product in part.products:
            allowed, likelier = order.allowed(product), self.likelier[product]
            if allowed == []:
                return None
            if allowed:
                gates[product] = likelier if likelier in allowed else allowed[0]
                order.choose(product, gates[product])
        return gates

    def _extend(self, order: Order, gates: Gates) -> bool:
        """Adds choices until every product is settled, or until one closes a cycle."""
        pending = list(order.part.products)
        while pending:
            order.work += len(pending)
            free = []
            for product in pending:
                allowed = order.allowed(product)
                if allowed is None:
                    continue
                if len(allowed) == 2:
                    free.append(product)
                    continue
                gates[product] = allowed[0] if allowed else 0
                if not allowed:
                    return False
                order.choose(product, gates[product])
            if len(free) == len(pending):
                product = max(free, key=self._blame.__getitem__) if self._blame else free[0]
                gates[product] = self.likelier[product]
                order.choose(product, gates[product])
                free.remove(product)
            pending = free
        return True

    def _record(self, part: Subproblem, gates: Gates, roots: list[int]) -> None:
        """Adds the case that these gates put a class downstream of itself."""
        # A refutation with no cases is the one that people read, so it is worth making short.
        tried = roots[: 1 if gates else _ROOTS_TRIED]
        moves = min((cycle(part, gates, c) for c in tried), key=len)
        used = {move.link.node: gates[move.link.node] for move in moves if move.chosen}
        self.spent += _WORK_PER_LINK * len(part.links)
        self._blame.update(used.keys())
        self.cases.append(DeadEnd(used, moves))

    def _back_up(self, gates: Gates, failed: dict[Typed, int]) -> bool:
        """Flips the latest gate that the last case rests on. False if none is left to flip."""
        while gates:
            product, gate = gates.popitem()
            earlier, last = failed.pop(product, None), len(self.cases) - 1
            if product not in self.cases[last].gates:
                continue
            if earlier is None:
                gates[product], failed[product] = 1 - gate, last
                return True
            rest = self.cases[earlier].gates | self.cases[last].gates
            del rest[product]
            both = (earlier, last) if gate else (last, earlier)
            self.cases.append(CaseSplit(rest, product, both))
        return False
