"""Proofs as plain data. A value is one of the typed nodes of the cell, once it is unpacked."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stqla.graphs import postorder
from stqla.ir.nodes import Axes, Typed, spell

_LONGEST_QUOTED = 40  # operations in a value that a fault shows as source

Gates = dict[Typed, int]
"""For some products of two vectors, which operand is the gate: 0 or 1."""


class InvalidProof(Exception):
    """A proof or refutation that does not hold for its cell."""


def require(holds: bool, fault: str, value: Typed | None = None) -> None:
    if holds:
        return
    if value is None:
        raise InvalidProof(fault)
    short = len(postorder([value], lambda n: n.operands)) <= _LONGEST_QUOTED
    raise InvalidProof(f"`{value if short else value.op}`: {fault}")


def type_name(axes: Axes, basis: int) -> str:
    return f"{_space(axes)}.{basis}"


def _space(axes: Axes) -> str:
    return spell(axes).replace(" ", "")


@dataclass(frozen=True)
class Typing:
    """Shows that a cell is consistent."""

    names: tuple[str, ...]  # of the types, each after all that lie upstream of it
    types: dict[Typed, int]  # each vector's place in `names`; a scalar has no type
    gates: Gates  # of all the products
    # The stored axes of each value that has taken its type to another space, as by a reshape.
    reshaped: dict[Typed, Axes] = field(default_factory=dict)

    def name(self, value: Typed) -> str:
        """The name of a value's type, such as `H.2`. A stored value shows its own order of axes."""
        if not value.axes:
            return "scalar"
        name = self.names[self.types[value]]
        if value in self.reshaped:
            return f"{name} as {_space(self.reshaped[value])}"
        return type_name(value.axes, int(name.rpartition(".")[2])) if value.stored else name


@dataclass(frozen=True)
class Derivation:
    """Shows that a cell is strong."""

    typing: Typing
    # A number for each value that never falls along the data's flow and rises wherever
    # coordinates mix. No loop can then pass through such a place.
    heights: dict[Typed, int]


class Step(NamedTuple):
    """How the type of `value` relates to those of `sources`, which earlier steps have placed."""

    value: Typed
    relation: Literal["same", "downstream", "either"]
    sources: tuple[Typed, ...]
    rule: str


@dataclass(frozen=True)
class Chain:
    """With these gates, the steps lead from the type of `start` to itself, strictly downstream."""

    gates: Gates
    start: Typed
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class CaseSplit:
    """Either gate of `product` fails, as two earlier cases show. So `gates` alone must fail."""

    gates: Gates
    product: Typed
    cases: tuple[int, int]  # with the left operand as the gate, and with the right


Case = Chain | CaseSplit


@dataclass(frozen=True)
class Circuit:
    """Shows that a loop is not separated."""

    route: tuple[Typed, ...]  # each value reads the one before, and the first reads the last
    # Every operation on that loop that mixes coordinates. If none does, those that move them: the
    # delays of several blocks of one vector, or else the loop's reshapes.
    mixers: tuple[Typed, ...]


@dataclass(frozen=True)
class Refutation:
    """Shows that a cell is weak."""

    cases: tuple[Case, ...]  # the last supposes no gate; empty if the cell is consistent
    circuits: tuple[Circuit, ...]  # one for each dense loop


@dataclass(frozen=True)
class Transition:
    """Claims how the step of a loop depends on its states."""

    delay: Typed  # any on the loop
    name: Literal["diagonal", "low-rank", "linear", "nonlinear"]
    # What a low-rank step mixes: pairs of a state and one of its digits (see `reshapes.py`).
    key: frozenset[tuple[str, tuple[str, int]]] = frozenset()
    blamed: Typed | None = None  # the operation that makes a step linear or nonlinear


@dataclass(frozen=True)
class Chunking:
    """Claims that a diagonal loop is one matrix, which is written by outer products and read by
    sums along `key`. A matrix is whole only before it is unpacked, so `delay` is in `cell.core`."""

    delay: Typed
    key: Axes
