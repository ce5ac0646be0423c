"""What the command line does before any command runs, and how it names its options."""

from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import stqla
from stqla.cli import main

ROOT = Path(__file__).parents[2]
CELL = "cell {}(x) -> h\n  param W\n  h = 0.5 * h[t-1] + W @ x\n"


def test_the_command_the_package_and_its_metadata_have_one_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"stqla {stqla.__version__}\n"
    assert ProjectMetadata(str(ROOT), PluginManager()).version == stqla.__version__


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
