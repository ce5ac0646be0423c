"""The nodes and names of an unpacked cell, in which `z[1]` and `W[0,1]` are blocks of z and W."""

from collections.abc import Iterable
from functools import cached_property

from stqla.graphs import postorder
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell
from stqla.syntax.tree import is_hidden


class Gathered(Typed):
    """Blocks put together again, for a function that mixes them. It starts a free type."""

    op = "gather"


class Recut(Typed):
    """The operation `name`, where no cut can pass it.

    Any coordinate of the result may be any of its operands', so it mixes, and all have one type.
    """

    op = "recut"


class Portion(Typed):
    """A block of its first operand, with the type of its second, if it has a second."""

    op = "portion"


class Unpacked(TypedCell):
    """A cell with no joins, splits or `at`s. It is only analysed, never printed or compiled."""

    @cached_property
    def reads(self) -> dict[Typed, tuple[Typed, ...]]:
        """As in any cell. Blocks share operands, so each is visited once, however often read."""

        def reads(node: Typed) -> tuple[Typed, ...]:
            if node.op == "equation":
                return (self.equations[node.name].expr,)
            return (self.values[node.name],) if node.op == "delay" else node.operands

        roots = [self.values[name] for name in (*self.inputs, *self.order)]
        roots += [init.expr for init in self.inits.values()]
        found = postorder(roots, lambda node: () if node.op == "delay" else reads(node))
        return {node: reads(node) for node in found}

    @cached_property
    def nodes(self) -> list[Typed]:
        return list(self.reads)


def block_name(name: str, labels: list[str]) -> str:
    return f"{name}[{','.join(labels)}]" if labels else name


def written_name(name: str) -> str:
    """The name in the source of what this names a block of."""
    return name.partition("[")[0]


def labels_of(name: str) -> str:
    """Which block a name is of, as `[0,1]`, or nothing."""
    return name[len(written_name(name)) :]


def states(cell: TypedCell, among: Iterable[Typed]) -> list[str]:
    """The names that these nodes delay, in the order written."""
    delayed = (cell.values[node.name] for node in among if node.op == "delay")
    return [n.name for n in sorted(set(delayed), key=lambda n: (n.span, cell.position[n]))]


def holder_of(cell: TypedCell, state: str) -> str:
    """The name under which a state is computed. In `s = [h, c]`, that of `s[1]` is c."""
    node = cell.values[state]
    while labels_of(state) and node.op in ("equation", "reshape"):
        [read] = cell.reads[node]
        named = node.op == "equation" and not is_hidden(node.name)
        if named and read.op not in ("equation", "reshape", "delay"):
            return node.name
        node = read
    return state
