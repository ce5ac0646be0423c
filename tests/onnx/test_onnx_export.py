"""Plain `torch.onnx.export`, with both exporters, of models that hold compiled cells."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from stqla.measure import Shape
from tests.catalog.trials import SIZES, nudged_trial
from tests.nn import zoo
from tests.onnx.harness import operators, run
from tests.onnx.test_onnx_graphs import ECHOES

pytestmark = pytest.mark.filterwarnings("ignore")
SLOW = pytest.mark.slow
EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "tracing"])
# The default exporter takes seconds for anything. The manual's example always runs it.
TRACING = pytest.mark.parametrize(
    "dynamo", [pytest.param(True, marks=SLOW), False], ids=["default", "tracing"]
)


class Model(nn.Module):
    """Its `call` takes the modules, and then the inputs."""

    def __init__(self, call, *modules):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(modules)

    def forward(self, *inputs):
        return tuple(tree_leaves(self.call(*self.parts, *inputs)))


@pytest.fixture
def export(tmp_path, dynamo):
    def export(model, inputs, axes, **options):
        """`axes` has a word for each input, with t where its time is and b where its batch is."""
        path, names = tmp_path / "model.onnx", [f"x{i}" for i in range(len(inputs))]
        axes = [{i: letter for i, letter in enumerate(w) if letter in "tb"} for w in axes.split()]
        if dynamo:
            shapes = tuple(dict.fromkeys(each, Dim.DYNAMIC) for each in axes)
            options |= {"dynamic_shapes": (shapes,), "verbose": False}
        else:
            options["dynamic_axes"] = dict(zip(names, axes, strict=True))
        torch.onnx.export(model, tuple(inputs), path, input_names=names, dynamo=dynamo, **options)
        onnx.checker.check_model(exported := onnx.load(path), full_check=True)
        assert not exported.functions
        return exported

    return export


def agree(exported, model, inputs):
    assert_close(run(exported, *inputs), list(model(*inputs)), rtol=1e-4, atol=2e-5)


@TRACING
def test_a_model_exported_at_8_steps_runs_at_5000(export):
    def call(embedding, rnn, head, tokens, lengths, reset, *state):
        state = dict(zip(rnn.initial_state(), state, strict=True))
        y, state = rnn(embedding(tokens), state, lengths, reset)
        return head(y.reshape(y.shape[0] * y.shape[1], -1)), state

    def inputs(time, batch):
        lengths, reset = torch.randint(time + 1, (batch,)), torch.rand(batch, time) < 0.05
        state = map(torch.randn_like, rnn.initial_state(batch).values())
        return [torch.randint(9, (batch, time)), lengths, reset, *state]

    cell = stqla.parse("""cell Echo(x: X) -> h: H
        param W, U, start
        init h = start + 1
        h = tanh(W @ x + U @ h[t-1] / 2 + 0.3 * h[t-20])""")
    rnn = stqla.compile(cell, 3, 5, bidirectional=True, batch_first=True)
    model = Model(call, nn.Embedding(9, 3), rnn, nn.Linear(10, 2))
    exported = export(model, inputs(8, 2), "bt b bt b b")
    assert [*operators(exported.graph)].count(("Loop", 0)) == 2
    for time, batch in [(5000, 3), (1, 1)]:
        agree(exported, model, inputs(time, batch))


@TRACING
def test_an_example_of_one_step_and_one_row_freezes_neither(export):
    model = Model(
        lambda rnn, x, reset: rnn(x, reset=reset), stqla.compile(stqla.parse(ECHOES), 3, 5)
    )
    with torch.no_grad():
        exported = export(model.eval(), [torch.randn(1, 1, 3), torch.ones(1, 1).bool()], "tb tb")
    agree(exported, model, [torch.randn(400, 3, 3), torch.rand(400, 3) < 0.01])


@SLOW
@EXPORTERS
def test_numbers_that_are_nearly_0_or_1_are_kept(export):
    cell = stqla.parse("""cell Slow(x: H) -> y: H, z: scalar
        y = 0.999995 * y[t-1] + (x + 1e-9) / (abs(x) + 2e-9)
        z = 0.999995 * z[t-1] + sum(x) / (abs(sum(x)) + 1e-9)""")
    model, x = Model(lambda rnn, x: rnn(x), stqla.compile(cell, 3, 3)), torch.zeros(500, 1, 3)
    x[0] = 1
    agree(export(model.eval(), [torch.randn(8, 2, 3)], "tb"), model, [x])


@TRACING
def test_a_step_and_a_converted_cell_have_no_loop(export):
    def call(rnn, cell, x, h, c, *state):
        y, state = rnn.step(x, dict(zip(rnn.initial_state(), state, strict=True)))
        return cell(y, (h, c)), state

    def inputs(batch):
        state = map(torch.randn_like, rnn.initial_state(batch).values())
        return [torch.randn(batch, 3), *torch.randn(2, batch, 4), *state]

    rnn = zoo.build("delays", dtype=None, backend="reference")
    model = Model(call, rnn, stqla.from_torch(nn.LSTMCell(5, 4))).eval()
    exported = export(model, inputs(2), "b b b b b")
    assert ("Loop", 0) not in operators(exported.graph)
    agree(exported, model, inputs(5))


@SLOW
@EXPORTERS
@pytest.mark.parametrize("opset", [11, 13, 17, 18, None])
def test_a_converted_stack_in_any_opset(export, opset):
    theirs = nn.LSTM(3, 5, 2, bidirectional=True, dropout=0.5).eval()
    model = Model(lambda rnn, x, h, c: rnn(x, (h, c)), stqla.from_torch(theirs)).eval()
    inputs = [torch.randn(8, 2, 3), *map(torch.clone, torch.randn(2, 4, 2, 5))]
    exported = export(model, inputs, "tb .b .b", opset_version=opset)
    agree(exported, Model(model.call, theirs), [torch.randn(50, 3, 3), *torch.randn(2, 4, 3, 5)])


@pytest.mark.parametrize("dynamo", [False])  # The default exporter cannot pack a sequence.
def test_packed_sequences(export):
    def call(rnn, x, lengths):
        y, state = rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], state

    theirs = nn.GRU(3, 5, bidirectional=True)
    inputs = torch.randn(8, 2, 3), torch.tensor([3, 8])
    exported = export(Model(call, stqla.from_torch(theirs)), inputs, "tb b")
    agree(exported, Model(call, theirs), [torch.randn(30, 3, 3), torch.tensor([9, 30, 20])])


@SLOW
@EXPORTERS
def test_static_inputs_axes_and_traces(export):
    cell = stqla.parse("""cell Heads(x: (G, K), s: S static) -> y: (G, K)
        size G = 2
        size K = 3
        size S = 4
        param U, V: S -> (G, K)
        init y = tanh(V @ s)
        y = sigmoid(U @ s) * y[t-1] + x""")
    rnn = stqla.compile(cell, flatten=False)
    model = Model(lambda rnn, x, s: (rnn((x, s)), rnn.trace((x[:, 0], s[0]))), rnn).eval()
    exported = export(model, [torch.randn(8, 2, 2, 3), torch.randn(2, 4)], "tb b")
    agree(exported, model, [torch.randn(30, 5, 2, 3), torch.randn(5, 4)])


@SLOW
@EXPORTERS
def test_noise_is_fresh_at_each_step_and_a_locked_mask_at_each_reset(export, dynamo):
    cell = stqla.parse("""cell Noisy(x: H) -> y: H, kept: H
        y = normal(x, 2)
        kept = locked_dropout(x, 0.25)""")
    model = Model(lambda rnn, x, reset: rnn(x, reset=reset)[0], stqla.compile(cell, 50, 50))
    options = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    exported = export(model, [torch.ones(8, 2, 50), torch.ones(8, 2).bool()], "tb tb", **options)
    y, kept = run(
        exported, torch.ones(400, 3, 50), (torch.arange(400) % 4 == 0)[:, None].repeat(1, 3)
    )
    assert abs(y.mean() - 1) < 0.1
    assert all(abs(y.std(dim).mean() - 2) < 0.3 for dim in range(3))
    kept = kept.view(100, 4, -1)
    assert (kept == kept[:, :1]).all()
    assert (kept[1:] != kept[:-1]).any(-1).all()
    assert abs((kept == 0).float().mean() - 0.25) < 0.03


@SLOW
@EXPORTERS
@pytest.mark.parametrize("name", ["gated_deltanet", "kalman", "s4d", "mamba", "ttt_linear", "hbv"])
def test_the_exporters_optimisers_leave_a_cell_as_it_is(export, name):
    short, long = (nudged_trial(name, Shape(*n, 6), SIZES.get(name)) for n in [(8, 2), (40, 3)])
    model = Model(lambda rnn, *xs: rnn(xs), short.rnn).eval()
    axes = " ".join("b" if n in short.cell.statics else "tb" for n in short.cell.inputs)
    exported = export(model, tree_map(torch.Tensor.detach, short.inputs), axes)
    agree(exported, model, long.inputs)


FRESH = """
import {first}, {second}, torch
program = torch.export.load("rnn.pt2")
torch.onnx.export(program, (), "rnn.onnx", optimize=False)
"""


@SLOW
@pytest.mark.parametrize("order", [1, -1])
def test_a_saved_program_exports_whatever_was_imported_first(order, tmp_path, monkeypatch):
    rnn, x = stqla.compile("gru", 3, 5, num_layers=2), torch.randn(40, 2, 3)
    program = torch.export.export(rnn, (x[:8],), dynamic_shapes=[{0: Dim("time")}])
    torch.export.save(program, tmp_path / "rnn.pt2")
    first, second = ["stqla", "onnxscript.function_libs.torch_lib.ops"][::order]
    monkeypatch.setenv("PYTHONPATH", str(Path(stqla.__file__).parents[1]), prepend=os.pathsep)
    script = FRESH.format(first=first, second=second)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(run(tmp_path / "rnn.onnx", x), tree_leaves(rnn(x)))
