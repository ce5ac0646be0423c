"""Launches that native code makes, and single steps, which need nothing else."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import stqla
from stqla.targets.cuda import direct
from stqla.targets.cuda.device import Device
from stqla.targets.cuda.printer import PRELUDE
from stqla.targets.cuda.script import STEP, Launch, Script, bases_of, within
from tests.cuda.cases import DTYPES, subject
from tests.cuda.driver import ILLEGAL_ADDRESS
from tests.kernels.harness import compare

# It appends a number to a list whose first entry is its length.
APPEND = """extern "C" __global__ void append(const Fields<2> fields) {
  Int* list = global<Int>(fields.at[0]);
  if (!threadIdx.x) list[++list[0]] = fields.at[1];
}"""


def bases(memories):
    return bases_of(*(memory.data_ptr() for memory in memories))


def appending(*numbers, device="cpu"):
    gpu = Device(torch.device("cuda", 0))
    function = gpu.functions(PRELUDE + APPEND, ["append"])["append"]
    script = Script(gpu, [Launch(function, (1, 1), [within(1, 8), n]) for n in numbers])
    memories = [torch.zeros(20, dtype=torch.int64, device=device) for _ in range(2)]
    return script, memories


@pytest.mark.parametrize("steps", [range(3), range(2**40, 2**40 - 4, -2), range(0)], ids=str)
def test_each_step_makes_all_the_launches_in_order(device, steps):
    script, memories = appending(STEP, -7, STEP._replace(offset=5), device=device)
    script(bases(memories), steps)
    expected = [n for step in steps for n in (step, -7, step + 5)]
    assert memories[1][1 : 2 + len(expected)].tolist() == [len(expected), *expected]


def test_no_python_runs_between_steps(driver):
    (script, memories), counts = appending(STEP), []
    driver.executes = False
    for steps in (1, 50):
        seen = []
        sys.setprofile(lambda frame, *_, seen=seen: seen.append(frame.f_globals["__name__"]))
        script(bases(memories), range(steps))
        sys.setprofile(None)
        counts.append(sum(name.startswith("stqla.") for name in seen))
    assert len(driver.launches) == 51 and counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("failing", "calls"), [("cuCtxPushCurrent", 1), ("cuLaunchKernel", 3), ("cuCtxPopCurrent", 6)]
)
def test_nothing_is_launched_after_a_failure(driver, failing, calls):
    script, memories = appending(1, 2)
    driver.calls, driver.failures = [], {failing: ILLEGAL_ADDRESS}
    with pytest.raises(RuntimeError, match=r"a launch failed on cuda:0 .*ILLEGAL_ADDRESS"):
        script(bases(memories), range(2))
    assert len(driver.calls) == calls and bool(driver.contexts) == (failing == "cuCtxPopCurrent")


def test_a_grid_is_never_cut_short(driver):
    gpu = Device(torch.device("cuda", 0))
    function = gpu.functions(PRELUDE + APPEND, ["append"])["append"]
    with pytest.raises(ValueError, match="too large"):
        Script(gpu, [Launch(function, (2**32 + 1, 1), [])])


@pytest.mark.gpu
def test_a_graph_replays_a_script():
    (script, memories), graph = appending(STEP, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        script(bases(memories), range(3))
    graph.replay()
    graph.replay()
    assert memories[1][1:8].tolist() == [6, 0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("name", ["tlstm", "lstm"])
@pytest.mark.parametrize("batch", [1, 100_000])
def test_a_step_packs_no_weights(driver, name, batch):
    driver.executes = False
    with torch.no_grad():
        stqla.compile(name, 16, 16).step(torch.zeros(batch, 16))
    names = {launch.name.rstrip("0123456789") for launch in driver.launches}
    assert "forward_pack" not in names and ("product" in names) == (batch == 1)
    assert driver.calls[::-1].index("cuCtxPushCurrent") > len(driver.launches) or batch > 1


def test_a_step_sees_weights_that_changed_unseen(device):
    rnn, x = stqla.compile("mingru", 5, 37, device=device), torch.randn(5, 5, device=device)
    loop = stqla.compile("mingru", 5, 37, backend="reference", device=device)
    with torch.no_grad():
        for _ in range(2):
            for mine, theirs in zip(rnn.parameters(), loop.parameters(), strict=True):
                mine.data.copy_(theirs.normal_())
            torch.testing.assert_close(rnn.step(x), loop.step(x))


@pytest.mark.parametrize("longest", [0, 100], ids=["library", "own"])
def test_partial_gradients_are_added_up_either_way(device, longest):
    with patch.object(direct, "SHORT_SUM", longest):
        compare(subject("mingru", 5), 2, 37, torch.float32, False, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["tlstm", "gru", "norm in a dense loop", "slstm"])
def test_one_step_with_its_gradients(device, name, dtype, small):
    each = subject(name, 40)
    with nullcontext() if small else patch.multiple(direct, FEW_ROWS=0, SMALL_PRODUCT=0):
        for reverse in (False, True):
            compare(each, 1, 5, dtype, reverse, device=device)
