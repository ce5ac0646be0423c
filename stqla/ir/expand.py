"""From the tree as written to a flat one, in which each equation defines one name."""

from collections import Counter
from fractions import Fraction

from stqla.diagnostics import Diagnostic
from stqla.syntax.tree import CellTree, Expression, Statement


def expand(tree: CellTree) -> CellTree:
    flat: list[Statement] = []
    faults, unclear, taken = list(tree.faults), set(tree.unclear), Counter[str]()

    def named(term: Expression, stem: str) -> Expression:
        if term.form in ("name", "timed"):
            return term
        taken[stem] += 1
        name = f"{stem}{taken[stem] if taken[stem] > 1 else ''}"
        flat.append(Statement("equation", name, term.span, None, term))
        return Expression("name", term.span, name)

    def rewrite(root: Expression, owner: str) -> Expression:
        order, pending = [], [root]
        while pending:
            order.append(pending.pop())
            pending += order[-1].args
        stack: list[Expression] = []
        for term in reversed(order):
            first = len(stack) - len(term.args)
            args = stack[first:]
            if term.form == "call" and term.text in ("window", "split") and args:
                args[0] = named(args[0], f"{owner}._{term.text}")
            stack[first:] = [term._replace(args=tuple(args))]
        return stack[0]

    for statement in tree.statements:
        if statement.kind == "def":
            continue
        if statement.kind != "equation" or statement.value is None:
            flat.append(statement)
            continue
        targets = statement.parts or (statement,)
        kept = [each for each in targets if each.name != "_" or len(targets) == 1]
        value = rewrite(statement.value, (kept or targets)[0].name)
        is_split = (value.form, value.text) == ("call", "split")
        if is_split and len(value.args) == len(targets) + 1:
            for place, target in enumerate(targets):
                if target in kept:
                    piece = Expression("piece", value.span, "", value.args, Fraction(place))
                    flat.append(target._replace(value=piece))
        elif is_split or statement.parts:
            faults.append(Diagnostic("each piece of a `split` needs one name", value.span))
            unclear.update(target.name for target in targets)
        else:
            flat.append(statement._replace(value=value))
    return tree._replace(statements=flat, faults=faults, unclear=unclear)
