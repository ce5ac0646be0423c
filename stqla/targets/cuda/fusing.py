"""Fuses the multiplications and additions that update a matrix state, and drops needless ones.

NVRTC is forbidden to fuse them, since it would not treat every copy of a step alike. The choices
here look only at the values, so a replay rounds exactly as the forward run did.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from stqla.schedule.plan import Carried, Sweep
from stqla.step.value import REDUCTIONS, Value
from stqla.targets.cuda.passes import computed, cone, roots_of


def fuse_updates(sweep: Sweep) -> Sweep:
    matrices = [past for past in (*sweep.states, *sweep.replays) if len(past.axes) > 1]
    if not matrices:
        return sweep
    return _fused(_regrouped(sweep) if sweep.replays else sweep, matrices)


def _regrouped(sweep: Sweep) -> Sweep:
    """Makes (a b) c into (a c) b, if a c is needed anyway and a b is not. A gate's gradient has
    that form. The replay is left alone."""
    replayed = set(cone(sweep, (state.next for state in sweep.replays.values())))
    values = [v for v in cone(sweep, roots_of(sweep)) if v not in sweep.loads]
    readers = Counter([*roots_of(sweep), *(arg for value in values for arg in value.args)])
    products = {v: v.args for v in values if v.op == "mul" and v not in replayed}
    known = {args: v for v, pair in products.items() for args in (pair, pair[::-1])}

    def visit(value: Value, new: dict[Value, Value]) -> Value | None:
        if value in products and value.args[0] in products and readers[value.args[0]] == 1:
            (a, b), c = value.args[0].args, value.args[1]
            if (other := known.get((a, c))) and other != value.args[0]:
                return replace(value, args=(replace(other, args=(new[a], new[c])), new[b]))
        return None

    return _rewritten(sweep, visit)


def _fused(sweep: Sweep, matrices: list[Value]) -> Sweep:
    """Fuses only outer products, and products that read a state. Forward or backward might load
    any other product from memory, and the two would then round differently."""
    shapes, of_state = {frozenset(past.axes) for past in matrices}, set(matrices)

    def visit(value: Value, new: dict[Value, Value]) -> Value | None:
        # Backward loads the sums that forward computed, so a sum does not count as reading a state.
        if value.op not in REDUCTIONS and not of_state.isdisjoint(value.args):
            of_state.add(value)
        if value.op != "add" or frozenset(value.axes) not in shapes:
            return None
        products = [arg for arg in value.args if arg.op == "mul" and arg not in sweep.loads]
        for product in [*filter(_is_outer, products), *filter(of_state.__contains__, products)]:
            other = value.args[value.args[0] == product]
            return replace(value, op="fma", args=(*new[product].args, new[other]))
        return None

    return _rewritten(sweep, visit)


def _is_outer(product: Value) -> bool:
    return all(len(arg.axes) < len(product.axes) for arg in product.args)


def _rewritten(sweep: Sweep, visit: Callable[[Value, dict[Value, Value]], Value | None]) -> Sweep:
    """`visit` is given each computed value, and what the earlier ones became."""
    new: dict[Value, Value] = {}
    for value in cone(sweep, roots_of(sweep)):
        if value in sweep.loads or not value.args:
            new[value] = value
        else:
            args = tuple(new[arg] for arg in value.args)
            new[value] = visit(value, new) or replace(value, args=args)

    def carried(states: dict[Value, Carried]) -> dict[Value, Carried]:
        return {past: replace(state, next=new[state.next]) for past, state in states.items()}

    return replace(
        sweep,
        values=computed(sweep, (new[root] for root in roots_of(sweep))),
        stores=[(new[value], ref) for value, ref in sweep.stores],
        totals=[(new[value], ref) for value, ref in sweep.totals],
        states=carried(sweep.states),
        replays=carried(sweep.replays),
    )
