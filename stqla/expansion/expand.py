"""From a cell as written to a flat tree, in which each equation defines one name from built-ins.

`Placement` copies in the statements of the cells that are called. `Inliner` then writes out the
functions and each `iterate` in their values, and asks `Counts` for the numbers that it needs.
"""

from fractions import Fraction

from stqla.diagnostics import CellError, counted, fault
from stqla.expansion.counts import Choice, Counts
from stqla.expansion.functions import CallFrame, Inliner
from stqla.expansion.instances import Placement, Site, TooLargeError
from stqla.expansion.library import Library
from stqla.ir.calls import BUILT_INS
from stqla.ir.sizes import Key
from stqla.syntax.tree import CellTree, Expression, Statement, is_current, mirror
from stqla.tasks import Task, finish

# An assumption that compares two names is about the one that ranks higher here.
_RANKS = {"const": 1, "param": 2, "buffer": 2, "input": 2, "equation": 2}


class Expansion:
    """Gives the flat `tree`, and the `counts` that decided it."""

    def __init__(self, library: Library, cell: CellTree, choice: Choice) -> None:
        self._placement = placement = Placement(library, cell)
        self.counts = Counts(placement, self._default, choice)
        self._inliner = Inliner(placement, self.counts, library.unique_names(cell))
        self.spaces = placement.spaces  # those that are declared, or that ports name
        self._done: dict[int, list[Statement]] = {}
        self._begun: set[int] = set()
        self._defaults = {
            ("const" if statement.kind == "const" else "size", statement.name): at
            for at, (statement, _) in enumerate(placement.placed)
            if statement.kind in ("const", "size", "space")
        }
        flat, faults = list[Statement](), [*library.faults(cell), *placement.faults]
        for at, (statement, _) in enumerate(placement.placed):
            try:
                flat += finish(self._statement(at))
            except TooLargeError:
                raise
            except CellError as error:
                self._begun.clear()
                faults += error.faults
                placement.unclear.update(each.name for each in statement.kept)
        self.tree = CellTree(
            cell.name, cell.span, flat, faults, placement.unclear, placement.instances
        )
        expanded = placement.copies or self._inliner.hidden_names or self.counts.found
        packed = any(each.parts or each.kind == "def" for each in cell.statements)
        self.is_plain = not (expanded or packed)  # whether the flat tree is what was written

    def _statement(self, at: int) -> Task[list[Statement]]:
        """A statement written out, after the hidden ones that it needs.

        The results are kept, because a count may need a default before its turn.
        """
        statement, site = self._placement.placed[at]
        if statement.value is None:
            return [statement]
        if at not in self._done:
            if at in self._begun:
                raise fault(f"`{statement.name}` is defined by itself", statement.span)
            self._begun.add(at)
            if statement.parts:  # Each piece of a split lists all the others.
                call = site if site.copy else Site(copy=1, call=statement.value.span)
                self._inliner.charge(len(statement.kept) * len(statement.parts), call)
            frame, is_equation = CallFrame(site, statement.name, []), statement.kind == "equation"
            value = yield self._inliner.expand(statement.value, frame, inline=not is_equation)
            statement = statement._replace(value=value.term)
            own = _pieces(statement) if is_equation else [self._subject_first(statement)]
            self._done[at] = [*frame.hidden, *own]
        return self._done[at]

    def _default(self, key: Key) -> Task[Expression | None]:
        """The default of a size or a constant, written out."""
        if key not in self._defaults:
            return self._inliner.constants.get(key[1])
        return (yield self._statement(self._defaults[key]))[-1].value

    def _subject_first(self, statement: Statement) -> Statement:
        """Turns `assume low <= g` round. The parser cannot tell that it is about `g`."""
        if statement.kind != "assume" or not statement.value:
            return statement
        left, right = statement.value.args
        ranks = [_RANKS.get(self._placement.kinds.get(side.text, ""), 0) for side in (left, right)]
        if not is_current(right) or ranks[1] <= ranks[0]:
            return statement
        return Statement("assume", right.text, right.span, None, mirror(statement.value))


def _pieces(equation: Statement) -> list[Statement]:
    """An equation for each target of a `split`. Any other equation stays as it is."""
    value, targets = equation.value, equation.targets
    assert value
    if (value.form, value.text) != ("call", "split"):
        if equation.parts:
            advice = "only `split` and a cell with several outputs give several"
            raise fault(f"there are {len(targets)} names for this one value", value.span, advice)
        return [equation]
    if (pieces := len(value.args[1:])) != len(targets):
        raise fault(
            f"`split` gives {counted(pieces, 'piece')} here, for {counted(len(targets), 'name')}",
            value.span,
            f"{BUILT_INS['split'].advice}, with `_` for a piece that is not needed",
            (targets[0].span.to(targets[-1].span), ""),
        )
    return [
        target._replace(value=Expression("piece", value.span, "", value.args, Fraction(place)))
        for place, target in enumerate(targets)
        if target.name != "_" or not equation.parts
    ]
