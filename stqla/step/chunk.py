"""Derives the chunked form of a linear memory: a program whose step is many steps of its loop.

With S the state before a chunk, t a step in it and s an earlier one, the state before step t is

    decay(0, t) * S + Σ decay(s + 1, t) * key[s] ⊗ column[s]

where decay(s, t) is the product of the gates from step s up to step t. So each read is a product
with S, and one of a triangular matrix of scores with the columns. Reads that the columns depend on
solve a triangular system. No decay is ever divided by, so gates may be 0, negative or above 1.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

from stqla.analysis.memory import Column, Gate, Matrix, Forms, NotAMemory, Outer
from stqla.graphs import reachable
from stqla.step.program import Program
from stqla.step.value import Axis, Label, Shape, Value, m, replaced


class Steps(NamedTuple):
    """The steps of a chunk, as two axes: of the step that reads, and of the one that wrote."""

    now: Axis
    then: Axis

    @classmethod
    def of(cls, size: int, name: str = "") -> "Steps":
        return cls(Axis(f"#now{name}", size), Axis(f"#then{name}", size))

    def earlier(self, value: Value) -> Value:
        """The same entries, by the step that wrote."""
        return m.view(value, replaced(value.axes, self.now, (self.then,)))

    def later(self, value: Value) -> Value:
        return m.view(value, replaced(value.axes, self.then, (self.now,)))

    def stepped(self, value: Value) -> Value:
        """The value at each step, be it the same at all."""
        return m.spread(value, tuple(dict.fromkeys([self.now, *value.axes])))

    def decay(self, gate: Value, restarts: Value, op: str = "decay") -> Value:
        """The product of the gates since the last restart, without each step's own."""
        if gate.op == "number" and gate.number == 1:
            return gate
        gate = self.stepped(gate)
        carried, added = m.where(restarts, 0, gate), m.where(restarts, gate, 0)
        return m.where(restarts, 1, m.apply(op, carried, added, over=(self.now,)))

    def between(self, gate: Value, written: Value) -> Value:
        """What was written at one step, decayed until a later one. It is 0 for the others."""
        same = m.eq(*(m.index(axis, gate.dtype) for axis in self))
        return m.decay(self.stepped(gate), m.where(same, written, 0), over=(self.now,))


Scores = Callable[[Steps, Axis, Value, Value, Value], Value]
"""(steps, key axis, gate, query, key) -> Σ query[t] * key[s] * decay(s + 1, t) if s < t, else 0"""


def channelwise_scores(steps: Steps, axis: Axis, gate: Value, query: Value, key: Value) -> Value:
    """Decays every key to every later step, which suits short chunks."""
    return m.sum(query * steps.between(gate, steps.earlier(key)), over=(axis,))


class Chunked(NamedTuple):
    """A loop of a step program, and the program that does its work a chunk at a time.

    That program has the same state. Its inputs and outputs are named by their positions here, and
    have the axis `steps.now` first.
    """

    state: Value
    inputs: list[Value]
    outputs: list[Value]  # the reads
    looped: list[Value]  # those of them that what is written depends on
    members: list[Value]  # the values that it replaces
    steps: Steps
    key: Axis
    program: Program


def chunk(
    program: Program,
    state: Value,
    size: int,
    scores: Scores = channelwise_scores,
    ragged: bool = False,
) -> Chunked | None:
    """None unless the state is a linear memory, all of whose columns share their keys.

    A `ragged` chunk has one more input, last, which is false at steps that leave the state alone.
    """
    for key in state.axes if len(state.axes) > 1 and not state.is_line else ():
        with suppress(NotAMemory):
            return _Chunker(program, state, key, Steps.of(size), scores, ragged).result()
    return None


class _Chunker:
    def __init__(
        self, program: Program, state: Value, key: Axis, steps: Steps, scores: Scores, ragged: bool
    ):
        self.program, self.state, self.key, self.steps = program, state, key, steps
        self.channelwise, self.one = scores, m.number(1, program.real)
        self.inputs: dict[Value, Value] = {}
        moving = _moving(program, state, key)
        self.memory = Forms(state, (key,), moving, lambda value: value.args, self._input, self.one)
        self.step = self.memory.matrix(program.states[state])
        if not (self.step.gate and self.memory.reads):
            raise NotAMemory(state, "is not kept, or not read")
        self.flags = [Value("input", (), (steps.now,), "bool", label=Label("live"))] * ragged
        for within in self.flags:
            gate = Gate(*(g if g == self.one else m.where(within, g, 1) for g in self.step.gate))
            writes = {
                write: {read: m.where(within, c, 0) for read, c in column.items()}
                for write, column in self.step.writes.items()
            }
            self.step = Matrix(gate, writes)
        assert self.step.gate
        self.gate = self.step.gate.keyed * self.step.gate.plain
        index = m.index(steps.now, program.real)
        self.first, self.last = m.eq(index, 0), m.eq(index, steps.now.size - 1)

    def _input(self, value: Value) -> Value:
        if value.op == "number":
            return value
        label = Label("named", str(len(self.inputs)))
        lifted = Value("input", (), (self.steps.now, *value.axes), self.program.real, label=label)
        return self.inputs.setdefault(value, lifted)

    def result(self) -> Chunked:
        program, memory, steps = self.program, self.memory, self.steps
        outputs = [*memory.reads]
        self._check([*self._used_outside()])
        reads = self._looped_reads()
        for read, matrix in memory.reads.items():
            if read not in reads:
                reads[read] = self._read(matrix, lambda column: _evaluated(column, reads))

        after = [steps.decay(gate, self.last, "decay_back") for gate in self.step.gate or ()]
        new = m.sum(m.where(self.first, self.gate * after[0] * after[1], 0), over=(steps.now,))
        new = new * self.state
        for write, column in self.step.writes.items():
            key, written = write.key * after[0], _evaluated(column, reads) * after[1]
            new = new + _contracted(key, written, (steps.now, *write.over))
        results = {
            str(place): m.spread(_evaluated(memory.forms[value], reads), (steps.now, *value.axes))
            for place, value in enumerate(outputs)
        }
        states = {self.state: m.conform(new, self.state)}
        chunked = Program(program.real, (*self.inputs.values(), *self.flags), (), results, states)
        members = [value for value in program.values if value in memory.forms]
        return Chunked(
            self.state, [*self.inputs], outputs, self._looped(), members, steps, self.key, chunked
        )

    def _used_outside(self) -> Iterator[Value]:
        program, moving = self.program, self.memory.moving
        others = (value for value in program.values if value not in moving)
        used = (*(s for value in others for s in program.sources(value)), *program.outputs.values())
        return filter(moving.__contains__, used)

    def _check(self, outputs: list[Value]) -> None:
        memory, state = self.memory, self.state
        for value in outputs:
            if isinstance(memory.forms[value], Matrix):
                raise NotAMemory(value, "is used whole")
        if not memory.moving.isdisjoint(reachable(self.inputs, self.program.sources)):
            raise NotAMemory(state, "is read by what it has given")
        matrices = [self.step, *memory.reads.values()]
        keyed = [write.key for each in matrices for write in each.writes]
        keyed += [each.gate.keyed for each in matrices if each.gate]
        if not set(state.axes) - {self.key, *(axis for each in keyed for axis in each.axes)}:
            raise NotAMemory(state, "has no columns that share their keys")
        summed = {axis for write in self.step.writes for axis in write.over}
        for read in memory.reads:
            further = set(read.axes) - set(state.axes)
            if further & summed or (further and read in self._looped()):
                raise NotAMemory(read, "has further axes")

    def _looped(self) -> list[Value]:
        """The reads that what is written depends on."""

        def within(matrix: Matrix) -> list[Value]:
            return [read for column in matrix.writes.values() for read in column if read]

        reads = self.memory.reads
        needed = reachable(within(self.step), lambda read: within(reads[read]))
        return [read for read in reads if read in needed]

    def _scores(self, matrix: Matrix, write: Outer) -> Value:
        """How much a read takes from the column that each earlier step wrote under a key."""
        assert matrix.gate and self.step.gate
        (query, scale), (keyed, plain), steps = matrix.gate, self.step.gate, self.steps
        key = steps.stepped(m.spread(write.key, tuple(dict.fromkeys([*write.key.axes, self.key]))))
        if self.key in keyed.axes:
            scores = self.channelwise(steps, self.key, keyed, query, key)
            return scores * scale * (1 if plain == self.one else steps.between(plain, self.one))
        scores = m.sum(query * steps.earlier(key), over=(self.key,))
        return scores * (scale * steps.between(self.gate, self.one))

    def _own_score(self, write: Outer) -> Value:
        """The same for a term of the read's own step."""
        return _contracted(write.key, self.one, (self.key,))

    def _read(self, matrix: Matrix, value_of: Callable[[Column], Value | None]) -> Value:
        """A read at each step of the chunk, given what each column comes to."""
        steps, parts = self.steps, []
        for write, column in matrix.writes.items():
            if value := value_of(column):
                parts.append(_contracted(self._own_score(write), value, write.over))
        if matrix.gate:
            before = [steps.decay(gate, self.first) for gate in self.step.gate or ()]
            held = m.sum(matrix.gate.keyed * before[0] * self.state, over=(self.key,))
            parts.append(held * (matrix.gate.plain * before[1]))
            for write, column in self.step.writes.items():
                if value := value_of(column):
                    scores, over = self._scores(matrix, write), (steps.then, *write.over)
                    parts.append(_contracted(scores, steps.earlier(value), over))
        return _added(parts, self.one)

    def _looped_reads(self) -> dict[Value, Value]:
        """Each is what the offsets alone give, plus its share of every earlier one."""
        looped, steps, matrices = self._looped(), self.steps, self.memory.reads
        if not looped:
            return {}
        known = [self._read(matrices[read], lambda column: column.get(None)) for read in looped]
        shares = [[self._share(matrices[read], other) for other in looped] for read in looped]
        if len(looped) == 1:
            solved = m.substitute(shares[0][0], steps.stepped(known[0]), over=tuple(steps))
            return {looped[0]: steps.later(solved)}
        # The system has a row for each step and read, in the order in which they happen.
        which, rows = Steps.of(len(looped), " read"), Steps.of(len(looped) * steps.now.size, " row")
        lines = [_stacked(line, steps.then, which.then, rows.then) for line in shares]
        system, right = (_stacked(each, steps.now, which.now, rows.now) for each in (lines, known))
        solved = m.substitute(system, right, over=tuple(rows))
        solved = m.view(solved, replaced(solved.axes, rows.then, (steps.now, which.now)))
        return {read: m.slice(solved, which.now, at, ()) for at, read in enumerate(looped)}

    def _share(self, matrix: Matrix, other: Value) -> Value:
        steps = self.steps
        same = m.eq(*(m.index(axis, self.program.real) for axis in steps))
        own = [self._own_score(w) * c[other] for w, c in matrix.writes.items() if other in c]
        parts = [m.where(same, each, 0) for each in own]
        for write, column in self.step.writes.items() if matrix.gate else ():
            if other in column:
                parts.append(self._scores(matrix, write) * steps.earlier(column[other]))
        total = _added(parts, self.one)
        return m.spread(total, tuple(dict.fromkeys([*total.axes, *steps])))


def _moving(program: Program, state: Value, key: Axis) -> list[Value]:
    """The state's loop, the matrices that are made from it, and the reads of those."""
    loop = next((set(loop.nodes) for loop in program.separation.loops if state in loop.nodes), ())
    found = {state: None}
    for value in program.values:
        if value in loop or any(arg in found and key in arg.axes for arg in value.args):
            found[value] = None
    return [*found]


def _evaluated(column: Column, reads: dict[Value, Value]) -> Value:
    return reduce(m.add, (c if read is None else c * reads[read] for read, c in column.items()))


def _added(parts: Iterable[Value], one: Value) -> Value:
    return reduce(m.add, [*parts] or [one - 1])


def _contracted(a: Value, b: Value, over: Shape) -> Value:
    """Summed over the axes, also over those along which both are constant."""
    product = a * b
    constant = [axis for axis in over if axis not in product.axes]
    return m.sum(product, over=over) * m.count(constant)


def _stacked(parts: list[Value], step: Axis, which: Axis, rows: Axis) -> Value:
    """The parts side by side within each step, along one axis for both."""
    rest = tuple(dict.fromkeys(a for part in parts for a in part.axes if a != step))
    joined = m.join([m.spread(part, (step, *rest)) for part in parts], (step, which, *rest), which)
    return m.view(joined, (rows, *rest))
