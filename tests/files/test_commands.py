"""What the commands do with awkward files and terminals."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    assert "the cell's own file" in capsys.readouterr().err and cell.read_bytes() == CELL.encode()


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
