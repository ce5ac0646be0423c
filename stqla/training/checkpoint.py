"""A run's folder and its checkpoint: tensors, numbers and text, which load without running code.

    format      1
    cell        {name, text}; the text holds every file that the cell uses
    block       the text of the residual block, if the settings ask for one
    vocabulary  {unit, tokens}
    settings    the fields of `Settings`
    corpus      a digest of the tokens that were trained on
    weights     the model's `state_dict` with the lowest validation loss so far
    progress    what resuming needs; see `Trainer.validate`

Every later release must read every earlier format. A new setting needs a default that means
what older runs did; any other change needs a new number and a conversion in `read_checkpoint`.
"""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from stqla import catalog
from stqla.ir.cell import Cell
from stqla.storage import write_atomically
from stqla.training.model import LanguageModel
from stqla.training.residual import current_block
from stqla.training.settings import Settings
from stqla.training.text import Corpus, Vocabulary

FORMAT = 1
CHECKPOINT, METRICS, CURVE = "checkpoint.pt", "metrics.json", "curve.png"
EARLIER_RUN = "{} holds an earlier run: choose another --out, or go on with it by --resume"
# Earlier texts of catalog cells, by digest, whose equations were since rearranged to stay finite.
REARRANGED = {
    "3347ce6cf42f": "lru",
    "65be980ff01e": "mamba",
    "6d45cb8521d0": "mamba2",
    "ac0d0f90a822": "mlstm",
    "cc98ffe691a7": "rwkv4",
}


def describe_run(cell: Cell, corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """The part of a checkpoint that stays the same throughout a run."""
    return {
        "format": FORMAT,
        "cell": {"name": cell.name, "text": cell.text},
        "vocabulary": {"unit": corpus.vocabulary.unit, "tokens": list(corpus.vocabulary.tokens)},
        "settings": settings.resolved(),
        "corpus": corpus.digest,
    } | ({"block": current_block()} if settings.residual else {})


def write_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(folder / CHECKPOINT, buffer.getvalue())


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder if folder.is_file() else folder / CHECKPOINT
    if not path.exists():
        inner = ", ".join(str(found.parent) for found in sorted(folder.glob(f"*/{CHECKPOINT}")))
        raise ValueError(f"{folder} has no {CHECKPOINT}" + (f"; try {inner}" if inner else ""))
    archive = io.BytesIO(path.read_bytes())  # On Windows a live run must wait while it is open.
    try:
        checkpoint = torch.load(archive, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
    except Exception as error:  # A damaged archive can raise almost anything.
        raise ValueError(f"{path} is damaged, or is not a checkpoint of stqla") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, from a later release: upgrade stqla")
    return checkpoint


def load_model(folder: Path | str) -> LanguageModel:
    """The best model of a run, on the CPU and in `eval()` mode."""
    checkpoint = read_checkpoint(Path(folder))
    cell, vocabulary = checkpoint["cell"], checkpoint["vocabulary"]
    model = LanguageModel(
        catalog.read(cell["text"], cell["name"]),
        Vocabulary(vocabulary["unit"], tuple(vocabulary["tokens"])),
        Settings(**checkpoint["settings"]),
        checkpoint.get("block"),
    )
    model.load_state_dict(checkpoint["weights"])
    return model.eval()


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
        # The results do not identify the equations or the text, so a checkpoint must vouch for
        # them. Only a cell that diverged before its first step has none, and it has no scores.
        if all(
            (old["cell"], Settings(**old["settings"]).resolved()) == (name, settings)
            and ((place / CHECKPOINT).exists() or not old["history"])
            for old, (place, name, settings) in zip(
                metrics.get("runs", [metrics]), runs, strict=True
            )
        ):
            return
    raise ValueError(f"cannot resume: {folder / found[0]} is not this run's; choose another --out")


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
