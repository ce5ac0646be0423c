"""Prints a cell's expressions as Python that calls PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stqla.ir import nodes
from stqla.ir.cell import Cell, Param
from stqla.ir.nodes import ATOM, PRODUCT, Axes
from stqla.primitives import PRIMITIVES
from stqla.targets.torch.code import Code, Identifiers, Varies, others
from stqla.targets.torch.functions import FunctionPrinter

_RANDOM = ("noise", "dropout", "locked_dropout")


class ExpressionPrinter(FunctionPrinter):
    """Prints the expressions of one layer's cell, in which each `grad` is written out."""

    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self.cell = cell
        self.values: dict[str, Code] = {}  # the inputs, and the equations and masks so far
        fresh = Identifiers(()).fresh
        self.attributes = {name: fresh(name) for name in cell.params}  # of `w`, in the file
        self._draws: dict[tuple[str, nodes.Typed], Code] = {}
        self._shared: dict[tuple[str, str], Code] = {}
        for name, axes in cell.inputs.items():
            varies = Varies.BY_ROW if name in cell.statics else Varies.BY_STEP
            self.values[name] = Code(self, self.name("value", name), ATOM, axes, varies)
        # Noise is drawn in the order written, as the compiled module draws it.
        self._units: dict[nodes.Typed, str] = {}  # the name of each node's standard noise
        written = (node for each in cell.equations.values() for node in nodes.postorder(each.expr))
        for node in dict.fromkeys(node for node in written if isinstance(node, nodes.Noise)):
            generate = "torch.randn" if node.name == "normal" else "torch.rand"
            text = f"draw({', '.join([generate, 'dtype', *self.sizes(node.axes)])})"
            self._units[node] = self.assign(self.fresh("noise"), Code(self, text)).text

    def expression(self, expr: nodes.Typed, filling: Param | None = None) -> Code:
        """If the expression is a parameter's initial value, `filling` is that parameter."""

        def visit(node: nodes.Typed, args: Sequence[Code]) -> Code:
            args = [self.short(arg) for arg in args]
            if node.op in _RANDOM or any(arg.varies is Varies.BY_STEP for arg in args):
                args = [self.in_step(arg) for arg in args]
            code = self._initial(filling, node, args) if filling else None
            return replace(code or self._operation(node, args), complex=node.complex)

        return nodes.fold(expr, visit)

    def steps(self, steps: nodes.Steps) -> str:
        """The length of a delay."""
        if isinstance(steps, nodes.Reach):
            newest = f" + {self.steps(steps.steps)}" * bool(steps.steps)
            return f"max({self.name('size', steps.axis)} - 1{newest}, 1)"
        return self.name("const", steps) if isinstance(steps, str) else str(steps)

    def stored(self, name: str, suffix: str = "") -> str:
        """A parameter of the module, as a tensor that is complex if the parameter is."""
        text = f"self.{name}{suffix}"
        return f"_from_pairs({text})" if self.cell.params[name].complex else text

    def _initial(self, param: Param, node: Any, args: Sequence[Code]) -> Code | None:
        """Prints a node that means something else in an initial value, and gives None for any
        other. There, the variable `shape` holds the sizes of all the axes of `param`."""
        name, axes = node.name, param.grid
        match node:
            case nodes.Parameter():
                return Code(self, self.stored(name), axes=node.axes)
            case nodes.Weights():
                return Code(self, f"{self.stored(name)}.reshape(shape)", axes=axes)
            case nodes.Draw():
                # A function may read one draw twice, so each gets a name.
                if (param.name, node) not in self._draws:
                    if args:
                        text = self.helper(name, *(self.align(a, axes).text for a in args), "shape")
                    else:
                        text = self.helper(name, self.stored(param.name)) + ".reshape(shape)"
                    drawn = self.assign(self.fresh("drawn"), Code(self, text, axes=axes))
                    self._draws[param.name, node] = drawn
                return self._draws[param.name, node]
            case nodes.Apply():
                return self._coordinatewise(name, args, axes)
        return None

    def _operation(self, node: Any, args: Sequence[Code]) -> Code:
        name, axes = node.name, node.axes
        match node:
            case nodes.Number():
                return self.literal(node.value)
            case nodes.Const():
                return Code(self, self.name("const", name), plain=True)
            case nodes.Size():
                return Code(self, self.name("size", name), plain=True, positive=True)
            case nodes.Input() | nodes.Variable():
                return self.values[name]
            case nodes.Parameter():
                return Code(self, f"w.{self.attributes[name]}", axes=axes)
            case nodes.Weights():
                return Code(self, f"w.{self.attributes[name]}{'.mT' * node.transposed}")
            case nodes.Delay():
                text = f'past["{name}"][-{self.steps(node.steps)}]'
                return Code(self, text, ATOM, self.cell.values[name].axes, Varies.BY_STEP)
            case nodes.Index():
                return self._index(name)
            case nodes.Identity():
                return self._coordinatewise("eq", [self._index(axis) for axis in axes], axes)
            case nodes.Noise():
                return self._noise(node, args)
            case nodes.MatMul():
                return self._product(node, args[0])
            case nodes.Spread():
                return self.spread(args[0], axes)
            case nodes.Reshape():
                return self.reshape(args[0], node.source, node.target)
            case nodes.Join():
                return self._join(node, args)
            case nodes.Piece():
                return self._piece(node, args[0])
            case nodes.At():
                operand, index = args[0], self.whole(self.expression(node.index))
                dim = operand.axes.index(name) - len(operand.axes)
                return operand.then(f".select({dim}, {index})", axes=others(operand.axes, (name,)))
            case nodes.SlidingWindow():
                return self._window(node, args[0])
        if node.op in _RANDOM:
            return self._dropout(node, *args)
        if PRIMITIVES[name].mixes:
            return self.mix(name, args, node.over)
        return self._coordinatewise(name, args, axes)

    def _coordinatewise(self, op: str, args: Sequence[Code], axes: Axes) -> Code:
        if not any(arg.axes for arg in args):
            return self.apply(op, *args)
        return replace(self.apply(op, *[self.align(arg, axes) for arg in args]), axes=axes)

    def _share(self, stem: str, code: Code) -> Code:
        """Gives the code a name, which serves wherever the same code is needed."""
        if (stem, code.text) not in self._shared:
            self._shared[stem, code.text] = self.assign(self.fresh(stem), code)
        return self._shared[stem, code.text]

    def _index(self, axis: str) -> Code:
        return Code(self, f"number(range({self.name('size', axis)}))", axes=(axis,))

    def _noise(self, node: Any, args: Sequence[Code]) -> Code:
        unit = Code(self, f"{self._units[node]}[t, rows]", ATOM, node.axes, Varies.BY_STEP)
        first, *second = (self.align(arg, node.axes) for arg in args)
        if node.name == "bernoulli":
            return replace(self.apply("lt", unit, first), axes=node.axes)
        width = second[0] if node.name == "normal" else second[0] - first
        return replace(first + width * unit, axes=node.axes)

    def _dropout(self, node: Any, operand: Code, rate: Code) -> Code:
        """Each row has its own mask, even where the operand is the same for all."""
        options, axes = [self.scalar(rate), "self.training"], node.axes
        v = self.align(self.tensor(operand), axes)
        random = Code(self, "", ATOM, axes, Varies.BY_STEP)
        if node.op == "locked_dropout":
            key = self.cell.locked[node]
            held = self.helper("locked_mask", f'past["{key}"][-1]', *options)
            self.values[key] = mask = self.assign(self.name("value", key), random.becomes(held))
            return random.becomes(self.helper(node.op, v.text, mask.text, *options))
        if v.varies and not v.complex:
            return random.becomes(f"dropout({', '.join([v.text, *options])})")
        first = self.values[next(iter(self.cell.inputs))].text
        ones = f"number(1).expand({', '.join([f'len({first})', *self.sizes(axes)])})"
        return random.becomes(f"{v.at(PRODUCT)} * dropout({', '.join([ones, *options])})", PRODUCT)

    def _product(self, node: Any, operand: Code) -> Code:
        param = self.cell.params[node.name]
        source, target = param.ends(node.transposed)
        formed = self.expression(node.weights)
        bare = isinstance(node.weights, nodes.Weights)
        stem = node.name + ("_T" * node.transposed if bare else "_formed")
        matrix = self._share(stem, formed.becomes(f"rounded({formed.text})"))
        operand = self.ending_in(operand, source)
        v = self.tensor(operand.becomes(f"rounded({operand.text})"), node.complex).text
        if node.complex and not matrix.complex:
            matrix = self._share(f"{stem}_complex", self.tensor(matrix, complex=True))
        if len(source) == len(target) == 1 and not param.per:
            text = f"linear({v}, {matrix.text})"
        else:
            text = self.helper("product", matrix.text, v, str(len(source)), *self.sizes(target))
        return operand.becomes(text, axes=others(operand.axes, source) + target)

    def _join(self, node: Any, args: Sequence[Code]) -> Code:
        text = self.helper("join", *map(self.flatten, args, node.parts))
        return self._unflatten(Code(self, text, varies=max(arg.varies for arg in args)), node.axes)

    def _piece(self, node: Any, operand: Code) -> Code:
        counts = ", ".join(map(self.count, node.parts))
        text = f"torch.split({self.flatten(operand, node.source)}, [{counts}], -1)"
        pieces = self._share("pieces", operand.becomes(text, axes=()))
        return self._unflatten(pieces.then(f"[{node.place}]"), node.axes)

    def _unflatten(self, flat: Code, axes: Axes) -> Code:
        if len(axes) == 1:
            return replace(flat, axes=axes)
        return flat.becomes(self.helper("reshape", flat.text, "1", *self.sizes(axes)), axes=axes)

    def _window(self, node: Any, newest: Code) -> Code:
        axes, lag = self.cell.values[node.name].axes, node.operands[1].steps.steps
        history, size = f'past["{node.name}"]', self.name("size", node.axis)
        arguments = [self.align(newest, axes).text, history, size]
        text = self.helper("window", *arguments, *[self.steps(lag)] * bool(lag))
        return Code(self, text, ATOM, (*axes, node.axis), Varies.BY_STEP)
