"""Sums over all steps and rows. Each row of the batch has its own partial sum until the end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from stqla.schedule.memory import Memory
from stqla.schedule.plan import Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import Value, m, stand_in


class Totals:
    """Each argument of a total becomes a *term*: a total of its own, which is added up by the sweep
    that computes that argument. `wholes` gives the total that each term belongs to."""

    def __init__(self, values: Iterable[Value], memory: Memory) -> None:
        self.memory = memory
        self.wholes = {
            memory.distinct(m.total(arg)): value
            for value in values
            if value.op == "total"
            for arg in value.args
        }
        self.sums: dict[Ref, Ref] = {}  # the rows of a total, and where their sum goes
        self._shared: dict[Value, Ref] | None = None  # within a dense loop, the rows of each total

    def instead(self, term: Value, equal: Value) -> Value:
        """A term that takes another's place, and adds up a value that equals its argument."""
        new = self.memory.distinct(m.total(equal))
        self.wholes[new] = self.wholes[term]
        return new

    @contextmanager
    def sharing(self) -> Iterator[Iterable[Ref]]:
        """The sweeps that are planned within this add to the same partial sums, which it gives."""
        self._shared = {}
        yield self._shared.values()
        self._shared = None

    def added_by(self, terms: Iterable[Value]) -> list[tuple[Value, Ref]]:
        """What a sweep adds to the rows of each total."""
        rows = {} if self._shared is None else self._shared
        added: dict[Ref, Value] = {}
        for term in terms:
            whole, (value,) = self.wholes[term], term.args
            if whole not in rows:
                rows[whole] = self.memory.buffer(Role.TOTAL, whole.axes, whole.dtype)
                self.sums[rows[whole]] = self.memory.settle(whole)
            added[rows[whole]] = added[rows[whole]] + value if rows[whole] in added else value
        return [(value, ref) for ref, value in added.items()]


def in_memory(sweep: Sweep) -> Sweep:
    """Makes a sweep of one step add straight to its totals' rows, which must start from 0."""
    loads, stores = dict(sweep.loads), list(sweep.stores)
    for value, ref in sweep.totals:
        so_far = replace(
            stand_in("input", f"total {ref.slot}", value), axes=ref.axes, dtype=ref.dtype
        )
        loads[so_far] = ref
        stores.append((so_far + value, ref))
    return replace(sweep, loads=loads, stores=stores, totals=[])
