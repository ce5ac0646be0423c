"""Copies a graph into the form that PyTorch's default exporter builds, which is ONNX Script's."""

from collections.abc import Sequence
from itertools import count

from onnxscript import ir

from stqla.targets.onnx.graph import TYPES, Body, Wire

# Names must differ throughout a model, and the exporter only names what lies outside any loop.
_serials = count()


def script_nodes(
    body: Body, inputs: Sequence[ir.Value], opset: int
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The graph's nodes on these inputs, and its outputs."""
    values = dict(zip(body.inputs, inputs, strict=True))

    def declare(wires: Sequence[Wire]) -> list[ir.Value]:
        for wire in wires:
            kind = ir.TensorType(ir.DataType(TYPES[wire.dtype]))
            values[wire] = ir.Value(name=f"stqla_{next(_serials)}", type=kind)
        return [values[wire] for wire in wires]

    def copy(body: Body) -> tuple[list[ir.Node], list[ir.Value]]:
        nodes = []
        for node in body.nodes:
            attributes = dict(node.attributes)
            if node.kind == "Constant":
                attributes["value"] = ir.tensor(attributes["value"])
            if node.body:
                given = declare(node.body.inputs)
                given[0].shape = given[1].shape = ir.Shape([])
                inner, results = copy(node.body)
                attributes["body"] = ir.Graph(given, results, nodes=inner, name="steps")
            reads, writes = [values[wire] for wire in node.inputs], declare(node.outputs)
            name = f"node_{writes[0].name}"
            nodes.append(
                ir.node(node.kind, reads, attributes, outputs=writes, version=opset, name=name)
            )
        return nodes, [values[wire] for wire in body.outputs]

    return copy(body)
