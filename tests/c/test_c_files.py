"""The files themselves: their names, their symbols, and the command that writes them."""

import re
from math import inf, nan

import pytest
import torch
from safetensors.torch import save_file

import stqla
from stqla.cli import main
from stqla.targets.c.text import comment
from tests.c import builds
from tests.c.builds import check, execute, run

HOSTILE = """
# */ #error comment ??/
cell int(I: X, errno: scalar, x: X) -> char: H, NULL: scalar, steps: H
  param α, alpha, é, e, W_, W__: X -> H
  param state, LANES, run, ワ: H
  size f = 3
  param F: X -> f
  load = α @ I + alpha @ I + é @ x + e @ x[t-1] + W_ @ x + W__ @ x
  load_past = state * load[t-1] + LANES * load_past[t-1] + ワ
  char = load_past * run
  NULL = errno * sum(F @ I)
  steps = char[t-9]
"""
TWO_MODELS = """
#include <complex.h>
#include <errno.h>
#include "l0.h"
#include "my-amp.h"
#include "my-amp.h"
int main(void) {
  l0_state first;
  my_amp_state second;
  float x[MY_AMP_X_SIZE] = {0}, h[MY_AMP_H_SIZE];
  l0_reset(&first);
  my_amp_reset(&second);
  l0_run(&first, NULL, NULL, NULL, NULL, NULL, NULL, 0);
  my_amp_run(&second, x, h, 1);
  return 0;
}
"""


def test_names_cannot_become_code_and_two_models_make_one_program(tmp_path):
    rnn = stqla.compile(stqla.parse(HOSTILE), 3, 9)
    check(tmp_path, rnn, builds.Build("g++ -x c++"))
    stqla.to_c(rnn, tmp_path / "l0")
    stqla.to_c(stqla.compile("rnn", 2, 9), tmp_path / "my-amp.c")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    builds.QUICK.compile(tmp_path, "-c", "l0.c", "my-amp.c")
    builds.QUICK.compile(tmp_path, "main.c", "l0.o", "my-amp.o", "-o", "main")
    builds.QUICK.start(tmp_path, "main")

    symbols = [line.split()[-2:] for line in execute(["nm", "my-amp.o"], tmp_path).splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtrU")  # Nothing else can be written to.
    assert {name for kind, name in symbols if kind == "T"} == {"my_amp_reset", "my_amp_run"}
    needed = {name for kind, name in symbols if kind == "U" and not name.startswith("_")}
    assert needed <= {"memcpy", "memmove", "memset"}


@pytest.mark.parametrize(
    "text", ["*/ x", "/*/", "**//**", "a ??/\nb", "???/", "*\\\n/", "＊／\r\0"]
)
def test_nothing_leaves_a_comment(text):
    inside = "\n".join(comment(text)).removeprefix("/*").removesuffix("*/")
    assert not re.search(r"\*/|/\*|\?\?|\\|[^ -~\n]", inside)


def test_weights_keep_every_bit(tmp_path):
    rnn = stqla.compile(stqla.parse("cell Same(x: scalar) -> y: H\nparam w: H\ny = w"), None, 999)
    weights = torch.randint(-(2**31), 2**31, (999,)).int().view(torch.float32).nan_to_num()
    weights[:7] = torch.tensor([inf, -inf, nan, -0.0, 1e-45, 3.4028235e38, 16777216])
    rnn.load_state_dict({"l0.w": weights})
    stqla.to_c(rnn, tmp_path / "model")
    (y,) = run(tmp_path, rnn, [torch.zeros(1, 1)], builds.QUICK, calls=[1])
    assert torch.equal(y[0].view(torch.int32), weights.view(torch.int32))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["", "2x", 'a"b', "a b", "é", "a\n", "_a", "a__b", "a*/", "math"])
def test_a_name_that_c_cannot_take_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"cannot name|would hide"):
        stqla.to_c(stqla.compile("rnn", 1, 1), f"{tmp_path}/{name}")
    assert not contents(tmp_path)


def test_a_failed_call_leaves_the_files_alone(tmp_path):
    rnn = stqla.compile("rnn", 1, 2)
    (tmp_path / "amp.h").write_text("mine")
    for name in "amp.c", "new.c":
        (tmp_path / name).mkdir()
    before = contents(tmp_path)
    for name in "amp", "new":
        with pytest.raises(OSError, match=f"{name}.c"):
            stqla.to_c(rnn, tmp_path / name)
    with pytest.raises(ValueError, match="bidirectional"):
        stqla.to_c(stqla.compile("rnn", 1, 2, bidirectional=True), tmp_path / "amp")
    with pytest.raises(ValueError, match="int4"):
        stqla.to_c(rnn, tmp_path / "amp", weights="int4")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("cell", "options", "save", "words"),
    [
        ("gru", {"num_layers": 2}, save_file, []),
        ("mamba2", {"sizes": {"N": 5, "G": 2}}, torch.save, ["--format", "int8"]),
        ("mclstm", {"num_layers": 2}, torch.save, []),
    ],
)
def test_the_command_finds_the_sizes(tmp_path, monkeypatch, capsys, cell, options, save, words):
    monkeypatch.chdir(tmp_path)
    rnn = stqla.compile(cell, 3, 4, **options)
    save(rnn.state_dict(), "saved")
    stqla.to_c(rnn, cell, *words[1:])
    direct = contents(tmp_path)
    (tmp_path / f"{cell}.c").unlink()
    assert main(["emit", cell, "--target", "c", "--weights", "saved", *words]) == 0
    assert capsys.readouterr().out.split() == [f"{cell}.h", f"{cell}.c"]
    assert contents(tmp_path) == direct


def test_the_command_reads_weights_as_people_save_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rnn, other = (stqla.compile("gru", 3, 4) for _ in range(2))
    direct = stqla.to_c(rnn, "gru")[1].read_bytes()
    pair = torch.nn.ModuleDict({"rnn": rnn, "rnn2": other})
    for saved, words in [
        (rnn.state_dict(prefix="module._orig_mod."), []),
        ({"epoch": 3, "state_dict": rnn.state_dict()}, []),
        ({"model": pair.state_dict(), "losses": [0.5]}, ["--prefix", "model.rnn"]),
    ]:
        torch.save(saved, "saved")
        (tmp_path / "gru.c").unlink()
        assert main(["emit", "gru", "--target", "c", "--weights", "saved", *words]) == 0
        assert (tmp_path / "gru.c").read_bytes() == direct
    (tmp_path / "2 gates.cell").write_text(rnn.cell.text)
    assert main(["emit", "2 gates.cell", "--target", "c", "--weights", "saved"]) == 2
    assert "another name with -o" in capsys.readouterr().err


def test_the_command_says_what_does_not_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    weights = stqla.compile("gru", 3, 4).state_dict()

    def error(saved, *words, cell="gru"):
        torch.save(saved, "saved")
        before = contents(tmp_path)
        assert main(["emit", cell, "--target", "c", "--weights", "saved", *words]) == 2
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    assert "lack l0.Wii" in error(weights, cell="lstm")
    assert "also have head" in error(weights | {"head": torch.ones(1)})
    assert "l0.bhn to be floats of shape (4,)" in error(weights | {"l0.bhn": torch.ones(5)})
    for empty in torch.ones(4, device="meta"), torch.ones(4).to_sparse():
        assert "l0.bhn to be a dense tensor" in error(weights | {"l0.bhn": empty})
    assert "shape (5, 3)" in error(weights, "--hidden-size", "5")
    assert "lack l1.Wir" in error(weights, "--num-layers", "2")
    assert "bidirectional" in error(stqla.compile("gru", 3, 4, bidirectional=True).state_dict())
    assert "--prefix model." in error({"model": weights, "moments": {0: torch.ones(1)}})
    assert "starts with 'net.': it has model.l0.Wir" in error({"model": weights}, "--prefix", "net")
    assert "cannot read saved" in error(torch.nn.Linear(1, 1))
    heads = stqla.compile("ttt_linear", 3, 4, sizes={"K": 3}).state_dict()
    assert "which --size NAME=N gives" in error({}, cell="allpole") + error(
        heads, "--size", "K=2", cell="ttt_linear"
    )
    larger = {f"body.rnn.{key}": each for key, each in weights.items()} | {"head": torch.ones(1)}
    assert "--prefix body.rnn." in error(larger)
    (tmp_path / "gru.c").write_text("mine")
    assert "stqla did not write gru.c" in error(weights)
    torch.save(larger, "saved")
    words = ["--weights", "saved", "--prefix", "body.rnn", "-o", "gru"]
    assert main(["emit", "gru", "--target", "c", *words]) == 0
