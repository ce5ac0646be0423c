"""torch.compile, torch.export, and the custom ops that they record."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim

import stqla
from stqla.runtime import ops
from stqla.runtime.keys import key_for
from stqla.runtime.routine import Mode
from tests.kernels.harness import Subject, leaves
from tests.nn.zoo import build, cell, close, gradients, inputs, loss


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch.compiler.reset()


def test_one_graph_serves_every_length_with_every_option():
    rnn = build("delays", bidirectional=True, batch_first=True)
    compiled = torch.compile(rnn, fullgraph=True, dynamic=True, backend="aot_eager")
    for time, stance in [(7, "default"), (130, "fail_on_recompile")]:
        state = {"l0.h": torch.randn(4, 2, 5).double().requires_grad_()}
        x = inputs(rnn, 4, time, grad=True)
        call = (x, state, torch.tensor([time, 0, 3, 1]), torch.rand(4, time) < 0.2)
        with torch.compiler.set_stance(stance):
            found = compiled(*call)
        expected = rnn(*call)
        close(found, expected)
        close(gradients(loss(found), rnn, x, state), gradients(loss(expected), rnn, x, state))


@pytest.mark.slow
def test_inductor_trains_through_the_ops():
    rnn = build("heads")
    x = inputs(rnn, 5, 2, grad=True)
    # With a cold cache, probing for vector instructions and precompiling headers take most time.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    found, expected = torch.compile(rnn, fullgraph=True, options=quick)(x), rnn(x)
    close(found, expected)
    close(gradients(loss(found), rnn, x), gradients(loss(expected), rnn, x))


def test_a_change_to_the_source_renames_the_cached_graphs(monkeypatch):
    rnn, graphs = build("tlstm"), []
    routine, x = rnn.l0._routine, inputs(rnn, 3, 2)
    key = key_for(routine, Mode())

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for source in (routine.build, routine.build, "another"):
        torch.compiler.reset()
        monkeypatch.setattr(routine, "build", source)
        torch.compile(rnn, fullgraph=True, backend=backend)(x)
    assert graphs[0] == graphs[1] != graphs[2]
    assert key_for(routine, Mode()) != key


@pytest.mark.parametrize("frozen", [False, True])
def test_a_compiled_function_keeps_its_tangents(frozen):
    rnn = build("tlstm").requires_grad_(not frozen)
    x = inputs(rnn, 3, 2)

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(rnn(forward_ad.make_dual(x, x))[0]).tangent

    differences = (rnn(x * (1 + 1e-6))[0] - rnn(x * (1 - 1e-6))[0]) / 2e-6
    found = torch.compile(tangent, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(found, differences, atol=1e-8, rtol=0)


def test_a_vmap_compiles():
    rnn = build("tlstm")
    x = inputs(rnn, 3, 2)
    mapped = torch.vmap(lambda row: rnn(row)[0], in_dims=1, out_dims=1)
    close(torch.compile(mapped, fullgraph=True, backend="aot_eager")(x), rnn(x)[0])


def test_a_compiled_module_names_a_wrong_shape():
    rnn = build("tlstm")
    with pytest.raises(ValueError, match=r"^expected input x to have shape"):
        torch.compile(rnn, backend="aot_eager")(inputs(rnn, 3, 2)[..., 1:])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_step_compiles_under_autocast(backend):
    rnn = build("several", backend=backend, dtype=None)
    x = inputs(rnn, 2)
    with torch.autocast("cpu"):
        found = torch.compile(rnn.step, fullgraph=True, backend="eager")(x)
        close(found, rnn.step(x))


FRESH = """
import stqla, torch
x, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("rnn.pt2").module()(x), expected)
"""


@pytest.mark.slow
def test_an_export_runs_at_another_length_in_a_fresh_process(tmp_path, monkeypatch):
    rnn = build("delays")
    shapes = [{0: Dim("time"), 1: Dim("batch")}]
    program = torch.export.export(rnn, (inputs(rnn, 7, 2),), dynamic_shapes=shapes)
    assert "stqla.forward" in str(program.graph)
    x = inputs(rnn, 130, 3)
    close(gradients(loss(program.module()(x)), program), gradients(loss(rnn(x)), rnn))

    torch.export.save(program, tmp_path / "rnn.pt2")
    torch.save((x, rnn(x)), tmp_path / "case.pt")
    monkeypatch.setenv("PYTHONPATH", str(Path(stqla.__file__).parents[1]))
    subprocess.run([sys.executable, "-c", FRESH], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_jit_trace_records_the_op_and_not_its_results():
    rnn = build("tlstm")
    traced, x = torch.jit.trace(rnn, inputs(rnn, 4, 2), strict=False), inputs(rnn, 9, 3)
    close(traced(x), rnn(x))


def op_call(time=3):
    """A routine's name, and arguments that fit it."""
    subject = Subject(cell("tlstm"), 3, 5)
    return key_for(subject.routine, subject.mode), leaves(subject.arguments(time, 2, torch.float32))


def test_the_ops_pass_opcheck():
    key, tensors = op_call()
    torch.library.opcheck(ops.forward, (tensors, key, False, False))
    # The saved bytes have gaps that nothing writes, so two runs cannot be compared byte by byte.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.forward, (tensors, key, True, True), test_utils=checks)

    tensors = [tensor.detach() for tensor in tensors]
    *results, saved = ops.forward(tensors, key, False, True)
    grads = [torch.randn_like(results[0]), None, torch.randn_like(results[2])]
    wanted = [position % 3 != 1 for position in range(len(tensors))]
    torch.library.opcheck(ops.backward, (tensors, saved, grads, key, False, wanted))


def test_the_ops_take_an_empty_sequence():
    key, tensors = op_call(time=0)
    y, *finals, _ = ops.forward(tensors, key, False, True)
    close(finals, tensors[-2:])
    grads = torch.autograd.grad(y.sum() + finals[1].sum(), tensors)
    assert [float(grad.sum()) for grad in grads] == [0] * (len(tensors) - 1) + [finals[1].numel()]


def test_the_ops_check_their_arguments():
    key, tensors = op_call()
    *results, saved = ops.forward(tensors, key, False, True)
    wanted = [True] * len(tensors)
    for position, tensor in enumerate(tensors):
        for bad in (tensor[..., :2], tensor.double()):
            spoiled = [*tensors[:position], bad, *tensors[position + 1 :]]
            with pytest.raises(ValueError, match="expected"):
                ops.forward(spoiled, key, False, True)
            with pytest.raises(ValueError, match="expected"):
                ops.backward(spoiled, saved, results, key, False, wanted)
    with pytest.raises(ValueError, match="tensors"):
        ops.forward(tensors[:-1], key, False, True)
    with pytest.raises(ValueError, match="does not name"):
        ops.forward(tensors, "tlstm", False, True)
    with pytest.raises(ValueError, match="saved bytes"):
        ops.backward(tensors, saved[1:], results, key, False, wanted)
    with pytest.raises(ValueError, match="a gradient"):
        ops.backward(tensors, saved, [results[0][1:], *results[1:]], key, False, wanted)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.forward([x, *tensors[1:]], key, False, False)[0],
                       (tensors[0],), (tensors[0],))  # fmt: skip
