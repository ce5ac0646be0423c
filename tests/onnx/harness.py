"""Runs layers in ONNX Runtime without an exporter, which takes far longer than the graph does."""

from contextlib import contextmanager
from unittest.mock import patch

import onnx
import onnxruntime
import torch
from onnxscript import ir

from stqla.runtime import ops
from stqla.runtime.keys import key_for
from stqla.runtime.onnx import graph_for
from stqla.runtime.precision import NAMES
from stqla.runtime.routine import Routine
from stqla.targets.onnx.graph import TYPES
from stqla.targets.onnx.script import script_nodes


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run(model, *tensors):
    running = session(model)
    names = [each.name for each in running.get_inputs()]
    feed = {n: t.detach().contiguous().numpy() for n, t in zip(names, tensors, strict=True)}
    return [*map(torch.from_numpy, running.run(None, feed))]


def operators(graph, depth=0):
    """Each node's operator, and how many loops it lies in."""
    for node in graph.node:
        yield node.op_type, depth
        for attribute in node.attribute:
            yield from operators(attribute.g, depth + 1)


@contextmanager
def through_onnx(opset=20):
    """Puts ONNX Runtime in the place of the reference. Gives a list of the models that it ran."""
    models = []

    def replacement(routine, tensors, mode):
        variant = routine.check(tensors, mode)
        tensors = ops._entered(variant, tensors, mode)
        dtypes = [NAMES[tensor.dtype] for tensor in tensors]
        body = graph_for(key_for(routine, mode), mode.reverse, dtypes, opset)
        inputs = [
            ir.val(f"x{i}", ir.DataType(TYPES[dtype]), [None] * tensor.dim())
            for i, (dtype, tensor) in enumerate(zip(dtypes, tensors, strict=True))
        ]
        nodes, outputs = script_nodes(body, inputs, opset)
        graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": opset}, name="layer")
        models.append(ir.to_proto(ir.Model(graph, ir_version=10)))
        return mode.layout.leave_all(variant.signature.writes, run(models[-1], *tensors))

    with patch.object(Routine, "reference", replacement), torch.no_grad():
        yield models
    assert models
