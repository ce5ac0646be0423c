"""Each loop's transition, however it is spelled, and the bounds on those of low rank."""

import random
from dataclasses import replace

import pytest
import torch

import stqla
from stqla.analysis import InvalidProof, verify
from stqla.analysis.proofs import Chunking
from stqla.cli import main
from tests.compiler.memories import MEMORIES, cell_of

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*reaches no output")

HEAD = """cell C(x: (G, K), q: (G, K), p: (G, K), v: (G, V), g: G, b: G) -> y: (G, V)
size G = 2; size K = 3; size V = 4; size J = K; size N = 2; size Z = K * V
param n: (N, G, K); param W: V -> V; param A: (J, K)
def unit(u) = u * rsqrt(dot(u, u, K) + 1e-6)
def other(u) = reshape(u, K -> J)
def apply(T, M) = reshape(dot(T, M, K), J -> K)
"""
SCAN, CHUNKS = ("diagonal", "scan"), ("diagonal", "chunks")
LOW, LINEAR, NONLINEAR = ("low-rank", "chunks"), ("linear", "none"), ("nonlinear", "none")
STEPS = {
    "S = g * S[t-1] + outer(x, v)": CHUNKS,
    "S = where(g > 0, p * S[t-1], 0) / b - outer(x, v)": CHUNKS,
    "S = outer(p, v) * S[t-1] + outer(x, v)": CHUNKS,
    "S = dropout(g, 0.5) * (v * S[t-1] + outer(x, v))": CHUNKS,
    "S: (G, K, V) = S[t-1] + grad(v * dot(S[t-1], x, K), S[t-1])": CHUNKS,
    "S: (G, K, V) = S[t-1] + outer(x, v) - grad(g * S[t-1] ** 2, S[t-1])": CHUNKS,
    "l = g * S[t-1] ** 2; S: (G, K, V) = S[t-1] + outer(x, v) - grad(l, S[t-1])": CHUNKS,
    "S = exp(outer(p, v)) * S[t-1] + outer(x, v)": SCAN,
    "S = where(g > 0, p * S[t-1], v * S[t-1]) + outer(x, v) - outer(p, v * v)": CHUNKS,
    "d: (G, K, V) = g; S = d * S[t-1] / outer(p, v) + outer(sum(x, G), sum(v, G))": CHUNKS,
    "S = g * S[t-1] + tanh(outer(x, v))": SCAN,
    "S = p * S[t-1] + v * S[t-1] + outer(x, v)": SCAN,
    "S = g * S[t-1] + b * S[t-2] + outer(x, v)": SCAN,
    "S = dot(n, window(S[t-1], N), N) + outer(x, v)": SCAN,
    "S = apply(identity * A, S[t-1]) + outer(x, v)": SCAN,
    "S = S[t-1] - mean(S[t-1], K) + outer(x, v)": LOW,
    "S = S[t-1] + dot(n, v - dot(S[t-1], n, K), N)": LOW,
    "S = dropout(S[t-1], 0.5) + outer(x, normal(dot(S[t-1], p, K), v))": LOW,
    "e = v - dot(S[t-1], x, K) - c[t-1]; S = S[t-1] + outer(x, e); c = c[t-1] + e": LOW,
    "h = h[t-1] - x * dot(h[t-1], p, K) + x; S = outer(h, v)": LOW,
    "S = reshape(f, Z -> (K, V)); M = reshape(f[t-1], Z -> (K, V));"
    "f = reshape(M + outer(x, v - dot(M, x, K)), (K, V) -> Z)": LOW,
    "S = apply(A, S[t-1]) + outer(x, v)": LINEAR,
    "S = cumsum(S[t-1], K) + outer(x, v)": LINEAR,
    "S = S[t-1] + outer(x, v - W @ dot(S[t-1], x, K))": LINEAR,
    "S = outer(x, v - dot(S[t-1], x, K)) + outer(dot(S[t-1], v, V), v)": LINEAR,
    "P = reshape(P[t-1], (J, K) -> (K, J)) + A; S = outer(sum(P, J), v)": LINEAR,
    "S = S[t-1] + outer(x, v - tanh(dot(S[t-1], x, K)))": NONLINEAR,
    "S = S[t-1] + outer(x, v - stopgrad(dot(S[t-1], x, K)))": NONLINEAR,
}
RULES = [
    "M + outer(k, beta * (v - dot(M, k, K)))",
    "M - beta * outer(k, sum(k * M, K)) + outer(beta * k, v)",
    "-(outer(beta * k, dot(k, M, K) - v) - M)",
    "M - beta * grad((dot(M, k, K) - v) ** 2 / 2, M)",
    "apply(identity - beta * outer(k, other(k)), M) + outer(k, beta * v)",
    "M + outer(k, beta * v) - reshape(sum(outer(beta * outer(other(k), k), M), K), J -> K)",
]
UNIT = ["normalize(x, K)", "unit(x)", "rmsnorm(x, K) / sqrt(K)", "x / sqrt(dot(x, x, K))"]
UNIT += ["softmax(x, K)", "tanh(x) / sqrt(K)"]


def loop_of(body):
    report = stqla.check(stqla.parse((HEAD + body + "; y = dot(S, q, K)").replace(";", "\n")))
    [loop] = report.loops
    verify(report.cell, *loop.claims)
    return report, loop


def delta(key="unit(x)", beta="2 * sigmoid(b)", gate="tanh(g)", rule=RULES[0], axes="G, K, V"):
    return f"k = {key}; beta = {beta}; M = {gate} * S[t-1]; S: ({axes}) = {rule}"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("tlstm mamba s4d lru allpole", SCAN),
        ("gla mamba2 mamba2_grouped", CHUNKS),
        ("deltanet gated_deltanet kda deltaproduct rwkv7", LOW),
        ("symrnn", LINEAR),
        ("lstm sru ttt_linear", NONLINEAR),
    ],
)
def test_the_catalog(names, expected):
    for name in names.split():
        report = stqla.check(name)
        verify(report.cell, *report.loops[-1].claims)
        loop = report.to_json()["loops"][-1]
        assert (loop["transition"], loop["parallel"]) == expected, name
        assert expected != LOW or loop["stable"] == (name != "rwkv7")


@pytest.mark.parametrize("body", STEPS)
def test_only_the_true_claim_is_made_and_accepted(body):
    report, loop = loop_of(body)
    assert (loop.transition, loop.parallel) == STEPS[body]
    assert loop.transition in report.explain() and loop.transition in report.latex()
    claim, key = loop.claim, frozenset({(loop.claim.delay.name, ("K", 0))})
    forged = [replace(claim, name="diagonal", key=frozenset(), blamed=None)]
    forged += [replace(claim, name="low-rank", key=claim.key or key, blamed=None)]
    for name in ("linear", "nonlinear"):
        forged += [
            replace(claim, name=name, key=frozenset(), blamed=n) for n in loop.feedback.nodes
        ]
    forged = [each for each in forged if each.name != claim.name]
    for each in [*forged, replace(claim, key=claim.key ^ key)]:
        with pytest.raises(InvalidProof):
            verify(report.cell, each)


@pytest.mark.parametrize(
    "body",
    [body for body, expected in STEPS.items() if expected == SCAN and "apply" not in body]
    + [
        f"M = g * M[t-1] + outer(x, v); S = {use}"
        for use in ("tanh(M)", "M[t-2]", "M * exp(outer(p, v))", "M * M", "cumsum(M, K)")
    ],
)
def test_no_claim_of_chunks_holds_for_a_scan(body):
    report, loop = loop_of(body)
    assert (loop.transition, loop.parallel) == SCAN
    delay = next(n for n in report.cell.core.reads if n.op == "delay" and n.name in loop.states)
    for key in ("G", "K", "V", "GK", "KV"):
        with pytest.raises(InvalidProof):
            verify(report.cell, Chunking(delay, tuple(key)))


@pytest.mark.parametrize("name", MEMORIES)
def test_what_the_compiler_chunks_is_reported_and_verified(name):
    report = stqla.check(cell_of(MEMORIES[name]))
    [loop] = report.loops
    is_outer = name != "matrices with one gradient"  # The compiler may also add whole weights.
    assert loop.parallel == ("chunks" if is_outer else "scan")
    verify(report.cell, *loop.claims)


def spectral_norm(cell):
    rnn = stqla.compile(cell, None, None, backend="reference", dtype=torch.float64)
    widths = (6, 6, 6, 8, 2, 2)
    x = tuple(3 * torch.randn(1, 16, width, dtype=torch.float64) for width in widths)
    start = rnn.initial_state(16)["l0.S"]

    def step(state):
        return rnn(x, {"l0.S": state})[1]["l0.S"].sum(0).flatten()

    rows = torch.autograd.functional.jacobian(step, start).flatten(2).transpose(0, 1)
    return torch.linalg.matrix_norm(rows, 2).max()


@pytest.mark.parametrize("seed", range(len(RULES)))
def test_the_delta_rule_is_stable_in_any_spelling(seed):
    rng = random.Random(seed)
    gate = rng.choice(["tanh(g)", "sigmoid(p)", "tanh(v)", "where(g > 0, 1, 0)"])
    axes = rng.choice(["G, K, V", "G, V, K", "V, K, G"])
    report, loop = loop_of(delta(rng.choice(UNIT), gate=gate, rule=RULES[seed], axes=axes))
    assert (loop.transition, loop.parallel, loop.stable) == (*LOW, True)
    assert "In a chunk" in report.explain()
    assert spectral_norm(report.cell) <= 1 + 1e-9


@pytest.mark.parametrize(
    "change",
    [
        {"beta": "3 * sigmoid(b)"},
        {"beta": "tanh(b)"},
        {"key": "x"},
        {"key": "normalize(x, G)"},
        {"key": "rmsnorm(x, K)"},
        {"key": "x / sqrt(dot(p, p, K))"},
        {"key": "sigmoid(9 + x)", "beta": "2 / sum(1 + sigmoid(g - 9), G)", "gate": "1"},
        {"rule": "M - outer(k, beta * sum(dot(wide, M, K), J)); wide: (G, K, J) = k"},
        {"gate": "2 * sigmoid(p)"},
        {"rule": "M - outer(k, beta * dot(M, unit(p), K)) + outer(k, v)"},
    ],
    ids=str,
)
def test_what_can_expand_is_not_called_stable(change):
    report, loop = loop_of(delta(**change))
    assert not loop.stable and spectral_norm(report.cell) > 1


def test_a_bound_names_its_assumptions():
    _, loop = loop_of(
        "assume 0 <= b <= 2; assume g <= 0; assume v >= 0;" + delta(beta="b", gate="exp(g)")
    )
    assert loop.stable and len(loop.assumes) == 3 and "v >= 0" not in loop.assumes


def test_explain_shows_the_transition_the_chunk_and_the_schedule(capsys):
    assert main(["explain", "deltanet"]) == 0
    text = capsys.readouterr().out
    assert "I - beta k kᵀ" in text and "triangular" in text and "on the CPU at" in text
    assert r"I - \beta k k{}^{\top}" in stqla.check("deltanet").latex()


def test_the_schedule_is_the_compilers_also_for_a_scan(tmp_path, capsys):
    text = "cell C(k: K, v: V) -> y: V\nparam Z: (K, V)\nS = S[t-1] / 2 + Z + outer(k, v)\n"
    (path := tmp_path / "c.cell").write_text(text + "y = dot(S, k, K)")
    assert stqla.check(path).loops[0].parallel == "scan"
    assert main(["explain", str(path)]) == 0
    assert "in chunks of" in capsys.readouterr().out


def test_a_state_that_is_read_with_its_transpose_takes_no_chunks():
    text = "cell C(k: K, v: V) -> y: V\nsize V = K\nS = S[t-1] / 2 + outer(k, v)\n"
    report = stqla.check(stqla.parse(text + "y = dot(S + reshape(S, (K, V) -> (V, K)), k, K)"))
    [loop] = report.loops
    verify(report.cell, *loop.claims)
    assert loop.parallel == "scan" and "with a transpose of it" in report.explain()


def test_a_near_miss_names_its_term():
    report, _ = loop_of("S = S[t-1] + outer(x, v - tanh(dot(S[t-1], x, K)))")
    assert "`tanh(dot(S[t-1], x, K))` is not linear in the state" in report.explain()
    assert "`exp(dt[t] * -exp(min(A_log, 60)))` is a gate" in stqla.check("mamba").explain()
