"""The graph of a layer, in ONNX Runtime, against the reference and PyTorch's own functions."""

import re
from itertools import chain, product
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from stqla import catalog
from stqla.measure import Shape
from stqla.testing import cells
from tests.catalog.trials import SIZES, nudged_trial
from tests.compiler.constructs import CASES
from tests.kernels import functions
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.nn import zoo
from tests.onnx.harness import operators, through_onnx

SLOW = pytest.mark.slow


def agree(call, opset=20, tolerance=2e-5):
    """The same seed gives both the same noise. Returns the models."""
    torch.manual_seed(1)
    with torch.no_grad():
        expected = call()
    torch.manual_seed(1)
    with through_onnx(opset) as models:
        found = call()
    for y, right in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        scale = max(1, right.nan_to_num(0, 0, 0).abs().max()) if right.numel() else 1
        torch.testing.assert_close(y, right, rtol=0, atol=tolerance * scale, equal_nan=True)
    return models


def random_inputs(rnn, time, batch):
    widths = zip(rnn.cell.inputs, zoo.input_widths(rnn), strict=True)
    return [torch.randn(*[time] * (name not in rnn.cell.statics), batch, n) for name, n in widths]


def agree_in_every_way(cell, time=10, opset=20, **options):
    """Whole sequences; then both directions with a state, lengths and resets; then a step."""
    rnn = stqla.compile(cell, 4, 6, backend="reference", **options)
    xs, statics = random_inputs(rnn, time, 3), [name in cell.statics for name in cell.inputs]
    agree(lambda: rnn(xs), opset)
    state = rnn(xs)[1]
    agree(
        lambda: rnn.step([x if s else x[0] for x, s in zip(xs, statics, strict=True)], state), opset
    )

    both = stqla.compile(cell, 4, 6, backend="reference", bidirectional=True, **options)
    state, reset = both(xs)[1], torch.rand(time, 3) < 2 / time
    xs[0][time - 4 :, 1] = xs[0][:, 2] = nan
    agree(lambda: both(xs, state, [time, time - 4, 0], reset), opset)


QUICK = ("lstm", "gru", "mamba", "gated_deltanet", "kalman", "ealstm", "s4d", "allpole", "slstm")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=SLOW) for n in catalog.names()]
)
def test_the_catalog(name):
    trial = nudged_trial(name, Shape(7, 2, 6), SIZES.get(name), backend="reference")
    agree(lambda: trial.rnn(trial.inputs))


TEXTS = {name: case.text for name, case in CASES.items()} | zoo.TEXTS
TEXTS |= {"ordered": functions.LOOP}


@pytest.mark.parametrize("name", ["delays", "complex_values", "ordered"])
def test_the_oldest_opset(name):
    agree_in_every_way(stqla.parse(TEXTS[name]), opset=11)


@SLOW
@pytest.mark.parametrize("opset", [11, 13, 18, 23])
@pytest.mark.parametrize("name", TEXTS)
def test_every_construct(name, opset):
    agree_in_every_way(stqla.parse(TEXTS[name]), opset=opset)


@SLOW
@pytest.mark.parametrize("name", AWKWARD | REARRANGED)
def test_awkward_cells(name):
    agree_in_every_way(stqla.parse((AWKWARD | REARRANGED)[name]))


@SLOW
@settings(max_examples=150)
@given(cells(statics=True, dropout=True, noise=True))
def test_random_cells(cell):
    torch.manual_seed(0)
    agree_in_every_way(cell, time=6)


ECHOES = """cell Echoes(x: X) -> y: H
    param W, U
    init h = 0.5
    h = tanh(W @ x + U @ h[t-1] + 0.3 * h[t-7] - 0.4 * h[t-150]) + 0.2 * g[t-120]
    g = 0.5 * h + 0.3 * g[t-6]
    y = h + W @ x[t-40]"""


@pytest.mark.parametrize("time", [5, 333])
def test_delay_lines_are_shifted_once_a_block(time):
    cell = stqla.parse(ECHOES)
    agree_in_every_way(cell, time)
    rnn = stqla.compile(cell, 4, 6, backend="reference")
    [model] = agree(lambda: rnn(torch.randn(time, 2, 4)))
    assert max(d for op, d in operators(model.graph) if op == "Concat") == 2
    assert max(d for op, d in operators(model.graph) if op == "Tanh") == 3


@pytest.mark.parametrize(("time", "batch"), [(0, 2), (3, 0)])
def test_an_empty_call(time, batch):
    rnn = stqla.compile(stqla.parse(ECHOES), 4, 6, backend="reference", bidirectional=True)
    state = tree_map(torch.randn_like, rnn.initial_state(batch))
    agree(lambda: rnn(torch.randn(time, batch, 4), state))


@pytest.mark.parametrize(
    ("name", "products"),
    [("lstm", ["Gemm"]), ("gru", ["Gemm"]), ("tlstm", []), ("gla", ["MatMul"])],
)
def test_a_loop_holds_no_learnware(name, products):
    """That of `gla` reads its matrix state, so as not to keep it for every step."""
    rnn = stqla.compile(name, 4, 8, backend="reference", sizes={"K": 8} if name == "gla" else None)
    [model] = agree(lambda: rnn(torch.randn(3, 2, 4), lengths=[3, 1]))
    found = [*operators(model.graph)]
    assert found.count(("Loop", 0)) == 1
    assert [op for op, depth in found if depth and op in ("Gemm", "MatMul")] == products
    [model] = agree(lambda: rnn.step(torch.randn(2, 4)))
    assert ("Loop", 0) not in operators(model.graph)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float16, 3e-3)])
def test_other_dtypes(dtype, tolerance):
    rnn = zoo.build("dense", dtype=dtype, backend="reference")
    agree(lambda: rnn(zoo.inputs(rnn, 5, 2)), tolerance=tolerance)


FUNCTIONS = functions.COORDINATEWISE | {
    "expm1(a)": torch.expm1,
    "log1p(a)": torch.log1p,
    "softplus(a)": F.softplus,
    "gelu(a)": lambda a: a * torch.special.ndtr(a),
    "silu(a)": F.silu,
    "relu(a)": torch.relu,
    "max(a, b)": torch.maximum,
    "min(a, b)": torch.minimum,
    "logaddexp(a, b)": torch.logaddexp,
    "a ** b": torch.pow,
    "(a <= b)": torch.le,
    "(a >= b)": torch.ge,
    "(a != b)": torch.ne,
    "where(a, b, c)": lambda a, b, c: torch.where(a != 0, b, c),
}


def test_functions_at_their_edges():
    grid = torch.tensor([*product([*functions.EDGES, 1e-9], repeat=3)]).T[..., None]
    calls = {call: grid[: len(re.findall(r"\b[abc]\b", call))] for call in FUNCTIONS}
    cell = functions.side_by_side(calls, "H", "H" * len(calls))
    with through_onnx():
        ys, _ = stqla.compile(cell, 1, 1, backend="reference")([*chain(*calls.values())])
    for (call, args), y in zip(calls.items(), ys, strict=True):
        expected = FUNCTIONS[call](*args)
        functions.assert_near(y, expected, call)
        if call.startswith(("expm1", "log1p", "elu")):  # These must keep their digits near 0.
            torch.testing.assert_close(y, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1, 5, pytest.param(64, marks=SLOW)])
def test_systems_are_pivoted_and_a_singular_one_spoils_no_other(size):
    rnn = stqla.compile(
        functions.systems(size, True, True), None, 3, flatten=False, backend="reference"
    )
    S = functions.needing_pivots(2, 2, 3, size, size, dtype=torch.float32)
    b = torch.randn(2, 2, 3, size, 2)
    expected = torch.linalg.solve(S, b), torch.linalg.slogdet(S).logabsdet
    S[0, 1, 2, :, 0], expected[0][0, 1, 2], expected[1][0, 1, 2] = 0, nan, -inf
    with through_onnx():
        torch.testing.assert_close(rnn((S, b))[0], expected, equal_nan=True)
