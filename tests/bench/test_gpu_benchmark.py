"""The bookkeeping of benchmarks/gpu.py, with small programs in the place of its peers."""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.isolation import isolated

FOLDER = Path(__file__).parents[2] / "benchmarks"


def peer(answer, before=""):
    """A command that answers each `case` with the value of an expression."""
    start = (
        f"import os, sys, time; sys.path.insert(0, {str(FOLDER)!r}); from isolation import serve"
    )
    return [
        sys.executable,
        "-S",
        "-c",
        f"{start}\n{before}\nserve(sys.argv[1], lambda case: {answer})",
    ]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    parts = ("bench", "scans", "memories", "loops")
    gpu = SimpleNamespace(**{part: import_module(f"suites.gpu_{part}") for part in parts})
    monkeypatch.setattr(gpu.scans, "SCANS", [((4, batch, 1024), "float32") for batch in (1, 2)])
    monkeypatch.setattr(gpu.bench.Bench, "race", lambda self, works: dict.fromkeys(works, 1.0))
    gpu.dry = gpu.bench.Bench(True, 600)
    return gpu


def test_a_crash_costs_one_case_and_the_rest_get_a_new_process():
    first, crashed, *rest = isolated(peer("os.getpid() if case else os._exit(9)"), [1, 0, 1, 1], 60)
    assert crashed == "failed: exit status 9" and first != rest[0] == rest[1]


def test_a_missing_peer_is_named():
    results = isolated(peer("1", "import absent"), [1, 2], 60)
    assert (
        results
        == ["did not start: exit status 1, ModuleNotFoundError: No module named 'absent'"] * 2
    )


def test_a_hang_ends_at_the_deadline():
    hung, left = isolated(peer("time.sleep(600)"), [1, 2], 0.3)
    assert hung.endswith("out of time") and left.endswith("time")


@pytest.mark.parametrize(
    ("one", "others", "met", "speedups"),
    [
        ("3.0", "5.0", "yes", [3, 3]),
        ("1.5", "5.0", "**no**", [1.5, 1.5]),
        ("3.0 / (case[0][1] - 1)", "5.0", "not measured", [None, 3]),
        ("'has other gradients'", "5.0", "not measured", [None, None]),
        ("os._exit(1)", "1.5", "**no**", [None, None]),
    ],
)
def test_a_target_is_met_only_against_every_peer(gpu, monkeypatch, one, others, met, speedups):
    answers = dict.fromkeys(gpu.scans.PEERS, others) | {"HGRN chunk": one}
    monkeypatch.setattr(gpu.bench, "peer_command", lambda bench, name: peer(answers[name]))
    table = gpu.scans.scans(gpu.dry)
    assert [target["met"] for target in table.targets] == [met]
    assert [row["speed-up"] for row in table.rows] == speedups
    assert ("HGRN chunk" in "".join(table.notes)) == (None in speedups)


def test_a_target_is_not_met_when_cases_were_left_out(gpu):
    table = gpu.scans.Table("", "")
    for found in ([], [3], [1], [3, 4]):
        gpu.bench.worst(table, "speed-up", 2, found, cases=2)
    assert [each["met"] for each in table.targets] == [*["not measured"] * 2, "**no**", "yes"]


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
def test_a_peer_is_timed_only_if_it_computes_the_cell(gpu, monkeypatch, name, function, agrees):
    module, attribute, *_ = gpu.scans.PEERS[name]
    monkeypatch.setattr(
        gpu.scans, "import_module", {module: SimpleNamespace(**{attribute: function})}.get
    )
    answers = []
    monkeypatch.setattr(
        gpu.scans, "serve", lambda _, answer: answers.extend(map(answer, gpu.scans.SCANS))
    )
    gpu.scans.time_peer(name, gpu.dry, None)
    assert answers == [1.0 if agrees else "has other gradients than stqla"] * 2


@pytest.mark.parametrize(
    ("suite", "answer", "met"),
    [
        ("blocks", "1.6", "yes"),
        ("blocks", "1.4", "**no**"),
        ("blocks", "9 if case[3] else 'has other gradients'", "not measured"),
        ("recurrences", "1 + case[3] - 0.1", "**no**"),
        ("mamba", "1.0", "yes"),
    ],
)
def test_the_targets_of_linear_memories(gpu, monkeypatch, suite, answer, met):
    monkeypatch.setattr(
        gpu.memories, "memory_cases", lambda kind: [(kind, "GLA", 64, n) for n in (0, 1)]
    )
    monkeypatch.setattr(gpu.memories, "Contest", lambda *_: SimpleNamespace(ours=None))
    monkeypatch.setattr(gpu.memories, "contest_work", lambda *_: None)
    monkeypatch.setattr(gpu.bench, "peer_command", lambda bench, name: peer(answer))
    assert [target["met"] for target in getattr(gpu.memories, suite)(gpu.dry).targets] == [met]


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
def test_each_recurrence_is_what_its_peer_documents(gpu, monkeypatch):
    memories, answers = gpu.memories, []
    peers = {"gla": gated, "simple_gla": gated, "rwkv7": low_rank}
    monkeypatch.setattr(memories, "_imported", lambda path: peers.get(path.split(".")[2], delta))
    each = [("recurrence", name, 16, 4) for name in memories.RECURRENCES]
    monkeypatch.setattr(memories, "serve", lambda _, answer: answers.extend(map(answer, each)))
    memories.time_peer(gpu.dry, None)
    assert answers == [1.0] * 7


@pytest.mark.slow
def test_each_whole_layer_runs(gpu):
    for name in gpu.memories.LAYERS:
        contest = gpu.memories.Contest(("layer", name, 16, 4), "cpu", dry=True)
        assert all(g.isfinite().all() for g in gpu.memories.contest_work(contest, contest.ours)())


@pytest.mark.parametrize(
    ("slower", "met"), [(2.0, ["yes", "yes"]), (1.5, ["**no**", "yes"]), (0.9, ["**no**"] * 2)]
)
def test_cudnn_is_to_be_beaten_by_more_in_narrow_layers(gpu, monkeypatch, slower, met):
    monkeypatch.setattr(gpu.loops, "CUDNN_CASES", [("gru", n, "float32", 2) for n in (128, 256)])
    monkeypatch.setattr(gpu.bench.Bench, "race", lambda *_: {"stqla": 1.0, "cuDNN": slower})
    assert [target["met"] for target in gpu.loops.cudnn(gpu.dry).targets] == met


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
def test_the_slstm_is_what_flashrnn_documents(gpu, monkeypatch):
    answers, cases = [], [(64, 2), (128, 2)]
    monkeypatch.setitem(sys.modules, "flashrnn", SimpleNamespace(flashrnn=documented_slstm))
    monkeypatch.setattr(gpu.loops, "serve", lambda _, answer: answers.extend(map(answer, cases)))
    for name in gpu.loops.PEERS:
        gpu.loops.time_peer(name, gpu.dry, None)
    assert answers == [*[1.0] * 5, float("inf")]


@pytest.mark.slow
def test_each_pytorch_loop_is_its_cell(gpu, monkeypatch):
    monkeypatch.setattr(gpu.loops, "INVENTED_CASES", [(name, 8) for name in gpu.loops.LOOPS])
    table = gpu.loops.invented(gpu.dry)
    assert [row["speed-up"] for row in table.rows] == [1.0, 1.0] and not table.notes
