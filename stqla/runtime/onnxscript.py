"""Adds `stqla::forward` to ONNX Script's translations, which PyTorch's default exporter reads.

`autoload` imports this file just before they are first read.
"""

from collections.abc import Sequence
from typing import Any

from onnxscript import evaluator, ir
from onnxscript.function_libs.torch_lib.registration import torch_op
from onnxscript.function_libs.torch_lib.tensor_typing import TTensor

from stqla.runtime.onnx import OP, graph_for
from stqla.targets.onnx.graph import TYPES
from stqla.targets.onnx.script import script_nodes


@torch_op(OP, trace_only=True)
def stqla_forward(
    tensors: Sequence[TTensor], key: str, reverse: bool, save: bool
) -> Sequence[TTensor]:
    recorder: Any = evaluator.default()
    inputs: Any = tensors
    names, opset = {number: name for name, number in TYPES.items()}, recorder.opset.version
    body = graph_for(key, reverse, [names[each.dtype] for each in inputs], opset)
    nodes, outputs = script_nodes(body, inputs, opset)
    recorder.nodes += nodes
    results: Any = [*outputs, recorder.opset.Constant(value=ir.tensor([], ir.DataType.UINT8))]
    return results
