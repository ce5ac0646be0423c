"""Long delays. The emitted module, which keeps plain lists, is the oracle."""

import pytest
import torch

import stqla
from stqla.cli import main
from stqla.targets.torch.printer import print_module
from tests.nn.test_module_emit import run_source
from tests.nn.test_module_sequences import padded_with_nan
from tests.nn.zoo import close, gradients, inputs, loss

ECHO = """
    cell Echo(x: X) -> h: H
      size K = 2
      const lag = 250
      param W, V, U
      param Wk: X -> K
      param start: H = uniform(1, 2)
      init h = start
      S = S[t-9] / 2 + outer(Wk @ x, h[t-2])
      n = n[t-1] + 1
      h = tanh(W @ x[t-lag] + V @ x + U @ h[t-11] + dropout(sum(S, K), 0.5)) / n
"""


def build(lag=250, **options):
    return stqla.compile(stqla.parse(ECHO), 3, 5, consts={"lag": lag}, **options).eval()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("flags", [False, True])
def test_long_delays_equal_the_emitted_loop(flags, backend):
    rnn = build(bidirectional=True, backend=backend).double()
    plain = run_source(print_module(rnn.cell, 3, 5, bidirectional=True))().double().eval()
    plain.load_state_dict(rnn.state_dict())
    x, lengths, reset = inputs(rnn, 24, 4, grad=True), [24, 0, 13, 22], torch.zeros(24, 4).bool()
    reset[[0, 9, 12, 14, 20], [2, 0, 0, 2, 3]] = True
    state = {k: (torch.rand_like(v) + 1).requires_grad_() for k, v in rnn.initial_state(4).items()}
    results = []
    for module in (rnn, plain):
        run = module(padded_with_nan(x, lengths), state, lengths, reset) if flags else module(x)
        results.append((run, gradients(loss(run), module, x, state)))
    close(*results)


def test_long_delays_stream():
    rnn = build().double()
    x = inputs(rnn, 260, 1)
    with torch.no_grad():
        _, state = rnn(x[:0], rnn(x[:257])[1])
        for x_t in x[257:]:
            y_t, state = rnn.step(x_t, state)
        y, final = rnn(x)
    close((y_t, state), (y[-1], final))


def test_long_delays_train_under_autocast_with_a_float32_state():
    rnn = build().train()
    with torch.autocast("cpu"):
        y, state = rnn(inputs(rnn, 12, 2))
    assert (y.dtype, {entry.dtype for entry in state.values()}) == (torch.bfloat16, {torch.float32})
    assert not torch.equal(state["l0.h"], state["l0.h"].bfloat16().float())
    assert gradients(loss(y), rnn)[1].any()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_longest_delay(backend):
    lag = 2**20
    comb = stqla.parse(f"cell Comb(x: scalar) -> y: scalar\n y = x[t-{lag}] + y[t-{lag}] / 2")
    rnn = stqla.compile(comb, backend=backend)
    x, state = torch.randn(7, 2, 1), {key: torch.randn(2, lag) for key in ("l0.x", "l0.y")}
    y, final = rnn(x, state)
    expected = state["l0.x"][:, :7] + state["l0.y"][:, :7] / 2
    assert torch.equal(y[..., 0].T, expected)
    assert torch.equal(final["l0.x"], torch.cat([state["l0.x"][:, 7:], x[..., 0].T], 1))
    assert torch.equal(final["l0.y"], torch.cat([state["l0.y"][:, 7:], expected], 1))


def test_a_line_wraps_round_many_times():
    comb = stqla.parse("cell Comb(x: scalar) -> y: scalar\n y = x + y[t-1000]")
    x = torch.randint(-9, 9, (50_000, 2, 1)).float().requires_grad_()
    y, _ = stqla.compile(comb)(x)
    expected = x.view(50, 1000, 2, 1).cumsum(0).view(x.shape)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(each, x, x.detach())[0] for each in (y, expected)))


def test_the_code_does_not_grow_with_the_delay(tmp_path, capsys):
    (tmp_path / "echo.cell").write_text(ECHO)
    lines = []
    for lag in (20, 2**20 - 1):
        assert (
            main(["emit", str(tmp_path / "echo.cell"), "--target=llvm", f"--const=lag={lag}"]) == 0
        )
        lines.append(capsys.readouterr().out.count("\n"))
    assert lines[0] == lines[1]


def test_resets_in_a_compiled_graph_and_in_single_steps():
    rnn = build(lag=6).double()
    x, reset = inputs(rnn, 30, 3), torch.rand(30, 3) < 0.1
    expected = rnn(x, reset=reset)
    close(torch.compile(rnn, fullgraph=True, backend="aot_eager")(x, reset=reset), expected)
    state = None
    for x_t, flags in zip(x, reset, strict=True):
        y_t, state = rnn.step(x_t, state, flags)
    close((y_t, state), (expected[0][-1], expected[1]))
