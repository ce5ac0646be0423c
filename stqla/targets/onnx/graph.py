"""An ONNX graph as plain data, which each of PyTorch's exporters copies into its own form.

Equal operations are one node. A node lies in the outermost graph that has all of its inputs, so
nothing is repeated in a loop that could be done before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stqla.primitives import Arithmetic
from stqla.step.value import DType

OLDEST_OPSET = 11
# ONNX's number for each dtype.
TYPES: dict[DType, int] = {"f32": 1, "i64": 7, "bool": 9, "f16": 10, "f64": 11, "bf16": 16}
_ARRAYS = {"f32": np.float32, "f64": np.float64, "i64": np.int64, "bool": np.bool_}
# Before the given opset, each of these took its second input as an attribute of the given name.
_FORMER_ATTRIBUTES = {
    "ReduceMax": (18, "axes"),
    "ReduceSum": (13, "axes"),
    "Split": (13, "split"),
    "Unsqueeze": (13, "axes"),
}


@dataclass(eq=False, repr=False)
class Wire(Arithmetic):
    """A tensor in a graph. Before a value's own axes come (time, batch), (batch) or nothing."""

    m: Any  # the graph
    dtype: DType
    lead: int  # how many of those dimensions it has
    depth: int  # how many loops it lies in


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Wire]
    outputs: list[Wire]
    attributes: dict[str, Any] = field(default_factory=dict)
    body: "Body | None" = None


@dataclass(eq=False)
class Body:
    """A whole graph, or that of a loop."""

    inputs: list[Wire]
    nodes: list[Operator] = field(default_factory=list)
    outputs: list[Wire] = field(default_factory=list)

    def prune(self, needed: set[Wire]) -> None:
        """Drops the nodes that no output needs, and adds what the rest read to `needed`."""
        needed.update(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            if body := node.body:
                # A loop keeps all that it carries. Its inputs start with a count and a condition,
                # and its body's outputs with a condition.
                carried = len(node.inputs) - 2
                stay = [i for i, wire in enumerate(node.outputs) if i < carried or wire in needed]
                node.outputs = [node.outputs[i] for i in stay]
                body.outputs = [body.outputs[0], *(body.outputs[1 + i] for i in stay)]
                body.prune(needed)
            needed.update(node.inputs)
            kept.append(node)
        self.nodes = kept[::-1]


Iteration = Callable[[Wire, list[Wire]], tuple[list[Wire], list[Wire]]]
"""Writes a loop's body. It takes the counter and the carried wires, and returns the wires to carry
next and the wires to collect."""


class GraphWriter:
    def __init__(self, opset: int) -> None:
        if opset < OLDEST_OPSET:
            raise ValueError(f"a cell needs opset_version={OLDEST_OPSET} or later, but got {opset}")
        self.opset = opset
        self._open = [Body([])]  # the whole graph, and then each loop that is being written
        self._made: dict[tuple, list[Wire]] = {}

    def input(self, dtype: DType, lead: int) -> Wire:
        self._open[-1].inputs.append(wire := Wire(self, dtype, lead, len(self._open) - 1))
        return wire

    def constant(self, value: Any, dtype: DType = "i64") -> Wire:
        with np.errstate(over="ignore"):  # A number that float32 cannot hold is infinite.
            array: np.ndarray = np.array(value, _ARRAYS[dtype])
        if (key := (dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = [Wire(self, dtype, 0, 0)]
            self._open[0].nodes.append(Operator("Constant", [], self._made[key], {"value": array}))
        return self._made[key][0]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Wire:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(
        self,
        count: int,
        kind: str,
        *inputs: Any,
        dtype: DType | None = None,
        lead: int | None = None,
        **attributes: Any,
    ) -> list[Wire]:
        """Adds an operator that has `count` outputs. An input that is not a wire becomes a constant
        of integers. By default the outputs have the first input's dtype, and the longest lead."""
        since, name = _FORMER_ATTRIBUTES.get(kind, (0, ""))
        if self.opset < since:
            inputs, attributes[name] = inputs[:1], list(inputs[1])
        wires = [x if isinstance(x, Wire) else self.constant(x) for x in inputs]
        if (key := (kind, *wires, repr(attributes))) not in self._made:
            depth = max(wire.depth for wire in wires)
            lead = max(wire.lead for wire in wires) if lead is None else lead
            made = [Wire(self, dtype or wires[0].dtype, lead, depth) for _ in range(count)]
            self._open[depth].nodes.append(Operator(kind, wires, made, attributes))
            self._made[key] = made
        return self._made[key]

    def cast(self, wire: Wire, dtype: DType) -> Wire:
        return wire if wire.dtype == dtype else self.op("Cast", wire, to=TYPES[dtype], dtype=dtype)

    def shape(self, *sizes: Wire | int) -> Wire:
        """A vector of sizes. A size that is a wire must itself be a vector of one entry."""
        return self.op("Concat", *(n if isinstance(n, Wire) else [n] for n in sizes), axis=0)

    def scalar(self, size: Wire) -> Wire:
        return self.op("Gather", size, 0)

    def loop(
        self, iterations: Wire, starts: Sequence[Wire], iteration: Iteration
    ) -> tuple[list[Wire], ...]:
        """Returns what the last iteration carries out, and what they all collect, which is stacked
        along a new first axis."""
        self._open.append(body := Body([]))
        counter, going = self.input("i64", 0), self.input("bool", 0)
        carried, collected = iteration(counter, [self.input(w.dtype, w.lead) for w in starts])
        self._close([going, *carried, *collected])
        depth = len(self._open) - 1
        finals = [Wire(self, wire.dtype, wire.lead, depth) for wire in starts]
        stacked = [Wire(self, wire.dtype, 2, depth) for wire in collected]
        inputs = [self.scalar(iterations), self.constant(True, "bool"), *starts]
        self._open[-1].nodes.append(Operator("Loop", inputs, finals + stacked, body=body))
        return finals, stacked

    def finished(self, outputs: Sequence[Wire]) -> Body:
        body = self._close(outputs)
        body.prune(set())
        return body

    def _close(self, outputs: Sequence[Wire]) -> Body:
        """Ends the innermost graph. Each output must be a tensor of its own, made in that graph."""
        body = self._open.pop()
        for wire in outputs:
            body.outputs.append(Wire(self, wire.dtype, wire.lead, len(self._open)))
            body.nodes.append(Operator("Identity", [wire], body.outputs[-1:]))
        return body
