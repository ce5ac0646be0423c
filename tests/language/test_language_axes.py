"""The axes and sizes that the front end infers, and the gradients that it writes out."""

import pytest
import torch

import stqla
from tests.nn.test_module_emit import check_against_compiled

HEAD = "cell C(x) -> h\n"


def shapes(body, *sizes, **options):
    rnn = stqla.compile(stqla.parse(HEAD + body), *sizes, backend="reference", **options)
    return {name.removeprefix("l0."): tuple(p.shape) for name, p in rnn.state_dict().items()}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("param W\nh = tanh(W @ [h[t-1], x, 1])", {"W": (5, 9)}),
        ("param W, b\ng, u = split(W @ x + b, H, H)\nh = g * u", {"W": (10, 3), "b": (10,)}),
        (
            "size Z\nparam W: X -> Z\ng, u = split(W @ x, scalar, H)\nh = g * u",
            {"W": (6, 3)},
        ),
        (
            "size G = 2\nsize K = 4\nparam W, U\nh = U @ sum(reshape(W @ [x, x], Z -> (G, K)), G)"
            "\nsize Z",
            {"W": (8, 6), "U": (5, 4)},
        ),
        ("param W, M, U\nh = U @ x + (abs(W) * M - W.T) @ h[t-1]", {"M": (5, 5), "U": (5, 3)}),
        ("size K = 2\nparam W, A: X -> K\nparam U\nh = dot(U @ x, (W + A) @ x, K)", {"U": (2, 3)}),
        ("param B: complex X -> H\nparam a: complex\nh = abs(a * B @ x)", {"a": (5, 2)}),
    ],
)
def test_parameters_take_the_shapes_that_they_must(body, expected):
    assert expected.items() <= shapes(body, 3, 5).items()


def test_an_initial_value_broadcasts_over_the_axes_of_its_parameter():
    cell = stqla.parse(HEAD + "param W: X -> H = X * index(H) + index(X)\nh = W @ x")
    assert stqla.compile(cell, 3, 5).l0.W.flatten().tolist() == list(range(15))


@pytest.mark.parametrize("inner", ["q", "q[t-1]"])
@pytest.mark.parametrize("argument", ["W @ x", "s[t-1]"])
def test_an_instance_gives_back_the_axes_of_its_argument(inner, argument):
    cell = stqla.parse(f"""
        cell Pool(q: (G, K)) -> o: G
          o = sum({inner}, K)
        cell C(x) -> y: scalar
          size P = 2
          size Q = 3
          param W: X -> (P, Q)
          u = Pool({argument})
          v = tanh(u)
          s = v * W @ x
          y = sum(s, P, Q)
    """)
    assert cell.values["v"].axes == ("P",)


def test_a_join_can_give_the_hidden_size():
    assert stqla.compile(stqla.parse(HEAD + "h = [x, x[t-1]]"), 3).output_size == 6


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("param W: X -> K\nh = reshape(W @ x, K -> H)", 6),
        ("size G = 2\nparam W: X -> (G, K)\nh = reshape(R @ W @ x, (G, K) -> H)", 6),
        ("param W: X -> K\nh = [W @ x, W @ x[t-1]]", 3),
        ("param W: X -> K\nh = [W @ x, 1, x]", 2),
        ("param W: K -> H\n_, a = split(x, scalar, K)\nh = W @ a", 6),
        ("param W: X -> K\nh = Id(W @ x)\ncell Id(u: N) -> v: N\nv = u", 6),
    ],
)
def test_the_size_of_a_whole_gives_that_of_its_part(body, rows):
    body = "size K\n" + "param R: K -> K\n" * ("R" in body) + body
    assert shapes(body, 3, 6)["W"][0] == rows
    check_against_compiled(stqla.parse(HEAD + body), 3, 6)


def test_a_whole_that_its_parts_cannot_fill_is_refused():
    with pytest.raises(stqla.CellError, match=r"`K` comes to 2\.5, where H is 5"):
        shapes("size K\nparam W: X -> K\nh = [W @ x, W @ x[t-1]]", 3, 5)


@pytest.mark.parametrize("body", ["h = sum([x, x])", "param W\nh = W @ [[x, 1], x]"])
def test_a_join_whose_space_nothing_names_prints_as_an_equal_cell(body):
    cell = stqla.parse(HEAD + body)
    assert stqla.parse(str(cell)) == cell


def test_sizes_that_do_not_add_up_show_the_use_and_the_declarations():
    cell = stqla.parse(HEAD + "size Z = 7\nparam W: Z -> H\nh = W @ [x, h[t-1]]")
    with pytest.raises(stqla.CellError, match=r"Z has 7 entries, but X \+ H has 8") as caught:
        stqla.compile(cell, 3, 5)
    assert caught.value.line == 4
    assert "Z is 7" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        ("h = normal(0, 1)", ("H",)),
        ("h = W @ x + 0.1 * normal(0, 1)", ("H",)),
        ("h = W @ (x + uniform(0, 1))", ("X",)),
        ("h = W @ x + U @ bernoulli(0.5)\nparam U: X -> H", ("X",)),
        ("h = W @ x + normal(sum(x), 1)", ("H",)),
        ("h = sum(outer(x, W @ x) + normal(x, 1), X)", ("X",)),
        ("e = normal(0, 1)\nh = e * W @ x", ()),
    ],
)
def test_a_draw_takes_axes_from_its_arguments_then_its_partner_then_its_equation(body, axes):
    cell = stqla.parse(HEAD + "param W\n" * ("W" in body) + body)
    assert [node.axes for node in cell.reads if node.op == "noise"] == [axes]


GRAD = """
cell C(x: (N, M)) -> h: (N, M), loss: scalar
  size N = 3
  size M = 3
  size L = 2
  size Z = N * M
  param W, U: N -> N
  param A: complex N -> M
  param a: M
  v = {variable}
  a1, a2, a3 = split(v, M, M, M)
  inner = {inner}
  loss = sum(reshape(outer(inner, x) * 0 + inner, (N, M) -> Z)) / Z
  h = grad(loss, v)
"""


@pytest.mark.filterwarnings("ignore::stqla.CellWarning")
@pytest.mark.parametrize(
    "inner",
    [
        "sin(v) * a + sum(v ** 3, M)",
        "layernorm(v, M) * a + softmax(v, N) * v + logsumexp(v, N, M) + amax(v, M)",
        "tanh((abs(W) - U.T) @ v) * v",
        "reshape(v, (N, M) -> (M, N)) * v * a + at(v * v, N, 1)",
        "sum([a1 * a3, sum(a2), a] ** 2) + dot(a1, a2)",
        "cumsum(v, N) ** 2 + gelu(v) * elu(v) + clamp(v, -0.5, a)",
        "solve(v + 4 * identity, sum(v, M), N -> M) * a + logdet(v + 4 * identity, N, M)",
        "abs(A @ sum(v, M)) + imag(exp(complex(v, v * v)) / conj(complex(2, v)) ** 2)",
        "real(complex(2, v) ** -2) + rmsnorm(v, M, eps=1 / 4)",
        "sum(window(v, L) ** 2, L) * a",
        "grad(sum(tanh(v) * v, M) ** 2, v) ** 2",
    ],
)
def test_grad_is_the_gradient_that_autograd_finds(inner):
    cell = stqla.parse(GRAD.format(variable="x", inner=inner))
    rnn = stqla.compile(cell, backend="reference", dtype=torch.float64)
    x = torch.randn(1, 4, 9, dtype=torch.float64, requires_grad=True)
    (h, loss), _ = rnn(x)
    torch.testing.assert_close(h, torch.autograd.grad(loss.sum(), x)[0])
    assert all(str(equation.expr) for equation in cell.core.equations.values())


def test_grad_counts_only_the_paths_through_its_name():
    text = (
        "cell C(x) -> a: X, b: X\nv = x\na = grad(v * x * x[t-1], v)\nb = grad(x * x[t-1], x[t-1])"
    )
    x = torch.randn(4, 2, 3)
    (a, b), _ = stqla.compile(stqla.parse(text), 3, backend="reference")(x)
    torch.testing.assert_close(a[1:], x[1:] * x[:-1])
    torch.testing.assert_close(b, x)


def test_grad_finds_a_delayed_name_within_a_window():
    text = "cell C(x) -> h: X\nsize L = 3\nh = grad(window(x, L) ** 2 * index(L), x[t-1])"
    x = torch.randn(4, 2, 3)
    h, _ = stqla.compile(stqla.parse(text), 3, backend="reference")(x)
    torch.testing.assert_close(h[1:], 2 * x[:-1])


def test_grad_reads_the_draws_of_its_loss():
    text = "cell C(x) -> h: X, y: X\ny = dropout(x, 0.5) + normal(0, x)\nh = grad(y, x)"
    x = torch.randn(4, 2, 3)
    (h, y), _ = stqla.compile(stqla.parse(text), 3, backend="reference")(x)
    torch.testing.assert_close(h * x, y)


def test_gradients_of_gradients_are_refused_before_they_explode():
    lines = [f"g{i + 1} = grad(sin(g{i}) * cos(g{i}), x)" for i in range(40)]
    with pytest.raises(stqla.CellError, match="at most"):
        stqla.parse("\n".join(["cell C(x) -> g40: X", "g0 = sin(x)", *lines]))
