"""Finds the linear memories of a step program, and the boundary of each one's loop."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stqla.analysis.memory import Column, Forms, Gate, Matrix, NotAMemory, Outer, is_zero
from stqla.graphs import postorder, reachable
from stqla.primitives import PRIMITIVES
from stqla.step.program import Program
from stqla.step.value import Axis, Label, Shape, Value, count, m

MOST_FUSED = 8  # operations, whose code a chunk repeats for each of its steps


class Spelling(NamedTuple):
    """A loop's work in terms of its inputs, which are named by their positions."""

    inputs: dict[Value, Value]  # each one's stand-in
    members: set[Value]  # the values that do that work step by step
    step: Matrix  # the next state
    reads: dict[Value, Matrix]

    @property
    def looped(self) -> list[Value]:
        """The reads that what is written depends on."""

        def within(matrix: Matrix) -> list[Value]:
            return [read for column in matrix.writes.values() for read in column if read]

        needed = reachable(within(self.step), lambda read: within(self.reads[read]))
        return [read for read in self.reads if read in needed]

    def columns(self, state: Value, key: Shape) -> Shape:
        """The axes of the state along which all keys, queries and keyed gates are the same."""
        matrices = [self.step, *self.reads.values()]
        keyed = [write.key for each in matrices for write in each.writes]
        keyed += [write.outside for each in matrices for write in each.writes if write.outside]
        keyed += [each.gate.keyed for each in matrices if each.gate]
        if any(each.fixed for each in matrices):  # All of a gate then joins the query.
            gates = (gate for each in matrices for gate in (each.gate, *each.fixed.values()))
            keyed += [factor for gate in gates for factor in gate or ()]
        taken = {*key, *(axis for each in keyed for axis in each.axes)}
        return tuple(axis for axis in state.axes if axis not in taken)


@dataclass(frozen=True)
class LinearMemory:
    state: Value
    next: Value
    key: Shape
    moving: list[Value]  # its loop, the matrices that are made from it, and the reads of those
    # Work before the loop that is spelled out within it, so that it is no input. For `b * k`, that
    # shows the key to be k, and lets the scalar b join the column.
    opened: frozenset[Value] = frozenset()
    keeps_weights: bool = False  # whether those as large as the state count as fixed matrices

    def is_fixed(self, value: Value) -> bool:
        return self.keeps_weights and not value.varies and _covers(value, self.state)

    def spelled(self, lead: Shape = ()) -> Spelling:
        """The inputs gain the `lead` axes, unless they are fixed matrices. Raises `NotAMemory` if
        a value has none of the forms of `analysis/memory.py`."""
        real, inputs = self.state.dtype, dict[Value, Value]()
        spelled: dict[Value, Value] = {}

        def unspelled(value: Value) -> tuple[Value, ...]:
            return value.args if value in self.opened and value not in spelled else ()

        def leaf(root: Value) -> Value:
            for value in postorder([root], unspelled):
                if value in spelled or value.op == "number":
                    spelled.setdefault(value, value)
                elif value in self.opened:
                    args = [spelled[arg] for arg in value.args]
                    spelled[value] = args[0] if value.op == "spread" else m.apply(value.op, *args)
                else:
                    label = Label("named", str(len(inputs)))
                    axes = value.axes if self.is_fixed(value) else lead + value.axes
                    spelled[value] = inputs[value] = Value("input", (), axes, real, label=label)
            return spelled[root]

        one, operands = m.number(1, real), attrgetter("args")
        forms = Forms(self.state, self.key, self.moving, operands, leaf, one, self.is_fixed)
        step = _unscaled_keys(forms.matrix(self.next), self.key, one)
        reads = {
            read: _unscaled_keys(matrix, self.key, one) for read, matrix in forms.reads.items()
        }
        return Spelling(inputs, {*forms.forms, *self.opened}, step, reads)


class Survey:
    """What one walk over a program tells of its states. `survey` keeps it with the program."""

    def __init__(self, program: Program) -> None:
        self.nexts, self.readers = program.states, program.readers
        self.position = {value: at for at, value in enumerate(program.values)}
        self.loops: dict[Value, list[Value]] = {}  # of the states that may be memories
        self.refusals: dict[Value, str] = {}
        for loop in program.separation.loops:
            states = [value for value in loop.nodes if value.op == "past"]
            for state in states:
                if len(state.axes) < 2:
                    self.refusals[state] = "is not a matrix"
                elif state.is_line or states[1:]:
                    self.refusals[state] = "shares its loop with other states or delays"
                else:
                    self.loops[state] = loop.nodes

        # A value holds a state if it is computed from all of its entries, and has their axes.
        holds = {state: state for state in self.loops}
        self.users: dict[Value, list[Value]] = defaultdict(list)  # what reads each state's holders
        # What is computed from the caller's inputs alone, coordinate by coordinate.
        self.direct = {value for value in program.values if value.op in ("input", "number")}
        for value in program.values:
            if _is_coordinatewise(value) and self.direct.issuperset(value.args):
                self.direct.add(value)
            states = list(dict.fromkeys(holds[arg] for arg in value.args if arg in holds))
            for state in sorted(states, key=lambda state: -count(state.axes)):
                self.users[state].append(value)
                if _covers(value, state) and holds.setdefault(value, state) != state:
                    self.refusals.setdefault(state, "is combined with another state")
        self.direct -= {value for value in program.outputs.values() if value.args}
        passed = (new for past, new in program.states.items() if holds.get(new) != past)
        for value in filter(holds.__contains__, [*passed, *program.outputs.values()]):
            self.refusals.setdefault(holds[value], "is used whole")

    def reads(self, state: Value) -> list[Value]:
        return [value for value in self.users[state] if set(value.over) & set(state.axes)]

    def key(self, state: Value) -> Shape:
        """The axes that all reads sum along, less those that are seen to be heads or columns."""
        reads = self.reads(state)
        key = tuple(axis for axis in state.axes if all(axis in read.over for read in reads))

        def matrices(value: Value) -> list[Value]:
            return [arg for arg in value.args if _covers(arg, state)]

        def without(axes: set[Axis]) -> Shape:
            return tuple(axis for axis in key if axis not in axes) or key

        if len(key) < 2:
            return key
        # Both sides of an outer product have the heads.
        terms = postorder([self.nexts[state]], matrices)
        outers = [term.args for term in terms if term.op == "mul" and not matrices(term)]
        key = without({axis for a, b in outers for axis in a.axes if axis in b.axes})
        if len(key) > 1 and set(reads).isdisjoint(self.loops[state]):
            # A read after the loop may also sum along columns. Those are the axes that no query
            # has, and those of any side of an outer product that has all the other columns.
            queries = (arg for read in reads for arg in read.args if not _covers(arg, state))
            key = without(set(key).difference(*(query.axes for query in queries)))
            rest, sides = set(state.axes) - set(key), [side for pair in outers for side in pair]
            key = without({axis for side in sides if rest <= set(side.axes) for axis in side.axes})
        return key

    def memory(self, state: Value) -> LinearMemory:
        """Raises `NotAMemory` unless the state is one, all of whose columns share their keys."""
        if state in self.refusals or state not in self.loops:
            raise NotAMemory(state, self.refusals.get(state, "lies on no loop"))
        if not (self.reads(state) and (key := self.key(state))):
            raise NotAMemory(state, "is not read by sums along one key")
        moving = sorted({*self.loops[state], *self.users[state]}, key=self.position.__getitem__)
        # A weight that is an outer product costs less as one more write than as a fixed matrix.
        for keeps_weights in False, True:
            memory = LinearMemory(state, self.nexts[state], key, moving, frozenset(), keeps_weights)
            inputs = [value for value in memory.spelled().inputs if not memory.is_fixed(value)]
            memory = replace(memory, opened=_worth_opening(inputs, key, {*moving}))
            spelling = memory.spelled()
            if not spelling.step.gate:
                raise NotAMemory(state, "keeps nothing of its last value")
            if spelling.columns(state, key):
                return memory
        raise NotAMemory(state, "has no columns that share their keys and gates")

    def fused(self, memory: LinearMemory) -> LinearMemory:
        """With the work that lies between the caller's inputs and the loop, and serves no other."""
        inputs, members, *_ = memory.spelled()
        before = postorder(inputs, lambda value: value.args if value in self.direct else ())
        opened = set(memory.opened)
        for value in sorted(before, key=lambda value: -self.position[value]):
            is_own = value.args and value in self.direct and members.issuperset(self.readers[value])
            # A smaller value costs little, and each head would repeat the work on it.
            if is_own and len(value.axes) >= len(memory.state.axes) - 1:
                opened.add(value)
                members.add(value)
        is_short = len(opened) - len(memory.opened) <= MOST_FUSED
        return replace(memory, opened=frozenset(opened)) if is_short else memory


_SURVEYS = WeakKeyDictionary[Program, Survey]()


def survey(program: Program) -> Survey:
    if program not in _SURVEYS:
        _SURVEYS[program] = Survey(program)
    return _SURVEYS[program]


def _covers(value: Value, state: Value) -> bool:
    return set(value.axes) >= set(state.axes)


def _is_coordinatewise(value: Value) -> bool:
    is_plain = value.op in PRIMITIVES and not PRIMITIVES[value.op].mixes
    return is_plain and any(len(arg.axes) == len(value.axes) for arg in value.args)


def _is_keyed(value: Value, key: Shape) -> bool:
    return any(axis in key for axis in value.axes)


def _worth_opening(inputs: Iterable[Value], key: Shape, moving: Container[Value]) -> frozenset:
    """The scaled keys that are worth spelling out: those whose unscaled key is also used another
    way, or is smaller, as when heads share it."""

    def unscaled(value: Value) -> list[Value]:
        if not _is_keyed(value, key) or any(arg in moving for arg in value.args):
            return []
        keyed = [arg for arg in value.args if _is_keyed(arg, key)]
        if value.op == "where" and keyed == [value.args[1]] and is_zero(value.args[2]):
            return keyed  # Such as the guard that lengths put on a weight.
        if value.op in ("spread", "neg") or (value.op == "div" and keyed == [value.args[0]]):
            return [value.args[0]]
        return keyed if value.op == "mul" and len(keyed) == 1 else []

    # Each chain starts at a key that has no scalar factor, and ends at an input.
    chains = [postorder([value], unscaled) for value in inputs]
    sharers = Counter(value for chain in chains for value in chain)
    return frozenset(
        value
        for root, *scaled in chains
        for value in scaled
        if sharers[value] < sharers[root] or count(value.axes) > count(root.axes)
    )


def _unscaled_keys(matrix: Matrix, key: Shape, one: Value) -> Matrix:
    """Moves the scalar factors out of its keys, and adds up the terms whose keys are then equal."""
    writes: dict[Outer, Column] = defaultdict(dict)
    for write, column in matrix.writes.items():
        keyed, scale = _factored(write.key, key, one)
        total = writes[write._replace(key=keyed)]
        for read, coefficient in column.items():
            term = coefficient * scale
            total[read] = total[read] + term if read in total else term
    if not matrix.gate:
        return replace(matrix, writes=dict(writes))
    keyed, scale = _factored(matrix.gate.keyed, key, one)
    return Matrix(Gate(keyed, matrix.gate.plain * scale), dict(writes), matrix.fixed)


def _factored(product: Value, key: Shape, one: Value) -> Gate:
    """A product, as its factors that have a key axis and its others."""

    def factors(value: Value) -> tuple[Value, ...]:
        if value.op == "where" and not _is_keyed(value.args[0], key):
            return value.args[1:] if _is_keyed(value, key) else ()
        return value.args if value.op in ("mul", "div", "neg") and _is_keyed(value, key) else ()

    found: dict[Value, Gate] = {}
    for value in postorder([product], factors):
        parts = [found[arg] for arg in factors(value)]
        if not parts:
            found[value] = Gate(value, one) if _is_keyed(value, key) else Gate(one, value)
        elif value.op == "neg":
            found[value] = parts[0]._replace(plain=-parts[0].plain)
        elif value.op == "where" and is_zero(value.args[2]):
            found[value] = parts[0]._replace(plain=m.where(value.args[0], parts[0].plain, 0))
        elif value.op == "where":
            pairs = zip(*parts, strict=True)
            found[value] = Gate(*(a if a == b else m.where(value.args[0], a, b) for a, b in pairs))
        else:
            found[value] = Gate(*(m.apply(value.op, *pair) for pair in zip(*parts, strict=True)))
    return found[product]
