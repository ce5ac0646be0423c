"""Copies a graph into the form that PyTorch's older, tracing exporter builds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from stqla.targets.binder import DTYPES
from stqla.targets.onnx.graph import Body, Wire


def traced_outputs(g: Any, body: Body, inputs: Sequence[Any]) -> list[Any]:
    """Adds the graph's nodes to the exporter's context `g`, and returns the graph's outputs."""
    values = dict(zip(body.inputs, inputs, strict=True))

    def declare(wires: Sequence[Wire], made: Sequence[Any]) -> None:
        for wire, value in zip(wires, made, strict=True):
            value.setType(torch.TensorType.get().with_dtype(DTYPES[wire.dtype]))

    def copy(g: Any, body: Body) -> list[Any]:
        for node in body.nodes:
            if node.kind == "Constant":
                attributes = {"value_t": torch.from_numpy(node.attributes["value"])}
            else:
                attributes = {f"{name}_i": value for name, value in node.attributes.items()}
            reads, count = [values[wire] for wire in node.inputs], len(node.outputs)
            made = g.op(node.kind, *reads, outputs=count, **attributes)
            made = made if count > 1 else [made]
            values.update(zip(node.outputs, made, strict=True))
            if node.body:
                declare(node.outputs, made)
                block = made[0].node().addBlock()
                given = [block.addInputToBlock() for _ in node.body.inputs]
                declare(node.body.inputs, given)
                values.update(zip(node.body.inputs, given, strict=True))
                for result in copy(replace(g, block=block), node.body):
                    block.registerOutput(result)
        return [values[wire] for wire in body.outputs]

    return copy(g, body)
