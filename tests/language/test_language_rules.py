"""What valid cells mean."""

import copy
import pickle
from fractions import Fraction

import pytest
import torch

import stqla
from stqla import catalog
from stqla.ir import nodes
from stqla.primitives import PRIMITIVES

HEAD = "cell C(x) -> h\n"


def structure(cell):
    """The tree of `h`, without the places where its nodes were written."""
    return nodes.fold(
        cell.equations["h"].expr, lambda n, args: (n.op, n.name, str(n.detail), *args)
    )


@pytest.mark.parametrize(
    ("written", "grouped"),
    [
        ("(1 - a) * W @ x", "(1 - a) * (W @ x)"),
        ("-W @ x / a", "(-(W @ x)) / a"),
        ("W @ x ** 2 + a", "(W @ (x ** 2)) + a"),
        ("W @ W.T @ a", "W @ (W.T @ a)"),
        ("-a ** 2 ** -a - 1 - W @ x", "((-(a ** (2 ** (-a)))) - 1) - (W @ x)"),
        ("a + 1 < W @ x * 2", "(a + 1) < ((W @ x) * 2)"),
        ("σ(a) ⊙ a ∘ a − W @ x[t−1]", "sigmoid(a) * a * a - W @ x[t-1]"),
        ("a + # why\n\n max(a\n, W @ x[t])", "a + max(a, W @ x)"),
    ],
)
def test_grouping(written, grouped):
    first, second = (stqla.parse(f"{HEAD}param W, a\nh = {e}") for e in (written, grouped))
    assert structure(first) == structure(second)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.rstrip().replace("Wz", "𝑊z"),
    ],
)
def test_untidy_files_give_the_same_cell(change, tmp_path):
    tidy = stqla.load("tlstm")
    (tmp_path / "a.cell").write_bytes(change(tidy.text).encode())
    assert stqla.load(tmp_path / "a.cell") == stqla.parse(change(tidy.text)) == tidy


def test_declarations_shadow_keywords_and_built_ins():
    cell = stqla.parse(HEAD + "param pi, α\nmean = mean(x)\ncell = pi\nh̃ = cell * α\nh = h̃ * mean")
    assert list(cell.params) == ["pi", "α"]
    assert [cell.equations[name].axes for name in ("mean", "cell")] == [(), ("H",)]


def test_spaces_are_inferred():
    cell = stqla.parse("""cell C(x, dt: scalar) -> y: Y
        size G = 2
        size K = 3
        param Wk: X -> (K, G)
        param R: K -> K per G
        param Wv, Wy, b, mix, s0
        init S = s0 * outer(b, R0)
        param R0: (G, K)
        n = n[t-1] + dt
        S = S[t-1] + outer(R @ Wk @ (mix * x), Wv @ x + b + s0)
        y = n * Wy @ sum(S, G, K)""")
    sizes = cell.bind(5, 7, {"Y": 4}).sizes
    shapes = {name: cell.params[name].shape(sizes) for name in ("Wk", "R", "Wv", "Wy", "mix")}
    assert shapes == {"Wk": (6, 5), "R": (2, 3, 3), "Wv": (7, 5), "Wy": (4, 7), "mix": (5,)}
    assert (cell.equations["n"].axes, cell.equations["S"].axes) == ((), ("H", "G", "K"))


def test_what_reaches_no_output_is_dropped():
    with pytest.warns(stqla.CellWarning) as caught:
        cell = stqla.parse(HEAD + "param a, V\nparam b = a\ninit h = b\nz = V @ x\nh = h[t-1]")
    assert len(caught) == 2
    assert (list(cell.params), list(cell.values)) == (["a", "b"], ["x", "h"])


def test_the_ir_keeps_what_was_written():
    cell = stqla.parse("cell C(x: H) -> h\nh = (x - x) * (x - x)")
    expr = cell.equations["h"].expr
    assert pickle.loads(pickle.dumps(expr)) == copy.deepcopy(expr) == expr
    renamed = expr.xreplace({cell.values["x"]: nodes.Input("u", ("H",))})
    assert str(renamed) == "(u - u) * (u - u)"
    assert [node.op for node in cell.reads] == ["input", "sub", "sub", "mul", "equation"]
    assert pickle.loads(pickle.dumps(cell)) == cell != stqla.load("rnn")


def test_a_derivative_is_made_of_the_nodes_that_were_written():
    cell = stqla.parse("cell C(x: H, s: scalar) -> h\nh = x / (s - s)")
    quotient = cell.equations["h"].expr
    top, bottom = PRIMITIVES["div"].grads(quotient.m, nodes.literal(1), quotient, *quotient.args)
    assert (str(top), top.axes) == ("1 / (s - s)", ())
    assert (str(bottom), bottom.axes) == ("-1 * (x / (s - s) / (s - s))", ("H",))
    assert str(top - top) == "1 / (s - s) - 1 / (s - s)"
    assert quotient in nodes.postorder(bottom)


def test_defaults_follow_overrides():
    cell = stqla.parse(
        "cell C(x: (G, K)) -> y: (G, K)\nsize G = 2\nconst d = 2 ** layer\nconst r = d / K\n"
        "y = r * x[t-d]"
    )
    binding = cell.bind(6, None, layer=2, layers=3)
    assert binding.sizes == {"G": 2, "K": 3}
    assert binding.consts == {"layer": 2, "layers": 3, "d": 4, "r": Fraction(4, 3)}
    assert cell.bind(6, None, {"G": 3}, {"d": 5}).consts["r"] == Fraction(5, 2)


def test_a_file_of_several_cells(tmp_path):
    path = tmp_path / "two.cell"
    path.write_text("cell A(x: H) -> h\nh = x\ncell B(x: H) -> h\nh = -x")
    assert catalog.load_all(path)[1] == stqla.load(path, name="B")
    with pytest.raises(stqla.CellError, match="several cells here: A, B"):
        stqla.load(path)


def test_long_cells_do_not_overflow_the_stack():
    chain = "".join(f"v{i} = tanh(v{i + 1})\n" for i in range(2000))
    cell = stqla.parse(f"cell C(x: H) -> v0\n{chain}v2000 = {' + '.join(['x'] * 2000)}")
    assert len(cell.reads) == 1 + 2 * 2000 + 2000
    long_sum = cell.equations["v2000"].expr
    assert long_sum in stqla.parse(cell.text).reads
    renamed = nodes.fold(long_sum, lambda n, args: n.func(*args) if args else nodes.Input("u"))
    assert str(renamed) == " + ".join(["u"] * 2000)
    assert pickle.loads(pickle.dumps(stqla.check(cell))).strong
    assert pickle.loads(pickle.dumps(cell)) == cell


def test_stored_text_may_still_compare_with_the_size_of_an_axis():
    text = "cell C(x: H) -> h\nh = max(x, H)"
    stored = pickle.loads(pickle.dumps(catalog.read(text)))
    x = torch.tensor([[[1.0, 2.0, 5.0]]])
    for cell in (stored, stqla.parse(text.replace(", H)", ", 1 * H)"))):
        assert stqla.compile(cell, 3, 3, backend="reference")(x)[0].tolist() == [[[3, 3, 5]]]
    assert stqla.parse("cell C(x: H) -> h\nsize K = 2\nh = max(x, K)").outputs == {"h": ("H",)}
