"""Linear memories in chunks, against the loop in float64. Each test runs on the host and any GPU.

On the host, Triton's interpreter takes the chunks, and NVRTC's PTX the rest of the layer.
"""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import stqla
from stqla.runtime.cuda import forcing
from stqla.targets.triton import jit
from stqla.targets.triton.launcher import ChunkKernels
from stqla.targets.triton.runner import MemoryRunner
from tests.cuda.cases import DTYPES
from tests.cuda.interpreter import interpreting, kernels_run
from tests.cuda.memories import AWKWARD, STRUCTURES, both, inputs, memory, worst_error
from tests.kernels.harness import TOLERANCE, Subject, compare

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
WAYS = ["batched", "triton"]
CATALOG = ["gla", "mamba2", "mlstm", "deltanet", "gated_deltanet", "kda", "rwkv7", "deltaproduct"]
slow = pytest.mark.slow


@pytest.fixture
def launched(device, request):
    yield from kernels_run(device, request)


@pytest.fixture
def alarms(launched):
    """The rows that each run of chunks left to the steps, which would hide any fault of theirs."""
    found, run = [], MemoryRunner.run

    def noted(self, places, call, way):
        run(self, places, call, way)
        found.append(call.alarms.nonzero().flatten().tolist())

    with patch.object(MemoryRunner, "run", noted):
        yield found


def agree(subject, given, way, device, dtype=F32, reverse=False, window=None):
    with forcing(memories=way, window=window):
        return worst_error(both(subject, given, reverse, device)) <= TOLERANCE[dtype]


def test_the_gated_delta_rule_each_way(device, alarms):
    subject = memory("gated_deltanet", 16, 17, heads=1, **MASKED)
    given = inputs(subject, 70, 1, F32) | {"lengths": torch.tensor([67])}
    assert all(agree(subject, given, way, device, reverse=True) for way in ["steps", *WAYS])
    assert alarms == [[]] * 4


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STRUCTURES | AWKWARD)
def test_odd_sizes_with_lengths_and_resets_in_reverse(device, alarms, name, way):
    subject = memory(name, 20, 18, **MASKED)
    given = inputs(subject, 75, 2, F32) | {"lengths": torch.tensor([75, 41])}
    assert agree(subject, given, way, device, reverse=True)
    assert alarms == [[], []]


@slow
@pytest.mark.parametrize(
    ("name", "keys", "columns", "dtype"),
    [
        *((name, 72, 80, BF16) for name in STRUCTURES),
        ("gated_deltanet", 256, 16, F32),
        ("gated_deltanet", 16, 256, F16),
        ("deltaproduct", 128, 128, F32),
        ("kda", 64, 64, F16),
    ],
    ids=str,
)
def test_several_blocks_in_each_dtype(device, alarms, name, keys, columns, dtype):
    subject = memory(name, keys, columns, heads=1 + (name == "mamba2"))
    assert agree(subject, inputs(subject, 70, 1, dtype), "triton", device, dtype)
    assert alarms == [[], []]


@slow
@pytest.mark.parametrize("name", STRUCTURES)
def test_float64_a_window_at_a_time(device, alarms, name):
    subject = memory(name, 16, 16, **MASKED)
    for reverse in (False, True):
        assert agree(subject, inputs(subject, 150, 2, F64), "batched", device, F64, reverse, 64)
    assert alarms == [[]] * 12


@slow
@pytest.mark.parametrize(("way", "dtype"), [("batched", F32), ("triton", BF16)], ids=str)
@pytest.mark.parametrize("name", CATALOG)
def test_whole_layers(device, alarms, name, way, dtype):
    subject = Subject(stqla.load(name), 8, 16)
    with forcing(memories=way):
        compare(subject, 70, 1, dtype, device=device)
    assert alarms == [[]] * 3


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wanted", [[0], [2], [4], [5]], ids=str)
def test_one_gradient_alone(device, alarms, wanted, way):
    subject = memory("gated_deltanet", 16, 16, heads=1)
    given = [*inputs(subject, 70, 1, F32).values()]
    with forcing(memories=way):
        compare(subject, 70, 1, F32, wanted=wanted, arguments=given, device=device)
    assert alarms == [[]] * 3


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_gates_of_zero_below_zero_and_above_one(device, alarms, name, way):
    subject = memory(name, 16, 16, heads=1)
    given = inputs(subject, 100, 1, F32)
    gate = given["a" if "a" in given else "g"]
    gate[::3] *= -1
    gate[5::4] *= 1.2
    gate[40], gate[64], gate[90] = 0, 0, 1e-30
    assert agree(subject, given, way, device)
    assert alarms == [[], []]


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_infinities_and_nans_go_where_steps_put_them(device, alarms, name, way):
    subject = memory(name, 16, 16, heads=1, reset=True)
    given = inputs(subject, 100, 4, F32)
    gate, reset = given["a" if "a" in given else "g"], given["reset"].zero_()
    given["v"][30, 0, 3], reset[50, 0] = torch.nan, True
    given["v"][70, 1, 5], reset[80, 1] = torch.inf, True
    # The gates' product overflows, while the state is 0.
    gate[:8, 2], given["v"][:8, 2], given["S"][2] = 1e10, 0, 0
    if "u" in given:
        given["u"][:8, 2] = 0
    with forcing(memories="steps"):
        torch.manual_seed(1)
        stepped = both(subject, given, device=device)
    with forcing(memories=way):
        torch.manual_seed(1)
        chunked = both(subject, given, device=device)
    assert alarms == [[0, 1, 2]] * 2
    for (got, _), (expected, _) in zip(chunked, stepped, strict=True):
        torch.testing.assert_close(got, expected, equal_nan=True, atol=1e-4, rtol=1e-4)
    y, exact = chunked[0]
    assert y[:30, :2].isfinite().all() and y[80:, :2].isfinite().all()
    assert not y[30, 0].isfinite().all()
    torch.testing.assert_close(y[:, [0, 3]], exact[:, [0, 3]], equal_nan=True, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize(("dtype", "beta", "bound"), [(F32, 1.99, 2e-4), (BF16, 1.9, 0.1)], ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["gated_deltanet", "kda", "rwkv7", "deltaproduct"])
def test_repeated_keys(device, alarms, name, way, dtype, beta, bound):
    subject = memory(name, 64, 16, heads=1)
    given = inputs(subject, 256, 1, dtype)
    for key in given.keys() & {"k", "p"}:
        given[key][:] = given["k"][0].clone()
    given["a" if "a" in given else "g"].fill_(1), given["b"].fill_(beta)
    with forcing(memories=way):
        error = worst_error(both(subject, given, device=device))
    print(name, way, dtype, error)
    assert error < bound and alarms == [[], []]


@slow
def test_a_module_with_no_state_and_its_batch_first(device, alarms):
    rnn = stqla.compile("deltanet", 5, 16, batch_first=True, bidirectional=True, device=device)
    loop = stqla.compile(
        "deltanet", 5, 16, batch_first=True, bidirectional=True, backend="reference"
    )
    loop.load_state_dict(rnn.state_dict())
    x = torch.randn(2, 20, 5)
    torch.testing.assert_close(rnn(x.to(device))[0].cpu(), loop(x)[0], atol=1e-4, rtol=0)
    assert alarms == [[], []]
    rnn(x[:, :16].to(device))
    assert len(alarms) == 2, "a short call takes steps"


@slow
@pytest.mark.parametrize("name", ["kda", "deltaproduct"])
def test_lean_kernels_are_right(device, alarms, name):
    """The interpreter never spills, and so would take only the first."""
    subject, fitted = memory(name, 20, 40, heads=1), ChunkKernels.fitted

    def leanest(kernels, cuts, build):
        lean = [cut for cut in cuts if "given >> 1" in cut.text or "disable_licm" in cut.text]
        return fitted(kernels, (lean or cuts)[-1:], build)

    with patch.object(ChunkKernels, "fitted", leanest):
        assert agree(subject, inputs(subject, 20, 1, F32), "triton", device)
    assert alarms == [[], []]


@slow
@pytest.mark.parametrize("fault", ["wrong", "raises", None])
def test_kernels_are_trusted_only_after_they_agree(driver, fault):
    driver.has_triton, driver.stream = True, 77
    subject = memory("gated_deltanet", 16, 16, heads=1)
    given, real = inputs(subject, 20, 1, F32), jit.functions.__wrapped__
    assert "gate * next_gate" in jit.PRELUDE

    def broken(text):
        if fault == "raises":
            raise OSError("no assembler")
        return real(text.replace("gate * next_gate", "gate") if fault else text)

    warning = {"wrong": "other results", "raises": "no assembler"}.get(fault)
    with interpreting() as launched, patch.object(jit.functions, "__wrapped__", broken):
        with pytest.warns(UserWarning, match=warning) if fault else nullcontext():
            assert agree(subject, given, None, "cpu")
        at_first = len(launched)
        assert agree(subject, given, None, "cpu")
    assert len(launched) - at_first == (0 if fault else at_first / 2)
    assert all(launch.stream == 77 for launch in launched)


@slow
@pytest.mark.filterwarnings("error:stqla runs")
@pytest.mark.parametrize("name", ["mamba2", "deltaproduct", "kda", "scaled gate"])
def test_right_kernels_pass_in_bfloat16(device, alarms, name):
    subject = memory(name, 16, 16, heads=1, **MASKED)
    assert agree(subject, inputs(subject, 20, 1, BF16), None, device, BF16)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:stqla runs")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", STRUCTURES)
def test_real_head_sizes_in_a_graph(name, dtype):
    subject = memory(name, 128, 128, heads=3)
    given = inputs(subject, 300, 2, dtype)
    assert agree(subject, given, None, "cuda", dtype)
    tensors, graph = [x.cuda() for x in given.values()], torch.cuda.CUDAGraph()
    subject(tensors)
    with torch.cuda.graph(graph):
        y, *_ = subject(tensors)
    tensors[2][200, 1, 0] = torch.nan
    graph.replay()
    torch.testing.assert_close(y, subject(tensors)[0], equal_nan=True, atol=0, rtol=0)
    assert y[:200].isfinite().all() and y[:, 0].isfinite().all()
