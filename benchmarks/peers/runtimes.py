"""The catalog's `lstm` and `gru` in the inference runtimes, on one thread.

A call carries the state on, and reads the trial's input where it lies. The graph is a single ONNX
node with fixed shapes, and its buffers are bound beforehand.
"""

import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

# Each operator's gates in ONNX's order, its states, and what makes it the catalog's cell.
OPERATORS = {"LSTM": ("iofg", "hc", {}), "GRU": ("zrn", "h", {"linear_before_reset": 1})}


def _graph(trial):
    from onnx import TensorProto, helper, numpy_helper

    kind, (steps, batch, width) = trial.cell.name, trial.shape
    (gates, old, attributes), stored = OPERATORS[kind], trial.rnn.l0.state_dict()

    def joined(*kinds):
        return torch.cat([stored[kind + gate] for kind in kinds for gate in gates])[None].numpy()

    def ports(names, *shape):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    weights = {"W": joined("Wi"), "R": joined("Wh"), "B": joined("bi", "bh")}
    new = [f"{name}_next" for name in old]
    inputs, outputs = ["x", *weights, "", *old], ["y", *new]
    graph = helper.make_graph(
        [helper.make_node(kind, inputs, outputs, kind, hidden_size=width, **attributes)],
        kind,
        ports("x", *trial.inputs[0].shape) + ports(old, 1, batch, width),
        ports("y", steps, 1, batch, width) + ports(new, 1, batch, width),
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _buffers(trial):
    """What a call returns, and the inputs and outputs of even and odd calls, which swap states."""
    (steps, batch, width), x = trial.shape, trial.inputs[0].detach().numpy()
    y = np.zeros((steps, 1, batch, width), np.float32)
    states = np.zeros((2, len(OPERATORS[trial.cell.name][1]), 1, batch, width), np.float32)
    return [y[:, 0]], [([x, *old], [y, *new]) for old, new in (states, states[::-1])]


def onnx_runtime(trial, bits=None):
    """With `bits`, its weights are quantised to 8 or to 7, with which AVX2 does not saturate."""
    import onnxruntime

    model, options = _graph(trial), onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    text = _quantised(model, bits) if bits else model.SerializeToString()
    session = onnxruntime.InferenceSession(text, options, ["CPUExecutionProvider"])
    wrap, (results, buffers), turns = onnxruntime.OrtValue.ortvalue_from_numpy, _buffers(trial), []
    for inputs, outputs in buffers:
        binding = session.io_binding()
        for port, array in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_ortvalue_input(port.name, wrap(array))
        for port, array in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(port.name, wrap(array))
        turns.append((binding, inputs, outputs))  # The arrays must outlive their binding.
    turn = cycle(turns)

    def run():
        session.run_with_iobinding(next(turn)[0])
        return results

    return lambda seed: run


def _quantised(model, bits):
    """With a scale for each row, as a stream has."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, per_channel=True, reduce_range=bits == 7)
        return path.read_bytes()


def openvino(trial):
    sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO reports nothing.
    import openvino as ov

    core = ov.Core()
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    model = core.read_model(_graph(trial).SerializeToString())
    compiled, turns = core.compile_model(model, "CPU", options), []
    results, buffers = _buffers(trial)
    for inputs, outputs in buffers:
        request = compiled.create_infer_request()
        for index, array in enumerate(inputs):
            request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
        for index, array in enumerate(outputs):
            request.set_output_tensor(index, ov.Tensor(array, shared_memory=True))
        turns.append((request, inputs, outputs))
    turn = cycle(turns)

    def run():
        next(turn)[0].infer(share_outputs=True)
        return results

    return lambda seed: run
