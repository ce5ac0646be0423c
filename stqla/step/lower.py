"""Turns a cell's equations into a step program, in which delays have become states."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stqla.ir import nodes
from stqla.ir.cell import Binding, Cell, Param
from stqla.step.program import Program
from stqla.step.value import BLOCKS, COLUMNS, ROWS, Axis, DType, Label, Shape, Term, Value, m

# Up to this many steps between two delays of a name are a state each, held in registers. More than
# that are one delay line, held in memory.
CHAIN = 4


class Options(NamedTuple):
    """What a call asks for, beyond the cell. Each choice gives its own program."""

    lengths: bool = False
    reset: bool = False
    training: bool = False  # adds an input for the mask of each `dropout`, in the order written
    trace: bool = False  # outputs every equation
    chain: int = CHAIN


class Precision(NamedTuple):
    """The dtypes of a call. An input or a parameter that is not listed has `real`."""

    real: DType = "f32"  # of arithmetic and states
    product: DType = "f32"  # to which the factors of a matrix product are rounded
    output: DType = "f32"
    narrow: tuple[tuple[str, DType], ...] = ()


class Draw(NamedTuple):
    """What the caller draws for a mask or for noise.

    A mask is 0 as often as its rate p says, and otherwise 1 / (1 - p). Noise is standard normal,
    or uniform on [0, 1).
    """

    kind: str  # "dropout", "locked_dropout", "normal" or "uniform"
    rate: Value | None = None  # of a mask: it is made of numbers
    key: str = ""  # of a locked mask: its name in the state


class Lowering:
    """A layer's `program` with no lengths or resets, and the values that its caller needs."""

    def __init__(self, cell: Cell, binding: Binding, options: Options, dtypes: Precision) -> None:
        self.cell, self.binding, self.options, self.dtypes = cell, binding, options, dtypes
        self._narrow = dict(dtypes.narrow)
        self._named = {name: self._leaf("input", name, self._axes(name)) for name in cell.inputs}
        inputs = tuple(self._named.values())
        self._pasts = self._find_states()
        self._masks: dict[str, dict[Value, Value]] = defaultdict(dict)
        self.made: list[Value] = []  # a value for each operation, in the order of evaluation

        for name in cell.order:
            self._named[name] = self._expression(name, cell.equations[name].expr)
            if set(self._named[name].axes) != set(self._axes(name)):
                self._named[name] = m.spread(self._named[name], self._axes(name))
            self.made.append(self._named[name])
        inits = {name: self._expression(name, init.expr) for name, init in cell.inits.items()}

        # For each name with state, its value before the first step.
        self.starts: dict[str, Value] = {}
        states: dict[Value, Value] = {}
        for name, pasts in self._pasts.items():
            start = inits.get(name) or m.number(0, dtypes.real)
            self.starts[name] = start if start.op == "number" else m.spread(start, self._axes(name))
            newest = self._stored(name, dtypes.real)
            states |= dict(pairwise([*reversed(pasts.values()), newest]))
            self.made += newest, self.starts[name]
        # Each mask, and its rate p: it is 0 that often, and otherwise 1 / (1 - p).
        self.rates = {k: p for name in cell.equations for k, p in self._masks[name].items()}
        self.draws = {mask: Draw("dropout", p) for mask, p in self.rates.items()}
        names = cell.equations if options.trace else cell.outputs
        outputs = {name: self._stored(name, dtypes.output) for name in names}
        self.made += outputs.values()
        parameters = tuple(map(self._parameter, cell.params.values()))
        self.program = Program(dtypes.real, (*inputs, *self.rates), parameters, outputs, states)

    def _shape(self, names: Sequence[str]) -> Shape:
        return tuple([Axis(name, self.binding.sizes[name]) for name in names])

    def _axes(self, name: str) -> Shape:
        cell = self.cell
        return self._shape(cell.inputs[name] if name in cell.inputs else cell.equations[name].axes)

    def _stored(self, name: str, dtype: DType) -> Value:
        """The order of a value's axes is settled only where it is stored."""
        return m.cast(m.spread(self._named[name], self._axes(name)), dtype)

    def _leaf(self, op: str, name: str, axes: Shape) -> Value:
        dtype = self._narrow.get(name, self.dtypes.real)
        return Value(op, (), axes, dtype, label=Label("named", name))

    def _parameter(self, param: Param) -> Value:
        if param.source is None:
            return self._leaf("param", param.name, self._shape(param.axes))
        sizes = param.shape(self.binding.sizes)
        axes = map(Axis, (BLOCKS, ROWS, COLUMNS)[-len(sizes) :], sizes)
        return self._leaf("param", param.name, tuple(axes))

    def _find_states(self) -> dict[str, dict[int, Value]]:
        """The states of each name by their lags, newest first. Each feeds the next."""
        pasts: dict[str, dict[int, Value]] = defaultdict(dict)
        for name, delays in self.cell.delays.items():
            for newer, older in pairwise(sorted({0, *map(self.binding.lag, delays)})):
                length = 1 if older - newer <= self.options.chain else older - newer
                for lag in range(newer + length, older + 1):
                    label = Label("named", name, lag, length)
                    pasts[name][lag] = Value(
                        "past", (), self._axes(name), self.dtypes.real, 0, label
                    )
        return pasts

    def _expression(self, owner: str, expr: nodes.Typed) -> Value:
        def visit(node: nodes.Typed, args: Sequence[Value]) -> Value:
            self.made.append(self._operation(owner, node, args))
            return self.made[-1]

        return nodes.fold(expr, visit)

    def _operation(self, owner: str, node: nodes.Typed, args: Sequence[Value]) -> Value:
        name, real = node.name, self.dtypes.real
        match node:
            case nodes.Number():
                return m.number(node.value, real)
            case nodes.Const():
                return m.number(self.binding.consts[name], real)
            case nodes.Size():
                return m.number(self.binding.sizes[name], real)
            case nodes.Input() | nodes.Variable():
                return self._named[name]
            case nodes.Parameter():
                return self._parameter(self.cell.params[name])
            case nodes.Delay():
                return self._pasts[name][self.binding.lag(node.steps)]
            case nodes.MatMul():
                return self._product(self.cell.params[name], node.transposed, args[0])
        if name != "dropout":
            return m.apply(name, *args, over=self._shape(node.over))
        if not self.options.training:
            return args[0]
        label = Label("mask", f"{owner} {len(self._masks[owner])}")
        mask = Value("input", (), self._shape(node.axes), real, label=label)
        self._masks[owner][mask] = args[1]
        return args[0] * mask

    def _product(self, param: Param, transposed: bool, operand: Value) -> Value:
        matrix = self._parameter(param)
        if param.symmetric:
            matrix = (matrix + m.transpose(matrix)) / 2
        ends = [self._shape(param.per + end) for end in (param.source or (), param.axes)]
        source, target = reversed(ends) if transposed else ends
        term = Term(matrix, m.spread(operand, source), transposed)
        return m.product(term, target, self.dtypes.product)
