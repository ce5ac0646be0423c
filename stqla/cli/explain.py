"""`stqla explain`: what follows from a cell's equations, as text, LaTeX or a picture."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from stqla.analysis.findings import LoopFacts
from stqla.cli.options import add_cell, files_of, refuse_overwriting
from stqla.compiler import schedules, step_program
from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.report import check
from stqla.step.lower import Lowering, Options, Precision

WIDTH = 64  # of the spaces that have no size, where a schedule needs one
PICTURES = [".svg", ".png", ".pdf"]
SUFFIXES = [".txt", ".tex", *PICTURES]


def configure(parser: ArgumentParser) -> None:
    add_cell(parser)
    parser.add_argument("--latex", action="store_true", help="print a LaTeX document")
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help=f"write one of {', '.join(SUFFIXES)} instead"
    )
    parser.add_argument("--input-size", type=int, metavar="N", help="to count the parameters")
    parser.add_argument("--hidden-size", type=int, metavar="N", help="to count the parameters")


def run(args: Namespace) -> int:
    allowed = [".tex"] if args.latex else SUFFIXES
    suffix = args.out.suffix.lower() if args.out else allowed[0]
    if suffix not in allowed:
        raise ValueError(f"cannot write {args.out}: the suffix must be one of {', '.join(allowed)}")
    report = check(args.cell, args.name)
    if args.out:
        refuse_overwriting(args.out, files_of(report.cell, args.cell))
    if suffix in PICTURES:
        report.draw(args.out)
        return 0
    sized = args.input_size is not None or args.hidden_size is not None
    sizes = report.cell.bind(args.input_size, args.hidden_size).sizes if sized else None
    runs = _schedules(report.cell, sizes) if any(map(_may_take_chunks, report.loops)) else {}
    text = report.latex(runs) if suffix == ".tex" else report.explain(sizes, runs)
    if args.out:
        args.out.write_text(text + "\n", encoding="utf-8")
    else:
        print(text)
    return 0


def _may_take_chunks(loop: LoopFacts) -> bool:
    """The compiler also takes some matrices that are not only written by outer products."""
    is_matrix = len(loop.claim.delay.axes) > 1
    return loop.parallel == "chunks" or (loop.parallel == "scan" and is_matrix)


def _schedules(cell: Cell, sizes: dict[str, int] | None) -> dict[str, str]:
    """How the CPU's kernels run each state in float32. Nothing if the cell needs other sizes."""
    cpu = import_module("stqla.targets.cpu.target")  # LLVM is slow to load.
    free = [space for space, default in cell.sizes.items() if default is None]
    try:
        binding = cell.bind(None, None, sizes or dict.fromkeys(free, WIDTH))
        program = step_program(Lowering(cell, binding, Options(), Precision("f32", "f32", "f32")))
    except CellError:
        return {}
    found = {}
    for name, (chunk, reason) in schedules(program, cpu).items():
        if name in cell.values:
            shape = ", ".join(f"{axis} = {binding.sizes[axis]}" for axis in cell.values[name].axes)
            how = f"in chunks of {chunk} steps" if chunk else f"step by step: the state {reason}"
            found[name] = f"on the CPU at {shape or 'any size'}, {how}"
    return found
