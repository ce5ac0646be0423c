import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch

import stqla
from stqla.training import load_model
from stqla.training.checkpoint import write_checkpoint
from stqla.training.folders import occupy, starting_point
from stqla.training.settings import Settings
from tests.training.runs import SMALL, after_step, assert_same_run, metrics, saved

pytestmark = pytest.mark.usefixtures("no_plots")

GOLDEN = Path(__file__).parent / "golden"
# An epoch of the text is 19 steps, so these runs cross from one into the next.
RUN = [*SMALL, "--window", 64, "--steps", 24, "--validate-every", 5, "--dropout", 0.2]


class Killed(BaseException):
    """Like a kill, it gives the run no chance to save."""


def kill(*_):
    raise Killed


@pytest.mark.parametrize(
    ("number", "step", "options"),
    [
        (signal.SIGINT, 7, []),
        (signal.SIGINT, 24, ["--optimizer", "sgd"]),
        (signal.SIGTERM, 17, ["--optimizer", "soap"]),
        pytest.param(signal.SIGINT, 7, ["--device", "cuda"], marks=pytest.mark.gpu),
    ],
)
def test_a_stopped_run_resumes_exactly(command, text, tmp_path, number, step, options):
    train = ["train", "tlstm", text, *RUN, *options, "--out"]
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, step, lambda _: signal.raise_signal(number))
        status, _, err = command(*train, tmp_path / "stopped")
    assert status == 130 and "--resume" in err
    assert signal.getsignal(number) is handler
    assert saved(tmp_path / "stopped")["progress"]["learner"]["step"] == step
    assert command(*train, tmp_path / "stopped", "--resume")[0] == 0
    command(*train, tmp_path / "whole")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_run_killed_while_it_saves_resumes_exactly(command, text, tmp_path):
    def tear(descriptor):
        os.ftruncate(descriptor, 100)
        kill()

    train = ["train", "tlstm", text, *RUN, "--out"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        after_step(patch, 14, lambda _: patch.setattr(os, "fsync", tear))
        command(*train, tmp_path / "killed")
    assert saved(tmp_path / "killed")["progress"]["learner"]["step"] == 10
    command(*train, tmp_path / "killed", "--resume")
    command(*train, tmp_path / "whole", "--resume")  # with no checkpoint, it starts afresh
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_a_comparison_resumes_past_its_finished_cells(command, text, tmp_path):
    train = ["train", "trnn", "tgru", text, *RUN, "--out"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        after_step(patch, 7, lambda learner: learner.model.cell.name == "TGRU" and kill())
        command(*train, tmp_path / "killed")
    assert "earlier run" in command(*train, tmp_path / "killed")[2]
    command(*train, tmp_path / "killed", "--resume")
    command(*train, tmp_path / "whole")
    for name in ("trnn", "tgru"):
        assert_same_run(tmp_path / "killed" / name, tmp_path / "whole" / name)


def test_an_earlier_run_is_never_overwritten(command, text, tmp_path):
    options = [*SMALL, "--steps", 2, "--out", tmp_path]
    command("train", "tlstm", text, *options)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    for arguments, message in [
        (["tlstm", text], "holds an earlier run"),
        (["tlstm", "tgru", text, "--resume"], "holds an earlier run"),
        (["tgru", text, "--resume"], "another cell"),
        (["tlstm", text, "--resume", "--split", 70, 15, 15], "another text"),
        (["tlstm", text, "--resume", "--seed", 3], "seed 0, not 3"),
    ]:
        status, _, err = command("train", *arguments, *options)
        assert status == 2 and message in err
    assert before == {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_comparison_replaces_only_its_own_results(command, text, tmp_path):
    options = [*SMALL, "--steps", 1, "--out", tmp_path, "--resume"]
    assert command("train", "trnn", "tgru", text, *options)[0] == 0
    assert command("train", "trnn", "tgru", text, *options)[0] == 0

    def refusal(*arguments):
        before = contents(tmp_path)
        status, _, err = command("train", *arguments, *options)
        assert status == 2 and contents(tmp_path) == before
        return err

    assert "metrics.json is not this run's" in refusal("rnn", "gru", text)
    assert "metrics.json is not this run's" in refusal("trnn", "tgru", "gru", text)
    assert "metrics.json is not this run's" in refusal("trnn", text)
    assert "another text" in refusal("trnn", "tgru", text, text, text)
    for name in ("trnn", "tgru"):
        shutil.rmtree(tmp_path / name)
    assert "metrics.json is not this run's" in refusal("trnn", "tgru", text, text, text)


@pytest.mark.parametrize("cells", [["trnn"], ["trnn", "tgru"]])
def test_resuming_never_replaces_the_users_own_files(command, text, tmp_path, cells):
    train = ["train", *cells, text, *SMALL, "--steps", 1, "--resume", "--out"]
    (tmp_path / ".lock").write_text("mine")
    command(*train, tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"
    mine = [b'{"accuracy": 1}', b'{"runs": []}', b'{"runs": 3}', b"[1]", b"", b"\xff"]
    for name, content in [*(("metrics.json", each) for each in mine), ("curve.png", b"mine")]:
        for folder in (tmp_path, tmp_path / "unused"):  # with checkpoints, and without
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
            status, _, err = command(*train, folder)
            assert status == 2 and f"{name} is not this run's" in err
            assert (folder / name).read_bytes() == content
            (folder / name).unlink()


def test_a_text_inside_the_runs_folder_survives(command, text, tmp_path):
    for name in ("metrics.json", "curve.png", "checkpoint.pt"):
        shutil.copy(text, tmp_path / name)
        for resume in ([], ["--resume"]):
            assert command("train", "trnn", tmp_path / name, "--out", tmp_path, *resume)[0] == 2
        assert (tmp_path / name).read_bytes() == text.read_bytes()
        (tmp_path / name).unlink()


def test_each_run_gets_a_new_folder_by_default(command, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (1, 2):
        command("train", "trnn", text, *SMALL, "--steps", steps)
    assert [metrics(tmp_path / "runs" / f"trnn-{n}")["steps"] for n in (1, 2)] == [1, 2]


def test_two_runs_cannot_share_a_folder(command, text, tmp_path):
    with occupy(tmp_path):
        status, _, err = command("train", "trnn", text, *SMALL, "--out", tmp_path, "--resume")
    assert status == 2 and "another run is writing" in err


@pytest.mark.parametrize("factor", [float("nan"), 1e6])
@pytest.mark.parametrize("step", [12, 15])  # between checkpoints, and just before one
def test_a_diverged_run_keeps_its_last_good_checkpoint(
    command, text, tmp_path, monkeypatch, step, factor
):
    after_step(monkeypatch, step, lambda learner: learner.model.head.weight.data.mul_(factor))
    status, _, err = command("train", "tlstm", text, *RUN, "--out", tmp_path)
    assert status == 1 and "diverged" in err and "from step 10" in err
    assert (metrics(tmp_path)["status"], metrics(tmp_path)["test_loss"]) == ("diverged", None)
    assert metrics(tmp_path)["steps"] <= step + 1
    assert saved(tmp_path)["progress"]["learner"]["step"] == 10
    assert load_model(tmp_path).head.weight.abs().max() < 1


def test_a_cell_that_diverges_does_not_stop_a_comparison(command, text, tmp_path):
    cell = tmp_path / "wild.cell"
    cell.write_text("cell Wild(x) -> h\n param W\n h = 10 * h[t-1] + W @ x")
    status, out, err = command("train", cell, "trnn", text, *RUN, "--out", tmp_path)
    assert status == 1 and "diverged" in out and "untrained loss is not finite" in err
    assert metrics(tmp_path)["cell"] == "trnn"
    assert command("train", cell, "trnn", text, *RUN, "--out", tmp_path, "--resume")[0] == 1


def test_the_weights_kept_are_the_best_on_validation(command, text, tmp_path, monkeypatch):
    after_step(monkeypatch, 24, lambda learner: learner.model.head.bias.data[0].add_(5))
    command("train", "tlstm", text, *RUN, "--out", tmp_path)
    scores = metrics(tmp_path)
    assert scores["best_step"] == 20
    assert scores["validation_loss"] == scores["history"][-2]["validation_loss"]
    assert load_model(tmp_path).head.bias[0] < 1


def test_loading_runs_no_code(command, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save(saved(GOLDEN) | {"cell": Touch()}, tmp_path / "checkpoint.pt")
    assert "not a checkpoint" in command("sample", tmp_path)[2]
    (tmp_path / "checkpoint.pt").write_bytes(pickle.dumps(Touch(), protocol=2))
    assert "not a checkpoint" in command("sample", tmp_path)[2]
    assert not (tmp_path / "touched").exists()


def test_missing_damaged_and_later_checkpoints_are_named(command, tmp_path):
    assert "has no checkpoint.pt" in command("sample", tmp_path)[2]
    (tmp_path / "checkpoint.pt").write_bytes((GOLDEN / "checkpoint.pt").read_bytes()[:1000])
    assert "damaged" in command("sample", tmp_path)[2]
    torch.save(saved(GOLDEN) | {"format": 2}, tmp_path / "checkpoint.pt")
    assert "format 2" in command("sample", tmp_path)[2]


# golden/checkpoint.pt is format 1, stopped by Ctrl-C at step 30. Never write it again:
# a new format gets a new file beside it.


def test_the_golden_checkpoint_still_predicts():
    model = load_model(GOLDEN)
    logits, _ = model(torch.tensor(model.vocabulary.encode("abcba"))[:, None])
    torch.testing.assert_close(logits[-1, 0], torch.tensor([-2.048493, 1.65899, 0.831691]))


@pytest.mark.parametrize("name", ["sru", "lru"])  # One has new comments, and one new equations.
def test_a_run_of_a_released_catalog_cell_resumes(tmp_path, name):
    def describe(cell):
        fields = {"name": cell.name, "text": cell.text}
        return {"format": 1, "cell": fields, "corpus": "", "settings": Settings().resolved()}

    old = describe(stqla.load(Path(__file__).parents[1] / f"stored/released/{name}.cell"))
    write_checkpoint(tmp_path, old)
    assert starting_point(tmp_path, describe(stqla.load(name)), resume=True) == old
    changed = stqla.parse(stqla.load(name).text.replace("[t-1]", "[t-2]"))
    with pytest.raises(ValueError, match="another cell"):
        starting_point(tmp_path, describe(changed), resume=True)


# golden/capped.pt is the same run by the first release, on a cell with `max(x, X)`. The text and
# the loss below are that release's, from this checkpoint and from an unbroken run.


def test_a_run_outlives_a_spelling_that_is_now_an_error(command, tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(GOLDEN / "capped.pt", out / "checkpoint.pt")
    sample = command("sample", out, "--prompt", "abc", "--length", 12, "--temperature", 0)
    assert sample == (0, "abcbcbbcbcbbcbc\n", "")

    (cell := tmp_path / "capped.cell").write_text(saved(out)["cell"]["text"])
    (other := tmp_path / "other.cell").write_text(cell.read_text().replace("4 *", "3 *"))
    (tmp_path / "text").write_text("abcb" * 100)
    options = [tmp_path / "text", *SMALL, "--width", 3, "--layers", 1, "--steps", 40, "--lr", 0.05]

    # As the first cell of a comparison, it lends its exemption to no other file.
    shutil.copytree(out, tmp_path / "both/capped")
    both = ["--out", tmp_path / "both", "--resume"]
    for cells, rest in [
        ([cell], ["--out", out]),
        ([cell], ["--out", tmp_path / "new", "--resume"]),
        ([cell, other], both),
    ]:
        status, _, err = command("train", *cells, *options, *rest)
        assert status == 2 and "does not reduce over X" in err and cells[-1].name in err

    assert command("train", cell, *options, "--out", out, "--resume")[0] == 0
    assert command("train", cell, "trnn", *options, *both)[0] == 0
    for folder in (out, tmp_path / "both/capped"):
        assert metrics(folder)["test_loss"] == pytest.approx(0.275457, rel=1e-4)


def test_the_golden_checkpoint_still_resumes(command, tmp_path):
    shutil.copy(GOLDEN / "checkpoint.pt", tmp_path)
    (tmp_path / "golden.cell").write_text(saved(GOLDEN)["cell"]["text"])
    (tmp_path / "text").write_text("abcb" * 100)
    options = [*SMALL, "--width", 3, "--layers", 1, "--steps", 40, "--lr", 0.05]
    options += ["--out", tmp_path, "--resume"]
    assert command("train", tmp_path / "golden.cell", tmp_path / "text", *options)[0] == 0
    assert metrics(tmp_path)["test_loss"] == pytest.approx(0.707817, rel=1e-4)
