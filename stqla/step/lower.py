"""Turns a cell's equations into a step program, in which delays have become states."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stqla.ir import nodes
from stqla.ir.cell import Binding, Cell, Param
from stqla.step import shapes
from stqla.step.complex import Complex, apply
from stqla.step.history import CHAIN, History
from stqla.step.program import Program
from stqla.step.value import (
    BLOCKS,
    COLUMNS,
    PAIR,
    ROWS,
    Axis,
    DType,
    Label,
    Part,
    Shape,
    Term,
    Value,
    count,
    m,
    strides_of,
)

Lowered = Value | Complex


class Options(NamedTuple):
    """What a call asks for, beyond the cell. Each choice gives its own program."""

    lengths: bool = False
    reset: bool = False
    training: bool = False  # adds an input for the mask of each `dropout`, in the order written
    trace: bool = False  # outputs every equation that the user has named
    chain: int = CHAIN  # the longest delay that is held in registers


class Precision(NamedTuple):
    """The dtypes of a call. An input or a parameter that is not listed has `real`."""

    real: DType = "f32"  # of arithmetic and states
    product: DType = "f32"  # to which the factors of a matrix product are rounded
    output: DType = "f32"
    narrow: tuple[tuple[str, DType], ...] = ()


class Randomness(NamedTuple):
    """What the caller draws for a mask or for noise.

    A mask is 0 as often as its rate p says, and otherwise 1 / (1 - p). Noise is standard normal,
    or uniform on [0, 1).
    """

    kind: str  # "dropout", "locked_dropout", "normal" or "uniform"
    rate: float = 0.0  # of a mask
    key: str = ""  # of a locked mask: its name in the state


class Lowering:
    """A layer's `program` with no lengths or resets, and the values that its caller needs."""

    def __init__(self, cell: Cell, binding: Binding, options: Options, dtypes: Precision) -> None:
        self.cell = cell = cell.unrolled(binding).core
        self.binding, self.options, self.dtypes = binding, options, dtypes
        self._narrow = dict(dtypes.narrow)
        inputs = [self._leaf("input", name, self._axes(name)) for name in cell.inputs]
        self._named: dict[str, Lowered] = dict(zip(cell.inputs, inputs, strict=True))
        self._histories = {name: self._history(name) for name in cell.delays}
        self._drawn: dict[nodes.Typed, Value] = {}
        self._draws: dict[str, dict[Value, Randomness]] = defaultdict(dict)  # of each equation
        # A value for each operation, in the order of evaluation. Old stored programs count on it.
        self.made: list[Value] = []
        for name in cell.order:
            value = self._promoted(name, self._expression(name, cell.equations[name].expr))
            self._named[name] = _each(partial(_widened, axes=self._axes(name)), value)
            self.made += _parts(self._named[name])
        self.starts: dict[str, Value] = {}  # for each name with state, its value before any step
        states = self._states()
        self.draws = self._ordered_draws()
        names = cell.traced if options.trace else cell.outputs
        outputs = {name: self._stored(name, self._named[name], dtypes.output) for name in names}
        self.made += outputs.values()
        parameters = tuple(map(self._parameter, cell.params.values()))
        self.program = Program(dtypes.real, (*inputs, *self.draws), parameters, outputs, states)

    def _states(self) -> dict[Value, Value]:
        """Each state and its next value. It also fills `starts`."""
        inits = {name: self._expression(name, init.expr) for name, init in self.cell.inits.items()}
        real, states = self.dtypes.real, dict[Value, Value]()
        for name, histories in self._histories.items():
            start = self._start(name, inits[name]) if name in inits else m.number(0, real)
            newest = self._settled(name, self._named[name], real)
            own = [pair for each in map(History.states, histories, newest) for pair in each.items()]
            states |= sorted(own, key=lambda pair: -pair[0].label.lag)
            self.starts[name] = start
            self.made += *newest, start
        return states

    def _shape(self, names: Sequence[str]) -> Shape:
        return tuple([Axis(name, self.binding.sizes[name]) for name in names])

    def _axes(self, name: str) -> Shape:
        return self._shape(self.cell.values[name].axes)

    def _is_complex(self, name: str) -> bool:
        return self.cell.values[name].complex

    def _promoted(self, name: str, value: Lowered) -> Lowered:
        """A complex name may be given a real value."""
        return Complex(value) if isinstance(value, Value) and self._is_complex(name) else value

    def _settled(self, name: str, value: Lowered, dtype: DType) -> list[Value]:
        """The parts of a name's value. The order of axes is settled only where they are stored."""
        return [m.cast(m.spread(part, self._axes(name)), dtype) for part in _parts(value)]

    def _stored(self, name: str, value: Lowered, dtype: DType) -> Value:
        """As the caller holds it: a complex value has a last axis for its two parts."""
        parts = self._settled(name, value, dtype)
        return m.join(parts, (*parts[0].axes, PAIR), PAIR) if parts[1:] else parts[0]

    def _start(self, name: str, start: Lowered) -> Value:
        if isinstance(start, Value) and not (start.varies or self._is_complex(name)):
            return start if start.op == "number" else m.spread(start, self._axes(name))
        return self._stored(name, self._promoted(name, start), self.dtypes.real)

    def _leaf(self, op: str, name: str, axes: Shape) -> Value:
        dtype = self._narrow.get(name, self.dtypes.real)
        return Value(op, (), axes, dtype, label=Label("named", name))

    def _parameter(self, param: Param) -> Value:
        axes = self._shape(param.axes)
        if param.source is not None:
            sizes = param.shape(self.binding.sizes)[: len(param.dimensions)]
            axes = tuple(map(Axis, (BLOCKS, ROWS, COLUMNS)[-len(sizes) :], sizes))
        return self._leaf("param", param.name, axes + (PAIR,) * param.complex)

    def _read(self, param: Param) -> Lowered:
        stored = self._parameter(param)
        value = _whole(
            [m.slice(stored, PAIR, i, ()) for i in (0, 1)] if param.complex else [stored]
        )
        return _each(lambda w: (w + m.transpose(w)) / 2, value) if param.symmetric else value

    def _history(self, name: str) -> list[History]:
        """One for each part of the name's value."""
        axes, reads = self._axes(name), []
        for steps in self.cell.delays[name]:
            newest = self.binding.lag(steps.steps if isinstance(steps, nodes.Reach) else steps)
            reads.append(range(newest, self.binding.lag(steps) + 1))
        likes = [Value("past", (), axes, self.dtypes.real, label=Label("named", name))]
        if self._is_complex(name):
            shape, strides = (*likes[0].part.shape, PAIR.size), strides_of(axes, PAIR.size)
            labels = (Label("named", name, part=Part(shape, i, strides)) for i in (0, 1))
            likes = [replace(likes[0], label=label) for label in labels]
        return [History(like, reads, self.options.chain) for like in likes]

    def _expression(self, owner: str, expr: nodes.Typed) -> Lowered:
        def visit(node: nodes.Typed, args: Sequence[Lowered]) -> Lowered:
            value = self._operation(owner, node, args)
            self.made += _parts(value)
            return value

        return nodes.fold(expr, visit)

    def _operation(self, owner: str, node: nodes.Typed, args: Sequence[Any]) -> Lowered:
        name, real = node.name, self.dtypes.real
        match node:
            case nodes.Number() | nodes.Const() | nodes.Size():
                return m.number(self.binding.number(node), real)
            case nodes.Index():
                return m.index(self._shape(node.axes)[0], real)
            case nodes.Identity():
                return m.eq(*(m.index(axis, real) for axis in self._shape(node.axes)))
            case nodes.Input() | nodes.Variable():
                return self._named[name]
            case nodes.Parameter():
                return self._read(self.cell.params[name])
            case nodes.Delay():
                lag = self.binding.lag(node.steps)
                return _whole([history.at(lag) for history in self._histories[name]])
            case nodes.SlidingWindow():
                lag = self.binding.lag(node.operands[1].steps.steps)
                (axis,) = self._shape([node.axis])
                pairs = zip(self._histories[name], _parts(args[0]), strict=True)
                return _whole([history.window(newest, lag, axis) for history, newest in pairs])
            case nodes.MatMul():
                return self._product(owner, node, args[0])
            case nodes.Noise():
                return self._noise(owner, node, args)
            case nodes.Apply() if name in ("dropout", "locked_dropout"):
                return self._dropout(owner, node, args[0])
            case nodes.Apply() if name == "pow" and node.operands[0].complex:
                # A base whose imaginary part is known to be 0 must still count as complex.
                exponent = m.number(self.binding.number(node.operands[1]), real)
                return apply(name, _whole(_parts(args[0])), exponent)
            case nodes.Apply():
                return apply(name, *args, over=self._shape(node.over))
        return self._moved(node, args)

    def _moved(self, node: nodes.Typed, args: Sequence[Lowered]) -> Lowered:
        """An operation that only moves entries, and so treats real and imaginary parts alike."""
        shape = self._shape
        move: Callable[[Value], Value]
        match node:
            case nodes.Join():
                if any(isinstance(arg, Complex) for arg in args):
                    args = [Complex(arg) if isinstance(arg, Value) else arg for arg in args]
                parts, columns = [*map(shape, node.parts)], zip(*map(_parts, args), strict=True)
                ordered = ([*map(m.spread, each, parts)] for each in columns)
                return _whole([shapes.join(each, shape(node.axes)) for each in ordered])
            case nodes.Reshape():
                move = partial(shapes.reshape, source=shape(node.source), target=shape(node.target))
            case nodes.Piece():
                args = [_each(partial(m.spread, axes=shape(node.source)), args[0])]
                offset = sum(count(shape(part)) for part in node.parts[: node.place])
                move = partial(shapes.piece, offset=offset, axes=shape(node.parts[node.place]))
            case nodes.At():
                (axis,) = shape([node.name])
                offset = int(self.binding.number(node.index)) % axis.size
                move = partial(m.slice, axis=axis, offset=offset, axes=())
            case _:
                move = partial(_widened, axes=shape(node.axes))
        return _each(move, args[0])

    def _product(self, owner: str, node: nodes.MatMul, operand: Lowered) -> Lowered:
        def entries(part: nodes.Typed, args: Sequence[Lowered]) -> Lowered:
            if not isinstance(part, nodes.Weights):
                return self._operation(owner, part, args)
            matrix = self._read(self.cell.params[part.name])
            return matrix if part.transposed == node.transposed else _each(m.transpose, matrix)

        source, target = map(self._shape, self.cell.params[node.name].ends(node.transposed))
        shared = tuple(axis for axis in _parts(operand)[0].axes if axis not in source)

        def product(matrix: Value, vector: Value) -> Value:
            term = Term(matrix, m.spread(vector, shared + source), node.transposed)
            return m.product(term, shared + target, self.dtypes.product)

        weights = nodes.fold(node.weights, entries)
        if isinstance(weights, Value):
            return _each(partial(product, weights), operand)
        if isinstance(operand, Value):
            return weights.map(partial(product, vector=operand))
        (a, b), (x, y) = weights.parts, operand.parts
        return Complex(product(a, x) - product(b, y), product(a, y) + product(b, x))

    def _draw(self, owner: str, node: nodes.Typed, draw: Randomness) -> Value:
        """The input for a node, which is one draw however many equations hold it."""
        if node not in self._drawn:
            name = f"{owner} {len(self._draws[owner])}"
            label = Label("noise" if node.op == "noise" else "mask", name)
            value = Value("input", (), self._shape(node.axes), self.dtypes.real, label=label)
            self._drawn[node], self._draws[owner][value] = value, draw
        return self._drawn[node]

    def _dropout(self, owner: str, node: nodes.Typed, value: Lowered) -> Lowered:
        if not self.options.training:
            return value
        rate = float(self.binding.number(node.operands[1]))
        draw = Randomness(node.name, rate, self.cell.locked.get(node, ""))
        return apply("mul", value, self._draw(owner, node, draw))

    def _noise(self, owner: str, node: nodes.Typed, args: Sequence[Value]) -> Value:
        kind = "normal" if node.name == "normal" else "uniform"
        noise = self._draw(owner, node, Randomness(kind))
        if node.name == "bernoulli":
            return m.lt(noise, args[0])
        scaled = noise * (args[1] if kind == "normal" else args[1] - args[0])
        return scaled if args[0] == m.number(0, self.dtypes.real) else args[0] + scaled

    def _ordered_draws(self) -> dict[Value, Randomness]:
        """Dropout's masks, then locked ones, then noise, each in the order written."""
        written = [pair for name in self.cell.equations for pair in self._draws[name].items()]
        rank = {"dropout": 0, "locked_dropout": 1}
        return dict(sorted(written, key=lambda pair: rank.get(pair[1].kind, len(rank))))


def _parts(value: Lowered) -> Sequence[Value]:
    return value.parts if isinstance(value, Complex) else (value,)


def _whole(parts: Sequence[Value]) -> Lowered:
    return Complex(*parts) if parts[1:] else parts[0]


def _each(linear: Callable[[Value], Value], value: Lowered) -> Lowered:
    return value.map(linear) if isinstance(value, Complex) else linear(value)


def _widened(value: Value, axes: Shape) -> Value:
    return value if set(value.axes) == set(axes) else m.spread(value, axes)
