"""What the commands do with awkward files and terminals."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stqla
from stqla import catalog, dmm
from stqla.cli import main

CELL = "# Légende\ncell Gate(x) -> h\n  param W\n  h = σ(W @ x) * h[t-1] + 1\n"
WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


@pytest.mark.parametrize("suffix", [".txt", ".tex", ".svg"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_explain_never_writes_over_its_cell(tmp_path, monkeypatch, capsys, suffix, link):
    if link is os.symlink and os.name != "posix":
        pytest.skip("making a symbolic link needs a privilege")
    monkeypatch.chdir(tmp_path)
    cell = tmp_path / f"gate{suffix}"
    cell.write_bytes(CELL.encode())
    out = f"link{suffix}" if link else cell.name
    if link:
        link(cell, out)
    assert main(["explain", str(cell), "-o", out]) == 2
    assert "this command reads" in capsys.readouterr().err and cell.read_bytes() == CELL.encode()


@pytest.mark.parametrize(
    ("used", "words"),
    [
        ("parts.txt", ["explain", "-o", "cells/parts.txt"]),
        ("parts.h", ["emit", "--target", "c", "--hidden-size", "2", "-o", "cells/parts"]),
    ],
)
def test_no_command_writes_over_a_file_that_its_cell_uses(
    tmp_path, monkeypatch, capsys, used, words
):
    monkeypatch.chdir(tmp_path)
    (folder := Path("cells")).mkdir()
    (folder / used).write_text("def half(u) = u / 2\n")
    (folder / "main.cell").write_text(f'use "{used}"\ncell Main(x: H) -> h: H\n  h = half(x)\n')
    assert main([*words, "cells/main.cell"]) == 2
    assert "this command reads" in capsys.readouterr().err
    assert (folder / used).read_text() == "def half(u) = u / 2\n"


def test_options_may_come_between_the_cells(capsys):
    assert main(["check", "trnn", "--json", "tgru"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 2


def test_emit_refuses_the_options_of_another_target(capsys):
    assert main(["emit", "trnn", "--target", "torch", "--dtype", "float16"]) == 2
    assert "not for --target torch" in capsys.readouterr().err


@pytest.mark.parametrize("saved", [{"format": 1}, {"format": "pt"}, [1]])
def test_sample_refuses_the_checkpoint_of_another_program(tmp_path, capsys, saved):
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert main(["sample", str(tmp_path)]) == 2
    assert "not a checkpoint of stqla" in capsys.readouterr().err


def test_explain_never_writes_over_the_catalog(tmp_path, monkeypatch):
    cell = Path(shutil.copy(catalog.locate("trnn"), tmp_path))
    before = cell.read_bytes()
    monkeypatch.setattr("stqla.catalog.data_folder", lambda _: tmp_path)
    os.link(cell, tmp_path / "link.txt")
    assert main(["explain", "trnn", "-o", str(tmp_path / "link.txt")]) == 2
    assert cell.read_bytes() == before
    (tmp_path / "other.txt").write_text("stale")
    assert main(["explain", "trnn", "-o", str(tmp_path / "other.txt")]) == 0


@pytest.mark.parametrize("text", [CELL, CELL.partition("\n")[2]], ids=["comment", "header"])
@pytest.mark.parametrize("encoding", [*WIDE_ENCODINGS, "cp1253"])
def test_a_cell_in_another_encoding_gives_one_error(tmp_path, text, encoding):
    (path := tmp_path / "gate.cell").write_bytes(text.encode(encoding, errors="replace"))
    with pytest.raises(stqla.CellError, match="must be UTF-8") as caught:
        stqla.load(path)
    assert len(caught.value.faults) == 1 and "\0" not in str(caught.value)
    if encoding == "cp1253":
        assert (caught.value.line, caught.value.column) == (text.count("\n"), 7)


def test_a_comment_in_another_encoding_is_harmless(tmp_path):
    (path := tmp_path / "gate.cell").write_bytes(CELL.encode().replace("é".encode(), b"\xe9"))
    assert stqla.load(path) == stqla.parse(CELL)


@pytest.mark.parametrize("encoding", [*WIDE_ENCODINGS, "utf-8-sig"])
def test_a_machine_opens_in_any_encoding_of_json(tmp_path, encoding):
    original = Path(__file__).parents[1] / "dmm/version1.json"
    (path := tmp_path / "m.json").write_text(original.read_text("utf-8"), encoding)
    for index, source in enumerate((original, path)):
        dmm.load(source, {"double": lambda inputs: inputs}).save(tmp_path / str(index))
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


def test_errors_keep_their_greek_letters_in_any_locale(tmp_path):
    (path := tmp_path / "gate.cell").write_bytes(CELL.replace("+ 1", "+ λ").encode())
    done = subprocess.run(
        [sys.executable, "-m", "stqla", "check", path],
        cwd=Path(stqla.__file__).parents[1],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert done.returncode == 2 and "σ(W @ x) * h[t-1] + λ" in done.stderr.decode()


def test_other_runtime_errors_keep_their_traceback(monkeypatch):
    def fail(_):
        raise RuntimeError("a bug")

    monkeypatch.setattr("stqla.cli.cells.run", fail)
    with pytest.raises(RuntimeError, match="a bug"):
        main(["cells"])
