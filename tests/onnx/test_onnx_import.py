"""`from_onnx`, against the standard's own test cases and against ONNX Runtime."""

import pickle
import runpy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.testing import assert_close

import stqla
from tests.onnx.harness import run

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X, H, BATCH = 3, 5, 2


def model_of(nodes, arrays, outputs=("Y",), opset=20):
    """The arrays are its initializers, and `X` its one input."""
    kind = helper.np_dtype_to_tensor_dtype(arrays.get("W", np.float32(0)).dtype)
    inputs = [helper.make_tensor_value_info("X", kind, [None] * 3)]
    results = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "graph", inputs, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def random_model(kind, *optional, dtype=np.float32, **attributes):
    rows, sides = GATES[kind] * H, 1 + (attributes.get("direction") == "bidirectional")
    shapes = {"W": (rows, X), "R": (rows, H), "B": (2 * rows,), "P": (3 * H,)}
    shapes |= {"initial_h": (BATCH, H), "initial_c": (BATCH, H)}
    names = [name for name in ("W", "R", *optional) if name in shapes]
    arrays = {n: (torch.randn(sides, *shapes[n]) / 2).numpy().astype(dtype) for n in names}
    if "sequence_lens" in optional:
        arrays["sequence_lens"] = np.array([2, 4], np.int32)
    inputs = [
        name if name in ("X", *arrays) else "" for name in INPUTS[: 8 if kind == "LSTM" else 6]
    ]
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]
    return model_of(
        [helper.make_node(kind, inputs, outputs, hidden_size=H, **attributes)], arrays, outputs
    )


def as_in_onnx(rnn, x, *arguments):
    """Y, Y_h and any Y_c."""
    with torch.no_grad():
        y, state = rnn(x, *arguments)
    y = y.unflatten(-1, (1 + rnn.bidirectional, -1))
    ends = [[v for key, v in state.items() if key.endswith(name)] for name in (".h", ".c")]
    ends = [torch.stack(each, int(rnn.batch_first)) for each in ends if each]
    return [y if rnn.batch_first else y.transpose(1, 2), *ends]


def imported(model, node=None, backend="reference"):
    rnn = stqla.from_onnx(model, node)
    rnn.backend = backend
    return rnn


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", GATES)
def test_the_standards_own_cases(kind, backend, monkeypatch):
    """Running a file of them hands each to `expect`."""
    passed = []

    def expect(node, inputs, outputs, name):
        x, *arrays = inputs
        model = model_of([node], dict(zip(filter(None, node.input[1:]), arrays, strict=True)))
        found = as_in_onnx(imported(model, backend=backend), torch.tensor(x))
        found = [y for y, output in zip(found, node.output, strict=False) if output]
        assert_close(found, [*map(torch.tensor, outputs)], msg=name)
        passed.append(name)

    monkeypatch.setattr("onnx.backend.test.case.node.expect", expect)
    runpy.run_module(f"onnx.backend.test.case.node.{kind.lower()}")
    assert len(passed) >= 4


BOTH = {"direction": "bidirectional"}
NODES = {
    "whole lstm": lambda: random_model("LSTM", *INPUTS, clip=0.6, **BOTH),
    "coupled": lambda: random_model("LSTM", "B", "P", input_forget=1, direction="reverse"),
    "lstm activations": lambda: random_model(
        "LSTM",
        activations=["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"],
        activation_alpha=[0.3, 0.7, 1.5, -0.8],
        activation_beta=[0.4, 1e-5, -0.1],
        **BOTH,
    ),
    "default options": lambda: random_model(
        "LSTM", activations=["hardsigmoid", "LeakyRelu", "Elu"]
    ),
    "reset first": lambda: random_model("GRU", *INPUTS[:6], clip=0.5, direction="reverse"),
    "reset last": lambda: random_model("GRU", "B", linear_before_reset=1, clip=0.9, **BOTH),
    "gru activations": lambda: random_model(
        "GRU",
        activations=["Sigmoid", "ThresholdedRelu", "HardSigmoid", "Softplus"],
        activation_alpha=[0.2, 0.25],
        **BOTH,
    ),
    "whole rnn": lambda: random_model(
        "RNN", *INPUTS[:6], clip=0.5, activations=["Relu"] * 2, **BOTH
    ),
    "rnn activations": lambda: random_model(
        "RNN",
        activations=["Tanh", "LeakyRelu"],
        activation_alpha=[0.3],
        **BOTH,
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_attributes_mean_what_they_do_in_onnx_runtime(name):
    model, x = NODES[name](), torch.randn(4, BATCH, X)
    rnn = pickle.loads(pickle.dumps(imported(model)))
    assert_close(as_in_onnx(rnn, x), run(model, x))


def test_the_batch_may_come_first():
    """ONNX Runtime has only the other layout."""
    model, x = NODES["whole lstm"](), torch.randn(4, BATCH, X)
    y, h, c = run(model, x)
    model.graph.node[0].attribute.append(helper.make_attribute("layout", 1))
    for tensor in model.graph.initializer:
        if tensor.name.startswith("initial"):
            array = numpy_helper.to_array(tensor).swapaxes(0, 1)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    expected = [y.permute(2, 0, 1, 3), h.transpose(0, 1), c.transpose(0, 1)]
    assert_close(as_in_onnx(imported(model), x.transpose(0, 1)), expected)


def test_a_reversed_node_takes_resets_and_cannot_step():
    rnn, x = imported(NODES["coupled"]()), torch.randn(5, 1, X)
    reset = (torch.arange(5) == 2)[:, None]
    assert_close(rnn(x, reset=reset)[0], torch.cat([rnn(x[:2])[0], rnn(x[2:])[0]]))
    with pytest.raises(ValueError, match="cannot step"):
        rnn.step(x[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.bfloat16])
def test_weights_keep_their_dtype(dtype):
    code = {torch.float16: 10, torch.float64: 11, torch.bfloat16: 16}[dtype]
    model = random_model("GRU", "B", dtype=helper.tensor_dtype_to_np_dtype(code))
    rnn, weights = imported(model), numpy_helper.to_array(model.graph.initializer[0])
    assert_close(
        rnn.l0.Wir, torch.tensor(weights[0, H : 2 * H].astype(float)).to(dtype), rtol=0, atol=0
    )
    assert rnn(torch.randn(4, BATCH, X).to(dtype))[0].dtype == dtype


class Stacked(nn.Module):
    """Its start is learned, and is spread over the batch."""

    def __init__(self):
        super().__init__()
        self.gru, self.start = nn.GRU(X, H, 2), nn.Parameter(torch.randn(2, 1, H))

    def forward(self, x):
        return self.gru(x, self.start.expand(-1, x.shape[1], -1))[0]


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_export_comes_back_and_trains(tmp_path):
    """Unfolded, it computes the weights from PyTorch's. They are then moved to a file apart."""
    theirs, x, path = Stacked(), torch.randn(4, 3, X), tmp_path / "model.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "do_constant_folding": False}
    torch.onnx.export(theirs, (x[:, :1],), path, dynamo=False, **options)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    before = torch.get_rng_state()
    first, second = imported(path, 0), imported(str(path), "/gru/GRU_1")
    assert torch.equal(torch.get_rng_state(), before)
    found, expected = second(first(x)[0])[0], theirs(x)
    assert_close(found, expected)
    (found.sum() + expected.sum()).backward()
    assert_close(first.l0.Whn.grad, theirs.gru.weight_hh_l0.grad[2 * H :])
    assert_close(second.l0.h0.grad, theirs.start.grad[1, 0])
    for node, fault in [(None, "several recurrent nodes"), ("gru", "no recurrent node 'gru'")]:
        with pytest.raises(ValueError, match=rf"(?s){fault}.*0: GRU node '/gru/GRU'.*1: GRU"):
            stqla.from_onnx(path, node)


def test_a_node_in_a_function_freezes():
    model, x = random_model("GRU", "B", clip=0.7), torch.randn(4, BATCH, X)
    [node], opsets = model.graph.node, [*model.opset_import]
    names = [name for name in node.input if name]
    model.functions.append(helper.make_function("own", "F", names, node.output, [node], opsets))
    model.opset_import.append(helper.make_opsetid("own", 1))
    node.CopyFrom(helper.make_node("F", names, node.output, domain="own"))
    assert_close(stqla.freeze(stqla.from_onnx(model), BATCH)(x), run(model, x)[0][:, 0])


def test_what_a_file_fixes_for_each_row_can_be_deleted():
    rnn = imported(random_model("LSTM", "initial_c", "sequence_lens"))
    assert_close(rnn.initial_state(BATCH)["l0.c"], rnn.initial_c[0])
    with pytest.raises(ValueError, match="sequence_lens"):
        stqla.freeze(rnn, BATCH)
    del rnn.sequence_lens, rnn.initial_c
    assert rnn(torch.randn(9, 7, X))[0].all()


def test_a_node_in_a_branch_reads_its_own_constants_and_those_outside():
    def branch(model):
        constant = helper.make_node("Constant", [], ["W"], value=model.graph.initializer[0])
        return helper.make_graph([constant, *model.graph.node], "branch", [], model.graph.output)

    models, x = [random_model("RNN") for _ in range(2)], torch.randn(4, BATCH, X)
    models[1].graph.initializer[1].CopyFrom(shared := models[0].graph.initializer[1])
    branches = {"else_branch": branch(models[0]), "then_branch": branch(models[1])}
    whole = model_of([helper.make_node("If", ["X"], ["Z"], **branches)], {}, ["Z"])
    whole.graph.initializer.append(shared)
    for number, model in enumerate(models):
        assert_close(as_in_onnx(imported(whole, number), x), run(model, x))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"activations": ["Tanh) + exp(x"]}, r"an activation among .* 'Tanh\) \+ exp\(x'"),
        ({"activations": ["Tanh"] * 3}, "expected 1 activations, but got 3"),
        ({"activations": ["Elu"], "activation_alpha": ["x"]}, "Elu's alpha and beta to be finite"),
        ({"activations": ["ScaledTanh"]}, "ScaledTanh's alpha and beta"),
        ({"clip": float("nan")}, "clip to be positive"),
        ({"direction": "up"}, "no direction 'up'"),
    ],
)
def test_a_bad_attribute_is_named(attributes, message):
    with pytest.raises(ValueError, match=f"cannot convert the RNN node 'Y': .*{message}"):
        stqla.from_onnx(random_model("RNN", **attributes))


def test_a_bad_file_is_named(tmp_path):
    with pytest.raises(ValueError, match="cannot read these bytes"):
        stqla.from_onnx(b"\xff\0 no model")
    model = random_model("GRU")
    model.graph.node[0].op_type = "LSTM"
    with pytest.raises(ValueError, match=r"W to have shape \(1, 20, 3\), but got \(1, 15, 3\)"):
        stqla.from_onnx(model)
    del model.graph.initializer[0]
    with pytest.raises(ValueError, match="lacks its weight W"):
        stqla.from_onnx(model)
    with pytest.raises(ValueError, match="no LSTM, GRU or RNN node"):
        stqla.from_onnx(model_of([helper.make_node("Relu", ["X"], ["Y"])], {}))
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(ValueError, match=r"cannot read .*text\.onnx as an ONNX model"):
        stqla.from_onnx(tmp_path / "text.onnx")
