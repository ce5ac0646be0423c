"""The manual's examples run, and print what it says that they print."""

import re
import shlex
from pathlib import Path

import pytest

from stqla import catalog
from stqla.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$(?:\s*^```text\n(.*?)^```$)?", re.M | re.S)
# Those whose output is the same on any machine.
REPEATABLE = ("cells", "check", "explain", "emit")


def assert_shows(printed, shown):
    """A line of three dots stands for any lines."""
    parts = [part.strip("\n") for part in re.split(r"^ *\.\.\.$", trimmed(shown), flags=re.M)]
    if not re.fullmatch(".*".join(map(re.escape, parts)), trimmed(printed), re.S):
        assert trimmed(printed) == trimmed(shown)


def trimmed(text):
    return "\n".join(line.rstrip() for line in text.strip("\n").splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, file_name, code, shown in BLOCK.findall(page.read_text(encoding="utf-8")):
        capsys.readouterr()
        if language == "cell":
            if file_name:  # A later example uses it.
                Path(file_name.strip()).write_text(code, encoding="utf-8")
            else:
                Path("example.cell").write_text(code, encoding="utf-8")
                assert catalog.load_all("example.cell")
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            if shown:
                assert_shows(capsys.readouterr().out, shown)
        elif language == "console":
            for line, shown in re.findall(r"^\$ stqla (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
                if line.split()[0] in REPEATABLE and shown:
                    main(shlex.split(line, comments=True))
                    assert_shows("".join(capsys.readouterr()), shown)


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
