"""What the command line does before any command runs, and how it names its options."""

from pathlib import Path

import pytest

import stqla
from stqla.cli import main

CELL = "cell {}(x) -> h\n  param W\n  h = 0.5 * h[t-1] + W @ x\n"


def test_the_command_and_the_package_have_one_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"stqla {stqla.__version__}\n"


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ((None, 2, {"K": 2}), "pass input_size, or --input-size on"),
        ((2, None, {"K": 2}), "pass hidden_size, or --hidden-size on"),
        ((2, 2, {}), 'pass sizes={"K": ...}, or --size K=... on'),
    ],
)
def test_the_advice_for_a_missing_size_names_the_option(given, advice):
    cell = stqla.parse("cell C(x) -> h\n size K\n param W: X -> K\n param U\n h = U @ W @ x")
    with pytest.raises(stqla.CellError) as error:
        cell.bind(*given)
    assert advice in str(error.value)


def test_the_advice_for_several_cells_serves_python_and_the_command_line(tmp_path, capsys):
    path = tmp_path / "two.cell"
    path.write_text(CELL.format("A") + CELL.format("B"))
    with pytest.raises(stqla.CellError, match="name= in Python"):
        stqla.load(path)
    assert main(["explain", str(path)]) == 2
    assert "--name on the command line" in capsys.readouterr().err
    assert main(["explain", str(path), "--name", "B"]) == 0


@pytest.mark.parametrize("words", [["check"], ["check", "--json"], ["check", "trnn"], ["explain"]])
def test_a_file_after_two_hyphens_is_never_an_option(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("-odd.cell").write_text(CELL.format("Odd"))
    assert main([*words, "--", "-odd.cell"]) == 0
    assert "Odd" in capsys.readouterr().out
