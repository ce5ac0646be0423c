"""Small dense loops, as audio effects and voice detectors run them."""

from contextlib import contextmanager
from functools import partial
from itertools import product

import torch

from stqla.measure import Shape, Trial

from .rivals import METHOD, contest, mean_speed_up, peers_of
from .settings import find_cell
from .tables import Table

CELLS = ["lstm", "gru"]
INFERENCE_SHAPES = [Shape(4096, 1, width) for width in (8, 16, 24, 32, 48, 64)]
TRAINING_SHAPES = [
    Shape(steps, batch, width)
    for (steps, batch), width in product([(2048, 1), (1024, 8), (256, 64)], (8, 20, 40, 64))
]
NARROW = 48  # the widths up to which each case has a target
# Each operator's gates in ONNX's order, and the attributes that make it the catalog's cell.
OPERATORS = {"lstm": ("iofg", {}), "gru": ("zrn", {"linear_before_reset": 1})}


def onnx_runtime(name, trial):
    """One node of ONNX's own operator for the cell, with constant weights."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (gates, attributes), stored = OPERATORS[name], trial.rnn.l0.state_dict()

    def joined(*kinds):
        return torch.cat([stored[kind + gate] for kind in kinds for gate in gates])[None].numpy()

    weights = {"W": joined("Wi"), "R": joined("Wh"), "B": joined("bi", "bh")}
    node = helper.make_node(
        name.upper(), ["x", *weights], ["y"], hidden_size=trial.shape.width, **attributes
    )
    x, y = ([helper.make_tensor_value_info(port, TensorProto.FLOAT, None)] for port in "xy")
    constants = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    graph, opsets = helper.make_graph([node], name, x, y, constants), [helper.make_opsetid("", 14)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": trial.inputs[0].detach().numpy()}
    return lambda seed: lambda: [session.run(None, feed)[0][:, 0]]


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _by_width(rows):
    return {str(row["shape"].width): _times(row) for row in rows}


def _times(row):
    return f"{row['speed-up']:.1f}×" if "speed-up" in row else "no peer"


def _least(rows):
    return min((row["speed-up"] for row in rows), default=None) if mean_speed_up(rows) else None


def small_inference(settings):
    method = "Inference at batch 1 on one thread, in float32, against ONNX Runtime's own operator."
    table, shapes = Table("Small loops, inference", method), settings.shapes_or(INFERENCE_SHAPES)
    for name, inputs in product(settings.among(CELLS), ("1", "the width")):

        def trial(name, shape, inputs=inputs):
            return Trial(find_cell(name), shape, {"X": 1} if inputs == "1" else {})

        peers = {"ONNX Runtime": partial(onnx_runtime, name)}
        with one_thread():
            rows = contest(table, settings, name, shapes, peers, trial, training=False)
        for row in rows:
            row["inputs"] = inputs
        table.summary.append({"Cell": f"`{name}`", "Inputs": inputs} | _by_width(rows))
    table.at_least("speed-up, geometric mean", 4.5, mean_speed_up(table.rows))
    narrow = [row for row in table.rows if row["shape"].width <= NARROW]
    table.at_least(f"least speed-up, up to width {NARROW}", 3, _least(narrow))
    return table


def small_training(settings):
    table = Table("Small loops, training", METHOD)
    for name in settings.among(CELLS):
        shapes, peers = settings.shapes_or(TRAINING_SHAPES), peers_of(name)
        del peers["PyTorch loop"]  # It takes a hundred times as long as any other.
        rows = contest(table, settings, name, shapes, peers)
        for batch in dict.fromkeys(shape.batch for shape in shapes):
            alike = [row for row in rows if row["shape"].batch == batch]
            table.summary.append({"Cell": f"`{name}`", "Batch": batch} | _by_width(alike))
    table.at_least("speed-up, geometric mean", 2, mean_speed_up(table.rows))
    table.at_least("least speed-up", 2, _least(table.rows))
    return table
