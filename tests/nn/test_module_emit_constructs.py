"""What the emitted module promises of each construct, beyond agreeing on random cells."""

import pytest
import torch
from llvmlite import binding
from torch.overrides import TorchFunctionMode

import stqla
from stqla.cli import main
from stqla.primitives import PRIMITIVES
from stqla.targets.torch.code import HELPERS
from stqla.targets.torch.printer import print_module
from tests.nn.test_module_emit import check_against_compiled, run_source
from tests.nn.zoo import close, gradients

TEXTS = {
    "statics": """
        cell Catchment(x: X, s: (G, S) static, area: scalar static) -> h: H, gate: H
          size G = 2
          size S = 3
          param W, U
          param V, C: (G, S) -> H
          init h = tanh(C @ s) * scale
          init x = area
          scale = exp(area)
          gate = sigmoid(V @ s)
          h = gate * h[t-3] + tanh(W @ x[t-1] + (V + C) @ sin(s)) + U @ x
    """,
    "shapes": """
        cell Shapes(x: X, dt: scalar) -> y: (N, M), last: scalar
          size N = 2
          size M = N
          size L = 3
          size One = 1
          size Z = H + X + 2
          size P = N * M + 1 + H
          const lag = 2
          param W: Z -> P
          param R: N -> N
          param b: H
          init y = identity
          block, gain, h = split(tanh(W @ [h[t-1], dt, x, 2]), (N, M), scalar, H)
          y = reshape(R @ y[t-1], (N, M) -> (M, N)) / 2 + gain * block + index(M)
          old = sum(window(h[t-lag], L) * index(L) + window(b * 2, L), L)
          last = at(cumsum(old), H, H - 1) + sum(window(dt, One)) + amax(y, N, M) % 0.7
    """,
    "complex": """
        cell Waves(x: X) -> y: H
          size N = 3
          param B: complex X -> N
          param C: complex N -> H
          param R: N -> N
          param pole: complex N = exp(complex(-uniform(0.5, 1), index(N)))
          init z = 1
          flat: complex N = 2
          z = pole * R @ z[t-2] + B @ x + where(real(flat[t-1]) > 1, pole ** 3, imag(1))
          y = real((conj(C) * 2) @ dropout(z, 0.5)) + abs(mean(z))
    """,
    "functions": """
        cell Functions(x: X) -> y: H
          const slope = 0.3
          param W
          v = W @ x
          norms = normalize(v, eps=2 * slope) + rmsnorm(v, eps=slope) + layernorm(v, eps=sqrt(2))
          signs = elu(v, alpha=slope) + leaky_relu(v, negative_slope=exp(-slope)) + 5 % (3 + v * v)
          lone = logsumexp(sum(v)) + amin(slope) + dot(mean(v), 2) + cumsum(mean(v)) + 7 % 4
          y = norms + signs + lone + clamp(0.1, v, 1) + surrogate(1, v) + surrogate(v, sum(v))
    """,
    "noise": """
        cell Noisy(x: X) -> y: H
          param W, s
          y = normal(y[t-1] / 2, s) + later * bernoulli(sigmoid(W @ x))
          later: scalar = uniform(-1, mean(x) ** 2)
    """,
    "names": """
        def step(rows, batch) = rows * batch[t-1]
        cell Inner(x: X) -> y: X
          param w, step
          y = step(w + x, step * x)
        cell window(x: X) -> join: X
          param w_w, part
          w = Inner(x)
          rounded = Inner(w * w_w)
          join = step(rounded, part + x)
    """,
}


def emitted(text, *sizes, **options):
    return run_source(print_module(stqla.parse(text), *sizes, **options))


def both(text, *sizes, **options):
    rnn = stqla.compile(stqla.parse(text), *sizes, backend="reference", **options).double()
    plain = emitted(text, *sizes, **options)().double()
    plain.load_state_dict(rnn.state_dict())
    return plain, rnn


@pytest.mark.parametrize("name", TEXTS)
def test_the_constructs(name):
    check_against_compiled(stqla.parse(TEXTS[name]), 3, 4)


@pytest.mark.parametrize("name", ["statics", "noise"])
def test_a_bidirectional_stack(name):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    check_against_compiled(stqla.parse(TEXTS[name]), 3, 4, **options)


def test_every_function_that_mixes_has_a_spelling():
    mixing = {name for name, record in PRIMITIVES.items() if record.mixes}
    mixing -= {"decay", "decay_back", "substitute", "substitute_back"}  # Only chunks hold these.
    assert not {name for name in mixing if name not in HELPERS and not hasattr(torch.Tensor, name)}


def test_the_class_keeps_its_name_unless_the_file_needs_it():
    assert emitted(TEXTS["names"], 3, None).__name__ == "window"
    assert emitted(TEXTS["shapes"].replace("Shapes", "window"), 3, 4).__name__ == "window_"


@pytest.mark.parametrize("bidirectional", [False, True])
def test_inputs_by_name_that_keep_their_axes(bidirectional):
    plain, rnn = both(TEXTS["shapes"], 3, 4, flatten=False, bidirectional=bidirectional)
    x = {"dt": torch.randn(6, 2).double(), "x": torch.randn(6, 2, 3).double()}
    close(plain(x), rnn(x))
    plain, rnn = both(TEXTS["statics"], 3, 4, flatten=False)
    x = {"area": torch.randn(5), "s": torch.randn(5, 2, 3), "x": torch.randn(5, 3)}
    x = {name: each.double() for name, each in x.items()}
    close(plain.step(x), rnn.step(x))


def test_static_work_and_matrix_expressions_are_done_once_a_call():
    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return function(*args, **(kwargs or {}))

    text = """
        cell Once(x: X, s: X static) -> h: H
          param W, U, V
          h = tanh(abs(U) @ h[t-1] + W @ x + sin(V @ s))
    """
    plain, called = emitted(text, 3, 4)(), []
    with Names():
        plain((torch.randn(7, 2, 3), torch.randn(2, 3)))
    assert [called.count(name) for name in ("abs", "sin", "tanh", "linear")] == [1, 1, 7, 15]


def test_a_singular_matrix_spoils_only_its_own_row():
    text = """
        cell Solve(S: (N, M), b: N) -> x: M, volume: scalar
          size N = 2
          size M = N
          x = solve(S, b, N -> M)
          volume = logdet(S, N, M)
    """
    matrices = torch.tensor([[[1.0, 2, 2, 4], [0, 2, 4, 0]]], requires_grad=True)
    (x, volume), _ = emitted(text, None, None)()((matrices, torch.ones(1, 2, 2)))
    assert not x[0, 0].isfinite().any() and volume[0, 0] == -torch.inf
    torch.testing.assert_close([x[0, 1], volume[0, 1].exp()], [x.new([0.25, 0.5]), x.new([8])])
    [slopes] = torch.autograd.grad(x.sum() + volume.sum(), matrices, create_graph=True)
    assert slopes[0, 1].isfinite().all()


def test_surrogate_is_exact_where_its_soft_side_overflows():
    plain = emitted("cell Spike(x: X) -> y: X\n y = surrogate(x > 0, exp(x))", 2, None)()
    x = torch.tensor([[[1000.0, 0.0]]], requires_grad=True)
    y, _ = plain(x)
    assert y.tolist() == [[[1, 0]]]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[[torch.inf, 1]]]


def test_draws_are_fresh_for_each_step_row_and_coordinate():
    text = """
        cell Noise(x: X) -> a: H, b: H, c: H, d: H
          param s: scalar = 2
          param ones: H = 1
          a = normal(1, s)
          b = uniform(-1, 3)
          c = bernoulli(0.25)
          d = dropout(ones, 0.5)
    """
    plain = emitted(text, 1, 30)().double()
    ys, _ = plain(torch.zeros(30, 30, 1).double())
    for y, mean, variance in zip(ys, (1, 1, 0.25, 1), (4, 4 / 3, 3 / 16, 1), strict=True):
        assert y.mean().item() == pytest.approx(mean, abs=0.05)
        for axis in range(3):
            assert y.var(axis).mean().item() == pytest.approx(variance, rel=0.05)
    close(gradients(ys[0].sum(), plain)[0], ((ys[0] - 1) / 2).sum())
    assert plain.eval()(torch.zeros(2, 1, 1).double())[0][0].std() > 1


def test_a_locked_mask_lasts_until_a_reset_and_passes_between_modules():
    plain, rnn = both("cell Locked(x: X) -> y: X\n y = locked_dropout(x, 0.75)", 64, None)
    x, reset = torch.ones(4, 2, 64).double(), torch.zeros(4, 2, dtype=torch.bool)
    for first, second in [(plain, rnn), (rnn, plain)]:
        y, state = first(x)
        assert set(y.unique().tolist()) == {0, 4} and not torch.equal(y[0, 0], y[0, 1])
        close(second(x, state), (y[:1].expand_as(y), state))
    reset[2, 0] = True
    later, _ = plain(x, state, reset=reset)
    close([later[:2], later[:, 1], later[2]], [y[:2], y[:, 1], later[3]])
    assert not torch.equal(later[2, 0], y[2, 0])
    close(plain.eval()(x, state, [4, 0]), rnn.eval()(x, state, [4, 0]))


@pytest.mark.parametrize("random", ["dropout(x, 0.5)", "locked_dropout(x, 0.5)", "normal(0, x)"])
def test_grad_sees_the_draw_that_its_loss_saw(random):
    text = f"cell Slope(x: X) -> y: X, slope: X\n y = {random} * x\n slope = grad(y, x)"
    x = torch.rand(3, 2, 8).double()
    (y, slope), _ = emitted(text, 8, None)()(x)
    close(slope * x, 2 * y)


COUNTED = """
    cell Counted(x: X) -> y: H
      const n = 2
      const count = n + layer
      param W
      def f(v, i) = tanh(v + v[t-1]) / (1 + i)
      y = iterate(f, W @ x, count)
"""


def test_each_layer_iterates_its_own_count():
    check_against_compiled(stqla.parse(COUNTED), 3, 4, num_layers=3, consts={"n": 1})


@pytest.mark.parametrize("name", ["layer", "layers"])
def test_a_constant_of_the_cell_replaces_that_of_the_stack(name):
    text = f"cell C(x: H) -> y\nconst {name} = 5\ny = x * (10 * layer + layers)"
    y = emitted(text, 1, 1, num_layers=2)()(torch.ones(1, 1, 1))[0]
    assert y.item() == {"layer": 52 * 52, "layers": 5 * 15}[name]


def test_a_count_that_was_not_written_out_is_refused():
    module = emitted(COUNTED, 3, 4)
    module(5, 6, consts={"n": 2})
    for options in ({"consts": {"n": 3}}, {"num_layers": 2}):
        with pytest.raises(ValueError, match=r"iterate.*emit"):
            module(**options)


def test_a_given_size_needs_no_default():
    text = """
        cell Sizes(x: X) -> y: H
          size N
          size V = N
          size H = 2 * N
          param W: X -> V
          param U: V -> H
          y = U @ W @ x
    """
    check_against_compiled(stqla.parse(text), 3, 4, sizes={"V": 5})


def test_a_seed_gives_the_same_initial_values():
    text = """
        def square(v) = v * v
        cell Start(x: X) -> y: H
          size N = H
          param A: complex X -> H
          param B: complex X -> H = conj(A) * complex(normal(0, 1), uniform(0, 1))
          param P: (H, N) = 2 * identity
          param Q: H -> H = uniform(0, 1) < 0.5
          param R: H -> H = Q - clamp(Q, 0.25, 0.5)
          param a: H = square(normal(0, 1)) + index(H) % 2
          y = R @ Q @ abs(A @ x + B @ x) + a * sum(P, N)
    """
    found = []
    for build in (emitted(text, 3, 4), lambda: stqla.compile(stqla.parse(text), 3, 4)):
        torch.manual_seed(1)
        found.append(build().state_dict())
    torch.testing.assert_close(*found)


def test_complex_products_round_both_parts_of_their_factors():
    text = "cell Round(x: X) -> y: H\n param B: complex X -> H\n y = imag(B @ complex(x, x / 3))"
    plain, x = emitted(text, 3, 2)(), torch.randn(4, 1, 3)
    with torch.autocast("cpu", torch.bfloat16):
        y, _ = plain(x)
    re, im, first, second = (v.bfloat16().float() for v in (*plain.l0.B.unbind(-1), x, x / 3))
    assert torch.equal(y, (first @ im.T + second @ re.T).bfloat16())


@pytest.mark.parametrize("name", TEXTS)
def test_the_command_prints_every_target(name, tmp_path, capsys):
    (path := tmp_path / "example.cell").write_text(TEXTS[name])
    printed = {}
    for target in ("torch", "llvm", "cuda"):
        sizes = ["--input-size=3", "--hidden-size=4", "--no-flatten"]
        assert main(["emit", str(path), "--target", target, *sizes]) == 0
        printed[target] = capsys.readouterr().out
    assert not run_source(printed["torch"])().flatten
    binding.parse_assembly(printed["llvm"]).verify()
    assert "__global__" in printed["cuda"]
