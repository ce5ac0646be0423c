"""`stqla check`: exits with 0 if every cell is strong, 1 if one is weak, and 2 on an error."""

import json
import sys
from argparse import ArgumentParser, Namespace

from stqla.analysis import verify
from stqla.catalog import load_all
from stqla.cli.options import CELL_HELP
from stqla.diagnostics import CellError
from stqla.report import Report


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("cells", nargs="+", metavar="CELL", help=CELL_HELP)
    parser.add_argument("--json", action="store_true", help="print a list with one object per cell")


def run(args: Namespace) -> int:
    reports, errors = list[Report](), []
    for where in args.cells:
        try:
            reports += map(Report, cells := load_all(where))
            if not cells and not args.json:
                print(f"{where}: its functions have no faults, and it has no cell")
        except CellError as error:
            errors.append(error)
    for report in reports:  # No verdict is printed until the independent checker accepts it.
        if proof := report.proof or report.refutation:
            verify(report.cell, proof, *(claim for loop in report.loops for claim in loop.claims))
    if args.json:
        print(json.dumps([report.to_json() for report in reports], indent=2))
    elif reports:
        print(*reports, sep="\n\n\n")
    if errors:
        print(*errors, sep="\n\n", file=sys.stderr)
        return 2
    return 0 if all(report.strong for report in reports) else 1
