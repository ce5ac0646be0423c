"""From a flat tree to a `Cell`: resolve names, infer spaces, build the IR, drop the unused."""

from contextlib import suppress

from stqla.diagnostics import CellError, Diagnostic
from stqla.graphs import reachable
from stqla.ir import nodes
from stqla.ir.calls import OPERATORS
from stqla.ir.cell import Cell
from stqla.ir.code import NAMED, every_op
from stqla.ir.context import fill_from_context
from stqla.ir.recovery import sound_part, without_echoes
from stqla.ir.resolve import Resolved
from stqla.ir.scope import Scope
from stqla.ir.sizes import Balance, balances, settle
from stqla.ir.spaces import Spaces
from stqla.ir.typed import Assumption, Definition, Param
from stqla.ir.typer import Typer
from stqla.syntax.tree import WEIGHTS, CellTree, Statement, is_hidden


def elaborate(tree: CellTree, text: str, file: str, stored: bool) -> Cell:
    """Text that was `stored` keeps its meaning, even where the language now refuses a spelling."""
    scope = Scope(tree)
    resolved = Resolved(scope)
    if tree.faults or scope.faults:
        faults = [*tree.faults, *without_echoes(tree, scope.faults)]
        raise CellError(*faults, *_space_faults(sound_part(tree, scope.faults), stored))
    typer = _typed(resolved, stored)
    sizes = _sizes(typer)
    spaces, values = typer.spaces, typer.values

    live, states = _find_live(resolved)
    inputs = {name: spaces.axes[name] for name in scope.of_kind("input")}
    equations = {name: values[name] for name in scope.of_kind("equation") if name in live}
    declared = {name: found.span for name, found in scope.declared.items()}
    warnings = dict.fromkeys([*typer.warnings, *_unused(scope, live, states)])
    return Cell(
        name=tree.name,
        text=text,
        inputs=inputs,
        outputs={name: spaces.axes[name] for name in scope.outputs},
        params={name: _param(each, typer) for name, each in scope.weights.items() if name in live},
        values={name: typer.named[name] for name in (*inputs, *equations)},
        equations=equations,
        order=tuple(name for name in resolved.order if name in equations),
        inits={name: init for name, init in typer.inits.items() if name in states},
        consts={name: values[name] for name in scope.of_kind("const")},
        sizes=sizes,
        spans={**scope.spaces, **spaces.made, **declared},
        span=tree.span,
        file=file,
        warnings=tuple(sorted(warnings, key=lambda warning: warning.span or ())),
        statics=tuple(scope.statics),
        assumptions=tuple(
            Assumption(each.name, OPERATORS[each.value.text, 2], bound, each.value.span)
            for each, bound in zip(scope.assumptions, typer.bounds, strict=True)
            if each.value and (each.name in live or scope.kind(each.name) in ("input", "const"))
        ),
    )


def _typed(resolved: Resolved, stored: bool) -> Typer:
    spaces = Spaces(resolved)
    resolved.scope.raise_faults()  # After a fault some axes are guesses, so others would mislead.
    fill_from_context(resolved, spaces)
    typer = Typer(resolved, spaces, stored)
    resolved.scope.raise_faults()
    return typer


def _space_faults(tree: CellTree, stored: bool) -> list[Diagnostic]:
    """The faults of axes in a tree, if its names are sound."""
    resolved = Resolved(Scope(tree))
    if resolved.scope.faults:
        return []
    with suppress(CellError):
        _typed(resolved, stored)
    return resolved.scope.faults


def _param(weight: Statement, typer: Typer) -> Param:
    name, spaces = weight.name, typer.spaces
    source, axes, per = spaces.signatures.get(name) or (None, spaces.axes[name], ())
    symmetric, learned = name in spaces.scope.symmetric, weight.kind == "param"
    initial = typer.values[name].expr if name in typer.values else None
    complex = name in typer.complex
    return Param(name, axes, weight.span, source, per, symmetric, learned, initial, complex)


def _sizes(typer: Typer) -> dict[str, Definition | None]:
    """Each space's default: from a call, else as declared, else from what it must equal."""
    scope, spaces = typer.scope, typer.spaces
    stated = scope.of_kind("size")
    sizes = {
        name: typer.values.get(name) if name in stated else None
        for name in (*scope.spaces, *spaces.made)
    }
    sizes |= {name: Definition(size, (), False) for name, size in typer.sizes.items()}
    given = next(spaces.axes[name] for name in scope.of_kind("input"))  # by `input_size`
    for name, instance in scope.instances.items():
        for own, callers in spaces.ports.matched(name).items():
            if len(own) == 1 and own[0] not in instance.chosen:
                sizes[own[0]] = None
            settle(sizes, Balance((own,), (callers,), instance.call), [*given, *callers])
    definitions = (*typer.values.values(), *typer.inits.values())
    for balance in balances(node for each in definitions for node in nodes.postorder(each.expr)):
        settle(sizes, balance, given)
    for name, span in spaces.made.items():
        if not sizes[name]:
            scope.report("these sizes cannot add up, as the whole is one of its own parts", span)
    scope.raise_faults()
    return sizes


def _find_live(resolved: Resolved) -> tuple[set[str], set[str]]:
    """The names that reach an output, and those of them that are read with a delay."""
    states = set()

    def reads(name: str) -> list[str]:
        code = resolved.values.get(name, [])
        delayed = [op.name for op in code if op.kind is nodes.Delay]
        states.update(delayed)
        starts = [op for state in delayed for op in resolved.inits.get(state, [])]
        return [op.name for op in every_op(code + starts) if op.kind in NAMED]

    return reachable(resolved.scope.outputs, reads), states


def _unused(scope: Scope, live: set[str], states: set[str]) -> list[Diagnostic]:
    """Warnings for what is dropped, except within functions and instances."""

    def is_own(name: str) -> bool:
        return not (is_hidden(name) or scope.instance_of(name))

    dead = [s for name, s in scope.of_kind("equation", *WEIGHTS).items() if name not in live]
    idle = [init for name, init in scope.inits.items() if name in live and name not in states]
    reasons = [(s, "reaches no output, so it is dropped") for s in dead]
    reasons += [(s, "is never read with a delay, so its `init` is dropped") for s in idle]
    return [Diagnostic(f"`{s.name}` {reason}", s.span) for s, reason in reasons if is_own(s.name)]
