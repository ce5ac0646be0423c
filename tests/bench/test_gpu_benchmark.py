"""The GPU's suites on the CPU, with stand-ins for their clock and for their peers."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.peers import gpu_memories, gpu_scans, gpu_slstm
from benchmarks.processes import WorkerError
from benchmarks.runner import RunOptions, grid, tabulate
from benchmarks.suites import gpu
from benchmarks.table import SUITES
from stqla.measure import Shape

DRY, SMALL = RunOptions(tiny=True), Shape(4, 1, 32)


@pytest.fixture(autouse=True)
def every_work_takes_a_millisecond(monkeypatch):
    monkeypatch.setattr(gpu, "race", lambda run, works: dict.fromkeys(works, 1.0))
    monkeypatch.setattr(gpu, "_given_up", {})


def verdicts(results):
    return [target["met"] for target in results.targets]


def answered(monkeypatch, suite, first, others):
    """The results of two cases with two peers, which give those answers or raise them."""
    answers = {"first": iter(first), "other": iter(others)}

    def call(function, name, *_, limit):
        if isinstance(answer := next(answers[name]), Exception):
            raise answer
        return answer

    def measure(run, n):
        sides = SimpleNamespace(ours=None, variants=dict, peers=[*answers])
        return gpu.against_libraries(lambda device: sides, run)

    monkeypatch.setattr(gpu, "_workers", defaultdict(lambda: SimpleNamespace(call=call)))
    return tabulate(replace(SUITES[suite], cases=grid(n=[0, 1]), measure=measure), DRY)


@pytest.mark.parametrize(
    ("first", "others", "met", "speedups"),
    [
        ([3.0, 3.0], 5.0, "yes", [3, 3]),
        ([1.5, 1.5], 5.0, "**no**", [1.5, 1.5]),
        ([WorkerError("exit status 9"), 3.0], 5.0, "not measured", [None, 3]),
        (["has other gradients"] * 2, 5.0, "not measured", [None, None]),
        ([WorkerError("exit status 1")] * 2, 1.5, "**no**", [None, None]),
        # These two are not asked again.
        ([TimeoutError("out of time"), 3.0], 5.0, "not measured", [None, None]),
        ([WorkerError("ModuleNotFoundError: fla"), 3.0], 5.0, "not measured", [None, None]),
    ],
)
def test_a_target_is_met_only_against_every_peer(monkeypatch, first, others, met, speedups):
    results = answered(monkeypatch, "scans", first, [others] * 2)
    assert verdicts(results) == [met]
    assert [row.get("speed-up") for row in results.rows] == speedups
    assert ("first" in "".join(results.notes)) == (None in speedups)


@pytest.mark.parametrize(
    ("suite", "answers", "met"),
    [
        ("blocks", [1.3, 2.0], "yes"),
        ("blocks", [1.4, 1.4], "**no**"),
        ("blocks", ["has other gradients", 9.0], "not measured"),
        ("recurrences", [0.9, 1.9], "**no**"),
        ("mamba", [1.0, 1.0], "yes"),
    ],
)
def test_the_targets_of_linear_memories(monkeypatch, suite, answers, met):
    assert verdicts(answered(monkeypatch, suite, answers, [99.0] * 2)) == [met]


def test_a_target_is_not_met_when_cases_were_left_out():
    results = tabulate(SUITES["scans"], DRY, seconds=-1)
    assert verdicts(results) == ["not measured"] and "Out of time: 2 cases" in results.notes[0]


@pytest.mark.parametrize(
    ("slower", "met"), [(2.0, ["yes", "yes"]), (1.5, ["**no**", "yes"]), (0.9, ["**no**"] * 2)]
)
def test_cudnn_is_to_be_beaten_by_more_in_narrow_layers(monkeypatch, slower, met):
    monkeypatch.setattr(gpu, "race", lambda *_: {"stqla": 1.0, "cuDNN": slower})
    run = replace(DRY, cells=["gru"], shapes=[Shape(2, 2, 128), Shape(2, 2, 256)])
    assert verdicts(tabulate(SUITES["cudnn"], run)) == met


def linear_scan(gates, inputs, time):
    states = [0]
    for gate, x in zip(gates.unbind(time), inputs.unbind(time), strict=True):
        states.append(gate * states[-1] + x)
    return torch.stack(states[1:], time)


@pytest.mark.parametrize(
    ("name", "function", "agrees"),
    [
        # These follow the peers' own documentation of their arguments and layouts.
        ("accelerated-scan warp", lambda gates, tokens: linear_scan(gates, tokens, 2), True),
        ("HGRN chunk", lambda x, g: (linear_scan(g.exp(), x, 1), None), True),
        ("HGRN chunk", lambda x, g: (linear_scan(g.exp().detach(), x, 1), None), False),
    ],
)
def test_a_peer_is_timed_only_if_it_computes_the_cell(monkeypatch, name, function, agrees):
    monkeypatch.setattr(gpu_scans, "imported", lambda path: function)
    case = {"shape": Shape(4, 2, 32), "dtype": "float32"}
    answer = gpu._time_peer(name, gpu_scans.ScanSides, DRY, case)
    assert answer == (1.0 if agrees else "has other gradients than stqla")


def stepped(q, writes, gates):
    """As the peer documents its functions: (batch, time, heads, ...), with gates as logarithms."""
    state, ys = 0, []
    for t in range(q.shape[1]):
        gate = gates[:, t].float().exp()
        state = writes(t, state, gate[..., None] if gate.dim() == 3 else gate[..., None, None])
        ys.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t].float()))
    return torch.stack(ys, 1).to(q.dtype), None


def outer(k, v):
    return k.float()[..., None] * v.float()[..., None, :]


def gated(q, k, v, g, scale):
    return stepped(q * scale, lambda t, state, gate: gate * state + outer(k[:, t], v[:, t]), g)


def delta(q, k, v, g, beta, terms=1, *, scale):
    def writes(t, state, gate):
        state = gate * state
        for i in range(t * terms, (t + 1) * terms):
            error = v[:, i] - (state * k[:, i, ..., None]).sum(-2)
            state = state + outer(k[:, i], beta[:, i, :, None] * error)
        return state

    return stepped(q * scale, writes, g)


def low_rank(r, w, k, v, a, b, scale):
    def writes(t, state, gate):
        read = (state * a[:, t, ..., None].float()).sum(-2)
        return gate * state + outer(b[:, t], read) + outer(k[:, t], v[:, t])

    return stepped(r * scale, writes, w)


@pytest.mark.slow
@pytest.mark.parametrize("cell", gpu_memories.RECURRENCES)
def test_each_recurrence_is_what_its_peer_documents(monkeypatch, cell):
    peers = {"gla": gated, "simple_gla": gated, "rwkv7": low_rank}
    monkeypatch.setattr(gpu_memories, "imported", lambda path: peers.get(path.split(".")[2], delta))
    sides = gpu_memories.RecurrenceSides("cpu", 16, cell, SMALL)
    assert sides.theirs(*sides.peers)


@pytest.mark.slow
@pytest.mark.parametrize("model", gpu_memories.LAYERS)
def test_each_whole_layer_runs(model):
    slopes = gpu_memories.LayerSides("cpu", 16, model, SMALL).ours()
    assert all(slope.isfinite().all() for slope in slopes)


def documented_slstm(gates, matrices, biases, function, backend):
    """FlashRNN takes (batch, time, gates, heads, units), and gives h first among its states. This
    has no stabiliser, which cancels."""
    h, c, n, hs = torch.zeros(gates[:, 0, 0].shape), 0, 0, []
    for x in gates.float().unbind(1):
        i, f, z, o = (x + torch.einsum("ghdp,bhp->bghd", matrices.float(), h) + biases).unbind(1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        hs.append(h := o.sigmoid() * c / n)
    return torch.stack(hs, 1)[None].to(gates.dtype), None


@pytest.mark.slow
@pytest.mark.parametrize("head, back_ends", [(64, 3), (128, 2)])
def test_the_slstm_is_what_flashrnn_documents(monkeypatch, head, back_ends):
    monkeypatch.setattr(gpu_slstm, "imported", lambda path: documented_slstm)
    sides = gpu_slstm.SLSTMSides("cpu", head, Shape(4, 2, 2 * head))
    assert len(sides.peers) == back_ends and all(map(sides.theirs, sides.peers))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lnlstm", "mut1"])
def test_each_pytorch_loop_is_its_cell(cell):
    assert gpu.invented(DRY, cell, Shape(4, 2, 8))["speed-up"] == 1.0
