"""The verdict, the loops and the depth, against the typing rules and against brute force."""

import pickle
import random
from dataclasses import replace
from itertools import product

import pytest

import stqla
from stqla.analysis import InvalidProof, verify
from stqla.analysis.bases import search
from stqla.analysis.proofs import Chain, Circuit, Refutation
from tests.analysis.tangles import Judge, cell, formula, source, tangle


def checked(cell):
    report = stqla.check(cell)
    for proof in filter(None, (report.proof, report.refutation, report.typing)):
        verify(report.cell, proof)
    return report


def judge(text):
    return checked(cell(*text.split("; "), header="(x: H) -> h: H"))


def verdict(report):
    return report.consistent, report.separated, [loop.kind for loop in report.loops]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("trnn tlstm tgru qrnn mingru gla", (True, True, ["affine"])),
        ("tmr indrnn sru", (True, True, ["pointwise"])),
        ("rnn lstm gru lnlstm", (False, False, ["dense"])),
        ("symrnn", (True, False, ["dense"])),
    ],
)
def test_known_cells(names, expected):
    for name in names.split():
        assert verdict(checked(name)) == expected, name


@pytest.mark.parametrize(
    ("text", "consistent"),
    [
        ("param W; h = x + W @ x", False),
        ("param W; h = x + 2 * tanh(W @ x)", False),
        ("param W; h = x > W @ x", False),
        ("param W; h = (x - x) + W @ x", False),
        ("param W; h = x * (W @ x) + x", True),
        ("param W, b; h = x + b * W @ x", True),
        ("param W, b; h = b * W @ h[t-1] + x", False),
        ("param W, b; a = sigmoid(b); h = a * W @ h[t-1] + x", False),
        ("param W; h = x * W @ h[t-1] + x", True),
        ("param W; h = W @ W @ x", False),
        ("param W; h = W.T @ W @ x + x", True),
        ("param W; h = W.T @ x + W @ x", False),
        ("param W: symmetric; h = x + W @ W @ x", True),
        ("param W, b; h = (x + b) * (W @ x + b)", False),
        ("param W; h = where(W @ x > 0, x, 0) + x", True),
        ("param W; h = where(x > 0, x, W @ x)", False),
        ("param W; h = x + mean(W @ x)", True),
        ("param U: H -> scalar; param W: scalar -> H; h = x + W @ U @ x", True),
        ("param W: scalar -> H; h = x + W @ W.T @ x", True),
        ("param U: H -> scalar; param W; h = x * U @ x * U @ W @ x", False),
        ("param U: scalar -> H; param W; h = U @ 1 + x + W @ U @ 2", False),
        ("size G = 2; param U: scalar -> H per G; param a: G; h = x + sum(U @ a, G)", True),
        ("param W; h = x + softmax(W @ x)", False),
        ("param W, b; init h = b; h = h[t-1] + W @ (x + b)", False),
        ("size K = 2; param W; param Q: H -> K; h = x + sum(outer(Q @ x, W @ x), K)", True),
        ("size K = 2; param W: H -> H; param a: (H, K); h = sum((a + x) + W @ x, K)", True),
    ],
)
def test_rules(text, consistent):
    assert judge(text).consistent == consistent


def test_inputs_of_one_space_share_a_type():
    assert not checked(cell("param W", "h = u + W @ x", header="(x: H, u: H) -> h: H")).consistent
    assert checked(cell("param W", "h = u + W @ x", header="(x: X, u: H) -> h: H")).consistent


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("h = x[t-1] + x", []),
        ("h = where(x > 0, -h[t-2] / x, dropout(h[t-1], 0.1))", ["affine"]),
        ("h = where(h[t-1] > 0, x, 0)", ["pointwise"]),
        ("h = x / h[t-1]", ["pointwise"]),
        ("h = h[t-1] * h[t-2] + x", ["pointwise"]),
        ("h = stopgrad(h[t-1]) + x", ["pointwise"]),
        ("h = x + mean(h[t-1])", ["dense"]),
        ("s = s[t-1] / 2 + mean(x); h = tanh(s * h[t-1] + x)", ["affine", "pointwise"]),
        ("c = tanh(c[t-1] + x); h = c * c * h[t-1]", ["pointwise", "affine"]),
    ],
)
def test_kinds(text, kinds):
    assert [loop.kind for loop in judge(text).loops] == kinds


@pytest.mark.parametrize(
    ("text", "depth"),
    [
        ("param W, V, U; c = tanh(W @ x + V @ c[t-1]); h = U @ c", (1, 1, 2)),
        ("param V, U; h = V @ tanh(U @ h[t-1] + x)", (2, 2, 1)),
        ("param V, U, W; h = V @ tanh(U @ h[t-1] + x) + W @ h[t-1]", (1, 2, 1)),
        ("const k = 4; param V, U; h = V @ h[t-2] + U @ h[t-k] + x[t-1]", (0.25, 0.5, 0)),
        ("param W; h = W @ x", (0, 0, 1)),
    ],
)
def test_depth(text, depth):
    assert tuple(judge(text).depth.values()) == depth


def test_search_and_depth_agree_with_brute_force_however_the_cell_is_spelled():
    rng, seen = random.Random(0), set()
    for _ in range(400):
        equations = tangle(rng)
        truth = Judge(equations)
        ratios = [float(ratio) for ratio in truth.cycle_ratios()] or [0]
        expected = truth.consistent(), truth.separated(), min(ratios), max(ratios)
        seen.add(expected[:2])
        for text in (source(equations), source(equations, rng)):
            report = checked(stqla.parse(text))
            depth = report.depth
            found = report.consistent, report.separated, depth.state_min, depth.state_max
            assert found == expected, text
        assert report.name in str(report)
    assert len(seen) == 4


def random_clauses(rng, variables, count):
    picks = (rng.sample(range(1, variables + 1), 3) for _ in range(count))
    return [[v * rng.choice((1, -1)) for v in pick] for pick in picks]


def test_search_decides_satisfiability():
    rng, seen = random.Random(1), set()
    for _ in range(12):
        clauses = random_clauses(rng, 5, 24)
        satisfiable = any(
            all(any(values[abs(v) - 1] == (v > 0) for v in clause) for clause in clauses)
            for values in product((False, True), repeat=5)
        )
        report = checked(formula(clauses))
        assert report.consistent == satisfiable
        assert report.name in str(report)
        seen.add(satisfiable)
    assert seen == {False, True}


def test_past_the_budget_there_is_no_guess(monkeypatch):
    monkeypatch.setattr(search, "BUDGET", 100)
    with pytest.raises(stqla.CellError, match="budget"):
        stqla.check(formula(random_clauses(random.Random(0), 5, 40)))


@pytest.mark.parametrize("closed", [False, True])
def test_a_long_chain_of_products_needs_no_search(closed, monkeypatch):
    monkeypatch.setattr(search, "BUDGET", 0)
    lines = ["v0 = x + h[t-1]" if closed else "v0 = x", "h = v600"]
    for i in range(600):
        lines += [f"param A{i}, B{i}", f"v{i + 1} = (A{i} @ v{i}) * (B{i} @ v{i})"]
    report = checked(cell(*lines, header="(x: H) -> h: H"))
    assert report.consistent != closed
    assert report.to_json()["depth"]["input_output"] == 600
    assert report.name in str(report)


def rejects(report, proof):
    with pytest.raises(InvalidProof):
        verify(report.cell, proof)


def test_the_checker_rejects_a_tampered_derivation():
    report = stqla.check("tlstm")
    proof, typing = report.proof, report.typing
    for n in report.cell.reads:
        wrong = (typing.types.get(n, -1) + 1) % 4
        rejects(report, replace(typing, types=typing.types | {n: wrong}))
    for n, gate in typing.gates.items():
        rejects(report, replace(typing, gates=typing.gates | {n: 1 - gate}))
    rejects(report, replace(typing, types={n: 3 - kind for n, kind in typing.types.items()}))
    rejects(report, replace(proof, heights=dict.fromkeys(proof.heights, 0)))
    rejects(stqla.check("lstm"), proof)
    verify(stqla.load("tlstm"), pickle.loads(pickle.dumps(proof)))


def test_the_checker_rejects_a_tampered_refutation():
    report = judge("param W, V; h = tanh(V @ h[t-1] + W @ x)")
    [chain], [circuit] = report.refutation.cases, report.refutation.circuits
    for i, step in enumerate(chain.steps):
        swapped = step._replace(relation="downstream" if step.relation == "same" else "same")
        for middle in ((), (swapped,)):
            steps = chain.steps[:i] + middle + chain.steps[i + 1 :]
            rejects(report, Refutation((replace(chain, steps=steps),), ()))
    rejects(report, Refutation((), (Circuit(circuit.route[1:], circuit.mixers),)))
    rejects(report, Refutation((), ()))
    rejects(stqla.check("trnn"), report.refutation)


def test_the_checker_needs_every_case():
    report = checked(formula([[1, 2], [1, -2], [-1, 2], [-1, -2]]))
    *earlier, last = report.refutation.cases
    rejects(report, Refutation(tuple(earlier), ()))
    rejects(report, Refutation((*earlier, replace(last, cases=last.cases[:1] * 2)), ()))
    supposing = next(case for case in earlier if isinstance(case, Chain))
    rejects(report, Refutation((replace(supposing, gates={}),), ()))


@pytest.mark.parametrize("name", ["rnn", "lstm", "gru", "symrnn", "deeptransition"])
def test_repair(name):
    repaired = stqla.check(name).repair
    assert checked(repaired).strong
    assert "@ x[t-1]" in str(repaired)


def test_no_repair_where_the_change_does_not_help():
    assert judge("param W; h = x + W @ x").repair is None
    assert judge("param V; h = V @ h[t-1] + softmax(h[t-1]) + x").repair is None
    assert stqla.check("tlstm").repair is None


def test_a_cell_that_only_fits_a_stack_is_judged():
    report = judge("const r = layer / (layers - 1); const k = layers - 1; h = r * h[t-k] + x")
    assert report.to_json()["loops"] == [
        {
            "kind": "affine",
            "states": ["h"],
            "stable": False,
            "transition": "diagonal",
            "parallel": "scan",
        }
    ]
    assert report.depth.state_max == 0
