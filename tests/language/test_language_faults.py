"""Every fault is a CellError that names its place and its cause."""

import pickle
import random
import re

import pytest
import torch

import stqla
from stqla import CellError, catalog
from stqla.ir.scope import MODULE_ATTRIBUTES

HEAD = "cell C(x) -> h\nparam W, b\n"

# § marks where the fault must point.
FAULTS = [
    ("h = W @ x +§", "expected an expression"),
    ("h = tanh§(W @ x", "never closed"),
    ("h = W @ x§)", "no opening bracket"),
    ("h = 2 §b", "expected an operator"),
    ("h = b §^ 2", "power with `**`"),
    ("h = b§²", "power with `**`"),
    ("h = b\n§+ b", "end of the line before"),
    ("h = b §if x > 0 else 0", "`where(condition, a, b)`"),
    ("h = (b > 0) §& (b < 1)", "`a * b` for and"),
    ("h = 0§,9 * b", "decimal point"),
    ("h[§0] = 1\nh = h[t-1]", "`init h = ...`"),
    ("h[§t+1] = h[t] + b", "one step later"),
    ("h = W.§t() @ x", "`W.T`"),
    ("h = §x @ W", "`W @ x`"),
    ("h = §π * b", "write `pi`"),
    ("h = clamp(b, §min=0)", "takes 3 arguments, by position"),
    ("h = x[t-§pi]", "a whole number or a constant"),
    ("param U: H -> H per §scalar\nh = U @ b", "a whole shape"),
    ("init h = §bernoulli(0.5)\nh = h[t-1]", "only be used in an equation for a random"),
    ("param a: complex §complex\nh = real(a)", "not a space"),
    ("h = torch.§tanh(b)", "no prefix"),
    ("h = sum(b, §axis=H)", "by its name alone"),
    ("param U: X -> §64\nh = U @ x", "a shape names spaces"),
    ("param U: (H, X)\nh = §U @ x", "`U: X -> H`"),
    ("h = W @ §x_t", "`x[t]`"),
    ("h = b\n§parm a", "did you mean `param`"),
    ("h = b\nparam a §c", "expected `=`"),
    ("h = h[§t+1]", "future"),
    ("h = h[t-§0]", "from 1 to 1,048,576"),
    ("h = h[t-§1048577]", "from 1 to 1,048,576"),
    ("h = §b[t-1]", "same at every step"),
    ("h = §sigmod(b)", "did you mean `sigmoid`"),
    ("h = §w @ x", "did you mean `W`"),
    ("h = W @ (x - max(x, §X))", "does not reduce over X"),
    ("h = min(§H, b)", "write `amin(..., H)`, or `1 * H`"),
    ("param a = min(index(H), §H)\nh = a", "`min` compares two values"),
    ("h = §max(b)", "write `amax(...)`"),
    ("h = §min(b, b, b)", "takes 2 arguments, not 3"),
    ("h = §max(outer(x, b), X, H)", "write `amax(..., X, H)`"),
    ("h = §min(outer(x, b), (X, H))", "write `amin(..., X, H)`"),
    ("h = §max(b, dim=H)", "write `amax(..., H)`"),
    ("h = rmsnorm(b, §1e-6)", "write `eps=`"),
    ("h = sum(window(h[t-1], §4), H)", "`size N = 4`"),
    ("h = §[W, W] @ x", "a join cannot stand here"),
    ("h = at(x, X, §sum(1))", "`sum` cannot stand here"),
    ("h = b * §identity", "`I: (N, M) = identity`"),
    ("param U: X -> H\nh = U @ x + §x", "cannot combine H with X"),
    ("h = §x", "`h` is H, but its value is X"),
    ("h = (W * §x) @ x", "`@` applies a matrix, but `x` is an input"),
    ("h = §(2 * 3) @ x", "its left side has none"),
    ("param a: H\nh = (W * §a) @ x", "`a` is a vector"),
    ("h = §softmax(W) @ x", "cannot stand left of `@`"),
    ("h = §(W @ W) @ x", "one matrix and then the other"),
    ("param U: X -> H\nh = (U - §U.T) @ x", "differ in shape"),
    ("param U: X -> H\nh = sum(§U @ outer(x, b), H)", "the axis H twice"),
    ("h = W @ §outer(x, h[t-1])", "must state its shape"),
    ("h = §b.T", "can only stand left of `@`"),
    ("h = reshape(§x, H -> X)", "is along H"),
    ("h = reshape(x, §H)", "both sides of `->`"),
    ("h = sum(§window(h[t-1], H), H)", "would have the axis H twice"),
    ("size L = 2\nh = sum(window(§b, L), L)", "is a parameter, which is the same"),
    ("size L = 2 ** 21\nh = sum(§window(h[t-1], L), L)", "at most 1,048,576 steps"),
    ("size K = 3\nparam a: K\nh = at(a, K, §3)", "no entry 3 along K"),
    ("size K = 3\nparam a: K\nh = at(a, K, §1 / 2)", "no entry 0.5"),
    ("h = at(x, X, §b)", "an index is made of numbers"),
    ("size K = 3\nparam a: K\np, q = §split(a, K, K)\nh = sum(p)", "K has 3 entries, but K + K"),
    ("z = §[z[t-1], x]\nh = W @ z", "one of its own parts"),
    ("h = 1 + §split(x, X)", "whole right side"),
    ("size N = 65\nsize M = N\nparam A: (N, M)\nh = §logdet(A, N, M)", "up to 64, not 65"),
    ("size N = 2\nsize M = 3\nparam A: (N, M)\nh = §logdet(A, N, M)", "M has 3 entries"),
    ("param A: (X, H)\nh = §solve(A, A, X -> H)", "of `solve` would have the axis H twice"),
    ("h = grad(x, §b)", "give it an equation"),
    ("h = grad(sum(x), §2 * x)", "needs the name"),
    ("h = §complex(b, b)", "an output is real"),
    ("h = tanh(§complex(b, b))", "needs a real value"),
    ("h = abs(complex(b, b) ** §b)", "power of a complex value"),
    ("h = abs(§complex(b, b) ** 0.5)", "whole number, not 0.5"),
    ("param a = §complex(0, 1)\nh = a", "`a` is real"),
    ("h = h[t-1] + b\ninit h = §identity", "needs two axes"),
    ("h = h[t-1]\ninit h = §normal(0, 1)", "pass it in the state"),
    ("h = h[t-1]\ninit h = §a\na = W @ x", "`a` is an equation"),
    ("h = b\nassume §h < 1", "for an input, a parameter or a constant"),
    ("h = rmsnorm(b, eps=§b)", "`eps` is made of numbers"),
    ("h = §clip(b, 0, 1)", "`clamp(v, low, high)`"),
    ("h = W @ x * §W", "is a matrix"),
    ("h = W @ x + W @ §h[t-1]", "takes X, but is applied to H"),
    ("h = b + §h", "no delay"),
    ("h = b\n§h = b", "defined twice"),
    ("param §lambda\nh = b", "cannot register"),
    ("param §to\nh = b", "cannot register"),
    ("h = b\nparam §a, c = 1", "stated shape"),
    ("param a: §K\nh = a", "not a space"),
    ("init h = §x\nh = h[t-1]", "is an input"),
    ("param A: (X, H)\nh = §sum(A)", "needs an axis"),
    ("param A: (X, H)\nparam §a\nh = sum(a * A, X)", "must state its axes"),
    ("h = §dropout(b, 1.5)", "from 0 to 1"),
    ("h = b * §1e999999999", "range of float64"),
    ("h = b * §9 ** 9 ** 9", "too large"),
    ("size N = §1 / 2\nh = b", "positive integer"),
    ("h = " + "(" * 200 + "§(b" + ")" * 201, "nest at most"),
]


@pytest.mark.parametrize(("body", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_has_a_place_and_a_cause(body, cause):
    before = (HEAD + body).partition("§")[0].split("\n")
    with pytest.raises(CellError) as caught:
        stqla.parse(HEAD + body.replace("§", ""))
    place = (len(before), len(before[-1]) + 1)
    assert (caught.value.line, caught.value.column) == place
    assert cause in f"{caught.value.message} {caught.value.faults[0].help}"


def test_independent_faults_come_together(tmp_path):
    path = tmp_path / "bad.cell"
    path.write_text(HEAD + "z = tanh(x\nh = z $ 2\n")
    with pytest.raises(CellError) as caught:
        stqla.load(path)
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        f"{path}:3:9: error: this `(` is never closed",
        "  3 | z = tanh(x",
        "    |         ^",
        "",
        f"{path}:4:7: error: unexpected character `$`",
        "  4 | h = z $ 2",
        "    |       ^",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no cell"),
        ("#" * 1_000_001, "characters"),
        (HEAD + "param a" + ",a" * 10_000, "10,000"),
    ],
    ids=["empty", "long", "many"],
)
def test_limits(text, cause):
    with pytest.raises(CellError, match=cause):
        stqla.parse(text)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((4, 6), "both give the size of H"),
        ((0, 0), "positive integer"),
        ((4.5, None), "positive integer"),
        ((None, None), "not given"),
        ((5, 5), "`K` comes to 2.5"),
        ((4, 4, {"k": 1}), "did you mean `K`"),
        ((4, 4, None, {"e": 1}), "no constant `e`"),
        ((4, 4, None, {"d": 1.5}), "whole number"),
        ((4, 4, None, {"d": "1"}), "must be a number"),
        ((4, 4, None, {"p": -1}), "dropout rate"),
    ],
)
def test_bad_bindings(arguments, cause):
    cell = stqla.parse(
        "cell C(x: H) -> h\nsize K = H / 2\nconst d = 1\nconst p = 0\nh = dropout(x[t-d], p) / K"
    )
    with pytest.raises(CellError, match=cause):
        cell.bind(*arguments)


def test_the_reserved_names_cover_those_of_pytorch():
    assert {name for name in dir(torch.nn.Module()) if name[0] != "_"} <= MODULE_ATTRIBUTES


@pytest.mark.filterwarnings("ignore::stqla.CellWarning")
@pytest.mark.parametrize("name", catalog.names())
def test_damaged_cells_raise_nothing_else(name):
    rng, tokens = random.Random(name), re.findall(r"\w+|->|\*\*|\S|\n", str(stqla.load(name)))
    extras = ["scalar", "symmetric", "per", "outer", "sum", "index", "identity", "inf", "0", "\0"]
    words = [token for token in tokens if token.isalnum()] + extras
    for _ in range(20):
        damaged = list(tokens)
        at = rng.randrange(len(damaged))
        damaged[at] = rng.choice(words if damaged[at].isalnum() else [*tokens, ""])
        try:
            cell = stqla.parse(" ".join(damaged))
            cell.bind(4, 4)
        except CellError as error:
            assert error.line and error.message in str(error)
        else:
            assert stqla.parse(str(cell)) == cell


def places(text):
    with pytest.raises(CellError) as caught:
        stqla.parse(text)
    return [fault.span.line for fault in caught.value.faults]


def test_faults_of_syntax_names_and_spaces_come_together():
    body = "param U: X -> H\nz = U @ x + x\nf = sigmod(z)\ng = 1 +* 2\nh = f * g * q"
    assert places(HEAD + body) == [4, 5, 6, 7]


@pytest.mark.parametrize("name", ["tlstm", "lru", "mamba2", "mlstm"])
@pytest.mark.parametrize("damage", [" $", " + nothing"])
def test_one_fault_has_no_echo(name, damage):
    lines = str(stqla.load(name)).splitlines()
    for at, line in enumerate(lines):
        if line:
            assert places("\n".join([*lines[:at], line + damage, *lines[at + 1 :]])) == [at + 1]


@pytest.mark.parametrize("value", ["h", "h[t-1]", "w[t-1]", "conv(x)", "sort(x)", "glu(x)"])
def test_no_suggestion_that_could_not_be_meant(value):
    with pytest.raises(CellError) as caught:
        stqla.parse(f"cell C(x) -> y\nparam W\ny = W @ x + {value}")
    assert "did you mean" not in str(caught.value)


def test_a_solver_that_starts_from_a_number_is_told_how_to_start_from_a_vector():
    text = "cell C(x: H) -> y\nparam W\ndef f(v) = W @ v + x\ny = iterate(f, {}, 2)\n"
    with pytest.raises(CellError, match="`zero: H = 0`"):
        stqla.parse(text.format(0))
    stqla.parse(text.format("zero") + "zero: H = 0")
