"""Training in residual blocks, and cells that use other files, noise and complex numbers."""

import signal

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu

import stqla
from stqla.training import LanguageModel, Settings, generate, load_model, read_corpus, residual
from stqla.training.learner import Learner
from stqla.training.team import Team
from stqla.training.text import Vocabulary
from tests.training.runs import SMALL, after_step, assert_same_run, metrics

pytestmark = pytest.mark.usefixtures("no_plots")

# Its names are those of the block's own cell and of a function that the block calls.
CLASHING = """
def silu(v, w) = v * w
cell Block(x: X) -> y: {axes}, other: scalar
  size G = 2
  size K = 3
  const leak = 0.5
  param W: X -> {axes}
  y = silu(y[t-1], leak) + W @ x
  other = sum(x)
"""
PART = """
cell Turn(x: X) -> y: H
  param W
  param a: complex H = complex(0.5, uniform(-0.5, 0.5))
  s = a * s[t-1] + W @ x
  y = real(s)
"""
WHOLE = """
use "part.cell"
cell Noisy(x: X) -> y: H
  y = locked_dropout(u, 0.1) + normal(0, 0.1)
  u = Turn(x)
cell Whole(x: X) -> y: H
  y = Noisy(x)
"""


@pytest.fixture
def whole(tmp_path):
    (tmp_path / "part.cell").write_text(PART)
    (tmp_path / "whole.cell").write_text(WHOLE)
    return tmp_path / "whole.cell"


@pytest.mark.parametrize("axes", ["H", "(G, K)", "scalar"])
def test_a_wrapped_cell_is_the_block_round_the_cell(axes):
    cell, own = (
        stqla.parse(CLASHING.format(axes=axes)),
        {"sizes": {"K": 5}, "consts": {"leak": 0.9}},
    )
    settings = Settings(width=4, layers=1, residual=True, **own)
    model = LanguageModel(cell, Vocabulary("char", tuple("abc")), settings)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_()
    w, tokens = model.rnn.l0.state_dict(), torch.randint(3, (7, 2))
    alone = stqla.compile(cell, 4, 4, backend="reference", **own)
    alone.l0.load_state_dict({"W": w["mixer.W"]})

    x = model.embedding(tokens)
    (mixed, _), _ = alone(rms_norm(x, [4], w["y.gain1"], 1e-5))
    x = x + (mixed if axes == "H" else linear(mixed, w["W"]))
    u = rms_norm(x, [4], w["y.gain2"], 1e-5)
    x = x + linear(silu(linear(u, w["y.Wgate"])) * linear(u, w["y.Wup"]), w["y.Wdown"])
    expected = model.head(rms_norm(x, [4], model.norm.weight, 1e-5))
    torch.testing.assert_close(model(tokens)[0], expected, rtol=1e-4, atol=1e-4)


def test_a_run_resumes_exactly_and_its_checkpoint_needs_no_file(
    command, text, tmp_path, whole, monkeypatch
):
    options = ["--residual", "--layers", 1, "--steps", 60, "--lr", 0.05, "--optimizer", "soap"]
    train, folder = ["train", whole, text, *SMALL, *options, "--out"], tmp_path / "stopped"
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        assert command(*train, folder)[0] == 130
    assert command(*train, folder, "--resume")[0] == command(*train, tmp_path / "straight")[0] == 0
    assert_same_run(folder, tmp_path / "straight")
    assert metrics(folder)["cell"] == "Whole" and metrics(folder)["test_loss"] < 0.5

    changed = residual.current_block().replace("silu", "gelu")
    expected = generate(load_model(folder), "the", 30, temperature=2, seed=1)
    for home in "residual", "checkpoint":
        monkeypatch.setattr(f"stqla.training.{home}.current_block", lambda: changed)
    assert "another residual block" in command(*train, folder, "--resume")[2]
    for file in tmp_path.glob("*.cell"):
        file.unlink()
    sample = ["sample", folder, "--prompt", "the", "--seed", 1]
    assert command(*sample, "--length", 30, "--temperature", 2)[1] == expected + "\n"
    assert command(*sample, "--top", 2) == command(*sample, "--top", 2)


def test_a_complex_vector_is_not_taken_for_a_matrix(text, whole):
    settings = Settings(width=8, layers=1, batch=4, window=16, optimizer="soap", residual=True)
    learner = Learner(stqla.load(whole), read_corpus([text]), settings, Team(torch.device("cpu")))
    learner.advance()
    matrix, vector = (learner.model.rnn.l0.get_parameter(f"mixer.y.u.{key}") for key in "Wa")
    decays = {p: g["weight_decay"] for g in learner.optimizer.param_groups for p in g["params"]}
    assert (decays[matrix], decays[vector]) == (0.05, 0)
    assert [len(learner.optimizer.state[p]["bases"]) for p in (matrix, vector)] == [2, 0]


def test_a_block_needs_an_embedding(command, text, tmp_path):
    status, _, err = command("train", "trnn", text, "--residual", "--one-hot", "--out", tmp_path)
    assert status == 2 and "cannot go with --one-hot" in err
