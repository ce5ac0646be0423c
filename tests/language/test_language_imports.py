"""`use` brings in other files, and a cell's text keeps all that it needs of them."""

import pickle
import shutil

import pytest
import torch

import stqla
from stqla import CellError, catalog
from stqla.cli import main

HEAD = "cell C(x: H) -> y\n"
FILES = {
    "main.cell": f'use "lib/a.cell"\nuse "b #1.cell" # Both use c.\n{HEAD}u = A(x)\ny = b(u)',
    "lib/a.cell": 'use "c.cell"\ncell A(x: H) -> y\nparam w\ny = w * c(x)\n',
    "b #1.cell": 'use "lib/../lib/c.cell"\ndef b(v) = c(v) + 1',
    "lib/c.cell": "def c(v) = 2 * v\n",
}


@pytest.fixture
def write(tmp_path):
    """Writes some files, and gives the path of the main one."""

    def write(files):
        for name, text in files.items():
            (path := tmp_path / "project" / name).parent.mkdir(exist_ok=True, parents=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "project" / "main.cell"

    return write


def run(cell):
    torch.manual_seed(0)
    rnn, x = stqla.compile(cell, 3, 3, backend="reference"), torch.randn(4, 2, 3)
    return rnn, x, rnn(x)[0]


def test_files_are_found_beside_their_user_and_loaded_once(write):
    cell = stqla.load(write(FILES))
    rnn, x, y = run(cell)
    torch.testing.assert_close(y, 2 * rnn.l0.u.w * 2 * x + 1)
    assert cell.text.count("def c") == 1
    assert [each.name for each in catalog.load_all(write(FILES))] == ["C"]


def test_the_text_needs_no_files(write):
    cell = stqla.load(path := write(FILES))
    rnn, x, y = run(cell)
    saved = pickle.dumps(rnn)
    shutil.rmtree(path.parent)
    again = stqla.parse(cell.text, name=cell.name)
    assert again == cell == stqla.parse(str(cell)) and again.text == cell.text
    assert "use" not in str(cell)
    torch.testing.assert_close(pickle.loads(saved)(x)[0], y)


def test_a_catalog_entry_is_kept_as_it_was():
    cell = stqla.parse(f"use gru\n{HEAD}y = GRU(x)")
    torch.testing.assert_close(run(cell)[2], run("gru")[2])
    assert "relu" in str(catalog.read(cell.text.replace("tanh", "relu")))


def test_parse_looks_in_the_working_directory_and_stored_text_nowhere(write, monkeypatch):
    monkeypatch.chdir(write(FILES).parent)
    assert stqla.parse(FILES["main.cell"]) == stqla.load("main.cell")
    with pytest.raises(CellError, match="does not hold"):
        catalog.read(FILES["main.cell"])


def test_a_saved_text_can_be_used(write):
    text = stqla.load(write(FILES)).text
    user = 'use "old/all.cell"\ncell D(x: H) -> y\ny = C(x)'
    assert list(stqla.load(write({"old/all.cell": text, "main.cell": user})).params) == ["y.u.w"]


def test_marks_and_line_endings_make_no_difference(write):
    clean = stqla.load(write(FILES)).text
    marked = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in FILES.items()}
    assert stqla.load(write(marked)).text == clean


def test_each_file_keeps_its_own_meanings(write):
    files = {
        "main.cell": f'use "a.cell"\ndef relu(v) = -v\ndef f(v) = v + 1\n{HEAD}y = a(relu(f(x)))',
        "a.cell": 'use "b.cell"\ndef a(v) = relu(f(v))',
        "b.cell": "def f(v) = 3 * v[t-1]",
    }
    cell = stqla.load(write(files))
    again = stqla.parse(str(cell))
    assert again == cell and again.delays == cell.delays
    for each in (cell, again):
        _, x, y = run(each)
        torch.testing.assert_close(y[1:], torch.relu(-3 * (x[:-1] + 1)))


USER = f'\nuse "a.cell"\n{HEAD}y = f(x)'
# The main file's text, the other files, and the file, line and cause of the fault.
FAULTS = [
    (USER, {}, "main.cell", 2, "there is no file"),
    (USER, {"a.cell/b.cell": ""}, "main.cell", 2, "is a folder"),
    (USER, {"a.cell": 'use "a.cell"'}, "a.cell", 1, "circular"),
    (USER, {"a.cell": 'use "b.cell"', "b.cell": '\n\nuse "main.cell"'}, "b.cell", 3, "circular"),
    (USER, {"a.cell": "\ndef f(é) = é".encode("latin-1")}, "a.cell", 2, "UTF-8"),
    (USER, {"a.cell": "def f(v) = v".encode("utf-16")}, "a.cell", 1, "UTF-8"),
    (USER, {"a.cell": "#" * 999_999}, "main.cell", 2, "1,000,000 characters"),
    (USER, {"a.cell": "\n\n\ndef f(v) = v +"}, "a.cell", 4, "expected an expression"),
    (USER, {"a.cell": "\n\ndef f(v) = max(v)"}, "a.cell", 3, "main.cell:\n  4 | y = f(x)"),
    (f"def f(v) = v{USER}", {"a.cell": "def f(v) = v"}, "main.cell", 1, "a.cell:\n  1 | def f"),
    (
        f'use "b.cell"{USER}',
        dict.fromkeys(["a.cell", "b.cell"], "def f(v) = v"),
        "a.cell",
        1,
        "two",
    ),
    ("use lsmt", {}, "main.cell", 1, "did you mean `lstm`"),
    ("use a.cell", {}, "main.cell", 1, "in quotes"),
    ("use “a.cell”", {}, "main.cell", 1, "straight double quotes"),
    ("use 'a.cell'", {}, "main.cell", 1, 'as in `use "blocks.cell"`'),
    ('use "a"', {"a.cell": ""}, "main.cell", 1, 'write `use "a.cell"`'),
    ('use "\x01\n', {}, "main.cell", 1, "quotes go around a path"),
    ("import gru", {}, "main.cell", 1, "write `use gru`"),
    ("use gru", {}, "main.cell", 1, "no cell here"),
]


@pytest.mark.parametrize("case", FAULTS, ids=[case[-1] for case in FAULTS])
def test_a_fault_names_its_own_file_and_line(write, case):
    text, others, file, line, cause = case
    path = write({"main.cell": text, **others})
    with pytest.raises(CellError) as caught:
        stqla.load(path)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line) == (str(path.parent / file), line)
    assert str(error).startswith(f"{error.file}:{line}:") and cause in str(error)


def test_a_warning_names_its_own_file_and_line(write):
    files = {**FILES, "lib/a.cell": FILES["lib/a.cell"] + "param idle"}
    with pytest.warns(stqla.CellWarning, match=r"a\.cell:5:7: warning: `idle`") as caught:
        stqla.load(write(files))
    assert len(caught) == 1


def test_check_takes_a_file_of_functions(write, capsys):
    path = str(write({"main.cell": "def f(v) = v"}))
    assert main(["check", path]) == 0 and "no faults" in capsys.readouterr().out
    with pytest.raises(CellError, match="only functions"):
        stqla.load(path)
    write({"main.cell": "def f(v) = w"})
    assert main(["check", path]) == 2 and "`w` is not declared" in capsys.readouterr().err


def test_the_cells_of_a_file_report_a_shared_fault_once(write):
    callee = "cell D(x: H) -> y\ny = x\n"
    path = write({"main.cell": f"{callee}{HEAD}y = D(x)"})
    assert [cell.name for cell in catalog.load_all(path)] == ["D", "C"]
    assert [cell.name for cell in catalog.load_all(path, called=False)] == ["C"]
    with pytest.raises(CellError) as caught:
        catalog.load_all(write({"main.cell": f"{callee}z = w\n{HEAD}y = D(x)"}))
    assert [fault.message for fault in caught.value.faults] == ["`w` is not declared"]
