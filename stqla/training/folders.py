"""Keeps a run from writing over the files of another, and finds what it may resume."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stqla import catalog
from stqla.ir.cell import Cell
from stqla.training.checkpoint import CHECKPOINT, read_checkpoint
from stqla.training.settings import Settings

METRICS, CURVE = "metrics.json", "curve.png"
EARLIER_RUN = "{} holds an earlier run: choose another --out, or go on with it by --resume"
# Earlier texts of catalog cells, by digest, whose equations were since rearranged to stay finite.
REARRANGED = {
    "3347ce6cf42f": "lru",
    "65be980ff01e": "mamba",
    "6d45cb8521d0": "mamba2",
    "ac0d0f90a822": "mlstm",
    "cc98ffe691a7": "rwkv4",
}


def started_cells(folder: Path) -> list[Cell]:
    """The cells that have a checkpoint in the folder of a run or of a comparison."""
    paths = [*folder.glob(CHECKPOINT), *folder.glob(f"*/{CHECKPOINT}")]
    return [catalog.read(**read_checkpoint(path)["cell"]) for path in paths]


def starting_point(folder: Path, run: dict[str, Any], resume: bool) -> dict[str, Any] | None:
    """The checkpoint to go on from, if any. Raises if the run would overwrite another's files."""
    checkpoint = None
    if (folder / CHECKPOINT).exists():
        if not resume:
            raise ValueError(EARLIER_RUN.format(folder))
        checkpoint = read_checkpoint(folder)
        _require_same_run(folder, checkpoint, run)
    _protect_results(folder, [(folder, run["cell"]["name"], run["settings"])], resume)
    return checkpoint


def check_comparison(folder: Path, runs: dict[Path, dict[str, Any]], resume: bool) -> None:
    """Raises if a comparison, or any of the runs inside its folder, would overwrite another's."""
    if (folder / CHECKPOINT).exists():
        raise ValueError(f"{folder} holds an earlier run of one cell: choose another --out")
    for place, run in runs.items():
        starting_point(place, run, resume)
    listed = [(place, place.name, run["settings"]) for place, run in runs.items()]
    _protect_results(folder, listed, resume)


def _require_same_run(folder: Path, checkpoint: dict[str, Any], run: dict[str, Any]) -> None:
    differences = [] if _cell(**checkpoint["cell"]) == _cell(**run["cell"]) else ["another cell"]
    if len({catalog.read(each["block"]) for each in (checkpoint, run) if "block" in each}) > 1:
        differences.append("another residual block")
    if checkpoint["corpus"] != run["corpus"]:
        differences.append("another text, unit or split")
    for name, value in Settings(**checkpoint["settings"]).resolved().items():
        if value != run["settings"][name]:
            differences.append(f"{name} {value}, not {run['settings'][name]}")
    if differences:
        raise ValueError(f"cannot resume {folder}: it was started with {'; '.join(differences)}")


def _cell(text: str, name: str) -> Cell:
    """A run's cell as it is now written. Comments play no part when cells are compared."""
    entry = REARRANGED.get(sha256(text.encode()).hexdigest()[:12])
    return catalog.load(entry) if entry else catalog.read(text, name)


def _protect_results(
    folder: Path, runs: Sequence[tuple[Path, str, dict[str, Any]]], resume: bool
) -> None:
    """Raises if the folder has results, unless these very runs wrote them and are being resumed.

    Each run is given by its own folder, its cell's name in the results, and its settings.
    """
    if not (found := [name for name in (METRICS, CURVE) if (folder / name).exists()]):
        return
    if not resume:
        raise ValueError(EARLIER_RUN.format(folder))
    # The file may be anybody's, with any contents.
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        metrics = json.loads((folder / METRICS).read_bytes())
        pairs = zip(metrics.get("runs", [metrics]), runs, strict=True)
        if all(_is_result_of(result, *run) for result, run in pairs):
            return
    raise ValueError(f"cannot resume: {folder / found[0]} is not this run's; choose another --out")


def _is_result_of(result: dict[str, Any], folder: Path, name: str, settings: dict) -> bool:
    """A result does not identify the equations or the text, so a checkpoint must vouch for it.
    Only a cell that diverged before its first step has none, and that has no scores to lose."""
    is_alike = (result["cell"], Settings(**result["settings"]).resolved()) == (name, settings)
    return is_alike and ((folder / CHECKPOINT).exists() or not result["history"])


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it. The lock ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Locking empties the file, so its name must not be one that a user might have.
        with FileLock(folder / ".stqla.lock", blocking=False):
            yield
    except Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
