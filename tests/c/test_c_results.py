"""The C computes what the module does, however it is built."""

import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stqla
from stqla import catalog
from stqla.measure import Shape
from stqla.testing import cells
from tests.c import builds
from tests.c.builds import STEPS, check, expected, random_inputs, run
from tests.catalog.trials import SIZES, nudged_trial
from tests.kernels.awkward import AWKWARD, REARRANGED

EVERYTHING = """
cell Everything(x: X, s: S static, dt: scalar) -> y: H, e: scalar
  size S = 3
  size G = 2
  size K = 9
  size V = 17
  size L = 70
  size N = 3
  size M = 3
  param Wi, Wc: S -> H
  param W, U, b
  param Wk: X -> (G, K)
  param Wv: X -> (G, V)
  param R: K -> K per G
  param Wy: (G, V) -> H
  param taps: L = uniform(-0.1, 0.1)
  param A: (N, M) = 2 * (index(N) == index(M)) + uniform(-0.3, 0.3)
  param Wn: X -> N
  param turn: complex H = complex(uniform(0, 0.6), uniform(0, 0.6))
  init c = tanh(Wc @ s)
  init z = turn
  init top = -inf
  c = sigmoid(Wi @ s + U @ c[t-1] + b) * c[t-7] + 0.2 * tanh(W @ x * dt)
  z = turn * z[t-1] + c
  k = softmax(R @ (Wk @ x), K)
  memory: (G, K, V) = 0.8 * memory[t-1] + outer(k, Wv @ x)
  top = max(top[t-1] - 0.1, amax(c, H))
  e = dot(taps, window(top, L), L) + sum(cumsum(solve(A, Wn @ x, N -> M), M))
  y = layernorm(Wy @ dot(memory, k, K)) + imag(z)
"""
OTHER_BUILDS = [
    *(builds.NATIVE, builds.WIDEST, builds.FAST_MATH, builds.CLANG),
    *(builds.ARM, builds.ARM_CLANG, builds.BARE_M4, builds.BARE_M3),
    builds.Build("clang++ -x c++ -std=c++17 -O2"),
    builds.Build(f"clang -std=c99 -O1 -march=native {builds.SANITIZED} -fsanitize-trap=undefined"),
    builds.Build("gcc -std=c99 -Os -march=native"),
]


@pytest.mark.parametrize(
    "build", [builds.CHECKED, builds.PLAIN_CPLUSPLUS, *builds.slow(*OTHER_BUILDS)], ids=str
)
def test_a_cell_with_every_construct(tmp_path, build):
    check(tmp_path, stqla.compile(stqla.parse(EVERYTHING), 11, 21), build, in_place=True)


def test_a_large_state_follows_its_struct_to_any_address(tmp_path):
    text = """cell Large(x: X, s: S static) -> y: H
        size S = 2
        size K = 33
        param W: X -> H
        param Wk: X -> K
        param Ws: S -> H
        param first: (K, H) = uniform(-1, 1)
        init given = Ws @ s
        init learned = first
        given: (K, H) = 0.9 * given[t-1] + outer(Wk @ x, W @ x)
        learned = 0.9 * learned[t-1] + 0.1 * given
        y = sum(learned, K)"""
    check(tmp_path, stqla.compile(stqla.parse(text), 3, 35), builds.CHECKED)


def rounded_copy(rnn, weights):
    """Each matrix as the manual defines the format."""
    twin = copy.deepcopy(rnn)
    for matrix in (each.data for each in twin.parameters() if each.dim() == 2):
        scales = matrix.abs().amax(1, keepdim=True) / 127
        forms = {"bfloat16": matrix.bfloat16(), "int8": (matrix / scales).round() * scales}
        matrix.copy_(forms.get(weights, matrix))
    return twin


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("build", [builds.QUICK, *builds.slow(*OTHER_BUILDS)], ids=str)
def test_stacks_take_windows_of_steps_in_each_format(tmp_path, build, weights):
    rnn = stqla.compile("gru", 9, 59, num_layers=2)
    xs = random_inputs(rnn)
    stqla.to_c(rnn, tmp_path / "model", weights=weights)
    found = run(tmp_path, rnn, xs, build, in_place=True)
    torch.testing.assert_close(found, expected(rounded_copy(rnn, weights), xs), rtol=0, atol=1e-6)


INTEGER_BUILDS = [
    builds.Build("gcc -std=c99 -O2"),
    builds.Build("aarch64-linux-gnu-gcc -O2 -march=armv8.2-a+dotprod -static", "qemu-aarch64"),
]


@pytest.mark.parametrize(
    "build", [builds.QUICK, *builds.slow(*OTHER_BUILDS, *INTEGER_BUILDS)], ids=str
)
def test_wide_int8_products_are_exact_on_operands_that_need_no_rounding(tmp_path, build):
    text = "cell Wide(x: X) -> y: H\nparam W\ny = W @ x"
    rnn, x = (
        stqla.compile(stqla.parse(text), 150, 190),
        torch.randint(-63, 64, (STEPS, 150)).float(),
    )
    rnn.l0.W.data[:2] = torch.tensor([[1.0], [-1.0]])
    x[:, ::64], x[:, 1::64] = 127, 0
    x[:, 64:128] /= 4
    x[3], x[4, 70] = 0, torch.nan
    x[5] = 1  # Each pair of neighbours then has the largest sum of products.
    stqla.to_c(rnn, tmp_path / "model", weights="int8")
    (y,), (right,) = run(tmp_path, rnn, [x], build), expected(rounded_copy(rnn, "int8"), [x])
    torch.testing.assert_close(y[5], right[5], rtol=0.01, atol=1e-5)
    y[5] = right[5]
    torch.testing.assert_close(y, right, rtol=1e-6, atol=1e-4, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["skylake-avx512", "icelake-server"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_it_builds_for_avx512(tmp_path, compiler, machine):
    stqla.to_c(stqla.compile("rglru", 128, 128), tmp_path / "model", weights="int8")
    builds.Build(f"{compiler} -std=c99 -O3 -march={machine}").compile(tmp_path, "-S", "model.c")
    assert re.search(r"vp(maddubsw|dpbusd)\s.*zmm", (tmp_path / "model.s").read_text())


def test_noise_has_its_distribution_however_the_steps_are_cut(tmp_path):
    text = "cell Noisy(x: H) -> a, b, c\na = normal(x, 2)\nb = uniform(x, 3)\nc = normal(x, 1)"
    rnn, xs = stqla.compile(stqla.parse(text), 5, 5), [torch.zeros(4000, 5)]
    stqla.to_c(rnn, tmp_path / "model")
    a, b, c = run(tmp_path, rnn, xs, builds.QUICK, calls=[4000])
    assert torch.equal(run(tmp_path, rnn, xs, builds.QUICK, calls=[1, 3999])[1], b)
    moments = torch.stack([a.mean(), a.std(), (a**4).mean() / 48, b.mean(), b.var(), c.std()])
    torch.testing.assert_close(moments, torch.tensor([0, 2, 1, 1.5, 0.75, 1]), rtol=0, atol=0.07)
    assert b.min() >= 0 and b.max() < 3
    assert (torch.cat([a, b, c], 1).T.corrcoef() - torch.eye(15)).abs().max() < 0.07


def check_random_cells(folder, examples, *ways):
    @settings(max_examples=examples)
    @given(cells(statics=True, dropout=True), st.sampled_from([(3, 5), (1, 16), (40, 70)]))
    def each(cell, sizes):
        torch.manual_seed(0)
        check(folder, stqla.compile(cell, *sizes), *ways, in_place=True)

    each()


def test_random_cells(tmp_path):
    check_random_cells(tmp_path, 4, builds.QUICK)


@pytest.mark.slow
def test_many_random_cells(tmp_path):
    check_random_cells(tmp_path, 100, builds.NATIVE, builds.WIDEST)


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD | REARRANGED)
def test_awkward_cells(tmp_path, name):
    rnn = stqla.compile(stqla.parse((AWKWARD | REARRANGED)[name]), 20, 20)
    check(tmp_path, rnn, builds.NATIVE, builds.WIDEST, in_place=True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [6, 64])
@pytest.mark.parametrize("name", [name for name in catalog.names() if name != "dale"])
def test_the_catalog(tmp_path, name, width):
    sizes = {"H": 6} if name == "kalman" else SIZES.get(name) if width == 6 else None
    trial = nudged_trial(name, Shape(STEPS, 1, width), sizes)
    xs = [x.detach()[..., 0, :] for x in trial.inputs]
    check(tmp_path, trial.rnn, builds.NATIVE, builds.WIDEST, xs=xs)
    assert builds.stack_used(tmp_path, builds.NATIVE) <= builds.stack_stated(tmp_path)


@pytest.mark.slow
def test_arrays_too_large_for_the_stack_lie_in_the_state(tmp_path):
    text = """cell Wide(x: X) -> y: H
        size E = 9000
        size J = 200
        param W: X -> E
        param V: E -> H
        param a: J
        param U: X -> J
        big = tanh(outer(reshape(U @ x, J -> K), U @ x + a))
        size K = J
        y = V @ tanh(W @ x) + mean(big * mean(big, K), J, K)"""
    check(tmp_path, stqla.compile(stqla.parse(text), 8, 8), builds.NATIVE, builds.CHECKED)
    assert builds.stack_used(tmp_path, builds.NATIVE) <= builds.stack_stated(tmp_path) < 140_000
