"""Finds the recurrent nodes of an ONNX file, and works out those of their inputs that are fixed."""

import io
from collections.abc import Iterator
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.reference import ReferenceEvaluator

from stqla.graphs import postorder

KINDS = ("LSTM", "GRU", "RNN")
_STANDARD = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# This stands in for a tensor of which only the shape is read, so that every size comes out as 1.
_ANY_SHAPE = np.zeros((1,) * 6, np.float32)

Origins = dict[str, onnx.NodeProto | onnx.TensorProto | None]
"""The node or initializer behind each name that a graph can read, or None for an input."""


class FoundNode(NamedTuple):
    proto: onnx.NodeProto
    origins: Origins
    opset: int

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.names[0]!r}"

    @property
    def names(self) -> list[str]:
        """A node need have no name, so those of its outputs serve too."""
        return [name for name in (self.proto.name, *self.proto.output) if name] or [""]

    @property
    def attributes(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(plain, value)]
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {a.name: plain(onnx.helper.get_attribute_value(a)) for a in self.proto.attribute}

    def input(self, position: int) -> str:
        """The name of an input, which is empty if the node lacks that input."""
        return self.proto.input[position] if position < len(self.proto.input) else ""

    def constant(self, position: int, batch_of_one: bool = False) -> np.ndarray | None:
        """An input's value, unless it is missing or comes from the model's inputs.

        With `batch_of_one` it may come from their shapes, which are then taken to be all ones. That
        finds a constant initial state which the model repeats for each row of the batch.
        """

        def reads(name: str) -> list[str]:
            node = self.origins.get(name)
            if not isinstance(node, onnx.NodeProto):
                return []
            guessed = batch_of_one and node.op_type == "Shape"
            return [] if guessed else [each for each in node.input if each]

        name = self.input(position)
        origins = [self.origins.get(each) for each in postorder([name], reads)]
        if not name or not all(map(_is_fixed, origins)):
            return None
        nodes = {id(each): each for each in origins if isinstance(each, onnx.NodeProto)}.values()
        tensors = [each for each in origins if isinstance(each, onnx.TensorProto)]
        unknown = {read: _ANY_SHAPE for node in nodes for read in node.input if read}
        try:
            given = unknown | {each.name: onnx.numpy_helper.to_array(each) for each in tensors}
            graph = onnx.helper.make_graph([*nodes], "constants", [], [])
            [array] = ReferenceEvaluator(graph, {"": self.opset}).run([name], given)
            return np.asarray(array)
        except Exception as error:  # The evaluator has no error of its own.
            if batch_of_one and any(node.op_type == "Shape" for node in nodes):
                return None  # It reads more of a shape than the batch size, so it is not constant.
            raise ValueError(f"cannot compute {name!r}, which the {self} reads: {error}") from error


def _is_fixed(origin: onnx.NodeProto | onnx.TensorProto | None) -> bool:
    """Whether it gives a constant from constants. A subgraph may read more than its node does."""
    if not isinstance(origin, onnx.NodeProto):
        return origin is not None
    plain = origin.domain in _STANDARD and not origin.op_type.startswith(_RANDOM)
    return plain and not any(each.HasField("g") for each in origin.attribute)


def find_node(
    source: str | PathLike | bytes | onnx.ModelProto, wanted: str | int | None
) -> FoundNode:
    """The node of that name or number, or else the only one."""
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        model = file if isinstance(file, onnx.ModelProto) else onnx.load(file)
    except (DecodeError, onnx.checker.ValidationError) as error:
        name = "these bytes" if isinstance(source, bytes) else source
        raise ValueError(f"cannot read {name} as an ONNX model: {error}") from error
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), 1)
    nodes = [FoundNode(*each, opset) for each in _recurrent_nodes(model.graph, {})]
    if not nodes:
        raise ValueError("this ONNX model has no LSTM, GRU or RNN node")
    chosen = [n for i, n in enumerate(nodes) if wanted in (None, i) or wanted == n.proto.name]
    chosen = chosen or [node for node in nodes if wanted in node.names]
    if len(chosen) == 1:
        return chosen[0]
    fault = "several recurrent nodes" if chosen else f"no recurrent node {wanted!r}"
    listing = "".join(f"\n  {number}: {node}" for number, node in enumerate(nodes))
    raise ValueError(f"this ONNX model has {fault}; give `node` one's name or number:{listing}")


def _recurrent_nodes(
    graph: onnx.GraphProto, outer: Origins
) -> Iterator[tuple[onnx.NodeProto, Origins]]:
    origins = outer | {each.name: None for each in graph.input}
    origins |= {each.name: each for each in graph.initializer}
    origins |= {name: node for node in graph.node for name in node.output if name}
    for node in graph.node:
        if node.op_type in KINDS and node.domain in _STANDARD:
            yield node, origins
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _recurrent_nodes(attribute.g, origins)
