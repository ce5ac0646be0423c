"""Cells become machines, and machines become cells."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import stqla
from stqla import dmm
from stqla.dmm import NEURONS, Constant, Linear, Machine, wire
from stqla.testing import cells
from tests.nn.zoo import input_widths

DOUBLE = {"dtype": torch.float64}
UNUSUAL = [
    """cell Delays(x, dt: scalar) -> h, s: scalar
      param W, b, g
      param V: symmetric
      init h = b
      h = tanh(W @ x[t-2] + V @ h[t-3] + W @ W.T @ h[t-1]) * g - dt * h[t-1] / 2
      s = mean(softmax(h) * layernorm(h + b)) + s[t-1]""",
    """cell Heads(x) -> y
      size G = 2
      size K = 3
      param Wk: X -> (G, K)
      param R: K -> K per G
      param Wv
      k = softmax(Wk @ x + R @ k[t-1], K)
      S = 0.5 * S[t-1] + outer(k, Wv @ x)
      y = sum(sum(S * k, K), G)""",
    """cell Normalised(x) -> h
      param Wi, Wz
      init m = -inf
      m = max(m[t-1], Wi @ x)
      c = exp(m[t-1] - m) * c[t-1] + exp(Wi @ x - m) * Wz @ x
      n = exp(m[t-1] - m) * n[t-1] + exp(Wi @ x - m)
      h = c / n + log(abs(Wz @ x))""",
]


def test_a_machine_keeps_the_layout_of_its_module():
    theirs = torch.nn.GRU(3, 4, batch_first=True, **DOUBLE)
    x = torch.randn(2, 5, 3, **DOUBLE)
    assert_close(dmm.from_cell(stqla.from_torch(theirs))(x), theirs(x)[0])


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_machine_computes_what_pytorch_does(kind):
    theirs = kind(3, 4, num_layers=2, **DOUBLE)
    x = torch.randn(5, 2, 3, **DOUBLE, requires_grad=True)
    got, wanted = dmm.from_cell(stqla.from_torch(theirs))(x), theirs(x)[0]
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, wanted)))


def test_an_lstm_needs_only_linear_bilinear_and_activation_neurons():
    kinds = dmm.from_cell(stqla.compile("lstm", 3, 4)).machine.neurons.values()
    assert {getattr(kind, "name", type(kind).__name__) for kind in kinds} == {
        *("input", "identity", "Constant", "Linear", "product", "sigmoid", "tanh")
    }


@pytest.mark.parametrize("text", UNUSUAL, ids=lambda text: text.split("(")[0])
def test_unusual_cells_agree_in_values_and_gradients(text, tmp_path):
    rnn = stqla.compile(stqla.parse(text), 3, 4, backend="reference", **DOUBLE)
    xs = [
        torch.randn(7, 2, w, **DOUBLE, requires_grad=True) for w in (3, 1)[: len(rnn.cell.inputs)]
    ]
    unrolled = dmm.from_cell(rnn)
    got, wanted = unrolled(xs), rnn(xs)[0]
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y[0].square().sum(), xs) for y in (got, wanted)))
    unrolled.machine.save(tmp_path / "m.json")
    runs = [
        m.run(30, {"input:x": xs[0]}) for m in (unrolled.machine, dmm.load(tmp_path / "m.json"))
    ]
    assert_close(*(run.output(next(iter(unrolled.outputs))) for run in runs), equal_nan=True)


@settings(max_examples=20)
@given(cells(dropout=True))
def test_random_cells(cell):
    rnn = stqla.compile(cell, 3, 4, backend="reference", **DOUBLE).eval()
    xs = [torch.randn(5, 2, width, **DOUBLE) for width in input_widths(rnn)]
    assert_close(dmm.from_cell(rnn)(xs), rnn(xs)[0], rtol=1e-9, atol=1e-9)


def test_idle_ticks_do_not_spoil_gradients():
    cell = stqla.parse("cell A(x) -> h\n param W\n h = log(abs(W @ x)) + tanh(h[t-1])")
    rnn = stqla.compile(cell, 3, 4, backend="reference", **DOUBLE)
    unrolled, x = dmm.from_cell(rnn), torch.randn(4, 2, 3, **DOUBLE)
    (linear,) = [k for k in unrolled.machine.neurons.values() if isinstance(k, Linear)]
    linear.matrix.requires_grad_()
    (unrolled(x).sum() + rnn(x)[0].sum()).backward()
    assert_close(linear.matrix.grad, rnn.l0.W.grad)


def test_zero_and_empty_sequences():
    rnn = stqla.compile("gru", 3, 4, backend="reference")
    for x in (torch.zeros(3, 2, 3), torch.zeros(0, 2, 3)):
        assert_close(dmm.from_cell(rnn)(x), rnn(x)[0])
    with pytest.raises(ValueError, match="bidirectional"):
        dmm.from_cell(stqla.compile("gru", 3, 4, bidirectional=True))


def dense(run, name, like):
    return torch.stack([torch.zeros_like(like[0]) + state.output(name).leaf for state in run])


def agree(machine, inputs, outputs, **options):
    converted = dmm.to_cell(machine, inputs, outputs)
    xs = [torch.randn(9, 2, size, **DOUBLE) for size in inputs.values()]
    run = machine.run(9, dict(zip(inputs, xs, strict=True)))
    rnn = converted.compile(**options)
    ys = rnn(xs)[0]
    for name, y in zip(outputs, ys if len(outputs) > 1 else [ys], strict=True):
        assert_close(y, dense(run, name, y))
    return rnn


@pytest.mark.parametrize("loop, strong", [("product", True), ("U", False)])
def test_a_machine_gets_a_verdict_and_runs_on_the_kernels(loop, strong):
    links = {"W": "input", "G": "input", "sigmoid": "G", "product.x": "sigmoid"}
    links |= {"product.y": "tanh", "U": "tanh", "tanh": {"W": 0.5, loop: -0.25}}
    shapes = {"W": (4, 3), "G": (4, 3), "U": (4, 4)}
    neurons = {name: Linear(torch.randn(shape, **DOUBLE)) for name, shape in shapes.items()}
    machine = Machine(wire(links), neurons, initial={"tanh": {"out": torch.randn(4, **DOUBLE)}})
    rnn = agree(machine, {"input": 3}, ["tanh"])
    assert rnn.path == "cpu kernels"
    assert stqla.check(rnn.cell).strong == strong


def test_every_builtin_has_a_spelling():
    names = [name for name in NEURONS if name not in ("input", "Self")]
    sources = {"x": "input:v", "y": {"b": 1e-7, "input:s": -2}, "z": "b"}
    links = {f"{name}.{port}": sources[port] for name in names for port in NEURONS[name].ports}
    links |= {"row": "input:v", "column": "input:s"}
    neurons = {"b": Constant(torch.randn(5, **DOUBLE)), "row": Linear(torch.randn(1, 5, **DOUBLE))}
    machine = Machine(wire(links), neurons | {"column": Linear(torch.randn(3, 1, **DOUBLE))})
    outputs = [*names, "row", "column", "input:s"]
    xs = [torch.rand(5, 2, size, **DOUBLE) for size in (5, 1)]
    rnn = dmm.to_cell(machine, {"input:v": 5, "input:s": 1}, outputs).compile(backend="reference")
    run = machine.run(5, {"input:v": xs[0], "input:s": xs[1]})
    for name, y in zip(outputs, rnn(xs)[0], strict=True):
        assert_close(y, dense(run, name, y), equal_nan=True, msg=name)


def test_there_and_back():
    unrolled = dmm.from_cell(stqla.compile("gru", 3, 4, **DOUBLE))
    agree(unrolled.machine, {"input:x": 3}, list(unrolled.outputs), backend="reference")


def test_names_stay_out_of_the_cell_text():
    name = "tanh:a\nb = (1 # é"
    agree(Machine(wire({name: "input"})), {"input": 2}, [name], backend="reference")


@pytest.mark.parametrize(
    "links, message",
    [
        ({"tanh": "input", "Self.y": "tree"}, "fixed"),
        ({"tanh": "mine"}, "Python function"),
        ({"tanh": "tree"}, "tree"),
        ({"tanh": ["input", "three"]}, "sizes 2 and 3"),
        ({"tanh": "input:other"}, "input:other"),
        ({"relu": "input"}, "not a neuron"),
        ({"tanh": "dot", "dot.x": "exp", "dot.y": "exp", "exp": "input"}, "through a Linear"),
    ],
)
def test_what_cannot_be_a_cell(links, message):
    neurons = {"mine": lambda v: v, "tree": Constant({"a": 1}), "three": Constant(torch.ones(3))}
    with pytest.raises(ValueError, match=message):
        dmm.to_cell(Machine(wire(links), neurons), {"input": 2}, ["tanh"])


def test_a_delay_too_long_for_a_machine_is_refused():
    cell = stqla.parse("cell C(x: H) -> h\nconst k = 2 ** 20\nh = h[t-k] + x")
    with pytest.raises(dmm.GrowthError, match=r"1,048,576 steps .* 100,000 neurons"):
        dmm.from_cell(stqla.compile(cell, 1, 1))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("elu", torch.nn.functional.elu),
        ("leaky_relu", torch.nn.functional.leaky_relu),
        ("gelu_tanh", torch.nn.GELU("tanh")),
    ],
)
def test_functions_that_are_defined_from_others_are_neurons_too(name, function):
    x = torch.randn(1, 2, 5, **DOUBLE, requires_grad=True)
    y = Machine(wire({name: "input"})).run(2, {"input": x})[-1].output(name).leaf
    assert_close(y, function(x[0]))
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, function(x))))


def test_numbers_that_would_be_cut_short_are_refused():
    with pytest.raises(TypeError, match="real floating-point"):
        Machine(wire({"tanh": {"input": 0.5}}), dtype=torch.int64)
    with pytest.raises(TypeError, match="real floating-point"):
        Machine(wire({"tanh": "c"}), {"c": Constant(torch.tensor([1j]))})
    with pytest.raises(TypeError, match="needs a tensor, not list"):
        Linear([[1.0]])
