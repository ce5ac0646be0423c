"""What `stqla::forward` is in ONNX, for both of PyTorch's exporters."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from stqla import compiler
from stqla.runtime.first_format import FirstFormat
from stqla.runtime.keys import read_key
from stqla.runtime.precision import NAMES
from stqla.step.lower import Precision
from stqla.step.value import DType
from stqla.targets.binder import DTYPES, STANDARD
from stqla.targets.onnx.graph import Body
from stqla.targets.onnx.layer import layer_graph
from stqla.targets.onnx.tracing import traced_outputs

OP = "stqla::forward"


def graph_for(key: str, reverse: bool, dtypes: Sequence[DType], opset: int) -> Body:
    """The op's graph, for tensors of these dtypes. It lacks the op's last, empty result."""
    routine, mode = read_key(key, reverse)
    if isinstance(routine, FirstFormat):
        raise ValueError("this program is from stqla's first release: export its module instead")
    signature = routine.variant(mode, Precision()).signature
    samples = [
        torch.empty(STANDARD.shape(port, signature, 1, 1), dtype=DTYPES[dtype], device="meta")
        for port, dtype in zip(signature.reads, dtypes, strict=True)
    ]
    variant = routine.check(samples, mode)
    unpadded = routine.variant(mode._replace(lengths=False), variant.lowering.dtypes)
    program, one_step = compiler.step_program(unpadded.lowering), "step" in json.loads(key)
    return layer_graph(program, variant.signature, dtypes, reverse, one_step, opset)


def register_for_tracing() -> None:
    torch.onnx.register_custom_op_symbolic(OP, _symbolic, 9)


def _symbolic(g: Any, tensors: Any, key: Any, reverse: Any, save: Any) -> Any:
    inputs = [*tensors.node().inputs()]
    dtypes = [NAMES[each.type().dtype()] for each in inputs]
    body = graph_for(key.node().s("value"), bool(reverse.node().t("value")), dtypes, g.opset)
    nothing = g.op("Constant", value_t=torch.empty(0, dtype=torch.uint8))
    return g.op("prim::ListConstruct", *traced_outputs(g, body, inputs), nothing)
