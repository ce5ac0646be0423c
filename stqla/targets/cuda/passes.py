"""Walks over the passes of a plan, and over the values of a sweep."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from stqla.graphs import postorder
from stqla.schedule.plan import Carried, Chunks, Loop, Pass, Sweep
from stqla.schedule.ref import Ref
from stqla.step.value import Value

T = TypeVar("T")
U = TypeVar("U")


def roots_of(sweep: Sweep) -> list[Value]:
    """The values that a step stores, adds up or carries to the next step."""
    carried = (sweep.states | sweep.replays).values()
    return [*(value for value, _ in sweep.stores + sweep.totals), *(each.next for each in carried)]


def cone(sweep: Sweep, roots: Iterable[Value]) -> list[Value]:
    """All that one step of the sweep needs for the roots, each value after its arguments."""
    return postorder(roots, lambda value: () if value in sweep.loads else value.args)


def computed(sweep: Sweep, roots: Iterable[Value]) -> list[Value]:
    """The part of that cone which is neither loaded nor a state."""
    return [v for v in cone(sweep, roots) if v not in sweep.loads and v.op != "past"]


def map_loop(function: Callable[[list[T]], list[U]], loop: Loop[T]) -> Loop[U]:
    """Applies a function to each of a loop's three parts, in the order in which they run."""
    return Loop(function(loop.enter), function(loop.body), function(loop.leave))


def moved(passes: list, move: Callable[[Ref], Ref]) -> list:
    """Copies of the passes, in which `move` has replaced each place but those of matrices."""

    def carried(states: dict[Value, Carried]) -> dict[Value, Carried]:
        return {
            past: replace(state, checkpoint=state.checkpoint and move(state.checkpoint))
            for past, state in states.items()
        }

    def one(each: Pass) -> Pass:
        if isinstance(each, Loop):
            return map_loop(lambda part: moved(part, move), each)
        if isinstance(each, Chunks):
            return replace(
                each,
                inputs=[*map(move, each.inputs)],
                outputs=[ref and move(ref) for ref in each.outputs],
                seeds=[ref and move(ref) for ref in each.seeds],
                gradients=[ref and move(ref) for ref in each.gradients],
                checkpoint=each.checkpoint and move(each.checkpoint),
                twin=moved(each.twin, move),
            )
        if isinstance(each, Sweep):
            return replace(
                each,
                loads={value: move(ref) for value, ref in each.loads.items()},
                stores=[(value, move(ref)) for value, ref in each.stores],
                totals=[(value, move(ref)) for value, ref in each.totals],
                states=carried(each.states),
                replays=carried(each.replays),
            )
        return type(each)(
            [replace(p, result=move(p.result), operand=move(p.operand)) for p in each.each]
        )

    return [one(each) for each in passes]


def places_in(passes: list[Pass]) -> list[Ref]:
    """Every place that `moved` visits."""
    found: list[Ref] = []

    def note(ref: Ref) -> Ref:
        found.append(ref)
        return ref

    moved(passes, note)
    return found
