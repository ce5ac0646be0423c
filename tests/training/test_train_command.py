import math

import pytest
import torch
from matplotlib.image import imread

import stqla
from stqla import catalog
from stqla.training import Settings, load_model, read_corpus
from stqla.training.learner import Learner, schedule
from stqla.training.model import LanguageModel, count_parameters, fit_budget, outline
from stqla.training.team import Team
from stqla.training.text import Vocabulary
from tests.training.runs import SMALL, metrics

CPU = Team(torch.device("cpu"))
WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def test_defaults_train_and_sample_with_no_text(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command("train", "tlstm", "--steps", 8)
    folder = tmp_path / "runs" / "tlstm-1"
    scores = metrics(folder)
    assert status == 0
    assert "tokens/s" in err and "loss" in err
    assert f"{scores['test_loss']:.4f}" in out
    assert scores["test_loss"] < math.log(scores["vocabulary"]) - 0.5
    assert scores["test_bits_per_token"] == pytest.approx(math.log2(scores["test_perplexity"]))
    assert scores["test_loss"] == pytest.approx(math.log(scores["test_perplexity"]))
    assert imread(folder / "curve.png").std() > 0
    status, out, _ = command("sample", folder)
    assert (status, len(out)) == (0, 401)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    "options",
    [
        ["--lr", 0.05],
        ["--lr", 0.05, "--one-hot", "--unit", "byte", "--layers", 1, "--optimizer", "soap"],
        ["--optimizer", "sgd", "--unit", "word", "--dropout", 0.1],
        pytest.param(["--lr", 0.05, "--dropout", 0.1, "--device", "cuda"], marks=pytest.mark.gpu),
    ],
)
def test_it_learns_and_the_test_loss_is_the_saved_models(command, text, tmp_path, options):
    command("train", "tgru", text, "--out", tmp_path, "--steps", 80, *SMALL, *options)
    scores = metrics(tmp_path)
    tokens = torch.tensor(read_corpus([text], scores["unit"]).test.tolist())
    logits, _ = load_model(tmp_path)(tokens[:-1, None])
    chances = logits[:, 0].softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    assert scores["test_loss"] == pytest.approx(-chances.log().mean().item(), rel=1e-4)
    assert scores["test_loss"] < 0.3


@pytest.mark.parametrize("name", catalog.names())
@pytest.mark.parametrize("residual", [False, True])
def test_every_catalog_cell_makes_a_model_or_is_refused_for_its_inputs(name, residual):
    cell, vocabulary = stqla.load(name), Vocabulary("char", tuple("abc"))
    settings = Settings(residual=residual, **{"width": 64} if name == "kalman" else {})
    if len(cell.inputs) > 1:
        with pytest.raises(ValueError, match=f"can feed its input '{[*cell.inputs][1]}'"):
            outline(cell, vocabulary, settings)
    else:
        model = outline(cell, vocabulary, settings)
        assert model.head.weight.shape == (3, model.rnn.output_size)


def test_state_is_carried_across_windows(tmp_path):
    """With windows of one token, only the carried state can tell "ab" from "cb"."""
    (tmp_path / "text").write_text("abcb" * 300)
    corpus = read_corpus([tmp_path / "text"])
    settings = Settings(width=8, layers=1, steps=80, batch=4, window=1, lr=0.05)
    learner = Learner(stqla.load("tlstm"), corpus, settings, CPU)
    losses = [learner.advance() for _ in range(settings.steps)]
    assert max(losses[-8:]) < 0.1 * math.log(2)


def test_clipping_bounds_an_update(text):
    settings = Settings(width=8, steps=1, optimizer="sgd", lr=1.0, clip=0.01)
    learner = Learner(stqla.load("trnn"), read_corpus([text]), settings, CPU)
    before = torch.nn.utils.parameters_to_vector(learner.parameters)
    learner.advance()
    after = torch.nn.utils.parameters_to_vector(learner.parameters)
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_rate_rises_then_falls_and_no_step_is_wasted():
    rates = [schedule(step, 100) for step in range(100)]
    assert rates[:5] == [0.2, 0.4, 0.6, 0.8, 1.0]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 0.02


@pytest.mark.usefixtures("no_plots")
def test_the_seed_decides_the_run(command, text, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        options = ["--seed", seed, "--dropout", 0.2, "--epochs", 0.1, "--out", tmp_path / name]
        command("train", "trnn", text, *SMALL, *options)
    a, b, c = (metrics(tmp_path / name) for name in "abc")
    assert a["test_loss"] == b["test_loss"] != c["test_loss"]
    assert a["steps"] == 8  # a tenth of 4,870 characters, at 64 a step


@pytest.mark.slow
def test_cells_are_compared_at_equal_parameters(command, text, tmp_path):
    variant = tmp_path / "variant.cell"
    variant.write_text("cell TRNN(x) -> h\n param W, V\n h = sigmoid(V @ x) * h[t-1] + W @ x")
    out = tmp_path / "out"
    options = [*SMALL, "--width", 32, "--steps", 3, "--out", out]
    status, table, _ = command("train", "lstm", "trnn", variant, text, text, text, *options)
    summary = metrics(out)
    names = [run["cell"] for run in summary["runs"]]
    assert (status, names) == (0, ["lstm", "trnn-2", "trnn-3"])
    for name in names:
        assert metrics(out / name)["parameters"] == pytest.approx(
            summary["runs"][0]["parameters"], rel=0.02
        )
        assert f"{metrics(out / name)['test_loss']:.4f}" in table
    assert summary["validation_loss"] == min(run["validation_loss"] for run in summary["runs"])
    assert imread(out / "curve.png").std() > 0
    assert str(out / "lstm") in command("sample", out)[2]


@pytest.mark.usefixtures("no_plots")
def test_a_size_or_constant_goes_to_the_cells_that_have_it(command, text, tmp_path):
    cell = tmp_path / "own.cell"
    cell.write_text(
        "cell Own(x) -> y: N\n size N = 3\n const keep = 0.5\n param W, U\n"
        " h = keep * h[t-1] + W @ x\n y = U @ h"
    )
    train = ["train", "trnn", cell, text, *SMALL, "--steps", 1, "--out", tmp_path]
    assert "none of these cells has a space `M`" in command(*train, "--size", "M=5")[2]
    assert "none of these cells has a constant `N`" in command(*train, "--const", "N=5")[2]
    assert command(*train, "--size", "N=5", "--const", "keep=0")[0] == 0
    given = [(r["settings"]["sizes"], r["settings"]["consts"]) for r in metrics(tmp_path)["runs"]]
    assert given == [({}, {}), ({"N": 5}, {"keep": 0})]
    assert load_model(tmp_path / "own").head.in_features == 5


HEADS = """
cell Heads(x: X) -> y: H
  size G = 4
  size K = H / G
  param Wk: X -> (G, K)
  param Wy: (G, K) -> H
  y = Wy @ (Wk @ x)
"""


@pytest.mark.parametrize(
    ("cell", "stride", "budget"), [("trnn", 1, 700), (HEADS, 4, 700), (HEADS, 4, 1234)]
)
def test_a_budget_picks_the_nearest_width(text, cell, stride, budget):
    cell = stqla.parse(cell) if stride > 1 else stqla.load(cell)
    vocabulary = read_corpus([text]).vocabulary
    width = fit_budget(cell, vocabulary, Settings(), budget).width

    def miss(width):
        return abs(count_parameters(LanguageModel(cell, vocabulary, Settings(width))) - budget)

    assert miss(width) <= min(miss(width - stride), miss(width + stride))


@pytest.mark.usefixtures("no_plots")
def test_sizes_constants_and_further_outputs(command, text, tmp_path):
    cell = tmp_path / "two.cell"
    cell.write_text(
        "cell Two(x) -> y: N, h\n size N = 3\n const keep = 0.5\n param W, U\n"
        " h = keep * h[t-1] + W @ x\n y = U @ h"
    )
    options = ["--size", "N=5", "--const", "keep=0", "--steps", 2, "--out", tmp_path]
    assert command("train", cell, text, *SMALL, *options)[0] == 0
    model = load_model(tmp_path)
    logits, _ = model(torch.tensor([[0, 1], [2, 2]]))
    assert model.head.in_features == 5
    torch.testing.assert_close(logits[1, 0], logits[1, 1])  # it keeps nothing


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf", [], "is empty"),
        (b"hello", [], "too short"),
        (b"hello, this is not a long text", [], "too short"),
        (b"oneword" * 100, ["--unit", "word"], "too short"),
        (b"caf\xe9 " * 100, [], "not UTF-8 (invalid continuation byte at byte 3)"),
        *((("fine " * 100).encode(code), [], "not UTF-8") for code in WIDE_ENCODINGS),
        (b"fine " * 100, ["--width", 10**6], "not enough memory"),
        (b"fine " * 100, ["--width", 10**6, "--batch", 1, "--window", 1], "not enough memory"),
        (b"fine " * 100, ["--width", 10**30], "not enough memory"),
        (b"fine " * 100, ["--layers", 10**9], "not enough memory"),
        (b"fine " * 100, ["--parameters", 10**15], "the widest model"),
        (None, [], "No such file"),
        (b"fine " * 100, ["--steps", 0], "--steps must be more than 0"),
        (b"fine " * 100, ["--lr", "nan"], "--lr must be more than 0"),
        (b"fine " * 100, ["--dropout", 1], "--dropout must be"),
        (b"fine " * 100, ["--split", 1, 0, 0], "--split needs"),
        (b"fine " * 100, ["--parameters", 5], "the smallest model"),
        (b"fine " * 100, ["--device", "cuda:99"], "cannot use cuda:99"),
        (b"fine " * 100, ["--device", "abacus"], "must be cpu, cuda"),
        (b"fine " * 100, ["--resume"], "add --out"),
    ],
    ids=lambda value: "text" if isinstance(value, bytes) else None,
)
def test_bad_input_is_named_and_leaves_nothing(
    command, tmp_path, monkeypatch, content, options, message
):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    status, _, err = command("train", "tlstm", "book.txt", *options)
    assert status == 2
    assert message in err
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("header", "equation", "message"),
    [
        ("x, dt: scalar", "dt * h[t-1] + W @ x", "nothing in a text can feed its input 'dt'"),
        ("x: scalar", "W @ h[t-1] + x", "its input 'x' is a scalar"),
    ],
)
def test_cells_that_cannot_model_language(command, text, tmp_path, header, equation, message):
    cell = tmp_path / "odd.cell"
    cell.write_text(f"cell Odd({header}) -> h\n param W\n h = {equation}")
    status, _, err = command("train", "tlstm", cell, text, "--out", tmp_path / "out")
    assert status == 2
    assert f"Odd cannot be a language model: {message}" in err
    assert not (tmp_path / "out").exists()
