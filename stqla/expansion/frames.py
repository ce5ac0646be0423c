"""What expansion holds while it writes out a call: its frame, its arguments and their values."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from stqla.diagnostics import Span, fault
from stqla.expansion.counts import is_arithmetic
from stqla.expansion.instances import Site
from stqla.syntax.limits import MAX_NESTING
from stqla.syntax.tree import Expression, Statement


class Expanded(NamedTuple):
    term: Expression
    size: int = 1  # terms, counting those that are shared each time
    fixed: bool = False  # whether it is made of numbers, constants and spaces alone
    turns: int = 0  # how deep its transposes nest


@dataclass
class CallFrame:
    """Where an expression is read: in a statement, or in one call of a function within it."""

    site: Site
    owner: str  # the name that the statement defines
    hidden: list[Statement]  # those that the statement has needed so far
    arguments: dict[str, "Argument"] = field(default_factory=dict)
    sees_cell: bool = True
    depth: int = 0


@dataclass
class Argument:
    """What a call has passed: a term of the caller's frame, or else a value already expanded."""

    given: Expression | Expanded
    frame: CallFrame
    name: str = ""  # for its equation
    by_name: bool = False  # whether it needs an equation even if it is a number
    read: dict[bool, Expanded] = field(default_factory=dict)  # by whether it is inline


def combined(term: Expression, parts: list[Expanded]) -> Expanded:
    """An operation on parts that are already expanded."""
    fixed = is_arithmetic(term) or term.form in ("number", "tuple", "arrow")
    if not parts:
        return Expanded(term, 1, fixed)
    args, sizes, fixed_parts, depths = zip(*parts, strict=True)
    turns = max(depths) + (term.form == "transposed")
    if turns > MAX_NESTING:
        raise fault(f"transposes may nest at most {MAX_NESTING} deep", term.span)
    return Expanded(term._replace(args=args), 1 + sum(sizes), fixed and all(fixed_parts), turns)


def whole_number(value: int, span: Span) -> Expanded:
    return Expanded(Expression("number", span, number=Fraction(value)), 1, True)
