"""The commands, and reports as text, JSON, LaTeX and pictures."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from xml.etree import ElementTree

import pytest
import sympy
from hypothesis import given, settings

import stqla
from stqla.analysis import verify
from stqla.catalog import names
from stqla.cli import main
from stqla.display.dataflow import dataflow
from stqla.testing import cells
from tests.analysis.tangles import cell


def test_exit_codes(tmp_path, capsys):
    (bad := tmp_path / "bad.cell").write_text("cell Bad(x) -> h\n h = y")
    assert main(["check", "tlstm", "trnn"]) == 0
    assert main(["check", "tlstm", "lstm"]) == 1
    capsys.readouterr()
    assert main(["check", str(bad), "lstm", "--json"]) == 2
    out, err = capsys.readouterr()
    assert [found["name"] for found in json.loads(out)] == ["LSTM"]
    assert "bad.cell:2:6" in err


@pytest.mark.filterwarnings("default::stqla.CellWarning")
def test_a_warning_shows_only_the_cell(tmp_path, capsys):
    (path := tmp_path / "a.cell").write_text("cell A(x: H) -> h\nparam b\nh = x")
    assert main(["check", str(path)]) == 0
    assert capsys.readouterr().err.splitlines() == [
        f"{path}:2:7: warning: `b` reaches no output, so it is dropped",
        "  2 | param b",
        "    |       ^",
    ]


def test_json_has_the_fields_of_the_report(capsys):
    main(["check", "tlstm", "lstm", "--json"])
    strong, weak = json.loads(capsys.readouterr().out)
    assert strong["loops"] == [
        {
            "kind": "affine",
            "states": ["c"],
            "stable": True,
            "transition": "diagonal",
            "parallel": "scan",
        }
    ]
    assert weak["depth"] == {"state_min": 0, "state_max": 1, "input_output": 1}
    assert weak["refutation"]["circuits"][0]["through"] == ["Whi", "Whf", "Whg", "Who"]
    assert strong["proof"]["params"]["Wz"] == "X.1 -> H.1"
    assert strong["refutation"] is weak["proof"] is None
    report = stqla.check("lstm")
    assert report.to_json() == weak
    assert (report.loops, report.depth) == (weak["loops"], weak["depth"])


def test_cells_lists_the_catalog(capsys):
    assert main(["cells"]) == 0
    verdicts = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:])
    assert list(verdicts) == names()
    assert (verdicts["tlstm"], verdicts["lstm"]) == ("strong", "weak")


def test_checking_imports_nothing_heavy():
    script = (
        "import sys; from stqla.cli import main; main(['check', 'tlstm', 'lstm', '--json']);"
        "main(['explain', 'tlstm']); assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_refutation_of_lstm_fits_on_a_screen():
    text = str(stqla.check("lstm"))
    assert len(text.splitlines()) <= 24
    assert "h[t] = o[t] * tanh(c[t])" in text


def test_explain(capsys):
    assert main(["explain", "trnn", "--input-size", "3", "--hidden-size", "4"]) == 0
    text = capsys.readouterr().out
    count = sum(p.numel() for p in stqla.compile("trnn", 3, 4, backend="reference").parameters())
    assert f"= {count} in a layer" in text
    assert "Σ[s=1..t]((1 - f[s])*z[s]*Π[r=s+1..t](f[r]))" in text
    assert text.index("z = W @ x") < text.index("Firmware") < text.index("h = f[t]")


@settings(max_examples=25)
@given(cells(dropout=True))
def test_every_cell_can_be_shown(cell):
    report = stqla.check(cell)
    assert json.loads(json.dumps(report.to_json())) == report.to_json()
    verify(cell, *(claim for loop in report.loops for claim in loop.claims))
    assert report.explain().splitlines()[0] == str(report).splitlines()[0]
    assert report.latex().count("{") == report.latex().count("}")
    assert len(dataflow(report).boxes) >= len(report.unpacked.values)


@pytest.mark.parametrize("weakness", ["", " + A @ u"], ids=["strong", "weak"])
def test_axes_are_shown_in_the_order_in_which_they_are_stored(weakness):
    lines = ["size K = 2", "size G = 3", "param W: X -> (G, K)", "param b: (G, K)", "u = W @ x + b"]
    lines += ["param A: (G, K) -> (G, K)"] * bool(weakness)
    inferred = cell(*lines, f"s = s[t-1] + u + W @ x{weakness}", "h = sum(s, G, K)")
    assert stqla.compile(inferred, 4, 5).initial_state(1)["l0.s"].shape[-2:] == (2, 3)
    report = stqla.check(inferred)
    values = report.explain().partition("Inputs")[2]
    captions = " ".join(box.caption for box in dataflow(report).boxes.values())
    for text in (values, captions, *[str(report), report.latex()] * report.strong):
        assert "(K,G)" in text.replace(" ", "") and "(G,K)" not in text.replace(" ", "")
    assert "(G,K)" not in json.dumps(report.to_json())


def test_values_of_one_type_each_show_their_own_order():
    lines = ["size K = 2", "size G = 3", "param W: X -> (G, K)", "u = W @ x"]
    report = stqla.check(cell(*lines, "s: (G, K) = s[t-1] + u", "h = sum(s, G, K)"))
    types = {value["text"]: value["type"] for value in report.to_json()["proof"]["values"]}
    assert (types["u"], types["s"]) == ("(K,G).1", "(G,K).1")
    assert ["s", "(G,K).1"] in [line.split()[:2] for line in str(report).splitlines()]


def test_the_longest_delay_is_explained_in_little_memory():
    report = stqla.check(cell("h = h[t-1048576] / 2 + x", header="(x: H) -> h: H"))
    tracemalloc.start()
    shown = [str(report), report.explain(), report.latex(), report.to_json(), dataflow(report)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20  # A list with an entry for each step would take this much alone.
    assert "h[t-10] and 1048565 more" in shown[1]
    assert report.loops[0].stable and report.loops[0].recurrence.closed_form.has(sympy.Sum)
    with pytest.raises(ValueError, match="up to 1,024 steps"):
        _ = report.loops[0].recurrence.A


def test_shared_parts_are_never_inlined():
    lines = [f"v{i + 1} = tanh(v{i}) * sin(v{i}) + v{i} / 3" for i in range(40)]
    report = stqla.check(cell("v0 = h[t-1] + x", *lines, "h = v40", header="(x: H) -> h: H"))
    assert len(report.explain()) < 50_000


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.slow
def test_latex_compiles_and_stays_on_the_page(tmp_path):
    odd = cell("param α_1, W, ж", "h̃_ = σ(W @ x) ⊙ ж", "h = (h̃_ > α_1) * h[t-2] − h̃_ ** 1e-9")
    for shown in (odd, "lstm", "gla", "hbv", "deltaproduct", "allpole", "biquad"):
        (tmp_path / "cell.tex").write_text(stqla.check(shown).latex(), encoding="ascii")
        command = ["pdflatex", "-halt-on-error", "cell.tex"]
        log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
        too_wide = re.findall(rb"Overfull \\hbox \((\d+)", log)
        assert all(int(points) < 60 for points in too_wide)  # The margin is 76 points.


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_pictures(suffix, start, tmp_path):
    assert main(["explain", "gla", "-o", str(path := tmp_path / f"cell.{suffix}")]) == 0
    assert path.read_bytes().startswith(start)


def test_an_unknown_suffix_is_refused(tmp_path, capsys):
    assert main(["explain", "gla", "-o", str(tmp_path / "cell.doc")]) == 2
    assert ".svg" in capsys.readouterr().err


def test_the_diagram_marks_the_refutation_and_colours_by_type():
    flow = dataflow(stqla.check("lstm"))
    red = {flow.boxes[a].text[0] + flow.boxes[b].text[0] for b, reads in flow.edges.items()
           for a, style in reads if style.blamed}  # fmt: skip
    assert red == {"hi", "hg", "ho", "ic", "gc", "ch", "oh"}
    kinds = {box.text[0]: box.kind for box in dataflow(stqla.check("tlstm")).boxes.values()}
    assert kinds["z"] == kinds["c"] == kinds["h"] != kinds["f"]


def test_the_diagram_shows_a_space_that_is_named_output():
    text = "cell C(x: output) -> y: output\nparam W\ny = W @ y[t-1] + x"
    boxes = dataflow(stqla.check(stqla.parse(text))).boxes.values()
    assert [box.caption for box in boxes] == ["output", "output, output"]


def test_notebooks():
    report = stqla.check("rnn")
    page = report._repr_html_()
    assert ElementTree.fromstring(page[page.index("<svg") : page.index("</div>")]).tag.endswith(
        "svg"
    )
    assert "downstream of itself" in page
    assert r"h_{t} &= \operatorname{tanh}" in report.cell._repr_latex_()
