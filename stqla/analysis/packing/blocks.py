"""The nodes and names of an unpacked cell, in which `z[1]` and `W[0,1]` are blocks of z and W."""

from collections.abc import Iterable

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


def block_name(name: str, labels: list[str]) -> str:
    return f"{name}[{','.join(labels)}]" if labels else name


def written_name(name: str) -> str:
    """The name without its block: W for `W[0,1]`."""
    return name.partition("[")[0]


def labels_of(name: str) -> str:
    """The block without the name: `[0,1]` for `W[0,1]`, and nothing for W."""
    return name[len(written_name(name)) :]


def is_identity(node: Typed) -> bool:
    """Whether a value is `identity`, and not just a block of it."""
    return node.op == "identity" and not labels_of(node.name)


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
