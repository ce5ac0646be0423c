"""Recognises a linear memory: a state S that steps by a gate and by terms of rank one.

Its *key* is the axes along which it is read. Whatever its spelling, each value that moves with
such a state has one of two forms, in which the coefficients do not depend on the state.

    Matrix   gate * S + Σ key ⊗ column + Σ gate * fixed matrix
    Column   offset + Σ coefficient * read,   where a read is a Matrix summed along the key

In the delta rule, `S + outer(k, b * (v - dot(S, k, K)))`, the one read is r = dot(S, k, K). The
next state has the gate 1, and writes the column b * v - b * r under the key k.

A fixed matrix is the same at every step, as is the learned start to which a reset returns.

A cell's equations and its step program are both graphs of operations, so the report and the
compiler get the same answer.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stqla.graphs import postorder


class Tensor(Hashable, Protocol):
    """A node of either graph. It has Python's arithmetic, and `m` has the primitives."""

    m: Any

    @property
    def op(self) -> str: ...

    @property
    def axes(self) -> tuple: ...


T = TypeVar("T", bound=Tensor)
Scaling = Callable[[Any], Any]
Column = dict[Any, Any]
"""The coefficient of each read, and under None the offset."""

_COPIES = ("equation", "spread", "cast", "sum")  # A sum then goes on to remove its axes.
_PRODUCTS = ("mul", "outer", "dot")
_LINEAR = (*_COPIES, *_PRODUCTS, "add", "sub", "neg", "div", "where")


class Gate(NamedTuple):
    """The product of a factor that has a key axis, and one that has not."""

    keyed: Any
    plain: Any


class Outer(NamedTuple):
    """The key's side of an outer product."""

    key: Any
    over: tuple = ()  # further axes, over which its terms are summed
    outside: Any = None  # a factor of that sum, whose axes of those names are not summed


@dataclass(frozen=True)
class Matrix:
    gate: Gate | None = None
    writes: dict[Outer, Column] = field(default_factory=dict)
    fixed: dict[Any, Gate] = field(default_factory=dict)


class NotAMemory(Exception):
    """The operation that breaks the form, and how."""

    def __init__(self, node: Any, reason: str) -> None:
        self.node, self.reason = node, reason


class Forms(Generic[T]):
    """The forms of all that moves with a state. Raises `NotAMemory` for a value that has none.

    `moving` lists the state's loop and the values after it that still have a key axis, with the
    reads of those, each after its operands. `leaf` spells the other values in coefficients.
    The matrices for which `is_fixed` holds are kept whole.
    """

    def __init__(
        self,
        state: T,
        key: tuple,
        moving: Sequence[T],
        operands: Callable[[T], Sequence[T]],
        leaf: Callable[[T], Any],
        one: Any,
        is_fixed: Callable[[T], bool] = lambda node: False,
    ) -> None:
        self.state, self.key, self.operands, self.leaf, self.one = state, key, operands, leaf, one
        self.moving, self.is_fixed = set(moving), is_fixed
        self.reads: dict[T, Matrix] = {}
        self.forms: dict[T, Any] = {state: Matrix(Gate(one, one))}
        for node in moving:
            if node != state:
                self.forms[node] = self._form(node)

    def matrix(self, node: T) -> Matrix:
        """A value that does not move is taken apart into terms for as long as it is a matrix."""

        def parts(node: T) -> list[T]:
            taken = node not in self.forms and self._is_made_of_terms(node)
            return [part for part in self.operands(node) if self._is_wide(part)] if taken else []

        for part in postorder([node], parts):
            if part not in self.forms and self._is_made_of_terms(part):
                self.forms[part] = self._form(part)
        form = self.forms.get(node)
        if isinstance(form, Matrix):
            return form
        if self.is_fixed(node):
            return Matrix(fixed={self.leaf(node): Gate(self.one, self.one)})
        if self._keyed(node):
            return Matrix(None, {Outer(self.leaf(node)): {None: self.one}})
        column = self.column(node)
        return Matrix(None, {Outer(self.one): column} if column else {})

    def column(self, node: T) -> Column:
        if node in self.moving:
            return self.forms[node]
        return {} if is_zero(node) else {None: self.leaf(node)}

    def _is_wide(self, node: T) -> bool:
        """Whether it has all the axes of the state."""
        return set(node.axes) >= set(self.state.axes)

    def _is_made_of_terms(self, node: T) -> bool:
        is_whole = self.is_fixed(node) or self._in_key(self._summed(node))
        return node.op in _LINEAR and self._is_wide(node) and not is_whole

    def _summed(self, node: T) -> tuple:
        """The axes that an operation removes."""
        axes = dict.fromkeys(axis for each in self.operands(node) for axis in each.axes)
        return tuple(axis for axis in axes if axis not in node.axes)

    def _form(self, node: T) -> Matrix | Column:
        op, args, m, summed = node.op, self.operands(node), self.state.m, self._summed(node)
        form_of = self.matrix if self._in_key(node.axes + summed) else self.column
        if op in _COPIES:
            form = form_of(args[0])
        elif op == "neg":
            form = self._scaled(form_of(args[0]), m.neg)
        elif op in ("add", "sub"):
            a, b = map(form_of, args)
            form = _total(a, self._scaled(b, m.neg) if op == "sub" else b, self.one)
        elif op == "where" and args[0] not in self.moving:
            form = self._selected(args[0], *map(form_of, args[1:]))
        elif op == "div" and args[1] not in self.moving:
            divisor = self.leaf(args[1])
            form = self._scaled(form_of(args[0]), lambda x: x / divisor, args[1])
        elif op in _PRODUCTS and not self.moving.issuperset(args):
            form = self._product(form_of, *args)
        else:
            raise NotAMemory(node, "is not linear in the state, coordinate by coordinate")
        return self._sum(node, form, summed) if summed else form

    def _product(self, form_of: Callable, a: T, b: T) -> Matrix | Column:
        """The factor that moves, or else the wider one, is scaled by the other."""
        ranked = sorted((a, b), key=lambda x: (x in self.moving, self._is_wide(x), self._keyed(x)))
        factor, main = ranked
        by = self.leaf(factor)
        return self._scaled(form_of(main), lambda x: x * by, factor)

    def _keyed(self, node: T | None) -> bool:
        return node is not None and self._in_key(node.axes)

    def _in_key(self, axes: tuple) -> bool:
        return any(axis in self.key for axis in axes)

    def _selected(self, condition: T, a: Any, b: Any) -> Matrix | Column:
        where, test = self.state.m.where, self.leaf(condition)
        first = self._scaled(a, lambda x: where(test, x, 0), condition)
        total = _total(first, self._scaled(b, lambda x: where(test, 0, x), condition), self.one)
        if not (isinstance(a, Matrix) and a.gate and b.gate) or self._keyed(condition):
            return total
        # A sum of the two gates would not keep their factors apart.
        factors = (x if x == y else where(test, x, y) for x, y in zip(a.gate, b.gate, strict=True))
        return replace(total, gate=Gate(*factors))

    def _scaled(self, form: Any, scale: Scaling, factor: T | None = None) -> Any:
        """A factor that has a key axis joins the keys, and any other the columns."""
        if not isinstance(form, Matrix):
            return {read: scale(coefficient) for read, coefficient in form.items()}
        writes, keyed = {}, self._keyed(factor)

        def scaled(gate: Gate) -> Gate:
            if keyed:
                return gate._replace(keyed=scale(gate.keyed))
            return gate._replace(plain=scale(gate.plain))

        for write, column in form.writes.items():
            if factor is not None and set(factor.axes) & set(write.over):
                outside = self.one if write.outside is None else write.outside
                writes[write._replace(outside=scale(outside))] = column
            elif keyed:
                writes[write._replace(key=scale(write.key))] = column
            else:
                writes[write] = self._scaled(column, scale)
        fixed = {matrix: scaled(gate) for matrix, gate in form.fixed.items()}
        return Matrix(form.gate and scaled(form.gate), writes, fixed)

    def _sum(self, node: T, form: Any, over: tuple) -> Matrix | Column:
        """A sum along the key is a read. Any other may only add up outer products."""
        if set(over) == set(self.key):
            self.reads[node] = form
            return {node: self.one}
        only_writes = isinstance(form, Matrix) and not (form.gate or form.fixed)
        if not only_writes or set(over) & set(self.state.axes):
            raise NotAMemory(node, "sums along another axis than the key")
        if any(set(write.over) & set(over) or write.outside is not None for write in form.writes):
            raise NotAMemory(node, "sums a second time along one axis")
        return Matrix(None, {w._replace(over=w.over + over): c for w, c in form.writes.items()})


def is_zero(node: Any) -> bool:
    return node.op == "number" and (node.value if hasattr(node, "value") else node.number) == 0


def _total(a: Any, b: Any, one: Any) -> Any:
    """The sum of two matrices, or of two columns."""
    if not isinstance(a, Matrix):
        return a | {read: a[read] + c if read in a else c for read, c in b.items()}
    writes = a.writes | {w: _total(a.writes.get(w, {}), c, one) for w, c in b.writes.items()}
    fixed = a.fixed | {z: _gate_total(a.fixed.get(z), gate, one) for z, gate in b.fixed.items()}
    return Matrix(_gate_total(a.gate, b.gate, one) if b.gate else a.gate, writes, fixed)


def _gate_total(a: Gate | None, b: Gate, one: Any) -> Gate:
    if not a:
        return b
    if a.keyed == b.keyed:
        return a._replace(plain=a.plain + b.plain)
    if a.plain == b.plain:
        return a._replace(keyed=a.keyed + b.keyed)
    return Gate(a.keyed * a.plain + b.keyed * b.plain, one)
