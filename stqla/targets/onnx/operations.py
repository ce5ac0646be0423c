"""Spells each instruction of a step program with ONNX's operators."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise

from stqla.primitives import PRIMITIVES
from stqla.step.program import Program
from stqla.step.value import Shape, Value, count, union
from stqla.targets.onnx import linear
from stqla.targets.onnx.graph import Wire
from stqla.targets.onnx.speller import Speller, sizes_of


class ProgramSpeller(Speller):
    """All arithmetic is in the program's own dtype. A `cast` only rounds."""

    def __init__(self, program: Program, opset: int) -> None:
        super().__init__(program.real, opset)
        self.program = program
        self._cuts: dict[tuple[Value, Shape], set[int]] = defaultdict(set)  # where each is sliced
        for value in program.values:
            if value.op == "slice":
                ((start, own),) = value.spans
                self._cuts[value.args[0], value.along] |= {start, start + count(own)}

    def compute(self, value: Value, known: Mapping[Value, Wire], extents: Sequence[Wire]) -> Wire:
        """One instruction, from the wires of its arguments."""
        match op := value.op:
            case "number":
                return self.constant(value.number, self.real)
            case "index":
                return self.constant(range(count(value.axes)), self.real)
            case "matmul":
                return linear.products(self, value, known, None)
            case "gemm":
                return linear.products(self, value.args[0], known, known[value.args[1]])
        if op in PRIMITIVES and not PRIMITIVES[op].mixes:
            return self._coordinatewise(value, known)

        args = [self.cast(known[arg], self.real) for arg in value.args]
        x, axes, sizes = args[0], value.args[0].axes, sizes_of(value.axes)
        match op:
            case "cast":
                return self.cast(self.cast(x, value.dtype), self.real)
            case "spread":
                x = self.aligned(x, axes, value.axes)
                return x if len(axes) == len(sizes) else self.op("Expand", x, sizes)
            case "view":
                return self.reshaped(x, sizes_of(axes), sizes)
            case "slice":
                return self._slice(value, x)
            case "join":
                return self._join(value, args, extents)
            case "dot" if linear.is_matrix_product(value):
                return linear.matrix_product(self, value, args)
            case "sum" | "amax" | "dot":
                return self._reduction(value, args)
            case "cumsum" | "cumsum_back":
                groups = *((axis,) for axis in axes if axis not in value.along), value.along
                x = self.grouped(x, axes, *groups)
                x = self.op("CumSum", x, -1, reverse=int(op == "cumsum_back"))
                return self.ungrouped(x, value.axes, *groups)
            case "solve" | "logdet":
                return linear.system(self, value, args, extents)
        raise AssertionError(f"{op} has no spelling in ONNX")

    def _coordinatewise(self, value: Value, known: Mapping[Value, Wire]) -> Wire:
        """A constant gets at least one dimension. The default exporter treats a scalar that is
        close to 0 or 1 as that number, and so would drop `+ 1e-9` and `* 0.999995`."""
        args = [self.aligned(known[arg], arg.axes, value.axes) for arg in value.args]
        if value.varies and not value.axes:
            args = [x if x.lead else self.op("Unsqueeze", x, [0]) for x in args]
        return self.apply(value.op, *args)

    def _slice(self, value: Value, whole: Wire) -> Wire:
        """The pieces of a value come from one `Split`, unless they overlap."""
        axes, (axis,), ((start, own),) = value.args[0].axes, value.along, value.spans
        at, end = axes.index(axis), start + count(own)
        spans = [*pairwise(sorted({0, axis.size} | self._cuts[value.args[0], value.along]))]
        if (start, end) in spans:
            sizes = [b - a for a, b in spans]
            pieces = self.ops(len(spans), "Split", whole, sizes, axis=whole.lead + at)
            piece = pieces[spans.index((start, end))]
        else:
            piece = self.op("Slice", whole, [start], [end], [whole.lead + at])
        return self.reshaped(piece, _resized(axes, at, count(own)), sizes_of(value.axes))

    def _join(self, value: Value, args: Sequence[Wire], extents: Sequence[Wire]) -> Wire:
        at = value.axes.index(value.along[0])
        parts = [
            self.reshaped(x, sizes_of(part.axes), _resized(value.axes, at, count(own)))
            for x, part, (_, own) in zip(args, value.args, value.spans, strict=True)
        ]
        return self.joined(parts, at, len(value.axes), extents)

    def _reduction(self, value: Value, args: Sequence[Wire]) -> Wire:
        axes, pairs = union(value.args), zip(args, value.args, strict=True)
        terms = reduce(self.mul, (self.aligned(x, arg.axes, axes) for x, arg in pairs))
        dims = [terms.lead + axes.index(axis) for axis in value.over]
        kind = "ReduceMax" if value.op == "amax" else "ReduceSum"
        kept = tuple(axis for axis in axes if axis in value.axes)
        return self.ordered(self.op(kind, terms, dims, keepdims=0), kept, value.axes)


def _resized(axes: Shape, at: int, size: int) -> list[int]:
    return [size if place == at else axis.size for place, axis in enumerate(axes)]
