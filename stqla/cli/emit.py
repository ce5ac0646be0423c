"""`stqla emit`: print the source that is generated for a cell, or write a trained one as C."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

import torch

from stqla import compiler
from stqla.catalog import load
from stqla.cli.options import add_cell, add_pairs, files_of, refuse_overwriting
from stqla.cli.weights import read_weights, restore
from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.nn.module import Recurrent
from stqla.runtime.precision import uniform_precision
from stqla.shipping.c import is_generated, paths_of, to_c
from stqla.step.lower import Lowering, Options
from stqla.targets.cpu import target as cpu
from stqla.targets.cuda import target as cuda
from stqla.targets.rounding import FORMATS
from stqla.targets.torch.printer import print_module

DEFAULT_SIZE = 128
_TARGETS = ("torch", "cuda", "llvm", "c")
_MODULE_OPTIONS = ("dropout", "batch_first", "bidirectional", "flatten")


def configure(parser: ArgumentParser) -> None:
    add_cell(parser)
    add = parser.add_argument
    add("--target", choices=_TARGETS, default="torch", help="default: torch")
    add("--input-size", type=int, metavar="N", help="default: the hidden size")
    add("--hidden-size", type=int, metavar="N", help=f"default: {DEFAULT_SIZE}")
    add_pairs(parser, "--size", _number, "NAME=NUMBER", metavar="NAME=N", help="a size")
    add_pairs(parser, "--const", _number, "NAME=NUMBER", metavar="NAME=X", help="a constant")

    add = parser.add_argument_group("torch: the defaults of the module's constructor").add_argument
    add("--num-layers", type=int, metavar="N", help="default: 1")
    add("--dropout", type=float, default=0.0, metavar="P", help="between layers")
    add("--batch-first", action="store_true")
    add("--bidirectional", action="store_true")
    add("--no-flatten", dest="flatten", action="store_false", help="keep the header's axes")

    add = parser.add_argument_group("cuda and llvm: the first layer's kernels").add_argument
    add("--dtype", choices=["float32", "float64", "float16", "bfloat16"], default="float32")
    add("--lengths", action="store_true", help="for calls with lengths")
    add("--reset", action="store_true", help="for calls with resets")

    add = parser.add_argument_group("c: two files, with the sizes of the weights").add_argument
    add("--weights", metavar="FILE", help="a state_dict, from torch.save or safetensors")
    add("--prefix", default="", help="of the cell's keys, in a larger model's state_dict")
    add("--format", choices=FORMATS, help="of the matrices; default: float32")
    add("-o", "--output", metavar="NAME", help="writes NAME.h and NAME.c; default: CELL's name")


def run(args: Namespace) -> int:
    if args.target != "c" and (args.weights or args.prefix or args.format or args.output):
        raise ValueError("--weights, --prefix, --format and --output are for --target c")
    if args.target in ("c", "torch") and (args.dtype != "float32" or args.lengths or args.reset):
        advice = "see --format" if args.target == "c" else "its module handles them all"
        raise ValueError(
            f"--dtype, --lengths and --reset are not for --target {args.target}; {advice}"
        )
    cell = load(args.cell, args.name)
    if args.target == "c":
        print(*_write_c(cell, args), sep="\n")
    else:
        print(_source(cell, args), end="")
    return 0


def _source(cell: Cell, args: Namespace) -> str:
    sizes, consts = dict(args.size), dict(args.const)
    widths = _widths(cell, args.input_size, args.hidden_size, sizes, consts)
    layers = 1 if args.num_layers is None else args.num_layers
    options = {name: vars(args)[name] for name in _MODULE_OPTIONS}
    options["num_layers"] = layers
    # What cannot be compiled is refused here, for the same reasons.
    Recurrent(cell, *widths, sizes=sizes, consts=consts, device="meta", **options)
    if args.target == "torch":
        return print_module(cell, *widths, sizes=sizes, consts=consts, **options)
    binding = cell.bind(*widths, sizes, consts, layers=layers)
    dtypes = uniform_precision(cell, getattr(torch, args.dtype))
    lowering = Lowering(cell, binding, Options(args.lengths, args.reset, training=True), dtypes)
    target: compiler.Target = cuda if args.target == "cuda" else cpu
    if not cell.statics:
        return compiler.source(compiler.step_program(lowering), target)
    prelude, main = compiler.staged_programs(lowering)
    return compiler.source(main, target, prelude)


def _write_c(cell: Cell, args: Namespace) -> tuple[Path, Path]:
    if cell.params and not args.weights:
        raise ValueError("--target c needs the trained weights: give --weights FILE")
    name = args.output or Path(args.cell).stem
    try:
        paths = paths_of(name)
    except ValueError as error:
        raise ValueError(f"{error}; give another name with -o") from None
    read = files_of(cell, args.cell) + ([Path(args.weights)] if args.weights else [])
    for path in paths:
        refuse_overwriting(path, read)
        if path.exists() and not args.output and not is_generated(path):
            raise ValueError(f"stqla did not write {path}; to replace it, give -o {name}")
    # What the user leaves out, the weights tell.
    given = {key: vars(args)[key] for key in ("input_size", "hidden_size", "num_layers")}
    given |= {"bidirectional": args.bidirectional or None}
    given = {key: value for key, value in given.items() if value is not None}
    weights = read_weights(args.weights, args.prefix) if args.weights else {}
    module = restore(cell, weights, sizes=dict(args.size), consts=dict(args.const), **given)
    return to_c(module, name, args.format or "float32")


def _widths(
    cell: Cell,
    input_size: int | None,
    hidden_size: int | None,
    sizes: dict[str, int],
    consts: dict[str, float],
) -> tuple[int | None, int | None]:
    """Fills in only the sizes that the cell needs, since a default could clash with the others."""
    hidden = sizes.get("H", DEFAULT_SIZE) if hidden_size is None else hidden_size
    for choice in [(input_size, hidden_size), (input_size, hidden)]:
        with suppress(CellError):
            cell.bind(*choice, sizes, consts)
            return choice
    return hidden if input_size is None else input_size, hidden


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)
