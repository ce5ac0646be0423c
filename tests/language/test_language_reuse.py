"""Functions, instances and `iterate` mean what they would if they were written out."""

import pickle
import random
import re
import time
import warnings

import pytest
import torch

import stqla
from stqla import CellError
from stqla.diagnostics import suggest
from stqla.ir import printer

HEAD = "cell C(x: H) -> y\n"
WIDTH = 4
LEAKY = """
cell Leaky(x) -> h
  const a = 0.5
  param W
  init h = 1
  h = a * h[t-1] + tanh(W @ x)
"""


def build(source, **options):
    """Parameters are drawn in the order declared, so alike cells get equal weights."""
    cell = stqla.parse(source) if isinstance(source, str) else source
    torch.manual_seed(0)
    return stqla.compile(cell, WIDTH, WIDTH, backend="reference", **options).double()


def sequence():
    return torch.randn(5, 2, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def results(source, **options):
    rnn, x = build(source, **options), sequence().requires_grad_()
    y = rnn(x)[0]
    return y, *torch.autograd.grad(y.square().sum(), [x, *rnn.parameters()])


# Each is a packed spelling, and the same cell written out by hand.
PAIRS = {
    "a value is delayed": (
        f"def diff(v) = v - v[t-1]\n{HEAD}y = diff(diff(tanh(x)))",
        f"{HEAD}a = tanh(x)\nb = a - a[t-1]\ny = b - b[t-1]",
    ),
    "a number is delayed": (
        f"def diff(v) = v - v[t-1]\n{HEAD}y = x * diff(3)",
        f"{HEAD}a = 3\ny = x * (a - a[t-1])",
    ),
    "matrices pass through": (
        "def back(M, v) = M.T @ v\ndef both(A, s, v) = back(abs(A) * s, A @ v)\n"
        f"{HEAD}param W, U\ny = both(W - U, 2, x)",
        f"{HEAD}param W, U\ny = (abs(W - U) * 2).T @ (W - U) @ x",
    ),
    "axes pass through": (
        "def heads(v, A, B) = reshape(v, A -> B)\ndef unit(v, A) = v * rsqrt(sum(v * v, A))\n"
        f"{HEAD}size G = 2\nsize K = 2\ny = heads(unit(heads(x, H, (G, K)), K), (G, K), H)",
        f"{HEAD}size G = 2\nsize K = 2\na = reshape(x, H -> (G, K))\n"
        "y = reshape(a / sqrt(sum(a * a, K)), (G, K) -> H)",
    ),
    "arguments capture nothing": (
        f"{HEAD}param b\ndef f(v) = v + b\ndef g(b, x) = f(b * x)\ny = g(x, 2)",
        f"{HEAD}param b\ny = x * 2 + b",
    ),
    "declarations capture nothing": (
        "def cap(v) = min(v * pi, inf)\ncell D(x: H) -> h\nh = max(x, -inf) + layers\n"
        f"{HEAD}pi = x\ninf = cap(pi)\nlayers = D(inf)\ny = layers",
        f"{HEAD}y = x * pi + 1",
    ),
    "values capture no sizes or numbers": (
        f"def f(v) = v * H * pi + layers + sum(v, H)\n{HEAD}size pi = 2\nsize layers = 3\n"
        "param H\ny = f(H @ x)",
        f"{HEAD}param W\ny = W @ x * H * pi + 1 + sum(W @ x)",
    ),
    "a count captures no constant": (
        "def f(v) = iterate(tanh, v, H - layers)\n"
        f"{HEAD}const H = 1\nsize layers = 2\ny = H * f(x)",
        f"{HEAD}y = tanh(tanh(tanh(x)))",
    ),
    "a gradient's own names capture nothing": (
        f"{HEAD}y._d1 = 3 * x\ny = grad(tanh(x * x), x) + y._d1",
        f"{HEAD}y = 2 * x * (1 - tanh(x * x) ** 2) + 3 * x",
    ),
    "a function hides a built-in": (
        f"def relu(v) = 2 * v\n{HEAD}def tanh(v) = relu(v) + 1\ny = tanh(x)",
        f"{HEAD}y = 2 * x + 1",
    ),
    "a function splits": (
        f"def halves(z, A) = split(z * 2, A, A)\n{HEAD}_, y = halves([x, tanh(x)], H)",
        f"{HEAD}y = tanh(x) * 2",
    ),
    "a gradient is by the argument": (
        f"{HEAD}def slope(v) = grad(v * v * x, v)\ny = slope(x) + slope(3 + 0 * x)",
        f"{HEAD}y = 2 * x * x + 6 * x",
    ),
    "iterate counts from 0": (
        f"{HEAD}param W\ndef f(v, i) = tanh(W @ v) + i * at(x, H, i + 1)\ny = iterate(f, x, 3)",
        f"{HEAD}param W\na = tanh(W @ x)\nb = tanh(W @ a) + at(x, H, 2)\n"
        "y = tanh(W @ b) + 2 * at(x, H, 3)",
    ),
    "iterate is passed functions": (
        "def twice(f, v) = iterate(f, v, 2)\ndef g(v) = twice(tanh, v) + 1\n"
        f"{HEAD}y = twice(g, iterate(g, x, 0))",
        f"{HEAD}y = tanh(tanh(tanh(tanh(x)) + 1)) + 1",
    ),
    "iterate makes delays": (
        f"{HEAD}def tap(v, i) = v / 2 + x[t-2*i]\ny = iterate(tap, 0, 3)",
        f"{HEAD}y = x / 4 + x[t-2] / 2 + x[t-4]",
    ),
    "a delay has several terms": (
        f"{HEAD}def tap(v, i) = v / 2 + x[t-i-2+1]\ny = iterate(tap, 0, 2)",
        f"{HEAD}y = x[t-1] / 2 + x[t-2]",
    ),
    "functions stand in every statement": (
        f"def half(v) = v / 2\ndef root(v) = half(v + 2 / v)\n{HEAD}size K = half(H)\n"
        "const r = iterate(root, 1, 40)\nparam b = half(K)\ninit y = half(b)\ny = r * y[t-1] + x",
        f"{HEAD}param b = 1\ninit y = b / 2\ny = sqrt(2) * y[t-1] + x",
    ),
    "instances have their own state": (
        f"{LEAKY}{HEAD}u = Leaky(x + y[t-1])\ny = Leaky(u, a=1 / H)",
        f"{HEAD}param W, V\ninit u = 1\ninit h = 1\nu = u[t-1] / 2 + tanh(W @ (x + y[t-1]))\n"
        "h = h[t-1] / 4 + tanh(V @ u)\ny = h",
    ),
    "instances nest": (
        f"{LEAKY}cell Two(x) -> p, q\np = Leaky(x)\nq = 2 * reshape(p.h[t-1], p.H -> H)\n"
        f"{HEAD}size N = 3\nparam U: N -> H\n_, v = Two(x, H=N)\ny = U @ v",
        f"{HEAD}size N = 3\nparam U: N -> H\nparam W: H -> N\ninit h = 1\n"
        "h = h[t-1] / 2 + tanh(W @ x)\ny = U @ (2 * h[t-1])",
    ),
    "an instance's names may be T and H": (
        "cell Heat(x) -> h\nparam H\nT = H @ x\nh = T + H @ H.T @ T[t-1]\n"
        f"{HEAD}u = Heat(x)\ny = u * sum(u.T)",
        f"{HEAD}param W\na = W @ x\ny = (a + W @ W.T @ a[t-1]) * sum(a)",
    ),
    "a static input starts an instance": (
        "cell Hold(x: H, s: H static) -> h\ninit h = s\nh = h[t-1] + x\n"
        f"{HEAD}param b\ny = Hold(x, 2 * b)",
        f"{HEAD}param b\ninit y = 2 * b\ny = y[t-1] + x",
    ),
    "a join makes a space": (
        f"def mix(M, a, b) = M @ [a, b]\n{HEAD}param W\ny = tanh(mix(W, y[t-1], x))",
        f"{HEAD}size Z = 2 * H\nparam W: Z -> H\ny = tanh(W @ [y[t-1], x])",
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_packed_cell_computes_what_it_does_written_out(name):
    packed, plain = PAIRS[name]
    torch.testing.assert_close(results(packed), results(plain))
    assert stqla.check(stqla.parse(packed)).strong == stqla.check(stqla.parse(plain)).strong


@pytest.mark.parametrize("name", PAIRS)
def test_a_printed_cell_is_the_same_cell(name):
    cell = stqla.parse(PAIRS[name][0])
    again = stqla.parse(str(cell))
    assert again == cell == pickle.loads(pickle.dumps(cell))
    assert printer.source(again) == printer.source(cell)


@pytest.mark.parametrize(
    "name", [name for name in PAIRS if "capture" not in name and "T" not in name]
)
def test_the_written_out_form_is_source(name):
    cell = stqla.parse(PAIRS[name][0])
    again = stqla.parse(printer.source(cell))
    assert list(again.params) == list(cell.params) and again.delays == cell.delays


def test_a_cell_is_printed_as_written_with_its_shapes():
    source = f"def idle(v) = v\ndef f(M,v)=(M@([v[t-1],v]))\n{HEAD}param W # why\ny[t] = f(W, x[t])"
    assert str(stqla.parse(source)).splitlines() == [
        "def f(M, v) = M @ [v[t-1], v]",
        "",
        "cell C(x: H) -> y: H",
        "  size Z = H + H",
        "  param W: Z -> H",
        "  y = f(W, x)",
    ]


def test_keys_are_stable_under_edits_elsewhere():
    shared = f"{LEAKY}{HEAD}def diff(v) = v - v[t-1]\nsize L = 2\nu = Leaky(x)\n"
    equation = "y = diff(u) + diff(z) + sum(window(2 * x, L), L)\n"
    keys = {"l0.u.h", "l0.y._diff.v", "l0.y._diff2.v", "l0.y._window"}
    rnn = build(f"{shared}{equation}z = x")
    assert set(rnn(sequence())[1]) == keys and list(rnn.state_dict()) == ["l0.u.W"]
    edited = build(f"# A comment.\n{shared}z = diff(x)\n{equation}")
    assert set(edited(sequence())[1]) == keys | {"l0.z._diff.v"}


def test_an_argument_is_drawn_once_and_a_body_each_time():
    shared = "def zero(v) = v - v\ndef noise() = normal(0, 1)\n" + HEAD
    x = sequence()
    assert not build(f"{shared}y = zero(normal(x, 1))")(x)[0].any()
    assert build(f"{shared}y = 0 * x + noise() - noise()")(x)[0].all()
    weights = build(f"{shared}param a = zero(noise())\nparam b = noise() - noise()\ny = a + b + x")
    assert not weights.l0.a.any() and weights.l0.b.all()


@pytest.mark.parametrize("name", ["e", "_e"])
def test_an_instance_draws_what_its_cell_does_alone(name):
    callee = f"cell D(x: H) -> y\n{name} = normal(0, 1)\ny = 0 * x + {name}\n"
    y = build(f"{callee}{HEAD}y = D(x)")(sequence())[0]
    assert (y == y[..., :1]).all() and y.all()


def test_a_mask_takes_no_key_that_the_cell_has():
    cell = stqla.parse(f"{HEAD}y._mask = y._mask[t-1] + x\ny = locked_dropout(x, 0.5) + y._mask")
    assert list(cell.locked.values()) == ["y._mask2"]


COUNTED = {
    "a constant": ("const n = 2", "n", {"consts": {"n": 5}}, [5]),
    "to nothing": ("const n = 2", "n", {"consts": {"n": 0}}, [0]),
    "from nothing": ("const n = 0", "n", {"consts": {"n": 3}}, [3]),
    "a size": ("size N = 1", "N + 1", {"sizes": {"N": 3}}, [4]),
    "no default": ("", "H", {}, [WIDTH]),
    "the layer": ("", "2 * layer", {"num_layers": 2}, [0, 2]),
    "an iterated count": (
        "const m = 1\ndef double(v) = 2 * v\nconst n = iterate(double, 1, m)",
        "n",
        {"consts": {"m": 2}},
        [4],
    ),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_layer_has_its_own_count(name):
    declared, count, options, counts = COUNTED[name]
    source = f"{HEAD}{declared}\nparam W\ndef f(v) = tanh(W @ v)\ny = iterate(f, x, {count})"
    for cell in (stqla.parse(source), stqla.parse(str(stqla.parse(source)))):
        rnn, expected = build(cell, **options), sequence()
        for weights, times in zip(rnn.parameters(), counts, strict=True):
            for _ in range(times):
                expected = torch.tanh(expected @ weights.T)
        torch.testing.assert_close(rnn(sequence())[0], expected)
        torch.testing.assert_close(pickle.loads(pickle.dumps(rnn))(sequence())[0], expected)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_a_count_and_the_axis_that_it_walks_change_together(size):
    source = f"{HEAD}size K = 4\nparam w: K\ndef f(v, i) = v * at(w, K, i)\ny = iterate(f, x, K)"
    rnn = build(source, sizes={"K": size})
    torch.testing.assert_close(rnn(sequence())[0], sequence() * rnn.l0.w.prod())


@pytest.mark.parametrize("size", [1, 3])
def test_an_argument_gives_an_instance_its_default_count(size):
    callee = "cell Sum(v: K) -> s: scalar\nsize K = 8\ndef f(s, i) = s + at(v, K, i)\n"
    caller = f"{HEAD}size N = {size}\nparam w: N\nu = Sum(w)\ny = u * x"
    cell = stqla.parse(f"{callee}s = iterate(f, 0, K)\n{caller}")
    assert sum(node.op == "at" for node in cell.reads) == size
    rnn = build(cell)
    torch.testing.assert_close(rnn(sequence())[0], sequence() * rnn.l0.w.sum())


@pytest.mark.parametrize(
    ("axis", "declared", "sizes", "count"),
    [("H", "size _N = 2", {"y._N": 5}, 5), ("_N", "", {}, WIDTH), ("_N", "size _N = 7", {}, WIDTH)],
)
def test_a_count_follows_a_private_size(axis, declared, sizes, count):
    callee = f"cell D(v: {axis}) -> s: {axis}\n{declared}\ndef f(a) = a + 1\n"
    rnn = build(f"{callee}s = iterate(f, v, _N)\n{HEAD}y = D(x)", sizes=sizes)
    torch.testing.assert_close(rnn(sequence())[0], sequence() + count)


@pytest.mark.parametrize("declared", ["param layers: scalar = 3", "layers = 3"])
def test_a_proof_tells_the_stacks_number_from_a_value_of_its_name(declared):
    source = f"def n() = layers\n{HEAD}{declared}\ny = (layers - n()) * y[t-1] + x"
    y = build(source)(torch.ones(4, 1, WIDTH, dtype=torch.float64))[0]
    assert y[:, 0, 0].tolist() == [1, 3, 7, 15]
    assert not stqla.check(stqla.parse(source)).loops[0].stable


def test_unrollings_are_kept_and_told_apart():
    cell = stqla.parse(f"{HEAD}const n = 2\ny = iterate(tanh, x, min(n, 3))")
    default, three, four = (cell.unrolled(cell.bind(4, 4, consts={"n": n})) for n in (2, 3, 4))
    assert default is cell and three is four and three != cell
    assert pickle.loads(pickle.dumps(three)) == three
    assert three.unrolled(cell.bind(4, 4)) is cell
    assert cell.counted(cell.bind(4, 4)) == [("const", "n")]
    with pytest.raises(CellError, match=r"<cell>:3:.* is 0\.5"):
        cell.bind(4, 4, consts={"n": 0.5})
    with pytest.raises(CellError, match="the size of N is not given"):
        stqla.parse(f"{HEAD}size N\ny = iterate(tanh, x, N)").bind(4, 4)


def test_the_cell_of_a_file_is_the_one_that_no_other_calls():
    source = f"{HEAD}y = Leaky(x)\n{LEAKY}"
    assert stqla.parse(source).name == "C" and stqla.parse(source, name="Leaky").name == "Leaky"
    with pytest.raises(CellError, match="several cells here: C, D\n"):
        stqla.parse(f"{source}cell D(x) -> y\ny = Leaky(x)")


def test_a_callee_warns_once_and_only_of_its_own_faults():
    callee = "cell D(x: H) -> p, q\nparam b, idle\np = x\nq = b * x\n"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stqla.parse(f"def f(a, b) = a\n{callee}{HEAD}u, _ = D(x)\nv, _ = D(u)\ny = f(v, x)")
    assert [str(each.message).splitlines()[0] for each in caught] == [
        "<cell>:3:10: warning: `idle` reaches no output, so it is dropped"
    ]


def test_new_keywords_are_still_names():
    source = """cell C(use: complex, static: H) -> assume: complex
      size per = 2
      param W: complex -> complex
      iterate = W @ use
      assume = iterate * sum(static)"""
    cell = stqla.parse(source)
    assert cell.outputs == {"assume": ("complex",)} and not cell.params["W"].complex


def test_a_keyword_may_start_a_continuation_line():
    first, second = (f"{HEAD}y = rmsnorm(x,{gap}eps=1) + layernorm(x,{gap}eps=2)" for gap in " \n")
    assert stqla.parse(first) == stqla.parse(second)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 <= x < 2", ["x >= 0", "x < 2"]),
        ("c > x[t] >= -c", ["x < c", "x >= -c"]),
        ("c <= x", ["x >= c"]),
        ("pi > c", ["c < pi"]),
    ],
)
def test_an_assumption_has_its_name_on_the_left(written, meant):
    cell = stqla.parse(f"{HEAD}const c = 1\nassume {written}\ny = x")
    assert list(map(str, cell.assumptions)) == meant


# § marks where the fault must point, and ¶ a line that it must also show.
FAULTS = [
    ("¶def f(v) = §f(v)\n@y = x", "`f` is recursive"),
    ("¶def f(v) = g(v)\ndef g(v) = iterate(§f, v, 0)\n@y = f(x)", "f -> g -> f"),
    ("¶cell D(x) -> y\ny = C(x)\n@y = §D(x)", "D -> C -> D"),
    ("¶@y = §C(x)", "`C` is recursive"),
    ("¶def w(f) = iterate(f, f, 1)\n@y = §w(w)", "nest at most"),
    ("¶def f(v) = v\n@y = §f(x, x)", "takes 1 argument, not 2"),
    ("¶def f(v) = v\n@y = f(§v=x)", "by position"),
    ("def f(v) = v\n@y = §f + x", "`f` is a function"),
    ("def f(v, §v) = v\n@y = x", "two arguments"),
    ("¶def f(v) = v\ndef §f(v) = v\n@y = x", "two functions"),
    ("def f(v) = v + §b\n@param b\ny = f(x)", "reads only its arguments"),
    ("@def f(v) = v + §nothing\ny = x", "`nothing` is not declared"),
    ("def f(v, w) = v\n@y = f(x, §nothing)", "`nothing` is not declared"),
    ("def scale(v) = v\n@y = §scael(x)", "did you mean `scale`"),
    ("def f(a, b) = a + §b\n@size K = 2\nparam k: K\n¶y = f(x, k) + f(x, k)", "cannot combine"),
    ("def f(v) = §v[t-1]\n@¶init y = f(1)\ny = y[t-1] + x", "only be used in an equation"),
    ("def f(v)§:\n@y = x", "one expression"),
    ("@y = iterate(tanh, x, §1.5)", "is 1.5"),
    ("@y = iterate(tanh, x, §-1)", "whole number"),
    ("@y = iterate(tanh, x, §1e9)", "to 4,096"),
    ("¶def f(v) = v\n@y = iterate(f, x, §5000)", "is 5000"),
    ("@¶const n = 6000\ny = iterate(tanh, x, §n)", "is 6000"),
    ("def f(v) = v + §x\n@y = f(x)", "pass it as one"),
    ("@y = iterate(tanh, x, §x)", "numbers, constants and sizes"),
    ("@y = iterate(§x, x, 2)", "name of a function"),
    ("¶def f(a, b, c) = a\n@y = iterate(§f, x, 2)", "cannot be iterated"),
    ("@const §n = iterate(tanh, 1, n)\ny = x * n", "defined by itself"),
    ("¶cell D(x: H) -> y\ny = x\n@y = 2 * §D(x)", "whole right side"),
    ("¶cell D(x: H) -> y\ny = x\n@y = §D(x, x)", "takes 1 argument"),
    ("¶cell D(x: H) -> y\ny = x\n@y, z = §D(x)", "has 1 output, not 2"),
    ("¶cell D(x: H) -> y\nconst rate = 1\ny = x\n@y = D(x, §rat=2)", "did you mean `rate`"),
    ("cell D(x: H) -> y\ny = x + §z\n@z = x\n¶u = D(z)\ny = D(u)", "not declared"),
    ("cell D(x: H) -> y\ny = x +§\n@u = D(x)\ny = D(u.y)", "expected an expression"),
    ("cell D(x: H) -> §y\nz = x\n@¶y = D(x)", "has no equation"),
    ("cell D(x: H) -> y\ny = x\n@¶y = D(x)\nparam §y.b", "those of the instance"),
    ("@def f(v) = v +§\ndef g(v) = v\ny = iterate(f, x, 2)", "expected an expression"),
    ("def f(v, i) = v[t-2*§i]\n@¶y = f(x, nothing)", "`nothing` is not declared"),
    ("def f(v) = §clip(v, 0, 1)\n@y = f(x)", "`clamp(v, low, high)`"),
    ("def f(g, v) = §g(v)\n@y = f(tanh, x)", "`iterate(g, v, 1)`"),
    ("cell C(x: H) -> y:§\nparam b\ny = x * b", "no colon"),
    ("@y = §GRU(x)", "`use gru`"),
    ("@y, z = §x", "2 names"),
    ("@y, z = §split(x, H)", "1 piece"),
    ("@§_, _ = split(x, H, H)\ny = x", "discards all"),
    ("@y = x\nassume 0 < x §> 1", "one way"),
    ("@y = x\nassume §2 * x < 1", "one name"),
    ("@y = rmsnorm(x, eps=1, §H)", "come last"),
]


@pytest.mark.parametrize(("marked", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_is_reported_once_at_its_use_and_its_definition(marked, cause):
    marked = marked.replace("@", HEAD)
    before = marked.replace("¶", "").partition("§")[0].split("\n")
    with pytest.raises(CellError) as caught:
        stqla.parse(re.sub("[§¶]", "", marked))
    error = caught.value
    assert (error.line, error.column, len(error.faults)) == (len(before), len(before[-1]) + 1, 1)
    assert cause in str(error)
    for number, line in enumerate(marked.split("\n"), 1):
        assert "¶" not in line or f" {number} | " in str(error)


def chain(first, link, length):
    return "\n".join([first, *(link.format(i + 1, i) for i in range(length))]) + "\n"


DOUBLING = chain("def f0(v) = v * v", "def f{0}(v) = f{1}(f{1}(v))", 40)
CELL = "cell D0(x: H) -> y\ny = x"
TOO_LARGE = {
    "equations": f"{DOUBLING}{HEAD}y = f40(x)",
    "terms": f"{DOUBLING}{HEAD}param b\ninit y = f40(b)\ny = y[t-1] + x",
    "calls": chain("def f0() = 1", "def f{0}() = f{1}() + f{1}()", 40) + f"{HEAD}y = f40()",
    "iterates": f"def f(v) = iterate(tanh, v, 4000)\n{HEAD}y = iterate(f, x, 4000)",
    "deep functions": chain("def f0(v) = v", "def f{0}(v) = f{1}(v)", 300) + f"{HEAD}y = f300(x)",
    "instances": chain(CELL, "cell D{0}(x: H) -> y\nu = D{1}(x)\ny = D{1}(u)", 30)
    + f"{HEAD}y = D30(x)",
    "deep instances": chain(CELL, "cell D{0}(x: H) -> y\ny = D{1}(x)", 99) + f"{HEAD}y = D99(x)",
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_expansion_past_a_limit_is_refused_quickly(name):
    start = time.process_time()
    with pytest.raises(CellError, match=r"(?s)(more than|at most).*defined here") as caught:
        stqla.parse(TOO_LARGE[name])
    assert time.process_time() - start < 3
    assert caught.value.line > TOO_LARGE[name].partition(HEAD)[0].count("\n")


def test_transposes_nest_only_so_deep():
    with pytest.raises(CellError, match="transposes may nest at most"):
        stqla.parse(f"def f(M) = 2 * M.T\n{HEAD}param W\ny = iterate(f, W, 999) @ x")


def test_depth_needs_no_stack():
    functions = chain("def f0(v) = v" + " + v" * 1500, "def f{0}(v) = f{1}(v)", 199)
    cell = stqla.parse(f"{functions}{HEAD}y = iterate(tanh, f199(x), 1500)")
    assert len(cell.equations) == 201 and str(cell).count("def") == 200


@pytest.mark.filterwarnings("ignore::stqla.CellWarning")
@pytest.mark.parametrize("name", PAIRS)
def test_damaged_cells_raise_nothing_else(name):
    damage(PAIRS[name][0], random.Random(name), 15)


def damage(source, rng, times):
    tokens = re.findall(r"[\w.]+|->|\*\*|\S|\n", source)
    words = [token for token in tokens if token[0].isalnum()] + ["_", "scalar", "iterate", "u.x"]
    for _ in range(times):
        damaged = list(tokens)
        at = rng.randrange(len(damaged))
        damaged[at] = rng.choice(words if damaged[at][0].isalnum() else [*tokens, ""])
        try:
            cell = stqla.parse(" ".join(damaged))
            cell.bind(WIDTH, WIDTH)
        except CellError as error:
            assert error.line and error.message in str(error)
        else:
            assert stqla.parse(str(cell)) == cell


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *{"sigmod": "sigmoid", "tahn": "tanh", "ReLU": "relu", "w": "W", "lgo": "log"}.items(),
        ("layrenrom", "layernorm"),
        *dict.fromkeys(["floor", "sinh", "log2", "log10", "Wq", "u.Wq", "selu", "gate3"]).items(),
    ],
)
def test_a_suggestion_is_for_a_slip(typed, meant):
    known = ["sigmoid", "tanh", "relu", "log", "log1p", "sin", "layernorm", "W", "u.Wk", "gate2"]
    assert suggest(typed, known) == (f"did you mean `{meant}`?" if meant else "")
