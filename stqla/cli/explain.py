"""`stqla explain`: what follows from a cell's equations, as text, LaTeX or a picture."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from stqla.catalog import locate
from stqla.report import check

FORMATS = {".txt": "text", ".tex": "latex", ".svg": "picture", ".png": "picture", ".pdf": "picture"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a catalog name or a path")
    parser.add_argument("--name", help="which cell, if the file has several")
    parser.add_argument("--latex", action="store_true", help="print a LaTeX document")
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help=f"write one of {', '.join(FORMATS)} instead"
    )
    parser.add_argument("--input-size", type=int, metavar="N", help="to count the parameters")
    parser.add_argument("--hidden-size", type=int, metavar="N", help="to count the parameters")


def run(args: Namespace) -> int:
    form = FORMATS.get(args.out.suffix.lower()) if args.out else "latex" if args.latex else "text"
    if form is None or (args.latex and form != "latex"):
        allowed = ".tex" if args.latex else ", ".join(FORMATS)
        raise ValueError(f"cannot write {args.out}: the suffix must be one of {allowed}")
    report = check(args.cell, args.name)
    if args.out and args.out.exists() and args.out.samefile(locate(args.cell)):
        raise ValueError(f"cannot write {args.out}: it is the cell's own file; choose another -o")
    if form == "picture":
        report.draw(args.out)
        return 0
    sized = args.input_size is not None or args.hidden_size is not None
    sizes = report.cell.bind(args.input_size, args.hidden_size).sizes if sized else None
    text = report.latex() if form == "latex" else report.explain(sizes)
    if args.out:
        args.out.write_text(text + "\n", encoding="utf-8")
    else:
        print(text)
    return 0
