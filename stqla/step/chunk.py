"""Derives the chunked form of a linear memory: a program whose step is many steps of its loop.

With S the state before a chunk, t a step in it and s an earlier one, the state before step t is

    decay(0, t) * S + Σ decay(s + 1, t) * key[s] ⊗ column[s]

where decay(s, t) is the product of the gates from step s up to step t. So each read is a product
with S, and one of a triangular matrix of scores with the columns. Reads that the columns depend on
solve a triangular system. No decay is ever divided by, so gates may be 0, negative or above 1.

A fixed matrix Z, of which step s adds f[s] * Z, gives one more term: Σ decay(s + 1, t) * f[s] * Z.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stqla.analysis.memory import Column, Gate, Matrix, NotAMemory, Outer
from stqla.step.adjoint import differentiate
from stqla.step.memories import LinearMemory, survey
from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Label, Shape, Value, count, m, replaced


class Steps(NamedTuple):
    """The steps of a chunk, as two axes: of the step that reads, and of the one that wrote."""

    now: Axis
    then: Axis

    @classmethod
    def of(cls, size: int, name: str = "") -> "Steps":
        return cls(Axis(f"#now{name}", size), Axis(f"#then{name}", size))

    def earlier(self, value: Value) -> Value:
        """The same entries, along `then` instead of `now`."""
        return m.view(value, replaced(value.axes, self.now, (self.then,)))

    def later(self, value: Value) -> Value:
        return m.view(value, replaced(value.axes, self.then, (self.now,)))

    def stepped(self, value: Value) -> Value:
        """The value with `now` as its first axis, even if it is the same at all steps."""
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
    have the axis `steps.now` first. A fixed matrix lacks it, and its gradient is that of all steps.
    """

    state: Value
    inputs: list[Value]
    outputs: list[Value]  # the reads
    looped: list[Value]  # those of them that what is written depends on
    members: set[Value]  # the values that it replaces
    steps: Steps
    key: Axis
    program: Program
    # The same for `adjoint_of`. It solves no system, but takes the looped reads as its last inputs.
    resumed: Program

    def is_fixed(self, position: int) -> bool:
        return self.steps.now not in self.program.inputs[position].axes


# A target asks once to choose its checkpoints, and again for the plan.
_DERIVED = WeakKeyDictionary[Program, dict[tuple, Chunked]]()


def chunk(
    program: Program,
    state: Value,
    size: int,
    scores: Scores = channelwise_scores,
    ragged: bool = False,
    fused: bool = False,
) -> Chunked | None:
    """None unless the state is a linear memory, with one key axis.

    A `ragged` chunk has one more input, which is false at steps that leave the state alone. A
    `fused` one also does the coordinatewise work that leads from the program's inputs to the loop.
    """
    derived, request = _DERIVED.setdefault(program, {}), (state, size, scores, ragged, fused)
    if request not in derived:
        try:
            memory = survey(program).memory(state)
        except NotAMemory:
            return None
        if len(memory.key) > 1:
            return None
        memory = survey(program).fused(memory) if fused else memory
        derived[request] = _Chunker(memory, Steps.of(size), scores, ragged).result()
    return derived[request]


def adjoint_of(
    resumed: Program, seeded: Collection[int], wanted: Collection[int], carried: bool
) -> Program:
    """The adjoint of a chunk, given the positions of the outputs that have gradients and of the
    inputs that need them. The state's gradient is found if it is `carried`, or if those need it.

    It saves nothing, but computes all again from the replayed state and from its inputs. Those end
    with the gradients of the outputs.
    """
    seen = replace(resumed, outputs={str(at): resumed.outputs[str(at)] for at in seeded})
    states = [*resumed.entries] if carried else []
    adjoint = differentiate(seen, [*map(str, wanted)], states, saves=False).program

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value.op in ("surrogate", "stopgrad"):
            return m.spread(args[0], value.axes)
        return rebuild(value, args)

    return adjoint.rewritten(visit)


class _Chunker:
    """Follows the formula above. Every value here holds all the steps of a chunk."""

    def __init__(self, memory: LinearMemory, steps: Steps, scores: Scores, ragged: bool) -> None:
        self.state, self.steps, self.channelwise = memory.state, steps, scores
        (self.key,), self.real = memory.key, memory.state.dtype
        self.one = m.number(1, self.real)
        self.spelling = spelling = memory.spelled((steps.now,))
        self.reads, self.looped = spelling.reads, spelling.looped
        assert spelling.step.gate
        self.gates, self.writes = spelling.step.gate, spelling.step.writes
        self.fixed = {z: gate.keyed * gate.plain for z, gate in spelling.step.fixed.items()}
        self.inputs = tuple(spelling.inputs.values())
        if ragged:
            self._skip_unless(Value("input", (), (steps.now,), "bool", label=Label("live")))
        self.gate = self.gates.keyed * self.gates.plain
        if self.key in self.gate.axes and self.gate.axes == self.gates.keyed.axes:
            self.gates = Gate(self.gate, self.one)  # One decay then serves for both.
        columns = spelling.columns(self.state, memory.key)
        self.column = max(columns, key=lambda axis: (axis.size, axis not in self.gate.axes))
        self.now, self.then = (m.index(axis, self.real) for axis in steps)
        self.first, self.last = m.eq(self.now, 0), m.eq(self.now, steps.now.size - 1)

    def _skip_unless(self, within: Value) -> None:
        """Outside `within`, a step keeps the state and writes nothing."""
        self.inputs += (within,)
        self.gates = Gate(*(g if g == self.one else m.where(within, g, 1) for g in self.gates))
        self.writes = {
            write: {read: m.where(within, c, 0) for read, c in column.items()}
            for write, column in self.writes.items()
        }
        self.fixed = {z: m.where(within, gate, 0) for z, gate in self.fixed.items()}

    def result(self) -> Chunked:
        """Each looped read is what the offsets alone give, plus its share of each earlier one."""
        looped, (inputs, members, *_) = self.looped, self.spelling
        offsets = [self._read(read, lambda column: column.get(None)) for read in looped]
        program = self._program(self._solved(offsets, lambda system: system), self.inputs)

        # Backward is given the looped reads. Their gradient still passes through the solver, but
        # that of its matrix comes from the whole columns on the right side. This saves a product.
        saved = {
            read: Value("input", (), self._axes(read), self.real, label=Label("stand-in", f"#{at}"))
            for at, read in enumerate(looped)
        }
        wholes = [self._read(read, lambda column: _evaluated(column, saved)) for read in looped]
        solved = self._solved(wholes, m.stopgrad)
        known = {read: m.surrogate(saved[read], solved[read]) for read in looped}
        resumed = self._program(known, (*self.inputs, *saved.values()))
        boundary = [*inputs], [*self.reads], looped, members
        return Chunked(self.state, *boundary, self.steps, self.key, program, resumed)

    def _axes(self, read: Value) -> Shape:
        return (self.steps.now, *read.axes)

    def _program(self, reads: dict[Value, Value], inputs: tuple[Value, ...]) -> Program:
        """The rest of a chunk, given its looped reads."""
        steps, outputs = self.steps, {}
        for at, read in enumerate(self.reads):
            if read not in reads:
                reads[read] = self._read(read, lambda column: _evaluated(column, reads))
            outputs[str(at)] = m.spread(reads[read], self._axes(read))

        after = Gate(*(steps.decay(gate, self.last, "decay_back") for gate in self.gates))
        new = self.state
        if self.gate != self.one:
            whole = m.where(self.first, self.gate * after.keyed * after.plain, 0)
            new = m.sum(whole, over=(steps.now,)) * new
        for z, gate in self.fixed.items():
            new = new + _contracted(gate, after.keyed * after.plain, (steps.now,)) * z
        for write, column in self.writes.items():
            key, written = write.key * after.keyed, _evaluated(column, reads) * after.plain
            new = new + _contracted(key, written, (steps.now, *write.over))
        return Program(self.real, inputs, (), outputs, {self.state: m.conform(new, self.state)})

    def _read(self, read: Value, value_of: Callable[[Column], Value | None]) -> Value:
        """A read at each step of the chunk, given what each column comes to."""
        steps, matrix, parts = self.steps, self.reads[read], []
        own, queries = dict(matrix.writes), {z: m.mul(*gate) for z, gate in matrix.fixed.items()}
        if matrix.gate:
            for z, gate in self.fixed.items():
                so_far = m.decay(steps.stepped(self.gate), steps.stepped(gate), over=(steps.now,))
                query = matrix.gate.keyed * (matrix.gate.plain * so_far)
                queries[z] = queries[z] + query if z in queries else query
            before = Gate(*(steps.decay(gate, self.first) for gate in self.gates))
            query, scale = matrix.gate.keyed * before.keyed, matrix.gate.plain * before.plain
            # Within the query, a scale gets its gradient from the query's, with no other product.
            if self.column not in scale.axes:
                query, scale = query * scale, self.one
            parts.append(m.sum(query * self.state, over=(self.key,)) * scale)
            for write, column in self.writes.items():
                if value := value_of(column):
                    written, over = steps.earlier(_summand(value, write)), _primed(write.over)
                    # The read's own term for that column takes the empty diagonal of the scores.
                    same = (w for w, c in own.items() if (c, w.over) == (column, write.over))
                    if diagonal := next(same, None):
                        del own[diagonal]
                    scores = self._scores(matrix, write, diagonal)
                    parts.append(_contracted(scores, written, (steps.then, *over)))
        for write, column in own.items():
            if value := value_of(column):
                score = self._own_score(write)
                parts.append(_contracted(score, _summand(value, write), _primed(write.over)))
        return self._added(parts + [m.sum(q * z, over=(self.key,)) for z, q in queries.items()])

    def _scores(self, matrix: Matrix, write: Outer, own: Outer | None = None) -> Value:
        """How much a read takes from the column that each earlier step wrote under a key. The
        diagonal holds the read's `own` term for that column, if there is one."""
        assert matrix.gate
        (query, scale), (keyed, plain), steps = matrix.gate, self.gates, self.steps
        key = steps.stepped(m.broadcast(_summand(write.key, write), (self.key,)))
        same = m.eq(self.now, self.then)
        if self.key in keyed.axes:
            scores = self.channelwise(steps, self.key, keyed, query, key) * scale
            scores *= 1 if plain == self.one else steps.between(plain, self.one)
        else:
            products = m.sum(query * steps.earlier(key), over=(self.key,))
            if own == Outer(write.key * query):  # Its score is among those products.
                return products * m.where(same, 1, self._decayed(scale))
            scores = self._decayed(scale, products)
        return m.where(same, self._own_score(own), scores) if own else scores

    def _decayed(self, scale: Value, products: Value | float = 1) -> Value:
        """The products decayed from `then` to a later `now`, by a gate that all keys share."""
        if self.gate == self.one:
            return m.where(m.lt(self.then, self.now), products * scale, 0)
        return products * (scale * self.steps.between(self.gate, self.one))

    def _own_score(self, write: Outer) -> Value:
        """How much a read takes from a column that is written in its own step."""
        return _contracted(_summand(write.key, write), write.outside or self.one, (self.key,))

    def _solved(self, known: list[Value], guard: Callable[[Value], Value]) -> dict[Value, Value]:
        """The looped reads. The `guard` is applied to the matrix of their system."""
        looped, steps = self.looped, self.steps
        if not looped:
            return {}
        further = [self._further(read) for read in looped]
        shares = [[self._share(read, other) for other in looped] for read in looped]
        if further == [()]:
            solved = m.substitute(guard(shares[0][0]), steps.stepped(known[0]), over=tuple(steps))
            return {looped[0]: steps.later(solved)}
        # The system has a row for each step, read and key, in the order in which they happen.
        each_step = sum(map(count, further))
        which, rows = Steps.of(each_step, " read"), Steps.of(each_step * steps.now.size, " row")
        earlier = [*map(_primed, further)], steps.then, which.then, rows.then
        lines = [_stacked(line, *earlier) for line in shares]
        system, right = (
            _stacked(x, further, steps.now, which.now, rows.now) for x in (lines, known)
        )
        solved = m.substitute(guard(system), right, over=tuple(rows))
        solved = m.view(solved, replaced(solved.axes, rows.then, (steps.now, which.now)))
        starts = accumulate(map(count, further), initial=0)
        places = zip(looped, starts, further, strict=False)
        return {read: m.slice(solved, which.now, at, axes) for read, at, axes in places}

    def _further(self, read: Value) -> Shape:
        """The axes along which a read takes several keys in one step."""
        return tuple(axis for axis in read.axes if axis not in self.state.axes)

    def _share(self, read: Value, other: Value) -> Value:
        """How much of another read, at an earlier step or its own, a read takes."""
        steps, matrix, further, parts = self.steps, self.reads[read], self._further(other), []

        def share(score: Value, coefficient: Value, write: Outer) -> Value:
            over = tuple(axis for axis in write.over if axis not in further)
            return _contracted(score, coefficient, _primed(over))

        for write, column in matrix.writes.items():
            if other in column:
                own = share(self._own_score(write), _summand(column[other], write), write)
                free = tuple(axis for axis in further if axis not in write.over)
                for pair in (steps, *zip(free, _primed(free), strict=True)):
                    own = m.where(m.eq(*(m.index(axis, self.real) for axis in pair)), own, 0)
                parts.append(own)
        for write, column in self.writes.items() if matrix.gate else ():
            if other in column:
                coefficient = steps.earlier(_summand(column[other], write))
                parts.append(share(self._scores(matrix, write), coefficient, write))
        return m.broadcast(self._added(parts), steps)

    def _added(self, parts: Iterable[Value]) -> Value:
        return reduce(m.add, [*parts] or [m.number(0, self.real)])


def _evaluated(column: Column, reads: dict[Value, Value]) -> Value:
    return reduce(m.add, (c if read is None else c * reads[read] for read, c in column.items()))


def _primed(axes: Shape) -> Shape:
    return tuple(Axis(f"#{name}'", size) for name, size in axes)


def _summand(value: Value, write: Outer) -> Value:
    """Primes the axes that a write sums along, since a read may have its own of those names."""
    names = dict(zip(write.over, _primed(write.over), strict=True))
    return m.view(value, tuple(names.get(axis, axis) for axis in value.axes))


def _contracted(a: Value, b: Value, over: Shape) -> Value:
    """The sum of a * b over the axes, even those that both lack."""
    product = a * b
    constant = [axis for axis in over if axis not in product.axes]
    return m.sum(product, over=over) * m.count(constant)


def _stacked(parts: list[Value], own: list[Shape], step: Axis, which: Axis, rows: Axis) -> Value:
    """The parts side by side within each step, along one axis for the steps and their own axes."""
    pairs = [*zip(parts, own, strict=True)]
    others = (axis for part, axes in pairs for axis in part.axes if axis not in (step, *axes))
    rest = tuple(dict.fromkeys(others))
    parts = [m.spread(part, (step, *axes, *rest)) for part, axes in pairs]
    return m.view(m.join(parts, (step, which, *rest), which), (rows, *rest))
