"""An `nn.LSTM` or an `nn.GRU` in the inference runtimes, on one thread at batch 1.

Each peer is a function of no arguments that runs the block `x`, carries the state on, and returns
the output. Its graph is a single ONNX node with fixed shapes, and its buffers are bound beforehand.
"""

import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

# The places among PyTorch's gates of those that ONNX lists.
GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}
STATES = {"LSTM": "hc", "GRU": "h"}


def graph_of(layer, x):
    from onnx import TensorProto, helper, numpy_helper

    kind, width = layer.mode, layer.hidden_size

    def joined(*names):
        parts = [getattr(layer, f"{name}_l0").detach().numpy() for name in names]
        blocks = [np.split(part, len(GATES[kind]))[gate] for part in parts for gate in GATES[kind]]
        return np.concatenate(blocks)[None]

    def port(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    weights = {"W": joined("weight_ih"), "R": joined("weight_hh")}
    weights["B"] = joined("bias_ih", "bias_hh")
    old, new = ([name + end for name in STATES[kind]] for end in ("", "_next"))
    options = {"hidden_size": width} | ({"linear_before_reset": 1} if kind == "GRU" else {})
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *weights, "", *old], ["y", *new], kind, **options)],
        kind,
        [port("x", *x.shape), *(port(name, 1, 1, width) for name in old)],
        [port("y", len(x), 1, 1, width), *(port(name, 1, 1, width) for name in new)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _buffers(layer, x):
    """The inputs and the outputs of even calls and of odd ones, which swap their states."""
    y = np.zeros((len(x), 1, 1, layer.hidden_size), np.float32)
    states = np.zeros((2, len(STATES[layer.mode]), 1, 1, layer.hidden_size), np.float32)
    return [([x, *old], [y, *new]) for old, new in (states, states[::-1])]


def onnx_runtime(layer, x, bits=None):
    """With `bits`, its weights are quantised to 8 or to 7, with which AVX2 does not saturate."""
    import onnxruntime

    model, options = graph_of(layer, x), onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    text = _quantised(model, bits) if bits else model.SerializeToString()
    session = onnxruntime.InferenceSession(text, options, ["CPUExecutionProvider"])
    wrap, turns = onnxruntime.OrtValue.ortvalue_from_numpy, []
    for inputs, outputs in _buffers(layer, x):
        binding = session.io_binding()
        for port, array in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_ortvalue_input(port.name, wrap(array))
        for port, array in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(port.name, wrap(array))
        turns.append((binding, outputs))
    turn = cycle(turns)

    def run():
        binding, outputs = next(turn)
        session.run_with_iobinding(binding)
        return outputs[0]

    return run


def _quantised(model, bits):
    """With a scale for each row, as a stream has."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, per_channel=True, reduce_range=bits == 7)
        return path.read_bytes()


def openvino(layer, x):
    sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO reports nothing.
    import openvino as ov

    core = ov.Core()
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    model = core.read_model(graph_of(layer, x).SerializeToString())
    compiled, turns = core.compile_model(model, "CPU", options), []
    for inputs, outputs in _buffers(layer, x):
        request = compiled.create_infer_request()
        for index, array in enumerate(inputs):
            request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
        for index, array in enumerate(outputs):
            request.set_output_tensor(index, ov.Tensor(array, shared_memory=True))
        turns.append((request, inputs, outputs))
    turn = cycle(turns)

    def run():
        request, _, outputs = next(turn)
        request.infer(share_outputs=True)
        return outputs[0]

    return run
