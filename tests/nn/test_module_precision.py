"""Half precision, long sequences and memory."""

import copy
import gc
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from stqla.targets.cpu.launcher import CpuCall
from tests.nn.zoo import build, gradients, inputs, loss


def error(actual, expected):
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return max(float((a.detach() - e.detach()).norm() / e.detach().norm()) for a, e in pairs)


@pytest.mark.parametrize("name", ["tlstm", "dense"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_half_precision_keeps_a_float32_state(name, dtype, autocast, backend):
    rnn = build(name, dtype=torch.float32 if autocast else dtype, backend=backend)
    exact, x = copy.deepcopy(rnn).double(), inputs(rnn, 6, 4)
    with torch.autocast("cpu", dtype, enabled=autocast):
        y, state = rnn(x, rnn.initial_state(4))
    assert y.dtype == dtype
    assert {entry.dtype for entry in state.values()} == {torch.float32}
    expected = exact(x.double())
    tolerance = 8 * torch.finfo(dtype).eps
    assert error((y, state), expected) < tolerance
    assert error(gradients(loss(y.float()), rnn), gradients(loss(expected[0]), exact)) < tolerance


def test_a_half_precision_sum_does_not_stall():
    rnn = stqla.compile(stqla.parse("cell Sum(x: H) -> h: H\n h = h[t-1] + x"), 2)
    y, state = rnn(torch.ones(1024, 1, 2, dtype=torch.bfloat16))
    assert (y[-1] == 1024).all()  # bfloat16 itself cannot count past 256
    assert (state["l0.h"] == 1024).all()


AVERAGE = "cell Average(x: H, a: H) -> h\n h = a * h[t-1] + (1 - a) * x"


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_rounds_no_input_that_meets_no_matrix(backend):
    rnn = stqla.compile(stqla.parse(AVERAGE), 2, backend=backend)
    with torch.autocast("cpu"):
        y, state = rnn((torch.ones(1000, 1, 2), torch.full((1000, 1, 2), 0.999)))
    torch.testing.assert_close(
        state["l0.h"], torch.full((1, 2), 1 - 0.999**1000), atol=1e-4, rtol=0
    )
    assert torch.equal(y[-1], state["l0.h"].bfloat16())


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_an_input_that_also_meets_a_matrix_is_rounded_only_there(backend):
    text = "cell Clock(time: H) -> h\n param W = 0 * identity\n h = time - time[t-1] + W @ time"
    time = 1e6 + torch.arange(5.0).view(5, 1, 1).expand(5, 1, 3)
    with torch.autocast("cpu"):
        y, _ = stqla.compile(stqla.parse(text), 3, backend=backend)(time)
    assert (y[1:] == 1).all()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtypes", [*permutations([torch.bfloat16, torch.float32, torch.half], 2)])
def test_each_input_keeps_its_own_dtype(backend, dtypes):
    rnn = stqla.compile(stqla.parse(AVERAGE), 9, backend=backend)
    given = [torch.randn(40, 2, 9), 1 - torch.rand(40, 2, 9) / 50]
    x, a = (each.to(dtype).requires_grad_() for each, dtype in zip(given, dtypes, strict=True))
    y, state = rnn((x, a))
    h = 0
    for x_t, a_t in zip(x.double(), a.double(), strict=True):
        h = a_t * h + (1 - a_t) * x_t
    assert y.dtype == x.dtype
    torch.testing.assert_close(state["l0.h"], h.float())
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, a)) for z in (state["l0.h"], h)))


def test_a_half_precision_module_takes_float32_gates():
    rnn = build("several", dtype=torch.bfloat16)
    x, dt = torch.randn(30, 2, 3).bfloat16(), torch.rand(30, 2, 1)
    _, expected = copy.deepcopy(rnn).double()((x.double(), dt.double()))
    assert error(rnn((x, dt))[1], expected) < 1e-6


def test_float64_is_not_rounded_unasked():
    with pytest.raises(ValueError, match=r"input dt to have dtype .*, but got torch\.float64"):
        build("several", dtype=None)((torch.zeros(4, 2, 3), torch.zeros(4, 2, 1).double()))


def test_autocast_leaves_float64_alone():
    rnn = build("tlstm")
    x = inputs(rnn, 3, 2)
    with torch.autocast("cpu"):
        y, _ = rnn(x)
    assert torch.equal(y, rnn(x)[0])


def test_error_over_100_000_steps_is_no_worse_than_a_plain_loops():
    text = "cell Leak(f: H, z: H) -> h: H\n h = f * h[t-1] + (1 - f) * z"
    f, z = 1 - 1e-4 * torch.rand(100_000, 1, 16), 1 + torch.randn(100_000, 1, 16)

    def loop(f, z):
        h, added = np.zeros_like(z), (1 - f) * z
        for t in range(len(z)):
            h[t] = f[t] * h[t - 1] + added[t]
        return torch.from_numpy(h)

    exact = loop(f.double().numpy(), z.double().numpy())
    ours, _ = stqla.compile(stqla.parse(text), 16)((f, z))
    # The two round differently, and so their errors are two draws of the same size.
    assert error(ours, exact) < 1.5 * error(loop(f.numpy(), z.numpy()), exact)


def test_a_detached_streaming_loop_holds_no_more_tensors_as_it_goes():
    rnn, state, counts = build("delays"), None, []
    for _ in range(2):
        for _ in range(20):
            y, state = rnn(inputs(rnn, 50, 2), state)
            loss(y).backward()
            state = tree_map(torch.Tensor.detach, state)
        counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert counts[1] <= counts[0]
    # An entry that was a view of the sequence would keep all of it alive.
    assert all(entry.untyped_storage().nbytes() == entry.nbytes for entry in state.values())


def saved_bytes(rnn, x, **autocast):
    found = []
    hooks = torch.autograd.graph.saved_tensors_hooks(found.append, lambda _: None)
    with hooks, torch.autocast("cpu", **autocast):
        rnn(x)
    return sum(tensor.nbytes for tensor in found if tensor.dtype is torch.uint8)


@pytest.mark.parametrize(("name", "share"), [("tlstm", 0.55), ("lstm", 0.6)])
def test_products_are_saved_in_half_precision(name, share):
    rnn, x = stqla.compile(name, 32, 32), torch.randn(400, 2, 32)
    assert 0 < saved_bytes(rnn, x) < share * saved_bytes(rnn, x, enabled=False)


@pytest.mark.parametrize(
    "result",
    [
        "amax(z, H) + 0 * z",
        "softmax(z)",
        "relu(z - 1000)",
        "sin(z)",
        "layernorm(z)",
        "tanh(z - mean(z))",
        "(z - 998) ** 0.5",
        "log(z - 998)",
    ],
)
def test_backward_reads_exact_products_where_rounding_would_mislead_it(result):
    """bfloat16 would round all of z to 1000."""
    cell = stqla.parse(f"cell F(x: X) -> y: H\n param W\n z = W @ x\n y = {result}")
    rnn, x = stqla.compile(cell, 2, 4), torch.ones(1, 1, 2, requires_grad=True)
    (weight,) = rnn.parameters()
    weight.data = torch.tensor([[1000, -0.5], [1000, 0.25], [1000, 1], [1000, -1]])
    seed = torch.tensor([[[1.0, 2, -1, 3]]])
    (expected,) = torch.autograd.grad(rnn(x)[0], weight, seed)
    with torch.autocast("cpu"):
        (found,) = torch.autograd.grad(rnn(x)[0], weight, seed)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)


def test_inference_saves_nothing(monkeypatch):
    saved, launch = [], CpuCall.launch

    def spy(call, tensors):
        saved.append(any(tensor.dtype is torch.uint8 for tensor in tensors))
        launch(call, tensors)

    monkeypatch.setattr(CpuCall, "launch", spy)
    rnn = build("tlstm")
    x = inputs(rnn, 4, 2)
    rnn(x)
    with torch.no_grad():
        rnn(x)
    with torch.inference_mode():
        rnn(x)
    rnn.requires_grad_(False)(x)
    assert saved == [True, False, False, False]


def test_a_product_beyond_the_range_of_float16_keeps_its_gradient():
    rnn = stqla.compile(stqla.parse("cell C(x) -> y\nparam W, g\ny = g * (W @ x) / 1000"), 2, 1)
    rnn.load_state_dict({"l0.W": torch.full((1, 2), 256.0), "l0.g": torch.ones(1)})
    with torch.autocast("cpu", torch.float16):
        y, _ = rnn(torch.full((1, 1, 2), 250.0))
    y.sum().backward()
    assert y.item() == 128 and rnn.l0.g.grad.item() == pytest.approx(128)
