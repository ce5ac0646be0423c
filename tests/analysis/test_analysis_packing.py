"""No spelling hides a weakness: packed cells against the same cells written out by hand."""

import json
import pickle
import random
import shutil
import subprocess
from dataclasses import replace

import pytest

import stqla
from stqla.analysis import InvalidProof, verify
from stqla.analysis.proofs import Circuit, Derivation, Refutation
from stqla.analysis.separation import heights
from stqla.display.dataflow import dataflow
from tests.analysis.packings import Packing
from tests.analysis.tangles import Judge
from tests.analysis.test_analysis_typing import checked, rejects

HELPERS = """
def gated(f, old, new) = f * old + (1 - f) * new
cell Linear(x: X) -> y: H; param W; y = W @ x
cell Same(x: H) -> y: H; y = tanh(x)
cell Gates(x: X, past: H) -> i: H, f: H, g: H, o: H; size Z = X + H; size Q = 4 * H
  param W: Z -> Q; i, f, g, o = split(W @ [x, past], H, H, H, H)
"""
SIZES = "size Z = X + H; size D = 2 * H; size Q = 4 * H; size G = 4; size K; size V; size L = 3; "


def judge(text, header="(x: X) -> h: H"):
    """The report of a cell with a statement between each `; `, once every form of it is made."""
    source = f"{HELPERS}cell C{header}; {SIZES}{text}".replace("; ", "\n")
    report = checked(stqla.parse(source, "C"))
    assert report.explain().splitlines()[0] == str(report).splitlines()[0]
    assert json.loads(json.dumps(report.to_json())) == report.to_json()
    assert report.latex().isascii() and report.latex().count("{") == report.latex().count("}")
    assert dataflow(report).boxes
    return report


def facts(report):
    return report.consistent, report.separated, [x.kind for x in report.loops], dict(report.depth)


LSTM = "c = sigmoid(f) * c[t-1] + sigmoid(i) * tanh(g); h = sigmoid(o) * tanh(c)"
PACKED_GATES = [
    "param W: Z -> Q; param b: Q; i, f, g, o = split(W @ [{past}, x] + b, H, H, H, H)",
    "param W: X -> (G, H); param U: {space} -> (G, H); z = W @ x + U @ {past}; "
    "i = at(z, G, 0); f = at(z, G, 1); g = at(z, G, 2); o = at(z, G, 3)",
    "param W: Z -> Q; a, b = split(W @ [{past}, x], D, D); i, f = split(a, H, H); "
    "g, o = split(b, H, H)",
    "param W: Z -> Q; z = reshape(W @ [{past}, x], Q -> (G, H)); def gate(n) = at(z, G, n); "
    "i = gate(0); f = gate(1); g = gate(2); o = gate(3)",
    "param W: Z -> (G, H); i, f, g, o = split(dropout(W @ [{past}, x], 0.1), H, H, H, H)",
]


@pytest.mark.parametrize("gates", [*PACKED_GATES, "i, f, g, o = Gates(x, {past})"])
def test_lstm_is_weak_however_its_gates_are_packed(gates):
    report = judge(f"{gates.format(past='h[t-1]', space='H')}; {LSTM}")
    assert facts(report) == facts(stqla.check("lstm"))
    assert sorted(report.loops[0].states) == ["c", "h"]
    assert checked(report.repair).strong


@pytest.mark.parametrize("gates", PACKED_GATES)
def test_a_packed_tlstm_is_strong(gates):
    gates = gates.format(past="x[t-1]", space="X").replace("Z ->", "P ->")
    report = judge(f"size P = 2 * X; {gates}; {LSTM}")
    assert facts(report) == facts(stqla.check("tlstm"))
    assert report.loops == [
        {
            "kind": "affine",
            "states": ["c"],
            "stable": True,
            "transition": "diagonal",
            "parallel": "scan",
        }
    ]


def test_lstm_is_weak_with_a_packed_state():
    gates = PACKED_GATES[0].format(past="old")
    report = judge(
        f"s: D = [h, c]; old, kept = split(s[t-1], H, H); {gates}; {LSTM}".replace("c[t-1]", "kept")
    )
    assert facts(report) == facts(stqla.check("lstm"))
    assert report.loops[0].states == ["s"]
    assert "W[2,0]" in str(report) and "split(W @ [old, x] + b" in str(report)


@pytest.mark.parametrize(
    ("text", "consistent"),
    [
        ("param W: H -> H; param U: D -> H; h = U @ [x, W @ x]", True),
        ("param W: H -> H; a, b = split([x, W @ x], H, H); h = a + b", False),
        ("param W: H -> H; a, b = split([x, W @ x], H, H); h = a * b + x", True),
        ("param W: H -> D; a, b = split(W @ x, H, H); param U; h = a + U @ b", True),
        ("param W: H -> D; a, _ = split(W @ x, H, H); h = a + x", False),
        ("param W: H -> (G, H); h = at(W @ x + x, G, 1)", False),
        ("param W: H -> H; a, b = split(layernorm([x, W @ x]), H, H); h = a + b", False),
        ("param W: H -> H; a, b = split(layernorm([x, W @ x]), H, H); h = a * b + x", True),
        ("size R = H - 1; param W; s, r = split(W @ x, scalar, R); h = x + [r, s]", False),
        ("size R = H - 1; param W; s, r = split(x, scalar, R); h = [r, s] + W @ x", False),
        ("size R = H - 1; param W; s, r = split(x, scalar, R); h = [r, s] + x * W @ x", True),
        ("param S: symmetric; a, b = split(S @ x, K, V); h = x + [a, b]", True),
        ("param W: H -> K; h = x + reshape(W @ x, K -> H)", False),
        ("param W: H -> H; h = x + reshape(reshape(x * W @ x, H -> (G, K)), (G, K) -> H)", True),
        ("param W: H -> H; h = sum(window(x, L) + window(W @ x, L), L)", False),
        ("param W: H -> H; h = x + sum(window(W @ x, L), L)", True),
        ("param W: H -> H; h = x + at(window(W @ x, L), L, 0)", False),
        ("param W: H -> H; param w: L -> scalar; h = x + w @ window(x * W @ x, L)", True),
        ("param W; h = x + cumsum(W @ x)", False),
        ("param W; h = x + normalize(W @ x)", False),
        ("param W; h = clamp(x, 0, W @ x)", False),
        ("param W; h = surrogate(x, W @ x)", False),
        ("param W: H -> H; param k: (H, K); h = x + dot(k, k * W @ x, K)", True),
        ("param W, M; h = (W * M).T @ (abs(W) * M) @ x + x", True),
        ("param W, U; h = (W + U) @ U @ x", False),
        ("param W, U; h = (W - U.T) @ x + U.T @ x", True),
        ("param W; h = (W - W.T) @ x", False),
        ("param W: H -> K; param U: K -> H; h = sum(U @ W @ window(x, L), L) + U @ W @ x", True),
        ("param W: H -> H; h = sum(W @ window(W @ x, L), L)", False),
        ("param W: H -> H; h = W @ x + grad(sum(x ** 2), x)", False),
        ("param W: H -> H; h = x + grad(sum((W @ x) ** 2), x)", True),
        ("param W: H -> H; v = W @ x; h = x + grad(sum(x * v), v)", False),
        ("param W; h = x + normal(W @ x, 1)", False),
        ("param W; h = normal(x, softplus(W @ x)) + x + normal(0, 1) + index(H)", True),
        ("param W; n: H = normal(0, 1); h = n * W @ h[t-1] + x", True),
        ("param W; h = index(H) * W @ h[t-1] + x", False),
        ("param W; h = real(complex(x, W @ x))", False),
        ("u = Linear(x); h = x + u", False),
        ("param W: H -> H; u = Same(W @ x); h = x + u", False),
        ("u = Same(x); h = x + u", True),
    ],
)
def test_rules(text, consistent):
    assert judge(text, "(x: H) -> h: H").consistent == consistent


def test_a_join_may_hold_several_types():
    assert judge("param W: X -> H; h = [x, W @ x]", "(x: X) -> h: Z").strong


def test_blocks_of_inputs_are_inputs():
    assert not judge("param W; a, b = split(x, H, H); h = a + W @ b", "(x: D) -> h: H").consistent
    both = "param W: D -> D; a, b = split(x + W @ u, H, H); h = a * b"
    assert not judge(both, "(x: D, u: D static) -> h: H").consistent


SQUARE = (
    "size N = 3; size M = N; param U: X -> (N, M); param R: (N, M) -> H; h = R @ s; "
    "s: (N, M) = U @ x + "
)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        (SQUARE + "reshape(s[t-1], (N, M) -> (M, N))", ["dense"]),
        (
            SQUARE + "reshape(tanh(reshape(s[t-1], (N, M) -> (M, N))), (N, M) -> (M, N))",
            ["pointwise"],
        ),
        (SQUARE + "reshape(reshape(s[t-1], (N, M) -> K), K -> (N, M))", ["affine"]),
        (SQUARE + "reshape(reshape(s[t-1], (N, M) -> K), K -> (M, N))", ["dense"]),
        (SQUARE + "reshape(reshape(reshape(s[t-1], N -> K), M -> N), K -> M)", ["dense"]),
        (SQUARE + "s[t-1] - reshape(s[t-1], (N, M) -> (M, N))", ["dense"]),
        ("param W; h = W @ x + reshape(reshape(h[t-1], H -> (G, K)) / 2, (G, K) -> H)", ["affine"]),
        ("param W; h = W @ x + reshape(reshape(h[t-1], H -> (G, K)), (K, G) -> H)", ["dense"]),
        ("param W; u = Same(h[t-1]); h = gated(sigmoid(W @ x), u, 1)", ["pointwise"]),
        ("size R = H - 1; param W; a, b = split(h[t-1], scalar, R); h = [b, a] + W @ x", ["dense"]),
        ("param W; a, b = split(h[t-1], K, V); h = [a, tanh(b)] + W @ x", ["affine", "pointwise"]),
        ("param W; a, b = split(h[t-1], K, K); h = [b, a] + W @ x", ["dense"]),
        ("param W; a, b = split(s[t-1], H, H); h = b + W @ x; c = -a; s: D = [h, c]", ["affine"]),
        (
            "param W; a, b = split(s[t-1], H, H); p = b + W @ x; q = -a; s: D = [p, q]; "
            "u, v = split(p, K, V); h = [tanh(u), v]",
            ["affine", "affine"],
        ),
        (
            "param W: X -> (G, H); s = where(index(G) > 0, at(s[t-1], G, 0), W @ x); h = sum(s, G)",
            [],
        ),
        ("param W; h = at(window(h[t-1], L), L, 1) / 2 + W @ x", ["affine"]),
        ("param W; h = sum(window(h[t-1], L), L) + W @ x", ["dense"]),
        ("param W; h = cumsum(h[t-1]) + W @ x", ["dense"]),
        ("param W: X -> H; h, _ = split(rmsnorm([h[t-1], W @ x]), H, H)", ["dense"]),
        ("param W; h = normal(h[t-1], h[t-2]) + W @ x", ["affine"]),
        ("param W; h = bernoulli(h[t-1] / 2) + sigmoid(W @ x)", ["pointwise"]),
        ("param W; h = h[t-1] - grad(sum((h[t-1] - W @ x) ** 2), h[t-1])", ["affine"]),
    ],
)
def test_loops_that_move_coordinates_are_dense(text, kinds):
    report = judge(text)
    assert [loop.kind for loop in report.loops] == kinds
    assert report.separated == ("dense" not in kinds)


def test_a_window_reaches_back_by_its_size():
    depth = judge("param W: X -> H; param U: (L, H) -> H; h = U @ window(h[t-2], L) + W @ x").depth
    assert (depth.state_min, depth.state_max) == (0.25, 0.5)


@pytest.mark.parametrize("stacked", [False, True], ids=["split", "at"])
def test_random_packings_agree_with_brute_force_on_their_written_out_form(stacked):
    rng, seen = random.Random(0), set()
    for _ in range(50):
        packing = Packing(rng, stacked)
        truth, report = Judge(packing.tangle), checked(stqla.parse(packing.source()))
        ratios = [float(ratio) for ratio in truth.cycle_ratios()] or [0]
        expected = truth.consistent(), truth.separated(), min(ratios), max(ratios)
        found = report.consistent, report.separated, report.depth.state_min, report.depth.state_max
        assert found == expected, packing.source()
        seen.add(expected[:2])
    assert len(seen) >= 3


@pytest.mark.slow
def test_joins_of_joins_are_not_cut_without_end():
    lines = [f"v{i + 1} = [v{i}, tanh(v{i})]" for i in range(28)]
    report = judge("; ".join(["v0 = x", *lines, "h = x + sum(v28)"]), "(x: H) -> h: H")
    assert report.strong and len(report.unpacked.reads) < 30_000


def test_blocks_that_share_an_operand_are_visited_once():
    nested = "W{} @ tanh(" * 40 + "[x, x]" + ")" * 40
    shapes = f"param {', '.join(f'W{i}' for i in range(40))}: D -> D"
    report = judge(
        f"{shapes}; a, b = split({nested.format(*range(40))}, H, H); h = a * b", "(x: H) -> h: H"
    )
    assert report.strong and report.depth.input_output == 40


def test_a_proof_holds_for_the_cell_as_written():
    report = judge(
        f"size P = 2 * X; {PACKED_GATES[0].format(past='x[t-1]').replace('Z', 'P')}; {LSTM}"
    )
    verify(pickle.loads(pickle.dumps(report.cell)), report.proof)
    assert report.cell == stqla.parse(report.cell.text, "C")
    assert report.to_json()["proof"]["params"]["W[1,0]"] == "X.1 -> H.2"


@pytest.mark.parametrize(
    "text",
    [
        "param W: X -> K; h = reshape(W @ x, K -> H) * sum(window(x, L), L, X)",
        "param W, U; param M: X -> H; h = (W * M) @ x + (U - M) @ x[t-1]",
        "param W: X -> D; a, b = split(layernorm(W @ x), H, H); h = normal(a, 1) + b",
        "size R = H - 1; param W; s, r = split(W @ x, scalar, R); h = [r, s] + W @ x",
        "param W: X -> H; v = W @ x; h = grad(sum(v), v)",
    ],
)
def test_the_checker_knows_every_tie(text):
    """Each value is given a type of its own in turn, which only a value with no ties may have."""
    report = judge(text)
    typing, ties = report.typing, report.constraints.ties
    tied = {value for a, b, _ in ties if a is not b for value in (a, b)}
    assert tied
    for value in tied:
        types = typing.types | {value: len(typing.names)}
        rejects(report, replace(typing, names=(*typing.names, "new"), types=types))


@pytest.mark.parametrize(
    "text",
    [
        SQUARE + "reshape(s[t-1], (N, M) -> (M, N))",
        "param W; a, b = split(h[t-1], K, K); h = [b, a] + W @ x",
        "size R = H - 1; param W; a, b = split(h[t-1], scalar, R); h = [b, a] + W @ x",
    ],
)
def test_the_checker_rejects_a_derivation_for_a_loop_that_moves_values(text):
    report = judge(text)
    assert "moves values to other coordinates" in str(report)
    rejects(report, Derivation(report.typing, heights(report.unpacked)))


def test_the_checker_rejects_a_circuit_through_reshapes_that_undo_one_another():
    report = judge(SQUARE + "reshape(reshape(s[t-1], (N, M) -> K), K -> (N, M))")
    route = tuple(report.loops[0].feedback.nodes)
    reshapes = tuple(node for node in route if node.op == "reshape")
    with pytest.raises(InvalidProof, match="mixes no coordinates"):
        verify(report.cell, Refutation((), (Circuit(route, reshapes),)))


def test_a_type_in_another_space_says_so():
    report = judge("param W: X -> (K, G); u: (G, K) = W @ x; h = reshape(u, (G, K) -> H)")
    assert report.typing.name(report.cell.values["h"]) == "(G,K).1 as H"


CFC = (
    "size B = 8; param W1, W2, Wa, Wb: B -> H; {backbone}; f = sigmoid(Wa @ u + Wb @ u); "
    "h = gated(f, tanh(W1 @ u), tanh(W2 @ u))"
)


@pytest.mark.parametrize(
    ("backbone", "changed"),
    [
        ("param W: X -> B; param U: H -> B; u = tanh(W @ x + U @ h[t-1])", "U"),
        ("param W: Z -> B; u = tanh(W @ [x, h[t-1]])", "W"),
        ("param W: H -> B; v = Linear([x, h[t-1]]); u = W @ v", "v.W"),
    ],
)
def test_a_repair_names_what_it_changes(backbone, changed):
    report = judge(CFC.format(backbone=backbone))
    assert f"strong if {changed} reads x[t-1] instead of " in str(report)
    assert report.to_json()["refutation"]["rewired"] == [changed]
    before, after = (cell.bind(3, 5).sizes for cell in (report.cell, report.repair))
    shapes = {name: p.shape(after) for name, p in report.repair.params.items()}
    params = report.cell.params.items()
    assert [n for n, p in params if p.shape(before) != shapes[n.replace(".", "_")]] == [changed]
    assert checked(report.repair).strong


def test_blocks_and_inner_names_are_drawn_and_typeset(tmp_path):
    report = judge(
        "param W: X -> D; a, f = split(W @ x, H, H); u = Same(h[t-1]); "
        "h = gated(sigmoid(f), u, a) + sum(window(a * index(H), L), L)"
    )
    texts = [box.text for box in dataflow(report).boxes.values()]
    assert "a._split[1] = W[1] @ x" in texts
    report.draw(tmp_path / "cell.svg")
    if shutil.which("pdflatex"):
        (tmp_path / "cell.tex").write_text(report.latex(), encoding="ascii")
        subprocess.run(["pdflatex", "-halt-on-error", "cell.tex"], cwd=tmp_path, check=True)
