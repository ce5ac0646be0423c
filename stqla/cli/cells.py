"""`stqla cells`: the catalog, with each cell's verdict and loops."""

from argparse import ArgumentParser, Namespace

from stqla.catalog import names
from stqla.display.words import table
from stqla.report import check


def configure(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> int:
    rows = [("cell", "verdict", "loops", "about")]
    for name in names():
        report = check(name)
        kinds = ", ".join(dict.fromkeys(loop.kind for loop in report.loops)) or "none"
        first = report.cell.text.partition("\n")[0]
        about = first[1:].strip() if first.startswith("#") else ""
        rows.append((name, "strong" if report.strong else "weak", kinds, about))
    print(*table(rows, indent=0), sep="\n")
    return 0
