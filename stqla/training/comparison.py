"""Several cells on one text, at an equal number of parameters."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stqla.ir.cell import Cell
from stqla.training import report
from stqla.training.checkpoint import describe_run
from stqla.training.folders import check_comparison, occupy
from stqla.training.model import count_parameters, fit_budget, outline
from stqla.training.settings import Settings
from stqla.training.team import Team, choose_device
from stqla.training.text import Corpus
from stqla.training.trainer import train


def compare(
    cells: Sequence[Cell],
    corpus: Corpus,
    settings: Settings,
    folder: Path | str,
    parameters: int | None = None,
    *,
    resume: bool = False,
    team: Team | None = None,
    quiet: bool = False,
) -> dict[Path, report.Metrics]:
    """Train each cell in a folder of its own inside `folder`, and return each folder's metrics.

    With no `parameters`, the budget is what the first cell has at `settings.width`.
    Each of the settings' `sizes` and `consts` applies to the cells that have it.
    """
    folder, team = Path(folder), team or Team(choose_device(None))
    each = _settings_for_each(cells, settings)
    if parameters is None:
        parameters = count_parameters(outline(cells[0], corpus.vocabulary, each[0]))
    # Every cell is sized before any is trained, so that a fault in the last one shows at once.
    plans = {
        folder / label: (cell, fit_budget(cell, corpus.vocabulary, own, parameters))
        for label, cell, own in zip(_labels(cells), cells, each, strict=True)
    }
    runs = {place: describe_run(cell, corpus, sized) for place, (cell, sized) in plans.items()}
    with ExitStack() as stack:
        team.on_leader(stack.enter_context, occupy(folder))
        team.on_leader(check_comparison, folder, runs, resume)
        results = {}
        for place, (cell, sized) in plans.items():
            metrics = train(cell, corpus, sized, place, resume=resume, team=team, quiet=quiet)
            results[place] = metrics | {"cell": place.name}
        listed = list(results.values())
        scored = [run for run in listed if run["validation_loss"] is not None]
        best = min(scored, key=lambda run: run["validation_loss"], default=listed[0])
        team.on_leader(report.save, folder, best | {"runs": listed})
    return results


def _settings_for_each(cells: Sequence[Cell], settings: Settings) -> list[Settings]:
    for name in settings.sizes:
        if not any(name in cell.sizes for cell in cells):
            raise ValueError(f"--size {name}: none of these cells has a space `{name}`")
    for name in settings.consts:
        if not any(name in cell.consts for cell in cells):
            raise ValueError(f"--const {name}: none of these cells has a constant `{name}`")
    return [
        replace(
            settings,
            sizes={name: size for name, size in settings.sizes.items() if name in cell.sizes},
            consts={name: value for name, value in settings.consts.items() if name in cell.consts},
        )
        for cell in cells
    ]


def _labels(cells: Sequence[Cell]) -> list[str]:
    """Names for the folders, numbered where variants of a cell share its name."""
    names = [cell.name.lower() for cell in cells]
    return [
        f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names, 1)
    ]
