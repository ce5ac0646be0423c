"""No construct costs speed: a packed spelling does the work of its written-out form."""

from collections import Counter

import pytest

import stqla
from stqla import compiler
from stqla.step.adjoint import differentiate
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.value import INDEXING, count

PAIRS = {
    "a packed LSTM": (
        """size Z = H + X; size Q = 4 * H; param W: Z -> Q; param b: Q
        i, f, g, o = split(W @ [y[t-1], x] + b, H, H, H, H)
        c = sigmoid(f) * c[t-1] + sigmoid(i) * tanh(g); y = sigmoid(o) * tanh(c)""",
        """param Wi, Wf, Wg, Wo, Ui, Uf, Ug, Uo, bi, bf, bg, bo
        i = Ui @ y[t-1] + Wi @ x + bi; f = Uf @ y[t-1] + Wf @ x + bf
        g = Ug @ y[t-1] + Wg @ x + bg; o = Uo @ y[t-1] + Wo @ x + bo
        c = sigmoid(f) * c[t-1] + sigmoid(i) * tanh(g); y = sigmoid(o) * tanh(c)""",
    ),
    "work between a join and its product": (
        "size Z = H + X; param W: Z -> H; param a: Z; y = tanh(W @ relu(a * [y[t-1], x]))",
        "param U, W, a, b; y = tanh(U @ relu(a * y[t-1]) + W @ relu(b * x))",
    ),
    "a joined state": (
        """size Z = 2 * H; param W: X -> Z; param a: Z
        u, v = split(s[t-1], H, H); s: Z = a * [tanh(v), u] + W @ x; y = u * v""",
        """param W, V, a, b; u = a * tanh(v[t-1]) + W @ x; v = b * u[t-1] + V @ x
        y = u[t-1] * v[t-1]""",
    ),
    "a joined state of several axes": (
        """size G = 4; size K = 16; size Z = G * K; param W; u, v = split(s[t-1], H, H)
        s = reshape(tanh([v + W @ x, u]), Z -> (G, K)); y = u * v""",
        "param W; u = tanh(v[t-1] + W @ x); v = tanh(u[t-1]); y = u[t-1] * v[t-1]",
    ),
    "a convolution": (
        "size L = 4; param W; param w: (H, L); u = W @ x; y = silu(sum(w * window(u, L), L))",
        """param W, a, b, c, d; u = W @ x
        y = silu(a * u[t-3] + b * u[t-2] + c * u[t-1] + d * u)""",
    ),
    "an entry of a window": (
        "size L = 4; param W; u = W @ x; y = at(tanh(window(u, L)), L, 0) * at(window(u, L), L, 2)",
        "param W; u = W @ x; y = tanh(u[t-3]) * u[t-1]",
    ),
    "an all-pole filter": (
        "size P = 64; param a: P; v = sum(x) - dot(a, window(v[t-1], P), P); y: H = v",
        f"""param {", ".join(f"a{k}" for k in range(64))}: scalar; y: H = v
        v = sum(x) - ({" + ".join(f"a{k} * v[t-{64 - k}]" for k in range(64))})""",
    ),
    "heads by reshaping": (
        """size G = 2; size K = 16; size V = K; param Wk, Wv: X -> H; param a, b: H
        k = reshape(tanh(Wk @ x + a), H -> (G, K)); v = reshape(silu(Wv @ x), H -> (G, V))
        S = S[t-1] / 2 + outer(k, v); y = b * reshape(dot(S, k, K), (G, V) -> H)""",
        """size G = 2; size K = 16; size V = K; param Wk: X -> (G, K); param Wv: X -> (G, V)
        param a: (G, K); param b: (G, V); k = tanh(Wk @ x + a); v = silu(Wv @ x)
        S = S[t-1] / 2 + outer(k, v); y = reshape(b * sum(S * k, K), (G, V) -> H)""",
    ),
    "a rename on a loop": (
        """size N = H; param W, a; param b: N
        n = b * reshape(y[t-1], H -> N); y = a * reshape(tanh(n), N -> H) + W @ x""",
        "param W, a, b; y = a * tanh(b * y[t-1]) + W @ x",
    ),
    "complex numbers": (
        """size N = H; param a: complex N; param B: complex X -> N; param C: complex N -> H
        z = a * z[t-1] + B @ x; y = real(C @ z)""",
        """size N = H; param a, b: N; param B, D: X -> N; param C, E: N -> H
        re = a * re[t-1] - b * im[t-1] + B @ x; im = a * im[t-1] + b * re[t-1] + D @ x
        y = C @ re - E @ im""",
    ),
    "a matrix expression": (
        "param W, U, V; y = tanh((abs(U) - V.T) @ y[t-1] + W @ x)",
        "param W, U; y = tanh(U @ y[t-1] + W @ x)",
    ),
}


def program_of(text, precision=Precision(), **options):  # noqa: B008
    cell = stqla.parse("cell C(x: X) -> y: H\n" + text.replace("; ", "\n"))
    return compiler.step_program(Lowering(cell, cell.bind(24, 32), Options(**options), precision))


def work(program):
    """The entries that each operation computes in a step, on loops and off them."""
    looped = {value for loop in program.separation.loops for value in loop.nodes}
    done = Counter()
    for value in program.values:
        for term in value.terms:
            done["matmul", term.operand in looped and value in looped] += count(term.matrix.axes)
        if value.varies and value.op not in ("input", "matmul", *INDEXING):
            done[value.op, value in looped] += count(value.axes + value.over)
    return done


def moves(program):
    """The index operations that are more than a place in the memory of a product or an input."""
    return [
        value
        for value in program.values
        if value.varies and value.op in INDEXING and value.args[0].op not in ("input", "matmul")
    ]


@pytest.mark.parametrize("flags", [False, True], ids=["plain", "padded and reset"])
@pytest.mark.parametrize("name", PAIRS)
def test_a_packed_spelling_does_the_same_work(name, flags):
    packed, written = (program_of(text, lengths=flags, reset=flags) for text in PAIRS[name])
    assert work(packed) == work(written)
    assert not moves(packed)
    packed, written = (differentiate(p, *p.differentiable).program for p in (packed, written))
    assert work(packed) == work(written)


def test_a_packed_lstm_has_one_wide_product_on_its_loop_in_any_dtype():
    for precision in (Precision(), Precision(product="bf16", output="bf16")):
        program = program_of(PAIRS["a packed LSTM"][0], precision)
        ((loop, _),) = program.separation.loops
        (product,) = [value for value in program.values if value.op == "matmul"]
        assert [count(t.matrix.axes) for t in product.terms if t.operand in loop] == [128 * 32]
        assert not moves(program)


@pytest.mark.filterwarnings("ignore::stqla.CellWarning")
def test_the_gradients_of_slices_form_one_join():
    program = program_of("param W: X -> Z; size Z = 3 * H; a, b, y = split(W @ x, H, H, H)")
    (product,) = differentiate(program, ["x"], []).program.outputs.values()
    assert [part.op for part in product.terms[0].operand.args] == ["spread", "input"]


def test_the_newest_step_of_a_window_is_added_last():
    program = program_of(PAIRS["an all-pole filter"][0])
    (newest,) = (past for past in program.states if past.label.lag == 1)
    assert newest in program.states[newest].args[1].args[1].args


def test_a_wide_axis_is_not_traded_for_a_tiny_one_off_a_loop():
    program = program_of(
        """size G = 16; size K = 2; param W; u = tanh(W @ x)
        y = u * sum(amax(reshape(u, H -> (G, K)), K))"""
    )
    assert [axis.size for axis in program.outputs["y"].axes] == [32]


def test_a_complex_state_with_no_init_starts_from_a_number():
    """Any other start is worked out at each call that gives no state."""
    cell = stqla.parse("cell C(x: H) -> y\nparam a: complex H\nz = a * z[t-1] + x\ny = real(z)")
    assert Lowering(cell, cell.bind(4, 4), Options(), Precision()).starts["z"].op == "number"


def test_a_long_window_gives_a_short_program():
    text = "size L = {}; param w: L; u = sum(x); y: H = dot(w, window(u, L), L)"
    short, long = (program_of(text.format(length)) for length in (100, 50_000))
    assert len(short.values) == len(long.values) < 20
