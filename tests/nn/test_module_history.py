"""Delays too long for the kernels. The emitted module, which keeps plain lists, is the oracle."""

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


@pytest.mark.parametrize(("lag", "path"), [(235, "cpu kernels"), (236, "reference")])
def test_more_than_256_steps_of_state_take_the_reference(lag, path):
    assert build(lag).path == path


@pytest.mark.parametrize("flags", [False, True])
def test_long_delays_equal_the_emitted_loop(flags):
    rnn = build(bidirectional=True).double()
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


def test_there_are_no_kernels_to_emit(tmp_path, capsys):
    (tmp_path / "echo.cell").write_text(ECHO)
    assert main(["emit", str(tmp_path / "echo.cell"), "--target", "llvm"]) == 2
    assert "more than 256 steps" in capsys.readouterr().err
