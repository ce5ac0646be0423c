"""Compiled modules on the GPU, as users run them."""

import pytest
import torch

import stqla
from stqla import catalog
from stqla.measure import Shape, Trial, compare_with_float64
from stqla.runtime.cuda import forcing
from tests.kernels.harness import assert_close

gpu = pytest.mark.gpu
CELLS = ["qrnn", "lstm"]
ECHO = "cell C(x: H) -> h\n param a\n h = sigmoid(a) * h[t-1] + x"


def train(module, x, **options):
    """The output, and the gradients of a loss that weighs every entry differently."""
    x = x.detach().requires_grad_()
    y, state = module(x, **options)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3
    loss = (y * weights).sum() + sum(entry.sum() for entry in state.values())
    return [y.detach(), *torch.autograd.grad(loss, [x, *module.parameters()])]


def pair(cell, width, device, **options):
    """A module, and its reference in float64 on the CPU."""
    module = stqla.compile(cell, width, width, **options)
    exact = stqla.compile(cell, width, width, backend="reference", **options).double()
    exact.load_state_dict(module.state_dict())
    return module.to(device), exact


def assert_all_close(got, expected, dtype=torch.float32):
    for i, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert_close(a, b, dtype, f"result {i}")


def assert_identical(got, expected):
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("cell", CELLS)
def test_stacks_in_both_directions_with_lengths_and_resets(device, cell):
    module, exact = pair(cell, 6, device, bidirectional=True, batch_first=True)
    x, lengths, reset = torch.randn(3, 40, 6), torch.tensor([40, 0, 17]), torch.rand(3, 40) < 0.1
    expected = train(exact, x.double(), lengths=lengths, reset=reset)
    with forcing(split=True):
        got = train(module, x.to(device), lengths=lengths, reset=reset.to(device))
    assert_all_close(got, expected)


@pytest.mark.parametrize("cell", CELLS)
def test_autocast(device, cell):
    module, exact = pair(cell, 10, device)
    x = torch.randn(30, 2, 10)
    with torch.autocast(device, torch.bfloat16):
        got = train(module, x.to(device))
    assert got[0].dtype is torch.bfloat16
    assert_all_close(got, train(exact, x.double()), torch.bfloat16)


@pytest.mark.parametrize("split", [False, True])
def test_results_repeat_bit_for_bit(device, split):
    module = stqla.compile("qrnn", 6, 6, device=device)
    x = torch.randn((40, 3, 6) if device == "cpu" else (2000, 300, 6), device=device)
    with forcing(split):
        assert_identical(train(module, x), train(module, x))


@gpu
@pytest.mark.parametrize("name", catalog.names())
def test_the_catalog(name):
    trial = Trial(stqla.load(name), Shape(70, 9, 48), device="cuda")
    for split in (False, True):
        with forcing(split):
            accuracies = compare_with_float64(trial)
        assert all(each.good and each.finite for each in accuracies.values()), accuracies


def test_steps_agree_with_the_whole(device):
    module, x = stqla.compile("qrnn", 6, 6, device=device), torch.randn(5, 2, 6, device=device)
    state, ys = None, []
    with torch.no_grad():
        for x_t in x:
            y, state = module.step(x_t, state)
            ys.append(y)
        torch.testing.assert_close(torch.stack(ys), module(x)[0])


@gpu
@pytest.mark.parametrize("cell", [*CELLS, "long delay"])
def test_a_graph_replays_forward_and_backward(cell):
    text = "cell C(x: H) -> h\n param a\n h = a * h[t-130] + x"  # whose fields need a table
    module = stqla.compile(stqla.parse(text) if cell == "long delay" else cell, 64, 64).cuda()
    x, side = torch.randn(600, 2, 64, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(module, x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = train(module, x)
    for _ in range(2):
        x.normal_()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(0.9)
        graph.replay()
        assert_all_close(captured, [t.double().cpu() for t in train(module, x)])


@gpu
@pytest.mark.parametrize("cell", CELLS)
def test_work_stays_in_order_on_a_side_stream(cell):
    module, exact = pair(cell, 32, "cuda")
    values, x = torch.randn(300, 4, 32, device="cuda"), torch.zeros(300, 4, 32, device="cuda")
    train(module, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would read zeros meanwhile.
        got = train(module, x.copy_(values))
    torch.cuda.synchronize()
    assert_all_close(got, train(exact, values.double().cpu()))


@gpu
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("lengths_on", [None, "cpu", "cuda"])
def test_nothing_waits_for_the_device(cell, lengths_on):
    module, x = stqla.compile(cell, 32, 32).cuda(), torch.randn(20, 4, 32, device="cuda")
    lengths = lengths_on and torch.tensor([20, 3, 0, 7], device=lengths_on)
    train(module, x, lengths=lengths)
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    train(module, x, lengths=lengths)
    assert not slept.query()


@gpu
def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = torch.randn(300, 4, 32)
    for device in ("cuda:1", "cuda:0"):
        module, exact = pair("qrnn", 32, device)
        assert_all_close(train(module, x.to(device)), train(exact, x.double()))
        assert torch.cuda.current_device() == 0


@gpu
def test_torch_compile():
    module, x = stqla.compile("qrnn", 32, 32).cuda(), torch.randn(50, 4, 32, device="cuda")
    traced = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_all_close(train(traced, x), [t.double().cpu() for t in train(module, x)])


@gpu
@pytest.mark.parametrize("cell", CELLS)
def test_a_batch_above_65535(cell):
    module, exact = pair(cell, 4, "cuda")
    x = torch.randn(3, 70_001, 4)
    assert_all_close(train(module.double(), x.double().cuda()), train(exact, x.double()))


@gpu
@pytest.mark.parametrize("shape", [(4100, 1024, 512), (2**22 + 5, 1, 512)])
def test_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 30 << 30:
        pytest.skip("needs 30 GiB")
    module = stqla.compile(stqla.parse(ECHO), 512, 512, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda").requires_grad_()
    y, _ = module(x)
    (grad,) = torch.autograd.grad(y, x, x.detach())
    # The state halves at about every step, so the last steps depend on little before them.
    tail = x.detach()[-200:, -1:].double().cpu().requires_grad_()
    exact = stqla.compile(stqla.parse(ECHO), 512, 512, backend="reference").double()
    exact.load_state_dict(module.state_dict())
    expected, _ = exact(tail)
    (expected_grad,) = torch.autograd.grad(expected, tail, tail.detach())
    assert_close(y[-100:, -1:], expected[-100:], torch.bfloat16, "the output")
    assert_close(grad[-200:, -1:], expected_grad, torch.bfloat16, "the gradient")


@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_factors_of_products_are_rounded(device, autocast):
    text = "cell C(x: H, a: H) -> h\n param W = identity\n h = a * h[t-1] + (1 - a) * W @ x"
    rnn = stqla.compile(stqla.parse(text), 4, dtype=None if autocast else torch.bfloat16)
    x, a = torch.ones(1000, 1, 4, dtype=torch.bfloat16), torch.full((1000, 1, 4), 0.999)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        _, state = rnn.to(device)((x.to(device), a.to(device)))
    assert_close(
        state["l0.h"], torch.full((1, 4), 1 - a[0, 0, 0].double() ** 1000), torch.float32, "h"
    )


def test_lengths_out_of_range_that_cannot_be_checked_are_clamped(device, monkeypatch):
    monkeypatch.setattr("stqla.nn.padding.is_readable", lambda tensor: False)
    cell = stqla.parse("cell C(x: H) -> h\n h = x + h[t-6]")
    module, exact = pair(cell, 3, device, bidirectional=True)
    x, lengths = torch.randn(9, 2, 3), torch.tensor([2**40, -7])
    got = train(module, x.to(device), lengths=lengths.to(device))
    assert_all_close(got, train(exact, x.double(), lengths=[9, 0]))
