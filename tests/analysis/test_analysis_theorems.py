"""What the analysis claims of a cell, measured on the running model."""

import random
from fractions import Fraction
from math import prod
from operator import attrgetter

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import stqla
from stqla.analysis import verify
from stqla.analysis.algebra import intervals
from stqla.ir.calls import COMPLEX_PARTS
from stqla.primitives import PRIMITIVES
from stqla.testing import cells
from tests.analysis.tangles import cell

GATES = "param F, I, W; f = sigmoid(F @ x); i = sigmoid(I @ x); z = W @ x; "
STABLE = [
    "h = f / (f + i) * h[t-1] + z",
    "h = h[t-1] + f * (z * i - h[t-1])",
    "h = f * h[t-1] + (1 - f) * i * h[t-3] + z",
    "h = 0.1 * h[t-1] + 0.2 * h[t-2] - 0.7 * h[t-3] + f * i * z",
    "h = sigmoid(4 * f * h[t-1] + i * z)",
    "h = max(f * h[t-1], i * h[t-2] + z)",
    "h = logaddexp(h[t-1] - f, h[t-2] + i * z)",
    "h = where(z > 0, f * h[t-1], i * h[t-2]) + z",
    "h = 5 * stopgrad(h[t-1]) * f * i + z",
    "h = f ** (8 * i) * h[t-1] + z",
    "h = dropout(h[t-1], 0.5) * f * i / 2 + z",
    "h = z * z / (f + z * z) * h[t-1] + i",
    "m = max(m[t-1] - f, z); h = exp(m[t-1] - f - m) * h[t-1] + i",
    "c = f * c[t-1] + i * h[t-1]; h = (1 - f) * c[t-1] + (1 - i) * h[t-1] + z",
    "c = f * (cos(z) * c[t-1] - sin(z) * h[t-1]); h = f * (sin(z) * c[t-1] + cos(z) * h[t-1]) + i",
    "h = clamp(f * h[t-1] + z, -i, 1)",
    "h = leaky_relu(f * h[t-1] + z, negative_slope=-0.5) + elu(h[t-2]) * i * (1 - f)",
    "h = atan(f * h[t-1]) + i * z",
    "h = surrogate(5 * h[t-1] > z, f * i * h[t-1])",
    "h = floor(3 * h[t-1]) + f * h[t-1] % 2 + i * z",
    "h = uniform(f * h[t-1], i * h[t-2]) + z",
    "h = normal(bernoulli(f) * h[t-1], i) + z",
    "h = locked_dropout(h[t-1], 0.5) * f * i / 2 + z",
    "h = amax(f) * normalize(z) * h[t-1] + i",
    "size L = 3; h = f * at(window(h[t-1], L), L, 0) + (1 - f) * h[t-1] + i * z",
    "size K; h = reshape(reshape(f * h[t-1], H -> K), K -> H) + (1 - f) * h[t-2] + i * z",
    "a, b = split(softmax([z, i]), H, H); h = a * b * h[t-1] + f",
    "s = exp(complex(-exp(z), 9 * i)) * s[t-1] + f; h = real(s)",
    "a = f * complex(-i, z); s = (1 + a / 2) / (1 - a / 2) * s[t-1] + 1; h = imag(s)",
    "s = complex(f * cos(z), f * sin(z)) ** 3 * s[t-1] + i; h = abs(s)",
    "s = f * exp(complex(0, z)) * s[t-1] + (1 - f) * s[t-2] + i; h = real(s)",
    "s = (1 - f + f * conj(exp(complex(-i, z)))) * s[t-1] + i; h = real(s)",
    "h = real(exp(complex(-f, z))) * h[t-1] + i",
    "s = f ** complex(1, z) * s[t-1] + i; h = real(s)",
    "size L = 2; const n = 1; h = at(where(index(L) == n, 0.5, 2), L, n) * h[t-1] + f * i * z",
]
UNPROVED = [
    "h = (f + i) * h[t-1] + z",
    "h = f / i * h[t-1] + z",
    "h = f * h[t-1] + i * h[t-2] + z",
    "h = f * h[t-1] + (1 - f[t-1]) * h[t-2] + i * z",
    "h = 1.0000001 * f * h[t-1] + i * z",
    "h = silu(h[t-1] + f * i * z)",
    "h = sigmoid(4.1 * h[t-1] + f * i * z)",
    "h = dropout(h[t-1], 0.5) * f * i + z",
    "h = (dropout(f, 0.5) - dropout(f, 0.5) + i) * h[t-1] + z",
    "const a = 0.5; h = a * h[t-1] + f * i * z",
    "param a; h = a * h[t-1] + f * i * z",
    "h = f ** z * h[t-1] + i",
    "h = exp(z - min(z, f)) * h[t-1] + i",
    "h = sigmoid(h[t-1]) * h[t-1] + f * i * z",
    "h = (2 * h[t-1] - stopgrad(h[t-1])) * f + i * z",
    "h = sum(f) * h[t-1] + i * z",
    "h = h[t-1] / (1 - 1) + f * i * z * inf",
    "c = f * c[t-1] + i * h[t-1]; h = f * c[t-1] + i * h[t-1] + z",
    "c = cos(z) * c[t-1] + sin(z) * h[t-1]; h = sin(z) * c[t-1] + cos(z) * h[t-1] + f * i",
    "h = leaky_relu(f * h[t-1] + z, negative_slope=2) + i",
    "h = elu(f * h[t-1] + z, alpha=1.5) + i",
    "h = gelu_tanh(h[t-1]) + f * i * z",
    "h = surrogate(f * h[t-1], 2 * h[t-1]) + i * z",
    "h = normal(0, f) * h[t-1] + i * z",
    "h = (uniform(0, f) - uniform(0, f) + i) * h[t-1] + z",
    "h = cumsum(f) * h[t-1] + i * z",
    "h = index(H) * f * h[t-1] + i * z",
    "size L = 1; h = sum(window(f, L), L) * h[t-1] + i * z",
    "a, b = split(dropout([f, f], 0.5), H, H); h = (a - b + i) * h[t-1] + z",
    "a, b = split(layernorm([f, z]), H, H); h = (a - b + i) * h[t-1] + z",
    "size R = H - 1; a, b = split(f, scalar, R); h = (1 - f + [b, a]) * h[t-1] + i * z",
    "size K; s: (H, K) = 0.5 * s[t-1] * outer(1 + f, 2 - reshape(f, H -> K)) * 8 / 9 + i * z; "
    "h = sum(s, K)",
    "s = exp(complex(f, z)) * s[t-1] + i; h = real(s)",
    "s = complex(f, i) * s[t-1] + z; h = real(s)",
    "s = (1 - complex(0, f) ** 2) * s[t-1] + i * z; h = real(s)",
    "s = exp(-complex(f, z) ** 2) * s[t-1] + i; h = real(s)",
    "param a: complex H; s = 1 / (1 + a * a) * s[t-1] + f * i * z; h = real(s)",
    "s = (s[t-1] + conj(s[t-1])) * complex(f, 0) + i * z; h = real(s)",
    "s = (-f) ** complex(1, z) * s[t-1] + i; h = real(s)",  # Its modulus is f * exp(-pi * z).
    # These two pass at the defaults of n and N, which a caller may override.
    "size L = 2; const n = 0; h = at(where(index(L) == n, 0.5, 2), L, 0) * h[t-1] + f * i * z",
    "size N = 2; size Z = N + 1; _, a = split(where(index(Z) == 2, 0.5, 2), N, scalar); "
    "h = a * h[t-1] + f * i * z",
]


def gated(text):
    return cell(*(GATES + text).split("; "))


def build(cell, scale=1):
    torch.manual_seed(0)
    rnn = stqla.compile(cell, 2, 2, backend="reference", dtype=torch.float64).eval()
    with torch.no_grad():
        for parameter in rnn.parameters():
            parameter *= scale
    return rnn


def inputs(cell, steps):
    sizes = cell.bind(2, 2).sizes
    widths = [prod(sizes[axis] for axis in axes) for axes in cell.inputs.values()]
    found = tuple(torch.randn(steps, 1, width, dtype=torch.float64) for width in widths)
    return found if len(found) > 1 else found[0]


def through_time(rnn, x, loop):
    """The loop's final states as a function of its first ones, and a random point."""
    start = {key: torch.randn_like(value) for key, value in rnn.initial_state(1).items()}
    keys = [f"l0.{name}" for name in loop.states]

    def run(*states):
        final = rnn(x, start | dict(zip(keys, states, strict=True)))[1]
        return tuple(final[key] for key in keys)

    return run, tuple(start[key] for key in keys)


def blocks(rnn, x, loop):
    rows = torch.autograd.functional.jacobian(*through_time(rnn, x, loop))
    return [block.nan_to_num(0) for row in rows for block in row]


@pytest.mark.parametrize("text", STABLE)
def test_stable_loops_are_proved_and_do_not_grow(text):
    report = stqla.check(gated(text))
    assert all(loop.stable for loop in report.loops)
    for loop in report.loops:
        found = blocks(build(report.cell, 4), inputs(report.cell, 12), loop)
        assert max(block.abs().max() for block in found) <= 1 + 1e-12


@pytest.mark.parametrize("text", UNPROVED)
def test_loops_that_can_grow_are_not_called_stable(text):
    report = stqla.check(gated(text))
    assert {loop.stable for loop in report.loops} == {False}
    assert "not proved" in report.explain()


def assuming(text):
    lines = f"const c = 0.5; param p: H; {text}".split("; ")
    return stqla.check(cell(*lines, header="(x: H, g: H, b: H) -> h: H"))


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        ("assume g <= 0; assume b > 0; h = exp(g) * h[t-1] + p * x", ["g <= 0"]),
        ("assume 0 <= b <= 2; h = (1 - b) * h[t-1] + p * x", ["b >= 0", "b <= 2"]),
        ("assume -1 < p < 1; assume c > 0; h = p * exp(-c) * h[t-1]", ["p > -1", "p < 1", "c > 0"]),
        ("assume g <= c; assume c <= 0; h = exp(g) * h[t-1] + p", ["g <= c", "c <= 0"]),
        ("assume g <= 0; s = exp(complex(g, p)) * s[t-1] + x; h = real(s)", ["g <= 0"]),
        ("assume g <= 0; u, _ = split([g, b], H, H); h = exp(u) * h[t-1] + p", ["g <= 0"]),
        ("assume g <= 0; h = sigmoid(g) * h[t-1] + p * x", []),
    ],
)
def test_a_proof_names_just_the_assumptions_that_it_needs(text, needed):
    report = assuming(text)
    [loop] = report.to_json()["loops"]
    assert loop["stable"] and loop.get("assumes", []) == needed
    for shown in (str(report), report.explain()):
        assert ("given" in shown) == bool(needed) and all(each in shown for each in needed)


@pytest.mark.parametrize(
    "text",
    [
        "assume g <= 0; h = exp(g[t-1]) * h[t-1] + p",  # The state that is passed in may be any.
        "assume g <= c; h = exp(g) * h[t-1] + p",
        "assume g >= 0; h = exp(g) * h[t-1] + p",
        "assume g >= 3; assume g <= 0; h = g * h[t-1] + p",
    ],
)
def test_assumptions_prove_no_more_than_they_say(text):
    assert assuming(text).loops == [
        {
            "kind": "affine",
            "states": ["h"],
            "stable": False,
            "transition": "diagonal",
            "parallel": "scan",
        }
    ]


def test_an_instance_brings_its_assumptions():
    inner = "cell Decay(g: H) -> s: H\nassume g <= 0\ns = exp(g) * s[t-1] + 1\n"
    for gate, needed in (("W @ x", ["h.g <= 0"]), ("-softplus(W @ x)", [])):
        [loop] = stqla.check(
            stqla.parse(f"{inner}cell C(x) -> h\nparam W\nh = Decay({gate})")
        ).loops
        assert (loop.stable, loop.states, loop.assumes) == (True, ["h.s"], needed)


def test_a_static_input_has_no_time():
    report = stqla.check(cell("h = a * h[t-1] + x", header="(x: H, a: H static) -> h: H"))
    assert "h[t] = a**t*h[0] + Σ[s=1..t](a**(-s + t)*x[s])" in report.explain()


def test_a_complex_parameter_counts_twice():
    lru = cell("param B: complex X -> H", "s = s[t-1] / 2 + B @ x", "h = real(s)")
    count = sum(p.numel() for p in stqla.compile(lru, 3, 4, backend="reference").parameters())
    assert f"= {count} in a layer" in stqla.check(lru).explain({"X": 3, "H": 4})


def test_the_catalog_bounds():
    for name in ("trnn", "tlstm", "tgru", "mingru", "minlstm", "lru", "gla", "mamba", "rwkv4"):
        assert all(loop.stable for loop in stqla.check(name).loops), name
    assert "parameter b" in stqla.check("tmr").loops[0].gradient.reason
    overridable = stqla.check(gated("const a = 0.5; h = a * h[t-1] + f * i * z"))
    assert "default of a" in overridable.loops[0].gradient.reason


@settings(max_examples=30)
@given(cells(max_stages=2))
def test_loops_behave_as_their_kind_says(cell):
    report = stqla.check(cell)
    verify(cell, report.proof or report.refutation)
    rnn, x = build(cell), inputs(cell, 4)
    # The other blocks of a packed state are no part of the loop, so only whole states are tried.
    for loop in (x for x in report.loops if x.kind != "dense" and x.blocks == x.states):
        run, point = through_time(rnn, x, loop)
        sizes = cell.bind(2, 2).sizes
        width = prod(sizes[axis] for axis in cell.equations[loop.states[0]].axes)
        rows = torch.autograd.functional.jacobian(run, point)
        parts = [1 + cell.values[name].complex for name in loop.states]
        for row, ours in zip(rows, parts, strict=True):
            for block, state, theirs in zip(row, point, parts, strict=True):
                shape = -1, width, ours, state.numel() // (width * theirs), width, theirs
                links = block.reshape(shape).abs().amax((0, 2, 3, 5))
                assert torch.equal(links, links.diag().diag())
                assert not loop.stable or links.max() <= 1 + 1e-12
        if loop.kind == "affine":
            other = tuple(torch.randn_like(state) for state in point)
            blend = run(*(3 * a - 2 * b for a, b in zip(point, other, strict=True)))
            for mixed, a, b in zip(blend, run(*point), run(*other), strict=True):
                torch.testing.assert_close(mixed, 3 * a - 2 * b)


@settings(max_examples=25)
@given(cells(max_stages=2))
def test_the_split_preserves_values(cell):
    """Changing a stage's states changes nothing in its learnware or before it."""
    report = stqla.check(cell)
    rnn, x = build(cell), inputs(cell, 3)
    whole, earlier, unpacked = rnn.trace(x), [], report.unpacked
    for stage in report.stages:
        earlier += stage.learnware
        assert all(arg in earlier for n in stage.learnware for arg in unpacked.reads[n])
        states = {f"l0.{n.name}" for n in stage.firmware if n.op == "delay"}
        changed = rnn.trace(x, {k: v + 1 for k, v in rnn.initial_state(1).items() if k in states})
        for key in (f"l0.{n.name}" for n in earlier if n.name in cell.traced and n.stored):
            assert torch.equal(changed[key], whole[key])
        earlier += stage.firmware
    assert sorted(earlier, key=unpacked.position.get) == list(unpacked.reads)


def traced(cell, steps):
    """The first coordinate of every equation, by step from 1, and of the random first state."""
    rnn = build(cell)
    start = {key: torch.randn_like(value) for key, value in rnn.initial_state(1).items()}
    values = {}
    for key, series in rnn.trace(inputs(cell, steps), start).items():
        past = start[key][0, ..., 0].reshape(-1).tolist() if key in start else []
        for time, value in enumerate(past + series[:, 0, 0].tolist(), 1 - len(past)):
            values[sympy.IndexedBase(key.removeprefix("l0."))[time]] = value
    return values


def affine_steps():
    """Expressions that are affine in h[t-1], spelled in many ways."""
    factors = st.sampled_from(["f", "(1 - i)", "z", "0.5", "f[t-1]", "(f * i - 2)"])
    forms = ["({0} + {1})", "({0} - {1})", "{2} * {0}", "({2} - {0})", "{0} / (1 + i)"]

    def grow(parts):
        return st.builds(str.format, st.sampled_from(forms), parts, parts, factors)

    return st.recursive(st.just("f * h[t-1]"), grow, max_leaves=4)


@settings(max_examples=15)
@given(affine_steps())
def test_closed_forms_of_random_loops(step):
    assert_equals_its_closed_form(stqla.check(gated(f"h = i * h[t-1] + {step} + z")))


@pytest.mark.parametrize("name", ["trnn", "tlstm", "tgru", "qrnn"])
def test_closed_form(name):
    assert_equals_its_closed_form(stqla.check(name))


def assert_equals_its_closed_form(report):
    form = report.loops[0].recurrence.closed_form
    left, right = (side.subs(sympy.Symbol("t", integer=True), 4).doit() for side in form.args)
    values = traced(report.cell, 4)
    assert float(right.doit().xreplace(values)) == pytest.approx(values[left], rel=1e-12)


def test_coupled_states_with_longer_delays_follow_their_matrix():
    report = stqla.check(gated("c = f * c[t-1] - i * h[t-2] + z; h = (c + 2) * f + h[t-1] / 3"))
    recurrence, values = report.loops[0].recurrence, traced(report.cell, 4)

    def state(time):
        slots = recurrence.slots
        return sympy.Matrix([values[sympy.IndexedBase(name)[time - back]] for name, back in slots])

    for time in map(sympy.S, range(1, 5)):
        A, b = (recurrence.at(m, time).xreplace(values) for m in (recurrence.A, recurrence.b))
        assert (A * state(time - 1) + b - state(time)).norm() < 1e-12


SPELLED = {
    "where": lambda c, a, b: torch.where(c > 0, a, b),
    "cumsum": lambda x: x.cumsum(0),
    "amin": torch.amin,
    "normalize": lambda x: functional.normalize(x, dim=0),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "remainder": torch.remainder,
}
REAL = [
    name for name, p in PRIMITIVES.items() if p.torch and p.public and name not in COMPLEX_PARTS
]


@pytest.mark.parametrize("op", dict.fromkeys([*REAL, *SPELLED]))
def test_ranges_and_slopes_hold_for_pytorch(op):
    record, rng = PRIMITIVES[op], random.Random(0)
    function = SPELLED.get(op) or attrgetter(record.torch.removeprefix("torch."))(torch)
    ends = [-800, -30, -3, -1, Fraction(-1, 3), 0, Fraction(1, 10), 1, 2, 20, 21, 800]
    for _ in range(40):
        boxes = [intervals.between(*sorted(rng.sample(ends, 2))) for _ in range(record.arity)]
        args = [torch.linspace(*map(float, box), 101, dtype=torch.float64) for box in boxes]
        values = function(args[0].requires_grad_(), *args[1:])
        low, high = intervals.image(op, *boxes)
        defined = values[values.isfinite()]
        assert ((float(low) <= defined) & (defined <= float(high))).all()
        if record.slope:
            [slopes] = torch.autograd.grad(values.sum(), args[0])
            assert record.slope[0] <= slopes.min() <= slopes.max() <= record.slope[1]
