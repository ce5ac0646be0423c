"""Exported loops in ONNX Runtime, beside its own LSTM and GRU operators, on one thread."""

import io
import warnings
from functools import partial

import numpy as np
import torch

import stqla
from stqla.measure import Shape

from .settings import progress, timed
from .tables import Table

KINDS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
SHAPES = [Shape(256, 1, 32), Shape(256, 1, 256), Shape(256, 16, 256)]


def exported(settings):
    table = Table("Exported loops", "The time of a step. Each file was exported at 8 steps.")
    for name in settings.among(KINDS):
        for shape in settings.shapes_or(SHAPES):
            progress(name, shape)
            layer = KINDS[name](shape.width, shape.width).eval()
            x = torch.randn(shape.time, shape.batch, shape.width).numpy()
            works = {"Loop": _work(stqla.from_torch(layer), x), "Operator": _work(layer, x)}
            np.testing.assert_allclose(works["Loop"]()[0], works["Operator"]()[0], atol=1e-4)
            times = timed(works, settings.seconds)
            row = {"Cell": name, "Batch": shape.batch, "Width": shape.width}
            row |= {f"{way}, µs": 1e6 * time / shape.time for way, time in times.items()}
            table.rows.append(row | {"Ratio": times["Loop"] / times["Operator"]})
    return table


def _work(module, x):
    import onnxruntime

    file, example = io.BytesIO(), torch.randn(8, *x.shape[1:])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return partial(onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"x": x})
