"""The emitted module is printed from the equations, so it and the lowering check each other."""

import ast

import pytest
import torch
from llvmlite import binding
from torch.overrides import TorchFunctionMode

import stqla
from stqla import catalog
from stqla.cli import main
from stqla.targets.torch.printer import print_module
from tests.nn.zoo import INITIALS, TEXTS, cell, close, gradients, input_widths, loss


def run_source(source):
    """The class that the file defines last."""
    namespace = {}
    exec(source, namespace)
    return namespace[ast.parse(source).body[-1].name]


def random_inputs(rnn, time, batch):
    leads = [(batch,) if name in rnn.cell.statics else (time, batch) for name in rnn.cell.inputs]
    shapes = zip(leads, input_widths(rnn), strict=True)
    return tuple(torch.randn(*lead, width, dtype=torch.float64) for lead, width in shapes)


def at_step(rnn, xs, t):
    named = zip(rnn.cell.inputs, xs, strict=True)
    return tuple(x if name in rnn.cell.statics else x[t] for name, x in named)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def check_against_compiled(source_cell, *sizes, backend="reference", **options):
    rnn = stqla.compile(source_cell, *sizes, backend=backend, **options).double().eval()
    plain = run_source(print_module(source_cell, *sizes, **options))().double().eval()
    plain.load_state_dict(rnn.state_dict())
    x = random_inputs(rnn, 5, 5)
    state = {key: torch.rand_like(entry) for key, entry in rnn.initial_state(5).items()}
    for call in [(x,), (x, state, [5, 0, 2, 4, 1], torch.rand(5, 5) < 0.3)]:
        found, expected = seeded(plain, *call), seeded(rnn, *call)
        close(found, expected)
        if list(rnn.parameters()) and loss(found).requires_grad:
            close(gradients(loss(found), plain), gradients(loss(expected), rnn))
    if not rnn.bidirectional:
        close(*(seeded(module.step, at_step(rnn, x, 0), state) for module in (plain, rnn)))


@pytest.mark.parametrize("name", catalog.names())
def test_the_catalog(name):
    check_against_compiled(stqla.load(name), 3 if name == "hbv" else 16, 16)


@pytest.mark.parametrize("name", TEXTS)
def test_a_bidirectional_stack(name):
    check_against_compiled(cell(name), 3, 5, num_layers=2, bidirectional=True, batch_first=True)


ODD = {
    "names": """
        # \"\"\"; raise SystemExit # coding: utf-7 $name
        cell torch(self: X, past: scalar) -> linear: H, __class__: scalar
          size round = 2
          const X = 2
          param states, weights, α
          param step: round
          nn = states @ self + weights @ self[t-X] + α
          nn_ = nn * past + sum(step)
          number = where(nn_ > 0, 1, 2) + __class__[t-1] / 4
          softmax = softmax(number * nn)
          linear = softmax + linear[t-1] * sqrt(round)
          __class__ = mean(linear)
    """,
    "numbers": """
        cell Numbers(x: (G, X)) -> y: (X, G), one: H, s: scalar
          size G = max(1, H / 2 - 0.5)
          const k = sigmoid(2) ** -1
          const zero = 0
          param W: (G, X) -> scalar
          param V: scalar -> G
          init y = -k / zero
          one = (2 < k) - -1 + (0 - 2) ** 2 ** 1
          s = W @ x + layernorm(W @ x) + softmax(k) + sum(k)
          spread: (G, X) = s
          y = max(y[t-1], x) - (spread - V @ s) / (k * G) + dropout(rmsnorm(x, (G, X)), 1 / k)
    """,
    "long": "cell Long(x: H) -> y: H\n y = " + " + ".join(["sin(x)"] * 400),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_cells(name):
    check_against_compiled(stqla.parse(ODD[name]), 6, None if name == "long" else 5, backend="auto")


def test_padding_reaches_no_gradient_through_a_pole():
    source = stqla.parse("cell Log(x: X) -> h: H\n param W\n h = h[t-1] + W @ log(x)")
    plain, x = run_source(print_module(source, 3, 2))(), torch.rand(4, 2, 3)
    padded = loss(plain(x, lengths=[3, 1]))
    alone = loss(plain(x[:3, :1]), plain(x[:1, 1:]))
    torch.testing.assert_close(gradients(padded, plain), gradients(alone, plain))
    assert plain(x[:, :0])[0].shape == (4, 0, 2)


@pytest.mark.parametrize("lag", [2, 4, 9])
def test_delays_shorter_and_longer_than_the_call(lag):
    check_against_compiled(cell("delays"), 3, 5, consts={"lag": lag}, bidirectional=True)


def test_a_long_delay_takes_no_more_operations():
    class Counter(TorchFunctionMode):
        tensors = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.tensors += len(result) if isinstance(result, tuple) else 1
            return result

    source = stqla.parse("cell Echo(x: X) -> y: X\n const lag = 2\n y = x + y[t-lag]")
    emitted, x, counts = run_source(print_module(source, 1, None)), torch.randn(6, 2, 1), []
    for lag in (16, 2**20):
        plain, old = emitted(consts={"lag": lag}), torch.randn(2, lag, 1)
        with Counter() as counter:
            y, state = plain(x, {"l0.y": old}, [6, 6], torch.zeros(6, 2, dtype=torch.bool))
        counts.append(counter.tensors)
        assert torch.equal(y, x + old[:, :6].transpose(0, 1))
        assert torch.equal(state["l0.y"], torch.cat([old[:, 6:], y.transpose(0, 1)], 1))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_only_operands_of_products_and_outputs_are_rounded(half, autocast):
    source = stqla.parse("""
        cell Average(x: X, a: scalar) -> h: H
          param W, b
          h = a * h[t-1] + (1 - a) * (W @ (x / 3) + exp(b))
    """)
    stored = torch.float32 if autocast else half
    plain = run_source(print_module(source, 3, 2))().to(stored)
    x, a = torch.randn(3).to(stored), torch.tensor(0.999)
    with torch.autocast("cpu", half, enabled=autocast):
        y, state = plain((x.expand(200, 1, 3), a.expand(200, 1, 1)))

    product = plain.l0.W.to(half).double() @ (x.float() / 3).to(half).double()
    expected = (1 - a.double() ** 200) * (product + plain.l0.b.double().exp())
    torch.testing.assert_close(state["l0.h"][0], expected.float(), rtol=1e-5, atol=0)
    assert y.dtype == half and torch.equal(y[-1], state["l0.h"].to(half))


def test_a_seed_gives_the_same_initial_values_at_any_size():
    source = stqla.parse(INITIALS)
    emitted = run_source(print_module(source, 2, 2, consts={"tau": 3}))
    torch.manual_seed(1)
    plain = emitted(4, 6, num_layers=2, sizes={"N": 5})
    torch.manual_seed(1)
    rnn = stqla.compile(source, 4, 6, num_layers=2, sizes={"N": 5}, consts={"tau": 3})
    torch.testing.assert_close(plain.state_dict(), rnn.state_dict())


def test_the_command_prints_a_module_that_reads_like_the_cell(capsys):
    assert main(["emit", "tlstm", "--target", "torch", "--hidden-size=4", "--num-layers=2"]) == 0
    source = capsys.readouterr().out
    assert 'c = f * past["c"][-1] + (1 - f) * z' in source
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    roots = {(getattr(n, "module", "") or n.names[0].name).split(".")[0] for n in imports}
    assert roots == {"functools", "math", "torch", "types"}
    run_source(source)().load_state_dict(stqla.compile("tlstm", 4, 4, num_layers=2).state_dict())


@pytest.mark.parametrize("name", catalog.names())
def test_the_default_sizes_suit_every_cell(name, capsys):
    assert main(["emit", name]) == 0
    run_source(capsys.readouterr().out)()


def test_the_command_prints_valid_llvm(capsys):
    assert main(["emit", "sru", "--target", "llvm", "--input-size", "8", "--reset"]) == 0
    binding.parse_assembly(capsys.readouterr().out).verify()


def test_the_command_refuses_what_cannot_be_compiled(capsys):
    assert main(["emit", "sru", "--input-size", "8", "--hidden-size", "4"]) == 2
    assert "input_size is 8" in capsys.readouterr().err
