"""`stqla train`: train a language model on a cell, or compare several cells."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import count
from math import ceil, inf
from pathlib import Path
from typing import Any

from stqla import catalog
from stqla.cli.options import CELL_HELP, add_pairs
from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.training import Corpus, Settings, compare, read_corpus, report, train
from stqla.training.batches import TrainingWindows
from stqla.training.checkpoint import CHECKPOINT
from stqla.training.folders import CURVE, METRICS, started_cells
from stqla.training.model import fit_budget
from stqla.training.settings import OPTIMIZERS
from stqla.training.team import Team, assemble
from stqla.training.text import DEFAULT_SPLIT, DEFAULT_WORDS, UNITS

CELLS_IN_FOLDER_NAME = 4


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s CELL [CELL ...] [TEXT | TRAIN VALID TEST] [options]"
    parser.add_argument("cell", metavar="CELL", help=CELL_HELP)
    about = "more cells to compare, then one text or three (default: Python's help topics)"
    parser.add_argument("others", nargs="*", default=[], metavar="CELL | TEXT", help=about)

    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, metavar="DIR", help="its folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="go on from the checkpoint in DIR, if it has one")
    add("--device", help="cpu, cuda or cuda:N (default: cuda where there is one)")
    add("--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("the text").add_argument
    add("--unit", choices=UNITS, default="char", help="what a token is (default char)")
    about = "most words known (default %(default)s)"
    add("--words", type=int, default=DEFAULT_WORDS, metavar="N", help=about)
    about, splits = "the shares of a single text (default 80 10 10)", ("TRAIN", "VALID", "TEST")
    add("--split", type=float, nargs=3, default=DEFAULT_SPLIT, metavar=splits, help=about)

    model = parser.add_argument_group("the model")
    add, size = model.add_argument, model.add_mutually_exclusive_group()
    _add_setting(size, "--width", int, "hidden size of the first cell; others match its parameters")
    size.add_argument("--parameters", type=int, metavar="N", help="a budget for the whole model")
    _add_setting(model, "--layers", int, "layers of the cell")
    _add_setting(model, "--dropout", float, "after the embedding and each layer")
    add("--one-hot", action="store_true", help="feed tokens with no embedding")
    add("--residual", action="store_true", help="put each layer in a residual block, with norms")
    for name, kind in (("size", int), ("const", float)):
        form, about = f"NAME={kind.__name__}", f"override a `{name}` of the cells that have it"
        add_pairs(model, f"--{name}", kind, form, metavar="NAME=VALUE", help=about)

    learning = parser.add_argument_group("learning")
    length = learning.add_mutually_exclusive_group()
    _add_setting(length, "--steps", int, "updates")
    length.add_argument("--epochs", type=float, metavar="X", help="passes over the training split")
    _add_setting(learning, "--batch", int, "rows in a step, over all processes")
    _add_setting(learning, "--window", int, "tokens of a row in a step, which gradients span")
    learning.add_argument(
        "--optimizer", choices=OPTIMIZERS, default=Settings.optimizer, help="(default adamw)"
    )
    _add_setting(learning, "--lr", float, "peak learning rate (default 0.005, or 0.5 for sgd)")
    _add_setting(learning, "--momentum", float, "for sgd, or the first beta of the others")
    _add_setting(learning, "--weight-decay", float, "on matrices (default 0.05, or 0 for sgd)")
    _add_setting(learning, "--clip", float, "largest norm of the gradient; 0 for no limit")
    _add_setting(learning, "--validate-every", int, "steps between checkpoints (default 25-1000)")
    _add_setting(learning, "--seed", int, "for weights, text order, dropout and noise")


def _add_setting(group: Any, flag: str, kind: type, about: str) -> None:
    """An option for the field of `Settings` that has its name."""
    default = getattr(Settings, flag[2:].replace("-", "_"))
    about += "" if default is None else " (default %(default)s)"
    metavar = "N" if kind is int else "X"
    group.add_argument(flag, type=kind, default=default, metavar=metavar, help=about)


def run(args: Namespace) -> int:
    if args.resume and args.out is None:
        raise ValueError("--resume needs the run's folder: add --out DIR")
    texts = [other for other in args.others if _is_text(other)]
    sources = [args.cell, *(other for other in args.others if other not in texts)]
    with assemble(args.device) as team:
        cells = [cell for source in sources for cell in _load(source, args, team)]
        corpus = read_corpus(texts, args.unit, args.split, args.words)
        settings = _settings(args, corpus)
        if len(cells) == 1 and args.parameters is not None:
            settings = fit_budget(cells[0], corpus.vocabulary, settings, args.parameters)
        say = print if team.leads else lambda *_, **__: None
        folder = args.out or team.on_leader(_new_folder, cells)
        say(
            f"{corpus.name}: {len(corpus.train):,} {args.unit}s to train on, "
            f"{len(corpus.vocabulary):,} in the vocabulary; device {team.device}",
            flush=True,
        )
        options = {"resume": args.resume, "team": team, "quiet": args.quiet}
        try:
            if len(cells) == 1:
                runs = {folder: train(cells[0], corpus, settings, folder, **options)}
            else:
                runs = compare(cells, corpus, settings, folder, args.parameters, **options)
        except KeyboardInterrupt:
            say(f"Stopped. To go on, add to the command: --out {folder} --resume", file=sys.stderr)
            raise
        finally:
            if args.out is None:
                with suppress(OSError):
                    folder.rmdir()  # This succeeds only if a refused run left it empty.
    say(f"\n{report.table(list(runs.values()))}\n")
    say(f"Losses are nats per {args.unit}. Wrote {folder / METRICS} and {folder / CURVE}.")
    diverged = {place: run for place, run in runs.items() if run["status"] == "diverged"}
    for place, metrics in diverged.items():
        say(_divergence(place, metrics), file=sys.stderr)
    return 1 if diverged else 0


def _is_text(argument: str) -> bool:
    """A bare word that names no file counts as a cell, so a misspelt one gets a suggestion."""
    if argument.endswith(".cell") or argument in catalog.names():
        return False
    return Path(argument).exists() or not argument.isidentifier()


def _load(source: str, args: Namespace, team: Team) -> list[Cell]:
    """A run can be resumed from the file that it began with, even if the language has since come to
    refuse a spelling in that."""
    try:
        return catalog.load_all(source, called=False)
    except CellError:
        if args.resume:
            cells = catalog.load_all(source, stored=True, called=False)
            if any(cell in cells for cell in team.on_leader(started_cells, args.out)):
                return cells
        raise


def _settings(args: Namespace, corpus: Corpus) -> Settings:
    given: dict[str, Any] = vars(args) | {"sizes": dict(args.size), "consts": dict(args.const)}
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
    if args.epochs is None:
        return settings
    epoch = TrainingWindows(corpus.train, settings.batch, settings.window).steps_per_epoch
    if not 0 < args.epochs * epoch < inf:
        raise ValueError(f"--epochs must be more than 0, and finite, not {args.epochs}")
    return replace(settings, steps=ceil(args.epochs * epoch))


def _new_folder(cells: Sequence[Cell]) -> Path:
    name = "-".join(cell.name.lower() for cell in cells[:CELLS_IN_FOLDER_NAME])
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        folder = Path("runs", f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _divergence(folder: Path, metrics: report.Metrics) -> str:
    headline = f"{metrics['cell']} diverged at step {metrics['steps']}"
    if not metrics["history"]:
        return f"{headline}: its untrained loss is not finite. Look at the cell's initial values."
    return (
        f"{headline}. {folder / CHECKPOINT} keeps the last good state, "
        f"from step {metrics['history'][-1]['step']}. Try a lower --lr."
    )
